//! Reads lines from a terminal or a script, and groups them into entries.

use super::Interrupt;
use super::entry::{Entry, MAX_ENTRY_BYTES, ParseError};
use anyhow::{Context, bail};
use rustyline::{Behavior, Config, DefaultEditor, error::ReadlineError};
use std::io::{self, BufRead, IsTerminal, Read};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::{path::PathBuf, thread, time::Duration};

/// How long to wait for a script's next line, which may continue an expression. The wait is short because the script's
/// writer may itself be waiting for the expression's result.
const LOOKAHEAD_TIMEOUT: Duration = Duration::from_millis(50);

pub enum Input {
    Terminal { editor: Box<DefaultEditor>, history: PathBuf },
    Script(Script),
}

pub struct Script {
    lines: Receiver<io::Result<String>>,
    peeked: Option<io::Result<String>>,
    /// The number of the last line that was read.
    pub line_number: usize,
    interrupt: Interrupt,
}

enum Line {
    Text(String),
    Interrupted,
    EndOfInput,
}

impl Input {
    pub fn open(history: PathBuf, interrupt: Interrupt) -> anyhow::Result<Self> {
        if !io::stdin().is_terminal() {
            return Ok(Self::Script(Script::start(interrupt)));
        }
        let config = Config::builder().behavior(Behavior::PreferTerm).max_history_size(1000)?.build();
        let mut editor = Box::new(DefaultEditor::with_config(config)?);
        // The history file does not exist on the first start.
        let _ = editor.load_history(&history);
        Ok(Self::Terminal { editor, history })
    }

    /// Returns the next entry or command, which may be invalid, or `None` at the end of the input.
    pub fn read_entry(&mut self) -> anyhow::Result<Option<String>> {
        let mut text = String::new();
        loop {
            let (is_blank, is_last) = match self.read_line(if text.is_empty() { ">> " } else { ".. " })? {
                Line::Text(line) if text.is_empty() && line.trim().is_empty() => continue,
                Line::Text(line) => {
                    text.extend([if text.is_empty() { "" } else { "\n" }, &line]);
                    (line.trim().is_empty(), false)
                }
                Line::Interrupted => {
                    text.clear();
                    continue;
                }
                Line::EndOfInput if text.is_empty() => return Ok(None),
                Line::EndOfInput => (true, true),
            };
            let is_complete = match Entry::parse(&text) {
                _ if parse_command(&text).is_some() => true,
                Ok(entry) => match self {
                    Self::Script(script) => entry.tail_expression.is_none() || !script.has_continuation(),
                    Self::Terminal { .. } => true,
                },
                Err(ParseError::Invalid(_)) => true,
                // A blank line supplies a missing final semicolon.
                Err(ParseError::Incomplete(_)) if is_blank && (is_last || matches!(self, Self::Terminal { .. })) => {
                    let terminated_text = format!("{};", text.trim_end());
                    Entry::parse(&terminated_text).map(|_| text = terminated_text).is_ok()
                }
                Err(ParseError::Incomplete(_)) => false,
            };
            if is_complete || is_last {
                if let Self::Terminal { editor, history } = self {
                    // A failure to save the history is not fatal.
                    let _ = editor.add_history_entry(&text).and_then(|_| editor.append_history(history));
                }
                return Ok(Some(text));
            }
        }
    }

    fn read_line(&mut self, prompt: &str) -> anyhow::Result<Line> {
        match self {
            Self::Script(script) => script.read_line(),
            Self::Terminal { editor, .. } => match editor.readline(prompt) {
                Ok(line) => Ok(Line::Text(line)),
                Err(ReadlineError::Interrupted) => Ok(Line::Interrupted),
                Err(ReadlineError::Eof) => Ok(Line::EndOfInput),
                Err(error) => Err(error).context("cannot read from the terminal"),
            },
        }
    }
}

/// Returns the command's name and arguments, if `text` is a command such as `:type x`.
pub fn parse_command(text: &str) -> Option<(&str, &str)> {
    let line = text.trim().strip_prefix(':').filter(|rest| !rest.starts_with(':'))?;
    Some(line.split_once(char::is_whitespace).map_or((line, ""), |(name, rest)| (name, rest.trim_start())))
}

impl Script {
    fn start(interrupt: Interrupt) -> Self {
        let (sender, lines) = mpsc::sync_channel(1);
        thread::spawn(move || {
            let mut stdin = io::stdin().lock();
            let read = || {
                let mut line = String::new();
                let length = stdin.by_ref().take(MAX_ENTRY_BYTES as u64 + 1).read_line(&mut line);
                length.map(|length| (length > 0).then_some(line)).transpose()
            };
            std::iter::from_fn(read).try_for_each(|line| sender.send(line))
        });
        Self { lines, peeked: None, line_number: 0, interrupt }
    }

    fn read_line(&mut self) -> anyhow::Result<Line> {
        let line = loop {
            match self.peeked.take().map_or_else(|| self.lines.recv_timeout(LOOKAHEAD_TIMEOUT), Ok) {
                _ if self.interrupt.is_raised() => bail!("interrupted"),
                Ok(line) => break line,
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return Ok(Line::EndOfInput),
            }
        };
        self.line_number += 1;
        let line =
            line.with_context(|| format!("cannot read line {} of the script, which must be UTF-8", self.line_number))?;
        let line = line.strip_prefix('\u{feff}').filter(|_| self.line_number == 1).unwrap_or(&line);
        Ok(Line::Text(line.trim_end_matches(['\r', '\n']).into()))
    }

    /// Returns whether the next line can only be a continuation of the previous expression.
    fn has_continuation(&mut self) -> bool {
        while let Ok(line) = self.lines.recv_timeout(LOOKAHEAD_TIMEOUT) {
            let trimmed_line = line.as_deref().unwrap_or_default().trim_start();
            if trimmed_line.starts_with("//") {
                self.line_number += 1;
                continue;
            }
            let first_word = trimmed_line.split_whitespace().next().unwrap_or("none");
            let is_operator = first_word.chars().all(|character| "+-*/%^&|<>=!".contains(character))
                || ["as", "else"].contains(&first_word);
            let is_continuation = is_operator || trimmed_line.starts_with(['.', '?', '+']);
            self.peeked = Some(line);
            return is_continuation;
        }
        false
    }
}
