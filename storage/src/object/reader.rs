//! Reads an object with range requests. Each range is downloaded completely even if the task does not consume it, so a
//! parked task keeps no request open.

use super::runtime::RUNTIME;
use super::{ErrorConverter, ObjectFileSystem};
use crate::input_file::{FILE_CHANGED_ERROR, InputFile};
use bytes::{Buf, Bytes};
use futures_util::TryStreamExt;
use object_store::path::Path as Key;
use object_store::{Error, GetOptions, ObjectStore};
use std::collections::VecDeque;
use std::io::{self, Read};
use std::sync::mpsc::{self, Receiver};
use std::{ops::Range, sync::Arc};

/// A typical split takes one request. Smaller requests cost the store far more per byte.
const REQUEST_BYTES: u64 = 16 << 20;
const MAX_CONCURRENT_REQUESTS: usize = 2;
/// Enough for a reader that needs only the start of a file, or the end of a line.
const INITIAL_READ_AHEAD_BYTES: u64 = 256 << 10;

/// A range request in flight. Dropping it cancels the request.
struct RangeRequest {
    chunks: Receiver<object_store::Result<Bytes>>,
    /// The number of bytes that have not been taken from `chunks` yet.
    remaining_bytes: u64,
}

pub(super) struct ObjectReader {
    store: Arc<dyn ObjectStore>,
    convert_error: ErrorConverter,
    key: Key,
    etag: Option<String>,
    length: u64,
    /// The range that is likely to be read, and has not been requested yet.
    expected: Range<u64>,
    /// The number of bytes to request next, if reading continues past `expected`.
    read_ahead_bytes: u64,
    requests: VecDeque<RangeRequest>,
    chunk: Bytes,
}

impl ObjectReader {
    pub fn open(file_system: &ObjectFileSystem, file: &InputFile, expected: Range<u64>) -> io::Result<Self> {
        let mut reader = Self {
            store: file_system.store.clone(),
            convert_error: file_system.convert_error,
            key: file_system.parse_key(file.path())?,
            etag: file.metadata().version.get_etag(),
            length: file.length(),
            expected: expected.start..expected.end.min(file.length()),
            read_ahead_bytes: INITIAL_READ_AHEAD_BYTES,
            requests: VecDeque::new(),
            chunk: Bytes::new(),
        };
        reader.start_requests();
        Ok(reader)
    }

    fn start_requests(&mut self) {
        while self.requests.len() < MAX_CONCURRENT_REQUESTS && !self.expected.is_empty() {
            // A short remainder is merged into the preceding request.
            let is_last = self.expected.end - self.expected.start < REQUEST_BYTES + REQUEST_BYTES / 4;
            let end = if is_last { self.expected.end } else { self.expected.start + REQUEST_BYTES };
            self.requests.push_back(self.request_range(self.expected.start..end));
            self.expected.start = end;
        }
    }

    fn request_range(&self, range: Range<u64>) -> RangeRequest {
        let (sender, chunks) = mpsc::channel();
        let remaining_bytes = range.end - range.start;
        let options = GetOptions { range: Some(range.into()), if_match: self.etag.clone(), ..GetOptions::default() };
        let store = self.store.clone();
        let key = self.key.clone();
        RUNTIME.spawn(async move {
            let fetch = async {
                let mut body = store.get_opts(&key, options).await?.into_stream();
                while body.try_next().await?.is_some_and(|chunk| sender.send(Ok(chunk)).is_ok()) {}
                Ok(())
            };
            if let Err(error) = fetch.await {
                let _ = sender.send(Err(error));
            }
        });
        RangeRequest { chunks, remaining_bytes }
    }

    /// Waits for the next chunk. Returns `false` at the end of the object.
    fn receive_chunk(&mut self) -> io::Result<bool> {
        self.requests.pop_front_if(|request| request.remaining_bytes == 0);
        if self.requests.is_empty() && self.expected.is_empty() {
            self.expected.end = self.expected.start.saturating_add(self.read_ahead_bytes).min(self.length);
            self.read_ahead_bytes = self.read_ahead_bytes.saturating_mul(64);
        }
        self.start_requests();
        let Some(request) = self.requests.front_mut() else { return Ok(false) };
        self.chunk = match request.chunks.recv() {
            Ok(Ok(chunk)) if chunk.len() as u64 <= request.remaining_bytes => chunk,
            Ok(Err(Error::Precondition { .. } | Error::NotFound { .. })) => {
                return Err(io::Error::other(FILE_CHANGED_ERROR));
            }
            Ok(Err(error)) => return Err((self.convert_error)(error)),
            _ => {
                return Err(io::Error::other(
                    "the object store's response differs in length from the requested range; try again",
                ));
            }
        };
        request.remaining_bytes -= self.chunk.len() as u64;
        Ok(true)
    }
}

impl Read for ObjectReader {
    /// Fills `bytes` as a file read would, regardless of how the network fragmented the response.
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let mut filled_bytes = 0;
        while filled_bytes < bytes.len() {
            let is_past_requested_range =
                self.expected.is_empty() && self.requests.iter().all(|request| request.remaining_bytes == 0);
            if self.chunk.is_empty() && (filled_bytes > 0 && is_past_requested_range || !self.receive_chunk()?) {
                break;
            }
            let byte_count = self.chunk.len().min(bytes.len() - filled_bytes);
            self.chunk.copy_to_slice(&mut bytes[filled_bytes..][..byte_count]);
            filled_bytes += byte_count;
        }
        Ok(filled_bytes)
    }
}
