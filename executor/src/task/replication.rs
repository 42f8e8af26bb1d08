//! Copies a cached block from another executor.

use crate::env::ExecutorEnv;
use crate::messages::{CachedInput, StorageLevel};
use crate::shuffle::{BlockFetchIterator, ReadMetrics};
use crate::storage::BlockWriter;

/// Fetches a replica of the block `input`. Returns whether it was stored.
pub(super) fn replicate_block(env: &ExecutorEnv, input: CachedInput, level: StorageLevel) -> bool {
    let mut writer = BlockWriter::for_cache(&env.blocks, level);
    let metrics = ReadMetrics::default();
    if BlockFetchIterator::for_block(env, &metrics, input).try_for_each(|chunk| writer.push(&chunk?)).is_err() {
        return false;
    }
    let demand_bytes = writer.compute_demand_bytes(level, writer.get_encoded_bytes() * 3 / 2);
    env.blocks
        .put_block(input.get_key(), (writer.into_block_data(), level, demand_bytes), |existing| existing.is_none())
}
