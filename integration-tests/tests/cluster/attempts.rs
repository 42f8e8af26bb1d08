//! Apps with several attempts: each has its own logs, and an attempt that was replaced has no further effect.

use crate::harness::*;
use crate::proxy::Proxy;
use rustix::process::Signal;
use std::fs;

/// Submits `args` on the first agent, and then starts a second agent. Returns the app's id and the pid that it prints.
fn start_driver(cluster: &mut Cluster, args: &[&str]) -> (String, u32) {
    let id = cluster.submit_detached(args);
    let pid = cluster.wait_for_output(&id).trim().parse().unwrap();
    cluster.start_agent();
    (id, pid)
}

fn is_suspended(pid: u32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).unwrap().contains(") T ")
}

fn wait_for_second_attempt(cluster: &Cluster, id: &str) {
    wait_until("the driver is replaced", || (cluster.get_app(id)["attempts"] == 2).then_some(()));
}

#[test]
fn replaced_rdd_driver_exits_while_agent_is_suspended() {
    let mut cluster = Cluster::with_separate_daemons(1);
    let (id, pid) = start_driver(&mut cluster, &["--retries", "1", MULTI_HOST_APP, "late-save", "out"]);
    send_signal(cluster.daemons[1].id(), Signal::STOP);
    send_signal(pid, Signal::STOP);
    wait_for_second_attempt(&cluster, &id);
    send_signal(pid, Signal::CONT);
    wait_for_exit(pid);

    cluster.write_file("continue", "");
    cluster.run_cli(&["wait", &id]).expect_success();
    // The first attempt's output waits in its pipe until the agent runs again.
    send_signal(cluster.daemons[1].id(), Signal::CONT);
    wait_until("the first attempt's exit reason is logged", || {
        cluster.run_cli(&["logs", &id]).stderr.find("the master has replaced this driver")
    });
}

#[test]
fn lost_driver_commits_no_output_and_is_not_listed_as_waiting() {
    let mut cluster = Cluster::with_separate_daemons(1);
    let (id, pid) = start_driver(&mut cluster, &[MULTI_HOST_APP, "late-local-save", "out"]);
    let token = cluster.get_token();
    send_signal(cluster.daemons[1].id(), Signal::STOP);
    wait_until("the app has failed", || {
        assert_contains_all(&cluster.run_curl(&token, "/", &[]).1, &["0 waiting"]);
        (cluster.get_app(&id)["state"] == "failed").then_some(())
    });
    cluster.write_file("continue", "");
    wait_for_exit(pid);
    assert_eq!(
        Vec::from_iter(fs::read_dir(cluster.get_path("")).unwrap().map(|entry| entry.unwrap().file_name())),
        ["continue"]
    );
}

#[test]
fn command_is_suspended_before_its_retry_starts() {
    let mut cluster = Cluster::with_separate_daemons(1);
    let script = "echo $$; until [ -e continue ]; do sleep 0.01; done; echo finished >> results";
    let (id, pid) = start_driver(&mut cluster, &["--retries", "1", "sh", "-c", script]);
    send_signal(cluster.daemons[1].id(), Signal::STOP);
    wait_for_second_attempt(&cluster, &id);
    cluster.write_file("continue", "");
    cluster.run_cli(&["wait", &id]).expect_success();
    send_signal(cluster.daemons[1].id(), Signal::CONT);
    wait_for_exit(pid);
    assert_eq!(fs::read_to_string(cluster.get_path("results")).unwrap(), "finished\n");
}

#[test]
fn unreplaced_command_resumes_and_survives_master_outage() {
    let mut cluster = Cluster::with_separate_daemons(1);
    let script = "echo $$; until [ -e continue ]; do sleep 0.01; done; echo > resumed; sleep 9; echo > finished";
    let id = cluster.submit_detached(&["--retries", "1", "sh", "-c", &format!("({script}) & wait")]);
    let pid = cluster.wait_for_output(&id).trim().parse().unwrap();
    send_signal(cluster.daemons[0].id(), Signal::STOP);
    wait_until("the lease expires", || is_suspended(pid).then_some(()));
    send_signal(cluster.daemons[0].id(), Signal::CONT);
    cluster.write_file("continue", "");
    wait_until("the command resumes", || cluster.get_path("resumed").exists().then_some(()));

    cluster.kill_daemon(0);
    wait_until("the command outlasts its lease", || cluster.get_path("finished").exists().then_some(()));
    cluster.restart_master();
    cluster.run_cli(&["wait", &id]).expect_success();
    assert_eq!(cluster.get_app(&id)["attempts"], 1);
}

#[test]
fn job_is_listed_as_running_after_driver_reconnects() {
    let cluster = Cluster::with_agents(1);
    let proxy = Proxy::start(cluster.read_address());
    cluster.write_file("input", "wait\n");
    let id = cluster.submit_detached(&[
        "env",
        &format!("FIRESTEEL_MASTER={}", proxy.address),
        MULTI_HOST_APP,
        "copy",
        "input",
        "out",
    ]);
    let is_job_running = || {
        let activity = cluster.get_json(&format!("/api/apps/{id}/activity"));
        activity["jobs"].as_object().unwrap().values().any(|job| job["state"] == "running")
    };
    wait_until("the app's task runs", || (cluster.get_path("waiting").exists() && is_job_running()).then_some(()));
    let first_executors = cluster.list_ids("executors");
    proxy.close_connections();
    wait_until("the app's executor is stopped", || (cluster.list_ids("executors") != first_executors).then_some(()));
    wait_until("the job is listed as running", || is_job_running().then_some(()));
}

#[test]
fn executor_logs_are_separate_per_attempt_and_driver() {
    let cluster = Cluster::with_agents(1);
    let script = format!(
        "echo >> attempts; for run in a b; do {MULTI_HOST_APP} print $(wc -l < attempts)$run; done; [ $(wc -l < attempts) = 2 ]"
    );
    let id = cluster.submit_detached(&["--retries", "1", "sh", "-c", &script]);
    cluster.run_cli(&["wait", &id]).expect_success();
    let read_body = |path: String| cluster.run_curl(&cluster.get_token(), &path, &[]).1;
    for (query, expected) in [
        ("executor=1&attempt=1", "closure 1b\n"),
        ("executor=1/1&attempt=1", "closure 1a\n"),
        ("executor=1&attempt=2", "closure 2b\n"),
        ("executor=1", "closure 2b\n"),
    ] {
        assert_eq!(read_body(format!("/api/apps/{id}/stdout?{query}")), expected, "{query}");
    }
    assert_contains_all(
        &read_body(format!("/apps/{id}?tab=logs&attempt=1&executor=1")),
        &["closure 1b", "Executor 1/1"],
    );
    assert_eq!(cluster.run_cli(&["logs", "--executor", "1", &id]).expect_success(), "closure 1b\nclosure 2b\n");
}
