//! Forwards piped or redirected stdin to an app's driver.
//!
//! The first chunk is only peeked, and is consumed once the program reads. A program that never reads its stdin
//! therefore leaves the stdin of `submit` unconsumed, as `while read line; do firesteel submit ...; done` requires.

use anyhow::{Context, bail};
use backon::Retryable;
use firesteel_protocol::api::{MAX_STDIN_CHUNK_BYTES, StdinChunk, StdinPosition};
use firesteel_protocol::{AppId, Client, ClientError, MAX_UPLOAD_BYTES, RETRY_BACKOFF, Size, StateDirectory};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{OFlags, fcntl_getfl};
use rustix::net::{RecvFlags, recv};
use rustix::pipe::{SpliceFlags, tee};
use std::fs::{self, File};
use std::io::{self, IsTerminal, Read, Seek, SeekFrom, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt};
use std::{thread, time::Duration};
use tempfile::SpooledTempFile;

/// While there is no input, an empty chunk is sent at this interval, because its response reports a new attempt.
const IDLE_INTERVAL: Duration = Duration::from_secs(1);
/// How long to wait for more bytes before a chunk is sent.
const BATCH_INTERVAL: Duration = Duration::from_millis(1);
const READ_BUFFER_BYTES: usize = 64 << 10;
/// A drain restarts a driver even without `--retries`, so this many bytes of a stream are always buffered in memory.
const REPLAY_MEMORY_BYTES: usize = 1 << 20;

enum InputKind {
    /// A regular file, whose position was `start` when `submit` began.
    File {
        start: u64,
    },
    Pipe,
    Socket,
    Device,
}

pub struct StdinForwarder {
    file: File,
    kind: InputKind,
    /// The bytes that were consumed from a stream, or the reason why they are no longer buffered.
    replay: Result<SpooledTempFile, String>,
    max_replay_bytes: u64,
    consumed_bytes: u64,
    /// The length of the first chunk while it is peeked but not yet consumed, and 0 otherwise.
    peeked_bytes: usize,
}

impl StdinForwarder {
    /// Returns `None` if stdin is a terminal, or is known to be empty.
    pub fn open(has_retries: bool) -> io::Result<Option<Self>> {
        let mut file = File::from(io::stdin().as_fd().try_clone_to_owned()?);
        let metadata = file.metadata()?;
        let file_type = metadata.file_type();
        let is_null =
            file_type.is_char_device() && fs::metadata("/dev/null").is_ok_and(|null| null.rdev() == metadata.rdev());
        if is_null || file.is_terminal() || fcntl_getfl(&file)?.contains(OFlags::WRONLY) {
            return Ok(None);
        }
        let kind = match file_type {
            _ if file_type.is_file() => InputKind::File { start: file.stream_position()? },
            _ if file_type.is_fifo() => InputKind::Pipe,
            _ if file_type.is_socket() => InputKind::Socket,
            _ if file_type.is_dir() => return Err(io::ErrorKind::IsADirectory.into()),
            _ => InputKind::Device,
        };
        let max_replay_bytes = if has_retries { MAX_UPLOAD_BYTES } else { REPLAY_MEMORY_BYTES } as u64;
        let replay = Ok(SpooledTempFile::new(REPLAY_MEMORY_BYTES));
        let stdin = Self { file, kind, replay, max_replay_bytes, consumed_bytes: 0, peeked_bytes: 0 };
        let is_empty =
            stdin.wait_until_readable(Duration::ZERO)? && stdin.peek()?.is_some_and(|bytes| bytes.is_empty());
        Ok((!is_empty).then_some(stdin))
    }

    /// Forwards the input to each attempt of `app`. Completes only with an error, after which the input is incomplete.
    pub async fn forward(self, app: AppId) -> anyhow::Error {
        let (sender, receiver) = tokio::sync::oneshot::channel();
        // Use a separate thread and client, because the main thread blocks whenever stdout is full.
        thread::spawn(move || sender.send(self.forward_blocking(&app)));
        match receiver.await.context("the forwarding thread panicked").flatten() {
            Ok(()) => std::future::pending().await,
            Err(error) => error.context("cannot forward stdin"),
        }
    }

    fn forward_blocking(mut self, app: &AppId) -> anyhow::Result<()> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let master = StateDirectory::from_env().create_client()?;
        let mut position = StdinPosition { attempt: 1, offset: 0 };
        loop {
            let bytes = self.read_chunk(position.offset)?;
            let end = bytes.as_ref().is_some_and(Vec::is_empty);
            let chunk = StdinChunk { attempt: Some(position.attempt), offset: position.offset, end };
            let Some(next_position) = runtime.block_on(send_chunk(&master, app, &chunk, bytes.unwrap_or_default()))?
            else {
                return Ok(());
            };
            if next_position.offset > 0 {
                self.consume_through(next_position.offset)?;
            }
            if end && next_position == position {
                thread::sleep(IDLE_INTERVAL);
            }
            position = next_position;
        }
    }

    /// Returns the bytes at `offset`, which are empty at the end of the input, or `None` if none have arrived yet.
    fn read_chunk(&mut self, offset: u64) -> anyhow::Result<Option<Vec<u8>>> {
        if let InputKind::File { start } = self.kind {
            return Ok(Some(read_file_chunk(&self.file, start + offset, MAX_STDIN_CHUNK_BYTES)?));
        } else if offset < self.consumed_bytes {
            return self.replay_chunk(offset).map(Some);
        } else if !self.wait_until_readable(IDLE_INTERVAL)? {
            return Ok(None);
        } else if self.consumed_bytes == 0
            && let Some(bytes) = self.peek()?
        {
            self.peeked_bytes = bytes.len();
            return Ok(Some(bytes));
        }
        let mut bytes = Vec::new();
        let mut buffer = vec![0; READ_BUFFER_BYTES];
        loop {
            let length = self.file.read(&mut buffer)?;
            bytes.extend_from_slice(&buffer[..length]);
            // Small reads end the batch, so that a slow producer's lines are not delayed.
            let has_capacity = bytes.len() + READ_BUFFER_BYTES <= MAX_STDIN_CHUNK_BYTES;
            if length < 512 || !has_capacity || !self.wait_until_readable(BATCH_INTERVAL)? {
                self.record_consumed(&bytes);
                return Ok(Some(bytes));
            }
        }
    }

    /// Returns the first bytes of a readable input without consuming them, or `None` if its kind does not allow that.
    fn peek(&self) -> io::Result<Option<Vec<u8>>> {
        let mut bytes = vec![0; READ_BUFFER_BYTES];
        let length = match self.kind {
            InputKind::File { start } => return read_file_chunk(&self.file, start, 1).map(Some),
            InputKind::Device => return Ok(None),
            InputKind::Socket => recv(&self.file, &mut bytes[..], RecvFlags::PEEK)?.0,
            InputKind::Pipe => {
                let (mut reader, writer) = io::pipe()?;
                let length = tee(&self.file, &writer, READ_BUFFER_BYTES, SpliceFlags::empty())?;
                reader.read_exact(&mut bytes[..length])?;
                length
            }
        };
        bytes.truncate(length);
        Ok(Some(bytes))
    }

    /// Consumes the input up to `offset`, which has been written to the driver's stdin.
    fn consume_through(&mut self, offset: u64) -> io::Result<()> {
        if let InputKind::File { start } = self.kind {
            self.file.seek(SeekFrom::Start(start + offset))?;
            return Ok(());
        }
        let mut bytes = vec![0; std::mem::take(&mut self.peeked_bytes)];
        self.file.read_exact(&mut bytes)?;
        self.record_consumed(&bytes);
        Ok(())
    }

    fn record_consumed(&mut self, bytes: &[u8]) {
        self.consumed_bytes += bytes.len() as u64;
        let Ok(replay) = &mut self.replay else { return };
        if self.consumed_bytes > self.max_replay_bytes {
            self.replay = Err(format!("it had read more than the replay limit of {}", Size(self.max_replay_bytes)));
        } else if let Err(error) = replay.seek(SeekFrom::End(0)).and_then(|_| replay.write_all(bytes)) {
            self.replay = Err(format!("its input could not be buffered in a temporary file ({error})"));
        }
    }

    fn replay_chunk(&mut self, offset: u64) -> anyhow::Result<Vec<u8>> {
        let replay = match &mut self.replay {
            Ok(replay) => replay,
            Err(reason) => bail!("the app was started again, but {reason}; redirect stdin from a file, with <"),
        };
        let mut bytes = Vec::new();
        replay.seek(SeekFrom::Start(offset))?;
        replay.take(MAX_STDIN_CHUNK_BYTES as u64).read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    fn wait_until_readable(&self, timeout: Duration) -> io::Result<bool> {
        let timeout = Timespec::try_from(timeout).map_err(io::Error::other)?;
        match poll(&mut [PollFd::new(&self.file, PollFlags::IN)], Some(&timeout)) {
            Err(rustix::io::Errno::INTR) => Ok(false),
            ready_count => Ok(ready_count? > 0),
        }
    }
}

fn read_file_chunk(file: &File, offset: u64, max_bytes: usize) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; max_bytes];
    let length = file.read_at(&mut bytes, offset)?;
    bytes.truncate(length);
    Ok(bytes)
}

/// Sends `chunk`, and returns the position to continue from, or `None` if the app has ended. Transient errors are
/// retried without a limit, because the main thread enforces the outage timeout.
async fn send_chunk(
    master: &Client,
    app: &AppId,
    chunk: &StdinChunk,
    bytes: Vec<u8>,
) -> Result<Option<StdinPosition>, ClientError> {
    let send = || master.send_stdin(app, chunk, bytes.clone());
    match send.retry(RETRY_BACKOFF).sleep(tokio::time::sleep).when(ClientError::is_transient).await {
        Err(ClientError::ErrorResponse(status, _)) if status.as_u16() == 410 => Ok(None),
        result => result.map(Some),
    }
}
