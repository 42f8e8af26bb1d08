//! Sends progress reports to their listeners: the master and the terminal.

use super::DriverLoop;
use super::subscription::OutgoingMessage;
use crate::dag::EventLog;
use crate::progress::ProgressBars;
use firesteel_protocol::{activity::Activity, api};
use std::time::Instant;

/// Progress bars, with the stages that they show.
pub(super) struct TerminalListener {
    pub progress_bars: ProgressBars,
    unfinished: Activity,
}

impl DriverLoop {
    /// Enables the event log if there is a master or `progress_bars` to report to.
    pub(super) fn with_listeners(mut self, progress_bars: Option<ProgressBars>) -> Self {
        self.terminal =
            progress_bars.map(|progress_bars| TerminalListener { progress_bars, unfinished: Activity::default() });
        if self.terminal.is_some() || self.cluster.is_some() {
            self.scheduler.event_log = Some(EventLog::new(Instant::now(), api::now()));
        }
        self
    }

    pub(super) fn get_report_deadline(&self) -> Option<Instant> {
        self.scheduler.event_log.as_ref()?.report_deadline
    }

    pub(super) fn send_report(&mut self, now: Instant) {
        let Some(update) = self.scheduler.take_report(now) else { return };
        if let Some(TerminalListener { progress_bars, unfinished }) = &mut self.terminal {
            unfinished.merge(Activity { stages: update.stages.clone(), ..Activity::default() });
            *unfinished = unfinished.clone_unfinished();
            progress_bars.draw(None, unfinished);
        }
        if let Some(cluster) = &self.cluster {
            let _ = cluster.outbox.send(OutgoingMessage::Report(Box::new(update)));
        }
    }
}
