//! Decodes chunks of bytes to text, and finds the line numbers that errors name.

use super::TextOptions;
use super::line_reader::{self, LineReader};
use super::splits::FileSplitExt;
use crate::batch::{Interrupt, OperatorResult};
use crate::input_position;
use crate::lines::for_each_line;
use firesteel_storage::FileSplit;
use std::io::{BufRead, BufReader, Read};
use std::{ops::Range, rc::Rc};

/// Reads the text of a split in chunks of complete lines.
pub(super) struct TextReader<'a> {
    split: &'a FileSplit,
    options: &'a TextOptions,
    line_reader: LineReader<'a>,
    lossy_text: String,
    keeps_bom: bool,
    /// An owned copy of `split` and `options`, for the task's input position.
    origin: Rc<(FileSplit, TextOptions)>,
    /// The file offset of the previous chunk, if the input position includes that chunk.
    previous_offset: Option<u64>,
}

impl<'a> TextReader<'a> {
    pub fn open(split: &'a FileSplit, options: &'a TextOptions, buffer: &'a mut Vec<u8>) -> OperatorResult<Self> {
        let line_reader = LineReader::open(split, options, buffer).map_err(|error| split.create_task_error(error))?;
        let origin = Rc::new((split.clone(), options.clone()));
        Ok(Self {
            split,
            options,
            line_reader,
            lossy_text: String::new(),
            keeps_bom: false,
            origin,
            previous_offset: None,
        })
    }

    /// Extends the input position to the previous chunk, for a caller that reads a chunk before it has emitted all
    /// records of the previous one.
    pub fn with_read_ahead(self) -> Self {
        Self { previous_offset: Some(self.line_reader.offset), ..self }
    }

    pub fn with_bom(self) -> Self {
        Self { keeps_bom: true, ..self }
    }

    pub fn read_chunk(&mut self) -> OperatorResult<Option<&str>> {
        let Some((offset, chunk)) =
            self.line_reader.read_chunk().map_err(|error| self.split.create_task_error(error))?
        else {
            return Ok(None);
        };
        let start = self.previous_offset.as_mut().map_or(offset, |previous| std::mem::replace(previous, offset));
        // The LF of a final CRLF is excluded, because `line_of_byte` would attribute it to the next line.
        let bytes = start..offset + chunk.len() as u64 - u64::from(chunk.ends_with(b"\r\n"));
        let origin = self.origin.clone();
        input_position::set_formatter(move || describe_lines(&origin.0, &origin.1, &bytes));
        let text = match simdutf8::compat::from_utf8(chunk) {
            Ok(text) => text,
            Err(_) if self.options.lossy => {
                self.lossy_text = String::from_utf8_lossy(chunk).into();
                &self.lossy_text
            }
            Err(error) => return Err(create_utf8_error(self.split, self.options, offset + error.valid_up_to() as u64)),
        };
        Ok(Some(text.strip_prefix('\u{feff}').filter(|_| offset == 0 && !self.keeps_bom).unwrap_or(text)))
    }
}

/// Returns the number of the first non-empty line at or after `offset` in the text of `split`. A split does not know
/// how many lines precede it, so they are counted only when an error is reported.
#[cold]
pub(super) fn find_line_number(split: &FileSplit, options: &TextOptions, mut offset: usize) -> OperatorResult<u64> {
    let mut buffer = Vec::new();
    let mut text = TextReader::open(split, options, &mut buffer)?;
    let mut number = find_line_of_byte(split, options, text.line_reader.offset)?;
    while let Some(lines) = text.read_chunk()? {
        let result = for_each_line(lines, |start, line| {
            if start + line.len() > offset && !line.is_empty() {
                return Err(Interrupt::LimitReached);
            }
            number += 1;
            Ok(())
        });
        if result.is_err() {
            break;
        }
        offset = offset.saturating_sub(lines.len());
    }
    Ok(number)
}

/// Describes the range `bytes` of the file of `split` by its line numbers. Far into a file it uses byte offsets
/// instead, because counting lines reads all preceding bytes.
#[cold]
fn describe_lines(split: &FileSplit, options: &TextOptions, bytes: &Range<u64>) -> String {
    const MAX_COUNTED_BYTES: u64 = 256 << 20;
    let find_line =
        |offset| (bytes.end <= MAX_COUNTED_BYTES).then(|| find_line_of_byte(split, options, offset).ok())?;
    match find_line(bytes.start).zip(find_line(bytes.end.saturating_sub(1).max(bytes.start))) {
        Some((first, last)) => format!("lines {first} to {last} of {}", split.file.format_name()),
        None => format!("bytes {} to {} of {}", bytes.start, bytes.end, split.file.format_name()),
    }
}

fn find_line_of_byte(split: &FileSplit, options: &TextOptions, offset: u64) -> OperatorResult<u64> {
    let to_task_error = |error| split.create_task_error(error);
    let mut reader = BufReader::new(line_reader::open(split, options, 0).map_err(to_task_error)?.take(offset));
    let (mut number, mut previous) = (1, 0);
    while let read_bytes @ 1.. = reader.fill_buf().map_err(to_task_error)?.len() {
        for &byte in reader.buffer() {
            number += u64::from(byte == b'\r' || byte == b'\n' && previous != b'\r');
            previous = byte;
        }
        reader.consume(read_bytes);
    }
    Ok(number)
}

#[cold]
fn create_utf8_error(split: &FileSplit, options: &TextOptions, offset: u64) -> Interrupt {
    find_line_of_byte(split, options, offset).map_or_else(std::convert::identity, |line| {
        split.create_task_error(format!(
            "line {line} (byte {offset}) is not UTF-8; specify the file's encoding, or enable lossy decoding \
             (TextOptions; --encoding NAME or --lossy in the examples)"
        ))
    })
}
