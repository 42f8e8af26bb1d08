//! A stage's runnable tasks under delay scheduling: a task waits briefly for an executor that holds its input.

use super::task_inputs::TaskInputs;
use firesteel_executor::messages::ExecutorId;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

/// Tasks are identified by their index in the stage.
#[derive(Default)]
pub(super) struct TaskQueue {
    tasks: BTreeMap<usize, (Vec<ExecutorId>, TaskInputs)>,
    tasks_without_preference: BTreeSet<usize>,
    tasks_by_executor: BTreeMap<ExecutorId, BTreeSet<usize>>,
    locality_deadline: Option<Instant>,
}

impl TaskQueue {
    pub fn len(&self) -> usize {
        self.tasks.len()
    }

    #[cfg(test)]
    pub fn contains(&self, task_index: usize) -> bool {
        self.tasks.contains_key(&task_index)
    }

    /// Queues a task. Tasks wait for their preferred executors until the `locality_deadline` of the first one.
    pub fn push(
        &mut self,
        locality_deadline: Instant,
        task_index: usize,
        preferred_executors: Vec<ExecutorId>,
        inputs: TaskInputs,
    ) {
        self.locality_deadline.get_or_insert(locality_deadline);
        if preferred_executors.is_empty() {
            self.tasks_without_preference.insert(task_index);
        }
        for executor in &preferred_executors {
            self.tasks_by_executor.entry(*executor).or_default().insert(task_index);
        }
        self.tasks.insert(task_index, (preferred_executors, inputs));
    }

    /// Returns the first task that prefers `executor`, or otherwise the first task without a preference.
    pub fn select_task_for(&self, executor: ExecutorId) -> Option<usize> {
        self.tasks_by_executor
            .get(&executor)
            .and_then(BTreeSet::first)
            .or(self.tasks_without_preference.first())
            .copied()
    }

    /// Returns the last queued task. Its preferred executor would run it last, so it is the best one to steal.
    pub fn select_task_to_steal(&self) -> Option<usize> {
        self.tasks.keys().next_back().copied()
    }

    /// Makes the next `push` start a new locality wait.
    pub fn reset_locality_wait(&mut self) {
        self.locality_deadline = None;
    }

    pub fn remove(&mut self, task_index: usize) -> Option<TaskInputs> {
        let (preferred_executors, inputs) = self.tasks.remove(&task_index)?;
        self.tasks_without_preference.remove(&task_index);
        for executor in preferred_executors {
            self.tasks_by_executor.entry(executor).or_default().remove(&task_index);
        }
        Some(inputs)
    }

    /// Returns the end of the locality wait, if that is after `now` and a queued task has a preferred executor.
    pub fn get_locality_deadline(&self, now: Instant) -> Option<Instant> {
        self.locality_deadline
            .filter(|deadline| now < *deadline && self.tasks.len() > self.tasks_without_preference.len())
    }

    /// Returns the number of tasks that may run on any executor at `now`.
    pub fn count_unconstrained_tasks(&self, now: Instant) -> usize {
        if self.get_locality_deadline(now).is_some() { self.tasks_without_preference.len() } else { self.tasks.len() }
    }

    pub fn count_tasks_by_executor(&self) -> impl Iterator<Item = (ExecutorId, usize)> {
        self.tasks_by_executor.iter().map(|(executor, tasks)| (*executor, tasks.len()))
    }
}
