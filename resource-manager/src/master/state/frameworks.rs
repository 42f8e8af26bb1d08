//! Frameworks: their subscriptions, and the calls of the scheduler API.

use super::MasterState;
use super::authentication::Caller;
use super::outbox::{Dependency, Effect, Outbox, StreamId};
use super::proposals::Proposal;
use super::records::{Table, Write};
use super::roles::parse_roles;
use super::tasks::Task;
use super::time::convert_seconds;
use crate::agent_protocol::{MasterToAgent, ProcessId};
use crate::allocator::{ClientId, FrameworkDemand};
use crate::web::ApiError;
use firesteel_protocol::mesos::scheduler::{Call, Event, MasterInfo, Roles, Subscribe, Subscribed};
use firesteel_protocol::mesos::{API_VERSION, FrameworkInfo, TaskState, executor};
use firesteel_protocol::{AgentId, AppId, ExecutorId, FrameworkId, Resources, TaskId};
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

/// This is shorter than Mesos's 15 s, because some clients time out after 10 s without an event.
pub const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(5);
/// How long a framework has to resubscribe after a master restart, unless its `failover_timeout` is longer.
const FRAMEWORK_FAILOVER_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Framework {
    pub app: AppId,
    pub tenant: String,
    /// The allocator client of each role. All are suppressed while the framework is disconnected.
    pub clients: BTreeMap<String, ClientId>,
    /// `info.id` is always set.
    pub info: FrameworkInfo,
    pub tasks: BTreeMap<TaskId, Task>,
    pub executors: BTreeMap<(AgentId, ExecutorId), ProcessId>,
    /// The earliest time at which an unacknowledged status update may be due for resending.
    pub resend_at: Option<Instant>,
    connection: Connection,
}

enum Connection {
    Open(StreamId),
    Closed { remove_at: Instant },
}

impl Framework {
    fn new(app: AppId, tenant: String, info: FrameworkInfo, connection: Connection) -> Self {
        Self {
            app,
            tenant,
            info,
            connection,
            clients: BTreeMap::new(),
            tasks: BTreeMap::new(),
            executors: BTreeMap::new(),
            resend_at: None,
        }
    }

    /// Queues `event`, if the framework is connected. It is sent once the changes to its app have committed.
    pub fn send(&self, outbox: &mut Outbox, event: Event) {
        if let Some(stream) = self.stream_id() {
            outbox.push(Dependency::App(self.app.clone()), Effect::SendToFramework(stream, event));
        }
    }

    /// Ends the framework's stream after its queued events.
    fn close_stream(&self, outbox: &mut Outbox) {
        if let Some(stream) = self.stream_id() {
            outbox.push(Dependency::App(self.app.clone()), Effect::CloseStream(stream));
        }
    }

    pub fn stream_id(&self) -> Option<StreamId> {
        if let Connection::Open(stream) = self.connection { Some(stream) } else { None }
    }

    /// Returns `state`, or TASK_LOST if the framework lacks the PARTITION_AWARE capability and so knows only that
    /// state.
    pub fn to_supported_state(&self, state: TaskState) -> TaskState {
        if self.info.has_capability("PARTITION_AWARE") { state } else { TaskState::Lost }
    }
}

/// Whether `id` satisfies Mesos's rule for the ids that frameworks choose.
pub fn is_valid_id(id: &str) -> bool {
    let is_forbidden = |character: char| character.is_control() || character == '/' || character == '\\';
    (1..=255).contains(&id.len()) && id != "." && id != ".." && !id.contains(is_forbidden)
}

fn extract_role_names(roles: Option<Roles>) -> Vec<String> {
    roles.map_or(Vec::new(), |role_list| role_list.roles)
}

impl MasterState {
    /// Proposes to subscribe a framework, whose events go to `stream`. The proposal has a write only if the framework
    /// needs an app of its own. The caller sends the message of an error as the stream's only event.
    pub fn propose_subscription(
        &mut self,
        caller: &Caller,
        Subscribe { framework_info: mut info, suppressed_roles }: Subscribe,
        stream: StreamId,
    ) -> Result<Proposal<FrameworkId>, ApiError> {
        let id = info.id.get_or_insert_with(|| FrameworkId(self.random.generate_id("framework"))).clone();
        if !is_valid_id(&id.0) {
            return Err(ApiError::bad_request(format!("{:?} is not a valid framework id", id.0)));
        }
        if self.ended_frameworks.0.iter().any(|ended| ended.id == info.id) {
            return Err(ApiError::forbidden(format!("framework {id} has been removed; subscribe without an id")));
        }
        let roles = parse_roles(&info, &suppressed_roles).map_err(ApiError::bad_request)?;
        let (app_id, new_app) = match (self.frameworks.get(&id), &caller.app) {
            (Some(existing), _) if caller.can_act_for(&existing.tenant) => (existing.app.clone(), None),
            (Some(_), _) => return Err(ApiError::forbidden(format!("framework {id} belongs to another tenant"))),
            (None, Some(app)) if self.apps.get(app).is_some_and(|app| !app.state.has_ended()) => (app.clone(), None),
            (None, _) => {
                let (app_id, mut app) = self.create_app(&info.name, &caller.tenant)?;
                app.frameworks.push(info.clone());
                (app_id, Some(app))
            }
        };
        let writes = new_app.iter().map(|app| Write::new(Table::Apps, &app_id.0, Some(app))).collect();
        let framework = Framework::new(app_id, caller.tenant.clone(), info, Connection::Open(stream));
        Ok(Proposal::new(writes, move |state| {
            if let Some(app) = new_app {
                state.add_stored_app(framework.app.clone(), app);
            }
            state.connect_framework(&id, framework);
            state.set_roles(&id, &roles, &suppressed_roles);
            state.record_framework(&id);
            id
        }))
    }

    /// Adds `framework`, and sends it SUBSCRIBED. If `id` is in use, the existing framework takes over the `info` and
    /// the `connection` of `framework`.
    fn connect_framework(&mut self, id: &FrameworkId, mut framework: Framework) {
        let holds_leases = framework.info.holds_leases();
        if let Some(existing) = self.frameworks.get(id) {
            existing.send(&mut self.outbox, Event::error("another scheduler has taken this framework over"));
            existing.close_stream(&mut self.outbox);
            self.stop_offering(id);
            self.update_role_demands(id, &[], |demand| *demand = FrameworkDemand::new(holds_leases));
            let existing = self.frameworks.remove(id).expect("the framework was just found");
            framework = Framework { info: framework.info, connection: framework.connection, ..existing };
        }
        if holds_leases {
            self.shrink_driver(&framework.app);
        }
        let subscribed = Subscribed {
            framework_id: id.clone(),
            heartbeat_interval_seconds: HEARTBEAT_INTERVAL.as_secs_f64(),
            master_info: self.build_master_info(),
        };
        framework.send(&mut self.outbox, Event::Subscribed { subscribed });
        framework.send(&mut self.outbox, Event::Heartbeat);
        framework.resend_updates(&mut self.outbox, self.now, true);
        self.frameworks.insert(id.clone(), framework);
    }

    /// Schedules app `id` to be stored after a change to its frameworks, or to the agents that they use.
    ///
    /// A master that restarts without that change kills the tasks that it does not know, and recovers tasks from agents
    /// that it had reported as lost. A framework that holds leases tolerates both through lineage, so its messages need
    /// not wait for the commit.
    pub(super) fn save_framework_state(&mut self, id: &AppId) {
        if self.apps[id].frameworks.iter().all(FrameworkInfo::holds_leases) {
            self.persist_deferred(id);
        } else {
            self.persist_now(id);
        }
    }

    /// Restores a stored framework as disconnected, until its scheduler resubscribes or the failover timeout expires.
    pub(super) fn restore_framework(&mut self, app: &AppId, info: FrameworkInfo) {
        let id = info.id.clone().expect("the master fills in the id");
        let roles = parse_roles(&info, &[]).unwrap_or_default();
        let failover_timeout =
            convert_seconds(info.failover_timeout).unwrap_or_default().max(FRAMEWORK_FAILOVER_TIMEOUT);
        let connection = Connection::Closed { remove_at: self.now + failover_timeout };
        self.frameworks
            .insert(id.clone(), Framework::new(app.clone(), self.apps[app].tenant.clone(), info, connection));
        self.set_roles(&id, &roles, &roles);
    }

    /// Copies the `FrameworkInfo` of framework `id` into its app's record, which is where it is stored.
    fn record_framework(&mut self, id: &FrameworkId) {
        let app = self.frameworks[id].app.clone();
        let info = self.frameworks[id].info.clone();
        let stored_infos = &mut self.get_app_mut(&app).frameworks;
        if !stored_infos.contains(&info) {
            stored_infos.retain(|old| old.id != info.id);
            stored_infos.push(info);
            self.save_framework_state(&app);
            self.update_replaceability(&app);
        }
        self.extend_driver_deadline(&app);
    }

    fn update_framework(
        &mut self,
        id: &FrameworkId,
        Subscribe { framework_info: info, suppressed_roles }: Subscribe,
    ) -> Result<(), String> {
        let roles = parse_roles(&info, &suppressed_roles)?;
        let framework = self.frameworks.get_mut(id).expect("a calling framework is subscribed");
        let get_immutable_fields = |info: &FrameworkInfo| {
            (
                info.id.clone(),
                info.user.clone(),
                info.checkpoint == Some(true),
                info.principal.clone(),
                info.holds_leases(),
            )
        };
        if get_immutable_fields(&info) != get_immutable_fields(&framework.info) {
            return Err("a framework's id, user, checkpoint, principal and leases label cannot change".into());
        }
        framework.info = info;
        self.set_roles(id, &roles, &suppressed_roles);
        self.record_framework(id);
        Ok(())
    }

    fn build_master_info(&self) -> MasterInfo {
        let address = self.config.address;
        let ip = address.ip();
        let port = address.port();
        // Mesos encodes an IPv4 address as its octets read in native byte order.
        MasterInfo {
            id: address.to_string(),
            ip: if let std::net::IpAddr::V4(ip) = ip { u32::from_ne_bytes(ip.octets()) } else { 0 },
            port,
            hostname: ip.to_string(),
            version: API_VERSION.into(),
        }
    }

    /// Handles any call except SUBSCRIBE. An error in an offer or a task is reported on the event stream, not returned.
    pub fn handle_scheduler_call(
        &mut self,
        caller: &Caller,
        id: &FrameworkId,
        stream: Option<StreamId>,
        call: Call,
    ) -> Result<(), ApiError> {
        let framework = self.frameworks.get(id).filter(|framework| caller.can_act_for(&framework.tenant));
        let framework =
            framework.ok_or_else(|| ApiError::bad_request(format!("there is no framework {id}; subscribe first")))?;
        match framework.stream_id() {
            None => return Err(ApiError::forbidden(format!("framework {id} is disconnected; subscribe again"))),
            current if current != stream => {
                return Err(ApiError::bad_request(
                    "send the Mesos-Stream-Id header from the response to the latest SUBSCRIBE",
                ));
            }
            _ => {}
        }
        let app = framework.app.clone();
        self.extend_driver_deadline(&app);
        if !matches!(call, Call::Teardown) {
            self.require_outbox_capacity(&app)?;
        }
        let framework = &self.frameworks[id];
        match call {
            Call::Accept { accept } => self.accept_offers(id, accept),
            Call::Decline { decline } => self.decline_offers(id, &decline),
            Call::Suppress { suppress } => {
                self.update_role_demands(id, &extract_role_names(suppress), |framework_demand| {
                    framework_demand.is_suppressed = true
                })
            }
            Call::Revive { revive } => {
                self.update_role_demands(id, &extract_role_names(revive), FrameworkDemand::revive_offers)
            }
            Call::UpdateFramework { update_framework } => {
                self.update_framework(id, *update_framework).map_err(ApiError::bad_request)?
            }
            Call::Request { request } => {
                let parsed = request
                    .requests
                    .into_iter()
                    .map(|entry| Ok((entry.agent_id, Resources::from_mesos(&entry.resources)?)));
                let demand: Vec<_> = parsed.collect::<Result<_, String>>().map_err(ApiError::bad_request)?;
                self.update_role_demands(id, &[], |framework_demand| framework_demand.set_requests(demand.clone()));
            }
            Call::Kill { kill } => self.kill_task(id, kill),
            Call::Acknowledge { acknowledge } if acknowledge.uuid.0.len() != 16 => {
                return Err(ApiError::bad_request("the uuid must be the 16 bytes that came with the update"));
            }
            Call::Acknowledge { acknowledge } => self.acknowledge_update(id, &acknowledge),
            Call::Reconcile { reconcile } => self.reconcile_tasks(id, reconcile.tasks),
            Call::Message { message } => {
                if let Some(&process) = framework.executors.get(&(message.agent_id, message.executor_id)) {
                    let message = executor::Message { data: message.data };
                    self.send_to_process_agent(
                        process,
                        MasterToAgent::DeliverEvent(process, executor::Event::Message { message }),
                    );
                }
            }
            Call::Shutdown { shutdown } => {
                if let Some(&process) = framework.executors.get(&(shutdown.agent_id, shutdown.executor_id)) {
                    self.send_to_process_agent(process, MasterToAgent::StopProcess(process, None));
                }
            }
            Call::Teardown => self.end_framework(id, None),
            // Only the return of the lease counts as a response to an inverse offer.
            Call::AcceptInverseOffers { .. } | Call::DeclineInverseOffers { .. } => {}
            Call::Subscribe { .. } => unreachable!("the caller passes SUBSCRIBE to `propose_subscription`"),
        }
        Ok(())
    }

    /// Handles the closing of `stream`. Unless a newer stream has replaced it, framework `id` has its
    /// `failover_timeout` to resubscribe.
    pub fn handle_framework_disconnect(&mut self, id: &FrameworkId, stream: StreamId) {
        self.outbox.abort_stream(stream);
        let Some(framework) = self.frameworks.get_mut(id).filter(|framework| framework.stream_id() == Some(stream))
        else {
            return;
        };
        let failover_timeout = convert_seconds(framework.info.failover_timeout).unwrap_or_default();
        framework.connection = Connection::Closed { remove_at: self.now + failover_timeout };
        self.stop_offering(id);
    }

    /// Removes the frameworks whose failover timeout has expired, and resends due status updates. Returns the next
    /// deadline.
    pub(super) fn check_framework_timeouts(&mut self) -> Option<Instant> {
        let mut expired = Vec::new();
        let mut deadlines = Vec::new();
        for (id, framework) in &mut self.frameworks {
            match framework.connection {
                Connection::Closed { remove_at } if remove_at <= self.now => expired.push(id.clone()),
                Connection::Closed { remove_at } => deadlines.push(remove_at),
                Connection::Open(_) => {
                    if framework.resend_at.is_some_and(|due| due <= self.now) {
                        framework.resend_updates(&mut self.outbox, self.now, false);
                    }
                    deadlines.extend(framework.resend_at);
                }
            }
        }
        for id in expired {
            self.end_framework(&id, Some("its scheduler disconnected without TEARDOWN".into()));
        }
        deadlines.into_iter().min()
    }

    /// Removes framework `id`, and also ends its app if that has no submitted program.
    fn end_framework(&mut self, id: &FrameworkId, failure: Option<String>) {
        let app = self.remove_framework(id, None);
        if self.apps[&app].program.is_none() {
            self.end_app(&app, failure.is_none().then_some(0), failure);
        }
    }

    /// Removes framework `id`, sends it `error` if there is one, and stops its processes. Their resources are released
    /// as they exit. Returns the framework's app.
    pub(super) fn remove_framework(&mut self, id: &FrameworkId, error: Option<&str>) -> AppId {
        self.stop_offering(id);
        self.set_roles(id, &[], &[]);
        let framework = self.frameworks.remove(id).expect("the caller checked that the framework exists");
        if let Some(error) = error {
            framework.send(&mut self.outbox, Event::error(error));
        }
        framework.close_stream(&mut self.outbox);
        for (task_id, task) in framework.tasks.iter().filter(|(_, task)| !task.state.is_terminal()) {
            self.processes
                .get_mut(&task.process)
                .expect("a live task has a process")
                .allocations
                .push(task.allocation.clone());
            // A lease has no end of its own, so the removal of its framework counts as normal completion.
            let state = if framework.info.holds_leases() { TaskState::Finished } else { TaskState::Killed };
            *self.counters.tasks.entry(state.to_string()).or_default() += 1;
            self.ended_tasks.push(task.to_final_record(task_id, state, self.unix_seconds));
        }
        for process in self.find_processes(|process| process.holder.get_framework_id() == Some(id)) {
            self.send_to_process_agent(process, MasterToAgent::StopProcess(process, None));
        }
        self.save_framework_state(&framework.app);
        self.get_app_mut(&framework.app).frameworks.retain(|info| info.id.as_ref() != Some(id));
        self.update_replaceability(&framework.app);
        self.outbox
            .push(Dependency::App(framework.app.clone()), Effect::FrameworkRemoved(framework.app.clone(), id.clone()));
        self.ended_frameworks.push(framework.info);
        framework.app
    }

    fn stop_offering(&mut self, id: &FrameworkId) {
        self.withdraw_offers(|offer| offer.owner.get_framework_id() == Some(id));
        self.update_role_demands(id, &[], |framework_demand| framework_demand.is_suppressed = true);
    }
}
