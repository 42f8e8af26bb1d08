//! Master restarts, suspended and resumed daemons, and driver retries.

use crate::harness::*;
use rustix::process::Signal;
use serde_json::json;
use std::{fs, thread};

/// A script that prints numbered lines until the file `stop` exists, and then writes the last number to `last`.
const COUNTER_SCRIPT: &str = "i=0; until [ -e stop ]; do i=$((i+1)); echo $i; sleep 0.01; done; echo $i > last";

#[test]
fn apps_and_submit_output_survive_master_restart() {
    let mut cluster = Cluster::with_separate_daemons(2);
    let ended = cluster.submit_detached(&["sh", "-c", "echo before; exit 3"]);
    assert_eq!(cluster.run_cli(&["wait", &ended]).code, Some(3));
    let cached = cluster.submit_detached(&[TEST_APP, "lineage"]);
    cluster.wait_for_output(&cached);
    let mut submit =
        cluster.build_command("firesteel", &["submit", "--name", "counter", "--cpus", "1", "sh", "-c", COUNTER_SCRIPT]);
    let submit = thread::spawn(move || run_to_completion(&mut submit));
    let counter = wait_until("the counter app is listed", || {
        cluster.list_json("apps").into_iter().find(|app| app["name"] == "counter")
    });
    cluster.wait_for_output(counter["id"].as_str().unwrap());
    let holder = cluster.submit_detached(&["--cpus", "1", "sh", "-c", "echo; until [ -e stop ]; do sleep 0.01; done"]);
    cluster.wait_for_output(&holder);
    let queued = cluster.submit_detached(&["--cpus", "1", "sh", "-c", "echo once >> runs"]);
    let agents = cluster.list_ids("agents");

    cluster.restart_master();
    wait_until("the same agents reregister", || (cluster.list_ids("agents") == agents).then_some(()));
    cluster.wait_for_cores(&[(&holder, 1.0)]);
    assert_eq!(cluster.get_app(&queued)["state"], "queued", "the cores of running apps should still be allocated");
    assert_eq!(
        (cluster.get_app(&ended)["exit_code"].clone(), cluster.run_cli(&["logs", &ended]).expect_success()),
        (json!(3), "before\n".into())
    );

    cluster.write_file("stop", "");
    let output = submit.join().unwrap().expect_success();
    let last_number: u32 = fs::read_to_string(cluster.get_path("last")).unwrap().trim().parse().unwrap();
    assert_eq!(output, String::from_iter((1..=last_number).map(|n| format!("{n}\n"))));
    cluster.run_cli(&["wait", &queued]).expect_success();
    assert_eq!(fs::read_to_string(cluster.get_path("runs")).unwrap(), "once\n");
    cluster.write_file("killed", "");
    let output = parse_json_lines(&cluster.run_cli(&["logs", "-f", &cached]).expect_success());
    assert_eq!(output[0], output[1], "the executors should have kept their cache");
    cluster.wait_for_idle_agents();
}

#[test]
fn unsubmitted_app_keeps_executors_across_graceful_restart() {
    let mut cluster = Cluster::with_separate_daemons(2);
    let mut command = cluster.build_command(TEST_APP, &["lineage"]);
    command.env("FIRESTEEL_MASTER", cluster.read_address());
    let app = thread::spawn(move || run_to_completion(&mut command));
    wait_until("both executors run", || (cluster.list_json("executors").len() == 2).then_some(()));

    send_signal(cluster.daemons[0].id(), Signal::TERM);
    wait_for_child(&mut cluster.daemons[0]);
    cluster.restart_master();
    let is_subscribed =
        || cluster.run_curl(&cluster.get_token(), "/state", &[]).1.contains(r#""active":true,"completed_tasks""#);
    wait_until("the driver subscribes again", || is_subscribed().then_some(()));
    cluster.write_file("killed", "");
    let output = parse_json_lines(&app.join().unwrap().expect_success());
    assert_eq!(output[0], output[1]);
    assert_eq!(Vec::from_iter(cluster.list_json("apps").iter().map(|app| app["state"].clone())), ["succeeded"]);
}

#[test]
fn exit_code_survives_master_outage() {
    let mut cluster = Cluster::with_separate_daemons(1);
    let id = cluster.submit_detached(&["sh", "-c", "echo $$; until [ -e stop ]; do sleep 0.01; done; exit 7"]);
    let pid = cluster.wait_for_output(&id).trim().parse().unwrap();
    cluster.kill_daemon(0);
    cluster.write_file("stop", "");
    wait_for_exit(pid);
    cluster.restart_master();
    assert_eq!(cluster.run_cli(&["wait", &id]).code, Some(7));
}

#[test]
fn framework_recovers_tasks_after_master_restart() {
    let mut cluster = Cluster::with_separate_daemons(1);
    let id = cluster.submit_detached(&["firesteel", "example", "sleep", "1", "100000"]);
    let get_running_tasks = |cluster: &Cluster| {
        Some(cluster.list_json("tasks")).filter(|tasks| tasks.len() == 1 && tasks[0]["state"] == "TASK_RUNNING")
    };
    let initial_tasks = wait_until("the app's lease runs", || get_running_tasks(&cluster));
    // The master stores a framework shortly after it subscribes. Submitting another app forces that write.
    cluster.run_cli(&["submit", "true"]).expect_success();

    cluster.restart_master();
    assert_eq!(wait_until("the app's lease is listed again", || get_running_tasks(&cluster)), initial_tasks);
    assert_eq!(cluster.run_cli(&["submit", "firesteel", "example", "sleep", "1", "0"]).expect_success(), "tasks\t1\n");
    cluster.run_cli(&["kill", &id]).expect_success();
    cluster.wait_for_idle_agents();
}

#[test]
fn history_and_logs_survive_cluster_restart_and_driver_is_retried() {
    let mut cluster = Cluster::with_agents(1);
    cluster.add_tenant(&["research"]);
    let ended = cluster.submit_detached(&["--tenant", "research", "echo", "kept"]);
    cluster.run_cli(&["wait", &ended]).expect_success();
    let script = "echo started; [ -e second ] || sleep 1000";
    let (lost, retried) = (
        cluster.submit_detached(&["sh", "-c", script]),
        cluster.submit_detached(&["--retries", "1", "sh", "-c", script]),
    );
    [&lost, &retried].iter().for_each(|id| drop(cluster.wait_for_output(id)));

    cluster.kill_daemon(0);
    cluster.write_file("second", "");
    cluster.start_daemon(&["up", "--port", "0"]);
    assert_eq!(cluster.run_cli(&["logs", &ended]).expect_success(), "kept\n");
    assert_contains_all(&cluster.run_cli(&["wait", &lost]).expect_error_line(), &["failed", "lost with agent"]);
    assert_eq!(cluster.run_cli(&["logs", "-f", &retried]).expect_success(), "started\nstarted\n");
    assert_eq!(cluster.get_app(&retried)["state"], "succeeded");
}

#[test]
fn failed_driver_is_retried_up_to_limit() {
    let cluster = Cluster::with_agents(1);
    let script = "echo try; echo >> tries; [ $(wc -l < tries) = 3 ] || kill -9 $$";
    let output = cluster.run_cli(&["submit", "--retries", "5", "sh", "-c", script]);
    assert_contains_all(&output.stderr, &["attempt 2", "attempt 3"]);
    assert_eq!(output.expect_success(), "try\n".repeat(3));

    let output = cluster.run_cli(&["submit", "--retries", "1", "sh", "-c", "echo try; exit 4"]);
    assert_eq!((output.code, output.stdout), (Some(4), "try\n".repeat(2)));
    let killed = cluster.submit_detached(&["--retries", "5", "sh", "-c", "echo; sleep 1000"]);
    cluster.wait_for_output(&killed);
    cluster.run_cli(&["kill", &killed]).expect_success();
    assert_eq!(cluster.get_app(&killed)["attempts"], 1);
}

#[test]
fn suspended_master_keeps_agents_and_suspended_agent_reregisters() {
    let cluster = Cluster::with_separate_daemons(2);
    let id = cluster.submit_detached(&[TEST_APP, "lineage"]);
    cluster.wait_for_output(&id);
    let (agents, executors) = (cluster.list_ids("agents"), cluster.list_ids("executors"));
    send_signal(cluster.daemons[0].id(), Signal::STOP);
    thread::sleep(std::time::Duration::from_secs(9));
    send_signal(cluster.daemons[0].id(), Signal::CONT);
    assert_eq!((cluster.list_ids("agents"), cluster.list_ids("executors")), (agents.clone(), executors));

    // The driver runs on one of the two agents, and must survive the suspension of either.
    for agent in [1, 2] {
        send_signal(cluster.daemons[agent].id(), Signal::STOP);
        wait_until("the agent is lost", || (cluster.list_json("agents").len() == 1).then_some(()));
        send_signal(cluster.daemons[agent].id(), Signal::CONT);
        wait_until("the agent has reregistered", || (cluster.list_ids("agents") == agents).then_some(()));
    }
    cluster.write_file("killed", "");
    cluster.run_cli(&["wait", &id]).expect_success();
    cluster.wait_for_idle_agents();
}
