//! A real driver, with channels where its sockets would be.

use super::value::{Value, find_mixed_block};
use super::workload::Workload;
use super::{AppId, Connection, ProcessId, Simulation, SimulationEvent};
use crate::dag::{Job, fixtures};
use crate::driver::cluster::ClusterBackend;
use crate::driver::leases::LeaseManager;
use crate::driver::subscription::OutgoingMessage;
use crate::driver::{DriverLoop, Message};
use crate::jobs::JobProperties;
use crate::{Error, Result};
use bytes::Bytes;
use fastrand::Rng;
use firesteel_executor::messages::{
    BlockId, BlockManagerId, Checksum, CleanupTarget, ExecutorId, FromExecutor, RddId, RegisterExecutor, ShuffleId,
    ToExecutor,
};
use firesteel_protocol::FrameworkId;
use firesteel_protocol::mesos::CommandInfo;
use firesteel_protocol::mesos::scheduler::{Call, Event};
use firesteel_resource_manager::master::state::{Caller, StreamId};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::mpsc::{self, Receiver, TryRecvError};
use std::time::{Duration, Instant};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

type JobOutcome = Receiver<Result<Vec<Bytes>>>;

pub struct App {
    pub seed: u64,
    pub workload: Workload,
    /// The stream that the driver considers open.
    pub stream: Option<StreamId>,
    /// The framework of its latest subscription, and the identity with which it calls the master.
    pub framework: Option<(FrameworkId, Caller)>,
    pub may_be_cancelled: bool,
    /// Every result that a task has returned.
    pub results: BTreeMap<Checksum, Value>,
    /// The RDDs that it has unpersisted, whose versions the scheduler has therefore forgotten.
    pub unpersisted: BTreeSet<RddId>,
    /// The last steps of its `foreach` jobs, and the partitions that they have visited.
    pub foreach_steps: BTreeSet<RddId>,
    pub visited_partitions: BTreeSet<BlockId>,
    state: DriverLoop,
    calls: UnboundedReceiver<OutgoingMessage>,
    connections: BTreeMap<ExecutorId, Receiver<ToExecutor>>,
    unsubmitted_job_count: usize,
    /// Since when it has had no work, and a subscription.
    idle_since: Option<Instant>,
    /// Each job's RDD and last step.
    running: Vec<((RddId, RddId), JobOutcome)>,
    wakes_at: Option<Instant>,
}

impl App {
    pub fn is_done(&self) -> bool {
        self.unsubmitted_job_count == 0 && self.running.is_empty()
    }

    /// Returns whether the app has been idle long enough to have released every core of `executor`.
    pub fn should_have_released_cores(&self, now: Instant, executor: ExecutorId) -> bool {
        self.connections.contains_key(&executor)
            && self.idle_since.is_some_and(|since| now > since + Duration::from_secs(1))
    }

    fn check_result(&self, (rdd, step): (RddId, RddId), outcome: Result<Vec<Bytes>>) {
        match outcome {
            Ok(results) => {
                let checksums = results.iter().map(|bytes| u64::from_le_bytes(bytes[..].try_into().unwrap()));
                let values = Vec::from_iter(checksums.map(|checksum| &self.results[&checksum]));
                assert_eq!(find_mixed_block(&values, &self.unpersisted), None, "a job mixed two versions of a block");
                if let Some(expected) = self.workload.get_expected_contents(rdd) {
                    let contents = Vec::from_iter(values.iter().map(|value| value.content));
                    assert_eq!(contents, expected, "a job gave a wrong answer");
                }
            }
            Err(Error::Cancelled) if self.may_be_cancelled => {}
            Err(error) => {
                let has_side_effects = self.foreach_steps.contains(&step);
                let is_expected_error = has_side_effects
                    && !self.workload.is_deterministic()
                    && error.to_string().contains("the closure has already been called");
                assert!(is_expected_error, "a job failed: {error}");
            }
        }
    }
}

impl Simulation {
    pub(super) fn start_app(&mut self, id: AppId, seed: u64) {
        let ((sender, calls), mut random) = (unbounded_channel(), Rng::with_seed(seed));
        let leases = LeaseManager::new(CommandInfo::without_shell("app".into(), Vec::new(), []));
        let cluster =
            ClusterBackend { lease_manager: leases, program_hash: String::new(), outbox: sender, sockets: None };
        let app = App {
            seed,
            workload: Workload::random(&mut random),
            stream: None,
            framework: None,
            may_be_cancelled: false,
            results: BTreeMap::new(),
            unpersisted: BTreeSet::new(),
            foreach_steps: BTreeSet::new(),
            visited_partitions: BTreeSet::new(),
            state: DriverLoop { cluster: Some(cluster), ..DriverLoop::default() },
            calls,
            connections: BTreeMap::new(),
            unsubmitted_job_count: random.usize(1..7),
            running: Vec::new(),
            idle_since: None,
            wakes_at: None,
        };
        (0..app.unsubmitted_job_count)
            .for_each(|_| self.schedule_within(Duration::from_secs(3), SimulationEvent::Submit(id)));
        self.apps.insert(id, app);
        self.subscribe(id);
    }

    pub(super) fn submit_job(&mut self, id: AppId) {
        let Some(app) = self.apps.get_mut(&id) else { return };
        let (rdds, (reply, outcome)) = (&app.workload.rdds, mpsc::channel());
        let rdd = rdds[self.random.usize(rdds.len() / 2..rdds.len())].clone();
        app.unsubmitted_job_count -= 1;
        let job = Job {
            has_side_effects: self.random.u8(..4) == 0,
            ..fixtures::create_job(1000 + app.unsubmitted_job_count as u64, &rdd)
        };
        app.running.push(((rdd.id, job.operator_id), outcome));
        app.foreach_steps.extend(job.has_side_effects.then_some(job.operator_id));
        self.send_to_driver(id, Message::SubmitJob(job, JobProperties::default(), reply));
    }

    pub(super) fn deliver_master_event(&mut self, id: AppId, stream: StreamId, event: Event) {
        if self.is_driver_stream(id, stream) {
            self.send_to_driver(id, Message::FromMaster(event));
        }
    }

    pub(super) fn deliver_executor_message(&mut self, (app, executor): ProcessId, message: FromExecutor) {
        self.send_to_driver(app, Message::FromExecutor(executor, message));
    }

    pub(super) fn deliver_disconnection(&mut self, (app, executor): ProcessId) {
        self.send_to_driver(app, Message::ExecutorDisconnected(executor));
    }

    pub(super) fn connect_executor(&mut self, (app, executor): ProcessId) {
        let (link, receiver) = mpsc::channel();
        self.apps.get_mut(&app).expect("an executor ends with its driver").connections.insert(executor, receiver);
        self.send_to_driver(
            app,
            Message::ExecutorConnected(
                RegisterExecutor {
                    block_manager: BlockManagerId::without_address(executor),
                    program_hash: String::new(),
                },
                link,
            ),
        );
    }

    pub(super) fn wake_driver(&mut self, id: AppId) {
        if self.apps.get_mut(&id).is_some_and(|app| app.wakes_at.take_if(|due| *due <= self.now).is_some()) {
            self.run_driver_cycle(id);
        }
    }

    pub(super) fn send_to_driver(&mut self, id: AppId, message: Message) {
        if let Some(app) = self.apps.get_mut(&id) {
            app.state.handle_message(self.now, message);
            self.run_driver_cycle(id);
        }
    }

    fn run_driver_cycle(&mut self, id: AppId) {
        let mut app = self.apps.remove(&id).expect("the caller looked it up");
        let deadline = app.state.run_scheduling_cycle(self.now);
        app.state.scheduler.check_invariants();
        if let Some(due) = deadline.filter(|due| app.wakes_at.is_none_or(|planned| *due < planned)) {
            app.wakes_at = Some(due);
            self.schedule_at(due, SimulationEvent::WakeDriver(id));
        }
        while let Ok(OutgoingMessage::Call(call)) = app.calls.try_recv() {
            let Some(stream) = app.stream else { continue };
            let send = if matches!(call, Call::Accept { .. }) { Self::send } else { Self::send_with_duplicates };
            send(self, Connection::ToMaster(id), SimulationEvent::ToMaster(id, stream, Box::new(call)));
        }
        app.connections.retain(|executor, receiver| {
            let process = (id, *executor);
            loop {
                match receiver.try_recv() {
                    Ok(message) => {
                        self.send(Connection::ToExecutor(process), SimulationEvent::ToExecutor(process, message))
                    }
                    Err(TryRecvError::Empty) => return true,
                    Err(TryRecvError::Disconnected) => return self.close_connection(process),
                }
            }
        });

        for (job, outcome) in std::mem::take(&mut app.running) {
            match outcome.try_recv() {
                Ok(outcome) => app.check_result(job, outcome),
                Err(_) => app.running.push((job, outcome)),
            }
        }
        // A real lineage is kept alive by the attempts that are still running.
        let has_no_attempts =
            || app.state.scheduler.compute_demand(self.now).by_executor.values().all(|tasks| *tasks == 0);
        let (was_idle, is_idle) =
            (app.idle_since.is_some(), app.is_done() && app.stream.is_some() && has_no_attempts());
        app.idle_since = app.idle_since.or(Some(self.now)).filter(|_| is_idle);
        self.apps.insert(id, app);
        if is_idle && !was_idle {
            // The app drops its RDDs but stays, so its executors must time out and exit.
            let stored = (0..10)
                .map(|id| CleanupTarget::Rdd(RddId(id)))
                .chain((100..120).map(|id| CleanupTarget::Shuffle(ShuffleId(id))));
            stored.for_each(|stored| self.send_to_driver(id, Message::Release(stored)));
        }
    }
}
