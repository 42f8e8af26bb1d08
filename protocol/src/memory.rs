//! The memory limits on which an agent and its executors must agree.

use crate::Size;
use sysinfo::{MemoryRefreshKind, Pid, ProcessRefreshKind, ProcessesToUpdate, RefreshKind, System};

/// The variable in which an agent gives a process the memory use above which its app is certain to be killed.
pub const MEMORY_LIMIT_VARIABLE: &str = "FIRESTEEL_MEMORY_LIMIT";

/// Returns the machine's memory, or this process's cgroup limit if that is less.
pub fn get_machine_memory() -> Option<Size> {
    let ram = RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram());
    let (mut system, pid) = (System::new_with_specifics(ram).ok()?, Pid::from_u32(std::process::id()));
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, ProcessRefreshKind::nothing());
    let limits = system.process(pid).and_then(sysinfo::Process::cgroup_limits);
    Some(Size(limits.map_or(u64::MAX, |limits| limits.total_memory).min(system.total_memory())))
}
