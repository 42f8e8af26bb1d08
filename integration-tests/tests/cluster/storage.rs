//! Memory limits, corrupt blocks, full disks and replicas.

use crate::harness::*;
use rustix::process::Signal;
use std::fs;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;

/// Returns the `/proc` paths of the unlinked spill files that the first executor has open.
fn list_spill_files(cluster: &Cluster) -> Vec<PathBuf> {
    let descriptors = fs::read_dir(format!("/proc/{}/fd", cluster.list_json("executors")[0]["pid"]))
        .unwrap()
        .map(|entry| entry.unwrap().path());
    descriptors
        .filter(|file| fs::read_link(file).is_ok_and(|target| target.starts_with(cluster.get_state_directory())))
        .collect()
}

#[test]
fn job_larger_than_memory_limit_finishes() {
    let mut cluster = Cluster::without_daemons();
    cluster.start_daemon(&["up", "--port", "0", "--cpus", "2", "--mem", "256m"]);
    let output = cluster.run_cli(&["submit", "--mem", "256m", TEST_APP, "sort-and-join", "600"]).expect_success();
    assert_eq!(output, format!("{}\n", 600 << 20));
}

#[test]
fn corrupt_blocks_are_recomputed_and_dropped_rdds_free_disk() {
    let cluster = Cluster::with_agents(1);
    let id = cluster.submit_detached(&[TEST_APP, "on-disk"]);
    let before = cluster.wait_for_output(&id);
    let [file] = &list_spill_files(&cluster)[..] else { panic!("expected exactly one spill file") };
    let spill_file = fs::File::options().write(true).open(file).unwrap();
    (0..spill_file.metadata().unwrap().len())
        .step_by(50)
        .for_each(|offset| spill_file.write_all_at(b"?", offset).unwrap());
    cluster.write_file("corrupted", "");

    let after = wait_until("the app prints its sums again", || {
        Some(cluster.run_cli(&["logs", &id]).expect_success()).filter(|output| output.len() > before.len())
    });
    assert_eq!(after, before.repeat(2));
    let count_disk_blocks = || {
        list_spill_files(&cluster)
            .iter()
            .map(|file| fs::metadata(file).map_or(0, |metadata| metadata.blocks()))
            .sum::<u64>()
    };
    // The file system may keep a block or two for its own index.
    wait_until("the space is freed", || (count_disk_blocks() <= 16).then_some(()));
    cluster.write_file("stop", "");
    cluster.run_cli(&["wait", &id]).expect_success();
}

/// Returns a command whose files cannot grow past 2 MiB.
fn build_size_limited_command(cluster: &Cluster, command: &str) -> std::process::Command {
    cluster.build_command("sh", &["-c", &format!("trap '' XFSZ; ulimit -f 4096; exec {command}")])
}

#[test]
fn spill_to_full_disk_reports_cause() {
    let cluster = Cluster::without_daemons();
    let output = run_to_completion(
        build_size_limited_command(&cluster, "test-app sort-and-join 100").env("FIRESTEEL_MEMORY_LIMIT", "64m"),
    );
    assert_contains_all(&output.expect_error_line(), &["cannot spill to /", "File too large", "free space"]);
}

#[test]
fn master_with_full_disk_rejects_write_and_continues() {
    let mut cluster = Cluster::without_daemons();
    cluster.start_command(build_size_limited_command(&cluster, "firesteel up --port 0"));
    cluster.write_file("large.json", format!(r#"{{"command": ["true", "{}"]}}"#, "x".repeat(3 << 20)));
    let (status, body) = cluster.run_curl(&cluster.get_token(), "/api/apps", &["-d", "@large.json"]);
    assert!(status == 507 && body.contains("state.redb"), "{status} {body}");
    assert!(cluster.list_json("apps").is_empty());
    cluster.run_cli(&["submit", "true"]).expect_success();
}

#[test]
fn replicated_rdd_survives_executor_loss() {
    let cluster = Cluster::with_agents(2);
    let id = cluster.submit_detached(&[TEST_APP, "lineage", "replicated"]);
    let before = cluster.wait_for_output(&id);
    let killed_pid = cluster.list_json("executors")[0]["pid"].as_u64().unwrap() as u32;
    assert!(before.contains(&killed_pid.to_string()));
    send_signal(killed_pid, Signal::KILL);
    wait_for_exit(killed_pid);
    cluster.write_file("killed", "");
    assert_eq!(cluster.run_cli(&["logs", "-f", &id]).expect_success(), before.repeat(2));
}
