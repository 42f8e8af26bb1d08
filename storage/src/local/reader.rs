//! Reads a listed file from the disk of whichever host runs the task.

use super::path_resolution::{SHARE_INPUT_HINT, get_distributed_file, get_remote_host};
use crate::input_file::{FILE_CHANGED_ERROR, InputFile};
use crate::metadata::{FileMetadata, FileVersion};
use crate::retry::Retrier;
use std::fs::{File, Metadata};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::MetadataExt;

/// After a transient error this reader opens the file again at the same offset, so no record repeats.
pub(super) struct LocalReader {
    retrier: Retrier,
    input: InputFile,
    /// `None` after a failed read.
    file: Option<File>,
    offset: u64,
}

impl LocalReader {
    pub fn open(retrier: Retrier, input: &InputFile, offset: u64) -> io::Result<Self> {
        let file = retrier.retry_io(|| open_at_offset(input, offset)).map_err(|error| match get_remote_host() {
            Some(host) if error.raw_os_error().is_some() => {
                io::Error::other(format!("host {host} cannot open it: {error}; {SHARE_INPUT_HINT}"))
            }
            _ => error,
        })?;
        Ok(Self { retrier, input: input.clone(), file: Some(file), offset })
    }
}

impl Read for LocalReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.retrier.retry_io(|| {
            let mut file = self.file.take().map_or_else(|| open_at_offset(&self.input, self.offset), Ok)?;
            let byte_count = file.read(buffer)?;
            self.file = Some(file);
            self.offset += byte_count as u64;
            Ok(byte_count)
        })
    }
}

pub(super) fn get_modification_version(metadata: &Metadata) -> FileVersion {
    FileVersion::Modified { seconds: metadata.mtime(), nanoseconds: metadata.mtime_nsec() }
}

fn open_at_offset(input: &InputFile, offset: u64) -> io::Result<File> {
    let mut file = match &input.metadata().version {
        FileVersion::Distributed(name) => {
            File::open(get_distributed_file(name.as_ref()).ok_or(io::ErrorKind::NotFound)?)?
        }
        _ => open_unchanged(input)?,
    };
    if offset > 0 {
        file.seek(SeekFrom::Start(offset))?;
    }
    Ok(file)
}

fn open_unchanged(input: &InputFile) -> io::Result<File> {
    let file = File::open(input.path())?;
    let metadata = file.metadata()?;
    if *input.metadata() == (FileMetadata { length: metadata.len(), version: get_modification_version(&metadata) }) {
        return Ok(file);
    }
    Err(io::Error::other(match get_remote_host() {
        Some(host) => format!("{FILE_CHANGED_ERROR}. If host {host} has a file of its own there, {SHARE_INPUT_HINT}"),
        None => FILE_CHANGED_ERROR.into(),
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn read_resumes_at_its_offset_after_an_error() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "flint and steel").unwrap();
        let version = get_modification_version(&file.as_file().metadata().unwrap());
        let input = InputFile::new(file.path().into(), FileMetadata { length: 15, version });
        // Reading from a descriptor that is open only for writing fails with EBADF.
        let broken_file = File::options().write(true).open(&file).unwrap();
        let reader = LocalReader { retrier: Retrier { hook: &|| () }, input, file: Some(broken_file), offset: 10 };
        assert_eq!(io::read_to_string(reader).unwrap(), "steel");
    }
}
