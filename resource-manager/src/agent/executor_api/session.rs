//! The state of one executor's subscription to its agent.

use crate::agent_protocol::{ProcessInfo, ProcessKind, Registration};
use firesteel_protocol::Token;
use firesteel_protocol::mesos::AgentInfo;
use firesteel_protocol::mesos::executor::{Environment, Event, Subscribed};
use std::time::Duration;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

/// Mesos's default for the grace period after a SHUTDOWN event.
const SHUTDOWN_GRACE_PERIOD: Duration = Duration::from_secs(5);

/// The agent's side of the executor API, for one executor.
pub struct ExecutorSession {
    pub environment: Environment,
    subscribed_event: Subscribed,
    /// The events that arrived while the executor was not subscribed.
    pending_events: Vec<Event>,
    stream: Option<UnboundedSender<Event>>,
}

impl ExecutorSession {
    /// Returns `None` unless `process_info` describes an executor.
    pub fn for_process(registration: &Registration, process_info: &ProcessInfo) -> Option<Self> {
        let ProcessInfo { kind: ProcessKind::Executor(executor), framework: Some((framework, _)) } =
            process_info.clone()
        else {
            return None;
        };
        let environment = Environment {
            framework_id: framework.id.clone().expect("the master sets the framework id"),
            executor_id: executor.executor_id.clone(),
            agent_address: registration.endpoint.to_string(),
            token: Some(Token::random()),
        };
        let agent_info = AgentInfo {
            id: registration.id.clone(),
            hostname: registration.hostname.clone(),
            port: registration.endpoint.port(),
            resources: registration.resources.to_mesos(),
        };
        let subscribed_event = Subscribed { executor_info: *executor, framework_info: framework, agent_info };
        Some(Self { environment, subscribed_event, pending_events: Vec::new(), stream: None })
    }

    pub fn get_shutdown_grace_period(&self) -> Duration {
        self.subscribed_event
            .executor_info
            .shutdown_grace_period
            .as_ref()
            .map_or(SHUTDOWN_GRACE_PERIOD, |grace_period| grace_period.to_duration())
    }

    /// Returns the environment variables that Mesos executors expect.
    pub fn build_environment(&self) -> Vec<(String, String)> {
        let grace_period = format!("{}secs", self.get_shutdown_grace_period().as_secs_f64());
        let mut mesos_variables =
            vec![("MESOS_EXECUTOR_SHUTDOWN_GRACE_PERIOD", grace_period.as_str()), ("MESOS_CHECKPOINT", "0")];
        if self.subscribed_event.framework_info.checkpoint == Some(true) {
            mesos_variables.extend([
                ("MESOS_CHECKPOINT", "1"),
                ("MESOS_RECOVERY_TIMEOUT", "15mins"),
                ("MESOS_SUBSCRIPTION_BACKOFF_MAX", "2secs"),
            ]);
        }
        self.environment
            .to_variables()
            .into_iter()
            .chain(mesos_variables.into_iter().map(|(name, value)| (name.into(), value.into())))
            .collect()
    }

    pub fn is_subscribed(&self) -> bool {
        self.stream.is_some()
    }

    pub fn deliver_event(&mut self, event: Event) {
        match &self.stream {
            Some(stream) => self.pending_events.extend(stream.send(event).err().map(|unsent| unsent.0)),
            None => self.pending_events.push(event),
        }
    }

    pub fn subscribe(&mut self) -> UnboundedReceiver<Event> {
        let (stream, events) = unbounded_channel();
        self.stream = Some(stream);
        let pending_events = std::mem::take(&mut self.pending_events);
        self.deliver_event(Event::Subscribed { subscribed: Box::new(self.subscribed_event.clone()) });
        for event in pending_events {
            self.deliver_event(event);
        }
        events
    }
}
