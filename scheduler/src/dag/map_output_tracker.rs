//! Tracks the locations, versions and sizes of map outputs.

use crate::lineage::Shuffle;
use crate::map_statistics::{BlockSizes, MapOutputStatistics};
use firesteel_executor::messages::{BlockKey, Checksum, ExecutorId, MapStatus, ShuffleId};
use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

/// The output of a successful map task.
pub(super) struct MapOutput {
    pub map_index: usize,
    pub executor: ExecutorId,
    pub status: MapStatus,
    pub total_bytes: u64,
}

struct MapOutputs {
    shuffle: Weak<Shuffle>,
    locations: Vec<Option<ExecutorId>>,
    /// The checksums are kept after the outputs are lost, and are compared with those of recomputed outputs.
    checksums: Vec<Option<Checksum>>,
    /// The sizes of the latest output of each map task.
    block_sizes: Vec<Option<BlockSizes>>,
    /// Whether anything may have been computed from the outputs that have these checksums.
    was_read: bool,
    missing_count: usize,
    /// The number of `checksums` that are set. `total_bytes` is the size of those outputs.
    checksum_count: u64,
    total_bytes: u64,
}

#[derive(Default)]
pub(super) struct MapOutputTracker {
    shuffles: BTreeMap<ShuffleId, MapOutputs>,
}

impl MapOutputTracker {
    pub fn is_shuffle_complete(&self, shuffle: &Shuffle) -> bool {
        self.shuffles.get(&shuffle.id).map_or(shuffle.parent.layout.partition_count, |outputs| outputs.missing_count)
            == 0
    }

    pub fn has_map_output(&self, shuffle: ShuffleId, map_index: usize) -> bool {
        self.shuffles.get(&shuffle).is_some_and(|outputs| outputs.locations[map_index].is_some())
    }

    /// Returns the checksum of a map output's current version, even if that output is lost.
    pub fn get_map_checksum(&self, shuffle: ShuffleId, map_index: usize) -> Option<Checksum> {
        self.shuffles.get(&shuffle)?.checksums[map_index]
    }

    pub fn was_read(&self, shuffle: ShuffleId) -> bool {
        self.shuffles.get(&shuffle).is_some_and(|outputs| outputs.was_read)
    }

    pub fn list_shuffles(&self) -> impl Iterator<Item = Arc<Shuffle>> {
        self.shuffles.values().filter_map(|outputs| outputs.shuffle.upgrade())
    }

    /// Unregisters the outputs and checksums of `map_indices`, adds their keys to `removed_keys`, and marks `shuffle`
    /// as unread. The caller must discard everything that was computed from the shuffle. Returns whether the shuffle
    /// had been read or any of those outputs was registered.
    pub fn invalidate_map_outputs(
        &mut self,
        shuffle: ShuffleId,
        map_indices: &[usize],
        removed_keys: &mut Vec<BlockKey>,
    ) -> bool {
        let outputs = self.shuffles.get_mut(&shuffle).expect("the shuffle is registered");
        let previous_missing_count = outputs.missing_count;
        for &map_index in map_indices {
            outputs.missing_count += usize::from(outputs.locations[map_index].take().is_some());
            if let Some(checksum) = outputs.checksums[map_index].take() {
                removed_keys.push(BlockKey::MapOutput(shuffle, map_index, checksum));
                // Only the total is known, so each output counts as an equal share of it.
                outputs.total_bytes -= outputs.total_bytes / outputs.checksum_count;
                outputs.checksum_count -= 1;
            }
        }
        std::mem::take(&mut outputs.was_read) || outputs.missing_count > previous_missing_count
    }

    /// Records a map output as the current version.
    pub fn add_map_output(
        &mut self,
        shuffle: &Arc<Shuffle>,
        MapOutput { map_index, executor, status, total_bytes }: MapOutput,
    ) {
        let map_count = shuffle.parent.layout.partition_count;
        let create_entry = || MapOutputs {
            shuffle: Arc::downgrade(shuffle),
            locations: vec![None; map_count],
            checksums: vec![None; map_count],
            block_sizes: vec![None; map_count],
            was_read: false,
            missing_count: map_count,
            checksum_count: 0,
            total_bytes: 0,
        };
        let outputs = self.shuffles.entry(shuffle.id).or_insert_with(create_entry);
        outputs.block_sizes[map_index] = Some(BlockSizes::new(&status, map_count, shuffle.partitioner.partition_count));
        if outputs.checksums[map_index].replace(status.get_checksum()).is_none() {
            outputs.checksum_count += 1;
            outputs.total_bytes += total_bytes;
        }
        outputs.missing_count -= usize::from(outputs.locations[map_index].replace(executor).is_none());
    }

    /// Marks `shuffle` as read, and returns the index and checksum of each map output, grouped by executor.
    pub fn start_reading(&mut self, shuffle: ShuffleId) -> BTreeMap<ExecutorId, Vec<(usize, Checksum)>> {
        let mut outputs_by_executor = BTreeMap::<_, Vec<_>>::new();
        // A shuffle of no partitions has no entry.
        if let Some(outputs) = self.shuffles.get_mut(&shuffle) {
            outputs.was_read = true;
            for (map_index, holder) in outputs.locations.iter().enumerate() {
                let (holder, checksum) =
                    holder.zip(outputs.checksums[map_index]).expect("only a complete shuffle is read");
                outputs_by_executor.entry(holder).or_default().push((map_index, checksum));
            }
        }
        outputs_by_executor
    }

    /// Returns the size of `shuffle`, or `None` if none of its map outputs is registered.
    pub fn get_shuffle_bytes(&self, shuffle: ShuffleId) -> Option<u64> {
        self.shuffles
            .get(&shuffle)
            .filter(|outputs| outputs.missing_count < outputs.locations.len())
            .map(|outputs| outputs.total_bytes)
    }

    /// Returns the block sizes of `shuffle`, which must be complete.
    pub fn get_statistics(&self, shuffle: &Shuffle) -> MapOutputStatistics {
        // A shuffle of no partitions has no entry.
        let block_sizes = self.shuffles.get(&shuffle.id).into_iter().flat_map(|outputs| &outputs.block_sizes);
        let map_outputs = block_sizes.map(|sizes| sizes.clone().expect("the shuffle is complete")).collect();
        MapOutputStatistics { reducer_count: shuffle.partitioner.partition_count, map_outputs }
    }

    pub fn remove_map_outputs(&mut self, shuffle: ShuffleId) {
        if let Some(MapOutputs { locations, missing_count, .. }) = self.shuffles.get_mut(&shuffle) {
            locations.fill(None);
            *missing_count = locations.len();
        }
    }

    pub fn has_outputs_on(&self, executor: ExecutorId) -> bool {
        self.shuffles.values().any(|outputs| outputs.locations.contains(&Some(executor)))
    }

    /// Unregisters all map outputs on `executor`.
    pub fn remove_executor_outputs(&mut self, executor: ExecutorId) {
        for MapOutputs { locations, missing_count, .. } in self.shuffles.values_mut() {
            *missing_count += locations.iter_mut().filter_map(|holder| holder.take_if(|id| *id == executor)).count();
        }
    }

    pub fn remove_shuffle(&mut self, shuffle: ShuffleId) {
        self.shuffles.remove(&shuffle);
    }
}
