//! Compares estimated sizes with the allocator's statistics, and so needs a separate test binary.

use firesteel::CompactString;
use firesteel_executor::size_estimator;
use serde::Serialize;
use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};
use std::alloc::System;
use std::collections::{BTreeMap, HashMap};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

#[track_caller]
fn assert_estimate_close<T: Serialize>(create_record: impl Fn() -> T) {
    let region = Region::new(ALLOCATOR);
    let record = create_record();
    let (change, estimate) = (region.change(), size_estimator::estimate_heap_size(&record) as usize);
    let actual = change.bytes_allocated - change.bytes_deallocated;
    assert!(
        (actual * 2 / 3..=actual * 2).contains(&estimate),
        "estimated {estimate} bytes, but {actual} were allocated"
    );
}

#[test]
fn estimates_are_close_to_allocated_bytes() {
    let words = || (0..1000).map(|n| format!("{n:>40}"));
    assert_estimate_close(|| (1, "x".repeat(1000)));
    assert_estimate_close(|| (CompactString::new("inline"), 1.0));
    assert_estimate_close(|| vec![(1_u32, 2.0_f64); 1000]);
    assert_estimate_close(|| Some(Vec::from_iter(words())));
    assert_estimate_close(|| (0, Box::new([7_u64; 32])));
    assert_estimate_close(|| vec![vec![0_u8; 500]; 100]);
    assert_estimate_close(|| BTreeMap::from_iter(words().zip(0_u64..)));
    assert_estimate_close(|| HashMap::<_, _>::from_iter((0..1000_u64).zip(0_u64..)));
    assert_estimate_close(|| serde_json::Value::from_iter(words()));
}
