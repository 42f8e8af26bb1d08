//! Process isolation and limits. Most scenarios run twice: as the test's own user, and as a non-root user.
//! If the test runs as root, the first run uses Unix users and cgroups, and the second uses namespaces and polling.

use crate::harness::*;
use rustix::process::Signal;
use std::fs;

pub fn run_as_root_and_unprivileged(scenario: impl Fn(Cluster)) {
    for mut cluster in [Cluster::without_daemons(), Cluster::unprivileged_without_daemons()] {
        cluster.start_daemon(&["up", "--port", "0", "--cpus", "2", "--mem", "1g"]);
        scenario(cluster);
    }
}

fn parse_pids(output: &str) -> Vec<u32> {
    output.split_whitespace().map(|pid| pid.parse().unwrap()).collect()
}

#[test]
fn tenant_cannot_access_cluster_state_or_other_tenants() {
    run_as_root_and_unprivileged(|cluster| {
        cluster.add_tenant(&["a"]);
        cluster.add_tenant(&["b"]);
        let target_app = cluster.submit_detached(&[
            "--tenant",
            "a",
            "sh",
            "-c",
            "echo x >$MESOS_SANDBOX/file; echo $MESOS_SANDBOX; sleep 600",
        ]);
        let output = cluster.wait_for_output(&target_app);
        let sandbox = output.trim();
        cluster.submit_detached(&["--tenant", "a", "firesteel", "example", "sleep", "1", "600000"]);
        let pid = wait_until("an executor runs", || cluster.list_json("executors").pop())["pid"].clone();
        let run_as_tenant = |tenant, script: &str| cluster.run_cli(&["submit", "--tenant", tenant, "sh", "-c", script]);

        let (token, daemon) = (cluster.get_state_directory().join("token"), cluster.daemons[0].id());
        let scripts = [
            format!("cat {}", token.display()),
            format!("cat {sandbox}/file"),
            format!("ls {sandbox}/"),
            format!("cat {sandbox}/stdout"),
            format!("cat /proc/{pid}/environ"),
            format!("cat /proc/{daemon}/environ"),
            format!("grep -q 600000 /proc/{pid}/cmdline"),
            format!("grep -q -e --cpus /proc/{daemon}/cmdline"),
            format!("kill -0 {pid}"),
            format!("kill -0 {daemon}"),
        ];
        for script in scripts {
            run_as_tenant("admin", &script).expect_success();
            assert_ne!(run_as_tenant("b", &script).code, Some(0), "{script}");
        }
        // The master reads the original log file, even if the tenant redirects the symbolic link in its sandbox.
        let symlink_script =
            format!("ln -sf {} $MESOS_SANDBOX/stdout; echo own >/dev/stdout; mktemp >/dev/null", token.display());
        assert_eq!(run_as_tenant("b", &symlink_script).expect_success(), "own\n");
        assert_eq!(run_as_tenant("b", "firesteel example sleep 2 1").expect_success(), "tasks\t2\n");
    });
}

#[test]
fn tenant_inherits_no_agent_descriptors() {
    for mut cluster in [Cluster::without_daemons(), Cluster::unprivileged_without_daemons()] {
        cluster.write_file("secret", "steel\n");
        cluster.start_command(cluster.build_command("sh", &["-c", "exec firesteel up --port 0 7<secret"]));
        cluster.add_tenant(&["a"]);
        let output = cluster.run_cli(&["submit", "--tenant", "a", "sh", "-c", "cat <&7"]);
        assert_contains_all(&output.stderr, &["Bad file descriptor"]);
    }
}

#[test]
fn tenants_do_not_share_posix_or_system_v_memory() {
    run_as_root_and_unprivileged(|cluster| {
        cluster.add_tenant(&["a"]);
        cluster.add_tenant(&["b"]);
        let path = format!("/dev/shm/firesteel-test-{}", cluster.daemons[0].id());
        let count_script = format!("echo $(cat {path} 2>/dev/null | wc -l) $(ipcs -m | grep -c ' 54321 ')");
        let create_script = format!("echo x >{path}; ipcmk -M 54321 >/dev/null; {count_script}; sleep 100");
        assert_eq!(
            cluster.wait_for_output(&cluster.submit_detached(&["--tenant", "a", "sh", "-c", &create_script])),
            "1 1\n"
        );
        assert_eq!(cluster.run_cli(&["submit", "--tenant", "b", "sh", "-c", &count_script]).expect_success(), "0 0\n");
        assert!(!fs::exists(path).unwrap());
    });
}

#[test]
fn tenant_exit_status_and_signals_are_forwarded() {
    run_as_root_and_unprivileged(|cluster| {
        cluster.add_tenant(&["a"]);
        for (script, expected_code) in [("exit 3", 3), ("kill -USR1 $$", 138), ("kill -KILL $$", 137)] {
            assert_eq!(cluster.run_cli(&["submit", "--tenant", "a", "sh", "-c", script]).code, Some(expected_code));
        }
        let script = "trap 'echo terminated; exit' TERM; echo started; sleep 100 & wait";
        let id = cluster.submit_detached(&["--tenant", "a", "sh", "-c", script]);
        cluster.wait_for_output(&id);
        cluster.run_cli(&["kill", &id]).expect_success();
        assert_eq!(cluster.run_cli(&["logs", "-f", &id]).stdout, "started\nterminated\n");
    });
}

#[test]
#[ignore = "needs root"]
fn tenants_whose_users_share_a_group_cannot_read_each_others_files() {
    let cluster = Cluster::with_agents(1);
    // Debian gives both of these users the group nogroup.
    cluster.add_tenant(&["a", "--user", "nobody"]);
    cluster.add_tenant(&["b", "--user", "_apt"]);
    cluster.write_file("secret", "steel\n");
    let script = "cat $FIRESTEEL_FILES/secret >/dev/null && echo $FIRESTEEL_FILES/secret; sleep 100";
    let path =
        cluster.wait_for_output(&cluster.submit_detached(&["--tenant", "a", "--file", "secret", "sh", "-c", script]));
    assert_contains_all(
        &cluster.run_cli(&["submit", "--tenant", "b", "cat", path.trim()]).stderr,
        &["Permission denied"],
    );
}

#[test]
fn app_over_memory_limit_is_killed_and_other_app_continues() {
    run_as_root_and_unprivileged(|cluster| {
        let other_app = cluster.submit_detached(&["test-app", "allocate", "100"]);
        cluster.wait_for_output(&other_app);
        let output = cluster.run_cli(&["submit", "--mem", "64m", "sh", "-c", "test-app allocate 200; sleep 100"]);
        assert_eq!(output.code, Some(137));
        assert_contains_all(&output.stderr, &["out of memory: it used ", "its limit is 64 MiB"]);

        let unlimited = cluster.run_cli(&["submit", "test-app", "allocate", "1000"]);
        assert_contains_all(&unlimited.stderr, &["out of memory", "held 32 MiB", "limit of 1 GiB"]);
        cluster.write_file("stop", "");
        cluster.run_cli(&["wait", &other_app]).expect_success();
    });
}

#[test]
fn rdd_app_spills_to_stay_within_memory_limit() {
    let cluster = Cluster::with_agents(1);
    cluster.write_file("continue", "");
    let output = cluster.run_cli(&["submit", "--mem", "384m", TEST_APP, "big-cache", "512"]).expect_success();
    // Each of the 64 blocks adds its length and the last digit of its index.
    let expected_sum: usize = (0..64).map(|index| (8 << 20) + usize::from(b'0') + index % 10).sum();
    assert_eq!(output, format!("Some({expected_sum})\n").repeat(2));
}

#[test]
fn no_process_outlives_its_app_or_its_agent() {
    const DETACH_SCRIPT: &str =
        "a=$(setsid sh -c 'sleep 100 >/dev/null 2>&1 & echo $!'); setsid sleep 100 & echo $a $! $$";
    run_as_root_and_unprivileged(|cluster| {
        parse_pids(&cluster.run_cli(&["submit", "sh", "-c", DETACH_SCRIPT]).expect_success())
            .into_iter()
            .for_each(wait_for_exit);

        let [killed, other_app] =
            [(); 2].map(|()| cluster.submit_detached(&["sh", "-c", &format!("{DETACH_SCRIPT}; sleep 100")]));
        let [killed_pids, other_pids] = [&killed, &other_app].map(|id| parse_pids(&cluster.wait_for_output(id)));
        cluster.run_cli(&["kill", &killed]).expect_success();
        killed_pids.into_iter().for_each(wait_for_exit);
        other_pids.iter().for_each(|pid| send_signal(*pid, Signal::CONT));

        let process_stat = fs::read_to_string(format!("/proc/{}/stat", other_pids[2])).unwrap();
        send_signal(process_stat.split(' ').nth(3).unwrap().parse().unwrap(), Signal::KILL);
        other_pids.into_iter().for_each(wait_for_exit);
        assert_eq!(cluster.run_cli(&["wait", &other_app]).code, Some(137));

        let last_pids = parse_pids(&cluster.wait_for_output(&cluster.submit_detached(&[
            "sh",
            "-c",
            &format!("{DETACH_SCRIPT}; sleep 100"),
        ])));
        send_signal(cluster.daemons[0].id(), Signal::KILL);
        last_pids.into_iter().for_each(wait_for_exit);
    });
}

#[test]
fn temporary_files_are_removed_and_logs_are_truncated() {
    let cluster = Cluster::with_small_log_limit();
    let id = cluster.submit_detached(&[
        "sh",
        "-c",
        "mktemp >&2; echo $MESOS_SANDBOX >&2; echo again >/dev/stderr; seq 2000000",
    ]);
    cluster.run_cli(&["wait", &id]).expect_success();

    let logs = cluster.run_cli(&["logs", &id]);
    let [temporary_file, sandbox, "again"] = Vec::from_iter(logs.stderr.lines())[..] else { panic!("{}", logs.stderr) };
    wait_until("the temporary file is removed", || (!fs::exists(temporary_file).unwrap()).then_some(()));
    assert!(
        logs.stdout.contains("bytes were dropped here")
            && logs.stdout.ends_with("\n2000000\n")
            && logs.stdout.len() < 2 << 20
    );
    assert!(
        std::os::unix::fs::MetadataExt::blocks(&fs::metadata(format!("{sandbox}/stdout")).unwrap()) * 512 < 2 << 20
    );
}
