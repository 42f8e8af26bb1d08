//! The executor: task threads, block manager and shuffle. Tasks are opaque, behind the [`Stage`] trait.
//!
//! [`Executor`] does no I/O with the driver, so local mode runs the same executor that [`backend`] runs in a cluster.
//!
//! Each module in this table imports only modules above it:
//!
//! | Module | Job |
//! |---|---|
//! | [`codec`], [`messages`], `cancellation` | The binary encoding, the driver's protocol, and the flag that stops a task |
//! | `loaded_object` | The offsets of functions in the executable and its libraries |
//! | `record` | The [`Record`] trait, and the size and checksum of serde types |
//! | `storage` | The block manager |
//! | `memory` | Memory limits, tasks' reservations, and the monitor of the process's size |
//! | `network` | Authenticated connections, and block transfers over them |
//! | `env` | The state that all tasks share |
//! | `shuffle` | Writing map outputs, and reading blocks in order |
//! | `task` | Task threads, and a task's view of the executor |
//! | [`backend`] | The executor process, its program and its leases |

pub mod backend;
mod cancellation;
pub mod codec;
mod env;
mod loaded_object;
mod memory;
pub mod messages;
mod network;
mod record;
mod shuffle;
mod storage;
mod task;

pub use backend::leases;
pub use cancellation::{catch_cancellation, unwind_if_cancelled};
pub use loaded_object::LoadedObject;
pub use memory::{MemoryError, MemoryLimits, MemoryReservation, TaskMemoryManager, release_memory_with};
pub use messages::StorageLevel;
pub use network::connection;
pub use record::{Fingerprint, Record, size_estimator};
pub use shuffle::{BlockFetchIterator, ShuffleWriter};
pub use storage::{BlockWriter, BroadcastValue, CHUNK_BYTES, CachedBlock};
pub use task::{
    BlockVersion, CachedPartition, Executor, Stage, StageLoader, TaskContext, TaskEvent, TaskHookGuard,
    get_current_rdd_id, panics, report_io_retry, set_current_rdd_id,
};

/// Writes to the executor's log. Unlike `eprintln!`, it does not panic if the write fails, as it may on a full disk.
fn log_message(message: impl std::fmt::Display) {
    let _ = std::io::Write::write_fmt(&mut std::io::stderr(), format_args!("executor: {message}\n"));
}
