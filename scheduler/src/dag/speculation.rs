//! Speculative attempts of parked and straggling tasks, launched once their stage has no queued task. The first result
//! counts. A task with side effects is never speculated.

use super::stage::TaskPhase;
use super::{Attempt, Executor, Scheduler};
use firesteel_executor::messages::{ExecutorId, StageId};
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

pub(super) const PARKED_TASK_TIMEOUT: Duration = Duration::from_secs(1);
pub(super) const SPECULATION_INTERVAL: Duration = Duration::from_millis(250);

impl Scheduler {
    pub(super) fn handle_slot_count(&mut self, now: Instant, id: ExecutorId, slots: usize) {
        let executor = self.executors.get_mut(&id).expect("the caller looked it up");
        // A new core shows that its agent is no longer being drained.
        executor.is_decommissioning &= slots <= std::mem::replace(&mut executor.slot_count, slots);
        if slots == 0 {
            executor.parked_since.get_or_insert(now);
        } else if executor.parked_since.take().is_some() {
            // Its tasks resume, so speculative attempts that have not started are not needed.
            for attempt in self.attempts.values_mut().filter(|attempt| attempt.executor == id) {
                attempt.launched_at = now;
                if let Some(stage) = self.stages.get_mut(&attempt.stage)
                    && stage.queue.remove(attempt.index).is_some()
                {
                    stage.tasks[attempt.index].phase = TaskPhase::Running;
                }
            }
        }
    }

    pub(super) fn launch_speculative_tasks(&mut self, now: Instant) {
        if self.next_speculation_check.is_some_and(|deadline| now < deadline) {
            return;
        }
        self.next_speculation_check = Some(now + SPECULATION_INTERVAL);
        let mut speculatable_tasks = BTreeMap::<_, Vec<ExecutorId>>::new();
        for attempt in self.attempts.values().filter(|attempt| self.is_speculatable(now, attempt)) {
            speculatable_tasks.entry((attempt.stage, attempt.index)).or_default().push(attempt.executor);
        }
        for ((id, index), executor_ids) in speculatable_tasks {
            let task = &mut self.stages.get_mut(&id).expect("the stage has a speculatable attempt").tasks[index];
            // Parked attempts cost nothing, but a task gets only one speculative attempt for being slow.
            let straggler_count =
                executor_ids.iter().filter(|executor_id| self.executors[executor_id].slot_count > 0).count();
            if matches!(task.phase, TaskPhase::Running)
                && task.in_flight_count as usize == executor_ids.len()
                && straggler_count < 2
            {
                tracing::info!(stage_id = id.0, partition = task.partition, "speculative attempt queued");
                task.phase = TaskPhase::Idle;
                self.retry_task(now, id, index);
                self.prefer_other_executor(now, id, index, &executor_ids);
            }
        }
    }

    fn is_speculatable(&self, now: Instant, attempt: &Attempt) -> bool {
        if !self.config.speculation || attempt.has_side_effects {
            return false;
        }
        let Some(stage) = self.stages.get(&attempt.stage).filter(|stage| stage.queue.len() == 0) else { return false };
        match self.executors[&attempt.executor].parked_since {
            Some(since) => now >= since + PARKED_TASK_TIMEOUT,
            // A second attempt at a hot key would be as slow, and take memory and disk from the first.
            None if attempt.has_large_input && !stage.has_large_tasks => false,
            // If its host does not share a path, an attempt on another host would succeed and hide that error.
            None if attempt.has_retried_io => false,
            None => stage.get_mean_duration().is_some_and(|mean_duration| {
                let relative_threshold = mean_duration.mul_f64(self.config.speculation_multiplier);
                now >= attempt.launched_at + self.config.speculation_min_runtime.max(relative_threshold)
            }),
        }
    }

    /// Makes a speculative attempt prefer another executor, since the original attempt's host may be the slow part.
    fn prefer_other_executor(&mut self, now: Instant, id: StageId, index: usize, executor_ids: &[ExecutorId]) {
        let others = self.executors.values().filter(|executor| !executor_ids.contains(&executor.peer.id));
        let least_loaded = others.max_by_key(|Executor { slot_count: slots, in_flight_count: in_flight, .. }| {
            *slots as isize - *in_flight as isize
        });
        let queue = &mut self.stages.get_mut(&id).expect("the caller looked it up").queue;
        if let Some(inputs) = queue.remove(index) {
            queue.reset_locality_wait();
            queue.push(
                now + self.config.locality_wait,
                index,
                Vec::from_iter(least_loaded.map(|executor| executor.peer.id)),
                inputs,
            );
        }
    }

    pub(super) fn kill_other_attempts(&mut self, winner: &Attempt) {
        let other_attempts =
            self.attempts.iter().filter(|(_, attempt)| (attempt.stage, attempt.index) == (winner.stage, winner.index));
        for task in Vec::from_iter(other_attempts.map(|(task, _)| *task)) {
            self.cancel_attempt(task);
        }
    }
}
