//! Actions that fold all records into one value. The partitions' results are merged in partition order, regardless of
//! the order in which the tasks finish.

use super::Partitioning::Dropped;
use super::shuffle::use_partitioner;
use super::{Rdd, with_operation_name};
use crate::batch::{OperatorResult, emit_owned, map_owned};
use crate::closure::Closure;
use crate::lineage::CallSite;
use crate::partitioner::PartitionIdPassthrough;
use crate::pipeline::PartitionContext;
use crate::{Data, Result, Ship};
use firesteel_executor::{Record, unwind_if_cancelled};

impl<T: Record> Rdd<T> {
    /// Returns the number of records.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// assert_eq!(sc.parallelize(0..100).count()?, 100);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn count(&self) -> Result<usize> {
        Ok(self.count_partition_records(CallSite::capture_caller("count"), None)?.into_iter().sum())
    }

    /// Returns the record count of each of `partitions`, or of every partition if that is `None`.
    pub(super) fn count_partition_records(
        &self,
        call_site: CallSite,
        partitions: Option<Vec<usize>>,
    ) -> Result<Vec<usize>> {
        self.run_tasks(call_site, partitions, (), |(), partition| {
            let mut count = 0;
            partition.read::<T>(0, &mut |batch| {
                count += batch.len();
                Ok(())
            })?;
            Ok(count)
        })
    }
}

impl<T: Data> Rdd<T> {
    /// Merges all records with `merge`, which must be associative. Returns `None` if the RDD is empty.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// assert_eq!(sc.parallelize(1..=4).reduce(|a, b| a * b)?, Some(24));
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn reduce(&self, merge: impl Fn(&T, &T) -> T + Ship) -> Result<Option<T>> {
        let results = self.run_tasks(
            CallSite::capture_caller("reduce"),
            None,
            Closure::new(merge.clone()),
            |Closure(merge), partition| {
                let mut merged = None;
                partition.read::<T>(0, &mut |batch| {
                    let mut records = batch.iter();
                    let start = merged.take().or_else(|| records.next().cloned());
                    merged = start.map(|start| {
                        records.fold(start, |merged, record| {
                            unwind_if_cancelled();
                            merge(&merged, record)
                        })
                    });
                    Ok(())
                })?;
                Ok(merged)
            },
        )?;
        Ok(results.into_iter().flatten().reduce(|a, b| merge(&a, &b)))
    }

    /// Aggregates the records into a result of another type. `add` folds each partition into a copy of `zero` on the
    /// executors. `merge` then folds the partitions' results into `zero` in the driver.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let add = |tally: &mut [u32; 2], n: &usize| tally[n % 2] += 1;
    /// let tally = sc.parallelize(0..5).aggregate([0, 0], add, |a, b| *a = [a[0] + b[0], a[1] + b[1]])?;
    /// assert_eq!(tally, [3, 2]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn aggregate<A: Data>(
        &self,
        mut zero: A,
        add: impl Fn(&mut A, &T) + Ship,
        mut merge: impl FnMut(&mut A, A),
    ) -> Result<A> {
        let state = (zero.clone(), Closure::new(add));
        let results =
            self.run_tasks(CallSite::capture_caller("aggregate"), None, state, |(zero, Closure(add)), partition| {
                fold_partition(partition, zero, add)
            })?;
        results.into_iter().for_each(|folded| merge(&mut zero, folded));
        Ok(zero)
    }

    /// Like [`reduce`](Self::reduce), but starts from `zero`. `zero` is merged in once for each partition and once more
    /// in the driver, so it should be the identity of `merge`.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// assert_eq!(sc.parallelize(1..=4).fold(0, |a, b| a + b)?, 10);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn fold(&self, zero: T, merge: impl Fn(&T, &T) -> T + Ship) -> Result<T> {
        let add = move |folded: &mut T, record: &T| *folded = merge(folded, record);
        with_operation_name("fold", || self.aggregate(zero, add.clone(), |folded, other| add(folded, &other)))
    }

    /// Like [`aggregate`](Self::aggregate), but merges the partitions' results on the executors, in a tree with `depth`
    /// levels. Use it if those results together are too large for the driver. Spark's default depth is 2.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let total = sc.parallelize(1..=100).tree_aggregate(0, |sum, n| *sum += n, |sum, other| *sum += other, 2)?;
    /// assert_eq!(total, 5050);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn tree_aggregate<A: Data>(
        &self,
        mut zero: A,
        add: impl Fn(&mut A, &T) + Ship,
        merge: impl Fn(&mut A, A) + Ship,
        depth: u32,
    ) -> Result<A> {
        let call_site = CallSite::capture_caller("tree_aggregate");
        if depth == 0 {
            return Err(call_site.invalid_argument("the depth is 0; expected at least 1"));
        }
        let state = (zero.clone(), Closure::new(add));
        let mut level = self.create_narrow_child(call_site, Dropped, state, |(zero, Closure(add)), partition, sink| {
            emit_owned([(partition.index, fold_partition(partition, zero, add)?)], sink)
        });
        let mut partition_count = self.num_partitions()?;
        let fan_in = ((partition_count as f64).powf(1.0 / f64::from(depth)).ceil() as usize).max(2);
        while partition_count > fan_in {
            partition_count = partition_count.div_ceil(fan_in);
            let rekeyed = level.create_narrow_child(call_site, Dropped, fan_in, |fan_in, partition, sink| {
                partition.read(0, &mut map_owned(|(index, folded): (usize, A)| (index / fan_in, folded), sink))
            });
            level = rekeyed.merge_by_key(
                call_site,
                use_partitioner(call_site, PartitionIdPassthrough(partition_count)),
                merge.clone(),
            );
        }
        call_site.with_call_site(|| level.collect())?.into_iter().for_each(|(_, folded)| merge(&mut zero, folded));
        Ok(zero)
    }

    /// Like [`reduce`](Self::reduce), but merges in a tree with `depth` levels, as
    /// [`tree_aggregate`](Self::tree_aggregate) does.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// assert_eq!(sc.parallelize(1..=100).tree_reduce(|a, b| a + b, 2)?, Some(5050));
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn tree_reduce(&self, merge: impl Fn(&T, &T) -> T + Ship, depth: u32) -> Result<Option<T>> {
        let add = move |folded: &mut Option<T>, record: &T| {
            *folded = Some(folded.as_ref().map_or_else(|| record.clone(), |folded| merge(folded, record)));
        };
        let merge_partial = {
            let add = add.clone();
            move |folded: &mut Option<T>, other: Option<T>| other.iter().for_each(|record| add(folded, record))
        };
        with_operation_name("tree_reduce", || self.tree_aggregate(None, add, merge_partial, depth))
    }
}

#[inline]
pub(super) fn fold_partition<T: Data, A: Clone>(
    partition: &PartitionContext,
    zero: &A,
    add: &impl Fn(&mut A, &T),
) -> OperatorResult<A> {
    let mut folded = Some(zero.clone());
    partition.read(0, &mut |batch| {
        // A local variable can stay in registers, which a captured one cannot.
        let mut local = folded.take().expect("the aggregate is restored after each batch");
        for record in batch.iter() {
            unwind_if_cancelled();
            add(&mut local, record);
        }
        folded = Some(local);
        Ok(())
    })?;
    Ok(folded.expect("the aggregate is restored after each batch"))
}
