//! Transformations that group each key's values from several RDDs. An input that already has the result's partitioner
//! is not shuffled.

use super::Partitioning::Preserved;
use super::Rdd;
use super::shuffle::{PartitionerSelector, select_default_partitioner, use_partitioner};
use crate::batch::{Sink, map_owned};
use crate::lineage::CallSite;
use crate::{Data, Key, Partitioner, spill};
use serde::{Deserialize, Serialize};

type Cogroup<K, V, W> = (K, (Vec<V>, Vec<W>));
type Cogroup3<K, V, W, X> = (K, (Vec<V>, Vec<W>, Vec<X>));
type Cogroup4<K, V, W, X, Y> = (K, (Vec<V>, Vec<W>, Vec<X>, Vec<Y>));

impl<K: Data, V: Data> Rdd<(K, V)> {
    /// Returns one record for each key of either RDD, with the key's values in this RDD and its values in `other`.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let both = sc.parallelize([(1, 'a'), (2, 'b')]).cogroup(&sc.parallelize([(1, true)]));
    /// assert_eq!(both.sort_by_key().collect()?, [(1, (vec!['a'], vec![true])), (2, (vec!['b'], vec![]))]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn cogroup<W: Data>(&self, other: &Rdd<(K, W)>) -> Rdd<Cogroup<K, V, W>>
    where
        K: Key,
    {
        let call_site = CallSite::capture_caller("cogroup");
        self.create_cogrouped_rdd(call_site, select_default_partitioner::<K>(call_site), other)
    }

    /// Like [`cogroup`](Self::cogroup), but partitions the result with `partitioner`.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let both = sc.parallelize([(1, 'a')]).cogroup_with(4, &sc.parallelize([(1, true)]));
    /// assert_eq!((both.num_partitions()?, both.collect()?), (4, vec![(1, (vec!['a'], vec![true]))]));
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn cogroup_with<W: Data>(&self, partitioner: impl Partitioner<K>, other: &Rdd<(K, W)>) -> Rdd<Cogroup<K, V, W>>
    where
        K: Key,
    {
        let call_site = CallSite::capture_caller("cogroup");
        self.create_cogrouped_rdd(call_site, use_partitioner(call_site, partitioner), other)
    }

    /// Like [`cogroup`](Self::cogroup), for three RDDs. To choose the result's partitioner, call
    /// [`partition_by`](Self::partition_by) on this RDD first.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let all = sc.parallelize([(1, 'a')]).cogroup3(&sc.parallelize([(1, true)]), &sc.parallelize([(1, 7)]));
    /// assert_eq!(all.collect()?, [(1, (vec!['a'], vec![true], vec![7]))]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn cogroup3<W: Data, X: Data>(&self, second: &Rdd<(K, W)>, third: &Rdd<(K, X)>) -> Rdd<Cogroup3<K, V, W, X>>
    where
        K: Key,
    {
        let call_site = CallSite::capture_caller("cogroup3");
        call_site.with_call_site(|| self.cogroup(second).cogroup(third)).map_by_value(
            call_site,
            Preserved,
            |(key, (mut nested_groups, thirds))| {
                let (firsts, seconds) = nested_groups.pop().unwrap_or_default();
                (key, (firsts, seconds, thirds))
            },
        )
    }

    /// Like [`cogroup`](Self::cogroup), for four RDDs.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let (some, none) = (sc.parallelize([(1, 'a')]), sc.empty_rdd::<(i32, bool)>());
    /// assert_eq!(some.cogroup4(&none, &some, &none).collect()?, [(1, (vec!['a'], vec![], vec!['a'], vec![]))]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn cogroup4<W: Data, X: Data, Y: Data>(
        &self,
        second: &Rdd<(K, W)>,
        third: &Rdd<(K, X)>,
        fourth: &Rdd<(K, Y)>,
    ) -> Rdd<Cogroup4<K, V, W, X, Y>>
    where
        K: Key,
    {
        let call_site = CallSite::capture_caller("cogroup4");
        let nested = call_site.with_call_site(|| self.cogroup3(second, third).cogroup(fourth));
        nested.map_by_value(call_site, Preserved, |(key, (mut nested_groups, fourths))| {
            let (firsts, seconds, thirds) = nested_groups.pop().unwrap_or_default();
            (key, (firsts, seconds, thirds, fourths))
        })
    }
}

impl<K: Key, V: Data> Rdd<(K, V)> {
    fn create_cogrouped_rdd<W: Data>(
        &self,
        call_site: CallSite,
        selector: PartitionerSelector,
        other: &Rdd<(K, W)>,
    ) -> Rdd<Cogroup<K, V, W>> {
        Rdd::create_shuffled_rdd(
            call_site,
            vec![self.to_keyed_input(), other.to_keyed_input()],
            selector,
            (),
            |(), partition, sink| {
                let read_inputs = |sink: Sink<(K, CogroupValue<V, W>)>| {
                    partition.read(0, &mut map_owned(|(key, left)| (key, CogroupValue::Left(left)), sink))?;
                    partition.read(1, &mut map_owned(|(key, right)| (key, CogroupValue::Right(right)), sink))
                };
                let create_entry = |value| match value {
                    CogroupValue::Left(left) => (vec![left], vec![]),
                    CogroupValue::Right(right) => (vec![], vec![right]),
                };
                let add = |(lefts, rights): &mut (Vec<V>, Vec<W>), value| match value {
                    CogroupValue::Left(left) => lefts.push(left),
                    CogroupValue::Right(right) => rights.push(right),
                };
                spill::aggregate(partition, read_inputs, create_entry, add, sink)
            },
        )
    }
}

#[derive(Serialize, Deserialize, Clone)]
enum CogroupValue<V, W> {
    Left(V),
    Right(W),
}
