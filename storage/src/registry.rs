//! Maps a path or URL to its file system.

use crate::error::{Error, Result};
use crate::file_system::FileSystem;
use crate::input_file::InputFile;
use crate::local::LocalFileSystem;
use crate::retry::{Retrier, RetryHook};
use crate::s3::S3Url;
use parking_lot::Mutex;
use std::collections::btree_map::{BTreeMap, Entry};
use std::io::{self, Read};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// The file systems of a process. A remote one is created on first use, and its connections are then reused.
pub struct FileSystemRegistry {
    pub(crate) retrier: Retrier,
    local: Arc<dyn FileSystem>,
    /// The key is the file system's root.
    remote: Mutex<BTreeMap<PathBuf, Arc<dyn FileSystem>>>,
}

/// A path, and the file system that it belongs to.
pub struct Location {
    /// The file system.
    pub file_system: Arc<dyn FileSystem>,
    /// A normalized URL, or a local path, which may be relative.
    pub path: PathBuf,
}

impl FileSystemRegistry {
    /// Creates a registry whose file systems call `retry_hook` before they retry an operation.
    pub fn new(retry_hook: RetryHook) -> Self {
        let retrier = Retrier { hook: retry_hook };
        Self { retrier, local: Arc::new(LocalFileSystem { retrier }), remote: Mutex::default() }
    }

    /// Uses `file_system` for the URLs under its root.
    #[cfg(test)]
    pub(crate) fn register_file_system(&self, file_system: Arc<dyn FileSystem>) {
        self.remote.lock().insert(file_system.get_root().into(), file_system);
    }

    /// Selects the file system by the scheme of `path`. A local path that exists is never taken for a URL.
    pub fn locate_path(&self, path: &Path) -> Result<Location> {
        let locate_on_disk = |path: &Path| Ok(Location { file_system: self.local.clone(), path: path.into() });
        let text = path.to_str().unwrap_or_default();
        if text.starts_with("s3:") && !text.starts_with("s3://") && !path.exists() {
            return Err(Error::permanent(path, "write s3://BUCKET/KEY, with two slashes"));
        }
        let Some((scheme, rest)) = text.split_once("://").filter(|_| !path.exists()) else {
            return locate_on_disk(path);
        };
        match scheme.to_ascii_lowercase().as_str() {
            "file" => locate_on_disk(Path::new(rest)),
            // `s3a` and `s3n` are Hadoop's schemes for S3.
            "s3" | "s3a" | "s3n" => self.locate_in_s3(rest).map_err(|error| Error::from_io_error(path, error)),
            _ => Err(Error::permanent(
                path,
                format!("the scheme {scheme}:// is not supported; use a local path, or s3://"),
            )),
        }
    }

    fn locate_in_s3(&self, bucket_and_key: &str) -> io::Result<Location> {
        let url = S3Url::parse(bucket_and_key)?;
        let file_system = match self.remote.lock().entry(url.format_root()) {
            Entry::Occupied(entry) => entry.get().clone(),
            Entry::Vacant(entry) => entry.insert(Arc::new(url.create_file_system()?)).clone(),
        };
        Ok(Location { file_system, path: url.to_path() })
    }

    /// Opens `file` as [`FileSystem::open_range`] does.
    pub fn open_range(&self, file: &InputFile, expected_range: Range<u64>) -> io::Result<Box<dyn Read + Send>> {
        let location = self.locate_path(file.path()).map_err(|error| io::Error::other(error.message))?;
        location.file_system.open_range(file, expected_range)
    }

    /// Opens `file` at its start, and decompresses it if its extension names a compression format.
    pub fn open_decompressed(&self, file: &InputFile) -> io::Result<Box<dyn Read>> {
        let reader = self.open_range(file, 0..0)?;
        match file.detect_compression().filter(|_| file.length() > 0) {
            Some(compression) => compression.create_decoder(reader),
            None => Ok(reader),
        }
    }
}
