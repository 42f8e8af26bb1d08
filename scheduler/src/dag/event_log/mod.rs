//! The event log, which produces the reports for the status page and the progress bars. No scheduling decision depends
//! on it.
//!
//! The size of a report and the work to build it are bounded. Beyond the limits, totals stay exact, but list entries
//! are omitted or merged.

mod cache;
mod stages;
mod tasks;
#[cfg(test)]
mod tests;

pub(super) use tasks::AttemptLogData;

use super::{Event, JobId, Scheduler};
use crate::{CallSite, Error};
use firesteel_executor::messages::{FromExecutor, RddId, StageId};
use firesteel_protocol::activity::{Activity, Job, Totals, Worker};
use firesteel_protocol::api::WorkState;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

/// How long changes are collected before they are reported.
const REPORT_INTERVAL: Duration = Duration::from_millis(250);
/// Beyond this number, jobs that start and succeed between two reports are counted but not listed.
const MAX_JOBS_REPORTED: usize = 100;
const MAX_TEXT_CHARS: usize = 2000;

pub(crate) struct EventLog {
    /// The same instant on the monotonic clock and in seconds since the Unix epoch.
    clock_origin: (Instant, f64),
    /// The time of the current event, in seconds since the Unix epoch.
    now: f64,
    /// When the next report is due, or `None` if nothing has changed.
    pub report_deadline: Option<Instant>,
    pending_report: Activity,
    totals: Totals,
    jobs: BTreeMap<JobId, LiveJob>,
    stages: BTreeMap<StageId, stages::LiveStage>,
    rdds: BTreeMap<RddId, cache::LiveRdd>,
    /// The keys of the entries in `pending_report.tasks` that aggregate several attempts, by stage, executor, state,
    /// and whether the attempts were retries or parked.
    aggregate_entries: BTreeMap<(u64, u64, u8, [bool; 2]), u64>,
}

struct LiveJob {
    call_site: CallSite,
    description: Option<String>,
    stage: Option<StageId>,
    started_at: f64,
    is_listed: bool,
    was_reported: bool,
}

impl EventLog {
    /// `unix_now` is `now` in seconds since the epoch.
    pub fn new(now: Instant, unix_now: f64) -> Self {
        let (report_deadline, pending_report, totals, jobs, stages, rdds, aggregate_entries) = Default::default();
        Self {
            clock_origin: (now, unix_now),
            now: unix_now,
            report_deadline,
            pending_report,
            totals,
            jobs,
            stages,
            rdds,
            aggregate_entries,
        }
    }

    fn add_job(&mut self, id: JobId, call_site: &CallSite, description: Option<&str>) {
        self.totals.jobs += 1;
        let live_job = LiveJob {
            call_site: call_site.clone(),
            description: description.map(String::from),
            stage: None,
            started_at: self.now,
            is_listed: self.pending_report.jobs.len() < MAX_JOBS_REPORTED,
            was_reported: false,
        };
        self.jobs.insert(id, live_job);
    }

    fn advance_time(&mut self, now: Instant) {
        self.now = self.to_unix_time(now);
        self.report_deadline.get_or_insert(now + REPORT_INTERVAL);
    }

    fn to_unix_time(&self, time: Instant) -> f64 {
        self.clock_origin.1 + (time - self.clock_origin.0).as_secs_f64()
    }
}

impl LiveJob {
    fn describe(&self, state: WorkState, error: Option<String>, ended_at: Option<f64>) -> Job {
        let (action, description) = (self.call_site.to_operator_info(), self.description.as_deref().map(truncate_text));
        Job {
            action,
            description,
            state,
            error,
            stage: self.stage.map(|id| id.0),
            started_at: self.started_at,
            ended_at,
        }
    }
}

fn truncate_text(text: &str) -> String {
    text.chars().take(MAX_TEXT_CHARS).collect()
}

impl Scheduler {
    /// Returns the changes since the last report, or `None` if the event log is disabled.
    pub fn take_report(&mut self, now: Instant) -> Option<Activity> {
        let mut event_log = self.event_log.take()?;
        event_log.advance_time(now);
        for (id, job) in event_log.jobs.iter_mut().filter(|(_, job)| !job.was_reported) {
            (job.is_listed, job.was_reported) = (true, true);
            event_log.pending_report.jobs.insert(id.0, job.describe(WorkState::Running, None, None));
        }
        let live_tasks = self.list_live_tasks(&event_log);
        event_log.report_stages(&self.stages, &live_tasks);
        event_log.report_rdds(&self.block_tracker);
        let (shuffled_bytes, fetched_bytes) = (self.metrics.shuffled_bytes, self.metrics.fetched_bytes);
        let (stages, succeeded_tasks) = (self.metrics.stages, self.metrics.tasks);
        let totals = Totals { stages, succeeded_tasks, shuffled_bytes, fetched_bytes, ..event_log.totals };
        let mut report =
            Activity { updated_at: event_log.now, totals, live_tasks, ..std::mem::take(&mut event_log.pending_report) };
        report.trim();
        (event_log.report_deadline, event_log.aggregate_entries) = Default::default();
        self.event_log = Some(event_log);
        Some(report)
    }

    /// Records `event`. Must be called before the scheduler applies it.
    pub(super) fn record_event(&mut self, now: Instant, event: &Event) {
        let is_reportable =
            !matches!(event, Event::FromExecutor(_, FromExecutor::Heartbeat | FromExecutor::MemoryDemand(_)));
        let Some(event_log) = self.event_log.as_mut().filter(|_| is_reportable) else { return };
        event_log.advance_time(now);
        match event {
            Event::JobSubmitted(id, job) => event_log.add_job(*id, &job.call_site, job.description.as_deref()),
            Event::MapStageSubmitted { job, shuffle, description } => {
                event_log.add_job(*job, &shuffle.call_site, description.as_deref())
            }
            Event::ExecutorRegistered { peer, host } => {
                event_log.pending_report.executors.insert(peer.id.0, Worker { host: host.clone(), loss_reason: None });
            }
            Event::ExecutorLost { id, cause } => {
                let Some(executor) = self.executors.get(id) else { return };
                let had_work = executor.in_flight_count > 0
                    || self.block_tracker.has_blocks_on(*id)
                    || self.map_output_tracker.has_outputs_on(*id);
                let loss = had_work.then(|| truncate_text(cause));
                event_log
                    .pending_report
                    .executors
                    .insert(id.0, Worker { host: executor.host.clone(), loss_reason: loss });
                event_log.mark_rdds_changed();
                for (task, attempt) in self.attempts.iter().filter(|(_, attempt)| attempt.executor == *id) {
                    event_log.record_attempt_loss(*task, attempt, cause);
                }
            }
            Event::FromExecutor(_, FromExecutor::TaskFinished(status_update)) => {
                let Some(attempt) = self.attempts.get(&status_update.task) else { return };
                event_log.record_attempt_end(attempt, status_update);
                if status_update.outcome.is_err() {
                    event_log.mark_rdds_changed();
                }
            }
            Event::FromExecutor(_, FromExecutor::Parked(task, is_parked)) => {
                self.attempts.entry(*task).and_modify(|attempt| attempt.log_data.set_parked(event_log.now, *is_parked));
            }
            Event::FromExecutor(_, FromExecutor::BlockReplicated(..)) => event_log.mark_rdds_changed(),
            _ => {}
        }
    }

    pub(super) fn record_job_end(&mut self, id: JobId, error: Option<&Error>) {
        let Some(event_log) = &mut self.event_log else { return };
        let Some(job) = event_log.jobs.remove(&id).filter(|job| job.is_listed || error.is_some()) else { return };
        let (state, error) = match error {
            None => (WorkState::Succeeded, None),
            Some(Error::Cancelled) => (WorkState::Cancelled, None),
            Some(error) => (WorkState::Failed, Some(truncate_text(&error.to_string()))),
        };
        event_log.pending_report.jobs.insert(id.0, job.describe(state, error, Some(event_log.now)));
    }
}
