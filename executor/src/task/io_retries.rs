//! Reports to the driver that a task is retrying an I/O operation, so that the task is not taken for a straggler.

use crate::env::Reporter;
use crate::messages::{FromExecutor, TaskId};
use std::cell::Cell;

thread_local! {
    /// The task that this thread runs, until it has reported a retry.
    static UNREPORTED_TASK: Cell<Option<(TaskId, Reporter)>> = const { Cell::new(None) };
}

/// Sets the task for which [`report_io_retry`] reports on this thread.
pub(crate) fn set_current_task(task: Option<(TaskId, Reporter)>) {
    UNREPORTED_TASK.set(task);
}

/// Sends [`FromExecutor::RetryingIo`], at most once for each task. Does nothing on a thread that runs no task.
pub fn report_io_retry() {
    if let Some((task_id, report)) = UNREPORTED_TASK.take() {
        report(FromExecutor::RetryingIo(task_id));
    }
}
