//! The master's record of one Mesos task: a lease, a command, or a custom executor's task.

use crate::agent_protocol::{ProcessId, ProcessKind, TaskSnapshot};
use crate::allocator::Allocation;
use firesteel_protocol::mesos::{KillPolicy, TaskState, TaskStatus};
use firesteel_protocol::{ExecutorId, FrameworkId, TaskId, api};
use std::collections::VecDeque;
use std::time::{Duration, Instant};

pub struct Task {
    pub state: TaskState,
    pub allocation: Allocation,
    pub process: ProcessId,
    /// `None` for a command task.
    pub executor: Option<ExecutorId>,
    /// The latest update for each state so far, without its free-form fields.
    pub statuses: Vec<TaskStatus>,
    name: String,
    pub(super) launched_at: f64,
    pub(super) kill_policy: Option<KillPolicy>,
    pub(super) is_kill_requested: bool,
    pub(super) unacknowledged: VecDeque<TaskStatus>,
    /// When the first unacknowledged update is resent, and the current backoff interval.
    pub(super) resend_schedule: Option<(Instant, Duration)>,
}

/// A snapshot of a live or ended task, for listings.
#[derive(Clone)]
pub struct TaskRecord {
    pub listing: api::Task,
    pub framework: FrameworkId,
    pub statuses: Vec<TaskStatus>,
}

impl Task {
    pub fn new(snapshot: TaskSnapshot, allocation: Allocation, process: ProcessId, process_kind: &ProcessKind) -> Self {
        let TaskSnapshot { name, state, launched_at, kill_policy, .. } = snapshot;
        Self {
            state,
            allocation,
            process,
            executor: if let ProcessKind::Executor(info) = process_kind {
                Some(info.executor_id.clone())
            } else {
                None
            },
            statuses: Vec::new(),
            name,
            launched_at,
            kill_policy,
            is_kill_requested: false,
            unacknowledged: VecDeque::new(),
            resend_schedule: None,
        }
    }

    /// Returns the record of this task as having ended in `state` at `ended_at`.
    pub fn to_final_record(&self, id: &TaskId, state: TaskState, ended_at: f64) -> TaskRecord {
        let mut record = self.to_record(id);
        record.listing.state = state;
        record.listing.ended_at = Some(ended_at);
        record
    }

    pub fn to_record(&self, id: &TaskId) -> TaskRecord {
        let holder = &self.allocation.owner;
        let listing = api::Task {
            id: id.to_string(),
            name: self.name.clone(),
            app: holder.identity.app.clone(),
            agent: holder.agent.to_string(),
            executor: self.executor.as_ref().map(ToString::to_string),
            state: self.state,
            resources: self.allocation.resources,
            launched_at: self.launched_at,
            ended_at: None,
        };
        TaskRecord {
            listing,
            framework: holder.get_framework_id().expect("every task belongs to a framework").clone(),
            statuses: self.statuses.clone(),
        }
    }
}
