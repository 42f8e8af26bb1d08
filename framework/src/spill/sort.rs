//! A stable external sort. An input that does not fit in memory is spilled as sorted runs, which are then merged.

use super::merge::{RunOrder, merge_runs};
use super::run::SpillRun;
use crate::Data;
use crate::batch::{MAX_BATCH_SIZE, OperatorResult, Sink, emit_selected};
use crate::ordering::Comparator;

use crate::pipeline::{PartitionContext, RecordBuffer};
use firesteel_executor::TaskContext;
use std::{cmp::Ordering, marker::PhantomData};

const TIE_PRESORT_THRESHOLD: usize = 32;

/// A record's sort key prefix and its index in the buffer.
type SortKey = (u64, usize);

struct ComparatorOrder<D>(PhantomData<D>);

impl<T, D: Comparator<T>> RunOrder<T> for ComparatorOrder<D> {
    const IS_ORDERED_BY_RANK: bool = false;

    fn get_rank(record: &T) -> u64 {
        D::prefix(record)
    }

    fn compare(a: &T, b: &T) -> Ordering {
        D::compare(a, b)
    }
}

/// Sorts the partition's only input.
pub(crate) fn sort<T: Data, D: Comparator<T>>(partition: &PartitionContext, sink: Sink<T>) -> OperatorResult {
    let (task, mut runs) = (partition.task, Vec::new());
    let mut buffer = RecordBuffer::<T>::new(task, size_of::<SortKey>());
    partition.read(0, &mut |batch| {
        buffer.push(batch);
        if buffer.try_reserve().is_err() {
            runs.push(write_run::<T, D>(task, &mut buffer)?);
        }
        Ok(())
    })?;
    if !runs.is_empty() {
        runs.push(write_run::<T, D>(task, &mut buffer)?);
        return merge_runs::<_, ComparatorOrder<D>>(task, runs, sink);
    }
    compute_sort_order::<T, D>(&buffer.records).chunks(MAX_BATCH_SIZE).try_for_each(|chunk| {
        task.check_preemption()?;
        emit_selected(chunk.iter().map(|(_, position)| &buffer.records[*position]), |_| true, sink)
    })
}

fn write_run<'a, T: Data, D: Comparator<T>>(
    task: &'a TaskContext,
    buffer: &mut RecordBuffer<T>,
) -> OperatorResult<SpillRun<'a, T>> {
    let mut run = SpillRun::new(task);
    compute_sort_order::<T, D>(&buffer.records)
        .iter()
        .try_for_each(|(prefix, position)| run.push(*prefix, &buffer.records[*position]))?;
    buffer.clear();
    run.finish()
}

/// Returns the sort keys of `records` in stable sorted order. Records are compared only if their prefixes are equal.
fn compute_sort_order<T, D: Comparator<T>>(records: &[T]) -> Vec<SortKey> {
    let mut order: Vec<SortKey> = records.iter().map(D::prefix).zip(0..).collect();
    order.sort_unstable_by_key(|(prefix, _)| *prefix);
    for ties in order.chunk_by_mut(|a, b| a.0 == b.0).filter(|ties| ties.len() > 1) {
        // Restoring the input order lets the next sort finish in one pass if all keys are equal.
        if ties.len() > TIE_PRESORT_THRESHOLD {
            ties.sort_unstable_by_key(|(_, position)| *position);
        }
        ties.sort_unstable_by(|&(_, a), &(_, b)| D::compare(&records[a], &records[b]).then(a.cmp(&b)));
    }
    order
}
