//! Enforces CPU weights and memory limits through cgroups, v1 or v2, below the agent's own cgroup.
//!
//! The levels of the hierarchy are agent, tenant and app. An app with a memory limit also has a cgroup for each
//! process. If a controller is not delegated to the agent, `resource_monitor` enforces its limits by polling.

mod delegation;

use crate::agent_protocol::ProcessId;
use anyhow::Context;
use backon::{ExponentialBuilder, Retryable};
use delegation::{Delegation, enable_controller};
use firesteel_protocol::enforcement::LimitMode;
use firesteel_protocol::{AppId, Size};
use procfs::ProcessCGroups;
use procfs::process::{MountInfos, Process};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fs, io};

/// An OOM kill is attributed to an app's own limit only if the app reached that limit at most this long before.
const LIMIT_HIT_WINDOW: Duration = Duration::from_secs(10);
const REMOVAL_BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(20))
    .with_max_delay(Duration::from_secs(5))
    .with_jitter()
    .with_max_times(20);

/// The cgroup below which this process may create cgroups for one controller.
pub struct CgroupParent {
    controller: &'static str,
    directory: PathBuf,
    /// `None` under cgroup v1.
    delegation: Option<Arc<Delegation>>,
}

struct CgroupTree {
    root: PathBuf,
    is_v2: bool,
}

#[derive(Default)]
pub struct Cgroups {
    cpu: Option<CgroupTree>,
    memory: Option<CgroupTree>,
}

/// Returns the directory of the cgroup for `controller` among a process's `memberships`, and whether it is a v2 cgroup.
fn find_own_cgroup(controller: &str, memberships: &ProcessCGroups, mounts: &MountInfos) -> Option<(PathBuf, bool)> {
    let v1_membership = memberships.0.iter().find(|cgroup| cgroup.controllers.iter().any(|name| name == controller));
    let is_v2 = v1_membership.is_none();
    let membership = v1_membership.or_else(|| memberships.0.iter().find(|cgroup| cgroup.controllers.is_empty()))?;
    let mut hierarchies = mounts.iter().filter(|mount| match is_v2 {
        true => mount.fs_type == "cgroup2",
        false => mount.fs_type == "cgroup" && mount.super_options.contains_key(controller),
    });
    hierarchies.find_map(|mount| {
        let relative_path = Path::new(&membership.pathname).strip_prefix(&mount.root).ok()?;
        Some((mount.mount_point.join(relative_path), is_v2))
    })
}

fn generate_cgroup_name() -> String {
    format!("firesteel-{}", uuid::Uuid::new_v4().simple())
}

impl CgroupParent {
    /// Prepares this process's cgroup for `controller`.
    pub fn acquire(controller: &'static str) -> anyhow::Result<Self> {
        let process = Process::myself()?;
        let (directory, is_v2) = find_own_cgroup(controller, &process.cgroups()?, &process.mountinfo()?)
            .with_context(|| format!("no cgroup hierarchy with the {controller} controller is mounted"))?;
        let mut parent = Self { controller, directory, delegation: None };
        if is_v2 {
            let delegation = Delegation::acquire(&parent.directory)?;
            delegation.enable_controller(controller)?;
            parent.directory = delegation.directory.clone();
            parent.delegation = Some(delegation);
        }
        let _ = remove_cgroup(&parent.create_tree(&generate_cgroup_name())?.root);
        Ok(parent)
    }

    pub fn get_mode(parent: Option<&Self>) -> LimitMode {
        match parent {
            Some(Self { delegation: Some(_), .. }) => LimitMode::CgroupV2,
            Some(_) => LimitMode::CgroupV1,
            None => LimitMode::Polling,
        }
    }

    fn create_tree(&self, name: &str) -> anyhow::Result<CgroupTree> {
        let tree = CgroupTree { root: self.directory.join(name), is_v2: self.delegation.is_some() };
        let created = tree.create_cgroup(&tree.root, self.controller);
        created.with_context(|| format!("cannot create a cgroup in {}", self.directory.display()))?;
        Ok(tree)
    }
}

pub fn log_fallback(controller: &str, error: &anyhow::Error) {
    tracing::warn!(
        controller,
        reason = format!("{error:#}"),
        "no cgroup is available, so the agent polls its processes"
    );
}

impl CgroupTree {
    fn create_cgroup(&self, directory: &Path, controller: &str) -> io::Result<()> {
        fs::create_dir_all(directory)?;
        if self.is_v2 { enable_controller(directory, controller) } else { Ok(()) }
    }

    fn get_tenant_directory(&self, tenant: &str) -> PathBuf {
        // The prefix keeps a tenant named `tasks` from colliding with the control file of that name.
        self.root.join(format!("tenant-{tenant}"))
    }

    fn create_app_cgroup(&self, tenant: &str, app: &AppId, controller: &str) -> io::Result<PathBuf> {
        self.create_cgroup(&self.get_tenant_directory(tenant), controller)?;
        let directory = self.get_tenant_directory(tenant).join(&app.0);
        fs::create_dir_all(&directory).map(|()| directory)
    }

    fn set_cpu_weight(&self, directory: &Path, weight: f64) -> io::Result<()> {
        let (file_name, default_weight, range) =
            if self.is_v2 { ("cpu.weight", 100.0, (1.0, 1e4)) } else { ("cpu.shares", 1024.0, (2.0, 262_144.0)) };
        fs::write(directory.join(file_name), (weight * default_weight).clamp(range.0, range.1).round().to_string())
    }
}

impl Cgroups {
    /// Creates the agent's cgroups. Their CPU weight relative to other processes is `core_count`.
    pub fn create(cpu_parent: Option<&CgroupParent>, memory_parent: Option<&CgroupParent>, core_count: f64) -> Self {
        let name = generate_cgroup_name();
        let create_tree = |parent: &CgroupParent| {
            parent.create_tree(&name).inspect_err(|error| log_fallback(parent.controller, error)).ok()
        };
        let cpu = cpu_parent.and_then(create_tree).filter(|tree| {
            tree.set_cpu_weight(&tree.root, core_count).map_err(|error| log_fallback("cpu", &error.into())).is_ok()
        });
        Self { cpu, memory: memory_parent.and_then(create_tree) }
    }

    pub fn list_root_directories(&self) -> Vec<PathBuf> {
        self.cpu.iter().chain(&self.memory).map(|tree| tree.root.clone()).collect()
    }

    pub fn has_cpu_controller(&self) -> bool {
        self.cpu.is_some()
    }

    pub fn set_tenant_weight(&self, tenant: &str, weight: f64) {
        // A tenant that has run nothing on this agent has no cgroup yet. `add_app` sets its weight later.
        let _ = self.cpu.as_ref().map(|tree| tree.set_cpu_weight(&tree.get_tenant_directory(tenant), weight));
    }

    pub fn add_app(
        &self,
        tenant: &str,
        weight: f64,
        app: &AppId,
        memory_limit: Option<Size>,
    ) -> io::Result<AppCgroups> {
        let mut app_cgroups = AppCgroups::default();
        if let Some(tree) = &self.cpu {
            app_cgroups.directories.push(tree.create_app_cgroup(tenant, app, "cpu")?);
            tree.set_cpu_weight(&tree.get_tenant_directory(tenant), weight)?;
        }
        if let (Some(tree), Some(memory_limit)) = (&self.memory, memory_limit) {
            let directory = tree.create_app_cgroup(tenant, app, "memory")?;
            let [limit_file, swap_file] = match tree.is_v2 {
                true => ["memory.max", "memory.swap.max"],
                false => ["memory.limit_in_bytes", "memory.swappiness"],
            };
            fs::write(directory.join(limit_file), memory_limit.0.to_string())?;
            // The file is absent if the kernel has no swap support.
            let _ = fs::write(directory.join(swap_file), "0");
            tree.create_cgroup(&directory, "memory")?;
            // Under v2 the CPU and memory cgroups are the same directory, and processes join only its children.
            app_cgroups.directories.retain(|cpu_directory| *cpu_directory != directory);
            app_cgroups.memory = Some(CgroupTree { root: directory, is_v2: tree.is_v2 });
        }
        Ok(app_cgroups)
    }
}

/// An app's cgroups. They are removed when this is dropped.
#[derive(Default)]
pub struct AppCgroups {
    /// The cgroups that the app's processes join directly.
    directories: Vec<PathBuf>,
    /// The cgroup with the app's memory limit. It has a child for each process, whose event counters identify the
    /// process that the OOM killer chose.
    memory: Option<CgroupTree>,
    /// How often the app had reached its own limit at the latest check.
    limit_hit_count: u64,
    /// When `limit_hit_count` last increased.
    limit_hit_at: Option<Instant>,
    /// The number of OOM kills in each process's cgroup at the latest check.
    kill_counts: BTreeMap<ProcessId, u64>,
}

impl AppCgroups {
    pub fn has_memory_limit(&self) -> bool {
        self.memory.is_some()
    }

    fn get_process_directory(&self, process: ProcessId) -> Option<PathBuf> {
        Some(self.memory.as_ref()?.root.join(format!("process-{}", process.0)))
    }

    /// Returns the cgroups that `process` must join.
    pub fn add_process(&self, process: ProcessId) -> io::Result<Vec<PathBuf>> {
        let process_directory = self.get_process_directory(process);
        if let Some(directory) = &process_directory {
            fs::create_dir(directory)?;
        }
        Ok(self.directories.iter().cloned().chain(process_directory).collect())
    }

    pub fn remove_process(&mut self, process: ProcessId) {
        self.kill_counts.remove(&process);
        if let Some(directory) = self.get_process_directory(process) {
            remove_cgroup_when_empty(directory);
        }
    }

    /// Returns the app's peak memory usage if, since the previous call, `process` or one of its descendants was killed
    /// because the app reached its `limit`. Falls back to `limit` if the kernel does not report a peak.
    pub fn poll_out_of_memory_peak(&mut self, now: Instant, process: ProcessId, limit: Size) -> Option<Size> {
        let tree = self.memory.as_ref()?;
        let [events_file, hits_file, hits_key, peak_file] = match tree.is_v2 {
            true => ["memory.events", "memory.events", "oom ", "memory.peak"],
            false => ["memory.oom_control", "memory.failcnt", "", "memory.max_usage_in_bytes"],
        };
        // `oom_kill` also counts the kills for the host's memory and for an ancestor's limit. The hits are read second,
        // because the kernel counts a hit before its kill.
        let kill_count = read_counter(&self.get_process_directory(process)?.join(events_file), "oom_kill ")?;
        let limit_hit_count = read_counter(&tree.root.join(hits_file), hits_key)?;
        if limit_hit_count > self.limit_hit_count {
            self.limit_hit_count = limit_hit_count;
            self.limit_hit_at = Some(now);
        }
        let previous_kill_count = self.kill_counts.insert(process, kill_count).unwrap_or(0);
        let has_hit_limit = self.limit_hit_at.is_some_and(|hit_at| now - hit_at < LIMIT_HIT_WINDOW);
        // `memory.peak` was added in Linux 5.19.
        (kill_count > previous_kill_count && has_hit_limit)
            .then(|| read_counter(&tree.root.join(peak_file), "").map_or(limit, Size))
    }
}

/// Returns the number that follows `prefix` on a line of the control file at `path`.
fn read_counter(path: &Path, prefix: &str) -> Option<u64> {
    fs::read_to_string(path).ok()?.lines().find_map(|line| line.strip_prefix(prefix))?.parse().ok()
}

impl Drop for AppCgroups {
    fn drop(&mut self) {
        for directory in self.directories.drain(..).chain(self.memory.take().map(|tree| tree.root)) {
            remove_cgroup_when_empty(directory);
        }
    }
}

/// Removes the cgroup `directory` and its descendants. Fails with `EBUSY` if one of them still contains a process.
pub fn remove_cgroup(directory: &Path) -> io::Result<()> {
    for child in fs::read_dir(directory)?.flatten().filter(|entry| entry.path().is_dir()) {
        // If a child remains, removing `directory` fails too.
        let _ = remove_cgroup(&child.path());
    }
    fs::remove_dir(directory)
}

/// Removes the cgroup `directory`, and retries in the background while it contains processes. The supervisor kills a
/// process's orphans only after it has reported the exit.
fn remove_cgroup_when_empty(directory: PathBuf) {
    let is_busy = |error: &io::Error| error.kind() == io::ErrorKind::ResourceBusy;
    if remove_cgroup(&directory).is_err_and(|error| is_busy(&error))
        && let Ok(runtime) = tokio::runtime::Handle::try_current()
    {
        let remove = move || std::future::ready(remove_cgroup(&directory));
        runtime.spawn(remove.retry(REMOVAL_BACKOFF).sleep(tokio::time::sleep).when(is_busy));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use procfs::FromBufRead;

    const MOUNTS: &str = "30 25 0:26 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n\
                          31 25 0:27 /box /sys/fs/cgroup/cpu,cpuacct rw shared:9 - cgroup cgroup rw,cpu,cpuacct\n";

    #[test]
    fn controller_lookup_prefers_v1_over_v2() {
        let memberships = "3:cpuset:/\n2:cpu,cpuacct:/box/job\n0::/user.slice\n";
        let memberships = ProcessCGroups::from_buf_read(memberships.as_bytes()).unwrap();
        let mounts = MountInfos::from_buf_read(MOUNTS.as_bytes()).unwrap();
        let find = |controller| find_own_cgroup(controller, &memberships, &mounts);
        assert_eq!(find("cpu"), Some(("/sys/fs/cgroup/cpu,cpuacct/job".into(), false)));
        assert_eq!(find("memory"), Some(("/sys/fs/cgroup/unified/user.slice".into(), true)));
    }

    #[test]
    fn v2_hierarchy_gets_cpu_weight_and_memory_limit() {
        let root = tempfile::tempdir().unwrap();
        let tree = || Some(CgroupTree { root: root.path().into(), is_v2: true });
        let app = Cgroups { cpu: tree(), memory: tree() }.add_app("t", 3.0, &"app".into(), Some(Size(4096))).unwrap();
        let read = |file| fs::read_to_string(root.path().join("tenant-t").join(file)).unwrap();
        assert_eq!(
            [read("cpu.weight"), read("app/memory.max"), read("cgroup.subtree_control")],
            ["300", "4096", "+memory"]
        );
        let process = ProcessId(7);
        let process_directory = root.path().join("tenant-t/app/process-7");
        assert_eq!(app.add_process(process).unwrap(), std::slice::from_ref(&process_directory));
    }

    #[test]
    fn oom_kill_counts_once_and_only_after_app_reached_its_own_limit() {
        for (is_v2, events_file, hits_file, hits_prefix) in [
            (true, "memory.events", "memory.events", "max 9\noom "),
            (false, "memory.oom_control", "memory.failcnt", ""),
        ] {
            let root = tempfile::tempdir().unwrap();
            let cgroups = Cgroups { cpu: None, memory: Some(CgroupTree { root: root.path().into(), is_v2 }) };
            let limit = Size(4096);
            let mut app = cgroups.add_app("t", 1.0, &"app".into(), Some(limit)).unwrap();
            let process_directory = app.add_process(ProcessId(7)).unwrap().remove(0);
            let mut poll = |now, hit_count: u64, kill_count: u64| {
                fs::write(process_directory.with_file_name(hits_file), format!("{hits_prefix}{hit_count}\n")).unwrap();
                fs::write(process_directory.join(events_file), format!("oom_kill {kill_count}\n")).unwrap();
                app.poll_out_of_memory_peak(now, ProcessId(7), limit)
            };
            let start = Instant::now();
            assert_eq!(poll(start, 0, 1), None, "a kill for the host's memory");
            assert_eq!(poll(start, 1, 1), None, "a hit with no new kill");
            assert_eq!(poll(start, 1, 2), Some(limit));
            assert_eq!(poll(start, 1, 2), None, "a kill that was already reported");
            assert_eq!(poll(start + LIMIT_HIT_WINDOW, 1, 3), None, "a kill long after the hit");
        }
    }
}
