//! The engine's configuration, from `submit --conf`, the environment and the HTTP API.

use crate::harness::*;
use serde_json::{Value, json};

#[test]
fn conf_option_overrides_the_environment() {
    let mut cluster = Cluster::with_agents(1);
    cluster.variables.push(("FIRESTEEL_CONF_MAX_TASK_FAILURES", "2".into()));
    assert_contains_all(&cluster.run_cli(&["submit", TEST_APP, "panic"]).expect_error_line(), &["tried 2 times"]);
    let output = cluster.run_cli(&["submit", "--conf", "max_task_failures=3", TEST_APP, "panic"]);
    assert_contains_all(&output.expect_error_line(), &["tried 3 times"]);
}

#[test]
fn invalid_settings_are_rejected_before_the_app_starts() {
    let mut cluster = Cluster::with_agents(1);
    for (setting, expected) in [
        ("retries=1", ["\"retries\"", "max_task_failures"]),
        ("speculation=sometimes", ["speculation is \"sometimes\"", "true or false"]),
        ("speculation", ["\"speculation\"", "KEY=VALUE"]),
    ] {
        let output = cluster.run_cli(&["submit", "--conf", setting, "true"]);
        assert_ne!(output.code, Some(0));
        assert_contains_all(&output.stderr, &expected);
    }
    cluster.variables.push(("FIRESTEEL_CONF_SPECULATION", "sometimes".into()));
    let expected = ["FIRESTEEL_CONF_SPECULATION", "sometimes", "true or false"];
    assert_contains_all(&cluster.run_cli(&["submit", "true"]).expect_error_line(), &expected);
    assert_contains_all(&run_to_completion(&mut cluster.build_command(TEST_APP, &[])).expect_error_line(), &expected);
    assert!(cluster.list_json("apps").is_empty());
}

#[test]
fn http_api_takes_settings_in_json_and_in_forms() {
    let cluster = Cluster::with_agents(1);
    let token = cluster.get_token();
    let submit_both_ways = |key: &str| {
        let body = json!({"command": ["env"], "conf": {key: "3s"}}).to_string();
        let json_response = cluster.run_curl(&token, "/api/apps", &["--json", &body]);
        [json_response, cluster.run_curl(&token, "/api/apps", &["-F", "program=env", "-F", &format!("conf={key}=3s")])]
    };
    for (status, body) in submit_both_ways("locality_wait") {
        assert_eq!(status, 201, "{body}");
        let app: Value = serde_json::from_str(&body).unwrap();
        let environment = cluster.run_cli(&["logs", "-f", app["id"].as_str().unwrap()]).expect_success();
        assert_contains_all(&environment, &["FIRESTEEL_CONF_LOCALITY_WAIT=3s\n"]);
    }
    for (status, body) in submit_both_ways("delay") {
        assert_eq!(status, 400, "{body}");
        assert_contains_all(&body, &["delay", "locality_wait"]);
    }
}

#[test]
fn log_level_selects_the_events_of_driver_and_executors() {
    let cluster = Cluster::with_agents(1);
    let read_logs = |log_level: &str| {
        let id = cluster.submit_detached(&["--conf", &format!("log_level={log_level}"), TEST_APP, "panic"]);
        let driver_log = cluster.run_cli(&["logs", "-f", &id]).stderr;
        (id, driver_log)
    };
    assert!(!read_logs("off").1.contains("stage_id"));
    let (_, warnings) = read_logs("warn");
    assert_contains_all(&warnings, &["task failed stage_id=1 task_id=", "job failed job_id=2"]);
    assert!(!warnings.contains("job submitted"), "{warnings}");

    let (id, driver_log) = read_logs("debug");
    assert_contains_all(&driver_log, &["job submitted job_id=1", "task launched stage_id=0 task_id=0 executor_id=1"]);
    wait_until("the executor's log has its events", || {
        cluster.run_cli(&["logs", "--executor", "1", &id]).stderr.contains("task started").then_some(())
    });
}
