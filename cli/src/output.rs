//! Copies an app's output to this process's stdout and stderr. After a broken connection, copying resumes at the last
//! byte offset.

use backon::BackoffBuilder;
use firesteel::progress::ProgressBars;
use firesteel_protocol::activity::Activity;
use firesteel_protocol::api::{LogOptions, LogStream, format_dropped_notice};
use firesteel_protocol::{AppId, Client, ClientError, RETRY_BACKOFF};
use std::cell::{Cell, RefCell};
use std::io::{self, Write};
use std::sync::Once;
use std::time::{Duration, Instant};

const OUTAGE_TIMEOUT: Duration = Duration::from_secs(60);
/// An outage shorter than this is not reported to the user.
const OUTAGE_NOTICE_DELAY: Duration = Duration::from_secs(3);

/// This process's stdout and stderr, and the progress bars that are drawn below them on a terminal.
pub struct Console {
    progress_bars: RefCell<Option<ProgressBars>>,
    /// Whether the output ends in an unterminated line. Progress bars are hidden then, as the app may be redrawing it.
    is_mid_line: Cell<bool>,
    /// The number of bytes of the app's stdout and stderr that the master had discarded or never received.
    dropped_bytes: [Cell<u64>; 2],
    /// Whether the output included the agent's message that the app cannot start.
    has_shown_start_error: Cell<bool>,
}

impl Default for Console {
    fn default() -> Self {
        Self {
            progress_bars: RefCell::new(ProgressBars::detect_terminal()),
            is_mid_line: Cell::new(false),
            dropped_bytes: Default::default(),
            has_shown_start_error: Cell::new(false),
        }
    }
}

impl Console {
    pub fn is_terminal(&self) -> bool {
        self.progress_bars.borrow().is_some()
    }

    pub fn get_dropped_bytes(&self, log: LogStream) -> u64 {
        self.dropped_bytes[log as usize].get()
    }

    pub fn has_shown_start_error(&self) -> bool {
        self.has_shown_start_error.get()
    }

    /// Removes the progress bars.
    pub fn remove_progress_bars(&self) {
        self.progress_bars.take();
    }

    pub fn draw_progress_bars(&self, notice: Option<&str>, activity: &Activity) {
        self.progress_bars
            .borrow_mut()
            .iter_mut()
            .filter(|_| !self.is_mid_line.get())
            .for_each(|bars| bars.draw(notice, activity));
    }

    fn write_output(&self, log: LogStream, bytes: &[u8]) -> io::Result<()> {
        self.progress_bars.borrow_mut().iter_mut().for_each(ProgressBars::clear);
        self.is_mid_line.set(!bytes.ends_with(b"\n"));
        self.has_shown_start_error.update(|has_shown| has_shown || bytes.starts_with(b"firesteel: cannot start"));
        match log {
            LogStream::Stdout => io::stdout().write_all(bytes).and_then(|()| io::stdout().flush()),
            LogStream::Stderr => io::stderr().write_all(bytes),
        }
    }
}

/// Copies the stdout and stderr of each attempt of app `id` to `console`, in order. Copies the output of `executor` if
/// that is set, and otherwise the driver's.
pub async fn print_logs(
    master: &Client,
    id: &AppId,
    follow: bool,
    executor: Option<String>,
    console: &Console,
) -> anyhow::Result<()> {
    let mut has_found_executor = false;
    for attempt in 1.. {
        let options = LogOptions { follow, executor: executor.clone(), attempt: Some(attempt), offset: Some(0) };
        let (stdout, stderr) = tokio::try_join!(
            copy_log(master, id, LogStream::Stdout, options.clone(), console),
            copy_log(master, id, LogStream::Stderr, options, console),
        )?;
        let app = retry_while_unavailable(master, id, async || Ok(master.get_app(id).await?)).await?;
        let is_forbidden = matches!(&stdout, Err(ClientError::ErrorResponse(status, _)) if status.as_u16() == 403);
        let is_missing = matches!(&stdout, Err(ClientError::ErrorResponse(status, _)) if status.as_u16() == 404);
        has_found_executor |= executor.is_some() && stdout.is_ok();
        if is_forbidden || app.attempts <= attempt {
            return if is_missing && has_found_executor { Ok(()) } else { Ok(stdout.and(stderr)?) };
        }
        let reason = app.retry_reason.filter(|_| app.attempts == attempt + 1).map(|reason| format!(" (it {reason})"));
        let (line_break, reason) = (if console.is_mid_line.get() { "\n" } else { "" }, reason.unwrap_or_default());
        let notice =
            format!("{line_break}firesteel: {id} failed{reason}, and was run again; this is attempt {}\n", attempt + 1);
        console.write_output(LogStream::Stderr, notice.as_bytes())?;
    }
    unreachable!("the loop returns at the app's last attempt")
}

/// Copies one log stream to `console`. The inner error is a rejection by the master, which the caller ignores if the
/// app has a later attempt.
async fn copy_log(
    master: &Client,
    id: &AppId,
    log: LogStream,
    mut options: LogOptions,
    console: &Console,
) -> anyhow::Result<Result<(), ClientError>> {
    retry_while_unavailable(master, id, async || {
        let mut response = match master.open_log(id, log, &options).await {
            Err(error) if !error.is_transient() => return Ok(Err(error)),
            response => response?,
        };
        let offset = options.offset.get_or_insert(0);
        if let Some(start_offset) = Client::get_log_start(&response).filter(|start_offset| start_offset > offset) {
            let dropped_bytes = start_offset - std::mem::replace(offset, start_offset);
            console.dropped_bytes[log as usize].update(|total| total + dropped_bytes);
            console.write_output(log, format_dropped_notice(dropped_bytes).as_bytes())?;
        }
        while let Some(chunk) = response.chunk().await.map_err(|error| master.convert_error(&error))? {
            console.write_output(log, &chunk)?;
            *offset += chunk.len() as u64;
        }
        Ok(Ok(()))
    })
    .await
}

/// Retries `call` while the master is unavailable, as during a restart. Fails if one outage exceeds `OUTAGE_TIMEOUT`.
pub async fn retry_while_unavailable<T>(
    master: &Client,
    id: &AppId,
    mut call: impl AsyncFnMut() -> anyhow::Result<T>,
) -> anyhow::Result<T> {
    static NOTICE: Once = Once::new();
    loop {
        match call().await {
            Err(error) if error.downcast_ref().is_some_and(ClientError::is_transient) => {}
            outcome => return outcome,
        }
        let start = Instant::now();
        for retry_delay in RETRY_BACKOFF.build() {
            tokio::time::sleep(retry_delay).await;
            let Some(error) = master.get_app(id).await.err().filter(ClientError::is_transient) else { break };
            if start.elapsed() > OUTAGE_TIMEOUT {
                anyhow::bail!("{error}. {id} may still be running; follow it again with `firesteel logs -f {id}`");
            } else if start.elapsed() > OUTAGE_NOTICE_DELAY {
                NOTICE.call_once(|| {
                    crate::print_status(format_args!("lost the connection to the master; retrying for up to a minute"))
                });
            }
        }
    }
}
