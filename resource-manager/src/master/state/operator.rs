//! The operator API's calls that update weights and quotas.

use super::MasterState;
use super::proposals::Proposal;
use super::roles::check_role;
use super::tenants::build_policy;
use crate::web::ApiError;
use firesteel_protocol::mesos::Scalar;
use firesteel_protocol::mesos::operator::{QuotaConfig, UpdateQuota, WeightInfo};
use firesteel_protocol::{Cpus, Resources, Size};
use std::collections::BTreeMap;

fn parse_quantities(quantities: &BTreeMap<String, Scalar>) -> Result<(Option<Cpus>, Option<Size>), String> {
    if let Some(unknown_name) = quantities.keys().find(|name| !["cpus", "mem"].contains(&name.as_str())) {
        return Err(format!("agents offer cpus and mem, and no {unknown_name}"));
    }
    let cpus = quantities.get("cpus").map(|cpus| cpus.value.to_string().parse()).transpose()?;
    Ok((cpus, quantities.get("mem").map(|mem| format!("{}MiB", mem.value).parse()).transpose()?))
}

impl MasterState {
    pub fn propose_weights(&self, weights: Vec<WeightInfo>) -> Result<Proposal<()>, ApiError> {
        let mut groups = Vec::new();
        for WeightInfo { role, weight } in weights {
            check_role(&role).map_err(ApiError::bad_request)?;
            let mut group = self.get_group(&role);
            group.settings.weight = Some(weight);
            groups.push((role, group));
        }
        self.propose_groups(groups)
    }

    pub fn propose_quota(&self, UpdateQuota { force, quota_configs }: UpdateQuota) -> Result<Proposal<()>, ApiError> {
        let mut changed = BTreeMap::new();
        for QuotaConfig { role, limits, guarantees } in quota_configs {
            check_role(&role).map_err(ApiError::bad_request)?;
            if role.contains(['/', '*']) {
                return Err(ApiError::bad_request(format!("{role:?} cannot have a quota; name a top-level role")));
            }
            let mut group = self.get_group(&role);
            (group.settings.max_cpus, group.settings.max_mem) =
                parse_quantities(&limits).map_err(ApiError::bad_request)?;
            (group.settings.min_cpus, group.settings.min_mem) =
                parse_quantities(&guarantees).map_err(ApiError::bad_request)?;
            let used = self.allocator.get_group_usage(&role);
            if force != Some(true) && !build_policy(&group.settings).limit.contains(used) {
                return Err(ApiError::bad_request(format!(
                    "{role} uses {used}, which is over that limit; set `force` to apply it anyway"
                )));
            }
            changed.insert(role, group);
        }
        let all_groups = self.groups.iter().filter(|(name, _)| !changed.contains_key(*name)).chain(&changed);
        let guaranteed = all_groups.map(|(_, group)| build_policy(&group.settings).guarantee).sum::<Resources>();
        let total = self.allocator.total();
        if force != Some(true) && !total.contains(guaranteed) {
            return Err(ApiError::bad_request(format!(
                "guarantees would be {guaranteed}, and the cluster has {total}; set `force` to apply them anyway"
            )));
        }
        self.propose_groups(changed.into_iter().collect())
    }
}
