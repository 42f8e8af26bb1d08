//! Compares random chains of operations, at random partition counts, with the same operations on a `Vec`.

use crate::create_seeded_config;
use firesteel::{Context, RangePartitioner, Rdd, SortOptions, capture};
use proptest::prelude::*;
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

type Pair = (u8, i64);

/// An RDD, its expected records, and whether the RDD must hold them in the same order.
struct RddWithModel {
    rdd: Rdd<Pair>,
    expected: Vec<Pair>,
    is_ordered: bool,
}

fn group_by_key(pairs: &[Pair]) -> BTreeMap<u8, Vec<i64>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    pairs.iter().for_each(|(key, value)| groups.entry(*key).or_default().push(*value));
    groups
}

fn sort_by_key<K: Ord>(mut pairs: Vec<Pair>, key: impl Fn(&Pair) -> K) -> Vec<Pair> {
    pairs.sort_by_key(key);
    pairs
}

/// Combines the values of a join, so that a missing side differs from every value.
fn combine_values(left: Option<i64>, right: Option<i64>) -> i64 {
    (left.unwrap_or(-1001) * 31 + right.unwrap_or(-2003)) % 100_003
}

fn join_pairs(lefts: &[Pair], rights: &[Pair], keeps_left: bool, keeps_right: bool) -> Vec<Pair> {
    let (lefts, rights) = (group_by_key(lefts), group_by_key(rights));
    let get_values = |groups: &BTreeMap<u8, Vec<i64>>, key, is_optional: bool| match groups.get(key) {
        Some(values) => Vec::from_iter(values.iter().copied().map(Some)),
        None => vec![None; is_optional.into()],
    };
    let mut pairs = Vec::new();
    for key in BTreeSet::from_iter(lefts.keys().chain(rights.keys())) {
        for left in get_values(&lefts, key, keeps_right) {
            pairs.extend(
                get_values(&rights, key, keeps_left).into_iter().map(|right| (*key, combine_values(left, right))),
            );
        }
    }
    pairs
}

const OPERATION_COUNT: u8 = 36;

impl RddWithModel {
    fn ensure_ordered(self) -> Self {
        if self.is_ordered {
            self
        } else {
            Self { rdd: self.rdd.sorted(), expected: sort_by_key(self.expected, |pair| *pair), is_ordered: true }
        }
    }

    /// Applies `operation` to both the RDD and the model. `n` is its partition count or other numeric argument.
    fn apply_operation(self, operation: u8, n: usize, other: &Self) -> Self {
        let Self { rdd, expected, is_ordered } = if operation < 5 { self.ensure_ordered() } else { self };
        let order_preserved = |rdd, expected| Self { rdd, expected, is_ordered };
        let shuffled = |rdd, expected| Self { rdd, expected, is_ordered: false };
        let (pairs, by_key, other_by_key) =
            (expected.iter().copied(), group_by_key(&expected), group_by_key(&other.expected));
        let sums = || Vec::from_iter(by_key.iter().map(|(key, values)| (*key, values.iter().sum())));
        let unique = || Vec::from_iter(BTreeSet::from_iter(expected.iter().copied()));
        let (low, add) = (n as u8, |sum: &mut i64, addend: i64| *sum += addend);
        match operation {
            0 => order_preserved(
                rdd.zip_with_index().map(|((key, _), index)| (*key, *index as i64)),
                pairs.map(|pair| pair.0).zip(0..).collect(),
            ),
            1 => order_preserved(rdd.sort_by_key(), sort_by_key(expected, |pair| pair.0)),
            2 => order_preserved(
                rdd.sort_by_key_with(SortOptions { descending: true, partitions: Some(n) }),
                sort_by_key(expected, |pair| Reverse(pair.0)),
            ),
            3 => order_preserved(
                rdd.sort_by(|(key, value)| (key % 2, (value % 5) as f64)),
                sort_by_key(expected, |(key, value)| (key % 2, value % 5)),
            ),
            4 => shuffled(rdd.reduce_by_key_with(n, |_, last| *last), BTreeMap::from_iter(pairs).into_iter().collect()),
            5 => order_preserved(
                rdd.map(|(key, value)| ((key * 7 + 3) % 13, value + 1)),
                pairs.map(|(key, value)| ((key * 7 + 3) % 13, value + 1)).collect(),
            ),
            6 => order_preserved(
                rdd.filter(|(_, value)| value % 3 != 0),
                pairs.filter(|(_, value)| value % 3 != 0).collect(),
            ),
            7 => order_preserved(
                rdd.try_filter(|(key, _)| Ok(key % 4 != 1)),
                pairs.filter(|(key, _)| key % 4 != 1).collect(),
            ),
            8 => order_preserved(
                rdd.flat_map_values(|value| 0..value.rem_euclid(3)),
                pairs.flat_map(|(key, value)| (0..value.rem_euclid(3)).map(move |element| (key, element))).collect(),
            ),
            9 => order_preserved(
                rdd.try_map_values(|value| Ok(-value)),
                pairs.map(|(key, value)| (key, -value)).collect(),
            ),
            10 => order_preserved(rdd.glom().flat_map(Vec::clone), expected),
            11 => order_preserved(rdd.coalesce(n), expected),
            12 => order_preserved(rdd.cache(), expected),
            13 => order_preserved(
                rdd.zip(&rdd.values()).map(|((key, a), b)| (*key, a + b)),
                pairs.map(|(key, value)| (key, 2 * value)).collect(),
            ),
            14 => order_preserved(
                rdd.filter_by_range(low..=low + 4),
                pairs.filter(|(key, _)| (low..=low + 4).contains(key)).collect(),
            ),
            15 => order_preserved(rdd.map_partitions_preserving(<[Pair]>::to_vec), expected),
            16 => shuffled(rdd.context().union(&rdd.random_split(&[1.0, 0.0, 2.0], n as u64).unwrap()), expected),
            17 => shuffled(rdd.union(&other.rdd), [expected, other.expected.clone()].concat()),
            18 => shuffled(rdd.repartition(n), expected),
            19 => shuffled(rdd.partition_by(n), expected),
            20 => shuffled(rdd.repartition_and_sort_within_partitions(RangePartitioner::new([low, 9])), expected),
            21 => shuffled(rdd.distinct(), unique()),
            22 => shuffled(rdd.distinct_with(n), unique()),
            23 => shuffled(
                rdd.intersection(&other.rdd),
                unique().into_iter().filter(|pair| other.expected.contains(pair)).collect(),
            ),
            24 => shuffled(rdd.subtract(&other.rdd), pairs.filter(|pair| !other.expected.contains(pair)).collect()),
            25 => shuffled(
                rdd.subtract_by_key(&other.rdd),
                pairs.filter(|(key, _)| !other_by_key.contains_key(key)).collect(),
            ),
            26 => shuffled(rdd.fold_by_key(0, |a, b| a + b), sums()),
            27 => shuffled(rdd.aggregate_by_key_with(n, 0, move |sum, value| add(sum, *value), add), sums()),
            28 => shuffled(rdd.group_by_key().map_values(|values| values.iter().sum()), sums()),
            29 => shuffled(
                rdd.join(&other.rdd).map_values(|(a, b)| combine_values(Some(*a), Some(*b))),
                join_pairs(&expected, &other.expected, false, false),
            ),
            30 => shuffled(
                rdd.left_outer_join(&other.rdd).map_values(|(a, b)| combine_values(Some(*a), *b)),
                join_pairs(&expected, &other.expected, true, false),
            ),
            31 => shuffled(
                rdd.right_outer_join_with(n, &other.rdd).map_values(|(a, b)| combine_values(*a, Some(*b))),
                join_pairs(&expected, &other.expected, false, true),
            ),
            32 => shuffled(
                rdd.full_outer_join(&other.rdd).map_values(|(a, b)| combine_values(*a, *b)),
                join_pairs(&expected, &other.expected, true, true),
            ),
            33 => shuffled(
                rdd.cogroup3(&other.rdd, &rdd).flat_map_values(|(a, b, c)| [&a[..], b, c].concat()),
                [&expected[..], &other.expected, &expected].concat(),
            ),
            34 => order_preserved(rdd.sample_by_key_exact(false, (0..=255).map(|key| (key, 1.0)), n as u64), expected),
            _ => order_preserved(
                rdd.filter_map(capture!([low] move |pair: &Pair| (pair.0 != *low).then_some(*pair))),
                pairs.filter(|pair| pair.0 != low).collect(),
            ),
        }
    }
}

fn generate_input(max_length: usize) -> impl Strategy<Value = (Vec<Pair>, usize)> {
    (prop::collection::vec((0..13_u8, -4..9_i64), 0..max_length), 1..7_usize)
}

proptest! {
    #![proptest_config(create_seeded_config(ProptestConfig::default().cases))]

    #[test]
    fn random_operation_chain_matches_the_model(
        inputs in (generate_input(400), generate_input(14)),
        is_other_partitioned: bool,
        operations in prop::collection::vec((0..OPERATION_COUNT, 1..7_usize), 1..7),
        n in 0..30_usize,
    ) {
        let sc = Context::local(2);
        let [start, mut other] = [inputs.0, inputs.1].map(|(records, partitions)| RddWithModel { rdd: sc.parallelize_into(records.clone(), partitions), expected: records, is_ordered: true });
        if is_other_partitioned {
            other.rdd = other.rdd.partition_by(operations[0].1);
        }
        let result = operations.into_iter().fold(start, |state, (operation, n)| state.apply_operation(operation, n, &other));
        let (records, sorted_records) = (result.rdd.collect()?, sort_by_key(result.expected.clone(), |pair| *pair));
        prop_assert_eq!(&sort_by_key(records.clone(), |pair| *pair), &sorted_records);
        prop_assert!(!result.is_ordered || records == result.expected);

        let (rdd, take_count) = (result.rdd, n.min(records.len()));
        prop_assert_eq!(&rdd.take(n)?, &records[..take_count]);
        prop_assert_eq!(&rdd.take_ordered(n)?, &sorted_records[..take_count]);
        prop_assert_eq!(&rdd.top_by(n, |pair| pair.1)?, &sort_by_key(records.clone(), |pair| Reverse(pair.1))[..take_count]);
        prop_assert_eq!(rdd.values().sum()?, records.iter().map(|pair| pair.1).sum::<i64>());
        prop_assert_eq!(rdd.lookup(&3)?, group_by_key(&records).remove(&3).unwrap_or_default());
        prop_assert_eq!(rdd.tree_aggregate(Vec::new(), |all, pair| all.push(*pair), Vec::extend, 1 + n as u32 % 4)?, records);
    }
}
