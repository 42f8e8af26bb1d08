//! RDDs that are created from a collection in the driver, or generated from a numeric range.

use crate::batch::{decode_into, emit_owned};
use crate::lineage::{CallSite, PartitionLayout, encode_splits};
use crate::partitioner::validate_partition_count;
use crate::{Context, Data, Rdd};
use bytes::Bytes;
use firesteel_executor::codec::{self, Encoder};
use std::ops::Range;

impl Context {
    /// Creates an RDD from `records`, in order. It has [`default_parallelism`](Self::default_parallelism)
    /// partitions, or one for each record if there are fewer.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// assert_eq!(sc.parallelize(1..=3).collect()?, [1, 2, 3]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn parallelize<T: Data>(&self, records: impl IntoIterator<Item = T>) -> Rdd<T> {
        let records = Vec::from_iter(records);
        let partitions = records.len().clamp(1, self.default_parallelism());
        self.create_sliced_rdd(CallSite::capture_caller("parallelize"), &records, partitions, Vec::new())
    }

    /// Creates an RDD from `records`, split into `partitions` contiguous slices of about equal length.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let sizes = sc.parallelize_into(1..=10, 3).map_partitions(|records| [records.len()]);
    /// assert_eq!(sizes.collect()?, [3, 3, 4]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn parallelize_into<T: Data>(&self, records: impl IntoIterator<Item = T>, partitions: usize) -> Rdd<T> {
        self.create_sliced_rdd(
            CallSite::capture_caller("parallelize"),
            &Vec::from_iter(records),
            partitions,
            Vec::new(),
        )
    }

    /// Creates an RDD with one partition for each `(record, hosts)` pair. A partition is computed on one of its `hosts`
    /// if the app has an executor there.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let shards = sc.make_rdd([(1, vec!["db-1".to_string()]), (2, vec!["db-2".to_string()])]);
    /// assert_eq!((shards.num_partitions()?, shards.collect()?), (2, vec![1, 2]));
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn make_rdd<T: Data>(&self, records_with_hosts: impl IntoIterator<Item = (T, Vec<String>)>) -> Rdd<T> {
        let (records, hosts): (Vec<T>, _) = records_with_hosts.into_iter().unzip();
        self.create_sliced_rdd(CallSite::capture_caller("make_rdd"), &records, records.len().max(1), hosts)
    }

    /// Creates an RDD with no partitions.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// assert_eq!(sc.empty_rdd::<String>().num_partitions()?, 0);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn empty_rdd<T: Data>(&self) -> Rdd<T> {
        Rdd::create_source(
            self,
            CallSite::capture_caller("empty_rdd"),
            || Ok(PartitionLayout::for_source(Vec::new(), 0)),
            (),
            |(), _, _| Ok(()),
        )
    }

    /// Creates an RDD of the integers from `start` (inclusive) to `end` (exclusive), in increments of `step`. The
    /// executors generate them, so the range need not fit in the driver's memory.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// assert_eq!(sc.range(10, 0, -3).collect()?, [10, 7, 4, 1]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn range(&self, start: i64, end: i64, step: i64) -> Rdd<i64> {
        const RECORDS_PER_PARTITION: u64 = 2 << 20;
        const MAX_PARTITIONS: u64 = 1 << 14;
        let count = get_range_length(start, end, step);
        let partitions = (count / RECORDS_PER_PARTITION)
            .min(MAX_PARTITIONS)
            .max(self.default_parallelism() as u64)
            .min(count)
            .max(1);
        self.range_into(start, end, step, partitions as usize)
    }

    /// Like [`range`](Self::range), but with `partitions` partitions.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// assert_eq!(sc.range_into(0, 5, 1, 2).glom().collect()?, [vec![0, 1], vec![2, 3, 4]]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn range_into(&self, start: i64, end: i64, step: i64, partitions: usize) -> Rdd<i64> {
        let (call_site, count) = (CallSite::capture_caller("range"), get_range_length(start, end, step));
        if step == 0 {
            return Rdd::create_failing_rdd(
                self,
                call_site,
                "the step is 0; expected a positive or negative step".into(),
            );
        }
        let compute_layout = move || {
            validate_partition_count(partitions).map_err(|message| call_site.invalid_argument(message))?;
            let slices = (0..partitions).map(|index| get_slice_range(count as usize, index, partitions));
            Ok(PartitionLayout::for_source(encode_splits(call_site, slices)?, count.saturating_mul(8)))
        };
        Rdd::create_source(self, call_site, compute_layout, (start, step), |&(start, step), partition, sink| {
            // The result fits in an `i64`, although the product alone may overflow.
            let get_value = |position: usize| start.wrapping_add(step.wrapping_mul(position as i64));
            emit_owned(partition.decode_split::<Range<usize>>()?.map(get_value), sink)
        })
    }

    fn create_sliced_rdd<T: Data>(
        &self,
        call_site: CallSite,
        records: &[T],
        partitions: usize,
        hosts: Vec<Vec<String>>,
    ) -> Rdd<T> {
        let encode = |index| -> Result<Bytes, codec::Error> {
            let mut split = Encoder::default();
            records[get_slice_range(records.len(), index, partitions)]
                .iter()
                .try_for_each(|record| split.push(record))?;
            Ok(split.into_bytes().into())
        };
        let splits: Result<Vec<Bytes>, String> = validate_partition_count(partitions)
            .and_then(|count| (0..count).map(|index| encode(index).map_err(|error| error.to_string())).collect());
        let compute_layout = move || {
            let splits = splits.clone().map_err(|message| call_site.invalid_argument(message))?;
            let bytes = splits.iter().map(|split| split.len() as u64).sum();
            Ok(PartitionLayout { preferred_hosts: hosts.clone(), ..PartitionLayout::for_source(splits, bytes) })
        };
        Rdd::create_source(self, call_site, compute_layout, (), |(), partition, sink| {
            decode_into([Ok(partition.get_split().clone())], sink)
        })
    }
}

/// Divides `0..length` into `slice_count` ranges of about equal length, and returns the one at `index`.
pub(super) fn get_slice_range(length: usize, index: usize, slice_count: usize) -> Range<usize> {
    let get_start = |index: usize| (length as u128 * index as u128 / slice_count as u128) as usize;
    get_start(index)..get_start(index + 1)
}

fn get_range_length(start: i64, end: i64, step: i64) -> u64 {
    if step != 0 && (start < end) == (step > 0) { start.abs_diff(end).div_ceil(step.unsigned_abs()) } else { 0 }
}
