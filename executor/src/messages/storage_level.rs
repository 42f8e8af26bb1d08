use serde::{Deserialize, Serialize};

/// Where and in what form a persisted RDD's partitions are stored. A partition that is not stored is recomputed.
///
/// ```
/// # use firesteel_executor::StorageLevel;
/// assert!(StorageLevel::MEMORY_AND_DISK.uses_disk() && !StorageLevel::MEMORY_ONLY.uses_disk());
/// ```
#[derive(Serialize, Deserialize, Clone, Copy, PartialEq, Eq, Debug)]
pub struct StorageLevel {
    memory: bool,
    disk: bool,
    serialized: bool,
    replicated: bool,
}

impl StorageLevel {
    /// Stores partitions as records in memory. A partition that does not fit is not stored.
    pub const MEMORY_ONLY: Self = Self { memory: true, disk: false, serialized: false, replicated: false };
    /// Stores partitions serialized in memory, which is smaller for records that own heap memory. Each read decodes
    /// them.
    pub const MEMORY_ONLY_SER: Self = Self { serialized: true, ..Self::MEMORY_ONLY };
    /// Stores partitions as records in memory, and on disk if they do not fit. This is the level that `cache` uses.
    pub const MEMORY_AND_DISK: Self = Self { disk: true, ..Self::MEMORY_ONLY };
    /// Stores partitions serialized in memory, and on disk if they do not fit.
    pub const MEMORY_AND_DISK_SER: Self = Self { disk: true, ..Self::MEMORY_ONLY_SER };
    /// Stores partitions on disk.
    pub const DISK_ONLY: Self = Self { memory: false, ..Self::MEMORY_AND_DISK_SER };

    /// Returns this level with a replica on a second executor, whenever the app has one.
    ///
    /// ```
    /// # use firesteel_executor::StorageLevel;
    /// assert_ne!(StorageLevel::MEMORY_ONLY.replicated(), StorageLevel::MEMORY_ONLY);
    /// ```
    #[must_use]
    pub const fn replicated(self) -> Self {
        Self { replicated: true, ..self }
    }

    /// Returns this level with spilling to disk enabled.
    #[doc(hidden)]
    #[must_use]
    pub const fn with_disk(self) -> Self {
        Self { disk: true, ..self }
    }

    /// Whether partitions may be stored in memory.
    ///
    /// ```
    /// # use firesteel_executor::StorageLevel;
    /// assert!(!StorageLevel::DISK_ONLY.uses_memory());
    /// ```
    pub const fn uses_memory(self) -> bool {
        self.memory
    }

    /// Whether partitions may be stored on disk.
    ///
    /// ```
    /// # use firesteel_executor::StorageLevel;
    /// assert!(StorageLevel::DISK_ONLY.uses_disk());
    /// ```
    pub const fn uses_disk(self) -> bool {
        self.disk
    }

    /// Whether partitions are serialized even in memory.
    ///
    /// ```
    /// # use firesteel_executor::StorageLevel;
    /// assert!(StorageLevel::MEMORY_ONLY_SER.is_serialized());
    /// ```
    pub const fn is_serialized(self) -> bool {
        self.serialized
    }

    /// Whether a second executor stores a replica.
    ///
    /// ```
    /// # use firesteel_executor::StorageLevel;
    /// assert!(StorageLevel::DISK_ONLY.replicated().is_replicated());
    /// ```
    pub const fn is_replicated(self) -> bool {
        self.replicated
    }
}

/// Writes the name of the level's constant, followed by `_2` if it is replicated, as in Spark.
impl std::fmt::Display for StorageLevel {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        let medium = match (self.memory, self.disk) {
            (true, true) => "MEMORY_AND_DISK",
            (true, false) => "MEMORY_ONLY",
            (false, _) => "DISK_ONLY",
        };
        let suffix = if self.memory && self.serialized { "_SER" } else { "" };
        write!(formatter, "{medium}{suffix}{}", if self.replicated { "_2" } else { "" })
    }
}
