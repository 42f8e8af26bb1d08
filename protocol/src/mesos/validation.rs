//! Checks for the Mesos features that Firesteel does not support. A task or an ACCEPT call that needs one is rejected,
//! never run without it.

use super::scheduler::Operation;
use super::{CommandInfo, ExecutorInfo, Resource, TaskInfo};
use serde_json::Value;

pub const TASK_GROUP_ERROR: &str = "LAUNCH_GROUP is not supported; launch each task with LAUNCH";

/// Fails for an operation that holds no task, since no status update could report its failure.
pub fn validate_operation(operation: &Operation) -> Result<(), String> {
    match (operation.kind.as_str(), &operation.launch, &operation.launch_group) {
        ("LAUNCH", Some(_), None) | ("LAUNCH_GROUP", None, Some(_)) => Ok(()),
        (kind @ ("LAUNCH" | "LAUNCH_GROUP"), ..) => {
            Err(format!("an operation of type {kind} needs the field `{}`, and no other", kind.to_lowercase()))
        }
        (kind, ..) => Err(format!(
            "the operation {kind:?} is not supported, so no part of this call was applied; send only LAUNCH operations"
        )),
    }
}

/// Returns an error that names the field, if `task` requests an unsupported feature.
pub fn validate_task_features(task: &TaskInfo) -> Result<(), String> {
    validate_container("container", task.container.as_deref())?;
    validate_resources("resources", &task.resources)?;
    reject_field("limits", !task.limits.is_empty(), "request the amounts in `resources`")?;
    if let Some(executor) = &task.executor {
        // As in Mesos, a custom executor receives the checks and the time limit, and applies them itself.
        return validate_executor(executor);
    }
    let check_hint = "run the check in the command, or in a custom executor";
    reject_field("health_check", task.health_check.is_some(), check_hint)?;
    reject_field("check", task.check.is_some(), check_hint)?;
    reject_field("max_completion_time", task.max_completion_time.is_some(), "run the command under `timeout`")?;
    task.command.as_ref().map_or(Ok(()), |command| validate_command("command", command))
}

fn validate_executor(executor: &ExecutorInfo) -> Result<(), String> {
    reject_field("executor.type", executor.kind.as_deref() == Some("DEFAULT"), "use CUSTOM, with a `command`")?;
    validate_container("executor.container", executor.container.as_deref())?;
    validate_resources("executor.resources", &executor.resources)?;
    validate_command("executor.command", &executor.command)
}

/// Accepts only a container of type MESOS with no other field, which requests nothing more than a sandbox.
fn validate_container(path: &str, container: Option<&Value>) -> Result<(), String> {
    let is_default = |(name, value): (&String, &Value)| {
        (name == "type" && value == "MESOS") || value.as_array().is_some_and(Vec::is_empty)
    };
    let is_plain = container.is_none_or(|value| value.as_object().is_some_and(|fields| fields.iter().all(is_default)));
    reject_field(path, !is_plain, "tasks run on the agent's host, so start the container from the command")
}

fn validate_command(path: &str, command: &CommandInfo) -> Result<(), String> {
    reject_field(&format!("{path}.uris"), !command.uris.is_empty(), "download the files in the command")?;
    reject_field(&format!("{path}.user"), command.user.is_some(), "leave it out, since the tenant decides the user")?;
    let mut variables = command.environment.iter().flat_map(|environment| &environment.variables);
    let has_secret = variables.any(|variable| variable.secret.is_some() || variable.kind.as_deref() == Some("SECRET"));
    reject_field(&format!("{path}.environment.variables.secret"), has_secret, "give the variable a `value`")?;
    if command.value.is_empty() { Err(format!("`{path}.value` is missing; give the command to run")) } else { Ok(()) }
}

fn validate_resources(path: &str, resources: &[Resource]) -> Result<(), String> {
    for resource in resources {
        let fields = [
            ("role", resource.role.as_ref().is_some_and(|role| role != "*")),
            ("reservation", resource.reservation.is_some()),
            ("reservations", !resource.reservations.is_empty()),
            ("disk", resource.disk.is_some()),
            ("revocable", resource.revocable.is_some()),
            ("shared", resource.shared.is_some()),
            ("provider_id", resource.provider_id.is_some()),
        ];
        for (name, is_set) in fields {
            reject_field(&format!("{path}.{name}"), is_set, "use unreserved `cpus` and `mem`, as the offer has them")?;
        }
    }
    Ok(())
}

fn reject_field(path: &str, is_set: bool, hint: &str) -> Result<(), String> {
    if is_set { Err(format!("`{path}` is not supported; {hint}")) } else { Ok(()) }
}
