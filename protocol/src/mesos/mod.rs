//! The subset of the Mesos v1 HTTP API that Firesteel implements, as JSON. Unknown fields are ignored.
//!
//! A field of type [`Value`] is never interpreted: the master forwards it, or rejects the task that has it.
#![expect(missing_docs, reason = "the names and meanings are those of Mesos's own protocol files")]

pub mod executor;
pub mod lenient;
pub mod operator;
mod resources;
pub mod scheduler;
pub mod validation;

use crate::{AgentId, ExecutorId, FrameworkId, ProgramHash, Resources, TaskId, Umask};
use base64::{Engine, prelude::BASE64_STANDARD};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use serde_json::Value;
use std::{collections::BTreeMap, fmt, time::Duration};

/// The version of the API, which clients compare with Mesos's releases.
pub const API_VERSION: &str = "1.11.0";

/// Declares message structs. Absent fields are omitted from the JSON, because clients test for a key's presence.
macro_rules! messages {
    ($($(#[$doc:meta])* $name:ident {
        $($(#[$meta:meta])* $field:ident: $type:ty),* $(,)?
        $(; $($(#[$optional_meta:meta])* $optional:ident: $optional_type:ty),* $(,)?)?
    })*) => {$(
        $(#[$doc])*
        #[derive(serde::Serialize, serde::Deserialize, Clone, PartialEq, Debug)]
        pub struct $name {
            $($(#[$meta])* pub $field: $type,)*
            $($(
                $(#[$optional_meta])*
                #[serde(default, skip_serializing_if = "crate::mesos::is_absent")]
                pub $optional: $optional_type,
            )*)?
        }
    )*};
}
use messages;

fn is_absent<T>(field: &T) -> bool
where
    for<'a> &'a T: IntoIterator,
{
    field.into_iter().next().is_none()
}

// In each message, the fields after the semicolon are optional.
messages! {
    #[derive(Default)]
    Resource {
        name: String;
        #[serde(rename = "type")] kind: Option<String>, scalar: Option<Scalar>, role: Option<String>,
        allocation_info: Option<AllocationInfo>,
        reservation: Option<Box<Value>>, reservations: Vec<Value>, disk: Option<Box<Value>>,
        revocable: Option<Box<Value>>, shared: Option<Box<Value>>, provider_id: Option<Box<Value>>,
    }
    AllocationInfo { ; role: Option<String> }
    Scalar { #[serde(deserialize_with = "lenient::value")] value: f64 }
    DurationInfo { #[serde(deserialize_with = "lenient::value")] nanoseconds: i64 }
    KillPolicy { ; grace_period: Option<DurationInfo> }
    OfferFilters { ; min_allocatable_resources: Option<MinAllocatable> }
    MinAllocatable { ; quantities: Vec<Quantities> }
    Quantities { ; quantities: BTreeMap<String, Scalar> }
    Label { key: String; value: Option<String> }
    Labels { ; labels: Vec<Label> }
    Capability { ; #[serde(rename = "type")] kind: Option<String> }
    Variable {
        name: String, #[serde(default)] value: String;
        #[serde(rename = "type")] kind: Option<String>, secret: Option<Box<Value>>,
    }
    Environment { ; variables: Vec<Variable> }
    AgentInfo { id: AgentId, hostname: String, port: u16; resources: Vec<Resource> }

    #[derive(Default)]
    FrameworkInfo {
        user: String, name: String;
        id: Option<FrameworkId>, capabilities: Vec<Capability>, labels: Option<Labels>,
        role: Option<String>, roles: Vec<String>, principal: Option<String>, offer_filters: BTreeMap<String, OfferFilters>,
        #[serde(deserialize_with = "lenient::value")] failover_timeout: Option<f64>,
        #[serde(deserialize_with = "lenient::value")] checkpoint: Option<bool>,
    }

    #[derive(Default)]
    CommandInfo {
        #[serde(default)] value: String;
        #[serde(deserialize_with = "lenient::value")] shell: Option<bool>,
        arguments: Vec<String>, environment: Option<Environment>, uris: Vec<Value>, user: Option<String>,
        /// Firesteel extension: an uploaded program, which is run unless the agent has an identical file at `value`.
        program: Option<ProgramHash>,
        /// Firesteel extension: the working directory, which is used if it exists on the agent.
        #[serde(rename = "folder")] working_directory: Option<String>,
        /// Firesteel extension: uploaded files, keyed by their paths in the working directory.
        files: BTreeMap<String, ProgramHash>,
        /// Firesteel extension: the umask. The default is the app's, or the agent's if the app has none.
        umask: Option<Umask>,
    }

    ExecutorInfo {
        executor_id: ExecutorId, #[serde(default)] command: CommandInfo;
        framework_id: Option<FrameworkId>, resources: Vec<Resource>, data: Option<Blob>,
        shutdown_grace_period: Option<DurationInfo>, #[serde(rename = "type")] kind: Option<String>,
        name: Option<String>, source: Option<String>, labels: Option<Labels>, discovery: Option<Box<Value>>,
        container: Option<Box<Value>>,
    }

    TaskInfo {
        name: String, task_id: TaskId, agent_id: AgentId;
        resources: Vec<Resource>, command: Option<CommandInfo>, executor: Option<ExecutorInfo>, data: Option<Blob>,
        kill_policy: Option<KillPolicy>, labels: Option<Labels>, discovery: Option<Box<Value>>,
        container: Option<Box<Value>>, health_check: Option<Box<Value>>, check: Option<Box<Value>>,
        max_completion_time: Option<DurationInfo>, limits: BTreeMap<String, Value>,
    }

    TaskStatus {
        task_id: TaskId, state: TaskState;
        #[serde(deserialize_with = "lenient::known")] source: Option<Source>,
        #[serde(deserialize_with = "lenient::value")] timestamp: Option<f64>,
        agent_id: Option<AgentId>, executor_id: Option<ExecutorId>,
        reason: Option<String>, message: Option<String>, data: Option<Blob>, uuid: Option<Blob>,
        #[serde(deserialize_with = "lenient::value")] healthy: Option<bool>,
        check_status: Option<Box<Value>>, labels: Option<Labels>, container_status: Option<Box<Value>>,
        limitation: Option<Box<Value>>,
    }
}

impl FrameworkInfo {
    /// The label with which a framework declares that it holds cores as leases, and releases them on an inverse offer.
    pub const LEASES_LABEL: &str = "firesteel.leases";

    pub fn holds_leases(&self) -> bool {
        self.labels.iter().flat_map(|labels| &labels.labels).any(|label| label.key == Self::LEASES_LABEL)
    }

    pub fn has_capability(&self, name: &str) -> bool {
        self.capabilities.iter().any(|capability| capability.kind.as_deref() == Some(name))
    }
}

impl TaskInfo {
    /// Creates a task with neither a command nor an executor.
    pub fn new(name: &str, task_id: TaskId, agent_id: AgentId, resources: Resources) -> Self {
        Self {
            name: name.into(),
            task_id,
            agent_id,
            resources: resources.to_mesos(),
            command: None,
            executor: None,
            data: None,
            kill_policy: None,
            labels: None,
            discovery: None,
            container: None,
            health_check: None,
            check: None,
            max_completion_time: None,
            limits: BTreeMap::new(),
        }
    }
}

impl ExecutorInfo {
    /// Creates an executor with no optional field except `resources`.
    pub fn new(executor_id: ExecutorId, command: CommandInfo, resources: Resources) -> Self {
        Self {
            executor_id,
            command,
            resources: resources.to_mesos(),
            framework_id: None,
            data: None,
            shutdown_grace_period: None,
            kind: None,
            name: None,
            source: None,
            labels: None,
            discovery: None,
            container: None,
        }
    }
}

impl Variable {
    pub fn new(name: impl Into<String>, value: String) -> Self {
        Self { name: name.into(), value, kind: None, secret: None }
    }
}

impl KillPolicy {
    pub fn get_grace_period(policy: &Option<Self>) -> Option<Duration> {
        Some(policy.as_ref()?.grace_period.as_ref()?.to_duration())
    }
}

impl DurationInfo {
    pub fn to_duration(&self) -> Duration {
        Duration::from_nanos(self.nanoseconds.max(0) as u64)
    }
}

impl CommandInfo {
    /// Creates a command that runs `program` without a shell. `arguments` is the complete argv, including `argv[0]`.
    pub fn without_shell(
        program: String,
        arguments: Vec<String>,
        variables: impl IntoIterator<Item = (String, String)>,
    ) -> Self {
        let variables = variables.into_iter().map(|(name, value)| Variable::new(name, value)).collect();
        let environment = Some(Environment { variables });
        Self { value: program, shell: Some(false), arguments, environment, ..Self::default() }
    }
}

impl TaskStatus {
    /// Creates a status with the current time.
    pub fn new(task_id: TaskId, state: TaskState, source: Source) -> Self {
        Self::with_timestamp(task_id, state, source, crate::clock::now())
    }

    /// Creates a status at `timestamp`, in seconds since the Unix epoch.
    pub fn with_timestamp(task_id: TaskId, state: TaskState, source: Source, timestamp: f64) -> Self {
        Self {
            task_id,
            state,
            source: Some(source),
            timestamp: Some(timestamp),
            agent_id: None,
            executor_id: None,
            reason: None,
            message: None,
            data: None,
            uuid: None,
            healthy: None,
            check_status: None,
            labels: None,
            container_status: None,
            limitation: None,
        }
    }

    /// Adds a UUID, so that the update is resent until it is acknowledged.
    pub fn with_uuid(self) -> Self {
        Self { uuid: Some(Blob(uuid::Uuid::new_v4().as_bytes().into())), ..self }
    }

    pub fn with_reason(self, reason: &str, message: impl Into<String>) -> Self {
        Self { reason: Some(reason.into()), message: Some(message.into()), ..self }
    }
}

#[derive(Serialize, Deserialize, Clone, Copy, PartialEq, Eq, Debug)]
pub enum Source {
    #[serde(rename = "SOURCE_MASTER")]
    Master,
    #[serde(rename = "SOURCE_AGENT")]
    Agent,
    #[serde(rename = "SOURCE_EXECUTOR")]
    Executor,
}

macro_rules! task_states {
    ($($state:ident $name:literal,)*) => {
        #[derive(Serialize, Deserialize, Clone, Copy, PartialEq, Eq, Debug)]
        pub enum TaskState { $(#[serde(rename = $name)] $state,)* }
    };
}

task_states! {
    Staging "TASK_STAGING", Starting "TASK_STARTING", Running "TASK_RUNNING", Killing "TASK_KILLING",
    Finished "TASK_FINISHED", Killed "TASK_KILLED", Failed "TASK_FAILED", Error "TASK_ERROR", Lost "TASK_LOST",
    Dropped "TASK_DROPPED", Gone "TASK_GONE", Unknown "TASK_UNKNOWN", Unreachable "TASK_UNREACHABLE",
    GoneByOperator "TASK_GONE_BY_OPERATOR",
}

impl TaskState {
    pub fn is_terminal(self) -> bool {
        !matches!(
            self,
            Self::Staging | Self::Starting | Self::Running | Self::Killing | Self::Unknown | Self::Unreachable
        )
    }
}

/// Writes the human-readable form, such as `running`.
impl fmt::Display for TaskState {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        format!("{self:?}").to_lowercase().fmt(formatter)
    }
}

/// Bytes that are serialized as base64. They may contain secrets, so `Debug` shows only their length.
#[derive(Clone, PartialEq, Eq)]
pub struct Blob(pub Vec<u8>);

impl Serialize for Blob {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&BASE64_STANDARD.encode(&self.0))
    }
}

impl<'de> Deserialize<'de> for Blob {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        BASE64_STANDARD.decode(String::deserialize(deserializer)?).map(Self).map_err(de::Error::custom)
    }
}

impl fmt::Debug for Blob {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "Blob({} bytes)", self.0.len())
    }
}
