//! Resilient distributed datasets (RDDs), on this machine's cores or on a shared Firesteel cluster.
//!
//! ```
//! fn main() -> firesteel::Result<()> {
//!     firesteel::run(|sc| {
//!         let words = sc.parallelize(["flint", "steel", "flint"].map(String::from));
//!         let counts = words.map(|word| (word.clone(), 1)).reduce_by_key(|a, b| a + b);
//!         assert_eq!(counts.lookup(&"flint".to_string())?, [2]);
//!         Ok(())
//!     })
//! }
//! ```
//!
//! Start at [`run`], [`Context`] and [`Rdd`]. A closure that uses a variable from outside needs [`capture!`].

#![expect(clippy::redundant_closure, reason = "a closure that is passed on as `&F` is not inlined into its loop")]

mod accumulator;
mod batch;
mod broadcast;
mod checkpoint_directory;
mod closure;
mod context;
mod error;
mod file_systems;
mod files;
mod hash_table;
mod input_position;
mod jobs;
mod lineage;
mod lines;
pub mod operator;
mod ordering;
mod partitioner;
mod pipe;
mod pipeline;
pub mod pregel;
mod process_tree;
mod rdd;
mod specialization;
mod spill;
mod task;

pub use accumulator::{Accumulate, Accumulator};
pub use batch::Emitter;
pub use broadcast::Broadcast;
#[doc(hidden)]
pub use closure::Library;
pub use closure::{Captured, Ship};
/// A string that holds up to 24 bytes without allocating: the fast choice for short keys.
pub use compact_str::CompactString;
pub use context::{Context, run, run_with_config};
pub use error::{Error, Result};
#[cfg(feature = "parquet")]
pub use files::ParquetOptions;
pub use files::{CsvOptions, CsvSaveOptions, JsonOptions, SaveOptions, TextOptions};
pub use firesteel_executor::StorageLevel;
pub use firesteel_executor::release_memory_with;
/// ```
/// let mut config = firesteel::Config::default();
/// config.max_task_failures = 1;
/// config.set("locality_wait", "3s")?;
/// assert_eq!(config.locality_wait.as_secs(), 3);
/// # Ok::<(), firesteel::Error>(())
/// ```
pub use firesteel_protocol::config::Config;
/// ```
/// let error: firesteel::ConfigError = firesteel::Config::default().set("speculation", "maybe").unwrap_err();
/// assert!(error.to_string().contains("true or false"));
/// ```
pub use firesteel_protocol::config::ConfigError;
/// ```
/// firesteel::run_with_config(|config| config.log_level = firesteel::LogLevel::Warn, |sc| sc.range(0, 9, 1).count())?;
/// # Ok::<(), firesteel::Error>(())
/// ```
pub use firesteel_protocol::config::LogLevel;
/// ```
/// # let sc = firesteel::Context::local(2);
/// sc.parallelize(0..9).distinct().count()?;
/// assert_eq!(sc.metrics()?.stages, 2);
/// # Ok::<(), firesteel::Error>(())
/// ```
pub use firesteel_scheduler::Metrics;
/// ```
/// # let sc = firesteel::Context::local(2);
/// let kept = sc.parallelize(0..9).cache();
/// kept.count()?;
/// assert_eq!(sc.rdd_storage_info()?[0].level, firesteel::StorageLevel::MEMORY_AND_DISK);
/// # Ok::<(), firesteel::Error>(())
/// ```
pub use firesteel_scheduler::RddStorage;
/// ```
/// # let sc = firesteel::Context::local(2);
/// let job = sc.parallelize([1]).flat_map(|n| std::iter::repeat(*n)).count_async();
/// while sc.active_jobs()?.is_empty() {}
/// let status = sc.active_jobs()?.remove(0);
/// assert_eq!((status.finished_tasks, status.tasks), (0, 1));
/// job.cancel();
/// # Ok::<(), firesteel::Error>(())
/// ```
pub use firesteel_scheduler::jobs::JobStatus;
#[doc(hidden)]
pub use firesteel_scheduler::progress;
/// ```
/// # let sc = firesteel::Context::local(2);
/// # let scratch = tempfile::tempdir()?;
/// # let path = scratch.path().join("data");
/// let options = firesteel::SaveOptions { compression: Some(firesteel::Compression::Zstd), overwrite: false };
/// sc.parallelize([7]).save_as_text_file_with(&path, options)?;
/// assert_eq!(sc.text_file(path.join("part-00000.zst")).collect()?, ["7"]);
/// # Ok::<(), firesteel::Error>(())
/// ```
pub use firesteel_storage::Compression;
pub use jobs::JobHandle;
pub use ordering::{ByFloat, ByOrd, Float, Sortable};
pub use partitioner::{HashPartitioner, Partitioner, RangePartitioner};
pub use pipe::PipeOptions;
pub use rdd::{Dependency, Estimate, Inputs, Number, Parent, Rdd, RddBuilder, SortOptions, Stats};
pub use task::{TaskError, TaskInfo, TaskResult};

use serde::{Serialize, de::DeserializeOwned};

/// A record type: any type that implements `Clone`, `Serialize` and `Deserialize`, and borrows nothing.
///
/// ```
/// # let sc = firesteel::Context::local(2);
/// #[derive(Clone, serde::Serialize, serde::Deserialize)]
/// struct Visit {
///     page: String,
///     seconds: f64,
/// }
///
/// let visits = sc.parallelize([Visit { page: "/".into(), seconds: 1.5 }]);
/// assert_eq!(visits.map(|visit| visit.seconds).sum()?, 1.5);
/// # Ok::<(), firesteel::Error>(())
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be a record, or travel with a closure",
    note = "for a type of your own, add `#[derive(Clone, serde::Serialize, serde::Deserialize)]`",
    note = "a record cannot borrow: make a `&str` a `String` with `to_string`, and any other reference its `clone`",
    note = "an RDD or a context cannot be used in a closure: `join` with the RDD, or `broadcast` what it `collect`s"
)]
pub trait Data: Clone + Serialize + DeserializeOwned + Send + Sync + 'static {}

#[diagnostic::do_not_recommend]
impl<T: Clone + Serialize + DeserializeOwned + Send + Sync + 'static> Data for T {}

/// A type that records can be grouped and joined by. Its `Hash` must produce the same result in every process.
///
/// ```
/// # let sc = firesteel::Context::local(2);
/// #[derive(Clone, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
/// struct Cell(i32, firesteel::Float);
///
/// assert_eq!(sc.parallelize([0.5, 0.5]).group_by(|x| Cell(1, firesteel::Float(*x))).count()?, 1);
/// # Ok::<(), firesteel::Error>(())
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be a key",
    note = "for a type of your own, derive PartialEq, Eq and Hash, beside Clone, Serialize and Deserialize",
    note = "wrap a float in `firesteel::Float`"
)]
pub trait Key: Data + std::hash::Hash + Eq {}

#[diagnostic::do_not_recommend]
impl<T: Data + std::hash::Hash + Eq> Key for T {}
