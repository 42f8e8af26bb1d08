//! App history: the activity that drivers have reported. It is in memory for live apps, and on disk for all listed
//! apps.
//!
//! Format 1 has one file per app, in the `activity` subdirectory of the state directory. The file is a sequence of JSON
//! values: `{"format": 1}`, followed by reports that are merged in order. Reports are appended as they arrive, and
//! the file is compacted whenever its size has doubled.

use super::Runtime;
use crate::master::state::Caller;
use crate::web::ApiError;
use anyhow::ensure;
use axum::http::StatusCode;
use firesteel_protocol::activity::{Activity, Report};
use firesteel_protocol::{AppId, FrameworkId, StateDirectory, api};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

const FORMAT: u64 = 1;
/// An app has several drivers if it is retried, or if it is a script that runs several programs. Only the latest
/// drivers are retained.
const MAX_DRIVERS: usize = 8;
/// The maximum number of ended apps whose histories are cached in memory.
const MAX_CACHED_ENDED_APPS: usize = 32;
const IDLE_TIMEOUT: Duration = Duration::from_secs(5);
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
const MIN_COMPACTION_BYTES: usize = 2 << 20;
/// This is several times the size of a history whose lists are all at their limits.
pub const MAX_HISTORY_BYTES: usize = 64 << 20;

#[derive(Serialize, Deserialize)]
struct Header {
    format: u64,
}

pub struct AppHistoryStore {
    directory: PathBuf,
    loaded: BTreeMap<AppId, AppHistory>,
    /// The last access time of each ended app in `loaded`.
    last_accessed_at: BTreeMap<AppId, Instant>,
    /// The apps whose files could not be written. Their histories stay in memory until a retry succeeds.
    failed_writes: BTreeSet<AppId>,
    next_retry_at: Instant,
}

#[derive(Default)]
struct AppHistory {
    drivers: Vec<Report>,
    /// The file's size at the last compaction, including one whose write failed.
    compacted_bytes: usize,
    /// The bytes appended since the last compaction. `None` if the file may be missing a report, or may end in a
    /// partially written one.
    appended_bytes: Option<usize>,
}

impl AppHistory {
    fn read(path: &Path) -> anyhow::Result<Self> {
        let (mut history, bytes) = match fs::read(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Self::default()),
            bytes => (Self::default(), bytes?),
        };
        let mut values = serde_json::Deserializer::from_slice(&bytes).into_iter();
        // A power failure can leave the file empty.
        let Some(Header { format }) = values.next().transpose()? else { return Ok(history) };
        ensure!(
            format == FORMAT,
            "the file has format {format}, and this version reads format {FORMAT}; run a newer firesteel"
        );
        for report in serde_json::Deserializer::from_slice(&bytes[values.byte_offset()..]).into_iter() {
            match report {
                // The last report is truncated if the master was killed, or its disk was full, during the write.
                Err(error) if error.is_eof() => break,
                report => history.merge(report?),
            }
        }
        Ok(history)
    }

    fn merge(&mut self, mut report: Report) {
        match self.drivers.iter_mut().find(|existing| existing.driver == report.driver) {
            Some(existing) => {
                existing.framework = report.framework;
                existing.activity.merge(report.activity);
            }
            None => {
                report.activity.trim();
                self.drivers.push(report);
                self.drivers.drain(..self.drivers.len().saturating_sub(MAX_DRIVERS));
            }
        }
    }

    /// Appends `json`, the most recently merged report, to the file at `path`. Compacts the file instead if it has
    /// doubled in size or may be incomplete.
    fn append_report(&mut self, path: &Path, json: &[u8]) -> io::Result<()> {
        let appended = self.appended_bytes.take().map(|appended| appended + json.len());
        if appended.is_none_or(|appended| appended > MIN_COMPACTION_BYTES.max(self.compacted_bytes)) {
            return self.compact(path);
        }
        File::options().append(true).open(path)?.write_all(json)?;
        self.appended_bytes = appended;
        Ok(())
    }

    fn compact(&mut self, path: &Path) -> io::Result<()> {
        let mut bytes = serde_json::to_vec(&Header { format: FORMAT })?;
        self.drivers.iter().try_for_each(|report| serde_json::to_writer(&mut bytes, report))?;
        self.compacted_bytes = bytes.len();
        let directory = path.with_file_name("");
        fs::create_dir_all(&directory)?;
        let mut file = tempfile::NamedTempFile::new_in(directory)?;
        file.write_all(&bytes)?;
        file.persist(path)?;
        self.appended_bytes = Some(0);
        Ok(())
    }
}

impl AppHistoryStore {
    pub fn in_home(home: &StateDirectory) -> Self {
        Self {
            directory: home.path().join("activity"),
            loaded: BTreeMap::new(),
            last_accessed_at: BTreeMap::new(),
            failed_writes: BTreeSet::new(),
            next_retry_at: Instant::now(),
        }
    }

    /// Returns one report per driver of `app`, oldest first. The result is empty unless the history is loaded.
    pub fn get_reports(&self, app: &AppId) -> &[Report] {
        self.loaded.get(app).map_or(&[], |history| &history.drivers)
    }

    pub fn get_latest_activity(&self, app: &AppId) -> Option<&Activity> {
        Some(&self.get_reports(app).last()?.activity)
    }

    fn get_or_load(&mut self, app: &AppId) -> Result<&mut AppHistory, ApiError> {
        if !self.loaded.contains_key(app) {
            let path = self.directory.join(&app.0);
            let format_read_error = |error| format!("cannot read the history of {app} in {}: {error}", path.display());
            let history = AppHistory::read(&path)
                .map_err(|error| ApiError(StatusCode::INTERNAL_SERVER_ERROR, format_read_error(error)))?;
            self.loaded.insert(app.clone(), history);
        }
        Ok(self.loaded.get_mut(app).expect("the history was just found or loaded"))
    }

    /// Loads a live app's history after a restart. An error is ignored here, because it recurs and is reported when the
    /// history is requested.
    pub fn restore_history(&mut self, app: &AppId) {
        let _ = self.get_or_load(app);
    }

    /// Marks as ended the jobs, stages and tasks that the driver of `framework` left unfinished.
    pub fn end_unfinished_work(&mut self, app: &AppId, framework: &FrameworkId) {
        let Some(history) = self.loaded.get_mut(app) else { return };
        let report = history.drivers.iter_mut().find(|report| report.framework == framework.0);
        if report.is_some_and(|report| report.activity.finalize(api::now()))
            && history.compact(&self.directory.join(&app.0)).is_err()
        {
            self.failed_writes.insert(app.clone());
        }
    }

    /// Rewrites the histories whose last write failed, at most once per [`RETRY_INTERVAL`].
    pub fn retry_failed_writes(&mut self) {
        if self.failed_writes.is_empty() || Instant::now() < self.next_retry_at {
            return;
        }
        self.next_retry_at = Instant::now() + RETRY_INTERVAL;
        self.failed_writes.retain(|app| {
            self.loaded.get_mut(app).is_some_and(|history| history.compact(&self.directory.join(&app.0)).is_err())
        });
    }

    /// Records an access to the history of the ended `app`, and allows it to be evicted from memory once it is idle.
    pub fn mark_evictable(&mut self, app: &AppId) {
        self.last_accessed_at.insert(app.clone(), Instant::now());
        if self.last_accessed_at.len() > MAX_CACHED_ENDED_APPS {
            self.evict_accessed_before(self.last_accessed_at.values().min().copied());
        }
    }

    pub fn evict_idle(&mut self) {
        self.evict_accessed_before(Instant::now().checked_sub(IDLE_TIMEOUT));
    }

    fn evict_accessed_before(&mut self, cutoff: Option<Instant>) {
        let idle = self
            .last_accessed_at
            .extract_if(.., |app, accessed_at| Some(*accessed_at) <= cutoff && !self.failed_writes.contains(app));
        for (app, _) in idle {
            self.loaded.remove(&app);
        }
    }

    pub fn remove(&mut self, app: &AppId) {
        self.loaded.remove(app);
        let _ = fs::remove_file(self.directory.join(&app.0));
    }

    /// Removes the history files of apps for which `is_listed` is false. A killed master can leave such files.
    pub fn retain(&self, is_listed: impl Fn(&AppId) -> bool) {
        for file in fs::read_dir(&self.directory).into_iter().flatten().flatten() {
            if !is_listed(&AppId(file.file_name().to_string_lossy().into())) {
                let _ = fs::remove_file(file.path());
            }
        }
    }
}

impl Runtime {
    /// Merges a driver's `report` into its app's history. `json` is the report's serialized form.
    pub fn handle_activity_report(&mut self, caller: &Caller, report: Report, json: &[u8]) -> Result<(), ApiError> {
        let framework = self.state.frameworks.get(&FrameworkId(report.framework.clone()));
        let not_found_error =
            || ApiError::not_found(format!("there is no framework {}; subscribe first", report.framework));
        let framework =
            framework.filter(|framework| caller.can_act_for(&framework.tenant)).ok_or_else(not_found_error)?;
        let app = &framework.app;
        let path = self.app_histories.directory.join(&framework.app.0);
        let history = self.app_histories.get_or_load(app)?;
        if history.compacted_bytes > MAX_HISTORY_BYTES {
            return Err(ApiError(
                StatusCode::PAYLOAD_TOO_LARGE,
                format!("the history of {app} exceeds the limit of 64 MiB; send smaller reports"),
            ));
        }
        let existing = history.drivers.iter().find(|existing| existing.driver == report.driver);
        let previous_totals = existing.map(|existing| existing.activity.totals).unwrap_or_default();
        self.work_counters.add_work(&framework.tenant, previous_totals, report.activity.totals);
        history.merge(report);
        history.append_report(&path, json).map_err(|error| {
            self.app_histories.failed_writes.insert(app.clone());
            ApiError(
                StatusCode::INSUFFICIENT_STORAGE,
                format!("cannot write {}: {error}; free some disk space", path.display()),
            )
        })
    }

    /// Loads the history of app `id`, if `caller` may read it, and ends any unfinished work of drivers that are gone.
    pub fn load_app_history(&mut self, caller: &Caller, id: &AppId) -> Result<(), ApiError> {
        let ended_at = self.state.get_authorized_app(caller, id)?.ended_at;
        for (index_from_latest, report) in self.app_histories.get_or_load(id)?.drivers.iter_mut().rev().enumerate() {
            if !self.state.frameworks.contains_key(&FrameworkId(report.framework.clone())) {
                report
                    .activity
                    .finalize(ended_at.filter(|_| index_from_latest == 0).unwrap_or(report.activity.updated_at));
            }
        }
        if ended_at.is_some() {
            self.app_histories.mark_evictable(id);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::{Value, json};

    #[test]
    fn reads_format_1_skips_truncated_report_and_rejects_newer_format() {
        let directory = tempfile::tempdir().unwrap();
        let stored = include_str!("activity-format-1.json");
        let read = |text: &str| {
            fs::write(directory.path().join("app"), text).unwrap();
            AppHistory::read(&directory.path().join("app")).map(|history| json!(history.drivers))
        };
        let report: Value = serde_json::from_str(stored.split_once('\n').unwrap().1).unwrap();
        assert_eq!(read(stored).unwrap(), json!([report]));
        assert_eq!(read(&format!("{stored}{{\"framework\": \"tor")).unwrap(), json!([report]));
        assert_eq!(read("").unwrap(), json!([]));
        assert!(read("{\"format\": 2}").unwrap_err().to_string().contains("the file has format 2"));
    }

    #[test]
    fn compaction_bounds_file_size() {
        let directory = tempfile::tempdir().unwrap();
        let mut history = AppHistory::default();
        let report = Report { driver: "d".repeat(100_000), framework: "f".into(), activity: Activity::default() };
        for _ in 0..100 {
            history.merge(report.clone());
            history.append_report(&directory.path().join("app"), &serde_json::to_vec(&report).unwrap()).unwrap();
        }
        assert!(fs::metadata(directory.path().join("app")).unwrap().len() < 2 * MIN_COMPACTION_BYTES as u64);
        assert_eq!(AppHistory::read(&directory.path().join("app")).unwrap().drivers, [report]);
    }
}
