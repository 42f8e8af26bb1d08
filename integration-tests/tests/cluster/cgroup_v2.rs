//! Agents under cgroup v2. `.ci/cgroup-v2` runs these as root, in the root cgroup of a virtual machine.

use crate::harness::*;
use serde_json::json;
use std::fs;
use std::os::unix::fs::chown;
use std::path::PathBuf;
use std::process::{Child, Command};

const HIERARCHY_ROOT: &str = "/sys/fs/cgroup";
const NOBODY: u32 = 65_534;

/// A cgroup like the one that systemd makes for a service or a login session.
struct TestCgroup {
    directory: PathBuf,
    other_process: Option<Child>,
}

impl TestCgroup {
    fn create(name: &str) -> Self {
        let membership = fs::read_to_string("/proc/self/cgroup").unwrap();
        assert_eq!(membership, "0::/\n", "run this test through .ci/cgroup-v2");
        fs::write(format!("{HIERARCHY_ROOT}/cgroup.subtree_control"), "+cpu +memory").unwrap();
        let directory = PathBuf::from(format!("{HIERARCHY_ROOT}/firesteel-test-{name}"));
        fs::create_dir(&directory).unwrap();
        Self { directory, other_process: None }
    }

    /// Does what `Delegate=yes` does for a service of the user `nobody`.
    fn delegate(&self) {
        for name in ["", "cgroup.procs", "cgroup.threads", "cgroup.subtree_control"] {
            chown(self.directory.join(name), Some(NOBODY), Some(NOBODY)).unwrap();
        }
    }

    fn add_other_process(&mut self) {
        let process = self.other_process.insert(Command::new("sleep").arg("1000").spawn().unwrap());
        fs::write(self.directory.join("cgroup.procs"), process.id().to_string()).unwrap();
    }

    /// Starts a cluster of two agents in this cgroup. Only root can move a process into it, so the daemon's script
    /// waits until the test has done so.
    fn start_cluster(&self, mut cluster: Cluster) -> Cluster {
        let script = "echo; until grep -q firesteel-test /proc/self/cgroup; do sleep 0.1; done; \
                      exec firesteel up --port 0 --agents 2 --cpus 1 --mem 512m";
        cluster.start_command(cluster.build_command("sh", &["-c", script]));
        fs::write(self.directory.join("cgroup.procs"), cluster.daemons[0].id().to_string()).unwrap();
        wait_until("the cluster is up", || cluster.get_state_directory().join("address").exists().then_some(()));
        cluster
    }

    fn read_file(&self, name: &str) -> String {
        fs::read_to_string(self.directory.join(name)).unwrap().trim().into()
    }

    #[track_caller]
    fn assert_unchanged(&self) {
        assert_eq!([self.read_file("cgroup.type"), self.read_file("cgroup.subtree_control")], ["domain", ""]);
        assert_contains_all(&self.read_file("cgroup.stat"), &["nr_descendants 0"]);
    }
}

impl Drop for TestCgroup {
    fn drop(&mut self) {
        if let Some(process) = &mut self.other_process {
            let _ = process.kill().and_then(|()| process.wait());
        }
        let _ = fs::remove_dir(&self.directory);
    }
}

#[track_caller]
fn assert_limits_are_enforced_by(cluster: &Cluster, expected_mode: &str) {
    let agents = cluster.list_json("agents");
    let modes = agents.iter().map(|agent| json!([agent["enforcement"]["cpu"], agent["enforcement"]["memory"]]));
    assert_eq!(Vec::from_iter(modes), vec![json!([expected_mode, expected_mode]); 2]);
    let output = cluster.run_cli(&["submit", "--mem", "64m", "test-app", "allocate", "200"]);
    assert_contains_all(&output.stderr, &["out of memory: it used ", "its limit is 64 MiB"]);
}

#[test]
#[ignore = "needs cgroup v2; run .ci/cgroup-v2"]
fn delegated_cgroup_enforces_weights_and_limits_and_is_restored() {
    let cgroup = TestCgroup::create("delegated");
    cgroup.delegate();
    let cluster = cgroup.start_cluster(Cluster::unprivileged_without_daemons());
    assert_limits_are_enforced_by(&cluster, "cgroup-v2");

    cluster.add_tenant(&["a", "--weight", "3"]);
    let run_as_tenant = |script: &str| {
        let script = format!("cd {HIERARCHY_ROOT}$(cut -d: -f3 /proc/self/cgroup); {script}");
        cluster.run_cli(&["submit", "--tenant", "a", "--mem", "64m", "sh", "-ec", &script])
    };
    assert_eq!(
        run_as_tenant("cat ../memory.max ../../cpu.weight cgroup.type").expect_success(),
        "67108864\n300\ndomain\n"
    );
    assert_contains_all(&run_as_tenant("echo max >../memory.max").stderr, &["Read-only file system"]);
    let output = cluster.run_cli(&["submit", "--tenant", "a", "--mem", "64m", "test-app", "allocate", "200"]);
    assert_contains_all(&output.stderr, &["out of memory: it used 64", "its limit is 64 MiB"]);

    drop(cluster);
    cgroup.assert_unchanged();
}

#[test]
#[ignore = "needs cgroup v2; run .ci/cgroup-v2"]
fn cgroup_with_other_process_is_unchanged() {
    let mut cgroup = TestCgroup::create("shared");
    cgroup.add_other_process();
    let cluster = cgroup.start_cluster(Cluster::without_daemons());
    cluster.run_cli(&["submit", "true"]).expect_success();
    cgroup.assert_unchanged();
    assert_limits_are_enforced_by(&cluster, "polling");
    assert_contains_all(&cluster.read_daemon_stderr(), &["holds other processes", "Delegate=yes"]);
}

#[test]
#[ignore = "needs cgroup v2; run .ci/cgroup-v2"]
fn undelegated_cgroup_is_unchanged() {
    let cgroup = TestCgroup::create("undelegated");
    let cluster = cgroup.start_cluster(Cluster::unprivileged_without_daemons());
    assert_limits_are_enforced_by(&cluster, "polling");
    assert_contains_all(&cluster.read_daemon_stderr(), &["not delegated to this user"]);
    cgroup.assert_unchanged();
}

#[test]
#[ignore = "needs cgroup v2; run .ci/cgroup-v2"]
fn root_agent_uses_root_cgroup_despite_other_processes() {
    assert_limits_are_enforced_by(&Cluster::with_agents(2), "cgroup-v2");
}
