//! The operator API's calls.

use super::{Scalar, lenient, messages};
use crate::AgentId;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

#[derive(Serialize, Deserialize, Clone, PartialEq, Debug)]
#[serde(tag = "type", rename_all = "SCREAMING_SNAKE_CASE")]
pub enum Call {
    GetHealth,
    GetVersion,
    GetState,
    GetAgents,
    GetFrameworks,
    GetTasks,
    GetExecutors,
    GetWeights,
    UpdateWeights { update_weights: Weights },
    UpdateQuota { update_quota: UpdateQuota },
    DrainAgent { drain_agent: DrainAgent },
    ReactivateAgent { reactivate_agent: AgentRef },
}

messages! {
    Weights { ; weight_infos: Vec<WeightInfo> }
    WeightInfo { role: String, #[serde(deserialize_with = "lenient::value")] weight: f64 }
    UpdateQuota { ; #[serde(deserialize_with = "lenient::value")] force: Option<bool>, quota_configs: Vec<QuotaConfig> }
    QuotaConfig { role: String; limits: BTreeMap<String, Scalar>, guarantees: BTreeMap<String, Scalar> }
    DrainAgent {
        agent_id: AgentId;
        max_grace_period: Option<Seconds>,
        #[serde(deserialize_with = "lenient::value")] mark_gone: Option<bool>,
    }
    Seconds { ; #[serde(deserialize_with = "lenient::value")] seconds: Option<f64> }
    AgentRef { agent_id: AgentId }
}
