//! Replicates cached blocks. The target executor fetches the block without using a slot, and a job's result waits for
//! the copy. The same mechanism migrates blocks from a decommissioning executor.

use super::{JobId, Scheduler};
use crate::Error;
use bytes::Bytes;
use firesteel_executor::StorageLevel;
use firesteel_executor::messages::{BlockId, BlockKey, Checksum, ExecutorId, ToExecutor};
use std::collections::{BTreeMap, BTreeSet};

/// After this many retries, the migration of a block is abandoned, and the block is recomputed when needed.
const MAX_COPY_FAILURES: usize = 3;

#[derive(Default)]
pub(super) struct Replication {
    /// For each copy in progress: the target executor, the storage level and the number of earlier failures.
    pending_copies: BTreeMap<BlockId, (ExecutorId, StorageLevel, usize)>,
    /// The finished jobs, with their results and the copies that were in progress when they finished.
    waiting_jobs: Vec<(JobId, Vec<Bytes>, BTreeSet<BlockId>)>,
}

impl Scheduler {
    /// Starts a copy of `block` if too few of its replicas are on active executors and a target is available.
    pub(super) fn replicate_block(&mut self, block: BlockId) {
        self.start_copy(block, 0);
    }

    fn start_copy(&mut self, block: BlockId, failure_count: usize) {
        let (Some(level), locations) =
            (self.block_tracker.get_storage_level(block.0), self.block_tracker.get_locations(block))
        else {
            return;
        };
        let active_replica_count = locations.iter().filter(|id| !self.executors[id].is_decommissioning).count();
        if locations.is_empty() || active_replica_count > usize::from(level.is_replicated()) {
            return;
        }
        let source = &self.executors[&locations[0]];
        let list_targets =
            || self.executors.values().filter(|other| !other.is_decommissioning && !locations.contains(&other.peer.id));
        let remote_targets = Vec::from_iter(list_targets().filter(|other| other.host != source.host));
        let candidates = if remote_targets.is_empty() { list_targets().collect() } else { remote_targets };
        if !candidates.is_empty() && !self.replication.pending_copies.contains_key(&block) {
            let target = candidates[(block.1 + failure_count) % candidates.len()].peer.id;
            self.replication.pending_copies.insert(block, (target, level, failure_count));
            self.send_to_executor(target, ToExecutor::ReplicateBlock(self.get_cached_input(block, target), level));
        }
    }

    pub(super) fn replicate_all_blocks(&mut self) {
        let is_any_decommissioning = self.executors.values().any(|executor| executor.is_decommissioning);
        let blocks = Vec::from_iter(
            self.block_tracker.list_blocks_by_level(|level| is_any_decommissioning || level.is_replicated()),
        );
        blocks.into_iter().for_each(|block| self.replicate_block(block));
    }

    pub(super) fn decommission_executor(&mut self, id: ExecutorId) {
        if self
            .executors
            .get_mut(&id)
            .is_some_and(|executor| !std::mem::replace(&mut executor.is_decommissioning, true))
        {
            self.cancel_copies(|_, target| target == id);
            self.replicate_all_blocks();
        }
    }

    /// Returns whether every executor is decommissioning while the app has cached blocks or running jobs.
    pub(super) fn needs_migration_target(&self) -> bool {
        let are_all_decommissioning =
            !self.executors.is_empty() && self.executors.values().all(|executor| executor.is_decommissioning);
        are_all_decommissioning && (self.block_tracker.list_cached_rdds().next().is_some() || !self.stages.is_empty())
    }

    /// Returns a decommissioning executor that can be shut down because no copy reads from it. Its map outputs are not
    /// migrated, but recomputed when needed.
    pub fn find_decommissioned_executor(&self) -> Option<ExecutorId> {
        let is_copy_source = |id| {
            self.replication.pending_copies.keys().any(|block| self.block_tracker.get_locations(*block).contains(id))
        };
        let mut decommissioning = self.executors.iter().filter(|(_, executor)| executor.is_decommissioning);
        // A shutdown would rerun a task with side effects that runs on the executor or reads from it.
        let is_needed = |id: ExecutorId| {
            let mut other_attempts = self.attempts.values().filter(|attempt| attempt.executor != id);
            self.is_finishing_side_effects(id)
                || other_attempts.any(|attempt| attempt.has_side_effects) && self.holds_blocks(id)
        };
        decommissioning
            .find(|(id, _)| !is_copy_source(id) && !self.needs_migration_target() && !is_needed(**id))
            .map(|(id, _)| *id)
    }

    /// Returns whether executor `id` has a task with side effects, and a slot to finish it in.
    pub(super) fn is_finishing_side_effects(&self, id: ExecutorId) -> bool {
        let mut attempts = self.attempts.values().filter(|attempt| attempt.executor == id);
        self.executors[&id].slot_count > 0 && attempts.any(|attempt| attempt.has_side_effects)
    }

    pub(super) fn handle_copy_end(
        &mut self,
        executor_id: ExecutorId,
        block: BlockId,
        checksum: Checksum,
        is_stored: bool,
    ) {
        if self.versions.get_checksum(block) != Some(checksum) {
            // The block's RDD was released or rolled back during the copy.
            return self
                .send_to_executor(executor_id, ToExecutor::RemoveBlocks([BlockKey::Cached(block, checksum)].into()));
        }
        if let Some(&(_, level, _)) =
            self.replication.pending_copies.get(&block).filter(|(target, ..)| *target == executor_id && is_stored)
        {
            self.block_tracker.add_cached_block(block, level, executor_id);
        }
        let ended_copy =
            self.replication.pending_copies.extract_if(block..=block, |_, (target, ..)| *target == executor_id).next();
        let has_only_decommissioning_replicas =
            self.block_tracker.get_locations(block).iter().all(|holder| self.executors[holder].is_decommissioning);
        if let Some((_, (.., failure_count @ ..MAX_COPY_FAILURES))) =
            ended_copy.filter(|_| has_only_decommissioning_replicas)
        {
            self.start_copy(block, failure_count + 1);
        }
        self.end_waiting_jobs();
    }

    pub(super) fn cancel_copies(&mut self, predicate: impl Fn(BlockId, ExecutorId) -> bool) {
        self.replication.pending_copies.retain(|block, (target, ..)| !predicate(*block, *target));
        self.end_waiting_jobs();
    }

    pub(super) fn end_job_once_replicated(&mut self, job: JobId, results: Vec<Bytes>) {
        self.replication.waiting_jobs.push((job, results, self.replication.pending_copies.keys().copied().collect()));
        self.end_waiting_jobs();
    }

    /// Fails each job that waits for copies and for which `get_error` returns an error.
    pub(super) fn abort_waiting_jobs(&mut self, get_error: impl Fn(JobId) -> Option<Error>) {
        let aborted =
            Vec::from_iter(self.replication.waiting_jobs.iter().filter_map(|(job, ..)| Some((*job, get_error(*job)?))));
        self.replication.waiting_jobs.retain(|(job, ..)| get_error(*job).is_none());
        aborted.into_iter().for_each(|(job, error)| self.end_job(job, Err(error)));
    }

    fn end_waiting_jobs(&mut self) {
        let Replication { pending_copies, waiting_jobs } = &mut self.replication;
        let replicated_jobs = waiting_jobs.extract_if(.., |(_, _, pending_blocks)| {
            while pending_blocks.first().is_some_and(|block| !pending_copies.contains_key(block)) {
                pending_blocks.pop_first();
            }
            pending_blocks.is_empty()
        });
        Vec::from_iter(replicated_jobs).into_iter().for_each(|(job, results, _)| self.end_job(job, Ok(results)));
    }
}
