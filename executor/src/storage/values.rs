//! Data that is stored in deserialized form: cached partitions and broadcast values.

use crate::codec::{self, Encoder};
use crate::record::Record;
use bytes::Bytes;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use std::{any::Any, ops::Range, sync::Arc};

/// A cached partition. It is stored as records, and is encoded only to be sent to another executor or spilled.
pub trait CachedBlock: Any + Send + Sync {
    /// Returns the number of records.
    fn count_records(&self) -> usize;

    /// Encodes the records in `range` as one stream.
    fn encode(&self, range: Range<usize>) -> Result<Vec<u8>, codec::Error>;
}

impl<T: Record> CachedBlock for Vec<T> {
    fn count_records(&self) -> usize {
        self.len()
    }

    fn encode(&self, range: Range<usize>) -> Result<Vec<u8>, codec::Error> {
        let mut stream = Encoder::default();
        self[range].iter().try_for_each(|record| record.encode(&mut stream))?;
        Ok(stream.into_bytes())
    }
}

/// A broadcast value, decoded on first use and then shared by every task.
pub struct BroadcastValue {
    bytes: Bytes,
    decoded: Mutex<Option<Arc<dyn Any + Send + Sync>>>,
}

impl BroadcastValue {
    /// Wraps an encoded value.
    pub fn new(bytes: Bytes) -> Self {
        Self { bytes, decoded: Mutex::new(None) }
    }

    /// The encoded value.
    pub fn bytes(&self) -> &Bytes {
        &self.bytes
    }

    /// Returns the decoded value, which must have been encoded from a `T`.
    pub fn get<T: DeserializeOwned + Send + Sync + 'static>(&self) -> Result<Arc<T>, codec::Error> {
        let mut decoded = self.decoded.lock();
        let value = match &*decoded {
            Some(value) => value,
            None => decoded.insert(Arc::new(codec::decode::<T>(&self.bytes)?)),
        };
        Ok(value.clone().downcast().expect("a broadcast value is always read as the same type"))
    }
}
