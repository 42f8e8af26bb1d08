//! The features of multi-host clusters that work on loopback: tokens, certificates, versions, files and draining.

use crate::harness::*;
use serde_json::json;
use std::io::{Read, Write};
use std::{fs, net::TcpListener};

fn build_agent_command(host: &Cluster, master: &str, token: &str) -> std::process::Command {
    let mut agent = host.build_command("firesteel", &["agent", "--cpus", "1", "--mem", "1g"]);
    agent.env("FIRESTEEL_MASTER", master).env("FIRESTEEL_TOKEN", token.trim());
    agent
}

#[test]
fn join_token_only_registers_agents() {
    let (master, mut host) = (Cluster::with_separate_daemons(0), Cluster::without_daemons());
    let old_token = master.run_cli(&["join-token"]).expect_success();
    assert_eq!(master.run_curl(old_token.trim(), "/api/apps", &[]).0, 401);
    let new_token = master.run_cli(&["join-token", "--replace"]).expect_success();
    assert_contains_all(
        &run_to_completion(&mut build_agent_command(&host, &master.read_address(), &old_token)).expect_error_line(),
        &["firesteel join-token"],
    );
    host.start_command(build_agent_command(&host, &master.read_address(), &new_token));

    let id = master.submit_detached(&["echo", "remote output"]);
    master.run_cli(&["wait", &id]).expect_success();
    drop(host);
    assert_eq!(master.run_cli(&["logs", &id]).expect_success(), "remote output\n");
}

#[test]
fn custom_certificate_is_used_and_token_pins_its_key() {
    let (mut master, mut host) = (Cluster::without_daemons(), Cluster::without_daemons());
    for name in ["ours", "other"] {
        let identity = rcgen::generate_simple_self_signed(["localhost".into()]).unwrap();
        master.write_file(&format!("{name}.pem"), identity.cert.pem());
        master.write_file(&format!("{name}.key"), identity.signing_key.serialize_pem());
    }
    let port = reserve_port().to_string();
    let build_master_args = |certificate, key| ["master", "--port", &port, "--tls-cert", certificate, "--tls-key", key];
    assert_contains_all(
        &master.run_cli(&build_master_args("ours.pem", "other.key")).expect_error_line(),
        &["other.key is not the key", "ours.pem"],
    );
    master.start_daemon(&build_master_args("ours.pem", "ours.key"));
    let (url, token) = (format!("https://localhost:{port}"), master.run_cli(&["join-token"]).expect_success());
    assert_eq!(run_curl(master.build_command("curl", &["--cacert", "ours.pem"]), "", &format!("{url}/health")).0, 200);
    host.start_command(build_agent_command(&host, &url, &token));
    assert_eq!(master.run_cli(&["submit", "firesteel", "example", "sleep", "2", "1"]).code, Some(0));

    master.kill_daemon(0);
    master.start_daemon(&build_master_args("other.pem", "other.key"));
    assert_contains_all(
        &run_to_completion(&mut build_agent_command(&host, &url, &token)).expect_error_line(),
        &["cannot verify that"],
    );
}

#[test]
fn incompatible_daemon_versions_reject_each_other() {
    let cluster = Cluster::with_separate_daemons(0);
    assert!(cluster.run_cli(&["--version"]).expect_success().starts_with(concat!(
        "firesteel ",
        env!("CARGO_PKG_VERSION"),
        " ("
    )));
    let version_info = json!({"version": "1.11.0", "firesteel_version": "9.0.0", "daemon_protocol": 99});
    let (status, body) =
        cluster.run_curl(&cluster.get_token(), "/api/agents", &["-d", &json!({"release": version_info}).to_string()]);
    assert_eq!(status, 409);
    assert_contains_all(&body, &["the agent is firesteel 9.0.0 (protocol 99)", "install one version"]);

    let newer_master = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = newer_master.local_addr().unwrap().to_string();
    std::thread::spawn(move || {
        let mut connection = newer_master.accept().unwrap().0;
        connection
            .read(&mut [0; 4096])
            .and_then(|_| write!(connection, "HTTP/1.1 200 OK\r\nconnection: close\r\n\r\n{version_info}"))
    });
    assert_contains_all(
        &run_to_completion(&mut build_agent_command(&cluster, &address, "any")).expect_error_line(),
        &["the master is firesteel 9.0.0 (protocol 99)"],
    );
}

#[test]
fn distributed_files_keep_relative_paths() {
    let (cluster, other_host) = (Cluster::with_agents(1), Cluster::without_daemons());
    fs::create_dir(cluster.get_path("in")).unwrap();
    cluster.write_file("in/near.txt", "flint\n");
    cluster.write_file("here.txt", "tinder\n");
    other_host.write_file("far.txt", "steel\n");
    let outside_path = other_host.get_path("far.txt").to_str().unwrap().to_string();
    assert_eq!(
        cluster
            .run_cli(&["submit", "--file", "./in/near.txt", "--file", &outside_path, "cat", "in/near.txt", "far.txt"])
            .expect_success(),
        "flint\nsteel\n"
    );
    cluster
        .run_cli(&["submit", "--file", &outside_path, MULTI_HOST_APP, "copy", "far.txt,*.txt", "out", "1"])
        .expect_success();
    assert_eq!(fs::read_to_string(cluster.get_path("out/part-00000")).unwrap(), "steel\ntinder\n");

    cluster.write_file("far.txt", "another");
    for (files, expected_error) in [
        ([&*outside_path, "far.txt"], "two files"),
        ([&outside_path, "in"], "is a directory"),
        ([&outside_path, "none"], "cannot read none"),
    ] {
        assert_contains_all(
            &cluster.run_cli(&["submit", "--file", files[0], "--file", files[1], "true"]).expect_error_line(),
            &[expected_error],
        );
    }
}

#[test]
fn drain_migrates_locally_checkpointed_blocks() {
    let mut cluster = Cluster::with_separate_daemons(0);
    cluster.start_daemon(&["agent", "--cpus", "1", "--mem", "1g"]);
    let mut app = cluster.build_command(MULTI_HOST_APP, &["spread", "1", "local-checkpoint"]);
    app.env("FIRESTEEL_MASTER", cluster.read_address());
    cluster.start_command(app);

    // The drain waits, because no other agent can receive the blocks yet.
    let first_agent_id = cluster.list_json("agents")[0]["id"].as_str().unwrap().to_string();
    assert_contains_all(&cluster.run_cli(&["drain", "nobody"]).expect_error_line(), &["firesteel agents"]);
    assert_eq!(
        cluster.run_curl(&cluster.get_token(), &format!("/api/agents/{first_agent_id}/drain"), &["-X", "POST"]).0,
        200
    );
    assert_eq!(cluster.list_json("agents")[0]["state"], "draining");
    cluster.start_agent();
    assert!(wait_for_child(&mut cluster.daemons[1]).success());

    cluster.write_file("continue", "");
    let output = std::io::read_to_string(cluster.daemons[2].stdout.take().unwrap()).unwrap();
    assert!(output.ends_with("\n1128\n"), "{output}");
}

#[test]
fn drain_waits_for_command_until_deadline() {
    let cluster = Cluster::with_agents(1);
    let id = cluster.submit_detached(&["sh", "-c", "echo; sleep 600"]);
    cluster.wait_for_output(&id);
    cluster
        .run_cli(&["drain", cluster.list_json("agents")[0]["id"].as_str().unwrap(), "--deadline", "200ms"])
        .expect_success();
    assert_contains_all(&cluster.run_cli(&["wait", &id]).stderr, &["to drain its agent"]);
    assert!(cluster.list_json("agents").is_empty());
}

#[test]
fn job_on_only_agent_finishes_before_drain() {
    let cluster = Cluster::with_agents(1);
    cluster.write_file("input", "flint\nwait\nsteel\n");
    let id = cluster.submit_detached(&[MULTI_HOST_APP, "copy", "input", "out", "3"]);
    wait_until("the app's job runs", || cluster.get_path("waiting").exists().then_some(()));
    let path = format!("/api/agents/{}/drain", cluster.list_json("agents")[0]["id"].as_str().unwrap());
    cluster.run_curl(&cluster.get_token(), &path, &["-X", "POST"]);
    cluster.write_file("continue", "");
    cluster.run_cli(&["wait", &id]).expect_success();
    wait_until("the agent has exited", || cluster.list_json("agents").is_empty().then_some(()));
}

#[test]
fn driver_restarts_on_other_agent_at_drain_deadline() {
    let mut cluster = Cluster::with_separate_daemons(1);
    let (id, first_agent_id) =
        (cluster.submit_detached(&[MULTI_HOST_APP, "spread", "1"]), cluster.list_ids("agents").remove(0));
    cluster.wait_for_output(&id);
    cluster.start_agent();
    cluster.run_cli(&["drain", first_agent_id.as_str().unwrap(), "--deadline", "0s"]).expect_success();
    cluster.write_file("continue", "");
    assert!(cluster.run_cli(&["logs", "-f", &id]).expect_success().ends_with("\n1128\n"));
    assert_eq!(cluster.get_app(&id)["attempts"], 2);
}
