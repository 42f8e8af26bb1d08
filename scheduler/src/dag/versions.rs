//! Tracks the current version of each persisted partition, and handles reports of other versions.
//!
//! A version's checksum is kept after its blocks are lost. Every block and result that the scheduler treats as valid
//! was computed from current versions.

use super::dependents::VersionChange;
use super::{Effect, Scheduler};
use crate::accumulators::TaskUpdates;
use crate::lineage::RddDescriptor;
use firesteel_executor::messages::{BlockId, BlockKey, BlockReport, Checksum, ExecutorId, RddId, TaskId, ToExecutor};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Weak};
use std::time::Instant;

#[derive(Default)]
pub(super) struct VersionTracker {
    rdds: BTreeMap<RddId, RddVersions>,
    /// Whether any block of this app has been computed with two different checksums.
    pub has_changed: bool,
}

struct RddVersions {
    descriptor: Weak<RddDescriptor>,
    checksums: BTreeMap<usize, Checksum>,
}

impl VersionTracker {
    pub fn get_checksum(&self, BlockId(rdd, partition): BlockId) -> Option<Checksum> {
        self.rdds.get(&rdd)?.checksums.get(&partition).copied()
    }

    fn set_checksum(&mut self, BlockId(rdd, partition): BlockId, checksum: Checksum) {
        self.rdds.get_mut(&rdd).expect("the RDD is tracked").checksums.insert(partition, checksum);
    }

    pub fn take_checksum(&mut self, BlockId(rdd, partition): BlockId) -> Option<Checksum> {
        self.rdds.get_mut(&rdd)?.checksums.remove(&partition)
    }

    pub fn list_rdds(&self) -> impl Iterator<Item = Arc<RddDescriptor>> {
        let versioned_rdds = self.rdds.values().filter(|rdd| !rdd.checksums.is_empty());
        versioned_rdds.filter_map(|rdd| Some(rdd.descriptor.upgrade()?.resolve_replacement().clone()))
    }

    pub fn remove_rdd(&mut self, rdd: RddId) {
        self.rdds.remove(&rdd);
    }
}

impl Scheduler {
    pub(super) fn handle_block_report(&mut self, now: Instant, executor: ExecutorId, report: BlockReport) {
        let is_current =
            self.versions.get_checksum(report.block) == Some(report.checksum) || self.accept_new_version(now, &report);
        match report.stored {
            Some((level, _)) if is_current => {
                self.record_stored_block(&report);
                self.block_tracker.add_cached_block(report.block, level, executor);
                self.replicate_block(report.block);
            }
            Some(_) => {
                let key = BlockKey::Cached(report.block, report.checksum);
                self.send_to_executor(executor, ToExecutor::RemoveBlocks([key].into()));
            }
            None => {}
        }

        let attempt = self.attempts.get(&report.task);
        if is_current || !self.versions.has_changed || attempt.is_some_and(|attempt| !attempt.is_rolled_back) {
            let attempt = attempt.filter(|_| is_current && report.is_computed);
            let recomputed = attempt.map(|attempt| self.list_recomputed_operators(attempt.stage, report.block));
            let recomputed = recomputed.unwrap_or_default();
            self.push_accumulator_updates(TaskUpdates {
                task: report.task,
                updates: report.accumulator_updates,
                recomputed,
            });
        }
    }

    pub(super) fn push_accumulator_updates(&mut self, updates: TaskUpdates) {
        if !updates.updates.is_empty() || !updates.recomputed.is_empty() {
            self.effects.push(Effect::UpdateAccumulators(updates));
        }
    }

    /// Handles a `report` whose checksum differs from the current version. Returns whether it becomes the current
    /// version.
    fn accept_new_version(&mut self, now: Instant, report: &BlockReport) -> bool {
        let BlockReport { task, block, checksum, is_computed, .. } = *report;
        let Some(attempt) = self.attempts.get(&task) else { return false };
        if attempt.outdated_blocks.iter().any(|dependents| dependents.contains(block)) {
            return false;
        }
        let tracked_rdd = self.versions.rdds.get(&block.0).and_then(|rdd| rdd.descriptor.upgrade());
        let rdd = tracked_rdd.or_else(|| attempt.stage_kind.rdd().find_narrow_ancestor(block.0).cloned());
        let Some(rdd) = rdd.filter(|rdd| rdd.persistence.level().is_some()) else { return false };
        let create_entry = || RddVersions { descriptor: Weak::new(), checksums: BTreeMap::new() };
        self.versions.rdds.entry(block.0).or_insert_with(create_entry).descriptor = Arc::downgrade(&rdd);

        let is_accepted = match self.versions.get_checksum(block) {
            // A task can read an unregistered block before the report of the task that computed it arrives. Once any
            // version has changed, an unregistered block may also have been computed from an outdated version.
            None if is_computed || !self.versions.has_changed => true,
            Some(_) if is_computed && self.block_tracker.get_locations(block).is_empty() => {
                self.replace_version(now, task, &rdd, block.1)
            }
            // Two tasks have computed the partition concurrently. The first version is still cached, so it is kept.
            _ => {
                self.reject_version(now, task, block);
                false
            }
        };
        if is_accepted {
            self.versions.set_checksum(block, checksum);
        }
        is_accepted
    }

    /// Rolls back what was computed from a lost partition that `task` has rebuilt with another checksum.
    /// Returns whether the rebuilt version is kept.
    fn replace_version(&mut self, now: Instant, task: TaskId, rdd: &RddDescriptor, partition: usize) -> bool {
        if !self.roll_back(now, &VersionChange::Cached(rdd.id, [partition].into()), Some(task)) {
            return true;
        }
        // The RDD's other lost partitions will differ too, and discarding their dependents now repeats less work. If
        // its storage level does not use the disk, evictions could cause rollbacks indefinitely, so all partitions are
        // recomputed and stored on disk too.
        let uses_disk = rdd.persistence.get_effective_level().is_none_or(|level| level.uses_disk());
        let partitions = if uses_disk {
            let known_partitions = self.versions.rdds[&rdd.id].checksums.keys().copied();
            BTreeSet::from_iter(
                known_partitions
                    .filter(|partition| self.block_tracker.get_locations(BlockId(rdd.id, *partition)).is_empty()),
            )
        } else {
            rdd.persistence.require_disk();
            self.rebuild_plans(|plan| plan.persisted_rdds.contains(&rdd.id));
            self.replan_jobs(now);
            BTreeSet::from_iter(0..rdd.layout.partition_count)
        };
        if !partitions.is_empty() {
            self.discard_dependents(now, &VersionChange::Cached(rdd.id, partitions), None);
        }
        uses_disk
    }
}
