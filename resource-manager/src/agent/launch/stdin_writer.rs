//! Feeds a driver's stdin, from an upload or from the stream that the master relays.

use crate::agent::AgentState;
use crate::agent_protocol::{LaunchSpec, StdinSource};
use axum::http::StatusCode;
use backon::Retryable;
use firesteel_protocol::{ClientError, RETRY_BACKOFF};
use std::io::{self, PipeReader};
use std::time::Duration;
use tokio::io::{AsyncWriteExt, BufReader};
use tokio::{fs::File, net::unix::pipe, time::sleep};

const MAX_POLL_INTERVAL: Duration = Duration::from_millis(100);
const FILE_BUFFER_BYTES: usize = 256 << 10;

/// The write end of a process's stdin pipe. The process reads end-of-file once this value is dropped.
pub struct StdinWriter {
    pipe: pipe::Sender,
    /// `None` if the master relays the input.
    upload: Option<File>,
}

impl StdinWriter {
    /// Returns the writer for `source`, and the read end of the pipe, which becomes the process's stdin.
    pub async fn open(
        agent: &AgentState,
        launch: &LaunchSpec,
        source: &StdinSource,
    ) -> anyhow::Result<(Self, PipeReader)> {
        let upload = match source {
            StdinSource::Upload(hash) => Some(File::open(agent.fetch_upload(hash, &launch.command).await?).await?),
            StdinSource::Stream => None,
        };
        let (reader, writer) = io::pipe()?;
        Ok((Self { pipe: pipe::Sender::from_owned_fd(writer.into())?, upload }, reader))
    }

    /// Writes until the input ends or the process closes its stdin. After an error the input is incomplete.
    pub async fn write_input(&mut self, agent: &AgentState, launch: &LaunchSpec) -> io::Result<()> {
        let result = match &mut self.upload {
            Some(file) => tokio::io::copy_buf(&mut BufReader::with_capacity(FILE_BUFFER_BYTES, file), &mut self.pipe)
                .await
                .map(drop),
            None => self.write_input_from_master(agent, launch).await,
        };
        match result {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
            result => result,
        }
    }

    /// Copies the stream that the master relays. Each request acknowledges the bytes before its offset.
    async fn write_input_from_master(&mut self, agent: &AgentState, launch: &LaunchSpec) -> io::Result<()> {
        let mut offset = 0;
        loop {
            // Every error is retried: either the master is restarting, or it is about to stop this process.
            let fetch = (move || fetch_chunk(agent, launch, offset)).retry(RETRY_BACKOFF).sleep(sleep);
            let Some(chunk) = fetch.await.map_err(io::Error::other)? else { return Ok(()) };
            self.pipe.write_all(&chunk).await?;
            if offset == 0 {
                self.wait_for_first_read(chunk.len() as u64).await?;
            }
            offset += chunk.len() as u64;
        }
    }

    /// Waits until the process has read part of the `written_bytes` in the pipe. This delays the acknowledgement of the
    /// first chunk, before which `submit` consumes none of its own stdin.
    async fn wait_for_first_read(&self, written_bytes: u64) -> io::Result<()> {
        let mut interval = Duration::from_millis(1);
        while rustix::io::ioctl_fionread(&self.pipe)? == written_bytes {
            sleep(interval).await;
            interval = MAX_POLL_INTERVAL.min(interval * 2);
        }
        Ok(())
    }
}

/// Waits for the bytes at `offset`. Returns `None` at the end of the input.
async fn fetch_chunk(agent: &AgentState, launch: &LaunchSpec, offset: u64) -> Result<Option<Vec<u8>>, ClientError> {
    let master = agent.master.lock().clone();
    let mut response = master.download(&format!("/api/input/{}/{}/{offset}", launch.app, launch.process.0)).await?;
    let mut chunk = Vec::new();
    while let Some(part) = master.read_chunk(&mut response).await? {
        chunk.extend_from_slice(&part);
    }
    Ok((response.status() != StatusCode::NO_CONTENT).then_some(chunk))
}
