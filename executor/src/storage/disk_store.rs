//! The spill file. It is unlinked, so the kernel deletes it however the process exits.

use parking_lot::Mutex;
use rustix::fs::{Advice, FallocateFlags, fadvise, fallocate};
use std::io::{self, IoSlice};
use std::os::unix::fs::FileExt;
use std::{fs::File, num::NonZeroU64, ops::Range, path::PathBuf, sync::Arc};

/// Extents start at multiples of this, so that freeing one frees whole pages.
const ALIGNMENT: u64 = 4096;

pub(crate) struct DiskStore {
    pub directory: PathBuf,
    /// Whether dropping an extent deallocates its disk space. That is not worth the cost in a short-lived file.
    frees_extents: bool,
    /// The file, which is created on first use, and the offset of the next extent.
    open_file: Mutex<Option<(Arc<File>, u64)>>,
}

/// A byte range of the spill file.
pub(crate) struct Extent {
    file: Arc<File>,
    start: u64,
    bytes_to_free: u64,
}

impl DiskStore {
    /// Creates a store for blocks, which are added and removed throughout the executor's lifetime.
    pub fn for_blocks(directory: PathBuf) -> Self {
        Self { directory, frees_extents: true, open_file: Mutex::new(None) }
    }

    /// Creates a store with a separate file in the same directory, for the spills of one task.
    pub fn create_task_store(&self) -> Self {
        Self { directory: self.directory.clone(), frees_extents: false, open_file: Mutex::new(None) }
    }

    /// Writes `parts` contiguously to a new extent.
    pub fn write(&self, parts: &[&[u8]]) -> io::Result<Extent> {
        let write = || {
            let extent = self.allocate_extent(parts.iter().map(|part| part.len() as u64).sum())?;
            let mut slices =
                Vec::from_iter(parts.iter().filter(|part| !part.is_empty()).map(|part| IoSlice::new(part)));
            let (mut remaining, mut offset) = (&mut slices[..], extent.start);
            while !remaining.is_empty() {
                let written = rustix::io::retry_on_intr(|| rustix::io::pwritev(&extent.file, remaining, offset))?;
                IoSlice::advance_slices(&mut remaining, written);
                offset += written as u64;
            }
            io::Result::Ok(extent)
        };
        write().map_err(|error| io::Error::other(format!("cannot spill to {}: {error}", self.directory.display())))
    }

    pub fn get_written_bytes(&self) -> u64 {
        self.open_file.lock().as_ref().map_or(0, |(_, end)| *end)
    }

    fn allocate_extent(&self, length: u64) -> io::Result<Extent> {
        let mut open_file = self.open_file.lock();
        // If no extent refers to the file any more, replace it with a new one that starts at offset 0.
        open_file.take_if(|(file, _)| self.frees_extents && Arc::strong_count(file) == 1);
        let (file, end) = match &mut *open_file {
            Some(open_file) => open_file,
            None => open_file.insert((Arc::new(tempfile::tempfile_in(&self.directory)?), 0)),
        };
        let bytes_to_free = if self.frees_extents { length.next_multiple_of(ALIGNMENT) } else { 0 };
        let start = std::mem::replace(end, *end + length.max(bytes_to_free));
        Ok(Extent { file: file.clone(), start, bytes_to_free })
    }
}

impl Extent {
    /// Asks the kernel to read `range` ahead, so that disk I/O overlaps with the task's computation.
    pub fn prefetch(&self, range: Range<usize>) {
        if let Some(length) = NonZeroU64::new(range.len() as u64) {
            let _ = fadvise(&self.file, self.start + range.start as u64, Some(length), Advice::WillNeed);
        }
    }

    pub fn read(&self, range: Range<usize>) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; range.len()];
        self.file.read_exact_at(&mut bytes, self.start + range.start as u64)?;
        Ok(bytes)
    }
}

impl Drop for Extent {
    fn drop(&mut self) {
        if self.bytes_to_free > 0 {
            // If the file system does not support holes, the space is freed when the file is closed.
            let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            let _ = fallocate(&self.file, hole, self.start, self.bytes_to_free);
        }
    }
}
