//! Transformations that pair records by their position.

use super::Partitioning::Dropped;
use super::partitions::LARGE_PARTITION_HINT;
use super::{OperatorState, Rdd, create_input_changed_failure, create_one_to_one_layout};
use crate::batch::{Batch, Interrupt, OperatorResult, Sink, emit_owned};
use crate::closure::Closure;
use crate::lineage::{CallSite, NarrowDependency, PartitionLayout, RddDescriptor, encode_splits};
use crate::pipeline::PartitionContext;
use crate::{Data, Result, Ship};
use std::sync::Arc;

/// How one partition's records are numbered.
#[derive(serde::Serialize, serde::Deserialize)]
struct Numbering {
    first: usize,
    step: usize,
    /// The partition's record count in the counting job. With a different count, the next partition's indices would be
    /// wrong.
    record_count: Option<usize>,
}

impl<T: Data> Rdd<T> {
    /// Pairs each record with the record at the same position in `other`. Both RDDs must have the same number of
    /// partitions, and the same number of records in each partition. Each partition of `other` must fit in memory.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let numbers = sc.parallelize(1..=2);
    /// assert_eq!(numbers.zip(&numbers.map(|n| n * 10)).collect()?, [(1, 10), (2, 20)]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn zip<U: Data>(&self, other: &Rdd<U>) -> Rdd<(T, U)> {
        self.create_zipped_rdd(CallSite::capture_caller("zip"), other, (), |(), partition, sink| {
            partition.with_materialized_input(1, LARGE_PARTITION_HINT, |rights: &[U]| {
                let (mut unpaired, mut pairs) = (rights.iter(), Vec::new());
                let create_length_error = |comparison| {
                    let hint = "to pair records by position, call zip_with_index on both RDDs and join on the index";
                    Interrupt::invalid_argument(format!(
                        "`other` has {} records in this partition, but this RDD has {comparison}; {hint}",
                        rights.len()
                    ))
                };
                partition.read::<T>(0, &mut |batch| {
                    let is_other_shorter = batch.len() > unpaired.len();
                    pairs.clear();
                    pairs.extend(batch.into_owned(&mut Vec::new()).drain(..).zip(unpaired.by_ref().cloned()));
                    sink(Batch::Owned(&mut pairs))?;
                    if is_other_shorter { Err(create_length_error("more")) } else { Ok(()) }
                })?;
                if unpaired.len() > 0 { Err(create_length_error("fewer")) } else { Ok(()) }
            })
        })
    }

    /// Calls `f` with each partition of this RDD and the partition of `other` with the same index, and flattens the
    /// results. Both RDDs must have the same number of partitions.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let (left, right) = (sc.parallelize_into(1..=4, 2), sc.parallelize_into(['a', 'b'], 2));
    /// assert_eq!(left.zip_partitions(&right, |left, right| [(left.len(), right[0])]).collect()?, [(2, 'a'), (2, 'b')]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn zip_partitions<U: Data, I: IntoIterator<Item: Data>>(
        &self,
        other: &Rdd<U>,
        f: impl Fn(&[T], &[U]) -> I + Ship,
    ) -> Rdd<I::Item> {
        self.create_zipped_rdd(
            CallSite::capture_caller("zip_partitions"),
            other,
            Closure::new(f),
            |Closure(f), partition, sink| {
                partition.with_materialized_input(0, LARGE_PARTITION_HINT, |lefts| {
                    partition
                        .with_materialized_input(1, LARGE_PARTITION_HINT, |rights| emit_owned(f(lefts, rights), sink))
                })
            },
        )
    }

    /// Pairs each record with its index, starting at 0. The first action reads the input one extra time, to count the
    /// records. If a partition later has a different record count, as after a random `filter`, the job fails. Cache
    /// such an input.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// assert_eq!(sc.parallelize(['a', 'b']).zip_with_index().collect()?, [('a', 0), ('b', 1)]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn zip_with_index(&self) -> Rdd<(T, usize)> {
        let (call_site, input) = (CallSite::capture_caller("zip_with_index"), self.clone());
        self.create_numbered_rdd(call_site, move |partition_count| {
            let sizes =
                input.count_partition_records(call_site, Some((0..partition_count.saturating_sub(1)).collect()))?;
            let mut next_index = 0;
            let counts = sizes.into_iter().map(Some).chain([None]).take(partition_count);
            let create_numbering = |record_count: Option<usize>| {
                let first = next_index;
                next_index += record_count.unwrap_or(0);
                Numbering { first, step: 1, record_count }
            };
            Ok(counts.map(create_numbering).collect())
        })
    }

    /// Pairs each record with a unique id. Unlike [`zip_with_index`](Self::zip_with_index), this runs no extra job, but
    /// the ids have gaps: with n partitions, record k of partition i gets the id k·n + i.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let ids = sc.parallelize_into(['a', 'b', 'c'], 2).zip_with_unique_id();
    /// assert_eq!(ids.collect()?, [('a', 0), ('b', 1), ('c', 3)]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn zip_with_unique_id(&self) -> Rdd<(T, usize)> {
        self.create_numbered_rdd(CallSite::capture_caller("zip_with_unique_id"), |partition_count| {
            Ok((0..partition_count)
                .map(|first| Numbering { first, step: partition_count, record_count: None })
                .collect())
        })
    }

    /// Pairs each record with a number. `plan` receives the partition count, and returns each partition's numbering.
    fn create_numbered_rdd(
        &self,
        call_site: CallSite,
        plan: impl Fn(usize) -> Result<Vec<Numbering>> + Send + Sync + 'static,
    ) -> Rdd<(T, usize)> {
        let compute_layout = move |parent: &Arc<RddDescriptor>| {
            let splits = encode_splits(call_site, plan(parent.layout.partition_count)?)?;
            Ok(PartitionLayout { splits, ..create_one_to_one_layout(parent, Dropped) })
        };
        self.create_child(call_site, compute_layout, (), |(), partition, sink| {
            let Numbering { first, step, record_count } = partition.decode_split()?;
            let mut pairs = Vec::new();
            let mut seen_count = 0;
            partition.read::<T>(0, &mut |batch| {
                let numbers = (seen_count..seen_count + batch.len()).map(move |position| first + position * step);
                seen_count += batch.len();
                if record_count.is_some_and(|expected| seen_count > expected) {
                    return Err(create_input_changed_failure(partition));
                }
                pairs.clear();
                pairs.extend(batch.into_owned(&mut Vec::new()).drain(..).zip(numbers));
                sink(Batch::Owned(&mut pairs))
            })?;
            if record_count.is_some_and(|expected| seen_count < expected) {
                Err(create_input_changed_failure(partition))
            } else {
                Ok(())
            }
        })
    }

    fn create_zipped_rdd<S: OperatorState, U: Data, R: Data>(
        &self,
        call_site: CallSite,
        other: &Rdd<U>,
        state: S,
        compute: impl Fn(&S, &PartitionContext, Sink<R>) -> OperatorResult + Ship + Copy,
    ) -> Rdd<R> {
        let compute_layout = move |parents: &[Arc<RddDescriptor>]| match (
            parents[0].layout.partition_count,
            parents[1].layout.partition_count,
        ) {
            (left, right) if left != right => Err(call_site.invalid_argument(format!(
                "this RDD has {left} partitions, but `other` has {right}; the partition counts must be equal"
            ))),
            (count, _) => Ok(PartitionLayout::with_narrow_dependencies(
                count,
                parents.iter().map(|parent| (parent.clone(), NarrowDependency::OneToOne)),
            )),
        };
        Rdd::new(
            (self.context(), call_site, vec![self.node.clone(), other.node.clone()]),
            compute_layout,
            state,
            compute,
        )
    }
}
