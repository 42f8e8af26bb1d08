//! Operations whose closure receives a whole partition as a slice. A cached partition is borrowed. Any other is
//! materialized, and must fit in memory.

use super::Partitioning::{self, Dropped, Preserved};
use super::{JobOptions, Rdd};
use crate::batch::{Batch, emit_owned};
use crate::closure::Closure;
use crate::lineage::CallSite;

use crate::{Data, Result, Ship, TaskResult};

pub(super) const LARGE_PARTITION_HINT: &str =
    "use an operation that processes one record at a time, or increase the partition count";

impl<T: Data> Rdd<T> {
    /// Calls `f` with the records of each partition, including empty partitions, and flattens the results. A cached
    /// partition is passed without a copy. Any other is first materialized, and must fit in memory.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let sums = sc.parallelize_into(1..=4, 2).map_partitions(|records| [records.iter().sum::<i32>()]);
    /// assert_eq!(sums.collect()?, [3, 7]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn map_partitions<I: IntoIterator<Item: Data>>(&self, f: impl Fn(&[T]) -> I + Ship) -> Rdd<I::Item> {
        self.map_materialized_partitions(CallSite::capture_caller("map_partitions"), Dropped, move |_, records| {
            Ok(f(records))
        })
    }

    /// Like [`map_partitions`](Self::map_partitions), but `f` also receives the partition's index.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let sizes = sc.parallelize_into(1..=3, 2).map_partitions_with_index(|index, records| [(index, records.len())]);
    /// assert_eq!(sizes.collect()?, [(0, 1), (1, 2)]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn map_partitions_with_index<I: IntoIterator<Item: Data>>(
        &self,
        f: impl Fn(usize, &[T]) -> I + Ship,
    ) -> Rdd<I::Item> {
        self.map_materialized_partitions(
            CallSite::capture_caller("map_partitions_with_index"),
            Dropped,
            move |index, records| Ok(f(index, records)),
        )
    }

    /// Like [`map_partitions`](Self::map_partitions), but `f` returns a `Result`, so it can use `?`.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let firsts = sc.parallelize_into(1..=4, 2).try_map_partitions(|records| Ok([*records.first().ok_or("empty")?]));
    /// assert_eq!(firsts.collect()?, [1, 3]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn try_map_partitions<I: IntoIterator<Item: Data>>(
        &self,
        f: impl Fn(&[T]) -> TaskResult<I> + Ship,
    ) -> Rdd<I::Item> {
        self.map_materialized_partitions(CallSite::capture_caller("try_map_partitions"), Dropped, move |_, records| {
            f(records)
        })
    }

    /// Returns an RDD with one record for each partition: a vector of that partition's records.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// assert_eq!(sc.parallelize_into(1..=3, 2).glom().collect()?, [vec![1], vec![2, 3]]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn glom(&self) -> Rdd<Vec<T>> {
        self.create_narrow_child(CallSite::capture_caller("glom"), Dropped, (), |(), partition, sink| {
            sink(Batch::Owned(&mut vec![partition.materialize_input(0, LARGE_PARTITION_HINT)?.take_records()]))
        })
    }

    /// Calls `f` with the records of each partition, on the executors. `f` is called again for a partition only if its
    /// task is retried after a failure.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let sizes = sc.accumulator::<Vec<usize>>();
    /// sc.parallelize_into(1..=3, 2).foreach_partition(firesteel::capture!([sizes] move |all| sizes.push(all.len())))?;
    /// assert_eq!(sizes.value(), [1, 2]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn foreach_partition(&self, f: impl Fn(&[T]) + Ship) -> Result<()> {
        self.visit_partitions(CallSite::capture_caller("foreach_partition"), move |records| {
            f(records);
            Ok(())
        })
    }

    /// Like [`foreach_partition`](Self::foreach_partition), but `f` returns a `Result`, so it can use `?`.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// use std::io::Write;
    ///
    /// sc.parallelize_into(1..=3, 2).try_foreach_partition(|all| Ok(writeln!(std::io::sink(), "{all:?}")?))?;
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn try_foreach_partition(&self, f: impl Fn(&[T]) -> TaskResult + Ship) -> Result<()> {
        self.visit_partitions(CallSite::capture_caller("try_foreach_partition"), f)
    }

    /// Calls `f` with the records of each partition whose index is in `partitions`, and returns the results in the
    /// order of `partitions`.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let sums = sc.parallelize_into(1..=6, 3).run_job([2, 0], |records| records.iter().sum::<i32>())?;
    /// assert_eq!(sums, [11, 3]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn run_job<R: Data>(
        &self,
        partitions: impl IntoIterator<Item = usize>,
        f: impl Fn(&[T]) -> R + Ship,
    ) -> Result<Vec<R>> {
        let (call_site, partition_count) = (CallSite::capture_caller("run_job"), self.num_partitions()?);
        let partitions =
            partitions.into_iter().map(|partition| validate_partition_index(call_site, partition, partition_count));
        self.run_tasks(call_site, Some(partitions.collect::<Result<_>>()?), Closure::new(f), |Closure(f), partition| {
            partition.with_materialized_input(0, LARGE_PARTITION_HINT, |records| Ok(f(records)))
        })
    }

    fn map_materialized_partitions<I: IntoIterator<Item: Data>>(
        &self,
        call_site: CallSite,
        partitioning: Partitioning,
        f: impl Fn(usize, &[T]) -> TaskResult<I> + Ship,
    ) -> Rdd<I::Item> {
        self.create_narrow_child(call_site, partitioning, Closure::new(f), |Closure(f), partition, sink| {
            partition.with_materialized_input(0, LARGE_PARTITION_HINT, |records| {
                emit_owned(f(partition.index, records)?, sink)
            })
        })
    }

    fn visit_partitions(&self, call_site: CallSite, f: impl Fn(&[T]) -> TaskResult + Ship) -> Result<()> {
        let result =
            self.run_raw_tasks(call_site, JobOptions::for_foreach(), Closure::new(f), |Closure(f), partition| {
                partition.with_materialized_input(0, LARGE_PARTITION_HINT, |records| {
                    partition.task.record_side_effect();
                    Ok(f(records).map(|()| Vec::new())?)
                })
            });
        result.map(drop)
    }
}

impl<K: Data, V: Data> Rdd<(K, V)> {
    /// Like [`map_partitions`](Self::map_partitions), but preserves the partitioner. `f` must return only keys that the
    /// partitioner assigns to the current partition. Unlike [`assume_partitioned_by`](Self::assume_partitioned_by),
    /// this method does not check that.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let pairs = sc.parallelize([(1, 'a'), (1, 'b')]).partition_by(4);
    /// let lasts = pairs.map_partitions_preserving(|pairs| pairs.last().copied());
    /// assert_eq!((lasts.is_partitioned()?, lasts.collect()?), (true, vec![(1, 'b')]));
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn map_partitions_preserving<W: Data, I: IntoIterator<Item = (K, W)>>(
        &self,
        f: impl Fn(&[(K, V)]) -> I + Ship,
    ) -> Rdd<(K, W)> {
        self.map_materialized_partitions(
            CallSite::capture_caller("map_partitions_preserving"),
            Preserved,
            move |_, pairs| Ok(f(pairs)),
        )
    }
}

pub(super) fn validate_partition_index(call_site: CallSite, partition: usize, partition_count: usize) -> Result<usize> {
    let create_error = || {
        call_site.invalid_argument(format!(
            "there is no partition {partition}; the RDD has {partition_count} partitions, numbered from 0"
        ))
    };
    (partition < partition_count).then_some(partition).ok_or_else(create_error)
}
