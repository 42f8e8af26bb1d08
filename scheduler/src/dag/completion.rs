//! Handles the end of an attempt, and the success of tasks and stages.

use super::dependents::VersionChange;
use super::map_output_tracker::MapOutput;
use super::stage::StageKind;
use super::{Attempt, Scheduler, format_result_too_large};
use crate::accumulators::TaskUpdates;
use bytes::Bytes;
use firesteel_executor::messages::{BlockId, Failure, MapStatus, StageId, TaskId, TaskMetrics, TaskStatusUpdate};
use std::time::Instant;

impl Scheduler {
    pub(super) fn handle_task_end(
        &mut self,
        now: Instant,
        TaskStatusUpdate { task, outcome, metrics: task_metrics }: TaskStatusUpdate,
    ) {
        let Some(attempt) = self.attempts.remove(&task) else { return };
        let (stage_id, executor_id) = (attempt.stage.0, attempt.executor.0);
        match &outcome {
            Ok(_) => {
                tracing::debug!(stage_id, task_id = task.0, executor_id, elapsed = ?task_metrics.elapsed, "task succeeded")
            }
            Err(Failure::TaskKilled) => tracing::debug!(stage_id, task_id = task.0, executor_id, "task killed"),
            Err(failure) => tracing::warn!(stage_id, task_id = task.0, executor_id, ?failure, "task failed"),
        }
        self.cancellations.handle_ended(task);
        let executor = self.executors.get_mut(&attempt.executor).expect("every attempt has a registered executor");
        (executor.in_flight_count, executor.is_running_isolated_task) = (executor.in_flight_count - 1, false);
        self.metrics.shuffled_bytes += task_metrics.shuffled_bytes;
        self.metrics.fetched_bytes += task_metrics.fetched_bytes;

        let Some(stage) = self.stages.get_mut(&attempt.stage) else { return };
        stage.tasks[attempt.index].has_side_effects |= task_metrics.has_side_effects;
        if stage.end_attempt(attempt.index) {
            match if attempt.is_rolled_back { Err(Failure::TaskKilled) } else { outcome } {
                Ok(result) => self.handle_task_success(now, task, &attempt, result, task_metrics),
                Err(failure) => self.handle_task_failure(now, task, &attempt, failure),
            }
        }
    }

    fn handle_task_success(
        &mut self,
        now: Instant,
        task: TaskId,
        attempt: &Attempt,
        mut result: Bytes,
        task_metrics: TaskMetrics,
    ) {
        self.metrics.tasks += 1;
        let stage = self.stages.get_mut(&attempt.stage).expect("the attempt's stage is active");
        if let Err((operator_id, cause)) = stage.check_inputs(&task_metrics.input_checksums) {
            return self.abort_stage_and_replan(now, attempt, Some(operator_id), &cause);
        }
        let result_bytes = task_metrics.result_bytes.max(result.len() as u64);
        let output_block = BlockId(attempt.stage_kind.get_operator_id(), stage.tasks[attempt.index].partition);
        let mut is_partial = !attempt.outdated_blocks.is_empty();
        match &*attempt.stage_kind {
            StageKind::Result(_, job) if stage.result_bytes + result_bytes > job.max_result_bytes => {
                return self.abort_stage_and_replan(now, attempt, None, &format_result_too_large(job.max_result_bytes));
            }
            // `take` may have stopped the task early.
            StageKind::Result(_, job) => is_partial |= job.series.is_some(),
            StageKind::ShuffleMap(shuffle) => {
                // The tracker keeps the status in a bounded form, so the stage does not keep it.
                let Some(status) = MapStatus::decode(std::mem::take(&mut result)) else {
                    return self.abort_stage_and_replan(
                        now,
                        attempt,
                        None,
                        "the map task returned no valid map status",
                    );
                };
                if self
                    .map_output_tracker
                    .get_map_checksum(shuffle.id, attempt.index)
                    .is_some_and(|old_checksum| old_checksum != status.get_checksum())
                {
                    self.versions.has_changed = true;
                    if self.map_output_tracker.was_read(shuffle.id) {
                        self.roll_back(now, &VersionChange::MapOutput(shuffle.id), None);
                    }
                }
                let total_bytes = task_metrics.shuffled_bytes;
                let output = MapOutput { map_index: attempt.index, executor: attempt.executor, status, total_bytes };
                self.map_output_tracker.add_map_output(shuffle, output);
            }
        }
        let recomputed =
            if is_partial { Vec::new() } else { self.list_recomputed_operators(attempt.stage, output_block) };
        self.push_accumulator_updates(TaskUpdates { task, updates: task_metrics.accumulator_updates, recomputed });

        // A rollback may have failed the jobs that needed the stage.
        let Some(stage) = self.stages.get_mut(&attempt.stage) else { return };
        stage.has_large_tasks |= attempt.has_large_input;
        if stage.finish_task(attempt.index, result, result_bytes, task_metrics.elapsed) {
            self.handle_stage_success(now, attempt.stage);
        } else if stage.tasks[attempt.index].in_flight_count > 0 {
            self.kill_other_attempts(attempt);
        }
    }

    fn handle_stage_success(&mut self, now: Instant, id: StageId) {
        let stage = self.end_stage(id);
        match &*stage.kind {
            StageKind::Result(id, job) => {
                if let Some(series) = &job.series {
                    self.advance_series(series, job.partitions.len());
                }
                self.end_job_once_replicated(*id, stage.collect_results());
            }
            StageKind::ShuffleMap(shuffle) => {
                drop(stage.plan);
                self.finish_map_stage_jobs(shuffle);
                self.release_superseded_shuffles(shuffle);
                let mut unblocked_stages = Vec::new();
                for id in &stage.waiting_stages {
                    let Some(reader) = self.stages.get_mut(id) else { continue };
                    reader.pending_shuffles.remove(&shuffle.id);
                    if reader.pending_shuffles.is_empty() {
                        unblocked_stages.push(*id);
                    }
                }
                self.activate_stages(now, unblocked_stages);
            }
        }
    }
}
