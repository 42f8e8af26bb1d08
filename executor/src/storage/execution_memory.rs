//! Execution memory: the part of the block manager's memory limit that running tasks use.

use super::{BlockManager, EvictionPolicy};
use std::sync::Arc;

/// An allocation of execution memory, which is released on drop.
pub(crate) struct ExecutionMemory {
    blocks: Arc<BlockManager>,
    bytes: u64,
    is_unspillable: bool,
}

impl ExecutionMemory {
    pub fn new(blocks: Arc<BlockManager>) -> Self {
        Self { blocks, bytes: 0, is_unspillable: false }
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Allocates `additional_bytes`, evicting blocks as `eviction` allows. Returns whether it succeeded.
    pub fn try_grow(&mut self, additional_bytes: u64, eviction: EvictionPolicy) -> bool {
        let mut store = self.blocks.store.lock();
        if !store.can_fit(additional_bytes, eviction) {
            return false;
        }
        store.execution_bytes += additional_bytes;
        store.unspillable_bytes += if self.is_unspillable { additional_bytes } else { 0 };
        self.bytes += additional_bytes;
        drop(store);
        self.blocks.evict_blocks(eviction).is_ok()
    }

    /// Allocates `additional_bytes` for data that cannot spill, above the memory limit if necessary. Returns false only
    /// if other allocations hold unspillable memory, and the total would exceed `max_total_bytes`.
    pub fn try_grow_unspillable(&mut self, additional_bytes: u64, max_total_bytes: u64) -> bool {
        let mut store = self.blocks.store.lock();
        let other_unspillable_bytes = store.unspillable_bytes - if self.is_unspillable { self.bytes } else { 0 };
        if other_unspillable_bytes > 0 && other_unspillable_bytes + self.bytes + additional_bytes > max_total_bytes {
            return false;
        }
        (self.bytes, self.is_unspillable) = (self.bytes + additional_bytes, true);
        (store.execution_bytes, store.unspillable_bytes) =
            (store.execution_bytes + additional_bytes, other_unspillable_bytes + self.bytes);
        drop(store);
        let _ = self.blocks.evict_blocks(EvictionPolicy::Anything);
        true
    }

    /// Releases up to `max_bytes`, and returns how many were released.
    pub fn shrink(&mut self, max_bytes: u64) -> u64 {
        let released_bytes = max_bytes.min(self.bytes);
        if released_bytes > 0 {
            let mut store = self.blocks.store.lock();
            store.execution_bytes -= released_bytes;
            store.unspillable_bytes -= if self.is_unspillable { released_bytes } else { 0 };
            self.bytes -= released_bytes;
            self.is_unspillable &= self.bytes > 0;
        }
        released_bytes
    }
}

impl Drop for ExecutionMemory {
    fn drop(&mut self) {
        self.shrink(self.bytes);
    }
}
