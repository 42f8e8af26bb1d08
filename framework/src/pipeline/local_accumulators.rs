//! The sums that a task's thread keeps for each accumulator and operator, until the operator has finished.

use crate::batch::OperatorResult;
use firesteel_executor::messages::{AccumulatorId, AccumulatorUpdate, BlockId, RddId};
use firesteel_executor::{TaskContext, codec};
use serde::Serialize;
use std::{any::Any, cell::RefCell};

struct LocalAccumulator {
    accumulator: AccumulatorId,
    operator_id: RddId,
    sum: Box<dyn Any>,
    encode: fn(&dyn Any) -> Result<Vec<u8>, codec::Error>,
}

thread_local! {
    static LOCAL_ACCUMULATORS: RefCell<Vec<LocalAccumulator>> = const { RefCell::new(Vec::new()) };
}

/// Discards the local sums that a failed task left on this thread.
pub(super) fn clear_local_accumulators() {
    LOCAL_ACCUMULATORS.with_borrow_mut(Vec::clear);
}

/// Moves this thread's local sums for the operator of `origin` into the updates of `task`. `is_complete` is false if
/// the operator stopped before the end of the partition.
pub(super) fn report_local_accumulators(task: &TaskContext, origin: BlockId, is_complete: bool) -> OperatorResult {
    let finished_accumulators = LOCAL_ACCUMULATORS.with_borrow_mut(|local_accumulators| {
        Vec::from_iter(local_accumulators.extract_if(.., |local_accumulator| local_accumulator.operator_id == origin.0))
    });
    for LocalAccumulator { accumulator, sum, encode, .. } in finished_accumulators {
        task.record_accumulator_update(AccumulatorUpdate {
            accumulator,
            origin,
            is_complete,
            value: encode(&*sum)?.into(),
        });
    }
    Ok(())
}

/// Merges `value` into this thread's sum of `accumulator` for the operator `operator_id`.
#[inline]
pub(crate) fn add_to_local_sum<T: Serialize + 'static>(
    accumulator: AccumulatorId,
    operator_id: RddId,
    value: T,
    merge: impl FnOnce(&mut T, T),
) {
    LOCAL_ACCUMULATORS.with_borrow_mut(|local_accumulators| {
        match local_accumulators.iter_mut().find(|local_accumulator| {
            (local_accumulator.accumulator, local_accumulator.operator_id) == (accumulator, operator_id)
        }) {
            Some(local_accumulator) => {
                merge(local_accumulator.sum.downcast_mut().expect("an accumulator has one type"), value)
            }
            None => {
                let encode =
                    |sum: &dyn Any| codec::encode(sum.downcast_ref::<T>().expect("an accumulator has one type"));
                local_accumulators.push(LocalAccumulator { accumulator, operator_id, sum: Box::new(value), encode });
            }
        }
    });
}
