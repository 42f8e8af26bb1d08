//! Starting, discovering and stopping a cluster.

use crate::harness::*;
use rustix::process::Signal;
use std::os::unix::fs::PermissionsExt;

#[test]
fn common_mistakes_get_one_line_error_with_hint() {
    let (running, other) = (Cluster::with_agents(1), Cluster::without_daemons());
    let port = running.read_address().split_once(':').unwrap().1.to_string();
    assert_contains_all(
        &other.run_cli(&["up", "--port", &port]).expect_error_line(),
        &[&format!("port {port} is in use"), "--port"],
    );
    assert_contains_all(
        &running.run_cli(&["master", "--port", "0"]).expect_error_line(),
        &["already running", "FIRESTEEL_HOME"],
    );
    assert_contains_all(
        &other.run_cli(&["up", "--port", "0", "--mem", "1m"]).expect_error_line(),
        &["could run no app", "--mem"],
    );

    for command in [&["apps"][..], &["submit", "true"], &["agent"]] {
        assert_contains_all(&other.run_cli(command).expect_error_line(), &["no cluster", "firesteel up"]);
        let wrong_token =
            run_to_completion(running.build_command("firesteel", command).env("FIRESTEEL_TOKEN", "wrong"));
        assert_contains_all(&wrong_token.expect_error_line(), &["does not accept this token", "token` prints"]);
    }
}

#[test]
fn killed_master_is_reported_as_no_cluster() {
    let mut cluster = Cluster::with_agents(1);
    cluster.daemons[0].kill().and_then(|()| cluster.daemons[0].wait()).unwrap();
    // Another test's cluster may have bound the port since then. It rejects the token, with a different message.
    assert_contains_all(&cluster.run_cli(&["apps"]).expect_error_line(), &["cluster", &cluster.read_address()]);
    cluster.start_daemon(&["up", "--port", "0"]);
    assert_eq!(cluster.list_json("agents").len(), 1);
}

#[test]
fn sigterm_to_up_stops_all_processes() {
    let mut cluster = Cluster::with_agents(2);
    let id = cluster.submit_detached(&["sh", "-c", "echo $$; exec firesteel example sleep 2 100000"]);
    let driver = cluster.wait_for_output(&id).trim().parse().unwrap();
    let executors =
        wait_until("both executors run", || Some(cluster.list_json("executors")).filter(|all| all.len() == 2));

    send_signal(cluster.daemons[0].id(), Signal::TERM);
    assert!(wait_for_child(&mut cluster.daemons[0]).success());
    executors.iter().map(|executor| executor["pid"].as_u64().unwrap() as u32).chain([driver]).for_each(wait_for_exit);
    assert!(!cluster.get_state_directory().join("address").exists());
}

#[test]
fn agent_detects_resources_and_flags_override_config() {
    let mut cluster = Cluster::without_daemons();
    cluster.write_file("master.toml", "\u{feff}port = 0\r\n");
    cluster.write_file("agent.toml", "cpus = 7\nmem = \"1g\"\n");
    cluster.start_daemon(&["master", "--config", "master.toml"]);
    cluster.start_daemon(&["agent"]);
    let detected_agent = &cluster.list_json("agents")[0];
    assert_eq!(detected_agent["cpus"], std::thread::available_parallelism().unwrap().get() as f64);
    assert!(detected_agent["memory_bytes"].as_u64().unwrap() >= 128 << 20);

    cluster.start_daemon(&["agent", "--config", "agent.toml", "--cpus", "3"]);
    assert_contains_all(&cluster.run_cli(&["agents"]).expect_success(), &["3 cpus, 1 GiB"]);
}

#[test]
fn state_directory_and_token_are_owner_only() {
    let cluster = Cluster::with_agents(1);
    let modes = [cluster.get_state_directory(), cluster.get_state_directory().join("token")]
        .map(|path| path.metadata().unwrap().permissions().mode() & 0o777);
    assert_eq!(modes, [0o700, 0o600]);
}

#[test]
fn demo_prints_results_of_both_tenants_and_exits() {
    let cluster = Cluster::without_daemons();
    cluster.write_file("text", "# Steel\n| The flint | the steel, a distinct flint, and steel. |");
    let output = cluster.run_cli(&["demo", "text"]).expect_success();
    let expected_rows = ["████       3  steel\n", "░░░░       2  flint\n", "1  distinct\n", "1.00  steel\n"];
    assert_contains_all(&output, &expected_rows);
    assert_contains_all(&output, &["Status page: http://127.0.0.1:"]);

    let output = cluster.run_cli(&["demo"]).expect_success();
    assert_contains_all(&output, &["README", "  cluster\n"]);
    let words =
        Vec::from_iter(output.lines().filter(|line| line.contains('█')).flat_map(|line| line.rsplit(' ').next()));
    assert!(
        words.len() == 16 && words.iter().all(|word| word.chars().all(char::is_lowercase) && *word != "the"),
        "{output}"
    );

    cluster.write_file("text", "| 1 | 2 |");
    assert_contains_all(&cluster.run_cli(&["demo", "text"]).expect_error_line(), &["fewer than two different words"]);
}
