//! The errors of jobs and of the driver.

use firesteel_executor::messages::ErrorDetail;

/// The result of a job, or of a request to the driver.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The reason why a job or a request to the driver failed.
#[derive(thiserror::Error, Debug)]
pub enum Error {
    /// A task failed permanently, which failed its job.
    #[error("{}", format_task_error(*stage, step, *partition, cause))]
    Task {
        /// The id of the task's stage.
        stage: u64,
        /// The call site of the operation that failed.
        step: String,
        /// The partition that the task was computing.
        partition: usize,
        /// The cause of the last attempt's failure.
        cause: String,
        /// The kind and payload of the last attempt's error, if it had them.
        detail: Option<Box<ErrorDetail>>,
    },
    /// The job was cancelled.
    #[error("the job was cancelled")]
    Cancelled,
    /// The cluster cannot be reached, or cannot run the app.
    #[error("{0}")]
    Cluster(String),
    /// The driver could not create a thread or a socket.
    #[error(transparent)]
    Io(#[from] std::io::Error),
}

/// Returns the message of an [`Error::Task`] with these fields.
pub fn format_task_error(stage: u64, step: &str, partition: usize, cause: &str) -> String {
    format!("stage {stage} ({step}), partition {partition}: {cause}")
}
