//! A listed file, which the driver sends to the tasks that read it.

use crate::compression::Compression;
use crate::metadata::FileMetadata;
use serde::{Deserialize, Serialize};
use std::ffi::OsString;
use std::path::{Path, PathBuf};

/// The assumed ratio of uncompressed to compressed size. It affects only partition counts.
const COMPRESSION_RATIO: u64 = 4;

pub(crate) const FILE_CHANGED_ERROR: &str =
    "the file changed after its RDD was first used; copy it, or make the RDD again";

/// A file as it was when it was listed. Reading fails if it has changed since.
#[derive(Serialize, Deserialize, Clone, Debug)]
pub struct InputFile {
    /// An `OsString`, unlike a `PathBuf`, can be serialized whatever its bytes.
    path: OsString,
    metadata: FileMetadata,
}

impl InputFile {
    pub(crate) fn new(path: PathBuf, metadata: FileMetadata) -> Self {
        Self { path: path.into(), metadata }
    }

    /// Returns the absolute path, or the URL.
    pub fn path(&self) -> &Path {
        Path::new(&self.path)
    }

    /// Returns the size in bytes.
    pub fn length(&self) -> u64 {
        self.metadata.length
    }

    /// Returns the size and version that the file had when it was listed.
    pub fn metadata(&self) -> &FileMetadata {
        &self.metadata
    }

    /// Returns the path as the text that records and error messages contain.
    pub fn format_name(&self) -> String {
        self.path.to_string_lossy().into()
    }

    /// Returns the compression format that the file's extension names.
    pub fn detect_compression(&self) -> Option<Compression> {
        Compression::from_path(self.path())
    }

    /// Estimates the size in bytes after decompression.
    pub fn estimate_uncompressed_size(&self) -> u64 {
        self.length() * self.detect_compression().map_or(1, |_| COMPRESSION_RATIO)
    }

    /// Returns whether the path is a URL, in which case each read takes a round trip.
    pub(crate) fn is_remote(&self) -> bool {
        !self.path().is_absolute()
    }
}
