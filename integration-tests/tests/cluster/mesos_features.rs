//! Each field of a Mesos task, and each offer operation, is applied, passed on, or rejected with a reason.

use crate::harness::*;
use crate::mesos::{Framework, build_accept, build_resources, build_task};
use serde_json::{Value, json};

/// Launches one task with `fields` from the next offer.
async fn launch_task(framework: &mut Framework, fields: &Value) {
    let offer = framework.next_offer().await;
    framework.launch_tasks(&offer, &[build_task(&offer, fields)]).await;
}

#[tokio::test]
async fn unsupported_task_field_is_named_in_task_error() {
    let container = json!({"type": "DOCKER", "docker": {"image": "debian"}});
    let check = json!({"type": "COMMAND", "command": {"value": "true"}});
    let with_executor = |field: &str, value: &Value| {
        let mut executor = json!({"executor_id": {"value": "e"}, "command": {"value": "true"}});
        executor[field] = value.clone();
        json!({"executor": executor})
    };
    let mut cases = vec![
        ("container".into(), json!({"container": container, "command": {"shell": false}})),
        ("container".into(), json!({"container": {"type": "MESOS", "volumes": [{"container_path": "data"}]}})),
        ("health_check".into(), json!({"health_check": check})),
        ("check".into(), json!({"check": check})),
        ("max_completion_time".into(), json!({"max_completion_time": {"nanoseconds": "1000"}})),
        ("limits".into(), json!({"limits": {"cpus": {"value": "Infinity"}}})),
        ("executor.container".into(), with_executor("container", &container)),
        ("executor.type".into(), json!({"executor": {"executor_id": {"value": "e"}, "type": "DEFAULT"}})),
    ];
    let secret =
        json!({"name": "KEY", "type": "SECRET", "secret": {"type": "REFERENCE", "reference": {"name": "key"}}});
    for (field, command) in [
        ("uris", json!({"value": "true", "uris": [{"value": "/data.tar"}]})),
        ("user", json!({"value": "true", "user": "nobody"})),
        ("environment.variables.secret", json!({"value": "true", "environment": {"variables": [secret]}})),
        ("value", json!({"shell": false})),
    ] {
        cases.push((format!("command.{field}"), json!({"command": command})));
        cases.push((format!("executor.command.{field}"), with_executor("command", &command)));
    }
    for (field, value) in [
        ("role", json!("reserved")),
        ("reservation", json!({"principal": "p"})),
        ("reservations", json!([{"type": "DYNAMIC", "role": "reserved"}])),
        ("disk", json!({"persistence": {"id": "volume"}})),
        ("revocable", json!({})),
        ("shared", json!({})),
        ("provider_id", json!({"value": "p"})),
    ] {
        let mut resources = build_resources(0.1, 32.0);
        resources[0][field] = value;
        cases.push((format!("resources.{field}"), json!({"resources": resources})));
        cases.push((format!("executor.resources.{field}"), with_executor("resources", &resources)));
    }

    let cluster = Cluster::with_agents(1);
    let mut framework = Framework::subscribe(&cluster, Value::Null).await;
    let offer = framework.next_offer().await;
    let tasks = Vec::from_iter(cases.iter().map(|(_, fields)| build_task(&offer, fields)));
    framework.launch_tasks(&offer, &tasks).await;
    for (path, _) in cases {
        let status = framework.next_event("UPDATE").await["status"].take();
        assert_eq!([&status["state"], &status["reason"]], ["TASK_ERROR", "REASON_TASK_INVALID"], "{path}");
        assert_contains_all(status["message"].as_str().unwrap(), &[&format!("`{path}`")]);
    }

    let supported_fields =
        json!({"container": {"type": "MESOS"}, "command": {"value": "true", "uris": []}, "labels": {}});
    launch_task(&mut framework, &supported_fields).await;
    assert_eq!(framework.next_task_state().await, "TASK_STARTING");
}

#[tokio::test]
async fn task_group_gets_task_error_and_other_operations_get_400() {
    let cluster = Cluster::with_agents(1);
    let mut framework = Framework::subscribe(&cluster, Value::Null).await;
    let offer = framework.next_offer().await;
    let kinds = "RESERVE UNRESERVE CREATE DESTROY GROW_VOLUME SHRINK_VOLUME CREATE_DISK DESTROY_DISK UNKNOWN LAUNCH";
    for kind in kinds.split(' ') {
        let error = framework.try_send_call("ACCEPT", build_accept(&offer, json!({"type": kind}))).await.unwrap_err();
        assert_contains_all(&error.to_string(), &[kind]);
    }

    let task_ids = ["first", "second"];
    let tasks = task_ids.map(|id| build_task(&offer, &json!({"task_id": {"value": id}})));
    let group = json!({"executor": {"type": "DEFAULT", "executor_id": {"value": "e"}}, "task_group": {"tasks": tasks}});
    framework.send_call("ACCEPT", build_accept(&offer, json!({"type": "LAUNCH_GROUP", "launch_group": group}))).await;
    for id in task_ids {
        let status = framework.next_event("UPDATE").await["status"].take();
        assert_eq!([&status["task_id"]["value"], &status["state"]], [id, "TASK_ERROR"]);
        assert_contains_all(status["message"].as_str().unwrap(), &["LAUNCH_GROUP is not supported"]);
    }
    assert_eq!(framework.next_offer().await["resources"], offer["resources"]);
}

#[tokio::test]
async fn custom_executor_receives_checks_and_labels_and_reports_health() {
    let cluster = Cluster::with_agents(1);
    let mut framework = Framework::subscribe(&cluster, Value::Null).await;
    let labels = json!({"labels": [{"key": "private-label", "value": "1"}]});
    let status = json!({
        "task_id": {"value": "t"}, "state": "TASK_RUNNING", "source": "SOURCE_EXECUTOR", "uuid": "AAAAAAAAAAAAAAAAAAAAAA==",
        "healthy": false, "labels": labels, "check_status": {"type": "COMMAND", "command": {"exit_code": 1}},
    });
    let script = format!(
        r#"call() {{
            ids='"framework_id": {{"value": "'$MESOS_FRAMEWORK_ID'"}}, "executor_id": {{"value": "e"}}'
            curl -sN --json "{{$ids, $1}}" "$MESOS_AGENT_ENDPOINT/api/v1/executor"
        }}
        call '"type": "SUBSCRIBE"' >{events} &
        until grep -q LAUNCH {events}; do sleep 0.05; done
        call '"type": "UPDATE", "update": {{"status": {status}}}'
        wait"#,
        events = cluster.get_path("events").display()
    );
    let executor = json!({"executor_id": {"value": "e"}, "command": {"value": script}, "name": "n", "labels": labels});
    let fields = json!({
        "executor": executor, "labels": labels, "discovery": {"visibility": "FRAMEWORK"},
        "health_check": {"type": "TCP", "tcp": {"port": 1}}, "check": {"type": "TCP", "tcp": {"port": 2}},
        "max_completion_time": {"nanoseconds": 3},
    });
    launch_task(&mut framework, &fields).await;

    let update = framework.next_event("UPDATE").await;
    for name in ["state", "healthy", "labels", "check_status"] {
        assert_eq!(update["status"][name], status[name], "{name}");
    }
    let events = std::fs::read_to_string(cluster.get_path("events")).unwrap();
    let launch = events.lines().find(|line| line.contains(r#""type":"LAUNCH""#)).unwrap();
    let launch: Value = serde_json::from_str(launch.trim_end_matches(char::is_numeric)).unwrap();
    for (name, expected) in fields.as_object().unwrap() {
        assert_eq!(launch["launch"]["task"][name], *expected, "{name}");
    }
    let state = cluster.run_curl(&cluster.get_token(), "/api/v1", &["--json", r#"{"type": "GET_STATE"}"#]).1;
    assert!(state.contains("TASK_RUNNING") && !state.contains("private-label"), "{state}");
}
