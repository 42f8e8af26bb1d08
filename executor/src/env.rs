//! The state that all tasks of an executor share.

use crate::memory::MemoryLimits;
use crate::messages::{ExecutorId, FromExecutor};
use crate::network::BlockClient;
use crate::storage::BlockManager;
use std::sync::Arc;

/// Sends a message to the driver.
pub(crate) type Reporter = Arc<dyn Fn(FromExecutor) + Send + Sync>;

pub(crate) struct ExecutorEnv {
    pub executor_id: ExecutorId,
    pub limits: MemoryLimits,
    pub blocks: Arc<BlockManager>,
    pub block_client: BlockClient,
    pub report: Reporter,
}
