//! JSON Lines: one value on each line.

use super::output::OutputFormat;
use super::records::{handle_bad_record, truncate_text};
use super::splits::create_layout;
use super::text_reader::TextReader;
use super::{SaveOptions, TextOptions};
use crate::batch::Emitter;
use crate::lineage::CallSite;
use crate::lines::for_each_line;
use crate::{Accumulator, Context, Data, Rdd, Result};
use firesteel_storage::FileSplit;
use serde::{Deserialize, Serialize};
use std::{io::Write, path::Path};

/// Options for [`Context::json_lines_file_with`].
///
/// ```
/// # let sc = firesteel::Context::local(2);
/// # let scratch = tempfile::tempdir()?;
/// # let path = scratch.path().join("data");
/// std::fs::write(&path, "1\noops\n2\n")?;
/// let options = firesteel::JsonOptions { skip_bad_records: Some(sc.accumulator()), ..Default::default() };
/// assert_eq!(sc.json_lines_file_with::<u8>(&path, options).collect()?, [1, 2]);
/// # Ok::<(), firesteel::Error>(())
/// ```
#[derive(Serialize, Deserialize, Clone, Default, Debug)]
pub struct JsonOptions {
    /// The encoding, and the partition count.
    pub text: TextOptions,
    /// If set, lines that cannot be deserialized are skipped and counted in this accumulator, instead of failing the
    /// job.
    pub skip_bad_records: Option<Accumulator<u64>>,
}

impl Context {
    /// Returns an RDD with a record for each non-blank line of JSON. Paths, compression and encodings are handled as in
    /// [`text_file`](Self::text_file). An invalid line fails the job with an error that names its file, line and field.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// # let scratch = tempfile::tempdir()?;
    /// # let path = scratch.path().join("input");
    /// #[derive(Clone, serde::Serialize, serde::Deserialize)]
    /// struct Event {
    ///     tags: Vec<String>,
    /// }
    ///
    /// std::fs::write(&path, r#"{"id": 1, "tags": ["a", "b"]}"#)?;
    /// assert_eq!(sc.json_lines_file::<Event>(&path).flat_map(|event| event.tags.clone()).collect()?, ["a", "b"]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn json_lines_file<T: Data>(&self, path: impl AsRef<Path>) -> Rdd<T> {
        self.json_lines_file_with(path, JsonOptions::default())
    }

    /// Like [`json_lines_file`](Self::json_lines_file), with `options` for the encoding and for skipping invalid lines.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// # let scratch = tempfile::tempdir()?;
    /// # let path = scratch.path().join("input");
    /// std::fs::write(&path, "1\ntwo\n3\n")?;
    /// let skipped = sc.accumulator();
    /// let options = firesteel::JsonOptions { skip_bad_records: Some(skipped.clone()), ..Default::default() };
    /// assert_eq!((sc.json_lines_file_with::<u8>(&path, options).collect()?, skipped.value()), (vec![1, 3], 1));
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn json_lines_file_with<T: Data>(&self, path: impl AsRef<Path>, options: JsonOptions) -> Rdd<T> {
        let (call_site, input, text) =
            (CallSite::capture_caller("json_lines_file"), path.as_ref().to_owned(), options.text.clone());
        let default_partitions = self.default_parallelism();
        let compute_layout = move || create_layout(call_site, text.plan_splits(call_site, &input, default_partitions)?);
        Rdd::create_source(self, call_site, compute_layout, options, |options, partition, sink| {
            let (skipped, mut buffer) = (options.skip_bad_records.as_ref(), Vec::new());
            Emitter::run_with_emitter(sink, |emitter| {
                for split in partition.decode_split::<Vec<FileSplit>>()? {
                    let (mut text, mut offset) = (TextReader::open(&split, &options.text, &mut buffer)?, 0);
                    while let Some(lines) = text.read_chunk()? {
                        partition.task.check_preemption()?;
                        for_each_line(lines, |start, line| {
                            match serde_json::from_str(line) {
                                Ok(record) => emitter.push(record),
                                Err(_) if line.trim().is_empty() => {}
                                Err(error) => {
                                    handle_bad_record((&split, &options.text, offset + start), skipped, || {
                                        format_json_error::<T>(line, &error)
                                    })?
                                }
                            }
                            emitter.take_interrupt()
                        })?;
                        emitter.flush_records()?;
                        offset += lines.len();
                    }
                }
                Ok(())
            })
        })
    }
}

/// Formats `error` with its column and field. To find the field, `line` is parsed again with path tracking.
fn format_json_error<T: Data>(line: &str, error: &serde_json::Error) -> String {
    let path_error = serde_path_to_error::deserialize::<_, T>(&mut serde_json::Deserializer::from_str(line)).err();
    let field = path_error
        .filter(|tracked_error| error.is_data() && tracked_error.path().iter().len() > 0)
        .map(|tracked_error| format!(", field `{}`", tracked_error.path()));
    let message = error.to_string();
    let message = message.rsplit_once(" at line ").map_or(&*message, |(cause, _)| cause);
    let is_document = error.is_eof() || line.trim_start().starts_with("[{");
    let hint = if is_document {
        " (each line must hold one complete record; convert an array with `jq -c '.[]'`)"
    } else {
        ""
    };
    format!(", column {}{}: {}{hint}", error.column(), field.unwrap_or_default(), truncate_text(message))
}

impl<T: Data> Rdd<T> {
    /// Writes each record as a line of JSON, and returns the record count. `directory` is handled as in
    /// [`save_as_text_file`](Self::save_as_text_file). JSON has no NaN or infinity, so these are written as `null`.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// # let scratch = tempfile::tempdir()?;
    /// # let directory = scratch.path().join("saved");
    /// sc.parallelize([(1, Some(true))]).save_as_json_lines_file(&directory)?;
    /// assert_eq!(std::fs::read_to_string(directory.join("part-00000.jsonl"))?, "[1,true]\n");
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn save_as_json_lines_file(&self, directory: impl AsRef<Path>) -> Result<usize> {
        self.save_as_json_lines_file_with(directory, SaveOptions::default())
    }

    /// Like [`save_as_json_lines_file`](Self::save_as_json_lines_file), with `options` for compression and overwriting.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// # let scratch = tempfile::tempdir()?;
    /// # let directory = scratch.path().join("saved");
    /// let options = firesteel::SaveOptions { compression: Some(firesteel::Compression::Gzip), ..Default::default() };
    /// sc.parallelize([0.1, 0.2]).save_as_json_lines_file_with(&directory, options)?;
    /// assert_eq!(sc.json_lines_file::<f64>(&directory).collect()?, [0.1, 0.2]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn save_as_json_lines_file_with(&self, directory: impl AsRef<Path>, options: SaveOptions) -> Result<usize> {
        let call_site = CallSite::capture_caller("save_as_json_lines_file");
        self.save_parts(
            call_site,
            directory.as_ref(),
            options,
            OutputFormat::with_extension(".jsonl"),
            (),
            |(), partition, writer| {
                writer.write_records(partition, |record: &T, writer| {
                    serde_json::to_writer(&mut *writer, record)?;
                    writer.write_all(b"\n")
                })
            },
        )
    }
}
