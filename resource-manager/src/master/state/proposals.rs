//! Changes that are stored before they are applied, so that a request that cannot be stored changes nothing.

use super::MasterState;
use super::records::Write;
use super::time::Timestamp;

/// A validated change that has not been applied. The caller commits its writes and passes it to
/// [`MasterState::apply_proposal`] before any other event. If the commit fails, the caller drops it.
#[must_use]
pub struct Proposal<R> {
    writes: Vec<Write>,
    on_commit: Box<dyn FnOnce(&mut MasterState) -> R + Send>,
}

impl<R: 'static> Proposal<R> {
    pub(super) fn new(writes: Vec<Write>, on_commit: impl FnOnce(&mut MasterState) -> R + Send + 'static) -> Self {
        Self { writes, on_commit: Box::new(on_commit) }
    }

    /// The writes to commit atomically. If there are none, no commit is needed.
    pub fn writes(&self) -> &[Write] {
        &self.writes
    }

    /// Returns a proposal that also runs `next_step` after the commit, with the reply of this one.
    pub fn and_then<T: 'static>(
        self,
        next_step: impl FnOnce(&mut MasterState, R) -> T + Send + 'static,
    ) -> Proposal<T> {
        let Self { writes, on_commit } = self;
        Proposal::new(writes, move |state| {
            let reply = on_commit(state);
            next_step(state, reply)
        })
    }
}

impl MasterState {
    /// Applies `proposal`, whose writes have committed, as an event at time `now`. Returns its reply.
    pub fn apply_proposal<R>(&mut self, now: Timestamp, proposal: Proposal<R>) -> R {
        self.apply(now, |state| {
            // The registry is writable again, so a failed commit is retried immediately.
            if !proposal.writes.is_empty() && state.pending_writes.error.is_some() {
                state.expedite_commit();
            }
            (proposal.on_commit)(state)
        })
    }
}
