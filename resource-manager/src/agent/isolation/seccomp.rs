//! seccomp filters for the system calls that namespaces and Landlock do not restrict.

use nix::errno::Errno;
use nix::libc;
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
};
use std::collections::BTreeMap;
use std::os::fd::{FromRawFd, OwnedFd};

/// The x32 ABI passes x86-64's architecture check, and sets this bit in each system call number.
const X32_SYSCALL_BIT: i64 = 0x4000_0000;
/// The bits of a socket's type that are not flags.
const SOCKET_TYPE_MASK: u64 = 0xf;

pub struct SeccompFilters {
    deny_filters: Vec<BpfProgram>,
    /// Sends each `connect` to a listener.
    connect_notifier: Option<BpfProgram>,
}

/// Compiles a filter that applies `action` to `syscalls`: to every call, or to those that match one of `rules`.
fn compile_filter(syscalls: &[i64], rules: &[SeccompRule], action: SeccompAction) -> anyhow::Result<BpfProgram> {
    let numbers = syscalls.iter().flat_map(|number| [*number, number | X32_SYSCALL_BIT]);
    let rules = BTreeMap::from_iter(numbers.map(|number| (number, rules.to_vec())));
    let filter = SeccompFilter::new(rules, SeccompAction::Allow, action, std::env::consts::ARCH.try_into()?)?;
    Ok(filter.try_into()?)
}

fn match_unix_socket(socket_type: i32) -> anyhow::Result<SeccompRule> {
    Ok(SeccompRule::new(vec![
        SeccompCondition::new(0, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, libc::AF_UNIX as u64)?,
        SeccompCondition::new(
            1,
            SeccompCmpArgLen::Dword,
            SeccompCmpOp::MaskedEq(SOCKET_TYPE_MASK),
            socket_type as u64,
        )?,
    ])?)
}

impl SeccompFilters {
    /// With `proxies_connect`, the process can reach a pathname socket only through the connect proxy.
    pub fn compile(proxies_connect: bool) -> anyhow::Result<Self> {
        // Keys belong to the user id. clone3 can start a child in another cgroup, even through a read-only mount, and
        // the C library falls back to clone. The operations of io_uring bypass seccomp.
        let disabled_syscalls =
            [libc::SYS_add_key, libc::SYS_keyctl, libc::SYS_request_key, libc::SYS_clone3, libc::SYS_io_uring_setup];
        let mut deny_filters =
            vec![compile_filter(&disabled_syscalls, &[], SeccompAction::Errno(libc::ENOSYS as u32))?];
        if !proxies_connect {
            return Ok(Self { deny_filters, connect_notifier: None });
        }

        // A datagram socket sends to a path without `connect`. For AF_UNIX, SOCK_RAW means SOCK_DGRAM.
        let datagram_rules = [match_unix_socket(libc::SOCK_DGRAM)?, match_unix_socket(libc::SOCK_RAW)?];
        let deny = SeccompAction::Errno(libc::EACCES as u32);
        deny_filters.push(compile_filter(&[libc::SYS_socket, libc::SYS_socketpair], &datagram_rules, deny)?);

        // seccompiler does not support `SECCOMP_RET_USER_NOTIF`, so its trace action is compiled and then replaced.
        let mut notifier = compile_filter(&[libc::SYS_connect], &[], SeccompAction::Trace(0))?;
        for instruction in &mut notifier {
            if u32::from(instruction.code) == libc::BPF_RET | libc::BPF_K && instruction.k == libc::SECCOMP_RET_TRACE {
                instruction.k = libc::SECCOMP_RET_USER_NOTIF;
            }
        }
        Ok(Self { deny_filters, connect_notifier: Some(notifier) })
    }

    /// Applies the filters to this process irreversibly. Returns the listener for its `connect` calls, if they are
    /// proxied.
    pub fn install(&self) -> anyhow::Result<Option<OwnedFd>> {
        for filter in &self.deny_filters {
            seccompiler::apply_filter(filter)?;
        }
        let Some(notifier) = &self.connect_notifier else { return Ok(None) };
        let program = libc::sock_fprog { len: notifier.len().try_into()?, filter: notifier.as_ptr().cast_mut().cast() };
        // Without `WAIT_KILLABLE_RECV`, a signal would restart a `connect` that the proxy is still performing.
        let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV;
        // SAFETY: seccompiler's instructions have the kernel's layout, and the kernel only reads them.
        let listener = unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &program) };
        let listener = Errno::result(listener)?;
        // SAFETY: the call has returned a new descriptor, which nothing else owns.
        Ok(Some(unsafe { OwnedFd::from_raw_fd(listener as i32) }))
    }
}
