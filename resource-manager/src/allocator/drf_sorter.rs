//! Weighted dominant resource fairness (DRF) over a tree: tenants, any roles within them, apps, and their clients.

use firesteel_protocol::Resources;
use std::cmp::{Ordering, Reverse};
use std::collections::{BTreeMap, BinaryHeap};

/// The limit of a group that has none.
pub const UNLIMITED: Resources = Resources { cpu_millis: u64::MAX, memory_millis: u64::MAX };

/// The weight, limit and guarantee of a group, which determine its share among its siblings.
#[derive(Clone, Copy, PartialEq, Debug)]
pub struct Policy {
    pub weight: f64,
    pub limit: Resources,
    /// While the group has less than this, it has priority over its siblings. Other groups' non-revocable allocations
    /// may not use these resources.
    pub guarantee: Resources,
}

impl Default for Policy {
    fn default() -> Self {
        Self { weight: 1.0, limit: UNLIMITED, guarantee: Resources::NONE }
    }
}

/// Determines how long resources are held, and whether they can be revoked.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum AllocationKind {
    /// Held until the task ends.
    NonRevocable,
    /// Held by a driver or an executor, until its app ends.
    ProcessOverhead,
    /// A leased core, with its working memory.
    CpuLease,
    /// Leased memory for blocks. It counts when memory is contended, but does not reduce its holder's share of cores.
    MemoryLease,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Debug)]
pub struct NodeId(pub(super) usize);

#[derive(Clone, Copy, Default)]
pub struct Node {
    pub parent: Option<NodeId>,
    pub policy: Policy,
    /// The resources of the node's allocations and outstanding offers.
    pub allocated: Resources,
    pub non_revocable: Resources,
    memory_leases: Resources,
    /// The node's recent usage in excess of its siblings', as a share. It is added to the dominant share, so that cores
    /// that do not divide evenly are time-sliced.
    usage_surplus: f64,
    allocation_count: u64,
    creation_order: u64,
}

/// The sort key of a node. The lowest is served first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    share_key: ShareKey,
    allocation_count: u64,
    creation_order: u64,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct ShareKey {
    is_guarantee_met: bool,
    /// The weighted share in units of 10^-15. An integer is used because it has a total order.
    share: i64,
}

/// The share by which clients are ranked: the memory share for memory-only requests, and otherwise the dominant share.
#[derive(Clone, Copy, PartialEq)]
pub enum ShareMetric {
    Dominant,
    Memory,
}

#[derive(Clone, Default)]
pub struct DrfSorter {
    pub total: Resources,
    nodes: Vec<Node>,
    free_ids: Vec<NodeId>,
    created_node_count: u64,
}

impl Node {
    pub fn get_remaining_quota(&self) -> Resources {
        self.policy.limit - self.allocated
    }

    /// Returns the node's dominant share of `total`, excluding memory leases, divided by its weight.
    fn get_dominant_share(&self, total: Resources) -> f64 {
        let allocated = self.allocated - self.memory_leases;
        compute_fraction(allocated.cpu_millis, total.cpu_millis)
            .max(compute_fraction(allocated.memory_millis, total.memory_millis))
            / self.policy.weight
    }

    fn get_share_key(&self, total: Resources, metric: ShareMetric) -> ShareKey {
        let (allocated, guarantee) = (self.allocated, self.policy.guarantee);
        let (is_guarantee_met, share) = match metric {
            ShareMetric::Dominant => {
                (allocated.cpu_millis >= guarantee.cpu_millis, self.get_dominant_share(total) + self.usage_surplus)
            }
            ShareMetric::Memory => (
                allocated.memory_millis >= guarantee.memory_millis,
                compute_fraction(allocated.memory_millis, total.memory_millis) / self.policy.weight,
            ),
        };
        ShareKey { is_guarantee_met, share: (share * 1e15).round() as i64 }
    }

    fn get_rank(&self, total: Resources, metric: ShareMetric) -> Rank {
        Rank {
            share_key: self.get_share_key(total, metric),
            allocation_count: self.allocation_count,
            creation_order: self.creation_order,
        }
    }
}

pub fn compute_fraction(amount: u64, total: u64) -> f64 {
    amount as f64 / total.max(1) as f64
}

impl std::ops::Index<NodeId> for DrfSorter {
    type Output = Node;

    fn index(&self, id: NodeId) -> &Node {
        &self.nodes[id.0]
    }
}

impl DrfSorter {
    pub fn add_node(&mut self, parent: Option<NodeId>, policy: Policy) -> NodeId {
        self.created_node_count += 1;
        let id = self.free_ids.pop().unwrap_or(NodeId(self.nodes.len()));
        self.nodes.resize(self.nodes.len().max(id.0 + 1), Node::default());
        self.nodes[id.0] = Node { parent, policy, creation_order: self.created_node_count, ..Node::default() };
        id
    }

    /// Removes node `id`, which must have no resources and no children. Its id will be reused.
    pub fn remove_node(&mut self, id: NodeId) {
        self.free_ids.push(id);
    }

    pub fn set_policy(&mut self, id: NodeId, policy: Policy) {
        self.nodes[id.0].policy = policy;
    }

    /// Iterates over node `id` and then its ancestors.
    pub fn iter_ancestry(&self, id: NodeId) -> impl Iterator<Item = NodeId> {
        std::iter::successors(Some(id), |id| self[*id].parent)
    }

    pub fn get_top_level_group(&self, id: NodeId) -> NodeId {
        self.iter_ancestry(id).last().unwrap_or(id)
    }

    /// Returns how much more node `id` may be allocated without exceeding its own limit or that of an ancestor.
    pub fn get_remaining_quota(&self, id: NodeId) -> Resources {
        self.iter_ancestry(id).fold(UNLIMITED, |quota, id| quota.capped_at(self[id].get_remaining_quota()))
    }

    /// Returns the total amount by which node `id` and its ancestors exceed their limits.
    pub fn get_limit_excess(&self, id: NodeId) -> Resources {
        self.iter_ancestry(id).map(|id| self[id].allocated - self[id].policy.limit).sum()
    }

    pub fn add_allocation(&mut self, id: NodeId, amount: Resources, kind: AllocationKind) {
        self.update_allocation(id, amount, kind, |allocated, amount| *allocated += amount);
    }

    pub fn subtract_allocation(&mut self, id: NodeId, amount: Resources, kind: AllocationKind) {
        self.update_allocation(id, amount, kind, |allocated, amount| *allocated -= amount);
    }

    fn update_allocation(
        &mut self,
        id: NodeId,
        amount: Resources,
        kind: AllocationKind,
        apply: impl Fn(&mut Resources, Resources),
    ) {
        let mut next = Some(id);
        while let Some(id) = next {
            let node = &mut self.nodes[id.0];
            apply(&mut node.allocated, amount);
            match kind {
                AllocationKind::NonRevocable | AllocationKind::ProcessOverhead => {
                    apply(&mut node.non_revocable, amount)
                }
                AllocationKind::MemoryLease => apply(&mut node.memory_leases, amount),
                AllocationKind::CpuLease => {}
            }
            next = node.parent;
        }
    }

    /// Returns the shares of node `id` and its ancestors, top-level group first. A greater path has a lower priority.
    pub fn get_share_path(&self, id: NodeId, metric: ShareMetric) -> Vec<impl Ord + use<>> {
        let mut path = Vec::from_iter(self.iter_ancestry(id).map(|id| self[id].get_share_key(self.total, metric)));
        path.reverse();
        path
    }

    /// Compares the shares of two clients at the level of the tree where their paths diverge.
    pub fn compare_shares(&self, first: NodeId, second: NodeId, metric: ShareMetric) -> Ordering {
        let [first, second] = [first, second].map(|id| Vec::from_iter(self.iter_ancestry(id)));
        let divergence = first.into_iter().rev().zip(second.into_iter().rev()).find(|(first, second)| first != second);
        divergence.map_or(Ordering::Equal, |(first, second)| {
            self[first].get_share_key(self.total, metric).cmp(&self[second].get_share_key(self.total, metric))
        })
    }

    /// Progressive filling: calls `serve` for whichever of `clients` ranks lowest, until it has returned false for each.
    pub fn run_progressive_filling(
        &mut self,
        clients: &[NodeId],
        metric: ShareMetric,
        mut serve: impl FnMut(&mut Self, NodeId) -> bool,
    ) {
        // One queue per node holds its children that have a waiting client in their subtree. The root's queue is last.
        let mut queues = Vec::from_iter((0..=self.nodes.len()).map(|_| BinaryHeap::new()));
        let root = self.nodes.len();
        for (parent, children) in self.group_by_parent(clients) {
            let ranked = children.into_iter().map(|child| Reverse((self[child].get_rank(self.total, metric), child)));
            queues[parent.map_or(root, |parent| parent.0)].extend(ranked);
        }
        while !queues[root].is_empty() {
            let mut client = NodeId(root);
            while let Some(Reverse((_, lowest))) = queues[client.0].pop() {
                client = lowest;
            }
            let is_served = serve(self, client);
            let mut next = Some(client);
            while let Some(id) = next {
                let node = &mut self.nodes[id.0];
                node.allocation_count += u64::from(is_served);
                if is_served || !queues[id.0].is_empty() {
                    queues[node.parent.map_or(root, |parent| parent.0)]
                        .push(Reverse((node.get_rank(self.total, metric), id)));
                }
                next = node.parent;
            }
        }
    }

    /// Returns `clients` and their ancestors, grouped by parent.
    fn group_by_parent(&self, clients: &[NodeId]) -> BTreeMap<Option<NodeId>, Vec<NodeId>> {
        let (mut children_by_parent, mut is_visited) = (BTreeMap::<_, Vec<_>>::new(), vec![false; self.nodes.len()]);
        for client in clients {
            for id in self.iter_ancestry(*client).take_while(|id| !std::mem::replace(&mut is_visited[id.0], true)) {
                children_by_parent.entry(self[id].parent).or_default().push(id);
            }
        }
        children_by_parent
    }

    /// Accounts for `seconds` of contention for cores. A node above the weighted mean share of its siblings gains
    /// surplus, and a node below it loses surplus, by at most one core's share in total. `waiters` request more cores.
    /// Of the other `holders`, only those above the mean are included.
    pub fn update_usage_surplus(&mut self, waiters: &[NodeId], holders: &[NodeId], seconds: f64) {
        let (mut surpluses, mut holders_by_parent) = (vec![0.0; self.nodes.len()], self.group_by_parent(holders));
        for (parent, mut siblings) in self.group_by_parent(waiters) {
            // A group at its limit is not underserved, although its members may be.
            siblings.retain(|id| self[*id].get_remaining_quota().cpu_millis >= Resources::MILLIS_PER_CORE);
            if siblings.is_empty() {
                continue;
            }
            let get_share = |id: &NodeId| {
                compute_fraction(self[*id].allocated.cpu_millis, self.total.cpu_millis) / self[*id].policy.weight
            };
            let mean = |siblings: &[NodeId]| {
                let weights = siblings.iter().map(|id| self[*id].policy.weight);
                siblings.iter().map(|id| get_share(id) * self[*id].policy.weight).sum::<f64>() / weights.sum::<f64>()
            };
            let is_above_mean = |id: &NodeId| !siblings.contains(id) && get_share(id) > mean(&siblings);
            siblings
                .extend(Vec::from_iter(holders_by_parent.remove(&parent).into_iter().flatten().filter(is_above_mean)));
            let mean = mean(&siblings);
            for id in &siblings {
                let core_share =
                    compute_fraction(Resources::MILLIS_PER_CORE, self.total.cpu_millis) / self[*id].policy.weight;
                surpluses[id.0] =
                    (self[*id].usage_surplus + (get_share(id) - mean) * seconds).clamp(-core_share, core_share);
            }
        }
        self.nodes.iter_mut().zip(surpluses).for_each(|(node, surplus)| node.usage_surplus = surplus);
    }
}
