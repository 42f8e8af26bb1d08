//! The status updates of tasks. Each task has at most one update in flight, which is resent until it is acknowledged.

use super::MasterState;
use super::frameworks::Framework;
use super::outbox::Outbox;
use crate::agent_protocol::{MasterToAgent, ProcessId, TerminationReason};
use crate::allocator::{AllocationKind, AllocationOwner};
use firesteel_protocol::mesos::scheduler::{Acknowledge, Event, Failure, Kill, TaskRef};
use firesteel_protocol::mesos::{KillPolicy, Source, TaskState, TaskStatus, executor};
use firesteel_protocol::{ExecutorId, FrameworkId, TaskId};
use std::time::{Duration, Instant};

const INITIAL_RESEND_BACKOFF: Duration = Duration::from_secs(10);
const MAX_RESEND_BACKOFF: Duration = Duration::from_secs(600);

impl Framework {
    /// Sends the oldest unacknowledged update of task `id`, and schedules it to be resent after `backoff`.
    fn send_update(&mut self, outbox: &mut Outbox, now: Instant, id: &TaskId, backoff: Duration) {
        let task = self.tasks.get_mut(id).expect("the caller checked that the task exists");
        let update = task.unacknowledged.front().cloned();
        task.resend_schedule = update.is_some().then_some((now + backoff, backoff));
        if let Some(update) = update {
            self.resend_at = self.resend_at.into_iter().chain([now + backoff]).min();
            self.send(outbox, Event::update(update));
        }
    }

    /// Resends the unacknowledged updates that are due, or all of them if `ignore_deadlines` is set.
    pub fn resend_updates(&mut self, outbox: &mut Outbox, now: Instant, ignore_deadlines: bool) {
        let pending =
            Vec::from_iter(self.tasks.iter().filter_map(|(id, task)| Some((id.clone(), task.resend_schedule?))));
        for (id, (_, backoff)) in pending.into_iter().filter(|(_, (due, _))| ignore_deadlines || *due <= now) {
            self.send_update(outbox, now, &id, (backoff * 2).min(MAX_RESEND_BACKOFF));
        }
        self.resend_at = self.tasks.values().filter_map(|task| Some(task.resend_schedule?.0)).min();
    }
}

impl MasterState {
    /// Creates a status with the time of the current event.
    pub(super) fn create_status(&self, task: TaskId, state: TaskState, source: Source) -> TaskStatus {
        TaskStatus::with_timestamp(task, state, source, self.unix_seconds)
    }

    /// Applies a new update that the framework must acknowledge.
    fn update_task_state(&mut self, holder: &AllocationOwner, task: TaskId, state: TaskState, source: Source) {
        let status = self.create_status(task, state, source);
        let status = self.random.add_uuid(status);
        self.apply_status_update(holder, status);
    }

    /// Applies `status` to its task, and forwards it to the framework. It is dropped if the task is already terminal or
    /// the framework has been removed.
    pub(super) fn apply_status_update(&mut self, holder: &AllocationOwner, status: TaskStatus) {
        let Some(framework) = holder.get_framework_id().and_then(|id| self.frameworks.get_mut(id)) else { return };
        let id = status.task_id.clone();
        let Some(task) = framework.tasks.get_mut(&id).filter(|task| !task.state.is_terminal()) else { return };
        task.state = status.state;
        // Only the latest update per state is retained, which bounds the list. Free-form fields are cleared, because
        // they may hold secrets.
        task.statuses.retain(|earlier| earlier.state != status.state);
        task.statuses.push(TaskStatus {
            data: None,
            message: None,
            uuid: None,
            labels: None,
            check_status: None,
            container_status: None,
            limitation: None,
            ..status.clone()
        });
        if task.state.is_terminal() || status.uuid.is_none() {
            self.allocator.release_allocation(&task.allocation);
            self.ended_tasks.push(task.to_final_record(&id, task.state, self.unix_seconds));
            *self.counters.tasks.entry(task.state.to_string()).or_default() += 1;
        }
        let status = TaskStatus { agent_id: Some(holder.agent.clone()), executor_id: task.executor.clone(), ..status };
        if status.uuid.is_none() {
            // An update without a UUID comes from the master itself. It is final, and needs no acknowledgement.
            framework.tasks.remove(&id);
            return framework.send(&mut self.outbox, Event::update(status));
        }
        task.unacknowledged.push_back(status);
        if task.unacknowledged.len() == 1 {
            framework.send_update(&mut self.outbox, self.now, &id, INITIAL_RESEND_BACKOFF);
        }
    }

    pub(super) fn acknowledge_update(&mut self, id: &FrameworkId, Acknowledge { task_id, uuid, .. }: &Acknowledge) {
        let framework = self.frameworks.get_mut(id).expect("a calling framework is subscribed");
        let Some(task) = framework.tasks.get_mut(task_id) else { return };
        match task.unacknowledged.pop_front_if(|update| update.uuid.as_ref() == Some(uuid)) {
            Some(update) if update.state.is_terminal() => drop(framework.tasks.remove(task_id)),
            Some(_) => framework.send_update(&mut self.outbox, self.now, task_id, INITIAL_RESEND_BACKOFF),
            None => {}
        }
    }

    pub(super) fn kill_task(&mut self, id: &FrameworkId, Kill { task_id, agent_id, kill_policy }: Kill) {
        let framework = self.frameworks.get_mut(id).expect("a calling framework is subscribed");
        let supports_killing_state = framework.info.has_capability("TASK_KILLING_STATE");
        let Some(task) = framework.tasks.get_mut(&task_id) else {
            return self.reconcile_tasks(id, vec![TaskRef { task_id, agent_id }]);
        };
        if task.state.is_terminal() {
            return;
        }
        let is_first_request = !std::mem::replace(&mut task.is_kill_requested, true);
        let kill_policy = kill_policy.or(task.kill_policy.clone());
        let process = task.process;
        let holder = task.allocation.owner.clone();
        let (message, state) = match task.executor {
            None => (
                MasterToAgent::StopProcess(process, KillPolicy::get_grace_period(&kill_policy)),
                (supports_killing_state && is_first_request && task.state == TaskState::Running)
                    .then_some(TaskState::Killing),
            ),
            Some(_) => {
                let kill = executor::Kill { task_id: task_id.clone(), kill_policy };
                // A lease whose executor is still starting is released immediately, so that its return is not late.
                let is_unused_lease =
                    task.state == TaskState::Staging && task.allocation.kind != AllocationKind::NonRevocable;
                (
                    MasterToAgent::DeliverEvent(process, executor::Event::Kill { kill }),
                    is_unused_lease.then_some(TaskState::Killed),
                )
            }
        };
        self.send_to_process_agent(process, message);
        if let Some(state) = state {
            self.update_task_state(&holder, task_id, state, Source::Agent);
        }
    }

    pub(super) fn reconcile_tasks(&mut self, id: &FrameworkId, mut requested_tasks: Vec<TaskRef>) {
        let framework = &self.frameworks[id];
        if requested_tasks.is_empty() {
            requested_tasks.extend(framework.tasks.keys().map(|id| TaskRef { task_id: id.clone(), agent_id: None }));
        }
        for TaskRef { task_id, agent_id } in requested_tasks {
            let executor_id = framework.tasks.get(&task_id).and_then(|task| task.executor.clone());
            let (state, agent_id) = match framework.tasks.get(&task_id) {
                Some(task) => (task.state, Some(task.allocation.owner.agent.clone())),
                None if agent_id.as_ref().is_some_and(|agent| self.agents.contains_key(agent)) => {
                    (framework.to_supported_state(TaskState::Gone), agent_id)
                }
                None if agent_id.as_ref().is_some_and(|agent| self.is_agent_gone(agent)) => {
                    (framework.to_supported_state(TaskState::GoneByOperator), agent_id)
                }
                None => (framework.to_supported_state(TaskState::Unknown), agent_id),
            };
            let status = self
                .create_status(task_id, state, Source::Master)
                .with_reason("REASON_RECONCILIATION", "the latest state known to the master");
            framework.send(&mut self.outbox, Event::update(TaskStatus { agent_id, executor_id, ..status }));
        }
    }

    pub(super) fn handle_command_start(&mut self, holder: &AllocationOwner, task: TaskId) {
        for state in [TaskState::Starting, TaskState::Running] {
            self.update_task_state(holder, task.clone(), state, Source::Executor);
        }
    }

    pub(super) fn handle_command_exit(
        &mut self,
        holder: &AllocationOwner,
        id: TaskId,
        termination: &TerminationReason,
    ) {
        let Some(framework) = self.find_framework(holder) else { return };
        let state = match termination.get_exit_code() {
            _ if framework.tasks.get(&id).is_some_and(|task| task.is_kill_requested) => TaskState::Killed,
            Some(0) => TaskState::Finished,
            _ => TaskState::Failed,
        };
        let status = TaskStatus {
            message: Some(format!("the command {termination}")),
            ..self.create_status(id, state, Source::Executor)
        };
        self.end_task(holder, status, termination);
    }

    pub(super) fn handle_executor_update(&mut self, process: ProcessId, holder: &AllocationOwner, status: TaskStatus) {
        let task = self.find_framework(holder).and_then(|framework| framework.tasks.get(&status.task_id));
        if task.is_some_and(|task| task.process == process) {
            self.apply_status_update(holder, status);
        }
    }

    pub(super) fn handle_executor_exit(
        &mut self,
        process: ProcessId,
        holder: &AllocationOwner,
        id: ExecutorId,
        termination: &TerminationReason,
    ) {
        let Some(framework) = holder.get_framework_id().and_then(|id| self.frameworks.get_mut(id)) else { return };
        framework.executors.remove(&(holder.agent.clone(), id.clone()));
        let (reason, wait_status) = match termination {
            TerminationReason::SubscribeTimedOut => ("REASON_EXECUTOR_REGISTRATION_TIMEOUT", -1),
            TerminationReason::Exited { wait_status, .. } => ("REASON_EXECUTOR_TERMINATED", *wait_status),
            _ => ("REASON_EXECUTOR_TERMINATED", -1),
        };
        let message = format!("executor {id} {}", termination.format_with_stderr());
        let orphans = framework.tasks.iter().filter(|(_, task)| task.process == process);
        for task_id in Vec::from_iter(orphans.map(|(task_id, _)| task_id.clone())) {
            let status = self.create_status(task_id, TaskState::Failed, Source::Agent).with_reason(reason, &message);
            self.end_task(holder, status, termination);
        }
        if !matches!(termination, TerminationReason::AgentLost(_)) {
            let failure = Failure {
                agent_id: holder.agent.clone(),
                executor_id: Some(id),
                status: Some(wait_status),
                message: Some(message),
            };
            self.send_to_framework(holder, Event::Failure { failure });
        }
    }

    /// Applies a task's final update. That is `status`, unless `termination` is an external cause: a lost agent, a
    /// drain, or the memory limit.
    fn end_task(&mut self, holder: &AllocationOwner, status: TaskStatus, termination: &TerminationReason) {
        let Some(framework) = self.find_framework(holder) else { return };
        let create_status = |state, source, reason| {
            self.create_status(status.task_id.clone(), state, source)
                .with_reason(reason, format!("the task {termination}"))
        };
        let mut status = match termination {
            TerminationReason::AgentLost(_) => create_status(
                framework.to_supported_state(TaskState::Unreachable),
                Source::Master,
                "REASON_AGENT_REMOVED",
            ),
            TerminationReason::Drained { mark_gone } => {
                let state = if *mark_gone {
                    framework.to_supported_state(TaskState::GoneByOperator)
                } else {
                    TaskState::Killed
                };
                create_status(state, Source::Agent, "REASON_AGENT_DRAINING")
            }
            TerminationReason::OutOfMemory(_) => {
                create_status(TaskState::Failed, Source::Agent, "REASON_CONTAINER_LIMITATION_MEMORY")
            }
            _ => status,
        };
        if status.source != Some(Source::Master) {
            status = self.random.add_uuid(status);
        }
        self.apply_status_update(holder, status);
    }

    fn find_framework(&self, holder: &AllocationOwner) -> Option<&Framework> {
        self.frameworks.get(holder.get_framework_id()?)
    }
}
