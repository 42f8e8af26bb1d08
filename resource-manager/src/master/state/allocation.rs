//! The allocation cycle that follows each event. It handles expired timers, and executes the allocator's decisions.

use super::MasterState;
use super::agents::Process;
use super::history::InverseOfferRecord;
use crate::agent_protocol::MasterToAgent;
use crate::allocator::{AllocationOwner, Decision};
use firesteel_protocol::mesos::AllocationInfo;
use firesteel_protocol::mesos::scheduler::{
    self, Event, InverseOffer, InverseOffers, Offers, RescindInverseOffer, TimeInfo, Unavailability,
};
use firesteel_protocol::{FrameworkId, OfferId, Resources, api};
use std::collections::BTreeMap;
use std::time::Duration;

impl MasterState {
    pub(super) fn run_allocation_cycle(&mut self) {
        let deadlines = [
            self.check_framework_timeouts(),
            self.check_agent_heartbeats(),
            self.check_driver_timeouts(),
            self.check_reregistration_timeout(),
            self.check_drain_progress(),
        ];
        let mut decisions = Vec::new();
        let mut offers = BTreeMap::<FrameworkId, Vec<_>>::new();
        self.allocator.allocate(self.now, &mut decisions);
        for decision in decisions {
            match decision {
                Decision::StartDriver(allocation) => self.start_driver(allocation),
                Decision::Offer(id) => {
                    let offer = self.build_mesos_offer(id);
                    offers.entry(offer.framework_id.clone()).or_default().push(offer);
                }
                Decision::RescindOffer(id, offer) => self.send_rescind(id, &offer, api::OfferState::Expired),
                Decision::InverseOffer(id, holder, resources, timeout) => {
                    self.revoke_leases(id, &holder, resources, timeout)
                }
                Decision::RescindInverseOffer(inverse_offer_id, holder) => {
                    self.send_to_framework(
                        &holder,
                        Event::RescindInverseOffer { rescind_inverse_offer: RescindInverseOffer { inverse_offer_id } },
                    );
                }
                Decision::InverseOfferExpired(holder) => self.handle_inverse_offer_expiry(&holder),
            }
        }
        for (framework, offers) in offers {
            self.frameworks[&framework].send(&mut self.outbox, Event::Offers { offers: Offers { offers } });
        }
        self.next_cycle_at = deadlines.into_iter().chain([self.allocator.next_deadline()]).flatten().min();
    }

    /// Kills the processes of `holder`'s framework on its agent, because it did not return its leases in time.
    fn handle_inverse_offer_expiry(&mut self, holder: &AllocationOwner) {
        if let Some(stream) = holder.get_framework_id().and_then(|id| self.frameworks.get(id)?.stream_id()) {
            self.outbox.discard_inverse_offers(stream, |offer| offer.agent_id == holder.agent);
        }
        let is_affected = |process: &Process| {
            process.holder.get_framework_id() == holder.get_framework_id() && process.holder.agent == holder.agent
        };
        for id in self.find_processes(is_affected) {
            self.send_to_process_agent(id, MasterToAgent::StopProcess(id, Some(Duration::ZERO)));
        }
    }

    /// Sends `event` to the framework of `holder`, if that framework still exists.
    pub(super) fn send_to_framework(&mut self, holder: &AllocationOwner, event: Event) {
        if let Some(framework) = holder.get_framework_id().and_then(|id| self.frameworks.get(id)) {
            framework.send(&mut self.outbox, event);
        }
    }

    fn build_mesos_offer(&self, id: OfferId) -> scheduler::Offer {
        let offer = &self.allocator.offers()[&id];
        let (framework_id, role) = offer.owner.identity.framework.clone().expect("only frameworks get offers");
        let framework = &self.frameworks[&framework_id];
        let agent = &self.agents[&offer.owner.agent].registration;
        let ip = agent.advertise.to_string();
        let hostname = agent.hostname.clone();
        let port = agent.endpoint.port();
        let executors = framework.executors.keys().filter(|(agent, _)| *agent == offer.owner.agent);
        let allocation_info =
            framework.info.has_capability("MULTI_ROLE").then_some(AllocationInfo { role: Some(role) });
        let mut resources = offer.resources.to_mesos();
        for resource in resources.iter_mut() {
            resource.allocation_info.clone_from(&allocation_info);
        }
        scheduler::Offer {
            id,
            framework_id,
            agent_id: offer.owner.agent.clone(),
            hostname: hostname.clone(),
            url: scheduler::Url { scheme: "http".into(), address: scheduler::Address { ip, hostname, port } },
            resources,
            executor_ids: executors.map(|(_, executor)| executor.clone()).collect(),
            allocation_info,
        }
    }

    fn revoke_leases(&mut self, id: OfferId, holder: &AllocationOwner, resources: Resources, timeout: Duration) {
        self.counters.inverse_offer_count += 1;
        let sequence_number = self.counters.inverse_offer_count;
        let app = holder.identity.app.clone();
        let agent = holder.agent.clone();
        self.inverse_offers.push(InverseOfferRecord {
            sequence_number,
            app,
            agent,
            resources,
            sent_at: self.unix_seconds,
        });
        self.send_inverse_offer(id, holder, resources, timeout);
    }

    /// Sends an inverse offer for `resources`, due after `timeout`. As in Mesos, empty `resources` request everything
    /// that the framework has on the agent.
    pub(super) fn send_inverse_offer(
        &mut self,
        id: OfferId,
        holder: &AllocationOwner,
        resources: Resources,
        timeout: Duration,
    ) {
        let start = TimeInfo { nanoseconds: ((self.unix_seconds + timeout.as_secs_f64()) * 1e9) as i64 };
        let framework_id = holder.get_framework_id().expect("only frameworks lease").clone();
        let agent_id = holder.agent.clone();
        let offer = InverseOffer {
            id,
            framework_id,
            agent_id,
            resources: resources.to_mesos(),
            unavailability: Unavailability { start },
        };
        self.send_to_framework(
            holder,
            Event::InverseOffers { inverse_offers: InverseOffers { inverse_offers: vec![offer] } },
        );
    }
}
