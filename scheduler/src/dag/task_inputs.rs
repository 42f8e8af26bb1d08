//! Resolves the inputs of a task from its plan and the registered blocks, and derives its preferred executors.

use super::block_tracker::BlockTracker;
use super::map_output_tracker::MapOutputTracker;
use crate::lineage::{Dependency, Shuffle};
use crate::plan::Plan;
use bytes::Bytes;
use firesteel_executor::messages::{BlockId, ExecutorId, ShuffleId};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

/// The cached blocks, shuffles and source splits that a task reads.
#[derive(Default)]
pub(super) struct TaskInputs {
    pub cached: Vec<BlockId>,
    pub shuffles: Vec<ShuffleId>,
    pub splits: Vec<(BlockId, Bytes)>,
    preferred_hosts: Vec<String>,
}

/// Why a task cannot run yet.
pub(super) enum MissingInput {
    IncompleteShuffles(Vec<Arc<Shuffle>>),
    /// The plan treats an RDD as fully cached, but one of its blocks has been lost.
    CachedBlock,
}

impl TaskInputs {
    /// Follows narrow dependencies from `output` to its inputs, stopping at cached blocks.
    pub fn resolve(
        plan: &Plan,
        output: BlockId,
        block_tracker: &BlockTracker,
        map_output_tracker: &MapOutputTracker,
    ) -> Result<Self, MissingInput> {
        let (mut inputs, mut incomplete_shuffles) = (Self::default(), Vec::new());
        let (mut unvisited, mut visited) = (vec![output], BTreeSet::new());
        while let Some(block @ BlockId(rdd, partition)) = unvisited.pop() {
            if !visited.insert(block) {
                continue;
            } else if !block_tracker.get_locations(block).is_empty() {
                inputs.cached.push(block);
                continue;
            } else if plan.fully_cached_rdds.contains(&rdd) {
                return Err(MissingInput::CachedBlock);
            }
            let layout = &plan.rdds[&rdd].layout;
            inputs.splits.extend(layout.splits.get(partition).map(|split| (block, split.clone())));
            inputs.preferred_hosts.extend(layout.preferred_hosts.get(partition).into_iter().flatten().cloned());
            for dependency in &layout.dependencies {
                match dependency {
                    Dependency::Narrow(parent, narrow_dependency) => {
                        unvisited.extend(
                            narrow_dependency
                                .get_parent_partitions(partition)
                                .map(|partition| BlockId(parent.id, partition)),
                        );
                    }
                    Dependency::Wide(shuffle) if map_output_tracker.is_shuffle_complete(shuffle) => {
                        inputs.shuffles.push(shuffle.id)
                    }
                    Dependency::Wide(shuffle) => incomplete_shuffles.push(shuffle.clone()),
                }
            }
        }
        inputs.cached.sort_unstable();
        inputs.splits.sort_unstable_by_key(|(block, _)| *block);
        if incomplete_shuffles.is_empty() {
            Ok(inputs)
        } else {
            Err(MissingInput::IncompleteShuffles(incomplete_shuffles))
        }
    }

    /// Returns whether all cached inputs still exist. Eviction and `unpersist` remove blocks without a replan.
    pub fn are_still_cached(&self, block_tracker: &BlockTracker) -> bool {
        self.cached.iter().all(|block| !block_tracker.get_locations(*block).is_empty())
    }

    /// Returns the executors that hold the most cached inputs, or if none is cached, the executors on the preferred
    /// hosts.
    pub fn get_preferred_executors(
        &self,
        block_tracker: &BlockTracker,
        list_executors_on_host: impl Fn(&str) -> Vec<ExecutorId>,
    ) -> Vec<ExecutorId> {
        let mut block_counts = BTreeMap::<ExecutorId, usize>::new();
        self.cached
            .iter()
            .flat_map(|block| block_tracker.get_locations(*block))
            .for_each(|id| *block_counts.entry(*id).or_default() += 1);
        match block_counts.values().max().copied() {
            Some(max_count) => {
                block_counts.into_iter().filter(|(_, count)| *count == max_count).map(|(id, _)| id).collect()
            }
            None => self.preferred_hosts.iter().flat_map(|host| list_executors_on_host(host)).collect(),
        }
    }
}
