//! Operations that shuffle. The baselines use a fast hasher.

use crate::{Input, Pair, Timings, checksum_rdd, checksum_records};
use foldhash::{HashMap, HashSet};
use std::collections::BTreeMap;

fn fold_by_key<A: Default>(pairs: &[Pair], add: impl Fn(&mut A, u64)) -> HashMap<u64, A> {
    let mut entries = HashMap::default();
    pairs.iter().for_each(|(key, value)| add(entries.entry(*key).or_default(), *value));
    entries
}

fn checksum_sorted<K: Ord>(pairs: &[Pair], key: impl Fn(&Pair) -> K) -> u64 {
    let mut pairs = pairs.to_vec();
    pairs.sort_by_key(key);
    checksum_records(pairs)
}

pub fn time_shuffles(timings: &mut Timings, Input { rdd, records, table, table_records }: &Input) {
    let (pairs, sums) = (|| records.iter().copied(), || fold_by_key(records, |sum: &mut u64, value| *sum += value));
    let checksum_bucketed = |bucket: fn(usize, &Pair) -> usize| {
        let mut buckets = vec![Vec::new(); 32];
        records.iter().enumerate().for_each(|(index, pair)| buckets[bucket(index, pair) % 32].push(*pair));
        checksum_records(buckets.into_iter().flatten())
    };
    timings.time_case("partition_by", &|| checksum_rdd(rdd.partition_by(32)), &|| {
        checksum_bucketed(|_, (key, _)| *key as usize)
    });
    timings.time_case("repartition", &|| checksum_rdd(rdd.repartition(32)), &|| checksum_bucketed(|index, _| index));
    timings.time_case("reduce_by_key", &|| checksum_rdd(rdd.reduce_by_key(|a, b| a + b)), &|| checksum_records(sums()));
    timings.time_case("fold_by_key", &|| checksum_rdd(rdd.fold_by_key(0, |a, b| a + b)), &|| checksum_records(sums()));
    let sum_and_count = || {
        rdd.aggregate_by_key(
            (0, 0),
            |(sum, count), value| (*sum, *count) = (*sum + value, *count + 1_u64),
            |a, b| *a = (a.0 + b.0, a.1 + b.1),
        )
    };
    timings.time_case("aggregate_by_key", &|| checksum_rdd(sum_and_count()), &|| {
        checksum_records(fold_by_key(records, |entry: &mut Pair, value| *entry = (entry.0 + value, entry.1 + 1)))
    });
    timings.time_case("group_by_key", &|| checksum_rdd(rdd.group_by_key()), &|| {
        checksum_records(fold_by_key(records, Vec::push))
    });
    timings.time_case("count_by_key", &|| rdd.count_by_key().map(checksum_records), &|| {
        checksum_records(BTreeMap::from_iter(fold_by_key(records, |count: &mut usize, _| *count += 1)))
    });
    timings.time_case("distinct", &|| checksum_rdd(rdd.distinct()), &|| checksum_records(HashSet::from_iter(pairs())));
    let distinct_counts = || {
        fold_by_key(records, |distinct_values: &mut HashSet<u64>, value| _ = distinct_values.insert(value))
            .values()
            .map(|distinct_values| distinct_values.len() as u64)
            .sum()
    };
    timings.time_approximate_case(
        "count_approx_distinct_by_key",
        0.15,
        &|| checksum_rdd(rdd.count_approx_distinct_by_key(0.05).values()),
        &distinct_counts,
    );

    let (set, lookup) =
        (|| HashSet::from_iter(table_records.iter().copied()), || HashMap::from_iter(table_records.iter().copied()));
    let matched = || pairs().scan(lookup(), |table, (key, value)| Some((key, value, table.get(&key).copied())));
    let unmatched = || {
        table_records
            .iter()
            .scan(HashSet::from_iter(pairs().map(|(key, _)| key)), |keys, pair| {
                Some((!keys.contains(&pair.0)).then_some(*pair))
            })
            .flatten()
    };
    let inner = || matched().filter_map(|(key, left, right)| Some((key, left, right?)));
    timings.time_case("intersection", &|| checksum_rdd(rdd.intersection(table)), &|| {
        checksum_records(pairs().scan(set(), |set, pair| Some(set.take(&pair))).flatten())
    });
    timings.time_case("subtract", &|| checksum_rdd(rdd.subtract(table)), &|| {
        checksum_records(pairs().scan(set(), |set, pair| Some((!set.contains(&pair)).then_some(pair))).flatten())
    });
    timings.time_case("subtract_by_key", &|| checksum_rdd(rdd.subtract_by_key(table)), &|| {
        checksum_records(matched().filter(|entry| entry.2.is_none()))
    });
    timings.time_case("join", &|| checksum_rdd(rdd.join(table)), &|| checksum_records(inner()));
    timings.time_case("join, larger argument", &|| checksum_rdd(table.join(rdd)), &|| checksum_records(inner()));
    timings.time_case("left_outer_join", &|| checksum_rdd(rdd.left_outer_join(table)), &|| checksum_records(matched()));
    timings
        .time_case("right_outer_join", &|| checksum_rdd(table.right_outer_join(rdd)), &|| checksum_records(matched()));
    let full = || {
        checksum_records(
            matched()
                .map(|(key, left, right)| (key, Some(left), right))
                .chain(unmatched().map(|(key, right)| (key, None, Some(right)))),
        )
    };
    timings.time_case("full_outer_join", &|| checksum_rdd(rdd.full_outer_join(table)), &full);
    let cogroups = || {
        let mut groups = fold_by_key(records, |(lefts, _): &mut (Vec<u64>, Vec<u64>), value| lefts.push(value));
        table_records.iter().for_each(|(key, value)| groups.entry(*key).or_default().1.push(*value));
        checksum_records(groups)
    };
    timings.time_case("cogroup", &|| checksum_rdd(rdd.cogroup(table)), &cogroups);

    timings
        .time_case("sort_by_key", &|| checksum_rdd(rdd.sort_by_key()), &|| checksum_sorted(records, |(key, _)| *key));
    let by_float = || rdd.sort_by_descending(|(key, _)| *key as f64);
    timings.time_case("sort_by, floats", &|| checksum_rdd(by_float()), &|| {
        checksum_sorted(records, |(key, _)| firesteel::Float(-(*key as f64)))
    });
    timings.time_case("sorted, tuples", &|| checksum_rdd(rdd.sorted()), &|| checksum_sorted(records, |pair| *pair));
    timings.time_case(
        "repartition_and_sort_within_partitions",
        &|| checksum_rdd(rdd.repartition_and_sort_within_partitions(32)),
        &|| checksum_sorted(records, |(key, _)| *key),
    );
}
