//! The driver's event loop. It passes events to the DAG scheduler and the lease manager, and applies their effects.

mod cluster;
pub mod fencing;
mod leases;
mod listeners;
#[cfg(test)]
mod simulator;
mod subscription;

use crate::dag::{Effect, Event, Job, Scheduler};
use crate::jobs::{JobId, JobProperties, JobSelector, JobStatus};
use crate::lineage::{CleanupGuard, Shuffle};
use crate::progress::ProgressBars;
use crate::{BroadcastBlock, Error, MapOutputStatistics, Metrics, RddStorage, Result, accumulators};
use bytes::Bytes;
use cluster::ClusterBackend;
use firesteel_executor::messages::{
    BlockManagerId, CleanupTarget, ExecutorId, FromExecutor, RegisterExecutor, ToExecutor,
};
use firesteel_executor::{Executor, MemoryLimits, StageLoader, codec};
use firesteel_protocol::{Token, config::Config, mesos};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

/// The maximum number of messages that are handled between two launches, plus one for each executor. A launch iterates
/// over all executors, so this keeps its cost per task constant when the driver has a backlog.
const MAX_MESSAGE_BATCH: usize = 256;

type ReplySender = Sender<Result<Vec<Bytes>>>;

enum Message {
    SubmitJob(Job, JobProperties, ReplySender),
    SubmitMapStage(Arc<Shuffle>, JobProperties, ReplySender),
    CancelJobs(JobSelector),
    GetMetrics(Sender<Metrics>),
    GetRddStorage(Sender<Vec<RddStorage>>),
    GetActiveJobs(Sender<Vec<JobStatus>>),
    Release(CleanupTarget),
    SetSpeculation(bool),
    Stop { succeeded: bool, done: Sender<()> },
    ExecutorConnected(RegisterExecutor, Sender<ToExecutor>),
    FromExecutor(ExecutorId, FromExecutor),
    ExecutorDisconnected(ExecutorId),
    FromMaster(mesos::scheduler::Event),
    MasterDisconnected,
    MasterReconnected,
}

/// A handle to the driver's thread, which stops when the handle is dropped.
pub struct Driver(Sender<Message>);

impl Driver {
    /// Starts a driver with one executor inside this process, which runs the stages that `load_stage` loads.
    pub fn start_local(
        config: Config,
        thread_count: usize,
        memory_limits: MemoryLimits,
        load_stage: StageLoader,
        progress_bars: Option<ProgressBars>,
    ) -> Self {
        let (inbox, messages) = mpsc::channel();
        let (id, sender) = (ExecutorId(0), inbox.clone());
        let send_to_driver = move |message| drop(sender.send(Message::FromExecutor(id, message)));
        let executor = Executor::new(id, Token::random(), memory_limits, load_stage, send_to_driver);
        executor.set_memory_limit(memory_limits.shared_memory_bytes(thread_count as u64));
        (0..thread_count).for_each(|_| executor.add_slot());

        let mut driver_loop = DriverLoop::default().with_config(config).with_listeners(progress_bars);
        let peer = BlockManagerId::without_address(id);
        driver_loop.register_executor(
            Instant::now(),
            peer,
            "localhost".into(),
            Box::new(move |message| executor.handle_message(message)),
        );
        driver_loop.spawn_thread(messages);
        Self(inbox)
    }

    /// Starts a driver that registers as a framework with the master that the environment variables select.
    pub fn start_on_cluster(config: Config, progress_bars: Option<ProgressBars>) -> Result<Self> {
        let (inbox, messages) = mpsc::channel();
        DriverLoop { cluster: Some(ClusterBackend::connect(&inbox)?), ..DriverLoop::default() }
            .with_config(config)
            .with_listeners(progress_bars)
            .spawn_thread(messages);
        Ok(Self(inbox))
    }

    /// Runs `job`, and returns the result of each of its tasks.
    pub fn run_job(&self, job: Job, properties: JobProperties) -> Result<Vec<Bytes>> {
        let operator_id = job.operator_id;
        let results = self.send_request(|reply| Message::SubmitJob(job, properties, reply));
        accumulators::close_operator(operator_id);
        accumulators::compact_closed_operators();
        results?
    }

    /// Runs the map tasks of `shuffle` whose outputs are missing, and returns the sizes of all its blocks. Later jobs
    /// that read the shuffle reuse the outputs.
    pub fn run_map_stage(&self, shuffle: Arc<Shuffle>, properties: JobProperties) -> Result<MapOutputStatistics> {
        let results = self.send_request(|reply| Message::SubmitMapStage(shuffle, properties, reply))??;
        Ok(codec::decode(&results[0]).expect("a map stage job returns its encoded statistics"))
    }

    /// Cancels the running jobs that `selector` matches.
    pub fn cancel_jobs(&self, selector: JobSelector) {
        let _ = self.0.send(Message::CancelJobs(selector));
    }

    /// Returns the running jobs, oldest first.
    pub fn list_active_jobs(&self) -> Result<Vec<JobStatus>> {
        self.send_request(Message::GetActiveJobs)
    }

    /// Returns the totals of the jobs so far.
    pub fn get_metrics(&self) -> Result<Metrics> {
        self.send_request(Message::GetMetrics)
    }

    /// Returns the persisted RDDs that have at least one cached partition.
    pub fn list_rdd_storage(&self) -> Result<Vec<RddStorage>> {
        self.send_request(Message::GetRddStorage)
    }

    /// Sets whether tasks may get speculative attempts.
    pub fn set_speculation(&self, is_enabled: bool) {
        let _ = self.0.send(Message::SetSpeculation(is_enabled));
    }

    /// Removes `target` from the executors.
    pub fn release_data(&self, target: CleanupTarget) {
        let _ = self.0.send(Message::Release(target));
    }

    /// Returns a guard that removes `target` from the executors when it is dropped.
    pub fn create_cleanup_guard(&self, target: CleanupTarget) -> CleanupGuard {
        let sender = self.0.clone();
        CleanupGuard::new(move || _ = sender.send(Message::Release(target)))
    }

    /// Creates a broadcast of the encoded value `bytes`.
    pub fn create_broadcast(&self, bytes: Bytes) -> Arc<BroadcastBlock> {
        let sender = self.0.clone();
        BroadcastBlock::new(bytes, move |id| _ = sender.send(Message::Release(CleanupTarget::Broadcast(id))))
    }

    /// Sends the message that `create_message` builds, and blocks until the reply arrives.
    fn send_request<R>(&self, create_message: impl FnOnce(Sender<R>) -> Message) -> Result<R> {
        let (reply, receiver) = mpsc::channel();
        let _ = self.0.send(create_message(reply));
        receiver
            .recv()
            .map_err(|_| Error::Cluster("the context has stopped; call actions inside firesteel::run".into()))
    }

    /// Releases all cluster resources, and blocks until the driver has stopped.
    pub fn stop(&self, succeeded: bool) {
        let _ = self.send_request(|done| Message::Stop { succeeded, done });
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.stop(false);
    }
}

#[derive(Default)]
struct DriverLoop {
    scheduler: Scheduler,
    executor_senders: BTreeMap<ExecutorId, Box<dyn Fn(ToExecutor) + Send>>,
    active_jobs: BTreeMap<JobId, (JobProperties, ReplySender)>,
    last_job_id: u64,
    cluster: Option<ClusterBackend>,
    terminal: Option<listeners::TerminalListener>,
    /// If set, every job fails with this message.
    fatal_error: Option<String>,
}

impl DriverLoop {
    fn with_config(mut self, config: Config) -> Self {
        self.scheduler.config = config;
        if let Some(cluster) = &mut self.cluster {
            cluster.lease_manager.config = config;
        }
        self
    }

    fn spawn_thread(self, messages: Receiver<Message>) {
        let thread = std::thread::Builder::new().name("driver".into());
        thread.spawn(move || self.run(&messages)).expect("failed to spawn the driver thread");
    }

    fn run(mut self, messages: &Receiver<Message>) {
        let mut timeout = Duration::MAX;
        loop {
            let first_message = messages.recv_timeout(timeout).ok();
            let now = Instant::now();
            for message in first_message
                .into_iter()
                .chain(messages.try_iter().take(MAX_MESSAGE_BATCH + self.executor_senders.len()))
            {
                if let Message::Stop { succeeded, done } = message {
                    self.terminal = None;
                    if self.get_report_deadline().is_some() {
                        self.send_report(now);
                    }
                    if let Some(cluster) = self.cluster.take() {
                        cluster.disconnect(succeeded);
                    }
                    return drop(done);
                }
                self.handle_message(now, message);
            }
            let deadline = self.run_scheduling_cycle(now);
            if self.get_report_deadline().is_some_and(|report_deadline| report_deadline <= now) {
                self.send_report(now);
            }
            let deadline = deadline.into_iter().chain(self.get_report_deadline()).min();
            timeout = deadline.map_or(Duration::MAX, |deadline| deadline.saturating_duration_since(Instant::now()));
        }
    }

    /// Launches tasks and updates the leases after a batch of messages. Returns when to run again if no message
    /// arrives.
    fn run_scheduling_cycle(&mut self, now: Instant) -> Option<Instant> {
        loop {
            self.scheduler.launch_tasks(now);
            self.apply_effects();
            let (executor_count, lease_deadline) = (self.executor_senders.len(), self.update_leases(now));
            self.apply_effects();
            // If the lease update removed an executor, its tasks must be launched again and the demand has changed.
            if self.executor_senders.len() == executor_count {
                return lease_deadline.into_iter().chain(self.scheduler.compute_next_deadline(now)).min();
            }
        }
    }

    fn handle_message(&mut self, now: Instant, message: Message) {
        match message {
            Message::SubmitJob(job, properties, reply) => {
                self.start_job(now, properties, reply, |id| Event::JobSubmitted(id, job))
            }
            Message::SubmitMapStage(shuffle, properties, reply) => {
                let description = properties.description.clone();
                self.start_job(now, properties, reply, |job| Event::MapStageSubmitted { job, shuffle, description });
            }
            Message::CancelJobs(selector) => {
                let selected_jobs = self
                    .active_jobs
                    .iter()
                    .filter(|(job, (properties, _))| selector.matches_job(**job, properties))
                    .map(|(job, _)| *job);
                Vec::from_iter(selected_jobs)
                    .into_iter()
                    .for_each(|job| self.scheduler.handle_event(now, Event::JobCancelled(job)));
            }
            Message::GetMetrics(reply) => drop(reply.send(self.scheduler.metrics)),
            Message::GetRddStorage(reply) => drop(reply.send(self.scheduler.list_rdd_storage())),
            Message::GetActiveJobs(reply) => {
                let get_status =
                    |progress: (JobId, _, _, _)| Some(self.active_jobs.get(&progress.0)?.0.to_job_status(progress));
                let _ = reply.send(self.scheduler.list_job_progress().filter_map(get_status).collect());
            }
            Message::Release(stored) => self.scheduler.handle_event(now, Event::Released(stored)),
            Message::SetSpeculation(is_enabled) => self.scheduler.config.speculation = is_enabled,
            Message::FromExecutor(id, executor_message) => {
                if let Some(cluster) = &mut self.cluster {
                    cluster.lease_manager.handle_executor_message(id, &executor_message);
                }
                self.scheduler.handle_event(now, Event::FromExecutor(id, executor_message));
            }
            other => self.handle_cluster_message(now, other),
        }
    }

    /// Allocates a job id, and passes the event that `create_event` builds for it to the scheduler.
    fn start_job(
        &mut self,
        now: Instant,
        properties: JobProperties,
        reply: ReplySender,
        create_event: impl FnOnce(JobId) -> Event,
    ) {
        if properties.is_cancelled() {
            let _ = reply.send(Err(Error::Cancelled));
            return;
        }
        self.last_job_id += 1;
        let id = JobId(self.last_job_id);
        self.active_jobs.insert(id, (properties, reply));
        self.scheduler.handle_event(now, create_event(id));
        if let Some(reason) = self.fatal_error.clone() {
            self.scheduler.handle_event(now, Event::AbortAllJobs(reason));
        }
    }

    fn register_executor(
        &mut self,
        now: Instant,
        peer: BlockManagerId,
        host: String,
        sender: Box<dyn Fn(ToExecutor) + Send>,
    ) {
        self.executor_senders.insert(peer.id, sender);
        self.scheduler.handle_event(now, Event::ExecutorRegistered { peer, host });
    }

    fn apply_effects(&mut self) {
        for effect in self.scheduler.effects.drain(..) {
            match effect {
                Effect::Send(executor_id, message) => {
                    if let Some(send) = self.executor_senders.get(&executor_id) {
                        send(message);
                    }
                }
                Effect::JobEnded(job, result) => {
                    // The app is likely to print the result next, so the progress bars are cleared.
                    self.terminal.iter_mut().for_each(|terminal| terminal.progress_bars.clear());
                    self.active_jobs.remove(&job).map(|(_, reply)| reply.send(result));
                }
                Effect::UpdateAccumulators(updates) => accumulators::record_updates(updates),
                // In local mode the executor is this process and cannot be replaced, so its tasks wait for the stuck
                // threads.
                Effect::ReplaceExecutor(id) => {
                    if let Some(cluster) = &mut self.cluster {
                        cluster.lease_manager.shut_down_executor(id);
                    }
                }
                Effect::ExcludeExecutor(id) => {
                    self.cluster.iter_mut().for_each(|cluster| cluster.lease_manager.exclude_agent(id))
                }
            }
        }
    }
}
