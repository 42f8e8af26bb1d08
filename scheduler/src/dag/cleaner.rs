//! Limits the shuffles and cached RDDs that a long lineage retains on executors. Everything that is removed here can be
//! recomputed from the lineage.

use super::Scheduler;
use crate::lineage::{Dependency, RddDescriptor, Shuffle};
use crate::plan::Plan;
use firesteel_executor::messages::{CleanupTarget, RddId, ShuffleId, ToExecutor};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

/// This many of the most recently used idle shuffles are not spilled, because the next action is likely to read them.
pub(super) const IDLE_SHUFFLES_IN_MEMORY: usize = 2;
/// This many idle shuffles are retained regardless of size. More are retained within the two limits below.
const MIN_IDLE_SHUFFLES: usize = 4;
pub(super) const MAX_IDLE_SHUFFLES: usize = 64;
const MAX_IDLE_SHUFFLE_BYTES: u64 = 2 << 30;

/// The maximum number of ancestors of a cached RDD that are searched, so that creating a stage takes bounded time.
const MAX_SEARCHED_ANCESTORS: usize = 256;

#[derive(Default)]
pub(super) struct Cleaner {
    /// The number of active stages that read or write each shuffle.
    reference_counts: BTreeMap<ShuffleId, usize>,
    /// The shuffles that have outputs but no active stage, most recently used first, and whether each has been spilled.
    idle_shuffles: VecDeque<(ShuffleId, bool)>,
}

impl Cleaner {
    pub fn add_shuffle_references(&mut self, shuffles: &BTreeSet<ShuffleId>) {
        shuffles.iter().for_each(|shuffle| *self.reference_counts.entry(*shuffle).or_default() += 1);
        self.idle_shuffles.retain(|(shuffle, _)| !shuffles.contains(shuffle));
    }

    pub fn remove_idle_shuffle(&mut self, shuffle: ShuffleId) {
        self.idle_shuffles.retain(|(idle_shuffle, _)| *idle_shuffle != shuffle);
    }
}

impl Scheduler {
    pub(super) fn release_data(&mut self, target: CleanupTarget) {
        self.record_release(target);
        match target {
            CleanupTarget::Rdd(id) => {
                self.block_tracker.remove_rdd(id);
                self.cancel_copies(|block, _| block.0 == id);
            }
            CleanupTarget::Shuffle(id) => {
                self.map_output_tracker.remove_shuffle(id);
                self.cleaner.remove_idle_shuffle(id);
            }
            // After `unpersist`, an active stage may still need the broadcast. It is then sent again with the stage's
            // plan.
            CleanupTarget::Broadcast(id) => {
                let dependent_stages = self.stages.values_mut().filter(|stage| stage.plan.broadcasts.contains_key(&id));
                dependent_stages
                    .flat_map(|stage| stage.plan_recipients.values_mut())
                    .for_each(|is_current| *is_current = false);
            }
        }
        self.remove_from_executors(target);
    }

    fn remove_from_executors(&mut self, target: CleanupTarget) {
        if let CleanupTarget::Shuffle(shuffle) = target {
            self.map_output_cache.remove(&shuffle);
        }
        for executor in self.executors.values_mut() {
            match target {
                CleanupTarget::Broadcast(broadcast) => executor.sent_broadcasts.remove(&broadcast),
                CleanupTarget::Shuffle(shuffle) => executor.sent_shuffles.remove(&shuffle),
                CleanupTarget::Rdd(_) => false,
            };
        }
        self.send_to_all_executors(&ToExecutor::CleanUp(target));
    }

    pub(super) fn remove_shuffle_references(&mut self, shuffles: &BTreeSet<ShuffleId>) {
        let Cleaner { reference_counts, idle_shuffles } = &mut self.cleaner;
        let previous_idle_count = idle_shuffles.len();
        for shuffle in shuffles {
            let unreferenced =
                reference_counts.extract_if(shuffle..=shuffle, |_, count| std::mem::replace(count, *count - 1) == 1);
            let with_outputs = unreferenced
                .map(|(shuffle, _)| shuffle)
                .filter(|shuffle| self.map_output_tracker.get_shuffle_bytes(*shuffle).is_some());
            with_outputs.for_each(|shuffle| idle_shuffles.push_front((shuffle, false)));
        }
        if idle_shuffles.len() > previous_idle_count {
            self.evict_idle_shuffles();
        }
    }

    fn evict_idle_shuffles(&mut self) {
        let (mut retained, mut retained_bytes) = (VecDeque::new(), 0);
        for (shuffle, is_spilled) in std::mem::take(&mut self.cleaner.idle_shuffles) {
            let bytes = self.map_output_tracker.get_shuffle_bytes(shuffle).unwrap_or(0);
            if retained.len() >= MAX_IDLE_SHUFFLES
                || retained.len() >= MIN_IDLE_SHUFFLES && retained_bytes + bytes > MAX_IDLE_SHUFFLE_BYTES
            {
                self.map_output_tracker.remove_map_outputs(shuffle);
                self.remove_from_executors(CleanupTarget::Shuffle(shuffle));
                continue;
            }
            if retained.len() >= IDLE_SHUFFLES_IN_MEMORY && !is_spilled {
                self.send_to_all_executors(&ToExecutor::SpillShuffle(shuffle));
            }
            retained.push_back((shuffle, is_spilled || retained.len() >= IDLE_SHUFFLES_IN_MEMORY));
            retained_bytes += bytes;
        }
        self.cleaner.idle_shuffles = retained;
    }

    /// If the app has one executor, removes the shuffles that are reachable only through `completed_shuffle`. They
    /// could only serve to recompute it, and the loss of that executor would lose them too.
    pub(super) fn release_superseded_shuffles(&mut self, completed_shuffle: &Shuffle) {
        if self.executors.len() != 1 || Arc::strong_count(&completed_shuffle.parent) > 1 {
            return;
        }
        let mut unvisited = vec![&completed_shuffle.parent];
        while let Some(rdd) = unvisited.pop() {
            // A checkpointed RDD's handle refers to its replacement, and so is not counted.
            for dependency in rdd.layout.dependencies.iter().filter(|_| rdd.replacement.get().is_none()) {
                match dependency {
                    Dependency::Narrow(parent, _) if Arc::strong_count(parent) == 1 => unvisited.push(parent),
                    Dependency::Wide(shuffle)
                        if Arc::strong_count(shuffle) == 1
                            && !self.cleaner.reference_counts.contains_key(&shuffle.id) =>
                    {
                        self.cleaner.remove_idle_shuffle(shuffle.id);
                        self.map_output_tracker.remove_map_outputs(shuffle.id);
                        self.remove_from_executors(CleanupTarget::Shuffle(shuffle.id));
                    }
                    _ => {}
                }
            }
        }
    }

    /// Releases the cached RDDs that the app can reach only through a fully cached RDD of `plan`.
    pub(super) fn release_unreachable_rdds(&mut self, plan: &Plan) {
        let unreachable_rdds = Vec::from_iter(
            plan.fully_cached_rdds
                .iter()
                .flat_map(|cached_rdd| self.find_unreachable_ancestors(&plan.rdds[cached_rdd])),
        );
        unreachable_rdds.into_iter().for_each(|rdd| self.release_data(CleanupTarget::Rdd(rdd)));
    }

    /// Returns the cached ancestors of `cached_rdd` that are reachable only through it. An ancestor qualifies if the
    /// traversal finds all of its references, which means that no handle, plan or other child refers to it.
    fn find_unreachable_ancestors(&self, cached_rdd: &RddDescriptor) -> Vec<RddId> {
        let (mut references, mut unvisited, mut unreachable_rdds) =
            (BTreeMap::<RddId, usize>::new(), vec![cached_rdd], Vec::new());
        while let Some(rdd) = unvisited.pop().filter(|_| references.len() < MAX_SEARCHED_ANCESTORS) {
            for dependency in &rdd.layout.dependencies {
                let parent = dependency.get_parent();
                let reference_count = references.entry(parent.id).or_default();
                *reference_count +=
                    usize::from(!matches!(dependency, Dependency::Wide(shuffle) if Arc::strong_count(shuffle) > 1));
                // A checkpointed RDD's handle refers to its replacement, and so is not counted here.
                if *reference_count < Arc::strong_count(parent)
                    || parent.replacement.get().is_some()
                    || parent.layout.is_locally_checkpointed()
                {
                    continue;
                }
                let has_blocks = self.block_tracker.has_cached_blocks(parent.id);
                unreachable_rdds.extend(has_blocks.then_some(parent.id));
                // If a persisted ancestor was released earlier, its own ancestors were released with it.
                unvisited.extend((has_blocks || parent.persistence.level().is_none()).then_some(&**parent));
            }
        }
        unreachable_rdds
    }
}
