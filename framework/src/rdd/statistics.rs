//! Sums and statistics.

use super::{Rdd, with_operation_name};
use crate::lineage::CallSite;
use crate::{Data, Float, Result};
use serde::{Deserialize, Serialize};

/// An integer or floating-point type. An RDD of such records supports [`sum`](Rdd::sum) and [`stats`](Rdd::stats).
///
/// ```
/// # let sc = firesteel::Context::local(2);
/// fn spread<T: firesteel::Number>(numbers: &firesteel::Rdd<T>) -> firesteel::Result<Option<f64>> {
///     Ok(numbers.stats()?.map(|stats| stats.max - stats.min))
/// }
/// assert_eq!(spread(&sc.parallelize([3_u8, 8]))?, Some(5.0));
/// # Ok::<(), firesteel::Error>(())
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a number, so it has no sum or statistics",
    note = "first `map` each record to an integer or a float; for pairs, that may be `values()`"
)]
pub trait Number: Data + Copy {
    /// The type in which a sum is accumulated.
    #[doc(hidden)]
    type Running: Data + Copy + Default;

    #[doc(hidden)]
    fn widen(self) -> Self::Running;
    #[doc(hidden)]
    fn add(a: Self::Running, b: Self::Running) -> Option<Self::Running>;
    #[doc(hidden)]
    fn finish(total: Self::Running) -> (Option<Self>, f64);
    #[doc(hidden)]
    fn to_f64(self) -> f64;
}

macro_rules! impl_number {
    ($($($type:ty),+ => $running:ty, $add:expr, $narrow:expr;)*) => {$($(
        impl Number for $type {

            type Running = $running;

            #[inline]
            fn widen(self) -> $running {
                self as $running
            }

            #[inline]
            fn add(a: $running, b: $running) -> Option<$running> {
                $add(a, b)
            }

            fn finish(total: $running) -> (Option<Self>, f64) {
($narrow(total), total as f64)
            }

            #[inline]
            fn to_f64(self) -> f64 {
                self as f64
            }
        }
    )+)*};
}

impl_number! {
    // Overflowing the 128-bit sum would take at least 2^63 records of these types.
    i8, i16, i32, i64, isize => i128, |a, b| Some(a + b), |total| Self::try_from(total).ok();
    u8, u16, u32, u64, usize => u128, |a, b| Some(a + b), |total| Self::try_from(total).ok();
    i128 => i128, i128::checked_add, Some;
    u128 => u128, u128::checked_add, Some;
    f32, f64 => f64, |a, b| Some(a + b), |total| Some(total as Self);
}

/// The result of [`Rdd::stats`]. If any record is NaN, every field except `count` is NaN.
///
/// ```
/// # let sc = firesteel::Context::local(2);
/// let stats = sc.parallelize([1, 3]).stats()?.expect("there are records");
/// assert_eq!((stats.mean, stats.stdev), (2.0, 1.0));
/// # Ok::<(), firesteel::Error>(())
/// ```
#[derive(Clone, Copy, PartialEq, Debug)]
#[non_exhaustive]
pub struct Stats {
    /// The number of records, which is at least 1.
    pub count: usize,
    /// The sum, as a float. [`Rdd::sum`] is exact for integers.
    pub sum: f64,
    /// The arithmetic mean.
    pub mean: f64,
    /// The minimum.
    pub min: f64,
    /// The maximum.
    pub max: f64,
    /// The population variance: the sum of the squared deviations from the mean, divided by `count`.
    pub variance: f64,
    /// The sample variance: the sum of the squared deviations, divided by `count - 1`. It is NaN for one record.
    pub sample_variance: f64,
    /// The square root of `variance`.
    pub stdev: f64,
    /// The square root of `sample_variance`.
    pub sample_stdev: f64,
}

/// Accumulates squared deviations from the running mean, so that a large common offset causes no loss of precision.
#[derive(Serialize, Deserialize, Clone, Copy)]
struct Moments {
    count: usize,
    sum: f64,
    mean: f64,
    squared_deviations: f64,
    min: Float,
    max: Float,
}

impl Moments {
    const EMPTY: Self = Self { count: 0, ..Self::from_value(0.0) };

    const fn from_value(x: f64) -> Self {
        Self { count: 1, sum: x, mean: x, squared_deviations: 0.0, min: Float(x), max: Float(x) }
    }

    #[inline]
    fn merge(&mut self, other: Self) {
        if self.count == 0 {
            *self = other;
        } else if other.count > 0 {
            let (previous_count, delta) = (self.count as f64, other.mean - self.mean);
            self.count += other.count;
            let shift = delta * (other.count as f64 / self.count as f64);
            self.squared_deviations += other.squared_deviations + delta * shift * previous_count;
            (self.sum, self.mean) = (self.sum + other.sum, self.mean + shift);
            (self.min, self.max) = (self.min.min(other.min), self.max.max(other.max));
        }
    }

    fn to_stats(self) -> Stats {
        let Self { count, sum, squared_deviations, min: Float(min), max: Float(max), .. } = self;
        // NaN sorts last, so `max` is NaN if any record is.
        let (min, squared_deviations) = if max.is_nan() { (max, max) } else { (min, squared_deviations) };
        let (variance, sample_variance) = (squared_deviations / count as f64, squared_deviations / (count - 1) as f64);
        let (stdev, sample_stdev) = (variance.sqrt(), sample_variance.sqrt());
        Stats { count, sum, mean: sum / count as f64, min, max, variance, sample_variance, stdev, sample_stdev }
    }
}

impl<T: Data> Rdd<T> {
    /// Returns the sum of the records, or 0 if the RDD is empty. An integer sum is exact, and is an error if it
    /// overflows `T`.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// assert_eq!(sc.parallelize(1..=4).sum()?, 10);
    /// assert_eq!(sc.parallelize([0.5, 1.0]).sum()?, 1.5);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn sum(&self) -> Result<T>
    where
        T: Number,
    {
        let call_site = CallSite::capture_caller("sum");
        let format_overflow =
            || format!("the sum does not fit {}; map the records to a wider type", std::any::type_name::<T>());
        self.sum_and_count(call_site)?
            .0
            .and_then(|total| T::finish(total).0)
            .ok_or_else(|| call_site.invalid_argument(format_overflow()))
    }

    /// Returns the arithmetic mean, or `None` if the RDD is empty.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// assert_eq!(sc.parallelize(1..=4).mean()?, Some(2.5));
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn mean(&self) -> Result<Option<f64>>
    where
        T: Number,
    {
        let call_site = CallSite::capture_caller("mean");
        let (total, count) = self.sum_and_count(call_site)?;
        let total =
            total.ok_or_else(|| call_site.invalid_argument("the sum does not fit 128 bits; map the records to f64"))?;
        Ok((count > 0).then(|| T::finish(total).1 / count as f64))
    }

    /// Returns the count, sum, mean, minimum, maximum and variance, computed in one pass, or `None` if the RDD is
    /// empty.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let stats = sc.parallelize([2, 4, 4, 6]).stats()?.ok_or("no records")?;
    /// assert_eq!((stats.count, stats.mean, stats.max), (4, 4.0, 6.0));
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn stats(&self) -> Result<Option<Stats>>
    where
        T: Number,
    {
        let add = |moments: &mut Moments, x: &T| moments.merge(Moments::from_value(x.to_f64()));
        let moments = with_operation_name("stats", || self.aggregate(Moments::EMPTY, add, Moments::merge))?;
        Ok((moments.count > 0).then(|| moments.to_stats()))
    }

    /// Returns the population variance, which divides by the record count, or `None` if the RDD is empty.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// assert_eq!(sc.parallelize([1, 5]).variance()?, Some(4.0));
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn variance(&self) -> Result<Option<f64>>
    where
        T: Number,
    {
        Ok(with_operation_name("variance", || self.stats())?.map(|stats| stats.variance))
    }

    /// Returns the sample variance, which divides by the record count minus 1, or `None` if the RDD is empty.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// assert_eq!(sc.parallelize([1, 5]).sample_variance()?, Some(8.0));
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn sample_variance(&self) -> Result<Option<f64>>
    where
        T: Number,
    {
        Ok(with_operation_name("sample_variance", || self.stats())?.map(|stats| stats.sample_variance))
    }

    /// Returns the population standard deviation: the square root of [`variance`](Self::variance).
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// assert_eq!(sc.parallelize([1, 5]).stdev()?, Some(2.0));
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn stdev(&self) -> Result<Option<f64>>
    where
        T: Number,
    {
        Ok(with_operation_name("stdev", || self.stats())?.map(|stats| stats.stdev))
    }

    /// Returns the sample standard deviation: the square root of [`sample_variance`](Self::sample_variance).
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// assert_eq!(sc.parallelize([1, 3, 5]).sample_stdev()?, Some(2.0));
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn sample_stdev(&self) -> Result<Option<f64>>
    where
        T: Number,
    {
        Ok(with_operation_name("sample_stdev", || self.stats())?.map(|stats| stats.sample_stdev))
    }
}

impl<T: Number> Rdd<T> {
    /// Returns the sum, which is `None` on overflow, and the record count.
    fn sum_and_count(&self, call_site: CallSite) -> Result<(Option<T::Running>, usize)> {
        let merge = |(total, count): &mut (Option<T::Running>, usize),
                     (other_total, other_count): (Option<T::Running>, usize)| {
            (*total, *count) = (total.zip(other_total).and_then(|(a, b)| T::add(a, b)), *count + other_count);
        };
        let add = move |partial: &mut _, x: &T| merge(partial, (Some(x.widen()), 1));
        call_site.with_call_site(|| self.aggregate((Some(T::Running::default()), 0), add, merge))
    }
}
