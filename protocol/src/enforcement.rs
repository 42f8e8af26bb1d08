//! How an agent enforces limits and isolates tenants.

use serde::{Deserialize, Serialize};
use std::fmt;

/// The mechanisms that an agent found on its host.
#[derive(Serialize, Deserialize, Clone, Copy, Default, PartialEq, Eq, Debug)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct Enforcement {
    /// What enforces tenants' CPU weights.
    pub cpu: LimitMode,
    /// What enforces apps' memory limits.
    pub memory: LimitMode,
    /// What separates tenants.
    pub isolation: IsolationMode,
}

/// What enforces a limit.
#[derive(Serialize, Deserialize, Clone, Copy, Default, PartialEq, Eq, Debug)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "kebab-case")]
pub enum LimitMode {
    /// The kernel, through the unified cgroup hierarchy.
    CgroupV2,
    /// The kernel, through a cgroup v1 controller.
    CgroupV1,
    /// The agent, which measures its processes periodically.
    #[default]
    Polling,
}

/// What separates tenants.
#[derive(Serialize, Deserialize, Clone, Copy, Default, PartialEq, Eq, Debug)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "kebab-case")]
pub enum IsolationMode {
    /// A Unix user for each tenant, under a root agent, with a private `/proc` and `/dev/shm`.
    Users,
    /// A Unix user for each tenant, under a root agent that may not create namespaces.
    UsersOnly,
    /// Unprivileged namespaces, Landlock and seccomp.
    Namespaces,
    /// No isolation, so the agent runs only the administrator's apps.
    #[default]
    None,
}

impl Enforcement {
    /// Whether the agent may run the apps of tenants other than the administrator.
    pub fn isolates_tenants(&self) -> bool {
        self.isolation != IsolationMode::None
    }

    /// Returns the mode of both limits for a listing, or of each if they differ.
    pub fn describe_limits(&self) -> String {
        if self.cpu == self.memory { self.cpu.to_string() } else { format!("cpu {}, memory {}", self.cpu, self.memory) }
    }
}

impl fmt::Display for LimitMode {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(formatter)
    }
}

impl fmt::Display for IsolationMode {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(formatter)
    }
}
