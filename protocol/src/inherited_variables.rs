//! The environment variables that a submitter or a driver passes on to an app's processes.

/// Returns the environment variables to pass to a process that this one launches: all except those that are specific to
/// this process's cluster, host or sandbox.
pub fn list_inherited_variables() -> impl Iterator<Item = (String, String)> {
    let utf8_variables =
        std::env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
    let cluster_variables = [crate::MASTER_VARIABLE, crate::TOKEN_VARIABLE, crate::MEMORY_LIMIT_VARIABLE];
    let excluded_names = [
        &cluster_variables[..],
        &crate::Network::VARIABLES,
        &[crate::FILES_VARIABLE, crate::WORKING_DIRECTORY_VARIABLE],
    ]
    .concat();
    utf8_variables.filter(move |(name, _)| !name.starts_with("MESOS_") && !excluded_names.contains(&name.as_str()))
}

/// Returns the names of the variables that [`list_inherited_variables`] omits because they are not UTF-8.
pub fn list_non_utf8_variables() -> Vec<String> {
    let invalid = std::env::vars_os().filter(|(name, value)| name.to_str().and(value.to_str()).is_none());
    invalid.map(|(name, _)| format!("{name:?}")).collect()
}
