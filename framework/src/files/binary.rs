//! Reads files as raw bytes. Files are never decompressed, regardless of their extension.

use super::splits::{FileSplitExt, create_layout, plan_splits};
use crate::batch::{Emitter, ReusingEmitter};
use crate::file_systems::{FILE_SYSTEMS, list_input_files};
use crate::lineage::CallSite;
use crate::lines::MAX_LINE_BYTES;
use crate::{Context, Error, Rdd};
use firesteel_storage::FileSplit;
use std::io::{self, BufReader, Read};
use std::path::Path;

impl Context {
    /// Returns an RDD of each file's absolute path and contents. `path` is interpreted as in
    /// [`text_file`](Self::text_file). Each file is limited to 1 GiB.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// # let scratch = tempfile::tempdir()?;
    /// # let path = scratch.path().join("input");
    /// std::fs::write(&path, [0, 255])?;
    /// assert_eq!(sc.binary_files(&path).values().collect()?, [[0, 255]]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn binary_files(&self, path: impl AsRef<Path>) -> Rdd<(String, Vec<u8>)> {
        let (call_site, input) = (CallSite::capture_caller("binary_files"), path.as_ref().to_owned());
        let min_partitions = self.default_parallelism();
        let compute_layout = move || {
            let files = list_input_files(&input)?;
            if let Some(file) = files.iter().find(|file| file.length() > MAX_LINE_BYTES as u64) {
                return Err(Error::path(
                    file.path(),
                    "the file exceeds the record size limit of 1 GiB; use binary_records",
                ));
            }
            create_layout(call_site, plan_splits(files, min_partitions, &|_| Ok(false))?)
        };
        Rdd::create_source(self, call_site, compute_layout, (), |(), partition, sink| {
            Emitter::run_with_emitter(sink, |emitter| {
                partition.decode_split::<Vec<FileSplit>>()?.iter().try_for_each(|split| {
                    let mut bytes = Vec::with_capacity(split.file.length() as usize);
                    FILE_SYSTEMS
                        .open_range(&split.file, 0..split.file.length())
                        .and_then(|mut file| file.read_to_end(&mut bytes))
                        .map_err(|error| split.create_task_error(error))?;
                    split.set_input_position();
                    emitter.push((split.file.format_name(), bytes));
                    emitter.flush_records()
                })
            })
        })
    }

    /// Returns an RDD of the files' contents, split into records of `length` bytes. The job fails if a file's size is
    /// not a multiple of `length`.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// # let scratch = tempfile::tempdir()?;
    /// # let path = scratch.path().join("input");
    /// std::fs::write(&path, [1, 2, 3, 4])?;
    /// assert_eq!(sc.binary_records(&path, 2).collect()?, [[1, 2], [3, 4]]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn binary_records(&self, path: impl AsRef<Path>, length: usize) -> Rdd<Vec<u8>> {
        let (call_site, input) = (CallSite::capture_caller("binary_records"), path.as_ref().to_owned());
        if !(1..=MAX_LINE_BYTES).contains(&length) {
            return Rdd::create_failing_rdd(
                self,
                call_site,
                format!("the record length is {length} bytes, but must be from 1 byte to 1 GiB"),
            );
        }
        let min_partitions = self.default_parallelism();
        let compute_layout = move || {
            let files = list_input_files(&input)?;
            if let Some(file) = files.iter().find(|file| file.length() % length as u64 > 0) {
                let message =
                    format!("the file size of {} bytes is not a multiple of the record length {length}", file.length());
                return Err(Error::path(file.path(), message));
            }
            create_layout(
                call_site,
                plan_splits(files, min_partitions, &|file| Ok(file.detect_compression().is_none()))?,
            )
        };
        Rdd::create_source(self, call_site, compute_layout, length, |&length, partition, sink| {
            let (mut emitter, mut record) = (ReusingEmitter::new(sink), vec![0; length]);
            for split in partition.decode_split::<Vec<FileSplit>>()? {
                let to_task_error = |error: io::Error| split.create_task_error(error);
                let byte_range = split.range.clone().unwrap_or(0..split.file.length());
                let record_indices = byte_range.start.div_ceil(length as u64)..byte_range.end.div_ceil(length as u64);
                let file = FILE_SYSTEMS
                    .open_range(&split.file, record_indices.start * length as u64..record_indices.end * length as u64);
                let mut file = BufReader::with_capacity(1 << 17, file.map_err(to_task_error)?);
                split.set_input_position();
                for _ in record_indices {
                    file.read_exact(&mut record).map_err(to_task_error)?;
                    emitter.push(
                        |reused_record: &mut Vec<u8>| reused_record.copy_from_slice(&record),
                        || record.clone(),
                    )?;
                }
                emitter.flush()?;
            }
            Ok(())
        })
    }
}
