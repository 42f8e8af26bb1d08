use crate::create_seeded_config;
use firesteel::{CompactString, Context, HashPartitioner, RangePartitioner, Result, capture};
use proptest::prelude::*;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

fn sort_records<T: Ord>(mut records: Vec<T>) -> Vec<T> {
    records.sort();
    records
}

fn group_by_key(pairs: &[(u8, i32)]) -> BTreeMap<u8, Vec<i32>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    pairs.iter().for_each(|(key, value)| groups.entry(*key).or_default().push(*value));
    groups
}

fn generate_pairs() -> impl Strategy<Value = Vec<(u8, i32)>> {
    prop::collection::vec((0..40_u8, -100..100), 0..700)
}

proptest! {
    #![proptest_config(create_seeded_config(24))]

    #[test]
    fn narrow_operations_match_std_iterators(pairs in generate_pairs(), partitions in 1..6_usize, n in 0..400_usize) {
        let rdd = Context::local(2).parallelize_into(pairs.clone(), partitions);
        let chained = rdd.filter(|(key, _)| key % 3 > 0).map_values(|n| n * 2).flat_map(|(key, n)| vec![*n; usize::from(key % 4)]);
        let expected = pairs.iter().filter(|(key, _)| key % 3 > 0).flat_map(|(key, n)| vec![n * 2; usize::from(key % 4)]);
        let expected = Vec::from_iter(expected);

        prop_assert_eq!(&chained.collect()?, &expected);
        prop_assert_eq!(chained.count()?, expected.len());
        prop_assert_eq!(&chained.take(n)?, &expected[..n.min(expected.len())]);
        prop_assert_eq!(&chained.take_ordered_with(n, Ord::cmp)?, &sort_records(expected.clone())[..n.min(expected.len())]);
        prop_assert_eq!(chained.reduce(|a, b| a + b)?, expected.iter().copied().reduce(|a, b| a + b));
        prop_assert_eq!(chained.cache().union(&rdd.values()).collect()?, Vec::from_iter(expected.into_iter().chain(pairs.iter().map(|pair| pair.1))));
    }

    #[test]
    fn keyed_operations_match_std_maps(left in generate_pairs(), right in generate_pairs(), partitions in 1..6_usize) {
        let sc = Context::local(2);
        let (lefts, rights) = (sc.parallelize_into(left.clone(), partitions), sc.parallelize(right.clone()));
        let (left_groups, right_groups) = (group_by_key(&left), group_by_key(&right));

        prop_assert_eq!(sort_records(lefts.group_by_key().collect()?), Vec::from_iter(left_groups.clone()));
        // Concatenation is associative but not commutative, so this also checks the order of merging.
        let concatenated = lefts.map_values(|n| vec![*n]).reduce_by_key(|a, b| [&a[..], b].concat());
        prop_assert_eq!(sort_records(concatenated.collect()?), Vec::from_iter(left_groups.clone()));
        prop_assert_eq!(concatenated.lookup(&7)?, Vec::from_iter(left_groups.get(&7).cloned()));

        let matches = left.iter().flat_map(|(key, a)| right.iter().filter(move |pair| pair.0 == *key).map(move |(_, b)| (*key, (*a, *b))));
        prop_assert_eq!(sort_records(lefts.join(&rights).collect()?), sort_records(matches.collect()));

        let get_group = |groups: &BTreeMap<u8, Vec<i32>>, key| groups.get(key).cloned().unwrap_or_default();
        let keys = left_groups.keys().chain(right_groups.keys());
        let expected_groups = BTreeMap::from_iter(keys.map(|key| (*key, (get_group(&left_groups, key), get_group(&right_groups, key)))));
        prop_assert_eq!(sort_records(lefts.cogroup_with(HashPartitioner::new(3), &rights).collect()?), Vec::from_iter(expected_groups));
    }

    #[test]
    fn sorting_is_stable_for_keys_with_and_without_a_prefix(keys: Vec<(String, i64)>, prefix in "a{0,9}") {
        fn assert_stable_sort<K: firesteel::Data + Ord + std::fmt::Debug>(keys: impl Iterator<Item = K> + Clone) {
            let mut pairs = Vec::from_iter(keys.clone().chain(keys).zip(0_usize..));
            let result = Context::local(2).parallelize(pairs.clone()).sort_by_key().collect().unwrap();
            pairs.sort_by(|a, b| a.0.cmp(&b.0));
            assert_eq!(result, pairs);
        }
        assert_stable_sort(keys.iter().map(|(text, _)| format!("{prefix}{text}")));
        assert_stable_sort(keys.iter().map(|(_, number)| *number));
        assert_stable_sort(keys.iter().cloned().map(std::cmp::Reverse));
    }
}

#[test]
fn disabled_or_full_combiner_loses_no_records() -> Result<()> {
    // In the first case, no key repeats soon enough for combining to continue. In the second, every key repeats, and
    // there are more keys than the table holds.
    for (key_count, run_length) in [(40_000_u32, 1), (530_000, 3)] {
        let records = Context::local(2).parallelize_into([(key_count, run_length)], 1);
        let pairs = records
            .flat_map(|&(key_count, run_length)| (0..key_count * 3).map(move |n| (n / run_length % key_count, 1_u8)));
        let counts = pairs.reduce_by_key(|a, b| a + b);
        assert_eq!((counts.count()?, counts.filter(|(_, count)| *count != 3).count()?), (key_count as usize, 0));
    }
    Ok(())
}

#[test]
fn float_sums_are_deterministic_across_threads_and_caching() -> Result<()> {
    let sums = |threads, cache| {
        let numbers = Context::local(threads).parallelize_into(0..200_000_u32, 2).filter(|n| n % 7 > 0);
        let pairs = numbers.map(|n| (n % 40_000, 1.0 / f64::from(n + 1)));
        let sums = if cache { pairs.cache() } else { pairs }.reduce_by_key(|a, b| a + b);
        sums.map_values(|sum| sum.to_bits()).collect()
    };
    assert!(sums(1, false)? == sums(4, true)?);
    Ok(())
}

#[test]
fn inputs_with_the_same_partitioner_are_not_shuffled_again() -> Result<()> {
    let sc = Context::local(2);
    let by_range = |pairs: Vec<(u32, u32)>| sc.parallelize(pairs).partition_by(RangePartitioner::new([10, 20]));
    let (left, right) = (by_range((0..30).map(|n| (n, n)).collect()), by_range(vec![(5, 0), (25, 0)]));
    left.count()?;
    right.count()?;

    let before = sc.metrics()?.shuffled_bytes;
    let partitioned = left.filter(|_| true).map_values(|n| n + 1).union(&right).sample(false, 1.0, 0);
    assert_eq!(partitioned.join(&right).group_by_key().count()?, 2);
    assert_eq!(sc.metrics()?.shuffled_bytes, before);

    assert_eq!(left.map(|pair| *pair).join(&right).count()?, 2);
    assert!(sc.metrics()?.shuffled_bytes > before, "map may change keys, so it must drop the partitioner");
    Ok(())
}

#[test]
fn lookup_on_a_partitioned_rdd_runs_one_task() -> Result<()> {
    let sc = Context::local(2);
    let counts = sc.parallelize(["a", "b", "a"].map(|word| (CompactString::new(word), 1))).reduce_by_key(|a, b| a + b);
    counts.count()?;
    let before = sc.metrics()?.tasks;
    assert_eq!((counts.lookup(&"a".into())?, sc.metrics()?.tasks - before), (vec![2], 1));
    Ok(())
}

#[test]
fn sample_respects_seed_and_fraction() -> Result<()> {
    let numbers = Context::local(2).parallelize(0..20_000);
    assert_eq!(numbers.sample(false, 0.3, 1).collect()?, numbers.sample(false, 0.3, 1).collect()?);
    assert_ne!(numbers.sample(false, 0.3, 1).collect()?, numbers.sample(false, 0.3, 2).collect()?);
    assert_eq!([numbers.sample(false, 0.0, 1).count()?, numbers.sample(true, 0.0, 1).count()?], [0, 0]);
    assert!((49_000..51_000).contains(&numbers.sample(true, 2.5, 1).count()?));
    Ok(())
}

#[test]
fn records_support_serde_attributes() -> Result<()> {
    #[derive(Serialize, Deserialize, Clone, PartialEq, Debug)]
    struct Event {
        #[serde(default, skip_serializing_if = "Option::is_none")]
        user: Option<String>,
        #[serde(flatten)]
        rest: serde_json::Value,
    }
    let events =
        [None, Some("u".into())].map(|user| (1, Event { user, rest: serde_json::json!({"tags": [1, "two"]}) }));
    assert_eq!(Context::local(2).parallelize(events.clone()).sort_by_key().collect()?, events);
    Ok(())
}

#[test]
fn broadcast_can_be_moved_or_captured_with_other_values() -> Result<()> {
    let sc = Context::local(2);
    let (table, offset) = (sc.broadcast(vec![10, 20, 30])?, 1);
    let shifted = sc.parallelize([2, 0]).map(capture!([table, offset] move |n: &usize| table[*n] + *offset));
    assert_eq!(shifted.map(move |n| n + table[0]).collect()?, [41, 21]);
    Ok(())
}

#[test]
fn take_stops_an_endless_partition() -> Result<()> {
    assert_eq!(Context::local(1).parallelize([5_u64]).flat_map(|start| *start..).take(3)?, [5, 6, 7]);
    Ok(())
}

#[test]
fn deep_lineage_runs_and_drops() -> Result<()> {
    let start = Context::local(2).parallelize_into([(0, 0)], 1);
    let long = (0..5000).fold(start.clone(), |rdd, _| rdd.map_values(|n| n + 1));
    let wide = (0..500).fold(start, |rdd, _| rdd.map(|(key, n)| (*key, n + 1)).partition_by(HashPartitioner::new(1)));
    assert_eq!([long.collect()?, wide.collect()?], [[(0, 5000)], [(0, 500)]]);
    drop((0..50_000).fold(long, |rdd, _| rdd.filter(|_| true)));
    Ok(())
}

#[test]
fn driver_threads_run_jobs_concurrently() {
    let sums = Context::local(2).parallelize(0..1000_u64).map(|n| (n % 10, *n)).reduce_by_key(|a, b| a + b).cache();
    let totals = std::thread::scope(|scope| {
        let threads = [(); 4].map(|()| scope.spawn(|| sums.sort_by_key().values().reduce(|a, b| a + b).unwrap()));
        threads.map(|thread| thread.join().unwrap())
    });
    assert_eq!(totals, [Some(499_500); 4]);
}

#[test]
fn sort_of_few_keys_does_not_reduce_later_partition_counts() -> Result<()> {
    let sorted = Context::local(2).parallelize(0..100).key_by(|n| n % 2).sort_by_key();
    assert!(sorted.num_partitions()? <= 3);
    assert_eq!(sorted.map(|(_, n)| (*n, ())).group_by_key().num_partitions()?, 32);
    Ok(())
}

#[test]
fn broadcasts_of_two_contexts_are_distinct() -> Result<()> {
    let contexts = [Context::local(1), Context::local(1)];
    let (one, two) = (contexts[0].broadcast(1)?, contexts[1].broadcast(2)?);
    assert_eq!(contexts[0].parallelize([()]).map(move |()| (*one, *two)).collect()?, [(1, 2)]);
    Ok(())
}
