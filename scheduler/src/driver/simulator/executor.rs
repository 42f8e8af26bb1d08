//! A model of an executor. It reads the real plans, and computes a [`Value`] in place of each partition's records.

use super::task::Interruption;
use super::value::Value;
use super::{Connection, ProcessId, Simulation, SimulationEvent};
use crate::plan::StagePlan;
use bytes::Bytes;
use firesteel_executor::codec;
use firesteel_executor::leases::HEARTBEAT_INTERVAL;
use firesteel_executor::messages::{
    BlockKey, CleanupTarget, ExecutorId, Failure, FromExecutor, MapOutputLocations, ShuffleId, StageId, Task, TaskId,
    TaskMetrics, TaskStatusUpdate, ToExecutor,
};
use firesteel_protocol::Resources;
use firesteel_protocol::mesos::TaskState;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::{rc::Rc, time::Duration};

const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// The scheduler detects a straggler only if other tasks of its stage have finished, so a straggler must end by itself.
const STRAGGLER_DELAY: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Process {
    pub blocks: BTreeMap<BlockKey, Value>,
    /// `Some` while the process is frozen: the events that it will handle when it resumes.
    pub frozen: Option<Vec<SimulationEvent>>,
    pub panics_next: bool,
    /// Its next task straggles before it reads its input.
    pub straggles_next: bool,
    /// Its next task straggles after it has called its closures, so a second attempt would repeat their side effects.
    pub straggles_before_next_report: bool,
    has_started: bool,
    cores: BTreeSet<firesteel_protocol::TaskId>,
    /// The leases that it has not yet reported as running.
    opening: Vec<firesteel_protocol::TaskId>,
    /// The leases that it has been told to return.
    closing: Vec<firesteel_protocol::TaskId>,
    plans: BTreeMap<StageId, Rc<StagePlan>>,
    pub map_output_locations: BTreeMap<ShuffleId, MapOutputLocations>,
    pub lost_peers: BTreeSet<ExecutorId>,
    queue: VecDeque<(Task, Rc<StagePlan>)>,
    /// Those beyond its cores are parked.
    running: Vec<(Task, Rc<StagePlan>, Duration)>,
    /// The running tasks that have done their work, and have yet to report.
    outcomes: BTreeMap<TaskId, (Result<Bytes, Failure>, TaskMetrics)>,
}

impl Simulation {
    pub(super) fn start_executor(&mut self, id: ProcessId) {
        self.processes.insert(id, Process::default());
        self.schedule_within(Duration::from_millis(50), SimulationEvent::ExecutorStarts(id));
    }

    pub(super) fn handle_executor_start(&mut self, id: ProcessId) {
        if self.processes.get_mut(&id).is_some_and(|process| !std::mem::replace(&mut process.has_started, true)) {
            if !self.apps.contains_key(&id.0) {
                return self.kill_process(id);
            }
            self.connect_executor(id);
            self.send_executor_heartbeat(id);
            self.update_slots(id);
        }
    }

    pub(super) fn list_started_executors(&self) -> Vec<ProcessId> {
        self.processes.iter().filter(|(_, process)| process.has_started).map(|(id, _)| *id).collect()
    }

    pub(super) fn kill_process(&mut self, id: ProcessId) {
        if self.processes.remove(&id).is_some_and(|process| process.has_started) {
            self.send(Connection::FromExecutor(id), SimulationEvent::Disconnected(id));
        }
        self.report_executor_exit(id);
    }

    /// The driver has closed its end. An executor exits when it sees that.
    pub(super) fn close_connection(&mut self, id: ProcessId) -> bool {
        match self.processes.get_mut(&id).and_then(|process| process.frozen.as_mut()) {
            Some(backlog) => backlog.push(SimulationEvent::Kill(id)),
            None => self.schedule_within(Duration::from_millis(300), SimulationEvent::Kill(id)),
        }
        false
    }

    pub(super) fn resume_process(&mut self, id: ProcessId) {
        let backlog = self.processes.get_mut(&id).and_then(|process| process.frozen.take());
        backlog.into_iter().flatten().for_each(|event| self.handle_event(event));
        self.update_slots(id);
    }

    /// Returns the process unless it is frozen, in which case the event is appended to its backlog.
    fn get_running_process(&mut self, id: ProcessId, event: impl FnOnce() -> SimulationEvent) -> Option<&mut Process> {
        let process = self.processes.get_mut(&id)?;
        process.frozen.iter_mut().zip([event]).for_each(|(backlog, event)| backlog.push(event()));
        process.frozen.is_none().then_some(process)
    }

    pub(super) fn send_from_executor(&mut self, id: ProcessId, message: FromExecutor) {
        let send =
            if matches!(message, FromExecutor::TaskFinished(_)) { Self::send_with_duplicates } else { Self::send };
        send(self, Connection::FromExecutor(id), SimulationEvent::FromExecutor(id, message));
    }

    fn report_task_killed(&mut self, id: ProcessId, task: TaskId) {
        self.send_from_executor(
            id,
            FromExecutor::TaskFinished(TaskStatusUpdate {
                task,
                outcome: Err(Failure::TaskKilled),
                metrics: TaskMetrics::default(),
            }),
        );
    }

    pub(super) fn send_executor_heartbeat(&mut self, id: ProcessId) {
        if let Some(process) = self.get_running_process(id, || SimulationEvent::ExecutorHeartbeat(id)) {
            let blocks = process.blocks.len() as u64;
            let keeps_a_core = process.cores.iter().any(|core| !process.closing.contains(core));
            // A driver cannot release the leases of an executor that the master cannot reach.
            let is_app_idle = self.can_master_reach(id)
                && self.apps.get(&id.0).is_some_and(|app| app.should_have_released_cores(self.now, id.1));
            assert!(!(keeps_a_core && is_app_idle), "an idle app holds a core");
            self.send_from_executor(id, FromExecutor::Heartbeat);
            self.send_from_executor(id, FromExecutor::MemoryDemand(blocks << 25));
            self.schedule_after(HEARTBEAT_INTERVAL, SimulationEvent::ExecutorHeartbeat(id));
        }
    }

    pub(super) fn open_lease(&mut self, id: ProcessId, lease: firesteel_protocol::TaskId, resources: Resources) {
        let process = self.processes.get_mut(&id).expect("its agent has started it");
        if resources.cpu_millis > 0 {
            process.cores.insert(lease.clone());
        }
        process.opening.push(lease);
        self.update_slots(id);
    }

    pub(super) fn close_lease(&mut self, id: ProcessId, lease: firesteel_protocol::TaskId) {
        self.processes.get_mut(&id).expect("a lease ends with its executor").closing.push(lease);
        self.update_slots(id);
    }

    fn update_slots(&mut self, id: ProcessId) {
        let Some(process) = self.processes.get_mut(&id).filter(|process| process.frozen.is_none()) else { return };
        let opening = if process.has_started { std::mem::take(&mut process.opening) } else { Vec::new() };
        let closing = std::mem::take(&mut process.closing);
        let before = process.cores.len();
        process.cores.retain(|core| !closing.contains(core));
        let dequeued_tasks =
            if process.cores.len() < before { std::mem::take(&mut process.queue) } else { VecDeque::new() };
        if let (true, slots) = (process.has_started, process.cores.len()) {
            self.send_from_executor(id, FromExecutor::SlotCount(slots));
        }
        dequeued_tasks.into_iter().for_each(|(task, _)| self.report_task_killed(id, task.id));
        for lease in opening {
            self.report_lease_state(id, lease, TaskState::Running);
        }
        for lease in closing {
            self.report_lease_state(id, lease, TaskState::Finished);
        }
        self.start_tasks(id);
    }

    fn start_tasks(&mut self, id: ProcessId) {
        while let Some(process) =
            self.processes.get_mut(&id).filter(|process| process.running.len() < process.cores.len())
            && let Some((task, plan)) = process.queue.pop_front()
        {
            let (task_id, max_duration_micros) = (task.id, if id.0.is_multiple_of(2) { 300_000 } else { 3000 });
            let duration = Duration::from_micros(self.random.u64(..max_duration_micros));
            let delay = if std::mem::take(&mut process.straggles_next) { STRAGGLER_DELAY } else { duration };
            process.running.push((task, plan, delay));
            self.schedule_after(delay, SimulationEvent::TaskEnds(id, task_id));
        }
    }

    fn cancel_tasks(&mut self, id: ProcessId, predicate: impl Fn(&Task) -> bool) {
        let process = self.processes.get_mut(&id).expect("the process is handling an event");
        let all = process.queue.iter().map(|(task, _)| task).chain(process.running.iter().map(|(task, ..)| task));
        let cancelled = Vec::from_iter(all.filter(|task| predicate(task)).map(|task| task.id));
        process.queue.retain(|(task, _)| !predicate(task));
        for (task, ..) in Vec::from_iter(process.running.extract_if(.., |(task, ..)| predicate(task))) {
            self.send_from_executor(id, FromExecutor::Stopping(task.id));
            // Some closure calls outlast the scheduler's timeout.
            self.schedule_within(Duration::from_secs(1), SimulationEvent::TaskStops(id, task.id));
        }
        cancelled.into_iter().for_each(|task| self.report_task_killed(id, task));
    }

    pub(super) fn handle_driver_message(&mut self, id: ProcessId, message: ToExecutor) {
        let Some(process) = self.get_running_process(id, || SimulationEvent::ToExecutor(id, message.clone())) else {
            return;
        };
        match message {
            ToExecutor::BeginStage(stage, plan) => {
                drop(process.plans.insert(stage, Rc::new(codec::decode(&plan).unwrap())))
            }
            ToExecutor::EndStage(stage) => {
                process.plans.remove(&stage);
                self.cancel_tasks(id, |task| task.stage == stage);
            }
            ToExecutor::CancelTask(cancelled) => self.cancel_tasks(id, |task| task.id == cancelled),
            ToExecutor::MapOutputs(shuffle, holders) => {
                drop(process.map_output_locations.insert(shuffle, holders.to_vec()))
            }
            ToExecutor::LaunchTask(task) => {
                match process.plans.get(&task.stage).filter(|_| !process.cores.is_empty()) {
                    Some(plan) => process.queue.push_back((task, plan.clone())),
                    None => self.report_task_killed(id, task.id),
                }
            }
            ToExecutor::ReplicateBlock(input, _) => {
                let value = self.fetch_block(id, input.location.id, input.get_key()).ok().flatten();
                self.send_from_executor(
                    id,
                    FromExecutor::BlockReplicated(input.block, input.checksum, value.is_some()),
                );
                self.processes.get_mut(&id).unwrap().blocks.extend(value.map(|value| (input.get_key(), value)));
            }
            ToExecutor::CleanUp(CleanupTarget::Rdd(rdd)) => {
                process.blocks.retain(|key, _| !matches!(key, BlockKey::Cached(block, _) if block.0 == rdd));
            }
            ToExecutor::CleanUp(CleanupTarget::Shuffle(shuffle)) => {
                process.map_output_locations.remove(&shuffle);
                process.blocks.retain(|key, _| !matches!(key, BlockKey::MapOutput(id, ..) if *id == shuffle));
            }
            ToExecutor::RemoveBlocks(keys) => process.blocks.retain(|key, _| !keys.contains(key)),
            ToExecutor::PeerLost(peer) => drop(process.lost_peers.insert(peer)),
            ToExecutor::CleanUp(CleanupTarget::Broadcast(_))
            | ToExecutor::Broadcast(..)
            | ToExecutor::SpillShuffle(_) => {}
        }
        self.start_tasks(id);
    }

    pub(super) fn handle_task_end(&mut self, id: ProcessId, task: TaskId) {
        let Some(process) = self.get_running_process(id, || SimulationEvent::TaskEnds(id, task)) else { return };
        let Some(index) = process.running.iter().position(|(running, ..)| running.id == task) else { return };
        let ((task, plan, elapsed), is_parked) = (process.running[index].clone(), index >= process.cores.len());
        if let Some((outcome, usage)) = process.outcomes.remove(&task.id) {
            process.running.remove(index);
            self.send_from_executor(
                id,
                FromExecutor::TaskFinished(TaskStatusUpdate { task: task.id, outcome, metrics: usage }),
            );
            return self.start_tasks(id);
        }
        let mut usage = TaskMetrics { elapsed, shuffled_bytes: 1 << 30, ..TaskMetrics::default() };
        let outcome =
            match if is_parked { Err(Interruption::Blocked) } else { self.run_task(id, &task, &plan, &mut usage) } {
                Err(Interruption::Blocked) => {
                    return self.schedule_after(POLL_INTERVAL, SimulationEvent::TaskEnds(id, task.id));
                }
                Err(Interruption::Failed(failure)) => Err(failure),
                Ok(checksum) => Ok(checksum.to_le_bytes().to_vec().into()),
            };
        let process = self.processes.get_mut(&id).expect("the process was found above");
        process.outcomes.insert(task.id, (outcome, usage));
        let is_straggler = std::mem::take(&mut process.straggles_before_next_report);
        // Other tasks can read its blocks, and a rollback can cancel it, before it reports.
        self.schedule_within(
            if is_straggler { STRAGGLER_DELAY } else { elapsed.min(POLL_INTERVAL) },
            SimulationEvent::TaskEnds(id, task.id),
        );
    }

    pub(super) fn stop_task(&mut self, id: ProcessId, task: TaskId) {
        if self.get_running_process(id, || SimulationEvent::TaskStops(id, task)).is_some() {
            self.send_from_executor(id, FromExecutor::Stopped(task));
        }
    }
}
