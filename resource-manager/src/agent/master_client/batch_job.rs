//! An agent that runs inside a Slurm or Nomad job. The agent requests its own drain, so the job ends even if the
//! autoscaler or the master has stopped.

use crate::agent::AgentState;
use crate::agent_protocol::AgentToMaster;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// How long a draining agent with no process waits for the master's `Shutdown` message before it exits without one.
const DRAIN_ACK_TIMEOUT: Duration = Duration::from_secs(5);
/// The drain starts when a fifth of the job's time remains, or when this much remains if that is less.
const MAX_DRAIN_DURATION: Duration = Duration::from_secs(600);

/// The Slurm or Nomad job in which an agent runs.
pub struct BatchJob {
    /// The cluster manager's name and its job id, separated by a space.
    pub job: String,
    /// The time that remains until the job's time limit, if it has one.
    pub remaining_time: Option<Duration>,
    /// The agent requests a drain when it has run no process for this long.
    pub idle_timeout: Duration,
}

/// Requests a drain when the agent is idle or `batch_job` nears its time limit. Returns only if the master has not shut
/// the agent down within `DRAIN_ACK_TIMEOUT` or by the time limit.
pub async fn drain_when_idle_or_expiring(batch_job: Option<BatchJob>, agent: &AgentState) {
    let Some(BatchJob { remaining_time, idle_timeout, .. }) = batch_job else { return std::future::pending().await };
    let (started_at, drain_duration) =
        (Instant::now(), remaining_time.map(|remaining| (remaining / 5).min(MAX_DRAIN_DURATION)).unwrap_or_default());
    let (mut last_busy_at, mut draining_since, mut previous_launch_count) = (started_at, None, 0);
    loop {
        tokio::time::sleep(POLL_INTERVAL).await;
        let (now, launch_count) = (Instant::now(), agent.launch_count.load(Ordering::Relaxed));
        // A process may have started and exited between two polls, so the launch count is compared too.
        if !agent.processes.lock().is_empty()
            || std::mem::replace(&mut previous_launch_count, launch_count) != launch_count
        {
            last_busy_at = now;
        }
        let remaining = remaining_time.map(|limit| limit.saturating_sub(now - started_at));
        if draining_since.is_none()
            && now - last_busy_at < idle_timeout
            && remaining.is_none_or(|remaining| remaining > drain_duration)
        {
            continue;
        }
        if now - last_busy_at.max(*draining_since.get_or_insert(now)) > DRAIN_ACK_TIMEOUT
            || remaining == Some(Duration::ZERO)
        {
            return tracing::warn!("exiting without a shutdown message from the master");
        }
        // The request is repeated, because the master may not have stored it. The last quarter of `drain_duration` is
        // reserved for stopping processes.
        agent.reports.replace(AgentToMaster::RequestDrain(
            remaining.map(|remaining| remaining.saturating_sub(drain_duration / 4)),
        ));
    }
}
