//! Actions that return records to the driver in partition order, or call a closure for each record on the executors.

use super::narrow::filter_partition;
use super::{JobOptions, Partitioning, Rdd, with_operation_name};
use crate::batch::{Interrupt, set_limit_hint};
use crate::closure::Closure;
use crate::lineage::CallSite;
use crate::partitioner::find_key_partition;
use crate::{Data, Key, Result, Ship, TaskResult};
use firesteel_executor::codec::{Decoder, Encoder};
use firesteel_executor::{Record, unwind_if_cancelled};
use firesteel_scheduler::{JobSeries, LARGE_RESULT_HINT, MAX_ROLLBACKS, ROLLBACK_HINT, format_result_too_large};
use std::{ops::Range, sync::Arc};

/// Above this limit, one surplus batch is a small fraction of the result, so `take` sets no limit hint.
const MAX_LIMIT_HINT: usize = 1000;

impl<T: Record> Rdd<T> {
    /// Returns all records to the driver, in order. Fails if they would use more than
    /// [`Config::max_result_size`](crate::Config::max_result_size).
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// assert_eq!(sc.parallelize('a'..='c').collect()?, ['a', 'b', 'c']);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn collect(&self) -> Result<Vec<T>> {
        self.collect_partitions(CallSite::capture_caller("collect"), JobOptions::default(), usize::MAX)
    }

    /// Returns the first `n` records, or all records if there are fewer. It scans the partitions in order, in jobs of
    /// increasing size, so it computes few more partitions and records than it needs.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// assert_eq!(sc.parallelize(0..100).take(3)?, [0, 1, 2]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn take(&self, n: usize) -> Result<Vec<T>> {
        let (call_site, partition_count) = (CallSite::capture_caller("take"), self.num_partitions()?);
        for _ in 0..MAX_ROLLBACKS {
            let series = JobSeries::new(self.node.get_descriptor()?);
            let (mut records, mut scanned_count) = (Vec::new(), 0);
            while records.len() < n && scanned_count < partition_count && !series.is_outdated() {
                let end_partition = (scanned_count * 4).clamp(1, partition_count);
                records.extend(self.collect_next_partitions(
                    call_site,
                    &series,
                    scanned_count..end_partition,
                    n - records.len(),
                )?);
                scanned_count = end_partition;
            }
            if !series.is_outdated() {
                records.truncate(n);
                return Ok(records);
            }
        }
        Err(call_site
            .invalid_argument(format!("the action was restarted {MAX_ROLLBACKS} times, because {ROLLBACK_HINT}")))
    }

    /// Returns the first record, or `None` if the RDD is empty.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// assert_eq!(sc.parallelize(5..9).first()?, Some(5));
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn first(&self) -> Result<Option<T>> {
        with_operation_name("first", || Ok(self.take(1)?.pop()))
    }

    /// Returns whether the RDD has no records. The computation stops at the first record.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// assert!(sc.parallelize(1..9).filter(|n| *n > 9).is_empty()?);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn is_empty(&self) -> Result<bool> {
        with_operation_name("is_empty", || Ok(self.map(|_| ()).first()?.is_none()))
    }

    /// Returns an iterator over all records, in order, that fetches one partition at a time. Each partition runs as a
    /// separate job. If a job fails, its error is the iterator's last item.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let mut sum = 0;
    /// for n in sc.parallelize(1..=4).to_local_iterator() {
    ///     sum += n?;
    /// }
    /// assert_eq!(sum, 10);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn to_local_iterator(&self) -> impl Iterator<Item = Result<T>> + use<T> {
        let (call_site, rdd, mut next_partition) =
            (CallSite::capture_caller("to_local_iterator"), self.clone(), Some(0));
        let mut series = None;
        let mut fetch_partition = move || -> Result<Option<Vec<T>>> {
            let Some(partition) = next_partition.take() else { return Ok(None) };
            if partition == rdd.num_partitions()? {
                return Ok(None);
            }
            let descriptor = rdd.node.get_descriptor()?;
            let series = series.get_or_insert_with(|| JobSeries::new(descriptor));
            let records = rdd.collect_next_partitions(call_site, series, partition..partition + 1, usize::MAX)?;
            if series.is_outdated() {
                return Err(
                    call_site.invalid_argument(format!("records have already been returned, but {ROLLBACK_HINT}"))
                );
            }
            next_partition = Some(partition + 1);
            Ok(Some(records))
        };
        std::iter::from_fn(move || fetch_partition().transpose()).flat_map(|fetched| {
            let (records, error) = fetched.map_or_else(|error| (Vec::new(), Some(error)), |records| (records, None));
            records.into_iter().map(Ok).chain(error.map(Err))
        })
    }

    /// Calls `f` for each record, on the executors. `f` is called again for a record only if its task is retried after
    /// a failure. Even then, an [`Accumulator`](crate::Accumulator) counts each partition once.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let sum = sc.accumulator::<i32>();
    /// sc.parallelize(1..=4).foreach(firesteel::capture!([sum] move |n| sum.add(*n)))?;
    /// assert_eq!(sum.value(), 10);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn foreach(&self, f: impl Fn(&T) + Ship) -> Result<()> {
        self.visit_records(CallSite::capture_caller("foreach"), move |record| {
            f(record);
            Ok(())
        })
    }

    /// Like [`foreach`](Self::foreach), but `f` returns a `Result`, so it can use `?`. An error fails the task.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let checked = sc.parallelize([1, 300]).try_foreach(|n| if *n < 256 { Ok(()) } else { Err("too large".into()) });
    /// assert!(checked.is_err());
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn try_foreach(&self, f: impl Fn(&T) -> TaskResult + Ship) -> Result<()> {
        self.visit_records(CallSite::capture_caller("try_foreach"), f)
    }

    fn visit_records(&self, call_site: CallSite, f: impl Fn(&T) -> TaskResult + Ship) -> Result<()> {
        let result =
            self.run_raw_tasks(call_site, JobOptions::for_foreach(), Closure::new(f), |Closure(f), partition| {
                partition.read::<T>(0, &mut |batch| {
                    if !batch.is_empty() {
                        partition.task.record_side_effect();
                    }
                    batch.iter().try_for_each(|record| {
                        unwind_if_cancelled();
                        Ok(f(record)?)
                    })
                })?;
                Ok(Vec::new())
            });
        result.map(drop)
    }

    /// Runs the next job of `series`, and returns up to `limit` records from each of `partitions`.
    fn collect_next_partitions(
        &self,
        call_site: CallSite,
        series: &Arc<JobSeries>,
        partitions: Range<usize>,
        limit: usize,
    ) -> Result<Vec<T>> {
        let options = JobOptions {
            partitions: Some(partitions.collect()),
            series: Some(series.clone()),
            ..JobOptions::default()
        };
        self.collect_partitions(call_site, options, limit)
    }

    /// Runs one job, and returns up to `limit` records from each partition that `options` selects.
    fn collect_partitions(&self, call_site: CallSite, options: JobOptions, limit: usize) -> Result<Vec<T>> {
        let state = (limit, self.context().get_max_result_bytes());
        let streams = self.run_raw_tasks(call_site, options, state, |&(limit, max_bytes), partition| {
            let (mut stream, mut remaining, mut decoded_bytes) = (Encoder::default(), limit, 0);
            let mut reservation = partition.task.get_memory_manager().create_reservation();
            set_limit_hint(if limit <= MAX_LIMIT_HINT { limit } else { 0 });
            let result = partition.read::<T>(0, &mut |batch| {
                let taken_count = batch.len().min(remaining);
                batch.iter().take(taken_count).try_for_each(|record| record.encode(&mut stream))?;
                decoded_bytes += (taken_count * size_of::<T>()) as u64
                    + batch.iter().take(taken_count).map(T::estimate_heap_size).sum::<u64>();
                if decoded_bytes > max_bytes {
                    return Err(Interrupt::fatal(format_result_too_large(max_bytes)));
                }
                reservation
                    .reserve_unspillable(stream.bytes().len() as u64, || ("the result".into(), LARGE_RESULT_HINT))?;
                remaining -= taken_count;
                if remaining == 0 { Err(Interrupt::LimitReached) } else { Ok(()) }
            });
            partition.task.record_result_bytes(decoded_bytes);
            match result {
                Ok(()) | Err(Interrupt::LimitReached) => Ok(stream.into_bytes()),
                Err(failure) => Err(failure),
            }
        })?;
        let mut records = Vec::new();
        for stream in streams {
            let mut decoder = Decoder::new(&stream);
            while !decoder.is_empty() {
                records.push(T::decode(&mut decoder).map_err(|error| call_site.invalid_argument(error))?);
            }
        }
        Ok(records)
    }
}

impl<K: Data, V: Data> Rdd<(K, V)> {
    /// Returns the values of `key`, in order. If the RDD has a partitioner, only the partition of `key` is computed.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// assert_eq!(sc.parallelize([('a', 1), ('b', 2), ('a', 3)]).lookup(&'a')?, [1, 3]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn lookup(&self, key: &K) -> Result<Vec<V>>
    where
        K: Key,
    {
        let (call_site, descriptor) = (CallSite::capture_caller("lookup"), self.node.get_descriptor()?);
        let target_partition = descriptor
            .layout
            .partitioner
            .as_ref()
            .map(|erased_partitioner| find_key_partition(erased_partitioner, key))
            .transpose();
        let partitions =
            target_partition.map_err(|message| call_site.invalid_argument(message))?.map(|partition| vec![partition]);
        let matching: Self =
            self.create_narrow_child(call_site, Partitioning::Preserved, key.clone(), |lookup_key, partition, sink| {
                filter_partition(partition, sink, |(key, _): &(K, V)| key == lookup_key)
            });
        matching.values().collect_partitions(call_site, JobOptions { partitions, ..JobOptions::default() }, usize::MAX)
    }
}
