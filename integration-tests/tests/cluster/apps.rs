//! Submitting, following and killing apps through the CLI.

use crate::harness::*;
use rustix::process::Signal;
use serde_json::json;
use std::os::unix::fs::PermissionsExt;
use std::process::Stdio;

#[test]
fn submit_separates_streams_and_returns_app_exit_code() {
    let cluster = Cluster::with_agents(1);
    let script = r#"printf '%s\n' "$1"; echo err >&2; exit 7"#;
    let output = cluster.run_cli(&["submit", "--name", "seven", "sh", "-c", script, "sh", "--name $(two words)"]);
    assert_eq!((output.code, &*output.stdout, &*output.stderr), (Some(7), "--name $(two words)\n", "err\n"));

    let app = &cluster.list_json("apps")[0];
    assert_eq!([&app["name"], &app["state"], &app["exit_code"]], [&json!("seven"), &json!("failed"), &json!(7)]);
    let id = app["id"].as_str().unwrap();
    let logs = cluster.run_cli(&["logs", id]);
    assert_eq!((logs.stdout, logs.stderr), (output.stdout, output.stderr));
    assert_eq!(cluster.run_cli(&["wait", id]).code, Some(7));
}

#[test]
fn executor_inherits_arguments_environment_and_directory_but_not_token() {
    let cluster = Cluster::with_agents(1);
    cluster.write_file("input.txt", "found");
    let output = run_to_completion(
        cluster.build_command("firesteel", &["submit", TEST_APP, "environment", "arg"]).env("COLOUR", "red"),
    );
    assert_eq!(parse_json_lines(&output.expect_success()), [json!(["true", "arg", "red", "", "found"])]);

    let id = cluster.list_json("apps")[0]["id"].as_str().unwrap().to_string();
    assert_eq!(cluster.run_cli(&["logs", &id, "--executor", "1"]).expect_success(), "printed by a closure\n");
}

#[test]
fn unsubmitted_program_uses_cluster_only_if_master_is_set() {
    let cluster = Cluster::with_agents(1);
    let mut app = cluster.build_command(TEST_APP, &["environment"]);
    assert_contains_all(&run_to_completion(&mut app).expect_success(), &["[\"false\""]);
    assert!(cluster.list_json("apps").is_empty());

    assert_contains_all(
        &run_to_completion(app.env("FIRESTEEL_MASTER", cluster.read_address())).expect_success(),
        &["[\"true\""],
    );
    assert_eq!(
        [&cluster.list_json("apps")[0]["name"], &cluster.list_json("apps")[0]["state"]],
        ["test-app", "succeeded"]
    );
    cluster.wait_for_idle_agents();
}

#[test]
fn kill_terminates_app_children_and_executors() {
    let cluster = Cluster::with_agents(1);
    let id = cluster.submit_detached(&["sh", "-c", "sleep 100 & echo $!; firesteel example sleep 1 100000"]);
    let child = cluster.wait_for_output(&id).trim().parse().unwrap();
    let executor = wait_until("an executor runs", || cluster.list_json("executors").pop());
    assert_eq!(executor["app"], *id);

    cluster.run_cli(&["kill", &id]).expect_success();
    assert_eq!(cluster.get_app(&id)["state"], "killed");
    assert_eq!(cluster.run_cli(&["wait", &id]).code, Some(128 + 15));
    [child, executor["pid"].as_u64().unwrap() as u32].into_iter().for_each(wait_for_exit);
    cluster.wait_for_idle_agents();
}

#[test]
fn sigint_to_submit_kills_app() {
    let cluster = Cluster::with_agents(1);
    let mut submit =
        cluster.build_command("firesteel", &["submit", "sleep", "100"]).stderr(Stdio::null()).spawn().unwrap();
    wait_until("the app runs", || cluster.list_json("apps").pop());
    send_signal(submit.id(), Signal::INT);
    assert_eq!(wait_for_child(&mut submit).code(), Some(130));
    assert_eq!(cluster.list_json("apps")[0]["state"], "killed");
}

#[test]
fn queued_app_runs_uploaded_program_on_remote_agent() {
    let mut cluster = Cluster::without_daemons();
    cluster.start_daemon(&["master", "--port", "0"]);
    cluster.write_file("job", "#!/bin/sh\necho as submitted\n");
    std::fs::set_permissions(cluster.get_path("job"), std::fs::Permissions::from_mode(0o755)).unwrap();
    let id = cluster.submit_detached(&["./job"]);
    assert_contains_all(&cluster.run_cli(&["apps"]).expect_success(), &[&id, "queued", "no agent has joined"]);

    cluster.write_file("job", "#!/bin/sh\necho rebuilt\n");
    let mut agent = cluster.build_command("firesteel", &["agent", "--cpus", "1", "--mem", "512m"]);
    agent.env("FIRESTEEL_HOME", cluster.get_path("other-home"));
    agent
        .env("FIRESTEEL_MASTER", format!("http://{}/", cluster.read_address()))
        .env("FIRESTEEL_TOKEN", cluster.get_token());
    cluster.start_command(agent);
    assert_eq!(cluster.run_cli(&["logs", "-f", &id]).expect_success(), "as submitted\n");
}

#[test]
fn invalid_submissions_report_their_cause() {
    let cluster = Cluster::with_agents(1);
    let cases: [(&[&str], &[&str]); 6] = [
        (&["submit", "./nothing"], &["no program at ./nothing"]),
        (&["submit", "no-such-command"], &["cannot start no-such-command", "No such file"]),
        (&["submit", "--cpus", "3", "true"], &["asks for 3 cpus", "largest agent has 1 cpu, 2 GiB"]),
        (&["submit", "--tenant", "nobody", "true"], &["no tenant \"nobody\"", "tenant add"]),
        (&["submit", "firesteel", "example", "lines", "absent.txt"], &["work/absent.txt: no file"]),
        (&["wait", "app-z"], &["no app app-z"]),
    ];
    cases.iter().for_each(|(args, expected)| assert_contains_all(&cluster.run_cli(args).expect_error_line(), expected));
}

#[test]
fn readme_app_matches_template_and_runs() {
    assert!(include_str!("../../../README.md").contains(include_str!("../../../cli/src/new_app/main.rs")));
    let cluster = Cluster::with_agents(1);
    cluster.write_file("notes", "Flint and steel\nand STEEL\n");
    assert_eq!(
        cluster.run_cli(&["submit", env!("CARGO_BIN_EXE_readme-app"), "notes", "4"]).expect_success(),
        "steel\t2\nflint\t1\n"
    );
}
