use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::os::unix::{fs::PermissionsExt, process::CommandExt};
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};
use std::{env, fs, thread};
use tempfile::{NamedTempFile, TempDir};

pub const FIRESTEEL: &str = env!("CARGO_BIN_EXE_firesteel-under-test");
pub const MULTI_HOST_APP: &str = env!("CARGO_BIN_EXE_multi-host-app");
pub const TEST_APP: &str = env!("CARGO_BIN_EXE_test-app");

/// The timeout of every wait and command. It is far above what any of them needs, even on a loaded machine.
/// `.ci/cgroup-v2` builds the tests with `EMULATED_CPU` set, because programs run many times slower in QEMU.
pub const TIMEOUT: Duration = Duration::from_secs(if option_env!("EMULATED_CPU").is_some() { 280 } else { 90 });

/// A user's working directory and state directory, with `firesteel` on the PATH, and the daemons started there.
pub struct Cluster {
    root_directory: TempDir,
    pub daemons: Vec<Child>,
    /// The daemons' stderr, which is printed if the test fails.
    daemon_stderr: NamedTempFile,
    /// The uid that commands run as. `None` means the uid of the test process.
    user: Option<u32>,
    /// The process that keeps the namespaces of [`Cluster::on_host`] alive.
    namespace_holder: Option<Child>,
    /// Additional environment variables for every command.
    pub variables: Vec<(&'static str, String)>,
}

/// The mount point of each simulated host's directories. One path below it names a different directory on each host.
pub const HOST_ROOT: &str = "/srv";

pub struct Output {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    #[track_caller]
    pub fn expect_success(self) -> String {
        assert_eq!(self.code, Some(0), "{}", self.stderr);
        self.stdout
    }

    /// Asserts that the command failed with exactly one line on stderr, and returns that line.
    #[track_caller]
    pub fn expect_error_line(self) -> String {
        assert!(
            self.code != Some(0) && self.stderr.lines().count() == 1,
            "expected a failure with one line on stderr, found exit code {:?} and: {}",
            self.code,
            self.stderr
        );
        self.stderr
    }
}

impl Cluster {
    /// Creates the directories, and starts no daemon.
    pub fn without_daemons() -> Self {
        let cluster = Self {
            root_directory: tempfile::tempdir().unwrap(),
            daemons: Vec::new(),
            daemon_stderr: tempfile::Builder::new().append(true).tempfile().unwrap(),
            user: None,
            namespace_holder: None,
            variables: Vec::new(),
        };
        ["bin", "work"]
            .iter()
            .for_each(|directory| fs::create_dir(cluster.root_directory.path().join(directory)).unwrap());
        for (name, program) in [("firesteel", FIRESTEEL), ("test-app", TEST_APP)] {
            std::os::unix::fs::symlink(program, cluster.root_directory.path().join("bin").join(name)).unwrap();
        }
        for (directory, mode) in [("", 0o755), ("work", 0o777)] {
            fs::set_permissions(cluster.root_directory.path().join(directory), fs::Permissions::from_mode(mode))
                .unwrap();
        }
        cluster
    }

    /// Creates the directories for a non-root user, whose agents can neither switch users nor use cgroups.
    pub fn unprivileged_without_daemons() -> Self {
        const NOBODY: u32 = 65_534;
        let mut cluster = Self::without_daemons();
        if rustix::process::geteuid().is_root() {
            for directory in ["", "work"] {
                std::os::unix::fs::chown(cluster.root_directory.path().join(directory), Some(NOBODY), Some(NOBODY))
                    .unwrap();
            }
            for (name, program) in [("firesteel", FIRESTEEL), ("test-app", TEST_APP)] {
                let copy = cluster.root_directory.path().join("bin").join(name);
                // Copy with `cp`. If this process opened the file for writing, another test's fork could inherit the
                // descriptor, and executing the file would fail with ETXTBSY.
                assert!(
                    Command::new("cp").arg("--remove-destination").arg(program).arg(copy).status().unwrap().success()
                );
            }
            cluster.user = Some(NOBODY);
        }
        cluster
    }

    /// Simulates a host with the hostname `name`, in new network, UTS and mount namespaces. Requires root.
    pub fn on_host(mut self, name: &str) -> Self {
        let script = r#"hostname "$1" && mount --bind "$2" "$3" && ip link set lo up && echo && exec cat"#;
        let mut holder_command = Command::new("unshare");
        holder_command
            .args(["--net", "--uts", "--mount", "sh", "-c", script, "sh", name])
            .arg(self.root_directory.path())
            .arg(HOST_ROOT);
        holder_command.stdin(Stdio::piped());
        self.start_command(holder_command);
        self.namespace_holder = self.daemons.pop();
        self
    }

    /// Starts the service `name` of `.ci/services` on this host, and waits until it is ready.
    pub fn start_service(&mut self, name: &str) {
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../.ci/services");
        self.start_command(self.build_command_as(None, script, &[name, &format!("{HOST_ROOT}/bin/{name}.d")]));
    }

    /// Runs `firesteel up` with `agent_count` agents of one core each.
    pub fn with_agents(agent_count: usize) -> Self {
        let mut cluster = Self::without_daemons();
        cluster.start_daemon(&[
            "up",
            "--port",
            "0",
            "--agents",
            &agent_count.to_string(),
            "--cpus",
            "1",
            "--mem",
            "2g",
        ]);
        cluster
    }

    /// Starts a master as `daemons[0]`, and then `agent_count` agents of one core each as separate processes.
    pub fn with_separate_daemons(agent_count: usize) -> Self {
        let mut cluster = Self::without_daemons();
        cluster.start_daemon(&["master", "--port", &reserve_port().to_string()]);
        (0..agent_count).for_each(|_| cluster.start_agent());
        cluster
    }

    /// Starts a master, and an agent that keeps only the last 1 MiB of each log.
    pub fn with_small_log_limit() -> Self {
        let mut cluster = Self::without_daemons();
        cluster.write_file("agent.toml", "max_log = \"1MiB\"");
        cluster.start_daemon(&["master", "--port", "0"]);
        cluster.start_daemon(&["agent", "--config", "agent.toml"]);
        cluster
    }

    pub fn start_agent(&mut self) {
        self.start_daemon(&["agent", "--cpus", "1", "--mem", "1g"]);
    }

    pub fn kill_daemon(&mut self, index: usize) {
        self.daemons[index].kill().and_then(|()| self.daemons[index].wait()).unwrap();
    }

    /// Kills the master, which must be a separate process in `daemons[0]`, and starts a new one at the same index.
    pub fn restart_master(&mut self) {
        self.kill_daemon(0);
        self.start_daemon(&["master", "--port", "0"]);
        self.daemons.swap_remove(0).wait().unwrap();
    }

    /// Starts `firesteel` with `args`, and waits for the first line on its stdout, which signals readiness.
    pub fn start_daemon(&mut self, args: &[&str]) {
        self.start_command(self.build_command("firesteel", args));
    }

    pub fn start_command(&mut self, mut command: Command) {
        let mut stderr_log = self.daemon_stderr.as_file().try_clone().unwrap();
        writeln!(
            stderr_log,
            "--- started {} {:?}",
            command.get_program().display(),
            Vec::from_iter(command.get_args())
        )
        .unwrap();
        let mut daemon = command.stdout(Stdio::piped()).stderr(stderr_log).spawn().unwrap();
        let stdout = daemon.stdout.as_mut().unwrap();
        let timeout = TIMEOUT.try_into().unwrap();
        let is_readable = poll(&mut [PollFd::new(stdout, PollFlags::IN)], Some(&timeout)).unwrap() > 0;
        let is_ready = is_readable && BufReader::new(stdout).read_line(&mut String::new()).unwrap() > 0;
        self.daemons.push(daemon);
        assert!(is_ready, "{command:?} exited, or was not ready within {TIMEOUT:?}");
    }

    /// Returns what every daemon of this cluster has written to stderr so far.
    pub fn read_daemon_stderr(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.daemon_stderr.path()).unwrap()).into_owned()
    }

    pub fn get_state_directory(&self) -> PathBuf {
        self.root_directory.path().join("home")
    }

    /// Returns the path of `name` in the user's working directory.
    pub fn get_path(&self, name: &str) -> PathBuf {
        self.root_directory.path().join("work").join(name)
    }

    pub fn write_file(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.get_path(name), content).unwrap();
    }

    pub fn read_address(&self) -> String {
        fs::read_to_string(self.get_state_directory().join("address")).unwrap().trim().into()
    }

    pub fn get_token(&self) -> String {
        self.run_cli(&["token"]).expect_success().trim().into()
    }

    pub fn build_command(&self, program: &str, args: &[&str]) -> Command {
        self.build_command_as(self.user, program, args)
    }

    fn build_command_as(&self, user: Option<u32>, program: &str, args: &[&str]) -> Command {
        let (mut command, mut root) = (Command::new(program), self.root_directory.path());
        if let Some(holder) = &self.namespace_holder {
            (command, root) = (Command::new("nsenter"), HOST_ROOT.as_ref());
            command.args(["--net", "--uts", "--mount", &format!("--target={}", holder.id())]);
            command.args(user.iter().flat_map(|id| [format!("--setuid={id}"), format!("--setgid={id}")]));
            command.args(["env", "--chdir", &format!("{HOST_ROOT}/work"), program]);
        } else if let Some(user) = user {
            command.uid(user).gid(user);
        }
        let path = format!("{0}/bin:{0}/bin/nomad.d:{1}", root.display(), env::var("PATH").unwrap());
        command.args(args).env_clear().env("PATH", path).env("FIRESTEEL_HOME", root.join("home"));
        command.envs(self.variables.clone()).current_dir(self.get_path("")).stdin(Stdio::null());
        command
    }

    pub fn run_cli(&self, args: &[&str]) -> Output {
        run_to_completion(&mut self.build_command("firesteel", args))
    }

    /// Submits without waiting, and returns the app's id.
    pub fn submit_detached(&self, args: &[&str]) -> String {
        self.run_cli(&[&["submit", "--detach"], args].concat()).expect_success().trim().into()
    }

    pub fn list_json(&self, subcommand: &str) -> Vec<Value> {
        let args = Vec::from_iter(subcommand.split(' ').chain(["--json"]));
        serde_json::from_str(&self.run_cli(&args).expect_success()).unwrap()
    }

    pub fn list_ids(&self, subcommand: &str) -> Vec<Value> {
        self.list_json(subcommand).into_iter().map(|item| item["id"].clone()).collect()
    }

    pub fn get_app(&self, id: &str) -> Value {
        self.list_json("apps").into_iter().find(|app| app["id"] == id).unwrap()
    }

    /// Waits until the stdout of app `id` ends with a complete line, and returns all of it.
    pub fn wait_for_output(&self, id: &str) -> String {
        wait_until("the app prints", || {
            Some(self.run_cli(&["logs", id]).expect_success()).filter(|output| output.ends_with('\n'))
        })
    }

    /// Requests `path` from the master with curl. Returns the HTTP status and the body.
    pub fn run_curl(&self, token: &str, path: &str, args: &[&str]) -> (u16, String) {
        run_curl(self.build_command("curl", args), token, &format!("http://{}{path}", self.read_address()))
    }

    /// Reads a JSON resource as the administrator.
    pub fn get_json(&self, path: &str) -> Value {
        let (status, body) = self.run_curl(&self.get_token(), path, &[]);
        assert_eq!(status, 200, "{path}: {body}");
        serde_json::from_str(&body).unwrap()
    }

    /// Submits the test app's `sample` scenario under the app name `name`, and waits until its long job runs.
    pub fn start_sample_app(&self, name: &str) -> String {
        let id = self.submit_detached(&["--name", name, "test-app", "sample", "<i>an argument</i>"]);
        let is_in_long_job =
            || self.get_json(&format!("/api/apps/{id}/activity"))["stages"]["2"]["running_tasks"].as_u64() > Some(0);
        wait_until("the app's long job runs", || is_in_long_job().then_some(id.clone()))
    }

    /// Adds a tenant, and returns its token. Fails the test on a machine that cannot isolate tenants.
    #[track_caller]
    pub fn add_tenant(&self, args: &[&str]) -> String {
        self.run_cli(&[&["tenant", "add"], args].concat()).expect_success().trim().into()
    }

    pub fn wait_for_cores(&self, expected: &[(&str, f64)]) {
        let mut previous_cpus = Vec::new();
        wait_until(&format!("the apps hold the cores {expected:?}"), || {
            let apps = self.list_json("apps");
            let find_app = |id: &str| apps.iter().find(|app| app["id"] == id).expect("the app should be listed");
            let actual_cpus = Vec::from_iter(expected.iter().map(|(id, _)| find_app(id)["cpus"].clone()));
            if actual_cpus != previous_cpus {
                // The test runner shows this history only if the test fails.
                eprintln!("expected the cores {expected:?}, found {}", Value::from(actual_cpus.clone()));
                previous_cpus = actual_cpus;
            }
            previous_cpus.iter().eq(expected.iter().map(|(_, cores)| cores)).then_some(())
        });
    }

    pub fn wait_for_idle_agents(&self) {
        let is_idle = |agent: &Value| agent["used"]["memory_bytes"] == 0 && agent["used"]["cpus"] == 0.0;
        wait_until("every agent is idle", || self.list_json("agents").iter().all(is_idle).then_some(()));
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("stderr of the daemons:\n{}", self.read_daemon_stderr());
        }
        let mut stuck_pids = Vec::new();
        for daemon in self.daemons.iter_mut().rev() {
            if daemon.try_wait().is_ok_and(|status| status.is_none()) {
                [Signal::TERM, Signal::CONT].into_iter().for_each(|kind| send_signal(daemon.id(), kind));
                if poll_until(|| daemon.try_wait().unwrap()).is_none() {
                    stuck_pids.push(daemon.id());
                    let _ = daemon.kill().and_then(|()| daemon.wait());
                }
            }
        }
        // `wait` closes the namespace holder's stdin, which makes it exit.
        let _ = self.namespace_holder.as_mut().map(Child::wait);
        let has_passed = !thread::panicking();
        assert!(!has_passed || stuck_pids.is_empty(), "daemons ignored SIGTERM:\n{}", self.read_daemon_stderr());
    }
}

/// Returns a free port below the ephemeral range, so that the kernel does not reassign it while a master restarts.
pub fn reserve_port() -> u16 {
    static NEXT_OFFSET: AtomicU32 = AtomicU32::new(0);
    let candidates =
        (0..1000).map(|_| 20_000 + (std::process::id() * 50 + NEXT_OFFSET.fetch_add(1, Ordering::Relaxed)) % 10_000);
    candidates.map(|port| port as u16).find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok()).unwrap()
}

pub fn run_curl(mut command: Command, token: &str, url: &str) -> (u16, String) {
    if !token.is_empty() {
        command.args(["-H", &format!("Authorization: Bearer {token}")]);
    }
    let output = run_to_completion(command.args(["-sS", "-w", "%{http_code}", url])).expect_success();
    let (body, status) = output.split_at(output.len() - 3);
    (status.parse().unwrap(), body.into())
}

/// Runs `command` until it exits. Kills it and panics after `TIMEOUT`.
pub fn run_to_completion(command: &mut Command) -> Output {
    let child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let (pid, (sender, receiver)) = (child.id(), std::sync::mpsc::channel());
    thread::spawn(move || sender.send(child.wait_with_output().unwrap()));
    let output = receiver.recv_timeout(TIMEOUT).unwrap_or_else(|_| {
        send_signal(pid, Signal::KILL);
        panic!("{command:?} did not exit within {TIMEOUT:?}")
    });
    let decode_text = |bytes| String::from_utf8(bytes).unwrap();
    Output { code: output.status.code(), stdout: decode_text(output.stdout), stderr: decode_text(output.stderr) }
}

/// Returns the first value that `check` gives, or `None` after `TIMEOUT`.
fn poll_until<T>(mut check: impl FnMut() -> Option<T>) -> Option<T> {
    let start = Instant::now();
    loop {
        let value = check();
        if value.is_some() || start.elapsed() >= TIMEOUT {
            return value;
        }
        thread::sleep(Duration::from_millis(20));
    }
}

#[track_caller]
pub fn wait_until<T>(description: &str, check: impl FnMut() -> Option<T>) -> T {
    let Some(value) = poll_until(check) else { panic!("timed out after {TIMEOUT:?} waiting until {description}") };
    value
}

/// Waits until `child` exits, for at most `TIMEOUT`.
#[track_caller]
pub fn wait_for_child(child: &mut Child) -> ExitStatus {
    wait_until("the child process exits", || child.try_wait().unwrap())
}

pub fn send_signal(pid: u32, signal: Signal) {
    kill_process(Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
}

#[track_caller]
pub fn wait_for_exit(pid: u32) {
    // An orphan stays a zombie if the machine's init does not reap it.
    let has_exited = || fs::read_to_string(format!("/proc/{pid}/stat")).map_or(true, |stat| stat.contains(") Z "));
    wait_until(&format!("process {pid} has exited"), || has_exited().then_some(()));
}

#[track_caller]
pub fn assert_contains_all(text: &str, fragments: &[&str]) {
    assert!(fragments.iter().all(|part| text.contains(part)), "expected {fragments:?} in: {text}");
}

/// Parses each line of `output` as JSON.
pub fn parse_json_lines(output: &str) -> Vec<Value> {
    output.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}
