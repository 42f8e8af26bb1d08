//! Jobs with far less memory than their data, which must produce the same results as with unlimited memory.

use crate::create_seeded_config;
use firesteel::{Context, Data, HashPartitioner, Rdd, Result, SortOptions, capture};
use proptest::prelude::*;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::atomic::{AtomicU64, Ordering};

const LOW_MEMORY_BYTES: u64 = 400_000;

/// Returns each partition's record count, and an order-dependent hash of its records.
fn compute_digest<T: Data + Hash>(rdd: &Rdd<T>) -> Result<Vec<(u64, u64)>> {
    let add_record = |digest: &mut Vec<(u64, u64)>, record: &T| {
        let ((count, hash), mut hasher) = (digest.pop().unwrap_or_default(), DefaultHasher::new());
        (hash, record).hash(&mut hasher);
        digest.push((count + 1, hasher.finish()));
    };
    rdd.aggregate(Vec::new(), add_record, Vec::extend)
}

/// Returns `count` pairs with unique values and `key_count` random keys. An additional `skew_percent` of the pairs have
/// key 0.
fn create_pairs(sc: &Context, (count, key_count, skew_percent): (u64, u64, u64)) -> Rdd<(String, u64)> {
    sc.parallelize_into(0..4, 4).flat_map(capture!([count, key_count, skew_percent] move |partition_index| {
        let (count, key_count, skew_percent, mut random) = (*count, *key_count, *skew_percent, fastrand::Rng::with_seed(*partition_index));
        let generate_key = move |random: &mut fastrand::Rng| if random.u64(..100) < skew_percent { 0 } else { random.u64(..key_count) };
        (partition_index * count / 4..(partition_index + 1) * count / 4).map(move |n| (format!("key {}", generate_key(&mut random)), n))
    }))
}

fn assert_same_when_spilled<T: Data + Hash>(program: impl Fn(&Context) -> Rdd<T>) -> Result<u64> {
    let [limited, unlimited] = [LOW_MEMORY_BYTES, u64::MAX / 4]
        .map(|memory_bytes| compute_digest(&program(&Context::local_within(2, memory_bytes))));
    assert_eq!(limited?, *unlimited.as_ref().unwrap());
    Ok(unlimited?.iter().map(|(count, _)| count).sum())
}

fn create_single_partitioner() -> HashPartitioner {
    HashPartitioner::new(1)
}

proptest! {
    #![proptest_config(create_seeded_config(6))]

    #[test]
    fn spilled_aggregations_preserve_fold_and_output_order(count in 1..30_000_u64, keys in 1..20_000_u64, skew_percent in 0..10_u64) {
        let input = |sc: &Context| create_pairs(sc, (count, keys + count / 500, skew_percent));
        // This function is neither associative nor commutative, so any reordering changes the result.
        assert_same_when_spilled(|sc| input(sc).reduce_by_key_with(create_single_partitioner(), |a, b| a.wrapping_mul(31).wrapping_add(*b)))?;
        assert_same_when_spilled(|sc| input(sc).group_by_key_with(create_single_partitioner()))?;
        assert_same_when_spilled(|sc| input(sc).cogroup_with(create_single_partitioner(), &create_pairs(sc, (count / 2, keys, 0)).map_values(u64::to_string).filter(|(_, text)| text.len() < 4)))?;
    }

    #[test]
    fn spilled_sort_is_stable(count in 1..40_000_u64, keys in 1..20_000_u64, skew_percent in 0..100_u64) {
        let options = SortOptions { descending: false, partitions: Some(1) };
        prop_assert_eq!(assert_same_when_spilled(|sc| create_pairs(sc, (count, keys, skew_percent)).sort_by_key_with(options))?, count);
    }

    #[test]
    fn spilled_join_preserves_order(count in 1..20_000_u64, skew_percent in 0..100_u64, cached: bool) {
        assert_same_when_spilled(|sc| {
            let rights = create_pairs(sc, (count, count / 2 + 1, skew_percent)).partition_by(create_single_partitioner());
            create_pairs(sc, (count / 2, count / 2 + 1, 0)).join_with(create_single_partitioner(), &if cached { rights.cache() } else { rights })
        })?;
    }
}

/// The comparisons in this file prove nothing unless `LOW_MEMORY_BYTES` forces the operators to spill. A spilled record is
/// deserialized once more than a record that stays in memory.
#[test]
fn each_operator_spills_under_the_low_memory_limit() -> Result<()> {
    static DESERIALIZATION_COUNT: AtomicU64 = AtomicU64::new(0);

    #[derive(Clone, Hash, serde::Serialize, serde::Deserialize)]
    struct CountedValue(#[serde(deserialize_with = "deserialize_and_count")] u64);

    fn deserialize_and_count<'de, D: serde::Deserializer<'de>>(deserializer: D) -> std::result::Result<u64, D::Error> {
        DESERIALIZATION_COUNT.fetch_add(1, Ordering::Relaxed);
        serde::Deserialize::deserialize(deserializer)
    }

    fn assert_spills<T: Data + Hash>(
        name: &str,
        operator: impl Fn(Rdd<(String, CountedValue)>) -> Rdd<T>,
    ) -> Result<()> {
        let [limited, unlimited] = [LOW_MEMORY_BYTES, u64::MAX / 4].map(|memory_bytes| {
            // The keys are distinct, so map-side combining does not change how many records are shuffled.
            let input = create_pairs(&Context::local_within(2, memory_bytes), (10_000, 1 << 40, 0));
            let output_digest = compute_digest(&operator(input.map_values(|n| CountedValue(*n))));
            (output_digest, DESERIALIZATION_COUNT.swap(0, Ordering::Relaxed))
        });
        assert_eq!(limited.0?, unlimited.0?, "{name}");
        assert!(limited.1 > unlimited.1, "{name} did not spill: {} and {} deserializations", limited.1, unlimited.1);
        Ok(())
    }

    assert_spills("reduce_by_key", |input| {
        input.reduce_by_key_with(create_single_partitioner(), |a, b| CountedValue(a.0 + b.0))
    })?;
    assert_spills("group_by_key", |input| input.group_by_key_with(create_single_partitioner()))?;
    assert_spills("cogroup", |input| input.cogroup_with(create_single_partitioner(), &input))?;
    assert_spills("join", |input| input.join_with(create_single_partitioner(), &input))?;
    assert_spills("full_outer_join", |input| input.full_outer_join_with(create_single_partitioner(), &input))?;
    assert_spills("sort_by_key", |input| input.sort_by_key_with(SortOptions { descending: false, partitions: Some(1) }))
}

#[test]
fn spills_are_repartitioned_and_merged_in_multiple_passes() -> Result<()> {
    let input = |sc: &Context| create_pairs(sc, (120_000, 1 << 40, 0));
    assert_eq!(assert_same_when_spilled(|sc| input(sc).group_by_key_with(create_single_partitioner()))?, 120_000);
    assert_eq!(assert_same_when_spilled(|sc| input(sc).join_with(create_single_partitioner(), &input(sc)))?, 120_000);
    assert_same_when_spilled(|sc| input(sc).map(|(key, n)| (n % 2, key.clone())).sort_by_key()).map(drop)
}

#[test]
fn spilled_outer_joins_and_folds_preserve_pairs_and_order() -> Result<()> {
    let create_inputs = |sc: &Context| {
        (create_pairs(sc, (12_000, 20_000, 0)).filter(|(key, _)| key != "key 0"), create_pairs(sc, (20_000, 9000, 30)))
    };
    let full = assert_same_when_spilled(|sc| {
        create_inputs(sc).0.full_outer_join_with(create_single_partitioner(), &create_inputs(sc).1)
    })?;
    let right = assert_same_when_spilled(|sc| {
        create_inputs(sc).0.right_outer_join_with(create_single_partitioner(), &create_inputs(sc).1)
    })?;
    let only_left = assert_same_when_spilled(|sc| {
        create_inputs(sc).0.subtract_by_key_with(create_single_partitioner(), &create_inputs(sc).1)
    })?;
    assert!(only_left > 0 && full == right + only_left);
    assert_same_when_spilled(|sc| {
        create_inputs(sc).1.coalesce(1).fold_by_key_with(create_single_partitioner(), 7, |a, b| a.wrapping_mul(31) ^ b)
    })?;
    assert_same_when_spilled(|sc| {
        create_inputs(sc)
            .1
            .sort_by_with(SortOptions { descending: true, partitions: Some(1) }, |(_, n)| (n % 99) as f64)
    })
    .map(drop)
}

#[test]
fn skewed_key_streams_on_either_side_of_a_join() -> Result<()> {
    let (skewed, small) = ((50_000, 1, 100), (4, 1, 100));
    for (left, right) in [(skewed, small), (small, skewed)] {
        assert_eq!(assert_same_when_spilled(|sc| create_pairs(sc, left).join(&create_pairs(sc, right)))?, 200_000);
    }
    Ok(())
}

#[test]
fn unspillable_data_fails_its_job_with_a_hint() {
    let sc = Context::local_within(2, LOW_MEMORY_BYTES);
    let skewed = create_pairs(&sc, (50_000, 1000, 50));
    let cases = [
        (skewed.group_by_key().count(), ["the group of key \"key 0\" is too large", "reduce_by_key"]),
        (skewed.lookup(&"key 0".into()).map(|records| records.len()), ["the result is too large", "lookup at"]),
        (skewed.collect().map(|records| records.len()), ["the result is too large", "save_as_text_file"]),
        (
            sc.parallelize(0..50_000_u64).collect().map(|records| records.len()),
            ["the result is too large", "collect at"],
        ),
        (
            skewed.map_partitions(|records| [records.len()]).count(),
            ["the partition is too large", "one record at a time"],
        ),
    ];
    for (outcome, expected) in cases {
        let error = outcome.unwrap_err().to_string();
        assert!(expected.iter().all(|fragment| error.contains(fragment)), "{error}");
    }
    assert_eq!(skewed.reduce_by_key(|a, b| a + b).count().unwrap(), 1000);
}

#[test]
fn colliding_keys_fail_the_job_instead_of_spilling_forever() {
    #[derive(Clone, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
    struct CollidingKey(u64);

    impl Hash for CollidingKey {
        fn hash<H: Hasher>(&self, _: &mut H) {}
    }

    let pairs =
        Context::local_within(1, LOW_MEMORY_BYTES).parallelize(0..600).map(|n| (CollidingKey(*n), "x".repeat(1000)));
    assert!(pairs.group_by_key().count().unwrap_err().to_string().contains("too large to hold"));
    assert!(pairs.join(&pairs).count().unwrap_err().to_string().contains("too large to hold"));
}

#[test]
fn take_creates_only_the_requested_large_records() -> Result<()> {
    static CREATED_COUNT: AtomicU64 = AtomicU64::new(0);
    fn create_large_record() -> String {
        CREATED_COUNT.fetch_add(1, Ordering::SeqCst);
        "x".repeat(1 << 20)
    }
    let numbers = Context::local(1).parallelize_into(0..300, 1);
    let lazily = numbers.map_partitions(|records| (0..records.len()).map(|_| create_large_record()));
    for rdd in [numbers.map(|_| create_large_record()), numbers.flat_map(|_| [create_large_record()]), lazily] {
        rdd.take(3)?;
        assert_eq!(CREATED_COUNT.swap(0, Ordering::SeqCst), 3);
    }
    Ok(())
}

#[test]
fn multi_segment_map_output_is_read_in_order() -> Result<()> {
    let sc = Context::local_within(2, 64 << 20);
    let blocks = sc.parallelize([()]).flat_map(|()| (0..50_u64).map(|n| (n % 2, (n, "x".repeat(1 << 20)))));
    let numbers =
        blocks.partition_by(create_single_partitioner()).map(|(_, (n, text))| n * text.len() as u64).collect()?;
    assert_eq!(numbers, Vec::from_iter((0..50).map(|n| n << 20)));
    Ok(())
}
