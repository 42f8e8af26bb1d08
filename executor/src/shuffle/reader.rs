//! Reads local and remote blocks in a fixed order, and buffers only a bounded window from each executor.

use crate::env::ExecutorEnv;
use crate::messages::{BlockManagerId, CachedInput, Failure, FromExecutor, MapOutputLocations, ShuffleId, TaskId};
use crate::network::{BlockUnavailable, FetchRequest, FetchedChunk, ReadCursor};
use crate::storage::Key;
use bytes::Bytes;
use std::{cell::Cell, collections::VecDeque};

/// The size of the fetch window, for all source executors together.
const WINDOW_BYTES: usize = 4 << 20;
const MAX_KEYS_PER_REQUEST: usize = 4096;
/// The input size at which a task reports `LargeInput`. It is many times the engine's default partition size.
const LARGE_INPUT_BYTES: u64 = 64 << 20;

/// Iterates over the encoded streams of a cached partition, or of one reduce partition's input.
pub struct BlockFetchIterator<'a> {
    env: &'a ExecutorEnv,
    metrics: &'a ReadMetrics,
    bucket: usize,
    sources: Vec<Source>,
    /// The index in `sources` of each block that has not been read yet.
    order: VecDeque<usize>,
}

/// The bytes that one task or replication has read.
#[derive(Default)]
pub(crate) struct ReadMetrics {
    pub task: Option<TaskId>,
    pub fetched_bytes: Cell<u64>,
    pub read_bytes: Cell<u64>,
}

impl ReadMetrics {
    fn record_read(&self, env: &ExecutorEnv, bytes: u64, is_remote: bool) {
        self.fetched_bytes.update(|fetched| fetched + if is_remote { bytes } else { 0 });
        let previous_bytes = self.read_bytes.replace(self.read_bytes.get() + bytes);
        if let Some(task) = self.task.filter(|_| (previous_bytes..previous_bytes + bytes).contains(&LARGE_INPUT_BYTES))
        {
            (env.report)(FromExecutor::LargeInput(task));
        }
    }
}

struct Source {
    location: BlockManagerId,
    /// The blocks that have not been fetched completely. `cursor` is the position in the first of them.
    pending_blocks: VecDeque<Key>,
    cursor: Option<ReadCursor>,
    fetched_chunks: VecDeque<FetchedChunk>,
}

impl Source {
    fn new(location: BlockManagerId, pending_blocks: VecDeque<Key>) -> Self {
        Self { location, pending_blocks, cursor: None, fetched_chunks: VecDeque::new() }
    }
}

impl<'a> BlockFetchIterator<'a> {
    pub(crate) fn for_block(env: &'a ExecutorEnv, metrics: &'a ReadMetrics, input: CachedInput) -> Self {
        let sources = vec![Source::new(input.location, [input.get_key()].into())];
        Self { env, metrics, bucket: 0, sources, order: [0].into() }
    }

    /// Reads the reduce partition `bucket` in map partition order, regardless of where the map outputs are stored.
    pub(crate) fn for_shuffle(
        env: &'a ExecutorEnv,
        metrics: &'a ReadMetrics,
        shuffle: ShuffleId,
        locations: &MapOutputLocations,
        bucket: usize,
    ) -> Self {
        let mut order = vec![0; locations.iter().map(|(_, map_outputs)| map_outputs.len()).sum()];
        let mut sources = Vec::new();
        for (location, map_outputs) in locations {
            for (map_index, _) in map_outputs {
                order[*map_index] = sources.len();
            }
            let keys = map_outputs.iter().map(|&(map_index, checksum)| Key::MapOutput(shuffle, map_index, checksum));
            sources.push(Source::new(*location, keys.collect()));
        }
        Self { env, metrics, bucket, sources, order: order.into() }
    }

    fn fetch_next_window(&mut self, source_index: usize) -> Result<(), Failure> {
        let max_bytes = WINDOW_BYTES.div_ceil(self.sources.len());
        let Source { location, pending_blocks, cursor, fetched_chunks } = &mut self.sources[source_index];
        let keys = pending_blocks.iter().take(MAX_KEYS_PER_REQUEST).copied().collect();
        let request = FetchRequest { keys, bucket: self.bucket, cursor: *cursor, max_bytes };
        let is_remote = location.id != self.env.executor_id;
        let reply = if is_remote {
            self.env
                .block_client
                .fetch(*location, &request)
                .map_err(|reason| Failure::FetchFailed(location.id, reason.to_string()))?
        } else {
            request.read_chunks(&self.env.blocks)
        };
        *fetched_chunks = VecDeque::from(reply.map_err(|BlockUnavailable(key, reason)| match key {
            Key::Cached(block, _) => Failure::BlockNotFound(location.id, block),
            Key::MapOutput(..) => Failure::FetchFailed(location.id, reason),
        })?);
        for (chunk, next_cursor) in &*fetched_chunks {
            self.metrics.record_read(self.env, chunk.bytes.len() as u64, is_remote);
            *cursor = *next_cursor;
            pending_blocks.pop_front_if(|_| next_cursor.is_none());
        }
        Ok(())
    }
}

impl Iterator for BlockFetchIterator<'_> {
    type Item = Result<Bytes, Failure>;

    fn next(&mut self) -> Option<Self::Item> {
        let source_index = *self.order.front()?;
        if self.sources[source_index].fetched_chunks.is_empty()
            && let Err(failure) = self.fetch_next_window(source_index)
        {
            return Some(Err(failure));
        }
        let (chunk, next_cursor) =
            self.sources[source_index].fetched_chunks.pop_front().expect("a reply has at least one chunk");
        self.order.pop_front_if(|_| next_cursor.is_none());
        Some(Ok(chunk.bytes))
    }
}
