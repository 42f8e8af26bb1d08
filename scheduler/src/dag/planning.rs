//! Creates and ends stages, and determines which of their tasks are runnable.

use super::Scheduler;
use super::stage::{Stage, StageKind, TaskPhase};
use super::task_inputs::{MissingInput, TaskInputs};
use crate::lineage::Shuffle;
use crate::plan::Plan;
use firesteel_executor::messages::{BlockId, StageId, ToExecutor};
use std::{sync::Arc, time::Instant};

impl Scheduler {
    pub(super) fn add_stage(&mut self, kind: StageKind) -> StageId {
        let id = StageId(self.metrics.stages);
        self.metrics.stages += 1;
        let stage = Stage::new(kind, &self.block_tracker, &self.map_output_tracker);
        self.cleaner.add_shuffle_references(&stage.plan.shuffles);
        self.release_unreachable_rdds(&stage.plan);
        tracing::info!(
            job_id = stage.kind.get_job_id().map(|job| job.0),
            stage_id = id.0,
            task_count = stage.unfinished_count,
            operation = %stage.get_call_site(None),
            "stage created"
        );
        self.stages.insert(id, stage);
        self.record_stage_added(id);
        id
    }

    /// Removes stage `id`, and cancels its attempts.
    pub(super) fn end_stage(&mut self, id: StageId) -> Stage {
        let stage = self.stages.remove(&id).expect("a stage ends once");
        tracing::info!(stage_id = id.0, unfinished_task_count = stage.unfinished_count, "stage ended");
        self.record_stage_end(id, &stage);
        self.runnable_stages.remove(&id);
        if let StageKind::ShuffleMap(shuffle) = &*stage.kind {
            self.map_stages.remove(&shuffle.id);
        }
        if stage.in_flight_count > 0 {
            let attempts = self.attempts.iter().filter(|(_, attempt)| attempt.stage == id);
            for task in Vec::from_iter(attempts.map(|(task, _)| *task)) {
                self.record_cancellation(task);
            }
        }
        for executor in stage.plan_recipients.keys() {
            if self.executors.contains_key(executor) {
                self.send_to_executor(*executor, ToExecutor::EndStage(id));
            }
        }
        self.remove_shuffle_references(&stage.plan.shuffles);
        stage
    }

    /// Queues every runnable task of `stages`, and recursively of the map stages that their other tasks wait for.
    pub(super) fn activate_stages(&mut self, now: Instant, mut stages: Vec<StageId>) {
        while let Some(id) = stages.pop() {
            for index in 0..self.stages[&id].tasks.len() {
                self.enqueue_task(now, id, index, &mut stages);
            }
        }
    }

    pub(super) fn retry_task(&mut self, now: Instant, id: StageId, index: usize) {
        let mut stages_to_activate = Vec::new();
        self.enqueue_task(now, id, index, &mut stages_to_activate);
        self.activate_stages(now, stages_to_activate);
    }

    /// Queues task `index` of stage `id` if it is idle, or makes the stage wait for the task's shuffles. Appends to
    /// `stages_to_activate` the stages whose tasks must be resolved next.
    fn enqueue_task(&mut self, now: Instant, id: StageId, index: usize, stages_to_activate: &mut Vec<StageId>) {
        let stage = self.stages.get_mut(&id).expect("only existing stages are activated");
        if !matches!(stage.tasks[index].phase, TaskPhase::Idle) {
            return;
        }
        let output = BlockId(stage.kind.rdd().id, stage.tasks[index].partition);
        match TaskInputs::resolve(&stage.plan, output, &self.block_tracker, &self.map_output_tracker) {
            Ok(inputs) => {
                let list_executors_on_host = |host: &str| {
                    Vec::from_iter(
                        self.executors
                            .values()
                            .filter(|executor| executor.host == host)
                            .map(|executor| executor.peer.id),
                    )
                };
                stage.queue.push(
                    now + self.config.locality_wait,
                    index,
                    inputs.get_preferred_executors(&self.block_tracker, list_executors_on_host),
                    inputs,
                );
                stage.tasks[index].phase = TaskPhase::Queued;
                self.runnable_stages.insert(id);
            }
            Err(MissingInput::CachedBlock) => {
                self.rebuild_stage_plan(id);
                stages_to_activate.push(id);
            }
            Err(MissingInput::IncompleteShuffles(shuffles)) => {
                stage.pending_shuffles.extend(shuffles.iter().map(|shuffle| shuffle.id));
                for shuffle in shuffles {
                    let (shuffle_id, map_stage_id) = (shuffle.id, self.get_or_add_map_stage(shuffle));
                    self.record_stage_dependency(id, shuffle_id, map_stage_id);
                    let waiting_stages =
                        &mut self.stages.get_mut(&map_stage_id).expect("the map stage exists").waiting_stages;
                    if waiting_stages.is_empty() {
                        stages_to_activate.push(map_stage_id);
                    }
                    waiting_stages.insert(id);
                }
            }
        }
    }

    fn rebuild_stage_plan(&mut self, id: StageId) {
        let stage = self.stages.get_mut(&id).expect("the stage is active");
        let old_plan = stage.rebuild_plan(&self.block_tracker);
        self.cleaner.add_shuffle_references(&stage.plan.shuffles);
        self.remove_shuffle_references(&old_plan.shuffles);
    }

    /// Rebuilds the plans that `is_outdated` selects, and returns whether there were any. The caller must then call
    /// [`replan_jobs`](Self::replan_jobs).
    pub(super) fn rebuild_plans(&mut self, is_outdated: impl Fn(&Plan) -> bool) -> bool {
        let outdated_stages = self.stages.iter().filter(|(_, stage)| is_outdated(&stage.plan));
        let outdated_stages = Vec::from_iter(outdated_stages.map(|(id, _)| *id));
        for id in &outdated_stages {
            self.rebuild_stage_plan(*id);
        }
        !outdated_stages.is_empty()
    }

    pub(super) fn get_or_add_map_stage(&mut self, shuffle: Arc<Shuffle>) -> StageId {
        let id = shuffle.id;
        let stage = self.map_stages.get(&id).copied().unwrap_or_else(|| self.add_stage(StageKind::ShuffleMap(shuffle)));
        self.map_stages.insert(id, stage);
        stage
    }

    /// Resolves the inputs of every job again. Finished and running tasks are kept, and map stages that no job needs
    /// end.
    pub(super) fn replan_jobs(&mut self, now: Instant) {
        self.map_output_cache.clear();
        self.executors.values_mut().for_each(|executor| executor.sent_shuffles.clear());
        self.stages.values_mut().for_each(|stage| stage.reset_tasks(&self.map_output_tracker));
        let last_stages = self
            .stages
            .iter()
            .filter(|(id, stage)| matches!(*stage.kind, StageKind::Result(..)) || self.has_map_stage_job(**id));
        self.activate_stages(now, last_stages.map(|(id, _)| *id).collect());
        let is_unused = |id: &StageId| self.stages[id].waiting_stages.is_empty() && !self.has_map_stage_job(*id);
        for id in Vec::from_iter(self.map_stages.values().copied().filter(is_unused)) {
            self.end_stage(id);
        }
    }
}
