//! Finds the partitions that are computed from a changed block, and counts the lineage paths to each.

use crate::lineage::{Dependency, NarrowDependency, RddDescriptor};
use firesteel_executor::messages::{BlockId, RddId, ShuffleId};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

/// Path counts saturate here: a result that reads a block along two paths can already mix two versions of it.
const MAX_PATH_COUNT: usize = 2;

/// The blocks whose old version is outdated.
#[derive(Debug)]
pub(super) enum VersionChange {
    /// A map output of this shuffle. Every reduce partition reads it.
    MapOutput(ShuffleId),
    /// These partitions of a persisted RDD.
    Cached(RddId, BTreeSet<usize>),
}

/// For one RDD, how many paths lead from the changed blocks to each partition.
enum PathCounts {
    /// Partitions with no path are omitted.
    ByPartition(BTreeMap<usize, usize>),
    /// The paths cross a shuffle, so every partition has `MAX_PATH_COUNT` paths.
    Saturated,
}

/// The lineage that a search follows from a checkpointed RDD.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum CheckpointLineage {
    /// The search ends at the checkpoint, as every new plan does.
    Truncated,
    /// The search continues to the ancestors, as a plan that was built before the checkpoint does.
    Original,
}

/// The original lineage of an RDD has the same id as its replacement. The flag, which is set for the original lineage,
/// distinguishes them.
type LineageKey = (RddId, bool);

/// The partitions that depend on a [`VersionChange`], including the changed ones.
pub(super) struct Dependents {
    lineage: CheckpointLineage,
    /// RDDs that do not depend on the change are omitted.
    path_counts: BTreeMap<LineageKey, PathCounts>,
}

impl Dependents {
    /// Searches `roots` and all their ancestors.
    pub fn find<'a>(
        change: &VersionChange,
        roots: impl IntoIterator<Item = &'a Arc<RddDescriptor>>,
        lineage: CheckpointLineage,
    ) -> Self {
        let mut dependents = Self { lineage, path_counts: BTreeMap::new() };
        let mut visited = BTreeSet::new();
        // An explicit stack, because a lineage can be thousands of RDDs deep. An RDD is counted after its parents.
        let mut stack = Vec::from_iter(roots.into_iter().map(|rdd| (rdd, false)));
        while let Some((rdd, are_parents_counted)) = stack.pop() {
            if are_parents_counted {
                let counts = dependents.count_from_parents(change, rdd);
                let key = dependents.get_key(rdd);
                dependents.path_counts.extend(counts.map(|counts| (key, counts)));
            } else if visited.insert(dependents.get_key(rdd)) {
                let rdd = if lineage == CheckpointLineage::Truncated { rdd.resolve_replacement() } else { rdd };
                stack.push((rdd, true));
                stack.extend(rdd.layout.dependencies.iter().map(|dependency| (dependency.get_parent(), false)));
            }
        }
        dependents
    }

    fn get_key(&self, rdd: &RddDescriptor) -> LineageKey {
        (rdd.id, self.lineage == CheckpointLineage::Original && rdd.replacement.get().is_some())
    }

    fn count_from_parents(&self, change: &VersionChange, rdd: &RddDescriptor) -> Option<PathCounts> {
        let mut counts = BTreeMap::<usize, usize>::new();
        if let VersionChange::Cached(id, partitions) = change
            && *id == rdd.id
        {
            counts.extend(partitions.iter().map(|partition| (*partition, 1)));
        }
        let mut add_paths = |partition, path_count: usize| {
            let total = counts.entry(partition).or_default();
            *total = MAX_PATH_COUNT.min(*total + path_count);
        };
        for dependency in &rdd.layout.dependencies {
            let parent = dependency.get_parent();
            match (dependency, self.path_counts.get(&self.get_key(parent))) {
                (Dependency::Wide(shuffle), None) if matches!(change, VersionChange::MapOutput(id) if *id == shuffle.id) =>
                {
                    return Some(PathCounts::Saturated);
                }
                (_, None) => {}
                (Dependency::Wide(_), Some(_))
                | (Dependency::Narrow(_, NarrowDependency::OneToOne), Some(PathCounts::Saturated)) => {
                    return Some(PathCounts::Saturated);
                }
                (Dependency::Narrow(_, NarrowDependency::OneToOne), Some(PathCounts::ByPartition(parent_counts))) => {
                    for (partition, path_count) in parent_counts {
                        add_paths(*partition, *path_count);
                    }
                }
                (Dependency::Narrow(_, narrow_dependency), Some(_)) => {
                    for partition in 0..rdd.layout.partition_count {
                        if let path_count @ 1.. =
                            self.count_paths(parent, narrow_dependency.get_parent_partitions(partition))
                        {
                            add_paths(partition, path_count);
                        }
                    }
                }
            }
        }
        (!counts.is_empty()).then_some(PathCounts::ByPartition(counts))
    }

    /// Returns the number of paths from the changed blocks to `partitions` of `rdd`, saturated at `MAX_PATH_COUNT`.
    pub fn count_paths(&self, rdd: &RddDescriptor, partitions: impl IntoIterator<Item = usize>) -> usize {
        let Some(counts) = self.path_counts.get(&self.get_key(rdd)) else { return 0 };
        let mut total = 0;
        for partition in partitions {
            total += counts.get(partition);
            if total >= MAX_PATH_COUNT {
                return MAX_PATH_COUNT;
            }
        }
        total
    }

    /// Returns those partitions of `rdd` that depend on the change.
    pub fn list_partitions(&self, rdd: &RddDescriptor) -> Vec<usize> {
        match self.path_counts.get(&self.get_key(rdd)) {
            None => Vec::new(),
            Some(PathCounts::ByPartition(counts)) => counts.keys().copied().collect(),
            Some(PathCounts::Saturated) => (0..rdd.layout.partition_count).collect(),
        }
    }

    /// Returns whether `block` depends on the change, by its lineage before or after a checkpoint.
    pub fn contains(&self, BlockId(rdd, partition): BlockId) -> bool {
        self.path_counts.range((rdd, false)..=(rdd, true)).any(|(_, counts)| counts.get(partition) > 0)
    }
}

impl PathCounts {
    fn get(&self, partition: usize) -> usize {
        match self {
            Self::ByPartition(counts) => counts.get(&partition).copied().unwrap_or(0),
            Self::Saturated => MAX_PATH_COUNT,
        }
    }
}
