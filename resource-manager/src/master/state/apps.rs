//! The lifecycle of apps. DRF shares resources among apps, and each app owns a driver and its frameworks.

use super::MasterState;
use super::authentication::Caller;
use super::outbox::Dependency;
use crate::agent_protocol::{MasterToAgent, ProcessId, StdinSource};
use crate::allocator::ClientId;
use crate::web::ApiError;
use axum::http::StatusCode;
use firesteel_protocol::api::AppState;
use firesteel_protocol::mesos::{CommandInfo, FrameworkInfo};
use firesteel_protocol::{AgentId, AppId, FrameworkId, Resources, Size, sanitize_text};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

/// The limit on one tenant's queued and running apps together.
const MAX_LIVE_APPS: usize = 2000;
pub const MAX_NAME_CHARS: usize = 200;

/// This struct is stored as JSON, so changing its fields changes the registry's format.
#[derive(Serialize, Deserialize)]
pub struct App {
    pub name: String,
    pub tenant: String,
    pub state: AppState,
    pub exit_code: Option<i32>,
    pub reason: Option<String>,
    /// The command line, which may be truncated. Other tenants cannot read it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub command_line: Option<String>,
    /// How the previous attempt ended.
    #[serde(rename = "retried_because", skip_serializing_if = "Option::is_none")]
    pub retry_reason: Option<String>,
    /// The lines of the driver's stderr that explain its failure.
    #[serde(rename = "last_words", skip_serializing_if = "Option::is_none")]
    pub stderr_summary: Option<String>,
    pub submitted_at: f64,
    pub ended_at: Option<f64>,
    pub memory_limit: Option<Size>,
    #[serde(rename = "killed")]
    pub is_killed: bool,
    /// `None` for a framework that subscribed without a submission. It is also cleared when the app ends, because its
    /// environment variables may hold secrets.
    pub program: Option<Program>,
    /// The fingerprint of the driver's token.
    pub token_fingerprint: Option<String>,
    pub frameworks: Vec<FrameworkInfo>,
    /// Whether one of the app's drivers has subscribed a framework that holds leases, which identifies an RDD app.
    #[serde(skip)]
    pub holds_leases: bool,
    /// The agents that have files of this app.
    pub agents: BTreeSet<AgentId>,
    /// The hashes of the uploads that the app uses.
    pub uploads: BTreeSet<String>,
    /// The log location of each attempt's driver, oldest first.
    pub attempts: Vec<LogLocation>,
    /// See `executor_logs` for the keys.
    pub executor_logs: BTreeMap<String, LogLocation>,
    #[serde(skip)]
    pub committed: CommittedStatus,
    /// The last time at which a sample showed that the app held a core.
    #[serde(skip)]
    pub last_held_core_at: Option<Instant>,
    #[serde(skip)]
    pub driver: DriverState,
}

/// The submitted command and its settings.
#[derive(Serialize, Deserialize)]
pub struct Program {
    pub command: CommandInfo,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stdin: Option<StdinSource>,
    pub resources: Resources,
    /// The number of remaining retries.
    pub retries: u32,
    /// The fingerprint of the tenant's token at submission. Once that token is revoked or replaced, the app's own token
    /// is restricted.
    #[serde(rename = "submitted_under")]
    pub tenant_token_fingerprint: Option<String>,
}

/// Identifies a process's log by its agent and process id.
#[derive(Serialize, Deserialize, Clone)]
pub struct LogLocation {
    pub agent: AgentId,
    pub process: ProcessId,
    pub keep_bytes: u64,
    /// The lengths of stdout and stderr, if the process exited before the master had received all its output.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expected_lengths: Option<[u64; 2]>,
}

#[derive(Default)]
pub enum DriverState {
    Queued(ClientId),
    Started(ProcessId),
    /// The driver's agent is unreachable, but the driver may still be running.
    Unreachable {
        deadline: Instant,
    },
    /// The app has ended, or is a framework that subscribed without a submission.
    #[default]
    None,
}

/// The fields of an app that callers see, as a restarted master would read them.
#[derive(Clone)]
pub struct CommittedStatus {
    pub state: AppState,
    pub exit_code: Option<i32>,
    pub reason: Option<String>,
    pub ended_at: Option<f64>,
    pub attempt_count: usize,
    pub retry_reason: Option<String>,
}

impl Default for CommittedStatus {
    fn default() -> Self {
        let state = AppState::Queued;
        Self { state, exit_code: None, reason: None, ended_at: None, attempt_count: 0, retry_reason: None }
    }
}

impl App {
    /// Records that the app's current state is stored.
    pub fn mark_committed(&mut self) {
        self.committed = CommittedStatus {
            state: self.state,
            exit_code: self.exit_code,
            reason: self.reason.clone(),
            ended_at: self.ended_at,
            attempt_count: self.attempts.len(),
            retry_reason: self.retry_reason.clone(),
        };
    }

    pub fn framework_ids(&self) -> impl Iterator<Item = &FrameworkId> {
        self.frameworks.iter().filter_map(|info| info.id.as_ref())
    }
}

impl MasterState {
    /// Returns a new id, and a running app with no driver. The app is not added until [`Self::add_stored_app`].
    pub(super) fn create_app(&mut self, name: &str, tenant: &str) -> Result<(AppId, App), ApiError> {
        if self.apps.values().filter(|app| app.tenant == tenant && !app.state.has_ended()).count() >= MAX_LIVE_APPS {
            let message = format!("tenant {tenant} has {MAX_LIVE_APPS} apps queued or running; wait for some to end");
            return Err(ApiError(StatusCode::TOO_MANY_REQUESTS, message));
        }
        let id = AppId(self.random.generate_id("app"));
        let app = App {
            name: sanitize_text(name, MAX_NAME_CHARS),
            tenant: tenant.into(),
            state: AppState::Running,
            exit_code: None,
            reason: None,
            command_line: None,
            retry_reason: None,
            stderr_summary: None,
            submitted_at: self.unix_seconds,
            ended_at: None,
            memory_limit: None,
            is_killed: false,
            program: None,
            token_fingerprint: None,
            frameworks: Vec::new(),
            holds_leases: false,
            agents: BTreeSet::new(),
            uploads: BTreeSet::new(),
            attempts: Vec::new(),
            executor_logs: BTreeMap::new(),
            committed: CommittedStatus::default(),
            last_held_core_at: None,
            driver: DriverState::None,
        };
        Ok((id, app))
    }

    /// Adds the new `app`, whose record has committed.
    pub(super) fn add_stored_app(&mut self, id: AppId, mut app: App) {
        tracing::info!(app = %id, name = app.name, tenant = app.tenant, "app added");
        app.mark_committed();
        self.apps.insert(id, app);
    }

    /// Returns the hashes of the uploads that live apps use.
    pub fn list_needed_programs(&self) -> BTreeSet<String> {
        self.apps.values().filter(|app| !app.state.has_ended()).flat_map(|app| app.uploads.iter().cloned()).collect()
    }

    /// Returns app `id`, if it exists and `caller` may read its logs and kill it.
    pub fn get_authorized_app(&self, caller: &Caller, id: &AppId) -> Result<&App, ApiError> {
        caller.require_unrestricted()?;
        let app = self.get_app(id)?;
        if caller.can_act_for(&app.tenant) {
            Ok(app)
        } else {
            Err(ApiError::forbidden(format!("{id} belongs to tenant {}; use that tenant's token", app.tenant)))
        }
    }

    /// Returns the id of the only app whose id starts with `prefix`. The leading `app-` is optional.
    pub fn resolve_app_id(&self, prefix: &str) -> Result<AppId, ApiError> {
        let full_prefix = AppId(format!("app-{}", prefix.strip_prefix("app-").unwrap_or(prefix)).to_ascii_lowercase());
        let ids = self.apps.range(&full_prefix..).map(|(id, _)| id).take_while(|id| id.0.starts_with(&full_prefix.0));
        match Vec::from_iter(ids.take(2))[..] {
            [] => Err(unknown_app_error(prefix)),
            [only] => Ok(only.clone()),
            [a, b, ..] => {
                Err(ApiError(StatusCode::CONFLICT, format!("{prefix} could be {a} or {b}; give more of the id")))
            }
        }
    }

    pub fn get_app(&self, id: &AppId) -> Result<&App, ApiError> {
        self.apps.get(id).ok_or_else(|| unknown_app_error(&id.0))
    }

    pub fn kill_app(&mut self, caller: &Caller, id: &AppId) -> Result<(), ApiError> {
        if self.get_authorized_app(caller, id)?.state.has_ended() {
            return Ok(());
        }
        let app = self.get_app_mut(id);
        app.is_killed = true;
        match app.driver {
            DriverState::Started(process) => {
                self.send_to_process_agent(process, MasterToAgent::StopProcess(process, None));
                self.persist_now(id);
                return Ok(());
            }
            DriverState::Queued(client) => self.allocator.deactivate_client(client),
            DriverState::Unreachable { .. } | DriverState::None => {}
        }
        self.end_app(id, None, None);
        Ok(())
    }

    /// Ends an app and its frameworks. It succeeded unless it was killed or there is a `failure`.
    pub(super) fn end_app(&mut self, id: &AppId, exit_code: Option<i32>, failure: Option<String>) {
        let ended_at = self.unix_seconds;
        let app = self.get_app_mut(id);
        (app.state, app.reason) = match failure {
            _ if app.is_killed => (AppState::Killed, Some("on request".into())),
            Some(_) => (AppState::Failed, failure),
            None => (AppState::Succeeded, None),
        };
        app.exit_code = exit_code;
        app.ended_at = Some(ended_at);
        app.program = None;
        tracing::info!(app = %id, name = app.name, tenant = app.tenant, reason = app.reason, "app {}", app.state);
        let error_message = format!("{id} has ended: {}", app.state);
        *self.counters.apps.entry(self.apps[id].state.to_string()).or_default() += 1;
        self.clean_up_driver(id, &error_message);
        self.send_to_app_agents(id, MasterToAgent::CleanUpApp);

        self.record_ended_app(id.clone());
        self.persist_now(id);
    }

    /// Adds app `id` to the list of ended apps, and deletes the oldest one if the list is full.
    pub(super) fn record_ended_app(&mut self, id: AppId) {
        if let Some(evicted_id) = self.ended_apps.push(id) {
            self.send_to_app_agents(&evicted_id, MasterToAgent::DeleteAppLogs);
            self.apps.remove(&evicted_id);
            self.persist_now(&evicted_id);
        }
    }

    fn send_to_app_agents(&mut self, id: &AppId, create_message: fn(AppId) -> MasterToAgent) {
        let agents = self.apps[id].agents.iter().filter_map(|agent| self.agents.get(agent));
        for agent in agents {
            agent.send(&mut self.outbox, Dependency::App(id.clone()), create_message(id.clone()));
        }
    }

    pub(super) fn get_app_mut(&mut self, id: &AppId) -> &mut App {
        self.apps.get_mut(id).expect("an app is removed only after it has ended")
    }
}

fn unknown_app_error(id: &str) -> ApiError {
    ApiError::not_found(format!("there is no app {id}; `firesteel apps` lists them"))
}
