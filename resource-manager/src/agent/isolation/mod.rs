//! Isolating a tenant's processes from the agent and from other tenants.
//!
//! A root agent runs each tenant as a separate Unix user. Under a non-root agent, every tenant has the agent's user id,
//! so file permissions provide no isolation. Such an agent combines these mechanisms:
//!
//! | Mechanism | Covers |
//! |---|---|
//! | Mount namespace | Reads, `stat`, pathname sockets, and `chmod`, `chown`, `utimes` and xattrs, which Landlock ignores |
//! | PID and IPC namespaces | Other processes' `/proc` entries, priorities and limits; System V IPC and message queues |
//! | Landlock ABI 6 | Writes, FIFOs and devices on read-only mounts, abstract sockets, signals and `ptrace` |
//! | seccomp | Keyrings, `CLONE_INTO_CGROUP`, and pathname sockets inside opened directories |

#[expect(unsafe_code, reason = "seccomp notifications have no safe wrapper")]
mod connect_proxy;
mod mounts;
#[expect(unsafe_code, reason = "entering a PID namespace requires fork")]
mod namespaces;
mod permissions;
mod ruleset;
#[expect(unsafe_code, reason = "installing a filter with a listener has no safe wrapper")]
mod seccomp;
#[expect(unsafe_code, reason = "these system calls have no safe wrapper")]
mod syscalls;
mod users;
mod view;

pub use mounts::SHM_DIRECTORY;
pub use namespaces::{enter_namespaces, find_program_pid};
pub use permissions::is_world_executable;
pub use syscalls::set_close_on_exec_above_stderr;
pub use users::UnixUser;
pub use view::{FilesystemView, TENANT_BIN_DIRECTORY, check_opened_path};

use anyhow::Context;
use firesteel_protocol::enforcement::IsolationMode;
use std::sync::LazyLock;

/// Returns the isolation mode that this process supports, or the reason why it supports none.
pub fn detect_isolation() -> Result<IsolationMode, &'static str> {
    static DETECTED: LazyLock<Result<IsolationMode, String>> =
        LazyLock::new(|| probe_kernel().map_err(|error| format!("{error:#}")));
    DETECTED.as_ref().copied().map_err(String::as_str)
}

fn probe_kernel() -> anyhow::Result<IsolationMode> {
    if users::can_switch_users() {
        let has_namespaces = namespaces::probe_root_namespaces().is_ok();
        return Ok(if has_namespaces { IsolationMode::Users } else { IsolationMode::UsersOnly });
    }
    ruleset::create_ruleset().context("this kernel lacks Landlock ABI 6, which was added in Linux 6.12")?;
    seccomp::SeccompFilters::compile(true).context("seccomp filters are not supported on this architecture")?;
    namespaces::probe_namespaces().context("this user may not create user namespaces and mount /proc in them")?;
    Ok(IsolationMode::Namespaces)
}

/// Returns whether an agent in this process could isolate tenants from each other.
pub fn can_isolate_tenants() -> bool {
    detect_isolation().is_ok()
}

/// Returns a hint for the user if `error_text`, from a process of `tenant`, suggests that the process accessed a path
/// outside its `FilesystemView`.
pub fn explain_denied_path(tenant: &str, error_text: &str) -> Option<String> {
    // An arbitrary program reports its errno only as text.
    const ERROR_PATTERNS: &[&str] = &[
        "no such file",
        "nonexistent",
        "not exist",
        "permission denied",
        "read-only file system",
        "cannot open",
        "can't cd",
        ": not found",
        "all hosts share",
    ];
    let error_text = error_text.to_lowercase();
    ERROR_PATTERNS.iter().any(|pattern| error_text.contains(pattern)).then(|| {
        format!(
            "tenant {tenant} sees only the system directories, $MESOS_SANDBOX, $TMPDIR and the directories opened to \
             it; for another path, use `submit --file`, or ask the administrator for `firesteel tenant set {tenant} \
             --read-only DIR` or `--read-write DIR`"
        )
    })
}
