//! Parquet input and output, through Arrow. A row group belongs to the split that contains its estimated midpoint.

use super::SaveOptions;
use super::output::{OutputFormat, PartFileWriter, create_write_error};
use super::parquet_ranges::ColumnChunkReader;
use super::records::{match_columns, truncate_text};
use super::splits::{FileSplitExt, create_layout, plan_splits};
use super::type_signature::{self, TypeShape};
use crate::batch::{Emitter, Interrupt, OperatorResult};
use crate::file_systems::list_input_files;
use crate::lineage::CallSite;
use crate::pipeline::PartitionContext;
use crate::{Accumulator, Context, Data, Rdd, Result};
use arrow_schema::{DataType, FieldRef, Schema};
use firesteel_executor::size_estimator;
use firesteel_storage::{Compression, FileSplit, InputFile};
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReaderBuilder};
use parquet::arrow::{ArrowWriter, ProjectionMask};
use parquet::basic::Compression as Codec;
use parquet::errors::ParquetError;
use parquet::file::properties::WriterProperties;
use serde::{Deserialize, Serialize};
use serde_arrow::schema::{SchemaLike, TracingOptions};
use std::sync::{Arc, LazyLock};
use std::{fmt::Display, io, path::Path};

/// A writer holds one row group in memory, and a row group is the smallest unit that a task reads.
const ROW_GROUP_BYTES: usize = 16 << 20;

/// Options for [`Context::parquet_file_with`].
///
/// ```
/// # let sc = firesteel::Context::local(2);
/// # let scratch = tempfile::tempdir()?;
/// # let path = scratch.path().join("data");
/// #[derive(Clone, serde::Serialize, serde::Deserialize)]
/// struct Row<T> {
///     size: T,
/// }
///
/// sc.parallelize([Row { size: 1 }, Row { size: 300 }]).save_as_parquet_file(&path)?;
/// let options = firesteel::ParquetOptions { skip_bad_records: Some(sc.accumulator()) };
/// assert_eq!(sc.parquet_file_with::<Row<u8>>(&path, options).count()?, 1);
/// # Ok::<(), firesteel::Error>(())
/// ```
#[derive(Serialize, Deserialize, Clone, Default, Debug)]
pub struct ParquetOptions {
    /// If set, rows that cannot be deserialized are skipped and counted in this accumulator, instead of failing the
    /// job.
    pub skip_bad_records: Option<Accumulator<u64>>,
}

impl Context {
    /// Returns an RDD with a record for each row of Parquet files. `path` is interpreted as in
    /// [`text_file`](Self::text_file).
    ///
    /// A struct reads only the columns that it names, in any order and letter case. A date or a timestamp reads as a
    /// `String` or an integer, and a decimal as a `String`. This needs the cargo feature `parquet`.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// # let scratch = tempfile::tempdir()?;
    /// # let directory = scratch.path().join("saved");
    /// #[derive(Clone, serde::Serialize, serde::Deserialize)]
    /// struct Item {
    ///     tags: Vec<String>,
    /// }
    ///
    /// sc.parallelize([Item { tags: vec!["grey".into()] }]).save_as_parquet_file(&directory)?;
    /// assert_eq!(sc.parquet_file::<Item>(&directory).collect()?[0].tags, ["grey"]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn parquet_file<T: Data>(&self, path: impl AsRef<Path>) -> Rdd<T> {
        self.parquet_file_with(path, ParquetOptions::default())
    }

    /// Like [`parquet_file`](Self::parquet_file), with `options` for skipping invalid rows.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// # let scratch = tempfile::tempdir()?;
    /// # let directory = scratch.path().join("saved");
    /// sc.parallelize([(1, 2), (3, 400)]).save_as_parquet_file(&directory)?;
    /// let skipped = sc.accumulator();
    /// let options = firesteel::ParquetOptions { skip_bad_records: Some(skipped.clone()) };
    /// assert_eq!(sc.parquet_file_with::<(u8, u8)>(&directory, options).collect()?, [(1, 2)]);
    /// assert_eq!(skipped.value(), 1);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn parquet_file_with<T: Data>(&self, path: impl AsRef<Path>, options: ParquetOptions) -> Rdd<T> {
        let (call_site, input) = (CallSite::capture_caller("parquet_file"), path.as_ref().to_owned());
        let min_partitions = self.default_parallelism();
        let compute_layout = move || {
            let may_split = |file: &InputFile| Ok(file.detect_compression().is_none());
            create_layout(call_site, plan_splits(list_input_files(&input)?, min_partitions, &may_split)?)
        };
        Rdd::create_source(self, call_site, compute_layout, options, |options, partition, sink| {
            let splits = partition.decode_split::<Vec<FileSplit>>()?;
            Emitter::run_with_emitter(sink, |emitter| {
                splits.iter().try_for_each(|split| read_split(split, options, emitter))
            })
        })
    }
}

fn read_split<T: Data>(split: &FileSplit, options: &ParquetOptions, emitter: &mut Emitter<T>) -> OperatorResult {
    let to_task_error = |error: &dyn Display| split.create_task_error(error);
    let file = ColumnChunkReader::for_columns(&split.file, []);
    // The embedded Arrow schema is skipped, because it may request representations, such as string views, that are
    // irrelevant to a record.
    let metadata = ArrowReaderMetadata::load(&file, ArrowReaderOptions::new().with_skip_arrow_metadata(true));
    let metadata = metadata.map_err(|error| match error {
        ParquetError::External(error) => to_task_error(&error),
        error => to_task_error(&format!("{error}; check that this is a complete Parquet file")),
    })?;
    let (columns, fields) = select_columns::<T>(metadata.schema()).map_err(|message| to_task_error(&message))?;

    let (row_groups, mut preceding_row_count) = (metadata.metadata().row_groups(), 0);
    // Row groups are assumed to be evenly spaced in the file, so that each belongs to exactly one split.
    let estimate_midpoint = |index: usize| {
        (u128::from(split.file.length()) * (2 * index as u128 + 1) / (2 * row_groups.len() as u128)) as u64
    };
    for (index, row_group) in row_groups.iter().enumerate() {
        let mut row_number = preceding_row_count;
        preceding_row_count += row_group.num_rows();
        if split.range.as_ref().is_some_and(|range| !range.contains(&estimate_midpoint(index))) {
            continue;
        }
        let mask = ProjectionMask::roots(metadata.parquet_schema(), columns.iter().copied());
        let chunks = row_group.columns().iter().enumerate().filter(|(leaf, _)| mask.leaf_included(*leaf));
        let file = ColumnChunkReader::for_columns(&split.file, chunks.map(|(_, chunk)| chunk.byte_range()));
        let builder = ParquetRecordBatchReaderBuilder::new_with_metadata(file, metadata.clone());
        for batch in
            builder.with_row_groups(vec![index]).with_projection(mask).build().map_err(|error| to_task_error(&error))?
        {
            let batch = batch.map_err(|error| to_task_error(&error))?;
            let (first_row, last_row) = (row_number + 1, row_number + batch.num_rows() as i64);
            let name = split.file.format_name();
            crate::input_position::set_formatter(move || format!("rows {first_row} to {last_row} of {name}"));
            for item in &serde_arrow::Deserializer::from_arrow(&fields, batch.columns())
                .map_err(|error| to_task_error(&error))?
            {
                row_number += 1;
                match (T::deserialize(item), &options.skip_bad_records) {
                    (Ok(record), _) => emitter.push(record),
                    (Err(error), Some(skipped)) if !is_missing_field(&error) => skipped.add(1),
                    (Err(error), _) => {
                        return Err(to_task_error(&format!(
                            "row {row_number}: {error}; change the field's type, or set `skip_bad_records`"
                        )));
                    }
                }
            }
            emitter.flush_records()?;
        }
    }
    Ok(())
}

/// Returns whether `error` is about a field that no column matches, which no row can fix. `serde_arrow` reports this as
/// a custom error, so the start of its message is compared with one that serde produces.
fn is_missing_field(error: &serde_arrow::Error) -> bool {
    static PREFIX: LazyLock<String> = LazyLock::new(|| {
        let error: serde_arrow::Error = serde::de::Error::missing_field("\0");
        error.message().split('\0').next().unwrap_or_default().into()
    });
    error.message().starts_with(&*PREFIX)
}

/// Returns the indices of the columns to read, and their Arrow fields, renamed to match the fields of `T`.
fn select_columns<T: Data>(schema: &Schema) -> Result<(Vec<usize>, Vec<FieldRef>), String> {
    let TypeShape::Fields(fields) = type_signature::infer_type_shape::<T>() else {
        return Ok(schema.fields().iter().cloned().enumerate().unzip());
    };
    let names = Vec::from_iter(schema.fields().iter().map(|field| field.name().as_str()));
    let matches = match_columns(&names, fields)?;
    if matches.is_empty() {
        return Err(format!(
            "no column matches any of the fields {}; the columns are {}",
            fields.join(", "),
            truncate_text(&names.join(", "))
        ));
    }
    Ok(matches.into_iter().map(|(index, name)| (index, Arc::new(schema.field(index).clone().with_name(name)))).unzip())
}

impl<T: Data> Rdd<T> {
    /// Writes the records as Snappy-compressed Parquet, and returns the record count. `directory` is handled as in
    /// [`save_as_text_file`](Self::save_as_text_file).
    ///
    /// A record is a struct or a tuple. Its fields may be numbers, text, `Option`s, `Vec`s, maps, further structs, and
    /// enums without data. This needs the cargo feature `parquet`.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// # let scratch = tempfile::tempdir()?;
    /// # let directory = scratch.path().join("saved");
    /// assert_eq!(sc.parallelize([(1, Some(0.5)), (2, None)]).save_as_parquet_file(&directory)?, 2);
    /// assert!(directory.join("part-00000.parquet").exists());
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn save_as_parquet_file(&self, directory: impl AsRef<Path>) -> Result<usize> {
        self.save_as_parquet_file_with(directory, SaveOptions::default())
    }

    /// Like [`save_as_parquet_file`](Self::save_as_parquet_file), with `options` for gzip or zstd compression instead
    /// of Snappy, and for overwriting.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// # let scratch = tempfile::tempdir()?;
    /// # let directory = scratch.path().join("saved");
    /// let options = firesteel::SaveOptions { compression: Some(firesteel::Compression::Zstd), ..Default::default() };
    /// sc.parallelize([(1, 'a')]).save_as_parquet_file_with(&directory, options)?;
    /// assert_eq!(sc.parquet_file::<(i32, char)>(&directory).collect()?, [(1, 'a')]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn save_as_parquet_file_with(&self, directory: impl AsRef<Path>, options: SaveOptions) -> Result<usize> {
        let call_site = CallSite::capture_caller("save_as_parquet_file");
        select_codec(options.compression)
            .and(infer_columns::<T>())
            .map_err(|message| call_site.invalid_argument(message))?;
        // Parquet compresses the pages inside a part file, so the file itself is not compressed.
        let (file_options, format) =
            (SaveOptions { compression: None, ..options }, OutputFormat::with_extension(".parquet"));
        self.save_parts(
            call_site,
            directory.as_ref(),
            file_options,
            format,
            options.compression,
            |compression, partition, part_writer| write_partition::<T>(partition, *compression, part_writer),
        )
    }
}

fn write_partition<T: Data>(
    partition: &PartitionContext,
    compression: Option<Compression>,
    part_writer: &mut PartFileWriter,
) -> OperatorResult<usize> {
    const BATCH_ROWS: usize = 4096;
    let to_task_error = |error| convert_write_error(&part_writer.directory, error);
    let fields = infer_columns::<T>().map_err(create_encoding_error)?;
    let properties =
        WriterProperties::builder().set_compression(select_codec(compression).map_err(create_encoding_error)?).build();
    let mut rows = serde_arrow::ArrayBuilder::from_arrow(&fields).map_err(create_encoding_error)?;
    let mut writer = ArrowWriter::try_new(&mut part_writer.writer, Arc::new(Schema::new(fields)), Some(properties))
        .map_err(to_task_error)?;
    let mut write_batch = |rows: &mut serde_arrow::ArrayBuilder| {
        writer.write(&rows.to_record_batch().map_err(create_encoding_error)?).map_err(to_task_error)?;
        if writer.memory_size() >= ROW_GROUP_BYTES { writer.flush().map_err(to_task_error) } else { Ok(()) }
    };
    let (mut record_count, mut pending_count, mut pending_bytes) = (0, 0, 0);
    partition.try_for_each_record(0, |record: &T| {
        rows.push(record).map_err(create_encoding_error)?;
        (record_count, pending_count, pending_bytes) = (
            record_count + 1,
            pending_count + 1,
            pending_bytes + size_estimator::estimate_heap_size_deterministic(record),
        );
        if pending_count < BATCH_ROWS && pending_bytes < 1 << 20 {
            return Ok(());
        }
        (pending_count, pending_bytes) = (0, 0);
        write_batch(&mut rows)
    })?;
    write_batch(&mut rows)?;
    writer.close().map_err(to_task_error).map(|_| record_count)
}

fn create_encoding_error(error: impl Display) -> Interrupt {
    Interrupt::fatal(format!("cannot write Parquet: {error}"))
}

/// Converts an error of the Parquet writer. An I/O error in `directory` is handled as in the other formats.
fn convert_write_error(directory: &Path, error: ParquetError) -> Interrupt {
    match error {
        ParquetError::External(source) => match source.downcast::<io::Error>() {
            Ok(io_error) => create_write_error(directory, *io_error),
            Err(source) => create_encoding_error(source),
        },
        error => create_encoding_error(error),
    }
}

fn select_codec(compression: Option<Compression>) -> Result<Codec, String> {
    match compression {
        None => Ok(Codec::SNAPPY),
        Some(Compression::Gzip) => Ok(Codec::GZIP(Default::default())),
        Some(Compression::Zstd) => Ok(Codec::ZSTD(Default::default())),
        Some(other) => {
            Err(format!("Parquet does not support {}; choose zstd or gzip", format!("{other:?}").to_lowercase()))
        }
    }
}

fn infer_columns<T: Data>() -> Result<Vec<FieldRef>, String> {
    fn has_union(data_type: &DataType) -> bool {
        match data_type {
            DataType::Struct(fields) => fields.iter().any(|field| has_union(field.data_type())),
            DataType::List(item) | DataType::Map(item, _) => has_union(item.data_type()),
            other => matches!(other, DataType::Union(..)),
        }
    }
    let options =
        TracingOptions::default().map_as_struct(false).enums_without_data_as_strings(true).allow_null_fields(true);
    let options = options.sequence_as_large_list(false).strings_as_large_utf8(false).from_type_budget(10_000);
    let hint = "save a struct or a tuple of plain fields, or use JSON Lines";
    let fields = Vec::<FieldRef>::from_type::<T>(options)
        .map_err(|error| format!("the record has no fixed columns: {}; {hint}", truncate_text(error.message())))?;
    match fields.iter().find(|field| has_union(field.data_type())) {
        Some(field) => {
            Err(format!("field `{}` holds an enum with data, which Parquet does not support; {hint}", field.name()))
        }
        None => Ok(fields),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use firesteel_executor::messages::Failure;
    use std::fs::File;

    /// Returns whether writing `row_count` rows to `file` fails the job without another attempt.
    fn is_write_fatal(file: File, row_count: u64) -> bool {
        let fields = infer_columns::<(u64,)>().unwrap();
        let rows = Vec::from_iter((0..row_count).map(|number| (number,)));
        let batch = serde_arrow::to_record_batch(&fields, &rows).unwrap();
        let mut writer = ArrowWriter::try_new(file, batch.schema(), None).unwrap();
        let error = writer.write(&batch).and_then(|()| writer.close()).unwrap_err();
        let interrupt = convert_write_error(Path::new("output"), error);
        matches!(interrupt, Interrupt::Failed(failure) if matches!(*failure, Failure::Fatal(_)))
    }

    #[test]
    fn missing_field_is_distinguished_from_a_value_that_quotes_its_message() {
        #[derive(Deserialize)]
        enum Material {
            Flint,
        }
        #[derive(Deserialize)]
        struct Item {
            #[serde(rename = "material")]
            _material: Material,
        }
        let read_item = |column: &str| {
            let fields = [Arc::new(arrow_schema::Field::new(column, DataType::Utf8, false))];
            let batch = serde_arrow::to_record_batch(&fields, &[("missing field `material`",)]).unwrap();
            serde_arrow::from_record_batch::<Vec<Item>>(&batch).err().unwrap()
        };
        assert!(is_missing_field(&read_item("other")));
        assert!(!is_missing_field(&read_item("material")));
    }

    #[test]
    fn transient_write_error_retries_the_task_and_full_disk_fails_the_job() {
        let file = tempfile::NamedTempFile::new().unwrap();
        // With few rows the write of the footer fails, and with many rows that of a column chunk.
        for row_count in [1, 10_000] {
            // Writing to a descriptor that is open only for reading fails with EBADF.
            assert!(!is_write_fatal(File::open(&file).unwrap(), row_count));
            assert!(is_write_fatal(File::options().write(true).open("/dev/full").unwrap(), row_count));
        }
    }
}
