//! The counter that numbers the objects of a lineage.

use std::sync::atomic::{AtomicU64, Ordering};

/// Returns a new id for an RDD, shuffle, broadcast or accumulator. All contexts share the counter, so ids are unique in
/// the process.
pub fn allocate_id() -> u64 {
    static NEXT_ID: AtomicU64 = AtomicU64::new(0);
    NEXT_ID.fetch_add(1, Ordering::Relaxed)
}
