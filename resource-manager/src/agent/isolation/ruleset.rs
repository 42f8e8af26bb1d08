//! Landlock rulesets.

use landlock::{
    ABI, Access, AccessFs, CompatLevel, Compatible, Ruleset, RulesetAttr, RulesetCreated, RulesetCreatedAttr,
    RulesetError, Scope, path_beneath_rules,
};
use std::path::Path;

/// The first ABI that scopes signals and abstract UNIX sockets.
const REQUIRED_ABI: ABI = ABI::V6;

pub fn create_ruleset() -> Result<RulesetCreated, RulesetError> {
    let ruleset = Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
    ruleset.handle_access(AccessFs::from_all(REQUIRED_ABI))?.scope(Scope::from_all(REQUIRED_ABI))?.create()
}

/// Puts this process in a new Landlock domain, which reads its whole mount namespace and writes only `writable_paths`.
pub fn restrict_writes(writable_paths: &[&Path]) -> Result<(), RulesetError> {
    create_ruleset()?
        .add_rules(path_beneath_rules(["/"], AccessFs::from_read(REQUIRED_ABI)))?
        .add_rules(path_beneath_rules(writable_paths, AccessFs::from_all(REQUIRED_ABI)))?
        .restrict_self()?;
    Ok(())
}

/// Limits signals and abstract sockets to this process's descendants, if the kernel can. Requires CAP_SYS_ADMIN.
pub fn restrict_scopes() -> Result<(), RulesetError> {
    let ruleset = Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
    if let Ok(ruleset) = ruleset.scope(Scope::from_all(REQUIRED_ABI)) {
        // Setuid programs keep working for the tenant's user.
        ruleset.create()?.no_new_privs(false).restrict_self()?;
    }
    Ok(())
}
