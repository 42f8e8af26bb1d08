//! Reads a file split as chunks of complete lines. A line belongs to the split that contains its first byte.

use super::TextOptions;
use crate::file_systems::FILE_SYSTEMS;
use crate::lines::{MAX_LINE_BYTES, skip_line_terminator};
use encoding_rs_io::DecodeReaderBytesBuilder;
use firesteel_storage::FileSplit;
use memchr::{memchr2, memrchr2};
use std::io::{self, BufRead, BufReader, Read};

/// Large enough to make system calls rare, and small enough to stay in the CPU's cache.
const READ_BUFFER_BYTES: usize = 128 << 10;

/// Opens the file of `split` at `start_offset`, and decodes it to UTF-8. Only a split with a range may start past 0.
pub(super) fn open(split: &FileSplit, options: &TextOptions, start_offset: u64) -> io::Result<Box<dyn Read>> {
    if let Some(range) = &split.range {
        // The last line usually ends within one more read after the end of the range.
        return Ok(
            FILE_SYSTEMS.open_range(&split.file, start_offset..range.end.saturating_add(READ_BUFFER_BYTES as u64))?
        );
    }
    let mut reader = BufReader::new(FILE_SYSTEMS.open_decompressed(&split.file)?);
    // The UTF-32LE byte order mark starts with the UTF-16LE one, so the file would silently be decoded as UTF-16.
    if reader.fill_buf()?.starts_with(b"\xff\xfe\0\0") {
        return Err(io::Error::other("this is UTF-32, which cannot be read; convert it to UTF-8"));
    }
    let encoding = options.get_non_utf8_encoding().map_err(io::Error::other)?;
    Ok(Box::new(
        DecodeReaderBytesBuilder::new().encoding(encoding).bom_override(true).utf8_passthru(true).build(reader),
    ))
}

/// Reads the bytes of a split in chunks of complete lines.
pub(super) struct LineReader<'a> {
    source: Box<dyn Read>,
    buffer: &'a mut Vec<u8>,
    /// `buffer[start..end]` has been read from `source`, and not yet returned.
    start: usize,
    end: usize,
    /// The file offset of `buffer[start]`.
    pub offset: u64,
    /// Lines that start at or after this file offset belong to the next split.
    end_offset: u64,
}

impl<'a> LineReader<'a> {
    pub fn open(split: &FileSplit, options: &TextOptions, buffer: &'a mut Vec<u8>) -> io::Result<Self> {
        let range = split.range.clone().unwrap_or(0..u64::MAX);
        // The byte before the range determines whether a line starts exactly at `range.start`.
        let offset = range.start.saturating_sub(1);
        let mut line_reader =
            Self { source: open(split, options, offset)?, buffer, start: 0, end: 0, offset, end_offset: range.end };
        if range.start > 0 {
            line_reader.skip_line()?;
        }
        Ok(line_reader)
    }

    fn get_unread_bytes(&self) -> &[u8] {
        &self.buffer[self.start..self.end]
    }

    fn advance(&mut self, byte_count: usize) {
        self.start += byte_count;
        self.offset += byte_count as u64;
    }

    /// Reads more bytes into `buffer`. Returns `false` at the end of the file.
    fn fill_buffer(&mut self) -> io::Result<bool> {
        if self.start > 0 {
            self.buffer.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.end - self.start);
        }
        if self.end > MAX_LINE_BYTES {
            return Err(io::Error::other(format!(
                "the line at byte {} is longer than 1 GiB; check that this is a text file",
                self.offset
            )));
        }
        self.buffer.resize(self.buffer.len().max(self.end + READ_BUFFER_BYTES), 0);
        let read_bytes = self.source.read(&mut self.buffer[self.end..self.end + READ_BUFFER_BYTES])?;
        self.end += read_bytes;
        Ok(read_bytes > 0)
    }

    /// Advances past the next line terminator, or to `end_offset`.
    fn skip_line(&mut self) -> io::Result<()> {
        while self.offset < self.end_offset && self.fill_buffer()? {
            let Some(index) = memchr2(b'\n', b'\r', self.get_unread_bytes()) else {
                self.advance(self.get_unread_bytes().len());
                continue;
            };
            self.advance(index);
            if self.get_unread_bytes().len() == 1 {
                self.fill_buffer()?;
            }
            self.advance(skip_line_terminator(self.get_unread_bytes(), 0));
            break;
        }
        Ok(())
    }

    /// Returns the file offset and the bytes of the next chunk of lines.
    pub fn read_chunk(&mut self) -> io::Result<Option<(u64, &[u8])>> {
        if self.offset >= self.end_offset {
            return Ok(None);
        }
        let mut searched_bytes = 0;
        let mut length = loop {
            // A final CR may be the first half of a CRLF.
            let searchable_bytes = self.get_unread_bytes().strip_suffix(b"\r").unwrap_or(self.get_unread_bytes());
            if let Some(terminator_index) = memrchr2(b'\n', b'\r', &searchable_bytes[searched_bytes..]) {
                break searched_bytes + terminator_index + 1;
            }
            searched_bytes = searchable_bytes.len();
            if !self.fill_buffer()? {
                break self.get_unread_bytes().len();
            }
        };
        let (lines, last_split_index) =
            (&self.get_unread_bytes()[..length], (self.end_offset - self.offset - 1).min(length as u64) as usize);
        if let Some(index) = memchr2(b'\n', b'\r', &lines[last_split_index..]) {
            length = skip_line_terminator(lines, last_split_index + index);
        }
        let (offset, start) = (self.offset, self.start);
        self.advance(length);
        Ok((length > 0).then(|| (offset, &self.buffer[start..start + length])))
    }
}
