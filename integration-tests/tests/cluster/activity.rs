//! The jobs, stages and tasks that drivers report, as the API and the metrics show them.

use crate::harness::*;
use serde_json::Value;
use std::collections::BTreeSet;

fn get_metric(cluster: &Cluster, name: &str) -> f64 {
    let (_, metrics) = cluster.run_curl(&cluster.get_token(), "/metrics", &[]);
    let line = metrics.lines().find_map(|line| line.strip_prefix(&format!("firesteel_{name} ")));
    line.unwrap_or_else(|| panic!("no {name} in {metrics}")).parse().unwrap()
}

fn get_values(map: &Value) -> impl Iterator<Item = &Value> {
    map.as_object().unwrap().values()
}

#[test]
fn history_survives_master_restarts() {
    let mut cluster = Cluster::with_separate_daemons(2);
    let id = cluster.start_sample_app("n");
    let format_admin_metric = |name: &str| format!(r#"{name}{{tenant="admin"}}"#);
    assert_eq!(get_metric(&cluster, &format_admin_metric("cache_partitions")), 8.0);
    assert_eq!(get_metric(&cluster, &format_admin_metric("rdd_tasks_failed_total")), 1.0);
    assert_eq!(get_metric(&cluster, &format_admin_metric("tenant_fair_share")), 1.0);
    for name in [
        &format_admin_metric("cache_bytes"),
        &format_admin_metric("shuffle_written_bytes_total"),
        r#"offers_total{state="accepted"}"#,
    ] {
        assert!(get_metric(&cluster, name) > 0.0, "{name}");
    }

    cluster.restart_master();
    assert_eq!(get_metric(&cluster, &format_admin_metric("cache_partitions")), 8.0);
    cluster.write_file("stop", "");
    assert_eq!(cluster.run_cli(&["wait", &id]).code, Some(1));
    let path = format!("/api/apps/{id}/activity");
    let activity = cluster.get_json(&path);
    let states = Vec::from_iter(get_values(&activity["jobs"]).map(|job| job["state"].as_str().unwrap()));
    assert_eq!(
        (&states[..], &activity["totals"]["succeeded_tasks"]),
        (&["succeeded", "succeeded", "failed"][..], &40.into())
    );
    // On a loaded machine the straggler may get a speculative attempt, and both attempts may succeed.
    let succeeded = get_values(&activity["tasks"]).filter(|task| task["state"] == "succeeded");
    assert_eq!(
        BTreeSet::from_iter(succeeded.map(|task| [&task["stage"], &task["partition"]].map(Value::as_u64))).len(),
        40
    );
    assert_contains_all(activity["stages"]["1"]["steps"][1]["line"].as_str().unwrap(), &["test_app.rs:"]);

    cluster.restart_master();
    assert_eq!(cluster.get_json(&path), activity);
    assert_contains_all(
        cluster.get_json(&format!("/api/apps/{id}"))["cause"].as_str().unwrap(),
        &["try_map at", "a permanent fault"],
    );
}

#[test]
fn preempted_task_is_parked_and_killed_task_is_cancelled() {
    let cluster = Cluster::with_agents(2);
    let id = cluster.submit_detached(&["test-app", "long-tasks"]);
    let wait_for_task_states = |expected: [&str; 2]| {
        wait_until(&format!("the app's tasks are {expected:?}"), || {
            let activity = cluster.get_json(&format!("/api/apps/{id}/activity"));
            let states = Vec::from_iter(get_values(&activity["live_tasks"]).map(|task| task["state"].clone()));
            (states.len() == 2 && expected.iter().all(|state| states.contains(&(*state).into()))).then_some(())
        });
    };
    wait_for_task_states(["running", "running"]);
    cluster.submit_detached(&["--cpus", "1", "sleep", "100"]);
    wait_for_task_states(["running", "parked"]);
    assert!(get_metric(&cluster, "inverse_offers_total") > 0.0);

    cluster.run_cli(&["kill", &id]).expect_success();
    let activity = cluster.get_json(&format!("/api/apps/{id}/activity"));
    let records = ["jobs", "stages", "tasks"].into_iter().flat_map(|kind| get_values(&activity[kind]));
    assert!(records.map(|record| &record["state"]).all(|state| state == "cancelled"), "{activity}");
}

#[test]
fn spilled_bytes_are_counted() {
    let cluster = Cluster::with_agents(1);
    let id = cluster.submit_detached(&["--mem", "128m", "test-app", "sort-and-join", "96"]);
    cluster.run_cli(&["wait", &id]).expect_success();
    assert!(cluster.get_json(&format!("/api/apps/{id}/activity"))["totals"]["spilled_bytes"].as_u64() > Some(32 << 20));
}

#[test]
fn other_tenant_sees_usage_but_no_arguments_errors_or_logs() {
    let cluster = Cluster::with_agents(1);
    let guest_token = cluster.add_tenant(&["guest"]);
    let id = cluster.start_sample_app("visible-name");
    let tab_paths = ["", "jobs", "stages", "tasks", "leases", "logs"].map(|tab| format!("/apps/{id}?tab={tab}"));
    let other_paths = ["/", "/apps", "/tasks", "/api/apps", &format!("/api/apps/{id}")].map(String::from);
    let assert_no_secrets = || {
        for path in tab_paths.iter().chain(&other_paths) {
            let (status, text) = cluster.run_curl(&guest_token, path, &[]);
            assert!(status == 200 && text.contains("visible-name"), "{path}: {status}");
            let secrets = ["an argument", "transient fault", "permanent fault", "line 0", "test_app.rs", "Kill this"];
            assert_eq!(secrets.into_iter().find(|secret| text.contains(secret)), None, "{path}");
        }
        assert_eq!(cluster.run_curl(&guest_token, &format!("/api/apps/{id}/activity"), &[]).0, 403);
    };
    assert_no_secrets();
    assert_eq!(cluster.run_curl(&guest_token, &format!("/apps/{id}/kill"), &["-X", "POST"]).0, 403);
    let framework = cluster.get_json("/state")["frameworks"][0]["id"].clone();
    let forged = serde_json::json!({"driver": "d", "framework": framework, "activity": cluster.get_json(&format!("/api/apps/{id}/activity"))});
    let post_activity = |token: &str| cluster.run_curl(token, "/api/activity", &["-d", &forged.to_string()]).0;
    assert_eq!([post_activity(&guest_token), post_activity(&cluster.get_token())], [404, 200]);

    cluster.write_file("stop", "");
    assert_eq!(cluster.run_cli(&["wait", &id]).code, Some(1));
    assert_no_secrets();
}
