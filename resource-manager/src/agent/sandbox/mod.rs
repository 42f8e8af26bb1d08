//! The directories of apps and their processes, and how long they are kept.

mod retention;
mod work_directory;

pub use retention::TaskLogs;
pub use work_directory::{
    AppDirectory, WorkDirectory, copy_program, create_directory, list_missing_parents, remove_in_background,
};
