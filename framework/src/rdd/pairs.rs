//! Transformations that process one key-value pair at a time.

use super::Partitioning::{Dropped, Preserved};
use super::Rdd;
use super::narrow::call_closure;
use crate::batch::{Batch, emit_selected};
use crate::closure::Closure;
use crate::lineage::CallSite;
use crate::{Data, Ship, TaskResult};

impl<K: Data, V: Data> Rdd<(K, V)> {
    /// Applies `f` to the value of each pair. The keys are unchanged, so the partitioner is preserved.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// assert_eq!(sc.parallelize([('a', 1)]).map_values(|n| n + 1).collect()?, [('a', 2)]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn map_values<W: Data>(&self, f: impl Fn(&V) -> W + Ship) -> Rdd<(K, W)> {
        self.map_batches(
            CallSite::capture_caller("map_values"),
            Preserved,
            Closure::new(f),
            |Closure(f), batch, out| match batch {
                Batch::Owned(pairs) => out.extend(pairs.drain(..).map(|(key, value)| (key, call_closure(f, &value)))),
                borrowed => out.extend(borrowed.iter().map(|(key, value)| (key.clone(), call_closure(f, value)))),
            },
        )
    }

    /// Like [`map_values`](Self::map_values), but `f` returns a `Result`, so it can use `?`.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let pairs = sc.parallelize([('a', "7".to_string())]);
    /// assert_eq!(pairs.try_map_values(|text| Ok(text.parse::<u8>()?)).collect()?, [('a', 7)]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn try_map_values<W: Data>(&self, f: impl Fn(&V) -> TaskResult<W> + Ship) -> Rdd<(K, W)> {
        self.create_emitting_rdd(CallSite::capture_caller("try_map_values"), Preserved, move |(key, value), out| {
            f(value).map(|output| out.push((key.clone(), output)))
        })
    }

    /// Applies `f` to the value of each pair, and pairs each item of the result with the original key. The partitioner
    /// is preserved.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// assert_eq!(sc.parallelize([('a', 2)]).flat_map_values(|n| 0..*n).collect()?, [('a', 0), ('a', 1)]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn flat_map_values<I: IntoIterator<Item: Data>>(&self, f: impl Fn(&V) -> I + Ship) -> Rdd<(K, I::Item)> {
        self.create_emitting_rdd(CallSite::capture_caller("flat_map_values"), Preserved, move |(key, value), out| {
            out.extend(f(value).into_iter().map(|output| (key.clone(), output)));
            Ok(())
        })
    }

    /// Returns an RDD with the key of each pair.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// assert_eq!(sc.parallelize([('a', 1), ('b', 2)]).keys().collect()?, ['a', 'b']);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn keys(&self) -> Rdd<K> {
        self.project_field(CallSite::capture_caller("keys"), |(key, _)| key)
    }

    /// Returns an RDD with the value of each pair.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// assert_eq!(sc.parallelize([('a', 1), ('b', 2)]).values().collect()?, [1, 2]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn values(&self) -> Rdd<V> {
        self.project_field(CallSite::capture_caller("values"), |(_, value)| value)
    }

    /// Adds an operator that emits a reference to one field of each record, and so copies nothing.
    fn project_field<U: Data>(&self, call_site: CallSite, get_field: impl Fn(&(K, V)) -> &U + Ship + Copy) -> Rdd<U> {
        self.create_narrow_child(call_site, Dropped, (), move |(), partition, sink| {
            partition.read(0, &mut |batch| emit_selected(batch.iter().map(get_field), |_| true, sink))
        })
    }
}
