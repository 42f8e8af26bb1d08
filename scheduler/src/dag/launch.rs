//! Assigns queued tasks to executor slots, and computes how many slots the app could use.

use super::event_log::AttemptLogData;
use super::stage::{Stage, TaskPhase};
use super::task_inputs::TaskInputs;
use super::{Attempt, Effect, Scheduler};
use firesteel_executor::messages::{BlockId, CachedInput, ExecutorId, StageId, Task, TaskId, ToExecutor};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// Short tasks are queued on executors, up to this much work for each slot, so that no core idles during a round trip.
const MAX_QUEUED_WORK_PER_SLOT: Duration = Duration::from_millis(10);
const MAX_QUEUED_TASKS_PER_SLOT: usize = 256;
/// If stages are shorter than the locality wait, an unbalanced cache would never be rebalanced. So each time that an
/// executor has been idle this long because of delay scheduling, it steals one task and caches a copy of that task's
/// block.
pub(super) const TASK_STEAL_INTERVAL: Duration = Duration::from_millis(25);

/// The cores that the app could use right now.
#[derive(Default, PartialEq, Debug)]
pub(crate) struct Demand {
    /// The number of queued tasks that may run on any executor.
    pub any_executor: usize,
    /// For each executor, the number of tasks that are in flight on it or prefer it.
    pub by_executor: BTreeMap<ExecutorId, usize>,
    /// The executors whose agents are being drained.
    pub decommissioning: BTreeSet<ExecutorId>,
    /// The decommissioning executors that keep their cores, because they run a task with side effects.
    pub finishing_side_effects: BTreeSet<ExecutorId>,
}

impl Scheduler {
    /// Launches every queued task for which a suitable slot is available.
    pub fn launch_tasks(&mut self, now: Instant) {
        self.deliver_ended_jobs(now);
        self.limit_stuck_threads(now);
        self.launch_speculative_tasks(now);
        self.launch_runnable_stages(now);
        let is_locality_wait_active =
            self.runnable_stages.iter().any(|id| self.stages[id].queue.get_locality_deadline(now).is_some());
        for executor in self.executors.values_mut() {
            if is_locality_wait_active && executor.has_idle_slot() {
                executor.locality_idle_since.get_or_insert(now);
            } else if let Some(since) = executor.locality_idle_since.take() {
                executor.locality_idle_time =
                    (executor.locality_idle_time + (now - since)).min(2 * TASK_STEAL_INTERVAL);
            }
        }
    }

    fn launch_runnable_stages(&mut self, now: Instant) {
        let are_all_decommissioning = self.executors.values().all(|executor| executor.is_decommissioning);
        let usable_executors = self
            .executors
            .iter()
            .filter(|(_, executor)| !executor.is_blocked && (!executor.is_decommissioning || are_all_decommissioning));
        let mut executors = Vec::from_iter(usable_executors.map(|(id, _)| *id));
        // The stage with the fewest tasks in flight goes first, so that concurrent jobs share the slots.
        let mut stages = Vec::from_iter(self.runnable_stages.iter().copied());
        stages.sort_by_key(|id| (self.stages[id].in_flight_count, self.stages[id].last_launched_task));
        let initial_stage_count = self.metrics.stages;
        for id in stages {
            self.launch_stage_tasks(now, id, &mut executors);
            if self.stages[&id].queue.len() == 0 {
                self.runnable_stages.remove(&id);
            }
            executors.retain(|id| self.executors[id].has_idle_slot());
            if executors.is_empty() {
                return;
            }
        }
        // A task whose cached input was evicted may have created a map stage.
        if self.metrics.stages > initial_stage_count {
            self.launch_runnable_stages(now);
        }
    }

    /// Launches tasks of stage `id` on `executors` round-robin, so that a small stage is spread across them.
    fn launch_stage_tasks(&mut self, now: Instant, id: StageId, executors: &mut Vec<ExecutorId>) {
        let total_slot_count: usize = self.executors.values().map(|executor| executor.slot_count).sum();
        let mut round_robin = VecDeque::from(executors.clone());
        while let Some(executor_id) = round_robin.pop_front() {
            let (stage, executor) =
                (self.stages.get_mut(&id).expect("the stage is active"), &self.executors[&executor_id]);
            if executor.is_running_isolated_task
                || executor.in_flight_count
                    >= executor.slot_count * (1 + compute_queue_depth(stage, executor.slot_count, total_slot_count))
            {
                continue;
            }
            let is_steal_due = executor.locality_idle_time >= TASK_STEAL_INTERVAL;
            let may_steal_task =
                executor.has_idle_slot() && (is_steal_due || stage.queue.get_locality_deadline(now).is_none());
            let local_task = stage.queue.select_task_for(executor_id);
            let Some(index) = local_task.or_else(|| stage.queue.select_task_to_steal().filter(|_| may_steal_task))
            else {
                continue;
            };
            if stage.tasks[index].requires_isolation() && executor.in_flight_count > 0 {
                // The task must run alone, so later stages must not fill this executor either.
                executors.retain(|other| *other != executor_id);
                continue;
            }
            if local_task.is_none() {
                let executor = self.executors.get_mut(&executor_id).expect("the executor is registered");
                executor.locality_idle_time = executor.locality_idle_time.saturating_sub(TASK_STEAL_INTERVAL);
            }
            let inputs = stage.queue.remove(index).expect("the task is queued");
            if inputs.are_still_cached(&self.block_tracker) {
                self.send_prerequisites(id, &inputs, executor_id);
                self.send_task(now, id, index, inputs, executor_id);
            } else {
                stage.tasks[index].phase = TaskPhase::Idle;
                self.retry_task(now, id, index);
            }
            round_robin.push_back(executor_id);
        }
    }

    /// Returns when [`launch_tasks`](Self::launch_tasks) must be called again if no event arrives first.
    pub fn compute_next_deadline(&self, now: Instant) -> Option<Instant> {
        let locality_deadlines =
            self.runnable_stages.iter().filter_map(|id| self.stages[id].queue.get_locality_deadline(now));
        locality_deadlines
            .chain(self.cancellations.get_next_deadline(now))
            .chain(self.next_speculation_check.filter(|_| !self.attempts.is_empty()))
            .min()
    }

    pub fn compute_demand(&self, now: Instant) -> Demand {
        let by_executor = self.executors.iter().map(|(id, executor)| (*id, executor.in_flight_count)).collect();
        let mut demand = Demand { by_executor, ..Demand::default() };
        for queue in self.runnable_stages.iter().map(|id| &self.stages[id].queue) {
            demand.any_executor += queue.count_unconstrained_tasks(now);
            queue
                .count_tasks_by_executor()
                .for_each(|(executor, task_count)| *demand.by_executor.entry(executor).or_default() += task_count);
        }
        for (id, _) in self.executors.iter().filter(|(_, executor)| executor.is_decommissioning) {
            demand.any_executor += demand.by_executor[id];
            demand.decommissioning.insert(*id);
            demand.finishing_side_effects.extend(self.is_finishing_side_effects(*id).then_some(*id));
        }
        demand.any_executor = demand.any_executor.max(self.needs_migration_target().into());
        demand
    }

    /// Sends the broadcasts, stage plan and map output locations that a task needs and its executor lacks.
    fn send_prerequisites(&mut self, id: StageId, inputs: &TaskInputs, executor_id: ExecutorId) {
        let mut send = |message| self.effects.push(Effect::Send(executor_id, message));
        let stage = self.stages.get_mut(&id).expect("the stage is active");
        if stage.plan_recipients.insert(executor_id, true) != Some(true) {
            let executor = self.executors.get_mut(&executor_id).expect("the executor is registered");
            for (id, block) in &stage.plan.broadcasts {
                if executor.sent_broadcasts.insert(*id) {
                    send(ToExecutor::Broadcast(*id, block.get_bytes_to_send()));
                }
            }
            send(ToExecutor::BeginStage(id, stage.plan.bytes.clone()));
        }
        for &shuffle in &inputs.shuffles {
            if self.executors.get_mut(&executor_id).expect("the executor is registered").sent_shuffles.insert(shuffle) {
                let locations = self.map_output_cache.entry(shuffle).or_insert_with(|| {
                    let locations = self.map_output_tracker.start_reading(shuffle).into_iter();
                    Arc::new(
                        locations.map(|(holder, map_outputs)| (self.executors[&holder].peer, map_outputs)).collect(),
                    )
                });
                send(ToExecutor::MapOutputs(shuffle, locations.clone()));
            }
        }
    }

    /// Returns the current version of the cached `block` and an executor that holds it, preferably `reader`.
    pub(super) fn get_cached_input(&self, block: BlockId, reader: ExecutorId) -> CachedInput {
        let locations = self.block_tracker.get_locations(block);
        let holder = if locations.contains(&reader) { reader } else { locations[0] };
        let checksum = self.versions.get_checksum(block).expect("a cached block has a version");
        CachedInput { block, checksum, location: self.executors[&holder].peer }
    }

    fn send_task(&mut self, now: Instant, id: StageId, index: usize, inputs: TaskInputs, executor_id: ExecutorId) {
        let task = TaskId(self.next_task_id);
        let cached = inputs.cached.into_iter().map(|block| self.get_cached_input(block, executor_id)).collect();
        let stage = self.stages.get_mut(&id).expect("the stage is active");
        let has_side_effects = stage.has_side_effects();
        self.next_task_id += 1;
        (stage.in_flight_count, stage.last_launched_task) = (stage.in_flight_count + 1, Some(task));
        let state = &mut stage.tasks[index];
        (state.phase, state.in_flight_count) = (TaskPhase::Running, state.in_flight_count + 1);
        let executor = self.executors.get_mut(&executor_id).expect("the executor is registered");
        (executor.in_flight_count, executor.is_running_isolated_task) =
            (executor.in_flight_count + 1, state.requires_isolation());
        let log_data = AttemptLogData::new(state, now);
        let attempt = Attempt {
            stage: id,
            index,
            executor: executor_id,
            launched_at: now,
            has_large_input: false,
            has_retried_io: false,
            has_side_effects,
            outdated_blocks: Vec::new(),
            is_rolled_back: false,
            log_data,
            stage_kind: stage.kind.clone(),
            planned_rdds: stage.plan.weak_rdds.clone(),
        };
        self.attempts.insert(task, attempt);
        let (partition, attempt) = (state.partition, state.launch_count);
        state.launch_count += 1;
        tracing::debug!(
            stage_id = id.0,
            task_id = task.0,
            executor_id = executor_id.0,
            partition,
            attempt,
            "task launched"
        );
        let task = Task { id: task, stage: id, partition, attempt, cached_inputs: cached, splits: inputs.splits };
        self.send_to_executor(executor_id, ToExecutor::LaunchTask(task));
        self.record_task_launch(now, id);
    }
}

/// Returns how many tasks of `stage` may be queued behind each running task. If the app has several executors, the
/// count decreases with the stage's queue length, so that the last tasks go to whichever executor becomes free.
fn compute_queue_depth(stage: &Stage, slot_count: usize, total_slot_count: usize) -> usize {
    let Some(recent_duration) = stage.recent_duration else { return 0 };
    let duration_limit = MAX_QUEUED_WORK_PER_SLOT.div_duration_f32(recent_duration) as usize;
    let fair_share_limit =
        if slot_count == total_slot_count { usize::MAX } else { stage.queue.len() / total_slot_count / 2 };
    duration_limit.min(fair_share_limit).min(MAX_QUEUED_TASKS_PER_SLOT)
}
