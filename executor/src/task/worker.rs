//! Runs one task on the current thread, and converts its outcome into a status update.

use super::context::TaskContext;
use super::io_retries;
use super::panics::{self, Panic};
use super::slot::TaskSlot;
use crate::codec::Encoder;
use crate::env::ExecutorEnv;
use crate::messages::{Failure, RddId, Task, TaskMetrics, TaskStatusUpdate};
use bytes::Bytes;
use std::cell::Cell;
use std::sync::Arc;
use std::time::Instant;

/// A loaded plan. The executor calls it for each task, on many threads at once.
pub trait Stage: Send + Sync {
    /// Computes one partition, and returns the encoded result for the driver.
    fn run(&self, task: &TaskContext) -> Result<Bytes, Failure>;

    /// Returns the RDDs whose blocks the stage reads or stores. They are evicted last while the stage runs.
    fn list_persisted_rdds(&self) -> Vec<RddId>;

    /// Names the file and the range of it that this thread was reading when its task failed.
    fn describe_input(&self) -> Option<String> {
        None
    }
}

/// A loaded plan, or the error from loading it.
pub(crate) type Plan = Result<Box<dyn Stage>, Failure>;

thread_local! {
    static CURRENT_RDD_ID: Cell<Option<RddId>> = const { Cell::new(None) };
}

/// Sets the RDD whose operator is running on this thread, and returns the previous one.
#[inline]
pub fn set_current_rdd_id(rdd_id: Option<RddId>) -> Option<RddId> {
    CURRENT_RDD_ID.replace(rdd_id)
}

/// Returns the RDD whose operator is running on this thread, if the thread is running a task.
#[inline]
pub fn get_current_rdd_id() -> Option<RddId> {
    CURRENT_RDD_ID.get()
}

/// The state that a task thread reuses between tasks.
pub(super) struct Worker {
    pub slot: Arc<TaskSlot>,
    reusable_buckets: Cell<Vec<Encoder>>,
}

impl Worker {
    pub fn for_current_thread() -> Self {
        Self { slot: Arc::new(TaskSlot::for_current_thread()), reusable_buckets: Cell::default() }
    }

    pub fn run_task(&self, env: &ExecutorEnv, task: &Task, plan: &Plan) -> TaskStatusUpdate {
        // Reading the wall clock first ensures that a task's reported end never follows the next task's start.
        let started_at = firesteel_protocol::api::now();
        let start = Instant::now();
        let _span = tracing::info_span!(
            "task",
            executor_id = env.executor_id.0,
            stage_id = task.stage.0,
            task_id = task.id.0,
            partition = task.partition,
            attempt = task.attempt,
        )
        .entered();
        tracing::debug!("task started");
        let context = TaskContext::new(task, env, &self.slot, &self.reusable_buckets);
        io_retries::set_current_task(Some((task.id, env.report.clone())));
        let outcome = panics::catch_with_backtrace(|| {
            context.check_preemption()?;
            context.check_local_inputs()?;
            plan.as_ref().map_err(Failure::clone)?.run(&context)
        });
        io_retries::set_current_task(None);
        let rdd_id = set_current_rdd_id(None);
        let mut outcome = outcome.unwrap_or_else(|Panic { message, backtrace }| {
            let backtrace = panics::format_backtrace(&backtrace);
            Err(Failure::UserError { rdd_id, message, input: None, backtrace, detail: None })
        });
        if let Err(Failure::UserError { input, .. }) = &mut outcome
            && let Ok(stage) = plan
            && !context.is_cancelled()
        {
            *input = panics::catch_panic(|| stage.describe_input()).unwrap_or(None);
        }
        let metrics = TaskMetrics { started_at, elapsed: start.elapsed(), ..context.take_metrics() };
        match &outcome {
            _ if context.is_cancelled() => tracing::debug!(elapsed = ?metrics.elapsed, "cancelled task stopped"),
            Ok(_) => tracing::debug!(
                elapsed = ?metrics.elapsed,
                read_bytes = metrics.read_bytes,
                shuffled_bytes = metrics.shuffled_bytes,
                spilled_bytes = metrics.spilled_bytes,
                "task finished",
            ),
            Err(Failure::UserError { message, .. }) => tracing::warn!(error = message, "task failed"),
            Err(failure) => tracing::warn!(?failure, "task failed"),
        }
        TaskStatusUpdate { task: task.id, outcome, metrics }
    }
}
