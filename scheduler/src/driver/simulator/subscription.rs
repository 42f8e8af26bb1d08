//! A model of the connection between a driver and the master. The driver subscribes without a submission.

use super::master_host::{Peer, RETRY_INTERVAL, get_tenant_token};
use super::{AppId, Connection, Simulation, SimulationEvent};
use crate::driver::Message;
use firesteel_protocol::FrameworkId;
use firesteel_protocol::mesos::scheduler::{Call, Event, Failure, Subscribe};
use firesteel_protocol::mesos::{FrameworkInfo, Label, Labels};
use firesteel_resource_manager::master::state::{HEARTBEAT_INTERVAL, StreamId};
use std::time::Duration;

impl Simulation {
    pub(super) fn is_driver_stream(&self, app: AppId, stream: StreamId) -> bool {
        self.apps.get(&app).is_some_and(|driver| driver.stream == Some(stream))
    }

    pub(super) fn subscribe(&mut self, app: AppId) {
        let Some(driver) = self.apps.get_mut(&app).filter(|driver| driver.stream.is_none()) else { return };
        let is_resubscription = driver.framework.is_some();
        let Some(state) = self.master.state.as_ref().filter(|state| !(is_resubscription && state.is_recovering()))
        else {
            return self.schedule_after(RETRY_INTERVAL, SimulationEvent::Subscribe(app));
        };
        let caller = state.authenticator.identify_caller(Some(&get_tenant_token(app))).expect("the tenant is stored");
        // If the master rejects the id, the next attempt subscribes as a new framework.
        let framework_info = FrameworkInfo {
            id: driver.framework.take().map(|(id, _)| id),
            name: app.to_string(),
            labels: Some(Labels { labels: vec![Label { key: FrameworkInfo::LEASES_LABEL.into(), value: None }] }),
            ..FrameworkInfo::default()
        };
        let subscribe = Subscribe { framework_info, suppressed_roles: Vec::new() };
        let stream = self.master.open_stream(Peer::Driver(app));
        let Some(id) = self.commit_proposal(|state| state.propose_subscription(&caller, subscribe, stream).ok()) else {
            self.master.streams.remove(&stream);
            return self.schedule_after(RETRY_INTERVAL, SimulationEvent::Subscribe(app));
        };
        let driver = self.apps.get_mut(&app).expect("the app was found above");
        driver.stream = Some(stream);
        driver.framework = Some((id, caller));
        self.send_to_driver(app, Message::MasterReconnected);
        self.schedule_after(HEARTBEAT_INTERVAL, SimulationEvent::MasterHeartbeat(stream));
    }

    pub(super) fn send_master_heartbeat(&mut self, stream: StreamId) {
        if self.master.streams.contains_key(&stream) {
            self.send_framework_event(stream, Event::Heartbeat);
            self.schedule_after(HEARTBEAT_INTERVAL, SimulationEvent::MasterHeartbeat(stream));
        }
    }

    pub(super) fn send_framework_event(&mut self, stream: StreamId, event: Event) {
        let Some(&Peer::Driver(app)) = self.master.streams.get(&stream) else { return };
        // An agent's loss is not duplicated, because after the agent's return it would mean a second loss.
        let may_repeat =
            matches!(&event, Event::Update { .. } | Event::Failure { failure: Failure { executor_id: Some(_), .. } });
        let send = if may_repeat { Self::send_with_duplicates } else { Self::send };
        send(self, Connection::FromMaster(app), SimulationEvent::FromMaster(app, stream, Box::new(event)));
    }

    pub(super) fn deliver_call(&mut self, app: AppId, stream: StreamId, call: Call) {
        if self.is_driver_stream(app, stream) {
            let (id, caller) = self.apps[&app].framework.clone().expect("a subscribed driver has a framework");
            let result = self.apply_master_event(|state| state.handle_scheduler_call(&caller, &id, Some(stream), call));
            result.expect("the master accepts a subscribed driver's calls");
        }
    }

    /// Breaks the stream of `app`, and loses the messages in transit. The driver detects that immediately, and the
    /// master either before or after the driver has resubscribed.
    pub(super) fn break_subscription(&mut self, app: AppId) {
        let Some(driver) = self.apps.get_mut(&app) else { return };
        let Some(stream) = driver.stream.take() else { return };
        let (framework, _) = driver.framework.clone().expect("a subscribed driver has a framework");
        self.send_to_driver(app, Message::MasterDisconnected);
        self.schedule_within(Duration::from_secs(1), SimulationEvent::Subscribe(app));
        self.schedule_within(Duration::from_secs(3), SimulationEvent::DriverStreamCloses(app, framework, stream));
    }

    /// Reports to the master that `stream` has closed, unless that stream has been replaced.
    pub(super) fn close_driver_stream(&mut self, app: AppId, framework: &FrameworkId, stream: StreamId) {
        if self.master.streams.remove(&stream).is_some() {
            // A driver has no failover timeout, so the master removes its framework and stops its executors.
            self.has_failure |= self.apps.contains_key(&app);
            self.apply_master_event(|state| state.handle_framework_disconnect(framework, stream));
        }
    }
}
