//! Three simulated hosts, each with its own network namespace and directories. The first host runs the master, and also
//! the drivers, because its agent has the most memory.

use crate::harness::*;
use crate::network_switch::Switch;
use std::{fs, time::Duration};

const EXPECTED_SUM: &str = "1128";

/// Starts three connected hosts. They precede the switch in the tuple, so that a dropped tuple stops them first.
fn start_three_hosts() -> ([Cluster; 3], Switch) {
    let switch = Switch::default();
    let mut hosts = [1, 2, 3].map(|number| switch.add_host(number));
    hosts[0].start_daemon(&["up", "--bind", "0.0.0.0", "--cpus", "1", "--mem", "2g", "--ports", "7100-7109"]);
    std::os::unix::fs::symlink(MULTI_HOST_APP, hosts[0].get_path("multi-host-app")).unwrap();
    let join_command = hosts[0].run_cli(&["join-token", "--command"]).expect_success();
    for host in &mut hosts[1..] {
        let script = format!("exec env {} --cpus 1 --mem 1g --ports 7100-7109", join_command.trim());
        host.start_command(host.build_command("sh", &["-c", &script]));
    }
    (hosts, switch)
}

/// Starts the `spread` app, and waits until it has cached blocks on all three hosts.
fn start_spread_app(first: &Cluster) -> String {
    let id = first.submit_detached(&["./multi-host-app", "spread", "3"]);
    assert_contains_all(&first.wait_for_output(&id), &["host1", "host2", "host3"]);
    id
}

/// Lets the `spread` app `id` run its shuffle, and checks the sum. Returns the executors that computed its blocks.
fn finish_spread_app(first: &Cluster, id: &str) -> String {
    first.write_file("continue", "");
    let output = first.run_cli(&["logs", "-f", id]);
    let lines = Vec::from_iter(output.stdout.lines());
    assert_eq!(lines.get(2), Some(&EXPECTED_SUM), "{}", output.stderr);
    lines[1].into()
}

fn get_agent_states(first: &Cluster, host: &str) -> Vec<serde_json::Value> {
    first
        .list_json("agents")
        .into_iter()
        .filter(|agent| agent["hostname"] == host)
        .map(|agent| agent["state"].clone())
        .collect()
}

#[test]
#[ignore = "needs root, and `.ci/services install`"]
fn programs_and_logs_cross_slow_network_encrypted() {
    let ([first, second, _third], switch) = start_three_hosts();
    let token = first.get_token();
    let secret = token.split('.').next().unwrap();
    switch
        .lock_state()
        .watched_texts
        .extend(["a private record", "a closure on", "FIRESTEEL", secret, "/plainly"].map(|item| (item.into(), false)));
    switch.lock_state().delay = Duration::from_millis(20);

    let id = start_spread_app(&first);
    let executors = first.list_json("executors");
    finish_spread_app(&first, &id);
    let logs = executors
        .iter()
        .map(|item| first.run_cli(&["logs", "--executor", item["id"].as_str().unwrap(), &id]).expect_success());
    assert_contains_all(&String::from_iter(logs), &["a closure on host2", "a closure on host3"]);

    // A user on another host needs the master's address and a token. curl also needs the certificate.
    let remote_variables = [("FIRESTEEL_MASTER", "10.9.0.1:5050"), ("FIRESTEEL_TOKEN", &token)];
    assert_eq!(
        run_to_completion(second.build_command("firesteel", &["submit", "hostname"]).envs(remote_variables))
            .expect_success(),
        "host1\n"
    );
    fs::copy(first.get_state_directory().join("certificate.pem"), second.get_path("master.pem")).unwrap();
    let get_status = |token, url| run_curl(second.build_command("curl", &["--cacert", "master.pem"]), token, url).0;
    assert_eq!(
        [get_status(&token, "https://10.9.0.1:5050/api/apps"), get_status("", "https://10.9.0.1:5050/api/apps")],
        [200, 401]
    );
    assert_eq!(get_status("", "http://10.9.0.1:5050/plainly"), 400);

    let switch_state = switch.lock_state();
    assert_eq!(
        Vec::from_iter(switch_state.watched_texts.iter().filter(|(_, is_seen)| **is_seen).map(|(text, _)| text)),
        ["/plainly"]
    );
    let is_allowed = |&(host, port): &(u8, u16)| (host, port) == (1, 5050) || (7100..7110).contains(&port);
    assert!(
        switch_state.syn_destinations.iter().all(is_allowed) && switch_state.syn_destinations.contains(&(3, 7100)),
        "{:?}",
        switch_state.syn_destinations
    );
}

#[test]
#[ignore = "needs root, and `.ci/services install`"]
fn unshared_file_is_distributed_or_reported() {
    let ([first, second, third], _switch) = start_three_hosts();
    first.write_file("input.txt", "flint\n".repeat(64));
    let submit = |arguments: &str| first.run_cli(&Vec::from_iter(["submit"].into_iter().chain(arguments.split(' '))));
    let missing_file_error = submit("./multi-host-app read-everywhere input.txt 3").expect_error_line();
    assert_contains_all(&missing_file_error, &["/srv/work/input.txt: host host", "cannot open it", "--file"]);
    assert!(!missing_file_error.contains("host1"), "{missing_file_error}");

    [&second, &third].iter().for_each(|host| host.write_file("input.txt", "steel\n".repeat(64)));
    assert_contains_all(
        &submit("./multi-host-app read-everywhere input.txt 3").expect_error_line(),
        &["input.txt", "has a file of its own"],
    );
    second.write_file("input.txt", "other\n");
    assert_eq!(
        submit("--file input.txt ./multi-host-app read-everywhere input.txt 3").expect_success(),
        "320 bytes on 3 executors\n"
    );

    for scenario in ["save-everywhere", "checkpoint-everywhere"] {
        let error = submit(&format!("./multi-host-app {scenario} out 3")).expect_error_line();
        assert_contains_all(&error, &["/srv/work/out", "host host", "does not share this directory"]);
    }
    let find_files = |host: &Cluster| {
        run_to_completion(&mut host.build_command("find", &["-type", "f", "!", "-name", "input.txt"])).expect_success()
    };
    assert_eq!([&first, &second, &third].map(find_files), ["", "", ""]);
}

#[test]
#[ignore = "needs root, and `.ci/services install`"]
fn partitioned_host_is_tolerated_and_reregisters() {
    let ([first, _second, _third], switch) = start_three_hosts();
    let id = start_spread_app(&first);
    [1, 2].into_iter().for_each(|other| switch.set_link_blocked(other, 3, true));
    assert!(!finish_spread_app(&first, &id).contains("host3"));
    wait_until("the master marks host3 as lost", || get_agent_states(&first, "host3").is_empty().then_some(()));
    [1, 2].into_iter().for_each(|other| switch.set_link_blocked(other, 3, false));
    wait_until("host3 reregisters", || (get_agent_states(&first, "host3") == ["healthy"]).then_some(()));
    first.wait_for_idle_agents();
}

#[test]
#[ignore = "needs root, and `.ci/services install`"]
fn partition_between_two_executors_is_tolerated() {
    let ([first, _second, _third], switch) = start_three_hosts();
    let id = start_spread_app(&first);
    switch.set_link_blocked(2, 3, true);
    finish_spread_app(&first, &id);
    assert_eq!(first.list_json("agents").len(), 3);
}

#[test]
#[ignore = "needs root, and `.ci/services install`"]
fn lost_host_blocks_are_recomputed_and_drained_host_blocks_migrate() {
    let ([first, mut second, mut third], _switch) = start_three_hosts();
    let id = start_spread_app(&first);
    // Kill the host's network link before its agent, so that no peer sees a connection close.
    (0..2).for_each(|daemon| third.kill_daemon(daemon));
    wait_until("the master marks host3 as lost", || get_agent_states(&first, "host3").is_empty().then_some(()));
    assert_contains_all(&first.run_cli(&["drain", "host2"]).stderr, &["is drained"]);
    assert!(wait_for_child(&mut second.daemons[1]).success());
    let computing_executors = finish_spread_app(&first, &id);
    assert!(computing_executors.contains("host2") && !computing_executors.contains("host3"), "{computing_executors}");
}
