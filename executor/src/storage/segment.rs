//! Encoded records in memory or on disk. Data that is read from disk is verified against its checksum.

use super::disk_store::{DiskStore, Extent};
use bytes::Bytes;
use std::{io, ops::Range, sync::Arc};

/// Concatenated record streams: one for each reduce partition in a map output, and a single one in other blocks.
#[derive(Clone)]
pub(crate) struct Segment {
    body: Body,
    index: Arc<[IndexEntry]>,
}

#[derive(Clone)]
enum Body {
    Memory(Bytes),
    Disk(Arc<Extent>),
}

#[derive(Clone, Copy)]
struct IndexEntry {
    end: u32,
    checksum: u32,
}

/// One complete record stream, with its checksum.
#[derive(Default)]
pub(crate) struct Chunk {
    pub bytes: Bytes,
    pub checksum: u32,
}

impl Chunk {
    pub fn new(bytes: Bytes) -> Self {
        Self { checksum: checksum(&bytes), bytes }
    }

    pub fn verify_checksum(self) -> io::Result<Self> {
        let expected = self.checksum;
        let actual = checksum(&self.bytes);
        if actual == expected {
            Ok(self)
        } else {
            Err(io::Error::other(format!("checksum mismatch: expected {expected:#x}, found {actual:#x}")))
        }
    }
}

fn checksum(bytes: &[u8]) -> u32 {
    if bytes.is_empty() { 0 } else { xxhash_rust::xxh3::xxh3_64(bytes) as u32 }
}

impl Segment {
    /// Copies `streams` to `disk`, or to memory if `disk` is `None`.
    pub fn new(streams: &[&[u8]], disk: Option<&DiskStore>) -> io::Result<Self> {
        let length: usize = streams.iter().map(|stream| stream.len()).sum();
        u32::try_from(length).map_err(|_| io::Error::other("a record is larger than 4 GiB"))?;
        let mut end = 0;
        let create_index_entry = |stream: &&[u8]| {
            end += stream.len() as u32;
            IndexEntry { end, checksum: checksum(stream) }
        };
        let index = streams.iter().map(create_index_entry).collect();
        let body = match disk {
            Some(disk) => Body::Disk(Arc::new(disk.write(streams)?)),
            None => Body::Memory(streams.concat().into()),
        };
        Ok(Self { body, index })
    }

    pub fn len(&self) -> u64 {
        self.index.last().map_or(0, |entry| entry.end.into())
    }

    pub fn get_resident_bytes(&self) -> u64 {
        if let Body::Memory(_) = self.body { self.len() } else { 0 }
    }

    pub fn spill_to(&self, disk: &DiskStore) -> io::Result<Self> {
        let Body::Memory(bytes) = &self.body else { return Ok(self.clone()) };
        Ok(Self { body: Body::Disk(Arc::new(disk.write(&[bytes])?)), index: self.index.clone() })
    }

    pub fn get_stream_range(&self, stream_index: usize) -> Range<usize> {
        stream_index.checked_sub(1).map_or(0, |previous_index| self.index[previous_index].end as usize)
            ..self.index[stream_index].end as usize
    }

    /// Starts reading the stream at `stream_index` ahead of its use. Returns its length.
    pub fn prefetch_chunk(&self, stream_index: usize) -> usize {
        if let Body::Disk(extent) = &self.body {
            extent.prefetch(self.get_stream_range(stream_index));
        }
        self.get_stream_range(stream_index).len()
    }

    pub fn read_chunk(&self, stream_index: usize) -> io::Result<Chunk> {
        let (range, checksum) = (self.get_stream_range(stream_index), self.index[stream_index].checksum);
        match &self.body {
            Body::Memory(bytes) => Ok(Chunk { bytes: bytes.slice(range), checksum }),
            Body::Disk(extent) => Chunk { bytes: extent.read(range)?.into(), checksum }.verify_checksum(),
        }
    }

    /// Extends the running checksum `seed` with this segment's records and their assignment to streams.
    pub fn extend_checksum(&self, seed: u64) -> u64 {
        let index =
            Vec::from_iter(self.index.iter().map(|entry| [entry.end.to_le_bytes(), entry.checksum.to_le_bytes()]));
        xxhash_rust::xxh3::xxh3_64_with_seed(index.as_flattened().as_flattened(), seed)
    }
}
