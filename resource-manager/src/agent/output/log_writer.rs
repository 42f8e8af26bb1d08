//! Writes one log to its file, and uploads it if the master has a different state directory.

use crate::agent::AgentState;
use crate::agent_protocol::{LaunchSpec, ProcessKind};
use crate::logs;
use axum::http::StatusCode;
use backon::BackoffBuilder;
use bytes::Bytes;
use firesteel_protocol::{ClientError, RETRY_BACKOFF, api::LogStream};
use std::{io, path::PathBuf, sync::Arc, time::Duration};
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

/// Uploads share network bandwidth with heartbeats, and count against the master's connection limit.
pub const MAX_CONCURRENT_UPLOADS: usize = 8;
/// While a process runs, its sandbox keeps the last this many bytes of each uploaded log.
const SANDBOX_COPY_BYTES: u64 = 256 << 10;
/// How long a write waits for the master or for disk space once its process no longer waits for it.
const RETRY_TIMEOUT: Duration = Duration::from_secs(600);
/// How long a write is retried after any other I/O error, even while its process runs.
const IO_ERROR_TIMEOUT: Duration = Duration::from_secs(3);

/// The events in the life of a process that limit the retries of its log writes.
#[derive(Clone, Default)]
pub struct ProcessProgress {
    /// Cancelled when the process has exited.
    pub exit: CancellationToken,
    /// Cancelled when its termination is reported, after which its logs may be removed.
    pub termination_report: CancellationToken,
}

/// The cause of a failed write.
#[derive(Clone, Copy, PartialEq)]
enum WriteFailure {
    DiskFull,
    MasterUnavailable,
    LogRemoved,
    /// Any other I/O error on the agent or the master, such as `EROFS`, `EACCES` or `EIO`.
    Io,
}

impl WriteFailure {
    fn from_error(error: &anyhow::Error) -> Self {
        match (error.downcast_ref::<io::Error>(), error.downcast_ref()) {
            (Some(error), _) if logs::is_disk_full(error) => Self::DiskFull,
            (Some(error), _) if error.kind() == io::ErrorKind::NotFound => Self::LogRemoved,
            (_, Some(ClientError::ErrorResponse(StatusCode::INSUFFICIENT_STORAGE, _))) => Self::DiskFull,
            (_, Some(ClientError::ErrorResponse(StatusCode::NOT_FOUND, _))) => Self::LogRemoved,
            (Some(_), _) | (_, Some(ClientError::ErrorResponse(StatusCode::INTERNAL_SERVER_ERROR, _))) => Self::Io,
            _ => Self::MasterUnavailable,
        }
    }
}

pub struct LogWriter {
    agent: Arc<AgentState>,
    path: PathBuf,
    keep_bytes: u64,
    /// The request path without the offset, if the log must be uploaded to the master.
    upload_path: Option<String>,
    progress: ProcessProgress,
}

impl LogWriter {
    pub fn new(agent: Arc<AgentState>, launch: &LaunchSpec, stream: LogStream, progress: ProcessProgress) -> Self {
        let LaunchSpec { app, process, keep_log_bytes, .. } = launch;
        let (keep_bytes, upload_path) = match launch.process_info.kind {
            // The HTTP API does not serve the logs of command tasks, so they stay on the agent.
            ProcessKind::Command(_) => (agent.get_task_log_limit(), None),
            _ if agent.uploads_logs => (SANDBOX_COPY_BYTES, Some(format!("/api/output/{app}/{}/{stream}", process.0))),
            _ => (*keep_log_bytes, None),
        };
        let path = agent.logs.get_log_path(app, *process, stream);
        // The file is created now, because the sandbox links to it even while it is empty.
        let _ = logs::create_log(&path);
        Self { agent, path, keep_bytes, upload_path, progress }
    }

    /// Writes `chunk` at `offset`. Returns `false` if the log must be abandoned.
    pub async fn write_with_retries(&self, offset: u64, chunk: Bytes) -> bool {
        let mut timeout_start = Instant::now();
        let mut previous_failure = None;
        for delay in RETRY_BACKOFF.build() {
            let Err(error) = self.write_chunk(offset, chunk.clone()).await else { return true };
            let failure = WriteFailure::from_error(&error);
            let is_first_of_kind = previous_failure != Some(failure);
            previous_failure = Some(failure);
            if is_first_of_kind || self.retries_indefinitely(failure) {
                timeout_start = Instant::now();
            }
            let timeout = match failure {
                WriteFailure::DiskFull | WriteFailure::MasterUnavailable => RETRY_TIMEOUT,
                WriteFailure::Io => IO_ERROR_TIMEOUT,
                WriteFailure::LogRemoved => Duration::ZERO,
            };
            if timeout_start.elapsed() >= timeout {
                tracing::warn!(log = %self.path.display(), offset, "the rest of a log is dropped: {error:#}");
                break;
            }
            if is_first_of_kind && failure == WriteFailure::DiskFull {
                tracing::warn!(log = %self.path.display(), offset, "output waits for disk space: {error:#}");
            }
            sleep(delay).await;
        }
        false
    }

    fn retries_indefinitely(&self, failure: WriteFailure) -> bool {
        match failure {
            // A driver's termination is reported only after its output is written, unless the driver was stopped.
            WriteFailure::DiskFull => !self.progress.termination_report.is_cancelled(),
            WriteFailure::MasterUnavailable => !self.progress.exit.is_cancelled(),
            WriteFailure::LogRemoved | WriteFailure::Io => false,
        }
    }

    async fn write_chunk(&self, offset: u64, chunk: Bytes) -> anyhow::Result<()> {
        let file_result = if self.progress.termination_report.is_cancelled() {
            logs::write_chunk_if_exists(self.path.clone(), offset, chunk.clone(), self.keep_bytes).await
        } else {
            logs::write_chunk(self.path.clone(), offset, chunk.clone(), self.keep_bytes).await
        };
        let Some(upload_path) = &self.upload_path else { return Ok(file_result?) };
        let _permit = self.agent.log_upload_permits.acquire().await?;
        let master = self.agent.master.lock().clone();
        Ok(master.post_bytes(&format!("{upload_path}/{offset}"), chunk).await?)
    }
}

impl Drop for LogWriter {
    fn drop(&mut self) {
        if self.upload_path.is_some() {
            logs::remove_log(&self.path);
        }
    }
}
