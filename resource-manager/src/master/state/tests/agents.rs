//! The loss, reregistration and draining of agents.

use super::*;
use firesteel_protocol::api::AgentState;

fn get_agent_state(harness: &Harness) -> AgentState {
    harness.state.describe_agent(&AGENT.into()).state
}

fn has_shutdown_message(harness: &Harness) -> bool {
    harness.agent_messages.iter().any(|message| matches!(message, MasterToAgent::Shutdown))
}

#[test]
fn silent_agent_is_lost_and_its_app_fails() {
    let mut harness = Harness::new();
    let (id, _) = harness.start_app(0);
    let stream = harness.agent_stream.take().unwrap();
    harness.advance_time(6 * SECOND);
    assert_eq!(get_agent_state(&harness), AgentState::Silent);

    harness.advance_time(2 * SECOND);
    assert_eq!((get_agent_state(&harness), harness.get_app_state(&id)), (AgentState::Lost, AppState::Running));
    assert!(
        harness.other_effects.iter().any(|effect| matches!(effect, Effect::CloseStream(closed) if *closed == stream))
    );

    harness.advance_time(3 * SECOND);
    let app = harness.describe_app(&id);
    assert_eq!((app.state, app.reason.as_deref()), (AppState::Failed, Some("was lost with agent agent-1")));
}

#[test]
fn agent_that_reregisters_in_time_keeps_its_driver() {
    let mut harness = Harness::new();
    let (id, _) = harness.start_app(1);
    let old_stream = harness.agent_stream.unwrap();
    harness.disconnect_agent();
    harness.advance_time(2 * SECOND);
    harness.register_agent().unwrap();
    harness.apply(|state| state.handle_agent_disconnect(&AGENT.into(), old_stream));

    harness.advance_time(60 * SECOND);
    let app = harness.describe_app(&id);
    assert_eq!((app.state, app.attempts, app.allocated.cpu_millis), (AppState::Running, 1, 1000));
    assert!(harness.take_stopped_processes().is_empty());
}

#[test]
fn agent_that_reregisters_late_stops_its_replaced_driver() {
    let mut harness = Harness::new();
    let (id, driver) = harness.start_app(1);
    harness.disconnect_agent();
    harness.advance_time(4 * SECOND);
    assert_eq!(harness.get_app_state(&id), AppState::Queued);

    harness.register_agent().unwrap();
    assert_eq!(harness.take_stopped_processes(), [driver]);
    assert_eq!(harness.take_only_launch().app, id);
}

#[test]
fn drained_agent_exits_once_empty_and_cannot_return() {
    let mut harness = Harness::new();
    let (_, driver) = harness.start_app(0);
    let queued = harness.submit_app(0);
    harness.commit_proposal(|state| state.propose_drain(&AGENT.into(), true, None));
    harness.advance_time(60 * SECOND);
    assert!(!has_shutdown_message(&harness) && harness.take_stopped_processes().is_empty());

    harness.exit_process(driver, 0);
    assert!(has_shutdown_message(&harness));
    assert_eq!(harness.get_app_state(&queued), AppState::Queued);
    harness.send_report(AgentToMaster::ShuttingDown);
    harness.disconnect_agent();

    harness.restart_master();
    assert_eq!(get_agent_state(&harness), AgentState::Stopped);
    assert_eq!(harness.register_agent().unwrap_err().0, 403);
}

#[test]
fn drain_deadline_survives_master_restart() {
    let mut harness = Harness::new();
    let (id, driver) = harness.start_app(0);
    harness.commit_proposal(|state| state.propose_drain(&AGENT.into(), true, Some(10 * SECOND)));
    harness.restart_master();
    harness.register_agent().unwrap();
    harness.advance_time(8 * SECOND);
    assert!(harness.take_stopped_processes().is_empty());

    harness.advance_time(2 * SECOND);
    assert_eq!(harness.take_stopped_processes(), [driver]);
    harness.exit_process(driver, 1);
    assert_eq!(harness.describe_app(&id).reason.as_deref(), Some("was stopped to drain its agent"));
}

#[test]
fn drained_agent_is_not_shut_down_until_its_exits_commit() {
    let mut harness = Harness::new();
    let (_, driver) = harness.start_app(0);
    harness.commit_proposal(|state| state.propose_drain(&AGENT.into(), true, None));
    harness.is_disk_full = true;
    harness.exit_process(driver, 0);
    harness.advance_time(5 * SECOND);
    assert!(!has_shutdown_message(&harness));

    harness.is_disk_full = false;
    harness.advance_time(SECOND);
    assert!(has_shutdown_message(&harness));
}

#[test]
fn shutdown_stores_exiting_agent_as_stopped() {
    let mut harness = Harness::new();
    harness.send_report(AgentToMaster::ShuttingDown);
    harness.state.begin_shutdown();
    harness.finish_event();
    harness.restart_master();
    assert_eq!(get_agent_state(&harness), AgentState::Stopped);

    let mut harness = Harness::new();
    harness.state.begin_shutdown();
    harness.finish_event();
    harness.restart_master();
    assert_eq!(get_agent_state(&harness), AgentState::Lost);
}
