use std::path::{Path, PathBuf};
use std::{fmt, io, num};

/// The result type of every action.
///
/// ```
/// # let sc = firesteel::Context::local(2);
/// fn count_words(lines: &firesteel::Rdd<String>) -> firesteel::Result<usize> {
///     lines.map(|line| line.split(' ').count()).sum()
/// }
/// assert_eq!(count_words(&sc.parallelize(["flint and steel".to_string()]))?, 3);
/// # Ok::<(), firesteel::Error>(())
/// ```
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The error of an action or of the app.
///
/// ```
/// # let sc = firesteel::Context::local(2);
/// let failed = sc.text_file("/no/such/file").count();
/// assert!(matches!(failed, Err(firesteel::Error::Path { .. })));
/// # Ok::<(), firesteel::Error>(())
/// ```
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A task failed permanently, which failed its job.
    #[error("{}", firesteel_scheduler::format_task_error(*stage, step, *partition, cause))]
    Task {
        /// The stage id. The app's first stage is 0.
        stage: u64,
        /// The operation that failed, and the line that called it.
        step: String,
        /// The partition that the task was computing.
        partition: usize,
        /// The cause, for example the location and message of a panic.
        cause: String,
    },
    /// Like [`Task`](Self::Task), for an error from [`TaskError::with_payload`](crate::TaskError::with_payload).
    #[error("{}", firesteel_scheduler::format_task_error(*stage, step, *partition, cause))]
    #[non_exhaustive]
    TaskWithPayload {
        /// The stage id.
        stage: u64,
        /// The operation that failed, and the line that called it.
        step: String,
        /// The partition that the task was computing.
        partition: usize,
        /// The error's message.
        cause: String,
        /// The kind of the last attempt's error.
        kind: String,
        /// The payload of the last attempt's error.
        payload: Vec<u8>,
    },
    /// An input or output path cannot be used.
    #[error("{}: {problem}", path.display())]
    Path {
        /// The path or pattern.
        path: PathBuf,
        /// The reason why the path cannot be used.
        problem: String,
    },
    /// An operation received an invalid argument or input.
    #[error("{step}: {problem}")]
    Usage {
        /// The operation, and the line that called it.
        step: String,
        /// The reason why the call is invalid.
        problem: String,
    },
    /// The job was cancelled.
    #[error("the job was cancelled")]
    Cancelled,
    /// The cluster cannot be reached, or cannot run the app.
    #[error("{0}")]
    Cluster(String),
    /// An error from the app's own code, so that `?` works inside [`run`](crate::run).
    #[error(transparent)]
    Other(#[from] Box<dyn std::error::Error + Send + Sync>),
}

impl Error {
    /// Wraps any error or message: `.map_err(firesteel::Error::other)?`.
    ///
    /// ```
    /// let error = "maybe".parse::<bool>().map_err(firesteel::Error::other).unwrap_err();
    /// assert!(error.to_string().contains("`true` or `false`"));
    /// ```
    pub fn other(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self::Other(error.into())
    }

    pub(crate) fn path(path: &Path, reason: impl fmt::Display) -> Self {
        Self::Path { path: path.into(), problem: reason.to_string() }
    }
}

/// Delegates to `Display`, because a `main` that returns an error prints its `Debug` form.
impl fmt::Debug for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, formatter)
    }
}

#[doc(hidden)]
impl From<firesteel_scheduler::Error> for Error {
    fn from(error: firesteel_scheduler::Error) -> Self {
        use firesteel_scheduler::Error as SchedulerError;
        match error {
            SchedulerError::Task { stage, step, partition, cause, detail: None } => {
                Self::Task { stage, step, partition, cause }
            }
            SchedulerError::Task { stage, step, partition, cause, detail: Some(detail) } => Self::TaskWithPayload {
                stage,
                step,
                partition,
                cause,
                kind: detail.kind,
                payload: detail.payload.into(),
            },
            SchedulerError::Cancelled => Self::Cancelled,
            SchedulerError::Cluster(message) => Self::Cluster(message),
            SchedulerError::Io(error) => Self::other(error),
        }
    }
}

macro_rules! impl_from_error {
    ($($source:ty),*) => {$(
        impl From<$source> for Error {
            fn from(error: $source) -> Self {
                Self::other(error)
            }
        }
    )*};
}

impl_from_error!(
    firesteel_protocol::config::ConfigError,
    io::Error,
    num::ParseIntError,
    num::ParseFloatError,
    String,
    &str
);

/// Formats `key` as truncated JSON for an error message. Keys implement `Serialize`, but not necessarily `Debug`.
pub(crate) fn format_key(key: &impl serde::Serialize) -> String {
    const MAX_CHARS: usize = 200;
    serde_json::to_string(key).unwrap_or_else(|_| "(unprintable)".into()).chars().take(MAX_CHARS).collect()
}
