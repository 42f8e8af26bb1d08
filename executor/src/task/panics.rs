//! Converts a task's panic into a message for the driver, with its source location.

use std::backtrace::{Backtrace, BacktraceStatus};
use std::cell::{Cell, RefCell};
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

/// A longer backtrace is truncated. A stage of thousands of operators has as many frames, and the innermost ones
/// matter.
const MAX_BACKTRACE_LINES: usize = 80;

pub(crate) struct Panic {
    /// The panic's location and payload.
    pub message: String,
    pub backtrace: Backtrace,
}

/// Returns the innermost frames of `backtrace` without those of the panic handler, if it was captured.
pub fn format_backtrace(backtrace: &Backtrace) -> Option<String> {
    let text = (backtrace.status() == BacktraceStatus::Captured).then(|| backtrace.to_string())?;
    let handler_lines = text.lines().position(|line| line.contains("__rust_end_short_backtrace"));
    let lines = text.lines().skip(handler_lines.map_or(0, |index| index + 1));
    let frames = lines.skip_while(|line| line.trim_start().starts_with("at ")).take(MAX_BACKTRACE_LINES);
    Some(Vec::from_iter(frames).join("\n"))
}

thread_local! {
    static IS_CATCHING: Cell<bool> = const { Cell::new(false) };
    static CAUGHT_PANIC: RefCell<Option<Panic>> = const { RefCell::new(None) };
}

/// Runs `work`, and returns its panic's message without printing it. Other panics in the process are still printed.
pub fn catch_panic<T>(work: impl FnOnce() -> T) -> Result<T, String> {
    catch_with_backtrace(work).map_err(|panic| panic.message)
}

pub(crate) fn catch_with_backtrace<T>(work: impl FnOnce() -> T) -> Result<T, Panic> {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let previous_hook = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            // With `panic = "abort"` nothing is caught, so the printed message is the only record of the panic.
            if !IS_CATCHING.get() || cfg!(panic = "abort") {
                return previous_hook(info);
            }
            let location_suffix = info.location().map(|location| format!(" at {location}")).unwrap_or_default();
            let message = format!("panicked{location_suffix}: {}", info.payload_as_str().unwrap_or("no message"));
            CAUGHT_PANIC.set(Some(Panic { message, backtrace: Backtrace::capture() }));
        }));
    });
    let was_catching = IS_CATCHING.replace(true);
    let result = panic::catch_unwind(AssertUnwindSafe(work));
    IS_CATCHING.set(was_catching);
    let caught = CAUGHT_PANIC.take();
    result.map_err(|payload| {
        // The hook does not run for a panic that was resumed from another thread, or if the app has replaced the hook.
        let text = payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref::<&str>().copied());
        caught.unwrap_or_else(|| Panic {
            message: format!("panicked: {}", text.unwrap_or("no message")),
            backtrace: Backtrace::disabled(),
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn panic_after_nested_catch_reports_its_location() {
        let result = catch_panic::<()>(|| {
            assert_eq!(catch_panic(|| 1), Ok(1));
            panic!("bad record")
        });
        let message = result.unwrap_err();
        assert!(message.contains(file!()) && message.ends_with("bad record"), "{message}");
    }
}
