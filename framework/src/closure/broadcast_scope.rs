//! Passes broadcasts to and from the serde code of an operator, whose encoding contains only their ids.

use firesteel_executor::messages::BroadcastId;
use firesteel_scheduler::BroadcastBlock;
use std::{cell::RefCell, sync::Arc};

thread_local! {
    /// The broadcasts of the operator that is being serialized or deserialized. Serde has no other way to pass context.
    static BROADCAST_SCOPE: RefCell<Option<Vec<Arc<BroadcastBlock>>>> = const { RefCell::new(None) };
}

/// Runs `operation` with `broadcasts` in scope. Returns its result, and `broadcasts` plus those that it serialized.
pub(super) fn with_broadcast_scope<R>(
    broadcasts: Vec<Arc<BroadcastBlock>>,
    operation: impl FnOnce() -> R,
) -> (R, Vec<Arc<BroadcastBlock>>) {
    BROADCAST_SCOPE.set(Some(broadcasts));
    let result = operation();
    (result, BROADCAST_SCOPE.take().unwrap_or_default())
}

/// Adds `block` to the broadcasts of the operator that is being serialized. Returns `None` if there is no such
/// operator.
pub(crate) fn add_to_scope(block: &Arc<BroadcastBlock>) -> Option<()> {
    BROADCAST_SCOPE.with_borrow_mut(|scope| scope.as_mut().map(|blocks| blocks.push(block.clone())))
}

/// Returns block `id` from the broadcasts of the operator that is being deserialized.
pub(crate) fn find_in_scope(id: BroadcastId) -> Option<Arc<BroadcastBlock>> {
    BROADCAST_SCOPE.with_borrow(|scope| scope.iter().flatten().find(|block| block.id == id).cloned())
}
