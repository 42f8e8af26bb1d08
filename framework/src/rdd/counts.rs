//! Actions that return a map. They use `BTreeMap`, so that the iteration order is the same on every run.

use super::{Rdd, with_operation_name};

use crate::{Data, Key, Result, Ship};
use std::collections::BTreeMap;

impl<T: Data> Rdd<T> {
    /// Returns the number of occurrences of each distinct record.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// assert_eq!(sc.parallelize(['a', 'b', 'a']).count_by_value()?, [('a', 2), ('b', 1)].into());
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn count_by_value(&self) -> Result<BTreeMap<T, usize>>
    where
        T: Key + Ord,
    {
        with_operation_name("count_by_value", || self.to_unit_pairs().count_by_key())
    }
}

impl<K: Data, V: Data> Rdd<(K, V)> {
    /// Returns the number of pairs for each key.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// assert_eq!(sc.parallelize([('a', 7), ('b', 8), ('a', 9)]).count_by_key()?, [('a', 2), ('b', 1)].into());
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn count_by_key(&self) -> Result<BTreeMap<K, usize>>
    where
        K: Key + Ord,
    {
        with_operation_name("count_by_key", || self.map_values(|_| 1).reduce_by_key_locally(|a, b| a + b))
    }

    /// Returns the pairs to the driver as a map. If a key occurs more than once, its last value is used.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// assert_eq!(sc.parallelize([('a', 7), ('b', 8), ('a', 9)]).collect_as_map()?, [('a', 9), ('b', 8)].into());
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn collect_as_map(&self) -> Result<BTreeMap<K, V>>
    where
        K: Key + Ord,
    {
        with_operation_name("collect_as_map", || Ok(self.collect()?.into_iter().collect()))
    }

    /// Runs [`reduce_by_key`](Self::reduce_by_key), and returns the result to the driver as a map.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// assert_eq!(sc.parallelize([('a', 7), ('a', 9)]).reduce_by_key_locally(|a, b| a + b)?, [('a', 16)].into());
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn reduce_by_key_locally(&self, merge: impl Fn(&V, &V) -> V + Ship) -> Result<BTreeMap<K, V>>
    where
        K: Key + Ord,
    {
        with_operation_name("reduce_by_key_locally", || self.reduce_by_key(merge).collect_as_map())
    }
}
