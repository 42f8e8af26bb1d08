//! Each tenant's share and fair share over the last hour, with one point per second.

use super::MasterState;
use crate::allocator::TenantShare;
use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

/// Shares are sampled several times per second, because tenants alternate in 0.25 s time slices when the cores cannot
/// be divided evenly.
pub const SAMPLE_INTERVAL: Duration = Duration::from_millis(100);
/// Listings show the mean of this many samples, which cover four seconds.
const RECENT_SAMPLE_COUNT: usize = 40;
pub const RETENTION_SECONDS: u64 = 3600;

/// The mean of the samples taken so far in one second.
#[derive(Clone, Copy)]
pub struct SharePoint {
    /// Seconds since the Unix epoch.
    pub second: u64,
    pub share: f32,
    pub fair_share: f32,
}

/// The share history of all tenants. A tenant has no point for a second in which it had no app.
#[derive(Default)]
pub struct ShareHistory {
    pub by_tenant: BTreeMap<String, VecDeque<SharePoint>>,
    /// The latest samples of each tenant's share, starting at its first nonzero sample.
    recent_shares: BTreeMap<String, VecDeque<f64>>,
    second: u64,
    samples_this_second: f32,
}

impl MasterState {
    pub fn sample_shares(&mut self) {
        self.share_history.record_sample(self.unix_seconds as u64, &self.allocator.compute_tenant_shares());
        for (id, _) in self.allocator.app_usage().iter().filter(|(_, used)| used.cpu_millis > 0) {
            if let Some(app) = self.apps.get_mut(id) {
                app.last_held_core_at = Some(self.now);
            }
        }
    }
}

impl ShareHistory {
    /// Returns the mean of `tenant`'s share over the last few seconds, or `current_share` if it has no samples.
    pub fn get_mean_share(&self, tenant: &str, current_share: f64) -> f64 {
        self.recent_shares.get(tenant).map_or(current_share, |shares| shares.iter().sum::<f64>() / shares.len() as f64)
    }

    fn record_recent_shares(&mut self, tenant_shares: &BTreeMap<&str, TenantShare>) {
        for tenant in tenant_shares.keys() {
            self.recent_shares.entry((*tenant).into()).or_default();
        }
        self.recent_shares.retain(|tenant, shares| {
            if shares.len() == RECENT_SAMPLE_COUNT {
                shares.pop_front();
            }
            shares.push_back(tenant_shares.get(tenant.as_str()).map_or(0.0, |tenant_share| tenant_share.share));
            shares.iter().any(|share| *share > 0.0)
        });
    }

    fn record_sample(&mut self, second: u64, tenant_shares: &BTreeMap<&str, TenantShare>) {
        self.record_recent_shares(tenant_shares);
        if std::mem::replace(&mut self.second, second) != second {
            self.samples_this_second = 0.0;
            self.by_tenant.retain(|_, points| {
                while points.pop_front_if(|point| point.second + RETENTION_SECONDS < second).is_some() {}
                !points.is_empty()
            });
        }
        self.samples_this_second += 1.0;
        for tenant in tenant_shares.keys() {
            let points = self.by_tenant.entry((*tenant).into()).or_default();
            if points.back().is_none_or(|point| point.second != second) {
                points.push_back(SharePoint { second, share: 0.0, fair_share: 0.0 });
            }
        }
        for (tenant, points) in &mut self.by_tenant {
            if let Some(point) = points.back_mut().filter(|point| point.second == second) {
                let current = tenant_shares.get(tenant.as_str()).copied().unwrap_or_default();
                point.share += (current.share as f32 - point.share) / self.samples_this_second;
                point.fair_share += (current.fair_share as f32 - point.fair_share) / self.samples_this_second;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mean_share_averages_time_slices_and_decays_to_zero() {
        let mut history = ShareHistory::default();
        for index in 0..2 * RECENT_SAMPLE_COUNT {
            let share = if index % 2 == 0 { 1.0 } else { 0.5 };
            history.record_sample(7, &[("a", TenantShare { share, fair_share: 0.75 })].into());
        }
        assert_eq!(history.get_mean_share("a", 0.5), 0.75);
        for _ in 0..RECENT_SAMPLE_COUNT {
            history.record_sample(8, &BTreeMap::new());
        }
        assert_eq!(history.get_mean_share("a", 0.0), 0.0);
    }

    #[test]
    fn point_is_mean_of_its_second_and_expires_after_retention() {
        let mut history = ShareHistory::default();
        let busy = [("a", TenantShare { share: 1.0, fair_share: 0.5 })].into();
        for sample in [&BTreeMap::new(), &busy, &busy, &busy] {
            history.record_sample(7, sample);
        }
        let point = history.by_tenant["a"][0];
        assert_eq!((point.share, point.fair_share), (0.75, 0.375));
        history.record_sample(8 + RETENTION_SECONDS, &BTreeMap::new());
        assert!(history.by_tenant.is_empty());
    }
}
