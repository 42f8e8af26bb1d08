//! The effect of the scheduler's settings.

use super::fixtures::*;
use super::speculation::SPECULATION_INTERVAL;
use super::test_harness::*;
use super::*;

#[test]
fn task_waits_for_its_preferred_executor_for_locality_wait() {
    let mut harness = TestHarness::with_executors(&[A]);
    harness.scheduler.config.locality_wait = Duration::from_secs(60);
    let cached = create_source_rdd(1);
    harness.submit_job(&cached);
    harness.finish_task_and_cache(A, &cached);
    harness.set_slots(A, 0);
    harness.submit_job(&cached);
    let count_unconstrained = |harness: &TestHarness| harness.scheduler.compute_demand(harness.now).any_executor;
    harness.advance_time(Duration::from_secs(59));
    assert_eq!(count_unconstrained(&harness), 0);
    harness.advance_time(Duration::from_secs(1));
    assert_eq!(count_unconstrained(&harness), 1);
}

#[test]
fn straggler_must_exceed_both_speculation_thresholds() {
    // The harness reports that each task took one second.
    for (min_runtime_seconds, multiplier, threshold_seconds) in [(2, 1.0, 2), (2, 30.0, 30)] {
        let mut harness = TestHarness::with_executors(&[A, B]);
        harness.scheduler.config.speculation_min_runtime = Duration::from_secs(min_runtime_seconds);
        harness.scheduler.config.speculation_multiplier = multiplier;
        let source = create_source_rdd(2);
        harness.submit_job(&source);
        harness.finish_task(B);
        harness.advance_time(Duration::from_secs(threshold_seconds) - SPECULATION_INTERVAL);
        assert_eq!(harness.count_attempts(&source), [1, 1]);
        harness.advance_time(SPECULATION_INTERVAL);
        assert_eq!(harness.count_attempts(&source), [2, 1]);
    }
}
