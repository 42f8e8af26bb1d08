//! Retries operations that fail temporarily, as on a network file system or while a directory is renamed.

use crate::error::{Error, ErrorKind, Result};
use backon::{BlockingRetryable, ExponentialBuilder};
use std::io;
use std::time::{Duration, Instant};

const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_jitter()
    .with_min_delay(Duration::from_millis(20))
    .with_max_delay(Duration::from_millis(500))
    .with_total_delay(Some(Duration::from_secs(5)))
    .without_max_times();
/// Short delays keep [`MISSING_PATH_TIMEOUT`] from being exceeded by much.
const USER_PATH_BACKOFF: ExponentialBuilder = BACKOFF.with_max_delay(Duration::from_millis(100));
/// How long a path that the user gave may be missing. A mistyped path gets its error after this time.
const MISSING_PATH_TIMEOUT: Duration = Duration::from_millis(750);

/// A function that is called before each backoff delay, on the thread that retries. It may unwind to cancel the
/// operation.
pub type RetryHook = &'static (dyn Fn() + Sync);

#[derive(Clone, Copy)]
pub(crate) struct Retrier {
    pub hook: RetryHook,
}

impl Retrier {
    /// Calls `operation` until it succeeds, `should_retry` rejects its error, or the backoff ends.
    pub fn retry_when<T, E>(
        self,
        should_retry: impl FnMut(&E) -> bool,
        operation: impl FnMut() -> Result<T, E>,
    ) -> Result<T, E> {
        operation.retry(BACKOFF).when(should_retry).notify(|_, _| (self.hook)()).call()
    }

    /// Retries `operation` on a path that is known to have existed.
    pub fn retry_io<T>(self, operation: impl FnMut() -> io::Result<T>) -> io::Result<T> {
        self.retry_when(|error| ErrorKind::from_io_error(error).is_retryable(), operation)
    }

    /// Retries `operation` on a path that the user may have mistyped. [`ErrorKind::MissingPath`] is retried only for
    /// [`MISSING_PATH_TIMEOUT`].
    pub fn retry_user_path<T>(self, operation: impl FnMut() -> Result<T>) -> Result<T> {
        let mut missing_since = None;
        let should_retry = |error: &Error| match error.kind {
            ErrorKind::MissingPath => missing_since.get_or_insert_with(Instant::now).elapsed() < MISSING_PATH_TIMEOUT,
            kind => kind.is_retryable(),
        };
        operation.retry(USER_PATH_BACKOFF).when(should_retry).notify(|_, _| (self.hook)()).call()
    }
}
