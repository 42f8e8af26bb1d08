//! Adapts an input file to Parquet's `ChunkReader`. Each column chunk of a row group is read as one stream, which
//! avoids a separate request for each page.
//!
//! The library's `ParquetObjectReader` is not used. It is deprecated, it does not detect that an object has changed, and
//! like the library's other async readers it loads all column chunks of a row group before it decodes any.

use crate::file_systems::FILE_SYSTEMS;
use bytes::Bytes;
use firesteel_storage::InputFile;
use parking_lot::Mutex;
use parquet::file::reader::{ChunkReader, Length};
use std::io::{self, BufReader, Read};
use std::{ops::Range, sync::Arc};

pub(super) struct ColumnChunkReader {
    file: InputFile,
    columns: Vec<(Range<u64>, Cursor)>,
}

/// An open stream, and its current file offset.
type Stream = (BufReader<Box<dyn Read + Send>>, u64);

#[derive(Clone, Default)]
pub(super) struct Cursor(Arc<Mutex<Option<Stream>>>);

impl ColumnChunkReader {
    /// `columns` has the start offset and the length of each column chunk that will be read.
    pub fn for_columns(file: &InputFile, columns: impl IntoIterator<Item = (u64, u64)>) -> Self {
        let column = |(start, length): (u64, u64)| (start..start.saturating_add(length), Cursor::default());
        Self { file: file.clone(), columns: columns.into_iter().map(column).collect() }
    }

    fn get_cursor(&self, requested_range: Range<u64>) -> io::Result<Cursor> {
        let column = self.columns.iter().find(|(bytes, _)| bytes.contains(&requested_range.start));
        let (end, cursor) =
            column.map_or((requested_range.end, Cursor::default()), |(bytes, cursor)| (bytes.end, cursor.clone()));
        let mut stream = cursor.0.lock();
        if stream.as_ref().is_none_or(|(_, offset)| *offset != requested_range.start) {
            *stream = Some((
                BufReader::new(FILE_SYSTEMS.open_range(&self.file, requested_range.start..end)?),
                requested_range.start,
            ));
        }
        Ok(cursor.clone())
    }
}

impl Read for Cursor {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let mut stream = self.0.lock();
        let (stream, offset) = stream.as_mut().expect("a cursor should be opened before it is returned");
        stream.read(bytes).inspect(|read_bytes| *offset += *read_bytes as u64)
    }
}

impl Length for ColumnChunkReader {
    fn len(&self) -> u64 {
        self.file.length()
    }
}

impl ChunkReader for ColumnChunkReader {
    type T = Cursor;

    fn get_read(&self, start: u64) -> parquet::errors::Result<Cursor> {
        Ok(self.get_cursor(start..start + 1)?)
    }

    fn get_bytes(&self, start: u64, length: usize) -> parquet::errors::Result<Bytes> {
        // `length` may be corrupt, so the allocation is limited by the file size.
        let mut bytes = vec![0; length.min(self.file.length() as usize + 1)];
        self.get_cursor(start..start.saturating_add(length as u64))?.read_exact(&mut bytes)?;
        Ok(bytes.into())
    }
}
