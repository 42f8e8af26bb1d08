//! A seeded simulation of a whole cluster. The master's state machine with its allocator, and each driver with its
//! scheduler and leases, are the real ones. The agents, the executors and the network are models.
//!
//! Faults are injected until `FAULTS_END`, and invariants are checked after every event. Every job must return the
//! fault-free result or, if its closures are not deterministic, a result that mixes no two versions of a block. A
//! `foreach` must visit each partition once unless something failed, and all resources must be released in the end.
//! `SIMULATOR_SEEDS=FIRST..END` selects the seeds; a single seed is traced.

mod agent;
mod app;
mod executor;
mod faults;
mod master_host;
mod subscription;
mod task;
mod value;
mod workload;

use agent::Agent;
use app::App;
use executor::Process;
use fastrand::Rng;
use firesteel_executor::messages::{ExecutorId, FromExecutor, TaskId, ToExecutor};
use firesteel_protocol::mesos::scheduler::{Call, Event};
use firesteel_protocol::{FrameworkId, Resources};
use firesteel_resource_manager::agent_protocol::{self, AgentToMaster, MasterToAgent};
use firesteel_resource_manager::master::state::StreamId;
use master_host::{MasterHost, Peer};
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

const FAULTS_END: Duration = Duration::from_secs(4);
/// A simulation that has not converged by this time fails.
const CONVERGENCE_TIMEOUT: Duration = Duration::from_secs(300);

/// One run of a driver. A crashed one's replacement has a new number.
type AppId = usize;
type ProcessId = (AppId, ExecutorId);
/// One run of an agent. A crashed or drained one's replacement has a new number.
type AgentNumber = usize;

#[derive(Clone, Debug)]
enum SimulationEvent {
    Submit(AppId),
    WakeDriver(AppId),
    WakeMaster,
    StartMaster,
    ToMaster(AppId, StreamId, Box<Call>),
    FromMaster(AppId, StreamId, Box<Event>),
    Subscribe(AppId),
    MasterHeartbeat(StreamId),
    /// The master detects that a driver's stream is broken.
    DriverStreamCloses(AppId, FrameworkId, StreamId),
    /// A driver or agent detects that the master has closed its stream.
    StreamEnds(Peer, StreamId),
    StartAgent(Resources),
    RegisterAgent(AgentNumber),
    AgentHeartbeat(AgentNumber),
    ToAgent(AgentNumber, StreamId, Box<MasterToAgent>),
    FromAgent(AgentNumber, StreamId, Vec<AgentToMaster>),
    /// With the number of reports in the batch.
    ReportsAcknowledged(AgentNumber, StreamId, usize),
    StopProcess(AgentNumber, agent_protocol::ProcessId),
    /// With the drain's timeout.
    Drain(AgentNumber, Duration),
    ToExecutor(ProcessId, ToExecutor),
    FromExecutor(ProcessId, FromExecutor),
    Disconnected(ProcessId),
    ExecutorStarts(ProcessId),
    ExecutorHeartbeat(ProcessId),
    TaskEnds(ProcessId, TaskId),
    TaskStops(ProcessId, TaskId),
    ResumeProcess(ProcessId),
    Kill(ProcessId),
    Fault,
}

/// Messages on one connection arrive in order. Messages on different connections, and duplicates, do not.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Connection {
    ToMaster(AppId),
    FromMaster(AppId),
    ToAgent(AgentNumber),
    FromAgent(AgentNumber),
    ToExecutor(ProcessId),
    FromExecutor(ProcessId),
}

struct Simulation {
    start: Instant,
    now: Instant,
    random: Rng,
    event_queue: BTreeMap<(Instant, u64), SimulationEvent>,
    event_count: u64,
    last_arrivals: BTreeMap<Connection, Instant>,
    master: MasterHost,
    agents: BTreeMap<AgentNumber, Agent>,
    agent_count: usize,
    apps: BTreeMap<AppId, App>,
    processes: BTreeMap<ProcessId, Process>,
    /// Whether a process or connection has failed. Stragglers, evictions and drains are no failures.
    has_failure: bool,
    /// Whether a partition whose storage level has no disk never fits.
    is_memory_scarce: bool,
}

impl Simulation {
    fn new(seed: u64) -> Self {
        let now = Instant::now();
        let mut random = Rng::with_seed(seed);
        let is_memory_scarce = random.u8(..4) == 0;
        let mut simulation = Self {
            start: now,
            now,
            random,
            has_failure: false,
            is_memory_scarce,
            event_queue: BTreeMap::new(),
            event_count: 0,
            last_arrivals: BTreeMap::new(),
            master: MasterHost::default(),
            agents: BTreeMap::new(),
            agent_count: 0,
            apps: BTreeMap::new(),
            processes: BTreeMap::new(),
        };
        simulation.start_master();
        simulation.add_tenants();
        for _ in 0..simulation.random.usize(1..=3) {
            let total = Resources::new(simulation.random.u64(1..=3), 2048);
            simulation.start_agent(total);
        }
        for id in 0..simulation.random.usize(1..=3) {
            simulation.start_app(id, seed * 3 + id as u64);
        }
        // Few enough that no task can reach its limit of losses.
        for _ in 0..simulation.random.usize(..=7) {
            simulation.schedule_within(FAULTS_END, SimulationEvent::Fault);
        }
        simulation
    }

    fn schedule_at(&mut self, time: Instant, event: SimulationEvent) {
        self.event_count += 1;
        self.event_queue.insert((time, self.event_count), event);
    }

    fn schedule_after(&mut self, delay: Duration, event: SimulationEvent) {
        self.schedule_at(self.now + delay, event);
    }

    fn schedule_within(&mut self, max_delay: Duration, event: SimulationEvent) {
        let delay = max_delay.mul_f64(self.random.f64());
        self.schedule_after(delay, event);
    }

    fn are_faults_enabled(&self) -> bool {
        self.now < self.start + FAULTS_END
    }

    fn should_inject_fault(&mut self, one_in: u32) -> bool {
        self.are_faults_enabled() && self.random.u32(..one_in) == 0
    }

    fn send(&mut self, connection: Connection, message: SimulationEvent) {
        let max_delay_micros = if self.should_inject_fault(30) { 150_000 } else { 1000 };
        let arrival = self.now + Duration::from_micros(self.random.u64(..max_delay_micros));
        let arrival =
            *self.last_arrivals.entry(connection).and_modify(|last| *last = arrival.max(*last)).or_insert(arrival);
        self.schedule_at(arrival, message);
    }

    /// Sends a message that may be duplicated at any later time.
    fn send_with_duplicates(&mut self, connection: Connection, message: SimulationEvent) {
        self.send(connection, message.clone());
        if self.should_inject_fault(10) {
            let delay = Duration::from_millis(self.random.u64(1..2000));
            self.schedule_at(self.last_arrivals[&connection] + delay, message);
        }
    }

    /// Runs until convergence, and passes each event to `trace_event` with its time.
    fn run(mut self, mut trace_event: impl FnMut(Duration, &SimulationEvent)) {
        while self.are_faults_enabled() || !self.has_converged() {
            let Some(((time, _), event)) = self.event_queue.pop_first() else { break };
            assert!(
                time < self.start + CONVERGENCE_TIMEOUT,
                "the simulation does not converge: {}",
                self.describe_state()
            );
            self.now = time;
            trace_event(time - self.start, &event);
            self.handle_event(event);
        }
        assert!(self.has_converged(), "the simulation has no events left: {}", self.describe_state());
    }

    fn has_converged(&self) -> bool {
        self.apps.values().all(App::is_done) && self.processes.is_empty() && self.master.is_idle()
    }

    fn describe_state(&self) -> String {
        let waiting = Vec::from_iter(self.apps.iter().filter(|(_, app)| !app.is_done()).map(|(id, _)| id));
        format!("apps {waiting:?} have jobs left, and executors {:?} run", self.processes.keys())
    }

    fn handle_event(&mut self, event: SimulationEvent) {
        match event {
            SimulationEvent::Submit(app) => self.submit_job(app),
            SimulationEvent::WakeDriver(app) => self.wake_driver(app),
            SimulationEvent::WakeMaster => self.wake_master(),
            SimulationEvent::StartMaster => self.start_master(),
            SimulationEvent::ToMaster(app, stream, call) => self.deliver_call(app, stream, *call),
            SimulationEvent::FromMaster(app, stream, event) => self.deliver_master_event(app, stream, *event),
            SimulationEvent::Subscribe(app) => self.subscribe(app),
            SimulationEvent::MasterHeartbeat(stream) => self.send_master_heartbeat(stream),
            SimulationEvent::DriverStreamCloses(app, framework, stream) => {
                self.close_driver_stream(app, &framework, stream)
            }
            SimulationEvent::StreamEnds(peer, stream) => self.handle_stream_end(peer, stream),
            SimulationEvent::StartAgent(total) => self.start_agent(total),
            SimulationEvent::RegisterAgent(agent) => self.register_agent(agent),
            SimulationEvent::AgentHeartbeat(agent) => self.send_agent_heartbeat(agent),
            SimulationEvent::ToAgent(agent, stream, message) => self.deliver_agent_message(agent, stream, *message),
            SimulationEvent::FromAgent(agent, stream, reports) => self.deliver_reports(agent, stream, reports),
            SimulationEvent::ReportsAcknowledged(agent, stream, report_count) => {
                self.acknowledge_reports(agent, stream, report_count)
            }
            SimulationEvent::StopProcess(agent, process) => self.stop_process(agent, process),
            SimulationEvent::Drain(agent, timeout) => self.drain_agent(agent, timeout),
            SimulationEvent::ToExecutor(id, message) => self.handle_driver_message(id, message),
            SimulationEvent::FromExecutor(id, message) => self.deliver_executor_message(id, message),
            SimulationEvent::Disconnected(id) => self.deliver_disconnection(id),
            SimulationEvent::ExecutorStarts(id) => self.handle_executor_start(id),
            SimulationEvent::ExecutorHeartbeat(id) => self.send_executor_heartbeat(id),
            SimulationEvent::TaskEnds(id, task) => self.handle_task_end(id, task),
            SimulationEvent::TaskStops(id, task) => self.stop_task(id, task),
            SimulationEvent::ResumeProcess(id) => self.resume_process(id),
            SimulationEvent::Kill(id) => self.kill_process(id),
            SimulationEvent::Fault => self.inject_fault(),
        }
    }
}

#[test]
fn jobs_return_fault_free_results_under_injected_faults() {
    let seeds = std::env::var("SIMULATOR_SEEDS").unwrap_or("0..500".into());
    let (first, end) = seeds.split_once("..").expect("SIMULATOR_SEEDS is FIRST..END");
    let (first, end) = (first.parse().unwrap(), end.parse().unwrap());
    for seed in first..end {
        let trace_event = |time: Duration, event: &SimulationEvent| {
            if end == first + 1 {
                println!("{time:?} {event:?}");
            }
        };
        let passed = std::panic::catch_unwind(|| Simulation::new(seed).run(trace_event)).is_ok();
        assert!(passed, "replay with SIMULATOR_SEEDS={seed}..{}", seed + 1);
    }
}

#[test]
fn seed_replays_same_events() {
    for seed in 0..10 {
        let traces = [(); 2].map(|()| {
            let mut trace = Vec::new();
            Simulation::new(seed).run(|time, event| trace.push(format!("{time:?} {event:?}")));
            trace
        });
        assert!(traces[0] == traces[1], "two runs of seed {seed} differ");
    }
}
