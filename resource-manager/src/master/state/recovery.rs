//! Recovery after a master restart. Apps are loaded from their records, and their processes are recovered from the
//! agents as those reregister.

use super::MasterState;
use super::agents::Process;
use super::apps::{App, DriverState};
use super::outbox::{Dependency, Effect};
use super::records::{StoredRecords, Table};
use super::tasks::Task;
use crate::agent_protocol::{AgentSnapshot, MasterToAgent, ProcessInfo, ProcessKind, ProcessSnapshot};
use crate::allocator::{Allocation, AllocationKind, AllocationOwner};
use firesteel_protocol::api::AppState;
use firesteel_protocol::mesos::{Source, TaskState, executor};
use firesteel_protocol::{AgentId, AppId, Resources};
use std::collections::BTreeSet;
use std::time::{Duration, Instant};

/// How long agents have to reregister with their executors and tasks.
const AGENT_REREGISTER_TIMEOUT: Duration = Duration::from_secs(10);

/// The agents that had processes of running apps before the restart, and have not reregistered.
pub struct RecoveringAgents {
    agents: BTreeSet<AgentId>,
    deadline: Instant,
}

impl MasterState {
    pub(super) fn restore_records(&mut self, records: &StoredRecords) -> serde_json::Result<()> {
        for (name, group) in records.parse_table(Table::Groups)? {
            self.apply_group(name, group);
        }
        self.restore_agent_records(records.parse_table(Table::Agents)?);
        let mut apps = records.parse_table::<App>(Table::Apps)?;
        apps.sort_by(|(_, a), (_, b)| {
            a.ended_at.unwrap_or(a.submitted_at).total_cmp(&b.ended_at.unwrap_or(b.submitted_at))
        });
        // Process ids must not repeat, including ids that were never stored, so they start from the current time.
        let stored_logs = apps.iter().flat_map(|(_, app)| app.iter_logs());
        self.last_process_id =
            stored_logs.map(|location| location.process.0).fold((self.unix_seconds * 1e6) as u64, u64::max);

        let deadline = self.now + AGENT_REREGISTER_TIMEOUT;
        let mut agents = BTreeSet::new();
        for (id, mut app) in apps {
            app.mark_committed();
            let id = AppId(id);
            let state = app.state;
            agents.extend(app.agents.iter().filter(|_| state == AppState::Running).cloned());
            self.apps.insert(id.clone(), app);
            match state {
                AppState::Queued => self.queue_driver(&id),
                AppState::Running => self.restore_running_app(&id, deadline),
                _ => self.record_ended_app(id),
            }
        }
        self.recovering_agents = (!agents.is_empty()).then_some(RecoveringAgents { agents, deadline });
        Ok(())
    }

    fn restore_running_app(&mut self, id: &AppId, deadline: Instant) {
        if self.apps[id].program.is_some() {
            self.mark_driver_unreachable(id, deadline);
        }
        self.register_driver_token(id);

        for info in self.apps[id].frameworks.clone() {
            self.restore_framework(id, info);
        }
    }

    /// Recovers the processes of a registering `agent` that their apps still need, and stops the others.
    pub(super) fn recover_processes(
        &mut self,
        agent: &AgentId,
        AgentSnapshot { apps, processes, last_launched_id: last_ordered }: AgentSnapshot,
    ) {
        let is_recovering = self.recovering_agents.as_mut().is_some_and(|recovering| recovering.agents.remove(agent));
        for running in processes {
            let id = running.id;
            let dependency = Dependency::App(running.app.clone());
            let recovered = match running.process_info.kind {
                ProcessKind::Driver => self.recover_driver(agent, running),
                // If the master was not waiting for this agent, it has already told the frameworks that these processes
                // are lost.
                _ if is_recovering => self.recover_framework_process(agent, running),
                _ => None,
            };
            if recovered.is_none() {
                self.agents[agent].send(
                    &mut self.outbox,
                    dependency,
                    MasterToAgent::StopProcess(id, Some(Duration::ZERO)),
                );
            }
        }
        self.release_excess_leases(agent);
        let was_never_launched = |app: &App| {
            matches!(app.driver, DriverState::Unreachable { .. })
                && app
                    .attempts
                    .last()
                    .is_some_and(|location| location.agent == *agent && Some(location.process) > last_ordered)
        };
        // The agent never received the launch message of these drivers, so they are queued again without using an
        // attempt.
        for id in Vec::from_iter(self.apps.iter().filter(|(_, app)| was_never_launched(app)).map(|(id, _)| id.clone()))
        {
            self.get_app_mut(&id).attempts.pop();
            self.restart_driver(&id);
        }
        for id in apps {
            let Some(app) = self.apps.get_mut(&id) else {
                self.agents[agent].send(
                    &mut self.outbox,
                    Dependency::App(id.clone()),
                    MasterToAgent::DeleteAppLogs(id),
                );
                continue;
            };
            if app.state.has_ended() {
                self.agents[agent].send(
                    &mut self.outbox,
                    Dependency::App(id.clone()),
                    MasterToAgent::CleanUpApp(id.clone()),
                );
            }
            if app.agents.insert(agent.clone()) && !app.state.has_ended() {
                self.persist_deferred(&id);
            }
        }
    }

    /// Ends the oldest recovered leases on `agent`, while its allocations exceed its total. The previous master may
    /// have released a lease and leased its resources again before the agent removed it from its snapshot.
    fn release_excess_leases(&mut self, agent: &AgentId) {
        let tasks = self.frameworks.values().flat_map(|framework| &framework.tasks);
        let mut leases = Vec::from_iter(tasks.filter(|(_, task)| {
            task.allocation.owner.agent == *agent
                && task.allocation.kind != AllocationKind::NonRevocable
                && !task.state.is_terminal()
        }));
        leases.sort_by(|(_, a), (_, b)| a.launched_at.total_cmp(&b.launched_at));
        let leases =
            Vec::from_iter(leases.into_iter().map(|(id, task)| (id.clone(), task.process, task.allocation.clone())));
        for (task_id, process, allocation) in leases {
            let pool = &self.allocator.agents()[agent];
            if (pool.used - pool.total).capped_at(allocation.resources) == Resources::NONE {
                continue;
            }
            let kill = executor::Kill { task_id: task_id.clone(), kill_policy: None };
            self.send_to_process_agent(process, MasterToAgent::DeliverEvent(process, executor::Event::Kill { kill }));
            let status = self.create_status(task_id, TaskState::Killed, Source::Master);
            self.apply_status_update(&allocation.owner, status);
        }
    }

    fn recover_driver(
        &mut self,
        agent: &AgentId,
        ProcessSnapshot { id, app: app_id, pid, .. }: ProcessSnapshot,
    ) -> Option<()> {
        let app = self.apps.get_mut(&app_id).filter(|app| matches!(app.driver, DriverState::Unreachable { .. }))?;
        app.attempts.last().filter(|location| location.process == id)?;
        let allocation =
            self.allocator.recover_driver(&app.tenant, app_id.clone(), agent, app.program.as_ref()?.resources);
        app.driver = DriverState::Started(id);
        let holder = allocation.owner.clone();
        let is_killed = app.is_killed;
        self.processes.insert(
            id,
            Process { holder, allocations: vec![allocation], kind: ProcessKind::Driver, pid, kill_reason: None },
        );
        if self.apps[&app_id].frameworks.iter().any(|info| info.holds_leases()) {
            self.shrink_driver(&app_id);
        }
        self.update_replaceability(&app_id);
        if is_killed {
            self.send_to_process_agent(id, MasterToAgent::StopProcess(id, None));
        }
        Some(())
    }

    fn recover_framework_process(&mut self, agent: &AgentId, running: ProcessSnapshot) -> Option<()> {
        let ProcessSnapshot { id, process_info: ProcessInfo { kind: role, framework }, pid, tasks, .. } = running;
        // The stream broke between the launch of this command's process and that of its task, so the framework is
        // told that the task is lost.
        if matches!(role, ProcessKind::Command(_)) && tasks.is_empty() {
            return None;
        }
        let (info, first_role) = framework?;
        let framework = self.frameworks.get_mut(info.id.as_ref()?)?;
        let holder = |role: &String| Some(self.allocator.create_owner(*framework.clients.get(role)?, agent.clone()));
        let holders: Vec<AllocationOwner> = tasks.iter().map(|task| holder(&task.role)).collect::<Option<_>>()?;
        let holder = holder(&first_role)?;
        let mut allocations = Vec::new();

        if let ProcessKind::Executor(info) = &role {
            let resources = Resources::from_mesos(&info.resources).ok()?;
            allocations.push(Allocation { owner: holder.clone(), resources, kind: AllocationKind::ProcessOverhead });
            self.allocator.add_allocation(&allocations[0]);
            framework.executors.insert((agent.clone(), info.executor_id.clone()), id);
        }
        for (mut task, holder) in tasks.into_iter().zip(holders) {
            if matches!(role, ProcessKind::Command(_)) && pid.is_some() {
                task.state = TaskState::Running;
            }
            let tenure = self.allocator.get_demand_mut(holder.client).get_allocation_kind(task.resources);
            let allocation = Allocation { owner: holder, resources: task.resources, kind: tenure };
            self.allocator.add_allocation(&allocation);
            framework.tasks.insert(task.id.clone(), Task::new(task, allocation, id, &role));
        }
        self.processes.insert(id, Process { holder, allocations, kind: role, pid, kill_reason: None });
        Some(())
    }

    /// Ends recovery once all agents have reregistered or the timeout has expired. Returns the deadline while recovery
    /// continues.
    pub(super) fn check_reregistration_timeout(&mut self) -> Option<Instant> {
        let recovering = self.recovering_agents.as_ref()?;
        if !recovering.agents.is_empty() && self.now < recovering.deadline {
            return Some(recovering.deadline);
        }
        self.recovering_agents = None;
        self.outbox.push(Dependency::None, Effect::RecoveryFinished);
        None
    }

    /// Whether agents that may have tasks have yet to reregister. Until [`Effect::RecoveryFinished`], the caller must
    /// delay each SUBSCRIBE that has a framework id, because reconciliation would report those tasks as lost.
    pub fn is_recovering(&self) -> bool {
        self.recovering_agents.is_some()
    }
}
