//! What a file system reports about its paths.

use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::ffi::OsString;

/// The children of a directory, by name. A status is `None` if it would take another call to
/// [`FileSystem::stat`](crate::FileSystem::stat).
pub type Listing = BTreeMap<OsString, Option<FileStatus>>;

/// What exists at a path.
#[derive(Clone, PartialEq, Debug)]
pub enum FileStatus {
    /// A regular file, or an object.
    File(FileMetadata),
    /// A directory, or a common prefix of objects.
    Directory,
    /// A pipe, socket or device.
    Special,
}

/// The size and version of a file.
#[derive(Serialize, Deserialize, Clone, PartialEq, Debug)]
pub struct FileMetadata {
    /// The size in bytes.
    pub length: u64,
    /// Identifies the contents, so that a reader detects a change.
    pub version: FileVersion,
}

/// Identifies the contents of a file.
#[derive(Serialize, Deserialize, Clone, PartialEq, Debug)]
pub enum FileVersion {
    /// The modification time.
    Modified {
        /// Seconds since the Unix epoch.
        seconds: i64,
        /// Nanoseconds within that second.
        nanoseconds: i64,
    },
    /// The file was distributed with `--file`, so each host has an immutable copy under this name.
    Distributed(OsString),
    /// An object's ETag.
    ETag(String),
    /// The file system reports no version.
    Unknown,
}

impl FileVersion {
    pub(crate) fn get_etag(&self) -> Option<String> {
        match self {
            Self::ETag(etag) => Some(etag.clone()),
            _ => None,
        }
    }
}
