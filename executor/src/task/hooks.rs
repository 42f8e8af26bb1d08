//! Hooks that extend a task's preemption and cancellation to work outside its thread, such as a child process.

use parking_lot::Mutex;

/// A change in a running task's permission to use its core.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum TaskEvent {
    /// The core's lease was revoked. The task's work should pause until `Restored`.
    Revoked,
    /// The task has a core again.
    Restored,
    /// The task's result is no longer needed, and its work should end. No event follows this one.
    Cancelled,
}

type Hook = Box<dyn FnMut(TaskEvent) + Send>;

/// The hooks of one task thread.
#[derive(Default)]
pub(super) struct TaskHooks(Mutex<State>);

#[derive(Default)]
struct State {
    hooks: Vec<(u64, Hook)>,
    next_id: u64,
    /// The last event, unless that was `Restored`.
    interruption: Option<TaskEvent>,
}

/// Removes its hook on drop. Created by [`TaskContext::add_hook`](crate::TaskContext::add_hook).
#[must_use = "the hook is removed when its guard is dropped"]
pub struct TaskHookGuard<'a> {
    hooks: &'a TaskHooks,
    id: u64,
}

impl TaskHooks {
    pub fn add_hook(&self, mut hook: Hook) -> TaskHookGuard<'_> {
        let mut state = self.0.lock();
        if let Some(event) = state.interruption {
            hook(event);
        }
        let id = state.next_id;
        state.next_id += 1;
        state.hooks.push((id, hook));
        TaskHookGuard { hooks: self, id }
    }

    pub fn dispatch_event(&self, event: TaskEvent) {
        let mut state = self.0.lock();
        state.interruption = Some(event).filter(|event| *event != TaskEvent::Restored);
        for (_, hook) in &mut state.hooks {
            // The calling thread serves all of the executor's tasks, so it must survive a hook's panic.
            if let Err(message) = super::panics::catch_panic(|| hook(event)) {
                crate::log_message(format_args!("the hook for the task event {event:?} {message}"));
            }
        }
    }
}

impl Drop for TaskHookGuard<'_> {
    fn drop(&mut self) {
        self.hooks.0.lock().hooks.retain(|(id, _)| *id != self.id);
    }
}
