//! The block manager: all data that one executor stores between tasks.
//!
//! Cached partitions, map outputs and tasks' execution memory share one memory limit. A block that does not fit is
//! spilled to disk, or dropped if its storage level excludes the disk. The driver is not notified of a dropped block:
//! the next task that reads it finds it missing.

mod block_data;
mod block_writer;
mod disk_store;
mod execution_memory;
mod memory_store;
mod segment;
#[cfg(test)]
mod tests;
mod values;

pub(crate) use block_data::BlockData;
pub use block_data::CHUNK_BYTES;
pub use block_writer::BlockWriter;
pub(crate) use disk_store::DiskStore;
pub(crate) use execution_memory::ExecutionMemory;
pub(crate) use memory_store::{BlockEntry, EvictionPolicy};
pub(crate) use segment::{Chunk, Segment};
pub use values::{BroadcastValue, CachedBlock};

pub(crate) use crate::messages::BlockKey as Key;
use crate::messages::{
    BlockId, BroadcastId, Checksum, CleanupTarget, MapOutputLocations, RddId, ShuffleId, StorageLevel,
};
use bytes::Bytes;
use memory_store::MemoryStore;
use parking_lot::{Mutex, RwLock};
use std::{collections::BTreeMap, io, path::PathBuf, sync::Arc};

pub(crate) struct BlockManager {
    pub disk: DiskStore,
    store: Mutex<MemoryStore>,
    map_output_locations: RwLock<BTreeMap<ShuffleId, Arc<MapOutputLocations>>>,
    broadcasts: RwLock<BTreeMap<BroadcastId, Arc<BroadcastValue>>>,
}

impl BlockManager {
    /// Creates a block manager with a memory limit of 0, so it stores nothing in memory until the limit is set.
    pub fn new(spill_directory: PathBuf) -> Self {
        let (store, map_output_locations, broadcasts) = Default::default();
        Self { disk: DiskStore::for_blocks(spill_directory), store, map_output_locations, broadcasts }
    }

    /// Sets the memory limit. A lower limit takes effect at the next [`evict_blocks`](Self::evict_blocks).
    pub fn set_memory_limit(&self, bytes: u64) {
        self.store.lock().memory_limit = bytes;
    }

    pub fn get_memory_demand(&self) -> u64 {
        self.store.lock().get_memory_demand()
    }

    pub fn get_accounted_bytes(&self) -> u64 {
        self.store.lock().get_accounted_bytes()
    }

    pub fn can_fit(&self, bytes: u64) -> bool {
        self.store.lock().can_fit(bytes, EvictionPolicy::Idle)
    }

    pub fn record_stage_activity(&self, rdds: &[RddId], is_active: bool) {
        rdds.iter().for_each(|rdd| self.store.lock().record_stage_activity(*rdd, is_active));
    }

    /// Evicts blocks until the rest fit the memory limit. Fails if a map output cannot be spilled; that map output
    /// stays in memory.
    pub fn evict_blocks(&self, eviction: EvictionPolicy) -> io::Result<()> {
        while let Some(key) = { self.store.lock().select_victim(eviction) } {
            self.evict_block(key)?;
        }
        Ok(())
    }

    /// Spills the map outputs of `shuffle`, which no stage is reading, to disk.
    pub fn spill_shuffle(&self, shuffle: ShuffleId) -> io::Result<()> {
        { self.store.lock().list_keys(Key::range_for_shuffle(shuffle)) }
            .into_iter()
            .try_for_each(|key| self.evict_block(key))
    }

    fn evict_block(&self, key: Key) -> io::Result<()> {
        let Some(BlockEntry { data, level, version, .. }) = self.store.lock().begin_eviction(key) else {
            return Ok(());
        };
        tracing::debug!(block = ?key, resident_bytes = data.get_resident_bytes(), %level, "evicting block");
        match (level.uses_disk().then(|| data.spill_to(&self.disk)), key) {
            (Some(Ok(spilled_data)), _) => self.store.lock().finish_eviction(key, version, spilled_data),
            (Some(Err(error)), Key::MapOutput(..)) => {
                self.store.lock().finish_eviction(key, version, data);
                return Err(error);
            }
            (spill_result, _) => {
                if let Some(Err(error)) = spill_result {
                    crate::log_message(format_args!("dropped cached block {key:?}: {error}"));
                }
                self.remove_block(key, version);
            }
        }
        Ok(())
    }

    pub fn get(&self, key: Key) -> Option<BlockEntry> {
        self.store.lock().get(key).cloned()
    }

    /// Returns the checksum of the version of `block` that was stored first.
    pub fn find_checksum(&self, block: BlockId) -> Option<Checksum> {
        self.store.lock().find_checksum(block)
    }

    /// Removes the block under `key`, unless `version` has been replaced by a newer one.
    pub fn remove_block(&self, key: Key, version: u64) {
        let mut store = self.store.lock();
        let removed = store.get(key).is_some_and(|entry| entry.version == version).then(|| store.remove(key));
        // Dropping the records is slow, so release the lock first.
        drop((store, removed));
    }

    /// Stores a block if `should_store` returns true for the existing entry under `key`. Returns whether `key` is
    /// present afterwards.
    pub fn put_block(
        &self,
        key: Key,
        (data, level, demand_bytes): (BlockData, StorageLevel, u64),
        should_store: impl FnOnce(Option<&BlockEntry>) -> bool,
    ) -> bool {
        let mut store = self.store.lock();
        let replaced = should_store(store.get(key)).then(|| store.insert(key, data, level, demand_bytes));
        drop((store, replaced));
        // If the disk is full, the next task that writes to it reports the error.
        let _ = self.evict_blocks(EvictionPolicy::IdleThen(key));
        self.store.lock().get(key).is_some()
    }

    pub fn map_output_locations(&self, shuffle: ShuffleId) -> Option<Arc<MapOutputLocations>> {
        self.map_output_locations.read().get(&shuffle).cloned()
    }

    pub fn set_map_output_locations(&self, shuffle: ShuffleId, locations: Arc<MapOutputLocations>) {
        self.map_output_locations.write().insert(shuffle, locations);
    }

    pub fn get_broadcast(&self, id: BroadcastId) -> Option<Arc<BroadcastValue>> {
        self.broadcasts.read().get(&id).cloned()
    }

    pub fn put_broadcast(&self, id: BroadcastId, bytes: Bytes) {
        self.broadcasts.write().insert(id, Arc::new(BroadcastValue::new(bytes)));
    }

    /// Removes the data of `target` and returns it. Dropping millions of records is slow, so the caller chooses the
    /// thread that does it.
    pub fn remove_target(&self, target: CleanupTarget) -> Box<dyn Send> {
        let keys = match target {
            CleanupTarget::Rdd(id) => Key::range_for_rdd(id),
            CleanupTarget::Shuffle(id) => {
                self.map_output_locations.write().remove(&id);
                Key::range_for_shuffle(id)
            }
            CleanupTarget::Broadcast(id) => return Box::new(self.broadcasts.write().remove(&id)),
        };
        let keys = self.store.lock().list_keys(keys);
        self.remove_blocks(keys)
    }

    /// Removes the blocks with these `keys` and returns them. The caller chooses the thread that drops them.
    pub fn remove_blocks(&self, keys: impl IntoIterator<Item = Key>) -> Box<dyn Send> {
        let mut store = self.store.lock();
        Box::new(Vec::from_iter(keys.into_iter().filter_map(|key| store.remove(key))))
    }
}
