//! Storing an RDD's partitions for later jobs, in the executors' caches or in a checkpoint.

use super::Rdd;
use crate::batch::Interrupt;
use crate::lineage::{CallSite, PartitionLayout};
use crate::{Data, Result, StorageLevel};
use firesteel_executor::Record;
use std::path::PathBuf;

impl<T: Record> Rdd<T> {
    /// Caches each partition in memory when it is first computed, so that later jobs read it without a copy. Partitions
    /// that do not fit in memory are written to disk. If the RDD already has a storage level, that level is unchanged.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let squares = sc.parallelize(1..=4).map(|n| n * n).cache();
    /// assert_eq!((squares.count()?, squares.reduce(|a, b| a + b)?), (4, Some(30)));
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    pub fn cache(&self) -> Self {
        self.node.persist(StorageLevel::MEMORY_AND_DISK);
        self.clone()
    }

    /// Like [`cache`](Self::cache), but with the storage level `level`. Fails if the RDD already has a different level:
    /// call [`unpersist`](Self::unpersist) first to change it.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// use firesteel::StorageLevel;
    ///
    /// let squares = sc.parallelize(1..=4).map(|n| n * n).persist(StorageLevel::DISK_ONLY.replicated())?;
    /// assert!(squares.persist(StorageLevel::MEMORY_ONLY).is_err());
    /// assert_eq!(squares.unpersist().storage_level(), None);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn persist(&self, level: StorageLevel) -> Result<Self> {
        if self.node.persist(level) == level {
            Ok(self.clone())
        } else {
            Err(CallSite::capture_caller("persist")
                .invalid_argument("this RDD already has a different storage level; call unpersist first"))
        }
    }

    /// Removes this RDD's storage level and frees its cached partitions. Later jobs recompute them.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let numbers = sc.parallelize(1..=4).cache();
    /// numbers.count()?;
    /// numbers.unpersist();
    /// assert!(sc.rdd_storage_info()?.is_empty());
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    pub fn unpersist(&self) -> &Self {
        self.node.unpersist();
        self
    }

    /// Returns the storage level, or `None` if the RDD is not persisted.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// assert_eq!(sc.parallelize(1..=4).cache().storage_level(), Some(firesteel::StorageLevel::MEMORY_AND_DISK));
    /// ```
    pub fn storage_level(&self) -> Option<StorageLevel> {
        self.node.persistence.level()
    }

    /// Computes this RDD now, once, and writes it durably to a new directory under the context's checkpoint directory.
    /// Later jobs read the RDD from there, and its lineage is truncated. The partitioner is preserved.
    ///
    /// Returns the path of the new directory, which remains after the app exits.
    /// [`Context::object_file`](crate::Context::object_file) can read it.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// # let directory = tempfile::tempdir()?;
    /// sc.set_checkpoint_dir(&directory)?;
    /// let squares = sc.parallelize(1..=3).map(|n| n * n);
    /// let path = squares.checkpoint()?;
    /// assert_eq!(squares.collect()?, [1, 4, 9]);
    /// assert_eq!(sc.object_file::<i32>(path).collect()?, [1, 4, 9]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn checkpoint(&self) -> Result<PathBuf>
    where
        T: Data,
    {
        let (call_site, mut checkpoint_state) = (CallSite::capture_caller("checkpoint"), self.node.checkpoint.lock());
        if let Some(Some(directory)) = &*checkpoint_state {
            return Ok(directory.clone());
        }
        let directory = self
            .context()
            .new_checkpoint_path()
            .ok_or_else(|| call_site.invalid_argument("call set_checkpoint_dir first"))?;
        self.save_checkpoint(call_site, &directory)?;
        let from_files = call_site.with_call_site(|| self.context().object_file::<T>(&directory));
        self.node.truncate_lineage(&*from_files.node.get_descriptor()?)?;
        *checkpoint_state = Some(Some(directory.clone()));
        Ok(directory)
    }

    /// Computes and caches this RDD now, and truncates its lineage. This is faster than
    /// [`checkpoint`](Self::checkpoint), but if a partition is lost or unpersisted, every job that needs it fails.
    /// [`cache`](Self::cache) is equally fast, and recovers lost partitions.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let squares = sc.parallelize(1..=3).map(|n| n * n);
    /// squares.local_checkpoint()?;
    /// assert_eq!((squares.dependencies()?, squares.collect()?), (vec![], vec![1, 4, 9]));
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn local_checkpoint(&self) -> Result<()> {
        let (call_site, mut checkpoint_state) =
            (CallSite::capture_caller("local_checkpoint"), self.node.checkpoint.lock());
        if checkpoint_state.is_some() {
            return Ok(());
        } else if !self.node.persist(StorageLevel::MEMORY_AND_DISK).uses_disk() {
            return Err(call_site.invalid_argument(
                "this RDD's storage level may drop partitions; persist it with a level that uses the disk",
            ));
        }
        call_site.with_call_site(|| self.count())?;
        let failing_source = Self::create_source(
            self.context(),
            call_site,
            || Ok(PartitionLayout::default()),
            (),
            |(), _, _| {
                Err(Interrupt::invalid_argument(
                    "this partition was lost, and has no lineage; use cache or checkpoint instead",
                ))
            },
        );
        self.node.truncate_lineage(&*failing_source.node.get_descriptor()?)?;
        *checkpoint_state = Some(None);
        Ok(())
    }

    /// Returns the directory that [`checkpoint`](Self::checkpoint) wrote, or `None` if there is none.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// # let scratch = tempfile::tempdir()?;
    /// # let directory = scratch.path().join("saved");
    /// sc.set_checkpoint_dir(&directory)?;
    /// let numbers = sc.parallelize(1..=3);
    /// assert_eq!(Some(numbers.checkpoint()?), numbers.checkpoint_file());
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    pub fn checkpoint_file(&self) -> Option<PathBuf> {
        self.node.checkpoint.lock().clone().flatten()
    }

    /// Returns whether [`checkpoint`](Self::checkpoint) or [`local_checkpoint`](Self::local_checkpoint) has truncated
    /// this RDD's lineage.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// assert!(!sc.parallelize(1..=3).cache().is_checkpointed());
    /// ```
    pub fn is_checkpointed(&self) -> bool {
        self.node.checkpoint.lock().is_some()
    }
}
