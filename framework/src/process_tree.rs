//! Kills a child process together with the processes that it has started.
//!
//! The child stays in this process's group, so that Ctrl-C, job control and prompts on the terminal reach it in local
//! mode. There is therefore no group to signal, and its descendants are found in `/proc`.

use parking_lot::Mutex;
use rustix::process::{Pid, Signal, WaitOptions, getpid, kill_process, waitpid};
use std::collections::HashSet;
use std::io::{self, PipeReader};
use std::path::{Path, PathBuf};
use std::process::{Child, ExitStatus};
use std::{fs, mem};

/// A child process and its descendants.
pub(crate) struct ProcessTree {
    state: Mutex<State>,
    /// The targets of the `/proc/PID/fd` links to the child's stdout and stderr. They identify a descendant whose parent
    /// has exited.
    output_links: [PathBuf; 2],
}

struct State {
    child: Child,
    /// Set once the child has been reaped or killed. Its pid may then belong to another process.
    has_ended: bool,
}

impl ProcessTree {
    /// Calls `spawn`, which must start a process that writes to the pipes `stdout` and `stderr`.
    pub fn start(
        stdout: &PipeReader,
        stderr: &PipeReader,
        spawn: impl FnOnce() -> io::Result<Child>,
    ) -> io::Result<Self> {
        let get_link = |pipe| io::Result::Ok(PathBuf::from(format!("pipe:[{}]", rustix::fs::fstat(pipe)?.st_ino)));
        let output_links = [get_link(stdout)?, get_link(stderr)?];
        Ok(Self { state: Mutex::new(State { child: spawn()?, has_ended: false }), output_links })
    }

    /// Returns the child's exit status if it has exited. [`kill`](Self::kill) does nothing after that.
    pub fn try_wait(&self) -> io::Result<Option<ExitStatus>> {
        let mut state = self.state.lock();
        let status = state.child.try_wait()?;
        state.has_ended |= status.is_some();
        Ok(status)
    }

    /// Kills the child and its descendants. A concurrent call returns only when the first has finished.
    pub fn kill(&self) {
        let mut state = self.state.lock();
        if mem::replace(&mut state.has_ended, true) {
            return;
        }
        let child_pid = Pid::from_child(&state.child);
        let mut descendants = if has_own_proc_mount() { self.stop_processes(child_pid) } else { Vec::new() };
        descendants.retain(|pid| *pid != child_pid && kill_process(*pid, Signal::KILL).is_ok());
        let _ = state.child.kill().and_then(|()| state.child.wait());
        reap_adopted_processes(descendants);
    }

    /// Stops and returns the processes of the tree. Each is stopped before its children are listed, so that it cannot
    /// start another.
    fn stop_processes(&self, child_pid: Pid) -> Vec<Pid> {
        let mut stopped_pids = Vec::new();
        let mut visited_pids = HashSet::from([getpid()]);
        let mut pending_pids = vec![child_pid];
        while !pending_pids.is_empty() {
            while let Some(pid) = pending_pids.pop() {
                if visited_pids.insert(pid) && kill_process(pid, Signal::STOP).is_ok() {
                    stopped_pids.push(pid);
                    pending_pids.extend(list_children(pid));
                }
            }
            pending_pids.extend(list_processes().filter(|pid| !visited_pids.contains(pid) && self.shares_output(*pid)));
        }
        stopped_pids
    }

    /// Returns whether the stdout or stderr of the process `pid` is one of the child's pipes.
    fn shares_output(&self, pid: Pid) -> bool {
        let read_link = |descriptor| fs::read_link(format!("/proc/{pid}/fd/{descriptor}"));
        [1, 2].into_iter().flat_map(read_link).any(|link| self.output_links.contains(&link))
    }
}

/// Returns false if `/proc` is missing, or has the pids of another PID namespace.
fn has_own_proc_mount() -> bool {
    fs::read_link("/proc/self").is_ok_and(|link| link == Path::new(&getpid().to_string()))
}

fn list_processes() -> impl Iterator<Item = Pid> {
    fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(|entry| parse_pid(entry.file_name().to_str()?))
}

fn list_children(pid: Pid) -> Vec<Pid> {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let lists = Vec::from_iter(threads.flat_map(|thread| fs::read_to_string(thread.path().join("children"))));
    lists.iter().flat_map(|list| list.split_whitespace()).filter_map(parse_pid).collect()
}

fn parse_pid(text: &str) -> Option<Pid> {
    Pid::from_raw(text.parse().ok()?)
}

/// Waits for those of the killed processes `pids` that become children of this process. Under an agent it is a
/// subreaper, and their zombies would count against the app's process limit.
fn reap_adopted_processes(mut pids: Vec<Pid>) {
    // A process is adopted only when its parent has exited, which may be later in the list.
    loop {
        let previous_count = pids.len();
        pids.retain(|pid| rustix::io::retry_on_intr(|| waitpid(Some(*pid), WaitOptions::empty())).is_err());
        if pids.len() == previous_count {
            return;
        }
    }
}
