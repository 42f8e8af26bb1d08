//! Serves `/api/apps/ID/stdout` and `/api/apps/ID/stderr`.

use super::{Master, ResolvedAppId};
use crate::logs::{self, LogChunk};
use crate::master::state::{Caller, LogLocation, MasterState};
use crate::web::ApiError;
use axum::body::Body;
use axum::extract::{Path, Query};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use firesteel_protocol::AppId;
use firesteel_protocol::api::{LOG_START_HEADER, LogOptions, LogStream, format_dropped_notice};
use std::{io, time::Duration};
use tokio::{sync::watch, time::timeout};

const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// Get an app's stdout or stderr
#[utoipa::path(
    get, path = "/api/apps/{id}/{stream}", tag = "Apps", operation_id = "log",
    params(("id" = String, Path, description = "The app's id, or a prefix of it"), ("stream" = LogStream, Path), LogOptions),
    responses((status = 200, description = "The log", body = String))
)]
pub async fn get_log(
    master: Master,
    caller: Caller,
    Path((_, stream)): Path<(String, LogStream)>,
    Query(options): Query<LogOptions>,
    ResolvedAppId(app): ResolvedAppId,
) -> Result<Response, ApiError> {
    let mut reader = LogReader::new(master, &caller, app, stream, options)?;
    // The first read determines the HTTP status and, if the caller gave an `offset`, where the body starts.
    let (first_chunk, _) = reader.read_chunk()?;
    if reader.options.offset.is_some() {
        reader.offset = first_chunk.offset;
    }
    let headers = [
        (header::CONTENT_TYPE.as_str(), "text/plain; charset=utf-8".into()),
        (header::X_CONTENT_TYPE_OPTIONS.as_str(), "nosniff".into()),
        (LOG_START_HEADER, reader.offset.to_string()),
    ];
    let body = futures_util::stream::try_unfold(reader, async |mut reader| {
        let bytes = reader.read_next_bytes().await.map_err(|ApiError(_, message)| io::Error::other(message))?;
        io::Result::Ok(bytes.map(|bytes| (bytes, reader)))
    });
    Ok((headers, Body::from_stream(body)).into_response())
}

/// Returns the current last `max_bytes` of a log.
pub fn read_tail(
    master: Master,
    caller: &Caller,
    (app, stream): (AppId, LogStream),
    options: LogOptions,
    max_bytes: u64,
) -> Result<LogChunk, ApiError> {
    Ok(LogReader { max_bytes, ..LogReader::new(master, caller, app, stream, options)? }.read_chunk()?.0)
}

struct LogReader {
    master: Master,
    caller: Caller,
    app: AppId,
    stream: LogStream,
    options: LogOptions,
    /// The log that `options.executor` named when the request arrived.
    executor_log: Option<LogLocation>,
    attempt: usize,
    offset: u64,
    /// Only this many bytes at the end of the log are read.
    max_bytes: u64,
    changes: watch::Receiver<()>,
}

/// What can follow the current end of a log.
enum Continuation {
    End,
    NextAttempt,
    MoreOutput,
}

impl LogReader {
    fn new(
        master: Master,
        caller: &Caller,
        app: AppId,
        stream: LogStream,
        options: LogOptions,
    ) -> Result<Self, ApiError> {
        let attempt = options.attempt.unwrap_or(1);
        let offset = options.offset.unwrap_or(0);
        let changes = master.lock().get_app_channels(&app)?.committed.subscribe();
        let executor_log = master.read(|cluster| {
            let app_record = cluster.get_authorized_app(caller, &app)?;
            if options.offset.is_some()
                && options.attempt.is_none()
                && options.executor.is_none()
                && app_record.attempts.len() > 1
            {
                return Err(ApiError::bad_request(format!(
                    "{app} has had several attempts; give `attempt` with `offset`"
                )));
            }
            // A caller may wait for the next attempt of an app that has not ended.
            let max_attempt = (app_record.attempts.len() + usize::from(!app_record.state.has_ended())).max(1);
            let not_found_error =
                || ApiError::not_found(format!("{app} has no attempt {attempt}; ask for 1 to {max_attempt}"));
            if !(1..=max_attempt).contains(&attempt) {
                return Err(not_found_error());
            }
            let find_log = |name: &String| {
                let scope = options
                    .attempt
                    .filter(|_| app_record.attempts.len() > 1)
                    .map(|attempt| format!(" in attempt {attempt}"));
                let not_found_error =
                    || ApiError::not_found(format!("{app} has had no executor {name}{}", scope.unwrap_or_default()));
                app_record.find_executor_log(name, options.attempt).cloned().ok_or_else(not_found_error)
            };
            options.executor.as_ref().map(find_log).transpose()
        })?;
        Ok(Self {
            master,
            caller: caller.clone(),
            app,
            stream,
            options,
            executor_log,
            attempt,
            offset,
            max_bytes: u64::MAX,
            changes,
        })
    }

    async fn read_next_bytes(&mut self) -> Result<Option<Vec<u8>>, ApiError> {
        loop {
            let (LogChunk { offset: start, mut bytes }, continuation) = self.read_chunk()?;
            let dropped_bytes = start - std::mem::replace(&mut self.offset, start + bytes.len() as u64);
            if dropped_bytes > 0 && self.options.offset.is_some() {
                // An inline notice would corrupt the caller's byte offset, so the response ends here, and the caller
                // sees the gap in its next request. The yield lets the server flush buffered bytes, which the error
                // would discard.
                tokio::task::yield_now().await;
                let message = format!("{dropped_bytes} bytes of the log were discarded before they were read");
                return Err(ApiError(StatusCode::GONE, message));
            } else if dropped_bytes > 0 {
                bytes.splice(..0, format_dropped_notice(dropped_bytes).into_bytes());
            }
            match continuation {
                _ if !bytes.is_empty() => return Ok(Some(bytes)),
                Continuation::NextAttempt => (self.attempt, self.offset) = (self.attempt + 1, 0),
                Continuation::MoreOutput if self.options.follow => {
                    drop(timeout(POLL_INTERVAL, self.changes.changed()).await)
                }
                _ => return Ok(None),
            }
        }
    }

    /// Reads the chunk at `self.offset`. The continuation is determined before the file is read, so that the final
    /// output of a process is never missed.
    fn read_chunk(&self) -> Result<(LogChunk, Continuation), ApiError> {
        let (location, continuation) = self.master.read(|cluster| self.locate_log(cluster))?;
        let mut chunk = LogChunk { offset: self.offset, bytes: Vec::new() };
        let Some(location) = location else { return Ok((chunk, continuation)) };
        let file = self.master.logs.get_log_path(&self.app, location.process, self.stream);
        match logs::read_chunk(&file, self.offset, location.keep_bytes.min(self.max_bytes)) {
            Ok(stored_chunk) => chunk = stored_chunk,
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => {
                let message = format!("the master cannot read this log of {}: {error}", self.app);
                return Err(ApiError(StatusCode::INTERNAL_SERVER_ERROR, message));
            }
        }
        // Output that never reached the master is reported as a gap at the end of the log.
        if let Some(lengths) = location.expected_lengths
            && chunk.bytes.is_empty()
            && !matches!(continuation, Continuation::MoreOutput)
        {
            chunk.offset = chunk.offset.max(lengths[self.stream as usize]);
        }
        Ok((chunk, continuation))
    }

    /// Returns the log's location, which is `None` until its process has started, and what can follow the log's end.
    fn locate_log(&self, cluster: &MasterState) -> Result<(Option<LogLocation>, Continuation), ApiError> {
        cluster.authenticator.require_valid(&self.caller)?;
        let app = cluster.get_app(&self.app)?;
        let continue_if = |is_open| if is_open { Continuation::MoreOutput } else { Continuation::End };
        let (log_location, continuation) = match &self.executor_log {
            Some(location) => (Some(location), continue_if(cluster.processes.contains_key(&location.process))),
            // The committed state is used, so a caller that follows the last attempt's log to its end then sees the
            // app's final state.
            None if app.committed.attempt_count <= self.attempt => {
                (app.attempts.get(self.attempt - 1), continue_if(!app.committed.state.has_ended()))
            }
            None => {
                let continuation =
                    if self.options.attempt.is_none() { Continuation::NextAttempt } else { Continuation::End };
                (app.attempts.get(self.attempt - 1), continuation)
            }
        };
        Ok((log_location.cloned(), continuation))
    }
}
