//! Checks that an agent is reachable at its advertised address. The agent listens on one of its `--ports`, and sends a
//! nonce on each connection. It first connects to itself, and then another agent connects to it.

use crate::agent::AgentState;
use crate::agent_protocol::{AgentToMaster, ProbePort, ProbeTarget};
use firesteel_protocol::{AgentId, Network};
use std::{io, sync::Arc, time::Duration};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;

/// Long enough for TCP to retransmit a lost SYN.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// How long the port stays open for another agent.
const LISTEN_TIMEOUT: Duration = Duration::from_secs(5);

fn bind_probe_port(network: &Network) -> io::Result<(TcpListener, ProbeTarget)> {
    let (listener, address) = network.listen()?;
    listener.set_nonblocking(true)?;
    Ok((TcpListener::from_std(listener)?, ProbeTarget { address, nonce: uuid::Uuid::new_v4().as_u64_pair().1 }))
}

async fn send_nonce(listener: &TcpListener, nonce: u64) -> io::Result<()> {
    listener.accept().await?.0.write_u64(nonce).await
}

/// Connects to `target` and verifies its nonce, without sending any data.
async fn probe_target(target: ProbeTarget) -> Result<(), String> {
    let read_nonce = async { TcpStream::connect(target.address).await?.read_u64().await };
    match timeout(CONNECT_TIMEOUT, read_nonce).await {
        Ok(Ok(nonce)) if nonce == target.nonce => Ok(()),
        Ok(Ok(_)) => Err("another program listens at that address".into()),
        Ok(Err(error)) => Err(error.to_string()),
        Err(_) => Err(format!("no response within {} s", CONNECT_TIMEOUT.as_secs())),
    }
}

async fn probe_self(listener: &TcpListener, target: ProbeTarget) -> Result<(), String> {
    let serve = async { while send_nonce(listener, target.nonce).await.is_ok() {} };
    let result = tokio::select! {
        result = probe_target(target) => result,
        () = serve => Ok(()),
    };
    result.map_err(|cause| {
        format!("it cannot connect to its own address {} ({cause}); correct --advertise", target.address)
    })
}

/// Returns why this host cannot reach the address that `network` advertises. Fails if no port can be bound.
pub async fn find_address_error(network: &Network) -> io::Result<Option<String>> {
    let (listener, target) = bind_probe_port(network)?;
    Ok(probe_self(&listener, target).await.err())
}

/// Opens a port, probes it, reports the result, and keeps the port open for one more probe.
pub async fn open_probe_port(agent: Arc<AgentState>) {
    let Ok((listener, target)) = bind_probe_port(&agent.network) else {
        return agent.send_report(AgentToMaster::ProbePort(ProbePort::NoFreePort));
    };
    if let Err(error) = probe_self(&listener, target).await {
        return agent.send_report(AgentToMaster::ProbePort(ProbePort::Unreachable(error)));
    }
    agent.send_report(AgentToMaster::ProbePort(ProbePort::Open(target)));
    let _ = timeout(LISTEN_TIMEOUT, send_nonce(&listener, target.nonce)).await;
}

/// Probes the port that agent `peer` has opened, and reports the result.
pub async fn probe_peer(agent: Arc<AgentState>, peer: AgentId, target: ProbeTarget) {
    let error = probe_target(target).await.err().map(|cause| {
        let hostname = &agent.registration.hostname;
        format!(
            "host {hostname} cannot connect to {} ({cause}); correct --advertise, or open --ports in the firewall",
            target.address
        )
    });
    agent.send_report(AgentToMaster::ProbeResult(peer, error));
}
