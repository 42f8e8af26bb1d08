//! Writes encoded records: a map output, a serialized partition, or a task's spill.

use super::{BlockData, BlockManager, DiskStore, EvictionPolicy, ExecutionMemory, Segment};
use crate::messages::{Failure, StorageLevel};
use bytes::Bytes;
use std::io;
use std::sync::Arc;

/// An append-only list of segments. Each is stored in memory if that is allowed and available, and otherwise on disk.
pub struct BlockWriter<'a> {
    segments: Vec<Segment>,
    memory: Option<(ExecutionMemory, EvictionPolicy)>,
    disk: Option<&'a DiskStore>,
}

impl<'a> BlockWriter<'a> {
    /// Creates a writer for a map output, which uses only free memory and evicts no block.
    pub(crate) fn for_map_output(blocks: &'a Arc<BlockManager>) -> Self {
        Self {
            segments: Vec::new(),
            memory: Some((ExecutionMemory::new(blocks.clone()), EvictionPolicy::Nothing)),
            disk: Some(&blocks.disk),
        }
    }

    pub(crate) fn for_cache(blocks: &'a Arc<BlockManager>, level: StorageLevel) -> Self {
        let memory = level.uses_memory().then(|| (ExecutionMemory::new(blocks.clone()), EvictionPolicy::Idle));
        Self { segments: Vec::new(), memory, disk: level.uses_disk().then_some(&blocks.disk) }
    }

    pub(crate) fn for_spill(disk: &'a DiskStore) -> Self {
        Self { segments: Vec::new(), memory: None, disk: Some(disk) }
    }

    /// Appends one complete stream of records.
    pub fn push(&mut self, stream: &[u8]) -> Result<(), Failure> {
        self.push_buckets(&[stream])
    }

    pub(crate) fn push_buckets(&mut self, streams: &[&[u8]]) -> Result<(), Failure> {
        let bytes = streams.iter().map(|stream| stream.len() as u64).sum();
        let segment = match (
            self.memory
                .as_mut()
                .is_some_and(|(execution_memory, eviction)| execution_memory.try_grow(bytes, *eviction)),
            self.disk,
        ) {
            (true, _) => Segment::new(streams, None),
            (false, Some(disk)) => Segment::new(streams, Some(disk)),
            (false, None) => Err(io::Error::other("the partition does not fit in memory")),
        };
        let hint = "free space on the agent's disk, or give the agent more memory";
        self.segments.push(segment.map_err(|error| Failure::Fatal(format!("{error}; {hint}")))?);
        Ok(())
    }

    /// Returns the number of streams.
    pub fn count_streams(&self) -> usize {
        self.segments.len()
    }

    /// Reads the stream at `index`. Sequential reads are fastest, because later streams are prefetched.
    pub fn read_stream(&self, index: usize) -> Result<Bytes, Failure> {
        const PREFETCH_COUNT: usize = 4;
        if index.is_multiple_of(PREFETCH_COUNT) {
            let first = if index == 0 { 0 } else { index + PREFETCH_COUNT };
            self.segments
                .iter()
                .take(index + 2 * PREFETCH_COUNT)
                .skip(first)
                .for_each(|segment| _ = segment.prefetch_chunk(0));
        }
        let create_corruption_error = |error| {
            let directory = self.disk.map(|disk| disk.directory.display().to_string()).unwrap_or_default();
            Failure::Fatal(format!("the task's spill file in {directory} is corrupt: {error}; check that disk"))
        };
        Ok(self.segments[index].read_chunk(0).map_err(create_corruption_error)?.bytes)
    }

    pub(crate) fn get_encoded_bytes(&self) -> u64 {
        self.segments.iter().map(Segment::len).sum()
    }

    /// Returns the memory that the block would use in the form that `level` specifies. `records_bytes` is its estimated
    /// size as records.
    pub(crate) fn compute_demand_bytes(&self, level: StorageLevel, records_bytes: u64) -> u64 {
        match (level.uses_memory(), level.is_serialized()) {
            (false, _) => 0,
            (true, true) => self.get_encoded_bytes(),
            (true, false) => records_bytes,
        }
    }

    /// Returns the block's data and releases the writer's execution memory. The caller accounts for it as a block.
    pub(crate) fn into_block_data(self) -> BlockData {
        BlockData::Encoded(self.segments.into())
    }
}
