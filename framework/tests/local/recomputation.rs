//! Closures that produce different records, or a different order, when they are recomputed.

use firesteel::{Context, Rdd, Result, StorageLevel, capture};
use std::collections::HashSet;
use std::fmt::Debug;
use std::hash::{BuildHasher, RandomState};

fn generate_random() -> u64 {
    RandomState::new().hash_one(())
}

/// Runs more shuffles than executors retain, so that every earlier one is dropped. Returns the RDDs that reference
/// them.
fn evict_shuffles(sc: &Context) -> Result<Vec<Rdd<u8>>> {
    let shuffles = Vec::from_iter((0..70).map(|_| sc.parallelize([0]).repartition(1)));
    shuffles.iter().try_for_each(|shuffle| shuffle.count().map(drop))?;
    Ok(shuffles)
}

fn create_random_sums(sc: &Context) -> Rdd<(i64, u64)> {
    sc.range_into(0, 400, 1, 4).map(|n| (n % 50, generate_random() % 1000)).reduce_by_key_with(4, |a, b| a + b)
}

#[track_caller]
fn assert_error_suggests_caching<T: Debug>(result: Result<T>, operation: &str) {
    let error = result.unwrap_err().to_string();
    assert!(error.contains(operation) && error.contains("`cache` or `checkpoint` the input"), "{error}");
}

#[test]
fn dropped_shuffle_of_hash_sets_is_rebuilt() -> Result<()> {
    let sc = Context::local(2);
    let pairs = sc.range(0, 2000, 1).map(|n| (n % 5, *n));
    let sets = pairs.aggregate_by_key(HashSet::new(), |set, n| _ = set.insert(*n), |set, other| set.extend(other));
    let expected = sets.collect()?;
    let _newer_shuffles = evict_shuffles(&sc)?;
    assert_eq!(sets.collect()?, expected);

    let _newer_shuffles = evict_shuffles(&sc)?;
    let size = sc.accumulator::<usize>();
    sets.foreach(capture!([size] move |(_, set)| size.add(set.len())))?;
    assert_eq!(size.value(), 2000);
    Ok(())
}

#[test]
fn rebuilt_random_shuffle_rolls_back_cached_dependents() -> Result<()> {
    let sc = Context::local(2);
    let sums = create_random_sums(&sc);
    let copies = sums.map_values(|sum| *sum).cache();
    let old_sums = copies.collect()?;
    let _newer_shuffles = evict_shuffles(&sc)?;

    let joined = sums.join(&copies).collect()?;
    assert!(joined.len() == 50 && joined.iter().all(|(_, (sum, copy))| sum == copy), "{joined:?}");
    assert_ne!(copies.collect()?, old_sums, "the shuffle should have been rebuilt");
    Ok(())
}

#[test]
fn rollback_replaces_accumulator_updates() -> Result<()> {
    let sc = Context::local(2);
    let filtered_count = sc.accumulator::<usize>();
    // Many partitions retain no record, and so send no accumulator update.
    let filtered = sc.range_into(0, 64, 1, 32).filter(|_| generate_random().is_multiple_of(2));
    let shuffled = filtered.map(capture!([filtered_count] move |n| (filtered_count.add(1), *n).1)).repartition(2);
    for _ in 0..5 {
        assert_eq!(shuffled.count()?, filtered_count.value());
        evict_shuffles(&sc)?;
    }
    Ok(())
}

#[test]
fn local_iterator_fails_only_if_rebuilt_input_differs() -> Result<()> {
    let sc = Context::local(2);
    let constant_sums = sc.range(0, 400, 1).map(|n| (n % 50, 1)).reduce_by_key_with(4, |a, b| a + b);
    let results = [constant_sums, create_random_sums(&sc)].map(|sums| {
        let mut records = sums.to_local_iterator();
        records.next().unwrap()?;
        let _newer_shuffles = evict_shuffles(&sc)?;
        records.collect::<Result<Vec<_>>>().map(|remaining| remaining.len())
    });
    let [constant, random] = results;
    assert_eq!(constant?, 49);
    assert!(random.unwrap_err().to_string().contains("records have already been returned"));
    Ok(())
}

#[test]
fn evicted_random_partition_is_not_joined_with_a_shuffle_of_its_old_version() -> Result<()> {
    for level in [StorageLevel::MEMORY_ONLY, StorageLevel::MEMORY_ONLY_SER] {
        // The storage limit is an eighth of this, and the RDD takes 2 MB.
        let sc = Context::local_within(2, 8_500_000);
        let keys = sc.range(0, 2000, 1).map(|n| (*n, ())).partition_by(20);
        let texts = keys.map_values(|()| format!("{:>1000}", generate_random())).persist(level)?;
        let numbers = texts.map(|(key, text)| (*key, text.trim().parse::<u64>().unwrap())).partition_by(20);
        numbers.count()?;
        assert!(sc.rdd_storage_info()?[0].partitions < 20, "some partitions should not fit");

        let matches = texts.join(&numbers).filter(|(_, (text, number))| text.trim() == number.to_string());
        assert_eq!(matches.count()?, 2000, "{level}");
    }
    Ok(())
}

#[test]
fn evicted_partition_of_hash_sets_causes_no_rollback() -> Result<()> {
    let sc = Context::local_within(1, 8_500_000);
    let sets = sc.range_into(0, 2000, 1, 20).map(|n| HashSet::<i64>::from_iter(*n..n + 200));
    let sets = sets.persist(StorageLevel::MEMORY_ONLY)?;
    let shuffled = sets.map(|set| set.len()).repartition(2);
    let combined = shuffled.union(&sets.map(|set| set.len()));
    shuffled.count()?;
    let before = sc.metrics()?.shuffled_bytes;
    assert_eq!((combined.sum()?, sc.metrics()?.shuffled_bytes), (800_000, before));
    assert!(sc.rdd_storage_info()?[0].partitions < 20, "some partitions should not fit");
    Ok(())
}

#[test]
fn operations_that_read_a_random_input_twice_fail_unless_it_is_cached() -> Result<()> {
    let sc = Context::local(2);
    let random = sc.range(0, 100_000, 1).filter(|_| generate_random().is_multiple_of(2));
    let small_rdd = sc.range_into(0, 2, 1, 2);
    let read_overlapping = |parent: &Rdd<i64>| {
        let mut builder = sc.define_rdd("overlapping", [(), ()]);
        let parent = builder.depend_on(parent, |()| [0]);
        builder.build(capture!([parent] move |(), inputs, out| inputs.each(&parent, |n| out.push(*n)))).count()
    };
    let count_splits =
        |input: &Rdd<i64>| input.random_split(&[1.0, 1.0], 1)?.iter().map(Rdd::count).sum::<Result<usize>>();

    assert_error_suggests_caching(random.zip_with_index().count(), "zip_with_index");
    assert_error_suggests_caching(random.take_sample(false, 10, 1), "take_sample");
    assert_error_suggests_caching(
        random.key_by(|_| 0).sample_by_key_exact(false, [(0, 0.5)], 1).count(),
        "sample_by_key_exact",
    );
    assert_error_suggests_caching(
        sc.range(0, 1000, 1).map(|_| generate_random()).histogram(4).and_then(|_| random.histogram(4)),
        "histogram",
    );
    assert_error_suggests_caching(random.cartesian(&small_rdd).count(), "cartesian");
    assert_error_suggests_caching(small_rdd.cartesian(&random).count(), "cartesian");
    assert_error_suggests_caching(read_overlapping(&random), "overlapping");
    assert_error_suggests_caching(count_splits(&random), "random_split");
    assert!(random.sorted().collect()?.is_sorted(), "a sort only samples on its first read");

    let cached = random.cache();
    let product_count = cached.cartesian(&small_rdd).count()?;
    let count = cached.count()?;
    assert_eq!((product_count, count_splits(&cached)?), (2 * count, count));
    assert_eq!(cached.zip_with_index().values().collect()?, Vec::from_iter(0..count));
    assert_eq!(cached.histogram(4)?.1.iter().sum::<usize>(), count);
    read_overlapping(&cached).map(drop)
}

#[test]
fn input_that_shrinks_after_it_was_counted_fails_the_job() {
    let sc = Context::local(1);
    let is_first_job = || firesteel::TaskInfo::current().is_some_and(|task| task.stage.is_multiple_of(2));
    let shrinking = sc.range_into(0, 100, 1, 2).filter(move |n| *n > 0 || is_first_job());
    assert_error_suggests_caching(shrinking.zip_with_index().count(), "zip_with_index");
    assert_error_suggests_caching(shrinking.take_sample(false, 100, 1), "take_sample");
}

#[test]
fn reordered_input_fails_only_operations_that_depend_on_its_order() -> Result<()> {
    let sc = Context::local(2);
    let reordered = sc.range_into(0, 1000, 1, 4).map_partitions(|records| HashSet::<i64>::from_iter(records.to_vec()));
    assert_eq!(reordered.zip_with_index().values().collect()?, Vec::from_iter(0..1000));
    assert_eq!(reordered.cartesian(&reordered).count()?, 1_000_000);
    let splits = reordered.random_split(&[1.0, 1.0], 1)?;
    splits[0].count()?;
    splits[0].count()?;
    assert_error_suggests_caching(splits[1].count(), "random_split");
    Ok(())
}

#[test]
fn changed_input_that_is_cached_suggests_only_a_checkpoint() -> Result<()> {
    let sc = Context::local(2);
    let cached = sc.range(0, 100_000, 1).filter(|_| generate_random().is_multiple_of(2)).cache();
    let splits = cached.random_split(&[1.0, 1.0], 1)?;
    let numbered = cached.zip_with_index();
    splits[0].count()?;
    numbered.count()?;
    // This removes the blocks, as the loss of their executor would.
    let _cached_again = cached.unpersist().cache();

    for result in [splits[1].count(), numbered.count()] {
        let error = result.unwrap_err().to_string();
        assert!(error.contains("`checkpoint` the input") && !error.contains("`cache`"), "{error}");
    }
    Ok(())
}
