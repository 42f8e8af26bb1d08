//! Resolves input and output paths in a cluster whose hosts may not share a disk.

use firesteel_protocol::{FILES_VARIABLE, WORKING_DIRECTORY_VARIABLE, get_host_name};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{env, io};

const SANDBOX_VARIABLE: &str = "MESOS_SANDBOX";

pub(super) const SHARE_INPUT_HINT: &str =
    "put it on a disk that all hosts share or on s3://, or send each file with --file and name it";
pub(super) const SHARE_OUTPUT_HINT: &str = "save to a disk that all hosts share, or to s3://";

fn get_path_variable(variable: &str) -> Option<PathBuf> {
    env::var_os(variable).map(PathBuf::from)
}

/// Returns this host's name if an agent started this process, in which case the user may be on another host.
pub(super) fn get_remote_host() -> Option<String> {
    env::var_os(SANDBOX_VARIABLE).map(|_| get_host_name())
}

/// Returns the directory that the app was submitted from, if the app runs in its sandbox instead.
fn get_submission_directory() -> Option<PathBuf> {
    let directory = get_path_variable(WORKING_DIRECTORY_VARIABLE)?;
    (env::current_dir().ok()? == get_path_variable(SANDBOX_VARIABLE)?.canonicalize().ok()?).then_some(directory)
}

/// Returns the absolute path of an input. A sandbox has only some of the user's files, so a glob or a directory is
/// resolved against the submission directory, unless the app created that directory.
pub(super) fn resolve_input_path(path: &Path) -> io::Result<PathBuf> {
    let is_created_by_app =
        || path.is_dir() && path.file_name().is_some() && !get_distributed_file(path).is_some_and(|copy| copy.exists());
    match get_submission_directory() {
        Some(directory) if !path.is_file() && !is_created_by_app() => std::path::absolute(directory.join(path)),
        _ => std::path::absolute(path),
    }
}

/// Returns the hint for the error about an input that is missing on this host.
pub(super) fn format_missing_input_hint(path: &Path) -> String {
    match path.file_name().filter(|name| get_distributed_file(name.as_ref()).is_some_and(|copy| copy.is_file())) {
        Some(name) => format!("read the file that was sent along as {name:?}"),
        None => SHARE_INPUT_HINT.into(),
    }
}

/// Returns the absolute path of an output. A relative path never resolves into the sandbox, where users would miss it.
pub(super) fn resolve_output_path(path: &Path) -> io::Result<PathBuf> {
    match get_submission_directory().filter(|_| path.is_relative()) {
        Some(directory) if directory.is_dir() => std::path::absolute(directory.join(path)),
        Some(directory) => Err(io::Error::other(format!(
            "host {} has no directory {}; {SHARE_OUTPUT_HINT}",
            get_host_name(),
            directory.display()
        ))),
        None => std::path::absolute(path),
    }
}

/// Returns the path of this host's copy of a file that was distributed with `--file`.
pub(super) fn get_distributed_file(name: &Path) -> Option<PathBuf> {
    Some(get_path_variable(FILES_VARIABLE)?.join(name))
}

/// Returns the name under which `path` was distributed with `--file`, unless it has been modified since.
pub(super) fn find_distributed_name(path: &Path) -> Option<PathBuf> {
    let copies = get_path_variable(FILES_VARIABLE)?;
    let sandbox = get_path_variable(SANDBOX_VARIABLE).and_then(|sandbox| sandbox.canonicalize().ok());
    let roots = [
        Some(copies.clone()),
        sandbox,
        get_submission_directory().map_or(get_path_variable(WORKING_DIRECTORY_VARIABLE), |_| None),
    ];
    let name = roots.iter().flatten().find_map(|root| path.strip_prefix(root).ok())?;
    let get_change_time = |path: &Path| path.metadata().ok().map(|file| (file.ctime(), file.ctime_nsec()));
    (!name.starts_with("..") && get_change_time(path)? <= get_change_time(&copies.join(name))?).then(|| name.into())
}
