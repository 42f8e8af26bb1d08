//! A hash join. The right input is the build side, and the left input is streamed as the probe side. Each left pair is
//! joined with its matches in their input order.
//!
//! If the build side exceeds its memory limit, the values of its skewed keys are spilled, and are read back for each
//! matching left pair. If that does not free enough memory, both sides are hash-partitioned to disk, and the results of
//! the spill partitions are merged by the left pairs' input positions.

use super::JoinInput;
use super::merge::{ByPosition, merge_into_run, merge_runs};
use super::run::{HashPartitionedSpill, MAX_SPILL_DEPTH, SpillRun};
use crate::batch::{Batch, MAX_BATCH_SIZE, OperatorResult, Sink};
use crate::pipeline::RecordBuffer;

use crate::hash_table::OrderedHashTable;
use crate::{Data, Key};
use firesteel_executor::{TaskContext, size_estimator};
use serde::{Deserialize, Serialize};

/// An upper bound on the size of the hash index for each right pair.
const INDEX_BYTES: usize = 56;
/// A key is skewed if its rows use at least the buffered bytes divided by this value.
const SKEW_DIVISOR: u64 = 32;
/// Limits memory use, because each skewed key has its own write buffer.
const MAX_SKEWED_KEYS: usize = 128;

/// The value of a build-side row. The variant names are written to disk, so they are shortened.
#[derive(Serialize, Deserialize, Clone)]
enum BuildValue<W> {
    #[serde(rename = "o")]
    One(W),
    /// All values of a skewed key, which are in the spill run with this index.
    #[serde(rename = "h")]
    Skewed(usize),
}

type JoinedRow<K, V, W> = (u64, (K, V, Option<BuildValue<W>>));
type JoinInputs<'a, 'b, K, V, W> = (&'a JoinInput<'b, (K, V)>, &'a JoinInput<'b, (K, W)>);
type SpilledInputs<'a, K, V, W> = (HashPartitionedSpill<'a, K, (u64, V)>, HashPartitionedSpill<'a, K, BuildValue<W>>);

/// Which left pairs a join reports.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum JoinType {
    Inner,
    LeftAnti,
    LeftOuter,
}

/// Calls `emit` for each left pair that `join_type` selects: once with each matching right value, or with `None` if
/// there is no match.
#[inline]
pub(crate) fn hash_join<K: Key, V: Data, W: Data>(
    (lefts, rights): JoinInputs<K, V, W>,
    join_type: JoinType,
    mut emit: impl FnMut(&K, &V, Option<&W>) -> OperatorResult,
) -> OperatorResult {
    let (partition, task) = (lefts.partition, lefts.partition.task);
    let (mut buffer, mut build_side, mut skewed_runs) =
        (RecordBuffer::new(task, INDEX_BYTES), None::<BuildSide<K, W>>, Vec::new());
    let mut add_build_batch = |batch: Batch<(K, W)>| {
        if let Some(build_side) = &mut build_side {
            return batch
                .iter()
                .try_for_each(|(key, value)| build_side.push(key, BuildValue::One(value), &mut skewed_runs));
        }
        buffer.push(batch);
        if buffer.try_reserve().is_err() {
            // The rows are converted through the disk, because a second copy in memory would not fit.
            let mut run = SpillRun::<(K, W)>::new(task);
            buffer.records.iter().try_for_each(|pair| run.push(0, pair))?;
            buffer.clear();
            let (run, build_side) = (run.finish()?, build_side.insert(BuildSide::new(task, 0)));
            run.read(&mut |spilled_batch| {
                spilled_batch
                    .iter()
                    .try_for_each(|(key, value)| build_side.push(key, BuildValue::One(value), &mut skewed_runs))
            })?;
        }
        Ok(())
    };
    let (mut index_reservation, mut cached_records) =
        (task.get_memory_manager().create_reservation(), rights.borrow_or_read(&mut add_build_batch)?);
    if let Some(block) =
        cached_records.take_if(|block| index_reservation.try_grow((block.len() * INDEX_BYTES) as u64).is_err())
    {
        index_reservation.free();
        partition.emit_borrowed(&block, &mut add_build_batch)?;
    }

    match build_side {
        None => build_and_probe(
            task,
            cached_records.as_deref().unwrap_or(&buffer.records),
            join_type,
            |sink| lefts.read(sink),
            emit,
        ),
        Some(build_side) => join_spilled(task, (lefts, build_side), skewed_runs, join_type, &mut emit),
    }
}

/// Builds a hash index of `rights`, and probes it with each left pair. Calls `emit` as [`hash_join`] does.
#[inline]
fn build_and_probe<K: Key, L: Data, R>(
    task: &TaskContext,
    rights: &[(K, R)],
    join_type: JoinType,
    read_lefts: impl FnOnce(Sink<(K, L)>) -> OperatorResult,
    mut emit: impl FnMut(&K, &L, Option<&R>) -> OperatorResult,
) -> OperatorResult {
    const END_OF_CHAIN: usize = usize::MAX;
    // `first_indices` maps a key to its first index in `rights`. `next_indices` links the rows with equal keys.
    let (mut first_indices, mut next_indices) =
        (OrderedHashTable::<&K, usize>::with_capacity(rights.len()), vec![END_OF_CHAIN; rights.len()]);
    for (batch, start) in rights.chunks(MAX_BATCH_SIZE).zip((0..rights.len()).step_by(MAX_BATCH_SIZE)).rev() {
        let probes = first_indices.hash_batch(batch.iter().map(|(key, _)| key));
        for (index, (key, _)) in batch.iter().enumerate().rev() {
            match first_indices.find(probes[index], key) {
                Ok(first) => next_indices[start + index] = std::mem::replace(first, start + index),
                Err(vacant_entry) => first_indices.insert(vacant_entry, key, start + index),
            }
        }
    }
    read_lefts(&mut |batch| {
        let probes = first_indices.hash_batch(batch.iter().map(|(key, _)| key));
        for ((key, left), probe) in batch.iter().zip(&probes) {
            match first_indices.find(*probe, key) {
                Ok(&mut mut next) if join_type != JoinType::LeftAnti => {
                    while let Some((_, right)) = rights.get(next) {
                        next = next_indices[next];
                        emit(key, left, Some(right))?;
                    }
                }
                Err(_) if join_type != JoinType::Inner => emit(key, left, None)?,
                _ => {}
            }
        }
        Ok(task.check_preemption()?)
    })
}

type EmitFunction<'a, K, V, W> = &'a mut dyn FnMut(&K, &V, Option<&W>) -> OperatorResult;

#[cold]
fn join_spilled<'a, K: Key, V: Data, W: Data>(
    task: &'a TaskContext,
    (all_lefts, rights): (&JoinInput<(K, V)>, BuildSide<'a, K, W>),
    mut skewed_runs: Vec<Option<SpillRun<'a, W>>>,
    join_type: JoinType,
    emit: EmitFunction<K, V, W>,
) -> OperatorResult {
    let (buffer, spill) = rights.finish(&mut skewed_runs)?;
    let mut emit_matches =
        |skewed_runs: &[Option<SpillRun<W>>], key: &K, left: &V, right: Option<&BuildValue<W>>| match right {
            None => emit(key, left, None),
            Some(BuildValue::One(right)) => emit(key, left, Some(right)),
            Some(BuildValue::Skewed(run_index)) => {
                let values =
                    skewed_runs[*run_index].as_ref().expect("a skewed key's run is finished before its row is read");
                values.read(&mut |batch| batch.iter().try_for_each(|right| emit(key, left, Some(right))))
            }
        };
    let Some(rights) = spill else {
        return build_and_probe(
            task,
            &buffer.records,
            join_type,
            |sink| all_lefts.read(sink),
            |key, left, right| emit_matches(&skewed_runs, key, left, right),
        );
    };
    let (mut lefts, mut positions) = (rights.with_same_hasher(task), 0_u64..);
    all_lefts.read(&mut |batch| {
        batch.iter().zip(&mut positions).try_for_each(|((key, left), position)| lefts.push(key, &(position, left)))
    })?;
    let results = join_spill_partitions(task, (lefts, rights), join_type, &mut skewed_runs, 1)?;
    merge_runs::<_, ByPosition>(task, results, &mut |batch| {
        batch.iter().try_for_each(|(_, (key, left, right))| emit_matches(&skewed_runs, key, left, right.as_ref()))
    })
}

fn join_spill_partitions<'a, K: Key, V: Data, W: Data>(
    task: &'a TaskContext,
    (lefts, rights): SpilledInputs<'a, K, V, W>,
    join_type: JoinType,
    skewed_runs: &mut Vec<Option<SpillRun<'a, W>>>,
    spill_depth: u32,
) -> OperatorResult<Vec<SpillRun<'a, JoinedRow<K, V, W>>>> {
    let run_pairs =
        lefts.finish()?.into_iter().zip(rights.finish()?).filter(|(lefts, _)| lefts.block_writer.count_streams() > 0);
    let join_runs = |(lefts, rights): (SpillRun<_>, SpillRun<(K, BuildValue<W>)>)| {
        let mut build_side = BuildSide::new(task, spill_depth);
        rights.read(&mut |batch| {
            batch.iter().try_for_each(|(key, right)| build_side.push(key, right.as_ref(), skewed_runs))
        })?;
        let (buffer, spill) = build_side.finish(skewed_runs)?;
        if let Some(rights) = spill {
            let mut spilled_lefts = rights.with_same_hasher(task);
            lefts.read(&mut |batch| batch.iter().try_for_each(|(key, left)| spilled_lefts.push(key, left)))?;
            return merge_into_run::<_, ByPosition>(
                task,
                join_spill_partitions(task, (spilled_lefts, rights), join_type, skewed_runs, spill_depth + 1)?,
            );
        }
        let mut result = SpillRun::new(task);
        let emit = |key: &K, (position, left): &(u64, V), right: Option<&BuildValue<W>>| {
            result.push(*position, &(position, (key, left, right)))
        };
        build_and_probe(task, &buffer.records, join_type, |sink| lefts.read(sink), emit)?;
        result.finish()
    };
    run_pairs.map(join_runs).collect()
}

impl<W> BuildValue<W> {
    fn as_ref(&self) -> BuildValue<&W> {
        match self {
            Self::One(value) => BuildValue::One(value),
            Self::Skewed(run_index) => BuildValue::Skewed(*run_index),
        }
    }
}

type BuildRows<'a, K, W> = (RecordBuffer<(K, BuildValue<W>)>, Option<HashPartitionedSpill<'a, K, BuildValue<W>>>);

/// Collects a build side that may not fit in memory. In the end, its rows are either all buffered or all
/// hash-partitioned to disk.
struct BuildSide<'a, K, W> {
    task: &'a TaskContext<'a>,
    spill_depth: u32,
    buffer: RecordBuffer<(K, BuildValue<W>)>,
    spill: Option<HashPartitionedSpill<'a, K, BuildValue<W>>>,
    /// For each skewed key, the index that its run will have when it is finished, and the run.
    skewed_keys: OrderedHashTable<K, (usize, SpillRun<'a, W>)>,
}

impl<'a, K: Key, W: Data> BuildSide<'a, K, W> {
    fn new(task: &'a TaskContext, spill_depth: u32) -> Self {
        Self {
            task,
            spill_depth,
            buffer: RecordBuffer::new(task, INDEX_BYTES),
            spill: None,
            skewed_keys: OrderedHashTable::new(),
        }
    }

    #[inline]
    fn push(&mut self, key: &K, row: BuildValue<&W>, skewed_runs: &mut Vec<Option<SpillRun<'a, W>>>) -> OperatorResult {
        if let BuildValue::One(value) = row
            && self.skewed_keys.len() > 0
            && let Ok((_, run)) = self.skewed_keys.find(self.skewed_keys.hash_key(key), key)
        {
            return run.push(0, value);
        }
        if let Some(spill) = &mut self.spill {
            return spill.push(key, &row);
        }
        let row = match row {
            BuildValue::One(value) => BuildValue::One(value.clone()),
            BuildValue::Skewed(run_index) => BuildValue::Skewed(run_index),
        };
        self.buffer.push_record((key.clone(), row));
        if self.buffer.try_reserve().is_ok() { Ok(()) } else { self.spill_build_side(skewed_runs) }
    }

    /// Spills the values of the skewed keys. If that frees less than half of the buffer, spills all other rows too.
    #[cold]
    fn spill_build_side(&mut self, skewed_runs: &mut Vec<Option<SpillRun<'a, W>>>) -> OperatorResult {
        if self.spill_depth == MAX_SPILL_DEPTH {
            return self.buffer.reserve_unspillable(|| {
                (
                    "the right side of this join".into(),
                    "implement Hash for the key type so that distinct keys have different hashes",
                )
            });
        }
        let (total_bytes, mut rows) = (self.buffer.get_size_bytes(), self.buffer.take_records());
        let mut sizes = OrderedHashTable::<&K, u64>::new();
        for row @ (key, _) in rows.iter().filter(|(_, row)| matches!(row, BuildValue::One(_))) {
            let bytes = size_of_val(row) as u64 + size_estimator::estimate_heap_size(row);
            match sizes.find(sizes.hash_key(key), key) {
                Ok(sum) => *sum += bytes,
                Err(vacant_entry) => sizes.insert(vacant_entry, key, bytes),
            }
        }
        let is_skewed = |(_, bytes): &(&K, u64)| bytes * SKEW_DIVISOR >= total_bytes;
        let skewed_keys = Vec::from_iter(
            sizes
                .drain()
                .filter(is_skewed)
                .take(MAX_SKEWED_KEYS - self.skewed_keys.len())
                .map(|(key, bytes)| (key.clone(), bytes)),
        );
        if skewed_keys.iter().map(|(_, bytes)| bytes).sum::<u64>() < total_bytes / 2 {
            self.spill = Some(HashPartitionedSpill::new(self.task));
        }
        for (key, _) in skewed_keys {
            let vacant_entry = self
                .skewed_keys
                .find(self.skewed_keys.hash_key(&key), &key)
                .err()
                .expect("a skewed key has no buffered values");
            self.skewed_keys.insert(vacant_entry, key.clone(), (skewed_runs.len(), SpillRun::new(self.task)));
            rows.push((key, BuildValue::Skewed(skewed_runs.len())));
            skewed_runs.push(None);
        }
        for (key, row) in rows {
            match (&row, self.skewed_keys.find(self.skewed_keys.hash_key(&key), &key), &mut self.spill) {
                (BuildValue::One(value), Ok((_, run)), _) => run.push(0, value)?,
                (_, _, Some(spill)) => spill.push(&key, &row)?,
                (_, _, None) => self.buffer.push_record((key, row)),
            }
        }
        if self.spill.is_some() {
            self.buffer.clear();
        }
        Ok(())
    }

    fn finish(self, skewed_runs: &mut [Option<SpillRun<'a, W>>]) -> OperatorResult<BuildRows<'a, K, W>> {
        for (_, (run_index, run)) in self.skewed_keys.into_entries() {
            skewed_runs[run_index] = Some(run.finish()?);
        }
        Ok((self.buffer, self.spill))
    }
}
