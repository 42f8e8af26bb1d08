//! The cluster's state in Mesos's JSON formats. Any tenant may read it, so it contains no commands, environment
//! variables or task data.

use super::MasterState;
use super::tasks::TaskRecord;
use crate::agent_protocol::ProcessKind;
use firesteel_protocol::mesos::{API_VERSION, FrameworkInfo};
use firesteel_protocol::{FrameworkId, Resources};
use serde_json::{Map, Value, json};

/// The number of completed frameworks that Mesos retains.
const MAX_COMPLETED_FRAMEWORKS: usize = 50;

/// Removes the null fields and empty lists of `object`, because Mesos omits them.
fn remove_empty_fields(mut object: Value) -> Value {
    if let Value::Object(fields) = &mut object {
        fields.retain(|_, field| !field.is_null() && field.as_array().is_none_or(|items| !items.is_empty()));
    }
    object
}

fn redact_framework_info(info: &FrameworkInfo) -> FrameworkInfo {
    FrameworkInfo { labels: None, ..info.clone() }
}

fn format_task(TaskRecord { listing, framework, statuses }: &TaskRecord) -> Value {
    remove_empty_fields(json!({
        "name": listing.name, "task_id": {"value": listing.id}, "framework_id": framework,
        "agent_id": {"value": listing.agent}, "executor_id": listing.executor.as_ref().map(|id| json!({"value": id})),
        "state": listing.state, "resources": listing.resources.to_mesos(), "statuses": statuses,
    }))
}

fn format_resources(amount: Resources) -> Value {
    json!({"cpus": amount.cpu_millis as f64 / 1000.0, "mem": amount.memory_millis as f64 / 1000.0})
}

impl MasterState {
    fn iter_completed_frameworks(&self) -> impl Iterator<Item = &FrameworkInfo> {
        self.ended_frameworks.0.iter().rev().take(MAX_COMPLETED_FRAMEWORKS).rev()
    }

    pub fn get_agents(&self) -> Value {
        let agents = self.allocator.agents().iter().map(|(id, pool)| {
let agent = &self.agents[id];
let total = pool.total.to_mesos();
            let get_drain_state = || if self.is_agent_empty(id) { "DRAINED" } else { "DRAINING" };
            let info = json!({"id": id, "hostname": agent.registration.hostname, "port": agent.registration.endpoint.port(), "resources": total});
            remove_empty_fields(json!({
                "agent_info": info, "active": true, "deactivated": pool.is_closed, "version": API_VERSION, "total_resources": total,
                "allocated_resources": pool.used.to_mesos(), "offered_resources": pool.offered.to_mesos(),
                "drain_info": agent.draining.as_ref().map(|draining| json!({"state": get_drain_state(), "config": {"mark_gone": draining.mark_gone}})),
            }))
        });
        remove_empty_fields(json!({"agents": Vec::from_iter(agents)}))
    }

    pub fn get_frameworks(&self) -> Value {
        let describe = |info, connected| json!({"framework_info": redact_framework_info(info), "active": connected, "connected": connected, "recovered": false});
        let live = self.frameworks.values().map(|framework| describe(&framework.info, framework.stream_id().is_some()));
        let completed = self.iter_completed_frameworks().map(|info| describe(info, false));
        remove_empty_fields(
            json!({"frameworks": Vec::from_iter(live), "completed_frameworks": Vec::from_iter(completed)}),
        )
    }

    pub fn get_tasks(&self) -> Value {
        let live = Vec::from_iter(self.iter_live_tasks().map(|record| format_task(&record)));
        remove_empty_fields(
            json!({"tasks": live, "completed_tasks": Vec::from_iter(self.ended_tasks.0.iter().map(format_task))}),
        )
    }

    pub fn get_executors(&self) -> Value {
        let executors = self.processes.values().filter_map(|process| {
            let ProcessKind::Executor(info) = &process.kind else { return None };
            let info = remove_empty_fields(json!({"executor_id": info.executor_id, "framework_id": info.framework_id, "resources": info.resources}));
            Some(json!({"executor_info": info, "agent_id": process.holder.agent}))
        });
        remove_empty_fields(json!({"executors": Vec::from_iter(executors)}))
    }

    pub fn get_weights(&self) -> Value {
        let weights = self
            .groups
            .iter()
            .filter_map(|(role, group)| Some(json!({"role": role, "weight": group.settings.weight?})));
        remove_empty_fields(json!({"weight_infos": Vec::from_iter(weights)}))
    }

    /// Returns the response to `GET /state`, which predates the v1 operator API.
    pub fn get_legacy_state(&self) -> Value {
        let slaves = self.allocator.agents().iter().map(|(id, pool)| {
            json!({
                "id": id.0, "hostname": self.agents[id].registration.hostname, "active": !pool.is_closed,
                "resources": format_resources(pool.total), "used_resources": format_resources(pool.used), "offered_resources": format_resources(pool.offered),
            })
        });
        let live = Vec::from_iter(self.iter_live_tasks());
        let format_framework = |info: &FrameworkInfo| {
            let id: &FrameworkId = info.id.as_ref().expect("the master fills in the id");
            let format_tasks = |records: &mut dyn Iterator<Item = &TaskRecord>| {
                let framework_tasks = records.filter(|record| record.framework == *id).map(|record| &record.listing);
                Vec::from_iter(
                    framework_tasks.map(
                        |task| json!({"id": task.id, "name": task.name, "state": task.state, "slave_id": task.agent}),
                    ),
                )
            };
            let processes = self.find_processes(|process| process.holder.get_framework_id() == Some(id));
            json!({
                "id": id.0, "name": info.name, "active": self.frameworks.get(id).is_some_and(|framework| framework.stream_id().is_some()),
                "used_resources": format_resources(processes.iter().map(|process| self.get_process_resources(process)).sum()),
                "tasks": format_tasks(&mut live.iter()), "completed_tasks": format_tasks(&mut self.ended_tasks.0.iter()),
            })
        };
        json!({
            "version": API_VERSION, "id": self.config.address, "leader": format!("master@{}", self.config.address), "slaves": Vec::from_iter(slaves),
            "frameworks": Vec::from_iter(self.frameworks.values().map(|framework| format_framework(&framework.info))),
            "completed_frameworks": Vec::from_iter(self.iter_completed_frameworks().map(format_framework)),
        })
    }

    pub fn get_metrics_snapshot(&self) -> Map<String, Value> {
        let total = self.allocator.total();
        let used = self.allocator.agents().values().map(|pool| pool.used).sum::<Resources>();
        let running =
            self.iter_live_tasks().filter(|task| task.listing.state == firesteel_protocol::mesos::TaskState::Running);
        let mut metrics = vec![
            ("elected".to_string(), 1.0),
            ("uptime_secs".into(), (self.now - self.started_at).as_secs_f64()),
            ("slaves_active".into(), self.agents.len() as f64),
            (
                "frameworks_active".into(),
                self.frameworks.values().filter(|framework| framework.stream_id().is_some()).count() as f64,
            ),
            ("tasks_running".into(), running.count() as f64),
        ];
        for (name, total, used) in
            [("cpus", total.cpu_millis, used.cpu_millis), ("mem", total.memory_millis, used.memory_millis)]
        {
            let values = [
                ("total", total as f64 / 1000.0),
                ("used", used as f64 / 1000.0),
                ("percent", used as f64 / total.max(1) as f64),
            ];
            metrics.extend(values.map(|(kind, value)| (format!("{name}_{kind}"), value)));
        }
        for state in ["finished", "failed", "killed", "lost"] {
            metrics.push((format!("tasks_{state}"), self.counters.tasks.get(state).copied().unwrap_or(0) as f64));
        }
        metrics.into_iter().map(|(name, value)| (format!("master/{name}"), value.into())).collect()
    }
}
