//! How draining, lost, stopped and unreachable agents are listed, and which of these states survive a master restart.

use crate::harness::*;
use crate::network_switch::Switch;
use rustix::process::Signal;
use serde_json::{Value, json};

fn get_agent(cluster: &Cluster, id: &str) -> Value {
    cluster.list_json("agents --all").into_iter().find(|agent| agent["id"] == id).expect("the agent should be listed")
}

fn wait_for_state(cluster: &Cluster, id: &str, state: &str) -> Value {
    wait_until(&format!("{id} is {state}"), || Some(get_agent(cluster, id)).filter(|agent| agent["state"] == state))
}

/// Starts an agent, and returns its id and its process id.
fn add_agent(cluster: &mut Cluster) -> (String, u32) {
    let known_ids = cluster.list_ids("agents");
    cluster.start_agent();
    let id = cluster.list_ids("agents").into_iter().find(|id| !known_ids.contains(id)).unwrap();
    (id.as_str().unwrap().into(), cluster.daemons.last().unwrap().id())
}

#[test]
fn drain_of_suspended_agent_fails_and_agent_stays_draining() {
    let mut cluster = Cluster::with_separate_daemons(0);
    let (id, pid) = add_agent(&mut cluster);
    send_signal(pid, Signal::STOP);
    let output = cluster.run_cli(&["drain", &id]);
    assert_eq!(output.code, Some(1), "{}", output.stderr);
    assert_contains_all(&output.stderr, &[&id, "not confirmed", "stays draining"]);

    cluster.restart_master();
    let agent = get_agent(&cluster, &id);
    assert_eq!([&agent["state"], &agent["draining"]], [&json!("lost"), &json!(true)]);
    assert_eq!(agent["reason"], "it stopped answering");
    assert_contains_all(&cluster.run_curl(&cluster.get_token(), "/", &[]).1, &["1 lost"]);
    let queued = cluster.submit_detached(&["true"]);
    send_signal(pid, Signal::CONT);
    assert_eq!(wait_for_state(&cluster, &id, "stopped")["reason"], "it was drained");
    assert!(wait_for_child(&mut cluster.daemons[1]).success());
    assert_eq!(cluster.get_app(&queued)["state"], "queued");
}

#[test]
fn drain_of_host_succeeds_despite_previously_lost_agent() {
    let mut cluster = Cluster::with_separate_daemons(0);
    let (lost_id, lost_pid) = add_agent(&mut cluster);
    send_signal(lost_pid, Signal::KILL);
    let hostname = wait_for_state(&cluster, &lost_id, "lost")["hostname"].take();
    let (connected_id, _) = add_agent(&mut cluster);
    cluster.run_cli(&["drain", hostname.as_str().unwrap()]).expect_success();
    assert_eq!(get_agent(&cluster, &connected_id)["state"], "stopped");
    assert_eq!(get_agent(&cluster, &lost_id)["draining"], true);
}

#[test]
fn drain_rejects_empty_id_prefix() {
    let cluster = Cluster::with_separate_daemons(1);
    for name in ["", "agent-"] {
        assert_contains_all(&cluster.run_cli(&["drain", name]).expect_error_line(), &["no agent or host is named"]);
    }
    assert_eq!(cluster.list_json("agents")[0]["draining"], false);
}

#[test]
fn draining_and_suspended_agents_survive_master_restart() {
    let mut cluster = Cluster::with_separate_daemons(0);
    let (draining_id, _) = add_agent(&mut cluster);
    let running = cluster.submit_detached(&["sh", "-c", "echo; until [ -e release ]; do sleep 0.01; done"]);
    cluster.wait_for_output(&running);
    let (suspended_id, suspended_pid) = add_agent(&mut cluster);
    let drain_path = format!("/api/agents/{draining_id}/drain");
    assert_eq!(cluster.run_curl(&cluster.get_token(), &drain_path, &["-X", "POST"]).0, 200);
    send_signal(suspended_pid, Signal::STOP);

    cluster.restart_master();
    assert_eq!(get_agent(&cluster, &suspended_id)["state"], "lost");
    wait_for_state(&cluster, &draining_id, "draining");
    let queued = cluster.submit_detached(&["true"]);
    assert_eq!(cluster.get_app(&queued)["state"], "queued");
    let status: Value = serde_json::from_str(&cluster.run_cli(&["status", "--json"]).expect_success()).unwrap();
    assert_eq!([&status["free"]["cpus"], &status["unavailable"]["cpus"]], [0.0, 1.0]);

    cluster.write_file("release", "");
    wait_for_state(&cluster, &draining_id, "stopped");
    send_signal(suspended_pid, Signal::CONT);
    cluster.run_cli(&["wait", &queued]).expect_success();
    assert_eq!(get_agent(&cluster, &suspended_id)["state"], "healthy");
}

#[test]
fn terminated_agent_is_stopped_and_killed_agent_is_lost() {
    let mut cluster = Cluster::with_separate_daemons(0);
    let (stopped_id, stopped_pid) = add_agent(&mut cluster);
    let (killed_id, killed_pid) = add_agent(&mut cluster);
    send_signal(stopped_pid, Signal::TERM);
    let stopped = wait_for_state(&cluster, &stopped_id, "stopped");
    assert!(stopped["reason"] == "it was shut down" && stopped["left_at"].is_f64(), "{stopped}");
    assert_contains_all(
        &cluster.run_curl(&cluster.get_token(), "/", &[]).1,
        &["All are answering", "it was shut down"],
    );
    send_signal(killed_pid, Signal::KILL);
    wait_for_state(&cluster, &killed_id, "lost");

    cluster.restart_master();
    assert_eq!(get_agent(&cluster, &stopped_id)["reason"], stopped["reason"]);
    assert_contains_all(
        &cluster.run_cli(&["agents", "--all"]).expect_success(),
        &["it was shut down", "connection to the master closed"],
    );
    assert_contains_all(&cluster.run_cli(&["status"]).expect_success(), &["1 lost, 1 stopped"]);

    let (connected_id, _) = add_agent(&mut cluster);
    let delete_agent =
        |id: &str| cluster.run_curl(&cluster.get_token(), &format!("/api/agents/{id}"), &["-X", "DELETE"]).0;
    assert_eq!([delete_agent(&connected_id), delete_agent(&killed_id), delete_agent(&killed_id)], [409, 200, 404]);
    cluster.restart_master();
    assert!(!cluster.list_ids("agents --all").contains(&json!(killed_id)));
}

#[test]
fn agent_with_unreachable_advertised_address_gets_no_work() {
    let mut cluster = Cluster::with_separate_daemons(0);
    cluster.start_daemon(&["agent", "--cpus", "1", "--mem", "2g", "--bind", "127.0.0.1", "--advertise", "127.0.0.2"]);
    let agent = cluster.list_json("agents").remove(0);
    assert_eq!(agent["state"], "unreachable");
    assert_contains_all(
        &cluster.run_cli(&["agents"]).expect_success(),
        &["cannot connect to its own address 127.0.0.2:", "--advertise"],
    );
    let id = cluster.submit_detached(&["firesteel", "example", "sleep", "2", "1"]);
    assert_contains_all(cluster.get_app(&id)["reason"].as_str().unwrap(), &["is unreachable", "127.0.0.2:"]);
    cluster.start_agent();
    cluster.run_cli(&["wait", &id]).expect_success();
}

#[test]
#[ignore = "needs root, and `.ci/services install`"]
fn agent_is_unreachable_until_other_hosts_can_connect() {
    let switch = Switch::default();
    let [mut first, mut second] = [1, 2].map(|number| switch.add_host(number));
    first.start_daemon(&["up", "--bind", "0.0.0.0", "--cpus", "1", "--mem", "1g"]);
    std::os::unix::fs::symlink(MULTI_HOST_APP, first.get_path("multi-host-app")).unwrap();
    let run_ip = |host: &Cluster, args: &str| {
        run_to_completion(&mut host.build_command("ip", &Vec::from_iter(args.split(' ')))).expect_success()
    };
    // The switch delivers packets for this address to the second host, but the first host has no route to it.
    run_ip(&second, "address add 10.8.0.2/32 dev lo");
    let join_command = first.run_cli(&["join-token", "--command"]).expect_success();
    let script = format!("exec env {} --cpus 1 --mem 2g --advertise 10.8.0.2", join_command.trim());
    second.start_command(second.build_command("sh", &["-c", &script]));
    let id = first.list_json("agents").into_iter().find(|agent| agent["hostname"] == "host2").unwrap()["id"].take();
    let id = id.as_str().unwrap();

    let agent = wait_for_state(&first, id, "unreachable");
    assert_contains_all(agent["reason"].as_str().unwrap(), &["host host1 cannot connect to 10.8.0.2:"]);
    wait_until("drivers avoid the unreachable agent", || {
        (first.run_cli(&["submit", "hostname"]).expect_success() == "host1\n").then_some(())
    });
    run_ip(&first, "route add 10.8.0.2/32 dev wire");
    wait_for_state(&first, id, "healthy");
    assert_contains_all(
        &first.wait_for_output(&first.submit_detached(&["./multi-host-app", "spread", "2"])),
        &["host1", "host2"],
    );
}
