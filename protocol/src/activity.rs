//! A driver's reports of its jobs, stages, tasks and cache. Times are seconds since the Unix epoch.
//!
//! A report has the same structure as the whole history, and contains only the changes. The master stores reports
//! verbatim, so a change to these fields is a change to the stored format.
#![expect(missing_docs, reason = "the undocumented fields are described by their names")]

use crate::api::WorkState;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

pub const PATH: &str = "/api/activity";

/// The retention limits.
const MAX_JOBS: usize = 1000;
const MAX_STAGES: usize = 2000;
const MAX_TASKS: usize = 10_000;
const MAX_RDDS: usize = 200;
const MAX_EXECUTORS: usize = 5000;

#[derive(Serialize, Deserialize, Clone, PartialEq, Debug)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct Report {
    /// Identifies the driver for its lifetime, even if it has to subscribe as a new framework.
    pub driver: String,
    pub framework: String,
    pub activity: Activity,
}

/// The history of one driver. Each map is keyed by id, and retains the latest entries.
#[derive(Serialize, Deserialize, Clone, Default, PartialEq, Debug)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct Activity {
    pub updated_at: f64,
    pub totals: Totals,
    pub jobs: BTreeMap<u64, Job>,
    pub stages: BTreeMap<u64, Stage>,
    /// The attempts that have ended.
    pub tasks: BTreeMap<u64, Attempt>,
    /// The attempts that are running or parked. Each report replaces this whole map.
    pub live_tasks: BTreeMap<u64, Attempt>,
    pub cached_rdds: BTreeMap<u64, CachedRdd>,
    pub executors: BTreeMap<u64, Worker>,
}

/// Counters over the whole history, including entries that are no longer retained.
#[derive(Serialize, Deserialize, Clone, Copy, Default, PartialEq, Debug)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct Totals {
    pub jobs: u64,
    pub stages: u64,
    pub succeeded_tasks: u64,
    pub failed_tasks: u64,
    pub shuffled_bytes: u64,
    /// The bytes transferred between executors.
    pub fetched_bytes: u64,
    pub spilled_bytes: u64,
}

/// An operation, and the line of the app that called it.
#[derive(Serialize, Deserialize, Clone, Default, PartialEq, Debug)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct Step {
    pub operation: String,
    /// The source location, such as `src/main.rs:14`.
    pub line: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cache: Option<CacheUse>,
}

#[derive(Serialize, Deserialize, Clone, Copy, PartialEq, Debug)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "lowercase")]
pub enum CacheUse {
    /// The operator is computed, and its partitions are cached.
    Fills,
    /// All of the operator's partitions were cached, so neither it nor its ancestors are computed.
    Reads,
}

#[derive(Serialize, Deserialize, Clone, PartialEq, Debug)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct Job {
    pub action: Step,
    pub description: Option<String>,
    pub state: WorkState,
    pub error: Option<String>,
    /// The result stage. A job with no partitions has none.
    pub stage: Option<u64>,
    pub started_at: f64,
    pub ended_at: Option<f64>,
}

#[derive(Serialize, Deserialize, Clone, PartialEq, Debug)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct Stage {
    /// The first job that needed this stage.
    pub job: u64,
    pub state: WorkState,
    /// The operators in order, up to the shuffle or action that ends the stage.
    pub steps: Vec<Step>,
    /// The parent stages that had to run first.
    pub parents: Vec<u64>,
    /// The parent stages whose output already existed, by shuffle id.
    pub skipped: BTreeMap<u64, SkippedStage>,
    pub tasks: u64,
    pub done_tasks: u64,
    pub running_tasks: u64,
    pub failed_tasks: u64,
    /// When the first task was launched.
    pub started_at: Option<f64>,
    pub ended_at: Option<f64>,
    /// The distribution over the tasks that succeeded.
    pub task_seconds: Skew,
    pub task_read_bytes: Skew,
    pub bytes: Traffic,
}

#[derive(Serialize, Deserialize, Clone, PartialEq, Debug)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct SkippedStage {
    pub step: Step,
    pub tasks: u64,
}

#[derive(Serialize, Deserialize, Clone, Copy, Default, PartialEq, Debug)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct Skew {
    pub median: f64,
    pub largest: f64,
}

#[derive(Serialize, Deserialize, Clone, Copy, Default, PartialEq, Debug)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct Traffic {
    /// The bytes read from shuffles, and from cached blocks that are not in the executor's memory as records.
    pub read: u64,
    pub shuffled: u64,
    pub spilled: u64,
}

/// One task attempt.
#[derive(Serialize, Deserialize, Clone, PartialEq, Debug)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct Attempt {
    pub stage: u64,
    pub partition: u64,
    pub executor: u64,
    pub state: WorkState,
    /// The number of attempts that this entry represents. If it is over 1, they ran on one executor, and the times span
    /// from the first one's start to the last one's end.
    pub count: u64,
    pub started_at: f64,
    pub seconds: f64,
    /// The part of `seconds` during which the attempt had no core.
    pub parked_seconds: f64,
    /// Whether an earlier attempt failed or was lost, or this attempt is speculative.
    pub is_retry: bool,
    pub bytes: Traffic,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

#[derive(Serialize, Deserialize, Clone, PartialEq, Debug)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct CachedRdd {
    pub step: Step,
    pub name: Option<String>,
    pub level: String,
    pub partitions: u64,
    pub cached_partitions: u64,
    /// The blocks on each executor. For an RDD that has been freed, these are the last values before that.
    pub holders: BTreeMap<u64, Blocks>,
    pub freed_at: Option<f64>,
}

#[derive(Serialize, Deserialize, Clone, Default, PartialEq, Debug)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct Blocks {
    pub count: u64,
    pub bytes: u64,
}

/// The driver's record of an executor.
#[derive(Serialize, Deserialize, Clone, PartialEq, Debug)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct Worker {
    pub host: String,
    /// Why the executor was lost before its app ended.
    #[serde(rename = "loss")]
    pub loss_reason: Option<String>,
}

impl Activity {
    /// Applies a later report. Applying the same report twice has no further effect.
    pub fn merge(&mut self, update: Self) {
        (self.updated_at, self.totals, self.live_tasks) = (update.updated_at, update.totals, update.live_tasks);
        self.jobs.extend(update.jobs);
        self.stages.extend(update.stages);
        self.tasks.extend(update.tasks);
        self.cached_rdds.extend(update.cached_rdds);
        self.executors.extend(update.executors);
        self.trim();
    }

    /// Removes the oldest entries of each map that exceeds its retention limit.
    pub fn trim(&mut self) {
        let Self { jobs, stages, tasks, live_tasks, cached_rdds, executors, .. } = self;
        trim(jobs, MAX_JOBS, |job| job.state != WorkState::Succeeded);
        trim(stages, MAX_STAGES, |stage| stage.state != WorkState::Succeeded);
        trim(tasks, MAX_TASKS, |task| task.is_notable(stages.get(&task.stage).map(|stage| stage.task_seconds.median)));
        trim(live_tasks, MAX_TASKS, |_| false);
        trim(cached_rdds, MAX_RDDS, |rdd| rdd.freed_at.is_none());
        trim(executors, MAX_EXECUTORS, |executor| executor.loss_reason.is_none());
    }

    /// Marks unfinished jobs, stages and tasks as cancelled, and cached RDDs as freed, for a driver that exited at
    /// `ended_at`. Returns whether any job, task or RDD changed.
    pub fn finalize(&mut self, ended_at: f64) -> bool {
        let has_changed = !self.live_tasks.is_empty()
            || self.jobs.values().any(|job| !job.state.has_ended())
            || self.cached_rdds.values().any(|rdd| rdd.freed_at.is_none());
        for (id, task) in std::mem::take(&mut self.live_tasks) {
            self.tasks.insert(id, Attempt { state: WorkState::Cancelled, ..task.extend_to(ended_at) });
        }
        for job in self.jobs.values_mut().filter(|job| !job.state.has_ended()) {
            (job.state, job.ended_at) = (WorkState::Cancelled, Some(ended_at));
        }
        for stage in self.stages.values_mut().filter(|stage| !stage.state.has_ended()) {
            (stage.state, stage.ended_at, stage.running_tasks) = (WorkState::Cancelled, Some(ended_at), 0);
        }
        self.cached_rdds.values_mut().for_each(|rdd| _ = rdd.freed_at.get_or_insert(ended_at));
        has_changed
    }

    /// Returns a copy with only the totals, and the jobs and stages that have not ended.
    #[must_use]
    pub fn clone_unfinished(&self) -> Self {
        let jobs = self.jobs.iter().filter(|(_, job)| !job.state.has_ended());
        let stages = self.stages.iter().filter(|(_, stage)| !stage.state.has_ended());
        Self {
            updated_at: self.updated_at,
            totals: self.totals,
            jobs: jobs.map(|(id, job)| (*id, job.clone())).collect(),
            stages: stages.map(|(id, stage)| (*id, stage.clone())).collect(),
            ..Self::default()
        }
    }

    /// Returns the completed and total task counts of each job's stages, by job id.
    pub fn compute_job_progress(&self) -> BTreeMap<u64, (u64, u64)> {
        let mut progress = BTreeMap::<_, (u64, u64)>::new();
        for stage in self.stages.values() {
            let (done_count, total_count) = progress.entry(stage.job).or_default();
            (*done_count, *total_count) =
                (done_count.saturating_add(stage.done_tasks), total_count.saturating_add(stage.tasks));
        }
        progress
    }

    /// Returns the error of the last job that ended without being cancelled, if that job failed.
    pub fn get_last_error(&self) -> Option<&str> {
        let ended = self.jobs.values().filter(|job| job.state != WorkState::Cancelled);
        ended.max_by(|a, b| a.ended_at.unwrap_or(0.0).total_cmp(&b.ended_at.unwrap_or(0.0)))?.error.as_deref()
    }
}

/// Removes the oldest `entries` above `max_count`. Up to half of the limit is reserved for the latest entries for which
/// `is_important` is true, regardless of their age.
fn trim<T>(entries: &mut BTreeMap<u64, T>, max_count: usize, is_important: impl Fn(&T) -> bool) {
    let Some(excess) = entries.len().checked_sub(max_count).filter(|excess| *excess > 0) else { return };
    let first_retained_id =
        entries.iter().rev().filter(|(_, entry)| is_important(entry)).nth(max_count / 2 - 1).map_or(0, |(id, _)| *id);
    entries.extract_if(.., |id, entry| *id < first_retained_id || !is_important(entry)).take(excess).for_each(drop);
}

impl Step {
    /// Returns the source location without its directories, so that a narrow column still shows the line number.
    pub fn get_short_location(&self) -> &str {
        self.line.rsplit('/').next().unwrap_or_default()
    }
}

impl std::fmt::Display for Step {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "{} at {}", self.operation, self.line)
    }
}

impl Stage {
    /// Returns the shuffle or action that ends the stage, which is used as the stage's name.
    pub fn get_last_operator(&self) -> &Step {
        static UNKNOWN: Step = Step { operation: String::new(), line: String::new(), cache: None };
        self.steps.last().unwrap_or(&UNKNOWN)
    }

    /// Returns the stage's run time up to its end or to `now`, if it has started.
    pub fn get_elapsed_seconds(&self, now: f64) -> Option<f64> {
        Some(self.ended_at.unwrap_or(now) - self.started_at?)
    }
}

impl Attempt {
    /// Returns a copy whose durations extend to `now`, if the attempt has not ended.
    #[must_use]
    pub fn extend_to(&self, now: f64) -> Self {
        let additional_seconds =
            if self.state.has_ended() { 0.0 } else { (now - self.started_at - self.seconds).max(0.0) };
        let parked_seconds =
            self.parked_seconds + if self.state == WorkState::Parked { additional_seconds } else { 0.0 };
        Self { seconds: self.seconds + additional_seconds, parked_seconds, ..self.clone() }
    }

    /// Whether the attempt's time on a core exceeds three times `median_seconds`, and exceeds it by over 0.1 s.
    pub fn is_straggler(&self, median_seconds: Option<f64>) -> bool {
        let limit = median_seconds.filter(|median| *median > 0.0).map(|median| (3.0 * median).max(median + 0.1));
        self.count == 1 && limit.is_some_and(|limit| self.seconds - self.parked_seconds > limit)
    }

    /// Whether the attempt was delayed by parking. A task keeps running for 0.1 s after it loses its core, so a shorter
    /// time does not count.
    pub fn was_parked(&self) -> bool {
        self.state == WorkState::Parked || self.parked_seconds > 0.1
    }

    pub fn is_notable(&self, median_seconds: Option<f64>) -> bool {
        self.state != WorkState::Succeeded || self.is_retry || self.was_parked() || self.is_straggler(median_seconds)
    }
}

impl CachedRdd {
    pub fn get_total_bytes(&self) -> u64 {
        self.holders.values().fold(0, |sum, blocks| sum.saturating_add(blocks.bytes))
    }
}

impl std::ops::AddAssign for Traffic {
    fn add_assign(&mut self, other: Self) {
        (self.read, self.shuffled) = (self.read + other.read, self.shuffled + other.shuffled);
        self.spilled += other.spilled;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn trim_drops_oldest_entries_and_reserves_half_for_important_ones() {
        let get_retained_ids = |important_ids: &[u64]| {
            let mut entries = BTreeMap::from_iter((0..10).map(|id| (id, important_ids.contains(&id))));
            trim(&mut entries, 4, |is_important| *is_important);
            Vec::from_iter(entries.into_keys())
        };
        assert_eq!(get_retained_ids(&[]), [6, 7, 8, 9]);
        assert_eq!(get_retained_ids(&[1]), [1, 7, 8, 9]);
        assert_eq!(get_retained_ids(&[0, 1, 2, 3, 4]), [3, 4, 8, 9]);
    }
}
