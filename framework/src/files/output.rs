//! Output for every format. Tasks write part files that are invisible to readers, and the driver then commits them
//! atomically.

use crate::batch::{Interrupt, OperatorResult};
use crate::file_systems::{FILE_SYSTEMS, convert_storage_error};
use crate::lineage::CallSite;
use crate::pipeline::PartitionContext;
use crate::rdd::OperatorState;
use crate::{Data, Rdd, Result, Ship, TaskError};
use firesteel_scheduler::driver::fencing::confirm_current_driver;
use firesteel_storage::{
    Compression, Durability, Error as StorageError, ErrorKind, OutputConfig, OutputJob, OutputOptions, PendingFile,
    TaskAttempt, TaskFileWriter,
};
use serde::{Deserialize, Serialize};
use std::io::{self, BufWriter};
use std::path::{Path, PathBuf};

const WRITE_BUFFER_BYTES: usize = 256 << 10;

/// Options for saving an RDD, as in [`Rdd::save_as_text_file_with`].
///
/// ```
/// # let sc = firesteel::Context::local(2);
/// # let scratch = tempfile::tempdir()?;
/// # let path = scratch.path().join("data");
/// sc.parallelize([1]).save_as_text_file(&path)?;
/// let options = firesteel::SaveOptions { overwrite: true, ..Default::default() };
/// sc.parallelize([2]).save_as_text_file_with(&path, options)?;
/// assert_eq!(sc.text_file(&path).collect()?, ["2"]);
/// # Ok::<(), firesteel::Error>(())
/// ```
#[derive(Clone, Copy, Default, Debug)]
pub struct SaveOptions {
    /// Atomically replace the output of an earlier save. A directory that contains any other file is never replaced.
    pub overwrite: bool,
    /// Compress each part file, and append the matching extension. Readers decompress it automatically.
    pub compression: Option<Compression>,
}

/// The settings that an output format determines, in addition to the user's `SaveOptions`.
#[derive(Clone, Copy)]
pub(super) struct OutputFormat {
    /// The extension of each part file, which precedes the compression's extension.
    pub extension: &'static str,
    pub durability: Durability,
}

impl OutputFormat {
    pub fn with_extension(extension: &'static str) -> Self {
        Self { extension, durability: Durability::Cached }
    }
}

/// The settings that each task of a save needs to create its part file.
#[derive(Serialize, Deserialize, Clone)]
struct PartFileConfig {
    output: OutputConfig,
    partition_count: usize,
    extension: String,
    compression: Option<Compression>,
}

/// A part file that is being written.
pub(super) struct PartFileWriter {
    pub directory: PathBuf,
    pub writer: BufWriter<TaskFileWriter>,
}

impl PartFileWriter {
    /// Creates the part file of the current task attempt. The driver commits only the file of the attempt whose result
    /// it accepted.
    fn create(config: &PartFileConfig, partition: &PartitionContext) -> OperatorResult<Self> {
        let PartFileConfig { output, partition_count, extension, compression } = config;
        let attempt = TaskAttempt {
            id: partition.task.task().id.0,
            partition: partition.index,
            partition_count: *partition_count,
        };
        let file = TaskFileWriter::create(&FILE_SYSTEMS, output, attempt, extension, *compression)
            .map_err(create_write_failure)?;
        Ok(Self { directory: output.directory().into(), writer: BufWriter::with_capacity(WRITE_BUFFER_BYTES, file) })
    }

    fn finish(self) -> OperatorResult<PendingFile> {
        let file = self.writer.into_inner().map_err(io::IntoInnerError::into_error).and_then(TaskFileWriter::finish);
        file.map_err(|error| create_write_failure(StorageError::from_save_error(&self.directory, error)))
    }

    #[cold]
    pub fn create_task_error(&self, error: io::Error) -> Interrupt {
        create_write_error(&self.directory, error)
    }

    /// Calls `write` for each record of `partition`, and returns the record count.
    #[inline]
    pub fn write_records<T: Data>(
        &mut self,
        partition: &PartitionContext,
        mut write: impl FnMut(&T, &mut BufWriter<TaskFileWriter>) -> io::Result<()>,
    ) -> OperatorResult<usize> {
        let mut record_count = 0;
        partition.try_for_each_record(0, |record| {
            record_count += 1;
            write(record, &mut self.writer).map_err(|error| match error.kind() {
                io::ErrorKind::InvalidData => Interrupt::fatal(format!("a record cannot be saved: {error}")),
                _ => self.create_task_error(error),
            })
        })?;
        Ok(record_count)
    }
}

pub(super) fn create_write_error(directory: &Path, error: io::Error) -> Interrupt {
    create_write_failure(StorageError::from_io_error(directory, error))
}

/// A part file cannot be resumed after a failed write, so a transient error retries the task, which writes a new file.
fn create_write_failure(error: StorageError) -> Interrupt {
    if error.kind.is_retryable() { TaskError::from(error).into() } else { Interrupt::fatal(error) }
}

impl<T: Data> Rdd<T> {
    /// Runs a job in which `write` fills each part file and returns its record count, and then commits the output.
    /// Returns the total record count.
    pub(super) fn save_parts<S: OperatorState>(
        &self,
        call_site: CallSite,
        directory: &Path,
        options: SaveOptions,
        format: OutputFormat,
        state: S,
        write: impl Fn(&S, &PartitionContext, &mut PartFileWriter) -> OperatorResult<usize> + Ship + Copy,
    ) -> Result<usize> {
        let mut job = create_output_job(call_site, directory, options, format)?;
        let partition_count = self.num_partitions()?;
        let config = PartFileConfig {
            output: job.set_up().map_err(convert_storage_error)?,
            partition_count,
            extension: format.extension.into(),
            compression: options.compression,
        };
        let task_results = self.run_tasks(call_site, None, (config, state), move |(config, state), partition| {
            let mut part_writer = PartFileWriter::create(config, partition)?;
            let record_count = write(state, partition, &mut part_writer)?;
            Ok((part_writer.finish()?, record_count))
        })?;
        commit_output(job, task_results)
    }
}

fn create_output_job(
    call_site: CallSite,
    directory: &Path,
    options: SaveOptions,
    format: OutputFormat,
) -> Result<OutputJob> {
    let options = OutputOptions { overwrite: options.overwrite, durability: format.durability };
    OutputJob::new(&FILE_SYSTEMS, directory, options).map_err(|error| match error.kind {
        ErrorKind::EmptyOutputPath => call_site.invalid_argument(error.message),
        _ => convert_storage_error(error),
    })
}

/// Commits the part file of each of `task_results`, and returns the sum of their record counts.
fn commit_output(job: OutputJob, task_results: Vec<(PendingFile, usize)>) -> Result<usize> {
    let (files, record_counts): (Vec<_>, Vec<_>) = task_results.into_iter().unzip();
    let guard = || confirm_current_driver().map_err(|error| error.to_string());
    job.commit(&files, &guard).map_err(convert_storage_error)?;
    Ok(record_counts.into_iter().sum())
}
