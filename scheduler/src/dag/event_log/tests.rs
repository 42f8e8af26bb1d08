use super::*;
use crate::dag::{fixtures::*, test_harness::*};
use firesteel_executor::StorageLevel;
use firesteel_executor::messages::{CleanupTarget, Failure};
use firesteel_protocol::activity::{Blocks, CacheUse};

fn take_report(harness: &mut TestHarness) -> Activity {
    harness.scheduler.take_report(harness.now).unwrap()
}

#[test]
fn report_lists_parent_stage_and_later_skips_it() {
    let (mut harness, counts) = (TestHarness::with_executors(&[A]), create_shuffled_rdd(&create_source_rdd(2), 1));
    harness.submit_job(&counts);
    let mut history = take_report(&mut harness);
    let (last, first) = (&history.stages[&0], &history.stages[&1]);
    assert_eq!((last.state, &last.parents[..], last.skipped.len()), (WorkState::Waiting, &[1][..], 0));
    assert_eq!((first.state, first.job, first.running_tasks, first.tasks), (WorkState::Running, 1, 1, 2));

    harness.run_until_idle();
    harness.submit_job(&counts);
    harness.run_until_idle();
    history.merge(take_report(&mut harness));
    assert_eq!((history.stages[&2].parents.len(), history.stages[&2].skipped[&0].tasks), (0, 2));
    assert_eq!(history.compute_job_progress(), [(1, (3, 3)), (2, (1, 1))].into());
    assert!(history.live_tasks.is_empty() && history.clone_unfinished().jobs.is_empty());
    assert!(harness.scheduler.event_log.unwrap().report_deadline.is_none(), "an idle app reports nothing");
}

#[test]
fn report_marks_cache_use_and_keeps_locations_after_release() {
    let (mut harness, cached) = (TestHarness::with_executors(&[A, B]), create_shuffled_rdd(&create_source_rdd(2), 2));
    *cached.persistence.level.lock() = Some(StorageLevel::MEMORY_ONLY);
    harness.submit_job(&cached);
    [A, B].into_iter().for_each(|executor| drop(harness.finish_task(executor)));
    [A, B].into_iter().for_each(|executor| harness.finish_task_and_cache(executor, &cached));
    harness.submit_job(&create_mapped_rdd(&cached));
    harness.run_until_idle();
    harness.apply_event(Event::Released(CleanupTarget::Rdd(cached.id)));

    let history = take_report(&mut harness);
    assert_eq!([0, 2].map(|id| history.stages[&id].steps[0].cache), [Some(CacheUse::Fills), Some(CacheUse::Reads)]);
    assert_eq!(history.stages[&2].skipped.len(), 1, "the cached RDD's shuffle is skipped");
    let (rdd, one_block) = (&history.cached_rdds[&1], Blocks { count: 1, bytes: 1 });
    assert_eq!((&rdd.holders, rdd.freed_at), (&[(1, one_block.clone()), (2, one_block)].into(), Some(0.0)));
}

#[test]
fn report_distinguishes_failed_lost_retried_and_parked_attempts() {
    let mut harness = TestHarness::with_executors(&[A]);
    harness.submit_job(&create_source_rdd(1));
    harness.fail_task(
        A,
        Failure::UserError { rdd_id: None, message: "bad record".into(), input: None, backtrace: None, detail: None },
    );
    harness.remove_executor(A);
    harness.add_executor(B);
    harness.apply_event(Event::FromExecutor(B, FromExecutor::Parked(harness.running_tasks[0].1.id, true)));
    harness.advance_time(Duration::from_millis(500));

    let history = take_report(&mut harness);
    let tasks = history.tasks.values().chain(history.live_tasks.values());
    let actual =
        Vec::from_iter(tasks.map(|task| (task.state, task.is_retry, task.parked_seconds, task.error.as_deref())));
    let expected = [
        (WorkState::Failed, false, 0.0, Some("bad record")),
        (WorkState::Lost, true, 0.0, Some("the executor crashed")),
        (WorkState::Parked, true, 0.5, None),
    ];
    assert_eq!((&actual[..], history.stages[&0].failed_tasks), (&expected[..], 2));

    harness.fail_task(B, Failure::Fatal("disk full".into()));
    let history = take_report(&mut harness);
    assert_eq!(history.stages[&0].state, WorkState::Failed);
    assert!(history.get_last_error().unwrap().ends_with("partition 0: disk full"));
}

#[test]
fn report_of_many_tasks_is_bounded_and_lists_straggler() {
    let mut harness = TestHarness::with_executors(&[A]);
    harness.submit_job(&create_shuffled_rdd(&create_source_rdd(1500), 1));
    for _ in 0..1500 {
        harness.end_task_with(A, |report, partition| report.metrics.elapsed *= if partition == 1400 { 9 } else { 1 });
    }
    let history = take_report(&mut harness);
    assert_eq!((history.tasks.len(), history.tasks.values().map(|task| task.count).sum()), (502, 1500));
    let skew = history.stages[&1].task_seconds;
    let stragglers = history.tasks.values().filter(|task| task.is_straggler(Some(skew.median)));
    assert_eq!(
        (skew.median, skew.largest, Vec::from_iter(stragglers.map(|task| task.partition))),
        (1.0, 9.0, vec![1400])
    );
}

#[test]
fn report_of_many_jobs_is_bounded_and_lists_failed_job() {
    let mut harness = TestHarness::with_executors(&[A]);
    for _ in 0..300 {
        harness.submit_job(&create_source_rdd(1));
        harness.finish_task(A);
    }
    harness.submit_job(&create_source_rdd(1));
    harness.fail_task(A, Failure::Fatal("disk full".into()));
    let history = take_report(&mut harness);
    assert_eq!((history.totals.jobs, history.jobs.len(), history.stages.len()), (301, 101, 101));
    assert_eq!(history.jobs[&301].state, WorkState::Failed);
}
