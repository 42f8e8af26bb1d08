//! The encoded value of a broadcast, which the scheduler sends to each executor that runs a stage that uses it.

use crate::allocate_id;
use bytes::Bytes;
use firesteel_executor::BroadcastValue;
use firesteel_executor::messages::{BroadcastId, Failure};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

/// An encoded broadcast value. Dropping the driver's block releases the executors' copies.
pub struct BroadcastBlock {
    /// The id by which operators refer to the broadcast.
    pub id: BroadcastId,
    /// The encoded value.
    pub value: Arc<BroadcastValue>,
    /// `None` on executors, and for a block that is never released.
    driver_state: Option<DriverState>,
}

struct DriverState {
    release: Box<dyn Fn(BroadcastId) + Send + Sync>,
    is_destroyed: AtomicBool,
}

impl BroadcastBlock {
    /// Creates the driver's block. `release` removes the block with the given id from the executors.
    pub(crate) fn new(bytes: Bytes, release: impl Fn(BroadcastId) + Send + Sync + 'static) -> Arc<Self> {
        let driver_state = Some(DriverState { release: Box::new(release), is_destroyed: AtomicBool::new(false) });
        Arc::new(Self { id: BroadcastId(allocate_id()), value: Arc::new(BroadcastValue::new(bytes)), driver_state })
    }

    /// Creates a block that is never released, so executors keep it until they exit.
    pub fn new_permanent(bytes: Bytes) -> Arc<Self> {
        Arc::new(Self {
            id: BroadcastId(allocate_id()),
            value: Arc::new(BroadcastValue::new(bytes)),
            driver_state: None,
        })
    }

    /// Creates an executor's copy of a block. No value has an empty encoding, so empty bytes mark a destroyed
    /// broadcast.
    pub fn from_received(id: BroadcastId, value: Arc<BroadcastValue>) -> Result<Arc<Self>, Failure> {
        if value.bytes().is_empty() {
            return Err(Failure::Fatal(
                "the task uses a broadcast that was destroyed; call unpersist instead of destroy".into(),
            ));
        }
        Ok(Arc::new(Self { id, value, driver_state: None }))
    }

    pub(crate) fn get_bytes_to_send(&self) -> Bytes {
        let is_destroyed =
            self.driver_state.as_ref().is_some_and(|driver_state| driver_state.is_destroyed.load(Ordering::SeqCst));
        if is_destroyed { Bytes::new() } else { self.value.bytes().clone() }
    }

    /// Frees the executors' copies permanently. A later task that uses the value fails.
    pub fn destroy(&self) {
        if let Some(driver_state) = &self.driver_state {
            driver_state.is_destroyed.store(true, Ordering::SeqCst);
        }
        self.release();
    }

    /// Frees the executors' copies. A later stage that uses the value sends it again.
    pub fn release(&self) {
        if let Some(driver_state) = &self.driver_state {
            (driver_state.release)(self.id);
        }
    }
}

impl Drop for BroadcastBlock {
    fn drop(&mut self) {
        self.release();
    }
}
