//! The runtime around the [state machine](super::state). It supplies the time, commits the writes to the registry, and
//! executes the effects on streams and files. One mutex serializes all events.

mod app_history;
mod channels;
mod failure_cause;
mod log_trimming;
mod metrics;
mod stdin_relay;
mod streams;
#[cfg(test)]
mod tests;
mod uploads;

pub use metrics::METRICS_CONTENT_TYPE;
pub use stdin_relay::StdinRelay;

use super::endpoint::MasterEndpoint;
use super::registry::Registry;
use super::state::{Caller, Effect, MasterState, Proposal, SAMPLE_INTERVAL, StreamId, TenantRequest, Timestamp};
use super::state::{Secrets, StateConfig};
use crate::agent::{can_isolate_tenants, check_opened_path};
use crate::agent_protocol::{MasterToAgent, get_state_directory_identity};
use crate::logs::LogStore;
use crate::programs::ProgramStore;
use crate::web::ApiError;
use anyhow::Context;
use app_history::AppHistoryStore;
use channels::AppChannels;
use firesteel_protocol::api::{self, AppState, TenantSettings};
use firesteel_protocol::mesos::scheduler::Event;
use firesteel_protocol::{AppId, StateDirectory, Token};
use metrics::WorkCounters;
use parking_lot::{Mutex, MutexGuard};
use std::{collections::BTreeMap, sync::Arc, time::Instant};
use tokio::sync::mpsc::{Sender, UnboundedSender};
use tokio::sync::{Notify, watch};
use tokio::task::JoinSet;
use uploads::UploadOwnerFiles;

/// The state that the master's request handlers and background tasks share.
pub struct SharedState {
    pub endpoint: MasterEndpoint,
    pub home: StateDirectory,
    pub programs: ProgramStore,
    pub logs: LogStore,
    upload_owner_files: UploadOwnerFiles,
    runtime: Mutex<Runtime>,
}

/// The state machine, and the resources that its writes and effects act on.
pub struct Runtime {
    pub state: MasterState,
    pub registry: Registry,
    pub app_histories: AppHistoryStore,
    logs: LogStore,
    work_counters: WorkCounters,
    agent_streams: BTreeMap<StreamId, UnboundedSender<MasterToAgent>>,
    framework_streams: BTreeMap<StreamId, Sender<Event>>,
    app_channels: BTreeMap<AppId, AppChannels>,
    /// Dropped when recovery ends, which wakes its subscribers.
    recovery_finished: Option<watch::Sender<()>>,
    /// When the timer task must apply the next empty event.
    deadline: Option<Instant>,
    deadline_changed: Arc<Notify>,
    /// Set at shutdown, after which closed streams are ignored and pending writes are not committed.
    is_stopping: bool,
}

fn read_clock() -> Timestamp {
    Timestamp { instant: Instant::now(), unix_seconds: api::now() }
}

impl SharedState {
    /// Restores the state from `registry`, and deletes the files in `home` that it no longer refers to.
    pub fn restore(
        home: &StateDirectory,
        endpoint: MasterEndpoint,
        mut registry: Registry,
        secrets: Secrets,
        no_auth: bool,
    ) -> anyhow::Result<Self> {
        let logs = LogStore::in_state_directory(home);
        let config = StateConfig {
            address: endpoint.address,
            certificate_pin: endpoint.pin.clone(),
            no_auth,
            state_directory: home.path().into(),
            state_directory_identity: get_state_directory_identity(home),
            max_log_bytes: logs.limit_log_size(u64::MAX),
        };
        let mut state = registry
            .load_records()
            .and_then(|records| Ok(MasterState::restore(config, secrets, read_clock(), &records)?))
            .with_context(|| registry.describe_read_failure())?;

        let mut app_histories = AppHistoryStore::in_home(home);
        app_histories.retain(|app| state.apps.contains_key(app));
        for (id, _) in state.apps.iter().filter(|(_, app)| app.state == AppState::Running) {
            app_histories.restore_history(id);
        }
        for app in logs.list_apps().filter(|app| !state.apps.contains_key(app)) {
            logs.remove_app(&app);
        }
        let programs = ProgramStore::in_state_directory(home);
        programs.remove_unused(&state.list_needed_programs());
        let upload_owner_files = UploadOwnerFiles::in_home(home);
        for owner in upload_owner_files.list_owners() {
            state.add_upload_owner(owner);
        }

        let mut runtime = Runtime {
            recovery_finished: state.is_recovering().then(|| watch::Sender::new(())),
            state,
            registry,
            app_histories,
            logs: logs.clone(),
            work_counters: WorkCounters::default(),
            agent_streams: BTreeMap::new(),
            framework_streams: BTreeMap::new(),
            app_channels: BTreeMap::new(),
            deadline: None,
            deadline_changed: Arc::default(),
            is_stopping: false,
        };
        runtime.finish_event();
        Ok(Self { endpoint, home: home.clone(), programs, logs, upload_owner_files, runtime: Mutex::new(runtime) })
    }

    pub fn spawn_background_tasks(self: &Arc<Self>, tasks: &mut JoinSet<()>) {
        tasks.spawn(self.clone().run_timers());
        tasks.spawn(self.clone().maintain_histories());
        tasks.spawn(self.clone().monitor_log_disk());
    }

    /// Locks the runtime, and sets the state's time. A change that can cause a write or an effect must go through
    /// [`Self::apply_event`] or [`Self::commit_proposal`] instead.
    pub fn lock(&self) -> MutexGuard<'_, Runtime> {
        let mut runtime = self.runtime.lock();
        runtime.state.set_time(read_clock());
        runtime
    }

    pub fn read<R>(&self, reader: impl FnOnce(&MasterState) -> R) -> R {
        reader(&self.lock().state)
    }

    /// Applies `event`, commits the writes that are due, and executes the effects whose writes have committed.
    pub fn apply_event<R>(&self, event: impl FnOnce(&mut MasterState) -> R) -> R {
        self.runtime.lock().apply_event(event)
    }

    /// Commits the proposal that `propose` returns, and then applies it. Fails with 507 if the commit fails.
    pub fn commit_proposal<R: 'static>(
        &self,
        propose: impl FnOnce(&mut MasterState) -> Result<Proposal<R>, ApiError>,
    ) -> Result<R, ApiError> {
        let mut runtime = self.lock();
        let proposal = propose(&mut runtime.state)?;
        runtime.commit_proposal(proposal)
    }

    /// Kills app `id`. Succeeds once the kill request has committed.
    pub fn kill_app(&self, caller: &Caller, id: &AppId) -> Result<(), ApiError> {
        self.apply_event(|state| state.kill_app(caller, id))?;
        self.read(|state| state.require_committed(id))
    }

    /// Adds tenant `name`, or replaces its settings. With a `token`, the tenant must not exist.
    pub fn set_tenant(&self, name: &str, settings: TenantSettings, token: Option<Token>) -> Result<(), ApiError> {
        self.commit_proposal(|state| {
            let can_host_isolate = !state.is_tenant(name) && state.agents.is_empty() && can_isolate_tenants();
            let request = TenantRequest { name: name.into(), settings: settings.clone(), token, can_host_isolate };
            let proposal = state.propose_tenant(request)?;
            for path in settings.read_only.iter().chain(&settings.read_write) {
                check_opened_path(path.as_ref()).map_err(ApiError::bad_request)?;
            }
            Ok(proposal)
        })
    }

    /// Commits the pending writes for the last time.
    pub fn begin_shutdown(&self) {
        let mut runtime = self.lock();
        runtime.state.begin_shutdown();
        runtime.finish_event();
        runtime.is_stopping = true;
    }

    async fn maintain_histories(self: Arc<Self>) {
        loop {
            tokio::time::sleep(SAMPLE_INTERVAL).await;
            let mut runtime = self.lock();
            runtime.state.sample_shares();
            runtime.app_histories.retry_failed_writes();
            runtime.app_histories.evict_idle();
        }
    }

    async fn run_timers(self: Arc<Self>) {
        let deadline_changed = self.runtime.lock().deadline_changed.clone();
        loop {
            let deadline = self.runtime.lock().deadline;
            let notified = deadline_changed.notified();
            match deadline {
                None => notified.await,
                Some(deadline) if tokio::time::timeout_at(deadline.into(), notified).await.is_ok() => {}
                Some(_) => self.apply_event(|_| {}),
            }
        }
    }
}

impl Runtime {
    fn apply_event<R>(&mut self, event: impl FnOnce(&mut MasterState) -> R) -> R {
        let reply = self.state.apply(read_clock(), event);
        self.finish_event();
        reply
    }

    fn commit_proposal<R: 'static>(&mut self, proposal: Proposal<R>) -> Result<R, ApiError> {
        if !proposal.writes().is_empty() {
            self.registry.commit(proposal.writes()).map_err(ApiError::storage_failure)?;
        }
        let reply = self.state.apply_proposal(read_clock(), proposal);
        self.finish_event();
        Ok(reply)
    }

    /// Commits the writes that are due, executes the effects that are ready, and resets the timer.
    fn finish_event(&mut self) {
        while !self.is_stopping
            && let Some(transaction) = self.state.poll_transaction()
        {
            let result = self.registry.commit(transaction.writes());
            transaction.finish(result.map_err(|error| format!("{error:#}")));
        }
        for effect in self.state.poll_effects() {
            self.execute_effect(effect);
        }
        let deadline = self.state.get_next_deadline().filter(|_| !self.is_stopping);
        if std::mem::replace(&mut self.deadline, deadline) != deadline {
            self.deadline_changed.notify_one();
        }
    }

    /// Send errors are ignored, because a closed stream has its own disconnect event.
    fn execute_effect(&mut self, effect: Effect) {
        match effect {
            Effect::SendToAgent(stream, message) => {
                if let Some(sender) = self.agent_streams.get(&stream) {
                    let _ = sender.send(message);
                }
            }
            Effect::SendToFramework(stream, event) => {
                if let Some(sender) = self.framework_streams.get(&stream) {
                    let _ = sender.try_send(event);
                }
            }
            Effect::CloseStream(stream) => {
                self.agent_streams.remove(&stream);
                self.framework_streams.remove(&stream);
            }
            Effect::AppCommitted(id) => {
                if let Some(channels) = self.app_channels.get(&id) {
                    channels.committed.send_replace(());
                }
                if self.state.apps.get(&id).is_some_and(|app| app.committed.state.has_ended()) {
                    self.app_histories.mark_evictable(&id);
                }
            }
            Effect::AppRemoved(id) => {
                self.app_channels.remove(&id);
                self.logs.remove_app(&id);
                self.app_histories.remove(&id);
            }
            Effect::FrameworkRemoved(app, framework) => self.app_histories.end_unfinished_work(&app, &framework),
            Effect::DeleteProcessLogs(app, process) => self.logs.remove_process(&app, process),
            Effect::RecoveryFinished => self.recovery_finished = None,
        }
    }
}
