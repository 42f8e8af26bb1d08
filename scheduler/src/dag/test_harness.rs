use super::fixtures::create_job;
use super::*;
pub use firesteel_executor::messages::{BlockId, Failure, TaskMetrics};
use firesteel_executor::messages::{BlockReport, Checksum, Task, TaskStatusUpdate};

pub const A: ExecutorId = ExecutorId(1);
pub const B: ExecutorId = ExecutorId(2);

/// A scheduler with fake executors, whose tasks end only when the test ends them.
pub struct TestHarness {
    pub scheduler: Scheduler,
    pub now: Instant,
    pub running_tasks: Vec<(ExecutorId, Task)>,
    /// For every launched task: the id of its stage's last RDD, its partition and its executor.
    pub launched_tasks: Vec<(u64, usize, ExecutorId)>,
    /// All messages to executors other than task launches.
    pub sent_messages: Vec<(ExecutorId, ToExecutor)>,
    pub job_results: BTreeMap<JobId, Result<Vec<Bytes>>>,
    pub replaced_executors: Vec<ExecutorId>,
    job_count: u64,
}

impl TestHarness {
    pub fn with_executors(ids: &[ExecutorId]) -> Self {
        let (scheduler, running_tasks, launched_tasks, sent_messages, job_results) = Default::default();
        let mut harness = Self {
            scheduler,
            now: Instant::now(),
            running_tasks,
            launched_tasks,
            sent_messages,
            job_results,
            replaced_executors: Vec::new(),
            job_count: 0,
        };
        harness.scheduler.event_log = Some(EventLog::new(harness.now, 0.0));
        ids.iter().for_each(|id| harness.add_executor(*id));
        harness
    }

    pub fn add_executor(&mut self, id: ExecutorId) {
        self.apply_event(Event::ExecutorRegistered {
            peer: BlockManagerId { id, address: ([127, 0, 0, 1], 1).into() },
            host: format!("host-{id}"),
        });
        self.set_slots(id, 1);
    }

    pub fn apply_event(&mut self, event: Event) {
        self.scheduler.handle_event(self.now, event);
        self.advance_time(Duration::ZERO);
    }

    pub fn set_slots(&mut self, id: ExecutorId, slot_count: usize) {
        self.apply_event(Event::FromExecutor(id, FromExecutor::SlotCount(slot_count)));
    }

    pub fn advance_time(&mut self, duration: Duration) {
        self.now += duration;
        self.scheduler.launch_tasks(self.now);
        self.scheduler.check_invariants();
        for effect in std::mem::take(&mut self.scheduler.effects) {
            match effect {
                Effect::Send(executor_id, ToExecutor::LaunchTask(task)) => {
                    assert!(
                        self.scheduler.executors.contains_key(&executor_id),
                        "a task was sent to lost executor {executor_id}"
                    );
                    self.launched_tasks.push((
                        self.scheduler.stages[&task.stage].kind.rdd().id.0,
                        task.partition,
                        executor_id,
                    ));
                    self.running_tasks.push((executor_id, task));
                }
                Effect::Send(executor_id, message) => self.sent_messages.push((executor_id, message)),
                Effect::ReplaceExecutor(id) => self.replaced_executors.push(id),
                Effect::UpdateAccumulators(_) | Effect::ExcludeExecutor(_) => {}
                Effect::JobEnded(job, result) => {
                    assert!(self.job_results.insert(job, result).is_none(), "a job ended twice")
                }
            }
        }
    }

    pub fn submit_job(&mut self, rdd: &Arc<RddDescriptor>) -> JobId {
        self.submit_job_with(rdd, |_| {})
    }

    pub fn submit_job_with(&mut self, rdd: &Arc<RddDescriptor>, modify_job: impl FnOnce(&mut Job)) -> JobId {
        self.job_count += 1;
        let mut job = create_job(1000 + self.job_count, rdd);
        modify_job(&mut job);
        self.apply_event(Event::JobSubmitted(JobId(self.job_count), job));
        JobId(self.job_count)
    }

    /// Ends the first task on `executor`, after `modify_update` has edited its status update. The default result is the
    /// partition index, repeated in 8 bytes.
    pub fn end_task_with(
        &mut self,
        executor: ExecutorId,
        modify_update: impl FnOnce(&mut TaskStatusUpdate, usize),
    ) -> TaskStatusUpdate {
        let (_, task) = self.running_tasks.remove(
            self.running_tasks
                .iter()
                .position(|(executor_id, _)| *executor_id == executor)
                .expect("the executor has a task"),
        );
        // Tasks of this duration are never queued on executors, so each slot has at most one.
        let task_metrics = TaskMetrics { elapsed: Duration::from_secs(1), ..TaskMetrics::default() };
        let mut status_update = TaskStatusUpdate {
            task: task.id,
            outcome: Ok(vec![task.partition as u8; 8].into()),
            metrics: task_metrics,
        };
        modify_update(&mut status_update, task.partition);
        self.apply_event(Event::FromExecutor(executor, FromExecutor::TaskFinished(status_update.clone())));
        status_update
    }

    pub fn finish_task(&mut self, executor: ExecutorId) -> TaskStatusUpdate {
        self.end_task_with(executor, |_, _| {})
    }

    pub fn finish_task_and_cache(&mut self, executor: ExecutorId, rdd: &RddDescriptor) {
        self.report_block(executor, rdd, StorageLevel::MEMORY_ONLY, 0);
        self.finish_task(executor);
    }

    /// Reports that the task on `executor` has computed and stored its partition of `rdd`.
    pub fn report_block(&mut self, executor: ExecutorId, rdd: &RddDescriptor, level: StorageLevel, checksum: Checksum) {
        *rdd.persistence.level.lock() = Some(level);
        let (_, task) =
            self.running_tasks.iter().find(|(holder, _)| *holder == executor).expect("the executor has a task");
        let block = BlockId(rdd.id, task.partition);
        let report = BlockReport {
            task: task.id,
            block,
            checksum,
            is_computed: true,
            stored: Some((level, 1)),
            accumulator_updates: Vec::new(),
        };
        self.apply_event(Event::FromExecutor(executor, FromExecutor::Block(report)));
    }

    pub fn fail_task(&mut self, executor: ExecutorId, failure: Failure) {
        self.end_task_with(executor, |report, _| report.outcome = Err(failure));
    }

    pub fn remove_executor(&mut self, id: ExecutorId) {
        self.running_tasks.retain(|(executor_id, _)| *executor_id != id);
        self.apply_event(Event::ExecutorLost { id, cause: "the executor crashed".into() });
    }

    pub fn run_until_idle(&mut self) {
        while let Some((executor, _)) = self.running_tasks.first() {
            self.finish_task(*executor);
        }
    }

    pub fn count_attempts(&self, rdd: &RddDescriptor) -> Vec<usize> {
        let count =
            |partition| self.launched_tasks.iter().filter(|task| (task.0, task.1) == (rdd.id.0, partition)).count();
        (0..rdd.layout.partition_count).map(count).collect()
    }

    pub fn has_succeeded(&self, job: JobId) -> bool {
        self.job_results.get(&job).is_some_and(Result::is_ok)
    }

    pub fn get_error(&self, job: JobId) -> String {
        self.job_results[&job].as_ref().unwrap_err().to_string()
    }
}
