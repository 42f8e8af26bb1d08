//! Starts one process, and sets up its session, cgroups, user or namespaces, working directory and standard streams.

use super::ProcessEvent;
use crate::agent::isolation::{self, FilesystemView, UnixUser};
use firesteel_protocol::{Size, Umask};
use nix::unistd::{ForkResult, fork};
use rustix::process::{Signal, getpid, set_child_subreaper, set_parent_process_death_signal, setsid};
use serde::{Deserialize, Serialize};
use std::ffi::OsString;
use std::fs;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use tokio::{io::AsyncReadExt, net::unix::pipe, task::JoinHandle};

/// Stdin, stdout and stderr.
pub type StdioDescriptors = [OwnedFd; 3];

/// How to start a process.
#[derive(Serialize, Deserialize)]
pub struct SpawnSpec {
    pub program: PathBuf,
    /// The complete argv, including `argv[0]`. Never empty.
    pub arguments: Vec<String>,
    pub variables: Vec<(String, String)>,
    /// The working directory. If it is `None` or the process cannot enter it, `sandbox` is used.
    pub working_directory: Option<String>,
    pub sandbox: PathBuf,
    pub umask: Option<Umask>,
    pub cgroups: Vec<PathBuf>,
    pub user: Option<UnixUser>,
    pub view: Option<FilesystemView>,
    /// The size of a tenant's `/dev/shm`.
    pub memory_limit: Size,
    /// A line that is written to the process's stderr before it starts.
    pub notice: Option<String>,
}

impl SpawnSpec {
    /// Forks the process, which the supervisor must reap. Returns its pid, and the task that calls `send_event` once
    /// the process has started or failed to start.
    pub(super) fn start_process(
        self,
        [stdin, stdout, stderr]: StdioDescriptors,
        send_event: impl FnOnce(ProcessEvent) + Send + 'static,
    ) -> io::Result<(u32, JoinHandle<()>)> {
        let stderr = fs::File::from(stderr);
        if let Some(notice) = &self.notice {
            writeln!(&stderr, "firesteel: {notice}")?;
        }

        let mut command = Command::new(&self.program);
        command.arg0(&self.arguments[0]).args(&self.arguments[1..]).stdin(stdin).stdout(stdout).stderr(stderr);
        command.env_clear().envs(self.variables.iter().map(|(name, value)| (OsString::from(name), value)));
        // `Command::spawn` is avoided because it blocks until the exec. A tenant could stop its child before the exec,
        // and so block the supervisor.
        let (error_reader, mut error_writer) = io::pipe()?;
        let mut error_reader = pipe::Receiver::from_owned_fd(error_reader.into())?;
        // SAFETY: the supervisor has one thread, so no lock is held at the fork, and the child may run any code.
        let ForkResult::Parent { child } = unsafe { fork() }? else {
            let error = self.set_up_child().err().unwrap_or_else(|| command.exec().into());
            let _ = error_writer.write_all(format!("{error:#}").as_bytes());
            // SAFETY: `_exit` has no preconditions. It skips the exit handlers, which belong to the supervisor.
            unsafe { nix::libc::_exit(127) }
        };
        let pid = child.as_raw() as u32;
        let has_monitor = self.view.is_some();
        let report_start = async move {
            let mut error_text = String::new();
            let _ = error_reader.read_to_string(&mut error_text).await;
            let program_pid = has_monitor.then(|| isolation::find_program_pid(pid)).flatten().unwrap_or(pid);
            send_event(if error_text.is_empty() {
                ProcessEvent::Started { root_pid: pid, program_pid }
            } else {
                ProcessEvent::LaunchFailed(error_text)
            });
        };
        Ok((pid, tokio::spawn(report_start)))
    }

    fn set_up_child(&self) -> anyhow::Result<()> {
        setsid()?;
        // The daemons disable transparent huge pages, and children inherit that, but apps run faster with them.
        let _ = rustix::thread::disable_transparent_huge_pages(false);
        set_child_subreaper(Some(getpid()))?;
        self.cgroups.iter().try_for_each(|cgroup| fs::write(cgroup.join("cgroup.procs"), "0"))?;
        if let Some(user) = &self.user {
            isolation::set_close_on_exec_above_stderr()?;
            user.switch_user(self.memory_limit)?;
        }
        if let Some(view) = &self.view {
            isolation::set_close_on_exec_above_stderr()?;
            // SAFETY: this is the child of a fork, so it has one thread.
            unsafe { isolation::enter_namespaces(view, self.memory_limit) }?;
        }
        // This must follow the change of user, which clears the parent death signal.
        set_parent_process_death_signal(Some(Signal::KILL))?;
        if let Some(umask) = self.umask {
            rustix::process::umask(rustix::fs::Mode::from_raw_mode(umask.bits()));
        }
        match self.working_directory.as_ref().map(std::env::set_current_dir) {
            Some(Ok(())) => Ok(()),
            _ => Ok(std::env::set_current_dir(&self.sandbox)?),
        }
    }
}
