//! A file system on any [`ObjectStore`]. A directory is a common prefix of keys.

mod manifest;
mod manifest_committer;
mod reader;
mod runtime;
mod writer;

use crate::committer::{OutputCommitter, OutputConfig};
use crate::file_system::FileSystem;
use crate::file_writer::{Durability, FileWriter};
use crate::input_file::InputFile;
use crate::metadata::{FileMetadata, FileStatus, FileVersion, Listing};
use futures_util::StreamExt;
use object_store::path::Path as Key;
use object_store::{ObjectMeta, ObjectStore, ObjectStoreExt};
use runtime::block_on;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::{ops::Range, sync::Arc, time::Duration};

/// How long a request is retried. This is long enough for a server to restart.
pub(crate) const RETRY_TIMEOUT: Duration = Duration::from_secs(60);
/// No object has a longer key, and stores reject requests for one.
const MAX_KEY_BYTES: usize = 1024;

/// Converts a store's error to one whose message says how to configure that store.
pub(crate) type ErrorConverter = fn(object_store::Error) -> io::Error;

#[derive(Clone)]
pub(crate) struct ObjectFileSystem {
    /// The URL of the bucket, with a trailing slash.
    pub root: PathBuf,
    pub store: Arc<dyn ObjectStore>,
    pub convert_error: ErrorConverter,
}

impl ObjectFileSystem {
    fn parse_key(&self, url: &Path) -> io::Result<Key> {
        let key = url.strip_prefix(&self.root).map_err(io::Error::other)?;
        Key::parse(key.to_string_lossy()).map_err(io::Error::other)
    }
}

fn convert_metadata(object: ObjectMeta) -> FileStatus {
    let version = object.e_tag.map_or(FileVersion::Unknown, FileVersion::ETag);
    FileStatus::File(FileMetadata { length: object.size, version })
}

impl FileSystem for ObjectFileSystem {
    fn get_root(&self) -> &Path {
        &self.root
    }

    fn has_directories(&self) -> bool {
        false
    }

    fn stat(&self, path: &Path) -> io::Result<Option<FileStatus>> {
        let key = self.parse_key(path)?;
        if !(1..=MAX_KEY_BYTES).contains(&key.as_ref().len()) {
            return Ok(None);
        }
        match block_on(self.store.head(&key)) {
            Ok(object) => Ok(Some(convert_metadata(object))),
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            // A HEAD response has no body, so a listing request gives a more specific error.
            Err(error @ object_store::Error::PermissionDenied { .. }) => {
                self.list_directory(path).and(Err((self.convert_error)(error)))
            }
            Err(error) => Err((self.convert_error)(error)),
        }
    }

    fn list_directory(&self, directory: &Path) -> io::Result<Option<Listing>> {
        let prefix = self.parse_key(directory)?;
        if prefix.as_ref().len() > MAX_KEY_BYTES {
            return Ok(None);
        }
        let response = block_on(self.store.list_with_delimiter(Some(&prefix))).map_err(self.convert_error)?;
        let get_name = |key: &Key| key.filename().unwrap_or_default().into();
        let mut listing = Listing::new();
        for key in &response.common_prefixes {
            listing.insert(get_name(key), Some(FileStatus::Directory));
        }
        // Web consoles represent a directory as an empty object with the directory's name.
        for object in response.objects.into_iter().filter(|object| object.location != prefix) {
            listing.insert(get_name(&object.location), Some(convert_metadata(object)));
        }
        Ok((!listing.is_empty()).then_some(listing))
    }

    fn list_committed(&self, directory: &Path) -> io::Result<Option<Listing>> {
        let Some(mut listing) = self.list_directory(directory)? else { return Ok(None) };
        manifest::retain_committed(self, directory, &mut listing)?;
        Ok(Some(listing))
    }

    fn open_range(&self, file: &InputFile, expected_range: Range<u64>) -> io::Result<Box<dyn Read + Send>> {
        Ok(Box::new(reader::ObjectReader::open(self, file, expected_range)?))
    }

    /// A finished object is always durable.
    fn create_file(&self, path: &Path, _: Durability) -> io::Result<Box<dyn FileWriter>> {
        Ok(Box::new(writer::ObjectWriter::create(self, path)?))
    }

    fn create_directory(&self, directory: &Path) -> io::Result<()> {
        let first_object = block_on(self.store.list(Some(&self.parse_key(directory)?)).next());
        first_object.transpose().map_err(self.convert_error)?;
        Ok(())
    }

    fn create_committer(&self, config: OutputConfig) -> Box<dyn OutputCommitter> {
        Box::new(manifest_committer::ManifestCommitter::new(self.clone(), config))
    }
}
