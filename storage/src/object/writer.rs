//! Uploads an object, in several parts if it is large.

use super::runtime::block_on;
use super::{ErrorConverter, ObjectFileSystem};
use crate::file_writer::FileWriter;
use object_store::buffered::BufWriter;
use std::io::{self, Write};
use std::path::Path;
use tokio::io::AsyncWriteExt;

/// The size of each part of a multipart upload. S3 allows 10,000 parts per object, each of at least 5 MiB.
const UPLOAD_PART_BYTES: usize = 8 << 20;
const MAX_CONCURRENT_UPLOADS: usize = 2;

/// The object becomes visible on `finish`. Dropping the writer before that aborts the upload.
pub(super) struct ObjectWriter {
    /// `None` after an error, because the upload must not be used again.
    upload: Option<BufWriter>,
    convert_error: ErrorConverter,
}

impl ObjectWriter {
    pub fn create(file_system: &ObjectFileSystem, url: &Path) -> io::Result<Self> {
        let upload =
            BufWriter::with_capacity(file_system.store.clone(), file_system.parse_key(url)?, UPLOAD_PART_BYTES);
        Ok(Self {
            upload: Some(upload.with_max_concurrency(MAX_CONCURRENT_UPLOADS)),
            convert_error: file_system.convert_error,
        })
    }

    fn convert_upload_error(&self, error: io::Error) -> io::Error {
        error.downcast().map_or_else(|other| other, self.convert_error)
    }
}

impl Write for ObjectWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let upload = self.upload.as_mut().ok_or(io::ErrorKind::BrokenPipe)?;
        if let Err(error) = block_on(upload.write_all(bytes)) {
            self.upload = None;
            return Err(self.convert_upload_error(error));
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl FileWriter for ObjectWriter {
    fn finish(mut self: Box<Self>) -> io::Result<()> {
        let mut upload = self.upload.take().ok_or(io::ErrorKind::BrokenPipe)?;
        block_on(upload.shutdown()).map_err(|error| self.convert_upload_error(error))
    }
}

impl Drop for ObjectWriter {
    fn drop(&mut self) {
        if let Some(upload) = &mut self.upload {
            let _ = block_on(upload.abort());
        }
    }
}
