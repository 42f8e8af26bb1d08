//! Performs `connect` for a tenant's process, and refuses pathname sockets outside its app's own directories.
//!
//! A read-only mount does not prevent `connect`, and Landlock does so only from ABI 9, so an opened directory would
//! expose the sockets in it. The proxy makes the call itself, with its own copy of the address: if it let the caller's
//! call continue, another thread could change the address after the check.

use nix::errno::Errno;
use nix::libc;
use rustix::fs::{AtFlags, Mode, OFlags, StatxFlags, statx};
use rustix::net::SocketAddrUnix;
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};
use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::{ffi::OsStrExt, fs::FileExt};
use std::path::{Path, PathBuf};
use std::{sync::Arc, thread};

pub struct ConnectProxy {
    listener: OwnedFd,
    /// The ids of the mounts on which every socket belongs to the app.
    allowed_mount_ids: Vec<u64>,
}

fn open_with_mount_id(path: &Path) -> io::Result<(OwnedFd, u64)> {
    let file = rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    let mount_id = statx(&file, "", AtFlags::EMPTY_PATH, StatxFlags::MNT_ID)?.stx_mnt_id;
    Ok((file, mount_id))
}

/// Returns the path in the `sockaddr` bytes `address`, if they describe a pathname UNIX socket.
fn parse_socket_path(address: &[u8]) -> Option<&Path> {
    let path = address.strip_prefix(&(libc::AF_UNIX as libc::sa_family_t).to_ne_bytes())?;
    let path = path.split(|byte| *byte == 0).next().filter(|path| !path.is_empty())?;
    Some(Path::new(OsStr::from_bytes(path)))
}

impl ConnectProxy {
    /// Serves `listener` on a new thread. Only pathname sockets on the mounts of `allowed_directories` are reachable.
    pub fn start(listener: OwnedFd, allowed_directories: &[PathBuf]) -> io::Result<()> {
        let mount_ids = allowed_directories.iter().map(|directory| Ok(open_with_mount_id(directory)?.1));
        let proxy = Arc::new(Self { listener, allowed_mount_ids: mount_ids.collect::<io::Result<_>>()? });
        thread::Builder::new().spawn(move || proxy.serve_requests())?;
        Ok(())
    }

    fn serve_requests(self: Arc<Self>) {
        loop {
            // SAFETY: the structure holds only integers, and the kernel requires it to be zeroed.
            let mut request: libc::seccomp_notif = unsafe { std::mem::zeroed() };
            // SAFETY: this ioctl writes one `seccomp_notif`.
            let result =
                unsafe { libc::ioctl(self.listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &mut request) };
            match Errno::result(result) {
                Ok(_) => {}
                // The caller was interrupted or killed before its request was received.
                Err(Errno::EINTR | Errno::ENOENT) => continue,
                Err(_) => return,
            }
            // Each request gets a thread, so that a blocking `connect` does not delay other requests.
            let proxy = self.clone();
            let handler =
                thread::Builder::new().spawn(move || proxy.send_response(request.id, proxy.connect(&request)));
            if let Err(error) = handler {
                self.send_response(request.id, Err(error));
            }
        }
    }

    fn connect(&self, request: &libc::seccomp_notif) -> io::Result<()> {
        let [socket_number, address_pointer, address_length, ..] = request.data.args;
        let thread_id = Pid::from_raw(request.pid as i32).ok_or(Errno::ESRCH)?;
        let caller = pidfd_open(thread_id, PidfdFlags::from_bits_retain(libc::PIDFD_THREAD))?;
        let socket = pidfd_getfd(caller, socket_number as i32, PidfdGetfdFlags::empty())?;
        let mut buffer = [0; size_of::<libc::sockaddr_storage>()];
        let address = buffer.get_mut(..address_length as u32 as usize).ok_or(Errno::EINVAL)?;
        let memory = File::open(format!("/proc/{thread_id}/mem"))?;
        memory.read_exact_at(address, address_pointer).map_err(|_| Errno::EFAULT)?;

        let Some(path) = parse_socket_path(address) else {
            // Landlock limits this process to the tenant's own abstract sockets.
            // SAFETY: the kernel reads only `address.len()` bytes.
            let result = unsafe { libc::connect(socket.as_raw_fd(), address.as_ptr().cast(), address.len() as u32) };
            Errno::result(result)?;
            return Ok(());
        };
        let (socket_file, mount_id) = open_with_mount_id(&Path::new(&format!("/proc/{thread_id}/cwd")).join(path))?;
        if !self.allowed_mount_ids.contains(&mount_id) {
            return Err(Errno::EACCES.into());
        }
        let checked_address = SocketAddrUnix::new(format!("/proc/self/fd/{}", socket_file.as_raw_fd()))?;
        Ok(rustix::net::connect(socket, &checked_address)?)
    }

    fn send_response(&self, id: u64, result: io::Result<()>) {
        let error = result.err().map_or(0, |error| -error.raw_os_error().unwrap_or(libc::EIO));
        let response = libc::seccomp_notif_resp { id, val: 0, error, flags: 0 };
        // SAFETY: this ioctl reads one `seccomp_notif_resp`. It fails only if the caller has been killed.
        unsafe { libc::ioctl(self.listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &response) };
    }
}
