//! A stable k-way merge of sorted runs. Among equal records, those of an earlier run come first.

use super::run::SpillRun;
use crate::Data;
use crate::batch::{Batch, MAX_BATCH_SIZE, OperatorResult, Sink};
use firesteel_executor::TaskContext;
use firesteel_executor::codec::Decoder;
use std::cmp::Ordering;

/// The maximum number of runs in one merge pass. More runs are merged in several passes.
const FAN_IN: usize = 128;

/// The order of the records in sorted runs.
pub(super) trait RunOrder<T> {
    /// Whether the rank alone determines the order. If so, a chunk is loaded only when its first record is next.
    const IS_ORDERED_BY_RANK: bool;

    fn get_rank(record: &T) -> u64;

    /// Compares two records of equal rank.
    fn compare(_: &T, _: &T) -> Ordering {
        Ordering::Equal
    }
}

/// Orders records by their input position, which is their first field.
pub(super) struct ByPosition;

impl<T> RunOrder<(u64, T)> for ByPosition {
    const IS_ORDERED_BY_RANK: bool = true;

    fn get_rank((position, _): &(u64, T)) -> u64 {
        *position
    }
}

struct RunCursor<'a, T> {
    run: SpillRun<'a, T>,
    /// The run's index among the runs being merged.
    run_index: usize,
    next_chunk: usize,
    loaded_records: std::vec::IntoIter<T>,
}

impl<T: Data> RunCursor<'_, T> {
    fn load_chunk(&mut self) -> OperatorResult {
        let (chunk, mut records) = (self.run.block_writer.read_stream(self.next_chunk)?, Vec::new());
        let mut decoder = Decoder::new(&chunk);
        while !decoder.is_empty() {
            records.push(decoder.decode_next()?);
        }
        (self.loaded_records, self.next_chunk) = (records.into_iter(), self.next_chunk + 1);
        Ok(())
    }

    /// Returns the rank of the run's next record, or `None` at the end of the run.
    #[inline]
    fn peek_rank<O: RunOrder<T>>(&mut self) -> OperatorResult<Option<u64>> {
        if self.loaded_records.len() == 0 && !O::IS_ORDERED_BY_RANK && self.next_chunk < self.run.chunk_ranks.len() {
            self.load_chunk()?;
        }
        Ok(self
            .loaded_records
            .as_slice()
            .first()
            .map(O::get_rank)
            .or_else(|| self.run.chunk_ranks.get(self.next_chunk).copied()))
    }
}

/// Merges `runs` into one.
pub(super) fn merge_into_run<'a, T: Data, O: RunOrder<T>>(
    task: &'a TaskContext,
    runs: Vec<SpillRun<'a, T>>,
) -> OperatorResult<SpillRun<'a, T>> {
    let mut merged = SpillRun::new(task);
    merge_runs::<T, O>(task, runs, &mut |batch| {
        batch.iter().try_for_each(|record| merged.push(O::get_rank(record), record))
    })?;
    merged.finish()
}

pub(super) fn merge_runs<'a, T: Data, O: RunOrder<T>>(
    task: &'a TaskContext,
    mut runs: Vec<SpillRun<'a, T>>,
    sink: Sink<T>,
) -> OperatorResult {
    while runs.len() > FAN_IN {
        let mut remaining_runs = runs.into_iter();
        let groups =
            std::iter::from_fn(|| (remaining_runs.len() > 0).then(|| remaining_runs.by_ref().take(FAN_IN).collect()));
        runs = groups.map(|group| merge_into_run::<T, O>(task, group)).collect::<OperatorResult<_>>()?;
    }
    let cursor = |(run_index, run)| RunCursor { run, run_index, next_chunk: 0, loaded_records: Default::default() };
    let mut cursors = Vec::from_iter(runs.into_iter().enumerate().map(cursor));
    // A min-heap of ranks and run indices. `BinaryHeap` could not access the cursors' records to break a tie.
    let mut heap = Vec::new();
    for cursor in &mut cursors {
        heap.extend(cursor.peek_rank::<O>()?.map(|rank| (rank, cursor.run_index)));
    }
    (0..heap.len()).rev().for_each(|index| sift_down::<T, O>(&mut heap, index, &cursors));

    let mut batch = Vec::new();
    while let Some(&(_, run_index)) = heap.first() {
        let cursor = &mut cursors[run_index];
        if cursor.loaded_records.len() == 0 {
            cursor.load_chunk()?;
        }
        batch.extend(cursor.loaded_records.next());
        // Ending a batch at the end of each chunk also bounds the batch's size in bytes.
        if batch.len() == MAX_BATCH_SIZE || cursor.loaded_records.len() == 0 {
            task.check_preemption()?;
            sink(Batch::Owned(&mut batch))?;
            batch.clear();
        }
        match cursor.peek_rank::<O>()? {
            Some(rank) => heap[0].0 = rank,
            None => drop(heap.swap_remove(0)),
        }
        sift_down::<T, O>(&mut heap, 0, &cursors);
    }
    Ok(())
}

#[inline]
fn sift_down<T, O: RunOrder<T>>(heap: &mut [(u64, usize)], mut index: usize, cursors: &[RunCursor<T>]) {
    let is_less = |(a_rank, a): (u64, usize), (b_rank, b): (u64, usize)| {
        if a_rank != b_rank {
            return a_rank < b_rank;
        }
        let heads = cursors[a].loaded_records.as_slice().first().zip(cursors[b].loaded_records.as_slice().first());
        heads.map_or(Ordering::Equal, |(a, b)| O::compare(a, b)).then(a.cmp(&b)).is_lt()
    };
    while let Some(&left) = heap.get(2 * index + 1) {
        let child = 2 * index + 1 + usize::from(heap.get(2 * index + 2).is_some_and(|right| is_less(*right, left)));
        if !is_less(heap[child], heap[index]) {
            return;
        }
        heap.swap(index, child);
        index = child;
    }
}
