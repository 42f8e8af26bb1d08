use super::Partitioner;
use crate::{ByOrd, Data, Ship, Sortable};
use serde::{Deserialize, Serialize};
use std::marker::PhantomData;

/// Assigns each contiguous range of keys to one partition, in key order. The compiler infers `By`: see [`Sortable`].
///
/// ```
/// # let sc = firesteel::Context::local(2);
/// let pairs = sc.parallelize([(20, ()), (3, ())]).partition_by(firesteel::RangePartitioner::new([10]));
/// assert_eq!(pairs.keys().glom().collect()?, [[3], [20]]);
/// # Ok::<(), firesteel::Error>(())
/// ```
#[derive(Serialize, Deserialize, Clone, Debug)]
#[serde(bound = "K: Data")]
pub struct RangePartitioner<K, By = ByOrd> {
    bounds: Vec<K>,
    prefixes: Vec<u64>,
    is_descending: bool,
    #[serde(skip)]
    order: PhantomData<By>,
}

impl<K: Sortable<By>, By: Ship> RangePartitioner<K, By> {
    /// Creates a partitioner in which each of `bounds` is the inclusive upper bound of one partition. One more
    /// partition holds the keys above the highest bound.
    ///
    /// ```
    /// use firesteel::{Partitioner, RangePartitioner};
    ///
    /// let ranges = RangePartitioner::new([10, 20]);
    /// assert_eq!([10, 11, 20, 21].map(|key| ranges.partition(&key)), [0, 1, 1, 2]);
    /// ```
    pub fn new(bounds: impl IntoIterator<Item = K>) -> Self {
        let mut bounds = Vec::from_iter(bounds);
        bounds.sort_by(K::compare);
        bounds.dedup_by(|a, b| a.compare(b).is_eq());
        Self { prefixes: bounds.iter().map(K::prefix).collect(), bounds, is_descending: false, order: PhantomData }
    }

    /// Returns the same ranges, numbered from the highest one if `is_descending`.
    pub(crate) fn with_direction(self, is_descending: bool) -> Self {
        Self { is_descending, ..self }
    }

    /// Returns the number of bounds that are less than `key`.
    #[inline]
    fn count_bounds_below(&self, key: &K) -> usize {
        let prefix = key.prefix();
        let first_candidate = self.prefixes.partition_point(|bound| *bound < prefix);
        if self.prefixes.get(first_candidate) != Some(&prefix) {
            return first_candidate;
        }
        first_candidate + self.bounds[first_candidate..].partition_point(|bound| bound.compare(key).is_lt())
    }
}

impl<K: Sortable<By>, By: Ship> Partitioner<K> for RangePartitioner<K, By> {
    fn partitions(&self) -> usize {
        self.bounds.len() + 1
    }

    #[inline]
    fn partition(&self, key: &K) -> usize {
        if self.is_descending { self.bounds.len() - self.count_bounds_below(key) } else { self.count_bounds_below(key) }
    }
}
