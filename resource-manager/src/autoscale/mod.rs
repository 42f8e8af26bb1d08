//! `firesteel autoscale`: maintains a pool of agents that run as Slurm or Nomad jobs while apps wait for resources.
//!
//! The autoscaler has no persistent state. It finds its jobs by their label, and each agent ends its own job.

mod cluster_manager;
mod nomad;
mod planner;
mod slurm;

pub use cluster_manager::{ClusterManager, Job, JobAllocation, JobRequest, JobState};
pub use nomad::Nomad;
pub use slurm::Slurm;

use crate::agent_protocol::VersionInfo;
use anyhow::Context;
use firesteel_protocol::api::{Invitation, Pool, Shortfall};
use firesteel_protocol::{Client, ClientError, MASTER_VARIABLE, Resources, TOKEN_VARIABLE};
use planner::{Planner, ScalingAction};
use std::time::{Duration, Instant};

const MASTER_POLL_INTERVAL: Duration = Duration::from_millis(500);
/// The intervals for polling the cluster manager, whose controller all of its users share. The short one applies only
/// while the pool may change.
const ACTIVE_POLL_INTERVAL: Duration = Duration::from_secs(2);
const IDLE_POLL_INTERVAL: Duration = Duration::from_secs(60);

/// The configuration of a pool.
pub struct PoolSettings {
    /// Distinguishes this pool from the cluster's other pools.
    pub name: String,
    /// The maximum number of concurrent jobs, including pending ones.
    pub max_agents: usize,
    /// The resources that each job requests.
    pub agent_resources: Resources,
    /// The maximum run time of each job.
    pub time_limit: Option<Duration>,
    /// The `sh` command line that starts an agent.
    pub command: String,
}

/// Scales one pool.
pub struct Autoscaler<E> {
    cluster_manager: E,
    master: Client,
    settings: PoolSettings,
    label: String,
    planner: Planner,
    /// The error of the latest job listing, if it failed.
    listing_error: Option<String>,
    /// The first error among the latest cycle's removals. It causes no backoff, because submissions may still succeed.
    removal_error: Option<String>,
    secrets_checked_at: Option<Instant>,
}

impl<E: ClusterManager> Autoscaler<E> {
    /// Creates an autoscaler, after checking that both the master and the cluster manager respond.
    pub async fn start(cluster_manager: E, master: Client, settings: PoolSettings) -> anyhow::Result<Self> {
        VersionInfo::fetch_master_version(&master, "autoscaler").await?;
        let Invitation { cluster, .. } = master.get("/api/join-token").await?;
        let (label, planner) = (format!("firesteel-{cluster}-{}", settings.name), Planner::new(settings.max_agents));
        cluster_manager.list_jobs(&label).await.with_context(|| format!("{} does not answer", E::NAME))?;
        let autoscaler = Self {
            cluster_manager,
            master,
            settings,
            label,
            planner,
            listing_error: None,
            removal_error: None,
            secrets_checked_at: None,
        };
        autoscaler.report_pool_status().await?;
        Ok(autoscaler)
    }

    /// Returns the label of this pool's jobs in the cluster manager.
    pub fn label(&self) -> &str {
        &self.label
    }

    /// Scales the pool until `shutdown` completes, and then cancels the pending jobs. Running agents finish their work,
    /// and then exit.
    pub async fn run(mut self, shutdown: impl Future<Output = ()>) -> anyhow::Result<()> {
        let (mut shutdown, mut last_poll_at, mut previous_demand) = (std::pin::pin!(shutdown), None::<Instant>, 0);
        let result = loop {
            let mut shortfall = match self.report_pool_status().await {
                Ok(shortfall) => shortfall,
                // While the master is unavailable, the demand is zero, so that pending jobs are cancelled.
                Err(error) if error.is_transient() => Shortfall { agents: 0, joined: Vec::new() },
                Err(error) => break Err(error.into()),
            };
            // Demand must last for two consecutive polls. Shorter demand would end before any job started.
            shortfall.agents = std::mem::replace(&mut previous_demand, shortfall.agents).min(shortfall.agents);
            let interval =
                if self.planner.needs_listing(&shortfall) { ACTIVE_POLL_INTERVAL } else { IDLE_POLL_INTERVAL };
            if last_poll_at.is_none_or(|polled_at| polled_at.elapsed() >= interval) {
                self.scale_pool(&shortfall).await;
                last_poll_at = Some(Instant::now());
            }
            if tokio::time::timeout(MASTER_POLL_INTERVAL, &mut shutdown).await.is_ok() {
                break Ok(());
            }
        };
        let _ = self.master.delete(&format!("/api/pools/{}", self.settings.name)).await;
        self.remove_inactive_jobs().await?;
        result
    }

    /// Removes every job that is not running, and the secrets of all such jobs. Attempts each removal, and returns the
    /// first error.
    async fn remove_inactive_jobs(&self) -> anyhow::Result<()> {
        let jobs = self.cluster_manager.list_jobs(&self.label).await?;
        let (running_jobs, inactive_jobs): (Vec<_>, Vec<_>) =
            jobs.into_iter().partition(|job| job.state == JobState::Running);
        let mut result = Ok(());
        for job in &inactive_jobs {
            result = result.and(self.cluster_manager.remove_job(job).await);
        }
        result.and(self.cluster_manager.remove_orphaned_secrets(&self.label, &running_jobs).await)
    }

    fn get_status_message(&self) -> Option<String> {
        self.listing_error.clone().or_else(|| self.planner.get_status_message()).or_else(|| self.removal_error.clone())
    }

    async fn report_pool_status(&self) -> Result<Shortfall, ClientError> {
        let (Self { settings, planner, .. }, now) = (self, Instant::now());
        let running_jobs = planner.active_jobs.iter().filter(|job| job.state == JobState::Running).count();
        let pool = Pool {
            name: settings.name.clone(),
            job_resources: settings.agent_resources,
            max_agents: settings.max_agents,
            pending_jobs: planner.active_jobs.len() - running_jobs,
            running_jobs,
            status_message: self.get_status_message(),
            retry_seconds: planner
                .retry_at
                .filter(|retry_at| *retry_at > now)
                .map(|retry_at| (retry_at - now).as_secs_f64()),
        };
        let Shortfall { agents, joined } = self.master.post("/api/pools", &pool).await?;
        let own_job_ids = joined.iter().filter_map(|job| job.strip_prefix(E::NAME)?.strip_prefix(' '));
        Ok(Shortfall { agents, joined: own_job_ids.map(String::from).collect() })
    }

    /// Submits and cancels jobs to match `shortfall`. Nothing is submitted without a fresh listing, so a submission
    /// whose response was lost is never repeated.
    async fn scale_pool(&mut self, shortfall: &Shortfall) {
        let previous_message = self.get_status_message();
        self.listing_error = None;
        self.removal_error = None;
        match self.cluster_manager.list_jobs(&self.label).await {
            Ok(jobs) => {
                let actions = self.planner.plan_actions(Instant::now(), shortfall, jobs);
                self.remove_orphaned_secrets_if_due().await;
                self.execute_actions(actions).await;
            }
            Err(error) => self.listing_error = Some(format!("{error:#}")),
        }
        if let Some(message) = self.get_status_message().filter(|message| Some(message) != previous_message.as_ref()) {
            tracing::warn!("{message}");
        }
    }

    async fn remove_orphaned_secrets_if_due(&mut self) {
        if self.secrets_checked_at.is_some_and(|checked_at| checked_at.elapsed() < IDLE_POLL_INTERVAL) {
            return;
        }
        self.secrets_checked_at = Some(Instant::now());
        if let Err(error) = self.cluster_manager.remove_orphaned_secrets(&self.label, &self.planner.active_jobs).await {
            tracing::warn!("cannot remove the join tokens of ended jobs: {error:#}");
        }
    }

    async fn execute_actions(&mut self, actions: Vec<ScalingAction>) {
        for action in actions {
            match action {
                ScalingAction::Remove(job) => match self.cluster_manager.remove_job(&job).await {
                    Ok(()) => self.planner.remove_job(&job.id),
                    Err(error) => {
                        _ = self.removal_error.get_or_insert(format!("cannot remove job {}: {error:#}", job.id))
                    }
                },
                ScalingAction::Submit => {
                    if let Err(error) = self.submit_job().await {
                        return self.planner.record_failure(Instant::now(), format!("{error:#}"));
                    }
                }
            }
        }
    }

    async fn submit_job(&mut self) -> anyhow::Result<()> {
        // The join token is fetched for each job, because it may have been rotated.
        let Invitation { master, token, .. } = self.master.get("/api/join-token").await?;
        let PoolSettings { agent_resources, time_limit, ref command, .. } = self.settings;
        let variables = vec![(MASTER_VARIABLE, master), (TOKEN_VARIABLE, token.reveal().into())];
        let request = JobRequest {
            label: self.label.clone(),
            resources: agent_resources,
            time_limit,
            command: command.clone(),
            variables,
        };
        let id = self.cluster_manager.submit_job(&request).await?;
        tracing::info!(job = id, "submitted an agent");
        self.planner.active_jobs.push(Job { id, state: JobState::Pending(None) });
        Ok(())
    }
}
