//! `s3://` paths, against SeaweedFS in its own network namespace.

use crate::harness::*;
use rustix::process::Signal;

const KEY_ID: &str = "test-key-id";
const SECRET: &str = "test-secret-key";

/// Starts a cluster with an object store as its last daemon. Only later commands get the credentials; the daemons do
/// not.
pub fn start_cluster_with_store() -> Cluster {
    let mut cluster = Cluster::without_daemons().on_host("store");
    cluster.start_daemon(&["up", "--agents", "2", "--cpus", "1", "--mem", "1g"]);
    cluster.start_service("s3");
    let settings = [
        ("AWS_ENDPOINT_URL", "http://127.0.0.1:8333"),
        ("AWS_ACCESS_KEY_ID", KEY_ID),
        ("AWS_SECRET_ACCESS_KEY", SECRET),
    ];
    cluster.variables.extend(settings.map(|(name, value)| (name, value.into())));
    cluster
}

/// Requests `key` from the store with curl. Retries, because S3 requires its clients to retry after a 500.
pub fn call_store(cluster: &Cluster, key: &str, arguments: &[&str]) -> String {
    let signing_args = [
        "-f",
        "--aws-sigv4",
        "aws:amz:us-east-1:s3",
        "-u",
        &format!("{KEY_ID}:{SECRET}"),
        "-H",
        "x-amz-content-sha256: UNSIGNED-PAYLOAD",
    ];
    let url = format!("127.0.0.1:8333/bucket{key}");
    let output = run_to_completion(
        cluster.build_command("curl", &signing_args).args(["-sS", "--retry", "5", &url]).args(arguments),
    );
    assert_eq!(output.code, Some(0), "{key} {arguments:?}: {}", output.stderr);
    output.stdout
}

fn list_keys(cluster: &Cluster, prefix: &str) -> Vec<String> {
    let listing = call_store(cluster, &format!("?prefix={prefix}"), &[]);
    listing.split("<Key>").skip(1).map(|rest| rest.split_once('<').unwrap().0.into()).collect()
}

fn count_lines(cluster: &Cluster, url: &str) -> Output {
    cluster.run_cli(&["submit", MULTI_HOST_APP, "lines", url])
}

#[test]
#[ignore = "needs root, and `.ci/services install`"]
fn all_formats_work_on_s3_and_credentials_stay_hidden() {
    let mut cluster = start_cluster_with_store();
    cluster.run_cli(&["submit", MULTI_HOST_APP, "formats", "s3://bucket/two words"]).expect_success();
    // Save more part files than one listing page holds, and then overwrite them with fewer.
    for (part_count, expected) in [("1100", "(1100, 3290)\n"), ("2", "(2, 2)\n")] {
        cluster.run_cli(&["submit", MULTI_HOST_APP, "many-parts", "s3://bucket/many", part_count]).expect_success();
        assert_eq!(count_lines(&cluster, "s3a://bucket/many/").expect_success(), expected);
    }
    let stored_keys = list_keys(&cluster, "many");
    assert_eq!(stored_keys.len(), 3, "{stored_keys:?}");
    call_store(&cluster, &format!("/{}", stored_keys[2]), &["-X", "DELETE"]);
    assert_contains_all(
        &count_lines(&cluster, "s3://bucket/many").expect_error_line(),
        &[&format!("s3://bucket/many: the committed part file {} is missing", stored_keys[2].replace("many/", ""))],
    );

    // An output with a format 1 manifest, and one part file that was never committed.
    let [committed_part, uncommitted_part] = ["part-00000-fs0123456789abcdef-7", "part-00000-fs0123456789abcdef-8"];
    let manifest = format!(r#"{{"firesteel_save": 1, "parts": ["{committed_part}"]}}"#);
    for (name, content) in [(committed_part, "flint\n"), (uncommitted_part, "flint\n"), ("_SUCCESS", &manifest)] {
        call_store(&cluster, &format!("/old/{name}"), &["-X", "PUT", "--data-binary", content]);
    }
    assert_eq!(
        ["s3://bucket/old", "s3://bucket/old/part-*"].map(|url| count_lines(&cluster, url).expect_success()),
        ["(1, 5)\n"; 2]
    );
    call_store(&cluster, "/old/_SUCCESS", &["-X", "PUT", "--data-binary", ""]);
    assert_contains_all(&count_lines(&cluster, "s3://bucket/old").expect_error_line(), &["has lost its _SUCCESS"]);

    call_store(&cluster, "/a%2Cb", &["-X", "PUT", "--data-binary", "flint"]);
    assert_eq!(count_lines(&cluster, "s3://bucket/a,b").expect_success(), "(1, 5)\n");
    assert_contains_all(&count_lines(&cluster, "s3:/bucket/a").expect_error_line(), &["two slashes"]);
    assert_contains_all(
        &count_lines(&cluster, "s3://bucket/none").expect_error_line(),
        &["s3://bucket/none: no file or directory"],
    );
    assert_contains_all(
        &count_lines(&cluster, "s3://other/none").expect_error_line(),
        &["NoSuchBucket", "bucket's name"],
    );
    cluster.variables.push(("AWS_SECRET_ACCESS_KEY", format!("{SECRET}-mistyped")));
    assert_contains_all(
        &count_lines(&cluster, "s3://bucket/old").expect_error_line(),
        &["SignatureDoesNotMatch", "check AWS_ACCESS_KEY_ID"],
    );
    let id = cluster.submit_detached(&["firesteel", "example", "sleep", "2", "600000"]);
    cluster.wait_for_cores(&[(&id, 2.0)]);
    let (token, app) = (cluster.get_token(), format!("/apps/{id}"));
    let mut responses = Vec::from(
        ["/", &app, "/api/apps", "/api/tasks", "/api/executors", "/state"]
            .map(|path| cluster.run_curl(&token, path, &[]).1),
    );
    responses.push(cluster.run_curl(&token, "/api/v1", &["--json", r#"{"type": "GET_STATE"}"#]).1);
    responses
        .push(run_to_completion(&mut cluster.build_command("grep", &["-rh", "", "../home/logs"])).expect_success());
    assert_eq!(responses.iter().find(|text| text.contains(SECRET) || text.contains(KEY_ID)), None);
    cluster.run_cli(&["kill", &id]).expect_success();
    cluster.variables.truncate(1);
    assert_contains_all(&count_lines(&cluster, "s3://bucket/old").expect_error_line(), &["set AWS_ACCESS_KEY_ID"]);
}

#[test]
#[ignore = "needs root, and `.ci/services install`"]
fn job_survives_store_restart_and_partial_output_is_rejected() {
    let mut cluster = start_cluster_with_store();
    // The input continues after the line `wait`, so the task must fetch more. The lines before it fill one part of the
    // multipart upload.
    let half_input = format!("{}\n", "x".repeat(1023)).repeat(12 << 10);
    cluster.write_file("input", format!("{half_input}wait\n{half_input}"));
    call_store(&cluster, "/input", &["-T", "input"]);
    let start_copy = |cluster: &Cluster, part_count| {
        let id =
            cluster.submit_detached(&[MULTI_HOST_APP, "copy", "s3://bucket/input", "s3://bucket/copy", part_count]);
        wait_until("the copy is half done", || {
            assert_eq!(cluster.run_cli(&["logs", &id]).stderr, "");
            std::fs::remove_file(cluster.get_path("waiting")).ok().map(|()| id.clone())
        })
    };

    let killed = start_copy(&cluster, "4");
    wait_until("a part is stored", || (!list_keys(&cluster, "copy").is_empty()).then_some(()));
    cluster.run_cli(&["kill", &killed]).expect_success();
    for url in ["s3://bucket/copy", "s3://bucket/copy/part-*"] {
        assert_contains_all(&count_lines(&cluster, url).expect_error_line(), &["this save has not finished"]);
    }

    let _ = std::fs::remove_file(cluster.get_path("waiting"));
    let id = start_copy(&cluster, "1");
    let mut store = cluster.daemons.pop().unwrap();
    send_signal(store.id(), Signal::TERM);
    wait_for_child(&mut store);
    cluster.write_file("continue", "");
    cluster.start_service("s3");
    assert_eq!(cluster.run_cli(&["logs", "-f", &id]).stderr, "");
    let stored_keys = list_keys(&cluster, "copy");
    assert_eq!(stored_keys.len(), 2, "{stored_keys:?}");
    assert!(call_store(&cluster, &format!("/{}", stored_keys[1]), &[]) == format!("{half_input}wait\n{half_input}"));
}
