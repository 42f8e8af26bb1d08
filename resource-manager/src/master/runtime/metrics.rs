//! Prometheus metrics. Counters reset to 0 when the master restarts.

use super::Runtime;
use firesteel_protocol::Resources;
use firesteel_protocol::activity::Totals;
use firesteel_protocol::api::{AgentState, AppState, OfferState};
use prometheus_client::encoding::text;
use prometheus_client::metrics::{counter::Counter, family::Family, gauge::Gauge};
use prometheus_client::registry::Registry;
use std::{collections::BTreeMap, sync::atomic::AtomicU64};

pub const METRICS_CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// `prometheus_client` does not escape label values, so only state names and tenant names are used, which need no
/// escaping.
type Labels = Vec<(&'static str, String)>;

/// A counter of RDD work: its name, its help text, and the function that reads it from a report's totals.
type WorkCounter = (&'static str, &'static str, fn(&Totals) -> u64);
const WORK_COUNTERS: [WorkCounter; 6] = [
    ("jobs", "Jobs that RDD apps have started", |totals| totals.jobs),
    ("rdd_tasks_succeeded", "RDD tasks that succeeded", |totals| totals.succeeded_tasks),
    ("rdd_tasks_failed", "Attempts at RDD tasks that failed or were lost", |totals| totals.failed_tasks),
    ("shuffle_written_bytes", "What map tasks wrote", |totals| totals.shuffled_bytes),
    ("shuffle_fetched_bytes", "What crossed between executors, of shuffles and cached blocks", |totals| {
        totals.fetched_bytes
    }),
    ("spilled_bytes", "What tasks wrote to disk for want of memory", |totals| totals.spilled_bytes),
];

/// The sums of [`WORK_COUNTERS`] for each tenant.
#[derive(Default)]
pub struct WorkCounters(BTreeMap<String, [u64; WORK_COUNTERS.len()]>);

impl WorkCounters {
    pub fn add_work(&mut self, tenant: &str, before: Totals, after: Totals) {
        for (sum, (.., get_count)) in self.0.entry(tenant.into()).or_default().iter_mut().zip(WORK_COUNTERS) {
            *sum = sum.saturating_add(get_count(&after).saturating_sub(get_count(&before)));
        }
    }
}

struct MetricsBuilder(Registry);

impl MetricsBuilder {
    /// Registers a gauge. Entries of `values` with the same labels are summed.
    fn add_gauge(&mut self, name: &str, help: &str, values: impl IntoIterator<Item = (Labels, f64)>) {
        let family = Family::<Labels, Gauge<f64, AtomicU64>>::default();
        for (labels, value) in values {
            family.get_or_create(&labels).inc_by(value);
        }
        self.0.register(name, help, family);
    }

    fn add_counter(&mut self, name: &str, help: &str, values: impl IntoIterator<Item = (Labels, u64)>) {
        let family = Family::<Labels, Counter>::default();
        for (labels, value) in values {
            family.get_or_create(&labels).inc_by(value);
        }
        self.0.register(name, help, family);
    }

    fn add_resource_gauges(&mut self, prefix: &str, help: &str, values: &[(Labels, Resources)]) {
        let map_values = |amount: fn(Resources) -> f64| {
            values.iter().map(move |(labels, resources)| (labels.clone(), amount(*resources)))
        };
        self.add_gauge(
            &format!("{prefix}cpus"),
            &format!("Cores {help}"),
            map_values(|resources| resources.cpu_millis as f64 / 1000.0),
        );
        self.add_gauge(
            &format!("{prefix}memory_bytes"),
            &format!("Memory {help}"),
            map_values(|resources| resources.memory().0 as f64),
        );
    }
}

fn create_state_label(state: impl ToString) -> Labels {
    vec![("state", state.to_string())]
}

fn create_tenant_label(name: &str) -> Labels {
    vec![("tenant", name.into())]
}

impl Runtime {
    pub fn encode_prometheus_metrics(&self) -> String {
        let cluster = &self.state;
        let mut builder = MetricsBuilder(Registry::with_prefix("firesteel"));
        let capacity = cluster.compute_capacity();
        let tenants = cluster.list_tenants();
        let capacity_by_state = [
            ("used", capacity.used),
            ("offered", capacity.offered),
            ("free", capacity.free),
            ("unavailable", capacity.unavailable),
        ];
        builder.add_resource_gauges(
            "",
            "on all agents",
            &capacity_by_state.map(|(name, amount)| (create_state_label(name), amount)),
        );
        let agents = cluster.list_all_agents().into_iter().map(|agent| (create_state_label(agent.state), 1.0));
        let zeros = AgentState::ALL.iter().map(|entry| (create_state_label(entry), 0.0));
        builder.add_gauge("agents", "Agents, with those lost or stopped lately", agents.chain(zeros));
        let live = Vec::from_iter(cluster.apps.iter().filter(|(_, app)| !app.state.has_ended()));
        let apps = live.iter().map(|(_, app)| (create_state_label(app.state), 1.0));
        builder.add_gauge(
            "apps",
            "Live apps",
            apps.chain([AppState::Queued, AppState::Running].map(|entry| (create_state_label(entry), 0.0))),
        );

        let zero_app_counts =
            AppState::ALL.iter().filter(|entry| entry.has_ended()).map(|entry| (create_state_label(entry), 0));
        builder.add_counter(
            "apps_ended",
            "Apps that have ended",
            cluster
                .counters
                .apps
                .iter()
                .map(|(entry, total)| (create_state_label(entry), *total))
                .chain(zero_app_counts),
        );

        let held = Vec::from_iter(tenants.iter().map(|entry| (create_tenant_label(&entry.name), entry.allocated)));
        builder.add_resource_gauges("tenant_", "held by a tenant, offers included", &held);
        let shares = tenants.iter().map(|entry| (create_tenant_label(&entry.name), entry.share));
        builder.add_gauge("tenant_share", "The larger of a tenant's parts of CPU and memory", shares);
        let fair_shares = tenants.iter().map(|entry| (create_tenant_label(&entry.name), entry.fair_share));
        builder.add_gauge("tenant_fair_share", "The share that is a tenant's due, while it has apps", fair_shares);

        builder.add_gauge(
            "offers_outstanding",
            "Offers not yet answered",
            [(vec![], cluster.allocator.offers().len() as f64)],
        );
        let zero_offer_counts = OfferState::ALL
            .iter()
            .filter(|entry| **entry != OfferState::Outstanding)
            .map(|entry| (create_state_label(entry), 0));
        builder.add_counter(
            "offers",
            "Offers that have ended",
            cluster
                .counters
                .offers
                .iter()
                .map(|(entry, total)| (create_state_label(entry), *total))
                .chain(zero_offer_counts),
        );
        builder.add_counter(
            "inverse_offers",
            "Calls to return leases",
            [(vec![], cluster.counters.inverse_offer_count)],
        );
        let tasks = cluster
            .iter_live_tasks()
            .map(|task| (create_state_label(task.listing.state), 1.0))
            .chain([(create_state_label("running"), 0.0)]);
        builder.add_gauge("tasks", "Live leases and command tasks", tasks);
        let ended = cluster
            .counters
            .tasks
            .iter()
            .map(|(entry, count)| (create_state_label(entry), *count))
            .chain([(create_state_label("finished"), 0)]);
        builder.add_counter("tasks_ended", "Leases and command tasks that have ended", ended);

        for (index, (name, help, _)) in WORK_COUNTERS.into_iter().enumerate() {
            let count = |name: &str| self.work_counters.0.get(name).map_or(0, |sums| sums[index]);
            builder.add_counter(
                name,
                help,
                tenants.iter().map(|entry| (create_tenant_label(&entry.name), count(&entry.name))),
            );
        }
        let cached =
            live.iter().filter_map(|(id, app)| Some((&app.tenant, self.app_histories.get_latest_activity(id)?)));
        let cached = cached.flat_map(|(name, activity)| activity.cached_rdds.values().map(move |rdd| (name, rdd)));
        let cached = cached.filter(|(_, rdd)| rdd.freed_at.is_none());
        let zeros = tenants.iter().map(|entry| (create_tenant_label(&entry.name), 0.0));
        let bytes = cached.clone().map(|(name, rdd)| (create_tenant_label(name), rdd.get_total_bytes() as f64));
        builder.add_gauge("cache_bytes", "Cached blocks, in memory or on disk", bytes.chain(zeros.clone()));
        let partitions = cached.map(|(name, rdd)| (create_tenant_label(name), rdd.cached_partitions as f64));
        builder.add_gauge("cache_partitions", "Cached partitions", partitions.chain(zeros));

        let mut exposition = String::new();
        text::encode(&mut exposition, &builder.0).expect("writing to a String cannot fail");
        exposition
    }
}
