//! Suspends the drivers that the master is about to restart elsewhere. This runs in the supervisor, because the agent
//! itself may be stopped or hung.

use crate::agent_protocol::ProcessId;
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use std::time::{Duration, Instant};

/// The master replaces a driver no sooner than 10 s after its agent's last report.
const LEASE_DURATION: Duration = Duration::from_secs(7);
/// A suspended process tree gets SIGSTOP again at this interval, in case it was forking or has received SIGCONT.
const SUSPEND_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Serialize, Deserialize)]
pub struct LeaseRenewal {
    /// The drivers that may run only while the lease lasts.
    pub drivers: BTreeSet<ProcessId>,
    /// Whether the master has just acknowledged this agent. Only a confirmed renewal resumes a driver in `drivers`.
    pub is_confirmed: bool,
}

#[derive(Default)]
pub struct DriverLease {
    drivers: BTreeSet<ProcessId>,
    suspended: BTreeSet<ProcessId>,
    deadline: Option<Instant>,
}

impl DriverLease {
    /// Applies `renewal` at time `now`. Returns the drivers to resume.
    pub fn renew(&mut self, now: Instant, renewal: LeaseRenewal) -> Vec<ProcessId> {
        let may_resume = |id: &ProcessId| renewal.is_confirmed || !renewal.drivers.contains(id);
        let resumed = self.suspended.extract_if(.., may_resume).collect();
        self.drivers = renewal.drivers;
        if self.suspended.is_empty() {
            self.deadline = (!self.drivers.is_empty()).then_some(now + LEASE_DURATION);
        }
        resumed
    }

    /// Returns when [`expire`](Self::expire) must be called next.
    pub fn get_deadline(&self) -> Option<Instant> {
        self.deadline
    }

    /// Returns the drivers to suspend.
    pub fn expire(&mut self, now: Instant) -> BTreeSet<ProcessId> {
        self.deadline = Some(now + SUSPEND_INTERVAL);
        self.suspended.clone_from(&self.drivers);
        self.drivers.clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_confirmed_renewal_resumes_suspended_driver() {
        let driver = ProcessId(1);
        let build_renewal = |is_confirmed| LeaseRenewal { drivers: [driver].into(), is_confirmed };
        let now = Instant::now();
        let mut lease = DriverLease::default();
        assert_eq!(lease.renew(now, build_renewal(false)), []);
        assert_eq!(lease.get_deadline(), Some(now + LEASE_DURATION));

        assert_eq!(lease.expire(now), [driver].into());
        assert_eq!(lease.renew(now, build_renewal(false)), []);
        assert_eq!(lease.get_deadline(), Some(now + SUSPEND_INTERVAL));
        assert_eq!(lease.renew(now, build_renewal(true)), [driver]);
        assert_eq!(lease.get_deadline(), Some(now + LEASE_DURATION));
    }
}
