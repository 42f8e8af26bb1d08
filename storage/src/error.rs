//! The error of a storage operation. Its kind selects the recovery.

use rustix::io::Errno;
use std::path::{Path, PathBuf};
use std::{fmt::Display, io};

/// The result of a storage operation.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failed operation on a path.
#[derive(thiserror::Error, Debug)]
#[error("{}: {message}", path.display())]
pub struct Error {
    /// The class of the failure.
    pub kind: ErrorKind,
    /// The path, pattern or URL.
    pub path: PathBuf,
    /// The cause, without the path.
    pub message: String,
}

/// The class of an [`Error`].
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum ErrorKind {
    /// Another attempt would fail in the same way.
    Permanent,
    /// Another attempt may succeed, as after `EIO` or `ESTALE` on a network file system.
    Transient,
    /// The path does not exist. It may be mistyped, or one of its directories may be renamed temporarily.
    MissingPath,
    /// The path of the output directory is empty.
    EmptyOutputPath,
    /// The [`CommitGuard`](crate::CommitGuard) rejected the commit.
    CommitRejected,
}

impl ErrorKind {
    /// Classifies `error`. Only the operating system's errors are retried, because an object store's client has already
    /// retried its own.
    pub(crate) fn from_io_error(error: &io::Error) -> Self {
        match Errno::from_io_error(error) {
            Some(Errno::NOENT | Errno::NOTDIR | Errno::NAMETOOLONG | Errno::LOOP) => Self::MissingPath,
            None
            | Some(
                Errno::ACCESS
                | Errno::PERM
                | Errno::EXIST
                | Errno::ISDIR
                | Errno::INVAL
                | Errno::ROFS
                | Errno::NOSPC
                | Errno::DQUOT
                | Errno::FBIG,
            ) => Self::Permanent,
            Some(_) => Self::Transient,
        }
    }

    /// Returns whether the operation may succeed later without the user's help.
    pub fn is_retryable(self) -> bool {
        matches!(self, Self::Transient | Self::MissingPath)
    }
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, path: &Path, message: impl Display) -> Self {
        Self { kind, path: path.into(), message: message.to_string() }
    }

    pub(crate) fn permanent(path: &Path, message: impl Display) -> Self {
        Self::new(ErrorKind::Permanent, path, message)
    }

    /// Classifies `error`, which occurred at `path`.
    pub fn from_io_error(path: &Path, error: io::Error) -> Self {
        Self::new(ErrorKind::from_io_error(&error), path, error)
    }

    /// Classifies `error`, which occurred during a save to `directory`.
    pub fn from_save_error(directory: &Path, error: io::Error) -> Self {
        Self::new(ErrorKind::from_io_error(&error), directory, format!("cannot save here: {error}"))
    }
}
