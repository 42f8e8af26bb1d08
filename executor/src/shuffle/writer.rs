//! Writes a map task's output: one stream for each reduce partition, split into segments of bounded size.

use crate::cancellation::CancellationFlag;
use crate::codec::Encoder;
use crate::env::ExecutorEnv;
use crate::messages::{Failure, MapStatus, ShuffleId, StorageLevel, TaskMetrics};
use crate::record::Record;
use crate::storage::{BlockData, BlockWriter, Key};
use std::cell::{Cell, RefCell};
use std::ops::RangeInclusive;

/// A segment ends with the record that reaches the segment size, so its boundaries and checksum depend only on the
/// records. The size fits the CPU's cache, unless that would make each reduce partition's chunk very small.
const SEGMENT_BYTES: RangeInclusive<usize> = 256 << 10..=8 << 20;
const TARGET_BYTES_PER_BUCKET: usize = 12 << 10;

/// The parts of a task that its [`ShuffleWriter`] uses.
pub(crate) struct MapTask<'a> {
    pub env: &'a ExecutorEnv,
    pub partition: usize,
    pub metrics: &'a RefCell<TaskMetrics>,
    pub cancellation_flag: &'a CancellationFlag,
    /// The buffers of the thread's previous map task, which have already grown to a useful size.
    pub reusable_buckets: &'a Cell<Vec<Encoder>>,
}

/// Writes one map output. Created by [`TaskContext::write_shuffle`](crate::TaskContext::write_shuffle).
pub struct ShuffleWriter<'a> {
    task: MapTask<'a>,
    shuffle: ShuffleId,
    buckets: Vec<Encoder>,
    buffered_bytes: usize,
    segment_bytes: usize,
    block_writer: BlockWriter<'a>,
}

impl<'a> ShuffleWriter<'a> {
    pub(crate) fn new(task: MapTask<'a>, shuffle: ShuffleId, partition_count: usize) -> Self {
        let mut buckets = task.reusable_buckets.take();
        buckets.resize_with(partition_count, Encoder::default);
        let segment_bytes =
            (partition_count * TARGET_BYTES_PER_BUCKET).clamp(*SEGMENT_BYTES.start(), *SEGMENT_BYTES.end());
        let block_writer = BlockWriter::for_map_output(&task.env.blocks);
        Self { task, shuffle, buckets, buffered_bytes: 0, segment_bytes, block_writer }
    }

    /// Returns the number of reduce partitions.
    #[inline]
    pub fn get_partition_count(&self) -> usize {
        self.buckets.len()
    }

    /// Appends `record` to the reduce partition `partition`.
    ///
    /// # Panics
    /// If `partition` is out of range.
    #[inline]
    pub fn push(&mut self, partition: usize, record: &impl Record) -> Result<(), Box<Failure>> {
        let bucket = &mut self.buckets[partition];
        // The hardware prefetcher tracks only a few write streams.
        prefetch_index::prefetch_index(bucket.bytes(), bucket.bytes().len() + 128);
        self.buffered_bytes += record.encode_and_measure(bucket).map_err(|error| Box::new(error.into()))?;
        if self.buffered_bytes >= self.segment_bytes { self.flush_segment() } else { Ok(()) }
    }

    #[cold]
    fn flush_segment(&mut self) -> Result<(), Box<Failure>> {
        self.block_writer.push_buckets(&Vec::from_iter(self.buckets.iter().map(Encoder::bytes)))?;
        // Sorted input fills different buckets in each segment, so without shrinking, every bucket would stay large.
        let max_capacity = self.task.env.limits.max_retained_buffer_bytes() / self.buckets.len();
        self.buckets.iter_mut().for_each(|bucket| bucket.clear(max_capacity));
        self.buffered_bytes = 0;
        Ok(())
    }

    /// Stores the map output, and returns its status.
    pub fn finish(mut self) -> Result<MapStatus, Box<Failure>> {
        if self.buffered_bytes > 0 {
            self.flush_segment()?;
        }
        let Self { task, shuffle, buckets, block_writer, .. } = self;
        let partition_count = buckets.len();
        task.reusable_buckets.set(buckets);

        let data = block_writer.into_block_data();
        task.metrics.borrow_mut().shuffled_bytes = data.get_total_bytes();
        task.metrics.borrow_mut().spilled_bytes = data.get_total_bytes() - data.get_resident_bytes();
        let status = compute_status(&data, partition_count);
        let key = Key::MapOutput(shuffle, task.partition, status.get_checksum());
        task.env
            .blocks
            .put_block(key, (data, StorageLevel::MEMORY_AND_DISK_SER, 0), |_| !task.cancellation_flag.is_set());
        Ok(status)
    }
}

fn compute_status(output: &BlockData, partition_count: usize) -> MapStatus {
    let BlockData::Encoded(segments) = output else { unreachable!("a map output is always encoded") };
    let mut checksum = 0;
    let mut reducer_bytes = Vec::new();
    for segment in segments.iter() {
        checksum = segment.extend_checksum(checksum);
        reducer_bytes.resize(partition_count, 0);
        for (partition, bytes) in reducer_bytes.iter_mut().enumerate() {
            *bytes += segment.get_stream_range(partition).len() as u64;
        }
    }
    MapStatus::new(checksum, &reducer_bytes)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::MemoryLimits;
    use crate::messages::ExecutorId;
    use crate::network::BlockClient;
    use crate::storage::BlockManager;
    use std::sync::Arc;

    #[test]
    fn status_sums_the_bytes_of_each_reducer_over_all_segments() {
        const RECORD_COUNT: u64 = 100_000;
        const RECORD_BYTES: u64 = 9;
        let env = ExecutorEnv {
            executor_id: ExecutorId(0),
            limits: MemoryLimits(1 << 30),
            blocks: Arc::new(BlockManager::new(std::env::temp_dir())),
            block_client: BlockClient::new(firesteel_protocol::Token::random()),
            report: Arc::new(drop),
        };
        let task = MapTask {
            env: &env,
            partition: 0,
            metrics: &RefCell::default(),
            cancellation_flag: &CancellationFlag::for_current_thread(),
            reusable_buckets: &Cell::default(),
        };
        let mut writer = ShuffleWriter::new(task, ShuffleId(0), 4);
        writer.push(0, &0_u64).unwrap();
        for record in 0..RECORD_COUNT {
            writer.push(2, &record).unwrap();
        }
        let status = writer.finish().unwrap();

        assert_eq!(Vec::from_iter(status.iter_reducer_bytes()), [RECORD_BYTES, 0, RECORD_COUNT * RECORD_BYTES]);
        let block = env.blocks.get(Key::MapOutput(ShuffleId(0), 0, status.get_checksum())).unwrap();
        assert!(block.data.count_chunks() > 1);
    }
}
