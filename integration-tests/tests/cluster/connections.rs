//! Timeouts and limits of the master's and the agent's HTTP servers.

use crate::harness::*;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::{thread, time::Duration};

/// A connection count above the limit of 64 that each server of [`start_small_cluster`] has.
const EXCESS_CONNECTION_COUNT: usize = 80;

fn start_small_cluster() -> Cluster {
    let mut cluster = Cluster::without_daemons();
    for daemon in ["master --port 0", "agent --cpus 1 --mem 1g"] {
        cluster.start_command(cluster.build_command("sh", &["-c", &format!("ulimit -n 256; exec firesteel {daemon}")]));
    }
    cluster
}

fn get_agent_address(cluster: &Cluster) -> String {
    cluster.list_json("agents")[0]["address"].as_str().unwrap().into()
}

fn format_request(request_line: &str, token: &str, headers: &str) -> String {
    format!("{request_line} HTTP/1.1\r\nhost: localhost\r\nauthorization: Bearer {token}\r\n{headers}\r\n")
}

fn send_text(address: &str, text: &str) -> TcpStream {
    let mut stream = TcpStream::connect(address).unwrap();
    stream.set_read_timeout(Some(TIMEOUT)).unwrap();
    stream.write_all(text.as_bytes()).unwrap();
    stream
}

/// Returns the status line and the headers.
fn read_response_head(stream: &TcpStream) -> String {
    let lines = BufReader::new(stream).lines().map(Result::unwrap);
    Vec::from_iter(lines.take_while(|line| !line.is_empty())).join("\n")
}

#[test]
fn anonymous_connections_do_not_lock_out_the_master_or_the_agent() {
    let cluster = start_small_cluster();
    let mut connections = Vec::new();
    for address in [cluster.read_address(), get_agent_address(&cluster)] {
        for text in ["", "GET /health HTTP/1.1\r\nhost:", "GET /health HTTP/1.1\r\nhost: localhost\r\n\r\n"] {
            connections.extend((0..EXCESS_CONNECTION_COUNT).map(|_| send_text(&address, text)));
        }
    }
    cluster.run_cli(&["status"]).expect_success();
    cluster.run_cli(&["submit", "firesteel", "example", "sleep", "2", "1"]).expect_success();
}

#[test]
fn log_followers_lock_out_neither_tenants_nor_agents() {
    let mut cluster = start_small_cluster();
    let id = cluster.submit_detached(&["sleep", "100"]);
    let request = format_request(&format!("GET /api/apps/{id}/stdout?follow=true"), &cluster.get_token(), "");
    let mut followers = Vec::new();
    let mut responses = Vec::new();
    for _ in 0..EXCESS_CONNECTION_COUNT {
        let follower = send_text(&cluster.read_address(), &request);
        responses.push(read_response_head(&follower));
        followers.push(follower);
    }
    assert_contains_all(&responses[0], &["200 OK"]);
    assert_contains_all(&responses[EXCESS_CONNECTION_COUNT - 1], &["503"]);

    cluster.run_cli(&["status"]).expect_success();
    cluster.start_agent();
    let mut guest_submit = cluster.build_command("firesteel", &["submit", "echo", "served"]);
    guest_submit.env("FIRESTEEL_TOKEN", cluster.add_tenant(&["guest"]));
    assert_eq!(run_to_completion(&mut guest_submit).expect_success(), "served\n");
    cluster.run_cli(&["kill", &id]).expect_success();
}

#[test]
fn incomplete_bodies_do_not_lock_out_their_own_tenant() {
    let cluster = start_small_cluster();
    let id = cluster.submit_detached(&["sleep", "100"]);
    let request = format_request("POST /api/apps", &cluster.get_token(), "content-length: 100\r\n") + "{";
    let _connections =
        Vec::from_iter((0..EXCESS_CONNECTION_COUNT).map(|_| send_text(&cluster.read_address(), &request)));
    cluster.run_cli(&["kill", &id]).expect_success();
}

#[test]
fn stalled_connections_time_out_and_active_ones_do_not() {
    let cluster = Cluster::with_agents(1);
    let master = cluster.read_address();
    let token = cluster.get_token();
    let id = cluster.submit_detached(&["sh", "-c", "until [ -e finish ]; do sleep 0.1; done; echo finished"]);
    let follow_request =
        format_request(&format!("GET /api/apps/{id}/stdout?follow=true"), &token, "connection: close\r\n");
    let mut follower = send_text(&master, &follow_request);

    // A Mesos client makes one call now, and the next on the same connection after the timeout.
    let format_call = |headers: &str, body: &str| {
        let headers = format!("{headers}content-type: application/json\r\ncontent-length: {}\r\n", body.len());
        format_request("POST /api/v1/scheduler", &token, &headers) + body
    };
    let subscribe = r#"{"type": "SUBSCRIBE", "subscribe": {"framework_info": {"user": "", "name": "idle"}}}"#;
    let subscription = send_text(&master, &format_call("", subscribe));
    let head = read_response_head(&subscription);
    let stream_header = head.lines().find(|line| line.starts_with("mesos-stream-id")).unwrap();
    let framework_id = &cluster.get_json("/state")["frameworks"][0]["id"];
    let revive = format!(r#"{{"type": "REVIVE", "framework_id": {{"value": {framework_id}}}}}"#);
    let revive = format_call(&format!("{stream_header}\r\n"), &revive);
    let mut mesos_client = send_text(&master, &revive);
    assert_contains_all(&read_response_head(&mesos_client), &["202"]);

    let mut stalled = Vec::new();
    for address in [&master, &get_agent_address(&cluster)] {
        stalled.push((send_text(address, ""), ""));
        stalled.push((send_text(address, "GET /health HTTP/1.1\r\nhost:"), ""));
        stalled.push((send_text(address, &format_request("GET /health", &token, "")), "200 OK"));
    }
    stalled
        .push((send_text(&master, &(format_request("POST /api/apps", &token, "content-length: 9\r\n") + "{")), "408"));

    // At one byte per second, the upload lasts longer than the timeout of 30 s.
    let body = format!("{:33}", r#"{"command": ["true"]}"#);
    let mut slow_upload = send_text(&master, &format_request("POST /api/apps", &token, "content-length: 33\r\n"));
    for byte in body.bytes() {
        thread::sleep(Duration::from_secs(1));
        slow_upload.write_all(&[byte]).unwrap();
    }
    assert_contains_all(&read_response_head(&slow_upload), &["201"]);

    for (mut stream, expected) in stalled {
        let mut response = String::new();
        stream.read_to_string(&mut response).expect("the server should close the stalled connection");
        assert_contains_all(&response, &[expected]);
    }
    mesos_client.write_all(revive.as_bytes()).unwrap();
    assert_contains_all(&read_response_head(&mesos_client), &["202"]);
    cluster.write_file("finish", "");
    let mut log = String::new();
    follower.read_to_string(&mut log).unwrap();
    assert_contains_all(&log, &["finished"]);
}

#[test]
fn oversized_upload_is_rejected_before_its_body() {
    let cluster = Cluster::with_agents(1);
    let length = (2_u64 << 30) + 1;
    let cases = [
        (format!("PUT /api/programs/{}", "0".repeat(64)), "application/octet-stream"),
        ("POST /api/apps".into(), "multipart/form-data; boundary=x"),
        ("POST /api/apps".into(), "application/json"),
        ("POST /api/v1/scheduler".into(), "application/json"),
    ];
    for (request_line, content_type) in cases {
        let headers = format!("content-type: {content_type}\r\ncontent-length: {length}\r\n");
        let stream = send_text(&cluster.read_address(), &format_request(&request_line, &cluster.get_token(), &headers));
        assert_contains_all(&read_response_head(&stream), &["413"]);
    }

    std::fs::File::create(cluster.get_path("huge")).unwrap().set_len(length).unwrap();
    run_to_completion(&mut cluster.build_command("chmod", &["+x", "huge"])).expect_success();
    assert_contains_all(&cluster.run_cli(&["submit", "./huge"]).expect_error_line(), &["huge", "the limit is 2 GiB"]);
}
