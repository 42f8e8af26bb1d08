//! Records task attempts. When many end between two reports, similar attempts are aggregated into one entry.

use super::{EventLog, truncate_text};
use crate::dag::stage::TaskState;
use crate::dag::{Attempt, Scheduler};
use firesteel_executor::messages::{ExecutorId, Failure, StageId, TaskId, TaskStatusUpdate};
use firesteel_protocol::activity::{self, Traffic};
use firesteel_protocol::api::WorkState;
use std::{collections::BTreeMap, time::Instant};

/// This many attempts get their own entry in a report. Outliers get their own entry up to twice this number.
const MAX_TASKS_REPORTED: usize = 500;
/// An attempt that is killed sooner than this has probably not started, and is not listed.
const MIN_KILLED_TASK_SECONDS: f64 = 0.1;

pub(in crate::dag) struct AttemptLogData {
    partition: usize,
    launched_at: Instant,
    is_retry: bool,
    parked_since: Option<f64>,
    parked_seconds: f64,
}

impl AttemptLogData {
    /// The attempt count of `task` must already include this attempt.
    pub fn new(task: &TaskState, launched_at: Instant) -> Self {
        let is_retry =
            task.in_flight_count > 1 || task.failure_count + task.executor_loss_count + task.fetch_failure_count > 0;
        Self { partition: task.partition, launched_at, is_retry, parked_since: None, parked_seconds: 0.0 }
    }

    pub(super) fn set_parked(&mut self, now: f64, is_parked: bool) {
        (self.parked_seconds, self.parked_since) = (self.get_parked_seconds(now), is_parked.then_some(now));
    }

    fn get_parked_seconds(&self, now: f64) -> f64 {
        self.parked_seconds + self.parked_since.map_or(0.0, |since| now - since)
    }
}

impl Scheduler {
    /// Returns the running and parked attempts. Attempts that are only queued on an executor are omitted.
    pub(super) fn list_live_tasks(&self, event_log: &EventLog) -> BTreeMap<u64, activity::Attempt> {
        let mut running_counts = BTreeMap::<ExecutorId, usize>::new();
        let describe = |(id, attempt): (&TaskId, &Attempt)| {
            if attempt.log_data.parked_since.is_some() {
                return Some((id.0, event_log.describe_attempt(attempt, WorkState::Parked)));
            }
            let running_count = running_counts.entry(attempt.executor).or_default();
            *running_count += 1;
            (*running_count <= self.executors[&attempt.executor].slot_count)
                .then(|| (id.0, event_log.describe_attempt(attempt, WorkState::Running)))
        };
        self.attempts.iter().filter_map(describe).collect()
    }
}

impl EventLog {
    /// Describes `attempt` from the driver's own data, without the executor's metrics.
    fn describe_attempt(&self, attempt: &Attempt, state: WorkState) -> activity::Attempt {
        let started_at = self.to_unix_time(attempt.log_data.launched_at);
        activity::Attempt {
            stage: attempt.stage.0,
            partition: attempt.log_data.partition as u64,
            executor: attempt.executor.0,
            state,
            count: 1,
            started_at,
            seconds: self.now - started_at,
            parked_seconds: attempt.log_data.get_parked_seconds(self.now),
            is_retry: attempt.log_data.is_retry,
            bytes: Traffic::default(),
            error: None,
        }
    }

    pub(super) fn record_attempt_loss(&mut self, id: TaskId, attempt: &Attempt, cause: &str) {
        self.add_attempt_entry(
            id,
            activity::Attempt { error: Some(truncate_text(cause)), ..self.describe_attempt(attempt, WorkState::Lost) },
        );
    }

    pub(super) fn record_attempt_end(
        &mut self,
        attempt: &Attempt,
        TaskStatusUpdate { task, outcome, metrics: task_metrics }: &TaskStatusUpdate,
    ) {
        let mut entry = self.describe_attempt(attempt, WorkState::Succeeded);
        if let Err(Failure::TaskKilled) = outcome {
            self.stages.entry(attempt.stage).and_modify(|stage| stage.is_changed = true);
            if entry.seconds >= MIN_KILLED_TASK_SECONDS {
                self.add_attempt_entry(*task, activity::Attempt { state: WorkState::Cancelled, ..entry });
            }
            return;
        }
        if let Err(failure) = outcome {
            (entry.state, entry.error) = (WorkState::Failed, Some(truncate_text(&describe_failure(failure))));
        }
        (entry.started_at, entry.seconds) = (task_metrics.started_at, task_metrics.elapsed.as_secs_f64());
        entry.bytes = Traffic {
            read: task_metrics.read_bytes,
            shuffled: task_metrics.shuffled_bytes,
            spilled: task_metrics.spilled_bytes,
        };
        self.add_attempt_entry(*task, entry);
    }

    fn add_attempt_entry(&mut self, id: TaskId, entry: activity::Attempt) {
        let (succeeded, failure_count) = (entry.state == WorkState::Succeeded, u64::from(entry.error.is_some()));
        self.totals.failed_tasks += failure_count;
        self.totals.spilled_bytes += entry.bytes.spilled;
        let mut mean_seconds = None;
        if let Some(stage) = self.stages.get_mut(&StageId(entry.stage)) {
            (stage.is_changed, stage.failed_task_count) = (true, stage.failed_task_count + failure_count);
            stage.bytes += entry.bytes;
            if succeeded {
                stage.task_seconds.push((entry.seconds - entry.parked_seconds).max(0.0) as f32);
                stage.read_bytes.push(entry.bytes.read as f32);
                stage.total_seconds += entry.seconds;
                mean_seconds = Some(stage.total_seconds / stage.task_seconds.len() as f64);
                if !stage.is_listed {
                    return;
                }
            }
        }

        let listed_count = self.pending_report.tasks.len();
        if listed_count < MAX_TASKS_REPORTED || listed_count < 2 * MAX_TASKS_REPORTED && entry.is_notable(mean_seconds)
        {
            self.pending_report.tasks.insert(id.0, entry);
            return;
        }
        let aggregate_key = (entry.stage, entry.executor, entry.state as u8, [entry.is_retry, entry.was_parked()]);
        let aggregate_id = self.aggregate_entries.entry(aggregate_key).or_insert(id.0);
        let Some(aggregate) = self.pending_report.tasks.get_mut(aggregate_id) else {
            return drop(self.pending_report.tasks.insert(id.0, entry));
        };
        let ended_at = (aggregate.started_at + aggregate.seconds).max(entry.started_at + entry.seconds);
        aggregate.started_at = aggregate.started_at.min(entry.started_at);
        (aggregate.seconds, aggregate.count) = (ended_at - aggregate.started_at, aggregate.count + 1);
        aggregate.bytes += entry.bytes;
    }
}

fn describe_failure(failure: &Failure) -> String {
    match failure {
        Failure::UserError { message, .. } | Failure::InvalidArgument(_, message) | Failure::Fatal(message) => {
            message.clone()
        }
        Failure::FetchFailed(holder, reason) => format!("failed to fetch the input from executor {holder}: {reason}"),
        Failure::BlockNotFound(holder, _) => format!("the cached input block is no longer on executor {holder}"),
        Failure::InsufficientMemory => "the task could not reserve enough memory, because other tasks hold it".into(),
        Failure::TaskKilled => "the task was killed".into(),
    }
}
