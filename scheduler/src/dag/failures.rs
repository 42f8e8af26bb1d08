//! The recovery for each kind of task or executor failure, and the retry limits.

use super::stage::{LOSSES_BEFORE_ISOLATION, StageKind};
use super::{Attempt, Effect, JobId, Scheduler};
use crate::Error;
use firesteel_executor::messages::{ErrorDetail, ExecutorId, Failure, RddId, StageId, TaskId, ToExecutor};
use std::time::Instant;

/// A job fails when one of its tasks has lost its executor, or has failed to fetch its input, this often.
pub(super) const MAX_TASK_LOSSES: u32 = 8;
/// An executor is excluded if it is still alive after this many fetch failures from other hosts, which indicates a
/// network partition.
const FETCH_FAILURES_BEFORE_EXCLUSION: u32 = 2;

impl Scheduler {
    pub(super) fn handle_task_failure(&mut self, now: Instant, id: TaskId, attempt: &Attempt, failure: Failure) {
        let task =
            &mut self.stages.get_mut(&attempt.stage).expect("the attempt's stage is active").tasks[attempt.index];
        match failure {
            Failure::TaskKilled => {}
            Failure::Fatal(cause) => return self.abort_stage_and_replan(now, attempt, None, &cause),
            Failure::InvalidArgument(operator_id, cause) => {
                return self.abort_stage_and_replan(now, attempt, operator_id, &cause);
            }
            Failure::UserError { rdd_id: operator_id, message, input, backtrace, detail } => {
                task.failure_count += 1;
                if task.failure_count == self.config.max_task_failures {
                    let attempts =
                        if task.failure_count == 1 { "once".into() } else { format!("{} times", task.failure_count) };
                    let partition = task.partition;
                    let input = format_input(input.or_else(|| attempt.stage_kind.rdd().describe_sources(partition)));
                    let backtrace = backtrace.map(|frames| format!("\nstack backtrace:\n{frames}")).unwrap_or_default();
                    let cause = format!("{message} (tried {attempts}{input}){backtrace}");
                    self.abort_stage_with_detail(attempt.stage, attempt.index, operator_id, &cause, detail);
                    return self.replan_jobs(now);
                }
            }
            Failure::InsufficientMemory => {
                task.executor_loss_count = LOSSES_BEFORE_ISOLATION.max(task.executor_loss_count + 1);
                if task.executor_loss_count >= MAX_TASK_LOSSES {
                    let cause = format!(
                        "the task could not reserve enough memory on executor {}, because other tasks hold it",
                        attempt.executor
                    );
                    return self.abort_stage_and_replan(now, attempt, None, &cause);
                }
            }
            Failure::BlockNotFound(holder, block) => self.block_tracker.remove_cached_block(block, holder),
            Failure::FetchFailed(holder, reason) => {
                let fetcher_host = self.executors[&attempt.executor].host.clone();
                // Every task that reads from a dead executor fails this way. Only the first failure is acted on.
                if let Some(executor) =
                    self.executors.get_mut(&holder).filter(|holder| holder.fetch_failure_epoch <= id)
                {
                    executor.fetch_failure_epoch = TaskId(self.next_task_id);
                    executor.fetch_failure_count += u32::from(executor.host != fetcher_host);
                    if executor.fetch_failure_count == FETCH_FAILURES_BEFORE_EXCLUSION {
                        self.effects.push(Effect::ExcludeExecutor(holder));
                    }
                    self.block_tracker.remove_executor_blocks(holder);
                    self.map_output_tracker.remove_executor_outputs(holder);
                    task.fetch_failure_count += 1;
                    if task.fetch_failure_count < MAX_TASK_LOSSES {
                        return self.replan_jobs(now);
                    }
                    let cause = format!(
                        "the task failed to fetch its input {MAX_TASK_LOSSES} times, last from executor {holder}: {reason}"
                    );
                    return self.abort_stage_and_replan(now, attempt, None, &cause);
                }
            }
        }
        self.retry_task(now, attempt.stage, attempt.index);
    }

    pub(super) fn handle_executor_loss(&mut self, now: Instant, id: ExecutorId, cause: &str) {
        let Some(executor) = self.executors.remove(&id) else { return };
        if executor.in_flight_count > 0 || self.holds_blocks(id) {
            tracing::warn!(executor_id = id.0, task_count = executor.in_flight_count, cause, "executor lost");
        } else {
            tracing::info!(executor_id = id.0, cause, "idle executor removed");
        }
        self.send_to_all_executors(&ToExecutor::PeerLost(id));
        self.block_tracker.remove_executor_blocks(id);
        self.map_output_tracker.remove_executor_outputs(id);
        self.cancellations.remove_executor(id);
        for (_, attempt) in Vec::from_iter(self.attempts.extract_if(.., |_, attempt| attempt.executor == id)) {
            let Some(stage) = self.stages.get_mut(&attempt.stage) else { continue };
            stage.tasks[attempt.index].has_side_effects |= stage.kind.has_side_effects();
            if stage.end_attempt(attempt.index) {
                let task = &mut stage.tasks[attempt.index];
                task.executor_loss_count += u32::from(!executor.is_decommissioning);
                if task.executor_loss_count >= MAX_TASK_LOSSES {
                    let input = format_input(attempt.stage_kind.rdd().describe_sources(task.partition));
                    self.abort_stage(
                        attempt.stage,
                        attempt.index,
                        None,
                        &format!("lost {MAX_TASK_LOSSES} times{input}; {cause}"),
                    );
                }
            }
        }
        self.cancel_copies(|_, target| target == id);
        self.replicate_all_blocks();
        self.replan_jobs(now);
    }

    /// Fails the jobs that need the attempt's stage.
    pub(super) fn abort_stage_and_replan(
        &mut self,
        now: Instant,
        attempt: &Attempt,
        operator_id: Option<RddId>,
        cause: &str,
    ) {
        self.abort_stage(attempt.stage, attempt.index, operator_id, cause);
        self.replan_jobs(now);
    }

    /// Ends stage `failed_stage` and every stage that waits for it, with an error that names task `index`. The caller
    /// must then call [`replan_jobs`](Self::replan_jobs).
    pub(super) fn abort_stage(&mut self, failed_stage: StageId, index: usize, operator_id: Option<RddId>, cause: &str) {
        self.abort_stage_with_detail(failed_stage, index, operator_id, cause, None);
    }

    fn abort_stage_with_detail(
        &mut self,
        failed_stage: StageId,
        index: usize,
        operator_id: Option<RddId>,
        cause: &str,
        detail: Option<Box<ErrorDetail>>,
    ) {
        let stage = &self.stages[&failed_stage];
        let (call_site, partition) = (stage.get_call_site(operator_id).clone(), stage.tasks[index].partition);
        self.record_stage_failure(failed_stage);
        let mut stages_to_abort = vec![failed_stage];
        while let Some(id) = stages_to_abort.pop() {
            if !self.stages.contains_key(&id) {
                continue;
            }
            let stage = self.end_stage(id);
            stages_to_abort.extend(&stage.waiting_stages);
            let failed_jobs = match &*stage.kind {
                StageKind::Result(job, _) => vec![*job],
                StageKind::ShuffleMap(shuffle) => self.take_map_stage_jobs(shuffle.id),
            };
            for job in failed_jobs {
                let error = Error::Task {
                    stage: failed_stage.0,
                    step: call_site.to_string(),
                    partition,
                    cause: cause.into(),
                    detail: detail.clone(),
                };
                self.end_job(job, Err(error));
            }
        }
    }

    /// Fails each running job for which `get_error` returns an error.
    pub(super) fn abort_jobs(&mut self, now: Instant, get_error: impl Fn(JobId) -> Option<Error>) {
        for id in Vec::from_iter(self.stages.keys().copied()) {
            if let StageKind::Result(job, _) = *self.stages[&id].kind
                && let Some(error) = get_error(job)
            {
                self.end_stage(id);
                self.end_job(job, Err(error));
            }
        }
        self.abort_map_stage_jobs(&get_error);
        self.abort_waiting_jobs(get_error);
        self.replan_jobs(now);
    }
}

fn format_input(input: Option<String>) -> String {
    input.map(|input| format!(", while processing {input}")).unwrap_or_default()
}
