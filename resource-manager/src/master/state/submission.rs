//! Validates a submission, and proposes its app.

use super::MasterState;
use super::apps::Program;
use super::authentication::Caller;
use super::proposals::Proposal;
use super::records::{Table, Write};
use super::tenants::build_policy;
use crate::agent_protocol::StdinSource;
use crate::allocator::DEFAULT_DRIVER_RESOURCES;
use crate::web::ApiError;
use firesteel_protocol::api::{AppState, Submission};
use firesteel_protocol::mesos::CommandInfo;
use firesteel_protocol::{AppId, ProgramHash, Resources};
use std::{collections::BTreeMap, path::Path};

const MAX_COMMAND_CHARS: usize = 4000;
const MAX_RETRIES: u32 = 1000;
pub const MAX_FILES: usize = 1000;

impl MasterState {
    /// Validates `submission` and proposes to queue it as a new app.
    pub fn propose_submission(
        &mut self,
        caller: &Caller,
        submission: Submission,
        stdin: Option<StdinSource>,
    ) -> Result<Proposal<AppId>, ApiError> {
        let Submission {
            name,
            command,
            program,
            files,
            tenant,
            cpus,
            mem,
            working_directory,
            environment,
            retries,
            umask,
            ..
        } = submission;
        let Some(executable) = command.first().filter(|executable| !executable.is_empty()).cloned() else {
            return Err(ApiError::bad_request("the command is empty; give the program, then its arguments"));
        };
        if retries > MAX_RETRIES {
            return Err(ApiError::bad_request(format!(
                "the app asks for {retries} retries; ask for up to {MAX_RETRIES}"
            )));
        }
        check_files(&files).map_err(ApiError::bad_request)?;
        caller.require_unrestricted()?;
        let tenant = tenant.unwrap_or_else(|| caller.tenant.clone());
        if !caller.can_act_for(&tenant) {
            return Err(ApiError::forbidden("only the administrator may submit for another tenant"));
        }
        let requested = Resources::from_amounts(cpus.unwrap_or_default(), mem.unwrap_or_default());
        let resources = Resources {
            memory_millis: requested.memory_millis.max(DEFAULT_DRIVER_RESOURCES.memory_millis),
            ..requested
        };
        self.check_satisfiable(&tenant, resources)?;

        let name =
            name.unwrap_or_else(|| Path::new(&executable).file_name().unwrap_or_default().to_string_lossy().into());
        let quoted_arguments = command.iter().map(|argument| shlex::try_quote(argument).unwrap_or(argument.into()));
        let command_line = Some(Vec::from_iter(quoted_arguments).join(" ").chars().take(MAX_COMMAND_CHARS).collect());
        let command = CommandInfo {
            program,
            working_directory,
            files,
            umask,
            ..CommandInfo::without_shell(executable, command, environment)
        };
        let (id, mut app) = self.create_app(&name, &tenant)?;
        let tenant_token_fingerprint = self.get_token_fingerprint(&tenant);
        app.uploads.extend(command.program.iter().chain(command.files.values()).map(ToString::to_string));
        if let Some(StdinSource::Upload(hash)) = &stdin {
            app.uploads.insert(hash.to_string());
        }
        app.command_line = command_line;
        app.program = Some(Program { command, stdin, resources, retries, tenant_token_fingerprint });
        app.state = AppState::Queued;
        app.memory_limit = mem.filter(|mem| mem.0 > 0);
        Ok(Proposal::new(vec![Write::new(Table::Apps, &id.0, Some(&app))], move |state| {
            state.add_stored_app(id.clone(), app);
            state.queue_driver(&id);
            id
        }))
    }

    /// Rejects a request for `resources` that could never be satisfied. If the cluster has no agent or pool yet, agent
    /// sizes are unknown, so the app is allowed to queue.
    fn check_satisfiable(&self, tenant: &str, resources: Resources) -> Result<(), ApiError> {
        self.require_tenant(tenant)?;
        let limit = build_policy(&self.get_group(tenant).settings).limit;
        let other_groups = self.groups.iter().filter(|(name, _)| *name != tenant);
        let (guaranteed, total): (Resources, _) =
            (other_groups.map(|(_, group)| build_policy(&group.settings).guarantee).sum(), self.allocator.total());
        let agent_sizes = || {
            self.allocator
                .agents()
                .values()
                .map(|pool| pool.total)
                .chain(self.iter_live_pools().map(|pool| pool.job_resources))
        };
        let reason = if limit.cpu_millis < resources.cpu_millis {
            format!("tenant {tenant} is limited to {} cpus", limit.cpus())
        } else if limit.memory_millis < resources.memory_millis {
            format!("tenant {tenant} is limited to {}", limit.memory())
        } else if resources != DEFAULT_DRIVER_RESOURCES
            && guaranteed != Resources::NONE
            && total != Resources::NONE
            && !(total - guaranteed).contains(resources)
        {
            format!("other tenants are guaranteed {guaranteed} of the cluster's {total}")
        } else if let Some(largest) = agent_sizes().max_by_key(|total| (total.cpu_millis, total.memory_millis))
            && !agent_sizes().any(|total| total.contains(resources))
        {
            format!("the largest agent has {largest}")
        } else {
            return Ok(());
        };
        Err(ApiError::bad_request(format!("the app asks for {resources}, but {reason}; ask for less")))
    }
}

/// Checks the number of `files`, and that each name is a safe relative path, because agents create these paths inside a
/// sandbox.
fn check_files(files: &BTreeMap<String, ProgramHash>) -> Result<(), String> {
    if files.len() > MAX_FILES {
        return Err(format!(
            "an app may have {MAX_FILES} files sent with it, and this one has {}; send an archive instead",
            files.len()
        ));
    }
    for name in files.keys() {
        let is_relative_path =
            name.split('/').all(|component| !["", ".", ".."].contains(&component) && !component.contains('\0'));
        let has_file_as_parent = name.match_indices('/').any(|(index, _)| files.contains_key(&name[..index]));
        if !is_relative_path
            || has_file_as_parent
            || ["stdout", "stderr"].contains(&name.split('/').next().unwrap_or_default())
        {
            return Err(format!(
                "{name:?} is not a valid name for a submitted file; give a relative path without `..`, other than stdout and stderr"
            ));
        }
    }
    Ok(())
}
