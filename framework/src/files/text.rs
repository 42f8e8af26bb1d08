//! Text files, read as lines or as one record per file.

use super::TextOptions;
use super::output::{OutputFormat, SaveOptions};
use super::splits::{FileSplitExt, create_layout, plan_splits};
use super::text_reader::TextReader;
use crate::batch::{Emitter, ReusingEmitter};
use crate::file_systems::list_input_files;
use crate::lineage::CallSite;
use crate::lines::{MAX_LINE_BYTES, push_lines};
use crate::specialization::downcast_str;
use crate::{Context, Data, Rdd, Result};
use firesteel_storage::FileSplit;
use std::fmt::Display;
use std::io::Write;
use std::path::Path;

impl Context {
    /// Returns an RDD of the lines of text files, in order and without their terminators (LF, CRLF or CR).
    ///
    /// `path` is a file, a directory, a glob such as `logs/*.gz`, or a comma-separated list of those. Directories and
    /// globs skip names that start with `_` or `.`. Files ending in `.gz`, `.bz2` or `.zst` are decompressed. The text
    /// must be UTF-8, or UTF-16 with a byte order mark. Invalid bytes fail the job.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// # let directory = tempfile::tempdir()?;
    /// # let path = directory.path().join("notes.txt");
    /// std::fs::write(&path, "flint\r\nsteel")?;
    /// assert_eq!(sc.text_file(&path).collect()?, ["flint", "steel"]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn text_file(&self, path: impl AsRef<Path>) -> Rdd<String> {
        self.text_file_with(path, TextOptions::default())
    }

    /// Like [`text_file`](Self::text_file), with `options` for the encoding and the partition count.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// # let directory = tempfile::tempdir()?;
    /// # let path = directory.path().join("menu.txt");
    /// std::fs::write(&path, b"caf\xe9")?;
    /// let latin1 = firesteel::TextOptions { encoding: Some("latin1".into()), ..Default::default() };
    /// assert_eq!(sc.text_file_with(&path, latin1).collect()?, ["café"]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn text_file_with(&self, path: impl AsRef<Path>, options: TextOptions) -> Rdd<String> {
        let (call_site, input, state) =
            (CallSite::capture_caller("text_file"), path.as_ref().to_owned(), options.clone());
        let default_partitions = self.default_parallelism();
        let compute_layout =
            move || create_layout(call_site, options.plan_splits(call_site, &input, default_partitions)?);
        Rdd::create_source(self, call_site, compute_layout, state, |options, partition, sink| {
            let (mut emitter, mut buffer) = (ReusingEmitter::new(sink), Vec::new());
            for split in partition.decode_split::<Vec<FileSplit>>()? {
                let mut text = TextReader::open(&split, options, &mut buffer)?;
                while let Some(lines) = text.read_chunk()? {
                    push_lines(lines, &mut emitter)?;
                }
            }
            Ok(())
        })
    }

    /// Returns an RDD of each file's absolute path and entire text, including line terminators and the byte order mark.
    /// Paths, compression and encodings are handled as in [`text_file`](Self::text_file). Each file is limited to 1
    /// GiB.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// # let scratch = tempfile::tempdir()?;
    /// # let path = scratch.path().join("input");
    /// std::fs::write(&path, "flint\r\nsteel")?;
    /// assert_eq!(sc.whole_text_files(&path).values().collect()?, ["flint\r\nsteel"]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn whole_text_files(&self, path: impl AsRef<Path>) -> Rdd<(String, String)> {
        self.whole_text_files_with(path, TextOptions::default())
    }

    /// Like [`whole_text_files`](Self::whole_text_files), with `options` for the encoding and the partition count.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// # let scratch = tempfile::tempdir()?;
    /// # let path = scratch.path().join("input");
    /// std::fs::write(&path, b"caf\xe9")?;
    /// let lossy = firesteel::TextOptions { lossy: true, ..Default::default() };
    /// assert_eq!(sc.whole_text_files_with(&path, lossy).values().collect()?, ["caf\u{fffd}"]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn whole_text_files_with(&self, path: impl AsRef<Path>, options: TextOptions) -> Rdd<(String, String)> {
        let (call_site, input, state) =
            (CallSite::capture_caller("whole_text_files"), path.as_ref().to_owned(), options.clone());
        let default_partitions = self.default_parallelism();
        let compute_layout = move || {
            let files = list_input_files(&input)?;
            let (min_partitions, _) = options.validate_options(call_site, default_partitions)?;
            create_layout(call_site, plan_splits(files, min_partitions, &|_| Ok(false))?)
        };
        Rdd::create_source(self, call_site, compute_layout, state, |options, partition, sink| {
            let mut buffer = Vec::new();
            Emitter::run_with_emitter(sink, |emitter| {
                partition.decode_split::<Vec<FileSplit>>()?.iter().try_for_each(|split| {
                    let (mut text, mut contents) =
                        (TextReader::open(split, options, &mut buffer)?.with_bom(), String::new());
                    while let Some(lines) = text.read_chunk()? {
                        contents += lines;
                        if contents.len() > MAX_LINE_BYTES {
                            return Err(split
                                .create_task_error("the file exceeds the record size limit of 1 GiB; use text_file"));
                        }
                    }
                    split.set_input_position();
                    emitter.push((split.file.format_name(), contents));
                    emitter.flush_records()
                })
            })
        })
    }
}

impl<T: Data + Display> Rdd<T> {
    /// Writes each record as a line, and returns the record count.
    ///
    /// `directory` must not exist. It is created atomically, and contains a part file for each partition, starting with
    /// `part-00000`, and an empty `_SUCCESS`.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// # let scratch = tempfile::tempdir()?;
    /// # let directory = scratch.path().join("numbers");
    /// assert_eq!(sc.parallelize(1..=3).save_as_text_file(&directory)?, 3);
    /// assert_eq!(sc.text_file(&directory).collect()?, ["1", "2", "3"]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn save_as_text_file(&self, directory: impl AsRef<Path>) -> Result<usize> {
        self.save_as_text_file_with(directory, SaveOptions::default())
    }

    /// Like [`save_as_text_file`](Self::save_as_text_file), with `options` for compression and overwriting.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// # let scratch = tempfile::tempdir()?;
    /// # let directory = scratch.path().join("numbers");
    /// sc.parallelize(1..=3).save_as_text_file(&directory)?;
    /// let options = firesteel::SaveOptions { overwrite: true, compression: Some(firesteel::Compression::Gzip) };
    /// sc.parallelize([9]).save_as_text_file_with(&directory, options)?;
    /// assert!(directory.join("part-00000.gz").exists());
    /// assert_eq!(sc.text_file(&directory).collect()?, ["9"]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn save_as_text_file_with(&self, directory: impl AsRef<Path>, options: SaveOptions) -> Result<usize> {
        let call_site = CallSite::capture_caller("save_as_text_file");
        self.save_parts(
            call_site,
            directory.as_ref(),
            options,
            OutputFormat::with_extension(""),
            (),
            |(), partition, writer| {
                writer.write_records(partition, |record: &T, writer| match downcast_str(record) {
                    Some(text) => writer.write_all(text.as_bytes()).and_then(|()| writer.write_all(b"\n")),
                    None => writeln!(writer, "{record}"),
                })
            },
        )
    }
}
