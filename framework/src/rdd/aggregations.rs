//! Transformations that produce one record for each key.

use super::Partitioning::Preserved;
use super::shuffle::{PartitionerSelector, select_default_partitioner, use_partitioner};
use super::{Rdd, with_operation_name};
use crate::batch::{Batch, OperatorResult, Sink, emit_owned};
use crate::closure::Closure;
use crate::lineage::CallSite;
use crate::pipeline::PartitionContext;
use crate::{Captured, Data, Key, Partitioner, Ship, spill};
use firesteel_executor::{size_estimator::estimate_heap_size_deterministic, unwind_if_cancelled};

/// Map-side combining stops if, when the table reaches this many keys, a key has fewer than two records on average.
const COMBINE_SAMPLE_KEYS: usize = 1 << 15;
/// The map-side table is flushed at this many keys, or when the upper bound of its size reaches `MAX_COMBINER_BYTES`.
const MAX_COMBINER_KEYS: usize = (1 << 19) - 1;
const MAX_COMBINER_BYTES: u64 = 24 << 20;

impl<K: Data, V: Data> Rdd<(K, V)> {
    /// Merges the values of each key with `merge`, which must be associative. Values are merged in input order. They
    /// are also merged before the shuffle, if keys repeat often enough within a partition.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let sums = sc.parallelize([('a', 1), ('b', 2), ('a', 3)]).reduce_by_key(|a, b| a + b);
    /// assert_eq!(sums.sort_by_key().collect()?, [('a', 4), ('b', 2)]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn reduce_by_key(&self, merge: impl Fn(&V, &V) -> V + Ship) -> Self
    where
        K: Key,
    {
        let call_site = CallSite::capture_caller("reduce_by_key");
        self.create_reduced_rdd(call_site, select_default_partitioner::<K>(call_site), merge)
    }

    /// Like [`reduce_by_key`](Self::reduce_by_key), but partitions the result with `partitioner`, which may be a
    /// partition count.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let sums = sc.parallelize([('a', 1), ('a', 3)]).reduce_by_key_with(4, |a, b| a + b);
    /// assert_eq!((sums.num_partitions()?, sums.collect()?), (4, vec![('a', 4)]));
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn reduce_by_key_with(&self, partitioner: impl Partitioner<K>, merge: impl Fn(&V, &V) -> V + Ship) -> Self
    where
        K: Key,
    {
        let call_site = CallSite::capture_caller("reduce_by_key");
        self.create_reduced_rdd(call_site, use_partitioner(call_site, partitioner), merge)
    }

    /// Collects the values of each key into a vector, in input order. To sum or count the values, use
    /// [`reduce_by_key`](Self::reduce_by_key), which shuffles less data and needs far less memory.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let groups = sc.parallelize([('a', 1), ('b', 2), ('a', 3)]).group_by_key();
    /// assert_eq!(groups.sort_by_key().collect()?, [('a', vec![1, 3]), ('b', vec![2])]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn group_by_key(&self) -> Rdd<(K, Vec<V>)>
    where
        K: Key,
    {
        let call_site = CallSite::capture_caller("group_by_key");
        self.create_grouped_rdd(call_site, select_default_partitioner::<K>(call_site))
    }

    /// Like [`group_by_key`](Self::group_by_key), but partitions the result with `partitioner`.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// assert_eq!(sc.parallelize([('a', 1), ('a', 3)]).group_by_key_with(4).collect()?, [('a', vec![1, 3])]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn group_by_key_with(&self, partitioner: impl Partitioner<K>) -> Rdd<(K, Vec<V>)>
    where
        K: Key,
    {
        let call_site = CallSite::capture_caller("group_by_key");
        self.create_grouped_rdd(call_site, use_partitioner(call_site, partitioner))
    }

    /// Like [`reduce_by_key`](Self::reduce_by_key), but starts from `zero`. `zero` is merged in once for each key in
    /// each partition of this RDD, so it should be the identity of `merge`.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let products = sc.parallelize([('a', 2), ('b', 5), ('a', 3)]).fold_by_key(1, |a, b| a * b);
    /// assert_eq!(products.sort_by_key().collect()?, [('a', 6), ('b', 5)]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn fold_by_key(&self, zero: V, merge: impl Fn(&V, &V) -> V + Ship) -> Self
    where
        K: Key,
    {
        let call_site = CallSite::capture_caller("fold_by_key");
        self.create_folded_rdd(call_site, select_default_partitioner::<K>(call_site), zero, merge)
    }

    /// Like [`fold_by_key`](Self::fold_by_key), but partitions the result with `partitioner`.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// assert_eq!(sc.parallelize([('a', 2), ('a', 3)]).fold_by_key_with(4, 1, |a, b| a * b).collect()?, [('a', 6)]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn fold_by_key_with(
        &self,
        partitioner: impl Partitioner<K>,
        zero: V,
        merge: impl Fn(&V, &V) -> V + Ship,
    ) -> Self
    where
        K: Key,
    {
        let call_site = CallSite::capture_caller("fold_by_key");
        self.create_folded_rdd(call_site, use_partitioner(call_site, partitioner), zero, merge)
    }

    /// Aggregates the values of each key into a result of another type. Within each partition, `add` folds a key's
    /// values into a copy of `zero`. `merge` then combines the partitions' results for that key.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let letters = sc.parallelize([(1, 'a'), (2, 'x'), (1, 'b')]);
    /// let words = letters.aggregate_by_key(String::new(), |word, c| word.push(*c), |word, rest| *word += &rest);
    /// assert_eq!(words.sort_by_key().values().collect()?, ["ab", "x"]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn aggregate_by_key<A: Data>(
        &self,
        zero: A,
        add: impl Fn(&mut A, &V) + Ship,
        merge: impl Fn(&mut A, A) + Ship,
    ) -> Rdd<(K, A)>
    where
        K: Key,
    {
        let call_site = CallSite::capture_caller("aggregate_by_key");
        self.aggregate_within_partitions(call_site, create_combiner_from_zero(zero, add.clone()), add).merge_by_key(
            call_site,
            select_default_partitioner::<K>(call_site),
            merge,
        )
    }

    /// Like [`aggregate_by_key`](Self::aggregate_by_key), but partitions the result with `partitioner`.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let letters = sc.parallelize([(1, 'a'), (1, 'b')]);
    /// let counts = letters.aggregate_by_key_with(4, 0, |count, _| *count += 1, |count, more| *count += more);
    /// assert_eq!(counts.collect()?, [(1, 2)]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn aggregate_by_key_with<A: Data>(
        &self,
        partitioner: impl Partitioner<K>,
        zero: A,
        add: impl Fn(&mut A, &V) + Ship,
        merge: impl Fn(&mut A, A) + Ship,
    ) -> Rdd<(K, A)>
    where
        K: Key,
    {
        let call_site = CallSite::capture_caller("aggregate_by_key");
        self.aggregate_within_partitions(call_site, create_combiner_from_zero(zero, add.clone()), add).merge_by_key(
            call_site,
            use_partitioner(call_site, partitioner),
            merge,
        )
    }

    /// Like [`aggregate_by_key`](Self::aggregate_by_key), but without a zero value. In each partition,
    /// `create_combiner` builds a key's initial result from its first value, and `add` folds in the other values.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let widen = |range: &mut (i32, i32), (low, high)| *range = (range.0.min(low), range.1.max(high));
    /// let pairs = sc.parallelize([('a', 5), ('a', 2), ('a', 9)]);
    /// let ranges = pairs.combine_by_key(|n| (*n, *n), move |range, n| widen(range, (*n, *n)), widen);
    /// assert_eq!(ranges.collect()?, [('a', (2, 9))]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn combine_by_key<A: Data>(
        &self,
        create_combiner: impl Fn(&V) -> A + Ship,
        add: impl Fn(&mut A, &V) + Ship,
        merge: impl Fn(&mut A, A) + Ship,
    ) -> Rdd<(K, A)>
    where
        K: Key,
    {
        let call_site = CallSite::capture_caller("combine_by_key");
        self.aggregate_within_partitions(call_site, create_combiner, add).merge_by_key(
            call_site,
            select_default_partitioner::<K>(call_site),
            merge,
        )
    }

    /// Like [`combine_by_key`](Self::combine_by_key), but partitions the result with `partitioner`.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let pairs = sc.parallelize([('a', 5), ('a', 2)]);
    /// let lists = pairs.combine_by_key_with(4, |n| vec![*n], |list, n| list.push(*n), |list, more| list.extend(more));
    /// assert_eq!(lists.collect()?, [('a', vec![5, 2])]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn combine_by_key_with<A: Data>(
        &self,
        partitioner: impl Partitioner<K>,
        create_combiner: impl Fn(&V) -> A + Ship,
        add: impl Fn(&mut A, &V) + Ship,
        merge: impl Fn(&mut A, A) + Ship,
    ) -> Rdd<(K, A)>
    where
        K: Key,
    {
        let call_site = CallSite::capture_caller("combine_by_key");
        self.aggregate_within_partitions(call_site, create_combiner, add).merge_by_key(
            call_site,
            use_partitioner(call_site, partitioner),
            merge,
        )
    }
}

impl<K: Key, V: Data> Rdd<(K, V)> {
    pub(super) fn create_reduced_rdd(
        &self,
        call_site: CallSite,
        selector: PartitionerSelector,
        merge: impl Fn(&V, &V) -> V + Ship,
    ) -> Self {
        let combined: Self =
            self.create_narrow_child(call_site, Preserved, Closure::new(merge.clone()), |merge, partition, sink| {
                combine_map_side(partition, sink, &merge.0)
            });
        combined.merge_by_key(call_site, selector, move |merged, value| *merged = merge(merged, &value))
    }

    fn create_folded_rdd(
        &self,
        call_site: CallSite,
        selector: PartitionerSelector,
        zero: V,
        merge: impl Fn(&V, &V) -> V + Ship,
    ) -> Self {
        let add = move |folded: &mut V, value: &V| *folded = merge(folded, value);
        let folded =
            self.aggregate_within_partitions(call_site, create_combiner_from_zero(zero, add.clone()), add.clone());
        folded.merge_by_key(call_site, selector, move |folded, other| add(folded, &other))
    }

    /// Produces exactly one entry for each key of each partition. Unlike [`combine_map_side`], this never stops
    /// combining, because the result may depend on how often `create_combiner` adds a zero value.
    fn aggregate_within_partitions<A: Data>(
        &self,
        call_site: CallSite,
        create_combiner: impl Fn(&V) -> A + Ship,
        add: impl Fn(&mut A, &V) + Ship,
    ) -> Rdd<(K, A)> {
        let closures = (Closure::new(create_combiner), Closure::new(add));
        self.create_narrow_child(
            call_site,
            Preserved,
            closures,
            |(Closure(create_combiner), Closure(add)), partition, sink| {
                let read_input = |sink: Sink<(K, V)>| partition.read(0, sink);
                spill::aggregate(
                    partition,
                    read_input,
                    |value| create_combiner(&value),
                    |entry, value| add(entry, &value),
                    sink,
                )
            },
        )
    }

    /// Shuffles by key, and merges the later values of each key into its first value.
    pub(super) fn merge_by_key(
        &self,
        call_site: CallSite,
        selector: PartitionerSelector,
        merge: impl Fn(&mut V, V) + Ship,
    ) -> Self {
        Rdd::create_shuffled_rdd(
            call_site,
            vec![self.to_keyed_input()],
            selector,
            Closure::new(merge),
            |Closure(merge), partition, sink| {
                spill::aggregate(
                    partition,
                    |sink| partition.read(0, sink),
                    |value| value,
                    |entry, value| merge(entry, value),
                    sink,
                )
            },
        )
    }

    fn create_grouped_rdd(&self, call_site: CallSite, selector: PartitionerSelector) -> Rdd<(K, Vec<V>)> {
        Rdd::create_shuffled_rdd(call_site, vec![self.to_keyed_input()], selector, (), |(), partition, sink| {
            spill::aggregate(partition, |sink| partition.read(0, sink), |value| vec![value], Vec::push, sink)
        })
    }
}

impl<T: Data> Rdd<T> {
    /// Groups the records by the result of `key`. Each group is in input order.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let groups = sc.parallelize(1..=5).group_by(|n| n % 2);
    /// assert_eq!(groups.sort_by_key().collect()?, [(0, vec![2, 4]), (1, vec![1, 3, 5])]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn group_by<K: Key>(&self, key: impl Fn(&T) -> K + Ship) -> Rdd<(K, Vec<T>)> {
        with_operation_name("group_by", || self.key_by(key).group_by_key())
    }

    /// Like [`group_by`](Self::group_by), but partitions the result with `partitioner`.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// assert_eq!(sc.parallelize(1..=5).group_by_with(4, |n| n % 2).num_partitions()?, 4);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn group_by_with<K: Key>(
        &self,
        partitioner: impl Partitioner<K>,
        key: impl Fn(&T) -> K + Ship,
    ) -> Rdd<(K, Vec<T>)> {
        with_operation_name("group_by", || self.key_by(key).group_by_key_with(partitioner))
    }
}

/// Returns a closure that creates a key's entry by adding its first value to a copy of `zero`.
fn create_combiner_from_zero<A: Data, V: Data>(zero: A, add: impl Fn(&mut A, &V) + Ship) -> impl Fn(&V) -> A + Ship {
    let zero = Captured::new(zero);
    move |value| {
        let mut entry = A::clone(&zero);
        add(&mut entry, value);
        entry
    }
}

/// The map side of `reduce_by_key`. When it flushes or stops combining depends only on the records, never on batch
/// boundaries, so that a floating-point sum is the same for a cached input as for a recomputed one.
fn combine_map_side<K: Key, V: Data>(
    partition: &PartitionContext,
    sink: Sink<(K, V)>,
    merge: &impl Fn(&V, &V) -> V,
) -> OperatorResult {
    let (mut table, mut merge_count, mut table_bytes, mut is_combining) =
        (partition.create_hash_table::<K, V>(), 0, 0, true);
    partition.read(0, &mut |batch: Batch<(K, V)>| {
        if !is_combining {
            return sink(batch);
        }
        let probes = table.hash_batch(batch.iter().map(|(key, _)| key));
        for (index, ((key, value), probe)) in batch.iter().zip(&probes).enumerate() {
            match table.find(*probe, key) {
                Ok(merged) => {
                    unwind_if_cancelled();
                    *merged = merge(merged, value);
                    merge_count += 1;
                    if !std::mem::needs_drop::<V>() {
                        continue;
                    }
                }
                Err(vacant_entry) => {
                    table.insert(vacant_entry, key.clone(), value.clone());
                    table_bytes += size_of::<(K, V)>() as u64 + estimate_heap_size_deterministic(key);
                }
            }
            table_bytes += estimate_heap_size_deterministic(value);
            is_combining = table.len() != COMBINE_SAMPLE_KEYS || merge_count >= COMBINE_SAMPLE_KEYS;
            if !is_combining {
                partition.record_key_count(table.len());
                return emit_owned(table.drain().chain(batch.iter().skip(index + 1).cloned()), sink);
            }
            if table.len() == MAX_COMBINER_KEYS || table_bytes >= MAX_COMBINER_BYTES {
                emit_owned(table.drain(), sink)?;
                (merge_count, table_bytes) = (0, 0);
            }
        }
        Ok(())
    })?;
    if is_combining {
        partition.record_key_count(table.len());
    }
    emit_owned(table.drain(), sink)
}
