//! An agent behind a slow link to its master.

use crate::harness::*;
use crate::logs::start_remote_agent;
use crate::mesos::{Framework, build_task};
use serde_json::{Value, json};
use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::sync::{Arc, RwLock};
use std::{fs, thread, time::Duration};

/// With `CHUNK_INTERVAL`, this limits each connection to 8 KiB/s in each direction.
const CHUNK_BYTES: usize = 512;
const CHUNK_INTERVAL: Duration = Duration::from_micros(62_500);

/// Starts a master, and an agent that connects through a slow proxy. Holding the returned lock for writing pauses the
/// master's replies.
fn start_slow_cluster() -> (Cluster, Arc<RwLock<()>>) {
    let mut cluster = Cluster::without_daemons();
    cluster.start_daemon(&["master", "--port", "0"]);
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let proxy_address = listener.local_addr().unwrap().to_string();
    let master_address = cluster.read_address();
    let downlink_pause = Arc::<RwLock<()>>::default();
    let pause = downlink_pause.clone();
    thread::spawn(move || {
        for agent in listener.incoming() {
            let agent = agent?;
            let master = TcpStream::connect(&master_address)?;
            spawn_slow_copy(agent.try_clone()?, master.try_clone()?, Arc::default());
            spawn_slow_copy(master, agent, pause.clone());
        }
        io::Result::Ok(())
    });
    start_remote_agent(&mut cluster, &proxy_address);
    (cluster, downlink_pause)
}

fn spawn_slow_copy(mut source: TcpStream, mut destination: TcpStream, pause: Arc<RwLock<()>>) {
    thread::spawn(move || {
        let mut chunk = [0; CHUNK_BYTES];
        while let Ok(length @ 1..) = source.read(&mut chunk) {
            drop(pause.read());
            destination.write_all(&chunk[..length])?;
            thread::sleep(CHUNK_INTERVAL);
        }
        destination.shutdown(Shutdown::Write)
    });
}

/// Writes the script `name`, padded to `length` bytes.
fn write_program(cluster: &Cluster, name: &str, script: &str, length: usize) {
    cluster.write_file(name, format!("#!/bin/sh\n{script}\n{}\n", "#".repeat(length)));
    fs::set_permissions(cluster.get_path(name), fs::Permissions::from_mode(0o755)).unwrap();
}

/// Asserts that the master has logged no loss of the agent. Then kills the agent, to show that a loss is logged.
fn assert_agent_was_never_lost(mut cluster: Cluster) {
    let is_loss_logged = |cluster: &Cluster| cluster.read_daemon_stderr().contains("agent left");
    assert!(!is_loss_logged(&cluster), "the master lost the agent");
    cluster.kill_daemon(1);
    wait_until("the master logs the loss of the agent", || is_loss_logged(&cluster).then_some(()));
}

#[tokio::test]
async fn slow_downloads_logs_and_reports_neither_time_out_nor_lose_the_agent() {
    let (cluster, _) = start_slow_cluster();
    // The download and the log upload each take longer than the request timeout of 30 s.
    write_program(&cluster, "large", "echo downloaded", 280_000);
    write_program(&cluster, "verbose", "head -c 330000 /dev/zero", 0);
    let [large, verbose] = ["./large", "./verbose"].map(|program| cluster.submit_detached(&[program]));

    // This executor's message takes longer than the agent timeout of 8 s.
    let mut framework = Framework::subscribe(&cluster, Value::Null).await;
    let offer = framework.next_offer().await;
    let data = "AAAA".repeat(25_000);
    for (kind, body) in [("SUBSCRIBE", Value::Null), ("MESSAGE", json!({"data": data}))] {
        let call = json!({"type": kind, "framework_id": offer["framework_id"], "executor_id": {"value": "e"}, kind.to_lowercase(): body});
        cluster.write_file(kind, call.to_string());
    }
    let script = "call() { curl -sfN --json @$1 $MESOS_AGENT_ENDPOINT/api/v1/executor >/dev/null; }
                  call SUBSCRIBE & until call MESSAGE; do sleep 0.1; done; wait";
    let executor = json!({"executor_id": {"value": "e"}, "command": {"value": script, "folder": cluster.get_path("")}});
    framework.launch_tasks(&offer, &[build_task(&offer, &json!({"executor": executor}))]).await;
    assert_eq!(framework.next_event("MESSAGE").await["data"], data);

    assert_eq!(cluster.run_cli(&["logs", "-f", &large]).expect_success(), "downloaded\n");
    assert_eq!(cluster.run_cli(&["logs", "-f", &verbose]).expect_success().len(), 330_000);
    assert_agent_was_never_lost(cluster);
}

#[test]
fn agent_stays_alive_while_replies_are_queued_and_kill_interrupts_a_download() {
    let (cluster, downlink_pause) = start_slow_cluster();
    write_program(&cluster, "huge", "true", 10 << 20);
    let id = cluster.submit_detached(&["./huge"]);
    // As on a link whose queue is full of the download, no reply arrives for longer than the agent timeout of 8 s.
    let paused = downlink_pause.write().unwrap();
    thread::sleep(Duration::from_secs(10));
    drop(paused);
    assert_contains_all(&cluster.run_cli(&["kill", &id]).stderr, &["is killed"]);
    assert_agent_was_never_lost(cluster);
}
