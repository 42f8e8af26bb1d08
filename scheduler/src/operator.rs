//! Operators and partitioners with their record types erased. Only the front end that serialized one can read it.

use crate::BroadcastBlock;
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use std::{any::Any, sync::Arc};

/// An operator in a form that any of the app's processes can instantiate.
#[derive(Serialize, Deserialize, Clone, Default)]
pub struct SerializedOperator {
    /// Identifies the function that builds the operator from `state`.
    pub deserializer: Bytes,
    /// The operator's encoded parameters and closures.
    pub state: Bytes,
    /// The broadcasts that `state` refers to, and the libraries that contain its code. They are sent separately, once
    /// to each executor.
    #[serde(skip)]
    pub broadcasts: Vec<Arc<BroadcastBlock>>,
}

/// A partitioner with its key type erased, as the lineage stores it.
#[derive(Clone)]
pub struct ErasedPartitioner {
    /// The number of partitions.
    pub partition_count: usize,
    /// The partition count that later shuffles inherit. It exceeds the actual count after a sort of few distinct keys.
    pub requested_partition_count: usize,
    /// The function that map tasks call to find the partition of a key.
    pub partition_function: SerializedOperator,
    /// The original value. Two partitioners are equal if it has the same type and their functions have equal states.
    pub partitioner: Arc<dyn Any + Send + Sync>,
}

impl ErasedPartitioner {
    /// Returns the original value, if its type is `P`.
    pub fn downcast_partitioner<P: Any>(&self) -> Option<&P> {
        self.partitioner.downcast_ref()
    }
}

impl PartialEq for ErasedPartitioner {
    fn eq(&self, other: &Self) -> bool {
        (*self.partitioner).type_id() == (*other.partitioner).type_id()
            && self.partition_function.state == other.partition_function.state
    }
}
