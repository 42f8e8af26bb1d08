//! The state of this agent's processes as the master last acknowledged it. A restarted master recovers it from here.
//!
//! The registry is updated by each received message and each acknowledged report. Unacknowledged reports are resent
//! after the snapshot.

use crate::agent_protocol::{AgentSnapshot, AgentToMaster, MasterToAgent, ProcessId, ProcessSnapshot};
use std::collections::BTreeMap;

/// The processes and tasks that the agent reports when it re-registers.
#[derive(Default)]
pub struct ProcessRegistry {
    processes: BTreeMap<ProcessId, ProcessSnapshot>,
    last_launched_id: Option<ProcessId>,
}

impl ProcessRegistry {
    /// Applies a `message` from the master.
    pub fn record_message(&mut self, message: &MasterToAgent) {
        match message {
            MasterToAgent::LaunchProcess(launch) => {
                let (id, app, process_info) = (launch.process, launch.app.clone(), launch.process_info.clone());
                self.processes.insert(id, ProcessSnapshot { id, app, process_info, pid: None, tasks: Vec::new() });
                // Launches can arrive out of id order, because the master may delay one app's while it sends another's.
                self.last_launched_id = self.last_launched_id.max(Some(id));
            }
            MasterToAgent::LaunchTask(id, task, _) => {
                _ = self.processes.entry(*id).and_modify(|process| process.tasks.push((**task).clone()))
            }
            _ => {}
        }
    }

    /// Applies a `report` that the master has acknowledged.
    pub fn record_acknowledged_report(&mut self, report: &AgentToMaster) {
        match report {
            AgentToMaster::ProcessStarted(id, pid) => {
                _ = self.processes.entry(*id).and_modify(|process| process.pid = Some(*pid))
            }
            AgentToMaster::ProcessTerminated(id, _) => drop(self.processes.remove(id)),
            AgentToMaster::StatusUpdate(id, status) => {
                let Some(ProcessSnapshot { tasks, .. }) = self.processes.get_mut(id) else { return };
                tasks.iter_mut().filter(|task| task.id == status.task_id).for_each(|task| task.state = status.state);
                tasks.retain(|task| !task.state.is_terminal());
            }
            _ => {}
        }
    }

    /// Sets the `processes` and `last_launched_id` of `snapshot`.
    pub fn fill_snapshot(&self, snapshot: &mut AgentSnapshot) {
        (snapshot.processes, snapshot.last_launched_id) =
            (self.processes.values().cloned().collect(), self.last_launched_id);
    }
}
