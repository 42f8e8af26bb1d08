//! App output on a small or full disk, and the limits on the logs and sandboxes of exited processes.

use crate::harness::*;
use crate::mesos::{Framework, build_resources, build_task};
use serde_json::{Value, json};
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

const MIB: u64 = 1 << 20;

/// A small tmpfs.
struct SmallDisk(PathBuf);

impl SmallDisk {
    fn mount(directory: PathBuf, size_mib: u64) -> Self {
        fs::create_dir_all(&directory).unwrap();
        let options = format!("size={size_mib}m,mode=700");
        run_to_completion(Command::new("mount").args(["-t", "tmpfs", "-o", &options, "tmpfs"]).arg(&directory))
            .expect_success();
        Self(directory)
    }

    fn get_used_bytes(&self) -> u64 {
        let usage = rustix::fs::statvfs(&self.0).unwrap();
        (usage.f_blocks - usage.f_bfree) * usage.f_frsize
    }

    fn fill(&self) {
        let error = std::io::copy(&mut std::io::repeat(1), &mut File::create(self.0.join("filler")).unwrap());
        assert_eq!(error.unwrap_err().kind(), std::io::ErrorKind::StorageFull);
    }

    fn remove_filler(&self) {
        fs::remove_file(self.0.join("filler")).unwrap();
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg("--lazy").arg(&self.0).status();
    }
}

/// Starts an agent with its own state directory, which therefore sends its logs to the master at `master_address`.
pub fn start_remote_agent(cluster: &mut Cluster, master_address: &str) {
    let mut agent = cluster.build_command("firesteel", &["agent", "--cpus", "1", "--mem", "1g"]);
    agent.env("FIRESTEEL_HOME", cluster.get_path("agent-home"));
    agent.env("FIRESTEEL_MASTER", master_address).env("FIRESTEEL_TOKEN", cluster.get_token());
    cluster.start_command(agent);
}

fn start_master_and_agent(cluster: &mut Cluster, is_remote: bool) {
    cluster.start_daemon(&["master", "--port", "0"]);
    let address = cluster.read_address();
    if is_remote { start_remote_agent(cluster, &address) } else { cluster.start_agent() }
}

/// Starts an app that prints `seq 200000` once the file `print` exists, and then creates `printed`.
fn start_delayed_printer(cluster: &Cluster) -> String {
    let script = "echo ready >&2; until [ -e print ]; do sleep 0.05; done; seq 200000; touch printed";
    let id = cluster.submit_detached(&["sh", "-c", script]);
    wait_until("the app runs", || Some(()).filter(|()| cluster.run_cli(&["logs", &id]).stderr == "ready\n"));
    id
}

fn print_while_disk_is_full(cluster: &Cluster, disk: &SmallDisk) {
    disk.fill();
    cluster.write_file("print", "");
    wait_until("the app has printed", || cluster.get_path("printed").exists().then_some(()));
    wait_until("a write has failed", || cluster.read_daemon_stderr().find("waits for disk space"));
}

#[test]
#[ignore = "needs root, to mount a small disk"]
fn output_larger_than_agent_disk_is_forwarded_and_removed() {
    let mut cluster = Cluster::without_daemons();
    let disk = SmallDisk::mount(cluster.get_path("agent-home"), 8);
    start_master_and_agent(&mut cluster, true);
    let script = "set -o pipefail; firesteel submit head -c 80M /dev/zero | wc -c";
    assert_eq!(
        run_to_completion(&mut cluster.build_command("bash", &["-c", script])).expect_success().trim(),
        (80 * MIB).to_string()
    );
    wait_until("the agent's copy of the log is removed", || (disk.get_used_bytes() < 200 << 10).then_some(()));
    assert_eq!(cluster.run_cli(&["submit", "echo", "later"]).expect_success(), "later\n");

    // On a full disk, a cached program still prints its output, and a program that cannot be stored fails with an
    // error.
    disk.fill();
    assert_eq!(cluster.run_cli(&["submit", "echo", "still"]).expect_success(), "still\n");
    let output = cluster.run_cli(&["submit", "seq", "3"]);
    assert_eq!(output.code, Some(127));
    assert_contains_all(&output.expect_error_line(), &["cannot start", "No space left"]);
    let id = cluster.list_ids("apps").pop().unwrap();
    assert_contains_all(
        &cluster.run_cli(&["wait", id.as_str().unwrap()]).expect_error_line(),
        &["could not start", "No space left"],
    );
}

#[test]
#[ignore = "needs root, to mount a small disk"]
fn output_arrives_once_master_disk_has_space() {
    for is_remote in [true, false] {
        let mut cluster = Cluster::without_daemons();
        let disk = SmallDisk::mount(cluster.get_state_directory(), 32);
        start_master_and_agent(&mut cluster, is_remote);
        let id = start_delayed_printer(&cluster);
        print_while_disk_is_full(&cluster, &disk);
        disk.remove_filler();
        let expected = String::from_iter((1..=200_000).map(|number| format!("{number}\n")));
        assert!(cluster.run_cli(&["logs", "-f", &id]).expect_success() == expected, "is_remote: {is_remote}");
    }
}

#[test]
#[ignore = "needs root, to mount a small disk"]
fn undelivered_output_of_stopping_agent_is_reported() {
    let mut cluster = Cluster::without_daemons();
    let disk = SmallDisk::mount(cluster.get_state_directory().join("logs"), 32);
    start_master_and_agent(&mut cluster, true);
    let id = start_delayed_printer(&cluster);
    print_while_disk_is_full(&cluster, &disk);
    send_signal(cluster.daemons[1].id(), rustix::process::Signal::TERM);
    assert_contains_all(&cluster.run_cli(&["logs", "-f", &id]).expect_success(), &["1288895 bytes were dropped here"]);
    let (_, log) = cluster.run_curl(&cluster.get_token(), &format!("/api/apps/{id}/stdout"), &[]);
    assert_contains_all(&log, &["1288895 bytes were dropped here"]);
}

#[test]
#[ignore = "needs root, to mount a small disk"]
fn app_ends_and_reports_dropped_output_on_read_only_disk() {
    for is_remote in [true, false] {
        let mut cluster = Cluster::without_daemons();
        let disk = SmallDisk::mount(cluster.get_state_directory().join("logs"), 32);
        start_master_and_agent(&mut cluster, is_remote);
        let id = start_delayed_printer(&cluster);
        wait_until("the disk is remounted", || {
            let output = run_to_completion(Command::new("mount").args(["-o", "remount,ro"]).arg(&disk.0));
            (output.code == Some(0)).then_some(())
        });
        cluster.write_file("print", "");
        cluster.run_cli(&["wait", &id]).expect_success();
        assert_contains_all(&cluster.run_cli(&["logs", &id]).expect_success(), &["1288895 bytes were dropped here"]);
        assert_contains_all(&cluster.read_daemon_stderr(), &["the rest of a log is dropped", "Read-only file system"]);
    }
}

#[test]
#[ignore = "needs root, to mount a small disk"]
fn pending_output_of_killed_app_does_not_recreate_removed_logs() {
    let mut cluster = Cluster::without_daemons();
    let disk = SmallDisk::mount(cluster.get_state_directory().join("logs"), 32);
    start_master_and_agent(&mut cluster, false);
    let id = start_delayed_printer(&cluster);
    print_while_disk_is_full(&cluster, &disk);
    cluster.run_cli(&["kill", &id]).expect_success();
    let app_directory = disk.0.join(&id);
    fs::remove_dir_all(&app_directory).unwrap();
    wait_until("the writer has stopped", || cluster.read_daemon_stderr().find("the rest of a log is dropped"));
    assert!(!app_directory.exists());
}

#[test]
#[ignore = "needs root, to mount a small disk"]
fn large_logs_do_not_fill_shared_state_directory() {
    let mut cluster = Cluster::without_daemons();
    let disk = SmallDisk::mount(cluster.get_state_directory(), 24);
    start_master_and_agent(&mut cluster, false);
    let mut ids = Vec::new();
    for _ in 0..5 {
        let id = cluster.submit_detached(&["sh", "-c", "head -c 40M /dev/zero; echo last line"]);
        cluster.run_cli(&["wait", &id]).expect_success();
        ids.push(id);
    }
    for id in ids {
        let log = cluster.run_cli(&["logs", &id]).expect_success();
        assert!(log.contains("bytes were dropped here") && log.ends_with("last line\n"));
    }
    assert!(disk.get_used_bytes() < 23 * MIB);
    assert_eq!(cluster.run_cli(&["submit", "echo", "later"]).expect_success(), "later\n");
}

#[test]
fn submit_fails_if_output_was_dropped() {
    let cluster = Cluster::with_small_log_limit();
    let producer = "firesteel submit sh -c 'head -c 60M /dev/zero; touch printed'";
    let script = format!("set -o pipefail; {producer} | (until [ -e printed ]; do sleep 0.05; done; cat >/dev/null)");
    let output = run_to_completion(&mut cluster.build_command("bash", &["-c", &script]));
    assert_eq!(output.code, Some(1));
    assert_contains_all(&output.stderr, &["bytes of its stdout were dropped"]);
}

fn count_entries(directory: &Path, is_counted: impl Fn(&str) -> bool) -> usize {
    fs::read_dir(directory)
        .unwrap()
        .filter(|entry| is_counted(entry.as_ref().unwrap().file_name().to_str().unwrap()))
        .count()
}

#[tokio::test]
async fn only_latest_executors_keep_sandboxes_and_logs() {
    for is_remote in [false, true] {
        let mut cluster = Cluster::without_daemons();
        start_master_and_agent(&mut cluster, is_remote);
        let mut framework = Framework::subscribe(&cluster, Value::Null).await;
        let offer = framework.next_offer().await;
        let create_task = |number: usize| {
            let id = json!({"value": number.to_string()});
            let executor = json!({"executor_id": id, "command": {"value": "echo $MESOS_SANDBOX"}});
            build_task(&offer, &json!({"task_id": id, "resources": build_resources(0.01, 1.0), "executor": executor}))
        };
        framework.launch_tasks(&offer, &Vec::from_iter((1..=30).map(create_task))).await;
        for _ in 0..30 {
            framework.next_event("FAILURE").await;
        }

        let id = cluster.list_ids("apps")[0].as_str().unwrap().to_string();
        let token = cluster.get_token();
        let responses =
            (1..=30).map(|number| cluster.run_curl(&token, &format!("/api/apps/{id}/stdout?executor={number}"), &[]));
        let kept_logs = Vec::from_iter(responses.filter(|(status, _)| *status == 200).map(|(_, log)| log));
        assert_eq!(kept_logs.len(), 20);
        let app_directory = Path::new(kept_logs[0].trim()).parent().unwrap();
        let count_sandboxes = || count_entries(app_directory, |name| name.parse::<u64>().is_ok());
        let count_log_files =
            || count_entries(&cluster.get_state_directory().join("logs").join(&id), |name| name.ends_with(".stdout"));
        wait_until("the oldest sandboxes and logs are removed", || {
            ((count_sandboxes(), count_log_files()) == (20, 20)).then_some(())
        });
    }
}
