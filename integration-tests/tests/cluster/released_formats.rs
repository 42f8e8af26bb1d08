//! Everything that release 0.1.0 stored can be read without loss. `fixtures/0.1.0/README.md` describes the fixtures.

#[path = "../../fixtures/0.1.0/records.rs"]
mod records;

use crate::harness::*;
use crate::object_storage;
use firesteel::{Context, Result};
use records::{Object, Row, build_lines, build_objects, build_rows};
use serde_json::{Value, json};
use std::fs;

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/0.1.0");

/// Returns a cluster without daemons, whose state directory is a copy of the released master's.
fn unpack_state_directory() -> Cluster {
    let cluster = Cluster::without_daemons();
    let arguments = ["--extract", "--directory=..", "--file", &format!("{FIXTURES}/master.tar.gz")];
    run_to_completion(&mut cluster.build_command("tar", &arguments)).expect_success();
    cluster
}

fn read_unpacked_json(cluster: &Cluster, file_name: &str) -> Value {
    serde_json::from_slice(&fs::read(cluster.get_state_directory().with_file_name(file_name)).unwrap()).unwrap()
}

/// Asserts that `actual` has every value of `expected`. Its objects may have further fields.
fn assert_contains(actual: &Value, expected: &Value, path: &str) {
    match expected {
        Value::Object(fields) => {
            for (name, field) in fields {
                let path = format!("{path}.{name}");
                assert_contains(actual.get(name).unwrap_or_else(|| panic!("{path} is missing")), field, &path);
            }
        }
        Value::Array(items) => {
            assert_eq!(actual.as_array().map(Vec::len), Some(items.len()), "{path}");
            for (index, item) in items.iter().enumerate() {
                assert_contains(&actual[index], item, &format!("{path}[{index}]"));
            }
        }
        Value::Number(number) => assert_eq!(actual.as_f64(), number.as_f64(), "{path}"),
        _ => assert_eq!(actual, expected, "{path}"),
    }
}

/// Removes the fields that depend on the currently connected agents from an app, a tenant, or a list of either.
fn remove_live_fields(response: &mut Value) {
    let live_fields: &[&str] = match response["state"].as_str() {
        Some("queued") => &["reason"],
        Some("running") => &["state", "reason", "ended_at", "cpus", "memory_bytes"],
        _ if response.get("settings").is_some() => &["share", "fair_share", "cpus", "memory_bytes"],
        _ => &[],
    };
    match response {
        Value::Object(fields) => fields.retain(|name, _| !live_fields.contains(&name.as_str())),
        Value::Array(items) => items.iter_mut().for_each(remove_live_fields),
        _ => {}
    }
}

#[test]
fn tenants_apps_histories_and_logs_match_released_responses() {
    let mut cluster = unpack_state_directory();
    let mut responses = read_unpacked_json(&cluster, "responses.json");
    assert_eq!(responses["/api/apps"].as_array().unwrap().len(), 8);
    // The second start reads whatever the first one has migrated.
    for _ in 0..2 {
        cluster.start_daemon(&["master", "--port", &reserve_port().to_string()]);
        let token = cluster.get_token();
        for (path, expected) in responses.as_object_mut().unwrap() {
            let (status, body) = cluster.run_curl(&token, path, &[]);
            assert_eq!(status, 200, "{path}: {body}");
            let actual = if expected.is_string() { body.into() } else { serde_json::from_str(&body).unwrap() };
            remove_live_fields(expected);
            assert_contains(&actual, expected, path);
        }
        let weights = cluster.run_curl(&token, "/api/v1", &["--json", r#"{"type": "GET_WEIGHTS"}"#]).1;
        assert_eq!(
            parse_json_lines(&weights)[0]["get_weights"]["weight_infos"][0],
            json!({"role": "batch", "weight": 2.5})
        );
        cluster.kill_daemon(cluster.daemons.len() - 1);
    }
}

#[test]
fn tokens_keep_permissions_and_queued_app_runs() {
    let mut cluster = unpack_state_directory();
    cluster.start_daemon(&["master", "--port", &reserve_port().to_string()]);
    let find_app_id = |name: &str| {
        let app = cluster.list_json("apps").into_iter().find(|app| app["name"] == name).unwrap();
        app["id"].as_str().unwrap().to_owned()
    };
    let [guest_app_id, queued_app_id, running_app_id] = ["succeeded", "queued", "running"].map(find_app_id);

    let tokens = read_unpacked_json(&cluster, "tokens.json");
    for (name, expected_status) in
        [("admin", 200), ("guest", 200), ("research", 403), ("replaced", 401), ("revoked", 401)]
    {
        let (status, body) =
            cluster.run_curl(tokens[name].as_str().unwrap(), &format!("/api/apps/{guest_app_id}/stdout"), &[]);
        assert_eq!(status, expected_status, "{name}: {body}");
    }

    cluster.start_daemon(&["agent", "--cpus", "4", "--mem", "1g"]);
    assert_eq!(
        cluster.run_cli(&["logs", "-f", &queued_app_id]).expect_success(),
        "hello two words\na file sent along\n"
    );
    cluster.run_cli(&["wait", &queued_app_id]).expect_success();
    // The agent of the running app never reregisters.
    wait_until("the running app has failed", || (cluster.get_app(&running_app_id)["state"] == "failed").then_some(()));
    assert_eq!([&queued_app_id, &running_app_id].map(|id| cluster.get_app(id)["attempts"].take()), [1, 1]);
}

#[test]
#[ignore = "needs root, and `.ci/services install`"]
fn tls_key_and_join_token_are_preserved() {
    let mut cluster = unpack_state_directory().on_host("node1");
    run_to_completion(&mut cluster.build_command("ip", &["address", "add", "192.0.2.1/32", "dev", "lo"]))
        .expect_success();
    cluster.start_daemon(&["master", "--bind=192.0.2.1"]);
    let tokens = read_unpacked_json(&cluster, "tokens.json");
    assert_eq!(cluster.get_token(), tokens["admin"]);
    let request = cluster.build_command("curl", &["--cacert", "../home/certificate.pem"]);
    let (_, join_response) = run_curl(request, &cluster.get_token(), "https://192.0.2.1:5050/api/join-token");
    assert_contains(&parse_json_lines(&join_response)[0], &tokens["join"], "/api/join-token");
}

#[test]
fn object_files_and_checkpoint_keep_partitions() -> Result<()> {
    let sc = Context::local(2);
    for (directory, partition_count) in [("objects", 2), ("objects-zstd", 2), ("checkpoint", 3)] {
        let objects = sc.object_file::<Object>(format!("{FIXTURES}/saves/{directory}"));
        assert_eq!(objects.collect()?, build_objects(), "{directory}");
        assert_eq!(objects.num_partitions()?, partition_count, "{directory}");
    }
    Ok(())
}

#[test]
fn csv_json_lines_and_text_outputs_read_back() -> Result<()> {
    let sc = Context::local(2);
    assert_eq!(sc.csv_file::<Row>(format!("{FIXTURES}/saves/csv")).collect()?, build_rows());
    assert_eq!(sc.json_lines_file::<Row>(format!("{FIXTURES}/saves/json-lines")).collect()?, build_rows());
    assert_eq!(sc.text_file(format!("{FIXTURES}/saves/text-gzip")).collect()?, build_lines());
    Ok(())
}

#[test]
#[ignore = "needs root, and `.ci/services install`"]
fn s3_output_reads_back() {
    let cluster = object_storage::start_cluster_with_store();
    for file in fs::read_dir(format!("{FIXTURES}/s3")).unwrap().map(|entry| entry.unwrap()) {
        let key = format!("/released/{}", file.file_name().display());
        object_storage::call_store(&cluster, &key, &["-T", file.path().to_str().unwrap()]);
    }
    let lines = cluster.run_cli(&["example", "lines", "s3://bucket/released"]).expect_success();
    assert_eq!(Vec::from_iter(lines.lines()), build_lines());
}
