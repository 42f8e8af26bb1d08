//! Commits output to an object store without renaming. Each task attempt writes its files under unique names, and one
//! conditional write of `_SUCCESS` then lists the committed ones.

use super::manifest::{Manifest, format_save_infix, is_firesteel_part};
use super::runtime::block_on;
use super::{ObjectFileSystem, RETRY_TIMEOUT};
use crate::committer::{
    CommitGuard, OutputCommitter, OutputConfig, PendingFile, PendingFileWriter, SUCCESS_FILE, TaskAttempt,
};
use crate::error::Result;
use crate::file_system::FileSystem;
use crate::file_writer::FileWriter;
use crate::metadata::{FileStatus, Listing};
use backon::{BlockingRetryable, ExponentialBuilder};
use futures_util::{StreamExt, stream};
use object_store::{Error as StoreError, PutMode, PutPayload, UpdateVersion};
use std::time::{Duration, Instant};
use std::{ffi::OsStr, io};

const MANIFEST_BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_jitter()
    .with_min_delay(Duration::from_millis(100))
    .with_max_delay(Duration::from_secs(1))
    .without_max_times();
const CONCURRENT_COMMIT_ERROR: &str =
    "another save to this directory finished first; use another directory, or save again with `overwrite`";

pub(super) struct ManifestCommitter {
    file_system: ObjectFileSystem,
    config: OutputConfig,
    /// The state that `_SUCCESS` must still have at the commit.
    condition: PutMode,
    may_be_committed: bool,
}

impl ManifestCommitter {
    pub fn new(file_system: ObjectFileSystem, config: OutputConfig) -> Self {
        Self { file_system, config, condition: PutMode::Create, may_be_committed: false }
    }

    fn list_output(&self) -> Result<Listing> {
        let listing = self.file_system.list_directory(self.config.directory());
        Ok(listing.map_err(|error| self.config.convert_error(error))?.unwrap_or_default())
    }

    /// Writes `manifest`, unless another save has committed since [`check_output`](Self::check_output).
    fn publish_manifest(&mut self, manifest: &Manifest) -> io::Result<()> {
        self.may_be_committed = true;
        // If the response to a successful write is lost, its retry fails the condition. The stored manifest reveals
        // that case.
        if self.put_manifest(manifest)?
            || Manifest::read(&self.file_system, self.config.directory())?.as_ref() == Some(manifest)
        {
            return Ok(());
        }
        self.may_be_committed = false;
        Err(io::Error::other(CONCURRENT_COMMIT_ERROR))
    }

    /// Writes `manifest` conditionally, and returns whether the condition held. This retries, because the library does
    /// not repeat an interrupted conditional write.
    fn put_manifest(&self, manifest: &Manifest) -> io::Result<bool> {
        let key = self.file_system.parse_key(&self.config.directory().join(SUCCESS_FILE))?;
        let body = PutPayload::from(serde_json::to_vec(manifest)?);
        let start = Instant::now();
        let put = || block_on(self.file_system.store.put_opts(&key, body.clone(), self.condition.clone().into()));
        let should_retry =
            |error: &StoreError| matches!(error, StoreError::Generic { .. }) && start.elapsed() < RETRY_TIMEOUT;
        match put.retry(MANIFEST_BACKOFF).when(should_retry).call() {
            Ok(_) => Ok(true),
            Err(StoreError::AlreadyExists { .. } | StoreError::Precondition { .. }) => Ok(false),
            Err(error) => Err((self.file_system.convert_error)(error)),
        }
    }

    /// Deletes the objects of `listing` that `should_delete` selects. Errors are ignored, because readers skip
    /// uncommitted part files.
    fn delete_objects(&self, listing: &Listing, should_delete: impl Fn(&OsStr) -> bool) {
        let keys = listing
            .iter()
            .filter(|(name, status)| matches!(status, Some(FileStatus::File(_))) && should_delete(name))
            .filter_map(|(name, _)| self.file_system.parse_key(&self.config.directory().join(name)).ok());
        let keys = Vec::from_iter(keys.map(Ok));
        block_on(self.file_system.store.delete_stream(stream::iter(keys).boxed()).count());
    }
}

impl OutputCommitter for ManifestCommitter {
    /// The part files of a killed save are allowed, and the commit deletes them.
    fn check_output(&mut self) -> Result<()> {
        let listing = self.list_output()?;
        if listing.is_empty() {
            let status =
                self.file_system.stat(self.config.directory()).map_err(|error| self.config.convert_error(error))?;
            if matches!(status, Some(FileStatus::File(metadata)) if metadata.length > 0) {
                self.config.check_overwrite(None)?;
            }
        } else if !listing.keys().all(|name| is_firesteel_part(name)) {
            self.config.check_overwrite(Some(&listing))?;
        }
        if let Some(Some(FileStatus::File(metadata))) = listing.get(OsStr::new(SUCCESS_FILE)) {
            self.condition = PutMode::Update(UpdateVersion { e_tag: metadata.version.get_etag(), version: None });
        }
        Ok(())
    }

    /// Tasks write directly to the output directory, which need not be created.
    fn set_up(&mut self) -> Result<()> {
        Ok(())
    }

    fn create_task_file(&self, attempt: TaskAttempt, suffix: &str) -> io::Result<Box<dyn FileWriter<PendingFile>>> {
        let name =
            format!("{}{}{}{suffix}", attempt.format_file_stem(), format_save_infix(self.config.save_id), attempt.id);
        let writer =
            self.file_system.create_file(&self.config.directory().join(&name), self.config.options.durability)?;
        Ok(Box::new(PendingFileWriter { writer, file: PendingFile { name, attempt_id: attempt.id } }))
    }

    fn commit(&mut self, files: &[PendingFile], guard: CommitGuard) -> Result<()> {
        let manifest = Manifest::new(files.iter().map(|file| file.name.clone()).collect());
        // List before the commit, so that the part files of a save that starts afterwards are not deleted.
        let listing = self.list_output()?;
        if let Some(missing_part) = manifest.find_missing_part(&listing) {
            return Err(self.config.convert_error(io::Error::other(format!(
                "the part file {missing_part} is missing; check that all hosts use the same store, and that no other \
                 save writes here"
            ))));
        }
        self.config.check_guard(guard)?;
        self.publish_manifest(&manifest).map_err(|error| self.config.convert_error(error))?;
        self.delete_objects(&listing, manifest.match_uncommitted_parts());
        Ok(())
    }

    fn abort(&mut self) {
        if !self.may_be_committed
            && let Ok(listing) = self.list_output()
        {
            let save_infix = format_save_infix(self.config.save_id);
            self.delete_objects(&listing, |name| name.to_string_lossy().contains(&save_infix));
        }
    }
}
