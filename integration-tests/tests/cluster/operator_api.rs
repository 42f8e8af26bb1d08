//! The Mesos operator API.

use crate::harness::*;
use crate::mesos::Framework;
use serde_json::{Value, json};

fn call_operator_api(cluster: &Cluster, kind: &str, body: Value) -> (u16, Value) {
    let call = json!({"type": kind, kind.to_lowercase(): body}).to_string();
    let (status, response) = cluster.run_curl(&cluster.get_token(), "/api/v1", &["--json", &call]);
    (status, serde_json::from_str::<Value>(&response).unwrap_or_default()[kind.to_lowercase()].take())
}

#[tokio::test]
async fn weights_are_stored_and_quota_limits_offers() {
    let cluster = Cluster::with_agents(1);
    let weights = json!({"weight_infos": [{"role": "r", "weight": 2.5}]});
    assert_eq!(call_operator_api(&cluster, "UPDATE_WEIGHTS", weights.clone()).0, 200);
    assert_eq!(
        call_operator_api(&cluster, "UPDATE_WEIGHTS", json!({"weight_infos": [{"role": "r", "weight": 0}]})).0,
        400
    );
    assert_eq!(call_operator_api(&cluster, "GET_WEIGHTS", Value::Null), (200, weights));

    let update_quota = |role: &str, kind: &str, cpus: f64| {
        call_operator_api(
            &cluster,
            "UPDATE_QUOTA",
            json!({"quota_configs": [{"role": role, kind: {"cpus": {"value": cpus}}}]}),
        )
        .0
    };
    assert_eq!(
        [
            update_quota("r/nested", "limits", 1.0),
            update_quota("r", "guarantees", 9.0),
            update_quota("r", "limits", 0.5)
        ],
        [400, 400, 200]
    );
    let mut framework = Framework::subscribe_with(&cluster, &cluster.get_token(), json!({"role": "r"})).await;
    let offer = framework.next_offer().await;
    assert_eq!(offer["resources"][0]["scalar"]["value"], 0.5);
    framework.launch_command(&offer, "t", 0.5, "sleep 100").await;
    assert_eq!(update_quota("r", "limits", 0.25), 400, "a limit below present use needs `force`");
}

#[tokio::test]
async fn drain_kills_tasks_stops_offers_and_is_reversible() {
    let cluster = Cluster::with_agents(1);
    let mut framework = Framework::subscribe(&cluster, Value::Null).await;
    let offer = framework.next_offer().await;
    framework.launch_command(&offer, "t", 1.0, "sleep 100 # private-argument").await;
    assert_eq!(
        [framework.next_task_state().await, framework.next_task_state().await],
        ["TASK_STARTING", "TASK_RUNNING"]
    );
    framework.next_offer().await;

    let state = call_operator_api(&cluster, "GET_STATE", Value::Null).1;
    assert_eq!(state["get_tasks"]["tasks"][0]["state"], "TASK_RUNNING");
    let get_body = |path| cluster.run_curl(&cluster.get_token(), path, &[]).1;
    assert_contains_all(&get_body("/master/state"), &[r#""used_resources":{"cpus":1.0,"mem":32.0}"#]);
    assert_contains_all(
        &get_body("/metrics/snapshot"),
        &[r#""master/tasks_running":1.0"#, r#""master/cpus_percent":1.0"#],
    );
    assert!(!format!("{state}{}", get_body("/state")).contains("private-argument"));

    let agent = json!({"agent_id": offer["agent_id"]});
    assert_eq!(
        [
            call_operator_api(&cluster, "DRAIN_AGENT", json!({"agent_id": {"value": "x"}})).0,
            call_operator_api(&cluster, "DRAIN_AGENT", agent.clone()).0
        ],
        [400, 200]
    );
    framework.next_event("RESCIND").await;
    assert_eq!(framework.next_task_state().await, "TASK_KILLED");
    assert_eq!(call_operator_api(&cluster, "GET_AGENTS", Value::Null).1["agents"][0]["drain_info"]["state"], "DRAINED");
    assert!(cluster.list_json("offers").is_empty());
    assert_eq!(call_operator_api(&cluster, "REACTIVATE_AGENT", agent).0, 200);
    framework.next_offer().await;
}
