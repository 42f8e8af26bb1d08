//! Runs one process for the master: downloads its files, prepares its sandbox, feeds its stdin, and reports its exit.

mod downloads;
mod lifecycle;
mod spawn_spec;
mod stdin_writer;

pub use lifecycle::{Process, launch_process};
pub use spawn_spec::FileHashCache;
