//! The directory that holds an app's checkpoints.

use crate::{Context, Result};
use std::path::{Path, PathBuf};

impl Context {
    /// Sets the directory under which [`Rdd::checkpoint`](crate::Rdd::checkpoint) writes, and creates it if necessary.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// # let scratch = tempfile::tempdir()?;
    /// # let directory = scratch.path().join("saved");
    /// sc.set_checkpoint_dir(&directory)?;
    /// assert!(sc.parallelize(1..=3).checkpoint()?.starts_with(&directory));
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    pub fn set_checkpoint_dir(&self, directory: impl AsRef<Path>) -> Result<()> {
        *self.checkpoint_dir().lock() = Some(crate::file_systems::create_checkpoint_directory(directory.as_ref())?);
        Ok(())
    }

    pub(crate) fn new_checkpoint_path(&self) -> Option<PathBuf> {
        Some(self.checkpoint_dir().lock().as_ref()?.join(format!("rdd-{}", uuid::Uuid::new_v4().simple())))
    }
}
