//! The recently ended apps, offers and tasks, and the counters of the metrics. A restart resets the counters.

use firesteel_protocol::{AgentId, AppId, Resources};
use std::collections::{BTreeMap, VecDeque};

/// How many ended apps, tasks, offers and frameworks are retained, for each of those kinds.
const MAX_HISTORY_ENTRIES: usize = 1000;

#[derive(Default)]
pub struct Counters {
    /// The number of ended apps, by the name of their final state. `offers` and `tasks` have the same form.
    pub apps: BTreeMap<String, u64>,
    pub offers: BTreeMap<String, u64>,
    pub tasks: BTreeMap<String, u64>,
    pub inverse_offer_count: u64,
}

/// The record of an inverse offer, which asked an app to return leases.
pub struct InverseOfferRecord {
    pub sequence_number: u64,
    pub app: AppId,
    pub agent: AgentId,
    pub resources: Resources,
    pub sent_at: f64,
}

/// A bounded queue of the most recent entries, oldest first.
pub struct BoundedHistory<T>(pub VecDeque<T>);

impl<T> Default for BoundedHistory<T> {
    fn default() -> Self {
        Self(VecDeque::new())
    }
}

impl<T> BoundedHistory<T> {
    /// Appends `entry`, and returns the oldest entry if that was evicted.
    pub fn push(&mut self, entry: T) -> Option<T> {
        self.0.push_back(entry);
        if self.0.len() > MAX_HISTORY_ENTRIES { self.0.pop_front() } else { None }
    }
}
