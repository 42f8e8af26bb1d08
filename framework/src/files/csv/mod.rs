//! CSV input and output. The `csv` crate tokenizes rows. This module finds the header, splits files into partitions,
//! and converts cells to typed values.

mod formulas;
mod layout;
mod quotes;
mod read;
mod row_deserializer;
mod splitting;
mod write;

use super::output::OutputFormat;
use super::splits::create_layout;
use super::{SaveOptions, TextOptions, type_signature};
use crate::batch::Emitter;
use crate::lineage::CallSite;
use crate::{Accumulator, Context, Data, Rdd, Result};
use firesteel_storage::FileSplit;
use serde::{Deserialize, Serialize};
use std::path::Path;

/// The separators that a reader detects automatically.
const DETECTABLE_SEPARATORS: [u8; 4] = *b",;\t|";

/// Options for [`Context::csv_file_with`].
///
/// ```
/// # let sc = firesteel::Context::local(2);
/// # let scratch = tempfile::tempdir()?;
/// # let path = scratch.path().join("data");
/// std::fs::write(&path, "1:n/a\n")?;
/// let missing_values = vec!["n/a".into()];
/// let options = firesteel::CsvOptions { separator: Some(':'), missing_values, ..Default::default() };
/// assert_eq!(sc.csv_file_with::<(u8, Option<u8>)>(&path, options).collect()?, [(1, None)]);
/// # Ok::<(), firesteel::Error>(())
/// ```
#[derive(Serialize, Deserialize, Clone, Default, Debug)]
pub struct CsvOptions {
    /// The encoding, and the partition count.
    pub text: TextOptions,
    /// The cell separator. If `None`, it is detected for each file among comma, semicolon, tab and `|`.
    pub separator: Option<char>,
    /// Whether each file has a header. If `None`, a header is expected when the record type is a struct or a map.
    pub header: Option<bool>,
    /// Use the comma as the decimal separator: read `1,234` as 1.234, and reject `1.234`.
    pub decimal_comma: bool,
    /// Cell values that are read as `None`, such as `NA`, in addition to the empty cell.
    pub missing_values: Vec<String>,
    /// Keep the `'` that marks a formula as text: see [`CsvSaveOptions::raw_formulas`].
    pub raw_formulas: bool,
    /// If set, rows that cannot be deserialized are skipped and counted in this accumulator, instead of failing the
    /// job.
    pub skip_bad_records: Option<Accumulator<u64>>,
}

/// Options for [`Rdd::save_as_csv_file_with`].
///
/// ```
/// # let sc = firesteel::Context::local(2);
/// # let scratch = tempfile::tempdir()?;
/// # let path = scratch.path().join("data");
/// let options = firesteel::CsvSaveOptions { separator: Some('|'), ..Default::default() };
/// sc.parallelize([(1, 2)]).save_as_csv_file_with(&path, options)?;
/// assert_eq!(sc.text_file(&path).collect()?, ["1|2"]);
/// # Ok::<(), firesteel::Error>(())
/// ```
#[derive(Clone, Copy, Default, Debug)]
pub struct CsvSaveOptions {
    /// The compression, and whether to overwrite earlier output.
    pub save: SaveOptions,
    /// The cell separator. The default is a comma.
    pub separator: Option<char>,
    /// Omit the header row that each part file otherwise starts with.
    pub no_header: bool,
    /// Write text that a spreadsheet would evaluate, such as `=A1+1`, unchanged. By default it is prefixed with `'`,
    /// which marks it as text for spreadsheets and which [`Context::csv_file`] removes.
    pub raw_formulas: bool,
}

impl Context {
    /// Returns an RDD with a record for each row of CSV files. Paths, compression and encodings are handled as in
    /// [`text_file`](Self::text_file).
    ///
    /// A struct or a map matches cells by the names in the header. For a struct, the columns may be in any order and
    /// letter case, other columns are ignored, and title rows may precede the header. A tuple or a `Vec` matches cells
    /// by position, and expects no header. Quoted cells may contain line terminators, and empty rows are skipped. An
    /// invalid row fails the job with an error that names its file, line and field.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// # let scratch = tempfile::tempdir()?;
    /// # let path = scratch.path().join("input");
    /// #[derive(Clone, serde::Serialize, serde::Deserialize)]
    /// struct Item {
    ///     name: String,
    ///     unit_price: Option<f64>,
    /// }
    ///
    /// std::fs::write(&path, "Unit Price;Name\r\n1.5;\"flint;\ngrey\"\r\n;steel\r\n")?;
    /// let items = sc.csv_file::<Item>(&path).map(|item| (item.name.clone(), item.unit_price));
    /// assert_eq!(items.collect()?, [("flint;\ngrey".into(), Some(1.5)), ("steel".into(), None)]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn csv_file<T: Data>(&self, path: impl AsRef<Path>) -> Rdd<T> {
        self.csv_file_with(path, CsvOptions::default())
    }

    /// Like [`csv_file`](Self::csv_file), with `options` for the separator, header, encoding and more.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// # let scratch = tempfile::tempdir()?;
    /// # let path = scratch.path().join("input");
    /// std::fs::write(&path, "1,a\nx,b\n")?;
    /// let skipped = sc.accumulator();
    /// let options = firesteel::CsvOptions { skip_bad_records: Some(skipped.clone()), ..Default::default() };
    /// assert_eq!((sc.csv_file_with::<(u8, char)>(&path, options).collect()?, skipped.value()), (vec![(1, 'a')], 1));
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn csv_file_with<T: Data>(&self, path: impl AsRef<Path>, options: CsvOptions) -> Rdd<T> {
        let (call_site, input, context, state) =
            (CallSite::capture_caller("csv_file"), path.as_ref().to_owned(), self.clone(), options.clone());
        let default_partitions = self.default_parallelism();
        let compute_layout = move || {
            validate_separator(options.separator).map_err(|message| call_site.invalid_argument(message))?;
            let split_plan = options.text.plan_splits(call_site, &input, default_partitions)?;
            create_layout(call_site, splitting::align_splits_to_rows::<T>(&context, call_site, split_plan, &options)?)
        };
        Rdd::create_source(self, call_site, compute_layout, state, |options, partition, sink| {
            let (type_shape, mut buffer) = (type_signature::infer_type_shape::<T>(), Vec::new());
            Emitter::run_with_emitter(sink, |emitter| {
                let splits = partition.decode_split::<Vec<FileSplit>>()?;
                splits.iter().try_for_each(|split| {
                    read::read_rows(partition, (split, options, type_shape), &mut buffer, emitter)
                })
            })
        })
    }
}

impl<T: Data> Rdd<T> {
    /// Writes each record as a CSV row, and returns the record count. `directory` is handled as in
    /// [`save_as_text_file`](Self::save_as_text_file).
    ///
    /// For a struct or a map, each non-empty part file starts with a header. `None` is written as an empty cell.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// # let scratch = tempfile::tempdir()?;
    /// # let directory = scratch.path().join("saved");
    /// #[derive(Clone, serde::Serialize, serde::Deserialize)]
    /// struct Item {
    ///     name: String,
    ///     price: Option<f64>,
    /// }
    ///
    /// sc.parallelize([Item { name: "flint, grey".into(), price: None }]).save_as_csv_file(&directory)?;
    /// assert_eq!(std::fs::read_to_string(directory.join("part-00000.csv"))?, "name,price\n\"flint, grey\",\n");
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn save_as_csv_file(&self, directory: impl AsRef<Path>) -> Result<usize> {
        self.save_as_csv_file_with(directory, CsvSaveOptions::default())
    }

    /// Like [`save_as_csv_file`](Self::save_as_csv_file), with `options` for the separator, header and compression.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// # let scratch = tempfile::tempdir()?;
    /// # let directory = scratch.path().join("saved");
    /// let options = firesteel::CsvSaveOptions { separator: Some('\t'), ..Default::default() };
    /// sc.parallelize([(1, ('a', 0.5))]).save_as_csv_file_with(&directory, options)?;
    /// assert_eq!(sc.text_file(&directory).collect()?, ["1\ta\t0.5"]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn save_as_csv_file_with(&self, directory: impl AsRef<Path>, options: CsvSaveOptions) -> Result<usize> {
        let call_site = CallSite::capture_caller("save_as_csv_file");
        let separator = validate_separator(options.separator).map_err(|message| call_site.invalid_argument(message))?;
        let style = write::CsvDialect { separator, has_header: !options.no_header, raw_formulas: options.raw_formulas };
        self.save_parts(
            call_site,
            directory.as_ref(),
            options.save,
            OutputFormat::with_extension(".csv"),
            style,
            |style, partition, writer| {
                let mut serializer = write::RowSerializer::new(*style);
                writer.write_records(partition, |record: &T, writer| serializer.write_record(record, writer))
            },
        )
    }
}

fn validate_separator(separator: Option<char>) -> Result<u8, String> {
    let separator = separator.unwrap_or(',');
    let is_valid = separator.is_ascii() && !separator.is_ascii_alphanumeric() && !"\"\r\n".contains(separator);
    is_valid
        .then_some(separator as u8)
        .ok_or_else(|| format!("{separator:?} is not a valid separator; try ',', ';' or '\\t'"))
}

/// Returns a reader configuration that treats no row as a header, and accepts rows of any length.
fn configure_tokenizer(separator: u8) -> csv::ReaderBuilder {
    let mut builder = csv::ReaderBuilder::new();
    builder.delimiter(separator).has_headers(false).flexible(true);
    builder
}

/// Returns whether `row` has only spaces and separators, or is a single cell of spaces and tabs. A separator inside a
/// cell must have been quoted, and so counts as data.
fn is_blank_row(row: &csv::StringRecord, separator: u8) -> bool {
    row.as_slice().bytes().all(|byte| byte != separator && (byte == b' ' || row.len() == 1 && is_padding(byte)))
}

fn is_padding(byte: u8) -> bool {
    matches!(byte, b' ' | b'\t')
}
