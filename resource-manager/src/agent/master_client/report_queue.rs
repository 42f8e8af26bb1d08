//! The reports that wait to be sent to the master.

use crate::agent_protocol::AgentToMaster;
use parking_lot::Mutex;
use std::collections::VecDeque;
use std::mem::discriminant;
use tokio::sync::Notify;

/// A queue of reports with many producers and one consumer.
#[derive(Default)]
pub struct ReportQueue {
    reports: Mutex<VecDeque<AgentToMaster>>,
    report_added: Notify,
}

impl ReportQueue {
    pub fn push(&self, report: AgentToMaster) {
        self.reports.lock().push_back(report);
        self.report_added.notify_one();
    }

    /// Queues a periodic `report` in place of any queued one of its kind, so that the queue does not grow while the
    /// master is down.
    pub fn replace(&self, report: AgentToMaster) {
        self.reports.lock().retain(|queued| discriminant(queued) != discriminant(&report));
        self.push(report);
    }

    /// Waits until the queue has a report.
    pub async fn wait_for_report(&self) {
        while self.reports.lock().is_empty() {
            self.report_added.notified().await;
        }
    }

    /// Removes and returns the oldest reports, at most `max_count` of them.
    pub fn take_batch(&self, max_count: usize) -> Vec<AgentToMaster> {
        let mut reports = self.reports.lock();
        let count = max_count.min(reports.len());
        reports.drain(..count).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::time::Duration;

    #[test]
    fn periodic_report_replaces_only_reports_of_its_own_kind() {
        let queue = ReportQueue::default();
        queue.push(AgentToMaster::ShuttingDown);
        for seconds in 1..=100 {
            queue.replace(AgentToMaster::RequestDrain(Some(Duration::from_secs(seconds))));
        }
        assert!(matches!(
            queue.take_batch(usize::MAX)[..],
            [AgentToMaster::ShuttingDown, AgentToMaster::RequestDrain(Some(timeout))] if timeout.as_secs() == 100
        ));
    }
}
