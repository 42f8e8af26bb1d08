//! Tracks a server's open connections by owner. When the table is full, it evicts a connection of the owner that has
//! the most.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use tokio_util::sync::CancellationToken;

/// The principal that a connection counts against.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Debug)]
pub enum ConnectionOwner {
    /// The peer at this address has presented no valid token.
    Anonymous(IpAddr),
    /// A tenant, by name, with its apps.
    Tenant(String),
    /// An agent, by its id, or by its address until it has joined.
    Agent(String),
}

/// What a connection is doing, which determines the cost of closing it.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Debug)]
pub enum ConnectionUsage {
    /// The connection is between two requests.
    Idle,
    /// The connection carries a request that completes without waiting for an app.
    Call,
    /// The connection carries a request, with this path, that waits for an app. Clients can retry such a request.
    Follow(String),
    /// The connection carries an event stream. It is never evicted, because closing it would disconnect a framework,
    /// executor or agent.
    Subscription,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, Debug)]
pub struct ConnectionId(u64);

type Group = (ConnectionOwner, ConnectionUsage);

struct ConnectionEntry {
    group: Group,
    /// The value of `next_sequence` when the connection entered `group`.
    sequence: u64,
    eviction: CancellationToken,
}

pub struct ConnectionTable {
    capacity: usize,
    next_sequence: u64,
    authenticated_count: usize,
    entries: HashMap<ConnectionId, ConnectionEntry>,
    /// The members of each non-empty group, by sequence number.
    groups: BTreeMap<Group, BTreeMap<u64, ConnectionId>>,
}

impl ConnectionTable {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, next_sequence: 0, authenticated_count: 0, entries: HashMap::new(), groups: BTreeMap::new() }
    }

    /// Returns the limit on authenticated connections. The rest of `capacity` is reserved for new connections, so that
    /// each can present its token.
    fn get_authenticated_capacity(&self) -> usize {
        self.capacity - self.capacity.div_ceil(8)
    }

    /// Adds an anonymous connection. The table cancels `eviction` if the connection must close.
    pub fn insert(&mut self, address: IpAddr, eviction: CancellationToken) -> ConnectionId {
        if self.entries.len() >= self.capacity
            && let Some(victim) = self.select_anonymous_victim()
        {
            self.evict(victim);
        }
        let id = ConnectionId(self.next_sequence);
        self.add_entry(id, (ConnectionOwner::Anonymous(address), ConnectionUsage::Call), eviction);
        id
    }

    pub fn remove(&mut self, id: ConnectionId) {
        self.remove_entry(id);
    }

    /// Assigns a connection to the `owner` of its current request. Returns `false` if the request must be rejected.
    pub fn admit_request(&mut self, id: ConnectionId, owner: ConnectionOwner, usage: ConnectionUsage) -> bool {
        let Some(previous) = self.remove_entry(id) else { return false };
        self.add_entry(id, (owner, usage), previous.eviction);
        if self.authenticated_count <= self.get_authenticated_capacity() {
            return true;
        }
        let victim = self.select_authenticated_victim().unwrap_or(id);
        if victim != id {
            self.evict(victim);
            return true;
        }
        self.move_to_group(id, previous.group);
        false
    }

    /// Protects a connection from eviction. Returns `false` if its tenant may open no further event stream.
    ///
    /// A tenant may hold only as many event streams as remain available, so that some always remain for the next
    /// tenant, and for agents.
    pub fn admit_subscription(&mut self, id: ConnectionId) -> bool {
        let Some(entry) = self.entries.get(&id) else { return false };
        let group = (entry.group.0.clone(), ConnectionUsage::Subscription);
        let subscriptions = self.groups.iter().filter(|((_, usage), _)| *usage == ConnectionUsage::Subscription);
        let total_count: usize = subscriptions.map(|(_, members)| members.len()).sum();
        let available_count = (self.get_authenticated_capacity() * 3 / 4).saturating_sub(total_count);
        let own_count = self.groups.get(&group).map_or(0, BTreeMap::len);
        let is_admitted = match group.0 {
            ConnectionOwner::Anonymous(_) => false,
            ConnectionOwner::Tenant(_) => own_count < available_count,
            ConnectionOwner::Agent(_) => true,
        };
        if is_admitted {
            self.move_to_group(id, group);
        }
        is_admitted
    }

    /// Records that a connection's response is complete.
    pub fn mark_idle(&mut self, id: ConnectionId) {
        if let Some(ConnectionEntry {
            group: (owner @ (ConnectionOwner::Tenant(_) | ConnectionOwner::Agent(_)), _),
            ..
        }) = self.entries.get(&id)
        {
            self.move_to_group(id, (owner.clone(), ConnectionUsage::Idle));
        }
    }

    /// Returns the oldest anonymous connection of the address that has the most.
    fn select_anonymous_victim(&self) -> Option<ConnectionId> {
        let anonymous = self.groups.iter().take_while(|((owner, _), _)| matches!(owner, ConnectionOwner::Anonymous(_)));
        let oldest = anonymous.filter_map(|(_, members)| Some((members.len(), members.first_key_value()?)));
        let (_, (_, id)) = oldest.max_by_key(|(count, (sequence, _))| (*count, std::cmp::Reverse(**sequence)))?;
        Some(*id)
    }

    /// Returns a connection of the owner that has the most evictable ones.
    fn select_authenticated_victim(&self) -> Option<ConnectionId> {
        let mut counts = BTreeMap::<&ConnectionOwner, usize>::new();
        for ((owner, usage), members) in &self.groups {
            if !matches!(owner, ConnectionOwner::Anonymous(_)) && *usage != ConnectionUsage::Subscription {
                *counts.entry(owner).or_default() += members.len();
            }
        }
        // In a tie, a tenant's connection is evicted rather than an agent's.
        let (owner, count) =
            counts.into_iter().max_by_key(|(owner, count)| (*count, matches!(owner, ConnectionOwner::Tenant(_))))?;
        let get_members = |usage| self.groups.get(&(owner.clone(), usage));
        let majority_calls = get_members(ConnectionUsage::Call).filter(|calls| calls.len() * 2 > count);
        if let Some(members) = get_members(ConnectionUsage::Idle).or(majority_calls) {
            return members.values().next().copied();
        }
        // The newest follower is evicted. Otherwise reconnecting followers would evict each other in a cycle.
        let followers =
            self.groups.iter().filter(|(group, _)| group.0 == *owner && matches!(group.1, ConnectionUsage::Follow(_)));
        let newest = followers.filter_map(|(_, members)| Some((members.len(), members.last_key_value()?)));
        let (_, (_, id)) = newest.max_by_key(|(count, (sequence, _))| (*count, **sequence))?;
        Some(*id)
    }

    fn evict(&mut self, id: ConnectionId) {
        if let Some(entry) = self.remove_entry(id) {
            entry.eviction.cancel();
        }
    }

    fn move_to_group(&mut self, id: ConnectionId, group: Group) {
        if let Some(entry) = self.remove_entry(id) {
            self.add_entry(id, group, entry.eviction);
        }
    }

    fn add_entry(&mut self, id: ConnectionId, group: Group, eviction: CancellationToken) {
        let sequence = self.next_sequence;
        self.next_sequence += 1;
        self.authenticated_count += usize::from(!matches!(group.0, ConnectionOwner::Anonymous(_)));
        self.groups.entry(group.clone()).or_default().insert(sequence, id);
        self.entries.insert(id, ConnectionEntry { group, sequence, eviction });
    }

    fn remove_entry(&mut self, id: ConnectionId) -> Option<ConnectionEntry> {
        let entry = self.entries.remove(&id)?;
        self.authenticated_count -= usize::from(!matches!(entry.group.0, ConnectionOwner::Anonymous(_)));
        let members = self.groups.get_mut(&entry.group).expect("every entry is in its group");
        members.remove(&entry.sequence);
        if members.is_empty() {
            self.groups.remove(&entry.group);
        }
        Some(entry)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CAPACITY: usize = 64;

    fn insert_connection(table: &mut ConnectionTable, host: u8) -> (ConnectionId, CancellationToken) {
        let eviction = CancellationToken::new();
        (table.insert([10, 0, 0, host].into(), eviction.clone()), eviction)
    }

    /// Returns `None` if the request or subscription is rejected.
    fn open_connection(
        table: &mut ConnectionTable,
        owner: &ConnectionOwner,
        usage: ConnectionUsage,
    ) -> Option<CancellationToken> {
        let (id, eviction) = insert_connection(table, 1);
        let is_admitted = match usage {
            ConnectionUsage::Subscription => {
                table.admit_request(id, owner.clone(), ConnectionUsage::Call) && table.admit_subscription(id)
            }
            usage => table.admit_request(id, owner.clone(), usage),
        };
        if !is_admitted {
            table.remove(id);
        }
        is_admitted.then_some(eviction)
    }

    fn open_many_connections(
        table: &mut ConnectionTable,
        owner: &ConnectionOwner,
        usage: ConnectionUsage,
    ) -> Vec<CancellationToken> {
        (0..4 * CAPACITY).filter_map(|_| open_connection(table, owner, usage.clone())).collect()
    }

    fn count_open_connections(connections: &[CancellationToken]) -> usize {
        connections.iter().filter(|eviction| !eviction.is_cancelled()).count()
    }

    #[test]
    fn anonymous_flood_evicts_only_connections_from_its_own_address() {
        let mut table = ConnectionTable::new(CAPACITY);
        let authenticated =
            open_connection(&mut table, &ConnectionOwner::Tenant("a".into()), ConnectionUsage::Call).unwrap();
        let (_, other_host) = insert_connection(&mut table, 2);
        let flood = Vec::from_iter((0..4 * CAPACITY).map(|_| insert_connection(&mut table, 1).1));
        assert_eq!(count_open_connections(&[authenticated, other_host]), 2);
        assert_eq!(count_open_connections(&flood), CAPACITY - 2);
    }

    #[test]
    fn two_flooding_tenants_get_equal_shares_and_evict_no_agent() {
        let mut table = ConnectionTable::new(CAPACITY);
        let agent = ConnectionOwner::Agent("agent-1".into());
        let agent_connections = [ConnectionUsage::Subscription, ConnectionUsage::Call]
            .map(|usage| open_connection(&mut table, &agent, usage).unwrap());
        let followers = open_many_connections(
            &mut table,
            &ConnectionOwner::Tenant("a".into()),
            ConnectionUsage::Follow("/log".into()),
        );
        assert_eq!(count_open_connections(&followers), 54);
        let calls = open_many_connections(&mut table, &ConnectionOwner::Tenant("b".into()), ConnectionUsage::Call);
        assert_eq!(
            [
                count_open_connections(&followers),
                count_open_connections(&calls),
                count_open_connections(&agent_connections)
            ],
            [27, 27, 2]
        );
    }

    #[test]
    fn followers_of_one_log_do_not_lock_out_their_own_tenant() {
        let mut table = ConnectionTable::new(CAPACITY);
        let tenant = ConnectionOwner::Tenant("a".into());
        open_many_connections(&mut table, &tenant, ConnectionUsage::Follow("/log".into()));
        let usages =
            [ConnectionUsage::Call, ConnectionUsage::Follow("/other-log".into()), ConnectionUsage::Subscription];
        let connections = usages.map(|usage| open_connection(&mut table, &tenant, usage).unwrap());
        open_many_connections(&mut table, &tenant, ConnectionUsage::Follow("/log".into()));
        assert_eq!(count_open_connections(&connections), 3);
    }

    #[test]
    fn subscriptions_are_not_evicted_and_leave_capacity_for_other_tenants() {
        let mut table = ConnectionTable::new(CAPACITY);
        let first =
            open_many_connections(&mut table, &ConnectionOwner::Tenant("a".into()), ConnectionUsage::Subscription);
        let second =
            open_many_connections(&mut table, &ConnectionOwner::Tenant("b".into()), ConnectionUsage::Subscription);
        open_many_connections(&mut table, &ConnectionOwner::Tenant("c".into()), ConnectionUsage::Call);
        assert_eq!([count_open_connections(&first), count_open_connections(&second)], [21, 11]);
        assert!(
            open_connection(&mut table, &ConnectionOwner::Agent("agent-1".into()), ConnectionUsage::Subscription)
                .is_some()
        );
    }
}
