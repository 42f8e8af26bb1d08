//! Approximate actions with a timeout. Partitions are computed in a pseudorandom order, and those that finish in time
//! are treated as a sample of all partitions. These are the only actions whose result depends on timing.

use super::folds::fold_partition;
use super::{Number, Rdd, with_operation_name};
use crate::closure::Closure;
use crate::lineage::CallSite;
use crate::{Data, Error, Result, Ship};
use std::collections::BTreeMap;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

/// The result of an approximate action. If every partition finished, `mean`, `low` and `high` all equal the exact
/// result.
///
/// The bounds are derived from the variance between the finished partitions, by Chebyshev's inequality. If fewer than
/// two partitions finished, the bounds are infinite. If none finished, `mean` is NaN.
///
/// ```
/// # let sc = firesteel::Context::local(2);
/// let estimate = sc.parallelize(0..9).count_approx(std::time::Duration::from_secs(60), 0.95)?;
/// assert!(estimate.is_final && (estimate.low, estimate.high) == (9.0, 9.0));
/// # Ok::<(), firesteel::Error>(())
/// ```
#[derive(Clone, Copy, PartialEq, Debug)]
#[non_exhaustive]
pub struct Estimate {
    /// The point estimate.
    pub mean: f64,
    /// The lower bound of the interval at the requested confidence.
    pub low: f64,
    /// The upper bound of that interval.
    pub high: f64,
    /// Whether every partition finished.
    pub is_final: bool,
}

impl<T: Data> Rdd<T> {
    /// Estimates [`count`](Self::count) from the partitions that finish within `timeout`, and cancels the remaining
    /// tasks. `confidence`, from 0 to 1, is the confidence level of the bounds.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let count = sc.parallelize(0..100).count_approx(std::time::Duration::from_secs(60), 0.95)?;
    /// assert_eq!((count.mean, count.is_final), (100.0, true));
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn count_approx(&self, timeout: Duration, confidence: f64) -> Result<Estimate> {
        with_operation_name("count_approx", || self.map(|_| 1_u8).sum_approx(timeout, confidence))
    }

    /// Estimates [`count_by_value`](Self::count_by_value), as [`count_approx`](Self::count_approx) does for the count.
    /// A record that is in no finished partition has no entry.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let counts = sc.parallelize(['a', 'b', 'a']).count_by_value_approx(std::time::Duration::from_secs(60), 0.95)?;
    /// assert_eq!(counts[&'a'].mean, 2.0);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn count_by_value_approx(&self, timeout: Duration, confidence: f64) -> Result<BTreeMap<T, Estimate>>
    where
        T: Ord,
    {
        let add = |counts: &mut BTreeMap<T, f64>, record: &T| match counts.get_mut(record) {
            Some(count) => *count += 1.0,
            None => drop(counts.insert(record.clone(), 1.0)),
        };
        let (sample, partition_counts) =
            self.run_approximate_job(CallSite::capture_caller("count_by_value_approx"), (timeout, confidence), add)?;
        let mut counts = BTreeMap::<T, Vec<f64>>::new();
        partition_counts
            .into_iter()
            .flatten()
            .for_each(|(record, count)| counts.entry(record).or_default().push(count));
        Ok(counts.into_iter().map(|(record, counts)| (record, sample.estimate_total(counts))).collect())
    }

    /// Folds each partition with `add`, and returns the results of the partitions that finish within `timeout`.
    fn run_approximate_job<A: Data + Default>(
        &self,
        call_site: CallSite,
        (timeout, confidence): (Duration, f64),
        add: impl Fn(&mut A, &T) + Ship,
    ) -> Result<(PartitionSample, Vec<A>)> {
        if !(0.0..=1.0).contains(&confidence) {
            return Err(
                call_site.invalid_argument(format!("the confidence is {confidence}; expected a value from 0 to 1"))
            );
        }
        let (partition_count, results) = (self.num_partitions()?, self.context().accumulator::<Vec<A>>());
        let mut partition_order = Vec::from_iter(0..partition_count);
        fastrand::Rng::with_seed(0).shuffle(&mut partition_order);

        let (rdd, state, (done_sender, done_receiver)) =
            (self.clone(), (results.clone(), Closure::new(add)), mpsc::channel::<()>());
        let job = self.context().spawn(move || {
            let _done_sender = done_sender;
            rdd.run_tasks(call_site, Some(partition_order), state, |(results, Closure(add)), partition| {
                fold_partition(partition, &A::default(), &add).map(|folded| results.push(folded))
            })
        });
        let has_timed_out = done_receiver.recv_timeout(timeout) == Err(RecvTimeoutError::Timeout);
        job.cancel();
        match job.join() {
            Err(Error::Cancelled) if has_timed_out => {}
            other => drop(other?),
        }
        let finished_results = results.value();
        Ok((
            PartitionSample {
                finished_count: finished_results.len() as f64,
                partition_count: partition_count as f64,
                confidence,
            },
            finished_results,
        ))
    }
}

impl<K: Data + Ord, V: Data> Rdd<(K, V)> {
    /// Estimates [`count_by_key`](Self::count_by_key), as [`count_approx`](Self::count_approx) does for the count.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let counts = sc.parallelize([('a', 7), ('a', 9)]).count_by_key_approx(std::time::Duration::from_secs(60), 0.95)?;
    /// assert_eq!(counts[&'a'].mean, 2.0);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn count_by_key_approx(&self, timeout: Duration, confidence: f64) -> Result<BTreeMap<K, Estimate>> {
        with_operation_name("count_by_key_approx", || self.keys().count_by_value_approx(timeout, confidence))
    }
}

impl<T: Data> Rdd<T> {
    /// Estimates [`sum`](Self::sum), as [`count_approx`](Self::count_approx) does for the count.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// assert_eq!(sc.parallelize(1..=4).sum_approx(std::time::Duration::from_secs(60), 0.95)?.mean, 10.0);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn sum_approx(&self, timeout: Duration, confidence: f64) -> Result<Estimate>
    where
        T: Number,
    {
        let add = |sum: &mut f64, x: &T| *sum += x.to_f64();
        let (sample, sums) =
            self.run_approximate_job(CallSite::capture_caller("sum_approx"), (timeout, confidence), add)?;
        Ok(sample.estimate_total(sums))
    }

    /// Estimates [`mean`](Self::mean), as [`count_approx`](Self::count_approx) does for the count. Returns `None` if
    /// every partition finished and there are no records.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let mean = sc.parallelize(1..=4).mean_approx(std::time::Duration::from_secs(60), 0.95)?;
    /// assert_eq!(mean.map(|estimate| estimate.mean), Some(2.5));
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn mean_approx(&self, timeout: Duration, confidence: f64) -> Result<Option<Estimate>>
    where
        T: Number,
    {
        let add = |(sum, count): &mut (f64, f64), x: &T| (*sum, *count) = (*sum + x.to_f64(), *count + 1.0);
        let (sample, subtotals) =
            self.run_approximate_job(CallSite::capture_caller("mean_approx"), (timeout, confidence), add)?;
        let count = sample.estimate_total(subtotals.iter().map(|(_, count)| *count).collect()).mean;
        let mean = sample.estimate_total(subtotals.iter().map(|(sum, _)| *sum).collect()).mean / count;
        // The error of a ratio estimator is proportional to the error of the total of its residuals.
        let residuals = sample.estimate_total(subtotals.iter().map(|(sum, count)| sum - mean * count).collect());
        Ok((count > 0.0 || !residuals.is_final)
            .then(|| sample.create_estimate(mean, (residuals.high - residuals.mean) / count)))
    }
}

#[derive(Clone, Copy)]
struct PartitionSample {
    finished_count: f64,
    partition_count: f64,
    confidence: f64,
}

impl PartitionSample {
    /// Estimates a total from the `subtotals` of the finished partitions. A finished partition that is not listed has a
    /// subtotal of 0.
    fn estimate_total(&self, subtotals: Vec<f64>) -> Estimate {
        let (Self { finished_count, partition_count, confidence }, sum) =
            (*self, subtotals.iter().fold(0.0, |sum, subtotal| sum + subtotal));
        if finished_count == partition_count {
            return self.create_estimate(sum, 0.0);
        }
        let (mean, zero_count) = (sum / finished_count, finished_count - subtotals.len() as f64);
        let squared_deviations =
            subtotals.iter().map(|subtotal| (subtotal - mean).powi(2)).sum::<f64>() + zero_count * mean * mean;
        let variance = partition_count * (partition_count - finished_count) * squared_deviations
            / (finished_count - 1.0)
            / finished_count;
        self.create_estimate(mean * partition_count, (variance / (1.0 - confidence)).sqrt())
    }

    fn create_estimate(&self, mean: f64, margin: f64) -> Estimate {
        let is_final = self.finished_count == self.partition_count;
        let is_unbounded = !is_final && (self.finished_count < 2.0 || margin.is_nan());
        let (low, high) =
            if is_unbounded { (f64::NEG_INFINITY, f64::INFINITY) } else { (mean - margin, mean + margin) };
        Estimate { mean, low, high, is_final }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn total_is_extrapolated_with_chebyshev_bounds() {
        let sample = |finished| PartitionSample { finished_count: finished, partition_count: 4.0, confidence: 0.75 };
        // The variance is 4 · 2 · 2 / 1 / 2 = 8, and the margin is two standard deviations.
        let Estimate { mean, low, high, is_final } = sample(2.0).estimate_total(vec![2.0]);
        assert_eq!((mean, low, high, is_final), (4.0, 4.0 - 32_f64.sqrt(), 4.0 + 32_f64.sqrt(), false));
        assert_eq!(sample(1.0).estimate_total(vec![2.0]).high, f64::INFINITY);
    }
}
