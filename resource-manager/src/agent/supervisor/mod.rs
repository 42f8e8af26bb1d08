//! The supervisor: a small process that starts all of an agent's other processes, and ensures that none outlives it.
//!
//! Each process that the supervisor starts is a subreaper, so its descendants stay in its tree even after `setsid`.
//! When that process exits, its descendants are reparented to the supervisor, which kills every child that it did not
//! start. When the agent exits, even by SIGKILL, the supervisor kills all processes.

mod client;
mod driver_lease;
#[expect(unsafe_code, reason = "process setup must run between fork and exec")]
mod spawn;

pub(super) use client::Supervisor;
pub(super) use driver_lease::LeaseRenewal;
pub(super) use spawn::{SpawnSpec, StdioDescriptors};

use super::limits::cgroups;
use super::os::descriptors::receive_descriptors;
use super::os::process_tree::ProcessScanner;
use crate::agent_protocol::ProcessId;
use driver_lease::DriverLease;
use rustix::process::{Signal, WaitOptions};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};
use std::{io, path::PathBuf};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixStream, unix::OwnedWriteHalf};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::task::JoinHandle;

/// The hidden subcommand of `firesteel` that calls [`serve`].
pub const COMMAND: &str = "supervisor";

/// The minimum interval between two scans of `/proc` for orphans, so that many short processes share one scan.
const SWEEP_INTERVAL: Duration = Duration::from_millis(20);
/// How long a process's `Exited` event waits for its `Started` or `LaunchFailed` event, which must precede it.
const START_EVENT_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Serialize, Deserialize)]
enum SupervisorRequest {
    /// Starts a process. Its [`StdioDescriptors`] have already been sent to the socket that is the supervisor's stdout.
    Spawn(ProcessId, Box<SpawnSpec>),
    /// Sends SIGTERM to a whole process tree.
    Terminate(ProcessId),
    Kill(ProcessId),
    RenewLease(LeaseRenewal),
    /// Registers directories and cgroups to remove when the agent disconnects.
    CleanUpOnExit {
        directories: Vec<PathBuf>,
        cgroups: Vec<PathBuf>,
    },
}

#[derive(Serialize, Deserialize)]
pub(super) enum ProcessEvent {
    /// The two pids differ for a program in a PID namespace, where the root of the process tree is the monitor.
    Started {
        root_pid: u32,
        program_pid: u32,
    },
    LaunchFailed(String),
    /// The process has exited with this raw wait status.
    Exited(i32),
}

struct SupervisorState {
    /// The root of each process tree by pid, with its id and the task that sends its start event.
    root_processes: BTreeMap<u32, (ProcessId, JoinHandle<()>)>,
    scanner: ProcessScanner,
    driver_lease: DriverLease,
    events: UnboundedSender<(ProcessId, ProcessEvent)>,
    last_sweep_at: Instant,
    is_sweep_due: bool,
    directories: BTreeSet<PathBuf>,
    cgroups: Vec<PathBuf>,
}

/// Serves the agent over the socket that is this process's stdin, until it closes. The runtime must have one thread.
pub async fn serve() -> io::Result<()> {
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
    // A signal to the whole service is left to the agent, which then stops its processes gracefully.
    let _ignored = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?, signal(SignalKind::hangup())?);
    let mut child_exits = signal(SignalKind::child())?;
    let socket = std::os::unix::net::UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    socket.set_nonblocking(true)?;
    let (reader, writer) = UnixStream::from_std(socket)?.into_split();
    let (mut requests, (events, outbox)) = (BufReader::new(reader).lines(), unbounded_channel());
    tokio::spawn(write_lines(writer, outbox));

    let (root_processes, scanner, directories, cgroups) = Default::default();
    let mut state = SupervisorState {
        root_processes,
        scanner,
        driver_lease: DriverLease::default(),
        events,
        last_sweep_at: Instant::now(),
        is_sweep_due: false,
        directories,
        cgroups,
    };
    loop {
        let lease_deadline = state.driver_lease.get_deadline();
        tokio::select! {
            line = requests.next_line() => match line.ok().flatten().and_then(|line| serde_json::from_str(&line).ok()) {
                Some(request) => state.handle_request(request),
                None => break,
            },
            _ = child_exits.recv() => state.is_sweep_due = state.reap_children(),
            () = tokio::time::sleep_until((state.last_sweep_at + SWEEP_INTERVAL).into()), if state.is_sweep_due => state.kill_orphans(),
            () = tokio::time::sleep_until(lease_deadline.unwrap_or(state.last_sweep_at).into()), if lease_deadline.is_some() => {
                for id in state.driver_lease.expire(Instant::now()) {
                    state.signal_tree(id, &[Signal::STOP]);
                }
            }
        }
    }
    state.root_processes.clear();
    while state.reap_children() {
        state.kill_orphans();
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
    for root in &state.cgroups {
        let _ = cgroups::remove_cgroup(root);
    }
    state.directories.iter().for_each(|directory| drop(std::fs::remove_dir_all(directory)));
    Ok(())
}

/// Writes each message of `outbox` as a line of JSON, and batches queued messages into one write.
async fn write_lines<T: Serialize>(mut writer: OwnedWriteHalf, mut outbox: UnboundedReceiver<T>) -> io::Result<()> {
    let mut batch = Vec::new();
    while outbox.recv_many(&mut batch, 256).await > 0 {
        let mut lines = Vec::new();
        for message in batch.drain(..) {
            serde_json::to_writer(&mut lines, &message)?;
            lines.push(b'\n');
        }
        writer.write_all(&lines).await?;
    }
    Ok(())
}

impl SupervisorState {
    fn handle_request(&mut self, request: SupervisorRequest) {
        match request {
            SupervisorRequest::Spawn(id, spawn) => {
                let events = self.events.clone();
                let descriptors = receive_descriptors(io::stdout());
                match descriptors.and_then(|descriptors| {
                    spawn.start_process(descriptors, move |event| drop(events.send((id, event))))
                }) {
                    Ok((pid, start_task)) => drop(self.root_processes.insert(pid, (id, start_task))),
                    Err(error) => drop(self.events.send((id, ProcessEvent::LaunchFailed(error.to_string())))),
                }
            }
            // SIGCONT lets a throttled process tree handle the SIGTERM.
            SupervisorRequest::Terminate(id) => self.signal_tree(id, &[Signal::TERM, Signal::CONT]),
            SupervisorRequest::Kill(id) => self.signal_tree(id, &[Signal::KILL]),
            SupervisorRequest::RenewLease(renewal) => {
                for id in self.driver_lease.renew(Instant::now(), renewal) {
                    self.signal_tree(id, &[Signal::CONT]);
                }
            }
            SupervisorRequest::CleanUpOnExit { directories, cgroups } => {
                self.directories.extend(directories);
                self.cgroups.extend(cgroups);
            }
        }
    }

    fn signal_tree(&mut self, id: ProcessId, signals: &[Signal]) {
        let mut tree = self.scanner.list_descendants(std::process::id());
        tree.retain(|process| self.root_processes.get(&process.root_pid).is_some_and(|(root_id, _)| *root_id == id));
        // Parents are signalled first. Otherwise a shell would see its child exit and run its next command.
        tree.sort_by_key(|process| process.depth);
        tree.iter().for_each(|process| signals.iter().for_each(|signal| process.send_signal(*signal)));
    }

    /// Reaps the children that have exited. Returns whether any child remains.
    fn reap_children(&mut self) -> bool {
        loop {
            let (pid, status) = match rustix::process::wait(WaitOptions::NOHANG) {
                Ok(Some(exited_child)) => exited_child,
                result => return result.is_ok(),
            };
            if let Some((id, start_task)) = self.root_processes.remove(&(pid.as_raw_pid() as u32)) {
                let events = self.events.clone();
                tokio::spawn(async move {
                    let _ = tokio::time::timeout(START_EVENT_TIMEOUT, start_task).await;
                    events.send((id, ProcessEvent::Exited(status.as_raw())))
                });
            }
        }
    }

    /// Kills the orphans. Their exits trigger another sweep, which finds any process that they forked in the meantime.
    fn kill_orphans(&mut self) {
        let descendants = self.scanner.list_descendants(std::process::id());
        descendants
            .iter()
            .filter(|process| !self.root_processes.contains_key(&process.root_pid))
            .for_each(|orphan| orphan.send_signal(Signal::KILL));
        (self.last_sweep_at, self.is_sweep_due) = (Instant::now(), false);
    }
}
