//! Transformations that treat RDDs as sets.

use super::Partitioning::{Dropped, Preserved};
use super::shuffle::{PartitionerSelector, select_first_or_default_partitioner, use_partitioner};
use super::{Rdd, create_one_to_one_layout, with_operation_name};
use crate::lineage::{CallSite, PartitionLayout, RddDescriptor};
use crate::{Data, Key, Partitioner};
use std::sync::Arc;

impl<T: Data> Rdd<T> {
    /// Removes duplicate records. If this RDD has a partitioner, equal records are already in the same partition, so
    /// there is no shuffle and the partitioner is preserved.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// assert_eq!(sc.parallelize([2, 1, 2]).distinct().sorted().collect()?, [1, 2]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn distinct(&self) -> Self
    where
        T: Key,
    {
        let call_site = CallSite::capture_caller("distinct");
        self.create_distinct_rdd(call_site, select_first_or_default_partitioner::<T>(call_site), Preserved)
    }

    /// Like [`distinct`](Self::distinct), but partitions the records with `partitioner`.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// assert_eq!(sc.parallelize([2, 1, 2]).distinct_with(4).num_partitions()?, 4);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn distinct_with(&self, partitioner: impl Partitioner<T>) -> Self
    where
        T: Key,
    {
        let call_site = CallSite::capture_caller("distinct");
        self.create_distinct_rdd(call_site, use_partitioner(call_site, partitioner), Dropped)
    }

    /// Returns the records that are in both RDDs, without duplicates.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// assert_eq!(sc.parallelize([1, 3, 3]).intersection(&sc.parallelize([3, 3, 4])).collect()?, [3]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn intersection(&self, other: &Self) -> Self
    where
        T: Key,
    {
        with_operation_name("intersection", || {
            filter_common_records(&self.tag_with_input(other).reduce_by_key(|a, b| a | b))
        })
    }

    /// Like [`intersection`](Self::intersection), but partitions the records with `partitioner`.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// assert_eq!(sc.parallelize([1, 3]).intersection_with(4, &sc.parallelize([3])).num_partitions()?, 4);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn intersection_with(&self, partitioner: impl Partitioner<T>, other: &Self) -> Self
    where
        T: Key,
    {
        with_operation_name("intersection", || {
            filter_common_records(&self.tag_with_input(other).reduce_by_key_with(partitioner, |a, b| a | b))
        })
    }

    /// Returns the records of this RDD that are not in `other`, including their duplicates.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let rest = sc.parallelize([1, 1, 2, 3, 3]).subtract(&sc.parallelize([3, 4]));
    /// assert_eq!(rest.sorted().collect()?, [1, 1, 2]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn subtract(&self, other: &Self) -> Self
    where
        T: Key,
    {
        with_operation_name("subtract", || self.to_unit_pairs().subtract_by_key(&other.to_unit_pairs()).keys())
    }

    /// Like [`subtract`](Self::subtract), but partitions the records with `partitioner`.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// assert_eq!(sc.parallelize([1, 3]).subtract_with(4, &sc.parallelize([3])).num_partitions()?, 4);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn subtract_with(&self, partitioner: impl Partitioner<T>, other: &Self) -> Self
    where
        T: Key,
    {
        with_operation_name("subtract", || {
            self.to_unit_pairs().subtract_by_key_with(partitioner, &other.to_unit_pairs()).keys()
        })
    }
}

impl<T: Key> Rdd<T> {
    fn create_distinct_rdd(
        &self,
        call_site: CallSite,
        selector: PartitionerSelector,
        partitioning: super::Partitioning,
    ) -> Self {
        // A preserved partitioner expects the record's key, not the whole record. It is never evaluated, because there
        // is no shuffle in that case.
        let unique = self.map_by_value(call_site, partitioning, |record| (record, ())).create_reduced_rdd(
            call_site,
            selector,
            |(), ()| (),
        );
        let input = self.node.clone();
        let compute_layout = move |parent: &Arc<RddDescriptor>| {
            let partitioner = create_one_to_one_layout(&input.get_descriptor()?, partitioning).partitioner;
            Ok(PartitionLayout { partitioner, ..create_one_to_one_layout(parent, Dropped) })
        };
        call_site.with_call_site(|| unique.keys()).with_layout(call_site, compute_layout)
    }

    /// Returns the records of both RDDs, each paired with a bit that identifies its input.
    fn tag_with_input(&self, other: &Self) -> Rdd<(T, u8)> {
        let call_site = CallSite::capture_caller("intersection");
        self.map_by_value(call_site, Dropped, |record| (record, 0b01)).union(&other.map_by_value(
            call_site,
            Dropped,
            |record| (record, 0b10),
        ))
    }
}

fn filter_common_records<T: Key>(tagged: &Rdd<(T, u8)>) -> Rdd<T> {
    tagged.filter(|(_, tagged)| *tagged == 0b11).keys()
}
