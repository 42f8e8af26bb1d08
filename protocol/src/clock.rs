//! The time format of both HTTP APIs.

/// Returns the current time in seconds since the Unix epoch, which is the APIs' time format.
pub fn now() -> f64 {
    std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}
