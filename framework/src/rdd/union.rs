//! Transformations that combine the partitions of several RDDs without a shuffle.

use super::Rdd;
use crate::batch::Emitter;
use crate::lineage::{CallSite, InputCheck, NarrowDependency, PartitionLayout, RddDescriptor};
use crate::partitioner::validate_partition_count;
use crate::{Context, Data};
use std::sync::Arc;

impl Context {
    /// Returns the [`union`](Rdd::union) of all `rdds`, as a single operation.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let parts = Vec::from_iter((0..3).map(|n| sc.parallelize([n, n])));
    /// assert_eq!(sc.union(&parts).collect()?, [0, 0, 1, 1, 2, 2]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn union<'a, T: Data>(&self, rdds: impl IntoIterator<Item = &'a Rdd<T>>) -> Rdd<T> {
        let call_site = CallSite::capture_caller("union");
        let compute_layout = move |parents: &[Arc<RddDescriptor>]| {
            let parents: Vec<_> = parents.iter().filter(|parent| parent.layout.partition_count > 0).cloned().collect();
            let partitioner = parents.first().and_then(|first| first.layout.partitioner.clone());
            if let Some(shared) = &partitioner
                && parents.iter().all(|parent| parent.layout.partitioner == partitioner)
            {
                let layout = PartitionLayout::with_narrow_dependencies(
                    shared.partition_count,
                    parents.into_iter().map(|parent| (parent, NarrowDependency::OneToOne)),
                );
                return Ok(PartitionLayout { partitioner, ..layout });
            }
            let mut partition_count = 0;
            let create_dependency = |parent: Arc<RddDescriptor>| {
                let (first, count) = (partition_count, parent.layout.partition_count);
                partition_count += count;
                (parent, NarrowDependency::Range { first, count })
            };
            let dependencies: Vec<_> = parents.into_iter().map(create_dependency).collect();
            validate_partition_count(partition_count.max(1)).map_err(|message| call_site.invalid_argument(message))?;
            Ok(PartitionLayout::with_narrow_dependencies(partition_count, dependencies))
        };
        let origin = (self, call_site, rdds.into_iter().map(|rdd| rdd.node.clone()).collect());
        Rdd::new(origin, compute_layout, (), |(), partition, sink| partition.read_all(sink))
    }
}

impl<T: Data> Rdd<T> {
    /// Returns the partitions of this RDD followed by those of `other`. Duplicates are not removed. If both RDDs have
    /// the same partitioner, partitions with the same index are concatenated instead, and the partitioner is preserved.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// assert_eq!(sc.parallelize([1, 2]).union(&sc.parallelize([2, 3])).collect()?, [1, 2, 2, 3]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn union(&self, other: &Self) -> Self {
        self.context().union([self, other])
    }

    /// Returns every pair of one record of this RDD and one record of `other`. The result has one partition for each
    /// pair of input partitions. An input partition is recomputed for each pair that uses it, so cache expensive
    /// inputs.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let pairs = sc.parallelize([1, 2]).cartesian(&sc.parallelize(['a', 'b']));
    /// assert_eq!(pairs.collect()?, [(1, 'a'), (1, 'b'), (2, 'a'), (2, 'b')]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn cartesian<U: Data>(&self, other: &Rdd<U>) -> Rdd<(T, U)> {
        let call_site = CallSite::capture_caller("cartesian");
        let layout = move |parents: &[Arc<RddDescriptor>]| {
            let (rows, columns) = (parents[0].layout.partition_count, parents[1].layout.partition_count);
            validate_partition_count((rows * columns).max(1)).map_err(|message| call_site.invalid_argument(message))?;
            let dependencies = [NarrowDependency::Row(columns), NarrowDependency::Column(columns)];
            let layout =
                PartitionLayout::with_narrow_dependencies(rows * columns, parents.iter().cloned().zip(dependencies));
            Ok(PartitionLayout { input_check: Some(InputCheck::SameRecords), ..layout })
        };
        let origin = (self.context(), call_site, vec![self.node.clone(), other.node.clone()]);
        Rdd::new(origin, layout, (), |(), partition, sink| {
            partition.with_materialized_input(
                1,
                "increase the partition count of the argument of cartesian",
                |rights: &[U]| {
                    Emitter::run_with_emitter(sink, |out| {
                        partition.read::<T>(0, &mut |batch| {
                            batch
                                .iter()
                                .for_each(|left| out.extend(rights.iter().map(|right| (left.clone(), right.clone()))));
                            out.take_interrupt()
                        })
                    })
                },
            )
        })
    }
}
