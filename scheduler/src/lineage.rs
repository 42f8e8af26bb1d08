//! The scheduler's view of an RDD, without its record type: the partitions, dependencies, compute function, partitioner
//! and preferred locations that the RDD paper defines.

use crate::{CallSite, ErasedPartitioner, SerializedOperator};
use bytes::Bytes;
use firesteel_executor::StorageLevel;
use firesteel_executor::messages::{BlockId, Checksum, RddId, ShuffleId};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use std::any::Any;
use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

/// One RDD and, through its dependencies, its whole lineage.
pub struct RddDescriptor {
    /// The id, which is unique in the process.
    pub id: RddId,
    /// The operation that created the RDD.
    pub call_site: CallSite,
    /// The operator that computes one partition.
    pub compute: SerializedOperator,
    /// The partitions and dependencies.
    pub layout: PartitionLayout,
    /// The name and storage level, which the replacement shares.
    pub persistence: Arc<Persistence>,
    /// The descriptor that replaces this one after a checkpoint. Child RDDs that were defined earlier still refer to
    /// this one.
    pub replacement: OnceLock<Arc<RddDescriptor>>,
}

impl RddDescriptor {
    /// Returns the descriptor that replaces this one after its checkpoints, or this one if there was none.
    pub fn resolve_replacement(self: &Arc<Self>) -> &Arc<Self> {
        std::iter::successors(Some(self), |rdd| rdd.replacement.get()).last().unwrap_or(self)
    }

    /// Returns the RDD with this `id` among this one and those that it reaches by narrow dependencies.
    pub(crate) fn find_narrow_ancestor(self: &Arc<Self>, id: RddId) -> Option<&Arc<Self>> {
        let mut visited = BTreeSet::new();
        let mut unvisited = VecDeque::from([self]);
        while let Some(rdd) = unvisited.pop_front() {
            if rdd.id == id {
                return Some(rdd);
            } else if visited.insert(rdd.id) {
                let narrow_dependencies =
                    rdd.layout.dependencies.iter().filter(|dependency| matches!(dependency, Dependency::Narrow(..)));
                unvisited.extend(narrow_dependencies.map(Dependency::get_parent));
            }
        }
        None
    }

    /// Describes the files and ranges that `partition` is computed from through narrow dependencies.
    pub fn describe_sources(self: &Arc<Self>, partition: usize) -> Option<String> {
        const MAX_LISTED_SOURCES: usize = 5;
        let mut sources = Vec::new();
        let mut visited = BTreeSet::new();
        let mut unvisited = VecDeque::from([(self.resolve_replacement(), partition)]);
        while let Some((rdd, partition)) = unvisited.pop_front() {
            if !visited.insert(BlockId(rdd.id, partition)) {
                continue;
            }
            if let Some(describe_split) = rdd.layout.describe_split {
                sources.extend(describe_split(&rdd.layout.splits[partition]));
            }
            for dependency in &rdd.layout.dependencies {
                if let Dependency::Narrow(parent, narrow_dependency) = dependency {
                    unvisited.extend(
                        narrow_dependency
                            .get_parent_partitions(partition)
                            .map(|partition| (parent.resolve_replacement(), partition)),
                    );
                }
            }
        }
        if let [first, .., last] = &sources[..]
            && sources.len() > MAX_LISTED_SOURCES
        {
            return Some(format!("{} files, from {first} to {last}", sources.len()));
        }
        (!sources.is_empty()).then(|| sources.join(", "))
    }
}

/// The name and storage level of an RDD.
#[derive(Default)]
pub struct Persistence {
    /// The name that the user has set.
    pub name: Mutex<Option<String>>,
    /// The storage level that the user has set.
    pub level: Mutex<Option<StorageLevel>>,
    /// The guard is kept after `unpersist`, because a task that is running at that time may still store a block.
    pub cleanup_guard: OnceLock<CleanupGuard>,
    /// Set once a partition that was recomputed with a different checksum has caused a rollback.
    requires_disk: AtomicBool,
}

impl Persistence {
    /// Returns the storage level that the user has set.
    pub fn level(&self) -> Option<StorageLevel> {
        *self.level.lock()
    }

    /// Returns the level that executors use: the user's level, plus the disk after
    /// [`require_disk`](Self::require_disk).
    pub(crate) fn get_effective_level(&self) -> Option<StorageLevel> {
        self.level().map(|level| if self.requires_disk.load(Ordering::Relaxed) { level.with_disk() } else { level })
    }

    pub(crate) fn require_disk(&self) {
        self.requires_disk.store(true, Ordering::Relaxed);
    }
}

/// The properties of an RDD that can be determined only after those of its parents.
#[derive(Default)]
pub struct PartitionLayout {
    /// The number of partitions.
    pub partition_count: usize,
    /// The inputs of the compute operator, in the order in which it indexes them.
    pub dependencies: Vec<Dependency>,
    /// The partitioner, if the records are known to be partitioned by key.
    pub partitioner: Option<ErasedPartitioner>,
    /// The encoded input of each partition, if the RDD needs more than its parents' records.
    pub splits: Vec<Bytes>,
    /// The preferred hosts of each partition. Empty unless the RDD is a source with locality preferences.
    pub preferred_hosts: Vec<Vec<String>>,
    /// The default partition count for a shuffle of this RDD. It depends only on the sizes of the sources and is
    /// inherited, so that an iterative program keeps the same partitioner.
    pub shuffle_partition_count: usize,
    /// For a source that reads files, lists the files and ranges in one element of `splits`.
    pub describe_split: Option<DescribeSplit>,
    /// Whether computing a partition starts an external program.
    pub has_side_effects: bool,
    /// Set if the RDD is correct only when a parent partition is the same each time that it is computed.
    pub input_check: Option<InputCheck>,
}

/// Lists the files and ranges in an encoded split.
pub type DescribeSplit = fn(&[u8]) -> Vec<String>;

/// What the scheduler requires of a parent partition that is computed more than once.
#[derive(Clone)]
pub enum InputCheck {
    /// The tasks of one stage read the same records, in any order.
    SameRecords,
    /// The RDDs that share this map read the same records in the same order, across all jobs. The map holds, for each
    /// partition, the checksum that each of those RDDs read last.
    SameSequence(Arc<Mutex<BTreeMap<usize, BTreeMap<RddId, Checksum>>>>),
}

impl PartitionLayout {
    /// Returns the layout of a source with one partition for each of `splits`, and a total size of about `size_bytes`.
    pub fn for_source(splits: Vec<Bytes>, size_bytes: u64) -> Self {
        // A reduce partition this small is sorted or hashed inside the CPU's cache.
        const TARGET_REDUCE_PARTITION_BYTES: u64 = 2 << 20;
        let shuffle_partition_count =
            Self::clamp_shuffle_partition_count((size_bytes / TARGET_REDUCE_PARTITION_BYTES) as usize);
        Self { partition_count: splits.len(), splits, shuffle_partition_count, ..Self::default() }
    }

    /// Limits `count`, which is estimated from the size of a source. The front end raises the result to its default
    /// parallelism.
    pub fn clamp_shuffle_partition_count(count: usize) -> usize {
        const MAX_PARTITIONS: usize = 1024;
        count.clamp(1, MAX_PARTITIONS)
    }

    /// Returns whether the RDD has neither parents nor splits, so that its cached blocks cannot be recomputed.
    pub fn is_locally_checkpointed(&self) -> bool {
        self.dependencies.is_empty() && self.splits.is_empty()
    }

    /// Returns the layout of an RDD that reads `parents` without a shuffle.
    pub fn with_narrow_dependencies(
        partition_count: usize,
        parents: impl IntoIterator<Item = (Arc<RddDescriptor>, NarrowDependency)>,
    ) -> Self {
        let mut layout = Self { partition_count, ..Self::default() };
        for (parent, narrow_dependency) in parents {
            layout.shuffle_partition_count = layout.shuffle_partition_count.max(parent.layout.shuffle_partition_count);
            layout.dependencies.push(Dependency::Narrow(parent, narrow_dependency));
        }
        layout
    }
}

/// An input of an RDD.
pub enum Dependency {
    /// Each partition reads a few parent partitions, which are computed in the same task.
    Narrow(Arc<RddDescriptor>, NarrowDependency),
    /// Each partition reads a part of every parent partition.
    Wide(Arc<Shuffle>),
}

impl Dependency {
    /// Returns the RDD that this dependency reads.
    pub fn get_parent(&self) -> &Arc<RddDescriptor> {
        match self {
            Self::Narrow(parent, _) => parent,
            Self::Wide(shuffle) => &shuffle.parent,
        }
    }
}

/// Maps each partition of a child RDD to the parent partitions that it reads.
#[derive(Serialize, Deserialize, Clone)]
pub enum NarrowDependency {
    /// Each child partition reads the parent partition with the same index.
    OneToOne,
    /// Child partitions `first..first + count` read parent partitions `0..count`.
    Range {
        /// The first child partition that reads this parent.
        first: usize,
        /// The parent's partition count.
        count: usize,
    },
    /// The child partitions form a grid of this width, and each reads the parent partition with its row index.
    Row(usize),
    /// The child partitions form a grid of this width, and each reads the parent partition with its column index.
    Column(usize),
    /// An explicit list of parent partitions for each child partition.
    Explicit(Arc<[Vec<usize>]>),
}

impl NarrowDependency {
    /// Returns the parent partitions that child partition `partition` reads.
    pub fn get_parent_partitions(&self, partition: usize) -> impl ExactSizeIterator<Item = usize> {
        let (single_parent, explicit_parents): (_, &[usize]) = match *self {
            Self::OneToOne => (Some(partition), &[]),
            Self::Range { first, count } => (partition.checked_sub(first).filter(|parent| *parent < count), &[]),
            Self::Row(width) => (Some(partition / width), &[]),
            Self::Column(width) => (Some(partition % width), &[]),
            Self::Explicit(ref lists) => (None, &lists[partition]),
        };
        (0..single_parent.map_or(explicit_parents.len(), |_| 1))
            .map(move |index| single_parent.unwrap_or_else(|| explicit_parents[index]))
    }
}

/// A redistribution of `parent`'s records by key.
pub struct Shuffle {
    /// The id, which no RDD shares.
    pub id: ShuffleId,
    /// The operation that created the shuffle.
    pub call_site: CallSite,
    /// The RDD whose partitions are the inputs of the map tasks.
    pub parent: Arc<RddDescriptor>,
    /// Assigns each key to a reduce partition.
    pub partitioner: ErasedPartitioner,
    /// The operator that writes a map output.
    pub writer: SerializedOperator,
    /// Removes the map outputs from the executors when the shuffle is dropped.
    pub _cleanup_guard: CleanupGuard,
}

/// Runs its closure when dropped. The closure makes the driver remove an RDD or shuffle from the executors.
#[derive(Default)]
pub struct CleanupGuard(Option<Box<dyn FnOnce() + Send + Sync>>);

impl CleanupGuard {
    /// Creates a guard that calls `on_drop`.
    pub fn new(on_drop: impl FnOnce() + Send + Sync + 'static) -> Self {
        Self(Some(Box::new(on_drop)))
    }
}

impl Drop for CleanupGuard {
    fn drop(&mut self) {
        if let Some(on_drop) = self.0.take() {
            on_drop();
        }
    }
}

impl Drop for Shuffle {
    fn drop(&mut self) {
        // A map-side combiner adds to accumulators under the shuffle's id.
        crate::accumulators::close_operator(RddId(self.id.0));
    }
}

impl Drop for RddDescriptor {
    fn drop(&mut self) {
        crate::accumulators::close_operator(self.id);
        drop_without_recursion(Box::new(std::mem::take(&mut self.layout.dependencies)));
    }
}

/// Drops one `node` of a linked structure. Nodes that this drop frees are queued instead of dropped recursively, so a
/// long lineage cannot overflow the stack.
pub fn drop_without_recursion(node: Box<dyn Any>) {
    thread_local! {
        static DROP_QUEUE: RefCell<Option<Vec<Box<dyn Any>>>> = const { RefCell::new(None) };
    }
    // During thread-local destruction the queue is unavailable, and `node` is dropped with the closure.
    let _ = DROP_QUEUE.try_with(|queue| {
        if let Some(pending_nodes) = &mut *queue.borrow_mut() {
            return pending_nodes.push(node);
        }
        queue.replace(Some(vec![node]));
        std::iter::from_fn(|| queue.borrow_mut().as_mut()?.pop()).for_each(drop);
        queue.take();
    });
}
