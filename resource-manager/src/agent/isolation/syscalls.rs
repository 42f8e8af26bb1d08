//! System calls that neither `rustix` nor `nix` wraps.

use nix::errno::Errno;
use nix::libc;
use rustix::mount::MountAttrFlags;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

/// Adds `attributes` to `mount`, and to its submounts if `is_recursive`.
pub fn set_mount_attributes(mount: BorrowedFd, attributes: MountAttrFlags, is_recursive: bool) -> io::Result<()> {
    // `struct mount_attr` has the fields attr_set, attr_clr, propagation and userns_fd.
    let request: [u64; 4] = [attributes.bits().into(), 0, 0, 0];
    let flags = libc::AT_EMPTY_PATH | if is_recursive { libc::AT_RECURSIVE } else { 0 };
    // SAFETY: the path is a C string, and the kernel reads only the given size of `request`.
    let result = unsafe {
        libc::syscall(libc::SYS_mount_setattr, mount.as_raw_fd(), c"".as_ptr(), flags, &request, size_of_val(&request))
    };
    Errno::result(result)?;
    Ok(())
}

/// Sets `FD_CLOEXEC` on all descriptors above stderr, so that a program gets none that the agent inherited.
pub fn set_close_on_exec_above_stderr() -> io::Result<()> {
    // SAFETY: with `CLOSE_RANGE_CLOEXEC`, the call closes no descriptor.
    if unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) } == 0 {
        return Ok(());
    }
    // `CLOSE_RANGE_CLOEXEC` was added in Linux 5.11.
    for entry in std::fs::read_dir("/proc/self/fd")? {
        let descriptor = entry?.file_name().to_str().and_then(|name| name.parse::<i32>().ok());
        if let Some(descriptor) = descriptor.filter(|descriptor| *descriptor > 2) {
            // SAFETY: the call takes no pointer, and only sets a flag.
            unsafe { libc::fcntl(descriptor, libc::F_SETFD, libc::FD_CLOEXEC) };
        }
    }
    Ok(())
}

/// Closes every descriptor except `kept_descriptors`.
///
/// # Safety
/// The owners of the other descriptors must never be used or dropped afterwards.
pub unsafe fn close_descriptors_except(kept_descriptors: &[BorrowedFd]) {
    let mut kept_numbers = Vec::from_iter(kept_descriptors.iter().map(|descriptor| descriptor.as_raw_fd() as u32));
    kept_numbers.sort_unstable();
    let mut first = 0;
    for end in kept_numbers.into_iter().chain([u32::MAX]) {
        if first < end {
            // SAFETY: the caller guarantees that the closed descriptors are never used again.
            unsafe { libc::syscall(libc::SYS_close_range, first, end - 1, 0) };
        }
        first = end.saturating_add(1);
    }
}

/// Replaces the session keyring, which survives setuid, with an empty one. Does nothing where keyrings are disabled.
pub fn leave_session_keyring() {
    // SAFETY: a null name requests an anonymous keyring.
    unsafe { libc::syscall(libc::SYS_keyctl, libc::KEYCTL_JOIN_SESSION_KEYRING, std::ptr::null::<libc::c_char>()) };
}
