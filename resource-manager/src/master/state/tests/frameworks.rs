//! Status updates, failover and reconciliation.

use super::*;
use firesteel_protocol::mesos::scheduler::{Reconcile, TaskRef};
use firesteel_protocol::mesos::{ExecutorInfo, Label, Labels};

/// Subscribes a framework with a running command task, and acknowledges the task's updates.
fn start_task(harness: &mut Harness) -> (FrameworkId, ProcessId) {
    let framework = harness.subscribe(None);
    harness.launch_command(&framework);
    let process = harness.take_only_launch().process;
    harness.send_report(AgentToMaster::ProcessStarted(process, 1));
    for expected in [TaskState::Starting, TaskState::Running] {
        let [status] = harness.take_updates().try_into().unwrap();
        assert_eq!(status.state, expected);
        harness.send_call(&framework, Call::acknowledge(&status).unwrap()).unwrap();
    }
    (framework, process)
}

fn reconcile_tasks(harness: &mut Harness, framework: &FrameworkId, task_ids: &[&str]) -> Vec<TaskState> {
    let tasks = task_ids.iter().map(|id| TaskRef { task_id: (*id).into(), agent_id: None }).collect();
    harness.send_call(framework, Call::Reconcile { reconcile: Reconcile { tasks } }).unwrap();
    harness.take_task_states()
}

#[test]
fn update_is_resent_until_acknowledged() {
    let mut harness = Harness::new();
    let (framework, process) = start_task(&mut harness);
    harness.exit_process(process, 0);
    harness.advance_time(10 * SECOND);
    let [first, second] = harness.take_updates().try_into().unwrap();
    assert_eq!((first.state, &first), (TaskState::Finished, &second));

    harness.send_call(&framework, Call::acknowledge(&first).unwrap()).unwrap();
    harness.advance_time(60 * SECOND);
    assert!(harness.take_updates().is_empty());
}

#[test]
fn reconciliation_after_restart_reports_recovered_and_unknown_tasks() {
    let mut harness = Harness::new();
    let (framework, _) = start_task(&mut harness);
    harness.restart_master();
    harness.register_agent().unwrap();
    assert_eq!(harness.subscribe(Some(framework.clone())), framework);
    assert_eq!(reconcile_tasks(&mut harness, &framework, &["task", "other"]), [TaskState::Running, TaskState::Lost]);
    assert_eq!(reconcile_tasks(&mut harness, &framework, &[]), [TaskState::Running]);
    assert!(harness.take_stopped_processes().is_empty());
}

#[test]
fn task_of_agent_that_misses_recovery_is_lost_and_stopped() {
    let mut harness = Harness::new();
    let (framework, process) = start_task(&mut harness);
    harness.restart_master();
    harness.advance_time(10 * SECOND);
    assert!(!harness.state.is_recovering());
    harness.subscribe(Some(framework.clone()));
    assert_eq!(reconcile_tasks(&mut harness, &framework, &["task"]), [TaskState::Lost]);

    harness.register_agent().unwrap();
    assert_eq!(harness.take_stopped_processes(), [process]);
}

#[test]
fn command_whose_task_message_was_lost_is_stopped_after_restart() {
    let mut harness = Harness::new();
    let framework = harness.subscribe(None);
    harness.launch_command(&framework);
    let launch = harness.take_only_launch();
    let process = launch.process;
    harness.agent_registry = ProcessRegistry::default();
    harness.agent_registry.record_message(&MasterToAgent::LaunchProcess(Box::new(launch)));

    harness.restart_master();
    harness.register_agent().unwrap();
    assert_eq!(harness.take_stopped_processes(), [process]);
}

#[test]
fn task_of_lost_agent_is_reported_as_lost() {
    let mut harness = Harness::new();
    start_task(&mut harness);
    harness.disconnect_agent();
    let [status] = harness.take_updates().try_into().unwrap();
    assert_eq!((status.state, status.uuid), (TaskState::Lost, None));
}

#[test]
fn only_disconnection_of_current_stream_removes_framework() {
    let mut harness = Harness::new();
    let (framework, process) = start_task(&mut harness);
    let app = harness.state.frameworks[&framework].app.clone();
    let old_stream = harness.state.frameworks[&framework].stream_id().unwrap();
    harness.subscribe(Some(framework.clone()));
    harness.apply(|state| state.handle_framework_disconnect(&framework, old_stream));
    assert_eq!(harness.get_app_state(&app), AppState::Running);

    let stream = harness.state.frameworks[&framework].stream_id().unwrap();
    harness.apply(|state| state.handle_framework_disconnect(&framework, stream));
    assert_eq!(harness.get_app_state(&app), AppState::Failed);
    assert_eq!(harness.take_stopped_processes(), [process]);
}

#[test]
fn restart_does_not_recover_lease_whose_core_was_leased_again() {
    let mut harness = Harness::new();
    let labels = Labels { labels: vec![Label { key: FrameworkInfo::LEASES_LABEL.into(), value: None }] };
    let info = FrameworkInfo { id: Some("framework".into()), labels: Some(labels), ..FrameworkInfo::default() };
    let framework = harness.subscribe_with_info(info.clone());
    let launch_lease = |harness: &mut Harness, id: &str| {
        let offer = harness
            .take_offers()
            .into_iter()
            .find(|offer| Resources::from_mesos(&offer.resources).unwrap().cpu_millis > 0)
            .unwrap();
        let command = CommandInfo::without_shell("program".into(), Vec::new(), []);
        let task = TaskInfo {
            executor: Some(ExecutorInfo::new("executor".into(), command, Resources::new(0, 32))),
            ..TaskInfo::new("core", id.into(), offer.agent_id, Resources::new(1, 0))
        };
        harness.send_call(&framework, Call::launch(offer.id, vec![task])).unwrap();
        harness.advance_time(SECOND);
    };
    launch_lease(&mut harness, "first");
    // The executor has not started, so the master releases the lease without a report from the agent.
    harness.send_call(&framework, Call::kill("first".into())).unwrap();
    launch_lease(&mut harness, "second");

    harness.restart_master();
    harness.register_agent().unwrap();
    assert_eq!(harness.state.describe_agent(&AGENT.into()).used.cpu_millis, 1000);
    harness.subscribe_with_info(info);
    harness.take_updates();
    assert_eq!(reconcile_tasks(&mut harness, &framework, &["first", "second"]), [TaskState::Lost, TaskState::Staging]);
}
