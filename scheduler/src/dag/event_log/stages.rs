//! Records each stage's operators, its parent and skipped stages, and its task statistics.

use super::EventLog;
use crate::dag::stage::{Stage, StageKind};
use crate::dag::{JobId, Scheduler};
use crate::lineage::{Dependency, RddDescriptor};
use firesteel_executor::messages::{ShuffleId, StageId};
use firesteel_protocol::activity::{self, Attempt, CacheUse, Skew, SkippedStage, Step, Traffic};
use firesteel_protocol::api::WorkState;
use std::collections::BTreeMap;
use std::time::Instant;

/// A stage with more operators is reported with only its first and last ones.
const MAX_REPORTED_OPERATORS: usize = 16;
/// The maximum number of ancestors of cached RDDs that are searched for skipped shuffles.
const MAX_SEARCHED_ANCESTORS: usize = 32;

#[derive(Default)]
pub(super) struct LiveStage {
    job: Option<JobId>,
    parents: BTreeMap<ShuffleId, StageId>,
    started_at: Option<f64>,
    has_failed: bool,
    was_waiting: bool,
    /// Whether the stage has changed since the last report.
    pub is_changed: bool,
    pub is_listed: bool,
    pub failed_task_count: u64,
    pub bytes: Traffic,
    /// The duration of each successful task. `read_bytes` holds the input sizes of the same tasks.
    pub task_seconds: Vec<f32>,
    pub read_bytes: Vec<f32>,
    pub total_seconds: f64,
}

impl Scheduler {
    pub(in crate::dag) fn record_stage_added(&mut self, id: StageId) {
        let Some(event_log) = &mut self.event_log else { return };
        event_log.stages.insert(id, LiveStage { is_changed: true, ..LiveStage::default() });
        if let StageKind::Result(job, _) = *self.stages[&id].kind {
            self.record_job_stage(job, id);
        }
    }

    /// Records that stage `id` is the last stage of `job`.
    pub(in crate::dag) fn record_job_stage(&mut self, job: JobId, id: StageId) {
        let Some(EventLog { jobs, stages, .. }) = &mut self.event_log else { return };
        if let Some((live_job, live_stage)) = jobs.get_mut(&job).zip(stages.get_mut(&id)) {
            live_job.stage = Some(id);
            live_stage.job.get_or_insert(job);
            live_stage.is_listed |= live_job.is_listed;
        }
    }

    pub(in crate::dag) fn record_stage_dependency(&mut self, reader: StageId, shuffle: ShuffleId, writer: StageId) {
        let Some(EventLog { stages, .. }) = &mut self.event_log else { return };
        let Some(reader) = stages.get_mut(&reader) else { return };
        reader.is_changed |= reader.parents.insert(shuffle, writer) != Some(writer);
        let (job, is_listed) = (reader.job, reader.is_listed);
        stages.entry(writer).and_modify(|live_stage| {
            (live_stage.job, live_stage.is_listed) = (live_stage.job.or(job), live_stage.is_listed || is_listed)
        });
    }

    pub(in crate::dag) fn record_task_launch(&mut self, now: Instant, id: StageId) {
        let Some(event_log) = &mut self.event_log else { return };
        event_log.advance_time(now);
        if let Some(live_stage) = event_log.stages.get_mut(&id) {
            live_stage.started_at.get_or_insert(event_log.now);
            live_stage.is_changed = true;
        }
    }

    pub(in crate::dag) fn record_stage_failure(&mut self, id: StageId) {
        if let Some(live_stage) = self.event_log.as_mut().and_then(|event_log| event_log.stages.get_mut(&id)) {
            (live_stage.has_failed, live_stage.is_listed) = (true, true);
        }
    }

    pub(in crate::dag) fn record_stage_end(&mut self, id: StageId, stage: &Stage) {
        let Some(event_log) = &mut self.event_log else { return };
        let Some(mut live_stage) = event_log.stages.remove(&id).filter(|live_stage| live_stage.is_listed) else {
            return;
        };
        let state = match (live_stage.has_failed, stage.unfinished_count) {
            (true, _) => WorkState::Failed,
            (false, 0) => WorkState::Succeeded,
            (false, _) => WorkState::Cancelled,
        };
        event_log
            .pending_report
            .stages
            .insert(id.0, activity::Stage { ended_at: Some(event_log.now), ..live_stage.describe(stage, state) });
    }
}

impl EventLog {
    pub(super) fn report_stages(&mut self, stages: &BTreeMap<StageId, Stage>, live_tasks: &BTreeMap<u64, Attempt>) {
        let mut running_counts = BTreeMap::<u64, u64>::new();
        for task in live_tasks.values().filter(|task| task.state == WorkState::Running) {
            *running_counts.entry(task.stage).or_default() += 1;
        }
        for (id, live_stage) in &mut self.stages {
            let stage = &stages[id];
            let is_waiting = !stage.pending_shuffles.is_empty() && stage.in_flight_count == 0;
            if live_stage.is_changed || stage.in_flight_count > 0 || is_waiting != live_stage.was_waiting {
                (live_stage.is_changed, live_stage.is_listed, live_stage.was_waiting) = (false, true, is_waiting);
                let state = if is_waiting { WorkState::Waiting } else { WorkState::Running };
                let running_tasks = running_counts.get(&id.0).copied().unwrap_or(0);
                self.pending_report
                    .stages
                    .insert(id.0, activity::Stage { running_tasks, ..live_stage.describe(stage, state) });
            }
        }
    }
}

impl LiveStage {
    fn describe(&mut self, stage: &Stage, state: WorkState) -> activity::Stage {
        activity::Stage {
            job: self.job.map_or(0, |job| job.0),
            state,
            steps: list_operators(stage),
            parents: self.parents.values().map(|id| id.0).collect(),
            skipped: self.list_skipped_stages(stage),
            tasks: stage.tasks.len() as u64,
            done_tasks: (stage.tasks.len() - stage.unfinished_count) as u64,
            running_tasks: 0,
            failed_tasks: self.failed_task_count,
            started_at: self.started_at,
            ended_at: None,
            task_seconds: compute_skew(&mut self.task_seconds),
            task_read_bytes: compute_skew(&mut self.read_bytes),
            bytes: self.bytes,
        }
    }

    fn list_skipped_stages(&self, stage: &Stage) -> BTreeMap<u64, SkippedStage> {
        let (plan, mut skipped) = (&stage.plan, BTreeMap::new());
        let mut unvisited = Vec::<&RddDescriptor>::from_iter(plan.rdds.values().map(|rdd| &**rdd));
        let mut searched_count = 0;
        while let Some(rdd) = unvisited.pop().filter(|_| skipped.len() < MAX_REPORTED_OPERATORS) {
            for dependency in &rdd.layout.dependencies {
                match dependency {
                    Dependency::Wide(shuffle) if !self.parents.contains_key(&shuffle.id) => {
                        let (step, tasks) =
                            (shuffle.call_site.to_operator_info(), shuffle.parent.layout.partition_count as u64);
                        skipped.insert(shuffle.id.0, SkippedStage { step, tasks });
                    }
                    Dependency::Narrow(parent, _)
                        if searched_count < MAX_SEARCHED_ANCESTORS
                            && !plan.rdds.contains_key(&parent.resolve_replacement().id) =>
                    {
                        searched_count += 1;
                        unvisited.push(parent.resolve_replacement());
                    }
                    _ => {}
                }
            }
        }
        skipped
    }
}

fn list_operators(stage: &Stage) -> Vec<Step> {
    let get_cache_use = |rdd: &RddDescriptor| match stage.plan.fully_cached_rdds.contains(&rdd.id) {
        true => Some(CacheUse::Reads),
        false => rdd.persistence.level().map(|_| CacheUse::Fills),
    };
    let rdds = stage.plan.rdds.values().map(|rdd| (&rdd.call_site, get_cache_use(rdd)));
    let mut call_sites = Vec::from_iter(rdds.chain([(stage.get_call_site(None), None)]));
    // One API call can create several RDDs, which are reported as one operator.
    call_sites.dedup_by(|later, first| {
        let is_same = later.0 == first.0;
        first.1 = first.1.or(later.1.filter(|_| is_same));
        is_same
    });
    if call_sites.len() > MAX_REPORTED_OPERATORS {
        call_sites.drain(MAX_REPORTED_OPERATORS / 2..call_sites.len() - MAX_REPORTED_OPERATORS / 2);
    }
    call_sites.into_iter().map(|(call_site, cache)| Step { cache, ..call_site.to_operator_info() }).collect()
}

fn compute_skew(values: &mut [f32]) -> Skew {
    let Some(last_index) = values.len().checked_sub(1) else { return Skew::default() };
    let (_, median, upper_half) = values.select_nth_unstable_by(last_index / 2, f32::total_cmp);
    Skew { median: (*median).into(), largest: upper_half.iter().copied().fold(*median, f32::max).into() }
}
