//! The threads that run tasks, and what a running task can do.

mod context;
mod hooks;
mod io_retries;
pub mod panics;
mod pool;
mod replication;
mod slot;
mod worker;

pub use context::{BlockVersion, CachedPartition, TaskContext};
pub use hooks::{TaskEvent, TaskHookGuard};
pub use io_retries::report_io_retry;
pub use pool::{Executor, StageLoader};
pub use worker::{Stage, get_current_rdd_id, set_current_rdd_id};
