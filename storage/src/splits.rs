//! Divides a list of files into partitions of about equal size. Large files are split, and small files are grouped.

use crate::error::{Error, Result};
use crate::input_file::InputFile;
use serde::{Deserialize, Serialize};
use std::{collections::BTreeMap, io, ops::Range, thread};

const TARGET_PARTITION_BYTES: u64 = 16 << 20;
/// Remote files are probed concurrently, because reading the first bytes of each takes a round trip.
const MAX_CONCURRENT_PROBES: usize = 32;

/// An entire file, or those of its records that start within a byte range.
#[derive(Serialize, Deserialize, Clone, Debug)]
pub struct FileSplit {
    /// The file.
    pub file: InputFile,
    /// `None` for an entire file.
    pub range: Option<Range<u64>>,
}

impl FileSplit {
    /// Returns the path and the byte range, for an error message.
    pub fn describe(&self) -> String {
        match &self.range {
            Some(Range { start, end }) => format!("bytes {start} to {end} of {}", self.file.format_name()),
            None => self.file.format_name(),
        }
    }
}

/// The division of an input into partitions.
pub struct SplitPlan {
    /// The splits of each partition, in file order. No partition is empty.
    pub partitions: Vec<Vec<FileSplit>>,
    /// The estimated size of the input after decompression.
    pub estimated_bytes: u64,
}

/// A file and its position in the concatenation of all files.
struct PositionedFile {
    file: InputFile,
    byte_range: Range<u64>,
    /// The index of the partition in which the file starts.
    first_partition: u64,
}

impl SplitPlan {
    /// Divides `files` into at least `min_partitions` partitions, as far as `may_split` allows. `may_split` is called
    /// only for the files that cross a partition boundary, and may read them.
    pub fn from_files(
        files: Vec<InputFile>,
        min_partitions: usize,
        may_split: &(dyn Fn(&InputFile) -> io::Result<bool> + Sync),
    ) -> Result<Self> {
        let total_bytes: u64 = files.iter().map(InputFile::estimate_uncompressed_size).sum();
        let partition_count =
            total_bytes.div_ceil(TARGET_PARTITION_BYTES).max(min_partitions as u64).min(total_bytes).max(1);
        // The offset at which partition `index` starts in the concatenation of all files.
        let get_partition_start =
            |index: u64| (u128::from(total_bytes) * u128::from(index) / u128::from(partition_count)) as u64;
        let thread_count = if files.iter().any(InputFile::is_remote) { MAX_CONCURRENT_PROBES } else { 1 };

        let mut positioned_files = Vec::with_capacity(files.len());
        let mut first_partition = 0;
        let mut start = 0;
        for file in files {
            while first_partition + 1 < partition_count && get_partition_start(first_partition + 1) <= start {
                first_partition += 1;
            }
            let end = start + file.estimate_uncompressed_size();
            positioned_files.push(PositionedFile { file, byte_range: start..end, first_partition });
            start = end;
        }
        let is_split = |PositionedFile { file, byte_range, first_partition }: &PositionedFile| {
            Ok(byte_range.end > get_partition_start(first_partition + 1)
                && may_split(file).map_err(|error| Error::from_io_error(file.path(), error))?)
        };
        let split_flags = evaluate_in_parallel(&positioned_files, thread_count, is_split)?;

        let mut partitions = BTreeMap::<u64, Vec<FileSplit>>::new();
        for (positioned_file, is_split) in positioned_files.into_iter().zip(split_flags) {
            let PositionedFile { file, byte_range: Range { start, end }, first_partition } = positioned_file;
            if is_split {
                for index in (first_partition..partition_count).take_while(|index| get_partition_start(*index) < end) {
                    let range =
                        get_partition_start(index).max(start) - start..get_partition_start(index + 1).min(end) - start;
                    partitions.entry(index).or_default().push(FileSplit { file: file.clone(), range: Some(range) });
                }
            } else {
                partitions.entry(first_partition).or_default().push(FileSplit { file, range: None });
            }
        }
        Ok(Self { partitions: partitions.into_values().collect(), estimated_bytes: total_bytes })
    }
}

fn evaluate_in_parallel<T: Sync>(
    items: &[T],
    thread_count: usize,
    predicate: impl Fn(&T) -> Result<bool> + Sync,
) -> Result<Vec<bool>> {
    let evaluate_chunk = |chunk: &[T]| chunk.iter().map(&predicate).collect::<Result<Vec<_>>>();
    if thread_count == 1 {
        return evaluate_chunk(items);
    }
    thread::scope(|scope| {
        let handles = Vec::from_iter(
            items.chunks(items.len().div_ceil(thread_count)).map(|chunk| scope.spawn(|| evaluate_chunk(chunk))),
        );
        let results = handles.into_iter().map(|chunk| chunk.join().expect("the predicate should not panic"));
        Ok(results.collect::<Result<Vec<_>>>()?.concat())
    })
}
