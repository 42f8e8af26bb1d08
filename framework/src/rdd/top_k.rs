//! Actions that return the smallest or largest records. Ties are broken in favor of the earlier record in the input.

use super::{Rdd, with_operation_name};
use crate::closure::Closure;
use crate::lineage::CallSite;
use crate::{Data, Result, Ship, Sortable};
use std::cmp::Ordering;

impl<T: Data> Rdd<T> {
    /// Returns the `n` smallest records, in ascending order.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// assert_eq!(sc.parallelize([5, 1, 3]).take_ordered(2)?, [1, 3]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn take_ordered<By>(&self, n: usize) -> Result<Vec<T>>
    where
        T: Sortable<By>,
    {
        with_operation_name("take_ordered", || self.take_ordered_with(n, |a, b| a.compare(b)))
    }

    /// Returns the `n` largest records, in descending order.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// assert_eq!(sc.parallelize([0.5, 2.5, 1.5]).top(2)?, [2.5, 1.5]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn top<By>(&self, n: usize) -> Result<Vec<T>>
    where
        T: Sortable<By>,
    {
        with_operation_name("top", || self.take_ordered_with(n, |a, b| b.compare(a)))
    }

    /// Returns the `n` records for which `key` is smallest, in ascending order of `key`.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// assert_eq!(sc.parallelize([-5_i32, 1, 3]).take_ordered_by(2, |n| n.abs())?, [1, 3]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn take_ordered_by<K: Sortable<By>, By>(&self, n: usize, key: impl Fn(&T) -> K + Ship) -> Result<Vec<T>> {
        with_operation_name("take_ordered_by", || self.take_ordered_with(n, move |a, b| key(a).compare(&key(b))))
    }

    /// Returns the `n` records for which `key` is largest, in descending order of `key`.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let ranks = sc.parallelize([('a', 0.5), ('b', 2.5), ('c', 1.5)]);
    /// assert_eq!(ranks.top_by(2, |(_, rank)| *rank)?, [('b', 2.5), ('c', 1.5)]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn top_by<K: Sortable<By>, By>(&self, n: usize, key: impl Fn(&T) -> K + Ship) -> Result<Vec<T>> {
        with_operation_name("top_by", || self.take_ordered_with(n, move |a, b| key(b).compare(&key(a))))
    }

    /// Returns the smallest record, or `None` if the RDD is empty.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// assert_eq!(sc.parallelize([2.5, 0.5]).min()?, Some(0.5));
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn min<By>(&self) -> Result<Option<T>>
    where
        T: Sortable<By>,
    {
        with_operation_name("min", || Ok(self.take_ordered(1)?.pop()))
    }

    /// Returns the largest record, or `None` if the RDD is empty.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// assert_eq!(sc.parallelize([2.5, 0.5]).max()?, Some(2.5));
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn max<By>(&self) -> Result<Option<T>>
    where
        T: Sortable<By>,
    {
        with_operation_name("max", || Ok(self.top(1)?.pop()))
    }

    /// Returns the first record for which `key` is smallest, or `None` if the RDD is empty.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// assert_eq!(sc.parallelize([-5_i32, 1, -1]).min_by(|n| n.abs())?, Some(1));
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn min_by<K: Sortable<By>, By>(&self, key: impl Fn(&T) -> K + Ship) -> Result<Option<T>> {
        with_operation_name("min_by", || Ok(self.take_ordered_by(1, key)?.pop()))
    }

    /// Returns the first record for which `key` is largest, or `None` if the RDD is empty.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// assert_eq!(sc.parallelize([-5_i32, 1, 5]).max_by(|n| n.abs())?, Some(-5));
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn max_by<K: Sortable<By>, By>(&self, key: impl Fn(&T) -> K + Ship) -> Result<Option<T>> {
        with_operation_name("max_by", || Ok(self.top_by(1, key)?.pop()))
    }

    /// Returns the first `n` records in the order that `compare` defines, sorted. Unlike a key function, `compare` can
    /// use borrowed fields without cloning them.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let counts = sc.parallelize([("b", 2), ("c", 1), ("a", 2)].map(|(word, count)| (word.to_string(), count)));
    /// let commonest = counts.take_ordered_with(1, |a, b| b.1.cmp(&a.1).then(a.0.cmp(&b.0)))?;
    /// assert_eq!(commonest, [("a".to_string(), 2)]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn take_ordered_with(&self, n: usize, compare: impl Fn(&T, &T) -> Ordering + Ship) -> Result<Vec<T>> {
        /// The minimum number of insertions between truncations, so that a reverse-ordered input does not cause a sort
        /// for each record.
        const MIN_TRUNCATION_INTERVAL: usize = 64;
        let (call_site, state) = (CallSite::capture_caller("take_ordered_with"), (n, Closure::new(compare.clone())));
        let results = self.run_tasks(call_site, None, state, |&(n, Closure(ref compare)), partition| {
            // After the first truncation, only a record that is less than `smallest[n - 1]` is a candidate.
            let (mut smallest, mut is_truncated, max_length) =
                (Vec::<T>::new(), false, n.saturating_add(n.max(MIN_TRUNCATION_INTERVAL)));
            partition.for_each_record(0, |record: &T| {
                if n > 0 && (!is_truncated || compare(record, &smallest[n - 1]).is_lt()) {
                    smallest.push(record.clone());
                    if smallest.len() == max_length {
                        retain_smallest(&mut smallest, n, compare);
                        is_truncated = true;
                    }
                }
            })?;
            retain_smallest(&mut smallest, n, compare);
            Ok(smallest)
        })?;
        let mut smallest = results.into_iter().flatten().collect();
        retain_smallest(&mut smallest, n, compare);
        Ok(smallest)
    }
}

fn retain_smallest<T>(records: &mut Vec<T>, n: usize, compare: impl Fn(&T, &T) -> Ordering) {
    records.sort_by(compare);
    records.truncate(n);
}
