//! Spill runs: records that a task writes to disk, and reads back in the same order.

use crate::Data;
use crate::batch::{OperatorResult, Sink, decode_into};
use firesteel_executor::codec::Encoder;
use firesteel_executor::{BlockWriter, TaskContext};
use foldhash::quality::RandomState;
use serde::Serialize;
use std::hash::{BuildHasher, Hash};
use std::marker::PhantomData;

/// The chunk size is small, because a merge holds one chunk of each run in memory.
const SPILL_CHUNK_BYTES: usize = 32 << 10;
/// The number of spill partitions that one hash-partitioning pass creates.
const FAN_OUT: usize = 64;
/// Keys that are still in the same spill partition after this many passes are assumed to have equal hashes.
pub(super) const MAX_SPILL_DEPTH: u32 = 8;

pub(super) struct SpillRun<'a, T> {
    task: &'a TaskContext<'a>,
    pub block_writer: BlockWriter<'a>,
    /// The rank of each chunk's first record, so that a merge can defer loading the chunk.
    pub chunk_ranks: Vec<u64>,
    stream: Encoder,
    records: PhantomData<T>,
}

impl<'a, T: Data> SpillRun<'a, T> {
    pub fn new(task: &'a TaskContext) -> Self {
        Self {
            task,
            block_writer: task.spill_store(),
            chunk_ranks: Vec::new(),
            stream: Encoder::default(),
            records: PhantomData,
        }
    }

    /// Appends `record`, which may be any value that serializes as a `T`, such as a tuple of references.
    #[inline]
    pub fn push(&mut self, rank: u64, record: &impl Serialize) -> OperatorResult {
        let previous_length = self.stream.bytes().len();
        if previous_length == 0 {
            self.chunk_ranks.push(rank);
        }
        self.stream.push(record)?;
        match self.stream.bytes().len() {
            ..SPILL_CHUNK_BYTES => Ok(()),
            // A large record gets its own chunk, so that it is not loaded together with small records.
            length if previous_length > 0 && length > 4 * SPILL_CHUNK_BYTES => {
                self.flush_chunk(previous_length).and_then(|()| self.push(rank, record))
            }
            length => self.flush_chunk(length),
        }
    }

    #[cold]
    fn flush_chunk(&mut self, length: usize) -> OperatorResult {
        self.task.check_preemption()?;
        self.block_writer.push(&self.stream.bytes()[..length])?;
        self.stream.clear(2 * SPILL_CHUNK_BYTES);
        Ok(())
    }

    /// Writes the buffered records. The run can be read only after this call.
    pub fn finish(mut self) -> OperatorResult<Self> {
        if let length @ 1.. = self.stream.bytes().len() {
            self.flush_chunk(length)?;
        }
        Ok(Self { stream: Encoder::default(), ..self })
    }

    pub fn read(&self, sink: Sink<T>) -> OperatorResult {
        let read_chunk = |index| self.task.check_preemption().and_then(|()| self.block_writer.read_stream(index));
        decode_into((0..self.block_writer.count_streams()).map(read_chunk), sink)
    }
}

/// Pairs that are hash-partitioned by key into runs. Each run preserves the order of its pairs.
pub(super) struct HashPartitionedSpill<'a, K, V> {
    hasher: RandomState,
    runs: Vec<SpillRun<'a, (K, V)>>,
}

impl<'a, K: Data + Hash, V: Data> HashPartitionedSpill<'a, K, V> {
    /// Each instance has its own hash seed, so a later pass separates the keys that an earlier pass put together.
    pub fn new(task: &'a TaskContext) -> Self {
        Self { hasher: RandomState::default(), runs: (0..FAN_OUT).map(|_| SpillRun::new(task)).collect() }
    }

    /// Creates an empty instance that assigns keys to runs as this one does.
    pub fn with_same_hasher<W: Data>(&self, task: &'a TaskContext) -> HashPartitionedSpill<'a, K, W> {
        HashPartitionedSpill { hasher: self.hasher.clone(), ..HashPartitionedSpill::new(task) }
    }

    #[inline]
    pub fn push(&mut self, key: &K, value: &impl Serialize) -> OperatorResult {
        self.runs[self.hasher.hash_one(key) as usize % FAN_OUT].push(0, &(key, value))
    }

    pub fn finish(self) -> OperatorResult<Vec<SpillRun<'a, (K, V)>>> {
        self.runs.into_iter().map(SpillRun::finish).collect()
    }
}
