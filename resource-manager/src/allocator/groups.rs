//! Maps group names to the inner nodes of the DRF tree. A group exists while it has a policy or a member.

use super::drf_sorter::{DrfSorter, NodeId, Policy};
use std::collections::BTreeMap;

struct Group {
    node: NodeId,
    member_count: usize,
    has_policy: bool,
}

/// The groups by path. A path is a tenant's name followed by any components of a role, joined by `/`. The path of an
/// app's group ends in `//` and the app's id.
#[derive(Default)]
pub struct Groups {
    by_path: BTreeMap<String, Group>,
    /// The top-level groups that have a guarantee.
    pub guaranteed: Vec<NodeId>,
}

fn get_parent_path(path: &str) -> Option<&str> {
    path.rsplit_once('/').map(|(parent, _)| parent.trim_end_matches('/'))
}

impl Groups {
    pub fn find_node(&self, path: &str) -> Option<NodeId> {
        self.by_path.get(path).map(|group| group.node)
    }

    /// Increments the member count of the group `path`, and creates the group and its ancestors if necessary.
    pub fn add_member(&mut self, sorter: &mut DrfSorter, path: &str) -> NodeId {
        if !self.by_path.contains_key(path) {
            let parent = get_parent_path(path).map(|parent| self.add_member(sorter, parent));
            let node = sorter.add_node(parent, Policy::default());
            self.by_path.insert(path.into(), Group { node, member_count: 0, has_policy: false });
        }
        let group = self.by_path.get_mut(path).expect("the group was found or inserted above");
        group.member_count += 1;
        group.node
    }

    pub fn remove_member(&mut self, sorter: &mut DrfSorter, path: &str) {
        let group = self.by_path.get_mut(path).expect("a group exists while it has a member");
        group.member_count -= 1;
        if group.member_count == 0 && !group.has_policy {
            sorter.remove_node(group.node);
            self.by_path.remove(path);
            if let Some(parent) = get_parent_path(path) {
                self.remove_member(sorter, parent);
            }
        }
    }

    pub fn set_policy(&mut self, sorter: &mut DrfSorter, path: &str, policy: Policy) {
        let node = self.add_member(sorter, path);
        sorter.set_policy(node, policy);
        self.guaranteed.retain(|other| *other != node);
        if policy.guarantee != Default::default() && get_parent_path(path).is_none() {
            self.guaranteed.push(node);
        }
        self.by_path.get_mut(path).expect("a member was added to the group above").has_policy =
            policy != Policy::default();
        self.remove_member(sorter, path);
    }
}
