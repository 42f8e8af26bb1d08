//! Memory limits, under cgroups and under polling.

use crate::harness::*;
use crate::isolation::run_as_root_and_unprivileged;
use serde_json::json;

#[test]
#[ignore = "needs python3"]
fn shared_memory_counts_against_the_limit() {
    const PRELUDE: &str = "import mmap, os, time\nchunk = b'x' * 2**20\n";
    const ANONYMOUS_MAPPING: &str = "m = mmap.mmap(-1, 150 * 2**20)\nfor _ in range(150): m.write(chunk)";
    const UNMAPPED_MEMFD: &str = "f = os.memfd_create('m')\nfor _ in range(150): os.write(f, chunk)";
    const CLOSED_FILE_AND_HEAP: &str = "open('/dev/shm/f', 'wb').writelines([chunk] * 45)\nheap = chunk * 45";
    // Three processes map the same 30 MiB, which is also an open file.
    const WITHIN_LIMIT: &str = "f = os.memfd_create('m')\nos.ftruncate(f, 30 * 2**20)\nm = mmap.mmap(f, 0)\n\
                                os.fork() and os.fork()\nfor _ in range(30): m.write(chunk)\ntime.sleep(1.5)";
    run_as_root_and_unprivileged(|cluster| {
        cluster.add_tenant(&["a"]);
        let run_python = |tenant, program: &str| {
            let program = format!("{PRELUDE}{program}");
            cluster.run_cli(&["submit", "--tenant", tenant, "--mem", "64m", "/usr/bin/python3", "-Sc", &program])
        };
        for (tenant, program) in [("admin", ANONYMOUS_MAPPING), ("admin", UNMAPPED_MEMFD), ("a", CLOSED_FILE_AND_HEAP)]
        {
            let output = run_python(tenant, &format!("{program}\ntime.sleep(30)"));
            assert_eq!(output.code, Some(137), "{program}: {}", output.stderr);
            assert_contains_all(&output.stderr, &["out of memory: it used ", "its limit is 64 MiB"]);
        }
        run_python("a", WITHIN_LIMIT).expect_success();
    });
}

#[test]
fn task_over_limit_fails_job_with_stage_partition_and_usage() {
    run_as_root_and_unprivileged(|cluster| {
        // Under emulation, the eight attempts take longer than the harness's timeout.
        let arguments = ["600", "firesteel", "submit", "--mem", "256m", "test-app", "oversized-task"];
        let output = cluster.build_command("timeout", &arguments).output().unwrap();
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(1), "{stderr}");
        assert_contains_all(&stderr, &["stage ", "partition 1", "out of memory: it used ", "its limit is 256 MiB"]);
    });
}

#[test]
#[ignore = "needs root, and a writable memory cgroup"]
fn cgroup_of_process_with_orphans_is_removed_while_app_runs() {
    let cluster = Cluster::with_agents(1);
    // The first attempt leaves orphans that hold none of its pipes. The second waits until only its own cgroup is left.
    let script = r#"
        if mkdir first-attempt; then
            for index in $(seq 50); do sleep 600 >/dev/null 2>&1 & done
            exit 1
        fi
        count_cgroups() { find /sys/fs/cgroup -type d -path "*/$FIRESTEEL_APP_ID/process-*" | wc -l; }
        until [ "$(count_cgroups)" = 1 ]; do sleep 0.05; done"#;
    cluster.run_cli(&["submit", "--mem", "256m", "--retries", "1", "sh", "-c", script]).expect_success();
}

#[test]
fn polling_agent_kills_app_over_limit_while_master_is_down() {
    let mut cluster = Cluster::unprivileged_without_daemons();
    cluster.start_daemon(&["master", "--port", &reserve_port().to_string()]);
    cluster.start_agent();
    let script = "echo $$; until [ -e allocate ]; do sleep 0.05; done; text=$(yes | head -c 100M); sleep 600; exit";
    let id = cluster.submit_detached(&["--mem", "64m", "sh", "-c", script]);
    let pid = cluster.wait_for_output(&id).trim().parse().unwrap();
    cluster.kill_daemon(0);
    cluster.write_file("allocate", "");
    wait_for_exit(pid);

    cluster.restart_master();
    let output = cluster.run_cli(&["wait", &id]);
    assert_eq!(output.code, Some(137), "{}", output.stderr);
    assert_contains_all(&output.stderr, &["out of memory: it used ", "its limit is 64 MiB"]);
}

#[test]
fn agent_enforcement_mode_is_logged_and_listed() {
    let mut cluster = Cluster::unprivileged_without_daemons();
    cluster.start_daemon(&["up", "--port", "0"]);
    let expected = json!({"cpu": "polling", "memory": "polling", "isolation": "namespaces"});
    assert_eq!(cluster.get_json("/api/agents")[0]["enforcement"], expected);
    assert_contains_all(&cluster.run_cli(&["agents"]).expect_success(), &["LIMITS", "polling", "namespaces"]);
    assert_contains_all(&cluster.run_curl(&cluster.get_token(), "/agents", &[]).1, &["polling", "namespaces"]);
    assert_contains_all(
        &cluster.read_daemon_stderr(),
        &["no cgroup is available", "memory=polling", "isolation=namespaces"],
    );
}
