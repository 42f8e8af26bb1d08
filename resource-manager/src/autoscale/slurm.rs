//! Controls Slurm through `sbatch`, `squeue` and `scancel`.

use super::cluster_manager::{
    ClusterManager, Job, JobAllocation, JobRequest, JobState, parse_job_variable, run_command,
};
use anyhow::{Context, ensure};
use firesteel_protocol::Resources;
use std::time::Duration;
use tokio::process::Command;

/// Slurm, with the operator's own options for `sbatch`.
pub struct Slurm(pub Vec<String>);

/// The batch script. It stores the last output line of a failed agent in the job's comment, which requires no shared
/// file system. The trap keeps the shell alive on SIGTERM, so that the agent can shut down gracefully.
const BATCH_SCRIPT: &str = r#"#!/bin/bash
set -o pipefail
trap : TERM
last_line=$({ COMMAND; } 2>&1 | tee -a /dev/stderr | tail -n 1) && exit
scontrol update JobId="$SLURM_JOB_ID" Comment="$last_line"
exit 1
"#;

/// Returns a command for `program` without the `SQUEUE_*` variables, which could hide the pool's jobs or list others.
fn create_command(program: &str) -> Command {
    let mut command = Command::new(program);
    for (name, _) in std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"SQUEUE_")) {
        command.env_remove(name);
    }
    command
}

impl ClusterManager for Slurm {
    const NAME: &str = "slurm";

    async fn submit_job(&self, request: &JobRequest) -> anyhow::Result<String> {
        let JobRequest { label, resources, time_limit, .. } = request;
        // `squeue` would not list a job on another cluster, so the job could never be cancelled.
        let has_clusters_option =
            self.0.iter().any(|option| option.starts_with("-M") || option.starts_with("--clusters"));
        ensure!(
            !has_clusters_option,
            "sbatch cannot be given --clusters here; set SLURM_CLUSTERS, which squeue reads too"
        );
        let has_array_option = self.0.iter().any(|option| option.starts_with("-a") || option.starts_with("--ar"));
        ensure!(
            !has_array_option,
            "sbatch cannot be given --array here, since each job must be one agent; raise --max-agents"
        );
        let mut sbatch = create_command("sbatch");
        sbatch.env_remove("SBATCH_CLUSTERS").env_remove("SBATCH_ARRAY_INX");
        // The last occurrence of an option wins, so the operator's options override only those that precede them.
        sbatch.args(["--chdir=/tmp", "--output=/dev/null", "--no-requeue"]);
        sbatch.args(time_limit.map(|limit| format!("--time={}", limit.as_secs().div_ceil(60)))).args(&self.0);
        sbatch.args(["--parsable", "--nodes=1", "--ntasks=1", "--export=ALL", &format!("--job-name={label}")]);
        sbatch.arg(format!("--cpus-per-task={}", resources.cpu_millis / Resources::MILLIS_PER_CORE));
        sbatch.arg(format!("--mem={}M", resources.memory_millis / 1000));
        let stdout =
            run_command(sbatch.envs(request.variables.clone()), &BATCH_SCRIPT.replace("COMMAND", &request.command))
                .await?;
        Ok(stdout.trim().split(';').next().unwrap_or_default().into())
    }

    async fn list_jobs(&self, label: &str) -> anyhow::Result<Vec<Job>> {
        let options =
            ["--me", "--all", "--noheader", "--states=all", "--format=%A|%T|%r|%k", &format!("--name={label}")];
        Ok(run_command(create_command("squeue").args(options), "").await?.lines().filter_map(parse_job).collect())
    }

    async fn remove_job(&self, job: &Job) -> anyhow::Result<()> {
        // Slurm purges ended jobs itself. A job that has started in the meantime is not cancelled: its agent ends it.
        if let JobState::Pending(_) = job.state {
            run_command(create_command("scancel").args(["--state=PENDING", &job.id]), "").await?;
        }
        Ok(())
    }

    /// Slurm keeps the secrets in the job's environment, and removes them with the job.
    async fn remove_orphaned_secrets(&self, _label: &str, _active_jobs: &[Job]) -> anyhow::Result<()> {
        Ok(())
    }

    async fn get_allocation() -> anyhow::Result<JobAllocation> {
        let (job_id, cores): (String, u64) =
            (parse_job_variable("SLURM_JOB_ID")?, parse_job_variable("SLURM_CPUS_ON_NODE")?);
        let memory_from_cores = parse_job_variable::<u64>("SLURM_MEM_PER_CPU").map(|memory_mib| memory_mib * cores);
        let memory_mib = parse_job_variable("SLURM_MEM_PER_NODE")
            .or(memory_from_cores)
            .context("the job has no memory allocation; give sbatch --mem")?;
        let remaining_time =
            run_command(create_command("squeue").args(["--noheader", "--format=%L", &format!("--jobs={job_id}")]), "")
                .await?;
        Ok(JobAllocation {
            job_id,
            resources: Resources::new(cores, memory_mib),
            remaining_time: parse_duration(remaining_time.trim()),
        })
    }
}

fn parse_job(line: &str) -> Option<Job> {
    let [id, state, reason, comment] = Vec::from_iter(line.splitn(4, '|'))[..] else { return None };
    let state = match state {
        "PENDING" => JobState::Pending(Some(reason.into()).filter(|reason| reason != "None")),
        "COMPLETED" | "CANCELLED" | "PREEMPTED" | "TIMEOUT" => JobState::Ended,
        "FAILED" if !["", "(null)"].contains(&comment) => JobState::Failed(comment.into()),
        "FAILED" | "BOOT_FAIL" | "DEADLINE" | "NODE_FAIL" | "OUT_OF_MEMORY" => {
            JobState::Failed(format!("{state} ({reason})"))
        }
        _ => JobState::Running,
    };
    Some(Job { id: id.into(), state })
}

/// Parses `text` in the format `[days-][hours:]minutes:seconds`. Returns `None` for other text, such as `UNLIMITED`.
fn parse_duration(text: &str) -> Option<Duration> {
    let parts = text.rsplit([':', '-']).zip([1, 60, 3600, 86_400]);
    parts.map(|(part, unit)| Some(part.parse::<u64>().ok()? * unit)).sum::<Option<u64>>().map(Duration::from_secs)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn squeue_durations_and_states_are_parsed() {
        let seconds = ["0:59", "2:00:01", "1-00:00:02", "UNLIMITED"]
            .map(|text| parse_duration(text).map(|duration| duration.as_secs()));
        assert_eq!(seconds, [Some(59), Some(7201), Some(86_402), None]);
        let lines = ["7|PENDING|Resources|(null)", "7|COMPLETING|None|(null)", "7|FAILED|NonZeroExitCode|a | b"];
        let expected =
            [JobState::Pending(Some("Resources".into())), JobState::Running, JobState::Failed("a | b".into())];
        assert_eq!(lines.map(|line| parse_job(line).unwrap().state), expected);
    }
}
