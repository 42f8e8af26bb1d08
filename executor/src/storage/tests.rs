use super::*;
use crate::codec::Decoder;

const BLOCK_BYTES: u64 = 800;

fn create_block_manager(max_block_count: u64, spill_directory: PathBuf) -> Arc<BlockManager> {
    let blocks = Arc::new(BlockManager::new(spill_directory));
    blocks.set_memory_limit(max_block_count * BLOCK_BYTES);
    blocks
}

fn create_key(rdd: u64, partition: usize) -> Key {
    Key::Cached(BlockId(RddId(rdd), partition), 0)
}

/// Simulates a stage that reads partitions of `rdd` and caches the missing ones. Returns which were in memory.
fn scan_rdd(blocks: &BlockManager, rdd: u64, partition_count: usize, level: StorageLevel) -> Vec<bool> {
    blocks.record_stage_activity(&[RddId(rdd)], true);
    let read = |partition| {
        let found = blocks.get(create_key(rdd, partition));
        let data = BlockData::Records(Arc::new(vec![partition as u64; 100]), BLOCK_BYTES);
        blocks.put_block(create_key(rdd, partition), (data, level, BLOCK_BYTES), |existing| existing.is_none());
        found.is_some_and(|entry| entry.data.get_resident_bytes() > 0)
    };
    let hits = (0..partition_count).map(read).collect();
    blocks.record_stage_activity(&[RddId(rdd)], false);
    hits
}

#[test]
fn repeated_scan_of_oversized_rdd_keeps_its_cache_hits() {
    let blocks = create_block_manager(2, std::env::temp_dir());
    scan_rdd(&blocks, 0, 4, StorageLevel::MEMORY_ONLY);
    (0..3).for_each(|_| assert_eq!(scan_rdd(&blocks, 0, 4, StorageLevel::MEMORY_ONLY), [true, true, false, false]));
    assert!(blocks.get(create_key(0, 3)).is_none());
}

#[test]
fn least_recently_used_rdd_is_evicted() {
    let blocks = create_block_manager(4, std::env::temp_dir());
    [0, 1, 0, 2].into_iter().for_each(|rdd| drop(scan_rdd(&blocks, rdd, 2, StorageLevel::MEMORY_ONLY)));
    assert_eq!([0, 1, 2].map(|rdd| blocks.get(create_key(rdd, 0)).is_some()), [true, false, true]);
}

#[test]
fn map_outputs_spill_before_cached_blocks_and_both_stay_readable() {
    let (blocks, output) = (create_block_manager(2, std::env::temp_dir()), Key::MapOutput(ShuffleId(9), 0, 0));
    let data = BlockData::Encoded([Segment::new(&[b"first", b"second"], None).unwrap()].into());
    blocks.put_block(output, (data, StorageLevel::MEMORY_AND_DISK_SER, 0), |_| true);
    scan_rdd(&blocks, 0, 3, StorageLevel::MEMORY_AND_DISK);

    let [output, spilled] = [output, create_key(0, 2)].map(|key| blocks.get(key).unwrap().data);
    assert_eq!((output.get_resident_bytes(), spilled.get_resident_bytes()), (0, 0));
    assert_eq!(output.read_chunk(0, 1).unwrap().bytes, "second");
    assert_eq!(Decoder::new(&spilled.read_chunk(0, 0).unwrap().bytes).decode_next::<u64>().unwrap(), 2);
    assert_eq!(blocks.get_memory_demand(), 3 * BLOCK_BYTES, "a spilled shuffle must not count toward memory demand");
    blocks.remove_target(CleanupTarget::Rdd(RddId(0)));
    assert_eq!(blocks.get_memory_demand(), 0);
}

#[test]
fn execution_memory_evicts_only_idle_blocks() {
    let blocks = create_block_manager(2, std::env::temp_dir());
    [0, 1].into_iter().for_each(|rdd| drop(scan_rdd(&blocks, rdd, 1, StorageLevel::MEMORY_ONLY)));
    blocks.record_stage_activity(&[RddId(0)], true);
    let mut execution_memory = ExecutionMemory::new(blocks.clone());
    assert_eq!(
        [EvictionPolicy::Nothing, EvictionPolicy::Idle, EvictionPolicy::Idle]
            .map(|eviction| execution_memory.try_grow(BLOCK_BYTES, eviction)),
        [false, true, false]
    );
    assert_eq!([0, 1].map(|rdd| blocks.get(create_key(rdd, 0)).is_some()), [true, false]);
    drop(execution_memory);
    assert!(blocks.can_fit(BLOCK_BYTES));
}

#[test]
fn cached_block_is_dropped_if_spill_fails() {
    let blocks = create_block_manager(1, "/no/such/directory".into());
    scan_rdd(&blocks, 0, 2, StorageLevel::MEMORY_AND_DISK);
    assert_eq!([0, 1].map(|partition| blocks.get(create_key(0, partition)).is_some()), [true, false]);
}
