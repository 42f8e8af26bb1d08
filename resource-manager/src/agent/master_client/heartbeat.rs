//! Sends heartbeats as the streaming body of one long-lived request, on a dedicated connection.
//!
//! A heartbeat needs no response, so neither a large report nor a download that saturates the network delays it.

use crate::agent::AgentState;
use crate::agent_protocol::PING_INTERVAL;
use bytes::Bytes;
use std::sync::Arc;
use tokio::time::sleep;

pub async fn send_heartbeats(agent: Arc<AgentState>) {
    loop {
        sleep(PING_INTERVAL).await;
        let heartbeats = futures_util::stream::unfold((), async |()| {
            sleep(PING_INTERVAL).await;
            Some((Ok(Bytes::from_static(b"\n")), ()))
        });
        let master = agent.master.lock().clone();
        // The request ends when the connection breaks or the master removes this agent. `MasterConnection` handles both
        // cases.
        let _ = master.post_stream("/api/agents/heartbeats", heartbeats).await;
    }
}
