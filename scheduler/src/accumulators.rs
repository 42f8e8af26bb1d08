//! The driver's registry of accumulators. It routes the updates of tasks to the store of each accumulator, and tracks
//! which operators are open, which means that they can still run.

use firesteel_executor::messages::{AccumulatorId, AccumulatorUpdate, BlockId, RddId, TaskId};
use parking_lot::Mutex;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

/// The accumulator updates of one task attempt.
pub(crate) struct TaskUpdates {
    pub task: TaskId,
    pub updates: Vec<AccumulatorUpdate>,
    /// The operator partitions whose updates from other attempts are outdated.
    pub recomputed: Vec<BlockId>,
}

static ACCUMULATOR_REGISTRY: Mutex<Registry> =
    Mutex::new(Registry { stores: BTreeMap::new(), open_operators: BTreeMap::new(), closed_operators: Vec::new() });

struct Registry {
    stores: BTreeMap<AccumulatorId, Arc<Mutex<dyn ErasedUpdateStore>>>,
    /// The accumulators that each open operator has added to.
    open_operators: BTreeMap<RddId, BTreeSet<AccumulatorId>>,
    /// The operators that cannot run again, until [`compact_closed_operators`] merges their updates.
    closed_operators: Vec<(RddId, BTreeSet<AccumulatorId>)>,
}

/// Routes the updates of accumulator `id` to `store`.
pub fn register_accumulator(id: AccumulatorId, store: Arc<Mutex<dyn ErasedUpdateStore>>) {
    ACCUMULATOR_REGISTRY.lock().stores.insert(id, store);
}

/// Drops the store of accumulator `id`. Its later updates are ignored.
pub fn unregister_accumulator(id: AccumulatorId) {
    ACCUMULATOR_REGISTRY.lock().stores.remove(&id);
}

/// Records the updates of `task`. The first complete update for a partition is kept until the partition is listed in
/// `recomputed`.
pub(crate) fn record_updates(TaskUpdates { task, updates, recomputed }: TaskUpdates) {
    let Registry { stores, open_operators, .. } = &mut *ACCUMULATOR_REGISTRY.lock();
    for origin in recomputed {
        for store in open_operators.get(&origin.0).into_iter().flatten().filter_map(|id| stores.get(id)) {
            store.lock().remove_update(origin, task);
        }
    }
    for update in updates {
        if let Some(store) = stores.get(&update.accumulator) {
            open_operators.entry(update.origin.0).or_default().insert(update.accumulator);
            store.lock().insert_update(update, task);
        }
    }
}

/// Records that operator `operator_id` cannot run again: its job has ended, or its RDD or shuffle has been dropped.
pub(crate) fn close_operator(operator_id: RddId) {
    let mut registry = ACCUMULATOR_REGISTRY.lock();
    if let Some(entry) = registry.open_operators.remove_entry(&operator_id) {
        registry.closed_operators.push(entry);
    }
}

/// Merges the updates of closed operators. This runs the user's `merge`, so it is called on the thread of an action.
pub(crate) fn compact_closed_operators() {
    let closed_operators = std::mem::take(&mut ACCUMULATOR_REGISTRY.lock().closed_operators);
    for (operator_id, accumulators) in closed_operators {
        for id in accumulators {
            let store = ACCUMULATOR_REGISTRY.lock().stores.get(&id).cloned();
            if let Some(store) = store {
                store.lock().compact_operator(operator_id);
            }
        }
    }
}

/// The updates of one accumulator. Only the implementation knows their value type.
pub trait ErasedUpdateStore: Send {
    /// Stores `update`, which `task` sent, unless its partition already has a complete update.
    fn insert_update(&mut self, update: AccumulatorUpdate, task: TaskId);

    /// Removes the update from `origin`, unless `task` sent it.
    fn remove_update(&mut self, origin: BlockId, task: TaskId);

    /// Merges the updates of operator `operator_id`, which cannot run again.
    fn compact_operator(&mut self, operator_id: RddId);
}
