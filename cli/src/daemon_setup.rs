//! The process setup that the master, the agent and the autoscaler share.

use crate::signals::listen_for_shutdown;
use firesteel_resource_manager::config::LogFormat;
use std::io;

#[derive(clap::Args)]
pub struct LogFlags {
    /// The format of the daemon's log on stderr: text or json [default: text]
    #[arg(long, value_name = "FORMAT")]
    log_format: Option<LogFormat>,
}

/// Starts this process's log, and returns a future that resolves when it must shut down. `flags` override
/// `configured_format`.
pub fn initialize_daemon(
    flags: &LogFlags,
    configured_format: LogFormat,
) -> io::Result<impl Future<Output = ()> + use<>> {
    // With transparent huge pages, each thread would use 2 MiB, and each fork of the supervisor would copy them.
    let _ = rustix::thread::disable_transparent_huge_pages(true);
    let subscriber = tracing_subscriber::fmt().with_writer(io::stderr).with_target(false).log_internal_errors(false);
    match flags.log_format.unwrap_or(configured_format) {
        LogFormat::Text => subscriber.init(),
        LogFormat::Json => subscriber.json().flatten_event(true).init(),
    }
    listen_for_shutdown()
}
