//! The task threads and their queue. At most one task runs in each slot, and every task gets one status update.

use super::panics;
use super::replication::replicate_block;
use super::slot::TaskSlot;
use super::worker::{Plan, Stage, Worker};
use crate::env::ExecutorEnv;
use crate::memory::MemoryLimits;
use crate::messages::{
    ExecutorId, Failure, FromExecutor, StageId, Task, TaskId, TaskMetrics, TaskStatusUpdate, ToExecutor,
};
use crate::network::BlockClient;
use crate::storage::BlockManager;
use firesteel_protocol::Token;
use parking_lot::{Condvar, Mutex, MutexGuard};
use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, LazyLock, mpsc};
use std::thread;

/// Each narrow operator of a stage nests a few calls, and a stage can have thousands. Untouched pages use no memory.
const TASK_STACK_BYTES: usize = 256 << 20;

/// Deserializes a stage from the plan that the driver sent.
pub type StageLoader = fn(&[u8]) -> Result<Box<dyn Stage>, Failure>;

/// Runs one app's tasks and stores its blocks. Dropping it stops its threads.
pub struct Executor {
    shared: Arc<Shared>,
    load_stage: StageLoader,
    /// Drops and spills blocks. Replication has a separate queue because it blocks on other executors.
    cleanup_queue: LazyLock<BackgroundQueue>,
    replication_queue: LazyLock<BackgroundQueue>,
}

type BackgroundQueue = mpsc::Sender<Box<dyn FnOnce() + Send>>;

fn start_background_queue() -> BackgroundQueue {
    let (sender, receiver): (BackgroundQueue, _) = mpsc::channel();
    thread::spawn(move || receiver.into_iter().for_each(|work| work()));
    sender
}

struct Shared {
    env: ExecutorEnv,
    state: Mutex<State>,
    task_available: Condvar,
}

#[derive(Default)]
struct State {
    stages: BTreeMap<StageId, Arc<Plan>>,
    queue: VecDeque<(Task, Arc<Plan>)>,
    slot_count: usize,
    /// The tasks that have a slot, oldest first.
    running: Vec<ActiveTask>,
    /// The tasks whose slot was revoked. They get the next free slot, before any queued task.
    parked: Vec<ActiveTask>,
    /// The number of threads that will accept another task.
    thread_count: usize,
    is_stopped: bool,
}

struct ActiveTask {
    task: TaskId,
    stage: StageId,
    slot: Arc<TaskSlot>,
    /// Whether the thread's priority has been lowered, so that it must exit after this task.
    exits_after_task: bool,
}

impl Executor {
    /// Creates an executor with no slots. `report` sends a message to the driver, and must not block.
    pub fn new(
        id: ExecutorId,
        secret: Token,
        limits: MemoryLimits,
        load_stage: StageLoader,
        report: impl Fn(FromExecutor) + Send + Sync + 'static,
    ) -> Self {
        // Prefer the sandbox, which is on a disk, because the temporary directory may be a tmpfs.
        let spill_directory = std::env::var_os("MESOS_SANDBOX").map_or_else(std::env::temp_dir, Into::into);
        let env = ExecutorEnv {
            executor_id: id,
            limits,
            blocks: Arc::new(BlockManager::new(spill_directory)),
            block_client: BlockClient::new(secret),
            report: Arc::new(report),
        };
        let shared = Arc::new(Shared { env, state: Mutex::default(), task_available: Condvar::new() });
        Self {
            shared,
            load_stage,
            cleanup_queue: LazyLock::new(start_background_queue),
            replication_queue: LazyLock::new(start_background_queue),
        }
    }

    /// Handles one message from the driver, without waiting for any task.
    pub fn handle_message(&self, message: ToExecutor) {
        let Shared { env, state, task_available } = &*self.shared;
        match message {
            ToExecutor::Broadcast(id, bytes) => env.blocks.put_broadcast(id, bytes),
            ToExecutor::MapOutputs(shuffle, locations) => env.blocks.set_map_output_locations(shuffle, locations),
            ToExecutor::PeerLost(peer) => env.block_client.mark_peer_lost(peer),
            ToExecutor::CleanUp(target) => {
                let removed_blocks = env.blocks.remove_target(target);
                self.run_in_background(&self.cleanup_queue, |_| drop(removed_blocks));
            }
            ToExecutor::RemoveBlocks(keys) => {
                let removed_blocks = env.blocks.remove_blocks(keys.iter().copied());
                self.run_in_background(&self.cleanup_queue, |_| drop(removed_blocks));
            }
            // If the disk is full, the shuffle stays in memory until a task needs that memory and reports the error.
            ToExecutor::SpillShuffle(shuffle) => {
                self.run_in_background(&self.cleanup_queue, move |env| drop(env.blocks.spill_shuffle(shuffle)))
            }
            ToExecutor::ReplicateBlock(input, level) => self.run_in_background(&self.replication_queue, move |env| {
                // Evicting other blocks may run a record's `Serialize`, which may panic.
                let is_stored = panics::catch_panic(|| replicate_block(env, input, level)).unwrap_or(false);
                tracing::debug!(block = ?input.block, peer_id = input.location.id.0, is_stored, "replication ended");
                (env.report)(FromExecutor::BlockReplicated(input.block, input.checksum, is_stored));
            }),
            ToExecutor::BeginStage(id, plan) => {
                let plan = Arc::new((self.load_stage)(&plan));
                self.record_stage_activity(Some(plan.clone()), true);
                let replaced = state.lock().stages.insert(id, plan);
                self.record_stage_activity(replaced, false);
            }
            ToExecutor::EndStage(id) => {
                let ended = state.lock().stages.remove(&id);
                self.record_stage_activity(ended, false);
                self.cancel_tasks(|_, stage| stage == id);
            }
            ToExecutor::CancelTask(id) => self.cancel_tasks(|task, _| task == id),
            ToExecutor::LaunchTask(task) => {
                let mut state = state.lock();
                match state.stages.get(&task.stage).cloned() {
                    Some(plan) if state.slot_count > 0 => state.queue.push_back((task, plan)),
                    _ => return self.shared.report_task_killed(task.id),
                }
                drop(state);
                task_available.notify_one();
            }
        }
    }

    fn run_in_background(&self, queue: &BackgroundQueue, work: impl FnOnce(&ExecutorEnv) + Send + 'static) {
        let shared = self.shared.clone();
        let _ = queue.send(Box::new(move || work(&shared.env)));
    }

    fn record_stage_activity(&self, plan: Option<Arc<Plan>>, is_active: bool) {
        if let Some(Ok(stage)) = plan.as_deref() {
            self.blocks().record_stage_activity(&stage.list_persisted_rdds(), is_active);
        }
    }

    /// Cancels the tasks that match `predicate`, and frees their slots immediately. A task that is inside a closure
    /// finishes that call at the lowest priority.
    fn cancel_tasks(&self, predicate: impl Fn(TaskId, StageId) -> bool) {
        let state = &mut *self.shared.state.lock();
        let matches_queued_task = |(task, _): &(Task, _)| predicate(task.id, task.stage);
        state
            .queue
            .iter()
            .filter(|entry| matches_queued_task(entry))
            .for_each(|(task, _)| self.shared.report_task_killed(task.id));
        state.queue.retain(|entry| !matches_queued_task(entry));
        for tasks in [&mut state.running, &mut state.parked] {
            for active_task in tasks.extract_if(.., |active_task| predicate(active_task.task, active_task.stage)) {
                tracing::debug!(stage_id = active_task.stage.0, task_id = active_task.task.0, "task cancelled");
                active_task.slot.cancel();
                state.thread_count -= usize::from(!active_task.exits_after_task);
                (self.shared.env.report)(FromExecutor::Stopping(active_task.task));
                self.shared.report_task_killed(active_task.task);
            }
        }
        self.fill_slots(state);
    }

    /// Adds a slot, and resumes a parked task in it if there is one.
    pub fn add_slot(&self) {
        let mut state = self.shared.state.lock();
        state.slot_count += 1;
        self.fill_slots(&mut state);
        (self.shared.env.report)(FromExecutor::SlotCount(state.slot_count));
    }

    /// Removes a slot immediately. If no slot is idle, the newest task is parked. Queued tasks are returned to the
    /// driver.
    pub fn remove_slot(&self) {
        let mut state = self.shared.state.lock();
        state.slot_count -= 1;
        if state.running.len() > state.slot_count
            && let Some(active_task) = state.running.pop()
        {
            tracing::debug!(stage_id = active_task.stage.0, task_id = active_task.task.0, "task parked");
            active_task.slot.revoke();
            (self.shared.env.report)(FromExecutor::Parked(active_task.task, true));
            state.thread_count -= usize::from(!active_task.exits_after_task);
            state.parked.push(ActiveTask { exits_after_task: true, ..active_task });
        }
        self.fill_slots(&mut state);
        (self.shared.env.report)(FromExecutor::SlotCount(state.slot_count));
        state.queue.drain(..).for_each(|(task, _)| self.shared.report_task_killed(task.id));
    }

    fn fill_slots(&self, state: &mut State) {
        state.resume_parked_tasks(&self.shared.env);
        // Task threads are spawned here, not by other task threads, because a thread inherits its parent's priority.
        while state.thread_count < state.slot_count && !state.is_stopped {
            state.thread_count += 1;
            let shared = self.shared.clone();
            let builder = thread::Builder::new().name("task".into()).stack_size(TASK_STACK_BYTES);
            builder.spawn(move || shared.run_worker()).expect("cannot spawn a task thread");
        }
        if !state.queue.is_empty() {
            self.shared.task_available.notify_all();
        }
    }

    /// Sets the memory limit for blocks and execution memory together.
    pub fn set_memory_limit(&self, bytes: u64) {
        self.blocks().set_memory_limit(bytes);
    }

    pub(crate) fn blocks(&self) -> &Arc<BlockManager> {
        &self.shared.env.blocks
    }

    pub(crate) fn limits(&self) -> MemoryLimits {
        self.shared.env.limits
    }
}

impl Drop for Executor {
    fn drop(&mut self) {
        self.shared.state.lock().is_stopped = true;
        self.cancel_tasks(|_, _| true);
        self.shared.task_available.notify_all();
    }
}

impl Shared {
    fn run_worker(&self) {
        let worker = Worker::for_current_thread();
        let mut state = self.state.lock();
        while !state.is_stopped {
            let next = if state.running.len() < state.slot_count { state.queue.pop_front() } else { None };
            let Some((task, plan)) = next else {
                self.task_available.wait(&mut state);
                continue;
            };
            state.running.push(ActiveTask {
                task: task.id,
                stage: task.stage,
                slot: worker.slot.clone(),
                exits_after_task: false,
            });
            let status_update = MutexGuard::unlocked(&mut state, || {
                let (task, plan) = (task, plan);
                worker.run_task(&self.env, &task, &plan)
            });
            // A task that is no longer listed was cancelled, and its status update was sent then.
            let Some(active_task) = state.remove_task(status_update.task) else {
                return (self.env.report)(FromExecutor::Stopped(status_update.task));
            };
            state.resume_parked_tasks(&self.env);
            MutexGuard::unlocked(&mut state, || (self.env.report)(FromExecutor::TaskFinished(status_update)));
            if active_task.exits_after_task {
                self.task_available.notify_one();
                return;
            }
        }
    }

    fn report_task_killed(&self, task: TaskId) {
        let status_update =
            TaskStatusUpdate { task, outcome: Err(Failure::TaskKilled), metrics: TaskMetrics::default() };
        (self.env.report)(FromExecutor::TaskFinished(status_update));
    }
}

impl State {
    fn resume_parked_tasks(&mut self, env: &ExecutorEnv) {
        while self.running.len() < self.slot_count && !self.parked.is_empty() {
            let active_task = self.parked.remove(0);
            tracing::debug!(stage_id = active_task.stage.0, task_id = active_task.task.0, "task resumed");
            active_task.slot.restore();
            (env.report)(FromExecutor::Parked(active_task.task, false));
            self.running.push(active_task);
        }
    }

    fn remove_task(&mut self, task: TaskId) -> Option<ActiveTask> {
        [&mut self.running, &mut self.parked]
            .into_iter()
            .find_map(|tasks| tasks.extract_if(.., |entry| entry.task == task).next())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{TaskContext, messages::RddId};
    use bytes::Bytes;
    use std::sync::atomic::{AtomicU64, Ordering};
    use std::time::Duration;

    static BATCH_COUNT: AtomicU64 = AtomicU64::new(0);

    /// Partition 0 counts batches until its stage ends, 1 panics, 9 blocks, and any other succeeds.
    struct ScriptedStage;

    impl Stage for ScriptedStage {
        fn run(&self, context: &TaskContext) -> Result<Bytes, Failure> {
            while context.task().partition == 0 {
                context.check_preemption()?;
                BATCH_COUNT.fetch_add(1, Ordering::SeqCst);
                thread::sleep(Duration::from_millis(1));
            }
            assert!(context.task().partition != 1, "bad record");
            thread::sleep(Duration::from_secs(if context.task().partition == 9 { 1000 } else { 0 }));
            Ok(Bytes::new())
        }

        fn list_persisted_rdds(&self) -> Vec<RddId> {
            Vec::new()
        }
    }

    fn run(executor: &Executor, partition: usize) {
        let id = TaskId(partition as u64);
        executor.handle_message(ToExecutor::LaunchTask(Task {
            attempt: 0,
            id,
            stage: StageId(0),
            partition,
            cached_inputs: vec![],
            splits: vec![],
        }));
    }

    fn start_executor(partitions: &[usize]) -> (Executor, impl Fn() -> (u64, Result<Bytes, Failure>) + use<>) {
        let (sender, receiver) = mpsc::channel();
        let report = move |message| drop(sender.send(message));
        let executor = Executor::new(
            ExecutorId(0),
            Token::random(),
            MemoryLimits(1 << 30),
            |_| Ok(Box::new(ScriptedStage)),
            report,
        );
        executor.add_slot();
        executor.handle_message(ToExecutor::BeginStage(StageId(0), Bytes::new()));
        partitions.iter().for_each(|partition| run(&executor, *partition));
        let receive_outcome = move || loop {
            if let FromExecutor::TaskFinished(report) = receiver.recv_timeout(Duration::from_secs(30)).unwrap() {
                return (report.task.0, report.outcome);
            }
        };
        (executor, receive_outcome)
    }

    fn wait_until_counting(expected: bool) {
        let is_counting = || {
            let previous_count = BATCH_COUNT.load(Ordering::SeqCst);
            thread::sleep(Duration::from_millis(100));
            BATCH_COUNT.load(Ordering::SeqCst) > previous_count
        };
        assert!((0..300).any(|_| is_counting() == expected));
    }

    #[test]
    fn panic_fails_only_its_own_task() {
        let (_executor, receive_outcome) = start_executor(&[1, 2]);
        let (1, Err(Failure::UserError { message, .. })) = receive_outcome() else { panic!("task 1 should panic") };
        assert!(message.contains("pool.rs") && message.ends_with("bad record"), "{message}");
        assert_eq!(receive_outcome(), (2, Ok(Bytes::new())));
    }

    #[test]
    fn cancelling_a_blocked_task_frees_its_slot() {
        let (executor, receive_outcome) = start_executor(&[9, 2]);
        assert!((0..3000).any(|_| {
            thread::sleep(Duration::from_millis(10));
            !executor.shared.state.lock().running.is_empty()
        }));
        executor.handle_message(ToExecutor::CancelTask(TaskId(9)));
        assert_eq!([receive_outcome(), receive_outcome()], [(9, Err(Failure::TaskKilled)), (2, Ok(Bytes::new()))]);
    }

    #[test]
    fn parked_task_resumes_before_queued_tasks_and_can_be_cancelled() {
        let (executor, receive_outcome) = start_executor(&[0, 2]);
        wait_until_counting(true);
        executor.remove_slot();
        assert_eq!(receive_outcome(), (2, Err(Failure::TaskKilled)));
        wait_until_counting(false);

        executor.add_slot();
        run(&executor, 3);
        wait_until_counting(true);
        executor.remove_slot();
        assert_eq!(receive_outcome(), (3, Err(Failure::TaskKilled)), "task 3 should be queued behind the resumed task");
        wait_until_counting(false);
        executor.handle_message(ToExecutor::EndStage(StageId(0)));
        assert_eq!(receive_outcome(), (0, Err(Failure::TaskKilled)));
    }
}
