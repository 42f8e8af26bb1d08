//! How many times closures are called, and when their calls stop.

use crate::wait_until;
use firesteel::{Context, Error, Result, TaskInfo, capture};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread::sleep;
use std::time::Duration;

#[test]
fn straggling_foreach_visits_each_record_once() -> Result<()> {
    static VISIT_COUNT: AtomicUsize = AtomicUsize::new(0);
    Context::local(2).parallelize_into(0..800, 8).foreach(|n| {
        sleep(Duration::from_millis(if *n < 100 { 25 } else { 0 }));
        VISIT_COUNT.fetch_add(1, SeqCst);
    })?;
    assert_eq!(VISIT_COUNT.load(SeqCst), 800);
    Ok(())
}

#[test]
fn straggling_pipe_starts_its_program_once() -> Result<()> {
    let directory = tempfile::tempdir()?;
    let options = firesteel::PipeOptions { folder: Some(directory.path().into()), ..Default::default() };
    let script = "read n; echo $n >> starts; [ $n != 0 ] || sleep 2.5";
    Context::local(2).parallelize_into(0..4, 4).pipe_with(["sh", "-c", script], options).repartition(1).count()?;
    assert_eq!(std::fs::read_to_string(directory.path().join("starts"))?.lines().count(), 4);
    Ok(())
}

#[test]
fn losing_attempt_starts_no_call_after_the_action_returns() -> Result<()> {
    static HAS_RETURNED: AtomicBool = AtomicBool::new(false);
    static LATE_CALL_COUNT: AtomicUsize = AtomicUsize::new(0);
    static HAS_LOSING_THREAD_EXITED: AtomicBool = AtomicBool::new(false);

    /// Records the exit of the thread that ran the losing task attempt.
    struct ThreadGuard;

    impl Drop for ThreadGuard {
        fn drop(&mut self) {
            HAS_LOSING_THREAD_EXITED.store(true, SeqCst);
        }
    }
    thread_local!(static GUARD: ThreadGuard = const { ThreadGuard });

    let numbers = Context::local(2).parallelize_into(0..800, 8).map(|n| {
        LATE_CALL_COUNT.fetch_add(HAS_RETURNED.load(SeqCst).into(), SeqCst);
        if *n == 0 && TaskInfo::current().unwrap().attempt == 0 {
            GUARD.with(|_| wait_until(|| HAS_RETURNED.load(SeqCst)));
        }
    });
    assert_eq!(numbers.count()?, 800);
    HAS_RETURNED.store(true, SeqCst);
    wait_until(|| HAS_LOSING_THREAD_EXITED.load(SeqCst));
    assert_eq!(LATE_CALL_COUNT.load(SeqCst), 0);
    Ok(())
}

#[test]
fn failed_foreach_returns_after_the_calls_of_its_other_tasks() {
    static IS_IN_CALL: AtomicBool = AtomicBool::new(false);
    let result = Context::local(2).parallelize_into(0..200, 2).try_foreach(|n| {
        if *n >= 100 {
            wait_until(|| IS_IN_CALL.load(SeqCst));
            return Err("rejected".into());
        }
        IS_IN_CALL.store(true, SeqCst);
        sleep(Duration::from_millis(300));
        IS_IN_CALL.store(false, SeqCst);
        Ok(())
    });
    assert!(result.is_err() && !IS_IN_CALL.load(SeqCst));
}

#[test]
fn cancellation_does_not_poison_a_lock_that_a_closure_holds() {
    static LOCK: Mutex<()> = Mutex::new(());
    static CALL_COUNT: AtomicUsize = AtomicUsize::new(0);
    let endless = Context::local(1).parallelize([0_u64]).flat_map_into(|start, out| {
        let _guard = LOCK.lock().unwrap();
        out.extend(*start..);
    });
    let job = endless.map(|_| (CALL_COUNT.fetch_add(1, SeqCst), sleep(Duration::from_millis(1)))).count_async();
    wait_until(|| CALL_COUNT.load(SeqCst) > 0);
    job.cancel();
    assert!(matches!(job.join(), Err(Error::Cancelled)));
    assert!(LOCK.lock().is_ok());
}

#[test]
fn disabled_speculation_launches_no_second_attempt() -> Result<()> {
    let sc = Context::local(2);
    sc.set_speculation(false);
    let attempts = sc.parallelize_into(0..4, 4).map(|n| {
        let attempt = TaskInfo::current().unwrap().attempt;
        sleep(Duration::from_millis(if (*n, attempt) == (0, 0) { 2500 } else { 0 }));
        attempt
    });
    assert_eq!(attempts.collect()?, [0; 4]);
    Ok(())
}

#[test]
fn accumulator_work_for_a_job_does_not_grow_with_earlier_jobs() -> Result<()> {
    static MERGE_COUNT: AtomicUsize = AtomicUsize::new(0);

    #[derive(Clone, Default, serde::Serialize, serde::Deserialize)]
    struct Counter(usize);

    impl firesteel::Accumulate for Counter {
        fn merge(&mut self, other: Self) {
            MERGE_COUNT.fetch_add(1, SeqCst);
            self.0 += other.0;
        }
    }

    let sc = Context::local(2);
    let counter = sc.accumulator::<Counter>();
    let mut growing = sc.parallelize(0..4);
    for round in 1..=200 {
        // Update the accumulator in an action, in an RDD that is dropped, and in an RDD that stays in the lineage.
        sc.parallelize(0..4).foreach(capture!([counter] move |_| counter.add(Counter(1))))?;
        sc.parallelize(0..4).map(capture!([counter] move |_| counter.add(Counter(1)))).count()?;
        growing = growing.map(capture!([counter] move |n| (counter.add(Counter(1)), *n).1)).cache();
        growing.count()?;
        assert_eq!(counter.value().0, 12 * round);
        let merge_count = MERGE_COUNT.swap(0, SeqCst);
        assert!(merge_count < 50, "round {round} took {merge_count} merges");
    }
    Ok(())
}
