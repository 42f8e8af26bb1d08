//! Builds the messages that explain why an app is waiting. The status page turns the app ids and agent ids in them into
//! links.

use super::MasterState;
use super::apps::{App, DriverState};
use super::tenants::build_policy;
use crate::allocator::PendingReason;
use firesteel_protocol::api::Pool;
use firesteel_protocol::{AgentId, AppId, Resources, sanitize_text};
use std::{cmp::Reverse, collections::BTreeMap, time::Duration};

/// An app that held a core this recently is between time slices, and is not reported as waiting.
const TIME_SLICE_GRACE_PERIOD: Duration = Duration::from_secs(2);
/// The maximum number of apps, or of guarantees, that one message names.
const MAX_LISTED_CAUSES: usize = 3;
const MAX_APP_NAME_CHARS: usize = 40;

/// Computes the wait reasons of the apps in one listing.
pub struct WaitReasons<'a> {
    cluster: &'a MasterState,
    /// A cache of each agent's apps, sorted by descending CPU usage if the key's flag is true, and by memory usage
    /// otherwise. Many apps may wait for the same agent.
    top_consumers: BTreeMap<(AgentId, bool), Vec<(&'a AppId, Resources)>>,
}

/// Formats those resources of `amount` (CPU, memory or both) that are nonzero in `deficit`.
fn format_scarce(amount: Resources, deficit: Resources) -> String {
    let formatted = amount.to_string();
    let (cpus, memory) = formatted.split_once(", ").expect("Resources displays cores, a comma, and then memory");
    match (deficit.cpu_millis > 0, deficit.memory_millis > 0) {
        (true, false) => cpus.into(),
        (false, true) => memory.into(),
        _ => format!("{cpus} and {memory}"),
    }
}

fn describe_pool(pool: &Pool) -> String {
    let error = pool.status_message.as_ref().map(|error| format!(": {error}"));
    format!("waiting for an agent from {}{}", pool.name, error.unwrap_or_default())
}

impl<'a> WaitReasons<'a> {
    pub fn new(cluster: &'a MasterState) -> Self {
        Self { cluster, top_consumers: BTreeMap::new() }
    }

    /// Returns why a queued app has not started, why a running app has no core, or that its driver's agent is lost.
    pub fn get_wait_reason(&mut self, id: &AppId, app: &App) -> Option<String> {
        let cluster = self.cluster;
        let is_queued = matches!(app.driver, DriverState::Queued(_));
        if let Some(error) = &cluster.pending_writes.error
            && (is_queued || cluster.pending_writes.blocking_apps.contains(id))
        {
            return Some(format!("waiting for space on the master's disk: {error}"));
        }
        if is_queued && cluster.is_revoked(&app.tenant) {
            return Some(format!(
                "tenant {0} is revoked; `firesteel tenant token {0}` lets its apps start",
                app.tenant
            ));
        }
        let (requested, pending_reason) = match app.driver {
            DriverState::Queued(client) => cluster.allocator.find_pending_reason(client)?,
            DriverState::Unreachable { .. } => {
                return Some(format!("its driver runs on {}, which the master has lost", app.attempts.last()?.agent));
            }
            _ if app.last_held_core_at.is_some_and(|held_at| cluster.now - held_at < TIME_SLICE_GRACE_PERIOD) => {
                return None;
            }
            _ => {
                let mut clients =
                    app.framework_ids().flat_map(|framework| cluster.frameworks[framework].clients.values());
                clients.find_map(|client| cluster.allocator.find_pending_reason(*client))?
            }
        };
        Some(self.describe_pending_reason(id, requested, pending_reason))
    }

    fn describe_pending_reason(&mut self, id: &AppId, requested: Resources, pending_reason: PendingReason) -> String {
        match pending_reason {
            PendingReason::NoAgent => {
                let causes = Vec::from_iter(self.describe_missing_agents(requested));
                match (causes.is_empty(), self.cluster.agents.is_empty()) {
                    (false, _) => causes.join("; "),
                    (true, true) => "no agent has joined; start one with `firesteel agent`".into(),
                    (true, false) => "no agent takes new work; start another with `firesteel agent`".into(),
                }
            }
            PendingReason::TooLarge { largest } => {
                let causes = Vec::from_iter(self.describe_missing_agents(requested));
                let hint =
                    if causes.is_empty() { "start a larger one, or ask for less".into() } else { causes.join("; ") };
                format!("it asks for {requested}, and no agent is that large (the largest has {largest}); {hint}")
            }
            PendingReason::GroupLimit { group, limit, allocated: held } => {
                let deficit = held + requested - limit;
                let [requested, limit, held] = [requested, limit, held].map(|amount| format_scarce(amount, deficit));
                format!("waiting for {requested}, but tenant {group} is limited to {limit} and holds {held}")
            }
            PendingReason::AppLimit { limit } => {
                let deficit = self.cluster.allocator.get_app_usage(id) + requested - limit;
                let [requested, limit] = [requested, limit].map(|amount| format_scarce(amount, deficit));
                format!("waiting for {requested}, but its own --cpus or --mem limits it to {limit}")
            }
            PendingReason::Guarantees { group, available } => {
                self.describe_guarantees(&group, requested, requested - available)
            }
            PendingReason::TooManyDrivers { limit } => {
                let memory_description =
                    limit.map(|(group, limit)| format!("the {} that tenant {group} is limited to", limit.memory()));
                let memory_description = memory_description.unwrap_or_else(|| "each agent's memory".into());
                format!("waiting for another app to end: drivers may take a quarter of {memory_description}")
            }
            PendingReason::InUse { agent, free } => self.describe_top_consumers(id, requested, agent, free),
            PendingReason::Reserved => {
                format!("waiting for {requested}; what is free is kept for an app that comes first")
            }
        }
    }

    /// Returns an autoscaler pool whose agents could supply `requested`, preferring a pool that reports an error.
    fn find_pool(&self, requested: Resources) -> Option<&'a Pool> {
        self.cluster
            .iter_live_pools()
            .filter(|pool| pool.job_resources.contains(requested))
            .max_by_key(|pool| pool.status_message.is_some())
    }

    /// Describes an agent that is large enough for `requested` but accepts no new work, and a pool that could add such
    /// an agent.
    fn describe_missing_agents(&self, requested: Resources) -> impl Iterator<Item = String> {
        let mut large_agents =
            self.cluster.agents.iter().filter(|(_, agent)| agent.registration.resources.contains(requested));
        let closed_agent = large_agents.next().map(|(id, _)| {
            let agent = self.cluster.describe_agent(id);
            match agent.reason {
                Some(reason) => format!("{id} is {}: {reason}", agent.state),
                None if agent.draining => format!("{id} is being drained"),
                None => format!("the address of {id} is being checked"),
            }
        });
        closed_agent.into_iter().chain(self.find_pool(requested).map(describe_pool))
    }

    fn describe_guarantees(&self, own_group: &str, requested: Resources, deficit: Resources) -> String {
        let other_groups = self.cluster.groups.iter().filter(|(name, _)| *name != own_group);
        let guarantees = other_groups.map(|(name, group)| (name, build_policy(&group.settings).guarantee));
        let relevant = guarantees.filter(|(_, guarantee)| guarantee.capped_at(deficit) != Resources::NONE);
        let descriptions = relevant
            .take(MAX_LISTED_CAUSES)
            .map(|(name, guarantee)| format!("; tenant {name} is guaranteed {}", format_scarce(guarantee, deficit)));
        format!("waiting for {}{}", format_scarce(requested, deficit), String::from_iter(descriptions))
    }

    fn describe_top_consumers(&mut self, id: &AppId, requested: Resources, agent: AgentId, free: Resources) -> String {
        let cluster = self.cluster;
        let deficit = requested - free;
        let mut reason = format!("waiting for {}", format_scarce(requested, deficit));
        if free.capped_at(deficit) != Resources::NONE {
            reason += &format!(", and {agent} has only {} free", format_scarce(free, deficit));
        }
        let is_cpu_scarce = deficit.cpu_millis > 0;
        let consumers = self.top_consumers.entry((agent, is_cpu_scarce)).or_insert_with_key(|(agent, _)| {
            let get_amount = |used: Resources| if is_cpu_scarce { used.cpu_millis } else { used.memory_millis };
            let mut consumers = Vec::from_iter(cluster.allocator.sum_app_usage_on(agent));
            consumers.retain(|(consumer_id, used)| get_amount(*used) > 0 && cluster.apps.contains_key(consumer_id));
            consumers.sort_by_key(|(_, used)| Reverse(get_amount(*used)));
            consumers
        });
        for (consumer_id, used) in
            consumers.iter().filter(|(consumer_id, _)| *consumer_id != id).take(MAX_LISTED_CAUSES)
        {
            let App { tenant, name, .. } = &cluster.apps[*consumer_id];
            let name = sanitize_text(name, MAX_APP_NAME_CHARS);
            reason += &format!("; {consumer_id} of {tenant} holds {} ({name})", format_scarce(*used, deficit));
        }
        if let Some(pool) = self.find_pool(requested).filter(|pool| pool.status_message.is_some()) {
            reason += &format!("; also {}", describe_pool(pool));
        }
        reason
    }
}
