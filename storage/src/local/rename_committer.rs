//! Commits output on a disk. Tasks write their files to a hidden staging directory, and one rename publishes them.

use super::LocalFileSystem;
use super::path_resolution::SHARE_OUTPUT_HINT;
use crate::committer::{
    CommitGuard, OutputCommitter, OutputConfig, PendingFile, PendingFileWriter, SUCCESS_FILE, TaskAttempt,
};
use crate::error::{Error, ErrorKind, Result};
use crate::file_system::FileSystem;
use crate::file_writer::{Durability, FileWriter};
use firesteel_protocol::get_host_name;
use rustix::fs::{CWD, RenameFlags, renameat_with};
use rustix::io::Errno;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

const STAGING_PREFIX: &str = ".firesteel-saving-";
/// The lock is a file in the staging directory, because NFS locks only what is open for writing.
const LOCK_FILE: &str = "lock";

pub(super) struct RenameCommitter {
    file_system: LocalFileSystem,
    config: OutputConfig,
    /// A sibling of the output directory, so that both are on the same mount.
    staging_directory: PathBuf,
    /// Held by the driver while `staging_directory` is in use.
    lock: Option<File>,
}

impl RenameCommitter {
    pub fn new(file_system: LocalFileSystem, config: OutputConfig) -> Self {
        let staging_directory = config.directory().with_file_name(format!("{STAGING_PREFIX}{:016x}", config.save_id));
        Self { file_system, config, staging_directory, lock: None }
    }

    fn get_staged_path(&self, file: &PendingFile) -> PathBuf {
        self.staging_directory.join(format!("attempt-{}-{}", file.attempt_id, file.name))
    }

    /// Returns whether the output directory exists. Fails if it exists and may not be replaced.
    fn check_existing_output(&self) -> Result<bool> {
        let directory = self.config.directory();
        let Ok(metadata) = directory.symlink_metadata() else { return Ok(false) };
        let listing = if metadata.is_dir() && self.config.options.overwrite {
            let listing = self.file_system.retrier.retry_io(|| self.file_system.list_directory(directory));
            listing.map_err(|error| self.config.convert_error(error))?
        } else {
            None
        };
        self.config.check_overwrite(listing.as_ref())?;
        Ok(true)
    }

    /// Creates the staging directory, and returns its lock.
    fn create_staging_directory(&self) -> io::Result<File> {
        remove_abandoned_staging_directories(self.config.directory().parent().ok_or(io::ErrorKind::InvalidInput)?);
        self.file_system.create_directory(&self.staging_directory)?;
        // The lock file is renamed only after it is locked, so no other driver finds it unlocked. On a file system
        // without locks, the other drivers' `try_lock` fails too, and they remove no directory.
        let new_lock_path = self.staging_directory.join("new");
        let lock = File::create(&new_lock_path)?;
        let _ = lock.try_lock();
        fs::rename(new_lock_path, self.staging_directory.join(LOCK_FILE))?;
        Ok(lock)
    }

    /// Creates `directory` with the final contents of the output.
    fn assemble_output(&self, directory: &Path, files: &[PendingFile]) -> io::Result<()> {
        let retrier = self.file_system.retrier;
        retrier.retry_io(|| fs::create_dir(directory))?;
        for file in files {
            retrier.retry_io(|| fs::rename(self.get_staged_path(file), directory.join(&file.name)))?;
        }
        self.file_system.create_file(&directory.join(SUCCESS_FILE), Durability::Cached)?.finish()?;
        self.sync_directory(directory)
    }

    /// Renames `assembled_directory` to the output directory. Any earlier output moves into the staging directory.
    fn publish_output(&self, assembled_directory: &Path, guard: CommitGuard) -> Result<()> {
        self.config.check_guard(guard)?;
        let flags = if self.check_existing_output()? { RenameFlags::EXCHANGE } else { RenameFlags::NOREPLACE };
        let result = match renameat_with(CWD, assembled_directory, CWD, self.config.directory(), flags) {
            // NFS supports neither flag. A plain rename can replace only an empty directory.
            Err(Errno::INVAL) => fs::rename(assembled_directory, self.config.directory()),
            result => result.map_err(io::Error::from),
        };
        result.map_err(|error| self.config.convert_error(error))
    }

    fn sync_directory(&self, directory: &Path) -> io::Result<()> {
        match self.config.options.durability {
            Durability::Cached => Ok(()),
            Durability::Synced => self.file_system.retrier.retry_io(|| File::open(directory))?.sync_all(),
        }
    }

    fn remove_staging_directory(&mut self) {
        // A cancelled attempt may create its file during the removal.
        let _ = (0..3).any(|_| fs::remove_dir_all(&self.staging_directory).is_ok());
        drop(self.lock.take());
    }
}

impl OutputCommitter for RenameCommitter {
    fn check_output(&mut self) -> Result<()> {
        self.check_existing_output()?;
        Ok(())
    }

    fn set_up(&mut self) -> Result<()> {
        let create_directory = || self.create_staging_directory().map_err(|error| self.config.convert_error(error));
        self.lock = Some(self.file_system.retrier.retry_user_path(create_directory)?);
        Ok(())
    }

    fn create_task_file(&self, attempt: TaskAttempt, suffix: &str) -> io::Result<Box<dyn FileWriter<PendingFile>>> {
        let file = PendingFile { name: attempt.format_file_stem() + suffix, attempt_id: attempt.id };
        match self.file_system.create_file(&self.get_staged_path(&file), self.config.options.durability) {
            // Only the driver creates the staging directory.
            Err(error) if error.kind() == io::ErrorKind::NotFound => Err(io::Error::other(format!(
                "host {} does not share this directory with the driver; {SHARE_OUTPUT_HINT}",
                get_host_name()
            ))),
            writer => Ok(Box::new(PendingFileWriter { writer: writer?, file })),
        }
    }

    fn commit(&mut self, files: &[PendingFile], guard: CommitGuard) -> Result<()> {
        let convert_error = |error| self.config.convert_error(error);
        let assembled_directory = self.staging_directory.join("parts");
        self.assemble_output(&assembled_directory, files).map_err(convert_error)?;
        // After any other error the rename may have taken effect, and a second exchange would undo it.
        let is_missing_path = |error: &Error| error.kind == ErrorKind::MissingPath;
        self.file_system.retrier.retry_when(is_missing_path, || self.publish_output(&assembled_directory, guard))?;
        self.sync_directory(&self.config.directory().join("..")).map_err(convert_error)?;
        self.remove_staging_directory();
        Ok(())
    }

    fn abort(&mut self) {
        self.remove_staging_directory();
    }
}

/// Removes the staging directories that killed drivers left in `parent`.
fn remove_abandoned_staging_directories(parent: &Path) {
    for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
        let is_staging = entry.file_name().as_encoded_bytes().starts_with(STAGING_PREFIX.as_bytes());
        let open_lock = || File::options().write(true).open(entry.path().join(LOCK_FILE));
        if is_staging && open_lock().is_ok_and(|lock| lock.try_lock().is_ok()) {
            let _ = fs::remove_dir_all(entry.path());
        }
    }
}
