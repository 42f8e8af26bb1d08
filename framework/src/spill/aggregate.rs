//! Hash aggregation. It folds each key's values into one entry, in input order, and emits the entries in the order of
//! their keys' first occurrence.
//!
//! If the table exceeds its memory limit, its entries and then the remaining input are hash-partitioned to disk, each
//! with its input position. Each spill partition is aggregated separately, and the results are merged by position. Two
//! partial aggregates are never combined, so even a floating-point sum is the same as without spilling.

use super::merge::{ByPosition, merge_into_run, merge_runs};
use super::run::{HashPartitionedSpill, MAX_SPILL_DEPTH, SpillRun};
use crate::batch::{Batch, OperatorResult, Sink, emit_owned, map_owned};
use crate::error::format_key;
use crate::hash_table::OrderedHashTable;
use crate::pipeline::PartitionContext;
use crate::{Data, Key};
use firesteel_executor::{MemoryReservation, TaskContext, size_estimator, unwind_if_cancelled};
use serde::{Deserialize, Serialize};

const MEASURE_AFTER_BYTES: u64 = 4 << 20;

/// A key's partial aggregate, which can only be the key's first spilled record, or one further value. The variant names
/// are written to disk, so they are shortened.
#[derive(Serialize, Deserialize, Clone)]
enum SpilledEntry<V, A> {
    #[serde(rename = "e")]
    Entry(A),
    #[serde(rename = "v")]
    Value(V),
}

type PositionedEntry<V, A> = (u64, SpilledEntry<V, A>);
/// The position of a key's first value, followed by the key and its final entry.
type AggregatedEntry<K, A> = (u64, (K, A));

/// Aggregates the pairs from `read_input`. `create_entry` builds the entry of a new key, and `add` adds a value to an
/// existing entry.
#[inline]
pub(crate) fn aggregate<K: Key, V: Data, A: Data>(
    partition: &PartitionContext,
    read_input: impl FnOnce(Sink<(K, V)>) -> OperatorResult,
    create_entry: impl Fn(V) -> A,
    add: impl Fn(&mut A, V),
    sink: Sink<(K, A)>,
) -> OperatorResult {
    let task = partition.task;
    let (mut aggregator, mut spill, mut positions) = (
        HashAggregator::<K, A> { table: partition.create_hash_table(), ..HashAggregator::new(task, 0) },
        None::<HashPartitionedSpill<K, PositionedEntry<V, A>>>,
        0..,
    );
    read_input(&mut |batch| {
        if let Some(spill) = &mut spill {
            let mut positioned = batch.iter().zip(&mut positions);
            return positioned.try_for_each(|((key, value), position)| {
                spill.push(key, &(position, SpilledEntry::<_, A>::Value(value)))
            });
        }
        if !aggregator.insert_batch(batch, &create_entry, &add)? {
            let (spill, entries) =
                (spill.insert(HashPartitionedSpill::new(task)), aggregator.take_entries().zip(&mut positions));
            { entries }.try_for_each(|((key, entry), position)| {
                spill.push(&key, &(position, SpilledEntry::<V, _>::Entry(entry)))
            })?;
        }
        Ok(())
    })?;
    partition.record_key_count(aggregator.table.len());
    let Some(spill) = spill else {
        return emit_owned(aggregator.table.drain(), &mut |batch| {
            task.check_preemption().map_err(Into::into).and_then(|()| sink(batch))
        });
    };
    let results = aggregate_spill_partitions(task, spill, &create_entry, &add, 1)?;
    merge_runs::<_, ByPosition>(task, results, &mut map_owned(|(_, entry)| entry, sink))
}

#[cold]
fn aggregate_spill_partitions<'a, K: Key, V: Data, A: Data>(
    task: &'a TaskContext,
    spilled_input: HashPartitionedSpill<'a, K, PositionedEntry<V, A>>,
    create_entry: &dyn Fn(V) -> A,
    add: &dyn Fn(&mut A, V),
    spill_depth: u32,
) -> OperatorResult<Vec<SpillRun<'a, AggregatedEntry<K, A>>>> {
    let create_positioned_entry = |(position, spilled)| match spilled {
        SpilledEntry::Entry(entry) => (position, entry),
        SpilledEntry::Value(value) => (position, create_entry(value)),
    };
    let add_positioned_value = |(_, entry): &mut (u64, A), (_, spilled)| match spilled {
        SpilledEntry::Value(value) => add(entry, value),
        SpilledEntry::Entry(_) => unreachable!("a key's entry is written before its further values"),
    };
    let aggregate_run = |spilled: SpillRun<(K, PositionedEntry<V, A>)>| {
        let (mut aggregator, mut spill) =
            (HashAggregator::<K, (u64, A)>::new(task, spill_depth), None::<HashPartitionedSpill<K, _>>);
        spilled.read(&mut |batch| {
            if let Some(spill) = &mut spill {
                return batch.iter().try_for_each(|(key, positioned)| spill.push(key, positioned));
            }
            if !aggregator.insert_batch(batch, &create_positioned_entry, &add_positioned_value)? {
                let spill = spill.insert(HashPartitionedSpill::new(task));
                aggregator.take_entries().try_for_each(|(key, (position, entry))| {
                    spill.push(&key, &(position, SpilledEntry::<V, _>::Entry(entry)))
                })?;
            }
            Ok(())
        })?;
        if let Some(spill) = spill {
            return merge_into_run::<_, ByPosition>(
                task,
                aggregate_spill_partitions(task, spill, create_entry, add, spill_depth + 1)?,
            );
        }
        let mut result = SpillRun::new(task);
        aggregator
            .table
            .drain()
            .try_for_each(|(key, (position, entry))| result.push(position, &(position, (key, entry))))?;
        result.finish()
    };
    spilled_input.finish()?.into_iter().map(aggregate_run).collect()
}

/// A hash table with a memory reservation for its entries.
struct HashAggregator<K, A> {
    table: OrderedHashTable<K, A>,
    reservation: MemoryReservation,
    /// The entries' heap size at the last measurement. `growth_bytes` is an upper bound on their growth since then.
    measured_bytes: u64,
    growth_bytes: u64,
    /// The value of `growth_bytes` above which the entries are measured again.
    growth_limit: u64,
    /// The number of times that this table's input has been hash-partitioned.
    spill_depth: u32,
}

impl<K: Key, A: Data> HashAggregator<K, A> {
    fn new(task: &TaskContext, spill_depth: u32) -> Self {
        Self {
            table: OrderedHashTable::new(),
            reservation: task.get_memory_manager().create_reservation(),
            measured_bytes: 0,
            growth_bytes: 0,
            growth_limit: 0,
            spill_depth,
        }
    }

    /// Aggregates `batch`. Returns `false` if the table must spill.
    #[inline]
    fn insert_batch<V: Data>(
        &mut self,
        batch: Batch<(K, V)>,
        create_entry: &impl Fn(V) -> A,
        add: &impl Fn(&mut A, V),
    ) -> OperatorResult<bool> {
        let (mut copies, previous_key_count) = (Vec::new(), self.table.len());
        let pairs = batch.into_owned(&mut copies);
        if std::mem::needs_drop::<A>() {
            self.growth_bytes += pairs
                .iter()
                .map(|(_, value)| 2 * size_of::<V>() as u64 + size_estimator::estimate_heap_size(value))
                .sum::<u64>();
        }
        let probes = self.table.hash_batch(pairs.iter().map(|(key, _)| key));
        for ((key, value), probe) in pairs.drain(..).zip(&probes) {
            unwind_if_cancelled();
            match self.table.find(*probe, &key) {
                Ok(entry) => add(entry, value),
                Err(vacant_entry) => self.table.insert(vacant_entry, key, create_entry(value)),
            }
        }
        self.growth_bytes +=
            self.table.entries()[previous_key_count..].iter().map(size_estimator::estimate_heap_size).sum::<u64>();
        if self.growth_bytes <= self.growth_limit && self.reservation.try_grow_to(self.get_size_bytes()).is_ok() {
            Ok(true)
        } else {
            self.measure_and_reserve()
        }
    }

    fn get_size_bytes(&self) -> u64 {
        self.table.get_peak_bytes() + self.measured_bytes + self.growth_bytes
    }

    #[cold]
    fn measure_and_reserve(&mut self) -> OperatorResult<bool> {
        let (mut largest, entries) = ((0, 0), self.table.entries());
        let sizes = entries
            .iter()
            .map(size_estimator::estimate_heap_size)
            .zip(0..)
            .inspect(|size| largest = largest.max(*size));
        (self.measured_bytes, self.growth_bytes) = (sizes.map(|(bytes, _)| bytes).sum(), 0);
        let hint = "aggregate its values into a small result with reduce_by_key, or use a join instead of grouping";
        let describe_group = || (format!("the group of key {}", format_key(&entries[largest.1].0)), hint);
        let largest_headroom_bytes = self.reservation.check_unspillable_size(largest.0, describe_group)?;
        self.growth_limit =
            self.measured_bytes.max(MEASURE_AFTER_BYTES).min(largest_headroom_bytes.max(self.measured_bytes / 8));

        // Reserve headroom, so that measuring takes a bounded fraction of the time.
        let requested_bytes = self.get_size_bytes() + self.measured_bytes / 8;
        // Spilling encodes each entry in one piece, which needs additional memory for the largest one.
        if self.reservation.try_grow_to(requested_bytes + if entries.len() > 1 { largest.0 } else { 0 }).is_ok() {
            return Ok(true);
        } else if entries.len() > 1 && self.spill_depth < MAX_SPILL_DEPTH {
            return Ok(false);
        }
        self.reservation.reserve_unspillable(requested_bytes, describe_group)?;
        Ok(true)
    }

    /// Removes and returns the entries, and releases their reservation.
    fn take_entries(&mut self) -> impl Iterator<Item = (K, A)> {
        self.reservation.free();
        std::mem::replace(&mut self.table, OrderedHashTable::new()).into_entries().into_iter()
    }
}
