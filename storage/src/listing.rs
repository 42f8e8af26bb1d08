//! Resolves an input path, directory, glob or list to files, on any file system.

use crate::error::{Error, ErrorKind, Result};
use crate::file_system::FileSystem;
use crate::glob::{Candidate, expand_glob, is_visible};
use crate::input_file::InputFile;
use crate::metadata::FileStatus;
use crate::registry::{FileSystemRegistry, Location};
use rustix::io::Errno;
use std::io;
use std::path::{Path, PathBuf};

const NO_MATCH_ERROR: &str = "no file or directory matches this input; check the path";
const SUBDIRECTORY_ERROR: &str =
    "the input contains this subdirectory; to read inside subdirectories, use a glob such as */*";
const SPECIAL_FILE_ERROR: &str = "this is a pipe or device, which cannot be read twice; save it to a file first";

/// Returns the files that `input` names: a file, a directory, a glob, or a comma-separated list of those. List items
/// keep their order, and directories and globs are in path order. A path that exists is always taken literally.
///
/// After a transient error the listing starts again, so it never mixes the states before and after a rename.
pub fn list_input_files(registry: &FileSystemRegistry, input: &Path) -> Result<Vec<InputFile>> {
    registry.retrier.retry_user_path(|| {
        let mut files = Vec::new();
        for item in split_path_list(registry, input)? {
            let Location { file_system, path } = registry.locate_path(item)?;
            if path.as_os_str().is_empty() {
                return Err(Error::permanent(input, "an input path is empty"));
            }
            let pattern = file_system.resolve_input_path(&path).map_err(|error| Error::from_io_error(&path, error))?;
            append_matching_files(&*file_system, &pattern, &mut files)?;
        }
        Ok(files)
    })
}

/// Splits `input` at the commas that are not inside a glob's braces, unless `input` exists.
fn split_path_list<'a>(registry: &FileSystemRegistry, input: &'a Path) -> Result<Vec<&'a Path>> {
    let Some(text) = input.to_str().filter(|text| text.contains(',')) else { return Ok(vec![input]) };
    // A list of URLs causes no request.
    let is_url_list = text.matches(":/").count() > 1 && !input.exists();
    if !is_url_list
        && let Ok(location) = registry.locate_path(input)
        && path_exists(&location).map_err(|error| Error::from_io_error(input, error))?
    {
        return Ok(vec![input]);
    }
    let mut depth = 0_usize;
    let is_separator = |character| {
        match character {
            '{' => depth += 1,
            '}' => depth = depth.saturating_sub(1),
            _ => {}
        }
        character == ',' && depth == 0
    };
    Ok(text.split(is_separator).map(Path::new).collect())
}

fn path_exists(Location { file_system, path }: &Location) -> io::Result<bool> {
    Ok(file_system.stat(path)?.is_some() || file_system.list_directory(path)?.is_some())
}

fn append_matching_files(file_system: &dyn FileSystem, pattern: &Path, files: &mut Vec<InputFile>) -> Result<()> {
    let mut has_match = false;
    for candidate in expand_glob(file_system, pattern)? {
        has_match |= append_candidate_files(file_system, candidate, files)?;
    }
    if has_match {
        return Ok(());
    }
    let kind = if file_system.has_directories() { ErrorKind::MissingPath } else { ErrorKind::Permanent };
    Err(match file_system.format_missing_input_hint(pattern) {
        Some(hint) => Error::new(kind, pattern, format!("{NO_MATCH_ERROR}. {hint}")),
        None => Error::new(kind, pattern, NO_MATCH_ERROR),
    })
}

/// Appends `candidate` to `files` if it is a file, or its visible children if it is a directory. Returns whether it
/// exists.
pub(crate) fn append_candidate_files(
    file_system: &dyn FileSystem,
    candidate: Candidate,
    files: &mut Vec<InputFile>,
) -> Result<bool> {
    let status = complete_status(file_system, &candidate.path, candidate.status.clone())?;
    let may_be_directory = match &status {
        None | Some(FileStatus::Directory) => true,
        // Some object stores report a directory as an empty object, except in a listing.
        Some(FileStatus::File(metadata)) => metadata.length == 0 && !candidate.is_listed(),
        Some(FileStatus::Special) => false,
    };
    let path = &candidate.path;
    if may_be_directory
        && let Some(listing) = file_system.list_committed(path).map_err(|error| Error::from_io_error(path, error))?
    {
        for (name, status) in listing.into_iter().filter(|(name, _)| is_visible(name)) {
            let child = path.join(name);
            let status = complete_status(file_system, &child, status)?;
            files.push(create_input_file(child, status)?);
        }
        return Ok(true);
    }
    match status {
        Some(FileStatus::File(_) | FileStatus::Special) => files.push(create_input_file(candidate.path, status)?),
        _ if file_system.has_directories() && (status.is_some() || candidate.is_listed()) => {
            return Err(create_not_found_error(path));
        }
        _ => return candidate.check_listed_directory(file_system).map(|()| false),
    }
    Ok(true)
}

/// Returns `listed_status` if the listing gave one, and otherwise the result of [`FileSystem::stat`].
fn complete_status(
    file_system: &dyn FileSystem,
    path: &Path,
    listed_status: Option<FileStatus>,
) -> Result<Option<FileStatus>> {
    match listed_status {
        Some(status) => Ok(Some(status)),
        None => file_system.stat(path).map_err(|error| Error::from_io_error(path, error)),
    }
}

fn create_input_file(path: PathBuf, status: Option<FileStatus>) -> Result<InputFile> {
    match status {
        Some(FileStatus::File(metadata)) => Ok(InputFile::new(path, metadata)),
        Some(FileStatus::Directory) => Err(Error::permanent(&path, SUBDIRECTORY_ERROR)),
        Some(FileStatus::Special) => Err(Error::permanent(&path, SPECIAL_FILE_ERROR)),
        None => Err(create_not_found_error(&path)),
    }
}

/// Returns the error for a listed `path` that is missing: it has been removed, or is a dangling symbolic link.
fn create_not_found_error(path: &Path) -> Error {
    Error::from_io_error(path, Errno::NOENT.into())
}
