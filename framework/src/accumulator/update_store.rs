//! The driver's store of the updates that tasks have made to one accumulator.
//!
//! An operator's updates are stored per partition while the operator is open, which means that it can still run. Once
//! it is closed, they are merged into one value. The total is cached. So neither the time for a job nor the memory
//! grows with the number of earlier jobs.

use super::Accumulate;
use firesteel_executor::codec;
use firesteel_executor::messages::{AccumulatorUpdate, BlockId, RddId, TaskId};
use firesteel_scheduler::accumulators::ErasedUpdateStore;
use std::collections::BTreeMap;
use std::ops::Bound;

#[derive(Default)]
pub(super) struct UpdateStore<T> {
    operators: BTreeMap<RddId, OperatorUpdates<T>>,
    /// An operator id, and the sum of `operators` up to and including that id.
    cached_total: Option<(RddId, T)>,
}

enum OperatorUpdates<T> {
    /// For each partition, its update and the attempt that sent it.
    Open(BTreeMap<usize, (AccumulatorUpdate, TaskId)>),
    /// The sum of this operator and of the closed operators that directly follow it.
    Closed(T),
}

impl<T: Accumulate> OperatorUpdates<T> {
    fn compute_sum(&self) -> T {
        let updates = match self {
            Self::Open(updates) => updates,
            Self::Closed(sum) => return sum.clone(),
        };
        let mut sum = T::default();
        for (update, _) in updates.values() {
            sum.merge(codec::decode(&update.value).expect("an accumulator's type deserializes"));
        }
        sum
    }
}

impl<T: Accumulate> UpdateStore<T> {
    /// Returns the sum of all operators in the order of their ids, or `None` if no task has added anything.
    pub fn compute_total(&mut self) -> Option<&T> {
        let last_operator_id = *self.operators.last_key_value()?.0;
        Some(self.extend_total(last_operator_id))
    }

    /// Extends the cached total to include at least the operators up to and including `end_id`, and returns it.
    fn extend_total(&mut self, end_id: RddId) -> &T {
        let (last_summed_id, mut total) = self
            .cached_total
            .take()
            .map_or_else(|| (None, T::default()), |(operator_id, total)| (Some(operator_id), total));
        let remaining_operators =
            self.operators.range((last_summed_id.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded));
        for (_, updates) in remaining_operators.take_while(|(operator_id, _)| **operator_id <= end_id) {
            total.merge(updates.compute_sum());
        }
        &self.cached_total.insert((last_summed_id.map_or(end_id, |last_summed_id| last_summed_id.max(end_id)), total)).1
    }

    fn invalidate_total(&mut self, changed_operator_id: RddId) {
        self.cached_total.take_if(|(last_operator_id, _)| changed_operator_id <= *last_operator_id);
    }

    fn take_closed_sum(&mut self, operator_id: RddId) -> Option<T> {
        let is_closed = |_: &RddId, updates: &mut OperatorUpdates<T>| matches!(updates, OperatorUpdates::Closed(_));
        match self.operators.extract_if(operator_id..=operator_id, is_closed).next()? {
            (_, OperatorUpdates::Closed(sum)) => Some(sum),
            (_, OperatorUpdates::Open(_)) => None,
        }
    }
}

impl<T: Accumulate> ErasedUpdateStore for UpdateStore<T> {
    fn insert_update(&mut self, update: AccumulatorUpdate, task: TaskId) {
        let BlockId(operator_id, partition) = update.origin;
        if let OperatorUpdates::Open(updates) =
            self.operators.entry(operator_id).or_insert_with(|| OperatorUpdates::Open(BTreeMap::new()))
            && updates.get(&partition).is_none_or(|(existing_update, _)| !existing_update.is_complete)
        {
            updates.insert(partition, (update, task));
            self.invalidate_total(operator_id);
        }
    }

    fn remove_update(&mut self, BlockId(operator_id, partition): BlockId, task: TaskId) {
        if let Some(OperatorUpdates::Open(updates)) = self.operators.get_mut(&operator_id)
            && updates.get(&partition).is_some_and(|(_, sender)| *sender != task)
        {
            updates.remove(&partition);
            self.invalidate_total(operator_id);
        }
    }

    fn compact_operator(&mut self, operator_id: RddId) {
        // The cached total must first include every entry that is merged here, so that no merged entry is only partly
        // included in it.
        let next_entry = self.operators.range((Bound::Excluded(operator_id), Bound::Unbounded)).next();
        let next_closed_id =
            next_entry.filter(|(_, updates)| matches!(updates, OperatorUpdates::Closed(_))).map(|(id, _)| *id);
        self.extend_total(next_closed_id.unwrap_or(operator_id));
        let Some(updates) = self.operators.remove(&operator_id) else { return };
        let mut first_id = operator_id;
        let mut sum = updates.compute_sum();
        if let Some(previous_id) = self.operators.range(..operator_id).next_back().map(|(id, _)| *id)
            && let Some(mut previous_sum) = self.take_closed_sum(previous_id)
        {
            previous_sum.merge(sum);
            (first_id, sum) = (previous_id, previous_sum);
        }
        if let Some(next_sum) = next_closed_id.and_then(|next_id| self.take_closed_sum(next_id)) {
            sum.merge(next_sum);
        }
        self.operators.insert(first_id, OperatorUpdates::Closed(sum));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use firesteel_executor::messages::AccumulatorId;

    fn add_update(store: &mut UpdateStore<Vec<u64>>, operator_id: u64, partition: usize, task: u64, item: u64) {
        let value = codec::encode(&vec![item]).unwrap().into();
        let origin = BlockId(RddId(operator_id), partition);
        store.insert_update(
            AccumulatorUpdate { accumulator: AccumulatorId(0), origin, is_complete: true, value },
            TaskId(task),
        );
    }

    #[test]
    fn closed_operators_are_merged_in_order() {
        let mut store = UpdateStore::default();
        add_update(&mut store, 0, 1, 0, 1);
        for operator_id in 1..1000 {
            add_update(&mut store, operator_id, 1, 0, 2 * operator_id + 1);
            add_update(&mut store, operator_id, 0, 0, 2 * operator_id);
            store.compact_operator(RddId(operator_id));
            assert_eq!(store.operators.len(), 2, "operator 0 is open, and all others are merged");
        }
        assert_eq!(store.compute_total(), Some(&Vec::from_iter(1..2000)));
        add_update(&mut store, 0, 0, 0, 0);
        assert_eq!(store.compute_total(), Some(&Vec::from_iter(0..2000)));
    }

    #[test]
    fn updates_of_dropped_shuffles_are_compacted() -> crate::Result<()> {
        let sc = crate::Context::local(1);
        let counter = sc.accumulator::<u64>();
        let count_entries = || counter.0.driver_state.as_ref().unwrap().task_updates.lock().operators.len();
        let mut reduced_rdds = Vec::new();
        for _ in 0..100 {
            // With one input partition, only the map-side combiner calls the closure.
            let pairs = sc.parallelize_into([(0, 1), (0, 2)], 1);
            let reduced = pairs.reduce_by_key(crate::capture!([counter] move |a, b| (counter.add(1), a + b).1));
            reduced.count()?;
            reduced_rdds.push(reduced);
        }
        assert!(count_entries() > 50, "{} entries for 100 live shuffles", count_entries());
        drop(reduced_rdds);
        sc.parallelize([0]).count()?;
        assert!(count_entries() < 10, "{} entries after the shuffles were dropped", count_entries());
        Ok(())
    }

    #[test]
    fn recomputed_partition_replaces_only_updates_of_other_attempts() {
        let mut store = UpdateStore::default();
        add_update(&mut store, 0, 0, 1, 10);
        add_update(&mut store, 0, 0, 2, 20);
        store.remove_update(BlockId(RddId(0), 0), TaskId(1));
        assert_eq!(store.compute_total(), Some(&vec![10]));
        store.remove_update(BlockId(RddId(0), 0), TaskId(2));
        add_update(&mut store, 0, 0, 2, 20);
        assert_eq!(store.compute_total(), Some(&vec![20]));
    }
}
