//! Tracks quotes with the same rules as the tokenizer, to obtain two facts that the tokenizer does not report: whether
//! a line starts inside a quoted cell, and where a misplaced quote was silently accepted.

use super::is_padding;
use memchr::memchr_iter;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum QuoteEvent {
    /// A quoted cell continues after its closing quote.
    StrayQuote,
    /// A row of blank cells whose first cell is quoted. A record without values is saved in this form.
    BlankRecord,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) struct QuoteScanner {
    pub separator: u8,
    /// Whether the lines scanned so far end inside a quoted cell.
    pub is_in_quoted_cell: bool,
}

impl QuoteScanner {
    /// Scans the next chunk of complete `lines`, and calls `on_event` with each event and its offset in `lines`.
    pub fn scan_lines(&mut self, lines: &[u8], mut on_event: impl FnMut(usize, QuoteEvent)) {
        let is_line_end = |byte: u8| matches!(byte, b'\n' | b'\r');
        let (mut row_quote_offset, mut escaped_quote_offset) = (None, None);
        for offset in memchr_iter(b'"', lines) {
            if !self.is_in_quoted_cell {
                let previous = offset.checked_sub(1).map_or(b'\n', |previous| lines[previous]);
                self.is_in_quoted_cell =
                    previous == self.separator || is_line_end(previous) || escaped_quote_offset == Some(offset);
                row_quote_offset = is_line_end(previous).then_some(offset);
                continue;
            }
            self.is_in_quoted_cell = false;
            match lines.get(offset + 1).copied().unwrap_or(b'\n') {
                b'"' => escaped_quote_offset = Some(offset + 1),
                next_byte if next_byte != self.separator && !is_line_end(next_byte) => {
                    on_event(offset, QuoteEvent::StrayQuote)
                }
                _ if row_quote_offset
                    .is_some_and(|start| self.is_blank_row(&lines[start + 1..offset], &lines[offset + 1..])) =>
                {
                    on_event(offset, QuoteEvent::BlankRecord);
                }
                _ => {}
            }
        }
    }

    fn is_blank_row(self, first_cell: &[u8], rest: &[u8]) -> bool {
        let mut rest = rest.iter().take_while(|byte| !matches!(byte, b'\n' | b'\r'));
        first_cell.iter().all(|byte| is_padding(*byte)) && rest.all(|byte| is_padding(*byte) || *byte == self.separator)
    }
}
