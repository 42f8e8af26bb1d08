//! Broadcast values. A serialized operator contains only their ids, which are resolved when it is deserialized.

use crate::closure::{Captured, add_to_scope, find_in_scope};
use crate::lineage::CallSite;
use crate::{Context, Data, Result};
use firesteel_executor::{codec, messages::BroadcastId};
use firesteel_scheduler::BroadcastBlock;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};
use std::{ops::Deref, sync::Arc};

/// A read-only value that is sent to each executor once, and shared by its tasks.
///
/// Created by [`Context::broadcast`]. It dereferences to the value, and is cheap to clone. Executors free it when no
/// handle and no RDD uses it any more.
///
/// ```
/// # let sc = firesteel::Context::local(2);
/// let squares = sc.broadcast(vec![0, 1, 4])?;
/// assert_eq!(sc.parallelize([2_usize]).map(move |n| squares[*n]).collect()?, [4]);
/// # Ok::<(), firesteel::Error>(())
/// ```
#[derive(Clone)]
pub struct Broadcast<T: Data>(Captured<Handle<T>>);

#[derive(Clone)]
struct Handle<T> {
    value: Arc<T>,
    block: Arc<BroadcastBlock>,
}

impl Context {
    /// Shares a large read-only value, such as a lookup table, with every task.
    ///
    /// A `move` closure can use the handle directly. [`capture!`](crate::capture) clones it for you.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let names = sc.broadcast(vec!["zero".to_string(), "one".to_string()])?;
    /// let named = sc.parallelize([1, 0]).map(move |n: &usize| names[*n].clone());
    /// assert_eq!(named.collect()?, ["one", "zero"]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn broadcast<T: Data>(&self, value: T) -> Result<Broadcast<T>> {
        let call_site = CallSite::capture_caller("broadcast");
        let bytes = codec::encode(&value).map_err(|error| call_site.invalid_argument(error))?;
        let block = self.driver().create_broadcast(bytes.into());
        Ok(Broadcast(Captured::new(Handle { value: Arc::new(value), block })))
    }
}

impl<T: Data> Broadcast<T> {
    /// Frees the executors' copies now. A later job that uses the value sends it again.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let factor = sc.broadcast(10)?;
    /// let scaled = sc.parallelize([1, 2]).map(firesteel::capture!([factor] move |n| n * **factor));
    /// factor.unpersist();
    /// assert_eq!(scaled.collect()?, [10, 20]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    pub fn unpersist(&self) {
        self.0.block.release();
    }

    /// Frees the executors' copies permanently. A later job that uses the value fails.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let factor = sc.broadcast(10)?;
    /// let scaled = sc.parallelize([1, 2]).map(firesteel::capture!([factor] move |n| n * **factor));
    /// factor.destroy();
    /// assert!(scaled.collect().is_err());
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    pub fn destroy(self) {
        self.0.block.destroy();
    }
}

impl<T: Data> Deref for Broadcast<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.0.value
    }
}

const OUT_OF_SCOPE_ERROR: &str =
    "a broadcast can be used by a closure, but cannot be part of a record or of another broadcast";

impl<T> Serialize for Handle<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        add_to_scope(&self.block).ok_or_else(|| ser::Error::custom(OUT_OF_SCOPE_ERROR))?;
        self.block.id.serialize(serializer)
    }
}

impl<'de, T: Data> Deserialize<'de> for Handle<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let id = BroadcastId::deserialize(deserializer)?;
        let block = find_in_scope(id).ok_or_else(|| de::Error::custom(OUT_OF_SCOPE_ERROR))?;
        Ok(Self { value: block.value.get().map_err(de::Error::custom)?, block })
    }
}

impl<T: Data> Serialize for Broadcast<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.serialize(serializer)
    }
}

impl<'de, T: Data> Deserialize<'de> for Broadcast<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Handle::deserialize(deserializer).map(|handle| Self(Captured::new(handle)))
    }
}
