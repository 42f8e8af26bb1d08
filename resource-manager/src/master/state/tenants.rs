//! Tenants, and the policies of tenants and roles. Each change is stored before it takes effect.

use super::MasterState;
use super::authentication::ADMINISTRATOR;
use super::outbox::Dependency;
use super::proposals::Proposal;
use super::records::{Table, Write};
use crate::agent_protocol::{MasterToAgent, TenantAccount, TenantInfo};
use crate::allocator::{Policy, TenantShare, UNLIMITED};
use crate::config::MIN_APP_RESOURCES;
use crate::web::ApiError;
use axum::http::StatusCode;
use firesteel_protocol::api::{self, TenantSettings};
use firesteel_protocol::{Cpus, Resources, Size, Token};
use serde::{Deserialize, Serialize};

/// The number of Unix user ids that are reserved for tenants.
const MAX_TENANTS: u32 = 500;
/// Each path needs a file descriptor and a mount whenever one of the tenant's processes starts.
const MAX_OPENED_PATHS: usize = 100;

/// A tenant, or a role that has a weight or a quota.
#[derive(Serialize, Deserialize, Clone, Default)]
pub struct Group {
    pub settings: TenantSettings,
    /// The tenant's number, which determines its Unix user id. `None` for a role.
    pub number: Option<u32>,
    pub token_fingerprint: Option<String>,
    /// Set by `tenant revoke`, and cleared when the tenant gets a new token. While it is set, the tenant's queued apps
    /// do not start.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_revoked: bool,
}

/// A request to add a tenant, or to replace its settings.
pub struct TenantRequest {
    pub name: String,
    /// The caller must check that its paths may be opened to a tenant.
    pub settings: TenantSettings,
    /// The tenant's first token. If it is set, the tenant must not exist.
    pub token: Option<Token>,
    /// Whether the master's host could isolate tenants. It is used only for a new tenant, while no agent is connected.
    pub can_host_isolate: bool,
}

pub fn build_policy(settings: &TenantSettings) -> Policy {
    let to_resources = |cpus: Option<Cpus>, mem: Option<Size>, default_resources: Resources| Resources {
        cpu_millis: cpus.map_or(default_resources.cpu_millis, |cpus| cpus.0),
        memory_millis: mem
            .map_or(default_resources.memory_millis, |mem| Resources::from_amounts(Cpus(0), mem).memory_millis),
    };
    Policy {
        weight: settings.weight.unwrap_or(1.0),
        limit: to_resources(settings.max_cpus, settings.max_mem, UNLIMITED),
        guarantee: to_resources(settings.min_cpus, settings.min_mem, Resources::NONE),
    }
}

impl MasterState {
    pub fn get_group(&self, name: &str) -> Group {
        self.groups.get(name).cloned().unwrap_or_default()
    }

    pub(super) fn get_token_fingerprint(&self, tenant: &str) -> Option<String> {
        if tenant == ADMINISTRATOR {
            Some(self.authenticator.administrator_fingerprint.clone())
        } else {
            self.get_group(tenant).token_fingerprint
        }
    }

    pub fn is_tenant(&self, name: &str) -> bool {
        name == ADMINISTRATOR || self.groups.get(name).is_some_and(|group| group.number.is_some())
    }

    pub fn is_revoked(&self, tenant: &str) -> bool {
        self.groups.get(tenant).is_some_and(|group| group.is_revoked)
    }

    pub(super) fn require_tenant(&self, name: &str) -> Result<(), ApiError> {
        let not_found_error =
            || ApiError::bad_request(format!("there is no tenant {name:?}; add it with `firesteel tenant add`"));
        self.is_tenant(name).then_some(()).ok_or_else(not_found_error)
    }

    /// Whether agents must isolate tenants from each other.
    pub(super) fn needs_isolation(&self) -> bool {
        !self.authenticator.no_auth && self.groups.values().any(|group| group.number.is_some())
    }

    pub(super) fn build_tenant_info(&self, name: &str) -> TenantInfo {
        let Group { settings, number, .. } = self.get_group(name);
        let account = number.filter(|_| !self.authenticator.no_auth).map(|number| TenantAccount {
            number,
            user: settings.user,
            read_only: settings.read_only.into_iter().map(Into::into).collect(),
            read_write: settings.read_write.into_iter().map(Into::into).collect(),
        });
        TenantInfo { name: name.into(), weight: settings.weight.unwrap_or(1.0), account }
    }

    pub fn propose_tenant(&self, request: TenantRequest) -> Result<Proposal<()>, ApiError> {
        let TenantRequest { name, settings, token, can_host_isolate } = request;
        if token.is_some() && self.is_tenant(&name) {
            return Err(ApiError(
                StatusCode::CONFLICT,
                format!("tenant {name} exists already; change it with `firesteel tenant set`"),
            ));
        }
        let has_valid_characters =
            name.chars().all(|character| character.is_ascii_alphanumeric() || "-_.".contains(character));
        if !has_valid_characters || name.len() > 64 || !name.starts_with(|first: char| first.is_ascii_alphanumeric()) {
            return Err(ApiError::bad_request(format!(
                "{name:?} cannot name a tenant; use up to 64 letters, digits and -_. and start with a letter or digit"
            )));
        }
        if !build_policy(&settings).limit.contains(MIN_APP_RESOURCES) {
            return Err(ApiError::bad_request(format!(
                "under that limit {name} could run no app; allow at least {MIN_APP_RESOURCES}"
            )));
        }
        if settings.read_only.len() + settings.read_write.len() > MAX_OPENED_PATHS {
            return Err(ApiError::bad_request(format!(
                "at most {MAX_OPENED_PATHS} paths can be opened to a tenant; open their parent directories instead"
            )));
        }
        let mut group = Group { settings, ..self.get_group(&name) };
        if !self.is_tenant(&name) {
            group.number = Some(self.allocate_tenant_number(can_host_isolate)?);
        }
        if let Some(token) = token {
            group.token_fingerprint = Some(token.compute_fingerprint());
        }
        self.propose_groups(vec![(name, group)])
    }

    fn allocate_tenant_number(&self, can_host_isolate: bool) -> Result<u32, ApiError> {
        let all_agents_isolate =
            self.agents.values().map(|agent| agent.registration.enforcement.isolates_tenants()).reduce(|a, b| a && b);
        if !self.authenticator.no_auth && !all_agents_isolate.unwrap_or(can_host_isolate) {
            return Err(ApiError(
                StatusCode::CONFLICT,
                format!("tenants could read each other's secrets here; {ISOLATION_HINT}"),
            ));
        }
        let number = 1 + self.groups.values().filter_map(|group| group.number).max().unwrap_or(0);
        let limit_error =
            || ApiError(StatusCode::CONFLICT, format!("a cluster can have {MAX_TENANTS} tenants; reuse one"));
        Some(number).filter(|number| *number <= MAX_TENANTS).ok_or_else(limit_error)
    }

    /// Proposes to replace the token of tenant `name` with `token`. `None` leaves the tenant revoked.
    pub fn propose_token(&self, name: &str, token: Option<&Token>) -> Result<Proposal<()>, ApiError> {
        self.require_tenant(name)?;
        let group = Group {
            token_fingerprint: token.map(Token::compute_fingerprint),
            is_revoked: token.is_none(),
            ..self.get_group(name)
        };
        let name = name.to_string();
        Ok(self.propose_groups(vec![(name.clone(), group)])?.and_then(move |state, ()| {
            state.authenticator.restrict_app_tokens(&name);
            state.update_paused_drivers();
        }))
    }

    pub(super) fn propose_groups(&self, groups: Vec<(String, Group)>) -> Result<Proposal<()>, ApiError> {
        for (name, group) in &groups {
            let Policy { weight, limit, guarantee } = build_policy(&group.settings);
            api::validate_weight(weight).map_err(|reason| ApiError::bad_request(format!("{name}: {reason}")))?;
            if !limit.contains(guarantee) {
                return Err(ApiError::bad_request(format!(
                    "the guarantee of {name}, {guarantee}, is above its limit; lower it"
                )));
            }
        }
        let writes = groups.iter().map(|(name, group)| Write::new(Table::Groups, name, Some(group))).collect();
        Ok(Proposal::new(writes, move |state| {
            for (name, group) in groups {
                state.apply_group(name, group);
            }
        }))
    }

    pub(super) fn apply_group(&mut self, name: String, group: Group) {
        let policy = build_policy(&group.settings);
        self.allocator.set_policy(&name, policy);
        if !policy.limit.contains(self.allocator.get_group_allocation(&name)) {
            self.rescind_offers(|_| true);
        }
        for agent in self.agents.values() {
            agent.send(&mut self.outbox, Dependency::None, MasterToAgent::SetTenantWeight(name.clone(), policy.weight));
        }
        if let Some(old_fingerprint) = self.get_group(&name).token_fingerprint {
            self.authenticator.revoke_token(&old_fingerprint);
        }
        if let Some(new_fingerprint) = group.token_fingerprint.clone() {
            self.authenticator.add_tenant_token(new_fingerprint, &name);
        }
        self.groups.insert(name, group);
    }

    pub fn list_tenants(&self) -> Vec<api::Tenant> {
        let tenant_names =
            self.groups.iter().filter(|(_, group)| group.number.is_some()).map(|(name, _)| name.as_str());
        let tenant_shares = self.allocator.compute_tenant_shares();
        let describe = |name: &str| {
            let TenantShare { share, fair_share } = tenant_shares.get(name).copied().unwrap_or_default();
            let Group { settings, token_fingerprint, .. } = self.get_group(name);
            let has_token = name == ADMINISTRATOR || token_fingerprint.is_some();
            api::Tenant {
                name: name.into(),
                settings,
                has_token,
                share: self.share_history.get_mean_share(name, share),
                fair_share,
                allocated: self.allocator.get_group_allocation(name),
            }
        };
        [ADMINISTRATOR].into_iter().chain(tenant_names).map(describe).collect()
    }
}

pub const ISOLATION_HINT: &str = "run every agent as root, or on Linux 6.12 or later with Landlock and unprivileged user \
                               namespaces; an agent's log says which it lacks";
