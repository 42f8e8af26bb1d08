//! The interface that each kind of storage implements. Listing, globbing and splitting are written against it.

use crate::committer::{OutputCommitter, OutputConfig};
use crate::file_writer::{Durability, FileWriter};
use crate::input_file::InputFile;
use crate::metadata::{FileStatus, Listing};
use std::io::{self, Read};
use std::ops::Range;
use std::path::{Path, PathBuf};

/// The hosts that store a byte range of a file.
#[derive(Clone, PartialEq, Eq, Debug)]
pub struct BlockLocation {
    /// The byte range.
    pub range: Range<u64>,
    /// The name of each host that has a replica.
    pub hosts: Vec<String>,
}

/// A tree of files. A path is a local path, or a URL that starts with [`get_root`](Self::get_root).
pub trait FileSystem: Send + Sync {
    /// Returns the root directory, such as `/` or `s3://bucket/`.
    fn get_root(&self) -> &Path;

    /// Returns whether directories exist by themselves and can be renamed. If so, a missing path may reappear, and a
    /// listing that misses one is retried.
    fn has_directories(&self) -> bool;

    /// Returns the status of `path`, or `None` if it does not exist. Symbolic links are followed. An object store
    /// returns `None` for a directory too, which only [`list_directory`](Self::list_directory) finds.
    fn stat(&self, path: &Path) -> io::Result<Option<FileStatus>>;

    /// Returns all children of `directory`, or `None` if it is not a directory.
    fn list_directory(&self, directory: &Path) -> io::Result<Option<Listing>>;

    /// Like [`list_directory`](Self::list_directory), without the files that were written but not committed. Fails if
    /// `directory` holds incomplete output. The default suits a committer that writes outside the output directory.
    fn list_committed(&self, directory: &Path) -> io::Result<Option<Listing>> {
        self.list_directory(directory)
    }

    /// Opens `file` at the start of `expected_range`. The caller is likely to read that range, but may read past its
    /// end. This call or a later read fails if the file has changed since it was listed.
    fn open_range(&self, file: &InputFile, expected_range: Range<u64>) -> io::Result<Box<dyn Read + Send>>;

    /// Returns the blocks of `file` in offset order. The default is none, which means that no host is preferred.
    fn get_block_locations(&self, _file: &InputFile) -> io::Result<Vec<BlockLocation>> {
        Ok(Vec::new())
    }

    /// Creates or replaces the file `path`, whose directory must exist.
    fn create_file(&self, path: &Path, durability: Durability) -> io::Result<Box<dyn FileWriter>>;

    /// Creates `directory` and its ancestors. An object store only checks that it can list `directory`.
    fn create_directory(&self, directory: &Path) -> io::Result<()>;

    /// Returns the committer of the save that `config` describes. Performs no I/O.
    fn create_committer(&self, config: OutputConfig) -> Box<dyn OutputCommitter>;

    /// Returns the absolute form of the input path or glob `path`.
    fn resolve_input_path(&self, path: &Path) -> io::Result<PathBuf> {
        Ok(path.into())
    }

    /// Returns the absolute form of the output path `path`.
    fn resolve_output_path(&self, path: &Path) -> io::Result<PathBuf> {
        Ok(path.into())
    }

    /// Returns a sentence to append to the error that nothing matches the input `path`.
    fn format_missing_input_hint(&self, _path: &Path) -> Option<String> {
        None
    }
}
