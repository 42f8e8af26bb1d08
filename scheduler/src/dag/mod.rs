//! The DAG scheduler: a state machine that reads no clock or socket. Local mode and cluster mode both use it.
//!
//! A job starts as one result stage. If a task's lineage reaches an incomplete shuffle before it reaches a cached
//! block, the task waits for that shuffle's map stage. Cached partitions and complete shuffles are therefore skipped.
//! Recovery needs no separate code path: after a failure, the scheduler resolves the inputs of the unfinished tasks
//! again.

mod block_tracker;
mod cancellation;
mod cleaner;
mod completion;
#[cfg(test)]
mod config_tests;
mod dependents;
mod event_log;
mod failures;
#[cfg(test)]
pub(crate) mod fixtures;
mod input_checks;
#[cfg(test)]
mod invariants;
mod launch;
mod map_output_tracker;
mod map_stage_jobs;
mod planning;
mod queue;
#[cfg(test)]
mod recovery_tests;
mod replication;
mod rollback;
#[cfg(test)]
mod scalability_tests;
mod speculation;
mod stage;
mod task_inputs;
#[cfg(test)]
mod test_harness;
#[cfg(test)]
mod tests;
mod versions;

pub(crate) use event_log::EventLog;
pub use input_checks::get_changed_input_hint;
pub(crate) use launch::Demand;
pub use rollback::{JobSeries, MAX_ROLLBACKS, ROLLBACK_HINT};

use crate::accumulators::TaskUpdates;
use crate::jobs::JobId;
use crate::lineage::{RddDescriptor, Shuffle};
use crate::plan::WeakRdds;
use crate::{CallSite, Error, Result, SerializedOperator};
use block_tracker::BlockTracker;
use bytes::Bytes;
use cancellation::Cancellations;
use cleaner::Cleaner;
use dependents::Dependents;
use firesteel_executor::StorageLevel;
use firesteel_executor::messages::{
    BlockManagerId, BroadcastId, CleanupTarget, ExecutorId, FromExecutor, MapOutputLocations, RddId, ShuffleId,
    StageId, TaskId, ToExecutor,
};
use firesteel_protocol::config::Config;
use map_output_tracker::MapOutputTracker;
use replication::Replication;
use stage::{Stage, StageKind};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};
use versions::VersionTracker;

/// The last part of the error message for a result that is too large.
pub const LARGE_RESULT_HINT: &str = "use save_as_text_file, take, or an aggregation";

/// Returns the error message for a result that exceeds `max_bytes`.
pub fn format_result_too_large(max_bytes: u64) -> String {
    let limit = firesteel_protocol::Size(max_bytes);
    format!(
        "the result is too large to hold: over {limit}, the limit max_result_size (by default a fifth of the driver's memory); {LARGE_RESULT_HINT}"
    )
}

/// The work of one action: run `task_function` on `partitions` of `rdd`.
pub struct Job {
    /// The action.
    pub call_site: CallSite,
    /// The text that the status page shows for the job.
    pub description: Option<String>,
    /// The operator id of `task_function`.
    pub operator_id: RddId,
    /// The RDD whose partitions `task_function` consumes.
    pub rdd: Arc<RddDescriptor>,
    /// The partition of each task, in the order of the results.
    pub partitions: Vec<usize>,
    /// The operator that consumes a partition and returns the task's result.
    pub task_function: SerializedOperator,
    /// The job fails if the total size of its results exceeds this limit.
    pub max_result_bytes: u64,
    /// Whether `task_function` calls the closure of a `foreach`.
    pub has_side_effects: bool,
    /// Set if the action runs several jobs, each of which computes only some partitions.
    pub series: Option<Arc<JobSeries>>,
}

pub(crate) enum Event {
    JobSubmitted(JobId, Job),
    /// A job that runs only the map stage of `shuffle`, and the stages that it depends on.
    MapStageSubmitted {
        job: JobId,
        shuffle: Arc<Shuffle>,
        description: Option<String>,
    },
    JobCancelled(JobId),
    ExecutorRegistered {
        peer: BlockManagerId,
        host: String,
    },
    FromExecutor(ExecutorId, FromExecutor),
    ExecutorLost {
        id: ExecutorId,
        cause: String,
    },
    /// The executor's agent is being drained.
    ExecutorDecommissioning(ExecutorId),
    /// The app has dropped or unpersisted this RDD, shuffle or broadcast.
    Released(CleanupTarget),
    /// No running job can finish. The string is the reason.
    AbortAllJobs(String),
}

pub(crate) enum Effect {
    Send(ExecutorId, ToExecutor),
    UpdateAccumulators(TaskUpdates),
    JobEnded(JobId, Result<Vec<Bytes>>),
    /// Other hosts cannot fetch from this executor, so its agent must be excluded temporarily.
    ExcludeExecutor(ExecutorId),
    /// Too many of this executor's threads are stuck in cancelled tasks, so its process must be shut down.
    ReplaceExecutor(ExecutorId),
}

/// Totals over an app's jobs, from `Context::metrics`.
#[derive(Clone, Copy, Default, PartialEq, Eq, Debug)]
#[non_exhaustive]
pub struct Metrics {
    /// The number of stages that were started, excluding skipped stages.
    pub stages: u64,
    /// The number of tasks that succeeded, including reruns.
    pub tasks: u64,
    /// Bytes that map tasks wrote to shuffles.
    pub shuffled_bytes: u64,
    /// Bytes of shuffle data and cached blocks that executors fetched from other executors.
    pub fetched_bytes: u64,
}

/// A persisted RDD, from `Context::rdd_storage_info`.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
#[non_exhaustive]
pub struct RddStorage {
    /// The RDD's id.
    pub id: u64,
    /// The RDD's storage level.
    pub level: StorageLevel,
    /// The number of its partitions that are cached on executors.
    pub partitions: usize,
}

struct Executor {
    peer: BlockManagerId,
    host: String,
    slot_count: usize,
    /// When `slot_count` became 0. All tasks on the executor have been parked since then.
    parked_since: Option<Instant>,
    /// The number of tasks that are running or queued on the executor.
    in_flight_count: usize,
    /// When a slot became idle while queued tasks waited for other executors. `locality_idle_time` is the sum of
    /// earlier such periods.
    locality_idle_since: Option<Instant>,
    locality_idle_time: Duration,
    /// Whether it runs a task that is suspected of crashing executors. It then gets no other task.
    is_running_isolated_task: bool,
    /// Whether too many of its threads are stuck in cancelled tasks. It then gets no task.
    is_blocked: bool,
    /// The id of the first task that was launched after a fetch failure last unregistered this executor's blocks. Fetch
    /// failures of earlier tasks are duplicates.
    fetch_failure_epoch: TaskId,
    /// How often its blocks were unregistered because another host could not fetch them.
    fetch_failure_count: u32,
    /// Whether it will be shut down once its cached blocks have been copied to other executors.
    is_decommissioning: bool,
    sent_broadcasts: BTreeSet<BroadcastId>,
    /// The shuffles whose current map output locations have been sent to it.
    sent_shuffles: BTreeSet<ShuffleId>,
}

impl Executor {
    fn new(peer: BlockManagerId, host: String) -> Self {
        let (slot_count, parked_since, in_flight_count, is_running_isolated_task, sent_broadcasts, sent_shuffles) =
            Default::default();
        let (locality_idle_since, locality_idle_time) = Default::default();
        Self {
            peer,
            host,
            slot_count,
            parked_since,
            in_flight_count,
            locality_idle_since,
            locality_idle_time,
            is_running_isolated_task,
            is_blocked: false,
            fetch_failure_epoch: TaskId(0),
            fetch_failure_count: 0,
            is_decommissioning: false,
            sent_broadcasts,
            sent_shuffles,
        }
    }

    fn has_idle_slot(&self) -> bool {
        self.in_flight_count < self.slot_count && !self.is_running_isolated_task && !self.is_blocked
    }
}

struct Attempt {
    stage: StageId,
    /// The index of the task in `Stage::tasks`.
    index: usize,
    executor: ExecutorId,
    launched_at: Instant,
    has_large_input: bool,
    /// Whether it has had to retry a file operation.
    has_retried_io: bool,
    /// Whether it ends in a `foreach` or contains a `pipe`.
    has_side_effects: bool,
    /// The blocks that the attempt may compute from outdated versions. Its reports of these blocks are ignored.
    outdated_blocks: Vec<Arc<Dependents>>,
    /// Whether it was cancelled because its input is outdated. Its result is ignored.
    is_rolled_back: bool,
    /// The data that only the event log uses.
    log_data: event_log::AttemptLogData,
    /// Keeps the lineage alive, so that the task's inputs and outputs are not released while it runs.
    stage_kind: Arc<StageKind>,
    /// The RDDs of the plan that the attempt runs.
    planned_rdds: WeakRdds,
}

#[derive(Default)]
pub(crate) struct Scheduler {
    /// The effects that the caller must apply, in order.
    pub effects: Vec<Effect>,
    pub metrics: Metrics,
    /// `None` unless a master or a terminal receives progress reports.
    pub event_log: Option<EventLog>,
    pub config: Config,
    executors: BTreeMap<ExecutorId, Executor>,
    stages: BTreeMap<StageId, Stage>,
    map_stages: BTreeMap<ShuffleId, StageId>,
    /// The running jobs that have no result stage, and the shuffle that each waits for.
    map_stage_jobs: BTreeMap<JobId, ShuffleId>,
    /// The stages that may have queued tasks.
    runnable_stages: BTreeSet<StageId>,
    attempts: BTreeMap<TaskId, Attempt>,
    next_task_id: u64,
    next_speculation_check: Option<Instant>,
    block_tracker: BlockTracker,
    map_output_tracker: MapOutputTracker,
    /// The map output locations of each shuffle, built once and sent to every executor that reads the shuffle.
    map_output_cache: BTreeMap<ShuffleId, Arc<MapOutputLocations>>,
    replication: Replication,
    cleaner: Cleaner,
    versions: VersionTracker,
    /// The multi-job actions that have delivered partitions.
    job_series: Vec<Weak<JobSeries>>,
    cancellations: Cancellations,
}

impl Scheduler {
    /// Applies `event` at time `now`. Call [`launch_tasks`](Self::launch_tasks) after each batch of events.
    pub fn handle_event(&mut self, now: Instant, event: Event) {
        log_event(&event);
        self.record_event(now, &event);
        match event {
            Event::JobSubmitted(id, job) if job.partitions.is_empty() => self.end_job(id, Ok(Vec::new())),
            Event::JobSubmitted(id, job) => {
                let stage = self.add_stage(StageKind::Result(id, job));
                self.activate_stages(now, vec![stage]);
            }
            Event::MapStageSubmitted { job, shuffle, .. } => self.submit_map_stage_job(now, job, &shuffle),
            Event::JobCancelled(job) => self.abort_jobs(now, |id| (id == job).then_some(Error::Cancelled)),
            Event::AbortAllJobs(reason) => self.abort_jobs(now, |_| Some(Error::Cluster(reason.clone()))),
            Event::ExecutorRegistered { peer, host } => {
                self.executors.insert(peer.id, Executor::new(peer, host));
                self.replicate_all_blocks();
            }
            // An executor that was marked lost may still send messages, which are ignored.
            Event::FromExecutor(id, _) if !self.executors.contains_key(&id) => {}
            Event::FromExecutor(id, message) => match message {
                FromExecutor::SlotCount(slot_count) => self.handle_slot_count(now, id, slot_count),
                FromExecutor::TaskFinished(report) => self.handle_task_end(now, report),
                FromExecutor::Stopping(task) => self.cancellations.handle_stopping(now, task),
                FromExecutor::Stopped(task) => self.cancellations.handle_stopped(task),
                FromExecutor::Block(report) => self.handle_block_report(now, id, report),
                FromExecutor::BlockReplicated(block, checksum, is_stored) => {
                    self.handle_copy_end(id, block, checksum, is_stored)
                }
                FromExecutor::LargeInput(task) => {
                    _ = self.attempts.entry(task).and_modify(|attempt| attempt.has_large_input = true)
                }
                FromExecutor::RetryingIo(task) => {
                    self.attempts.entry(task).and_modify(|attempt| attempt.has_retried_io = true);
                }
                FromExecutor::Heartbeat | FromExecutor::MemoryDemand(_) | FromExecutor::Parked(..) => {}
            },
            Event::ExecutorLost { id, cause } => self.handle_executor_loss(now, id, &cause),
            Event::ExecutorDecommissioning(id) => self.decommission_executor(id),
            Event::Released(target) => {
                if let CleanupTarget::Rdd(id) = target {
                    self.versions.remove_rdd(id);
                }
                self.release_data(target);
            }
        }
        self.deliver_ended_jobs(now);
    }

    /// Returns whether `executor` holds a cached block or a map output.
    pub fn holds_blocks(&self, executor: ExecutorId) -> bool {
        self.block_tracker.has_blocks_on(executor) || self.map_output_tracker.has_outputs_on(executor)
    }

    /// Returns the id, call site, finished task count and total task count of each running job's last stage.
    pub fn list_job_progress(&self) -> impl Iterator<Item = (JobId, &CallSite, usize, usize)> {
        let result_jobs = self.stages.values().filter_map(|stage| Some((stage.kind.get_job_id()?, stage)));
        let map_stage_jobs =
            self.map_stage_jobs.iter().map(|(job, shuffle)| (*job, &self.stages[&self.map_stages[shuffle]]));
        BTreeMap::from_iter(result_jobs.chain(map_stage_jobs)).into_iter().map(|(job, stage)| {
            (job, stage.get_call_site(None), stage.tasks.len() - stage.unfinished_count, stage.tasks.len())
        })
    }

    pub fn list_rdd_storage(&self) -> Vec<RddStorage> {
        let describe = |(RddId(id), level, partitions)| RddStorage { id, level, partitions };
        self.block_tracker.list_cached_rdds().map(describe).collect()
    }

    fn send_to_executor(&mut self, executor_id: ExecutorId, message: ToExecutor) {
        self.effects.push(Effect::Send(executor_id, message));
    }

    fn send_to_all_executors(&mut self, message: &ToExecutor) {
        self.effects.extend(self.executors.keys().map(|id| Effect::Send(*id, message.clone())));
    }
}

/// Logs `event` if it concerns a job or an executor. Tasks are logged where their attempts are known.
fn log_event(event: &Event) {
    match event {
        Event::JobSubmitted(id, job) => tracing::info!(job_id = id.0, action = %job.call_site, "job submitted"),
        Event::MapStageSubmitted { job, shuffle, .. } => {
            tracing::info!(job_id = job.0, shuffle_id = shuffle.id.0, "job submitted")
        }
        Event::ExecutorRegistered { peer, host } => {
            tracing::info!(executor_id = peer.id.0, host, "executor registered")
        }
        Event::ExecutorDecommissioning(id) => tracing::info!(executor_id = id.0, "executor decommissioning"),
        Event::FromExecutor(id, FromExecutor::SlotCount(slot_count)) => {
            tracing::debug!(executor_id = id.0, slot_count, "slot count changed")
        }
        _ => {}
    }
}
