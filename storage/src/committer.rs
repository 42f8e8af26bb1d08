//! The protocol that makes a save atomic, and the rules that all of its implementations share.

use crate::error::{Error, ErrorKind, Result};
use crate::file_writer::{Durability, FileWriter};
use crate::metadata::{FileStatus, Listing};
use serde::{Deserialize, Serialize};
use std::ffi::{OsStr, OsString};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

/// The name of the file that marks an output directory as complete.
pub const SUCCESS_FILE: &str = "_SUCCESS";
pub(crate) const PART_FILE_PREFIX: &str = "part-";

/// Hides the files of a save from readers until the driver commits them all at once.
///
/// The driver and each task create their own committer from the same [`OutputConfig`]. A task calls only
/// [`create_task_file`](Self::create_task_file), and the driver calls the other methods in the order given here.
pub trait OutputCommitter: Send {
    /// Fails if the output directory exists and may not be replaced. Changes nothing.
    fn check_output(&mut self) -> Result<()>;

    /// Prepares for the tasks' writes.
    fn set_up(&mut self) -> Result<()>;

    /// Creates a file for `attempt`, whose name ends with `suffix`. An attempt may create many files with distinct
    /// suffixes, each of which is empty or starts with a dot. Attempts never share a file.
    fn create_task_file(&self, attempt: TaskAttempt, suffix: &str) -> io::Result<Box<dyn FileWriter<PendingFile>>>;

    /// Publishes `files` in place of any earlier output, and deletes the files of all other attempts. Calls `guard`
    /// immediately before the step that publishes.
    fn commit(&mut self, files: &[PendingFile], guard: CommitGuard) -> Result<()>;

    /// Deletes the tasks' files, as far as possible. It is called if [`commit`](Self::commit) is not called or fails,
    /// and must keep the files if that commit may have taken effect.
    fn abort(&mut self);
}

/// A function that fences a stale driver. It returns the reason why this process must not commit.
pub type CommitGuard<'a> = &'a dyn Fn() -> Result<(), String>;

/// The caller's choices for a save.
#[derive(Serialize, Deserialize, Clone, Copy, Debug)]
pub struct OutputOptions {
    /// Whether to replace the output of an earlier save.
    pub overwrite: bool,
    /// Whether the output must survive a power failure.
    pub durability: Durability,
}

/// Describes one save to the driver's committer and to those of its tasks.
#[derive(Serialize, Deserialize, Clone, Debug)]
pub struct OutputConfig {
    directory: OsString,
    /// A random number that distinguishes this save's files from those of other saves to the same directory.
    pub save_id: u64,
    /// The caller's choices.
    pub options: OutputOptions,
}

impl OutputConfig {
    pub(crate) fn new(directory: PathBuf, options: OutputOptions) -> Self {
        Self { directory: directory.into(), save_id: uuid::Uuid::new_v4().as_u64_pair().1, options }
    }

    /// Returns the absolute path or the URL of the output directory.
    pub fn directory(&self) -> &Path {
        Path::new(&self.directory)
    }

    pub(crate) fn convert_error(&self, error: io::Error) -> Error {
        Error::from_save_error(self.directory(), error)
    }

    pub(crate) fn check_guard(&self, guard: CommitGuard) -> Result<()> {
        guard().map_err(|reason| Error::new(ErrorKind::CommitRejected, self.directory(), reason))
    }

    /// Fails unless the output path, which exists, may be replaced. `listing` is `None` if it is not a directory.
    pub(crate) fn check_overwrite(&self, listing: Option<&Listing>) -> Result<()> {
        let is_earlier_output = |listing: &Listing| {
            listing.get(OsStr::new(SUCCESS_FILE)).is_some_and(|status| *status != Some(FileStatus::Directory))
                && listing.keys().all(|name| name == SUCCESS_FILE || is_part_file(name))
        };
        let message = match self.options.overwrite {
            true if listing.is_some_and(is_earlier_output) => return Ok(()),
            true => "this path exists, and is not an earlier save with no files added; remove it, or use another path",
            false => "this path exists already; remove it, use another path, or set `overwrite`",
        };
        Err(Error::permanent(self.directory(), message))
    }
}

/// Returns whether `name` is the name of a part file.
pub fn is_part_file(name: &OsStr) -> bool {
    name.as_encoded_bytes().starts_with(PART_FILE_PREFIX.as_bytes())
}

/// One attempt of a task that writes output.
#[derive(Clone, Copy, Debug)]
pub struct TaskAttempt {
    /// A number that no other attempt of this save has.
    pub id: u64,
    /// The index of the task's partition.
    pub partition: usize,
    /// The number of partitions in the save.
    pub partition_count: usize,
}

impl TaskAttempt {
    /// Returns `part-NUMBER`. The number is padded with zeros, so that names sort in partition order.
    pub(crate) fn format_file_stem(self) -> String {
        let digit_count = self.partition_count.saturating_sub(1).to_string().len().max(5);
        format!("{PART_FILE_PREFIX}{:0digit_count$}", self.partition)
    }
}

/// A file that a task has finished, and that readers do not see until it is committed.
#[derive(Serialize, Deserialize, Clone, Debug)]
pub struct PendingFile {
    /// The file's name in the committed output directory.
    pub name: String,
    /// The id of the attempt that wrote the file.
    pub attempt_id: u64,
}

/// The writer of a task's file, for a committer that knows the [`PendingFile`] before the file is written.
pub(crate) struct PendingFileWriter {
    pub writer: Box<dyn FileWriter>,
    pub file: PendingFile,
}

impl Write for PendingFileWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.writer.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.writer.flush()
    }
}

impl FileWriter<PendingFile> for PendingFileWriter {
    fn finish(self: Box<Self>) -> io::Result<PendingFile> {
        self.writer.finish()?;
        Ok(self.file)
    }
}
