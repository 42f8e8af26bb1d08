//! Moves a process's stdout and stderr from its pipes to its logs, through bounded buffers in memory.
//!
//! While a log cannot be written, its buffer fills, and then the process blocks on its pipe instead of losing output.

use super::failure_summary::FailureSummary;
use super::log_writer::{LogWriter, ProcessProgress};
use crate::agent::AgentState;
use crate::agent_protocol::LaunchSpec;
use bytes::{Bytes, BytesMut};
use firesteel_protocol::api::LogStream;
use std::io::{self, PipeWriter};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

/// Every stream may buffer this much, so that one app's output cannot block another's.
const MIN_STREAM_BUFFER_BYTES: usize = 64 << 10;
const MAX_STREAM_BUFFER_BYTES: usize = 32 << 20;
const MAX_TOTAL_BUFFER_BYTES: usize = 64 << 20;
const READ_BYTES: usize = 64 << 10;
const MAX_WRITE_BYTES: usize = 1 << 20;
/// After a small write, further output accumulates for this long.
const BATCH_INTERVAL: Duration = Duration::from_millis(10);
/// The limits on reading after a process has exited, in case it passed its pipes to a process outside its tree.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_DRAIN_BYTES: usize = 2 << 20;

/// The part of one stream that is not yet in its log.
struct StreamBuffer {
    /// The bytes that have not been passed to a write yet.
    pending: BytesMut,
    /// The size of `pending` and of the write in progress.
    buffered_bytes: usize,
    /// The sum of `buffered_bytes` over the agent's streams.
    total_buffered_bytes: Arc<AtomicUsize>,
    stream_length: u64,
    stored_length: u64,
    is_closed: bool,
}

impl StreamBuffer {
    fn has_capacity(&self) -> bool {
        self.buffered_bytes < MIN_STREAM_BUFFER_BYTES
            || (self.buffered_bytes < MAX_STREAM_BUFFER_BYTES
                && self.total_buffered_bytes.load(Ordering::Relaxed) < MAX_TOTAL_BUFFER_BYTES)
    }

    fn append(&mut self, bytes: &[u8]) {
        self.pending.extend_from_slice(bytes);
        self.stream_length += bytes.len() as u64;
        self.buffered_bytes += bytes.len();
        self.total_buffered_bytes.fetch_add(bytes.len(), Ordering::Relaxed);
    }

    fn take_chunk(&mut self) -> Bytes {
        if self.pending.len() <= MAX_WRITE_BYTES {
            // Taking the whole allocation ensures that it is freed after a burst of output.
            return std::mem::take(&mut self.pending).freeze();
        }
        self.pending.split_to(MAX_WRITE_BYTES).freeze()
    }

    fn release(&mut self, byte_count: usize) {
        self.buffered_bytes -= byte_count;
        self.total_buffered_bytes.fetch_sub(byte_count, Ordering::Relaxed);
    }
}

impl Drop for StreamBuffer {
    fn drop(&mut self) {
        self.release(self.buffered_bytes);
    }
}

/// One process's output. Dropping it discards what is still buffered.
pub struct LogForwarder {
    /// The buffers of stdout and stderr, in that order.
    buffers: [watch::Sender<StreamBuffer>; 2],
    progress: ProcessProgress,
    readers: JoinSet<Option<FailureSummary>>,
    writers: JoinSet<()>,
}

impl LogForwarder {
    pub fn start(agent: &Arc<AgentState>, launch: &LaunchSpec) -> Self {
        let progress = ProcessProgress::default();
        let mut writers = JoinSet::new();
        let buffers = [LogStream::Stdout, LogStream::Stderr].map(|stream| {
            let buffer = watch::Sender::new(StreamBuffer {
                pending: BytesMut::new(),
                buffered_bytes: 0,
                total_buffered_bytes: agent.buffered_output_bytes.clone(),
                stream_length: 0,
                stored_length: 0,
                is_closed: false,
            });
            writers.spawn(write_log(buffer.clone(), LogWriter::new(agent.clone(), launch, stream, progress.clone())));
            buffer
        });
        Self { buffers, progress, readers: JoinSet::new(), writers }
    }

    /// Returns the write end of a pipe for the process's `stream`. A file would be truncated by `echo > /dev/stderr`.
    pub fn open_pipe(&mut self, stream: LogStream) -> io::Result<PipeWriter> {
        let (reader, writer) = io::pipe()?;
        let reader = pipe::Receiver::from_owned_fd(reader.into())?;
        let summary = (stream == LogStream::Stderr).then(FailureSummary::default);
        self.readers.spawn(read_pipe(
            reader,
            self.buffers[stream as usize].clone(),
            summary,
            self.progress.exit.clone(),
        ));
        Ok(writer)
    }

    /// Appends the agent's own `message` to the process's stderr.
    pub fn append_error(&self, message: &str) {
        self.buffers[LogStream::Stderr as usize].send_modify(|buffer| buffer.append(message.as_bytes()));
    }

    /// Reads the rest of the output of a process that has exited. Returns the summary of its stderr.
    pub async fn finish_reading(&mut self) -> String {
        self.progress.exit.cancel();
        let summaries = std::mem::take(&mut self.readers).join_all().await;
        summaries.into_iter().flatten().map(FailureSummary::finish).collect()
    }

    /// Marks the end of both streams.
    pub fn close(&self) {
        for buffer in &self.buffers {
            buffer.send_modify(|buffer| buffer.is_closed = true);
        }
    }

    /// After [`close`](Self::close), waits until all output is in the logs, or has been abandoned.
    pub async fn wait_until_written(&mut self) {
        while self.writers.join_next().await.is_some() {}
    }

    /// Records that the process's termination is being reported. Later writes time out, and create no log.
    pub fn mark_termination_reported(&self) {
        self.progress.termination_report.cancel();
    }

    /// Returns how many bytes the process wrote to stdout and to stderr.
    pub fn get_stream_lengths(&self) -> [u64; 2] {
        self.buffers.each_ref().map(|buffer| buffer.borrow().stream_length)
    }

    /// Returns how many bytes of stdout and of stderr have been written to the logs.
    pub fn get_stored_lengths(&self) -> [u64; 2] {
        self.buffers.each_ref().map(|buffer| buffer.borrow().stored_length)
    }
}

async fn wait_for_buffer(buffer: &watch::Sender<StreamBuffer>, condition: impl Fn(&StreamBuffer) -> bool) {
    let _ = buffer.subscribe().wait_for(condition).await;
}

async fn read_pipe(
    mut pipe: pipe::Receiver,
    buffer: watch::Sender<StreamBuffer>,
    mut summary: Option<FailureSummary>,
    process_exit: CancellationToken,
) -> Option<FailureSummary> {
    let read_to_end = async {
        let mut drained_bytes = 0;
        while drained_bytes < MAX_DRAIN_BYTES {
            process_exit.run_until_cancelled(wait_for_buffer(&buffer, StreamBuffer::has_capacity)).await;
            pipe.readable().await?;
            let mut chunk = Vec::with_capacity(READ_BYTES);
            if pipe.read_buf(&mut chunk).await? == 0 {
                break;
            }
            if let Some(summary) = &mut summary {
                summary.append(&chunk);
            }
            buffer.send_modify(|buffer| buffer.append(&chunk));
            drained_bytes += if process_exit.is_cancelled() { chunk.len() } else { 0 };
        }
        io::Result::Ok(())
    };
    let drain_timeout = async {
        process_exit.cancelled().await;
        sleep(DRAIN_TIMEOUT).await;
    };
    tokio::select! {
        biased;
        _ = read_to_end => {}
        () = drain_timeout => {}
    }
    summary
}

async fn write_log(buffer: watch::Sender<StreamBuffer>, writer: LogWriter) {
    let mut is_abandoned = false;
    loop {
        wait_for_buffer(&buffer, |buffer| buffer.is_closed || !buffer.pending.is_empty()).await;
        let mut chunk = Bytes::new();
        buffer.send_modify(|buffer| chunk = buffer.take_chunk());
        if chunk.is_empty() {
            return;
        }
        let byte_count = chunk.len();
        let offset = buffer.borrow().stored_length;
        is_abandoned = is_abandoned || !writer.write_with_retries(offset, chunk).await;
        buffer.send_modify(|buffer| {
            buffer.stored_length += if is_abandoned { 0 } else { byte_count as u64 };
            buffer.release(byte_count);
        });
        let is_batch_complete =
            |buffer: &StreamBuffer| buffer.is_closed || buffer.pending.len() >= MIN_STREAM_BUFFER_BYTES;
        let _ = timeout(BATCH_INTERVAL, wait_for_buffer(&buffer, is_batch_complete)).await;
    }
}
