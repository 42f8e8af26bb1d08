//! The table of blocks, their use of the shared memory limit, and the eviction order.

use super::block_data::BlockData;
use crate::messages::{BlockId, BlockKey as Key, Checksum, RddId, ShuffleId, StorageLevel};
use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

impl Key {
    pub(crate) fn range_for_shuffle(id: ShuffleId) -> RangeInclusive<Self> {
        Self::MapOutput(id, 0, 0)..=Self::MapOutput(id, usize::MAX, Checksum::MAX)
    }

    pub(crate) fn range_for_rdd(id: RddId) -> RangeInclusive<Self> {
        Self::Cached(BlockId(id, 0), 0)..=Self::Cached(BlockId(id, usize::MAX), Checksum::MAX)
    }
}

#[derive(Clone)]
pub(crate) struct BlockEntry {
    pub data: BlockData,
    pub level: StorageLevel,
    /// The size that the block would have in memory, in the form that its storage level specifies.
    pub demand_bytes: u64,
    /// Distinguishes this block from an earlier one under the same key, whose chunk boundaries may differ.
    pub version: u64,
}

/// Which blocks may be evicted.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum EvictionPolicy {
    Nothing,
    /// Map outputs, and then RDDs that no running stage reads, least recently used first.
    Idle,
    /// The blocks of `Idle`, and then the newly stored block with this key. A scan that evicted earlier partitions of
    /// its own RDD would have no cache hits the next time.
    IdleThen(Key),
    Anything,
}

#[derive(Default)]
struct RddUsage {
    active_stage_count: usize,
    last_used_tick: u64,
    resident_bytes: u64,
}

#[derive(Default)]
pub(super) struct MemoryStore {
    entries: BTreeMap<Key, BlockEntry>,
    /// The sizes of the entries that are in memory and are not being evicted.
    resident: BTreeMap<Key, u64>,
    resident_bytes: u64,
    cache_demand_bytes: u64,
    rdd_usage: BTreeMap<RddId, RddUsage>,
    clock: u64,
    /// The execution memory of running tasks, and the part of it that cannot spill.
    pub execution_bytes: u64,
    pub unspillable_bytes: u64,
    pub memory_limit: u64,
}

impl MemoryStore {
    pub fn get(&self, key: Key) -> Option<&BlockEntry> {
        self.entries.get(&key)
    }

    /// Returns the checksum of the version of `block` that was stored first.
    pub fn find_checksum(&self, block: BlockId) -> Option<Checksum> {
        let versions = self.entries.range(Key::Cached(block, 0)..=Key::Cached(block, Checksum::MAX));
        match versions.min_by_key(|(_, entry)| entry.version)? {
            (Key::Cached(_, checksum) | Key::MapOutput(_, _, checksum), _) => Some(*checksum),
        }
    }

    pub fn list_keys(&self, range: RangeInclusive<Key>) -> BTreeSet<Key> {
        self.entries.range(range).map(|(key, _)| *key).collect()
    }

    /// Inserts a block, and returns the entry that it replaces.
    pub fn insert(&mut self, key: Key, data: BlockData, level: StorageLevel, demand_bytes: u64) -> Option<BlockEntry> {
        let (replaced, version) = (self.remove(key), self.advance_clock());
        self.cache_demand_bytes += demand_bytes;
        self.entries.insert(key, BlockEntry { data, level, demand_bytes, version });
        self.track_memory(key);
        replaced
    }

    pub fn remove(&mut self, key: Key) -> Option<BlockEntry> {
        self.untrack_memory(key);
        let entry = self.entries.remove(&key)?;
        self.cache_demand_bytes -= entry.demand_bytes;
        Some(entry)
    }

    /// Completes an eviction that [`begin_eviction`](Self::begin_eviction) started, unless the entry has been replaced
    /// since.
    pub fn finish_eviction(&mut self, key: Key, version: u64, data: BlockData) {
        if let Some(entry) = self.entries.get_mut(&key).filter(|entry| entry.version == version) {
            entry.data = data;
            self.track_memory(key);
        }
    }

    /// Stops counting the entry's memory, so that no other thread evicts it too. Returns `None` if it was not counted.
    pub fn begin_eviction(&mut self, key: Key) -> Option<BlockEntry> {
        self.untrack_memory(key).then(|| self.entries[&key].clone())
    }

    fn track_memory(&mut self, key: Key) {
        let bytes = self.entries[&key].data.get_resident_bytes();
        if bytes > 0 {
            self.resident.insert(key, bytes);
            self.resident_bytes += bytes;
            if let Key::Cached(BlockId(rdd, _), _) = key {
                self.rdd_usage.entry(rdd).or_default().resident_bytes += bytes;
            }
        }
    }

    fn untrack_memory(&mut self, key: Key) -> bool {
        let Some(bytes) = self.resident.remove(&key) else { return false };
        self.resident_bytes -= bytes;
        if let Key::Cached(BlockId(rdd, _), _) = key {
            self.update_rdd_usage(rdd, |usage| usage.resident_bytes -= bytes);
        }
        true
    }

    /// Records that a stage that reads or caches `rdd` has started or ended.
    pub fn record_stage_activity(&mut self, rdd: RddId, is_active: bool) {
        let now = self.advance_clock();
        self.update_rdd_usage(rdd, |usage| {
            usage.active_stage_count =
                if is_active { usage.active_stage_count + 1 } else { usage.active_stage_count - 1 };
            usage.last_used_tick = now;
        });
    }

    fn update_rdd_usage(&mut self, rdd: RddId, update: impl FnOnce(&mut RddUsage)) {
        let usage = self.rdd_usage.entry(rdd).or_default();
        update(usage);
        if usage.active_stage_count == 0 && usage.resident_bytes == 0 {
            self.rdd_usage.remove(&rdd);
        }
    }

    fn advance_clock(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    pub fn get_accounted_bytes(&self) -> u64 {
        self.resident_bytes + self.execution_bytes
    }

    /// Returns whether another `bytes` would fit the memory limit after evicting the blocks that `eviction` allows.
    pub fn can_fit(&self, bytes: u64, eviction: EvictionPolicy) -> bool {
        let get_active_bytes = || {
            self.rdd_usage.values().filter(|usage| usage.active_stage_count > 0).map(|usage| usage.resident_bytes).sum()
        };
        let retained_bytes = match eviction {
            EvictionPolicy::Nothing => self.resident_bytes,
            EvictionPolicy::Idle | EvictionPolicy::IdleThen(_) => get_active_bytes(),
            EvictionPolicy::Anything => 0,
        };
        retained_bytes + self.execution_bytes + bytes <= self.memory_limit
    }

    /// Returns the next block to evict, if the memory limit is exceeded.
    pub fn select_victim(&self, eviction: EvictionPolicy) -> Option<Key> {
        if self.can_fit(0, EvictionPolicy::Nothing) || eviction == EvictionPolicy::Nothing {
            return None;
        }
        if let (key @ Key::MapOutput(..), _) = self.resident.first_key_value()? {
            return Some(*key);
        }
        let resident_rdds = self.rdd_usage.iter().filter(|(_, usage)| usage.resident_bytes > 0);
        let (rdd, usage) =
            resident_rdds.min_by_key(|(_, usage)| (usage.active_stage_count > 0, usage.last_used_tick))?;
        match eviction {
            EvictionPolicy::Idle if usage.active_stage_count > 0 => None,
            EvictionPolicy::IdleThen(new_key) if usage.active_stage_count > 0 => {
                self.resident.contains_key(&new_key).then_some(new_key)
            }
            _ => self.resident.range(Key::range_for_rdd(*rdd)).next_back().map(|(key, _)| *key),
        }
    }

    /// Returns the memory limit at which every cached partition would be in memory, with headroom for tasks to grow.
    pub fn get_memory_demand(&self) -> u64 {
        let resident_cache_bytes: u64 = self.rdd_usage.values().map(|usage| usage.resident_bytes).sum();
        self.resident_bytes
            + self.cache_demand_bytes.saturating_sub(resident_cache_bytes)
            + self.execution_bytes * 3 / 2
    }
}
