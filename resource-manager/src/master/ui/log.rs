//! Renders the tail of an app's logs. Each line is keyed by its byte offset, so that a text selection stays on its line
//! across refreshes.

use super::components::{self, render_choices};
use super::request::PageRequest;
use crate::logs::LogChunk;
use crate::master::http::{Master, logs};
use crate::web::ApiError;
use firesteel_protocol::api::{self, LogOptions, LogStream};
use maud::{Html, html};

const TAIL_BYTES: u64 = 64 << 10;
const MAX_OVERVIEW_LINES: usize = 100;
const MAX_LOG_TAB_LINES: usize = 1000;
const MAX_EARLIER_ATTEMPTS: usize = 7;
const MAX_EXECUTORS: usize = 32;

pub fn render_logs(master: &Master, request: &PageRequest, app: &api::App) -> Html {
    let attempt = request.parse_parameter("attempt").unwrap_or(app.attempts.max(1));
    let executors = master.read(|cluster| {
        let executor_names =
            cluster.get_authorized_app(&request.caller, &app.id).ok()?.list_executor_logs(attempt).into_keys();
        Some(Vec::from_iter(executor_names.take(MAX_EXECUTORS)))
    });
    let Some(executors) = executors else { return html! {} };
    let executor = Some(request.get_parameter("executor").to_string()).filter(|executor| !executor.is_empty());
    let options = LogOptions { executor, attempt: Some(attempt), ..LogOptions::default() };
    let [stdout, stderr] = [LogStream::Stdout, LogStream::Stderr].map(|stream| {
        let chunk =
            logs::read_tail(master.clone(), &request.caller, (app.id.clone(), stream), options.clone(), TAIL_BYTES);
        render_log_pane(request, app, stream, &options, chunk.map_err(|ApiError(_, message)| message))
    });
    let sources =
        [("", "Driver".into())].into_iter().chain(executors.iter().map(|id| (id.as_str(), format!("Executor {id}"))));
    let earlier_attempts = (1..app.attempts)
        .rev()
        .take(MAX_EARLIER_ATTEMPTS)
        .map(|number| (number.to_string(), format!("Attempt {number}")));
    let aside = html! {
        @if app.attempts > 1 { (render_choices(request, "attempt", [(String::new(), "Latest attempt".into())].into_iter().chain(earlier_attempts))) }
        @if !executors.is_empty() || options.executor.is_some() { (render_choices(request, "executor", sources)) }
    };
    components::render_card(
        "logs",
        "Logs",
        aside,
        html! { div.panes.tall[request.get_parameter("tab") == "logs"] { (stdout) (stderr) } },
    )
}

fn render_log_pane(
    request: &PageRequest,
    app: &api::App,
    stream: LogStream,
    options: &LogOptions,
    chunk: Result<LogChunk, String>,
) -> Html {
    let query = serde_urlencoded::to_string(options).expect("log options are scalars");
    let max_lines = if request.get_parameter("tab") == "logs" { MAX_LOG_TAB_LINES } else { MAX_OVERVIEW_LINES };
    html! {
        div.pane data-key={ (stream) "?" (query) } {
            h3 { (stream) a href={ "/api/apps/" (app.id) "/" (stream) "?" (query) } { "Whole log" } }
            pre.log id=(stream) tabindex="0" aria-label=(stream) { @match &chunk {
                Ok(chunk) if chunk.bytes.is_empty() => i.faint { "Empty" },
                Ok(chunk) => @for (offset, line) in split_last_lines(chunk, max_lines) { span data-key=(offset) data-end=(offset + line.len() as u64) { (String::from_utf8_lossy(line)) } },
                Err(message) => i.faint { (message) },
            } }
        }
    }
}

fn split_last_lines(LogChunk { offset: start, bytes }: &LogChunk, max_lines: usize) -> Vec<(u64, &[u8])> {
    let lines = bytes.split_inclusive(|byte| *byte == b'\n');
    let mut lines = Vec::from_iter(
        lines.scan(*start, |offset, line| Some((std::mem::replace(offset, *offset + line.len() as u64), line))),
    );
    // If the chunk starts in the middle of the log, its first line is probably incomplete.
    let partial_line_count = usize::from(*start > 0 && lines.len() > 1);
    lines.split_off(lines.len().saturating_sub(max_lines).max(partial_line_count))
}
