//! The local disk, which includes network file systems that are mounted on it.

mod path_resolution;
mod reader;
mod rename_committer;

use crate::committer::{OutputCommitter, OutputConfig};
use crate::file_system::FileSystem;
use crate::file_writer::{Durability, FileWriter};
use crate::input_file::InputFile;
use crate::metadata::{FileMetadata, FileStatus, FileVersion, Listing};
use crate::retry::Retrier;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};

#[derive(Clone, Copy)]
pub(crate) struct LocalFileSystem {
    pub retrier: Retrier,
}

impl FileSystem for LocalFileSystem {
    fn get_root(&self) -> &Path {
        Path::new("/")
    }

    fn has_directories(&self) -> bool {
        true
    }

    fn stat(&self, path: &Path) -> io::Result<Option<FileStatus>> {
        let Some(metadata) = ignore_missing_path(fs::metadata(path))? else { return Ok(None) };
        Ok(Some(if metadata.is_file() {
            let version = match path_resolution::find_distributed_name(path) {
                Some(name) => FileVersion::Distributed(name.into()),
                None => reader::get_modification_version(&metadata),
            };
            FileStatus::File(FileMetadata { length: metadata.len(), version })
        } else if metadata.is_dir() {
            FileStatus::Directory
        } else {
            FileStatus::Special
        }))
    }

    fn list_directory(&self, directory: &Path) -> io::Result<Option<Listing>> {
        let entries = ignore_missing_path(fs::read_dir(directory))?;
        entries.map(|entries| entries.map(|entry| Ok((entry?.file_name(), None))).collect()).transpose()
    }

    fn open_range(&self, file: &InputFile, expected_range: Range<u64>) -> io::Result<Box<dyn Read + Send>> {
        Ok(Box::new(reader::LocalReader::open(self.retrier, file, expected_range.start)?))
    }

    fn create_file(&self, path: &Path, durability: Durability) -> io::Result<Box<dyn FileWriter>> {
        let file = self.retrier.retry_io(|| File::create(path))?;
        Ok(Box::new(LocalWriter { file, durability }))
    }

    fn create_directory(&self, directory: &Path) -> io::Result<()> {
        fs::create_dir_all(directory)
    }

    fn create_committer(&self, config: OutputConfig) -> Box<dyn OutputCommitter> {
        Box::new(rename_committer::RenameCommitter::new(*self, config))
    }

    fn resolve_input_path(&self, path: &Path) -> io::Result<PathBuf> {
        path_resolution::resolve_input_path(path)
    }

    fn resolve_output_path(&self, path: &Path) -> io::Result<PathBuf> {
        path_resolution::resolve_output_path(path)
    }

    fn format_missing_input_hint(&self, path: &Path) -> Option<String> {
        let host = path_resolution::get_remote_host()?;
        Some(format!("If host {host} lacks it, {}", path_resolution::format_missing_input_hint(path)))
    }
}

/// Converts an error that says that the path does not exist to `None`. An earlier component of a glob may have matched
/// a file, and a list of paths may be too long to be a name.
fn ignore_missing_path<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error)
            if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory | ErrorKind::InvalidFilename) =>
        {
            Ok(None)
        }
        result => result.map(Some),
    }
}

struct LocalWriter {
    file: File,
    durability: Durability,
}

impl Write for LocalWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl FileWriter for LocalWriter {
    fn finish(self: Box<Self>) -> io::Result<()> {
        if self.durability == Durability::Synced { self.file.sync_all() } else { Ok(()) }
    }
}
