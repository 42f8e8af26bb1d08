//! The messages between a driver and its executors.

mod map_status;
mod storage_level;

pub use map_status::MapStatus;
pub use storage_level::StorageLevel;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use std::{fmt, net::SocketAddr, sync::Arc, time::Duration};

macro_rules! ids {
    ($($(#[$doc:meta])* $name:ident,)*) => {$(
        $(#[$doc])*
        #[derive(Serialize, Deserialize, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Debug)]
        pub struct $name(pub u64);

        impl fmt::Display for $name {
            fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
                self.0.fmt(formatter)
            }
        }
    )*};
}

ids! {
    /// One executor process of an app. A replacement gets a new id.
    ExecutorId,
    /// One run of a stage.
    StageId,
    /// One attempt at one partition of a stage.
    TaskId,
    /// A dataset whose partitions can be cached.
    RddId,
    /// One redistribution of records by key.
    ShuffleId,
    /// A value that is sent to each executor once.
    BroadcastId,
    /// A value that tasks add to.
    AccumulatorId,
}

/// One partition of one RDD.
#[derive(Serialize, Deserialize, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Debug)]
pub struct BlockId(pub RddId, pub usize);

/// Identifies the content of a map output or of a cached partition.
pub type Checksum = u64;

/// One version of a block in an executor's store. The key includes the checksum, so a reader always gets the version
/// that the driver specified. Map outputs sort first, and old shuffles before new ones.
#[derive(Serialize, Deserialize, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Debug)]
pub enum BlockKey {
    /// The output of one map partition of a shuffle.
    MapOutput(ShuffleId, usize, Checksum),
    /// A partition of a persisted RDD.
    Cached(BlockId, Checksum),
}

/// An executor's id, and the address at which it serves its blocks.
#[derive(Serialize, Deserialize, Clone, Copy, PartialEq, Eq, Debug)]
pub struct BlockManagerId {
    /// The executor.
    pub id: ExecutorId,
    /// The address of its block server.
    pub address: SocketAddr,
}

impl BlockManagerId {
    /// Identifies an executor whose blocks are never fetched over the network.
    pub fn without_address(id: ExecutorId) -> Self {
        Self { id, address: (std::net::Ipv4Addr::UNSPECIFIED, 0).into() }
    }
}

/// An executor's first message to its driver.
#[derive(Serialize, Deserialize, Debug)]
pub struct RegisterExecutor {
    /// The executor that is registering.
    pub block_manager: BlockManagerId,
    /// The SHA-256 of the file that contains its code.
    pub program_hash: String,
}

/// Each executor that holds outputs of a shuffle, with the map partitions that it holds and their checksums.
pub type MapOutputLocations = Vec<(BlockManagerId, Vec<(usize, Checksum)>)>;

/// A message from the driver to an executor. All data that a task needs is sent before the task.
#[derive(Serialize, Deserialize, Clone, Debug)]
pub enum ToExecutor {
    /// Store this broadcast value.
    Broadcast(BroadcastId, Bytes),
    /// Load this plan, replacing any earlier plan of the stage.
    BeginStage(StageId, Bytes),
    /// Remove the stage's plan, and cancel its remaining tasks.
    EndStage(StageId),
    /// Replace the locations of this shuffle's map outputs.
    MapOutputs(ShuffleId, Arc<MapOutputLocations>),
    /// Queue this task.
    LaunchTask(Task),
    /// Cancel this task, because another attempt has succeeded or its input is outdated.
    CancelTask(TaskId),
    /// Fetch a replica of this block from the executor that holds it.
    ReplicateBlock(CachedInput, StorageLevel),
    /// Spill this shuffle's map outputs to disk.
    SpillShuffle(ShuffleId),
    /// Remove all data of this RDD, shuffle or broadcast.
    CleanUp(CleanupTarget),
    /// Remove these outdated block versions.
    RemoveBlocks(Arc<[BlockKey]>),
    /// Fail all current and future fetches from this executor.
    PeerLost(ExecutorId),
}

/// Data that executors store until the driver tells them to remove it.
#[derive(Serialize, Deserialize, Clone, Copy, PartialEq, Eq, Debug)]
pub enum CleanupTarget {
    /// The cached partitions of an RDD.
    Rdd(RddId),
    /// The map outputs of a shuffle.
    Shuffle(ShuffleId),
    /// A broadcast value.
    Broadcast(BroadcastId),
}

/// One partition of a stage, to be computed.
#[derive(Serialize, Deserialize, Clone, Debug)]
pub struct Task {
    /// Unique within the app.
    pub id: TaskId,
    /// The stage whose plan the task runs.
    pub stage: StageId,
    /// The partition index in the stage's last RDD.
    pub partition: usize,
    /// The number of earlier attempts for this partition.
    pub attempt: u32,
    /// The cached blocks that the task reads, sorted by block id.
    pub cached_inputs: Vec<CachedInput>,
    /// The input of each source partition, sorted by block id: a file range, or the records themselves.
    pub splits: Vec<(BlockId, Bytes)>,
}

/// The driver's record of a cached block.
#[derive(Serialize, Deserialize, Clone, Copy, Debug)]
pub struct CachedInput {
    /// The partition.
    pub block: BlockId,
    /// The version to read.
    pub checksum: Checksum,
    /// An executor that holds that version.
    pub location: BlockManagerId,
}

impl CachedInput {
    /// Returns the block's key in the holder's store.
    pub fn get_key(&self) -> BlockKey {
        BlockKey::Cached(self.block, self.checksum)
    }
}

impl Task {
    /// Returns the driver's entry for `block`, if the driver listed it as cached.
    pub fn find_cached_input(&self, block: BlockId) -> Option<CachedInput> {
        self.cached_inputs.binary_search_by_key(&block, |input| input.block).ok().map(|index| self.cached_inputs[index])
    }
}

/// A message from an executor to its driver.
#[derive(Serialize, Deserialize, Clone, Debug)]
pub enum FromExecutor {
    /// The executor now runs this many tasks concurrently: one for each leased core.
    SlotCount(usize),
    /// The executor could use this many bytes in addition to its cores' working memory.
    MemoryDemand(u64),
    /// The executor is alive.
    Heartbeat,
    /// This task has read so much input that the input size alone may explain its run time.
    LargeInput(TaskId),
    /// This task is waiting to retry a failed file operation.
    RetryingIo(TaskId),
    /// This task has been parked (true) or resumed (false).
    Parked(TaskId, bool),
    /// A task has succeeded, failed or been killed.
    TaskFinished(TaskStatusUpdate),
    /// This cancelled task is still inside a closure call. This message precedes the task's `TaskFinished`.
    Stopping(TaskId),
    /// The thread of a task that was `Stopping` has returned.
    Stopped(TaskId),
    /// A task has computed or stored a cached block, or read one that the driver did not list on this executor.
    Block(BlockReport),
    /// The executor has stored a replica of this block version (true), or has failed to (false).
    BlockReplicated(BlockId, Checksum, bool),
}

/// The version of a persisted partition that a task uses.
#[derive(Serialize, Deserialize, Clone, Debug)]
pub struct BlockReport {
    /// The task.
    pub task: TaskId,
    /// The partition.
    pub block: BlockId,
    /// The version.
    pub checksum: Checksum,
    /// True if the task computed the records, and false if it read them from an existing block.
    pub is_computed: bool,
    /// The block's level and size in bytes, if the task's executor now holds it.
    pub stored: Option<(StorageLevel, u64)>,
    /// The task's accumulator updates so far. They count even if the task fails, since no reader repeats them.
    pub accumulator_updates: Vec<AccumulatorUpdate>,
}

/// The checksum of a parent partition, as one operator read it. The driver compares it with other reads of that
/// partition.
#[derive(Serialize, Deserialize, Clone, Copy, Debug)]
pub struct InputChecksum {
    /// The operator that read the partition.
    pub reader: RddId,
    /// The parent partition.
    pub input: BlockId,
    /// The checksum of its records.
    pub checksum: Checksum,
}

/// The total that one operator added to an accumulator while it computed one partition.
#[derive(Serialize, Deserialize, Clone, Debug)]
pub struct AccumulatorUpdate {
    /// The accumulator.
    pub accumulator: AccumulatorId,
    /// The operator and partition.
    pub origin: BlockId,
    /// False if the operator was stopped early, as by `take`.
    pub is_complete: bool,
    /// The encoded sum.
    pub value: Bytes,
}

/// The final status of a task.
#[derive(Serialize, Deserialize, Clone, Debug)]
pub struct TaskStatusUpdate {
    /// The task.
    pub task: TaskId,
    /// What the stage returned for the partition.
    pub outcome: Result<Bytes, Failure>,
    /// The task's metrics and accumulator updates.
    pub metrics: TaskMetrics,
}

/// The metrics, accumulator updates and input checksums of one task.
#[derive(Serialize, Deserialize, Clone, Default, Debug)]
pub struct TaskMetrics {
    /// The checksums of the inputs that other tasks compute too.
    pub input_checksums: Vec<InputChecksum>,
    /// Whether the task has passed a record to the closure of a `foreach`.
    pub has_side_effects: bool,
    /// The task's accumulator updates.
    pub accumulator_updates: Vec<AccumulatorUpdate>,
    /// The estimated size of the decoded result in the driver, if that exceeds its encoded length.
    pub result_bytes: u64,
    /// The size of the task's map output.
    pub shuffled_bytes: u64,
    /// The bytes read from shuffles and encoded blocks.
    pub read_bytes: u64,
    /// The part of `read_bytes` that was fetched from other executors.
    pub fetched_bytes: u64,
    /// The bytes spilled to disk.
    pub spilled_bytes: u64,
    /// The start time, in seconds since the Unix epoch.
    pub started_at: f64,
    /// The task's run time.
    pub elapsed: Duration,
}

/// Why a task has no result. The variant selects the scheduler's recovery.
#[derive(Serialize, Deserialize, Clone, PartialEq, Eq, Debug)]
pub enum Failure {
    /// The task was cancelled, or its core was revoked before it started. This does not count as a task failure.
    TaskKilled,
    /// Blocks could not be fetched from this executor, so they must be recomputed.
    FetchFailed(ExecutorId, String),
    /// This executor has evicted this cached block, or found it corrupt.
    BlockNotFound(ExecutorId, BlockId),
    /// The task could not reserve unspillable memory because other tasks hold too much. It may succeed when run alone.
    InsufficientMemory,
    /// User code panicked or returned an error. The task is retried a limited number of times.
    UserError {
        /// The operator that was running.
        rdd_id: Option<RddId>,
        /// The error, or the panic's location and message.
        message: String,
        /// The file and the range of it that the task was reading.
        input: Option<String>,
        /// The stack at the panic or error, if `RUST_BACKTRACE` is set.
        backtrace: Option<String>,
        /// The error in a form that a program can inspect.
        detail: Option<Box<ErrorDetail>>,
    },
    /// This operator received an invalid argument.
    InvalidArgument(Option<RddId>, String),
    /// Another attempt would fail the same way.
    Fatal(String),
}

/// The part of a task's error that is meant for the caller of the action. The engine does not interpret it.
#[derive(Serialize, Deserialize, Clone, PartialEq, Eq, Debug)]
pub struct ErrorDetail {
    /// Identifies the format of `payload`.
    pub kind: String,
    /// The encoded error, such as a serialized exception.
    pub payload: Bytes,
}

impl From<crate::codec::Error> for Failure {
    fn from(error: crate::codec::Error) -> Self {
        Self::Fatal(format!(
            "a value failed the serialization round trip: {error}; check its Serialize and Deserialize"
        ))
    }
}
