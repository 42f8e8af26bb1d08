//! Isolation under a root agent: a Unix user for each tenant.

use super::{mounts, ruleset, syscalls};
use crate::agent_protocol::TenantAccount;
use anyhow::Context;
use firesteel_protocol::Size;
use nix::unistd::{Gid, Uid, User};
use serde::{Deserialize, Serialize};
use std::path::PathBuf;
use std::{ffi::CString, fs};

/// A tenant's user and group id is this value plus its number. Neither Debian nor systemd allocates the next 500 ids.
const BASE_UID: u32 = 60_600;

pub fn can_switch_users() -> bool {
    // Root in a user namespace may have no other ids mapped.
    let maps_tenant_ids = |line: &str| matches!(Vec::from_iter(line.split_whitespace().flat_map(str::parse::<u64>))[..], [0, _, count] if count >= 65_000);
    Uid::effective().is_root()
        && fs::read_to_string("/proc/self/uid_map").is_ok_and(|map| map.lines().any(maps_tenant_ids))
}

#[derive(Serialize, Deserialize, Clone)]
pub struct UnixUser {
    pub uid: u32,
    pub gid: u32,
    /// A group that contains only this tenant's processes. A named user's own groups may have other members.
    pub tenant_gid: u32,
    groups: Vec<u32>,
    /// Whether the agent may create the namespaces that hide other users' processes.
    uses_namespaces: bool,
    /// The user name and home directory, if the user has an account on this host.
    pub login: Option<(String, PathBuf)>,
}

impl UnixUser {
    pub fn from_account(account: &TenantAccount, uses_namespaces: bool) -> anyhow::Result<Self> {
        let tenant_id = BASE_UID + account.number;
        let numbered_user = Self {
            uid: tenant_id,
            gid: tenant_id,
            tenant_gid: tenant_id,
            groups: Vec::new(),
            uses_namespaces,
            login: None,
        };
        let Some(name) = &account.user else { return Ok(numbered_user) };
        let user = User::from_name(name)?.filter(|user| !user.uid.is_root());
        let user =
            user.with_context(|| format!("the tenant's Unix user {name:?} is root, or does not exist on this host"))?;
        let groups = nix::unistd::getgrouplist(&CString::new(name.as_str())?, user.gid)?;
        Ok(Self {
            uid: user.uid.as_raw(),
            gid: user.gid.as_raw(),
            groups: groups.iter().map(|gid| gid.as_raw()).chain([tenant_id]).collect(),
            login: Some((user.name, user.dir)),
            ..numbered_user
        })
    }

    /// Switches this process to the user irreversibly. With `uses_namespaces`, first isolates what Unix users otherwise
    /// share: `/proc`, `/dev/shm` (sized to `memory_limit`), IPC and abstract sockets.
    pub fn switch_user(&self, memory_limit: Size) -> anyhow::Result<()> {
        if self.uses_namespaces {
            let shm_options = CString::new(format!("size={}", memory_limit.0))?;
            mounts::unshare_proc_and_shm(&shm_options).context("cannot mount a private /proc and /dev/shm")?;
            ruleset::restrict_scopes().context("cannot apply the Landlock scopes")?;
        }
        nix::unistd::setgroups(&Vec::from_iter(self.groups.iter().copied().map(Gid::from_raw)))?;
        nix::unistd::setgid(Gid::from_raw(self.gid))?;
        // This precedes setuid, so that the keyring counts against root's quota and not the tenant's 200 keys.
        syscalls::leave_session_keyring();
        Ok(nix::unistd::setuid(Uid::from_raw(self.uid))?)
    }
}
