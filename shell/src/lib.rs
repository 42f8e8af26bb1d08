//! The shell's host: the app that loads and runs entries, and keeps their variables.
//!
//! `firesteel shell` builds this crate with the user's compiler, as a shared library that every entry links to. It
//! reads and compiles the entries itself, and sends the host [`Request`]s.

pub mod bundle;
mod host;
mod show;
mod variables;

pub use host::serve;
pub use show::{Show, ShowDebug, ShowType, strip_module_paths};
pub use variables::{CopyIfAble, Copyable, NoCopy, TypeOf, Variables, infer_type, make_placeholder, type_of};

use serde::{Deserialize, Serialize};
use std::{collections::BTreeSet, error::Error, path::PathBuf};

/// Where one variable's value is kept. A variable that is defined again gets a new one.
pub type Slot = u64;

/// Holds `sc`.
pub const CONTEXT_SLOT: Slot = 0;

/// A line of JSON on the host's stdin, which is a socket.
#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Load a library of crates, which later entries link to.
    Depend(PathBuf),
    /// Load an entry's library, and call its `firesteel_entry`.
    Run(PathBuf),
    /// Drop the values in all other slots.
    Retain(BTreeSet<Slot>),
    /// Cancel the running entry's jobs. This alone gets no reply.
    Cancel,
}

/// The host's response to a request. The host also sends one when `sc` is ready.
#[derive(Serialize, Deserialize)]
pub struct Reply {
    /// The result of the request.
    pub outcome: Outcome,
    /// The slots that now hold a value.
    pub slots: BTreeSet<Slot>,
}

/// Success, or the text of an error or panic.
pub type Outcome = Result<(), String>;

/// What an entry's statements end with, so that a user's `return` cannot skip storing the variables.
pub struct EndOfEntry;

/// Runs an entry's statements.
pub fn attempt(statements: Box<dyn FnOnce() -> Result<EndOfEntry, Box<dyn Error>> + '_>) -> Outcome {
    firesteel_executor::panics::catch_panic(|| statements().map(drop).map_err(|error| error.to_string()))?
}
