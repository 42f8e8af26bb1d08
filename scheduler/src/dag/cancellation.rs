//! Tracks cancelled attempts until their threads have returned. The delivery of a job's result waits for them, so that
//! none of its closures is called after its action has returned.

use super::{Effect, JobId, Scheduler};
use crate::{Error, Result};
use bytes::Bytes;
use firesteel_executor::messages::{ExecutorId, TaskId, ToExecutor};
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

/// How long a job's result waits for a closure call that is in progress. A cancelled attempt starts no further call.
pub(super) const CALL_TIMEOUT: Duration = Duration::from_millis(500);
/// Replaces `CALL_TIMEOUT` for an attempt with side effects.
pub(super) const SIDE_EFFECT_CALL_TIMEOUT: Duration = Duration::from_secs(5);
/// An executor gets no task while this many of its threads, and one more for each slot, are past their timeout.
pub(super) const MAX_STUCK_THREADS: usize = 16;

#[derive(Default)]
pub(super) struct Cancellations {
    attempts: BTreeMap<TaskId, CancelledAttempt>,
    ended_jobs: Vec<EndedJob>,
}

struct CancelledAttempt {
    executor: ExecutorId,
    /// `None` for a map task, which may belong to any job.
    job: Option<JobId>,
    timeout: Duration,
    /// Set when the executor reports that the attempt is inside a closure call.
    deadline: Option<Instant>,
}

struct EndedJob {
    id: JobId,
    result: Result<Vec<Bytes>>,
    /// Attempts from this id on were launched after the job had ended.
    next_task_id: TaskId,
}

impl CancelledAttempt {
    fn is_stuck(&self, now: Instant) -> bool {
        self.deadline.is_some_and(|deadline| deadline <= now)
    }
}

impl Cancellations {
    pub fn handle_stopping(&mut self, now: Instant, task: TaskId) {
        if let Some(attempt) = self.attempts.get_mut(&task) {
            attempt.deadline = Some(now + attempt.timeout);
        }
    }

    /// Removes `task` unless it has reported `Stopping`, in which case its thread is still running.
    pub fn handle_ended(&mut self, task: TaskId) {
        if self.attempts.get(&task).is_some_and(|attempt| attempt.deadline.is_none()) {
            self.attempts.remove(&task);
        }
    }

    pub fn handle_stopped(&mut self, task: TaskId) {
        self.attempts.remove(&task);
    }

    pub fn remove_executor(&mut self, executor: ExecutorId) {
        self.attempts.retain(|_, attempt| attempt.executor != executor);
    }

    pub fn get_next_deadline(&self, now: Instant) -> Option<Instant> {
        self.attempts.values().filter_map(|attempt| attempt.deadline).filter(|deadline| *deadline > now).min()
    }
}

impl Scheduler {
    /// Sends a cancellation of `task` to its executor.
    pub(super) fn cancel_attempt(&mut self, task: TaskId) {
        self.record_cancellation(task);
        self.send_to_executor(self.attempts[&task].executor, ToExecutor::CancelTask(task));
    }

    pub(super) fn record_cancellation(&mut self, task: TaskId) {
        let attempt = &self.attempts[&task];
        let job = attempt.stage_kind.get_job_id();
        let timeout = if attempt.has_side_effects { SIDE_EFFECT_CALL_TIMEOUT } else { CALL_TIMEOUT };
        let cancelled = CancelledAttempt { executor: attempt.executor, job, timeout, deadline: None };
        self.cancellations.attempts.entry(task).or_insert(cancelled);
    }

    /// Ends job `id`. [`deliver_ended_jobs`](Self::deliver_ended_jobs) later returns `result` to its action.
    pub(super) fn end_job(&mut self, id: JobId, result: Result<Vec<Bytes>>) {
        match &result {
            Ok(_) => tracing::info!(job_id = id.0, "job succeeded"),
            Err(Error::Cancelled) => tracing::info!(job_id = id.0, "job cancelled"),
            Err(error) => tracing::warn!(job_id = id.0, error = error.to_string(), "job failed"),
        }
        self.record_job_end(id, result.as_ref().err());
        self.cancellations.ended_jobs.push(EndedJob { id, result, next_task_id: TaskId(self.next_task_id) });
    }

    /// Delivers the result of each ended job whose cancelled attempts have stopped or are past their timeout.
    pub(super) fn deliver_ended_jobs(&mut self, now: Instant) {
        let Cancellations { attempts, ended_jobs } = &mut self.cancellations;
        let is_ready = |job: &mut EndedJob| {
            let mut earlier_attempts = attempts.range(..job.next_task_id).map(|(_, attempt)| attempt);
            earlier_attempts.all(|attempt| attempt.job.is_some_and(|other| other != job.id) || attempt.is_stuck(now))
        };
        self.effects.extend(ended_jobs.extract_if(.., is_ready).map(|job| Effect::JobEnded(job.id, job.result)));
    }

    /// Blocks the executors that have too many stuck threads. Only a process exit frees such a thread, so a blocked
    /// executor with no task in flight is replaced if tasks are queued.
    pub(super) fn limit_stuck_threads(&mut self, now: Instant) {
        let mut stuck_counts = BTreeMap::<ExecutorId, usize>::new();
        for attempt in self.cancellations.attempts.values().filter(|attempt| attempt.is_stuck(now)) {
            *stuck_counts.entry(attempt.executor).or_default() += 1;
        }
        for (id, executor) in &mut self.executors {
            executor.is_blocked =
                stuck_counts.get(id).is_some_and(|count| *count >= MAX_STUCK_THREADS + executor.slot_count);
            if executor.is_blocked && executor.in_flight_count == 0 && !self.runnable_stages.is_empty() {
                self.effects.push(Effect::ReplaceExecutor(*id));
            }
        }
    }
}
