//! Tracks the locations of cached blocks.

use crate::lineage::RddDescriptor;
use firesteel_executor::StorageLevel;
use firesteel_executor::messages::{BlockId, ExecutorId, RddId};
use std::collections::BTreeMap;

struct CachedRdd {
    level: StorageLevel,
    /// The executors that hold each partition. Neither the map nor any list in it is empty.
    locations: BTreeMap<usize, Vec<ExecutorId>>,
}

#[derive(Default)]
pub(super) struct BlockTracker {
    cached: BTreeMap<RddId, CachedRdd>,
}

impl BlockTracker {
    pub fn get_locations(&self, BlockId(rdd, partition): BlockId) -> &[ExecutorId] {
        self.cached.get(&rdd).and_then(|rdd| rdd.locations.get(&partition)).map_or(&[], Vec::as_slice)
    }

    /// Returns the id, storage level and cached partition count of each RDD that has blocks.
    pub fn list_cached_rdds(&self) -> impl Iterator<Item = (RddId, StorageLevel, usize)> {
        self.cached.iter().map(|(id, cached)| (*id, cached.level, cached.locations.len()))
    }

    /// Returns each cached partition of `rdd` with the executors that hold it.
    pub fn list_rdd_blocks(&self, rdd: RddId) -> impl Iterator<Item = (&usize, &Vec<ExecutorId>)> {
        self.cached.get(&rdd).into_iter().flat_map(|cached| &cached.locations)
    }

    pub fn has_cached_blocks(&self, rdd: RddId) -> bool {
        self.cached.contains_key(&rdd)
    }

    pub fn is_fully_cached(&self, rdd: &RddDescriptor) -> bool {
        self.cached.get(&rdd.id).is_some_and(|cached| cached.locations.len() == rdd.layout.partition_count)
    }

    pub fn add_cached_block(&mut self, BlockId(rdd, partition): BlockId, level: StorageLevel, executor: ExecutorId) {
        let cached = self.cached.entry(rdd).or_insert(CachedRdd { level, locations: BTreeMap::new() });
        cached.level = level;
        let locations = cached.locations.entry(partition).or_default();
        if !locations.contains(&executor) {
            locations.push(executor);
        }
    }

    pub fn remove_cached_block(&mut self, BlockId(rdd, partition): BlockId, executor: ExecutorId) {
        self.cached
            .extract_if(rdd..=rdd, |_, cached| cached.remove_replicas(partition..=partition, executor))
            .for_each(drop);
    }

    /// Unregisters every replica of `block`, and returns whether there was one.
    pub fn remove_all_replicas(&mut self, block: BlockId) -> bool {
        let locations = self.get_locations(block).to_vec();
        for holder in &locations {
            self.remove_cached_block(block, *holder);
        }
        !locations.is_empty()
    }

    pub fn get_storage_level(&self, rdd: RddId) -> Option<StorageLevel> {
        self.cached.get(&rdd).map(|cached| cached.level)
    }

    pub fn list_blocks_by_level(&self, predicate: impl Fn(StorageLevel) -> bool) -> impl Iterator<Item = BlockId> {
        let matching_rdds = self.cached.iter().filter(move |(_, cached)| predicate(cached.level));
        matching_rdds.flat_map(|(rdd, cached)| cached.locations.keys().map(|partition| BlockId(*rdd, *partition)))
    }

    pub fn has_blocks_on(&self, executor: ExecutorId) -> bool {
        self.cached.values().flat_map(|cached| cached.locations.values()).any(|locations| locations.contains(&executor))
    }

    /// Unregisters all cached blocks on `executor`.
    pub fn remove_executor_blocks(&mut self, executor: ExecutorId) {
        self.cached.retain(|_, cached| !cached.remove_replicas(0..=usize::MAX, executor));
    }

    pub fn remove_rdd(&mut self, rdd: RddId) {
        self.cached.remove(&rdd);
    }
}

impl CachedRdd {
    /// Unregisters the replicas of `partitions` on `executor`. Returns whether the RDD has no cached block any more.
    fn remove_replicas(&mut self, partitions: std::ops::RangeInclusive<usize>, executor: ExecutorId) -> bool {
        let emptied = self.locations.extract_if(partitions, |_, locations| {
            locations.retain(|holder| *holder != executor);
            locations.is_empty()
        });
        emptied.for_each(drop);
        self.locations.is_empty()
    }
}
