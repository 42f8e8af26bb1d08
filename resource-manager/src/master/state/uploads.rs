//! Access control for uploads. Knowing an upload's hash is not enough: a tenant must have uploaded it, and an agent
//! must run an app that uses it.

use super::MasterState;
use super::authentication::ADMINISTRATOR;
use crate::web::ApiError;
use firesteel_protocol::{AgentId, ProgramHash};

/// The fact that `tenant` has sent the upload `hash`. The caller stores it together with the upload.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Debug)]
pub struct UploadOwner {
    pub hash: String,
    pub tenant: String,
}

impl MasterState {
    pub fn add_upload_owner(&mut self, owner: UploadOwner) {
        self.upload_owners.insert(owner);
    }

    pub fn remove_upload_owner(&mut self, owner: &UploadOwner) {
        self.upload_owners.remove(owner);
    }

    /// Whether `tenant` has sent the upload `hash`, or the administrator has submitted it for that tenant.
    pub fn may_use_upload(&self, tenant: &str, hash: &ProgramHash) -> bool {
        let name = hash.to_string();
        self.authenticator.no_auth
            || tenant == ADMINISTRATOR
            || self.upload_owners.contains(&UploadOwner { hash: name.clone(), tenant: tenant.into() })
            || self.apps.values().any(|app| app.tenant == tenant && app.uploads.contains(&name))
    }

    /// Fails unless an app with a process on `agent` uses the upload `hash`.
    pub fn require_upload_used_on(&self, agent: &AgentId, hash: &ProgramHash) -> Result<(), ApiError> {
        let name = hash.to_string();
        let processes = self.processes.values().filter(|process| process.holder.agent == *agent);
        let mut apps = processes.filter_map(|process| self.apps.get(&process.holder.identity.app));
        if apps.any(|app| app.uploads.contains(&name)) {
            return Ok(());
        }
        Err(ApiError::forbidden(format!("no app on {agent} uses upload {hash}")))
    }
}
