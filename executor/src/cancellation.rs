//! Stopping a cancelled task between two calls of a closure.
//!
//! A loop over records calls [`unwind_if_cancelled`] before each call. Unwinding, unlike an early return, leaves the
//! loop with one exit, so the check costs only a load.

use parking_lot::Mutex;
use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicBool, Ordering};

static NEVER_CANCELLED: AtomicBool = AtomicBool::new(false);
/// The flags of threads that have exited, for reuse. A flag is `'static` so that reading it needs no reference count.
static UNUSED_FLAGS: Mutex<Vec<&'static AtomicBool>> = Mutex::new(Vec::new());

thread_local! {
    static CURRENT_FLAG: Cell<&'static AtomicBool> = const { Cell::new(&NEVER_CANCELLED) };
}

/// The payload with which a cancelled task unwinds.
struct TaskCancelled;

/// Whether the task of one thread has been cancelled. It must outlive that thread's last task.
pub(crate) struct CancellationFlag(&'static AtomicBool);

impl CancellationFlag {
    pub fn for_current_thread() -> Self {
        let flag = UNUSED_FLAGS.lock().pop().unwrap_or_else(|| Box::leak(Box::default()));
        flag.store(false, Ordering::Relaxed);
        CURRENT_FLAG.set(flag);
        Self(flag)
    }

    pub fn set(&self) {
        self.0.store(true, Ordering::SeqCst);
    }

    pub fn is_set(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}

impl Drop for CancellationFlag {
    fn drop(&mut self) {
        UNUSED_FLAGS.lock().push(self.0);
    }
}

/// Unwinds if this thread runs a task that has been cancelled. Under `panic = "abort"` it does nothing.
#[inline(always)]
pub fn unwind_if_cancelled() {
    if cfg!(panic = "unwind") && CURRENT_FLAG.get().load(Ordering::Relaxed) {
        unwind();
    }
}

#[cold]
#[inline(never)]
fn unwind() -> ! {
    panic::resume_unwind(Box::new(TaskCancelled))
}

/// Runs `work`, and returns `None` if [`unwind_if_cancelled`] ended it.
///
/// Engine code that is called from a user's closure must use this function, because unwinding through the closure would
/// poison the locks that it holds.
#[inline]
pub fn catch_cancellation<T>(work: impl FnOnce() -> T) -> Option<T> {
    match panic::catch_unwind(AssertUnwindSafe(work)) {
        Ok(result) => Some(result),
        Err(payload) if payload.is::<TaskCancelled>() => None,
        Err(payload) => panic::resume_unwind(payload),
    }
}
