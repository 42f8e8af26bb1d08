//! The ids, properties and status of jobs, and the selection of jobs to cancel.

use crate::CallSite;
use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

/// Identifies a job within its driver. The first job is 1.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Debug)]
pub struct JobId(pub u64);

/// The properties that identify a job and select it for cancellation. A job inherits them from the thread that submits
/// it.
#[derive(Clone, Default)]
pub struct JobProperties {
    /// The group, by which jobs can be cancelled.
    pub group: Option<String>,
    /// The text that the status page shows for the job.
    pub description: Option<String>,
    /// The tags, by which jobs can be cancelled.
    pub tags: BTreeSet<String>,
    /// The cancellation flags of the `JobHandle`s that this thread runs under.
    pub cancellation_flags: Vec<Arc<AtomicBool>>,
}

/// Selects the jobs to cancel, in addition to those whose handle has been cancelled.
pub enum JobSelector {
    /// No other job.
    CancelledHandlesOnly,
    /// The job with this id.
    Id(JobId),
    /// The jobs in this group.
    Group(String),
    /// The jobs that have this tag.
    Tag(String),
    /// All running jobs.
    All,
}

/// A running job, from `Context::active_jobs`.
#[derive(Clone, PartialEq, Eq, Debug)]
#[non_exhaustive]
pub struct JobStatus {
    /// The job id, for `Context::cancel_job`.
    pub id: u64,
    /// The job's action, and the line that called it.
    pub action: String,
    /// From `Context::set_job_group`.
    pub group: Option<String>,
    /// From `Context::set_job_description`.
    pub description: Option<String>,
    /// From `Context::add_job_tag`.
    pub tags: BTreeSet<String>,
    /// The number of tasks in the job's last stage.
    pub tasks: usize,
    /// The number of those tasks that have finished.
    pub finished_tasks: usize,
}

impl JobProperties {
    pub(crate) fn is_cancelled(&self) -> bool {
        self.cancellation_flags.iter().any(|flag| flag.load(Ordering::SeqCst))
    }

    pub(crate) fn to_job_status(
        &self,
        (JobId(id), call_site, finished_tasks, tasks): (JobId, &CallSite, usize, usize),
    ) -> JobStatus {
        let Self { group, description, tags, .. } = self.clone();
        JobStatus { id, action: call_site.to_string(), group, description, tags, tasks, finished_tasks }
    }
}

impl JobSelector {
    pub(crate) fn matches_job(&self, job: JobId, properties: &JobProperties) -> bool {
        properties.is_cancelled()
            || match self {
                Self::CancelledHandlesOnly => false,
                Self::Id(id) => *id == job,
                Self::Group(name) => properties.group.as_ref() == Some(name),
                Self::Tag(name) => properties.tags.contains(name),
                Self::All => true,
            }
    }
}
