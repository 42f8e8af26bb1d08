//! The data of a block, as records or as encoded bytes. Both forms yield the same indexed chunks, so a block can be
//! spilled while a task reads it.

use super::CachedBlock;
use super::disk_store::DiskStore;
use super::segment::{Chunk, Segment};
use std::{io, sync::Arc};

/// The approximate size of the unit in which a cached partition is encoded, read or sent.
pub const CHUNK_BYTES: usize = 1 << 20;

#[derive(Clone)]
pub(crate) enum BlockData {
    /// Deserialized records, and their estimated size in bytes.
    Records(Arc<dyn CachedBlock>, u64),
    Encoded(Arc<[Segment]>),
}

impl BlockData {
    /// Returns the total size in memory and on disk.
    pub fn get_total_bytes(&self) -> u64 {
        match self {
            Self::Records(_, bytes) => *bytes,
            Self::Encoded(segments) => segments.iter().map(Segment::len).sum(),
        }
    }

    pub fn get_resident_bytes(&self) -> u64 {
        match self {
            Self::Records(_, bytes) => *bytes,
            Self::Encoded(segments) => segments.iter().map(Segment::get_resident_bytes).sum(),
        }
    }

    pub fn count_chunks(&self) -> usize {
        match self {
            Self::Records(records, bytes) => (*bytes as usize).div_ceil(CHUNK_BYTES).min(records.count_records()),
            Self::Encoded(segments) => segments.len(),
        }
    }

    /// Starts reading the chunk at `chunk_index` ahead of its use. Returns its approximate length.
    pub fn prefetch_chunk(&self, chunk_index: usize, bucket: usize) -> usize {
        match self {
            Self::Records(..) => CHUNK_BYTES,
            Self::Encoded(segments) => segments[chunk_index].prefetch_chunk(bucket),
        }
    }

    /// Reads the chunk at `chunk_index`. `bucket` selects a reduce partition of a map output, and is 0 for other
    /// blocks.
    pub fn read_chunk(&self, chunk_index: usize, bucket: usize) -> io::Result<Chunk> {
        match self {
            Self::Records(records, _) => {
                let get_first_record_index = |chunk_index: usize| {
                    (records.count_records() as u128 * chunk_index as u128 / self.count_chunks() as u128) as usize
                };
                Ok(Chunk::new(
                    records
                        .encode(get_first_record_index(chunk_index)..get_first_record_index(chunk_index + 1))
                        .map_err(io::Error::other)?
                        .into(),
                ))
            }
            Self::Encoded(segments) => segments[chunk_index].read_chunk(bucket),
        }
    }

    pub fn spill_to(&self, disk: &DiskStore) -> io::Result<Self> {
        let spilled_segments = (0..self.count_chunks()).map(|chunk_index| match self {
            Self::Records(..) => Segment::new(&[&self.read_chunk(chunk_index, 0)?.bytes], Some(disk)),
            Self::Encoded(segments) => segments[chunk_index].spill_to(disk),
        });
        Ok(Self::Encoded(spilled_segments.collect::<io::Result<_>>()?))
    }
}
