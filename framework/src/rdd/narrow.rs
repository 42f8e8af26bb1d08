//! Transformations that process one record at a time.

use super::Partitioning::{Dropped, Preserved};
use super::{OperatorState, Partitioning, Rdd, with_operation_name};
use crate::batch::{Batch, BatchSizer, Emitter, OperatorResult, Sink, emit_selected, map_owned};
use crate::closure::Closure;
use crate::lineage::CallSite;
use crate::pipeline::PartitionContext;
use crate::{Data, Ship, TaskResult};
use firesteel_executor::{Record, unwind_if_cancelled};

impl<T: Record> Rdd<T> {
    /// Applies `f` to each record, and returns an RDD of the results.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// assert_eq!(sc.parallelize(1..=3).map(|n| n * 10).collect()?, [10, 20, 30]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn map<U: Data>(&self, f: impl Fn(&T) -> U + Ship) -> Rdd<U> {
        self.map_batches(CallSite::capture_caller("map"), Dropped, Closure::new(f), |Closure(f), batch, out| {
            out.extend(batch.iter().map(|record| call_closure(f, record)));
        })
    }

    /// Returns the records for which `predicate` is true. No record is copied, and the partitioner is preserved.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// assert_eq!(sc.parallelize(1..=5).filter(|n| n % 2 == 1).collect()?, [1, 3, 5]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn filter(&self, predicate: impl Fn(&T) -> bool + Ship) -> Self {
        self.create_narrow_child(
            CallSite::capture_caller("filter"),
            Preserved,
            Closure::new(predicate),
            |Closure(predicate), partition, sink| {
                filter_partition(partition, sink, |record| call_closure(predicate, record))
            },
        )
    }

    /// Applies `f` to each record, and flattens the results. The result of `f` cannot borrow from the record. To
    /// iterate over borrowed data, or to avoid an allocation, use [`flat_map_into`](Self::flat_map_into).
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// assert_eq!(sc.parallelize(0..=2).flat_map(|n| 0..*n).collect()?, [0, 0, 1]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn flat_map<I: IntoIterator<Item: Data>>(&self, f: impl Fn(&T) -> I + Ship) -> Rdd<I::Item> {
        with_operation_name("flat_map", || self.flat_map_into(move |record, out| out.extend(f(record))))
    }

    /// Calls `f` for each record, with an [`Emitter`] to which it adds any number of output records.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let lines = sc.parallelize(["flint and steel".to_string()]);
    /// let words = lines.flat_map_into(|line, out| out.extend(line.split(' ').map(String::from)));
    /// assert_eq!(words.collect()?, ["flint", "and", "steel"]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn flat_map_into<U: Data>(&self, f: impl Fn(&T, &mut Emitter<U>) + Ship) -> Rdd<U> {
        self.create_emitting_rdd(CallSite::capture_caller("flat_map_into"), Dropped, move |record, out| {
            f(record, out);
            Ok(())
        })
    }

    /// Applies `f` to each record, and returns the results that are `Some`. This is Spark's `collect` with a partial
    /// function.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let numbers = sc.parallelize(["1", "two", "3"].map(String::from)).filter_map(|text| text.parse::<u8>().ok());
    /// assert_eq!(numbers.collect()?, [1, 3]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn filter_map<U: Data>(&self, f: impl Fn(&T) -> Option<U> + Ship) -> Rdd<U> {
        self.map_batches(CallSite::capture_caller("filter_map"), Dropped, Closure::new(f), |Closure(f), batch, out| {
            out.extend(batch.iter().filter_map(|record| call_closure(f, record)));
        })
    }

    /// Like [`map`](Self::map), but `f` returns a `Result`, so it can use `?`. If `f` keeps failing when its task is
    /// retried, the action returns the error.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let texts = sc.parallelize(["1", "two"].map(String::from));
    /// let numbers = texts.try_map(|text| Ok(text.parse::<u8>()?));
    /// assert_eq!(numbers.first()?, Some(1));
    /// assert!(numbers.collect().unwrap_err().to_string().contains("invalid digit"));
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn try_map<U: Data>(&self, f: impl Fn(&T) -> TaskResult<U> + Ship) -> Rdd<U> {
        self.create_emitting_rdd(CallSite::capture_caller("try_map"), Dropped, move |record, out| {
            f(record).map(|output| out.push(output))
        })
    }

    /// Like [`filter`](Self::filter), but `predicate` returns a `Result`, so it can use `?`.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let texts = sc.parallelize(["1", "20"].map(String::from));
    /// assert_eq!(texts.try_filter(|text| Ok(text.parse::<u8>()? > 9)).collect()?, ["20"]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn try_filter(&self, predicate: impl Fn(&T) -> TaskResult<bool> + Ship) -> Self {
        self.create_narrow_child(
            CallSite::capture_caller("try_filter"),
            Preserved,
            Closure::new(predicate),
            |Closure(predicate), partition, sink| {
                try_filter_partition(partition, sink, |record| Ok(call_closure(predicate, record)?))
            },
        )
    }

    /// Like [`flat_map`](Self::flat_map), but `f` returns a `Result`, so it can use `?`.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let texts = sc.parallelize(["1", "2"].map(String::from));
    /// assert_eq!(texts.try_flat_map(|text| Ok(0..text.parse::<u8>()?)).collect()?, [0, 0, 1]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn try_flat_map<I: IntoIterator<Item: Data>>(&self, f: impl Fn(&T) -> TaskResult<I> + Ship) -> Rdd<I::Item> {
        self.create_emitting_rdd(CallSite::capture_caller("try_flat_map"), Dropped, move |record, out| {
            f(record).map(|output| out.extend(output))
        })
    }

    /// Like [`flat_map_into`](Self::flat_map_into), but `f` returns a `Result`, so it can use `?`.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let numbers = sc.parallelize(["1 2".to_string()]).try_flat_map_into(|line, out| {
    ///     for word in line.split(' ') {
    ///         out.push(word.parse::<u8>()?);
    ///     }
    ///     Ok(())
    /// });
    /// assert_eq!(numbers.collect()?, [1, 2]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn try_flat_map_into<U: Data>(&self, f: impl Fn(&T, &mut Emitter<U>) -> TaskResult + Ship) -> Rdd<U> {
        self.create_emitting_rdd(CallSite::capture_caller("try_flat_map_into"), Dropped, f)
    }

    /// Returns the pair `(key(record), record)` for each record.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// assert_eq!(sc.parallelize([7, 12]).key_by(|n| n % 10).collect()?, [(7, 7), (2, 12)]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn key_by<K: Data>(&self, key: impl Fn(&T) -> K + Ship) -> Rdd<(K, T)>
    where
        T: Data,
    {
        self.map_batches(CallSite::capture_caller("key_by"), Dropped, Closure::new(key), |Closure(key), batch, out| {
            out.extend(batch.into_owned(&mut Vec::new()).drain(..).map(|record| (call_closure(key, &record), record)));
        })
    }

    /// Adds an operator that calls `convert` for each batch. `convert` must produce at most one record for each input.
    pub(super) fn map_batches<S: OperatorState, U: Data>(
        &self,
        call_site: CallSite,
        partitioning: Partitioning,
        state: S,
        convert: impl Fn(&S, Batch<T>, &mut Vec<U>) + Ship + Copy,
    ) -> Rdd<U> {
        self.create_narrow_child(call_site, partitioning, state, move |state, partition, sink| {
            let (mut out, mut scratch, mut batch_sizer) = (Vec::new(), Vec::new(), BatchSizer::new());
            partition.read(0, &mut |mut batch| {
                let mut remaining = batch.len();
                while let count @ 1.. = remaining.min(batch_sizer.batch_size) {
                    out.clear();
                    convert(state, batch.take_front(count, &mut scratch), &mut out);
                    batch_sizer.update_batch_size(&out);
                    sink(Batch::Owned(&mut out))?;
                    remaining -= count;
                }
                Ok(())
            })
        })
    }

    /// Adds an operator that passes each record to `f` by value. Only borrowed records are cloned.
    pub(super) fn map_by_value<U: Data>(
        &self,
        call_site: CallSite,
        partitioning: Partitioning,
        f: impl Fn(T) -> U + Ship,
    ) -> Rdd<U> {
        self.create_narrow_child(call_site, partitioning, Closure::new(f), |Closure(f), partition, sink| {
            partition.read(0, &mut map_owned(|record| f(record), sink))
        })
    }

    /// Adds an operator that calls `f` for each record, with an emitter for any number of output records.
    pub(super) fn create_emitting_rdd<U: Data>(
        &self,
        call_site: CallSite,
        partitioning: Partitioning,
        f: impl Fn(&T, &mut Emitter<U>) -> TaskResult + Ship,
    ) -> Rdd<U> {
        self.create_narrow_child(call_site, partitioning, Closure::new(f), |Closure(f), partition, sink| {
            flat_map_partition(partition, sink, |record, out| {
                unwind_if_cancelled();
                Ok(f(record, out)?)
            })
        })
    }
}

/// Calls a user's closure, unless the task has been cancelled.
#[inline(always)]
pub(super) fn call_closure<T, R>(f: &impl Fn(&T) -> R, record: &T) -> R {
    unwind_if_cancelled();
    f(record)
}

#[inline]
pub(super) fn flat_map_partition<T: Record, U: Data>(
    partition: &PartitionContext,
    sink: Sink<U>,
    mut f: impl FnMut(&T, &mut Emitter<U>) -> OperatorResult,
) -> OperatorResult {
    Emitter::run_with_emitter(sink, |out| {
        partition.try_for_each_record(0, |record| f(record, out).and_then(|()| out.take_interrupt()))
    })
}

#[inline]
pub(super) fn filter_partition<T: Record>(
    partition: &PartitionContext,
    sink: Sink<T>,
    mut predicate: impl FnMut(&T) -> bool,
) -> OperatorResult {
    partition.read(0, &mut |batch| emit_selected(batch.iter(), |record| predicate(record), sink))
}

/// Like [`filter_partition`], for a `predicate` that can fail. It is not called again after its first error.
#[inline]
pub(super) fn try_filter_partition<T: Record>(
    partition: &PartitionContext,
    sink: Sink<T>,
    mut predicate: impl FnMut(&T) -> OperatorResult<bool>,
) -> OperatorResult {
    partition.read(0, &mut |batch| {
        let mut failure = None;
        let is_selected = |record: &T| {
            failure.is_none() && predicate(record).map_err(|interrupt| failure = Some(interrupt)).unwrap_or(false)
        };
        emit_selected(batch.iter(), is_selected, sink)?;
        failure.map_or(Ok(()), Err)
    })
}
