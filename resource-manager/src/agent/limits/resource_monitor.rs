//! Polls the agent's processes to detect memory exhaustion, and to enforce the limits for which there is no cgroup.

use super::cpu_throttle::CpuThrottle;
use super::memory_usage::SharedFiles;
use super::process_sample::{ProcessTree, TICK_INTERVAL};
use crate::agent::AgentState;
use crate::agent::os::process_tree::ProcessScanner;
use crate::agent_protocol::{AgentToMaster, ProcessId};
use firesteel_protocol::Size;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// The scan for unmapped shared memory reads every file descriptor, so it runs only once in this many ticks.
const SHARED_FILE_SCAN_TICKS: u64 = 5;
const SUPERVISOR_IDLE_TIMEOUT: Duration = Duration::from_millis(500);
/// The number of consecutive ticks for which memory usage may exceed the agent's total before that is reported. This
/// gives executors that exceed their leases time to spill.
const MAX_TICKS_OVER_LIMIT: u32 = 5;

pub async fn monitor_resources(agent: Arc<AgentState>) {
    let mut scanner = ProcessScanner::default();
    let mut throttle = CpuThrottle::default();
    let mut ticks_over_limit = 0;
    let mut shared_file_bytes = BTreeMap::new();
    for tick_index in 0..u64::MAX {
        while agent.processes.lock().is_empty() {
            if tokio::time::timeout(SUPERVISOR_IDLE_TIMEOUT, agent.state_changed.notified()).await.is_err() {
                if let Some(supervisor) = agent.take_idle_supervisor() {
                    supervisor.shut_down().await;
                }
                agent.state_changed.notified().await;
            }
        }
        tokio::time::sleep(TICK_INTERVAL).await;
        let Some(supervisor) = agent.supervisor.lock().clone() else { continue };
        let mut processes_by_root = BTreeMap::<_, Vec<_>>::new();
        for process in scanner.list_descendants(supervisor.pid) {
            processes_by_root.entry(process.root_pid).or_default().push(process);
        }
        let mut trees = Vec::from_iter(agent.processes.lock().iter().filter_map(|(id, process)| {
            let processes = processes_by_root.remove(&process.pid?)?;
            Some(ProcessTree {
                id: *id,
                app: process.app.clone(),
                processes,
                is_out_of_memory: process.is_out_of_memory,
                shared_file_bytes: 0,
            })
        }));
        if tick_index.is_multiple_of(SHARED_FILE_SCAN_TICKS) {
            let scans = trees.iter().map(|tree| (tree.id, SharedFiles::find(&tree.list_pids()).count_bytes()));
            shared_file_bytes = scans.collect();
        }
        for tree in &mut trees {
            tree.shared_file_bytes = shared_file_bytes.get(&tree.id).copied().unwrap_or(0);
        }

        check_memory_limits(&agent, &trees);
        let total_bytes = agent.registration.resources.memory().0;
        ticks_over_limit = if trees.iter().map(ProcessTree::estimate_memory_bytes).sum::<u64>() > total_bytes {
            ticks_over_limit + 1
        } else {
            0
        };
        if ticks_over_limit == MAX_TICKS_OVER_LIMIT {
            ticks_over_limit = 0;
            let usage = Vec::from_iter(trees.iter().map(|tree| (tree.id, Size(tree.measure_memory_bytes()))));
            if usage.iter().map(|(_, used)| used.0).sum::<u64>() > total_bytes {
                agent.reports.replace(AgentToMaster::MemoryExhausted(usage));
            }
        }
        if !supervisor.cgroups.has_cpu_controller() {
            throttle.throttle_tenants(&agent, &trees);
        }
    }
}

fn check_memory_limits(agent: &AgentState, trees: &[ProcessTree]) {
    for (id, app) in agent.apps.lock().iter_mut().filter(|(_, app)| app.process_count > 0) {
        let Some(limit) = app.memory_limit else { continue };
        let app_trees = trees.iter().filter(|tree| tree.app == *id && !tree.is_out_of_memory);
        if app.cgroups.has_memory_limit() {
            for tree in app_trees {
                if let Some(peak) = app.cgroups.poll_out_of_memory_peak(Instant::now(), tree.id, limit) {
                    agent.send_report(AgentToMaster::MemoryLimitExceeded(tree.id, peak));
                }
            }
        } else if app_trees.clone().map(ProcessTree::estimate_memory_bytes).sum::<u64>() > limit.0 {
            let usage = Vec::from_iter(app_trees.map(|tree| (tree.measure_memory_bytes(), tree.id)));
            let used_bytes: u64 = usage.iter().map(|(bytes, _)| bytes).sum();
            // Like the kernel's OOM killer, select the process that uses the most memory.
            if let Some((_, largest)) = usage.iter().max().filter(|_| used_bytes > limit.0) {
                kill_for_memory_usage(agent, *largest, Size(used_bytes));
            }
        }
    }
}

/// Reports that the app of process `id` uses `used_memory`, and kills the process without waiting for the master.
fn kill_for_memory_usage(agent: &AgentState, id: ProcessId, used_memory: Size) {
    agent.send_report(AgentToMaster::MemoryLimitExceeded(id, used_memory));
    if let Some(process) = agent.processes.lock().get_mut(&id) {
        process.is_out_of_memory = true;
        process.request_stop(Some(Duration::ZERO));
    }
}
