//! Writes the engine's `tracing` events to stderr.

use firesteel_protocol::config::LogLevel;
use tracing::Level;
use tracing_subscriber::{filter::Targets, fmt, layer::SubscriberExt};

/// Logs this process's events of `log_level` and above. Does nothing if the process already has a global subscriber,
/// which then receives the events.
pub fn initialize_logging(log_level: LogLevel) {
    let level = match log_level {
        LogLevel::Off => return,
        LogLevel::Warn => Level::WARN,
        LogLevel::Info => Level::INFO,
        _ => Level::DEBUG,
    };
    // The target is a prefix, so it selects all of Firesteel's crates and none of their dependencies.
    let filter = Targets::new().with_target("firesteel", level);
    let writer =
        fmt::layer().with_writer(std::io::stderr).with_ansi(false).with_target(false).log_internal_errors(false);
    let _ = tracing::subscriber::set_global_default(tracing_subscriber::registry().with(filter).with(writer));
}
