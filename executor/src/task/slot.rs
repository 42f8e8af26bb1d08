//! A running task's slot. When the core's lease is revoked, the task parks at a batch boundary and loses no work.

use super::hooks::{TaskEvent, TaskHooks};
use crate::cancellation::CancellationFlag;
use parking_lot::{Condvar, Mutex};
use rustix::process::{Pid, getpriority_process, setpriority_process};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

/// How long a task may keep running after its core is revoked. Most tasks finish in that time, and never park.
const PARK_GRACE_PERIOD: Duration = Duration::from_millis(100);
const LOWEST_PRIORITY: i32 = 19;

/// The preemption and cancellation state of one task thread.
pub(crate) struct TaskSlot {
    thread: Pid,
    original_priority: i32,
    /// Mirrors `revoked_at`, for a check that takes no lock.
    is_revoked: AtomicBool,
    revoked_at: Mutex<Option<Instant>>,
    pub cancellation_flag: CancellationFlag,
    state_changed: Condvar,
    pub hooks: TaskHooks,
}

impl TaskSlot {
    pub fn for_current_thread() -> Self {
        let thread = rustix::thread::gettid();
        let original_priority = getpriority_process(Some(thread)).unwrap_or(0);
        Self {
            thread,
            original_priority,
            is_revoked: AtomicBool::new(false),
            revoked_at: Mutex::new(None),
            cancellation_flag: CancellationFlag::for_current_thread(),
            state_changed: Condvar::new(),
            hooks: TaskHooks::default(),
        }
    }

    /// Revokes the task's core. Until it parks, its thread runs at the lowest priority.
    pub fn revoke(&self) {
        self.mark_revoked();
        self.hooks.dispatch_event(TaskEvent::Revoked);
    }

    fn mark_revoked(&self) {
        *self.revoked_at.lock() = Some(Instant::now());
        self.is_revoked.store(true, Ordering::Relaxed);
        let _ = setpriority_process(Some(self.thread), LOWEST_PRIORITY);
    }

    /// Resumes the task. Only a privileged process can raise the priority again, which is why a thread that was revoked
    /// accepts no further task.
    pub fn restore(&self) {
        let _ = setpriority_process(Some(self.thread), self.original_priority);
        self.is_revoked.store(false, Ordering::Relaxed);
        *self.revoked_at.lock() = None;
        self.state_changed.notify_one();
        self.hooks.dispatch_event(TaskEvent::Restored);
    }

    /// Cancels the task. It stops before its next closure call or batch, even if it is parked.
    pub fn cancel(&self) {
        self.cancellation_flag.set();
        self.mark_revoked();
        self.state_changed.notify_one();
        self.hooks.dispatch_event(TaskEvent::Cancelled);
    }

    pub fn is_cancelled(&self) -> bool {
        self.cancellation_flag.is_set()
    }

    /// Blocks while the task is parked. Returns false if it has been cancelled.
    #[inline]
    pub fn wait_until_runnable(&self) -> bool {
        !self.is_revoked.load(Ordering::Relaxed) || self.park()
    }

    #[cold]
    fn park(&self) -> bool {
        let mut revoked_at = self.revoked_at.lock();
        while revoked_at.is_some_and(|time| time.elapsed() >= PARK_GRACE_PERIOD) && !self.is_cancelled() {
            self.state_changed.wait(&mut revoked_at);
        }
        !self.is_cancelled()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::sync::mpsc;

    #[test]
    fn hook_receives_the_events_between_its_registration_and_removal() {
        // The test needs its own thread, because a revocation lowers the thread's priority.
        let run_test = || {
            let slot = TaskSlot::for_current_thread();
            let add_recording_hook = || {
                let (sender, receiver) = mpsc::channel();
                (slot.hooks.add_hook(Box::new(move |event| sender.send(event).unwrap())), receiver)
            };
            let _panicking_guard = slot.hooks.add_hook(Box::new(|_| panic!("bad hook")));
            let (first_guard, first_events) = add_recording_hook();
            slot.revoke();
            let (_second_guard, second_events) = add_recording_hook();
            slot.restore();
            let (_third_guard, third_events) = add_recording_hook();
            drop(first_guard);
            slot.cancel();

            assert_eq!(Vec::from_iter(first_events.try_iter()), [TaskEvent::Revoked, TaskEvent::Restored]);
            let expected_events = [TaskEvent::Revoked, TaskEvent::Restored, TaskEvent::Cancelled];
            assert_eq!(Vec::from_iter(second_events.try_iter()), expected_events);
            assert_eq!(Vec::from_iter(third_events.try_iter()), [TaskEvent::Cancelled]);
        };
        std::thread::spawn(run_test).join().unwrap();
    }
}
