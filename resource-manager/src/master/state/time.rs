//! The time that the caller passes to the state machine.

use std::ops::Add;
use std::time::{Duration, Instant};

const MAX_DURATION: Duration = Duration::from_secs(365 * 24 * 3600);

/// One point in time, on both clocks.
#[derive(Clone, Copy)]
pub struct Timestamp {
    /// The monotonic time, which all timeouts use.
    pub instant: Instant,
    /// Seconds since the Unix epoch, which records and listings use.
    pub unix_seconds: f64,
}

impl Add<Duration> for Timestamp {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self { instant: self.instant + duration, unix_seconds: self.unix_seconds + duration.as_secs_f64() }
    }
}

/// Converts a number of seconds from a request to a duration of at most one year. A negative number gives `None`.
pub fn convert_seconds(requested_seconds: Option<f64>) -> Option<Duration> {
    requested_seconds
        .filter(|seconds| *seconds >= 0.0)
        .map(|seconds| Duration::from_secs_f64(seconds.min(MAX_DURATION.as_secs_f64())))
}
