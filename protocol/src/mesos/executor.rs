//! The executor API: an executor's calls to its agent, and the agent's events.

use super::scheduler::{Error, Update};
use super::{AgentInfo, Blob, ExecutorInfo, FrameworkInfo, KillPolicy, TaskInfo, TaskStatus, messages};
use crate::{ExecutorId, FrameworkId, TaskId, Token};
use serde::{Deserialize, Serialize};

/// The environment variables that an agent sets for an executor.
pub struct Environment {
    pub framework_id: FrameworkId,
    pub executor_id: ExecutorId,
    /// The agent's `ip:port`.
    pub agent_address: String,
    pub token: Option<Token>,
}

impl Environment {
    /// The HTTP path of the executor API on the agent.
    pub const PATH: &str = "/api/v1/executor";

    const FRAMEWORK_ID: &str = "MESOS_FRAMEWORK_ID";
    const EXECUTOR_ID: &str = "MESOS_EXECUTOR_ID";
    const AGENT: &str = "MESOS_AGENT_ENDPOINT";
    /// The variable with the executor's token for its agent.
    pub const TOKEN: &str = "MESOS_EXECUTOR_AUTHENTICATION_TOKEN";

    /// Builds it from the environment variables that `get_variable` looks up by name.
    pub fn parse(get_variable: impl Fn(&str) -> Option<String>) -> Result<Self, String> {
        let variable =
            |name| get_variable(name).ok_or_else(|| format!("{name} is not set; only an agent starts executors"));
        Ok(Self {
            framework_id: FrameworkId(variable(Self::FRAMEWORK_ID)?),
            executor_id: ExecutorId(variable(Self::EXECUTOR_ID)?),
            agent_address: variable(Self::AGENT)?,
            token: variable(Self::TOKEN).ok().map(Token::from),
        })
    }

    /// Returns the environment variables that [`parse`](Self::parse) reads.
    pub fn to_variables(&self) -> Vec<(String, String)> {
        let required = [
            (Self::FRAMEWORK_ID, self.framework_id.to_string()),
            (Self::EXECUTOR_ID, self.executor_id.to_string()),
            (Self::AGENT, self.agent_address.clone()),
        ];
        let token = self.token.as_ref().map(|token| (Self::TOKEN, token.reveal().into()));
        required.into_iter().chain(token).map(|(name, value)| (name.into(), value)).collect()
    }

    pub fn wrap_call(&self, call: Call) -> Envelope {
        Envelope { framework_id: self.framework_id.clone(), executor_id: self.executor_id.clone(), call }
    }
}

#[derive(Serialize, Deserialize, Clone, PartialEq, Debug)]
#[serde(tag = "type", rename_all = "SCREAMING_SNAKE_CASE")]
pub enum Call {
    Subscribe { subscribe: Option<Subscribe> },
    Update { update: Box<Update> },
    Message { message: Message },
    Heartbeat,
}

impl Call {
    pub fn update(status: TaskStatus) -> Self {
        Self::Update { update: Box::new(Update { status }) }
    }
}

#[derive(Serialize, Deserialize, Clone, PartialEq, Debug)]
#[serde(tag = "type", rename_all = "SCREAMING_SNAKE_CASE")]
pub enum Event {
    Subscribed { subscribed: Box<Subscribed> },
    Launch { launch: Box<Launch> },
    Kill { kill: Kill },
    Acknowledged { acknowledged: Acknowledged },
    Message { message: Message },
    Error { error: Error },
    Shutdown,
    Heartbeat,
}

messages! {
    /// A call, with the ids of its sender.
    Envelope { framework_id: FrameworkId, executor_id: ExecutorId, #[serde(flatten)] call: Call }
    Subscribed { executor_info: ExecutorInfo, framework_info: FrameworkInfo, agent_info: AgentInfo }
    Subscribe { ; unacknowledged_updates: Vec<Update> }
    Launch { task: TaskInfo }
    Kill { task_id: TaskId; kill_policy: Option<KillPolicy> }
    Acknowledged { task_id: TaskId, uuid: Blob }
    Message { data: Blob }
}
