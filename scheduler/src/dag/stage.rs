//! A stage and the state of each of its tasks.

use super::block_tracker::BlockTracker;
use super::map_output_tracker::MapOutputTracker;
use super::queue::TaskQueue;
use super::{Job, JobId};
use crate::CallSite;
use crate::lineage::{RddDescriptor, Shuffle};
use crate::plan::Plan;
use bytes::Bytes;
use firesteel_executor::messages::{BlockId, Checksum, ExecutorId, RddId, ShuffleId, StageId, TaskId};
use std::collections::{BTreeMap, BTreeSet};
use std::{sync::Arc, time::Duration};

/// After this many executor losses a task runs alone, so that if it crashes executors, no other task is affected.
pub(super) const LOSSES_BEFORE_ISOLATION: u32 = 2;

/// The kind of a stage, which determines its output.
#[expect(clippy::large_enum_variant, reason = "a value is always in an `Arc` of its own")]
pub(super) enum StageKind {
    /// Writes a map output for each partition of the shuffle's parent.
    ShuffleMap(Arc<Shuffle>),
    /// Computes the results of an action.
    Result(JobId, Job),
}

impl StageKind {
    pub fn rdd(&self) -> &Arc<RddDescriptor> {
        match self {
            Self::ShuffleMap(shuffle) => &shuffle.parent,
            Self::Result(_, job) => &job.rdd,
        }
    }

    /// Returns the id of the stage's last operator, which writes the map output or runs the action.
    pub fn get_operator_id(&self) -> RddId {
        match self {
            // Shuffle ids and RDD ids come from one counter.
            Self::ShuffleMap(shuffle) => RddId(shuffle.id.0),
            Self::Result(_, job) => job.operator_id,
        }
    }

    /// Returns the job of a result stage. A map stage may serve many jobs.
    pub fn get_job_id(&self) -> Option<JobId> {
        match self {
            Self::ShuffleMap(_) => None,
            Self::Result(job, _) => Some(*job),
        }
    }

    /// Returns whether the stage's last operator is a `foreach`, whose effects no rollback can undo.
    pub fn has_side_effects(&self) -> bool {
        matches!(self, Self::Result(_, job) if job.has_side_effects)
    }

    fn build_plan(&self, block_tracker: &BlockTracker) -> Plan {
        let is_cached = |rdd: &RddDescriptor| block_tracker.is_fully_cached(rdd);
        match self {
            Self::ShuffleMap(shuffle) => {
                Plan::new(self.rdd(), (self.get_operator_id(), &shuffle.writer), Some(shuffle), is_cached)
            }
            Self::Result(_, job) => {
                Plan::new(self.rdd(), (self.get_operator_id(), &job.task_function), None, is_cached)
            }
        }
    }
}

pub(super) enum TaskPhase {
    /// The task's inputs have not been resolved yet, or it waits for a shuffle.
    Idle,
    Queued,
    Running,
    Done(Bytes),
}

pub(super) struct TaskState {
    pub partition: usize,
    pub phase: TaskPhase,
    /// The number of attempts in flight. It exceeds 1 if a speculative attempt was launched.
    pub in_flight_count: u32,
    pub launch_count: u32,
    /// How often user code has failed in this task.
    pub failure_count: u32,
    pub executor_loss_count: u32,
    /// How often the task failed to fetch its input from an executor.
    pub fetch_failure_count: u32,
    /// Whether an attempt that has ended may have called the closure of a `foreach`.
    pub has_side_effects: bool,
    /// The size of the task's result in the driver's memory.
    result_bytes: u64,
}

impl TaskState {
    pub fn requires_isolation(&self) -> bool {
        self.executor_loss_count >= LOSSES_BEFORE_ISOLATION
    }
}

pub(super) struct Stage {
    pub kind: Arc<StageKind>,
    pub plan: Plan,
    pub tasks: Vec<TaskState>,
    pub queue: TaskQueue,
    /// The incomplete shuffles that its idle tasks read.
    pub pending_shuffles: BTreeSet<ShuffleId>,
    /// The stages that wait for this stage's shuffle.
    pub waiting_stages: BTreeSet<StageId>,
    /// For each executor that was sent a plan of this stage, whether that plan is the current one.
    pub plan_recipients: BTreeMap<ExecutorId, bool>,
    /// The number of attempts in flight.
    pub in_flight_count: usize,
    pub last_launched_task: Option<TaskId>,
    /// An estimate of the duration of its recent tasks.
    pub recent_duration: Option<Duration>,
    /// Whether any finished task had a large input.
    pub has_large_tasks: bool,
    /// The total size of its results in the driver's memory.
    pub result_bytes: u64,
    /// The number of tasks that have finished, and the sum of their durations.
    duration_totals: (u32, Duration),
    pub unfinished_count: usize,
    /// The checksums of the input partitions that several of its tasks compute.
    pub input_checksums: BTreeMap<BlockId, Checksum>,
    /// How often the shuffle or persisted RDD with each id has rolled its job back.
    pub rollback_counts: BTreeMap<u64, u32>,
}

impl Stage {
    pub fn new(kind: StageKind, block_tracker: &BlockTracker, map_output_tracker: &MapOutputTracker) -> Self {
        let partitions = match &kind {
            StageKind::ShuffleMap(_) => (0..kind.rdd().layout.partition_count).collect(),
            StageKind::Result(_, job) => job.partitions.clone(),
        };
        let create_idle_task = |partition| TaskState {
            partition,
            phase: TaskPhase::Idle,
            in_flight_count: 0,
            launch_count: 0,
            failure_count: 0,
            executor_loss_count: 0,
            fetch_failure_count: 0,
            has_side_effects: false,
            result_bytes: 0,
        };
        let mut stage = Self {
            plan: kind.build_plan(block_tracker),
            kind: Arc::new(kind),
            unfinished_count: partitions.len(),
            tasks: partitions.into_iter().map(create_idle_task).collect(),
            queue: TaskQueue::default(),
            pending_shuffles: BTreeSet::new(),
            waiting_stages: BTreeSet::new(),
            plan_recipients: BTreeMap::new(),
            in_flight_count: 0,
            last_launched_task: None,
            recent_duration: None,
            has_large_tasks: false,
            result_bytes: 0,
            duration_totals: (0, Duration::ZERO),
            input_checksums: BTreeMap::new(),
            rollback_counts: BTreeMap::new(),
        };
        stage.reset_tasks(map_output_tracker);
        stage
    }

    /// Rebuilds the plan from the current cache state, and returns the old plan. Queued tasks become idle.
    pub fn rebuild_plan(&mut self, block_tracker: &BlockTracker) -> Plan {
        self.plan_recipients.values_mut().for_each(|is_current| *is_current = false);
        self.queue = TaskQueue::default();
        let queued = self.tasks.iter_mut().filter(|task| matches!(task.phase, TaskPhase::Queued));
        queued.for_each(|task| task.phase = TaskPhase::Idle);
        std::mem::replace(&mut self.plan, self.kind.build_plan(block_tracker))
    }

    /// Records that an attempt of task `index` has ended. Returns false if another attempt has already succeeded.
    pub fn end_attempt(&mut self, index: usize) -> bool {
        let task = &mut self.tasks[index];
        (self.in_flight_count, task.in_flight_count) = (self.in_flight_count - 1, task.in_flight_count - 1);
        if task.in_flight_count == 0 && matches!(task.phase, TaskPhase::Running) {
            task.phase = TaskPhase::Idle;
        }
        !matches!(task.phase, TaskPhase::Done(_))
    }

    /// Clears the queue and the stage dependencies. A map task that is not running becomes done if its output is
    /// registered, and is scheduled again otherwise.
    pub fn reset_tasks(&mut self, map_output_tracker: &MapOutputTracker) {
        (self.queue, self.pending_shuffles, self.waiting_stages) = Default::default();
        for task in &mut self.tasks {
            task.phase = match (&*self.kind, &task.phase) {
                (_, TaskPhase::Running) | (StageKind::Result(..), TaskPhase::Done(_)) => continue,
                (StageKind::ShuffleMap(shuffle), _)
                    if map_output_tracker.has_map_output(shuffle.id, task.partition) =>
                {
                    TaskPhase::Done(Bytes::new())
                }
                _ if task.in_flight_count > 0 => TaskPhase::Running,
                _ => TaskPhase::Idle,
            };
        }
        self.unfinished_count = self.tasks.iter().filter(|task| !matches!(task.phase, TaskPhase::Done(_))).count();
    }

    /// Records the `result` of task `index`. Returns whether all tasks have now finished.
    pub fn finish_task(&mut self, index: usize, result: Bytes, result_bytes: u64, elapsed: Duration) -> bool {
        self.queue.remove(index);
        self.result_bytes += result_bytes;
        self.tasks[index].result_bytes = result_bytes;
        self.tasks[index].phase = TaskPhase::Done(result);
        // One slow task raises the estimate immediately, and fast tasks lower it gradually.
        self.recent_duration = Some(self.recent_duration.map_or(elapsed, |previous| elapsed.max(previous / 2)));
        self.duration_totals = (self.duration_totals.0 + 1, self.duration_totals.1 + elapsed);
        self.unfinished_count -= 1;
        self.unfinished_count == 0
    }

    /// Undoes [`finish_task`](Self::finish_task) for task `index` of a result stage.
    pub fn discard_result(&mut self, index: usize) {
        let task = &mut self.tasks[index];
        task.phase = if task.in_flight_count > 0 { TaskPhase::Running } else { TaskPhase::Idle };
        self.result_bytes -= std::mem::take(&mut task.result_bytes);
        self.unfinished_count += 1;
    }

    /// Returns whether its tasks end in a `foreach` or contain a `pipe`. Only a failure makes such a task run twice.
    pub fn has_side_effects(&self) -> bool {
        self.kind.has_side_effects() || self.plan.has_side_effects
    }

    /// Returns the mean duration of the finished tasks, or `None` while they are fewer than the unfinished ones.
    pub fn get_mean_duration(&self) -> Option<Duration> {
        self.duration_totals
            .1
            .checked_div(self.duration_totals.0)
            .filter(|_| self.duration_totals.0 as usize >= self.unfinished_count)
    }

    pub fn collect_results(&self) -> Vec<Bytes> {
        let get_result =
            |task: &TaskState| if let TaskPhase::Done(bytes) = &task.phase { Some(bytes.clone()) } else { None };
        self.tasks.iter().filter_map(get_result).collect()
    }

    /// Returns the call site of `rdd` if it is in the plan, and otherwise that of the stage's last operator.
    pub fn get_call_site(&self, rdd: Option<RddId>) -> &CallSite {
        rdd.and_then(|rdd| Some(&self.plan.rdds.get(&rdd)?.call_site)).unwrap_or(match &*self.kind {
            StageKind::ShuffleMap(shuffle) => &shuffle.call_site,
            StageKind::Result(_, job) => &job.call_site,
        })
    }
}
