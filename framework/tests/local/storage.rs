use firesteel::{Context, Rdd, Result, StorageLevel, capture};
use std::sync::atomic::{AtomicU64, Ordering};

/// Tests share this process, so each counts its computed partitions at its own index.
static COMPUTED_PARTITION_COUNTS: [AtomicU64; 4] = [const { AtomicU64::new(0) }; _];

/// Returns an RDD with `record_count` strings per partition, each of about 100 bytes including its heap contents.
fn create_counted_rdd(sc: &Context, counter_index: usize, partitions: usize, record_count: u64) -> Rdd<String> {
    sc.parallelize_into(0..partitions as u64, partitions).flat_map(
        capture!([counter_index, record_count] move |partition_index| {
            COMPUTED_PARTITION_COUNTS[*counter_index].fetch_add(1, Ordering::Relaxed);
            (partition_index * *record_count..(partition_index + 1) * *record_count).map(|n| format!("{n:>64}"))
        }),
    )
}

/// Reads all of `rdd`, and returns how many partitions that computed.
fn count_computed_partitions(counter_index: usize, rdd: &Rdd<String>) -> Result<u64> {
    let (count, sum) =
        rdd.map(|text| (1, text.trim().parse::<u64>().unwrap())).reduce(|a, b| (a.0 + b.0, a.1 + b.1))?.unwrap();
    assert_eq!(sum, count * (count - 1) / 2);
    Ok(COMPUTED_PARTITION_COUNTS[counter_index].swap(0, Ordering::Relaxed))
}

#[test]
fn every_level_avoids_recomputation_until_unpersist() -> Result<()> {
    use StorageLevel as L;
    let sc = Context::local(2);
    for level in
        [L::MEMORY_ONLY, L::MEMORY_ONLY_SER, L::MEMORY_AND_DISK, L::MEMORY_AND_DISK_SER, L::DISK_ONLY.replicated()]
    {
        let rdd = create_counted_rdd(&sc, 0, 4, 1000).persist(level)?;
        assert_eq!(
            [
                count_computed_partitions(0, &rdd)?,
                count_computed_partitions(0, &rdd)?,
                count_computed_partitions(0, rdd.unpersist())?,
                count_computed_partitions(0, &rdd)?
            ],
            [4, 0, 4, 4],
            "{level:?}"
        );
    }
    Ok(())
}

#[test]
fn only_partitions_that_fit_neither_memory_nor_disk_are_recomputed() -> Result<()> {
    // The storage limit is an eighth of this, and the RDD takes 2 MB.
    let sc = Context::local_within(1, 8_500_000);
    let rdd = create_counted_rdd(&sc, 1, 20, 1000).persist(StorageLevel::MEMORY_ONLY)?;
    assert_eq!(
        [count_computed_partitions(1, &rdd)?, count_computed_partitions(1, &rdd)?, count_computed_partitions(1, &rdd)?],
        [20, 10, 10]
    );

    let newer = create_counted_rdd(&sc, 1, 20, 1000).cache();
    assert_eq!([count_computed_partitions(1, &newer)?, count_computed_partitions(1, &newer)?], [20, 0]);
    assert_eq!(
        [
            count_computed_partitions(1, &rdd)?,
            count_computed_partitions(1, &rdd)?,
            count_computed_partitions(1, &newer)?
        ],
        [20, 10, 0],
        "each RDD should evict the other"
    );
    Ok(())
}

#[test]
fn oversized_partition_streams_to_disk_or_is_not_cached() -> Result<()> {
    let sc = Context::local_within(2, 1 << 20);
    for (level, expected_recomputations) in
        [(StorageLevel::MEMORY_AND_DISK, 0), (StorageLevel::MEMORY_ONLY, 1), (StorageLevel::MEMORY_ONLY_SER, 1)]
    {
        let rdd = create_counted_rdd(&sc, 2, 1, 50_000).persist(level)?;
        assert_eq!(
            [count_computed_partitions(2, &rdd)?, count_computed_partitions(2, &rdd)?],
            [1, expected_recomputations],
            "{level:?}"
        );
    }
    Ok(())
}

#[test]
fn chain_of_cached_rdds_computes_each_once() -> Result<()> {
    let sc = Context::local(2);
    let mut rdd = create_counted_rdd(&sc, 3, 2, 10).cache();
    count_computed_partitions(3, &rdd)?;
    for _ in 0..300 {
        rdd = rdd.filter(|_| true).cache();
        assert_eq!(count_computed_partitions(3, &rdd)?, 0);
    }
    count_computed_partitions(3, &rdd)?;
    assert_eq!(
        count_computed_partitions(3, rdd.unpersist())?,
        2,
        "its ancestors should have been released, and be recomputed"
    );
    Ok(())
}
