//! Lookup of executor logs. An executor id is not unique: it repeats across attempts, across the drivers of a script,
//! and across agents.
//!
//! A key of [`App::executor_logs`] is `EXECUTOR_ID/PROCESS_ID`, or only `EXECUTOR_ID` in a record that release 0.1.0
//! stored. An executor id cannot contain `/`.

use super::apps::{App, LogLocation};
use firesteel_protocol::ExecutorId;
use std::collections::BTreeMap;

impl App {
    pub fn add_executor_log(&mut self, executor: &ExecutorId, location: LogLocation) {
        self.executor_logs.insert(format!("{executor}/{}", location.process.0), location);
    }

    /// Returns the executor logs of `attempt`, which counts from 1, by name. The latest executor with a given id is
    /// named `ID`, and earlier ones `ID/1`, `ID/2` and so on.
    pub fn list_executor_logs(&self, attempt: usize) -> BTreeMap<String, &LogLocation> {
        let mut locations_by_id = BTreeMap::<&str, Vec<&LogLocation>>::new();
        for (key, location) in &self.executor_logs {
            // Process ids increase over time. A framework that subscribed without a submission has no driver, and
            // counts as attempt 1.
            if self.attempts.partition_point(|driver| driver.process < location.process).max(1) == attempt {
                let id = key.split_once('/').map_or(key.as_str(), |(id, _)| id);
                locations_by_id.entry(id).or_default().push(location);
            }
        }
        let mut logs = BTreeMap::new();
        for (id, mut locations) in locations_by_id {
            locations.sort_by_key(|location| location.process);
            logs.extend(locations.pop().map(|latest| (id.to_string(), latest)));
            logs.extend((1..).zip(locations).map(|(number, earlier)| (format!("{id}/{number}"), earlier)));
        }
        logs
    }

    /// Returns the log called `name` in `attempt`. If `attempt` is `None`, uses the latest attempt that has such a log.
    pub fn find_executor_log(&self, name: &str, attempt: Option<usize>) -> Option<&LogLocation> {
        let attempts = attempt.map_or(1..=self.attempts.len().max(1), |attempt| attempt..=attempt);
        attempts.rev().find_map(|attempt| self.list_executor_logs(attempt).remove(name))
    }
}
