use super::cleaner::{IDLE_SHUFFLES_IN_MEMORY, MAX_IDLE_SHUFFLES};
use super::failures::MAX_TASK_LOSSES;
use super::fixtures::*;
use super::launch::TASK_STEAL_INTERVAL;
use super::speculation::{PARKED_TASK_TIMEOUT, SPECULATION_INTERVAL};
use super::test_harness::*;
use super::*;
use crate::lineage::PartitionLayout;
use firesteel_executor::StorageLevel;
use std::time::Duration;

const LOCALITY_WAIT: Duration = Config::DEFAULT.locality_wait;
const SPECULATION_MIN_RUNTIME: Duration = Config::DEFAULT.speculation_min_runtime;

#[test]
fn single_executor_removes_superseded_shuffle() {
    let is_shuffle_removed = |executors: &[ExecutorId], keeps_handle: bool| {
        let (mut harness, middle) =
            (TestHarness::with_executors(executors), create_shuffled_rdd(&create_source_rdd(2), 2));
        let last = create_shuffled_rdd(&create_mapped_rdd(&middle), 2);
        let _handle = keeps_handle.then_some(middle);
        let job = harness.submit_job(&last);
        harness.run_until_idle();
        assert!(harness.has_succeeded(job));
        harness
            .sent_messages
            .iter()
            .any(|(_, message)| matches!(message, ToExecutor::CleanUp(CleanupTarget::Shuffle(ShuffleId(0)))))
    };
    assert_eq!(
        [is_shuffle_removed(&[A], false), is_shuffle_removed(&[A], true), is_shuffle_removed(&[A, B], false)],
        [true, false, false]
    );
}

#[test]
fn stages_are_split_only_at_shuffles() {
    let mut harness = TestHarness::with_executors(&[A]);
    let job = harness.submit_job(&create_mapped_rdd(&create_shuffled_rdd(
        &create_mapped_rdd(&create_mapped_rdd(&create_source_rdd(2))),
        1,
    )));
    harness.run_until_idle();
    assert!(harness.has_succeeded(job));
    assert_eq!(harness.launched_tasks, [(2, 0, A), (2, 1, A), (4, 0, A)]);
}

#[test]
fn results_are_in_partition_order() {
    let mut harness = TestHarness::with_executors(&[A, B]);
    let job = harness.submit_job(&create_source_rdd(2));
    harness.finish_task(B);
    harness.finish_task(A);
    assert_eq!(harness.job_results[&job].as_ref().unwrap().concat(), [[0; 8], [1; 8]].concat());
}

#[test]
fn concurrent_and_later_jobs_share_map_outputs() {
    let (mut harness, input) = (TestHarness::with_executors(&[A]), create_source_rdd(2));
    let reduced = create_shuffled_rdd(&input, 1);
    let concurrent = [harness.submit_job(&reduced), harness.submit_job(&create_mapped_rdd(&reduced))];
    harness.run_until_idle();
    let later = harness.submit_job(&reduced);
    harness.run_until_idle();
    assert!(concurrent.into_iter().chain([later]).all(|job| harness.has_succeeded(job)));
    assert_eq!(harness.count_attempts(&input), [1, 1]);
}

#[test]
fn lost_shuffle_of_cached_rdd_is_not_recomputed() {
    let (mut harness, input) = (TestHarness::with_executors(&[A, B]), create_source_rdd(2));
    let cached = create_shuffled_rdd(&input, 1);
    harness.submit_job(&cached);
    harness.finish_task(A);
    harness.finish_task(B);
    harness.finish_task_and_cache(A, &cached);

    harness.remove_executor(B);
    let job = harness.submit_job(&create_mapped_rdd(&cached));
    harness.run_until_idle();
    assert!(harness.has_succeeded(job));
    assert_eq!(harness.count_attempts(&input), [1, 1]);
}

#[test]
fn task_is_stolen_after_locality_wait() {
    let (mut harness, cached) = (TestHarness::with_executors(&[A]), create_source_rdd(3));
    harness.submit_job(&cached);
    (0..3).for_each(|_| harness.finish_task_and_cache(A, &cached));
    harness.add_executor(B);
    harness.launched_tasks.clear();

    harness.submit_job(&create_mapped_rdd(&cached));
    assert_eq!(harness.launched_tasks, [(1, 0, A)]);
    assert_eq!(
        harness.scheduler.compute_demand(harness.now),
        Demand { any_executor: 0, by_executor: [(A, 3), (B, 0)].into(), ..Demand::default() }
    );
    harness.advance_time(LOCALITY_WAIT - SPECULATION_INTERVAL / 2);
    assert_eq!(harness.scheduler.compute_next_deadline(harness.now), Some(harness.now + SPECULATION_INTERVAL / 2));

    harness.advance_time(SPECULATION_INTERVAL / 2);
    let (executor_id, stolen) = harness.running_tasks.last().unwrap();
    assert_eq!(
        (*executor_id, stolen.partition, stolen.cached_inputs[0].location.id),
        (B, 2, A),
        "B should fetch the block from A"
    );
}

#[test]
fn short_stages_rebalance_cached_blocks() {
    let (mut harness, cached) = (TestHarness::with_executors(&[A]), create_source_rdd(3));
    harness.submit_job(&cached);
    (0..3).for_each(|_| harness.finish_task_and_cache(A, &cached));
    harness.add_executor(B);
    let stolen_counts = [0, 1].map(|_| {
        harness.launched_tasks.clear();
        harness.submit_job(&create_mapped_rdd(&cached));
        harness.advance_time(TASK_STEAL_INTERVAL);
        harness.run_until_idle();
        harness.launched_tasks.iter().filter(|task| task.2 == B).count()
    });
    assert_eq!(stolen_counts, [0, 1]);
}

#[test]
fn parked_task_gets_speculative_attempt_and_counts_once() {
    let (mut harness, input) = (TestHarness::with_executors(&[A, B]), create_source_rdd(2));
    let job = harness.submit_job(&create_shuffled_rdd(&input, 1));
    harness.set_slots(A, 0);
    harness.finish_task(B);
    assert_eq!(harness.count_attempts(&input), [1, 1]);

    harness.now += PARKED_TASK_TIMEOUT;
    harness.set_slots(B, 1);
    assert_eq!(harness.count_attempts(&input), [2, 1]);
    harness.finish_task(B);
    harness.finish_task(A);
    harness.run_until_idle();
    assert!(harness.has_succeeded(job));
    assert_eq!(harness.scheduler.metrics.tasks, 3);
}

#[test]
fn task_runs_on_preferred_host() {
    let mut harness = TestHarness::with_executors(&[A, B]);
    let preferred_hosts = vec![vec![format!("host-{B}")], vec![format!("host-{A}")]];
    harness.submit_job(&create_rdd(
        0,
        PartitionLayout { preferred_hosts, ..PartitionLayout::for_source(vec![Bytes::new(); 2], 0) },
    ));
    assert_eq!(harness.launched_tasks, [(0, 1, A), (0, 0, B)]);
}

#[test]
fn executor_loss_reruns_only_its_map_tasks() {
    let (mut harness, input) = (TestHarness::with_executors(&[A, B]), create_source_rdd(2));
    let job = harness.submit_job(&create_shuffled_rdd(&input, 3));
    harness.finish_task(A);
    let status_update = harness.finish_task(B);

    harness.remove_executor(B);
    // A duplicate status update must not register the lost map output again.
    harness.apply_event(Event::FromExecutor(B, FromExecutor::TaskFinished(status_update)));
    harness.run_until_idle();
    assert!(harness.has_succeeded(job));
    assert_eq!(harness.count_attempts(&input), [1, 2]);
}

#[test]
fn fetch_failure_reruns_map_task_before_reduce_task() {
    let (mut harness, input) = (TestHarness::with_executors(&[A, B]), create_source_rdd(2));
    let reduced = create_shuffled_rdd(&input, 1);
    let job = harness.submit_job(&reduced);
    harness.finish_task(A);
    harness.finish_task(B);

    harness.fail_task(A, Failure::FetchFailed(B, "connection refused".into()));
    harness.run_until_idle();
    assert!(harness.has_succeeded(job));
    assert_eq!(
        Vec::from_iter(harness.launched_tasks[2..].iter().map(|task| (task.0, task.1))),
        [(1, 0), (0, 1), (1, 0)]
    );
}

#[test]
fn unread_map_output_may_change_when_recomputed() {
    let mut harness = TestHarness::with_executors(&[A]);
    let job = harness.submit_job(&create_shuffled_rdd(&create_source_rdd(2), 1));
    harness.end_task_with(A, |status_update, _| status_update.outcome = Ok("8 others".into()));
    harness.remove_executor(A);
    harness.add_executor(B);
    harness.run_until_idle();
    assert!(harness.has_succeeded(job));
}

#[test]
fn four_task_failures_fail_only_dependent_jobs() {
    let mut harness = TestHarness::with_executors(&[A]);
    let failing_job = harness.submit_job(&create_shuffled_rdd(&create_source_rdd(1), 1));
    for attempt in 1..=4 {
        assert!(harness.job_results.is_empty(), "the job failed before attempt {attempt}");
        harness.fail_task(
            A,
            Failure::UserError {
                rdd_id: Some(RddId(0)),
                message: "panicked: boom".into(),
                input: None,
                backtrace: None,
                detail: None,
            },
        );
    }
    let error = harness.get_error(failing_job);
    assert!(
        error.starts_with("stage 1 (step at ") && error.ends_with("partition 0: panicked: boom (tried 4 times)"),
        "{error}"
    );

    let other = harness.submit_job(&create_source_rdd(1));
    harness.run_until_idle();
    assert!(harness.has_succeeded(other) && harness.scheduler.stages.is_empty());
}

#[test]
fn repeated_executor_loss_fails_job() {
    let mut harness = TestHarness::with_executors(&[]);
    let job = harness.submit_job(&create_source_rdd(1));
    for id in (0..MAX_TASK_LOSSES.into()).map(ExecutorId) {
        harness.add_executor(id);
        harness.remove_executor(id);
    }
    assert!(harness.get_error(job).ends_with("lost 8 times; the executor crashed"));
}

#[test]
fn crashing_task_is_isolated_from_other_jobs() {
    let mut harness = TestHarness::with_executors(&[]);
    let (crashing_job, other_job) =
        (harness.submit_job(&create_source_rdd(1)), harness.submit_job(&create_mapped_rdd(&create_source_rdd(1))));
    for id in (0..MAX_TASK_LOSSES.into()).map(ExecutorId) {
        harness.add_executor(id);
        harness.set_slots(id, 2);
        while harness.running_tasks.iter().all(|(_, task)| task.stage != StageId(0)) {
            harness.finish_task(id);
        }
        harness.remove_executor(id);
    }
    assert!(harness.get_error(crashing_job).contains("lost 8 times") && harness.has_succeeded(other_job));
}

#[test]
fn straggler_gets_one_speculative_attempt_and_slower_attempt_is_cancelled() {
    let (mut harness, input) = (TestHarness::with_executors(&[A, B]), create_source_rdd(4));
    harness.set_slots(A, 3);
    harness.submit_job(&input);
    harness.finish_task(B);
    harness.finish_task(A);
    harness.advance_time(SPECULATION_MIN_RUNTIME);
    assert_eq!(harness.count_attempts(&input), [1, 1, 1, 1], "the finished tasks took one second each");

    harness.advance_time(Duration::from_secs(3));
    assert_eq!(harness.launched_tasks[4..], [(0, 2, B)], "the attempt must go to B, although A has an idle slot");
    harness.finish_task(B);
    assert!(matches!(harness.sent_messages.last(), Some((A, ToExecutor::CancelTask(TaskId(2))))));
    harness.advance_time(Duration::from_secs(60));
    harness.advance_time(Duration::from_secs(60));
    assert_eq!(harness.count_attempts(&input), [1, 1, 2, 2]);
}

#[test]
fn task_with_large_input_gets_no_speculative_attempt() {
    let (mut harness, input) = (TestHarness::with_executors(&[A, B]), create_source_rdd(2));
    harness.submit_job(&input);
    harness.apply_event(Event::FromExecutor(A, FromExecutor::LargeInput(TaskId(0))));
    harness.finish_task(B);
    harness.advance_time(Duration::from_secs(60));
    assert_eq!(harness.count_attempts(&input), [1, 1]);
}

#[test]
fn task_that_retries_io_is_not_speculated() {
    let mut harness = TestHarness::with_executors(&[A, B]);
    let input = create_source_rdd(2);
    harness.submit_job(&input);
    harness.apply_event(Event::FromExecutor(A, FromExecutor::RetryingIo(TaskId(0))));
    harness.finish_task(B);
    harness.advance_time(Duration::from_secs(60));
    assert_eq!(harness.count_attempts(&input), [1, 1]);
}

#[test]
fn jobs_share_slots_and_cancellation_ends_map_stage() {
    let (mut harness, long, short) =
        (TestHarness::with_executors(&[A]), create_source_rdd(100), create_mapped_rdd(&create_source_rdd(2)));
    let (long_job, short_job) = (harness.submit_job(&create_shuffled_rdd(&long, 1)), harness.submit_job(&short));
    (0..4).for_each(|_| drop(harness.finish_task(A)));
    assert!(harness.has_succeeded(short_job));

    harness.apply_event(Event::JobCancelled(long_job));
    assert!(
        harness.scheduler.stages.is_empty()
            && matches!(harness.sent_messages.last(), Some((A, ToExecutor::EndStage(_))))
    );
    harness.fail_task(A, Failure::TaskKilled);
    assert_eq!(harness.get_error(long_job), "the job was cancelled");
}

#[test]
fn evicted_block_of_fully_cached_rdd_is_recomputed() {
    let (mut harness, input) = (TestHarness::with_executors(&[A]), create_source_rdd(1));
    let cached = create_shuffled_rdd(&input, 1);
    harness.submit_job(&cached);
    harness.finish_task(A);
    harness.finish_task_and_cache(A, &cached);

    let job = harness.submit_job(&create_mapped_rdd(&cached));
    assert!(harness.scheduler.stages.values().all(|stage| stage.plan.shuffles.is_empty()));
    harness.fail_task(A, Failure::BlockNotFound(A, BlockId(cached.id, 0)));
    assert!(
        harness.running_tasks[0].1.cached_inputs.is_empty()
            && harness.sent_messages.iter().any(|(_, message)| matches!(message, ToExecutor::BeginStage(..)))
    );
    harness.run_until_idle();
    assert!(harness.has_succeeded(job));
    assert_eq!(harness.count_attempts(&input), [1]);
}

#[test]
fn job_waits_for_replicas_that_survive_executor_loss() {
    let (mut harness, cached) = (TestHarness::with_executors(&[A, B]), create_source_rdd(1));
    let (job, block) = (harness.submit_job(&cached), BlockId(cached.id, 0));
    harness.report_block(A, &cached, StorageLevel::MEMORY_ONLY.replicated(), 0);
    harness.finish_task(A);
    assert!(
        harness.job_results.is_empty()
            && harness.sent_messages.iter().any(|message| matches!(message, (B, ToExecutor::ReplicateBlock(..))))
    );
    harness.apply_event(Event::FromExecutor(B, FromExecutor::BlockReplicated(block, 0, true)));
    assert!(harness.has_succeeded(job));

    harness.remove_executor(A);
    harness.submit_job(&create_mapped_rdd(&cached));
    assert_eq!(harness.running_tasks[0].1.cached_inputs[0].location.id, B);
}

#[test]
fn decommissioning_waits_for_migration_and_retries_failed_copy() {
    let (mut harness, cached) = (TestHarness::with_executors(&[A]), create_source_rdd(1));
    harness.submit_job(&cached);
    harness.finish_task_and_cache(A, &cached);
    harness.apply_event(Event::ExecutorDecommissioning(A));
    assert_eq!(
        (harness.scheduler.find_decommissioned_executor(), harness.scheduler.compute_demand(harness.now).any_executor),
        (None, 1)
    );

    harness.add_executor(B);
    for is_stored in [false, true] {
        assert_eq!(harness.scheduler.find_decommissioned_executor(), None);
        harness.apply_event(Event::FromExecutor(B, FromExecutor::BlockReplicated(BlockId(cached.id, 0), 0, is_stored)));
    }
    assert_eq!(harness.scheduler.find_decommissioned_executor(), Some(A));
    harness.remove_executor(A);
    harness.submit_job(&create_mapped_rdd(&cached));
    assert_eq!(harness.running_tasks[0].1.cached_inputs[0].location.id, B);
}

#[test]
fn idle_shuffles_are_spilled_removed_and_recomputed() {
    let (mut harness, input) = (TestHarness::with_executors(&[A]), create_source_rdd(1));
    let chain = Vec::from_iter(
        std::iter::successors(Some(input.clone()), |rdd| Some(create_shuffled_rdd(rdd, 1))).take(MAX_IDLE_SHUFFLES + 4),
    );
    harness.submit_job(chain.last().unwrap());
    harness.run_until_idle();
    let count =
        |kind: fn(&ToExecutor) -> bool| harness.sent_messages.iter().filter(|(_, message)| kind(message)).count();
    assert_eq!(
        count(|message| matches!(message, ToExecutor::SpillShuffle(_))),
        MAX_IDLE_SHUFFLES + 3 - IDLE_SHUFFLES_IN_MEMORY
    );
    assert_eq!(count(|message| matches!(message, ToExecutor::CleanUp(_))), 3);

    let job = harness.submit_job(&chain[2]);
    harness.run_until_idle();
    assert!(harness.has_succeeded(job));
    assert_eq!(harness.count_attempts(&input), [2]);
}

#[test]
fn unreachable_cached_rdd_is_released() {
    let (mut harness, first) = (TestHarness::with_executors(&[A]), create_source_rdd(1));
    let second = create_mapped_rdd(&first);
    for rdd in [&first, &second, &second] {
        harness.submit_job(rdd);
        harness.finish_task_and_cache(A, rdd);
    }
    let is_released = |harness: &TestHarness| {
        harness
            .sent_messages
            .iter()
            .any(|(_, message)| matches!(message, ToExecutor::CleanUp(CleanupTarget::Rdd(RddId(0)))))
    };
    assert!(!is_released(&harness), "the app still has a handle");
    drop(first);
    harness.submit_job(&second);
    assert!(is_released(&harness));
}
