//! Log retention: which logs the master retains, and how many bytes of each.

use super::MasterState;
use super::apps::{App, LogLocation};
use super::outbox::{Dependency, Effect};
use crate::agent_protocol::ProcessId;
use crate::logs::MAX_ENDED_EXECUTORS_PER_AGENT;
use firesteel_protocol::{AgentId, AppId};
use std::collections::BTreeMap;
use std::{cmp::Reverse, time::Duration};

/// Bounds the executor logs of an app that uses many short-lived agents.
const MAX_ENDED_EXECUTORS_PER_APP: usize = 1000;

impl App {
    /// Iterates over the logs of the app's drivers and executors.
    pub fn iter_logs(&self) -> impl Iterator<Item = &LogLocation> {
        self.attempts.iter().chain(self.executor_logs.values())
    }

    fn iter_logs_mut(&mut self) -> impl Iterator<Item = &mut LogLocation> {
        self.attempts.iter_mut().chain(self.executor_logs.values_mut())
    }
}

impl MasterState {
    /// Records the `lengths` of the stdout and stderr of `process`, so that readers can detect output that has not
    /// arrived.
    pub(super) fn record_log_lengths(&mut self, agent: &AgentId, id: &AppId, process: ProcessId, lengths: [u64; 2]) {
        let mut logs = self.apps.get_mut(id).into_iter().flat_map(App::iter_logs_mut);
        let Some(log) = logs.find(|log| log.process == process && log.agent == *agent) else { return };
        log.expected_lengths = Some(lengths);
        drop(logs);
        self.persist_deferred(id);
    }

    /// Removes the logs of app `id`'s oldest ended executors.
    pub(super) fn prune_executor_logs(&mut self, id: &AppId) {
        let Some(app) = self.apps.get_mut(id) else { return };
        let mut ended =
            Vec::from_iter(app.executor_logs.iter().filter(|(_, log)| !self.processes.contains_key(&log.process)));
        ended.sort_by_key(|(_, log)| Reverse(log.process));
        let mut counts_by_agent = BTreeMap::<&AgentId, usize>::new();
        let mut kept_count = 0;
        let mut expired_keys = Vec::new();
        for (key, log) in ended {
            let agent_count = counts_by_agent.entry(&log.agent).or_default();
            if *agent_count < MAX_ENDED_EXECUTORS_PER_AGENT && kept_count < MAX_ENDED_EXECUTORS_PER_APP {
                *agent_count += 1;
                kept_count += 1;
            } else {
                // The deletion frees disk space, so it does not wait for a commit. A missing log reads as empty.
                self.outbox.push(Dependency::None, Effect::DeleteProcessLogs(id.clone(), log.process));
                expired_keys.push(key.clone());
            }
        }
        if !expired_keys.is_empty() {
            app.executor_logs.retain(|key, _| !expired_keys.contains(key));
            self.persist_deferred(id);
        }
    }

    /// Returns each ended app with the processes that have logs, oldest app first.
    pub fn list_ended_logs(&self) -> Vec<(AppId, Vec<ProcessId>)> {
        let list_processes = |id: &AppId| self.apps[id].iter_logs().map(|log| log.process).collect();
        self.ended_apps.0.iter().map(|id| (id.clone(), list_processes(id))).collect()
    }

    /// Serves at most the last `keep_bytes` of the logs of `process` from now on, and schedules that to be stored.
    pub fn limit_log_size(&mut self, id: &AppId, process: ProcessId, keep_bytes: u64) {
        let Some(app) = self.apps.get_mut(id) else { return };
        for log in app.iter_logs_mut().filter(|log| log.process == process) {
            log.keep_bytes = log.keep_bytes.min(keep_bytes);
        }
        self.persist_deferred(id);
        self.schedule_commit(Duration::ZERO);
    }
}
