//! Stores the stdout and stderr of processes. Only the end of each log is kept. The start becomes a hole in a sparse
//! file, so offsets never change.
//!
//! The logs are in the master's state directory, so that they outlive any agent. An agent with a different state
//! directory uploads them.

use crate::agent_protocol::ProcessId;
use bytes::Bytes;
use firesteel_protocol::api::LogStream;
use firesteel_protocol::{AppId, StateDirectory};
use rustix::fs::{FallocateFlags, fallocate, fstatvfs, statvfs};
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt};
use std::path::{Path, PathBuf};

/// The number of an app's exited executors on one agent whose logs and sandboxes are kept.
pub const MAX_ENDED_EXECUTORS_PER_AGENT: usize = 20;
const CHUNK_BYTES: usize = 256 << 10;
/// A log may use the disk's reserve until it has this length.
const SMALL_LOG_BYTES: u64 = 256 << 10;
const MAX_RESERVE_BYTES: u64 = 256 << 20;

/// The logs in one state directory, with a subdirectory for each app.
#[derive(Clone)]
pub struct LogStore {
    directory: PathBuf,
    /// The size of the file system of `directory`, or `u64::MAX` if it reports none.
    disk_bytes: u64,
}

impl LogStore {
    pub fn in_state_directory(state_directory: &StateDirectory) -> Self {
        Self::in_directory(state_directory.path())
    }

    pub fn in_directory(parent: &Path) -> Self {
        let directory = parent.join("logs");
        let disk = statvfs(&directory).or_else(|_| statvfs(parent)).ok().filter(|disk| disk.f_blocks > 0);
        Self { directory, disk_bytes: disk.map_or(u64::MAX, |disk| disk.f_blocks.saturating_mul(disk.f_frsize)) }
    }

    /// Returns how many bytes of one log's end are kept: `max_log_bytes`, or a quarter of the disk if that is less.
    pub fn limit_log_size(&self, max_log_bytes: u64) -> u64 {
        max_log_bytes.min(self.disk_bytes / 4)
    }

    pub fn is_disk_nearly_full(&self) -> bool {
        statvfs(&self.directory).is_ok_and(|disk| lacks_space(&disk, compute_reserve_bytes(&disk) + (1 << 20)))
    }

    /// Returns the number of bytes by which the total size of all logs exceeds half of the disk.
    pub fn measure_excess_bytes(&self) -> u64 {
        let files =
            self.list_apps().flat_map(|app| fs::read_dir(self.get_app_directory(&app)).into_iter().flatten().flatten());
        files.map(|file| measure_file_bytes(&file.path())).sum::<u64>().saturating_sub(self.disk_bytes / 2)
    }

    /// Returns the disk space that the stdout and stderr of `process` occupy.
    pub fn measure_process_bytes(&self, app: &AppId, process: ProcessId) -> u64 {
        self.get_log_paths(app, process).iter().map(|file| measure_file_bytes(file)).sum()
    }

    /// Frees all but the last `keep_bytes` of each log of `process`.
    pub fn trim_process(&self, app: &AppId, process: ProcessId, keep_bytes: u64) {
        for path in self.get_log_paths(app, process) {
            if let Ok(log) = File::options().write(true).open(path)
                && let Ok(metadata) = log.metadata()
            {
                deallocate_prefix(&log, metadata.len().saturating_sub(keep_bytes));
            }
        }
    }

    /// Removes the logs of `process` in the background.
    pub fn remove_process(&self, app: &AppId, process: ProcessId) {
        let files = self.get_log_paths(app, process);
        tokio::task::spawn_blocking(move || files.map(|file| remove_log(&file)));
    }

    fn get_log_paths(&self, app: &AppId, process: ProcessId) -> [PathBuf; 2] {
        [LogStream::Stdout, LogStream::Stderr].map(|stream| self.get_log_path(app, process, stream))
    }

    pub fn get_app_directory(&self, app: &AppId) -> PathBuf {
        self.directory.join(&app.0)
    }

    pub fn get_log_path(&self, app: &AppId, process: ProcessId, stream: LogStream) -> PathBuf {
        self.get_app_directory(app).join(format!("{}.{stream}", process.0))
    }

    /// Returns the apps that have a log directory.
    pub fn list_apps(&self) -> impl Iterator<Item = AppId> + use<> {
        let entries = fs::read_dir(&self.directory).into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().into_string().ok().map(AppId))
    }

    /// Removes the logs of `app` in the background.
    pub fn remove_app(&self, app: &AppId) {
        let directory = self.get_app_directory(app);
        tokio::task::spawn_blocking(|| fs::remove_dir_all(directory));
    }
}

fn measure_file_bytes(path: &Path) -> u64 {
    path.metadata().map_or(0, |file| file.blocks() * 512)
}

/// Removes the log at `path`. Truncates it first, because a sandbox may have a hard link to it.
pub fn remove_log(path: &Path) {
    let _ = File::options().write(true).truncate(true).open(path);
    let _ = fs::remove_file(path);
}

/// Returns the space on `disk` that large logs leave free for the master's state, and other apps' programs and output.
fn compute_reserve_bytes(disk: &rustix::fs::StatVfs) -> u64 {
    MAX_RESERVE_BYTES.min(disk.f_blocks.saturating_mul(disk.f_frsize) / 16)
}

/// Returns whether writing `byte_count` bytes would use the reserve of `disk`.
fn lacks_space(disk: &rustix::fs::StatVfs, byte_count: u64) -> bool {
    disk.f_blocks > 0 && disk.f_bavail.saturating_mul(disk.f_frsize) < compute_reserve_bytes(disk) + byte_count
}

fn deallocate_prefix(log: &File, byte_count: u64) {
    if byte_count > 0 {
        let _ = fallocate(log, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, 0, byte_count);
    }
}

/// Returns whether `error` means that the disk or its quota is full, so that a retry succeeds once space is freed.
pub fn is_disk_full(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
}

/// Opens the log at `path` for writing. Creates the log and its directory if they are missing.
pub fn create_log(path: &Path) -> io::Result<File> {
    fs::DirBuilder::new().recursive(true).mode(0o700).create(path.with_file_name(""))?;
    File::options().create(true).write(true).truncate(false).open(path)
}

/// Writes `bytes` at `offset` of the log at `path`, on another thread, and frees all but the last `keep_bytes`. A
/// missing log is created, and a failed write can be retried.
pub async fn write_chunk(path: PathBuf, offset: u64, bytes: Bytes, keep_bytes: u64) -> io::Result<()> {
    tokio::task::spawn_blocking(move || write_at(&create_log(&path)?, offset, &bytes, keep_bytes)).await?
}

/// Like [`write_chunk`], but fails with `NotFound` if the log at `path` has been removed.
pub async fn write_chunk_if_exists(path: PathBuf, offset: u64, bytes: Bytes, keep_bytes: u64) -> io::Result<()> {
    let write = move || write_at(&File::options().write(true).open(path)?, offset, &bytes, keep_bytes);
    tokio::task::spawn_blocking(write).await?
}

fn write_at(log: &File, offset: u64, bytes: &[u8], keep_bytes: u64) -> io::Result<()> {
    let byte_count = bytes.len() as u64;
    let end_offset = offset.saturating_add(byte_count);
    if end_offset > SMALL_LOG_BYTES && fstatvfs(log).is_ok_and(|disk| lacks_space(&disk, byte_count)) {
        return Err(io::ErrorKind::StorageFull.into());
    }
    log.write_all_at(bytes, offset)?;
    deallocate_prefix(log, end_offset.saturating_sub(keep_bytes));
    Ok(())
}

/// A range of a log. `bytes` is empty at the end of the log.
pub struct LogChunk {
    /// The offset of `bytes`. It exceeds the requested offset if the bytes in between have been dropped.
    pub offset: u64,
    pub bytes: Vec<u8>,
}

/// Reads up to `CHUNK_BYTES` of the log at `path`, from `offset` or from the first retained byte if that is later.
pub fn read_chunk(path: &Path, offset: u64, keep_bytes: u64) -> io::Result<LogChunk> {
    let log = File::open(path)?;
    let length = log.metadata()?.len();
    let start = offset.max(length.saturating_sub(keep_bytes));
    let mut bytes = vec![0; length.saturating_sub(start).min(CHUNK_BYTES as u64) as usize];
    log.read_exact_at(&mut bytes, start)?;
    // The length is read again, because a concurrent write may have extended the hole over the bytes just read.
    let dropped_bytes = log.metadata()?.len().saturating_sub(keep_bytes).saturating_sub(start).min(bytes.len() as u64);
    Ok(LogChunk { offset: start + dropped_bytes, bytes: bytes.split_off(dropped_bytes as usize) })
}
