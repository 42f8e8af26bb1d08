//! The agent's handle to its supervisor process.

use super::{COMMAND, LeaseRenewal, ProcessEvent, SpawnSpec, StdioDescriptors, SupervisorRequest, write_lines};
use crate::agent::limits::cgroups::{self, Cgroups};
use crate::agent::os::descriptors::send_descriptors;
use crate::agent::os::process_tree::ProcessScanner;
use crate::agent_protocol::ProcessId;
use firesteel_protocol::ProgramHash;
use parking_lot::Mutex;
use rustix::process::{Pid, Signal, WaitOptions, waitpid};
use std::os::fd::OwnedFd;
use std::{collections::BTreeMap, collections::BTreeSet, io, path::PathBuf, sync::Arc};
use tokio::io::{AsyncBufReadExt, BufReader, Interest};
use tokio::net::{UnixDatagram, UnixStream};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::task::JoinHandle;

/// The event channel of each running process. It is `None` once the supervisor has exited.
type Listeners = Mutex<Option<BTreeMap<ProcessId, UnboundedSender<ProcessEvent>>>>;

/// The pids of the supervisors of all agents in this process. Any other child of this process is an orphan.
static SUPERVISOR_PIDS: Mutex<BTreeSet<u32>> = Mutex::new(BTreeSet::new());

async fn kill_orphans() {
    let mut scanner = ProcessScanner::default();
    // The loop is bounded, because SIGKILL cannot end a process in uninterruptible sleep.
    for _ in 0..500 {
        let mut orphans = scanner.list_descendants(std::process::id());
        orphans.retain(|process| !SUPERVISOR_PIDS.lock().contains(&process.root_pid));
        if orphans.is_empty() {
            return;
        }
        for orphan in orphans {
            orphan.send_signal(Signal::KILL);
            let _ = waitpid(Pid::from_raw(orphan.pid as i32), WaitOptions::NOHANG);
        }
        tokio::time::sleep(std::time::Duration::from_millis(5)).await;
    }
}

pub struct Supervisor {
    pub pid: u32,
    /// The supervisor removes these cgroups when it exits.
    pub cgroups: Cgroups,
    requests: UnboundedSender<SupervisorRequest>,
    descriptor_socket: UnixDatagram,
    listeners: Arc<Listeners>,
    writer: JoinHandle<io::Result<()>>,
    reader: Mutex<Option<JoinHandle<()>>>,
}

impl Supervisor {
    /// Starts a supervisor by running the current executable with the hidden subcommand [`COMMAND`].
    pub fn start(cgroups: Cgroups) -> io::Result<Self> {
        let (agent_socket, supervisor_socket) = std::os::unix::net::UnixStream::pair()?;
        // Both ends are non-blocking, so the supervisor never waits for descriptors that were not sent.
        let (descriptor_socket, descriptor_receiver) = UnixDatagram::pair()?;
        let mut command = tokio::process::Command::new(ProgramHash::SELF_PATH);
        command.arg0("firesteel").arg(COMMAND).stdin(OwnedFd::from(supervisor_socket)).process_group(0);
        command.stdout(OwnedFd::from(descriptor_receiver.into_std()?));

        // If the supervisor is killed, its descendants are reparented to this process.
        rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
        let mut child = command.env_clear().spawn()?;
        let (pid, cgroup_roots) =
            (child.id().expect("the child has not been reaped yet"), cgroups.list_root_directories());
        SUPERVISOR_PIDS.lock().insert(pid);

        agent_socket.set_nonblocking(true)?;
        let ((reader, writer), (requests, outbox)) =
            (UnixStream::from_std(agent_socket)?.into_split(), unbounded_channel());
        let listeners = Arc::new(Mutex::new(Some(BTreeMap::<_, UnboundedSender<ProcessEvent>>::new())));
        let shared_listeners = listeners.clone();
        let reader = tokio::spawn(async move {
            let mut lines = BufReader::new(reader).lines();
            while let Some((id, event)) =
                lines.next_line().await.ok().flatten().and_then(|line| serde_json::from_str(&line).ok())
            {
                let mut shared_listeners = shared_listeners.lock();
                let shared_listeners = shared_listeners.as_mut().expect("only this task clears the listeners");
                let listener = if matches!(event, ProcessEvent::Started { .. }) {
                    shared_listeners.get(&id).cloned()
                } else {
                    shared_listeners.remove(&id)
                };
                let _ = listener.map(|listener| listener.send(event));
            }
            let has_succeeded = child.wait().await.is_ok_and(|status| status.success());
            SUPERVISOR_PIDS.lock().remove(&pid);
            if !has_succeeded {
                kill_orphans().await;
                for root in &cgroup_roots {
                    let _ = cgroups::remove_cgroup(root);
                }
            }
            shared_listeners.lock().take();
        });
        let _ = requests.send(SupervisorRequest::CleanUpOnExit {
            directories: Vec::new(),
            cgroups: cgroups.list_root_directories(),
        });
        Ok(Self {
            pid,
            cgroups,
            requests,
            descriptor_socket,
            listeners,
            writer: tokio::spawn(write_lines(writer, outbox)),
            reader: Mutex::new(Some(reader)),
        })
    }

    pub fn is_alive(&self) -> bool {
        self.listeners.lock().is_some()
    }

    /// Starts process `id`, and returns the channel of its events. The channel closes early if the supervisor dies.
    pub async fn spawn_process(
        &self,
        id: ProcessId,
        spawn: SpawnSpec,
        descriptors: StdioDescriptors,
    ) -> io::Result<UnboundedReceiver<ProcessEvent>> {
        let socket = &self.descriptor_socket;
        socket.async_io(Interest::WRITABLE, || send_descriptors(socket, &descriptors)).await?;
        // The runtime has one thread and nothing below awaits, so requests are sent in the order of their descriptors.
        let (listener, events) = unbounded_channel();
        if let Some(listeners) = &mut *self.listeners.lock() {
            listeners.insert(id, listener);
            let _ = self.requests.send(SupervisorRequest::Spawn(id, Box::new(spawn)));
        }
        Ok(events)
    }

    pub fn remove_directory_on_exit(&self, directory: PathBuf) {
        let _ =
            self.requests.send(SupervisorRequest::CleanUpOnExit { directories: vec![directory], cgroups: Vec::new() });
    }

    pub fn terminate_process(&self, id: ProcessId) {
        let _ = self.requests.send(SupervisorRequest::Terminate(id));
    }

    pub fn renew_lease(&self, renewal: LeaseRenewal) {
        let _ = self.requests.send(SupervisorRequest::RenewLease(renewal));
    }

    pub fn kill_process(&self, id: ProcessId) {
        let _ = self.requests.send(SupervisorRequest::Kill(id));
    }

    /// Makes the supervisor kill its remaining processes and clean up, and waits until it has exited.
    pub async fn shut_down(&self) {
        self.writer.abort();
        let reader = self.reader.lock().take();
        if let Some(reader) = reader {
            let _ = reader.await;
        }
    }
}
