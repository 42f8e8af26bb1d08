//! The scheduler API: a framework's calls to the master, and the master's events.

use super::{AllocationInfo, Blob, FrameworkInfo, KillPolicy, Resource, TaskInfo, TaskStatus, lenient, messages};
use crate::{AgentId, ExecutorId, FrameworkId, OfferId, Resources, TaskId};
use serde::{Deserialize, Serialize};

pub const PATH: &str = "/api/v1/scheduler";
pub const STREAM_ID_HEADER: &str = "mesos-stream-id";

messages! {
    /// A call, with the id of its sender.
    Envelope { #[serde(flatten)] call: Call; framework_id: Option<FrameworkId> }
}

#[derive(Serialize, Deserialize, Clone, PartialEq, Debug)]
#[serde(tag = "type", rename_all = "SCREAMING_SNAKE_CASE")]
pub enum Call {
    Subscribe { subscribe: Box<Subscribe> },
    Accept { accept: Accept },
    Decline { decline: Decline },
    AcceptInverseOffers { accept_inverse_offers: InverseOfferIds },
    DeclineInverseOffers { decline_inverse_offers: InverseOfferIds },
    Suppress { suppress: Option<Roles> },
    Revive { revive: Option<Roles> },
    UpdateFramework { update_framework: Box<Subscribe> },
    Request { request: Requests },
    Kill { kill: Kill },
    Acknowledge { acknowledge: Acknowledge },
    Reconcile { reconcile: Reconcile },
    Message { message: Message },
    Shutdown { shutdown: Shutdown },
    Teardown,
}

messages! {
    Subscribe { framework_info: FrameworkInfo; suppressed_roles: Vec<String> }
    Roles { ; roles: Vec<String> }
    Filters { ; #[serde(deserialize_with = "lenient::value")] refuse_seconds: Option<f64> }
    Accept { ; offer_ids: Vec<OfferId>, operations: Vec<Operation>, filters: Option<Filters> }
    Operation { #[serde(rename = "type")] kind: String; launch: Option<Launch>, launch_group: Option<LaunchGroup> }
    LaunchGroup { task_group: TaskGroup }
    TaskGroup { ; tasks: Vec<TaskInfo> }
    Launch { ; task_infos: Vec<TaskInfo> }
    Decline { ; offer_ids: Vec<OfferId>, filters: Option<Filters> }
    InverseOfferIds { ; inverse_offer_ids: Vec<OfferId> }
    /// The framework's total demand in addition to its current allocation. It replaces the previous request.
    Requests { ; requests: Vec<Request> }
    Request { ; agent_id: Option<AgentId>, resources: Vec<Resource> }
    Kill { task_id: TaskId; agent_id: Option<AgentId>, kill_policy: Option<KillPolicy> }
    TaskRef { task_id: TaskId; agent_id: Option<AgentId> }
    Acknowledge { agent_id: AgentId, task_id: TaskId, uuid: Blob }
    Reconcile { ; tasks: Vec<TaskRef> }
    Message { agent_id: AgentId, executor_id: ExecutorId, data: Blob }
    Shutdown { agent_id: AgentId, executor_id: ExecutorId }
}

#[derive(Serialize, Deserialize, Clone, PartialEq, Debug)]
#[serde(tag = "type", rename_all = "SCREAMING_SNAKE_CASE")]
pub enum Event {
    Subscribed { subscribed: Subscribed },
    Offers { offers: Offers },
    Rescind { rescind: Rescind },
    InverseOffers { inverse_offers: InverseOffers },
    RescindInverseOffer { rescind_inverse_offer: RescindInverseOffer },
    Update { update: Box<Update> },
    Message { message: Message },
    Failure { failure: Failure },
    Error { error: Error },
    Heartbeat,
}

messages! {
    Subscribed { framework_id: FrameworkId, heartbeat_interval_seconds: f64, master_info: MasterInfo }
    MasterInfo { id: String, ip: u32, port: u16, hostname: String, version: String }
    Offers { ; offers: Vec<Offer> }
    Offer {
        id: OfferId, framework_id: FrameworkId, agent_id: AgentId, hostname: String, url: Url;
        resources: Vec<Resource>, executor_ids: Vec<ExecutorId>, allocation_info: Option<AllocationInfo>,
    }
    Url { scheme: String, address: Address }
    Address { ip: String, hostname: String, port: u16 }
    Rescind { offer_id: OfferId }
    InverseOffers { ; inverse_offers: Vec<InverseOffer> }
    InverseOffer {
        id: OfferId, framework_id: FrameworkId, agent_id: AgentId, unavailability: Unavailability;
        resources: Vec<Resource>,
    }
    RescindInverseOffer { inverse_offer_id: OfferId }
    Unavailability { start: TimeInfo }
    TimeInfo { nanoseconds: i64 }
    Update { status: TaskStatus }
    /// An agent is lost or, with `executor_id`, an executor has ended with this raw wait status.
    Failure {
        agent_id: AgentId;
        executor_id: Option<ExecutorId>, status: Option<i32>,
        /// Firesteel extension: how the executor exited, with the end of its stderr.
        message: Option<String>,
    }
    Error { message: String }
}

impl Call {
    /// Launches tasks on `offer`, and declines the remaining resources with no filter. With no task, it declines the
    /// offer.
    pub fn launch(offer: OfferId, task_infos: Vec<TaskInfo>) -> Self {
        let (offer_ids, filters) = (vec![offer], Some(Filters { refuse_seconds: Some(0.0) }));
        if task_infos.is_empty() {
            return Self::Decline { decline: Decline { offer_ids, filters } };
        }
        let operations =
            vec![Operation { kind: "LAUNCH".into(), launch: Some(Launch { task_infos }), launch_group: None }];
        Self::Accept { accept: Accept { offer_ids, operations, filters } }
    }

    /// Declares the framework's total demand. Each entry is for one agent, or for any agent if its id is `None`.
    pub fn request(demands: impl IntoIterator<Item = (Option<AgentId>, Resources)>) -> Self {
        let requests = demands.into_iter().map(|(agent_id, amount)| Request { agent_id, resources: amount.to_mesos() });
        Self::Request { request: Requests { requests: requests.collect() } }
    }

    pub fn kill(task_id: TaskId) -> Self {
        Self::Kill { kill: Kill { task_id, agent_id: None, kill_policy: None } }
    }

    /// Returns the acknowledgement of `status`, if it needs one.
    pub fn acknowledge(status: &TaskStatus) -> Option<Self> {
        let (agent_id, uuid) = status.agent_id.clone().zip(status.uuid.clone())?;
        Some(Self::Acknowledge { acknowledge: Acknowledge { agent_id, task_id: status.task_id.clone(), uuid } })
    }
}

impl Event {
    pub fn update(status: TaskStatus) -> Self {
        Self::Update { update: Box::new(Update { status }) }
    }

    pub fn error(message: impl Into<String>) -> Self {
        Self::Error { error: Error { message: message.into() } }
    }
}
