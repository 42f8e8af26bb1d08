//! Starting a process in new user, mount, PID and IPC namespaces.
//!
//! This requires three processes. The *monitor* is the supervisor's child: it creates the namespaces, stays outside the
//! PID namespace, and exits with the program's wait status. Its child is the namespace's *init*, which mounts the
//! tenant's view, reaps orphans and runs the connect proxy. The *program* is init's child, since PID 1 would ignore
//! SIGTERM.

use super::connect_proxy::ConnectProxy;
use super::mounts::{SHM_DIRECTORY, pivot_into_view, unshare_proc_and_shm};
use super::ruleset::restrict_writes;
use super::seccomp::SeccompFilters;
use super::syscalls::close_descriptors_except;
use super::view::FilesystemView;
use crate::agent::os::descriptors::{receive_descriptors, send_descriptors};
use anyhow::Context;
use firesteel_protocol::Size;
use nix::libc;
use nix::sched::{CloneFlags, unshare};
use nix::sys::signal::{SigSet, SigmaskHow};
use nix::unistd::{ForkResult, fork};
use procfs::process::Process;
use rustix::fs::{Mode, OFlags};
use rustix::mount::{MountFlags, mount};
use rustix::process::{DumpableBehavior, Pid, Signal, WaitOptions, set_parent_process_death_signal};
use rustix::thread::{CapabilitySet, CapabilitySets};
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::{net::UnixStream, process::ExitStatusExt};
use std::path::Path;
use std::{fs, process::ExitStatus};

/// The `uid_map` and `gid_map` lines that map this process's user and group ids to themselves.
struct IdMaps {
    uid_map: String,
    gid_map: String,
}

impl IdMaps {
    fn new() -> Self {
        let uid_map = format!("{0} {0} 1", rustix::process::geteuid().as_raw());
        Self { uid_map, gid_map: format!("{0} {0} 1", rustix::process::getegid().as_raw()) }
    }

    /// Creates the namespaces. It does not allocate, so it is safe in the child of a multithreaded process.
    fn unshare_namespaces(&self) -> io::Result<()> {
        unshare(
            CloneFlags::CLONE_NEWUSER | CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWPID | CloneFlags::CLONE_NEWIPC,
        )?;
        for (path, content) in [
            (c"/proc/self/setgroups", "deny"),
            (c"/proc/self/uid_map", &self.uid_map),
            (c"/proc/self/gid_map", &self.gid_map),
        ] {
            let file = rustix::fs::open(path, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?;
            rustix::io::write(file, content.as_bytes())?;
        }
        Ok(())
    }
}

fn exit_immediately(code: i32) -> ! {
    // SAFETY: `_exit` has no preconditions. It skips the exit handlers, which belong to the parent.
    unsafe { libc::_exit(code) }
}

fn wait_for_child(child: nix::unistd::Pid) -> io::Result<i32> {
    let wait_result =
        rustix::io::retry_on_intr(|| rustix::process::waitpid(Pid::from_raw(child.as_raw()), WaitOptions::empty()))?;
    Ok(wait_result.ok_or(io::ErrorKind::NotFound)?.1.as_raw())
}

/// Runs `action` in a child process, and returns its result.
///
/// # Safety
/// `action` must be async-signal-safe.
unsafe fn run_in_child(action: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
    // SAFETY: the caller guarantees that `action` is async-signal-safe.
    let ForkResult::Parent { child } = unsafe { fork() }? else {
        exit_immediately(action().err().map_or(0, |error| error.raw_os_error().unwrap_or(libc::EIO)))
    };
    match ExitStatus::from_raw(wait_for_child(child)?).code() {
        Some(0) => Ok(()),
        code => Err(io::Error::from_raw_os_error(code.unwrap_or(libc::EPERM))),
    }
}

/// Performs, in a child process, the setup steps that a sysctl, a security module or a container can forbid.
pub fn probe_namespaces() -> io::Result<()> {
    let id_maps = IdMaps::new();
    let mount_and_pivot = || {
        mount(c"proc", c"/proc", c"proc", MountFlags::NOSUID, None)?;
        Ok(rustix::process::pivot_root(c"/proc", c"/proc")?)
    };
    // SAFETY: both children make only system calls.
    unsafe { run_in_child(|| id_maps.unshare_namespaces().and_then(|()| run_in_child(mount_and_pivot))) }
}

/// Performs, in a child process, a root agent's namespace setup. Root in a container usually lacks the capability.
pub fn probe_root_namespaces() -> io::Result<()> {
    // SAFETY: the child makes only system calls.
    unsafe { run_in_child(|| unshare_proc_and_shm(c"")) }
}

/// Confines this process to `view`. Only the program returns `Ok`; the monitor and init return only to report an error.
///
/// # Safety
/// This process must have one thread.
pub unsafe fn enter_namespaces(view: &FilesystemView, memory_limit: Size) -> anyhow::Result<()> {
    // The supervisor signals each process of a tree directly, and its handlers must not run in the monitor or init.
    let signal_mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    IdMaps::new().unshare_namespaces().context("cannot create the process's namespaces")?;
    set_parent_process_death_signal(Some(Signal::KILL))?;
    let (status_reader, status_writer) = io::pipe()?;
    // SAFETY: the caller guarantees that this process has one thread.
    if let ForkResult::Parent { child } = unsafe { fork() }? {
        run_monitor(child, status_reader)
    }

    set_parent_process_death_signal(Some(Signal::KILL))?;
    randomize_next_pid();
    pivot_into_view(view, memory_limit)?;
    let writable_mounts = view.bind_mounts.iter().filter(|(_, is_writable)| **is_writable);
    let writable_paths = Vec::from_iter(writable_mounts.map(|(path, _)| path.as_path()).chain([Path::new("/dev")]));
    restrict_writes(&writable_paths).context("cannot apply the Landlock ruleset")?;
    let (init_socket, program_socket) = UnixStream::pair()?;
    // SAFETY: init has one thread so far.
    if let ForkResult::Parent { child } = unsafe { fork() }? {
        run_init(child, view, &init_socket, status_writer)
    }

    // Init has a copy of the supervisor's memory. From a nested Landlock domain, the program can neither trace nor
    // signal init.
    restrict_writes(&writable_paths).context("cannot apply the Landlock ruleset")?;
    let none = CapabilitySet::empty();
    rustix::thread::set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none })?;
    // Only an opened path can hold a socket of the agent's user.
    let filters = SeccompFilters::compile(!view.opened_paths.is_empty())?;
    let listener = filters.install().context("cannot install the seccomp filters")?;
    if let Some(listener) = listener {
        send_descriptors(&program_socket, &[listener])?;
    }
    Ok(signal_mask.thread_set_mask()?)
}

/// Randomizes the next pid of this PID namespace. Programs derive file names from their pid, and the processes of one
/// app share directories, so they must not all have PID 2.
fn randomize_next_pid() {
    let pid_max = procfs::sys::kernel::pid_max().unwrap_or(32_768);
    let last_pid = 1 + (uuid::Uuid::new_v4().as_u128() >> 96) % pid_max as u128;
    // The file is absent without CONFIG_CHECKPOINT_RESTORE.
    let _ = fs::write("/proc/sys/kernel/ns_last_pid", last_pid.to_string());
}

fn run_monitor(init_pid: nix::unistd::Pid, mut status_reader: PipeReader) -> ! {
    // SAFETY: this function never returns, and uses no other descriptor.
    unsafe { close_descriptors_except(&[status_reader.as_fd()]) };
    let init_status = wait_for_child(init_pid).unwrap_or(libc::SIGKILL);
    let mut bytes = [0; 4];
    let wait_status = status_reader.read_exact(&mut bytes).map_or(init_status, |()| i32::from_ne_bytes(bytes));
    let exit_status = ExitStatus::from_raw(wait_status);
    if let Some(signal) = exit_status.signal() {
        let _ = rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable);
        // SAFETY: the default action runs no code in this process.
        unsafe {
            libc::signal(signal, libc::SIG_DFL);
            libc::raise(signal);
        }
        // Only this signal is unblocked, because a SIGTERM from the supervisor may be pending too.
        if let Ok(signal) = nix::sys::signal::Signal::try_from(signal) {
            let _ = SigSet::from(signal).thread_unblock();
        }
        exit_immediately(128 + signal)
    }
    exit_immediately(exit_status.code().unwrap_or(1))
}

fn run_init(
    program_pid: nix::unistd::Pid,
    view: &FilesystemView,
    socket: &UnixStream,
    mut status_writer: PipeWriter,
) -> ! {
    // SAFETY: this function never returns, and uses no other inherited descriptor.
    unsafe { close_descriptors_except(&[socket.as_fd(), status_writer.as_fd()]) };
    if let Ok([listener]) = receive_descriptors(socket) {
        // If the proxy cannot start, the listener is closed, and every `connect` fails with ENOSYS.
        let _ = ConnectProxy::start(listener, &[&view.own_directories[..], &[SHM_DIRECTORY.into()]].concat());
    }
    while let Ok(Some((pid, wait_status))) = rustix::io::retry_on_intr(|| rustix::process::wait(WaitOptions::empty())) {
        if pid.as_raw_pid() == program_pid.as_raw() {
            let _ = status_writer.write_all(&wait_status.as_raw().to_ne_bytes());
            break;
        }
    }
    // The kernel now kills every other process in the namespace.
    exit_immediately(1)
}

/// Returns the host's pid of the program that the monitor `monitor_pid` has started, while it runs.
pub fn find_program_pid(monitor_pid: u32) -> Option<u32> {
    let find_first_child =
        |pid: u32| Process::new(pid as i32).ok()?.task_main_thread().ok()?.children().ok()?.first().copied();
    find_first_child(monitor_pid).and_then(find_first_child)
}
