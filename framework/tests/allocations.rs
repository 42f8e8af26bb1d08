//! Counts every allocation in the process, and so needs a separate test binary.

use firesteel::{Context, Result, capture};
use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};
use std::alloc::System;

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

/// Returns the number of allocations in several passes over `record_count` cached records that each own heap memory.
fn count_allocations_of_passes(record_count: u64) -> Result<usize> {
    let numbers = Context::local(2).parallelize_into(0..record_count, 4);
    let cached = numbers.map(|n| (format!("key {n:>30}"), vec![*n; 3])).cache();
    cached.count()?;

    let (region, weight) = (Region::new(ALLOCATOR), 2);
    let weighted = cached
        .filter(|(key, _)| key.starts_with("key"))
        .values()
        .map(capture!([weight] move |values| values[0] * *weight));
    assert_eq!(weighted.reduce(|a, b| a + b)?, Some(record_count * (record_count - 1)));
    assert_eq!(
        cached.flat_map_into(|(_, values), out| out.extend(values.iter().copied())).count()? as u64,
        record_count * 3
    );
    assert_eq!(cached.map_partitions(|partition| [partition.len() as u64]).reduce(|a, b| a + b)?, Some(record_count));
    assert_eq!(cached.aggregate(0, |sum, (_, values)| *sum += values.len() as u64, |a, b| *a += b)?, record_count * 3);
    Ok(region.change().allocations + region.change().reallocations)
}

#[test]
fn pass_over_cached_rdd_does_not_allocate_per_record() -> Result<()> {
    let (small_input_allocations, large_input_allocations) =
        (count_allocations_of_passes(4_000)?, count_allocations_of_passes(400_000)?);
    // One allocation for each batch of 256 would already add 1,500.
    assert!(
        large_input_allocations < small_input_allocations + 300,
        "{small_input_allocations} allocations for 4,000 records, and {large_input_allocations} for 400,000"
    );
    Ok(())
}
