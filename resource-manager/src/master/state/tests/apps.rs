//! The lifecycle of apps, with retries and restarts of the master.

use super::*;
use firesteel_protocol::TOKEN_VARIABLE;

fn get_driver_token(launch: &LaunchSpec) -> Token {
    let variables = serde_json::to_value(&launch.command.environment).unwrap();
    let token = variables["variables"].as_array().unwrap().iter().find(|variable| variable["name"] == TOKEN_VARIABLE);
    token.unwrap()["value"].as_str().unwrap().to_string().into()
}

#[test]
fn queued_app_starts_when_running_app_ends() {
    let mut harness = Harness::new();
    let (first, driver) = harness.start_app(0);
    let second = harness.submit_app(0);
    assert_eq!([&first, &second].map(|id| harness.get_app_state(id)), [AppState::Running, AppState::Queued]);
    assert!(harness.take_launches().is_empty());

    harness.advance_time(5 * SECOND);
    harness.exit_process(driver, 0);
    let app = harness.describe_app(&first);
    assert_eq!((app.state, app.exit_code, app.ended_at), (AppState::Succeeded, Some(0), Some(app.submitted_at + 5.0)));
    assert_eq!(harness.take_only_launch().app, second);
}

#[test]
fn failed_driver_is_retried_with_new_token_until_retries_run_out() {
    let mut harness = Harness::new();
    let id = harness.submit_app(1);
    let first = harness.take_only_launch();
    harness.exit_process(first.process, 3);
    let second = harness.take_only_launch();
    let find_app = |launch| harness.state.authenticator.identify_caller(Some(&get_driver_token(launch)))?.app;
    assert_eq!([&first, &second].map(find_app), [None, Some(id.clone())]);

    harness.exit_process(second.process, 4);
    let app = harness.describe_app(&id);
    assert_eq!((app.state, app.exit_code, app.attempts), (AppState::Failed, Some(4), 2));
    assert!(harness.take_launches().is_empty());
}

#[test]
fn killed_app_is_not_retried_and_queued_one_never_starts() {
    let mut harness = Harness::new();
    let (running, driver) = harness.start_app(1);
    let queued = harness.submit_app(0);
    for id in [&running, &queued] {
        harness.apply(|state| state.kill_app(&Caller::administrator(), id)).unwrap();
    }
    assert_eq!([&running, &queued].map(|id| harness.get_app_state(id)), [AppState::Running, AppState::Killed]);
    assert_eq!(harness.take_stopped_processes(), [driver]);

    harness.exit_process(driver, 1);
    assert_eq!(harness.get_app_state(&running), AppState::Killed);
    assert!(harness.take_launches().is_empty());
}

#[test]
fn restarted_master_recovers_ended_running_and_queued_apps() {
    let mut harness = Harness::new();
    let (ended, first_driver) = harness.start_app(0);
    harness.exit_process(first_driver, 0);
    let (running, second_driver) = harness.start_app(0);
    let queued = harness.submit_app(0);

    harness.restart_master();
    assert!(harness.state.is_recovering());
    harness.register_agent().unwrap();
    assert!(harness.other_effects.iter().any(|effect| matches!(effect, Effect::RecoveryFinished)));
    harness.advance_time(60 * SECOND);
    let states = [&ended, &running, &queued].map(|id| harness.get_app_state(id));
    assert_eq!(states, [AppState::Succeeded, AppState::Running, AppState::Queued]);
    assert!(harness.take_launches().is_empty() && harness.take_stopped_processes().is_empty());

    harness.exit_process(second_driver, 0);
    let launch = harness.take_only_launch();
    assert_eq!(launch.app, queued);
    assert!(launch.process > second_driver);
}

#[test]
fn launch_lost_in_crash_is_repeated_without_using_attempt() {
    let mut harness = Harness::new();
    harness.agent_stream = None;
    let id = harness.submit_app(0);
    assert_eq!(harness.get_app_state(&id), AppState::Running);

    harness.restart_master();
    harness.register_agent().unwrap();
    assert_eq!(harness.take_only_launch().app, id);
    assert_eq!(harness.describe_app(&id).attempts, 1);
}

#[test]
fn same_seed_generates_same_ids_and_tokens() {
    let launches = [0, 0, 1].map(|restart_count| {
        let mut harness = Harness::new();
        for _ in 0..restart_count {
            harness.restart_master();
            harness.register_agent().unwrap();
        }
        harness.submit_app(0);
        let launch = harness.take_only_launch();
        (get_driver_token(&launch), launch.app)
    });
    assert_eq!(launches[0], launches[1]);
    assert!(launches[0].0 != launches[2].0 && launches[0].1 != launches[2].1);
}
