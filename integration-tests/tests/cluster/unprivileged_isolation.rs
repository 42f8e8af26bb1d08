//! What a tenant can access under a non-root agent, where its processes have the agent's uid.

use crate::harness::*;
use crate::logs::start_remote_agent;
use serde_json::json;
use std::fs;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::net::{SocketAddr, UnixDatagram, UnixListener};

const PYTHON: &str = "/usr/bin/python3";

/// Starts a cluster with the tenant `a`, after running `setup_script` as the agent's user.
fn start_cluster(setup_script: &str, tenant_options: &[&str]) -> Cluster {
    let mut cluster = Cluster::unprivileged_without_daemons();
    run_to_completion(&mut cluster.build_command("sh", &["-ec", setup_script])).expect_success();
    cluster.start_daemon(&["up", "--port", "0", "--cpus", "2", "--mem", "1g"]);
    cluster.add_tenant(&[&["a"], tenant_options].concat());
    cluster
}

/// Runs `script` for `tenant`, with the test's working directory in `$W`.
fn run_script(cluster: &Cluster, tenant: &str, script: &str) -> Output {
    let mut submit = cluster.build_command("firesteel", &["submit", "--tenant", tenant, "sh", "-ec", script]);
    run_to_completion(submit.env("W", cluster.get_path("")))
}

/// Asserts that each script fails for the tenant `a`, although it succeeds for the administrator.
#[track_caller]
fn assert_denied(cluster: &Cluster, scripts: &[&str]) {
    for script in scripts {
        let output = run_script(cluster, "a", &format!("echo started; {script}"));
        assert!(output.stdout.starts_with("started\n") && output.code != Some(0), "{script}: {}", output.stderr);
        run_script(cluster, "admin", script).expect_success();
    }
}

#[test]
fn tenant_cannot_access_files_of_agent_user() {
    let cluster = start_cluster("echo steel >private; chmod 600 private", &[]);
    assert_denied(
        &cluster,
        &[
            "cat $W/private",
            "stat $W/private",
            "ls $W",
            "echo x >>$W/private",
            "chmod 644 $W/private",
            "touch -c -d 2001-01-01 $W/private; test -e $W/private",
            "ln $W/private $TMPDIR/link",
            "rm $(mktemp -p /tmp)",
            "rm $(mktemp -p /var/tmp)",
            "touch $MESOS_SANDBOX/../file",
        ],
    );
    let own_files = "echo a >$TMPDIR/a; chmod 600 $TMPDIR/a; mv $TMPDIR/a $HOME/b; cat $MESOS_SANDBOX/b /dev/null";
    assert_eq!(run_script(&cluster, "a", own_files).expect_success(), "a\n");
}

#[test]
#[ignore = "needs root, to create files in /etc and /usr/local"]
fn private_files_in_system_directories_are_hidden() {
    let cluster = start_cluster("true", &[]);
    let agent_uid = cluster.get_state_directory().metadata().unwrap().uid();
    for parent in ["/etc", "/usr/local"] {
        let directory = tempfile::Builder::new().prefix("firesteel-test-").tempdir_in(parent).unwrap();
        fs::set_permissions(&directory, fs::Permissions::from_mode(0o755)).unwrap();
        let [public_file, private_file] = [("public", 0o644), ("private", 0o600)].map(|(name, mode)| {
            let path = directory.path().join(name);
            fs::write(&path, name).unwrap();
            fs::set_permissions(&path, fs::Permissions::from_mode(mode)).unwrap();
            std::os::unix::fs::chown(&path, Some(agent_uid), None).unwrap();
            path.display().to_string()
        });
        assert_eq!(run_script(&cluster, "a", &format!("cat {public_file}")).expect_success(), "public");
        assert_denied(&cluster, &[&format!("cat {private_file}"), &format!("chmod 666 {public_file}")]);
    }
}

#[test]
fn tenant_cannot_read_sandbox_of_later_agent() {
    let mut cluster = Cluster::unprivileged_without_daemons();
    fs::create_dir(cluster.get_path("inbox")).unwrap();
    cluster.start_daemon(&["up", "--port", "0", "--cpus", "1", "--mem", "1g"]);
    cluster.add_tenant(&["a", "--read-only", "inbox"]);
    cluster.add_tenant(&["b"]);
    let path_file = cluster.get_path("inbox/path").display().to_string();
    let script = format!("echo started; until [ -s {path_file} ]; do sleep 0.1; done; cat $(cat {path_file})");
    let reader = cluster.submit_detached(&["--tenant", "a", "--cpus", "1", "sh", "-c", &script]);
    cluster.wait_for_output(&reader);

    let master_address = cluster.read_address();
    start_remote_agent(&mut cluster, &master_address);
    let script = "echo steel >$MESOS_SANDBOX/secret; echo $MESOS_SANDBOX/secret; sleep 100";
    let secret_path =
        cluster.wait_for_output(&cluster.submit_detached(&["--tenant", "b", "--cpus", "1", "sh", "-c", script]));
    assert_contains_all(&secret_path, &["agent-home"]);
    assert_eq!(fs::read_to_string(secret_path.trim()).unwrap(), "steel\n");

    cluster.write_file("inbox/path", &secret_path);
    assert_eq!(cluster.run_cli(&["wait", &reader]).code, Some(1));
    assert_contains_all(&cluster.run_cli(&["logs", &reader]).stderr, &[secret_path.trim(), "No such file"]);
}

#[test]
fn granted_directories_apply_only_to_their_tenant() {
    let setup = "mkdir input output; echo 'steel flint steel' >input/words; mkfifo input/fifo";
    let cluster = start_cluster(setup, &["--read-only", "input", "--read-write", "output"]);
    cluster.add_tenant(&["b"]);
    run_script(&cluster, "a", "cp $W/input/words $W/output/copy; chmod 640 $W/output/copy").expect_success();
    assert_eq!(fs::read_to_string(cluster.get_path("output/copy")).unwrap(), "steel flint steel\n");
    assert_contains_all(
        &run_script(&cluster, "a", "cd $W/input; firesteel example wordcount words").expect_success(),
        &["steel\t2"],
    );
    assert_denied(
        &cluster,
        &[
            "echo x >>$W/input/words",
            "chmod 666 $W/input/words",
            "touch -d 2001-01-01 $W/input/words",
            "exec 3<>$W/input/fifo",
            "ln $W/input/words $W/output/link",
        ],
    );
    assert_ne!(run_script(&cluster, "b", "cat $W/input/words").code, Some(0));

    cluster.run_cli(&["tenant", "set", "a", "--read-write", "none"]).expect_success();
    assert_denied(&cluster, &["cat $W/output/copy"]);
    let mut submit = cluster.build_command("firesteel", &["submit", "--tenant", "a", "ls"]);
    assert_eq!(run_to_completion(submit.current_dir(cluster.get_path("input"))).expect_success(), "fifo\nwords\n");
}

#[test]
fn denied_path_gets_hint() {
    let cluster = start_cluster("echo steel >words", &[]);
    let hint = ["--file", "firesteel tenant set a --read-only DIR"];
    let words_path = cluster.get_path("words").display().to_string();
    for command in [
        &["cat", &words_path][..],
        &["sh", "-c", "echo x >/tmp/result"],
        &["firesteel", "example", "wordcount", "words"],
        &["firesteel", "example", "wordcount", &words_path],
    ] {
        assert_contains_all(&cluster.run_cli(&[&["submit", "--tenant", "a"], command].concat()).stderr, &hint);
    }
    let output = cluster.run_cli(&["submit", "--tenant", "a", "--file", "words", "cat", "words"]);
    assert_contains_all(&output.stderr, &["is not opened to tenant a", "runs in its sandbox"]);
    assert_eq!(output.expect_success(), "steel\n");
}

#[test]
fn granting_parent_of_state_directory_exposes_no_state() {
    let mut cluster = Cluster::unprivileged_without_daemons();
    cluster.variables.push(("FIRESTEEL_HOME", cluster.get_path("state/home").display().to_string()));
    cluster.start_daemon(&["up", "--port", "0"]);
    cluster.add_tenant(&["a", "--read-write", "."]);
    assert_denied(&cluster, &["cat $W/state/home/token", "touch $W/state/home/file"]);
    assert_contains_all(&run_script(&cluster, "a", "mv state moved").stderr, &["busy"]);

    // The tenant can replace a read-only path that lies inside its writable directory with a symbolic link.
    cluster.run_cli(&["tenant", "set", "a", "--read-only", "data"]).expect_success();
    run_script(&cluster, "a", "ln -s ../bin data").expect_success();
    let output = run_script(&cluster, "a", "ls data/");
    assert_contains_all(&output.stderr, &["symbolic link", "open its target instead"]);
}

#[test]
fn granted_directories_are_validated_and_stored() {
    let mut cluster = Cluster::without_daemons();
    cluster.write_file("tenants.toml", "[filed]\nread_only = [\"/srv/a\", \"/srv/b\"]\n");
    cluster.start_daemon(&["master", "--port", "0", "--tenants", "tenants.toml"]);
    let token = cluster.get_token();
    let post = |body: &str| cluster.run_curl(&token, "/api/tenants/posted", &["-d", body]);
    for (path, expected) in
        [("data", "absolute"), ("/srv/../etc", ".."), ("/", "subdirectory"), ("/proc/1", "processes")]
    {
        let (status, body) = post(&json!({"read_write": [path]}).to_string());
        assert_eq!(status, 400, "{path}");
        assert_contains_all(&body, &[path, expected]);
    }
    assert_eq!(post(r#"{"read_write": ["/srv/c"]}"#).0, 201);
    cluster.run_cli(&["tenant", "set", "filed", "--weight", "2"]).expect_success();

    cluster.restart_master();
    let tenants = cluster.list_json("tenants");
    assert_eq!(tenants[1]["settings"]["read_only"], json!(["/srv/a", "/srv/b"]));
    assert_eq!(tenants[2]["settings"]["read_write"], json!(["/srv/c"]));
    assert_contains_all(&cluster.run_cli(&["tenants"]).expect_success(), &["/srv/a", "/srv/c"]);
}

#[test]
#[ignore = "needs root, and `unshare`"]
fn second_tenant_is_rejected_without_user_namespaces() {
    let mut cluster = Cluster::without_daemons();
    // The limit applies only inside the new user namespace.
    let script = "echo 0 >/proc/sys/user/max_user_namespaces && exec firesteel up --port 0";
    cluster.start_command(cluster.build_command("unshare", &["--map-root-user", "sh", "-c", script]));
    assert_contains_all(&cluster.run_cli(&["tenant", "add", "a"]).expect_error_line(), &["as root", "user namespaces"]);
    assert_eq!(cluster.list_json("agents")[0]["enforcement"]["isolation"], "none");
    assert_contains_all(&cluster.read_daemon_stderr(), &["may not create user namespaces"]);
}

#[test]
#[ignore = "needs python3"]
fn tenant_cannot_connect_to_sockets_of_agent_user() {
    let cluster = start_cluster("mkdir input output", &[]);
    let abstract_name = format!("firesteel-test-{}", cluster.daemons[0].id());
    let _abstract_listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(&abstract_name).unwrap()).unwrap();
    let _listeners = ["input/stream", "output/stream"].map(|name| UnixListener::bind(cluster.get_path(name)).unwrap());
    let _datagram_socket = UnixDatagram::bind(cluster.get_path("input/datagram")).unwrap();
    for name in ["input/stream", "output/stream", "input/datagram"] {
        fs::set_permissions(cluster.get_path(name), fs::Permissions::from_mode(0o777)).unwrap();
    }
    let python = |statement: &str| format!("{PYTHON} -Sc \"from _socket import *; {statement}\"");
    let scripts = [
        python("socket(AF_UNIX).connect('$W/input/stream')"),
        python("socket(AF_UNIX).connect('$W/output/stream')"),
        format!("ln -s $W/input/stream $TMPDIR/link; {}", python("socket(AF_UNIX).connect('$TMPDIR/link')")),
        python(&format!("socket(AF_UNIX).connect('\\\\0{abstract_name}')")),
        python("socketpair(AF_UNIX, SOCK_DGRAM)[0].sendto(b'x', '$W/input/datagram')"),
    ];
    let own_sockets = ["'own'", "'/dev/shm/own'", "'\\\\0firesteel-test-own-$$'"].map(|address| {
        python(&format!("s = socket(AF_UNIX); s.bind({address}); s.listen(); socket(AF_UNIX).connect({address})"))
    });
    for options in [["--read-only", "none", "--read-write", "none"], ["--read-only", "input", "--read-write", "output"]]
    {
        cluster.run_cli(&[&["tenant", "set", "a"][..], &options].concat()).expect_success();
        assert_denied(&cluster, &scripts.each_ref().map(String::as_str));
        run_script(&cluster, "a", &own_sockets.join("; ")).expect_success();
    }
}

#[test]
#[ignore = "needs python3"]
fn tenant_cannot_access_keyrings_or_init_process() {
    let cluster = start_cluster("true", &[]);
    // keyctl(KEYCTL_GET_KEYRING_ID, KEY_SPEC_THREAD_KEYRING, create)
    let keyctl_number = if cfg!(target_arch = "x86_64") { 250 } else { 219 };
    let keyctl =
        format!("{PYTHON} -c 'import ctypes; assert ctypes.CDLL(None).syscall({keyctl_number}, 0, -1, 1) > 0'");
    assert_denied(&cluster, &[&keyctl, "cat /proc/$PPID/maps", "kill -0 $PPID"]);
}

#[test]
#[ignore = "needs python3"]
fn python_multiprocessing_and_terminals_work() {
    const PROGRAM: &str = "
import multiprocessing, os
from multiprocessing.shared_memory import SharedMemory
for method in ['fork', 'forkserver', 'spawn']:
    with multiprocessing.get_context(method).Pool(2) as pool:
        print(sum(pool.map(abs, [-1, -2])))
with multiprocessing.Manager() as manager:
    print(manager.list([4])[0])
SharedMemory(create=True, size=4096).unlink()
print(os.isatty(os.openpty()[1]))
";
    let cluster = start_cluster("mkdir input", &[]);
    for granted_path in ["none", "input"] {
        cluster.run_cli(&["tenant", "set", "a", "--read-only", granted_path]).expect_success();
        assert_eq!(
            cluster.run_cli(&["submit", "--tenant", "a", PYTHON, "-c", PROGRAM]).expect_success(),
            "3\n3\n3\n4\nTrue\n"
        );
    }
}

#[test]
#[ignore = "needs Open MPI"]
fn an_mpi_gang_runs_for_tenant() {
    let cluster = start_cluster("true", &["--read-only", "."]);
    cluster.write_file("ranks.c", include_str!("../../programs/ranks.c"));
    run_to_completion(&mut cluster.build_command("mpicc", &["-o", "ranks", "ranks.c"])).expect_success();
    cluster.write_file("stop", "");
    let output = cluster.run_cli(&["submit", "--tenant", "a", "firesteel", "example", "mpi", "2", "./ranks"]);
    assert_eq!(output.expect_success(), "2 ranks sum to 1\n");
}
