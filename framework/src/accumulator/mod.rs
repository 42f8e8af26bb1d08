//! Accumulators. A task keeps a local sum for each operator, and the driver stores one update for each partition of
//! each operator. So a recomputed partition is not counted twice, and the total does not depend on the order in which
//! tasks finish.

mod update_store;

use crate::closure::Captured;
use crate::pipeline::local_accumulators;
use crate::{Context, Data};
use firesteel_executor::{get_current_rdd_id, messages::AccumulatorId};
use firesteel_scheduler::{accumulators, allocate_id};
use parking_lot::Mutex;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use std::{fmt, sync::Arc};
use update_store::UpdateStore;

/// The value type of an [`Accumulator`]: a number, a vector, or a type of your own. Its `Default` must be the identity
/// of `merge`.
///
/// ```
/// # let sc = firesteel::Context::local(2);
/// #[derive(Clone, Default, serde::Serialize, serde::Deserialize)]
/// struct Longest(usize);
///
/// impl firesteel::Accumulate for Longest {
///     fn merge(&mut self, other: Self) {
///         self.0 = self.0.max(other.0);
///     }
/// }
///
/// let longest = sc.accumulator::<Longest>();
/// sc.parallelize([3, 8, 5]).foreach(firesteel::capture!([longest] move |n| longest.add(Longest(*n))))?;
/// assert_eq!(longest.value().0, 8);
/// # Ok::<(), firesteel::Error>(())
/// ```
pub trait Accumulate: Data + Default {
    /// Adds `other` to `self`.
    fn merge(&mut self, other: Self);
}

macro_rules! impl_accumulate_for_numbers {
    ($($type:ty),*) => {$(
        impl Accumulate for $type {
            fn merge(&mut self, other: Self) {
                *self += other;
            }
        }
    )*};
}

impl_accumulate_for_numbers!(i32, i64, i128, u32, u64, u128, usize, f64);

impl<T: Data> Accumulate for Vec<T> {
    fn merge(&mut self, mut other: Self) {
        self.append(&mut other);
    }
}

/// A value that closures add to and the driver reads. Created by [`Context::accumulator`].
///
/// In a transformation, each partition's updates count once, however often the partition is computed. In an action,
/// updates count each time that the action runs.
///
/// ```
/// # let sc = firesteel::Context::local(2);
/// let total = sc.accumulator::<u64>();
/// sc.parallelize(1..=3).foreach(firesteel::capture!([total] move |n| total.add(*n)))?;
/// assert_eq!(total.value(), 6);
/// # Ok::<(), firesteel::Error>(())
/// ```
#[derive(Clone)]
pub struct Accumulator<T: Accumulate>(Captured<Handle<T>>);

#[derive(Serialize, Deserialize, Clone)]
#[serde(bound = "")]
struct Handle<T> {
    id: AccumulatorId,
    /// `None` in the copies that tasks deserialize.
    #[serde(skip)]
    driver_state: Option<Arc<DriverState<T>>>,
}

struct DriverState<T> {
    id: AccumulatorId,
    added_by_driver: Mutex<T>,
    task_updates: Arc<Mutex<UpdateStore<T>>>,
}

impl<T> Drop for DriverState<T> {
    fn drop(&mut self) {
        accumulators::unregister_accumulator(self.id);
    }
}

impl Context {
    /// Creates a counter, sum or list that closures can add to. Its initial value is `T::default()`.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let odd = sc.accumulator::<u64>();
    /// let numbers = sc.parallelize(1..=5_u64).map(firesteel::capture!([odd] move |n| {
    ///     odd.add(n % 2);
    ///     *n
    /// }));
    /// assert_eq!((numbers.count()?, numbers.count()?, odd.value()), (5, 5, 3));
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    pub fn accumulator<T: Accumulate>(&self) -> Accumulator<T> {
        let id = AccumulatorId(allocate_id());
        let task_updates = Arc::<Mutex<UpdateStore<T>>>::default();
        accumulators::register_accumulator(id, task_updates.clone());
        let driver_state = Some(Arc::new(DriverState { id, added_by_driver: Mutex::default(), task_updates }));
        Accumulator(Captured::new(Handle { id, driver_state }))
    }
}

impl<T: Accumulate> Accumulator<T> {
    /// Adds `value` to the accumulator.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let sum = sc.accumulator::<f64>();
    /// sc.parallelize([0.5, 1.0]).foreach(firesteel::capture!([sum] move |x| sum.add(*x)))?;
    /// assert_eq!(sum.value(), 1.5);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    ///
    /// # Panics
    /// If called on a thread that a closure has spawned, because that thread belongs to no partition.
    #[track_caller]
    pub fn add(&self, value: T) {
        let accumulator = self.0.id;
        let Some(operator_id) = get_current_rdd_id() else {
            let driver_state = self.0.driver_state.as_ref().expect("add to an accumulator on the closure's own thread");
            return driver_state.added_by_driver.lock().merge(value);
        };
        local_accumulators::add_to_local_sum(accumulator, operator_id, value, T::merge);
    }

    /// Returns the total: the driver's own additions first, and then those of each operator in partition order.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let count = sc.accumulator::<u64>();
    /// count.add(2);
    /// assert_eq!(count.value(), 2);
    /// ```
    ///
    /// # Panics
    /// If called in a closure, where the result would depend on timing, or if `T` cannot deserialize its own output.
    #[track_caller]
    pub fn value(&self) -> T {
        let driver_state = self.0.driver_state.as_ref().expect("read an accumulator in the driver, not in a closure");
        let added_by_tasks = driver_state.task_updates.lock().compute_total().cloned();
        let mut sum = driver_state.added_by_driver.lock().clone();
        if let Some(added_by_tasks) = added_by_tasks {
            sum.merge(added_by_tasks);
        }
        sum
    }
}

impl<T: Data> Accumulator<Vec<T>> {
    /// Appends `item` to the list.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let seen = sc.accumulator::<Vec<char>>();
    /// sc.parallelize(['a', 'b']).foreach(firesteel::capture!([seen] move |letter| seen.push(*letter)))?;
    /// assert_eq!(seen.value(), ['a', 'b']);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn push(&self, item: T) {
        self.add(vec![item]);
    }
}

impl<T: Accumulate> fmt::Debug for Accumulator<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "Accumulator({})", self.0.id)
    }
}

impl<T: Accumulate> Serialize for Accumulator<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.serialize(serializer)
    }
}

impl<'de, T: Accumulate> Deserialize<'de> for Accumulator<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Handle::deserialize(deserializer).map(|handle| Self(Captured::new(handle)))
    }
}
