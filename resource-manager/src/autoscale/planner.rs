//! Decides when to submit and when to cancel a job. The caller supplies the time.
//!
//! A job counts against `max_agents` until there is evidence that it has ended. Absence from a listing is not evidence.

use super::cluster_manager::{Job, JobState};
use firesteel_protocol::api::Shortfall;
use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

const INITIAL_BACKOFF: Duration = Duration::from_secs(2);
const MAX_BACKOFF: Duration = Duration::from_secs(300);
/// A surplus job is cancelled only after this delay, so that it keeps its queue position through a short drop in
/// demand, such as between two stages.
pub(super) const SCALE_DOWN_DELAY: Duration = Duration::from_secs(10);
/// An unlisted job counts as ended once its agent has been disconnected for this long, which exceeds the time that an
/// agent takes to re-register.
const UNLISTED_AGENT_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(PartialEq, Debug)]
pub(super) enum ScalingAction {
    Submit,
    Remove(Job),
}

#[derive(Default)]
pub(super) struct Planner {
    pub max_agents: usize,
    /// The jobs that are not known to have ended.
    pub active_jobs: Vec<Job>,
    /// The ids of the jobs in `active_jobs` that were missing from the latest listing.
    unlisted_job_ids: BTreeSet<String>,
    /// The ids of the ended jobs in the latest listing. It is `None` until the first listing, whose failures predate
    /// this autoscaler and cause no backoff.
    ended_job_ids: Option<BTreeSet<String>>,
    /// The ids of the jobs whose removal has succeeded, but that the cluster manager may still list as ended.
    removed_job_ids: BTreeSet<String>,
    /// The time at which the master last listed the agent of each active job.
    agent_last_seen: BTreeMap<String, Instant>,
    surplus_since: Option<Instant>,
    /// The cause of the latest failure, and the backoff for the next one. It is cleared when an agent registers.
    failure: Option<(String, Duration)>,
    pub retry_at: Option<Instant>,
}

impl Planner {
    pub fn new(max_agents: usize) -> Self {
        Self { max_agents, ..Self::default() }
    }

    pub fn record_failure(&mut self, now: Instant, cause: String) {
        let backoff = self.failure.as_ref().map_or(INITIAL_BACKOFF, |(_, next)| *next);
        // Failures within one backoff period count as one.
        let is_new = self.retry_at.is_none_or(|retry_at| retry_at <= now);
        if is_new {
            self.retry_at = Some(now + backoff);
        }
        self.failure = Some((cause, if is_new { (backoff * 2).min(MAX_BACKOFF) } else { backoff }));
    }

    /// Stops counting the job `job_id`, which the cluster manager has cancelled or purged.
    pub fn remove_job(&mut self, job_id: &str) {
        self.active_jobs.retain(|job| job.id != job_id);
        self.unlisted_job_ids.remove(job_id);
        self.removed_job_ids.insert(job_id.into());
    }

    /// Returns the cause of the latest failure, or otherwise the reason why a job has no agent yet.
    pub fn get_status_message(&self) -> Option<String> {
        let pending = self.active_jobs.iter().find_map(|job| match &job.state {
            JobState::Pending(Some(reason)) => Some(format!("job {} is pending: {reason}", job.id)),
            _ => None,
        });
        let unlisted = self.unlisted_job_ids.iter().find(|id| !self.agent_last_seen.contains_key(*id)).map(|id| {
            format!("job {id} is not listed, and counts against --max-agents; if it has ended, restart the autoscaler")
        });
        self.failure.as_ref().map(|(cause, _)| cause.clone()).or(unlisted).or(pending)
    }

    /// Returns whether a new listing from the cluster manager could change the plan.
    pub fn needs_listing(&self, shortfall: &Shortfall) -> bool {
        let may_grow = shortfall.agents > 0 && self.active_jobs.len() < self.max_agents;
        self.ended_job_ids.is_none()
            || may_grow
            || self.active_jobs.iter().any(|job| !shortfall.joined.contains(&job.id))
    }

    pub fn plan_actions(&mut self, now: Instant, shortfall: &Shortfall, jobs: Vec<Job>) -> Vec<ScalingAction> {
        let jobs = self.complete_listing(now, shortfall, jobs);
        let (active_jobs, ended_jobs): (Vec<_>, Vec<_>) =
            jobs.into_iter().partition(|job| matches!(job.state, JobState::Pending(_) | JobState::Running));
        let registered_job_ids =
            active_jobs.iter().filter(|job| shortfall.joined.contains(&job.id)).map(|job| job.id.clone());
        if registered_job_ids.filter(|id| self.agent_last_seen.insert(id.clone(), now).is_none()).count() > 0 {
            (self.failure, self.retry_at) = (None, None);
        }
        self.agent_last_seen.retain(|id, _| active_jobs.iter().any(|job| job.id == *id));

        let previous_ended_ids = self.ended_job_ids.replace(ended_jobs.iter().map(|job| job.id.clone()).collect());
        self.removed_job_ids.retain(|id| ended_jobs.iter().any(|job| job.id == *id));
        let mut actions = Vec::new();
        for job in ended_jobs {
            if let JobState::Failed(cause) = &job.state
                && previous_ended_ids.as_ref().is_some_and(|ids| !ids.contains(&job.id))
            {
                self.record_failure(now, format!("job {} failed: {cause}", job.id));
            }
            if !self.removed_job_ids.contains(&job.id) {
                actions.push(ScalingAction::Remove(job));
            }
        }

        let starting_count = active_jobs.iter().filter(|job| !self.agent_last_seen.contains_key(&job.id)).count();
        self.surplus_since = (starting_count > shortfall.agents).then(|| self.surplus_since.unwrap_or(now));
        if self.surplus_since.is_some_and(|since| now >= since + SCALE_DOWN_DELAY) {
            let pending = active_jobs.iter().rev().filter(|job| matches!(job.state, JobState::Pending(_)));
            // An unlisted job may be on another cluster, where its id names a different job than here.
            let pending = pending.filter(|job| !self.unlisted_job_ids.contains(&job.id));
            actions.extend(pending.take(starting_count - shortfall.agents).cloned().map(ScalingAction::Remove));
        }
        if self.retry_at.is_none_or(|retry_at| retry_at <= now) {
            // After a failure, only one job is submitted, to test whether the cause persists.
            let required_count = if self.failure.is_some() { shortfall.agents.min(1) } else { shortfall.agents };
            let submit_count =
                required_count.saturating_sub(starting_count).min(self.max_agents.saturating_sub(active_jobs.len()));
            actions.extend((0..submit_count).map(|_| ScalingAction::Submit));
        }
        self.active_jobs = active_jobs;
        actions
    }

    /// Adds the known jobs that are missing from `listing`, and marks a job as running if its agent is still
    /// registered.
    fn complete_listing(&mut self, now: Instant, shortfall: &Shortfall, mut listing: Vec<Job>) -> Vec<Job> {
        self.unlisted_job_ids.clear();
        let listed_count = listing.len();
        for known_job in &self.active_jobs {
            let is_registered = shortfall.joined.contains(&known_job.id);
            let has_timed_out =
                self.agent_last_seen.get(&known_job.id).is_some_and(|seen_at| now >= *seen_at + UNLISTED_AGENT_TIMEOUT);
            match listing[..listed_count].iter_mut().find(|job| job.id == known_job.id) {
                Some(listed) if is_registered => listed.state = JobState::Running,
                None if is_registered || !has_timed_out => {
                    let state = if is_registered { JobState::Running } else { known_job.state.clone() };
                    listing.push(Job { id: known_job.id.clone(), state });
                    self.unlisted_job_ids.insert(known_job.id.clone());
                }
                _ => {}
            }
        }
        listing
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use JobState::{Failed, Pending, Running};

    fn create_jobs<const N: usize>(states: [JobState; N]) -> Vec<Job> {
        states.into_iter().enumerate().map(|(id, state)| Job { id: id.to_string(), state }).collect()
    }

    fn create_shortfall(agents: usize, joined: &[&str]) -> Shortfall {
        Shortfall { agents, joined: joined.iter().map(ToString::to_string).collect() }
    }

    #[test]
    fn starting_jobs_count_against_demand_and_all_jobs_against_limit() {
        let count_submissions = |agents| {
            Planner::new(5)
                .plan_actions(
                    Instant::now(),
                    &create_shortfall(agents, &["0"]),
                    create_jobs([Running, Running, Pending(None)]),
                )
                .len()
        };
        assert_eq!([0, 2, 3, 100].map(count_submissions), [0, 0, 1, 2]);
    }

    #[test]
    fn surplus_pending_job_is_cancelled_after_scale_down_delay() {
        let (mut planner, now, listing) =
            (Planner::new(5), Instant::now(), create_jobs([Running, Pending(Some("Priority".into()))]));
        assert_eq!(planner.plan_actions(now, &create_shortfall(0, &["0"]), listing.clone()), []);
        assert_eq!(planner.get_status_message().unwrap(), "job 1 is pending: Priority");
        assert_eq!(
            planner.plan_actions(now + SCALE_DOWN_DELAY, &create_shortfall(0, &["0"]), listing.clone()),
            [ScalingAction::Remove(listing[1].clone())]
        );
    }

    #[test]
    fn removal_of_ended_job_is_repeated_until_it_succeeds() {
        let mut planner = Planner::new(5);
        let listing = create_jobs([JobState::Ended]);
        let plan =
            |planner: &mut Planner| planner.plan_actions(Instant::now(), &create_shortfall(0, &[]), listing.clone());
        for _ in 0..2 {
            assert_eq!(plan(&mut planner), [ScalingAction::Remove(listing[0].clone())]);
        }
        planner.remove_job("0");
        for _ in 0..2 {
            assert_eq!(plan(&mut planner), []);
        }
    }

    #[test]
    fn unlisted_job_counts_against_limit_until_its_agent_times_out() {
        let start = Instant::now();
        let after = |seconds| start + Duration::from_secs(seconds);
        let mut planner = Planner::new(1);
        assert_eq!(planner.plan_actions(start, &create_shortfall(5, &[]), create_jobs([Pending(None)])), []);
        for (seconds, demand) in [(1, 5), (100, 0), (200, 0), (100_000, 5)] {
            assert_eq!(planner.plan_actions(after(seconds), &create_shortfall(demand, &[]), Vec::new()), []);
        }
        assert!(planner.get_status_message().unwrap().starts_with("job 0 is not listed"));

        assert_eq!(planner.plan_actions(after(100_001), &create_shortfall(5, &["0"]), Vec::new()), []);
        assert_eq!(planner.get_status_message(), None);
        assert_eq!(
            planner.plan_actions(after(100_002), &create_shortfall(5, &["0"]), create_jobs([JobState::Ended])),
            []
        );
        assert_eq!(planner.plan_actions(after(100_003), &create_shortfall(5, &[]), Vec::new()), []);
        assert_eq!(
            planner.plan_actions(after(100_002) + UNLISTED_AGENT_TIMEOUT, &create_shortfall(5, &[]), Vec::new()),
            [ScalingAction::Submit]
        );
    }

    #[test]
    fn failures_double_backoff_until_agent_registers() {
        let (mut planner, start, failed) = (Planner::new(9), Instant::now(), || Failed("no such program".into()));
        let mut count_submissions = |seconds, joined: &[&str], listing| {
            let actions =
                planner.plan_actions(start + Duration::from_secs(seconds), &create_shortfall(2, joined), listing);
            (
                actions.iter().filter(|action| **action == ScalingAction::Submit).count(),
                planner.get_status_message().is_some(),
            )
        };
        assert_eq!(count_submissions(0, &[], create_jobs([failed()])), (2, false));
        assert_eq!(count_submissions(1, &[], create_jobs([failed(), failed(), failed()])), (0, true));
        assert_eq!(count_submissions(3, &[], create_jobs([failed(), failed(), failed()])), (1, true));
        for (seconds, expected) in [(4, 0), (7, 0), (8, 1)] {
            assert_eq!(
                count_submissions(seconds, &[], create_jobs([failed(), failed(), failed(), failed()])),
                (expected, true)
            );
        }
        assert_eq!(
            count_submissions(9, &["4"], create_jobs([failed(), failed(), failed(), failed(), Running])),
            (2, false)
        );
    }
}
