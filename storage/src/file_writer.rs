//! The interface for writing one file.

use serde::{Deserialize, Serialize};
use std::io::{self, Write};

/// Whether a finished file must survive a power failure.
#[derive(Serialize, Deserialize, Clone, Copy, PartialEq, Eq, Debug)]
pub enum Durability {
    /// The file may still be in the page cache.
    Cached,
    /// The file is synced to stable storage.
    Synced,
}

/// A file that is being written. After an error, or if the writer is dropped, the file is incomplete or absent.
pub trait FileWriter<T = ()>: Write + Send {
    /// Completes the file.
    fn finish(self: Box<Self>) -> io::Result<T>;
}
