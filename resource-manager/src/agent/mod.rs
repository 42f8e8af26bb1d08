//! The agent, which offers one host's resources, runs processes in sandboxes, and stores their logs.

mod executor_api;
mod isolation;
mod launch;
mod limits;
mod master_client;
mod os;
mod output;
mod sandbox;
pub mod supervisor;

pub use isolation::can_isolate_tenants;
pub(crate) use isolation::check_opened_path;
pub use limits::host_resources::compute_agent_resources;
pub use master_client::batch_job::BatchJob;
#[doc(hidden)] // Public only for the simulator.
pub use master_client::process_registry::ProcessRegistry;

use crate::agent_protocol::{
    AgentRegistered, AgentSnapshot, AgentToMaster, MasterToAgent, ProcessId, Registration, VersionInfo,
    get_state_directory_identity,
};
use crate::config::AgentConfig;
use crate::logs::LogStore;
use crate::programs::ProgramStore;
use crate::web;
use anyhow::Context;
use firesteel_protocol::enforcement::{Enforcement, IsolationMode};
use firesteel_protocol::mesos::executor;
use firesteel_protocol::{
    AgentId, AppId, Client, ClientError, Network, NetworkSettings, Resources, Size, StateDirectory, get_host_name,
};
use launch::Process;
use limits::cgroups::{self, CgroupParent, Cgroups};
use limits::resource_monitor;
use master_client::connection::{MasterConnection, register_agent};
use master_client::report_queue::ReportQueue;
use master_client::{batch_job, heartbeat, probe};
use parking_lot::Mutex;
use sandbox::{AppDirectory, WorkDirectory};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::{collections::BTreeMap, collections::BTreeSet, io, path::PathBuf};
use std::{net::Ipv4Addr, sync::Arc};
use supervisor::Supervisor;
use tokio::sync::{Notify, Semaphore};
use tokio::task::JoinSet;

const DEFAULT_MAX_LOG_SIZE: Size = Size(1 << 30);

/// An agent that has registered with a master.
pub struct Agent {
    state: Arc<AgentState>,
    master_connection: MasterConnection,
    batch_job: Option<BatchJob>,
    _server: JoinSet<()>,
}

struct AgentState {
    registration: Registration,
    network: Network,
    no_auth: bool,
    state_directory: StateDirectory,
    /// A client with the token that the master issued at this agent's latest registration.
    master: Mutex<Client>,
    reports: ReportQueue,
    cpu_cgroup: Option<CgroupParent>,
    memory_cgroup: Option<CgroupParent>,
    /// The path of this executable when the agent started.
    executable: PathBuf,
    /// The state directories of the agent and the master, which must be hidden from tenants.
    hidden_directories: Vec<PathBuf>,
    work_directory: WorkDirectory,
    programs: ProgramStore,
    logs: LogStore,
    /// Whether logs must be uploaded, because the master cannot read `logs` directly.
    uploads_logs: bool,
    /// The total size of the process output that is buffered in memory and not yet written to logs.
    buffered_output_bytes: Arc<AtomicUsize>,
    log_upload_permits: Semaphore,
    task_logs: Mutex<sandbox::TaskLogs>,
    is_stopping: AtomicBool,
    launch_count: AtomicU64,
    file_hashes: launch::FileHashCache,
    socket_owners: executor_api::SocketOwnerCache,
    /// The supervisor runs only while it is needed, so that an idle agent starts quickly and uses little memory.
    supervisor: Mutex<Option<Arc<Supervisor>>>,
    apps: Mutex<BTreeMap<AppId, AppDirectory>>,
    processes: Mutex<BTreeMap<ProcessId, Process>>,
    replaceable_drivers: Mutex<BTreeSet<ProcessId>>,
    /// Notified when a process is launched or an app ends.
    state_changed: Notify,
}

impl Agent {
    /// Registers with `master` and offers `resources`. Sandboxes are created under `state_directory`. With a
    /// `batch_job`, the agent requests its own drain when it is idle or near the job's time limit.
    pub async fn register(
        state_directory: &StateDirectory,
        master: Client,
        resources: Resources,
        config: &AgentConfig,
        batch_job: Option<BatchJob>,
    ) -> anyhow::Result<Self> {
        let settings = NetworkSettings { bind: config.bind, advertise: config.advertise.clone(), ports: config.ports };
        let version = VersionInfo::fetch_master_version(&master, "agent").await?;
        let network = settings.resolve_addresses(Some((&master, &version))).map_err(anyhow::Error::msg)?;
        // An address that cannot be bound is detected now, rather than by the first app.
        let address_error = probe::find_address_error(&network).await?;
        if let Some(error) = &address_error {
            tracing::warn!("this agent is unreachable, and takes no work: {error}");
        }
        let listener = web::bind_listener(Ipv4Addr::LOCALHOST.into(), config.port).await?;
        let cpu_cgroup = CgroupParent::acquire("cpu");
        let memory_cgroup = CgroupParent::acquire("memory");
        let enforcement = Enforcement {
            cpu: CgroupParent::get_mode(cpu_cgroup.as_ref().ok()),
            memory: CgroupParent::get_mode(memory_cgroup.as_ref().ok()),
            isolation: isolation::detect_isolation().unwrap_or_default(),
        };
        let registration = Registration {
            id: AgentId::random("agent"),
            hostname: get_host_name(),
            endpoint: listener.local_addr()?,
            advertise: network.advertise,
            address_error,
            master_url: master.url().into(),
            resources,
            max_log_size: config.max_log.unwrap_or(DEFAULT_MAX_LOG_SIZE),
            enforcement,
            job: batch_job.as_ref().map(|batch_job| batch_job.job.clone()),
        };
        let (messages, AgentRegistered { no_auth, token, master_state_directory, state_directory_identity }) =
            match register_agent(&master, &registration, AgentSnapshot::default()).await {
                Err(ClientError::Unauthorized(url)) => anyhow::bail!(
                    "the cluster at {url} does not accept this token; set FIRESTEEL_TOKEN to what `firesteel join-token` prints there"
                ),
                Err(error) if let Err(reason) = isolation::detect_isolation() => {
                    anyhow::bail!("{error} (this agent cannot isolate tenants: {reason})")
                }
                result => result?,
            };
        // Fallbacks are logged after registration, so that an agent that cannot register prints only that error.
        let cpu_cgroup = cpu_cgroup.inspect_err(|error| cgroups::log_fallback("cpu", error)).ok();
        let memory_cgroup = memory_cgroup.inspect_err(|error| cgroups::log_fallback("memory", error)).ok();
        log_enforcement(enforcement);
        let uploads_logs = state_directory_identity.is_none()
            || state_directory_identity != get_state_directory_identity(state_directory);
        let describe_error = || {
            format!(
                "cannot create sandboxes in {}; set FIRESTEEL_HOME to another directory",
                state_directory.path().display()
            )
        };
        let work_directory =
            WorkDirectory::create(state_directory, &registration, uploads_logs).with_context(describe_error)?;

        let state = Arc::new(AgentState {
            registration,
            network,
            no_auth,
            state_directory: state_directory.clone(),
            master: Mutex::new(Client::new(master.url(), Some(token))),
            reports: ReportQueue::default(),
            cpu_cgroup,
            memory_cgroup,
            executable: std::env::current_exe().context("cannot find this program's path; mount /proc")?,
            hidden_directories: [state_directory.path(), &master_state_directory]
                .iter()
                .filter_map(|state_directory| state_directory.canonicalize().ok())
                .collect(),
            logs: if uploads_logs {
                LogStore::in_directory(&work_directory.private_directory)
            } else {
                LogStore::in_state_directory(state_directory)
            },
            uploads_logs,
            buffered_output_bytes: Arc::default(),
            log_upload_permits: Semaphore::new(output::MAX_CONCURRENT_UPLOADS),
            task_logs: Mutex::default(),
            is_stopping: AtomicBool::new(false),
            launch_count: AtomicU64::new(0),
            work_directory,
            programs: ProgramStore::in_state_directory(state_directory),
            file_hashes: Default::default(),
            socket_owners: Default::default(),
            supervisor: Mutex::new(None),
            apps: Mutex::default(),
            processes: Mutex::default(),
            replaceable_drivers: Mutex::default(),
            state_changed: Notify::new(),
        });
        let mut server = JoinSet::new();
        server.spawn(web::serve_routes(listener, None, executor_api::build_router(state.clone()), no_auth));
        server.spawn(resource_monitor::monitor_resources(state.clone()));
        server.spawn(heartbeat::send_heartbeats(state.clone()));
        Ok(Self { state, master_connection: MasterConnection::new(master, messages), batch_job, _server: server })
    }

    /// Runs until `shutdown` completes, the agent is drained, or the master rejects it. In each case, stops every
    /// process that the agent started before returning.
    pub async fn run(self, shutdown: impl Future<Output = ()>) -> anyhow::Result<()> {
        let Self { state, mut master_connection, batch_job, _server } = self;
        let mut process_tasks = JoinSet::new();
        let result = tokio::select! {
            () = shutdown => Ok(()),
            () = batch_job::drain_when_idle_or_expiring(batch_job, &state) => Ok(()),
            result = master_connection.run(&state, |message| state.handle_message(message, &mut process_tasks)) => result,
        };
        state.is_stopping.store(true, Ordering::Relaxed);
        state.send_report(AgentToMaster::ShuttingDown);
        master_connection.flush_reports(&state).await;
        state.processes.lock().values().for_each(|process| process.request_stop(None));
        process_tasks.join_all().await;
        let supervisor = state.supervisor.lock().take();
        if let Some(supervisor) = supervisor {
            supervisor.shut_down().await;
        }
        // The supervisor normally removes this directory, but it may have been killed.
        let _ = std::fs::remove_dir_all(&state.work_directory.shared_directory);
        master_connection.flush_reports(&state).await;
        result
    }
}

fn log_enforcement(Enforcement { cpu, memory, isolation }: Enforcement) {
    tracing::info!(%cpu, %memory, %isolation, "enforcement modes");
    if let Err(reason) = isolation::detect_isolation() {
        tracing::warn!(reason, "this agent cannot isolate tenants");
    }
    if isolation == IsolationMode::UsersOnly {
        tracing::warn!("this agent cannot create mount namespaces, so tenants can read each other's arguments");
    }
}

impl AgentState {
    fn handle_message(self: &Arc<Self>, message: MasterToAgent, process_tasks: &mut JoinSet<()>) {
        match message {
            MasterToAgent::LaunchProcess(launch) => {
                self.launch_count.fetch_add(1, Ordering::Relaxed);
                while process_tasks.try_join_next().is_some() {}
                process_tasks.spawn(launch::launch_process(self.clone(), *launch));
            }
            MasterToAgent::StopProcess(id, grace_period) => {
                if let Some(process) = self.processes.lock().get(&id) {
                    process.request_stop(grace_period);
                }
            }
            MasterToAgent::SetTenantWeight(tenant, weight) => {
                let mut apps = self.apps.lock();
                apps.values_mut().filter(|app| app.tenant.name == tenant).for_each(|app| app.tenant.weight = weight);
                if let Some(supervisor) = &*self.supervisor.lock() {
                    supervisor.cgroups.set_tenant_weight(&tenant, weight);
                }
            }
            MasterToAgent::CleanUpApp(id) => {
                if let Some(app) = self.apps.lock().get_mut(&id) {
                    app.has_ended = true;
                    app.clean_up_if_finished();
                }
                self.state_changed.notify_one();
            }
            MasterToAgent::DeleteAppLogs(id) => {
                self.logs.remove_app(&id);
                if let Some(app) = self.apps.lock().remove(&id) {
                    sandbox::remove_in_background(app.path.clone());
                }
            }
            MasterToAgent::LaunchTask(id, _, Some(launch)) => {
                self.deliver_event(id, executor::Event::Launch { launch })
            }
            MasterToAgent::DeliverEvent(id, event) => self.deliver_event(id, event),
            MasterToAgent::SetReplaceable(id, is_replaceable) => self.set_replaceable(id, is_replaceable),
            MasterToAgent::OpenProbePort => _ = tokio::spawn(probe::open_probe_port(self.clone())),
            MasterToAgent::ProbePeer(peer, target) => _ = tokio::spawn(probe::probe_peer(self.clone(), peer, target)),
            MasterToAgent::Registered(_) | MasterToAgent::LaunchTask(_, _, None) | MasterToAgent::Shutdown => {}
        }
    }

    fn deliver_event(&self, id: ProcessId, event: executor::Event) {
        if let Some(executor) = self.processes.lock().get_mut(&id).and_then(|process| process.executor.as_mut()) {
            executor.deliver_event(event);
        }
    }

    /// Returns the supervisor. Starts a new one, with new cgroups, if there is none or it has been killed.
    fn get_or_start_supervisor(&self) -> io::Result<Arc<Supervisor>> {
        let mut supervisor = self.supervisor.lock();
        if let Some(running) = supervisor.as_ref().filter(|supervisor| supervisor.is_alive()) {
            return Ok(running.clone());
        }
        let core_count = self.registration.resources.cpu_millis as f64 / 1000.0;
        let cgroups = Cgroups::create(self.cpu_cgroup.as_ref(), self.memory_cgroup.as_ref(), core_count);
        Ok(supervisor.insert(Arc::new(Supervisor::start(cgroups)?)).clone())
    }

    /// Removes and returns the supervisor if it is not needed: there is no process, no running app, and no shared
    /// directory to clean up.
    fn take_idle_supervisor(&self) -> Option<Arc<Supervisor>> {
        let is_idle = self.processes.lock().is_empty()
            && self.apps.lock().values().all(|app| app.has_ended && app.user.is_none());
        self.supervisor.lock().take_if(|_| is_idle && !self.work_directory.shared_directory.exists())
    }

    fn send_report(&self, report: AgentToMaster) {
        self.reports.push(report);
    }
}
