//! An error in an entry. It is rendered against the text that the user typed, never against the generated code.

use annotate_snippets::{AnnotationKind, Group, Level, Renderer, Snippet};
use cargo_metadata::diagnostic::{Diagnostic, DiagnosticLevel, DiagnosticSpan};
use std::io::{self, IsTerminal};
use std::ops::Range;

pub const MUTABLE_STATIC_ERROR: &str =
    "a static that changes would be reinitialized in each entry; use `let`, or an accumulator";

#[derive(Default)]
pub struct EntryDiagnostic {
    message: String,
    code: Option<String>,
    annotations: Vec<(AnnotationKind, Range<usize>, String)>,
    notes: Vec<(Level<'static>, String)>,
}

impl EntryDiagnostic {
    pub fn new(message: impl ToString) -> Self {
        Self { message: message.to_string(), ..Self::default() }
    }

    pub fn with_span(mut self, byte_range: Range<usize>) -> Self {
        self.annotations.push((AnnotationKind::Primary, byte_range, String::new()));
        self
    }

    /// Converts a rustc `diagnostic`. `locate` returns a span's byte range in the entry, or `None` if it is outside.
    pub fn from_rustc(diagnostic: &Diagnostic, locate: impl Fn(&DiagnosticSpan) -> Option<Range<usize>>) -> Self {
        let mut entry_diagnostic = Self::new(&diagnostic.message);
        entry_diagnostic.code = diagnostic.code.as_ref().map(|code| code.code.clone());
        for span in &diagnostic.spans {
            let kind = if span.is_primary { AnnotationKind::Primary } else { AnnotationKind::Context };
            let label = span.label.clone().unwrap_or_default();
            entry_diagnostic
                .annotations
                .extend(walk_macro_backtrace(span).find_map(&locate).map(|byte_range| (kind, byte_range, label)));
        }
        // Outside the entry's text, only the generated check of a static borrows a value with interior mutability.
        if entry_diagnostic.code.as_deref() == Some("E0492") && !entry_diagnostic.has_span() {
            return Self::new(MUTABLE_STATIC_ERROR);
        }
        for child in &diagnostic.children {
            let (is_help, message) = (child.level == DiagnosticLevel::Help, &child.message);
            let level = if is_help { Level::HELP } else { Level::NOTE };
            let suggestions = child.spans.iter().filter_map(|span| Some(span.suggested_replacement.as_ref()?.trim()));
            let suggestions =
                Vec::from_iter(suggestions.filter(|text| !text.is_empty()).map(|text| format!("`{text}`")));
            if !suggestions.is_empty() {
                entry_diagnostic
                    .notes
                    .push((level, format!("{message}: {}", suggestions[..suggestions.len().min(4)].join(", "))));
            } else if child.spans.is_empty() || is_help {
                entry_diagnostic.notes.push((level, message.clone()));
            } else if let Some(byte_range) = child.spans.iter().find_map(&locate) {
                entry_diagnostic.annotations.push((AnnotationKind::Context, byte_range, message.clone()));
            }
        }
        entry_diagnostic.notes.dedup();
        entry_diagnostic
    }

    pub fn add_note(&mut self, text: String) {
        self.notes.push((Level::NOTE, text));
    }

    pub fn has_span(&self) -> bool {
        !self.annotations.is_empty()
    }

    pub fn render(&self, name: &str, text: &str) -> String {
        let title = Level::ERROR.primary_title(&self.message);
        let mut group = Group::with_title(if let Some(code) = &self.code { title.id(code) } else { title });
        if self.has_span() {
            let annotations =
                self.annotations.iter().map(|(kind, byte_range, label)| kind.span(byte_range.clone()).label(label));
            group = group.element(Snippet::source(text).path(name).annotations(annotations));
        }
        let group = group.elements(self.notes.iter().map(|(level, note)| level.clone().message(note)));
        let has_color = io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none();
        if has_color { Renderer::styled() } else { Renderer::plain() }.render(&[group])
    }
}

/// Returns `span`, followed by the call sites of the macros that expanded to it.
pub fn walk_macro_backtrace(span: &DiagnosticSpan) -> impl Iterator<Item = &DiagnosticSpan> {
    std::iter::successors(Some(span), |span| Some(&span.expansion.as_ref()?.span))
}
