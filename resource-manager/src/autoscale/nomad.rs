//! Controls Nomad through the `nomad` command, which applies the operator's address, namespace, certificates and token.

use super::cluster_manager::{
    ClusterManager, Job, JobAllocation, JobRequest, JobState, parse_job_variable, run_command,
};
use anyhow::{Context, anyhow};
use firesteel_protocol::Resources;
use serde_json::{Map, Value, json};
use tokio::process::Command;

/// Renders each item of the Nomad variable at `PATH` as an environment variable of the task.
const ENVIRONMENT_TEMPLATE: &str =
    "{{ with nomadVar \"PATH\" }}{{ range .Tuples }}{{ .K }}={{ .V | toJSON }}\n{{ end }}{{ end }}";

const VARIABLE_PREFIX: &str = "nomad/jobs/";

/// Nomad, with the node pool to use if that is not the default one.
pub struct Nomad(pub Option<String>);

async fn run_nomad(arguments: &[&str], input: &str) -> anyhow::Result<String> {
    run_command(Command::new("nomad").args(arguments), input).await
}

async fn fetch_list(path: &str) -> anyhow::Result<Vec<Value>> {
    let body = run_nomad(&["operator", "api", "-X", "GET", path], "").await?;
    // The command succeeds for any HTTP status, and an error response is plain text.
    serde_json::from_str(&body).map_err(|_| anyhow!("nomad returned an error for {path}: {}", body.trim()))
}

/// Returns the path of the Nomad variable with the secrets of `job_id`. Only that job's tasks may read it.
fn get_variable_path(job_id: &str) -> String {
    format!("{VARIABLE_PREFIX}{job_id}")
}

async fn purge_variable(job_id: &str) -> anyhow::Result<()> {
    run_nomad(&["var", "purge", &get_variable_path(job_id)], "").await.map(drop)
}

/// Returns whether `job_id` belongs to the pool `label`, and not to another pool whose name starts with this one's.
fn has_label(job_id: &str, label: &str) -> bool {
    let parts = job_id.rsplit_once(|character: char| !character.is_alphanumeric() && character != '-');
    parts.is_some_and(|(job_label, _)| job_label == label)
}

impl ClusterManager for Nomad {
    const NAME: &str = "nomad";

    async fn submit_job(&self, request: &JobRequest) -> anyhow::Result<String> {
        let JobRequest { label, resources, command, variables, .. } = request;
        // The id is part of the variable's path, which must not contain a dot.
        let id = format!("{label}_{:.8}", uuid::Uuid::new_v4().simple().to_string());
        let variable_path = get_variable_path(&id);
        let items = Map::from_iter(variables.iter().map(|(name, value)| (name.to_string(), json!(value))));
        let store_result =
            run_nomad(&["var", "put", "-out=none", &variable_path, "-"], &json!({"Items": items}).to_string()).await;
        store_result.context(
            "cannot store the join token; the Nomad token must be allowed to write variables in nomad/jobs/",
        )?;

        let template = ENVIRONMENT_TEMPLATE.replace("PATH", &variable_path);
        let task = json!({
            "Name": "agent",
            "Driver": "raw_exec",
            "Config": {"command": "/bin/sh", "args": ["-c", command]},
            "Templates": [
                {"EmbeddedTmpl": template, "DestPath": "secrets/agent.env", "Perms": "0600", "Envvars": true, "ChangeMode": "noop"}
            ],
            "Resources": {"Cores": resources.cpu_millis / Resources::MILLIS_PER_CORE, "MemoryMB": resources.memory_millis / 1000},
        });
        // Nomad's retries are disabled, because the autoscaler resubmits a failed job after a backoff.
        let group = json!({
            "Name": "agent",
            "Tasks": [task],
            "RestartPolicy": {"Attempts": 0, "Mode": "fail"},
            "ReschedulePolicy": {"Attempts": 0, "Unlimited": false},
        });
        let job = json!({"ID": id, "Type": "batch", "NodePool": self.0, "TaskGroups": [group]});
        if let Err(error) = run_nomad(&["job", "run", "-json", "-detach", "-"], &job.to_string()).await {
            // The job may have been registered although the command failed.
            let _ = self.remove_job(&Job { id, state: JobState::Pending(None) }).await;
            return Err(error);
        }
        Ok(id)
    }

    async fn list_jobs(&self, label: &str) -> anyhow::Result<Vec<Job>> {
        let (mut jobs, mut has_fetched_reason) = (Vec::new(), false);
        for job_summary in fetch_list(&format!("/v1/jobs?prefix={label}")).await? {
            let id = job_summary["ID"].as_str().unwrap_or_default().to_string();
            if !has_label(&id, label) {
                continue;
            }
            let has_failed = job_summary["JobSummary"]["Summary"]["agent"]["Failed"].as_u64() > Some(0);
            let state = match job_summary["Status"].as_str() {
                Some("dead") if has_failed => JobState::Failed(fetch_failure_reason(&id).await?),
                Some("dead") => JobState::Ended,
                // All jobs of a pool are identical, so the reason is fetched only for the first pending one.
                Some("pending") if std::mem::replace(&mut has_fetched_reason, true) => JobState::Pending(None),
                Some("pending") => {
                    JobState::Pending(get_pending_reason(&fetch_list(&format!("/v1/job/{id}/evaluations")).await?))
                }
                _ => JobState::Running,
            };
            jobs.push(Job { id, state });
        }
        Ok(jobs)
    }

    async fn remove_job(&self, job: &Job) -> anyhow::Result<()> {
        let stopped = run_nomad(&["job", "stop", "-purge", "-detach", "-yes", &job.id], "").await;
        let purged = purge_variable(&job.id).await;
        stopped.and(purged)
    }

    async fn remove_orphaned_secrets(&self, label: &str, active_jobs: &[Job]) -> anyhow::Result<()> {
        let variables = fetch_list(&format!("/v1/vars?prefix={}", get_variable_path(label))).await?;
        let job_ids = variables.iter().filter_map(|variable| variable["Path"].as_str()?.strip_prefix(VARIABLE_PREFIX));
        let mut result = Ok(());
        for job_id in job_ids.filter(|id| has_label(id, label) && active_jobs.iter().all(|job| job.id != *id)) {
            result = result.and(purge_variable(job_id).await);
        }
        result
    }

    async fn get_allocation() -> anyhow::Result<JobAllocation> {
        let (job_id, memory_mib) = (parse_job_variable("NOMAD_JOB_ID")?, parse_job_variable("NOMAD_MEMORY_LIMIT")?);
        let cores = count_cores(&parse_job_variable::<String>("NOMAD_CPU_CORES")?);
        let cores = cores.ok_or_else(|| anyhow!("the task has no reserved cores; give it `cores` instead of `cpu`"))?;
        Ok(JobAllocation { job_id, resources: Resources::new(cores, memory_mib), remaining_time: None })
    }
}

/// Counts the cores in a list of `ranges` such as `0-2,7`.
fn count_cores(ranges: &str) -> Option<u64> {
    let count = |range: &str| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        (last.parse::<u64>().ok()? + 1).checked_sub(first.parse().ok()?)
    };
    ranges.trim().split(',').map(count).sum()
}

fn get_pending_reason(evaluations: &[Value]) -> Option<String> {
    let failure = evaluations.iter().find_map(|evaluation| evaluation["FailedTGAllocs"].get("agent"))?;
    let list_keys = |field: &str| failure[field].as_object().into_iter().flat_map(Map::keys);
    let exhausted = list_keys("DimensionExhausted")
        .chain(list_keys("QuotaExhausted"))
        .map(|dimension| format!("{dimension} exhausted"));
    let reasons = Vec::from_iter(exhausted.chain(list_keys("ConstraintFiltered").cloned()));
    Some(if reasons.is_empty() { "no node is eligible".into() } else { reasons.join(", ") })
}

/// Returns why job `id` failed: the last line of the agent's stderr, or otherwise Nomad's latest task event.
async fn fetch_failure_reason(id: &str) -> anyhow::Result<String> {
    let allocation = fetch_list(&format!("/v1/job/{id}/allocations")).await?.pop().unwrap_or_default();
    let allocation_id = allocation["ID"].as_str().unwrap_or_default();
    let stderr_text =
        run_nomad(&["alloc", "logs", "-stderr", "-tail", "-n", "20", allocation_id], "").await.unwrap_or_default();
    let events = allocation["TaskStates"]["agent"]["Events"].as_array().into_iter().flatten();
    let event_message =
        events.rev().find(|event| event["Type"] != "Not Restarting").and_then(|event| event["DisplayMessage"].as_str());
    if let Some(last_line) = stderr_text.trim().lines().next_back() {
        return Ok(last_line.into());
    }
    // The log of a task that exits at once can be empty, and an exit code alone does not say what failed.
    let job = run_nomad(&["operator", "api", "-X", "GET", &format!("/v1/job/{id}")], "").await.unwrap_or_default();
    let job = serde_json::from_str::<Value>(&job).unwrap_or_default();
    let command = job["TaskGroups"][0]["Tasks"][0]["Config"]["args"][1].as_str().unwrap_or("the agent");
    Ok(format!("{} (running {command})", event_message.unwrap_or("its allocation failed")))
}

#[cfg(test)]
mod tests {
    #[test]
    fn core_ranges_are_counted() {
        assert_eq!(["0", "0-2,7", " ", "3-1"].map(super::count_cores), [Some(1), Some(4), None, None]);
    }
}
