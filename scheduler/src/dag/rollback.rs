//! Discards everything that was computed from an outdated version of a map output or a cached partition.
//!
//! A closure that is random, or that iterates over a hash container, rebuilds a lost block with another checksum.
//! The new version is accepted, and everything that depends on the old one is computed again.

use super::dependents::{CheckpointLineage, Dependents, VersionChange};
use super::stage::{Stage, StageKind, TaskPhase};
use super::{Attempt, Scheduler};
use crate::accumulators::TaskUpdates;
use crate::lineage::{Dependency, RddDescriptor};
use firesteel_executor::messages::{BlockId, BlockKey, RddId, ShuffleId, StageId, TaskId, ToExecutor};
use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Instant;

/// A job fails when one shuffle or persisted RDD has caused this many rollbacks of it.
pub const MAX_ROLLBACKS: u32 = 16;

/// The last part of the error message of an action that cannot be rolled back.
pub const ROLLBACK_HINT: &str = "an input partition was computed again with other records or in another order, \
    and two versions must not be mixed; `checkpoint` the input, or make its closures deterministic";

/// The state of an action that runs one job after another over consecutive partitions, from partition 0 on.
pub struct JobSeries {
    rdd: Arc<RddDescriptor>,
    delivered_partition_count: AtomicUsize,
    is_outdated: AtomicBool,
}

impl JobSeries {
    /// Creates the state of an action on `rdd` that has delivered no partition yet.
    pub fn new(rdd: Arc<RddDescriptor>) -> Arc<Self> {
        Arc::new(Self { rdd, delivered_partition_count: 0.into(), is_outdated: false.into() })
    }

    /// Returns whether a block has changed that both delivered and undelivered partitions depend on.
    pub fn is_outdated(&self) -> bool {
        self.is_outdated.load(Ordering::SeqCst)
    }

    fn mark_if_outdated(&self, dependents: &Dependents) {
        let delivered_count = self.delivered_partition_count.load(Ordering::SeqCst);
        let ranges = [0..delivered_count, delivered_count..self.rdd.layout.partition_count];
        if ranges.into_iter().all(|partitions| dependents.count_paths(&self.rdd, partitions) > 0) {
            self.is_outdated.store(true, Ordering::SeqCst);
        }
    }
}

impl Stage {
    /// Returns whether this is a result stage whose tasks, taken together, read the changed blocks at most once. Its
    /// job is correct with either version.
    fn is_exempt_from_rollback(&self, dependents: &Dependents) -> bool {
        let partitions = self.tasks.iter().map(|task| task.partition);
        matches!(*self.kind, StageKind::Result(..)) && dependents.count_paths(self.kind.rdd(), partitions) < 2
    }

    fn count_paths_to_task(&self, dependents: &Dependents, index: usize) -> usize {
        dependents.count_paths(self.kind.rdd(), [self.tasks[index].partition])
    }
}

impl Attempt {
    /// Searches the lineage that this attempt computes.
    fn find_dependents(&self, change: &VersionChange) -> Arc<Dependents> {
        let predates_checkpoint = self.planned_rdds.predates_checkpoint();
        let lineage = if predates_checkpoint { CheckpointLineage::Original } else { CheckpointLineage::Truncated };
        Arc::new(Dependents::find(change, [self.stage_kind.rdd()], lineage))
    }
}

impl Scheduler {
    /// Records that a job of `series` has delivered `partition_count` more partitions.
    pub(super) fn advance_series(&mut self, series: &Arc<JobSeries>, partition_count: usize) {
        if series.delivered_partition_count.fetch_add(partition_count, Ordering::SeqCst) == 0 {
            self.job_series.retain(|series| series.strong_count() > 0);
            self.job_series.push(Arc::downgrade(series));
        }
    }

    /// Calls [`discard_dependents`](Self::discard_dependents), and fails the jobs that have been rolled back too often.
    /// Returns whether a running job may have to repeat work.
    pub(super) fn roll_back(&mut self, now: Instant, change: &VersionChange, source_task: Option<TaskId>) -> bool {
        // Shuffle ids and RDD ids come from one counter.
        let (VersionChange::MapOutput(ShuffleId(changed_id)) | VersionChange::Cached(RddId(changed_id), _)) = *change;
        tracing::warn!(?change, "rolling back, because a block was rebuilt with another checksum");
        let affected_jobs = self.discard_dependents(now, change, source_task);
        for id in &affected_jobs {
            let Some(stage) = self.stages.get_mut(id) else { continue };
            let rollback_count = stage.rollback_counts.entry(changed_id).or_default();
            *rollback_count += 1;
            if *rollback_count >= MAX_ROLLBACKS {
                self.abort_stage(
                    *id,
                    0,
                    None,
                    &format!("the job was rolled back {MAX_ROLLBACKS} times, because {ROLLBACK_HINT}"),
                );
                self.replan_jobs(now);
            }
        }
        !affected_jobs.is_empty()
    }

    /// Discards the versions in `change` and everything that was computed from them. `source_task` is the attempt that
    /// computed the new version. Returns the last stages of the jobs that may have to repeat work.
    pub(super) fn discard_dependents(
        &mut self,
        now: Instant,
        change: &VersionChange,
        source_task: Option<TaskId>,
    ) -> Vec<StageId> {
        self.versions.has_changed = true;
        let dependents = self.find_dependents(change);
        for series in self.job_series.iter().filter_map(|series| series.upgrade()) {
            series.mark_if_outdated(&dependents);
        }
        let mut has_discarded = self.discard_blocks(change, &dependents);

        let affected_stages = self.stages.iter().filter(|(_, stage)| !stage.is_exempt_from_rollback(&dependents));
        let affected_stages = BTreeSet::from_iter(affected_stages.map(|(id, _)| *id));
        let mut failed_tasks = Vec::new();
        for task in Vec::from_iter(self.attempts.keys().copied()) {
            let attempt = &self.attempts[&task];
            let (id, index) = (attempt.stage, attempt.index);
            // An attempt that was planned before a checkpoint could compute other records than the checkpoint holds.
            let predates_checkpoint = attempt.planned_rdds.predates_checkpoint();
            let dependents = if predates_checkpoint { attempt.find_dependents(change) } else { dependents.clone() };
            let stage = self.stages.get(&id);
            let path_count = stage.map(|stage| stage.count_paths_to_task(&dependents, index));
            let is_affected = affected_stages.contains(&id)
                || predates_checkpoint && stage.is_some_and(|stage| !stage.is_exempt_from_rollback(&dependents));
            // If there is only one path, `source_task` has read only the new version.
            if path_count == Some(0) || path_count == Some(1) && source_task == Some(task) && !predates_checkpoint {
                continue;
            }
            self.attempts.get_mut(&task).expect("the attempt is in flight").outdated_blocks.push(dependents);
            if is_affected && self.roll_back_attempt(task) {
                has_discarded = true;
                failed_tasks.extend(self.stages[&id].kind.has_side_effects().then_some((id, index)));
            }
        }

        let mut affected_jobs = Vec::new();
        let mut discarded_results = Vec::new();
        for id in affected_stages {
            affected_jobs.extend(self.has_map_stage_job(id).then_some(id));
            let stage = self.stages.get_mut(&id).expect("the stage is active");
            stage.input_checksums.retain(|block, _| !dependents.contains(*block));
            if matches!(*stage.kind, StageKind::ShuffleMap(_)) {
                continue;
            }
            affected_jobs.push(id);
            for index in 0..stage.tasks.len() {
                if stage.count_paths_to_task(&dependents, index) == 0 {
                    continue;
                } else if stage.tasks[index].has_side_effects {
                    failed_tasks.push((id, index));
                } else if matches!(stage.tasks[index].phase, TaskPhase::Done(_)) {
                    stage.discard_result(index);
                    discarded_results.push(BlockId(stage.kind.get_operator_id(), stage.tasks[index].partition));
                    has_discarded = true;
                }
            }
        }
        // No attempt has this id yet, so the updates of every attempt are removed.
        self.push_accumulator_updates(TaskUpdates {
            task: TaskId(self.next_task_id),
            updates: Vec::new(),
            recomputed: discarded_results,
        });

        for &(id, index) in &failed_tasks {
            self.fail_for_side_effects(id, index);
        }
        // Later attempts read the checkpoints, which hold what the finished attempts computed from the old version.
        let has_rebuilt_plans = self.rebuild_plans(|plan| plan.weak_rdds.predates_checkpoint());
        if has_discarded || has_rebuilt_plans || !failed_tasks.is_empty() {
            self.replan_jobs(now);
        }
        if has_discarded { affected_jobs } else { Vec::new() }
    }

    /// Cancels `task`, which has used a version of `block` that is not current, unless its stage is exempt from
    /// rollback.
    pub(super) fn reject_version(&mut self, now: Instant, task: TaskId, block: BlockId) {
        self.versions.has_changed = true;
        let attempt = self.attempts.get_mut(&task).expect("the attempt is in flight");
        let change = VersionChange::Cached(block.0, [block.1].into());
        let dependents = attempt.find_dependents(&change);
        attempt.outdated_blocks.push(dependents.clone());
        let (id, index) = (attempt.stage, attempt.index);
        let is_affected = self.stages.get(&id).is_some_and(|stage| !stage.is_exempt_from_rollback(&dependents));
        if is_affected && self.roll_back_attempt(task) && self.stages[&id].kind.has_side_effects() {
            self.fail_for_side_effects(id, index);
            self.replan_jobs(now);
        }
    }

    fn find_dependents(&self, change: &VersionChange) -> Arc<Dependents> {
        let mut roots = Vec::from_iter(self.versions.list_rdds());
        roots.extend(self.map_output_tracker.list_shuffles().map(|shuffle| shuffle.parent.clone()));
        roots.extend(self.job_series.iter().filter_map(|series| Some(series.upgrade()?.rdd.clone())));
        let stage_kinds = self
            .stages
            .values()
            .map(|stage| &stage.kind)
            .chain(self.attempts.values().map(|attempt| &attempt.stage_kind));
        roots.extend(stage_kinds.map(|kind| kind.rdd().clone()));
        Arc::new(Dependents::find(change, &roots, CheckpointLineage::Truncated))
    }

    /// Unregisters the cached blocks and map outputs in `dependents`, including their checksums. Returns whether a
    /// stage may rely on any of them.
    fn discard_blocks(&mut self, change: &VersionChange, dependents: &Dependents) -> bool {
        let mut keys = Vec::new();
        let mut has_discarded = false;
        for rdd in Vec::from_iter(self.versions.list_rdds()) {
            for block in dependents.list_partitions(&rdd).into_iter().map(|partition| BlockId(rdd.id, partition)) {
                keys.extend(self.versions.take_checksum(block).map(|checksum| BlockKey::Cached(block, checksum)));
                has_discarded |= self.block_tracker.remove_all_replicas(block);
            }
        }
        for shuffle in Vec::from_iter(self.map_output_tracker.list_shuffles()) {
            let map_indices = dependents.list_partitions(&shuffle.parent);
            if !map_indices.is_empty() || matches!(change, VersionChange::MapOutput(id) if *id == shuffle.id) {
                has_discarded |= self.map_output_tracker.invalidate_map_outputs(shuffle.id, &map_indices, &mut keys);
            }
        }
        if !keys.is_empty() {
            self.send_to_all_executors(&ToExecutor::RemoveBlocks(keys.into()));
            self.cancel_copies(|block, _| dependents.contains(block));
            self.record_removed_blocks();
        }
        has_discarded
    }

    /// Cancels `task`, and marks its result to be ignored. Returns false if it was already rolled back.
    fn roll_back_attempt(&mut self, task: TaskId) -> bool {
        let attempt = self.attempts.get_mut(&task).expect("the attempt is in flight");
        let is_first = !std::mem::replace(&mut attempt.is_rolled_back, true);
        if is_first {
            self.cancel_attempt(task);
        }
        is_first
    }

    fn fail_for_side_effects(&mut self, id: StageId, index: usize) {
        if self.stages.contains_key(&id) {
            self.abort_stage(
                id,
                index,
                None,
                &format!("the closure has already been called for records, but {ROLLBACK_HINT}"),
            );
        }
    }

    /// Returns `last_block` and the operator partitions that a task of stage `id` computes for it, stopping at
    /// persisted RDDs and shuffles. Their earlier accumulator updates are outdated. The list is empty until a version
    /// has changed.
    pub(super) fn list_recomputed_operators(&self, id: StageId, last_block: BlockId) -> Vec<BlockId> {
        let Some(stage) = self.stages.get(&id).filter(|_| self.versions.has_changed) else { return Vec::new() };
        let is_computed =
            |rdd: &RddDescriptor| !stage.plan.persisted_rdds.contains(&rdd.id) && rdd.persistence.level().is_none();
        let mut blocks = BTreeSet::new();
        let mut unvisited = vec![last_block];
        while let Some(block @ BlockId(rdd, partition)) = unvisited.pop() {
            if !blocks.insert(block) {
                continue;
            }
            if rdd == stage.kind.get_operator_id() {
                let parent = stage.kind.rdd();
                unvisited.extend(is_computed(parent).then_some(BlockId(parent.id, partition)));
            }
            for dependency in stage.plan.rdds.get(&rdd).into_iter().flat_map(|rdd| &rdd.layout.dependencies) {
                if let Dependency::Narrow(parent, narrow_dependency) = dependency
                    && is_computed(parent)
                {
                    unvisited.extend(
                        narrow_dependency
                            .get_parent_partitions(partition)
                            .map(|partition| BlockId(parent.id, partition)),
                    );
                }
            }
        }
        Vec::from_iter(blocks)
    }
}
