//! Reads the rows of a split that starts at a row boundary.

use super::layout::CsvLayout;
use super::quotes::{QuoteEvent, QuoteScanner};
use super::row_deserializer::{self, CellError};
use super::{CsvOptions, configure_tokenizer, is_blank_row};
use crate::Data;
use crate::batch::{Emitter, Interrupt, OperatorResult};
use crate::files::records::handle_bad_record;
use crate::files::splits::FileSplitExt;
use crate::files::text_reader::{TextReader, find_line_number};
use crate::files::type_signature::TypeShape;
use crate::lines::MAX_LINE_BYTES;
use crate::pipeline::PartitionContext;
use csv::StringRecord;
use firesteel_storage::FileSplit;
use std::collections::VecDeque;
use std::io::{self, Cursor, Read};

pub(super) fn read_rows<T: Data>(
    partition: &PartitionContext,
    (split, options, type_shape): (&FileSplit, &CsvOptions, TypeShape),
    buffer: &mut Vec<u8>,
    emitter: &mut Emitter<T>,
) -> OperatorResult {
    let layout = CsvLayout::detect_in_file(split, options, type_shape, buffer)?;
    let data_start = if split.range.as_ref().is_none_or(|range| range.start == 0) { layout.data_start } else { 0 };
    let source = TokenizerInput::new(
        partition,
        TextReader::open(split, &options.text, buffer)?.with_read_ahead(),
        layout.separator,
    );
    let (mut reader, mut row) =
        (configure_tokenizer(layout.separator).buffer_capacity(32 << 10).from_reader(source), StringRecord::new());
    let mut flushed_offset = 0;
    loop {
        let start = get_text_offset(reader.position());
        let has_row = reader.read_record(&mut row);
        let (end, source) = (get_text_offset(reader.position()), reader.get_mut());
        source.interrupt.take().map_or(Ok(()), Err)?;
        if !has_row.map_err(|error| split.create_task_error(error))? {
            return emitter.flush_records();
        } else if std::mem::replace(&mut flushed_offset, source.offset) != source.offset {
            emitter.flush_records()?;
        }
        let (has_stray_quote, is_blank_record) = source.consume_quote_events(end);
        // This error is never skipped, because an unclosed cell may contain many rows, which would be counted as one.
        if source.is_unclosed || has_stray_quote && row.as_slice().contains(['\n', '\r']) {
            let line = find_line_number(split, &options.text, start)?;
            return Err(split.create_task_error(format!(
                "line {line}: a quoted cell is not closed; write each quote inside a cell twice"
            )));
        } else if end <= data_start || is_blank_row(&row, layout.separator) && !is_blank_record {
            continue;
        }
        let create_stray_quote_error =
            || CellError::new("a quoted cell continues after its closing quote; write each quote inside a cell twice");
        match if has_stray_quote {
            Err(create_stray_quote_error())
        } else {
            row_deserializer::deserialize_record(&row, layout.header.as_ref(), options)
        } {
            Ok(record) => emitter.push(record),
            Err(error) if error.affects_all_rows() => {
                return Err(split.create_task_error(error.format_file_error(layout.header.as_ref())));
            }
            Err(error) => {
                let skipped = options.skip_bad_records.as_ref();
                handle_bad_record((split, &options.text, start), skipped, || {
                    error.format_row_error(layout.header.as_ref())
                })?;
            }
        }
        emitter.take_interrupt()?;
    }
}

/// Passed to the tokenizer before the text. Otherwise the tokenizer would drop a U+FEFF at the start of the split, even
/// in the middle of a file.
const TEXT_PREFIX: &str = "\n";

fn get_text_offset(position: &csv::Position) -> usize {
    (position.byte() as usize).saturating_sub(TEXT_PREFIX.len())
}

/// Supplies the tokenizer with text, and tracks the quotes in that text.
struct TokenizerInput<'a> {
    partition: &'a PartitionContext<'a>,
    text: TextReader<'a>,
    unread: Cursor<Vec<u8>>,
    quote_scanner: QuoteScanner,
    /// `offset` is the number of bytes supplied so far, and `row_start` the offset at which the current row starts.
    offset: usize,
    row_start: usize,
    quote_events: VecDeque<(usize, QuoteEvent)>,
    /// Whether the text ended, or reached the length limit, inside a quoted cell.
    is_unclosed: bool,
    /// The error that ended the text early. It is kept here because an `io::Error` cannot carry it.
    interrupt: Option<Interrupt>,
}

impl<'a> TokenizerInput<'a> {
    fn new(partition: &'a PartitionContext, text: TextReader<'a>, separator: u8) -> Self {
        let (quote_scanner, unread, quote_events) =
            (QuoteScanner { separator, is_in_quoted_cell: false }, Cursor::new(TEXT_PREFIX.into()), VecDeque::new());
        Self {
            partition,
            text,
            unread,
            quote_scanner,
            offset: 0,
            row_start: 0,
            quote_events,
            is_unclosed: false,
            interrupt: None,
        }
    }

    /// Returns whether the row that ends at offset `end` has a stray quote, and whether it is a blank record.
    #[inline]
    fn consume_quote_events(&mut self, end: usize) -> (bool, bool) {
        let mut flags = (false, false);
        while let Some((_, event)) = self.quote_events.pop_front_if(|(event_offset, _)| *event_offset < end) {
            flags = (flags.0 || event == QuoteEvent::StrayQuote, flags.1 || event == QuoteEvent::BlankRecord);
        }
        self.row_start = end;
        flags
    }

    fn refill_buffer(&mut self) -> OperatorResult {
        self.partition.task.check_preemption()?;
        let exceeds_length_limit =
            self.quote_scanner.is_in_quoted_cell && self.offset - self.row_start > MAX_LINE_BYTES;
        let Some(lines) = self.text.read_chunk()?.filter(|_| !exceeds_length_limit) else {
            self.is_unclosed = self.quote_scanner.is_in_quoted_cell;
            return Ok(());
        };
        self.quote_scanner.scan_lines(lines.as_bytes(), |event_offset, event| {
            self.quote_events.push_back((self.offset + event_offset, event))
        });
        self.offset += lines.len();
        lines.as_bytes().clone_into(self.unread.get_mut());
        self.unread.set_position(0);
        Ok(())
    }
}

impl Read for TokenizerInput<'_> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        if self.unread.position() == self.unread.get_ref().len() as u64 && self.interrupt.is_none() {
            self.interrupt = self.refill_buffer().err();
        }
        self.unread.read(bytes)
    }
}
