//! The state machine's effects, and the queue in which each waits for the writes that it depends on.
//!
//! While commits fail, the held effects of an app are bounded. A rescinded offer is removed, a repeated message is held
//! once, and beyond [`MAX_HELD_EFFECTS`] the app's calls are rejected and its best-effort events are dropped.

use crate::agent_protocol::{MasterToAgent, ProcessId};
use firesteel_protocol::mesos::scheduler::{Event, InverseOffer};
use firesteel_protocol::{AppId, FrameworkId, OfferId};
use std::collections::BTreeSet;

pub const MAX_HELD_EFFECTS: usize = 1000;

/// Identifies the stream on which an agent or a framework receives messages. The caller chooses it, and never reuses
/// it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Debug)]
pub struct StreamId(pub u128);

/// An action that the caller of the state machine must perform.
#[derive(Debug)]
pub enum Effect {
    SendToAgent(StreamId, MasterToAgent),
    SendToFramework(StreamId, Event),
    /// End the stream after the messages that were sent on it.
    CloseStream(StreamId),
    /// Wake the requests that wait for a change of the app.
    AppCommitted(AppId),
    /// The app is no longer listed. Delete its logs and its history.
    AppRemoved(AppId),
    /// Mark the unfinished jobs of the framework as ended in its app's history.
    FrameworkRemoved(AppId, FrameworkId),
    DeleteProcessLogs(AppId, ProcessId),
    /// Every agent has reregistered or timed out, so frameworks may resubscribe.
    RecoveryFinished,
}

impl Effect {
    /// Whether `self` adds nothing to the held effect `earlier`.
    fn is_repetition_of(&self, earlier: &Self) -> bool {
        use MasterToAgent::StopProcess;
        match (self, earlier) {
            (
                Self::SendToAgent(_, StopProcess(id, grace)),
                Self::SendToAgent(_, StopProcess(earlier_id, earlier_grace)),
            ) => id == earlier_id && grace == earlier_grace,
            (Self::SendToFramework(stream, event), Self::SendToFramework(earlier_stream, earlier_event))
                if stream == earlier_stream =>
            {
                match (event, earlier_event) {
                    (Event::Update { .. }, _) => event == earlier_event,
                    (Event::InverseOffers { inverse_offers }, Event::InverseOffers { inverse_offers: earlier }) => {
                        let ids = inverse_offers.inverse_offers.iter().map(|offer| &offer.id);
                        ids.eq(earlier.inverse_offers.iter().map(|offer| &offer.id))
                    }
                    _ => false,
                }
            }
            _ => false,
        }
    }

    fn get_stream(&self) -> Option<StreamId> {
        match self {
            Self::SendToAgent(stream, _) | Self::SendToFramework(stream, _) | Self::CloseStream(stream) => {
                Some(*stream)
            }
            _ => None,
        }
    }
}

/// The writes that must have committed before an effect is released.
#[derive(PartialEq)]
pub enum Dependency {
    None,
    App(AppId),
    AllApps,
}

impl Dependency {
    fn is_satisfied(&self, uncommitted_apps: &BTreeSet<AppId>) -> bool {
        match self {
            Self::None => true,
            Self::App(app) => !uncommitted_apps.contains(app),
            Self::AllApps => uncommitted_apps.is_empty(),
        }
    }
}

/// Effects with the same [`Dependency`] are released in order.
#[derive(Default)]
pub struct Outbox {
    /// The effects that were pushed since the last call of [`Self::take_ready`].
    pushed: Vec<(Dependency, Effect)>,
    /// The earlier effects, whose commit has failed.
    held: Vec<(Dependency, Effect)>,
}

impl Outbox {
    pub fn push(&mut self, dependency: Dependency, effect: Effect) {
        self.pushed.push((dependency, effect));
    }

    /// Removes and returns the effects that depend on none of `uncommitted_apps`.
    pub fn take_ready(&mut self, uncommitted_apps: &BTreeSet<AppId>) -> Vec<Effect> {
        let released = self.held.extract_if(.., |(dependency, _)| dependency.is_satisfied(uncommitted_apps));
        let mut ready = Vec::from_iter(released.map(|(_, effect)| effect));
        for (dependency, effect) in std::mem::take(&mut self.pushed) {
            if dependency.is_satisfied(uncommitted_apps) {
                ready.push(effect);
            } else {
                self.hold_effect(dependency, effect);
            }
        }
        ready
    }

    fn hold_effect(&mut self, dependency: Dependency, effect: Effect) {
        let is_dropped = match &effect {
            Effect::SendToFramework(_, Event::Rescind { rescind }) => self.discard_offer(&rescind.offer_id),
            Effect::SendToFramework(stream, Event::RescindInverseOffer { rescind_inverse_offer }) => {
                self.discard_inverse_offers(*stream, |offer| offer.id == rescind_inverse_offer.inverse_offer_id)
            }
            // As in Mesos, the delivery of these events is not guaranteed.
            Effect::SendToFramework(_, Event::Message { .. } | Event::Failure { .. }) => self.is_full(&dependency),
            _ => self.held.iter().any(|(_, earlier)| effect.is_repetition_of(earlier)),
        };
        if !is_dropped {
            self.held.push((dependency, effect));
        }
    }

    /// Whether [`MAX_HELD_EFFECTS`] effects wait for `dependency`.
    pub fn is_full(&self, dependency: &Dependency) -> bool {
        self.held.iter().filter(|(held_dependency, _)| held_dependency == dependency).count() >= MAX_HELD_EFFECTS
    }

    /// Removes the offer `id` from the held events. Returns whether it was held.
    fn discard_offer(&mut self, id: &OfferId) -> bool {
        let mut was_held = false;
        self.held.retain_mut(|(_, effect)| {
            let Effect::SendToFramework(_, Event::Offers { offers }) = effect else { return true };
            was_held |= offers.offers.extract_if(.., |offer| offer.id == *id).count() > 0;
            !offers.offers.is_empty()
        });
        was_held
    }

    /// Removes the held inverse offers for `stream` that match `predicate`. Returns whether there were any.
    pub fn discard_inverse_offers(&mut self, stream: StreamId, predicate: impl Fn(&InverseOffer) -> bool) -> bool {
        let discarded = self.held.extract_if(.., |(_, effect)| match effect {
            Effect::SendToFramework(held_stream, Event::InverseOffers { inverse_offers }) => {
                *held_stream == stream && inverse_offers.inverse_offers.iter().all(&predicate)
            }
            _ => false,
        });
        discarded.count() > 0
    }

    /// Drops the messages that wait for `stream`, and closes it.
    pub fn abort_stream(&mut self, stream: StreamId) {
        for queue in [&mut self.held, &mut self.pushed] {
            queue.retain(|(_, effect)| effect.get_stream() != Some(stream));
        }
        self.push(Dependency::None, Effect::CloseStream(stream));
    }
}
