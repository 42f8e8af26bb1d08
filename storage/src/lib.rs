//! Lists, splits, reads and atomically writes files, on a disk or in an object store. This crate knows neither records
//! nor file formats.
//!
//! A [`FileSystemRegistry`] maps each path to its [`FileSystem`].
//!
//! To read, the driver calls [`list_input_files`] and divides the result with [`SplitPlan`]. Each task then opens the
//! files of its [`FileSplit`]s through its own registry.
//!
//! To write, the driver starts an [`OutputJob`] and sends its [`OutputConfig`] to the tasks. Each task writes through
//! [`TaskFileWriter`]s and returns their [`PendingFile`]s, which the driver passes to [`OutputJob::commit`].

mod committer;
mod compression;
mod error;
mod file_system;
mod file_writer;
mod glob;
mod input_file;
mod listing;
mod local;
mod metadata;
mod object;
mod output;
mod registry;
mod retry;
mod s3;
mod splits;
#[cfg(test)]
mod tests;

pub use committer::{
    CommitGuard, OutputCommitter, OutputConfig, OutputOptions, PendingFile, SUCCESS_FILE, TaskAttempt, is_part_file,
};
pub use compression::Compression;
pub use error::{Error, ErrorKind, Result};
pub use file_system::{BlockLocation, FileSystem};
pub use file_writer::{Durability, FileWriter};
pub use input_file::InputFile;
pub use listing::list_input_files;
pub use metadata::{FileMetadata, FileStatus, FileVersion, Listing};
pub use output::{OutputJob, TaskFileWriter};
pub use registry::{FileSystemRegistry, Location};
pub use retry::RetryHook;
pub use splits::{FileSplit, SplitPlan};
