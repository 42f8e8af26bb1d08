//! Sorting. Every sort is stable: equal keys keep their input order, in a descending sort too.

use super::Partitioning::{Dropped, Preserved};
use super::narrow::filter_partition;
use super::shuffle::{PartitionerSelector, use_partitioner};
use super::{Rdd, create_one_to_one_layout, with_operation_name};
use crate::lineage::{CallSite, NarrowDependency, PartitionLayout, RddDescriptor};
use crate::ordering::{Comparator, KeyComparator, SortableComparator};
use crate::partitioner::erase_partitioner;
use crate::{Data, Partitioner, RangePartitioner, Ship, Sortable, spill};
use firesteel_scheduler::ErasedPartitioner;
use std::{ops::RangeInclusive, sync::Arc};

/// Options for [`Rdd::sort_by_with`] and [`Rdd::sort_by_key_with`].
///
/// ```
/// # let sc = firesteel::Context::local(2);
/// let options = firesteel::SortOptions { descending: true, partitions: Some(1) };
/// assert_eq!(sc.parallelize(1..=3).sort_by_with(options, |n| *n).glom().collect()?, [[3, 2, 1]]);
/// # Ok::<(), firesteel::Error>(())
/// ```
#[derive(Clone, Copy, Default, Debug)]
pub struct SortOptions {
    /// Whether to sort in descending order.
    pub descending: bool,
    /// The maximum number of partitions of the result. The default depends on the input's size. The result has fewer
    /// partitions if there are few distinct keys.
    pub partitions: Option<usize>,
}

const DESCENDING: SortOptions = SortOptions { descending: true, partitions: None };

impl<T: Data> Rdd<T> {
    /// Sorts the records in ascending order, across all partitions.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// assert_eq!(sc.parallelize([2.5, -1.0, 0.5]).sorted().collect()?, [-1.0, 0.5, 2.5]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn sorted<By: Ship>(&self) -> Self
    where
        T: Sortable<By>,
    {
        let call_site = CallSite::capture_caller("sorted");
        let selector = self.select_range_partitioner(call_site, SortOptions::default(), |record| record);
        let sorted = Self::create_shuffled_rdd(
            call_site,
            vec![self.to_keyed_input_by(|record| record)],
            selector,
            (),
            |(), partition, sink| spill::sort::<T, SortableComparator<By, false>>(partition, sink),
        );
        // The partitioner applies to whole records. It is dropped, because a keyed operation would apply it to keys.
        sorted.with_layout(call_site, |parent| Ok(create_one_to_one_layout(parent, Dropped)))
    }

    /// Sorts the records by the result of `key`, in the same way as [`sort_by_key`](Self::sort_by_key).
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// assert_eq!(sc.parallelize([-3_i32, 1, 2]).sort_by(|n| n.abs()).collect()?, [1, 2, -3]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn sort_by<K: Sortable<By>, By: Ship>(&self, key: impl Fn(&T) -> K + Ship) -> Self {
        self.sort_by_with(SortOptions::default(), key)
    }

    /// Like [`sort_by`](Self::sort_by), but in descending order.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let scores = sc.parallelize([('a', 0.5), ('b', 2.5)]);
    /// assert_eq!(scores.sort_by_descending(|(_, score)| *score).keys().collect()?, ['b', 'a']);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn sort_by_descending<K: Sortable<By>, By: Ship>(&self, key: impl Fn(&T) -> K + Ship) -> Self {
        self.sort_by_with(DESCENDING, key)
    }

    /// Like [`sort_by`](Self::sort_by), but with the direction and partition count in `options`.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let options = firesteel::SortOptions { descending: true, partitions: Some(1) };
    /// assert_eq!(sc.parallelize([1, 3, 2]).sort_by_with(options, |n| *n).glom().collect()?, [[3, 2, 1]]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn sort_by_with<K: Sortable<By>, By: Ship>(&self, options: SortOptions, key: impl Fn(&T) -> K + Ship) -> Self {
        with_operation_name("sort_by", || self.key_by(key).sort_by_key_with(options).values())
    }

    /// Selects a range partitioner by sampling this RDD, so that the partitions have about equal record counts.
    fn select_range_partitioner<K: Sortable<By>, By: Ship>(
        &self,
        call_site: CallSite,
        options: SortOptions,
        key: impl Fn(&T) -> &K + Ship + Copy,
    ) -> PartitionerSelector {
        let input = self.clone();
        Box::new(move |parents| {
            let requested_partition_count =
                options.partitions.unwrap_or(parents[0].layout.shuffle_partition_count.max(1));
            let ranges = RangePartitioner::from_sample(call_site, requested_partition_count, &input, key)?
                .with_direction(options.descending);
            let mut erased_partitioner =
                erase_partitioner(&ranges).map_err(|message| call_site.invalid_argument(message))?;
            erased_partitioner.requested_partition_count = requested_partition_count;
            Ok(erased_partitioner)
        })
    }

    #[track_caller]
    pub(super) fn to_unit_pairs(&self) -> Rdd<(T, ())> {
        self.map_by_value(CallSite::capture_caller("to_unit_pairs"), Dropped, |record| (record, ()))
    }
}

impl<K: Data, V: Data> Rdd<(K, V)> {
    /// Sorts the pairs by key in ascending order, across all partitions. Pairs with equal keys keep their input order,
    /// and are in the same partition. The first action reads the input one extra time, to sample its keys.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let sorted = sc.parallelize([(2, 'x'), (1, 'y'), (2, 'a')]).sort_by_key();
    /// assert_eq!(sorted.collect()?, [(1, 'y'), (2, 'x'), (2, 'a')]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn sort_by_key<By: Ship>(&self) -> Self
    where
        K: Sortable<By>,
    {
        self.sort_globally::<By, false>(None)
    }

    /// Like [`sort_by_key`](Self::sort_by_key), but in descending order.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let sorted = sc.parallelize([(2, 'x'), (1, 'y'), (2, 'a')]).sort_by_key_descending();
    /// assert_eq!(sorted.collect()?, [(2, 'x'), (2, 'a'), (1, 'y')]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn sort_by_key_descending<By: Ship>(&self) -> Self
    where
        K: Sortable<By>,
    {
        self.sort_globally::<By, true>(None)
    }

    /// Like [`sort_by_key`](Self::sort_by_key), but with the direction and partition count in `options`.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let options = firesteel::SortOptions { partitions: Some(4), ..Default::default() };
    /// assert_eq!(sc.parallelize(0..1000).key_by(|n| -n).sort_by_key_with(options).num_partitions()?, 4);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn sort_by_key_with<By: Ship>(&self, options: SortOptions) -> Self
    where
        K: Sortable<By>,
    {
        match options.descending {
            true => self.sort_globally::<By, true>(options.partitions),
            false => self.sort_globally::<By, false>(options.partitions),
        }
    }

    /// Partitions the pairs as [`partition_by`](Self::partition_by) does, and sorts each partition by key. With a
    /// `partitioner` that uses only a part of the key, this is a secondary sort.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let sorted = sc.parallelize([(3, 'a'), (1, 'b'), (2, 'c')]).repartition_and_sort_within_partitions(1);
    /// assert_eq!(sorted.keys().collect()?, [1, 2, 3]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn repartition_and_sort_within_partitions<By: Ship>(&self, partitioner: impl Partitioner<K>) -> Self
    where
        K: Sortable<By>,
    {
        let call_site = CallSite::capture_caller("repartition_and_sort_within_partitions");
        self.sort_within_partitions::<SortableComparator<By, false>>(call_site, use_partitioner(call_site, partitioner))
    }

    /// Returns the pairs whose key is in `range`. After a sort by key, only the partitions that can contain such keys
    /// are computed.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let sorted = sc.parallelize(0..100).key_by(|n| *n).sort_by_key();
    /// assert_eq!(sorted.filter_by_range(10..=12).values().collect()?, [10, 11, 12]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn filter_by_range<By: Ship>(&self, range: RangeInclusive<K>) -> Self
    where
        K: Sortable<By>,
    {
        let (call_site, bounds) = (CallSite::capture_caller("filter_by_range"), range.into_inner());
        let (low, high) = bounds.clone();
        let compute_layout = move |parent: &Arc<RddDescriptor>| {
            let ranges = parent
                .layout
                .partitioner
                .as_ref()
                .and_then(ErasedPartitioner::downcast_partitioner::<RangePartitioner<K, By>>);
            let Some(ranges) = ranges else { return Ok(create_one_to_one_layout(parent, Preserved)) };
            let (low_partition, high_partition) = (ranges.partition(&low), ranges.partition(&high));
            let parent_indices: Arc<[_]> = (low_partition.min(high_partition)..=low_partition.max(high_partition))
                .map(|partition| vec![partition])
                .collect();
            Ok(PartitionLayout::with_narrow_dependencies(
                parent_indices.len(),
                [(parent.clone(), NarrowDependency::Explicit(parent_indices))],
            ))
        };
        self.create_child(call_site, compute_layout, bounds, |(low, high), partition, sink| {
            filter_partition(partition, sink, |(key, _): &(K, V)| low.compare(key).is_le() && key.compare(high).is_le())
        })
    }

    #[track_caller]
    fn sort_globally<By: Ship, const DESCENDING: bool>(&self, partitions: Option<usize>) -> Self
    where
        K: Sortable<By>,
    {
        let call_site = CallSite::capture_caller("sort_by_key");
        let selector =
            self.select_range_partitioner(call_site, SortOptions { descending: DESCENDING, partitions }, |(key, _)| {
                key
            });
        self.sort_within_partitions::<SortableComparator<By, DESCENDING>>(call_site, selector)
    }

    fn sort_within_partitions<D: Comparator<K> + 'static>(
        &self,
        call_site: CallSite,
        selector: PartitionerSelector,
    ) -> Self {
        Rdd::create_shuffled_rdd(call_site, vec![self.to_keyed_input()], selector, (), |(), partition, sink| {
            spill::sort::<(K, V), KeyComparator<D>>(partition, sink)
        })
    }
}
