//! The injected faults, other than delayed and duplicated messages.

use super::{Simulation, SimulationEvent};
use crate::driver::Message;
use crate::jobs::JobSelector;
use firesteel_executor::messages::{BlockKey, CleanupTarget, RddId};
use std::time::Duration;

impl Simulation {
    pub(super) fn inject_fault(&mut self) {
        let app = *self.random.choice(self.apps.keys()).expect("a crashed driver is replaced");
        let executor = self.random.choice(self.list_started_executors());
        let process = executor.and_then(|id| self.processes.get_mut(&id).map(|process| (id, process)));
        let agent = self.random.choice(self.agents.keys()).copied();
        let kind = self.random.u8(..21);
        self.has_failure |= matches!(kind, 0..=4 | 6 | 8);
        match (kind, process) {
            (0 | 1, Some((id, _))) => self.kill_process(id),
            (2 | 3, Some((id, process))) => {
                process.frozen.get_or_insert_default();
                // For a while, or for ever.
                if self.random.bool() {
                    self.schedule_within(Duration::from_secs(10), SimulationEvent::ResumeProcess(id));
                }
            }
            // Lost messages: a connection breaks, and the driver sees that before the executor does.
            (4, Some((id, _))) => self.deliver_disconnection(id),
            (5 | 14, Some((_, process))) => {
                process.blocks.retain(|key, _| matches!(key, BlockKey::MapOutput(..)) || self.random.bool())
            }
            (6, Some((_, process))) => {
                process.blocks.retain(|key, _| matches!(key, BlockKey::Cached(..)) || self.random.bool())
            }
            (15, Some((_, process))) => process.straggles_next = true,
            (18, Some((_, process))) => process.straggles_before_next_report = true,
            (7, Some((_, process))) => process.panics_next = true,
            (8, _) if let Some(agent) = agent => self.lose_agent(agent),
            (9 | 19, _) => self.crash_master(),
            (20, _) => {
                let duration = Duration::from_millis(self.random.u64(..3000));
                self.fill_disk(duration);
            }
            (10, _) if self.random.bool() => {
                self.apps.get_mut(&app).expect("the app was selected above").may_be_cancelled = true;
                self.send_to_driver(app, Message::CancelJobs(JobSelector::All));
            }
            (10, _) => self.crash_driver(app),
            (11, _) => {
                let unpersisted = RddId(self.random.u64(..8));
                self.apps.get_mut(&app).expect("the app was selected above").unpersisted.insert(unpersisted);
                self.send_to_driver(app, Message::Release(CleanupTarget::Rdd(unpersisted)));
            }
            (16 | 17, _) if let Some(agent) = agent => {
                let timeout = Duration::from_secs(if self.random.bool() { 2 } else { 100 });
                self.drain_agent(agent, timeout);
            }
            _ => self.break_subscription(app),
        }
    }

    fn crash_driver(&mut self, app: usize) {
        let next = self.apps.keys().max().expect("it is one of them") + 1;
        self.break_subscription(app);
        let seed = self.apps.remove(&app).expect("the app was selected above").seed;
        let executor_ids = Vec::from_iter(self.processes.keys().filter(|(app_id, _)| *app_id == app).copied());
        executor_ids
            .into_iter()
            .for_each(|id| self.schedule_within(Duration::from_millis(500), SimulationEvent::Kill(id)));
        self.start_app(next, seed);
    }
}
