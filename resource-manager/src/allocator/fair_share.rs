//! Computes each tenant's actual and fair share for display. Allocation does not use these values.

use super::{Allocator, Policy, compute_fraction};
use firesteel_protocol::Resources;
use std::collections::BTreeMap;

/// A tenant's shares, as fractions of the cluster from 0 to 1.
#[derive(Clone, Copy, Default, PartialEq, Debug)]
pub struct TenantShare {
    /// The larger of the tenant's CPU share and memory share, excluding offers.
    pub share: f64,
    /// The share that the tenant would have if every tenant that has an app had unlimited demand.
    pub fair_share: f64,
}

impl Allocator {
    /// Returns the shares of each tenant, or top-level role, that has an app.
    pub fn compute_tenant_shares(&self) -> BTreeMap<&str, TenantShare> {
        let get_tenant_name_length = |group: &'_ str| group.find('/').unwrap_or(group.len());
        let nodes = self.clients.iter().map(|(id, client)| {
            (&client.group[..get_tenant_name_length(&client.group)], self.sorter.get_top_level_group(*id))
        });
        let (nodes, total) = (BTreeMap::from_iter(nodes), self.sorter.total);
        let mut offered = BTreeMap::<_, Resources>::new();
        for offer in self.offers.values() {
            *offered.entry(self.sorter.get_top_level_group(offer.owner.client)).or_default() += offer.resources;
        }
        let fair_shares =
            compute_fair_shares(&Vec::from_iter(nodes.values().map(|node| self.sorter[*node].policy)), total);
        let build_entry = |((name, node), fair_share)| {
            let used = self.sorter[node].allocated - offered.get(&node).copied().unwrap_or_default();
            let share = compute_fraction(used.cpu_millis, total.cpu_millis)
                .max(compute_fraction(used.memory_millis, total.memory_millis));
            (name, TenantShare { share, fair_share })
        };
        nodes.into_iter().zip(fair_shares).map(build_entry).collect()
    }
}

/// Divides the cores of `total` among `policies` by weight, within each policy's guarantee and limit.
fn compute_fair_shares(policies: &[Policy], total: Resources) -> Vec<f64> {
    let get_shares_at_level = |level: f64| {
        policies.iter().map(move |policy| {
            let [min_share, max_share] = [policy.guarantee, policy.limit]
                .map(|resources| compute_fraction(resources.cpu_millis, total.cpu_millis).min(1.0));
            (policy.weight * level).max(min_share).min(max_share)
        })
    };
    // At the upper bound of the bisection, even the tenant with the lowest weight would get the whole cluster.
    let (mut low, mut high) = (0.0, policies.iter().map(|policy| 1.0 / policy.weight).fold(0.0, f64::max));
    for _ in 0..50 {
        let middle = f64::midpoint(low, high);
        *(if get_shares_at_level(middle).sum::<f64>() <= 1.0 { &mut low } else { &mut high }) = middle;
    }
    get_shares_at_level(low).map(|share| (share * 1e4).round() / 1e4).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fair_shares_follow_weights_within_limits_and_guarantees() {
        let (default_policy, cores) = (Policy::default(), |count| Resources::new(count, 1024));
        let compute_shares = |policies: &[Policy]| compute_fair_shares(policies, cores(10));
        assert_eq!(compute_shares(&[default_policy]), [1.0]);
        assert_eq!(compute_shares(&[Policy { weight: 3.0, ..default_policy }, default_policy]), [0.75, 0.25]);
        assert_eq!(
            compute_shares(&[Policy { limit: cores(2), ..default_policy }, default_policy, default_policy]),
            [0.2, 0.4, 0.4]
        );
        assert_eq!(compute_shares(&[Policy { guarantee: cores(8), ..default_policy }, default_policy]), [0.8, 0.2]);
    }
}
