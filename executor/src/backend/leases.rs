//! The executor's side of its leases: the Mesos executor API, on which each lease is a task.

use crate::memory::{MemoryMonitor, STORAGE_FRACTION, shrink_memory};
use crate::messages::FromExecutor;
use crate::task::Executor;
use firesteel_protocol::leases::{CPU_LEASE, EXECUTOR_OVERHEAD};
use firesteel_protocol::mesos::executor::{Call, Environment, Event};
use firesteel_protocol::mesos::{Source, TaskState, TaskStatus};
use firesteel_protocol::{Client, ClientError, Resources, TaskId};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

/// How often an executor sends a heartbeat to its driver.
pub const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);

/// How far blocks may exceed the leased memory for each core, so that none spills while a memory lease is pending.
const OVERCOMMIT_BYTES_PER_CORE: u64 = 64 << 20;
const DEMAND_REPORT_THRESHOLD_BYTES: u64 = 16 << 20;
const BUSY_CHECK_INTERVAL: Duration = Duration::from_millis(10);
const IDLE_CHECK_INTERVAL: Duration = Duration::from_millis(250);

struct Leases {
    executor: Arc<Executor>,
    active: BTreeMap<TaskId, Resources>,
    status_updates: UnboundedSender<(TaskId, TaskState)>,
    memory_monitor: MemoryMonitor,
}

/// Keeps `executor` within its leases, and sends its heartbeats and memory demand to the driver through `report`.
/// Returns when the agent sends `SHUTDOWN` or disconnects.
pub(crate) async fn run_lease_loop(
    executor: Arc<Executor>,
    environment: &Environment,
    report: impl Fn(FromExecutor),
) -> Result<(), ClientError> {
    let agent = Client::new(&environment.agent_address, environment.token.clone());
    let mut events = agent
        .subscribe::<Event>(Environment::PATH, &environment.wrap_call(Call::Subscribe { subscribe: None }))
        .await?;
    let (status_updates, mut pending_updates) = unbounded_channel();
    let memory_monitor = MemoryMonitor::new(executor.blocks().clone(), executor.limits());
    let mut leases = Leases { executor, active: BTreeMap::new(), status_updates, memory_monitor };

    let send = async {
        while let Some((lease, state)) = pending_updates.recv().await {
            let status = TaskStatus::new(lease, state, Source::Executor).with_uuid();
            agent.post_call(Environment::PATH, None, &environment.wrap_call(Call::update(status))).await?;
        }
        Ok(())
    };
    let receive = async {
        let (mut reported_bytes, mut last_heartbeat) = (0, Instant::now());
        loop {
            let interval = if leases.count_cores() > 0 { BUSY_CHECK_INTERVAL } else { IDLE_CHECK_INTERVAL };
            match tokio::time::timeout(interval, events.next()).await.ok().transpose()? {
                Some(None | Some(Event::Shutdown)) => return Ok(()),
                Some(Some(Event::Launch { launch })) => {
                    leases.add_lease(
                        launch.task.task_id,
                        Resources::from_mesos(&launch.task.resources).unwrap_or_default(),
                    );
                }
                Some(Some(Event::Kill { kill })) => leases.release_lease(kill.task_id),
                _ => {}
            }
            if last_heartbeat.elapsed() >= HEARTBEAT_INTERVAL {
                last_heartbeat = Instant::now();
                report(FromExecutor::Heartbeat);
            }
            leases.check_memory();
            let demand_bytes = leases.get_memory_demand();
            if demand_bytes.abs_diff(reported_bytes) >= DEMAND_REPORT_THRESHOLD_BYTES {
                reported_bytes = demand_bytes;
                report(FromExecutor::MemoryDemand(demand_bytes));
            }
        }
    };
    tokio::select! {
        result = send => result,
        result = receive => result,
    }
}

impl Leases {
    fn add_lease(&mut self, id: TaskId, resources: Resources) {
        tracing::debug!(lease_id = id.0, ?resources, "lease added");
        self.active.insert(id.clone(), resources);
        self.update_memory_limit();
        if resources.cpu_millis > 0 {
            self.executor.add_slot();
        }
        let _ = self.status_updates.send((id, TaskState::Running));
    }

    /// Releases the lease `id`: a CPU lease immediately, and a memory lease after the excess blocks have been evicted.
    fn release_lease(&mut self, id: TaskId) {
        let Some(resources) = self.active.remove(&id) else { return };
        tracing::debug!(lease_id = id.0, ?resources, "releasing lease");
        self.update_memory_limit();
        let (executor, status_updates) = (self.executor.clone(), self.status_updates.clone());
        if resources.cpu_millis > 0 {
            executor.remove_slot();
            return drop(status_updates.send((id, TaskState::Finished)));
        }
        tokio::task::spawn_blocking(move || {
            shrink_memory(executor.blocks());
            drop(status_updates.send((id, TaskState::Finished)));
        });
    }

    fn count_cores(&self) -> u64 {
        self.active.values().filter(|lease| lease.cpu_millis > 0).count() as u64
    }

    fn update_memory_limit(&self) {
        let memory_leases: Resources = self.active.values().copied().filter(|lease| lease.cpu_millis == 0).sum();
        let leased_bytes = ((EXECUTOR_OVERHEAD + memory_leases).memory().0 as f64 * STORAGE_FRACTION) as u64;
        let core_count = self.count_cores().max(1);
        self.executor.set_memory_limit(
            (leased_bytes + OVERCOMMIT_BYTES_PER_CORE * core_count)
                .min(self.memory_monitor.get_available_bytes(core_count)),
        );
    }

    fn check_memory(&mut self) {
        self.memory_monitor.measure_memory();
        self.update_memory_limit();
        self.memory_monitor.shrink_if_needed(self.count_cores().max(1));
    }

    /// Returns the memory needed in addition to the cores' working memory: enough for all blocks, or the process's
    /// measured use if that is more.
    fn get_memory_demand(&self) -> u64 {
        let block_demand_bytes = (self.executor.blocks().get_memory_demand() as f64 / STORAGE_FRACTION) as u64;
        block_demand_bytes
            .max(self.memory_monitor.resident_bytes.saturating_sub(CPU_LEASE.memory().0 * self.count_cores().max(1)))
    }
}
