//! One running task, and its access to the executor's memory, blocks and shuffles.

use super::hooks::{TaskEvent, TaskHookGuard};
use super::slot::TaskSlot;
use crate::codec::Encoder;
use crate::env::ExecutorEnv;
use crate::memory::TaskMemoryManager;
use crate::messages::{
    AccumulatorUpdate, BlockId, BlockManagerId, BlockReport, BroadcastId, CachedInput, Checksum, Failure, FromExecutor,
    InputChecksum, ShuffleId, StorageLevel, Task, TaskMetrics,
};
use crate::shuffle::{BlockFetchIterator, MapTask, ReadMetrics, ShuffleWriter};
use crate::storage::{BlockData, BlockEntry, BlockWriter, BroadcastValue, CachedBlock, DiskStore, Key};
use bytes::Bytes;
use std::cell::{Cell, OnceCell, RefCell};
use std::sync::Arc;

/// A task's view of its executor.
pub struct TaskContext<'a> {
    task: &'a Task,
    env: &'a ExecutorEnv,
    slot: &'a TaskSlot,
    reusable_buckets: &'a Cell<Vec<Encoder>>,
    metrics: RefCell<TaskMetrics>,
    read_metrics: ReadMetrics,
    memory_manager: OnceCell<TaskMemoryManager>,
    spill_store: OnceCell<DiskStore>,
}

/// A cached partition.
pub enum CachedPartition<'a> {
    /// In this executor's memory.
    Records(Arc<dyn CachedBlock>),
    /// Serialized, on disk, or on another executor.
    Encoded {
        /// The partition's encoded streams.
        chunks: BlockFetchIterator<'a>,
        /// Whether caching it again on this executor would make later reads faster.
        should_cache_locally: bool,
        /// The partition's version.
        checksum: Checksum,
    },
}

/// A persisted partition that a task has produced.
#[derive(Clone, Copy)]
pub struct BlockVersion {
    /// The partition.
    pub block: BlockId,
    /// The checksum of its records.
    pub checksum: Checksum,
    /// True if the task computed the records, and false if it read them from an existing block.
    pub is_computed: bool,
}

impl<'a> TaskContext<'a> {
    pub(super) fn new(
        task: &'a Task,
        env: &'a ExecutorEnv,
        slot: &'a TaskSlot,
        reusable_buckets: &'a Cell<Vec<Encoder>>,
    ) -> Self {
        Self {
            task,
            env,
            slot,
            reusable_buckets,
            metrics: RefCell::default(),
            read_metrics: ReadMetrics { task: Some(task.id), ..ReadMetrics::default() },
            memory_manager: OnceCell::new(),
            spill_store: OnceCell::new(),
        }
    }

    /// Returns the task's metrics, without its start time and run time.
    pub(super) fn take_metrics(&self) -> TaskMetrics {
        let mut metrics = self.metrics.take();
        metrics.read_bytes = self.read_metrics.read_bytes.get();
        metrics.fetched_bytes = self.read_metrics.fetched_bytes.get();
        metrics.spilled_bytes += self.spill_store.get().map_or(0, DiskStore::get_written_bytes);
        metrics
    }

    /// The task being run.
    pub fn task(&self) -> &Task {
        self.task
    }

    /// Blocks while the task is parked, and returns `TaskKilled` if it was cancelled. Called for every batch.
    #[inline]
    pub fn check_preemption(&self) -> Result<(), Failure> {
        if self.slot.wait_until_runnable() { Ok(()) } else { Err(Failure::TaskKilled) }
    }

    /// Calls `hook` when the task's core is revoked or restored, and when the task is cancelled, until the guard is
    /// dropped. If the task is already revoked or cancelled, `hook` is also called now.
    ///
    /// `hook` runs on another thread while the executor's queue is locked, so it must not block.
    pub fn add_hook(&self, hook: impl FnMut(TaskEvent) + Send + 'static) -> TaskHookGuard<'a> {
        self.slot.hooks.add_hook(Box::new(hook))
    }

    pub(super) fn is_cancelled(&self) -> bool {
        self.slot.is_cancelled()
    }

    /// Fails before any closure runs if a listed block has been evicted, so that the retry repeats no side effect.
    pub(super) fn check_local_inputs(&self) -> Result<(), Failure> {
        let ExecutorEnv { executor_id, blocks, .. } = self.env;
        let is_evicted =
            |input: &&CachedInput| input.location.id == *executor_id && blocks.get(input.get_key()).is_none();
        self.task
            .cached_inputs
            .iter()
            .find(is_evicted)
            .map_or(Ok(()), |input| Err(Failure::BlockNotFound(*executor_id, input.block)))
    }

    /// Returns the encoded split that the driver sent for the source partition `block`.
    pub fn get_split(&self, block: BlockId) -> &Bytes {
        let search_result = self.task.splits.binary_search_by_key(&block, |(id, _)| *id);
        &self.task.splits[search_result.expect("a task includes the split of each source partition that it reads")].1
    }

    /// Returns the broadcast value `id`, which the driver has sent.
    pub fn get_broadcast(&self, id: BroadcastId) -> Result<Arc<BroadcastValue>, Failure> {
        // The value is missing only if the stage has ended since the task started.
        self.env.blocks.get_broadcast(id).ok_or(Failure::TaskKilled)
    }

    /// Returns how much memory the task may hold before it allocates execution memory.
    pub fn get_task_memory_bytes(&self) -> u64 {
        self.env.limits.task_memory_bytes()
    }

    /// Returns the manager from which the task's operators reserve memory.
    pub fn get_memory_manager(&self) -> &TaskMemoryManager {
        self.memory_manager.get_or_init(|| TaskMemoryManager::new(self.env.blocks.clone(), self.env.limits))
    }

    /// Creates a writer to the task's spill file, which is deleted when the task ends.
    pub fn spill_store(&self) -> BlockWriter<'_> {
        BlockWriter::for_spill(self.spill_store.get_or_init(|| self.env.blocks.disk.create_task_store()))
    }

    /// Adds to the accumulator updates that the task reports.
    pub fn record_accumulator_update(&self, update: AccumulatorUpdate) {
        self.metrics.borrow_mut().accumulator_updates.push(update);
    }

    /// Adds to the checksums that the task reports if it succeeds.
    pub fn record_input_checksum(&self, checksum: InputChecksum) {
        self.metrics.borrow_mut().input_checksums.push(checksum);
    }

    /// Records that the task is about to pass records to the closure of a `foreach`.
    pub fn record_side_effect(&self) {
        self.metrics.borrow_mut().has_side_effects = true;
    }

    /// Records the estimated size of the decoded result in the driver, if that exceeds its encoded length.
    pub fn record_result_bytes(&self, bytes: u64) {
        self.metrics.borrow_mut().result_bytes = bytes;
    }

    /// Returns the cached partition `block`, from this executor or from the location that the driver listed.
    pub fn get_cached_partition(&self, block: BlockId) -> Option<CachedPartition<'_>> {
        let listed_input = self.task.find_cached_input(block);
        let checksum = listed_input.map(|input| input.checksum).or_else(|| self.env.blocks.find_checksum(block))?;
        let read_from = |location, should_cache_locally| {
            let chunks =
                BlockFetchIterator::for_block(self.env, &self.read_metrics, CachedInput { block, checksum, location });
            CachedPartition::Encoded { chunks, should_cache_locally, checksum }
        };
        let Some(BlockEntry { data, level, demand_bytes, .. }) = self.env.blocks.get(Key::Cached(block, checksum))
        else {
            return listed_input.map(|input| read_from(input.location, true));
        };
        if listed_input.is_none_or(|input| input.location.id != self.env.executor_id) {
            // The driver checks that this version is current, and learns that this executor holds it.
            self.report_block(
                BlockVersion { block, checksum, is_computed: false },
                Some((level, data.get_total_bytes())),
            );
        }
        Some(match data {
            BlockData::Records(records, _) => CachedPartition::Records(records),
            encoded => {
                let matches_storage_level =
                    !level.uses_memory() || level.is_serialized() && encoded.get_resident_bytes() >= demand_bytes;
                read_from(
                    BlockManagerId::without_address(self.env.executor_id),
                    !matches_storage_level && self.env.blocks.can_fit(demand_bytes),
                )
            }
        })
    }

    /// Caches a partition as `records`, whose estimated size is `bytes`.
    pub fn put_values(&self, version: BlockVersion, level: StorageLevel, records: Arc<dyn CachedBlock>, bytes: u64) {
        // A block of zero-sized records must still have one chunk.
        self.put_block(version, (BlockData::Records(records, bytes.max(1)), level, bytes));
    }

    /// Creates a writer for a partition that will be passed to [`put_bytes`](Self::put_bytes).
    pub fn create_cache_writer(&self, level: StorageLevel) -> BlockWriter<'_> {
        BlockWriter::for_cache(&self.env.blocks, level)
    }

    /// Caches a serialized partition. `bytes` is its estimated size as records. If `writer` is `None` because the
    /// partition did not fit, only its version is reported.
    pub fn put_bytes(&self, version: BlockVersion, level: StorageLevel, writer: Option<BlockWriter>, bytes: u64) {
        let Some(writer) = writer else { return self.report_block(version, None) };
        let demand_bytes = writer.compute_demand_bytes(level, bytes);
        self.put_block(version, (writer.into_block_data(), level, demand_bytes));
    }

    fn put_block(&self, version: BlockVersion, entry: (BlockData, StorageLevel, u64)) {
        let stored = (entry.1, entry.0.get_total_bytes());
        let key = Key::Cached(version.block, version.checksum);
        // A cancelled task's RDD may have been removed already, and then this block would never be freed.
        let is_stored = self.env.blocks.put_block(key, entry, |_| !self.is_cancelled());
        self.report_block(version, is_stored.then_some(stored));
    }

    fn report_block(&self, version: BlockVersion, stored: Option<(StorageLevel, u64)>) {
        let BlockVersion { block, checksum, is_computed } = version;
        let accumulator_updates =
            if is_computed { std::mem::take(&mut self.metrics.borrow_mut().accumulator_updates) } else { Vec::new() };
        let report = BlockReport { task: self.task.id, block, checksum, is_computed, stored, accumulator_updates };
        (self.env.report)(FromExecutor::Block(report));
    }

    /// Creates the writer of this task's map output.
    pub fn write_shuffle(&'a self, shuffle: ShuffleId, partition_count: usize) -> ShuffleWriter<'a> {
        let task = MapTask {
            env: self.env,
            partition: self.task.partition,
            metrics: &self.metrics,
            cancellation_flag: &self.slot.cancellation_flag,
            reusable_buckets: self.reusable_buckets,
        };
        ShuffleWriter::new(task, shuffle, partition_count)
    }

    /// Returns the output of every map task of `shuffle` for the reduce partition `partition`.
    pub fn read_shuffle(&self, shuffle: ShuffleId, partition: usize) -> Result<BlockFetchIterator<'_>, Failure> {
        let locations = self.env.blocks.map_output_locations(shuffle).ok_or(Failure::TaskKilled)?;
        Ok(BlockFetchIterator::for_shuffle(self.env, &self.read_metrics, shuffle, &locations, partition))
    }
}
