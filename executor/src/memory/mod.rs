//! The division of an executor's memory between tasks and blocks.

mod limits;
mod monitor;
mod task_memory;

pub use limits::MemoryLimits;
pub(crate) use limits::STORAGE_FRACTION;
pub use monitor::release_memory_with;
pub(crate) use monitor::{MemoryMonitor, shrink_memory};
pub use task_memory::{MemoryError, MemoryReservation, TaskMemoryManager};
