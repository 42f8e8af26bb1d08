//! The messages between the master and an agent. An agent manages only processes, and stores task snapshots only so
//! that a restarted master can recover them.

use firesteel_protocol::enforcement::Enforcement;
use firesteel_protocol::mesos::{
    Blob, CommandInfo, ExecutorInfo, FrameworkInfo, KillPolicy, TaskState, TaskStatus, executor,
};
use firesteel_protocol::{
    AgentId, AppId, Client, ProgramHash, Resources, Size, StateDirectory, TaskId, Token, api::Version, sanitize_text,
};
use serde::{Deserialize, Serialize};
use std::net::{IpAddr, SocketAddr};
use std::os::unix::{fs::MetadataExt, process::ExitStatusExt};
use std::{collections::BTreeSet, fmt, path::PathBuf, process::ExitStatus, time::Duration};

/// The maximum interval between two batches of an agent's reports. A batch may be empty.
pub const PING_INTERVAL: Duration = Duration::from_secs(1);

/// The versions of a daemon.
#[derive(Serialize, Deserialize)]
pub struct VersionInfo {
    pub firesteel_version: String,
    /// Incremented for any change to these messages that the previous release could not read.
    pub daemon_protocol: u32,
}

impl VersionInfo {
    pub fn current() -> Self {
        Self { firesteel_version: env!("CARGO_PKG_VERSION").into(), daemon_protocol: 2 }
    }

    /// Fails unless `self`, the version of the daemon `remote_name`, is compatible with this daemon, `local_name`.
    pub fn check_compatibility(&self, remote_name: &str, local_name: &str) -> Result<(), String> {
        let local_version = Self::current();
        if self.daemon_protocol == local_version.daemon_protocol {
            return Ok(());
        }
        Err(format!(
            "the {remote_name} is {self} and the {local_name} is {local_version}, which cannot work together; install one version on both"
        ))
    }

    /// Fetches the version of `master`, and fails unless it is compatible with this daemon, `daemon_name`.
    pub async fn fetch_master_version(master: &Client, daemon_name: &str) -> anyhow::Result<Version> {
        let version: Version = master.get("/version").await?;
        let master_version =
            Self { firesteel_version: version.firesteel_version.clone(), daemon_protocol: version.daemon_protocol };
        master_version.check_compatibility("master", daemon_name).map_err(anyhow::Error::msg).map(|()| version)
    }
}

impl fmt::Display for VersionInfo {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(
            formatter,
            "firesteel {} (protocol {})",
            sanitize_text(&self.firesteel_version, 40),
            self.daemon_protocol
        )
    }
}

/// Returns a string that is equal for two daemons only if they run on the same host with the same `state_directory`.
pub fn get_state_directory_identity(state_directory: &StateDirectory) -> Option<String> {
    let boot_id = procfs::sys::kernel::random::boot_id().ok()?;
    let metadata = state_directory.path().metadata().ok()?;
    Some(format!("{}:{}:{}", boot_id.trim(), metadata.dev(), metadata.ino()))
}

/// Identifies a driver, a command task or an executor. Ids are never reused, even after a restart of the master.
#[derive(Serialize, Deserialize, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Debug)]
pub struct ProcessId(pub u64);

/// The body of `POST /api/agents`. The response is a stream of [`MasterToAgent`] messages.
#[derive(Serialize, Deserialize)]
pub struct RegisterAgent {
    /// The master reads this field before the others to reject an incompatible agent, so its name must not change.
    pub release: VersionInfo,
    pub registration: Registration,
    pub snapshot: AgentSnapshot,
}

#[derive(Serialize, Deserialize, Default)]
pub struct AgentSnapshot {
    /// The apps that have files on the agent.
    pub apps: BTreeSet<AppId>,
    pub processes: Vec<ProcessSnapshot>,
    /// The highest id among the processes that the master has launched on the agent.
    pub last_launched_id: Option<ProcessId>,
}

#[derive(Serialize, Deserialize, Clone)]
pub struct Registration {
    /// Chosen by the agent, and constant until the agent exits.
    pub id: AgentId,
    pub hostname: String,
    /// The loopback address of the agent's executor API.
    pub endpoint: SocketAddr,
    /// The address at which other hosts connect to the agent's processes.
    pub advertise: IpAddr,
    /// The reason why the agent could not connect to `advertise` at startup.
    pub address_error: Option<String>,
    /// The URL at which this host reaches the master.
    pub master_url: String,
    pub resources: Resources,
    pub max_log_size: Size,
    pub enforcement: Enforcement,
    /// The Slurm or Nomad job in which the agent runs.
    pub job: Option<String>,
}

impl Registration {
    /// Returns the agent's address as it appears in listings and offers.
    pub fn get_address(&self) -> SocketAddr {
        (self.advertise, self.endpoint.port()).into()
    }
}

/// A running process, as an agent reports it when it re-registers.
#[derive(Serialize, Deserialize, Clone)]
pub struct ProcessSnapshot {
    pub id: ProcessId,
    pub app: AppId,
    pub process_info: ProcessInfo,
    pub pid: Option<u32>,
    pub tasks: Vec<TaskSnapshot>,
}

/// The kind of a process, and the framework that it belongs to.
#[derive(Serialize, Deserialize, Clone, Debug)]
pub struct ProcessInfo {
    pub kind: ProcessKind,
    /// The framework, and the Mesos role that the process's resources are allocated to. `None` for a driver.
    pub framework: Option<(FrameworkInfo, String)>,
}

#[derive(Serialize, Deserialize, Clone, Debug)]
pub enum ProcessKind {
    Driver,
    /// A command task. The task ends when the process exits.
    Command(TaskId),
    /// A custom executor, which calls the executor API.
    Executor(Box<ExecutorInfo>),
}

/// The state that a restarted master needs to recover a running task.
#[derive(Serialize, Deserialize, Clone, Debug)]
pub struct TaskSnapshot {
    pub id: TaskId,
    pub name: String,
    pub role: String,
    pub resources: Resources,
    pub state: TaskState,
    pub launched_at: f64,
    pub kill_policy: Option<KillPolicy>,
}

#[derive(Serialize, Deserialize, Clone, Debug)]
pub enum MasterToAgent {
    /// The first message of every stream.
    Registered(AgentRegistered),
    LaunchProcess(Box<LaunchSpec>),
    /// Store this snapshot until the task ends and, unless it is a command task, forward the LAUNCH event to its
    /// executor. This is one message, so that a broken stream cannot leave a recorded task that no executor knows.
    LaunchTask(ProcessId, Box<TaskSnapshot>, Option<Box<executor::Launch>>),
    /// Forward this event to an executor, once it has subscribed.
    DeliverEvent(ProcessId, executor::Event),
    /// Stop a process, with this grace period or the default one.
    StopProcess(ProcessId, Option<Duration>),
    /// Sets whether this driver must be suspended when the agent loses contact, because the master would restart it.
    SetReplaceable(ProcessId, bool),
    /// A tenant's weight has changed.
    SetTenantWeight(String, f64),
    /// The app will launch no further process, so its scratch directory can be removed.
    CleanUpApp(AppId),
    /// The app is no longer listed, so its logs and sandboxes can be removed.
    DeleteAppLogs(AppId),
    /// Open a port for a check of the advertised address. The response is [`AgentToMaster::ProbePort`].
    OpenProbePort,
    /// Connect to the port that another agent has opened. The response is [`AgentToMaster::ProbeResult`].
    ProbePeer(AgentId, ProbeTarget),
    /// The agent runs no process, and must exit. It confirms with [`AgentToMaster::ShuttingDown`].
    Shutdown,
}

#[derive(Serialize, Deserialize, Clone, Debug)]
pub struct AgentRegistered {
    pub no_auth: bool,
    /// The token for the agent's later requests, which stays valid when the administrator's token is rotated.
    pub token: Token,
    /// The master's state directory, which must be hidden from tenants like the agent's own.
    pub master_state_directory: PathBuf,
    /// If the agent's state directory has the same [`get_state_directory_identity`], the master reads the agent's log
    /// files directly.
    pub state_directory_identity: Option<String>,
}

#[derive(Serialize, Deserialize, Clone, Debug)]
pub struct LaunchSpec {
    pub process: ProcessId,
    pub app: AppId,
    pub tenant: TenantInfo,
    /// The limit for the total of the app's processes on the agent.
    pub memory_limit: Option<Size>,
    pub command: CommandInfo,
    /// If this is `None`, the process reads `/dev/null`.
    pub stdin: Option<StdinSource>,
    /// The number of bytes that the master keeps of the end of each of the process's logs.
    pub keep_log_bytes: u64,
    pub process_info: ProcessInfo,
}

/// The source of a driver's stdin. The master stores this value, so its serialized form must not change.
#[derive(Serialize, Deserialize, Clone, PartialEq, Debug)]
#[serde(rename_all = "lowercase")]
pub enum StdinSource {
    Upload(ProgramHash),
    /// The master relays the input from the submitter.
    Stream,
}

#[derive(Serialize, Deserialize, Clone, Debug)]
pub struct TenantInfo {
    pub name: String,
    pub weight: f64,
    /// `None` for the administrator, whose processes run as the agent's user without isolation.
    pub account: Option<TenantAccount>,
}

#[derive(Serialize, Deserialize, Clone, Debug)]
pub struct TenantAccount {
    /// The tenant's unique number, starting at 1.
    pub number: u32,
    /// The tenant's Unix user under a root agent. If this is `None`, the user id is derived from `number`.
    pub user: Option<String>,
    /// The paths that the tenant may read under a non-root agent. It may also write those in `read_write`.
    pub read_only: Vec<PathBuf>,
    pub read_write: Vec<PathBuf>,
}

/// The response to a batch of [`AgentToMaster`] reports. It acknowledges all of them, except the termination reports of
/// `uncommitted_processes`.
#[derive(Serialize, Deserialize, Default)]
pub struct Acknowledgement {
    /// The processes whose termination the master could not store. The agent resends their
    /// [`AgentToMaster::ProcessTerminated`].
    pub uncommitted_processes: BTreeSet<ProcessId>,
}

/// A report of an agent. The body of `POST /api/agents/reports` is a list of these.
#[derive(Serialize, Deserialize, Clone, Debug)]
pub enum AgentToMaster {
    ProcessStarted(ProcessId, u32),
    /// The lengths of a process's stdout and stderr. It precedes `ProcessTerminated` if the logs are incomplete.
    LogLengths(AppId, ProcessId, [u64; 2]),
    ProcessTerminated(ProcessId, TerminationReason),
    StatusUpdate(ProcessId, Box<TaskStatus>),
    ExecutorMessage(ProcessId, Blob),
    /// The app's processes on this agent used this much memory, which exceeds the app's limit. The id is that of the
    /// process that the OOM killer killed or, without cgroups, of the largest process, which the agent killed.
    MemoryLimitExceeded(ProcessId, Size),
    /// The processes together use more memory than the agent offers. The list has the usage of each.
    MemoryExhausted(Vec<(ProcessId, Size)>),
    /// The agent is about to exit, so no further process may be launched on it.
    ShuttingDown,
    /// The agent requests to be drained, with an optional time limit.
    RequestDrain(Option<Duration>),
    ProbePort(ProbePort),
    /// The result of a probe of another agent: `None` on success, and otherwise the error.
    ProbeResult(AgentId, Option<String>),
}

/// A port at an agent's advertised address, which sends `nonce` on each connection.
#[derive(Serialize, Deserialize, Clone, Copy, Debug)]
pub struct ProbeTarget {
    pub address: SocketAddr,
    pub nonce: u64,
}

#[derive(Serialize, Deserialize, Clone, Debug)]
pub enum ProbePort {
    Open(ProbeTarget),
    /// The agent cannot connect to its own address, for this reason.
    Unreachable(String),
    /// The agent's processes use all ports of its range.
    NoFreePort,
}

#[derive(Serialize, Deserialize, Clone, Debug)]
pub enum TerminationReason {
    Exited {
        wait_status: i32,
        stderr_excerpt: String,
    },
    LaunchFailed(String),
    SubscribeTimedOut,
    /// The rest of the process's stdin could not be delivered, for this reason.
    StdinLost(String),
    AgentLost(String),
    /// The string describes the memory usage and the limit.
    OutOfMemory(String),
    Drained {
        mark_gone: bool,
    },
}

impl TerminationReason {
    /// Returns the exit code that a shell would report.
    pub fn get_exit_code(&self) -> Option<i32> {
        match self {
            Self::Exited { wait_status, .. } => {
                let status = ExitStatus::from_raw(*wait_status);
                status.code().or(status.signal().map(|signal| 128 + signal))
            }
            Self::LaunchFailed(_) => Some(127),
            Self::OutOfMemory(_) => Some(137),
            Self::SubscribeTimedOut | Self::StdinLost(_) | Self::AgentLost(_) | Self::Drained { .. } => None,
        }
    }

    /// Returns the `Display` text followed by the stderr excerpt. Only the process's own tenant may see the result.
    pub fn format_with_stderr(&self) -> String {
        match self {
            Self::Exited { stderr_excerpt, .. } if !stderr_excerpt.is_empty() => {
                let separator = if stderr_excerpt.contains('\n') { '\n' } else { ' ' };
                format!("{self}; its stderr ends:{separator}{stderr_excerpt}")
            }
            _ => self.to_string(),
        }
    }
}

impl fmt::Display for TerminationReason {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Exited { wait_status, .. } => write!(formatter, "ended with {}", ExitStatus::from_raw(*wait_status)),
            Self::LaunchFailed(reason) => write!(formatter, "could not start: {reason}"),
            Self::SubscribeTimedOut => formatter.write_str("did not subscribe to its agent within a minute"),
            Self::StdinLost(reason) => write!(formatter, "was stopped because its stdin is incomplete: {reason}"),
            Self::AgentLost(agent) => write!(formatter, "was lost with agent {agent}"),
            Self::OutOfMemory(usage) => write!(formatter, "ran out of memory: {usage}"),
            Self::Drained { .. } => formatter.write_str("was stopped to drain its agent"),
        }
    }
}
