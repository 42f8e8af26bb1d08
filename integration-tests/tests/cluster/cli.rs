//! The output of commands on a terminal, in a pipe, and in a closed pipe.

use crate::harness::*;
use crate::terminal::Terminal;
use serde_json::Value;
use std::process::Stdio;

fn open_terminal(cluster: &Cluster, command: &str) -> Terminal {
    Terminal::open(cluster.build_command("script", &[]), &format!("exec {command}"))
}

#[test]
fn terminal_submit_shows_wait_reason_and_progress_and_handles_ctrl_c() {
    let cluster = Cluster::with_agents(1);
    let holder = cluster.submit_detached(&["--cpus", "1", "sleep", "100"]);
    let mut terminal = open_terminal(&cluster, "firesteel submit firesteel example sleep 1000 500");
    terminal.wait_for_text("waiting for 1 cpu");
    cluster.run_cli(&["kill", &holder]).expect_success();
    assert_contains_all(&terminal.wait_for_text("/1,000 (1 running)"), &["stage 0 ░"]);

    terminal.press_keys("\x03");
    terminal.wait_for_text("is killed");
    assert_eq!(
        (wait_for_child(&mut terminal.script).code(), &cluster.list_json("apps")[1]["state"]),
        (Some(130), &"killed".into())
    );
}

#[test]
fn local_progress_bars_are_erased_and_never_piped() {
    let cluster = Cluster::without_daemons();
    let terminal = open_terminal(&cluster, "test-app sample");
    assert_contains_all(&terminal.wait_for_text("100 pages"), &["/24 (", "\x1b[J100 pages"]);
    drop(terminal);
    let piped = open_terminal(&cluster, "firesteel example sleep 1 600 | cat");
    assert_eq!(piped.wait_for_text("tasks\t1\r\n"), "tasks\t1\r\n");
}

#[test]
fn status_and_app_explain_waits_and_failures_by_id_prefix() {
    let cluster = Cluster::with_agents(1);
    assert_contains_all(
        &cluster.run_cli(&["status"]).expect_success(),
        &["1 healthy", "0 of 1 used", "firesteel submit"],
    );
    let id = cluster.start_sample_app("tour");
    assert_contains_all(
        &cluster.run_cli(&["app", &id[4..6]]).expect_success(),
        &[&id, "running for", "24/24", "reduce_by_key", "<i>counts</i>"],
    );
    assert_eq!(
        cluster.run_cli(&["ui", &id[..6]]).expect_success(),
        format!("http://{}/apps/{id}?token={}\n", cluster.read_address(), cluster.get_token())
    );
    cluster.write_file("stop", "");
    assert_eq!(cluster.run_cli(&["wait", &id[4..]]).code, Some(1));
    assert_contains_all(
        &cluster.run_cli(&["app", &id]).expect_success(),
        &["failed after", "Cause     stage 3 (try_map at", "2 succeeded, 1 failed"],
    );
    let app_json: Value = serde_json::from_str(&cluster.run_cli(&["app", &id, "--json"]).expect_success()).unwrap();
    assert_eq!((&app_json["exit_code"], &app_json["activity"]["totals"]["jobs"]), (&1.into(), &3.into()));

    let holder = cluster.submit_detached(&["--cpus", "1", "sleep", "100"]);
    cluster.wait_for_cores(&[(&holder, 1.0)]);
    let piped = cluster
        .build_command("firesteel", &["submit", "--cpus", "1", "echo", "only this"])
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    (0..8).for_each(|_| drop(cluster.submit_detached(&["--cpus", "1", "true"])));
    let status = wait_until("nine apps are queued", || {
        Some(cluster.run_cli(&["status"]).expect_success()).filter(|status| status.contains("9 queued"))
    });
    assert_contains_all(
        &status,
        &["1 of 1 used", "100%", &format!("waiting for 1 cpu; {holder} of admin"), "and 5 more"],
    );
    assert!(status.lines().count() <= 24, "{status}");
    assert_contains_all(&cluster.run_cli(&["kill", "app-"]).expect_error_line(), &["give more of the id"]);
    cluster.run_cli(&["kill", &holder]).expect_success();
    let output = piped.wait_with_output().unwrap();
    assert_eq!((&output.stdout[..], &output.stderr[..]), (&b"only this\n"[..], &b""[..]));
}

#[test]
fn closed_pipe_ends_every_command_silently() {
    let cluster = Cluster::with_agents(1);
    let id = cluster.submit_detached(&["echo", "words"]);
    cluster.run_cli(&["wait", &id]).expect_success();
    let commands = "status,apps,agents --json,executors,offers,tasks,tenants,token,ui,--help,completions zsh,new my-app,submit yes";
    for command in commands.split(',').map(String::from).chain([format!("app {id}"), format!("logs {id}")]) {
        // A closed pipe interrupts the app of `submit`, so that command exits with the code of SIGPIPE.
        let expected_code = if command.starts_with("submit") { 141 } else { 0 };
        let mut command = cluster
            .build_command("timeout", &Vec::from_iter(["60", "firesteel"].into_iter().chain(command.split(' '))));
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let output = command.stdout(writer).output().unwrap();
        assert_eq!(
            (output.status.code(), String::from_utf8(output.stderr).unwrap()),
            (Some(expected_code), String::new()),
            "{command:?}"
        );
    }
}

#[test]
fn bash_completes_commands_and_options() {
    let script = "source <(firesteel completions bash); COMP_WORDS=(firesteel \"$@\"); COMP_CWORD=$#; \
                  _firesteel firesteel \"${@: -1}\" \"${COMP_WORDS[$# - 1]}\"; echo ${COMPREPLY[@]}";
    let complete = |words: &[&str]| {
        run_to_completion(Cluster::without_daemons().build_command("bash", &["-c", script, "bash"]).args(words))
            .expect_success()
    };
    assert_eq!([complete(&["stat"]), complete(&["submit", "--det"])], ["status\n", "--detach\n"]);
}

#[test]
fn new_rejects_invalid_name_and_existing_path() {
    let cluster = Cluster::without_daemons();
    cluster.write_file("taken", "mine");
    for (name, cause) in [("my app", "cannot name an app"), ("build", "choose another"), ("taken", "File exists")] {
        assert_contains_all(&cluster.run_cli(&["new", name]).expect_error_line(), &[cause]);
    }
    assert_eq!(std::fs::read_dir(cluster.get_path("")).unwrap().count(), 1);
}

#[test]
fn daemon_logs_json_with_fields() {
    let mut cluster = Cluster::without_daemons();
    cluster.start_command(cluster.build_command("sh", &["-c", "exec firesteel up --port 0 --log-format json 2>log"]));
    cluster.run_cli(&["submit", "--name", "a \"b\"", "true"]).expect_success();
    let log = parse_json_lines(&std::fs::read_to_string(cluster.get_path("log")).unwrap());
    let last_entry = log.last().unwrap();
    assert_eq!(
        [&last_entry["level"], &last_entry["message"], &last_entry["name"], &last_entry["tenant"]],
        ["INFO", "app succeeded", "a \"b\"", "admin"]
    );
}
