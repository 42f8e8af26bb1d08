//! Rollbacks, tasks with side effects, and cancelled attempts.

use super::cancellation::{CALL_TIMEOUT, MAX_STUCK_THREADS};
use super::fixtures::*;
use super::speculation::PARKED_TASK_TIMEOUT;
use super::test_harness::*;
use super::*;
use crate::lineage::PartitionLayout;

fn finish_with_checksum(harness: &mut TestHarness, executor: ExecutorId, checksum: u64) {
    harness
        .end_task_with(executor, |status_update, _| status_update.outcome = Ok(checksum.to_le_bytes().to_vec().into()));
}

/// Reports that the cancelled task on `executor` is inside a closure call. Returns the task's id.
fn report_stopping(harness: &mut TestHarness, executor: ExecutorId) -> TaskId {
    let task = harness.running_tasks.iter().find(|(holder, _)| *holder == executor).unwrap().1.id;
    harness.apply_event(Event::FromExecutor(executor, FromExecutor::Stopping(task)));
    harness.fail_task(executor, Failure::TaskKilled);
    task
}

#[test]
fn changed_map_output_discards_dependent_results() {
    let mut harness = TestHarness::with_executors(&[A]);
    let reduced = create_shuffled_rdd(&create_source_rdd(1), 2);
    let job = harness.submit_job(&reduced);
    harness.finish_task(A);
    harness.finish_task(A);
    harness.remove_executor(A);
    harness.add_executor(B);
    finish_with_checksum(&mut harness, B, 7);
    harness.run_until_idle();
    assert!(harness.has_succeeded(job));
    assert_eq!(harness.count_attempts(&reduced), [2, 2]);
}

#[test]
fn changed_map_output_fails_foreach_only_after_side_effects() {
    for has_side_effects in [false, true] {
        let mut harness = TestHarness::with_executors(&[A]);
        let job =
            harness.submit_job_with(&create_shuffled_rdd(&create_source_rdd(1), 2), |job| job.has_side_effects = true);
        harness.finish_task(A);
        harness.end_task_with(A, |status_update, _| {
            status_update.outcome = Err(Failure::FetchFailed(A, "damaged".into()));
            status_update.metrics.has_side_effects = has_side_effects;
        });
        finish_with_checksum(&mut harness, A, 7);
        harness.run_until_idle();
        assert_eq!(harness.has_succeeded(job), !has_side_effects);
        assert!(!has_side_effects || harness.get_error(job).contains("the closure has already been called"));
    }
}

/// Truncates the lineage of `rdd` to a source with one split for each partition.
fn checkpoint_rdd(rdd: &RddDescriptor) {
    let layout = PartitionLayout::for_source(vec![Bytes::new(); rdd.layout.partition_count], 0);
    assert!(rdd.replacement.set(create_rdd(rdd.id.0, layout)).is_ok());
}

#[test]
fn change_behind_a_checkpoint_does_not_affect_an_earlier_child() {
    let mut harness = TestHarness::with_executors(&[A]);
    let reduced = create_shuffled_rdd(&create_source_rdd(1), 2);
    let checkpointed = create_mapped_rdd(&reduced);
    let child = create_mapped_rdd(&checkpointed);
    harness.submit_job(&checkpointed);
    harness.run_until_idle();
    checkpoint_rdd(&checkpointed);
    harness.remove_executor(A);

    harness.add_executor(B);
    let foreach_job = harness.submit_job_with(&child, |job| job.has_side_effects = true);
    harness.end_task_with(B, |status_update, _| status_update.metrics.has_side_effects = true);
    let replacement_executor = ExecutorId(3);
    harness.add_executor(replacement_executor);
    let ancestor_job = harness.submit_job(&reduced);
    finish_with_checksum(&mut harness, replacement_executor, 7);
    harness.run_until_idle();
    assert!(harness.has_succeeded(foreach_job), "{}", harness.get_error(foreach_job));
    assert!(harness.has_succeeded(ancestor_job));
    assert_eq!(harness.count_attempts(&child), [1, 1]);
}

#[test]
fn stage_planned_before_a_checkpoint_reads_it_after_a_change() {
    let mut harness = TestHarness::with_executors(&[A, B]);
    let checkpointed = create_mapped_rdd(&create_shuffled_rdd(&create_source_rdd(1), 3));
    let child = create_mapped_rdd(&checkpointed);
    let job = harness.submit_job(&child);
    harness.finish_task(A);
    harness.finish_task(A);
    checkpoint_rdd(&checkpointed);
    harness.fail_task(A, Failure::FetchFailed(A, "damaged".into()));
    finish_with_checksum(&mut harness, A, 7);

    let (_, task) = harness.running_tasks.iter().find(|(executor, _)| *executor == A).unwrap();
    assert_eq!(task.splits[0].0, BlockId(checkpointed.id, 2));
    harness.run_until_idle();
    assert!(harness.has_succeeded(job));
    // The finished task is kept, and the one that was running on B is rolled back.
    assert_eq!(harness.count_attempts(&child), [1, 2, 2]);
}

#[test]
fn job_fails_after_the_maximum_number_of_rollbacks() {
    let mut harness = TestHarness::with_executors(&[A]);
    let job = harness.submit_job(&create_shuffled_rdd(&create_source_rdd(1), 4));
    harness.finish_task(A);
    for checksum in 1..=MAX_ROLLBACKS {
        assert!(harness.job_results.is_empty(), "the job failed before rollback {checksum}");
        // The failure rotates among the reduce tasks, so that none reaches its limit of fetch failures.
        for _ in 0..checksum % 4 {
            harness.finish_task(A);
        }
        harness.fail_task(A, Failure::FetchFailed(A, "damaged".into()));
        finish_with_checksum(&mut harness, A, checksum.into());
    }
    assert!(harness.get_error(job).contains("rolled back 16 times"), "{}", harness.get_error(job));
}

#[test]
fn concurrent_foreach_keeps_its_own_version_of_a_cached_partition() {
    let mut harness = TestHarness::with_executors(&[A, B]);
    let cached = create_source_rdd(1);
    let jobs = [(); 2].map(|()| harness.submit_job_with(&cached, |job| job.has_side_effects = true));
    harness.report_block(A, &cached, StorageLevel::MEMORY_AND_DISK, 1);
    harness.report_block(B, &cached, StorageLevel::MEMORY_AND_DISK, 2);
    harness.run_until_idle();
    assert!(jobs.into_iter().all(|job| harness.has_succeeded(job)));
    assert_eq!(harness.scheduler.block_tracker.get_locations(BlockId(cached.id, 0)), [A]);
}

#[test]
fn only_tasks_without_side_effects_get_speculative_attempts() {
    let count_attempts = |is_foreach: bool, is_pipe: bool, is_disabled: bool, slot_count: usize| {
        let mut harness = TestHarness::with_executors(&[A, B]);
        harness.scheduler.config.speculation = !is_disabled;
        let input = create_rdd(
            0,
            PartitionLayout { has_side_effects: is_pipe, ..PartitionLayout::for_source(vec![Bytes::new(); 2], 0) },
        );
        harness.submit_job_with(&input, |job| job.has_side_effects = is_foreach);
        harness.set_slots(A, slot_count);
        harness.finish_task(B);
        harness.advance_time(60 * PARKED_TASK_TIMEOUT);
        harness.count_attempts(&input)[0]
    };
    // With one slot the task on A straggles, and with none it is parked.
    for slot_count in [1, 0] {
        assert_eq!(count_attempts(false, false, false, slot_count), 2);
        assert_eq!(count_attempts(true, false, false, slot_count), 1);
        assert_eq!(count_attempts(false, true, false, slot_count), 1);
        assert_eq!(count_attempts(false, false, true, slot_count), 1);
    }
}

#[test]
fn decommissioning_executor_finishes_foreach_task_and_gets_no_other() {
    let mut harness = TestHarness::with_executors(&[A, B]);
    let input = create_source_rdd(3);
    harness.submit_job_with(&input, |job| job.has_side_effects = true);
    harness.apply_event(Event::ExecutorDecommissioning(A));
    assert_eq!(
        (
            harness.scheduler.find_decommissioned_executor(),
            harness.scheduler.compute_demand(harness.now).finishing_side_effects
        ),
        (None, [A].into())
    );
    harness.finish_task(A);
    assert_eq!(harness.scheduler.find_decommissioned_executor(), Some(A));
    assert_eq!(harness.count_attempts(&input), [1, 1, 0]);
}

#[test]
fn job_ends_when_its_cancelled_attempt_has_stopped_or_timed_out() {
    for does_stop in [true, false] {
        let mut harness = TestHarness::with_executors(&[A]);
        let job = harness.submit_job(&create_source_rdd(1));
        harness.apply_event(Event::JobCancelled(job));
        harness.advance_time(10 * CALL_TIMEOUT);
        let task = report_stopping(&mut harness, A);
        assert!(harness.job_results.is_empty());
        assert_eq!(harness.scheduler.compute_next_deadline(harness.now), Some(harness.now + CALL_TIMEOUT));
        if does_stop {
            harness.apply_event(Event::FromExecutor(A, FromExecutor::Stopped(task)));
        } else {
            harness.advance_time(CALL_TIMEOUT);
        }
        assert_eq!(harness.get_error(job), "the job was cancelled");
    }
}

#[test]
fn executor_with_too_many_stuck_threads_gets_no_task_until_one_stops() {
    let mut harness = TestHarness::with_executors(&[A]);
    let mut stuck_tasks = Vec::new();
    for _ in 0..=MAX_STUCK_THREADS {
        let job = harness.submit_job(&create_source_rdd(1));
        harness.apply_event(Event::JobCancelled(job));
        stuck_tasks.push(report_stopping(&mut harness, A));
        harness.advance_time(CALL_TIMEOUT);
    }
    assert!(harness.replaced_executors.is_empty());
    harness.submit_job(&create_source_rdd(1));
    assert_eq!((harness.running_tasks.len(), &harness.replaced_executors[..]), (0, &[A][..]));
    harness.apply_event(Event::FromExecutor(A, FromExecutor::Stopped(stuck_tasks[0])));
    assert_eq!(harness.running_tasks.len(), 1);
}
