//! A framework's client for the Mesos scheduler API.

use crate::mesos::FrameworkInfo;
use crate::mesos::scheduler::{Call, Envelope, Event, PATH, Subscribe, Subscribed};
use crate::{Client, ClientError, EventStream, FrameworkId};

/// The client through which a subscribed framework sends calls to the master.
#[derive(Clone)]
pub struct SchedulerClient {
    client: Client,
    framework_id: FrameworkId,
    stream_id: Option<String>,
}

impl SchedulerClient {
    /// Subscribes a framework, or resubscribes it if `framework_info` has an id. Returns the client and the events that
    /// follow SUBSCRIBED.
    pub async fn subscribe(
        client: &Client,
        framework_info: FrameworkInfo,
    ) -> Result<(Self, EventStream<Event>), ClientError> {
        let framework_id = framework_info.id.clone();
        let call = Call::Subscribe { subscribe: Box::new(Subscribe { framework_info, suppressed_roles: Vec::new() }) };
        let mut events = client.subscribe(PATH, &Envelope { call, framework_id }).await?;
        match events.next().await? {
            Some(Event::Subscribed { subscribed: Subscribed { framework_id, .. } }) => {
                Ok((Self { client: client.clone(), framework_id, stream_id: events.get_stream_id() }, events))
            }
            Some(Event::Error { error }) => {
                Err(ClientError::ErrorResponse(reqwest::StatusCode::FORBIDDEN, error.message))
            }
            _ => Err(ClientError::ConnectionLost(
                client.url().into(),
                "the master did not respond to SUBSCRIBE with SUBSCRIBED".into(),
            )),
        }
    }

    /// The id that the master has assigned to the framework.
    pub fn id(&self) -> &FrameworkId {
        &self.framework_id
    }

    /// Sends `call`. Its result arrives as an event.
    pub async fn send_call(&self, call: Call) -> Result<(), ClientError> {
        let envelope = Envelope { call, framework_id: Some(self.framework_id.clone()) };
        self.client.post_call(PATH, self.stream_id.as_deref(), &envelope).await
    }
}
