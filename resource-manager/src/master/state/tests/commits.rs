//! The order of writes and effects, and failed commits.

use super::*;
use crate::master::state::outbox::MAX_HELD_EFFECTS;
use firesteel_protocol::TaskId;
use firesteel_protocol::mesos::scheduler::Reconcile;

#[test]
fn launch_is_released_only_after_its_transaction_finishes() {
    let Harness { mut state, now, .. } = Harness::new();
    let count_launches = |state: &mut MasterState| {
        let is_launch = |effect: &&Effect| matches!(effect, Effect::SendToAgent(_, MasterToAgent::LaunchProcess(_)));
        state.poll_effects().iter().filter(is_launch).count()
    };
    let proposal = state.propose_submission(&Caller::administrator(), create_submission(0), None).unwrap();
    let id = state.apply_proposal(now, proposal);
    assert_eq!(count_launches(&mut state), 0);

    let transaction = state.poll_transaction().unwrap();
    assert_eq!(
        Vec::from_iter(transaction.writes().iter().map(|write| (write.table, &write.key))),
        [(Table::Apps, &id.0)]
    );
    transaction.finish(Ok(()));
    assert_eq!(count_launches(&mut state), 1);
}

#[test]
fn dropped_proposal_changes_nothing() {
    let mut harness = Harness::new();
    drop(harness.state.propose_submission(&Caller::administrator(), create_submission(0), None).unwrap());
    drop(harness.state.propose_drain(&AGENT.into(), true, None).unwrap());
    harness.advance_time(5 * SECOND);
    assert!(harness.state.list_apps().is_empty());
    assert!(!harness.state.describe_agent(&AGENT.into()).draining);
}

/// Ends a running app while commits fail. Returns that app, its driver, and an app that is queued behind it.
fn end_app_on_full_disk(harness: &mut Harness) -> (AppId, ProcessId, AppId) {
    let (ended, driver) = harness.start_app(1);
    let queued = harness.submit_app(0);
    harness.is_disk_full = true;
    harness.exit_process(driver, 0);
    harness.advance_time(5 * SECOND);
    assert_eq!([&ended, &queued].map(|id| harness.get_app_state(id)), [AppState::Running, AppState::Queued]);
    assert!(harness.state.is_driver_uncommitted(driver));
    assert!(harness.take_launches().is_empty());
    (ended, driver, queued)
}

#[test]
fn held_changes_take_effect_when_commit_succeeds() {
    let mut harness = Harness::new();
    let (ended, _, queued) = end_app_on_full_disk(&mut harness);
    harness.is_disk_full = false;
    harness.advance_time(SECOND);
    assert_eq!(harness.get_app_state(&ended), AppState::Succeeded);
    assert_eq!(harness.take_only_launch().app, queued);
}

#[test]
fn apps_run_once_after_crash_on_full_disk() {
    let mut harness = Harness::new();
    let (ended, driver, queued) = end_app_on_full_disk(&mut harness);
    harness.restart_master();
    harness.register_agent().unwrap();
    harness.exit_process(driver, 0);
    assert_eq!(harness.get_app_state(&ended), AppState::Succeeded);
    assert_eq!(harness.take_only_launch().app, queued);
}

#[test]
fn kill_is_neither_confirmed_nor_sent_until_it_commits() {
    let mut harness = Harness::new();
    let (id, driver) = harness.start_app(0);
    harness.is_disk_full = true;
    for _ in 0..3 {
        harness.apply(|state| state.kill_app(&Caller::administrator(), &id)).unwrap();
    }
    assert_eq!(harness.state.require_committed(&id).unwrap_err().0, 507);
    assert!(harness.take_stopped_processes().is_empty());

    harness.is_disk_full = false;
    harness.advance_time(SECOND);
    assert_eq!(harness.take_stopped_processes(), [driver]);
}

/// Subscribes a framework, and makes it launch a task whose agent cannot be stored.
fn block_framework(harness: &mut Harness) -> FrameworkId {
    let framework = harness.subscribe(None);
    harness.is_disk_full = true;
    harness.launch_command(&framework);
    assert!(harness.take_launches().is_empty());
    framework
}

#[test]
fn blocked_framework_accumulates_no_offers_or_resent_updates() {
    let mut harness = Harness::new();
    let framework = block_framework(&mut harness);
    let process = harness.state.frameworks[&framework].tasks[&TaskId::from("task")].process;
    harness.send_report(AgentToMaster::ProcessStarted(process, 1));
    // A second framework contests each offer, so the allocator rescinds and repeats them.
    let competitor = harness.subscribe(None);
    harness.advance_time(120 * SECOND);
    assert!(harness.state.counters.offers["expired"] > 10);
    harness.framework_events.clear();
    harness.send_call(&competitor, Call::Teardown).unwrap();

    harness.is_disk_full = false;
    harness.advance_time(SECOND);
    assert_eq!(harness.take_task_states(), [TaskState::Starting]);
    assert!(harness.take_offers().len() <= 1);
    assert!(harness.framework_events.is_empty(), "{:?}", harness.framework_events);
}

#[test]
fn blocked_framework_gets_507_once_its_outbox_is_full() {
    let mut harness = Harness::new();
    let framework = block_framework(&mut harness);
    let reconcile = Call::Reconcile { reconcile: Reconcile { tasks: Vec::new() } };
    let error = (0..=MAX_HELD_EFFECTS).find_map(|_| {
        harness.advance_time(Duration::from_millis(1));
        harness.send_call(&framework, reconcile.clone()).err()
    });
    assert_eq!(error.unwrap().0, 507);

    harness.is_disk_full = false;
    harness.advance_time(SECOND);
    assert!(harness.take_updates().len() <= MAX_HELD_EFFECTS);
    harness.send_call(&framework, reconcile).unwrap();
}
