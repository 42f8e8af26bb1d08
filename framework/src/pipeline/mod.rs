//! Runs the operators of a stage on an executor, as one pipeline for each task.

mod cache_writer;
pub(crate) mod local_accumulators;
mod operators;
mod record_buffer;

pub use operators::{Action, MapOutputWriter, Operator};
pub(crate) use operators::{OperatorState, serialize_action, serialize_map_output_writer, serialize_rdd_operator};
pub(crate) use record_buffer::RecordBuffer;

use crate::batch::{self, Batch, Interrupt, MAX_BATCH_SIZE, OperatorResult, Sink, decode_into};
use crate::closure::deserialize_operator;
use crate::hash_table::OrderedHashTable;
use crate::partitioner::PartitionFunction;
use crate::{Key, TaskInfo, input_position};
use bytes::Bytes;
use firesteel_executor::messages::{BlockId, BroadcastId, Failure, InputChecksum, RddId};
use firesteel_executor::{
    CachedPartition, Fingerprint, Record, Stage, TaskContext, TaskEvent, TaskHookGuard, TaskMemoryManager, codec,
    set_current_rdd_id, unwind_if_cancelled,
};
use firesteel_scheduler::plan::{OperatorInput, OperatorNode, RecordOrder, ShuffleTarget, StagePlan};
use firesteel_scheduler::{BroadcastBlock, SerializedOperator};
use operators::{ComputeFunction, TaskFunction};
use serde::de::DeserializeOwned;
use std::any::Any;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

/// The records of a partition that is cached deserialized. `None` means that they were pushed to a sink instead.
pub(crate) type CachedRecords<T> = Option<Arc<Vec<T>>>;

/// A stage's plan on an executor, with the state that the stage's tasks share.
struct Pipeline {
    rdds: BTreeMap<RddId, OperatorInstance>,
    task_function: OperatorInstance,
    shuffle_target: Option<ShuffleTarget>,
    partition_function: LazyFunction,
    broadcasts: Vec<BroadcastId>,
}

/// An operator of a [`Pipeline`].
struct OperatorInstance {
    node: OperatorNode,
    function: LazyFunction,
    /// The number of keys in this operator's hash table in the previous task on this executor.
    previous_key_count: AtomicUsize,
    /// The number of records in the partition that this executor most recently cached for this operator.
    previous_record_count: AtomicUsize,
}

impl OperatorInstance {
    fn new(node: OperatorNode) -> Self {
        Self { node, function: OnceLock::new(), previous_key_count: 0.into(), previous_record_count: 0.into() }
    }
}

/// A function that is deserialized by the first task that needs it.
type LazyFunction = OnceLock<Result<Box<dyn Any + Send + Sync>, Failure>>;

/// The executor's [`StageLoader`](firesteel_executor::StageLoader).
pub(crate) fn load_stage(plan: &[u8]) -> Result<Box<dyn Stage>, Failure> {
    let StagePlan { rdds, task_function, shuffle_target, broadcasts } = codec::decode(plan)?;
    Ok(Box::new(Pipeline {
        rdds: rdds.into_iter().map(|(id, node)| (id, OperatorInstance::new(node))).collect(),
        task_function: OperatorInstance::new(task_function),
        shuffle_target,
        partition_function: OnceLock::new(),
        broadcasts,
    }))
}

impl Stage for Pipeline {
    fn run(&self, task: &TaskContext) -> Result<Bytes, Failure> {
        local_accumulators::clear_local_accumulators();
        batch::set_limit_hint(0);
        input_position::clear_formatter();
        TaskInfo::set_current(task.task());
        let partition =
            PartitionContext { index: task.task().partition, task, plan: self, operator: &self.task_function };
        match partition.run_operator(|task_function: &TaskFunction| task_function(&partition)) {
            Ok(result) => Ok(result.into()),
            Err(Interrupt::Failed(failure)) => Err(*failure),
            Err(Interrupt::LimitReached) => unreachable!("the operator that reaches its limit handles the interrupt"),
        }
    }

    fn list_persisted_rdds(&self) -> Vec<RddId> {
        self.rdds
            .values()
            .filter(|operator| operator.node.storage_level.is_some())
            .map(|operator| operator.node.id)
            .collect()
    }

    fn describe_input(&self) -> Option<String> {
        input_position::take_description()
    }
}

/// The context in which one operator computes one partition. It gives the operator access to its inputs.
pub struct PartitionContext<'a> {
    /// The index of the partition.
    pub index: usize,
    pub(crate) task: &'a TaskContext<'a>,
    plan: &'a Pipeline,
    operator: &'a OperatorInstance,
}

impl<'a> PartitionContext<'a> {
    /// Pushes the records that this partition reads from the dependency with index `input` to `sink`.
    ///
    /// `T` must be the type that the parent computes, or that the writer of the shuffle pushes. Otherwise the task fails.
    pub fn read<T: Record>(&self, input: usize, sink: Sink<T>) -> OperatorResult {
        let mut splitting_sink;
        let sink: Sink<T> = match batch::get_limit_hint() {
            0 => sink,
            records => {
                splitting_sink = batch::split_leading_records(records, sink);
                &mut splitting_sink
            }
        };
        match self.borrow_or_read(input, sink)? {
            Some(records) => self.emit_borrowed(&records, sink),
            None => Ok(()),
        }
    }

    /// Blocks while the task's core is revoked, and fails if the task has been cancelled. This is checked for every batch,
    /// so only an operator that computes for long between batches needs to call it.
    pub fn check_preemption(&self) -> OperatorResult {
        Ok(self.task.check_preemption()?)
    }

    /// Returns the manager from which the operator reserves the memory that it holds.
    pub fn get_memory_manager(&self) -> &'a TaskMemoryManager {
        self.task.get_memory_manager()
    }

    /// Calls `hook` when the task's core is revoked or restored, and when the task is cancelled, until the guard is
    /// dropped. Use it for work outside the task's thread. `hook` runs on another thread, and must not block.
    pub fn add_hook(&self, hook: impl FnMut(TaskEvent) + Send + 'static) -> TaskHookGuard<'a> {
        self.task.add_hook(hook)
    }

    /// Like [`read`](Self::read), but if the records are exactly one deserialized cached block, returns that block and
    /// sends nothing to `sink`.
    pub(crate) fn borrow_or_read<T: Record>(&self, input: usize, sink: Sink<T>) -> OperatorResult<CachedRecords<T>> {
        let sink: Sink<T> = &mut |batch| {
            self.task.check_preemption()?;
            let producer = set_current_rdd_id(Some(self.operator.node.id));
            let result = sink(batch);
            set_current_rdd_id(producer);
            result
        };
        let (id, parents) = match &self.operator.node.inputs[input] {
            OperatorInput::Shuffle(id) => {
                return decode_into(self.task.read_shuffle(*id, self.index)?, sink).map(|()| None);
            }
            OperatorInput::Rdd(id, dependency) => (id, dependency.get_parent_partitions(self.index)),
        };
        let has_single_parent = parents.len() == 1;
        for index in parents {
            let parent = Self { index, operator: &self.plan.rdds[id], ..*self };
            // The scheduler already compares the versions of a persisted partition within a job.
            let cached_records = match self.operator.node.input_check {
                Some(order) if order == RecordOrder::Checked || parent.operator.node.storage_level.is_none() => {
                    parent.get_or_compute_with_checksum(self.operator.node.id, order, sink)?
                }
                _ => parent.get_or_compute(sink)?,
            };
            match cached_records {
                Some(records) if !has_single_parent => self.emit_borrowed(&records, sink)?,
                Some(records) => return Ok(Some(records)),
                None => {}
            }
        }
        Ok(None)
    }

    pub(crate) fn is_shuffled(&self, input: usize) -> bool {
        matches!(self.operator.node.inputs[input], OperatorInput::Shuffle(_))
    }

    /// Returns whether the dependency `input` is on an RDD that has a storage level.
    pub(crate) fn is_input_persisted(&self, input: usize) -> bool {
        let OperatorInput::Rdd(id, _) = &self.operator.node.inputs[input] else { return false };
        self.plan.rdds[id].node.storage_level.is_some()
    }

    pub(crate) fn emit_borrowed<T>(&self, records: &[T], sink: Sink<T>) -> OperatorResult {
        records.chunks(MAX_BATCH_SIZE).try_for_each(|chunk| {
            self.task.check_preemption()?;
            sink(Batch::Borrowed(chunk))
        })
    }

    /// Pushes the records of all dependencies to `sink`, in dependency order.
    pub(crate) fn read_all<T: Record>(&self, sink: Sink<T>) -> OperatorResult {
        (0..self.operator.node.inputs.len()).try_for_each(|input| self.read(input, sink))
    }

    /// Calls `visit` for each record of dependency `input`.
    #[inline]
    pub(crate) fn for_each_record<T: Record>(&self, input: usize, mut visit: impl FnMut(&T)) -> OperatorResult {
        self.read(input, &mut |batch| {
            for record in batch.iter() {
                unwind_if_cancelled();
                visit(record);
            }
            Ok(())
        })
    }

    /// Calls `visit` for each record of dependency `input`, and stops at the first error.
    #[inline]
    pub(crate) fn try_for_each_record<T: Record>(
        &self,
        input: usize,
        mut visit: impl FnMut(&T) -> OperatorResult,
    ) -> OperatorResult {
        self.read(input, &mut |batch| batch.iter().try_for_each(|record| visit(record)))
    }

    /// Calls `consume` with all records of dependency `input` as one slice. If they exceed the memory limit, the error
    /// ends with `hint`.
    pub(crate) fn with_materialized_input<T: Record, R>(
        &self,
        input: usize,
        hint: &'static str,
        consume: impl FnOnce(&[T]) -> OperatorResult<R>,
    ) -> OperatorResult<R> {
        let mut buffer = RecordBuffer::new(self.task, 0);
        let cached_records = self.borrow_or_read(input, &mut |batch| buffer.push_unspillable(batch, hint))?;
        self.task.check_preemption()?;
        consume(cached_records.as_deref().unwrap_or(&buffer.records))
    }

    /// Reads all records of dependency `input` into an owned buffer. If they exceed the memory limit, the error ends
    /// with `hint`.
    pub(crate) fn materialize_input<T: Record>(
        &self,
        input: usize,
        hint: &'static str,
    ) -> OperatorResult<RecordBuffer<T>> {
        let mut buffer = RecordBuffer::new(self.task, 0);
        self.read(input, &mut |batch| buffer.push_unspillable(batch, hint)).map(|()| buffer)
    }

    /// Creates a hash table with capacity for the previous task's key count, to avoid repeated rehashing.
    pub(crate) fn create_hash_table<K: Key, V>(&self) -> OrderedHashTable<K, V> {
        let max_capacity = self.task.get_task_memory_bytes() as usize / 2 / (size_of::<(K, V)>() + 32);
        let previous_key_count = self.operator.previous_key_count.load(Ordering::Relaxed);
        OrderedHashTable::with_capacity((previous_key_count + previous_key_count / 16).min(max_capacity))
    }

    pub(crate) fn record_key_count(&self, key_count: usize) {
        self.operator.previous_key_count.store(key_count, Ordering::Relaxed);
    }

    /// Returns the encoded split that the driver sent for this partition.
    pub(crate) fn get_split(&self) -> &Bytes {
        self.task.get_split(self.get_block_id())
    }

    /// Returns the input that the driver sent for this partition of a source.
    pub fn decode_split<S: DeserializeOwned>(&self) -> OperatorResult<S> {
        Ok(codec::decode(self.get_split())?)
    }

    /// Returns the partition function of the shuffle that this stage writes.
    pub(crate) fn get_partition_function<K: 'static>(&self) -> OperatorResult<&'a PartitionFunction<K>> {
        self.deserialize_operator(&self.get_shuffle_target().partition_function, &self.plan.partition_function)
    }

    fn get_shuffle_target(&self) -> &'a ShuffleTarget {
        self.plan.shuffle_target.as_ref().expect("only a map stage writes a shuffle")
    }

    fn get_block_id(&self) -> BlockId {
        BlockId(self.operator.node.id, self.index)
    }

    /// Produces this partition's own records, from the cache if they are there and otherwise by computing them.
    fn get_or_compute<T: Record>(&self, sink: Sink<T>) -> OperatorResult<CachedRecords<T>> {
        // Another thread of the driver may have persisted the RDD since this plan was created.
        let has_cached_location = || self.task.task().find_cached_input(self.get_block_id()).is_some();
        let cached_block = (self.operator.node.storage_level.is_some() || has_cached_location())
            .then(|| self.task.get_cached_partition(self.get_block_id()))
            .flatten();
        let (mut chunks, level, known_checksum) = match cached_block {
            Some(CachedPartition::Records(records)) => {
                return Ok(Some(
                    (records as Arc<dyn Any + Send + Sync>)
                        .downcast()
                        .expect("a cached block has its RDD's record type"),
                ));
            }
            Some(CachedPartition::Encoded { chunks, should_cache_locally, checksum }) => {
                (Some(chunks), self.operator.node.storage_level.filter(|_| should_cache_locally), Some(checksum))
            }
            None => (None, self.operator.node.storage_level, None),
        };
        let mut source = |sink: Sink<T>| match chunks.take() {
            Some(chunks) => decode_into(chunks, sink),
            None => self.run_operator(|compute: &ComputeFunction<T>| compute(self, sink)),
        };
        match level {
            Some(level) => cache_writer::cache_partition(self, level, known_checksum, &mut source, sink),
            None => source(sink).map(|()| None),
        }
    }

    /// Calls [`get_or_compute`](Self::get_or_compute), and records the checksum of the records that the operator
    /// `reader` received.
    fn get_or_compute_with_checksum<T: Record>(
        &self,
        reader: RddId,
        order: RecordOrder,
        sink: Sink<T>,
    ) -> OperatorResult<CachedRecords<T>> {
        let mut fingerprint = Fingerprint::default();
        let cached_records = self.get_or_compute(&mut |batch| {
            batch.add_to_fingerprint(&mut fingerprint);
            sink(batch)
        })?;
        if let Some(records) = &cached_records {
            Batch::Borrowed(records).add_to_fingerprint(&mut fingerprint);
        }
        let checksum = match order {
            RecordOrder::Checked => fingerprint.get_ordered_checksum(),
            RecordOrder::Ignored => fingerprint.get_unordered_checksum(),
        };
        self.task.record_input_checksum(InputChecksum { reader, input: self.get_block_id(), checksum });
        Ok(cached_records)
    }

    /// Deserializes this operator's function, whose type is `C`, and passes it to `call`.
    fn run_operator<C: Any, R>(&self, call: impl FnOnce(&C) -> OperatorResult<R>) -> OperatorResult<R> {
        let consumer = set_current_rdd_id(Some(self.operator.node.id));
        let result = call(self.deserialize_operator(
            self.operator.node.function.as_ref().expect("a task has the block locations of every fully cached RDD"),
            &self.operator.function,
        )?);
        set_current_rdd_id(consumer);
        if self.operator.node.inputs.is_empty() && result.is_ok() {
            input_position::clear_formatter();
        }
        local_accumulators::report_local_accumulators(self.task, self.get_block_id(), result.is_ok())?;
        result
    }

    fn deserialize_operator<R: Any>(
        &self,
        serialized_operator: &SerializedOperator,
        deserialized: &'a LazyFunction,
    ) -> OperatorResult<&'a R> {
        let deserialized = deserialized.get_or_init(|| {
            let load_broadcast = |&id| BroadcastBlock::from_received(id, self.task.get_broadcast(id)?);
            let broadcasts: Result<Vec<_>, Failure> = self.plan.broadcasts.iter().map(load_broadcast).collect();
            Ok(deserialize_operator(serialized_operator, &broadcasts?)?)
        });
        Ok(deserialized
            .as_ref()
            .map_err(Failure::clone)?
            .downcast_ref()
            .expect("an operator is read with its own output type"))
    }
}
