//! The message streams of agents and frameworks. Dropping a stream reports the disconnection to the state machine.

use super::SharedState;
use crate::agent_protocol::{MasterToAgent, RegisterAgent};
use crate::master::state::{Caller, MasterState, StreamId};
use crate::web::ApiError;
use firesteel_protocol::mesos::scheduler::{Event, Subscribe};
use std::{mem::DropGuard, sync::Arc};
use tokio::sync::mpsc::{self, Receiver, UnboundedReceiver};

/// The capacity of a framework's event queue. Further events are dropped, which is safe because offers expire and
/// status updates are resent.
const MAX_UNREAD_EVENTS: usize = 100_000;

/// The receiving end of a stream.
pub struct Stream<R> {
    pub id: StreamId,
    pub receiver: R,
    _disconnect_guard: Option<DisconnectGuard>,
}

type DisconnectGuard = DropGuard<(), Box<dyn FnOnce(()) + Send>>;

fn generate_stream_id() -> StreamId {
    StreamId(uuid::Uuid::new_v4().as_u128())
}

impl SharedState {
    pub fn register_agent(
        self: &Arc<Self>,
        request: RegisterAgent,
    ) -> Result<Stream<UnboundedReceiver<MasterToAgent>>, ApiError> {
        let id = generate_stream_id();
        let agent = request.registration.id.clone();
        let (sender, receiver) = mpsc::unbounded_channel();
        let mut runtime = self.lock();
        runtime.agent_streams.insert(id, sender);
        if let Err(error) = runtime.apply_event(|state| state.register_agent(request, id)) {
            runtime.agent_streams.remove(&id);
            return Err(error);
        }
        drop(runtime);
        let guard = self.create_disconnect_guard(move |state| state.handle_agent_disconnect(&agent, id));
        Ok(Stream { id, receiver, _disconnect_guard: Some(guard) })
    }

    /// Subscribes a framework. If the subscription is rejected, the stream's only event is the error.
    pub fn subscribe_framework(self: &Arc<Self>, caller: &Caller, subscribe: Subscribe) -> Stream<Receiver<Event>> {
        let id = generate_stream_id();
        let (sender, receiver) = mpsc::channel(MAX_UNREAD_EVENTS);
        let mut runtime = self.lock();
        runtime.framework_streams.insert(id, sender.clone());
        let proposal = runtime.state.propose_subscription(caller, subscribe, id);
        let guard = match proposal.and_then(|proposal| runtime.commit_proposal(proposal)) {
            Ok(framework) => {
                Some(self.create_disconnect_guard(move |state| state.handle_framework_disconnect(&framework, id)))
            }
            Err(ApiError(_, message)) => {
                runtime.framework_streams.remove(&id);
                let _ = sender.try_send(Event::error(message));
                None
            }
        };
        drop(runtime);
        Stream { id, receiver, _disconnect_guard: guard }
    }

    /// Returns a guard that applies `event` when it is dropped, unless the master is stopping.
    fn create_disconnect_guard(
        self: &Arc<Self>,
        event: impl FnOnce(&mut MasterState) + Send + 'static,
    ) -> DisconnectGuard {
        let shared = self.clone();
        DropGuard::new(
            (),
            Box::new(move |()| {
                let mut runtime = shared.lock();
                if !runtime.is_stopping {
                    runtime.apply_event(event);
                }
            }),
        )
    }
}
