//! Progress bars on a terminal. `firesteel submit` also uses this module.
//!
//! The bars are drawn below the cursor, which stays at the end of the app's output. A progress bar library would move
//! the cursor, and its next redraw would erase anything that a closure had printed in between.

use firesteel_protocol::activity::{Activity, Stage};
use firesteel_protocol::api::WorkState;
use firesteel_protocol::{Count, sanitize_text};
use rustix::termios::{tcgetpgrp, tcgetwinsize};
use std::io::{self, IsTerminal, Write};

const MAX_LINES: usize = 8;
const BAR_WIDTH: u64 = 16;

const ERASE_BELOW: &str = "\x1b[J";
/// Moves the cursor down one line in the same column, and scrolls if necessary.
const CURSOR_DOWN: &str = "\x1bD";
/// Saves the cursor position and disables line wrapping. `END_DRAWING` restores both.
const BEGIN_DRAWING: &str = "\x1b7\x1b[?7l";
const END_DRAWING: &str = "\x1b[?7h\x1b8";

/// The progress lines below the cursor. They are erased when this value is dropped.
pub struct ProgressBars {
    is_drawn: bool,
}

impl ProgressBars {
    /// Returns `None` if stdout or stderr is not a terminal, or if the terminal cannot move its cursor.
    pub fn detect_terminal() -> Option<Self> {
        let can_move_cursor = std::env::var_os("TERM").is_none_or(|name| name != "dumb");
        (can_move_cursor && io::stdout().is_terminal() && io::stderr().is_terminal())
            .then_some(Self { is_drawn: false })
    }

    /// Shows `notice`, and a bar for each stage that is running.
    pub fn draw(&mut self, notice: Option<&str>, activity: &Activity) {
        // A terminal of unknown size reports 0 columns and rows.
        let size = tcgetwinsize(io::stderr()).ok().filter(|size| size.ws_col > 0 && size.ws_row > 0);
        let (columns, rows) = size.map_or((80, 24), |size| (usize::from(size.ws_col), usize::from(size.ws_row)));
        let notice = Vec::from_iter(notice.unwrap_or_default().chars());
        let running_stages = activity.stages.iter().filter(|(_, stage)| stage.state == WorkState::Running);
        let lines = notice
            .chunks(columns)
            .map(String::from_iter)
            .chain(running_stages.map(|(id, stage)| format_stage_line(*id, stage)));
        let lines = Vec::from_iter(
            lines.take(MAX_LINES.min(rows - 1)).map(|line| format!("\r\n{}", sanitize_text(&line, columns))),
        );
        // A background process must not draw on the terminal.
        if lines.is_empty() || tcgetpgrp(io::stderr()).is_ok_and(|group| group != rustix::process::getpgrp()) {
            return self.clear();
        }
        let reserve_lines = format!("{}\x1b[{}A", CURSOR_DOWN.repeat(lines.len()), lines.len());
        self.is_drawn = true;
        let _ = io::stderr()
            .write_all([ERASE_BELOW, &reserve_lines, BEGIN_DRAWING, &lines.concat(), END_DRAWING].concat().as_bytes());
    }

    /// Erases the progress lines, so that other output can be written.
    pub fn clear(&mut self) {
        if std::mem::take(&mut self.is_drawn) {
            let _ = io::stderr().write_all(ERASE_BELOW.as_bytes());
        }
    }
}

impl Drop for ProgressBars {
    fn drop(&mut self) {
        self.clear();
    }
}

fn format_stage_line(id: u64, stage: &Stage) -> String {
    let bar = format_bar(stage.done_tasks.saturating_mul(BAR_WIDTH) / stage.tasks.max(1), BAR_WIDTH);
    let total_count = Count(stage.tasks).to_string();
    let finished_count = Count(stage.done_tasks).to_string();
    let failed_suffix = if stage.failed_tasks > 0 { format!(", {} failed", stage.failed_tasks) } else { String::new() };
    let (running_count, operator) = (stage.running_tasks, stage.get_last_operator());
    let source_line = operator.get_short_location();
    format!(
        "stage {id} {bar} {finished_count:>0$}/{total_count} ({running_count} running{failed_suffix}) {1} {source_line}",
        total_count.len(),
        operator.operation
    )
}

/// Returns a bar of `cell_count` characters, of which the first `filled_count` are solid.
pub fn format_bar(filled_count: u64, cell_count: u64) -> String {
    (0..cell_count).map(|cell| if cell < filled_count { '█' } else { '░' }).collect()
}
