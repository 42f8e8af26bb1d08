//! Stores the stdout and stderr of processes as logs, and extracts the cause of a failure from stderr.

mod failure_summary;
mod log_forwarder;
mod log_writer;

pub use log_forwarder::LogForwarder;
pub use log_writer::MAX_CONCURRENT_UPLOADS;
