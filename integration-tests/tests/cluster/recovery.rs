//! Rollbacks, side effects, cancellation and task errors, on real executors.

use crate::harness::*;
use std::{fs, thread, time::Duration};

#[test]
fn lost_shuffle_of_unordered_records_is_rolled_back() {
    let cluster = Cluster::with_agents(2);
    assert_eq!(cluster.run_cli(&["submit", TEST_APP, "unordered-shuffle"]).expect_success(), "true\n");
    assert!(cluster.get_path("aborted").exists());
}

#[test]
fn lost_random_cache_is_not_joined_with_its_old_version() {
    let cluster = Cluster::with_agents(2);
    assert_eq!(cluster.run_cli(&["submit", TEST_APP, "random-cache"]).expect_success(), "800\n");
    assert!(cluster.get_path("aborted").exists());
}

#[test]
fn executor_retries_its_first_input() {
    let cluster = Cluster::with_agents(1);
    fs::create_dir(cluster.get_path("input")).unwrap();
    fs::write(cluster.get_path("input/lines"), "line\n".repeat(1000)).unwrap();
    assert_eq!(cluster.run_cli(&["submit", TEST_APP, "renamed-input"]).expect_success(), "1000\n");
}

#[test]
fn children_of_a_task_do_not_inherit_the_executor_variables() {
    let output = Cluster::with_agents(1).run_cli(&["submit", TEST_APP, "child-environment"]).expect_success();
    assert_eq!(output.matches("MESOS_SANDBOX=").count(), 2, "{output}");
    for name in ["FIRESTEEL_DRIVER=", "SECRET=", "TOKEN="] {
        assert!(!output.contains(name), "a child process inherited {name}");
    }
}

#[test]
#[ignore = "needs root, and `.ci/services install`"]
fn large_result_over_slow_link_keeps_executor_alive() {
    let mut host = Cluster::without_daemons().on_host("slow");
    host.start_daemon(&["up", "--port", "0", "--cpus", "1", "--mem", "2g"]);
    // This uploads the program while the link is still fast.
    host.run_cli(&["submit", TEST_APP]).expect_success();
    let throttle = "ip link set lo mtu 1500 && tc qdisc add dev lo root tbf rate 10mbit burst 32k latency 100ms";
    run_to_completion(&mut host.build_command("sh", &["-c", throttle])).expect_success();
    assert_eq!(host.run_cli(&["submit", TEST_APP, "large-result"]).expect_success(), format!("{} true\n", 15 << 20));
}

#[test]
fn threads_of_cancelled_closures_are_bounded() {
    let mut cluster = Cluster::without_daemons();
    cluster.start_daemon(&["up", "--port", "0", "--cpus", "4", "--mem", "2g"]);
    let output = parse_json_lines(&cluster.run_cli(&["submit", TEST_APP, "stuck-closures"]).expect_success());
    // The app cancels 48 tasks. Besides its running tasks, an executor may have 16 stuck threads plus one per core.
    assert!((5..=28).contains(&output[0].as_u64().unwrap()), "{output:?}");
    assert_eq!(output[1], 9);
}

#[test]
fn foreach_on_a_draining_agent_visits_each_record_once() {
    let cluster = Cluster::with_separate_daemons(2);
    let id = cluster.submit_detached(&[TEST_APP, "slow-foreach"]);
    let count_rows = || fs::read_to_string(cluster.get_path("rows")).map_or(0, |rows| rows.lines().count());
    wait_until("both tasks are halfway", || (count_rows() == 100).then_some(()));

    let driver_agent = cluster.get_app(&id)["agent"].clone();
    let other_agent = cluster.list_ids("agents").into_iter().find(|agent| *agent != driver_agent).unwrap();
    thread::scope(|scope| {
        let drain = scope.spawn(|| cluster.run_cli(&["drain", other_agent.as_str().unwrap()]).expect_success());
        let is_draining = || cluster.list_json("agents").iter().any(|agent| agent["state"] == "draining");
        wait_until("the agent is draining", || is_draining().then_some(()));
        // A driver that did not wait for the task would shut down the executor during this delay.
        thread::sleep(Duration::from_millis(1500));
        cluster.write_file("continue", "");
        drain.join().unwrap();
    });
    cluster.run_cli(&["wait", &id]).expect_success();
    assert_eq!(count_rows(), 200);
}

#[test]
fn backtrace_of_a_task_reaches_the_user() {
    let mut cluster = Cluster::with_agents(1);
    cluster.write_file("lines", "1\n2\nthree\n");
    let without_backtrace = cluster.run_cli(&["submit", TEST_APP, "bad-line"]).stderr;
    assert_contains_all(&without_backtrace, &["invalid digit", "while processing lines 3 to 3 of", "/lines"]);
    assert!(!without_backtrace.contains("backtrace"), "{without_backtrace}");

    cluster.variables.push(("RUST_BACKTRACE", "1".into()));
    for (scenario, frame) in [("bad-line", "test_app::recovery::run_scenario"), ("panic", "test_app::panic")] {
        assert_contains_all(&cluster.run_cli(&["submit", TEST_APP, scenario]).stderr, &["stack backtrace:", frame]);
    }
}
