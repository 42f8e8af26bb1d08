//! Enabling cgroup v2 controllers below the cgroup in which the agent was started.
//!
//! Except for the root, a cgroup cannot both hold processes and enable the memory controller for its children. It can
//! enable `cpu`, but that turns it into a threaded domain, whose ordinary children can no longer hold processes. The
//! agent therefore first moves itself to a leaf, and does not modify a cgroup that contains another process.

use anyhow::{Context, ensure};
use parking_lot::Mutex;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::{fs, io};

const DAEMON_LEAF: &str = "firesteel-daemon";
const DELEGATION_HINT: &str =
    "start the agent in a cgroup of its own, as `systemd-run --user --scope -p Delegate=yes firesteel ...` does";

/// A cgroup in which controllers may be enabled. Dropping this value undoes the changes, so that a process can be
/// started in the cgroup again.
pub struct Delegation {
    pub directory: PathBuf,
    has_daemon_leaf: bool,
}

pub fn enable_controller(directory: &Path, controller: &str) -> io::Result<()> {
    fs::write(directory.join("cgroup.subtree_control"), format!("+{controller}"))
}

impl Delegation {
    /// Takes over `own_directory`, the cgroup of this process. All agents in one process share the result.
    pub fn acquire(own_directory: &Path) -> anyhow::Result<Arc<Self>> {
        static CURRENT: Mutex<Weak<Delegation>> = Mutex::new(Weak::new());
        let mut current = CURRENT.lock();
        if let Some(delegation) = current.upgrade() {
            return Ok(delegation);
        }
        let delegation = Self::create(own_directory)
            .map_err(|error| anyhow::anyhow!("{}: {error:#}; {DELEGATION_HINT}", own_directory.display()))?;
        let delegation = Arc::new(delegation);
        *current = Arc::downgrade(&delegation);
        Ok(delegation)
    }

    fn create(directory: &Path) -> anyhow::Result<Self> {
        // Only the root of the hierarchy lacks this file. The root of a container's cgroup namespace has it.
        let Ok(cgroup_type) = fs::read_to_string(directory.join("cgroup.type")) else {
            return Ok(Self { directory: directory.into(), has_daemon_leaf: false });
        };
        ensure!(cgroup_type.trim() == "domain", "the cgroup has type {:?}, expected \"domain\"", cgroup_type.trim());
        let list_pids = || fs::read_to_string(directory.join("cgroup.procs"));
        ensure!(list_pids()?.trim() == std::process::id().to_string(), "the cgroup holds other processes");

        fs::create_dir_all(directory.join(DAEMON_LEAF)).context("the cgroup is not delegated to this user")?;
        let delegation = Self { directory: directory.into(), has_daemon_leaf: true };
        fs::write(directory.join(DAEMON_LEAF).join("cgroup.procs"), "0")
            .context("the cgroup is not delegated to this user")?;
        ensure!(list_pids()?.is_empty(), "the cgroup holds other processes");
        Ok(delegation)
    }

    pub fn enable_controller(&self, controller: &str) -> anyhow::Result<()> {
        let available_controllers = fs::read_to_string(self.directory.join("cgroup.controllers"))?;
        let directory = self.directory.display();
        ensure!(
            available_controllers.split_whitespace().any(|name| name == controller),
            "the {controller} controller is not delegated to {directory}; {DELEGATION_HINT}"
        );
        enable_controller(&self.directory, controller)
            .map_err(|error| anyhow::anyhow!("cannot enable {controller} in {directory}: {error}; {DELEGATION_HINT}"))
    }
}

impl Drop for Delegation {
    fn drop(&mut self) {
        if self.has_daemon_leaf {
            let _ = fs::write(self.directory.join("cgroup.subtree_control"), "-cpu -memory");
            let _ = fs::write(self.directory.join("cgroup.procs"), "0");
            let _ = fs::remove_dir(self.directory.join(DAEMON_LEAF));
        }
    }
}
