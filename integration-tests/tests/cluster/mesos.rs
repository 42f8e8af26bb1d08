//! The Mesos scheduler API as a third-party framework uses it: untyped JSON, without Firesteel's message types.

use crate::harness::*;
use firesteel_protocol::{Client, ClientError, EventStream};
use serde_json::{Value, json};

const SCHEDULER_PATH: &str = "/api/v1/scheduler";

pub struct Framework {
    client: Client,
    events: EventStream<Value>,
    id: Value,
    /// Events that arrived while `next_event` was waiting for another type.
    buffered_events: Vec<Value>,
}

pub fn build_resources(cpus: f64, mem: f64) -> Value {
    json!(
        [("cpus", cpus), ("mem", mem)]
            .map(|(name, value)| json!({"name": name, "type": "SCALAR", "scalar": {"value": value}}))
    )
}

/// Returns a valid task for `offer`, with `fields` added or replaced.
pub fn build_task(offer: &Value, fields: &Value) -> Value {
    let mut task = json!({"name": "t", "task_id": {"value": "t"}, "agent_id": offer["agent_id"], "resources": build_resources(0.1, 32.0)});
    if fields.get("executor").is_none() {
        task["command"] = json!({"value": "true"});
    }
    task.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    task
}

pub fn build_accept(offer: &Value, operation: Value) -> Value {
    json!({"offer_ids": [offer["id"]], "operations": [operation], "filters": {"refuse_seconds": 0}})
}

impl Framework {
    pub async fn subscribe(cluster: &Cluster, id: Value) -> Self {
        Self::subscribe_with(cluster, &cluster.get_token(), json!({"id": id})).await
    }

    /// Subscribes with `token`. `info` holds additional fields of the FrameworkInfo.
    pub async fn subscribe_with(cluster: &Cluster, token: &str, mut info: Value) -> Self {
        let (client, id) = (Client::new(&cluster.read_address(), Some(token.to_string().into())), info["id"].clone());
        let default_fields = json!({"user": "", "name": "third party", "failover_timeout": "60", "unknown_field": 1});
        info.as_object_mut().unwrap().extend(default_fields.as_object().unwrap().clone());
        let call = json!({"type": "SUBSCRIBE", "framework_id": id, "subscribe": {"framework_info": info}});
        let events = client.subscribe(SCHEDULER_PATH, &call).await.unwrap();
        let mut framework = Self { client, events, id, buffered_events: Vec::new() };
        framework.id = framework.next_event("SUBSCRIBED").await["framework_id"].take();
        framework
    }

    /// Returns the body of the next event of type `kind`.
    pub async fn next_event(&mut self, kind: &str) -> Value {
        let search = async {
            loop {
                if let Some(index) = self.buffered_events.iter().position(|event| event["type"] == kind) {
                    return self.buffered_events.remove(index)[kind.to_lowercase()].take();
                }
                self.buffered_events.push(self.events.next().await.unwrap().unwrap());
            }
        };
        tokio::time::timeout(TIMEOUT, search)
            .await
            .unwrap_or_else(|_| panic!("no {kind} event arrived within {TIMEOUT:?}"))
    }

    pub async fn try_send_call(&self, kind: &str, body: Value) -> Result<(), ClientError> {
        let call = json!({"type": kind, "framework_id": self.id, kind.to_lowercase(): body});
        self.client.post_call(SCHEDULER_PATH, self.events.get_stream_id().as_deref(), &call).await
    }

    pub async fn send_call(&self, kind: &str, body: Value) {
        self.try_send_call(kind, body).await.unwrap();
    }

    pub async fn launch_command(&self, offer: &Value, id: &str, cpus: f64, command: &str) {
        let fields = json!({"name": id, "task_id": {"value": id}, "resources": build_resources(cpus, 32.0), "command": {"value": command}});
        self.launch_tasks(offer, &[build_task(offer, &fields)]).await;
    }

    pub async fn launch_tasks(&self, offer: &Value, tasks: &[Value]) {
        self.send_call("ACCEPT", build_accept(offer, json!({"type": "LAUNCH", "launch": {"task_infos": tasks}}))).await;
    }

    pub async fn next_offer(&mut self) -> Value {
        self.next_event("OFFERS").await["offers"][0].take()
    }

    /// Returns the task state of the next status update, and acknowledges the update if it has a `uuid`.
    pub async fn next_task_state(&mut self) -> Value {
        let mut status = self.next_event("UPDATE").await["status"].take();
        if status.get("uuid").is_some() {
            self.send_call("ACKNOWLEDGE", status.clone()).await;
        }
        status["state"].take()
    }
}

#[tokio::test]
async fn command_task_reports_states_in_order() {
    let cluster = Cluster::with_agents(1);
    let mut framework = Framework::subscribe(&cluster, Value::Null).await;
    let offer = framework.next_offer().await;
    assert_eq!(
        offer["resources"][1],
        json!({"name": "mem", "type": "SCALAR", "scalar": {"value": 2048.0}, "role": "*"})
    );
    assert_eq!(cluster.list_json("offers")[0]["id"], offer["id"]["value"]);

    framework.launch_command(&offer, "t", 0.5, &format!("touch {}", cluster.get_path("ran").display())).await;
    let states =
        [framework.next_task_state().await, framework.next_task_state().await, framework.next_task_state().await];
    assert_eq!(states, ["TASK_STARTING", "TASK_RUNNING", "TASK_FINISHED"]);
    assert!(cluster.get_path("ran").exists());

    framework.launch_command(&offer, "used-offer", 0.5, "true").await;
    assert_eq!(framework.next_task_state().await, "TASK_LOST");
    let offer = framework.next_offer().await;
    framework.launch_command(&offer, "too-large", 9.0, "true").await;
    assert_eq!(framework.next_task_state().await, "TASK_ERROR");
}

#[tokio::test]
async fn failover_scheduler_inherits_tasks_and_teardown_kills_them() {
    let cluster = Cluster::with_agents(1);
    let mut first = Framework::subscribe(&cluster, Value::Null).await;
    let offer = first.next_offer().await;
    first.launch_command(&offer, "t", 0.5, "sleep 100").await;
    first.next_event("UPDATE").await;

    let mut second = Framework::subscribe(&cluster, first.id.clone()).await;
    first.next_event("ERROR").await;
    assert_contains_all(
        &first.try_send_call("REVIVE", Value::Null).await.unwrap_err().to_string(),
        &["Mesos-Stream-Id"],
    );
    assert_eq!([second.next_task_state().await, second.next_task_state().await], ["TASK_STARTING", "TASK_RUNNING"]);
    second.send_call("RECONCILE", json!({"tasks": []})).await;
    assert_eq!(second.next_task_state().await, "TASK_RUNNING");
    assert_eq!(cluster.list_json("tasks")[0]["id"], "t");

    second.send_call("TEARDOWN", Value::Null).await;
    cluster.wait_for_idle_agents();
    assert_eq!(cluster.list_json("apps")[0]["state"], "succeeded");
}

#[tokio::test]
async fn unanswered_offers_are_rescinded_for_other_apps() {
    let cluster = Cluster::with_agents(1);
    let mut unresponsive_framework = Framework::subscribe(&cluster, Value::Null).await;
    let offer = unresponsive_framework.next_offer().await;
    assert_eq!(cluster.run_cli(&["submit", "firesteel", "example", "sleep", "2", "1"]).expect_success(), "tasks\t2\n");
    assert_eq!(unresponsive_framework.next_event("RESCIND").await["offer_id"], offer["id"]);
}

#[tokio::test]
async fn multi_role_framework_gets_offers_by_role_and_updates_roles() {
    let cluster = Cluster::with_agents(1);
    let capabilities = json!([{"type": "MULTI_ROLE"}, {"type": "TASK_KILLING_STATE"}, {"type": "FROM_THE_FUTURE"}]);
    let mut info = json!({"roles": ["a"], "capabilities": capabilities});
    let mut framework = Framework::subscribe_with(&cluster, &cluster.get_token(), info.clone()).await;
    let offer = framework.next_offer().await;
    assert_eq!([&offer["allocation_info"]["role"], &offer["resources"][0]["allocation_info"]["role"]], ["a", "a"]);

    (info["id"], info["user"], info["name"], info["roles"]) =
        (framework.id.clone(), json!(""), json!("n"), json!(["b/c"]));
    framework.send_call("UPDATE_FRAMEWORK", json!({"framework_info": info})).await;
    assert_eq!(framework.next_event("RESCIND").await["offer_id"], offer["id"]);
    let offer = framework.next_offer().await;
    assert_eq!(offer["allocation_info"]["role"], "b/c");
    info["roles"] = json!(["b//c"]);
    assert!(framework.try_send_call("UPDATE_FRAMEWORK", json!({"framework_info": info})).await.is_err());

    framework.launch_command(&offer, "t", 0.5, "trap '' TERM; sleep 100").await;
    assert_eq!(
        [framework.next_task_state().await, framework.next_task_state().await],
        ["TASK_STARTING", "TASK_RUNNING"]
    );
    framework
        .send_call("KILL", json!({"task_id": {"value": "t"}, "kill_policy": {"grace_period": {"nanoseconds": "1000"}}}))
        .await;
    assert_eq!([framework.next_task_state().await, framework.next_task_state().await], ["TASK_KILLING", "TASK_KILLED"]);
}

#[tokio::test]
async fn tenant_cannot_take_over_other_tenants_framework() {
    let cluster = Cluster::with_agents(1);
    let token = cluster.add_tenant(&["guest"]);
    let owner = Framework::subscribe(&cluster, Value::Null).await;
    let call = json!({"type": "SUBSCRIBE", "framework_id": owner.id, "subscribe": {"framework_info": {"user": "", "name": "", "id": owner.id}}});
    let (status, body) = cluster.run_curl(&token, SCHEDULER_PATH, &["--json", &call.to_string()]);
    assert!(status == 200 && body.contains("belongs to another tenant"), "{body}");
    owner.send_call("REVIVE", Value::Null).await;
}

#[tokio::test]
async fn executor_without_token_is_authenticated_by_socket() {
    let cluster = Cluster::with_agents(1);
    let mut framework = Framework::subscribe(&cluster, Value::Null).await;
    let offer = framework.next_offer().await;
    let call = json!({"type": "SUBSCRIBE", "framework_id": framework.id, "executor_id": {"value": "e"}}).to_string();
    let script = format!(
        "curl -sN --json '{call}' $MESOS_AGENT_ENDPOINT/api/v1/executor >{}",
        cluster.get_path("events").display()
    );
    let executor = json!({"executor_id": {"value": "e"}, "command": {"value": script}});
    framework.launch_tasks(&offer, &[build_task(&offer, &json!({"executor": executor}))]).await;
    wait_until("the executor gets its task", || {
        std::fs::read_to_string(cluster.get_path("events")).ok().filter(|events| events.contains("LAUNCH"))
    });

    let url = format!("http://{}/api/v1/executor", cluster.list_json("agents")[0]["address"].as_str().unwrap());
    assert_eq!(
        run_curl(cluster.build_command("curl", &["--json", &call]), "", &url).0,
        401,
        "the agent should reject the same call from another process"
    );
}

#[test]
#[ignore = "needs jq"]
fn docs_walkthrough_runs_task() {
    let (cluster, page) = (Cluster::with_agents(1), include_str!("../../../docs/frameworks.md"));
    let script =
        page.split_once("## With curl").unwrap().1.split_once("```sh\n").unwrap().1.split_once("```").unwrap().0;
    let script = script.replace("localhost:5050", &cluster.read_address());
    assert_contains_all(
        &run_to_completion(&mut cluster.build_command("bash", &["-e", "-c", &script])).expect_success(),
        &["TASK_STARTING"],
    );
    wait_until("the task has run", || {
        (cluster.list_json("tasks --all").pop()?["state"] == "TASK_FINISHED").then_some(())
    });
}

#[test]
#[ignore = "needs `.ci/services install`"]
fn pymesos_runs_command_tasks_and_a_custom_executor() {
    let python = concat!(env!("CARGO_MANIFEST_DIR"), "/../target/services-pymesos/bin/python");
    let program = concat!(env!("CARGO_MANIFEST_DIR"), "/programs/pymesos_framework.py");
    let cluster = Cluster::with_agents(1);
    let arguments = [program, "scheduler", &cluster.read_address(), &cluster.get_token()];
    let output = run_to_completion(&mut cluster.build_command(python, &arguments));
    let expected = [
        "succeeds TASK_STARTING",
        "succeeds TASK_RUNNING",
        "succeeds TASK_FINISHED",
        "fails TASK_STARTING",
        "fails TASK_RUNNING",
        "fails TASK_FAILED",
        "custom TASK_RUNNING",
        "message tnilf",
        "custom TASK_KILLED",
    ];
    assert_eq!(Vec::from_iter(output.stdout.lines()), expected, "{}", output.stderr);
    cluster.wait_for_idle_agents();
    let app = &cluster.list_json("apps")[0];
    assert_eq!([&app["name"], &app["state"]], ["pymesos", "succeeded"]);
}
