//! Tracks the drivers that the master would restart elsewhere if it lost this agent. The supervisor suspends them
//! unless the agent keeps renewing their lease, so that a driver never runs concurrently with its retry.

use crate::agent::AgentState;
use crate::agent::supervisor::LeaseRenewal;
use crate::agent_protocol::ProcessId;
use std::io;
use std::time::{Duration, Instant};
use tokio::{net::TcpStream, time::timeout};

/// A slower response does not renew the lease, because the agent may have been suspended while it waited.
const MAX_ROUND_TRIP: Duration = Duration::from_secs(2);

impl AgentState {
    pub fn set_replaceable(&self, id: ProcessId, is_replaceable: bool) {
        if is_replaceable {
            self.replaceable_drivers.lock().insert(id);
        } else {
            self.replaceable_drivers.lock().remove(&id);
        }
        self.send_renewal(false);
    }

    /// Renews the lease after the master has acknowledged a request that was sent at `sent_at`.
    pub fn confirm_driver_lease(&self, sent_at: Instant) {
        if !self.replaceable_drivers.lock().is_empty() && sent_at.elapsed() < MAX_ROUND_TRIP {
            self.send_renewal(true);
        }
    }

    /// Extends the lease if the master's host refuses connections to its port: a stopped master replaces no driver.
    pub async fn extend_driver_lease_if_master_is_down(&self) {
        if self.replaceable_drivers.lock().is_empty() {
            return;
        }
        let url = &self.registration.master_url;
        let address = url.split_once("://").map_or(url.as_str(), |(_, address)| address);
        if let Ok(Err(error)) = timeout(MAX_ROUND_TRIP, TcpStream::connect(address)).await
            && error.kind() == io::ErrorKind::ConnectionRefused
        {
            self.send_renewal(false);
        }
    }

    fn send_renewal(&self, is_confirmed: bool) {
        let mut drivers = self.replaceable_drivers.lock();
        drivers.retain(|id| self.processes.lock().contains_key(id));
        if let Some(supervisor) = &*self.supervisor.lock() {
            supervisor.renew_lease(LeaseRenewal { drivers: drivers.clone(), is_confirmed });
        }
    }
}
