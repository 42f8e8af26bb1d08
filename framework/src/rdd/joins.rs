//! Transformations that join two RDDs by key. An input that already has the result's partitioner is not shuffled.

use super::Rdd;
use super::shuffle::{
    PartitionerSelector, select_default_partitioner, select_first_or_default_partitioner, use_partitioner,
};
use crate::batch::{OperatorResult, ReusingEmitter, Sink};
use crate::lineage::CallSite;
use crate::pipeline::PartitionContext;
use crate::spill::{JoinInput, JoinType, hash_join};
use crate::{Data, Key, Partitioner, Ship};

type JoinedRdd<K, V, W> = Rdd<(K, (V, W))>;

impl<K: Data, V: Data> Rdd<(K, V)> {
    /// Inner join: returns one record for each combination of a value of this RDD and a value of `other` with the same
    /// key. Each partition of `other` is loaded into a hash table, which spills if necessary, and this RDD is streamed.
    /// Pass the smaller RDD as `other`.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let joined = sc.parallelize([(1, 'a'), (2, 'b')]).join(&sc.parallelize([(1, 0.5), (1, 1.5)]));
    /// assert_eq!(joined.collect()?, [(1, ('a', 0.5)), (1, ('a', 1.5))]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn join<W: Data>(&self, other: &Rdd<(K, W)>) -> Rdd<(K, (V, W))>
    where
        K: Key,
    {
        let call_site = CallSite::capture_caller("join");
        self.create_inner_join_rdd(call_site, select_default_partitioner::<K>(call_site), other)
    }

    /// Like [`join`](Self::join), but partitions the result with `partitioner`.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let pairs = sc.parallelize([(1, 'a')]);
    /// assert_eq!(pairs.join_with(4, &pairs).num_partitions()?, 4);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn join_with<W: Data>(&self, partitioner: impl Partitioner<K>, other: &Rdd<(K, W)>) -> Rdd<(K, (V, W))>
    where
        K: Key,
    {
        let call_site = CallSite::capture_caller("join");
        self.create_inner_join_rdd(call_site, use_partitioner(call_site, partitioner), other)
    }

    /// Like [`join`](Self::join), but also returns each pair of this RDD that has no match, with `None` on the right.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let (left, right) = (sc.parallelize([(1, 'a'), (2, 'b')]), sc.parallelize([(2, true), (3, false)]));
    /// assert_eq!(left.left_outer_join(&right).sort_by_key().collect()?, [(1, ('a', None)), (2, ('b', Some(true)))]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn left_outer_join<W: Data>(&self, other: &Rdd<(K, W)>) -> JoinedRdd<K, V, Option<W>>
    where
        K: Key,
    {
        let call_site = CallSite::capture_caller("left_outer_join");
        self.create_left_join_rdd(call_site, select_default_partitioner::<K>(call_site), other)
    }

    /// Like [`left_outer_join`](Self::left_outer_join), but partitions the result with `partitioner`.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let pairs = sc.parallelize([(1, 'a')]);
    /// assert_eq!(pairs.left_outer_join_with(4, &pairs).num_partitions()?, 4);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn left_outer_join_with<W: Data>(
        &self,
        partitioner: impl Partitioner<K>,
        other: &Rdd<(K, W)>,
    ) -> JoinedRdd<K, V, Option<W>>
    where
        K: Key,
    {
        let call_site = CallSite::capture_caller("left_outer_join");
        self.create_left_join_rdd(call_site, use_partitioner(call_site, partitioner), other)
    }

    /// Like [`join`](Self::join), but also returns each pair of `other` that has no match, with `None` on the left.
    /// This RDD is loaded into the hash table, and `other` is streamed.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let (left, right) = (sc.parallelize([(1, 'a'), (2, 'b')]), sc.parallelize([(2, true), (3, false)]));
    /// assert_eq!(left.right_outer_join(&right).sort_by_key().collect()?, [(2, (Some('b'), true)), (3, (None, false))]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn right_outer_join<W: Data>(&self, other: &Rdd<(K, W)>) -> JoinedRdd<K, Option<V>, W>
    where
        K: Key,
    {
        let call_site = CallSite::capture_caller("right_outer_join");
        self.create_right_join_rdd(call_site, select_default_partitioner::<K>(call_site), other)
    }

    /// Like [`right_outer_join`](Self::right_outer_join), but partitions the result with `partitioner`.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let pairs = sc.parallelize([(1, 'a')]);
    /// assert_eq!(pairs.right_outer_join_with(4, &pairs).num_partitions()?, 4);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn right_outer_join_with<W: Data>(
        &self,
        partitioner: impl Partitioner<K>,
        other: &Rdd<(K, W)>,
    ) -> JoinedRdd<K, Option<V>, W>
    where
        K: Key,
    {
        let call_site = CallSite::capture_caller("right_outer_join");
        self.create_right_join_rdd(call_site, use_partitioner(call_site, partitioner), other)
    }

    /// Like [`join`](Self::join), but also returns each pair of either RDD that has no match, with `None` on the other
    /// side.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let (left, right) = (sc.parallelize([(1, 'a'), (2, 'b')]), sc.parallelize([(2, true), (3, false)]));
    /// assert_eq!(left.full_outer_join(&right).sort_by_key().collect()?, [(1, (Some('a'), None)), (2, (Some('b'), Some(true))), (3, (None, Some(false)))]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn full_outer_join<W: Data>(&self, other: &Rdd<(K, W)>) -> JoinedRdd<K, Option<V>, Option<W>>
    where
        K: Key,
    {
        let call_site = CallSite::capture_caller("full_outer_join");
        self.create_full_join_rdd(call_site, select_default_partitioner::<K>(call_site), other)
    }

    /// Like [`full_outer_join`](Self::full_outer_join), but partitions the result with `partitioner`.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let pairs = sc.parallelize([(1, 'a')]);
    /// assert_eq!(pairs.full_outer_join_with(4, &pairs).num_partitions()?, 4);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn full_outer_join_with<W: Data>(
        &self,
        partitioner: impl Partitioner<K>,
        other: &Rdd<(K, W)>,
    ) -> JoinedRdd<K, Option<V>, Option<W>>
    where
        K: Key,
    {
        let call_site = CallSite::capture_caller("full_outer_join");
        self.create_full_join_rdd(call_site, use_partitioner(call_site, partitioner), other)
    }

    /// Returns the pairs whose key is not in `other`. This RDD's partitioner is preserved.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let (left, right) = (sc.parallelize([(1, 'a'), (2, 'b')]), sc.parallelize([(2, true), (3, false)]));
    /// assert_eq!(left.subtract_by_key(&right).sort_by_key().collect()?, [(1, 'a')]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn subtract_by_key<W: Data>(&self, other: &Rdd<(K, W)>) -> Self
    where
        K: Key,
    {
        let call_site = CallSite::capture_caller("subtract_by_key");
        self.create_anti_join_rdd(call_site, select_first_or_default_partitioner::<K>(call_site), other)
    }

    /// Like [`subtract_by_key`](Self::subtract_by_key), but partitions the result with `partitioner`.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let pairs = sc.parallelize([(1, 'a')]);
    /// assert_eq!(pairs.subtract_by_key_with(4, &pairs).num_partitions()?, 4);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn subtract_by_key_with<W: Data>(&self, partitioner: impl Partitioner<K>, other: &Rdd<(K, W)>) -> Self
    where
        K: Key,
    {
        let call_site = CallSite::capture_caller("subtract_by_key");
        self.create_anti_join_rdd(call_site, use_partitioner(call_site, partitioner), other)
    }
}

impl<K: Key, V: Data> Rdd<(K, V)> {
    fn create_inner_join_rdd<W: Data>(
        &self,
        call_site: CallSite,
        selector: PartitionerSelector,
        other: &Rdd<(K, W)>,
    ) -> JoinedRdd<K, V, W> {
        self.create_join_rdd(call_site, selector, other, |partition, out| {
            hash_join(
                (&JoinInput::for_single_read(partition, 0), &JoinInput::for_single_read(partition, 1)),
                JoinType::Inner,
                |key, left: &V, right| {
                    let right: &W = right.expect("an inner join reports only matches");
                    let overwrite = |(old_key, (old_left, old_right)): &mut (K, (V, W))| {
                        old_key.clone_from(key);
                        old_left.clone_from(left);
                        old_right.clone_from(right);
                    };
                    out.push(overwrite, || (key.clone(), (left.clone(), right.clone())))
                },
            )
        })
    }

    fn create_left_join_rdd<W: Data>(
        &self,
        call_site: CallSite,
        selector: PartitionerSelector,
        other: &Rdd<(K, W)>,
    ) -> JoinedRdd<K, V, Option<W>> {
        self.create_join_rdd(call_site, selector, other, |partition, out| {
            hash_join(
                (&JoinInput::for_single_read(partition, 0), &JoinInput::for_single_read(partition, 1)),
                JoinType::LeftOuter,
                |key: &K, left: &V, right| out.push_owned((key.clone(), (left.clone(), right.cloned()))),
            )
        })
    }

    fn create_right_join_rdd<W: Data>(
        &self,
        call_site: CallSite,
        selector: PartitionerSelector,
        other: &Rdd<(K, W)>,
    ) -> JoinedRdd<K, Option<V>, W> {
        self.create_join_rdd(call_site, selector, other, |partition, out| {
            hash_join(
                (&JoinInput::for_single_read(partition, 1), &JoinInput::for_single_read(partition, 0)),
                JoinType::LeftOuter,
                |key: &K, right: &W, left| out.push_owned((key.clone(), (left.cloned(), right.clone()))),
            )
        })
    }

    fn create_full_join_rdd<W: Data>(
        &self,
        call_site: CallSite,
        selector: PartitionerSelector,
        other: &Rdd<(K, W)>,
    ) -> JoinedRdd<K, Option<V>, Option<W>> {
        self.create_join_rdd(call_site, selector, other, |partition, out| {
            let mut emit = |key: &K, left: Option<&V>, right: Option<&W>| {
                out.push_owned((key.clone(), (left.cloned(), right.cloned())))
            };
            let (lefts, rights) =
                (JoinInput::for_repeated_read(partition, 0), JoinInput::for_repeated_read(partition, 1));
            hash_join((&lefts, &rights), JoinType::LeftOuter, |key, left, right| emit(key, Some(left), right))?;
            hash_join((&rights, &lefts), JoinType::LeftAnti, |key, right, left| emit(key, left, Some(right)))
        })
    }

    fn create_anti_join_rdd<W: Data>(
        &self,
        call_site: CallSite,
        selector: PartitionerSelector,
        other: &Rdd<(K, W)>,
    ) -> Self {
        self.create_join_rdd(
            call_site,
            selector,
            &call_site.with_call_site(|| other.map_values(|_| ())),
            |partition, out| {
                hash_join(
                    (&JoinInput::for_single_read(partition, 0), &JoinInput::for_single_read(partition, 1)),
                    JoinType::LeftAnti,
                    |key: &K, left: &V, _: Option<&()>| out.push_owned((key.clone(), left.clone())),
                )
            },
        )
    }

    fn create_join_rdd<W: Data, U: Data>(
        &self,
        call_site: CallSite,
        selector: PartitionerSelector,
        other: &Rdd<(K, W)>,
        produce: impl Fn(&PartitionContext, &mut ReusingEmitter<U>) -> OperatorResult + Ship + Copy,
    ) -> Rdd<U> {
        Rdd::create_shuffled_rdd(
            call_site,
            vec![self.to_keyed_input(), other.to_keyed_input()],
            selector,
            (),
            move |(), partition, sink: Sink<U>| {
                let mut out = ReusingEmitter::new(sink);
                produce(partition, &mut out).and_then(|()| out.flush())
            },
        )
    }
}
