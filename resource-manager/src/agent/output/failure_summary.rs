//! Selects the lines of a process's stderr that explain its failure. The stream is processed in bounded memory.
//!
//! The summary consists of the first lines of the last few error reports, and the last lines of the stream. Rust prints
//! a panic's message and location before its backtrace, and Python prints the exception after the traceback.

use std::collections::{BTreeMap, VecDeque};

const MAX_LINE_BYTES: usize = 1000;
const MAX_EXCERPT_LINES: usize = 12;
const MAX_EXCERPT_BYTES: usize = 2000;
/// Several reports are kept, because a thread's panic is often followed by a panic of the thread that joins it.
const MAX_REPORTS: usize = 3;

/// Consecutive lines, each with its line number.
#[derive(Default, Clone)]
struct Excerpt {
    lines: VecDeque<(u64, String)>,
    byte_count: usize,
}

impl Excerpt {
    fn push(&mut self, line_number: u64, line: String) {
        self.byte_count += line.len();
        self.lines.push_back((line_number, line));
    }

    fn is_full(&self) -> bool {
        self.lines.len() >= MAX_EXCERPT_LINES || self.byte_count >= MAX_EXCERPT_BYTES
    }
}

struct ErrorReport {
    /// The end of the Python traceback that precedes `message`.
    traceback: Excerpt,
    message: Excerpt,
}

#[derive(Default)]
pub struct FailureSummary {
    /// The unterminated line, up to one byte past `MAX_LINE_BYTES`.
    partial_line: Vec<u8>,
    line_count: u64,
    reports: VecDeque<ErrorReport>,
    tail: Excerpt,
    is_in_python_traceback: bool,
    is_in_rust_backtrace: bool,
}

impl FailureSummary {
    pub fn append(&mut self, mut bytes: &[u8]) {
        loop {
            let line_end = memchr::memchr2(b'\n', b'\r', bytes);
            let capacity = MAX_LINE_BYTES + 1 - self.partial_line.len();
            self.partial_line.extend_from_slice(&bytes[..line_end.unwrap_or(bytes.len()).min(capacity)]);
            let Some(line_end) = line_end else { return };
            self.finish_line();
            bytes = &bytes[line_end + 1..];
        }
    }

    /// Returns the selected lines, with a marker for each gap.
    pub fn finish(mut self) -> String {
        self.finish_line();
        let excerpts = self.reports.into_iter().flat_map(|report| [report.traceback, report.message]);
        let selected = BTreeMap::from_iter(excerpts.chain([self.tail]).flat_map(|excerpt| excerpt.lines));
        let mut lines = Vec::new();
        let mut previous_number = None;
        for (line_number, line) in selected {
            if previous_number.is_some_and(|previous| previous + 1 < line_number) {
                lines.push("[...]".into());
            }
            lines.push(line);
            previous_number = Some(line_number);
        }
        lines.join("\n")
    }

    fn finish_line(&mut self) {
        let mut line = String::from_utf8_lossy(&self.partial_line).trim_end().to_string();
        if self.partial_line.len() > MAX_LINE_BYTES {
            line.push_str(" [...]");
        }
        self.partial_line.clear();
        if !line.is_empty() {
            self.line_count += 1;
            self.handle_line(line);
        }
    }

    fn handle_line(&mut self, line: String) {
        let is_indented = line.starts_with([' ', '\t']);
        // Backtrace frames are skipped: they are in the log, and would displace the error message from the summary.
        self.is_in_rust_backtrace = line.trim_start().eq_ignore_ascii_case("stack backtrace:")
            || (self.is_in_rust_backtrace && (is_indented || line.starts_with("note: Some details are omitted")));
        if self.is_in_rust_backtrace {
            return;
        }
        let is_python_exception = self.is_in_python_traceback && !is_indented;
        self.is_in_python_traceback =
            line.ends_with("Traceback (most recent call last):") || (self.is_in_python_traceback && is_indented);
        if is_python_exception || is_report_start(&line) {
            let traceback = if is_python_exception { self.tail.clone() } else { Excerpt::default() };
            self.reports.push_back(ErrorReport { traceback, message: Excerpt::default() });
            if self.reports.len() > MAX_REPORTS {
                self.reports.pop_front();
            }
        }
        if let Some(report) = self.reports.back_mut().filter(|report| !report.message.is_full()) {
            report.message.push(self.line_count, line.clone());
        }
        while self.tail.is_full()
            && let Some((_, oldest)) = self.tail.lines.pop_front()
        {
            self.tail.byte_count -= oldest.len();
        }
        self.tail.push(self.line_count, line);
    }
}

/// Recognizes a Rust panic, an error that Rust's `main` returned, and an uncaught exception in Java or a panic in Go.
fn is_report_start(line: &str) -> bool {
    line.contains("panicked at ")
        || ["Error: ", "Exception in thread ", "panic: "].iter().any(|start| line.starts_with(start))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Feeds `stderr` in chunks that split its lines.
    fn summarize_stderr(stderr: &str) -> String {
        let mut summary = FailureSummary::default();
        for chunk in stderr.as_bytes().chunks(7) {
            summary.append(chunk);
        }
        summary.finish()
    }

    fn format_backtrace() -> String {
        let frames = (0..200).map(|index| format!("{index:4}: app::recurse\n             at ./src/main.rs:9:5\n"));
        format!("stack backtrace:\n{}", String::from_iter(frames))
    }

    #[test]
    fn short_stderr_keeps_line_breaks() {
        assert_eq!(summarize_stderr("first\r\n  second\n\nthird"), "first\n  second\nthird");
        assert_eq!(summarize_stderr(""), "");
    }

    #[test]
    fn panic_message_is_kept_despite_backtrace_and_later_output() {
        let worker = "thread 'worker' (7) panicked at src/load.rs:3:5:\nassertion failed\n  left: 1\n right: 2";
        let main = "thread 'main' (6) panicked at src/main.rs:8:9:\ncalled `Result::unwrap()` on an `Err` value";
        let backtrace = format_backtrace();
        let noise = "still running\n".repeat(500);
        let summary =
            summarize_stderr(&format!("{noise}\n{worker}\n{backtrace}\n{main}\n{backtrace}{noise}last line\n"));
        assert!(summary.starts_with(&format!("{worker}\n[...]\n{main}\n[...]\n")), "{summary}");
        assert!(summary.ends_with("last line") && summary.lines().count() < 40, "{summary}");
    }

    #[test]
    fn error_from_main_is_kept_without_backtrace() {
        let error = "Error: stage 0, partition 3: panicked at src/main.rs:4:7: bad line\n  in input.txt, lines 1 to 9";
        assert_eq!(summarize_stderr(&format!("{error}\n{}", format_backtrace())), error);
    }

    #[test]
    fn long_python_traceback_keeps_exception_and_innermost_frame() {
        let frames = "  File \"job.py\", line 2, in recurse\n    recurse()\n".repeat(200);
        let exception = "  File \"job.py\", line 5, in parse\n    raise ValueError(rows)\nValueError: bad rows:\nrow";
        let summary = summarize_stderr(&format!(
            "Traceback (most recent call last):\n{frames}{exception}{}",
            "\nrow".repeat(500)
        ));
        assert!(summary.contains(exception) && summary.lines().count() < 40, "{summary}");
    }

    #[test]
    fn long_lines_are_truncated_with_a_marker() {
        let summary = summarize_stderr(&format!("thread 'main' panicked at a.rs:1:1:\nstart{}", "é".repeat(100_000)));
        assert!(summary.contains("a.rs:1:1:\nstarté") && summary.ends_with(" [...]") && summary.len() < 1100);
    }
}
