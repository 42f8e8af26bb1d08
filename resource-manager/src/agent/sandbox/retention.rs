//! Limits the sandboxes and logs that are kept for exited processes. One app may run millions of command tasks, or a
//! new executor for each job.

use super::work_directory;
use crate::agent::AgentState;
use crate::agent_protocol::{LaunchSpec, ProcessId, ProcessKind};
use crate::logs::MAX_ENDED_EXECUTORS_PER_AGENT;
use firesteel_protocol::AppId;
use std::collections::VecDeque;

const MAX_ENDED_TASKS_PER_APP: usize = 1000;
/// A task's logs count as at least this size, which also bounds the length of [`TaskLogs`].
const MIN_TASK_LOG_BYTES: u64 = 16 << 10;

/// The exited command tasks of all apps that still have logs, oldest first, each with its log size in bytes.
#[derive(Default)]
pub struct TaskLogs {
    tasks: VecDeque<(AppId, ProcessId, u64)>,
    total_bytes: u64,
}

impl AgentState {
    /// Returns the size limit of a command task's log. The same limit applies to the total of all exited tasks' logs.
    pub fn get_task_log_limit(&self) -> u64 {
        self.logs.limit_log_size(self.registration.max_log_size.0)
    }

    /// Records that the process of `launch` has exited after writing `output_bytes` of output. Removes the oldest
    /// sandboxes and logs if a retention limit is exceeded.
    pub fn enforce_retention(&self, launch: &LaunchSpec, output_bytes: u64) {
        let mut apps = self.apps.lock();
        let Some(app) = apps.get_mut(&launch.app) else { return };
        let is_task = matches!(launch.process_info.kind, ProcessKind::Command(_));
        let (ended_processes, max_count) = match launch.process_info.kind {
            ProcessKind::Driver => return,
            ProcessKind::Command(_) => (&mut app.ended_processes.tasks, MAX_ENDED_TASKS_PER_APP),
            ProcessKind::Executor(_) => (&mut app.ended_processes.executors, MAX_ENDED_EXECUTORS_PER_AGENT),
        };
        ended_processes.push_back(launch.process);
        if ended_processes.len() > max_count
            && let Some(oldest) = ended_processes.pop_front()
        {
            work_directory::remove_in_background(app.get_sandbox_path(oldest));
            // The master removes the logs of executors.
            if is_task {
                self.logs.remove_process(&launch.app, oldest);
            }
        }
        if is_task && output_bytes > 0 {
            self.limit_task_logs(launch, output_bytes);
        }
    }

    fn limit_task_logs(&self, launch: &LaunchSpec, output_bytes: u64) {
        let limit_bytes = self.get_task_log_limit();
        let log_bytes = output_bytes.max(MIN_TASK_LOG_BYTES).min(limit_bytes);
        let mut task_logs = self.task_logs.lock();
        task_logs.tasks.push_back((launch.app.clone(), launch.process, log_bytes));
        task_logs.total_bytes += log_bytes;
        while task_logs.total_bytes > limit_bytes
            && let Some((app, process, removed_bytes)) = task_logs.tasks.pop_front()
        {
            task_logs.total_bytes -= removed_bytes;
            self.logs.remove_process(&app, process);
        }
    }
}
