//! A framework's roles. Each is a client of the allocator, in a group under the framework's tenant.

use super::MasterState;
use super::authentication::ADMINISTRATOR;
use crate::allocator::{ClientIdentity, FrameworkDemand};
use firesteel_protocol::mesos::{FrameworkInfo, Quantities};
use firesteel_protocol::{FrameworkId, Resources};

const MAX_ROLES: usize = 1000;
const MAX_ROLE_DEPTH: usize = 16;

pub fn check_role(role: &str) -> Result<(), String> {
    let is_invalid_character =
        |character: char| character.is_whitespace() || character.is_control() || character == '\\';
    let is_invalid_component = |component: &str| {
        matches!(component, "" | "." | ".." | "*")
            || component.starts_with('-')
            || component.contains(is_invalid_character)
    };
    if role != "*"
        && (role.split('/').any(is_invalid_component) || role.split('/').count() > MAX_ROLE_DEPTH || role.len() > 1024)
    {
        return Err(format!("{role:?} is not a valid role"));
    }
    Ok(())
}

/// Validates and returns the roles in `info`. Each role in `suppressed` must be one of them.
pub fn parse_roles(info: &FrameworkInfo, suppressed: &[String]) -> Result<Vec<String>, String> {
    let roles = match (info.has_capability("MULTI_ROLE"), &info.role) {
        (true, Some(_)) => return Err("with the capability MULTI_ROLE, give `roles` and no `role`".into()),
        (true, None) => info.roles.clone(),
        (false, _) if !info.roles.is_empty() => return Err("`roles` needs the capability MULTI_ROLE".into()),
        (false, role) => vec![role.clone().unwrap_or_else(|| "*".into())],
    };
    if roles.len() > MAX_ROLES || (1..roles.len()).any(|index| roles[..index].contains(&roles[index])) {
        return Err(format!("a framework may have up to {MAX_ROLES} roles, each listed once"));
    }
    roles.iter().try_for_each(|role| check_role(role))?;
    match suppressed.iter().find(|role| !roles.contains(role)) {
        Some(role) => Err(format!("{role:?} is suppressed, but is not one of the framework's roles")),
        None => Ok(roles),
    }
}

/// Returns the allocator group of `role`. The administrator's roles are top-level groups. Another tenant's roles nest
/// under `tenant`, so that using more roles does not increase its share.
fn get_group_name(tenant: &str, role: &str) -> String {
    match role {
        "*" => tenant.into(),
        _ if tenant == ADMINISTRATOR || role.split('/').next() == Some(tenant) => role.into(),
        _ => format!("{tenant}/{role}"),
    }
}

fn parse_min_allocatable_resources(info: &FrameworkInfo, role: &str) -> Option<Vec<Resources>> {
    let to_resources = |quantities: &Quantities| {
        let millis = |name| quantities.quantities.get(name).map_or(0, |scalar| (scalar.value * 1000.0).round() as u64);
        Resources { cpu_millis: millis("cpus"), memory_millis: millis("mem") }
    };
    let minimums = &info.offer_filters.get(role)?.min_allocatable_resources.as_ref()?.quantities;
    Some(if minimums.is_empty() { vec![Resources::NONE] } else { minimums.iter().map(to_resources).collect() })
}

impl MasterState {
    /// Updates the allocator clients of framework `id` to match `roles`. The offers of each removed role are rescinded.
    pub(super) fn set_roles(&mut self, id: &FrameworkId, roles: &[String], suppressed: &[String]) {
        let framework = self.frameworks.get_mut(id).expect("the caller checked that the framework exists");
        let removed_clients =
            Vec::from_iter(framework.clients.extract_if(.., |role, _| !roles.contains(role)).map(|(_, client)| client));
        self.rescind_offers(|offer| removed_clients.contains(&offer.owner.client));
        for client in removed_clients {
            self.allocator.deactivate_client(client);
        }

        let framework = self.frameworks.get_mut(id).expect("the caller checked that the framework exists");
        for role in roles {
            let default_demand = FrameworkDemand::new(framework.info.holds_leases());
            let min_resources = parse_min_allocatable_resources(&framework.info, role)
                .unwrap_or_else(|| default_demand.min_offer_sizes.clone());
            let client = *framework.clients.entry(role.clone()).or_insert_with(|| {
                let owner = ClientIdentity { app: framework.app.clone(), framework: Some((id.clone(), role.clone())) };
                self.allocator.add_framework(&get_group_name(&framework.tenant, role), owner, default_demand)
            });
            let demand = self.allocator.get_demand_mut(client);
            demand.is_suppressed = suppressed.contains(role);
            demand.min_offer_sizes = min_resources;
        }
    }

    /// Applies `update` to the demand of each role in `roles`, or of every role of framework `id` if `roles` is empty.
    pub(super) fn update_role_demands(
        &mut self,
        id: &FrameworkId,
        roles: &[String],
        update: impl Fn(&mut FrameworkDemand),
    ) {
        for (role, client) in &self.frameworks[id].clients {
            if roles.is_empty() || roles.contains(role) {
                update(self.allocator.get_demand_mut(*client));
            }
        }
    }
}
