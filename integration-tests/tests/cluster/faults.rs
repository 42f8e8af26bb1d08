//! Recovery from killed processes, and errors from panicking closures.

use crate::harness::*;
use rustix::process::Signal;
use serde_json::{Value, json};

/// Waits until the `lineage` app `id` has cached its RDD on two executors. Then calls `kill`, which kills one of the
/// executors and returns it, and asserts that only that executor's partitions are recomputed.
fn assert_only_lost_partitions_are_recomputed(cluster: &Cluster, id: &str, kill: impl FnOnce(&[Value]) -> Value) {
    cluster.wait_for_output(id);
    let killed_executor = kill(&cluster.list_json("executors"));
    wait_for_exit(killed_executor["pid"].as_u64().unwrap() as u32);
    cluster.write_file("killed", "");

    let output = parse_json_lines(&cluster.run_cli(&["logs", "-f", id]).expect_success());
    assert_eq!(cluster.get_app(id)["state"], "succeeded");
    let [before, after] = [0, 1].map(|line| output[line].as_array().unwrap());
    assert!(before.contains(&killed_executor["pid"]) && before.iter().any(|pid| *pid != killed_executor["pid"]));
    for (before, after) in before.iter().zip(after) {
        assert_eq!(before != after, *before == killed_executor["pid"], "{output:?}");
    }
}

#[test]
fn executor_kill_recomputes_only_its_partitions() {
    let cluster = Cluster::with_agents(2);
    assert_only_lost_partitions_are_recomputed(
        &cluster,
        &cluster.submit_detached(&[TEST_APP, "lineage"]),
        |executors| {
            send_signal(executors[0]["pid"].as_u64().unwrap() as u32, Signal::KILL);
            executors[0].clone()
        },
    );
}

#[test]
fn agent_kill_terminates_its_executor_and_app_continues() {
    let mut cluster = Cluster::with_agents(1);
    let surviving_agent_id = cluster.list_json("agents")[0]["id"].clone();
    let id = cluster.submit_detached(&[TEST_APP, "lineage"]);
    cluster.start_daemon(&["agent", "--cpus", "1", "--mem", "1g"]);
    assert_only_lost_partitions_are_recomputed(&cluster, &id, |executors| {
        send_signal(cluster.daemons[1].id(), Signal::KILL);
        executors.iter().find(|executor| executor["agent"] != surviving_agent_id).unwrap().clone()
    });
    assert_eq!(cluster.list_json("agents").len(), 1);
}

#[test]
fn executor_abort_between_shuffles_preserves_result() {
    let cluster = Cluster::with_agents(2);
    let output = parse_json_lines(&cluster.run_cli(&["submit", TEST_APP, "abort-mid-shuffle"]).expect_success());
    assert!(cluster.get_path("aborted").exists());
    assert_eq!(output[0], json!([0, 1].map(|parity| (0..8000_u64).filter(|n| n % 2 == parity).sum::<u64>() * 3)));
    assert!(output[1].as_u64().unwrap() > 0, "the executors should have fetched blocks from each other");
}

#[test]
fn panic_fails_job_with_location_and_executor_survives() {
    let output = Cluster::with_agents(1).run_cli(&["submit", TEST_APP, "panic"]);
    assert_eq!(output.stdout, "true\n");
    let line = include_str!("../../programs/test_app.rs")
        .lines()
        .position(|line| line.contains("record 2 is invalid"))
        .unwrap()
        + 1;
    let location = format!("programs/test_app.rs:{line}");
    let expected = [
        "stage 1 (filter at ",
        &format!("{location}), partition 2: panicked at "),
        "record 2 is invalid (tried 4 times)",
    ];
    assert_contains_all(&output.expect_error_line(), &expected);
}

#[test]
fn repeated_executor_loss_fails_job_with_cause() {
    let cluster = Cluster::with_agents(1);
    assert_contains_all(
        &cluster.run_cli(&["submit", TEST_APP, "abort"]).expect_error_line(),
        &["partition 0: lost 8 times", "SIGABRT"],
    );
    assert_contains_all(
        &cluster.run_cli(&["submit", TEST_APP, "fail-at-start"]).expect_error_line(),
        &["executors cannot find their settings"],
    );
    cluster.wait_for_idle_agents();
}

#[test]
fn driver_kill_releases_all_resources() {
    let cluster = Cluster::with_agents(2);
    let id = cluster.submit_detached(&["sh", "-c", "echo $$; exec firesteel example sleep 2 100000"]);
    let driver = cluster.wait_for_output(&id).trim().parse().unwrap();
    wait_until("the app holds both cores", || (cluster.get_app(&id)["cpus"] == 2.0).then_some(()));
    send_signal(driver, Signal::KILL);
    assert_contains_all(&cluster.run_cli(&["wait", &id]).expect_error_line(), &["failed", "SIGKILL"]);
    cluster.wait_for_idle_agents();
}

#[test]
fn suspended_executor_is_removed_and_blocks_are_recomputed() {
    let cluster = Cluster::with_agents(2);
    let id = cluster.submit_detached(&["--conf", "executor_heartbeat_timeout=4s", TEST_APP, "lineage"]);
    assert_only_lost_partitions_are_recomputed(&cluster, &id, |executors| {
        send_signal(executors[0]["pid"].as_u64().unwrap() as u32, Signal::STOP);
        // The second job starts now, so the healthy executor tries to fetch blocks from the suspended one.
        cluster.write_file("killed", "");
        executors[0].clone()
    });
    cluster.wait_for_idle_agents();
}

#[test]
fn executor_abort_during_save_leaves_only_complete_output() {
    let cluster = Cluster::with_agents(1);
    cluster.run_cli(&["submit", TEST_APP, "abort-mid-save"]).expect_success();
    let listing = run_to_completion(
        &mut cluster.build_command("sh", &["-c", "ls -A . out; cat out/part-* | cksum; seq 0 199999 | cksum"]),
    )
    .expect_success();
    let lines = Vec::from_iter(listing.lines());
    assert_eq!(lines[..8], [".:", "aborted", "out", "", "out:", "_SUCCESS", "part-00000", "part-00001"]);
    assert_eq!(lines[8], lines[9]);
}

#[test]
fn stack_overflow_fails_only_its_own_job() {
    let mut cluster = Cluster::without_daemons();
    cluster.start_daemon(&["up", "--port", "0", "--cpus", "2", "--mem", "2g"]);
    let output = cluster.run_cli(&["submit", TEST_APP, "overflow"]);
    assert_eq!((output.code, &*output.stdout), (Some(1), "1\n"));
    assert_contains_all(&output.stderr, &["lost 8 times", "has overflowed its stack\n"]);
}

#[test]
fn undecodable_task_fails_job_with_cause() {
    let error = Cluster::with_agents(1).run_cli(&["submit", TEST_APP, "undecodable"]).expect_error_line();
    assert_contains_all(&error, &["failed the serialization round trip", "missing field `read`"]);
}
