//! The bodies of Firesteel's own HTTP API, under `/api`. Times are seconds since the Unix epoch.
#![expect(missing_docs, reason = "docs/http-api.md describes each field")]

pub use crate::clock::now;

use crate::enforcement::Enforcement;
use crate::mesos::TaskState;
use crate::{AppId, Cpus, ProgramHash, Resources, Size, Token, Umask};
use serde::{Deserialize, Serialize};
use std::{collections::BTreeMap, fmt};

/// The body of every error response.
#[derive(Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct ErrorBody {
    pub error: String,
}

/// A master's version information, which needs no authentication.
#[derive(Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct Version {
    /// The version of the Mesos API.
    pub version: String,
    pub firesteel_version: String,
    /// The version of the protocol between daemons. Daemons are compatible only if it is equal.
    pub daemon_protocol: u32,
    /// The master's advertised host name or address, if agents on other hosts can join it.
    pub host: Option<String>,
}

/// A program to run as an app.
#[derive(Serialize, Deserialize, Default)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(deny_unknown_fields)]
pub struct Submission {
    pub name: Option<String>,
    /// The program, then its arguments.
    pub command: Vec<String>,
    /// The hash of an uploaded program, which is run unless the agent has an identical file at the command's path.
    pub program: Option<ProgramHash>,
    /// Uploaded files, keyed by the relative path at which the app's processes find them.
    #[serde(default)]
    pub files: BTreeMap<String, ProgramHash>,
    pub tenant: Option<String>,
    pub cpus: Option<Cpus>,
    pub mem: Option<Size>,
    /// The working directory. If it is unset or does not exist on the agent, the app runs in its sandbox.
    #[serde(rename = "folder")]
    pub working_directory: Option<String>,
    #[serde(default)]
    pub environment: BTreeMap<String, String>,
    /// Settings of the engine, such as `{"max_task_failures": "1"}`. They take precedence over `environment`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub conf: BTreeMap<String, String>,
    /// How many times to restart the program if it fails or is lost.
    #[serde(default)]
    pub retries: u32,
    /// The umask of the app's processes. By default they inherit the agent's.
    pub umask: Option<Umask>,
    /// The text that the program reads from stdin.
    pub stdin: Option<String>,
    /// An uploaded file that the program reads from stdin.
    pub stdin_upload: Option<ProgramHash>,
    /// Whether stdin is sent later in chunks, with `PUT /api/apps/ID/stdin`.
    #[serde(default)]
    pub stream_stdin: bool,
}

/// The size limit of one chunk of an app's stdin.
pub const MAX_STDIN_CHUNK_BYTES: usize = 1 << 20;

/// The query parameters of a request that sends a chunk of an app's stdin.
#[derive(Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::IntoParams), into_params(parameter_in = Query))]
pub struct StdinChunk {
    /// The driver attempt that receives the chunk, counted from 1. The default is 1.
    pub attempt: Option<usize>,
    /// The chunk's byte offset in the input.
    #[serde(default)]
    pub offset: u64,
    /// Whether this is the last chunk.
    #[serde(default)]
    pub end: bool,
}

/// A position in the stdin of one driver attempt.
#[derive(Serialize, Deserialize, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct StdinPosition {
    pub attempt: usize,
    pub offset: u64,
}

/// The query parameters of a log request.
#[derive(Serialize, Deserialize, Clone, Default)]
#[cfg_attr(feature = "openapi", derive(utoipa::IntoParams), into_params(parameter_in = Query))]
pub struct LogOptions {
    /// Stream the log until the app ends.
    #[serde(default)]
    pub follow: bool,
    /// The executor whose log to read, instead of the driver's.
    pub executor: Option<String>,
    /// The driver attempt, counted from 1. By default, the logs of all attempts are sent in order.
    pub attempt: Option<usize>,
    /// The byte offset to start at. If it is set, the body contains only the log's own bytes.
    pub offset: Option<u64>,
}

/// The response header with the log offset at which the body starts.
pub const LOG_START_HEADER: &str = "firesteel-log-start";

/// Returns the notice that replaces `bytes` of a log that are no longer stored.
pub fn format_dropped_notice(bytes: u64) -> String {
    format!(
        "\n[firesteel: {bytes} bytes were dropped here, because the log is over its limit or could not be stored]\n"
    )
}

macro_rules! states {
    ($($name:ident { $($state:ident),* })*) => {$(
        #[derive(Serialize, Deserialize, Clone, Copy, PartialEq, Eq, Debug)]
        #[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
        #[serde(rename_all = "lowercase")]
        pub enum $name { $($state),* }

        impl $name {
            pub const ALL: &[Self] = &[$(Self::$state),*];
        }

        impl fmt::Display for $name {
            fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
                self.serialize(formatter)
            }
        }
    )*};
}

states! {
    AppState { Queued, Running, Succeeded, Failed, Killed }
    OfferState { Outstanding, Accepted, Declined, Expired, Rescinded }
    AgentState { Healthy, Silent, Draining, Unreachable, Lost, Stopped }
    WorkState { Waiting, Running, Parked, Succeeded, Failed, Lost, Cancelled }
    LogStream { Stdout, Stderr }
}

impl AppState {
    pub fn has_ended(self) -> bool {
        !matches!(self, Self::Queued | Self::Running)
    }
}

impl AgentState {
    pub fn has_left(self) -> bool {
        matches!(self, Self::Lost | Self::Stopped)
    }
}

impl WorkState {
    pub fn has_ended(self) -> bool {
        !matches!(self, Self::Waiting | Self::Running | Self::Parked)
    }
}

#[derive(Serialize, Deserialize, Clone, Debug)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct App {
    pub id: AppId,
    pub name: String,
    pub tenant: String,
    pub state: AppState,
    /// The program's exit code, or 128 plus the signal that ended it.
    pub exit_code: Option<i32>,
    /// Why the app is waiting, or why it did not succeed.
    pub reason: Option<String>,
    /// How many times the driver has been started.
    pub attempts: usize,
    /// How the previous attempt ended.
    #[serde(rename = "retried_because")]
    pub retry_reason: Option<String>,
    /// The resources that are currently allocated to the driver, executors and tasks.
    #[serde(flatten)]
    pub allocated: Resources,
    pub submitted_at: f64,
    pub ended_at: Option<f64>,
    /// The program and its arguments, shell-quoted. It is returned only to the app's tenant, and never in listings.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub command: Option<String>,
    /// For a failed app, its last job's error or else the relevant lines of its stderr. It has the same visibility as
    /// `command`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cause: Option<String>,
}

impl App {
    /// Returns the time from the app's submission to its end, or to now if it has not ended.
    pub fn get_elapsed_seconds(&self) -> f64 {
        self.ended_at.unwrap_or_else(now) - self.submitted_at
    }
}

#[derive(Serialize, Deserialize, Clone, Debug)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct Agent {
    pub id: String,
    pub hostname: String,
    pub address: String,
    pub state: AgentState,
    /// Whether the agent is being drained. This can also be true for a silent or lost agent.
    pub draining: bool,
    /// Why the agent is unreachable, lost or stopped.
    pub reason: Option<String>,
    /// When the agent was lost or stopped.
    pub left_at: Option<f64>,
    /// The Slurm or Nomad job that the agent runs in.
    pub job: Option<String>,
    /// How the agent enforces limits and isolates tenants. It is set while the agent is connected.
    pub enforcement: Option<Enforcement>,
    #[serde(flatten)]
    pub total: Resources,
    pub used: Resources,
    pub offered: Resources,
}

/// How to drain an agent.
#[derive(Serialize, Deserialize, Default)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(deny_unknown_fields)]
pub struct Drain {
    /// The time after which the remaining processes are stopped. Without it, the drain waits for all of them.
    pub deadline_seconds: Option<f64>,
}

/// The last reported state of a pool of agents that `firesteel autoscale` manages.
#[derive(Serialize, Deserialize, Clone)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct Pool {
    pub name: String,
    /// The resources that each job of the pool requests.
    #[serde(rename = "each")]
    pub job_resources: Resources,
    pub max_agents: usize,
    pub pending_jobs: usize,
    pub running_jobs: usize,
    /// Why the last job failed, or why a job is pending.
    #[serde(rename = "problem")]
    pub status_message: Option<String>,
    /// After a failure, the time until the next retry.
    pub retry_seconds: Option<f64>,
}

/// The master's response to a pool's report.
#[derive(Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct Shortfall {
    /// How many more of the pool's agents the waiting apps could use.
    pub agents: usize,
    /// The jobs whose agents have joined.
    pub joined: Vec<String>,
}

/// The address and credentials with which an agent joins a cluster.
#[derive(Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct Invitation {
    /// The master's URL, as reached from other hosts.
    pub master: String,
    /// The cluster's id, which is stable for as long as the master keeps its state directory.
    pub cluster: String,
    pub token: Token,
}

/// The total resources of a set of agents.
#[derive(Clone, Copy, Default)]
pub struct Capacity {
    pub total: Resources,
    pub used: Resources,
    pub offered: Resources,
    pub free: Resources,
    /// The unused resources of agents that accept no new work.
    pub unavailable: Resources,
}

impl Capacity {
    /// Sums the resources of the `agents` that are not lost or stopped.
    pub fn from_agents(agents: &[Agent]) -> Self {
        let mut capacity = Self::default();
        for agent in agents.iter().filter(|agent| !agent.state.has_left()) {
            capacity.total += agent.total;
            capacity.used += agent.used;
            capacity.offered += agent.offered;
            let unused = agent.total - agent.used - agent.offered;
            if agent.draining || agent.state == AgentState::Unreachable {
                capacity.unavailable += unused;
            } else {
                capacity.free += unused;
            }
        }
        capacity
    }
}

#[derive(Serialize, Deserialize, Clone, Debug)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct Executor {
    pub id: String,
    pub app: AppId,
    pub agent: String,
    pub pid: u32,
    /// The resources of the executor and its tasks. The tasks of an RDD app's executor are its leases.
    #[serde(flatten)]
    pub allocated: Resources,
}

#[derive(Serialize, Deserialize, Clone, Debug)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct Offer {
    pub id: String,
    pub app: AppId,
    pub agent: String,
    pub state: OfferState,
    #[serde(flatten)]
    pub resources: Resources,
    pub made_at: f64,
    /// How long the offer has been, or was, outstanding.
    pub held_seconds: f64,
}

#[derive(Serialize, Deserialize, Clone, Debug)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct Task {
    pub id: String,
    pub name: String,
    pub app: AppId,
    pub agent: String,
    pub executor: Option<String>,
    /// The Mesos task state, such as `TASK_RUNNING`.
    #[cfg_attr(feature = "openapi", schema(value_type = String))]
    pub state: TaskState,
    #[serde(flatten)]
    pub resources: Resources,
    pub launched_at: f64,
    pub ended_at: Option<f64>,
}

/// A tenant's settings. The defaults for absent fields are a weight of 1, no limit and no guarantee.
#[derive(Serialize, Deserialize, Clone, Default, PartialEq, Debug)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(deny_unknown_fields)]
pub struct TenantSettings {
    #[serde(default, deserialize_with = "deserialize_weight")]
    pub weight: Option<f64>,
    pub max_cpus: Option<Cpus>,
    pub max_mem: Option<Size>,
    pub min_cpus: Option<Cpus>,
    pub min_mem: Option<Size>,
    /// The Unix user that its processes run as under a root agent.
    pub user: Option<String>,
    /// The absolute paths that its processes may read under an agent that is not root.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub read_only: Vec<String>,
    /// The absolute paths that its processes may read and write under an agent that is not root.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub read_write: Vec<String>,
}

pub fn validate_weight(weight: f64) -> Result<f64, String> {
    let format_error = || format!("the weight is {weight}; it must be from 0.001 to 1000000");
    Some(weight).filter(|weight| (1e-3..=1e6).contains(weight)).ok_or_else(format_error)
}

fn deserialize_weight<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Option<f64>, D::Error> {
    Option::deserialize(deserializer)?.map(validate_weight).transpose().map_err(serde::de::Error::custom)
}

#[derive(Serialize, Deserialize, Clone, Debug)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct Tenant {
    pub name: String,
    pub settings: TenantSettings,
    pub has_token: bool,
    /// The dominant share: the larger of the tenant's fractions of the cluster's CPU and memory, from 0 to 1, averaged
    /// over the last four seconds.
    pub share: f64,
    /// The share to which the tenant's weight, limit and guarantee entitle it, among the tenants that have apps now.
    pub fair_share: f64,
    #[serde(flatten)]
    pub allocated: Resources,
}

/// A tenant's new token. The master stores only its fingerprint.
#[derive(Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct TenantToken {
    pub name: String,
    pub token: Token,
}
