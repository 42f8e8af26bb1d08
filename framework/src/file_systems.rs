//! Connects the crate `firesteel-storage` to this process's tasks, and to the API's error type.

use crate::{Error, Result};
use firesteel_executor::{report_io_retry, unwind_if_cancelled};
use firesteel_storage::{ErrorKind, FileSystemRegistry, InputFile, Location};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

pub(crate) static FILE_SYSTEMS: LazyLock<FileSystemRegistry> =
    LazyLock::new(|| FileSystemRegistry::new(&notify_task_of_retry));

/// Ends the current task if it has been cancelled, and otherwise reports that it waits for I/O.
fn notify_task_of_retry() {
    unwind_if_cancelled();
    report_io_retry();
}

pub(crate) fn convert_storage_error(error: firesteel_storage::Error) -> Error {
    match error.kind {
        ErrorKind::CommitRejected => Error::Cluster(error.message),
        _ => Error::Path { path: error.path, problem: error.message },
    }
}

/// Returns the files that the path, glob or list `input` names.
pub(crate) fn list_input_files(input: &Path) -> Result<Vec<InputFile>> {
    firesteel_storage::list_input_files(&FILE_SYSTEMS, input).map_err(convert_storage_error)
}

/// Creates a local `directory`, or checks that its bucket can be listed. Returns its absolute path or its URL.
pub(crate) fn create_checkpoint_directory(directory: &Path) -> Result<PathBuf> {
    let Location { file_system, path } = FILE_SYSTEMS.locate_path(directory).map_err(convert_storage_error)?;
    let convert_error = |error| Error::path(directory, format!("cannot store checkpoints here: {error}"));
    let absolute_path = file_system.resolve_output_path(&path).map_err(convert_error)?;
    file_system.create_directory(&absolute_path).map_err(convert_error)?;
    Ok(absolute_path)
}
