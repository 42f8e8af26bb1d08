//! The autoscaler's interface to Slurm and Nomad. Both are controlled through their command-line tools, so that the
//! operator's settings apply.

use anyhow::{Context, bail};
use firesteel_protocol::Resources;
use std::io::{Seek, Write};
use std::process::Stdio;
use std::time::Duration;
use tokio::process::Command;

const COMMAND_TIMEOUT: Duration = Duration::from_secs(30);

/// An external cluster manager that runs agents as its jobs.
pub trait ClusterManager {
    /// The name of the cluster manager on the command line.
    const NAME: &str;

    /// Submits one job, and returns its id.
    fn submit_job(&self, request: &JobRequest) -> impl Future<Output = anyhow::Result<String>>;

    /// Returns the jobs with `label` that are pending, running or recently ended.
    fn list_jobs(&self, label: &str) -> impl Future<Output = anyhow::Result<Vec<Job>>>;

    /// Cancels `job` if it is pending, or purges it if it has ended.
    fn remove_job(&self, job: &Job) -> impl Future<Output = anyhow::Result<()>>;

    /// Removes the secrets that are stored for jobs with `label`, except those of `active_jobs`. This covers the jobs
    /// that the cluster manager has garbage-collected before [`remove_job`](Self::remove_job) was called.
    fn remove_orphaned_secrets(&self, label: &str, active_jobs: &[Job]) -> impl Future<Output = anyhow::Result<()>>;

    /// Returns the allocation of the job in which this process runs.
    fn get_allocation() -> impl Future<Output = anyhow::Result<JobAllocation>>;
}

/// A job to submit.
pub struct JobRequest {
    /// Identifies the jobs of one pool of one cluster.
    pub label: String,
    /// Whole cores, and memory.
    pub resources: Resources,
    /// The maximum run time of the job.
    pub time_limit: Option<Duration>,
    /// The `sh` command line that starts the agent.
    pub command: String,
    /// The agent's environment variables. They include a token, so they must not appear in command lines or job
    /// listings.
    pub variables: Vec<(&'static str, String)>,
}

/// A job, as the cluster manager lists it.
#[derive(Clone, PartialEq, Debug)]
pub struct Job {
    /// The cluster manager's id of the job.
    pub id: String,
    /// The job's current state.
    pub state: JobState,
}

/// The state of a job in the cluster manager.
#[derive(Clone, PartialEq, Debug)]
pub enum JobState {
    /// The job is queued, for this reason if the cluster manager reports one.
    Pending(Option<String>),
    /// The job has been allocated its resources.
    Running,
    /// The job succeeded or was cancelled.
    Ended,
    /// The job failed, for this reason.
    Failed(String),
}

/// The resources and time that the cluster manager has allocated to a job.
pub struct JobAllocation {
    /// The cluster manager's id of the job.
    pub job_id: String,
    /// The job's cores and memory.
    pub resources: Resources,
    /// The time that remains until the job's time limit, if it has one.
    pub remaining_time: Option<Duration>,
}

/// Runs `command` with `input` as its stdin, and returns its stdout. Fails after `COMMAND_TIMEOUT`.
pub(super) async fn run_command(command: &mut Command, input: &str) -> anyhow::Result<String> {
    let (program, mut stdin) = (command.as_std().get_program().display().to_string(), tempfile::tempfile()?);
    stdin.write_all(input.as_bytes()).and_then(|()| stdin.rewind())?;
    let output_future = command.stdin(stdin).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true).output();
    let output = tokio::time::timeout(COMMAND_TIMEOUT, output_future).await;
    let output = output.ok().with_context(|| format!("{program} did not finish within {COMMAND_TIMEOUT:?}"))?;
    let output = output.with_context(|| format!("cannot run {program}; put it on the PATH"))?;
    if !output.status.success() {
        bail!(
            "{program} failed: {}",
            Vec::from_iter(String::from_utf8_lossy(&output.stderr).split_whitespace()).join(" ")
        );
    }
    Ok(String::from_utf8_lossy(&output.stdout).into())
}

/// Parses the environment variable `name`, which the cluster manager sets inside a job.
pub(super) fn parse_job_variable<T: std::str::FromStr>(name: &str) -> anyhow::Result<T> {
    let value = std::env::var(name).ok().and_then(|text| text.parse().ok());
    value.with_context(|| format!("{name} is not set; --allocation is for an agent inside a job"))
}
