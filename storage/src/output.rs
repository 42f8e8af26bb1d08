//! The driver's and the tasks' sides of a save, on any file system.

use crate::committer::{CommitGuard, OutputCommitter, OutputConfig, OutputOptions, PendingFile, TaskAttempt};
use crate::compression::{Compression, Compressor};
use crate::error::{Error, ErrorKind, Result};
use crate::file_writer::FileWriter;
use crate::registry::{FileSystemRegistry, Location};
use std::io::{self, Write};
use std::path::Path;

/// The driver's side of a save. Dropping it without a successful commit aborts the save.
pub struct OutputJob {
    config: OutputConfig,
    committer: Box<dyn OutputCommitter>,
    needs_abort: bool,
}

impl OutputJob {
    /// Checks that `directory` may be written. Nothing is created until [`set_up`](Self::set_up).
    pub fn new(registry: &FileSystemRegistry, directory: &Path, options: OutputOptions) -> Result<Self> {
        let Location { file_system, path } = registry.locate_path(directory)?;
        if path.as_os_str().is_empty() {
            return Err(Error::new(ErrorKind::EmptyOutputPath, directory, "the path is empty"));
        }
        let directory = file_system.resolve_output_path(&path).map_err(|error| Error::from_save_error(&path, error))?;
        let config = OutputConfig::new(directory, options);
        let mut committer = file_system.create_committer(config.clone());
        committer.check_output()?;
        Ok(Self { config, committer, needs_abort: false })
    }

    /// Prepares for the tasks' writes, and returns the configuration that they pass to [`TaskFileWriter::create`].
    pub fn set_up(&mut self) -> Result<OutputConfig> {
        self.needs_abort = true;
        self.committer.set_up()?;
        Ok(self.config.clone())
    }

    /// Atomically publishes `files`, unless `guard` fails. They must come from one attempt of each task.
    pub fn commit(mut self, files: &[PendingFile], guard: CommitGuard) -> Result<()> {
        self.committer.commit(files, guard)?;
        self.needs_abort = false;
        Ok(())
    }
}

impl Drop for OutputJob {
    fn drop(&mut self) {
        if self.needs_abort {
            self.committer.abort();
        }
    }
}

/// Writes one file of a task attempt. It is not buffered.
pub struct TaskFileWriter(Compressor<Box<dyn FileWriter<PendingFile>>>);

impl TaskFileWriter {
    /// Creates a file whose name ends with `suffix`, followed by the extension of `compression`. See
    /// [`OutputCommitter::create_task_file`] for the valid suffixes.
    pub fn create(
        registry: &FileSystemRegistry,
        config: &OutputConfig,
        attempt: TaskAttempt,
        suffix: &str,
        compression: Option<Compression>,
    ) -> Result<Self> {
        let committer = registry.locate_path(config.directory())?.file_system.create_committer(config.clone());
        let suffix = [suffix, compression.map_or("", Compression::extension)].concat();
        let compressor =
            committer.create_task_file(attempt, &suffix).and_then(|file| Compressor::new(compression, file));
        compressor.map(Self).map_err(|error| config.convert_error(error))
    }

    /// Completes the file, and returns the value that the driver commits it by.
    pub fn finish(self) -> io::Result<PendingFile> {
        self.0.finish()?.finish()
    }
}

impl Write for TaskFileWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.get_writer().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.get_writer().flush()
    }
}
