//! The `timing` line that `bench/compare` reads.

use std::time::Instant;

pub struct Stopwatch {
    start: Instant,
    lap_start: Instant,
    metrics: Vec<(&'static str, f64)>,
    iteration_seconds: Vec<f64>,
}

impl Stopwatch {
    pub fn start() -> Self {
        let start = Instant::now();
        Self { start, lap_start: start, metrics: Vec::new(), iteration_seconds: Vec::new() }
    }

    /// Returns the seconds since the previous lap, or since the start.
    pub fn finish_lap(&mut self) -> f64 {
        std::mem::replace(&mut self.lap_start, Instant::now()).elapsed().as_secs_f64()
    }

    pub fn record_metric(&mut self, name: &'static str, value: f64) {
        self.metrics.push((name, value));
    }

    /// Records the time that it took to load and cache the input.
    pub fn record_load_time(&mut self) {
        let seconds = self.finish_lap();
        self.record_metric("first_s", seconds);
    }

    /// Records the duration of the iteration that has just finished.
    pub fn record_iteration(&mut self) {
        let seconds = self.finish_lap();
        self.iteration_seconds.push(seconds);
    }

    pub fn print_report(&mut self) {
        if let [_, warm_seconds @ ..] = &mut self.iteration_seconds[..]
            && !warm_seconds.is_empty()
        {
            warm_seconds.sort_by(f64::total_cmp);
            self.metrics.push(("steady_s", warm_seconds[warm_seconds.len() / 2]));
        }
        let metric_fields: String =
            self.metrics.iter().map(|(name, value)| format!(",\"{name}\":{value:.6}")).collect();
        eprintln!("timing {{\"total_s\":{:.6}{metric_fields}}}", self.start.elapsed().as_secs_f64());
    }
}
