//! The task information and the error type that are available to closures.

use crate::batch::Interrupt;
use firesteel_executor::messages::{ErrorDetail, Failure, Task};
use firesteel_executor::{get_current_rdd_id, panics};
use std::{backtrace::Backtrace, cell::Cell, fmt};

/// The return type of the closure of a `try_` operation, such as [`Rdd::try_map`](crate::Rdd::try_map).
///
/// ```
/// # let sc = firesteel::Context::local(2);
/// fn parse(text: &str) -> firesteel::TaskResult<u8> {
///     Ok(text.parse()?)
/// }
/// assert!(sc.parallelize(["256".to_string()]).try_map(|text| parse(text)).count().is_err());
/// # Ok::<(), firesteel::Error>(())
/// ```
pub type TaskResult<T = ()> = Result<T, TaskError>;

/// The error of a closure. `?` converts any error or message into it. It fails the task like a panic, and the driver
/// receives its message in [`Error::Task`](crate::Error::Task).
///
/// ```
/// # let sc = firesteel::Context::local(2);
/// fn even(n: &i32) -> firesteel::TaskResult<i32> {
///     if n % 2 == 0 { Ok(*n) } else { Err(format!("{n} is odd").into()) }
/// }
///
/// let error = sc.parallelize([2, 3]).try_map(even).collect().unwrap_err();
/// assert!(error.to_string().contains("3 is odd"));
/// ```
pub struct TaskError(Box<TaskErrorData>);

struct TaskErrorData {
    message: String,
    backtrace: Backtrace,
    detail: Option<Box<ErrorDetail>>,
}

impl TaskError {
    /// Attaches data that the caller of the action can inspect. If this error fails the job, the action returns
    /// [`Error::TaskWithPayload`](crate::Error::TaskWithPayload) with `kind` and `payload`.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// use firesteel::{Error, TaskError};
    ///
    /// let result = sc.parallelize([7_u8]).try_foreach(|id| Err(TaskError::from("no user").with_payload("user", [*id])));
    /// let Err(Error::TaskWithPayload { kind, payload, .. }) = result else { panic!("the job should fail") };
    /// assert_eq!((kind.as_str(), payload), ("user", vec![7]));
    /// ```
    #[must_use]
    pub fn with_payload(mut self, kind: impl Into<String>, payload: impl Into<Vec<u8>>) -> Self {
        self.0.detail = Some(Box::new(ErrorDetail { kind: kind.into(), payload: payload.into().into() }));
        self
    }
}

// This blanket impl prevents `TaskError` from implementing `Display`, so `Debug` prints the message.
impl<E: fmt::Display> From<E> for TaskError {
    #[cold]
    fn from(error: E) -> Self {
        // The alternate format of an `anyhow::Error` includes its causes.
        Self(Box::new(TaskErrorData { message: format!("{error:#}"), backtrace: Backtrace::capture(), detail: None }))
    }
}

impl fmt::Debug for TaskError {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.0.message)
    }
}

impl From<TaskError> for Interrupt {
    #[cold]
    fn from(TaskError(error): TaskError) -> Self {
        let TaskErrorData { message, backtrace, detail } = *error;
        let backtrace = panics::format_backtrace(&backtrace);
        Failure::UserError { rdd_id: get_current_rdd_id(), message, input: None, backtrace, detail }.into()
    }
}

/// The task that a closure runs in.
///
/// ```
/// # let sc = firesteel::Context::local(2);
/// let attempts = sc.parallelize([()]).filter_map(|()| Some(firesteel::TaskInfo::current()?.attempt));
/// assert_eq!(attempts.collect()?, [0]);
/// # Ok::<(), firesteel::Error>(())
/// ```
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
#[non_exhaustive]
pub struct TaskInfo {
    /// The id of the task's stage.
    pub stage: u64,
    /// The partition of the stage's last RDD that the task computes.
    pub partition: usize,
    /// The number of attempts of this task that were launched before this one.
    pub attempt: u32,
}

thread_local! {
    static CURRENT_TASK: Cell<Option<TaskInfo>> = const { Cell::new(None) };
}

impl TaskInfo {
    /// Returns the task that this thread is running, or `None` on the driver.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let places = sc.parallelize(['a', 'b']).filter_map(|_| Some(firesteel::TaskInfo::current()?.partition));
    /// assert_eq!((places.collect()?, firesteel::TaskInfo::current()), (vec![0, 1], None));
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    pub fn current() -> Option<Self> {
        get_current_rdd_id().and(CURRENT_TASK.get())
    }

    pub(crate) fn set_current(task: &Task) {
        CURRENT_TASK.set(Some(Self { stage: task.stage.0, partition: task.partition, attempt: task.attempt }));
    }
}
