//! Concurrent jobs and job cancellation.

use crate::{Context, JobStatus, Result};
use firesteel_scheduler::jobs::{JobId, JobProperties, JobSelector};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{cell::RefCell, thread};

thread_local! {
    static JOB_PROPERTIES: RefCell<JobProperties> = RefCell::default();
}

/// Returns the properties of the jobs that this thread submits.
pub(crate) fn get_job_properties() -> JobProperties {
    JOB_PROPERTIES.with_borrow(JobProperties::clone)
}

/// A handle to actions that run on a separate thread. Created by [`Context::spawn`]. Dropping it does not cancel them.
///
/// ```
/// # let sc = firesteel::Context::local(2);
/// let (evens, odds) = (sc.range(0, 9, 2).count_async(), sc.range(1, 9, 2).count_async());
/// assert_eq!((evens.join()?, odds.join()?), (5, 4));
/// # Ok::<(), firesteel::Error>(())
/// ```
pub struct JobHandle<R> {
    context: Context,
    cancellation_flag: Arc<AtomicBool>,
    thread: thread::JoinHandle<Result<R>>,
}

impl<R> JobHandle<R> {
    /// Fails the running job, and any job that the actions submit later, with
    /// [`Error::Cancelled`](crate::Error::Cancelled).
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let job = sc.parallelize([1]).flat_map(|n| std::iter::repeat(*n)).count_async();
    /// job.cancel();
    /// assert!(job.join().is_err());
    /// ```
    pub fn cancel(&self) {
        self.cancellation_flag.store(true, Ordering::SeqCst);
        self.context.driver().cancel_jobs(JobSelector::CancelledHandlesOnly);
    }

    /// Returns whether [`join`](Self::join) would return immediately.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let job = sc.parallelize(0..9).count_async();
    /// while !job.is_finished() {}
    /// assert_eq!(job.join()?, 9);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    pub fn is_finished(&self) -> bool {
        self.thread.is_finished()
    }

    /// Waits for the result.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// assert_eq!(sc.spawn(|| Ok(7)).join()?, 7);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    pub fn join(self) -> Result<R> {
        self.thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

impl Context {
    /// Runs `actions` on a background thread. Concurrent jobs share the app's cores evenly.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let endless = sc.parallelize([1]).flat_map(|n| std::iter::repeat(*n));
    /// let job = sc.spawn(move || endless.count());
    /// assert_eq!(sc.parallelize(0..9).count()?, 9);
    /// job.cancel();
    /// assert!(matches!(job.join(), Err(firesteel::Error::Cancelled)));
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    pub fn spawn<R: Send + 'static>(&self, actions: impl FnOnce() -> Result<R> + Send + 'static) -> JobHandle<R> {
        let (mut properties, cancellation_flag) = (get_job_properties(), Arc::<AtomicBool>::default());
        properties.cancellation_flags.push(cancellation_flag.clone());
        let thread = thread::spawn(move || {
            JOB_PROPERTIES.set(properties);
            actions()
        });
        JobHandle { context: self.clone(), cancellation_flag, thread }
    }

    /// Returns the running jobs, oldest first.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let endless = sc.parallelize([1]).flat_map(|n| std::iter::repeat(*n));
    /// let job = endless.count_async();
    /// while sc.active_jobs()?.is_empty() {}
    /// assert_eq!(sc.active_jobs()?[0].finished_tasks, 0);
    /// job.cancel();
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    pub fn active_jobs(&self) -> Result<Vec<JobStatus>> {
        Ok(self.driver().list_active_jobs()?)
    }

    /// Sets the `group` of the jobs that this thread submits from now on. `None` clears it.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let endless = sc.parallelize([1]).flat_map(|n| std::iter::repeat(*n));
    /// sc.set_job_group(Some("reports"));
    /// let job = endless.count_async();
    /// while sc.active_jobs()?.is_empty() {}
    /// assert_eq!(sc.active_jobs()?[0].group.as_deref(), Some("reports"));
    /// job.cancel();
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    pub fn set_job_group(&self, group: Option<&str>) {
        JOB_PROPERTIES.with_borrow_mut(|properties| properties.group = group.map(String::from));
    }

    /// Sets the `description` of the jobs that this thread submits from now on. `None` clears it.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let endless = sc.parallelize([1]).flat_map(|n| std::iter::repeat(*n));
    /// sc.set_job_description(Some("for ever"));
    /// let job = endless.count_async();
    /// while sc.active_jobs()?.is_empty() {}
    /// assert_eq!(sc.active_jobs()?[0].description.as_deref(), Some("for ever"));
    /// job.cancel();
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    pub fn set_job_description(&self, description: Option<&str>) {
        JOB_PROPERTIES.with_borrow_mut(|properties| properties.description = description.map(String::from));
    }

    /// Adds `tag` to the jobs that this thread submits from now on. A job can have many tags.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let endless = sc.parallelize([1]).flat_map(|n| std::iter::repeat(*n));
    /// sc.add_job_tag("nightly");
    /// let job = endless.count_async();
    /// while sc.active_jobs()?.is_empty() {}
    /// assert!(sc.active_jobs()?[0].tags.contains("nightly"));
    /// job.cancel();
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    pub fn add_job_tag(&self, tag: &str) {
        JOB_PROPERTIES.with_borrow_mut(|properties| properties.tags.insert(tag.into()));
    }

    /// Undoes [`add_job_tag`](Self::add_job_tag), for this thread's later jobs.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let endless = sc.parallelize([1]).flat_map(|n| std::iter::repeat(*n));
    /// sc.add_job_tag("nightly");
    /// sc.remove_job_tag("nightly");
    /// let job = endless.count_async();
    /// while sc.active_jobs()?.is_empty() {}
    /// assert!(sc.active_jobs()?[0].tags.is_empty());
    /// job.cancel();
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    pub fn remove_job_tag(&self, tag: &str) {
        JOB_PROPERTIES.with_borrow_mut(|properties| properties.tags.remove(tag));
    }

    /// Cancels job `id`, if it is still running.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let endless = sc.parallelize([1]).flat_map(|n| std::iter::repeat(*n));
    /// let job = endless.count_async();
    /// while sc.active_jobs()?.is_empty() {}
    /// sc.cancel_job(sc.active_jobs()?[0].id);
    /// assert!(matches!(job.join(), Err(firesteel::Error::Cancelled)));
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    pub fn cancel_job(&self, id: u64) {
        self.driver().cancel_jobs(JobSelector::Id(JobId(id)));
    }

    /// Cancels the running jobs in `group`.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let endless = sc.parallelize([1]).flat_map(|n| std::iter::repeat(*n));
    /// sc.set_job_group(Some("reports"));
    /// let job = endless.count_async();
    /// while sc.active_jobs()?.is_empty() {}
    /// sc.cancel_job_group("reports");
    /// assert!(matches!(job.join(), Err(firesteel::Error::Cancelled)));
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    pub fn cancel_job_group(&self, group: &str) {
        self.driver().cancel_jobs(JobSelector::Group(group.into()));
    }

    /// Cancels the running jobs that have `tag`.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let endless = sc.parallelize([1]).flat_map(|n| std::iter::repeat(*n));
    /// sc.add_job_tag("nightly");
    /// let job = endless.count_async();
    /// while sc.active_jobs()?.is_empty() {}
    /// sc.cancel_jobs_with_tag("nightly");
    /// assert!(matches!(job.join(), Err(firesteel::Error::Cancelled)));
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    pub fn cancel_jobs_with_tag(&self, tag: &str) {
        self.driver().cancel_jobs(JobSelector::Tag(tag.into()));
    }

    /// Cancels all running jobs. Cached RDDs and later jobs are not affected.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let endless = sc.parallelize([1]).flat_map(|n| std::iter::repeat(*n));
    /// let job = endless.count_async();
    /// while sc.active_jobs()?.is_empty() {}
    /// sc.cancel_all_jobs();
    /// assert!(matches!(job.join(), Err(firesteel::Error::Cancelled)));
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    pub fn cancel_all_jobs(&self) {
        self.driver().cancel_jobs(JobSelector::All);
    }
}
