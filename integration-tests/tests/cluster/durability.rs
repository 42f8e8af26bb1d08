//! The master sends no response or command before the write that it depends on has committed.

use crate::harness::*;
use crate::mesos::Framework;
use rustix::process::{Pid, Resource, Rlimit, Signal, prlimit};
use serde_json::{Value, json};
use std::fs;

/// Starts a master whose writes [`set_disk_full`] can fail, and one agent with one core.
fn start_cluster() -> Cluster {
    let mut cluster = Cluster::without_daemons();
    let script = format!("trap '' XFSZ; exec firesteel master --port {}", reserve_port());
    cluster.start_command(cluster.build_command("sh", &["-c", &script]));
    cluster.start_agent();
    cluster
}

/// Makes every file write of the master fail if `is_full`, and succeed again otherwise.
fn set_disk_full(cluster: &Cluster, is_full: bool) {
    let limit = Rlimit { current: is_full.then_some(0), maximum: None };
    prlimit(Pid::from_raw(cluster.daemons[0].id() as i32), Resource::Fsize, limit).unwrap();
}

/// Submits an app that appends `name` to the file `runs`, and holds the core until the file `release` exists.
fn submit_recording_app(cluster: &Cluster, name: &str) -> String {
    let script = format!("echo {name} >> runs; echo; until [ -e release ]; do sleep 0.01; done");
    cluster.submit_detached(&["--cpus", "1", "--retries", "1", "sh", "-c", &script])
}

fn read_runs(cluster: &Cluster) -> Vec<String> {
    let mut names = Vec::from_iter(fs::read_to_string(cluster.get_path("runs")).unwrap().lines().map(String::from));
    names.sort();
    names
}

/// Queues three apps behind a running one, fills the disk, and lets the running one end. Returns all four ids.
fn end_app_on_full_disk(cluster: &Cluster) -> Vec<String> {
    let mut ids = vec![submit_recording_app(cluster, "a")];
    cluster.wait_for_output(&ids[0]);
    ids.extend(["b", "c", "d"].map(|name| submit_recording_app(cluster, name)));
    set_disk_full(cluster, true);
    cluster.write_file("release", "");
    wait_until("the master has received the first app's exit", || {
        (cluster.get_app(&ids[0])["cpus"] == 0.0).then_some(())
    });
    assert_eq!(cluster.get_app(&ids[0])["state"], "running", "an exit should not be listed before it is stored");
    for id in &ids[1..] {
        let app = cluster.get_app(id);
        assert_eq!([&app["state"], &app["attempts"]], [&json!("queued"), &json!(0)]);
        assert_contains_all(app["reason"].as_str().unwrap(), &["space on the master's disk", "state.redb"]);
    }
    assert_eq!(read_runs(cluster), ["a"]);
    ids
}

fn assert_each_ran_once(cluster: &Cluster, ids: &[String]) {
    for id in ids {
        cluster.run_cli(&["wait", id]).expect_success();
        assert_eq!(cluster.get_app(id)["attempts"], 1);
    }
    assert_eq!(read_runs(cluster), ["a", "b", "c", "d"]);
}

#[test]
fn apps_run_once_after_master_is_killed_on_full_disk() {
    let mut cluster = start_cluster();
    let ids = end_app_on_full_disk(&cluster);
    cluster.restart_master();
    assert_each_ran_once(&cluster, &ids);
}

#[test]
fn master_recovers_when_disk_space_returns() {
    let cluster = start_cluster();
    let ids = end_app_on_full_disk(&cluster);
    set_disk_full(&cluster, false);
    assert_each_ran_once(&cluster, &ids);
}

#[test]
fn unstorable_requests_get_507_and_running_jobs_finish() {
    let cluster = start_cluster();
    let killed_app = cluster.submit_detached(&["sh", "-c", "echo $$; exec sleep 1000"]);
    let killed_pid: u32 = cluster.wait_for_output(&killed_app).trim().parse().unwrap();
    let rdd_app = cluster.submit_detached(&[MULTI_HOST_APP, "spread", "1"]);
    cluster.wait_for_output(&rdd_app);
    let token = cluster.get_token();
    let drain_path = format!("/api/agents/{}/drain", cluster.list_ids("agents")[0].as_str().unwrap());

    set_disk_full(&cluster, true);
    assert_eq!(cluster.run_curl(&token, &format!("/api/apps/{killed_app}"), &["-X", "DELETE"]).0, 507);
    assert_eq!(cluster.run_curl(&token, &drain_path, &["-X", "POST"]).0, 507);
    assert_eq!(cluster.list_json("agents")[0]["state"], "healthy");
    cluster.write_file("continue", "");
    wait_until("the job ends", || {
        cluster.run_cli(&["logs", &rdd_app]).expect_success().ends_with("\n1128\n").then_some(())
    });
    assert!(fs::exists(format!("/proc/{killed_pid}")).unwrap(), "the kill command should wait for the commit");

    set_disk_full(&cluster, false);
    wait_for_exit(killed_pid);
    cluster.run_cli(&["wait", &rdd_app]).expect_success();
    wait_until("the kill is stored", || (cluster.get_app(&killed_app)["state"] == "killed").then_some(()));
    let history_file = cluster.get_state_directory().join("activity").join(&rdd_app);
    let has_last_job = || fs::read_to_string(&history_file).is_ok_and(|history| history.contains("reduce_by_key"));
    wait_until("the history is written", || has_last_job().then_some(()));
}

#[tokio::test]
async fn framework_task_starts_only_after_its_agent_is_stored() {
    let cluster = start_cluster();
    let mut framework = Framework::subscribe(&cluster, Value::Null).await;
    let offer = framework.next_offer().await;
    set_disk_full(&cluster, true);
    framework.launch_command(&offer, "t", 1.0, "sleep 100").await;
    assert_contains_all(cluster.list_json("apps")[0]["reason"].as_str().unwrap(), &["space on the master's disk"]);
    assert_eq!(cluster.list_json("tasks")[0]["state"], "TASK_STAGING");
    set_disk_full(&cluster, false);
    assert_eq!(
        [framework.next_task_state().await, framework.next_task_state().await],
        ["TASK_STARTING", "TASK_RUNNING"]
    );
}

#[test]
fn running_job_survives_graceful_master_restart() {
    let mut cluster = Cluster::with_separate_daemons(1);
    cluster.write_file("input", "wait\n");
    let id = cluster.submit_detached(&["sh", "-c", &format!("echo $$; exec {MULTI_HOST_APP} copy input out")]);
    let driver_pid = cluster.wait_for_output(&id).trim().parse().unwrap();
    let get_job = |cluster: &Cluster| {
        cluster.get_json(&format!("/api/apps/{id}/activity"))["jobs"].as_object().unwrap().values().next().cloned()
    };
    wait_until("the app's task runs", || cluster.get_path("waiting").exists().then_some(()));
    wait_until("the app's job is reported", || get_job(&cluster).filter(|job| job["state"] == "running"));

    // The driver would otherwise report its job again, and hide what the master has stored.
    send_signal(driver_pid, Signal::STOP);
    send_signal(cluster.daemons[0].id(), Signal::TERM);
    wait_for_child(&mut cluster.daemons[0]);
    cluster.restart_master();
    let job = get_job(&cluster).unwrap();
    assert_eq!([&job["state"], &job["ended_at"]], [&json!("running"), &Value::Null]);
    send_signal(driver_pid, Signal::CONT);
    cluster.write_file("continue", "");
    cluster.run_cli(&["wait", &id]).expect_success();
    assert_eq!(get_job(&cluster).unwrap()["state"], "succeeded");
}
