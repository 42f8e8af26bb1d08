//! Detects a file's layout from its first rows: the separator, the end of the header, and each column's field.

use super::{CsvOptions, DETECTABLE_SEPARATORS, configure_tokenizer, is_blank_row};
use crate::batch::OperatorResult;
use crate::files::records::{find_matching_field, match_columns, truncate_text};
use crate::files::splits::FileSplitExt;
use crate::files::text_reader::TextReader;
use crate::files::type_signature::TypeShape;
use csv::StringRecord;
use firesteel_storage::FileSplit;
use std::cmp::Reverse;
use std::collections::BTreeSet;

/// The number of rows and bytes in which the header is searched for. Blank rows do not count as rows.
const MAX_SAMPLE_ROWS: usize = 20;
const MAX_SAMPLE_BYTES: usize = 64 << 10;

pub(super) struct CsvLayout {
    pub separator: u8,
    /// The byte offset in the decoded text at which the header ends.
    pub data_start: usize,
    /// `None` if cells are matched to fields by position.
    pub header: Option<Header>,
}

pub(super) struct Header {
    /// The column names, up to the last one that is not blank.
    pub names: Vec<String>,
    /// The index of each column that is read, with the name of its field in the record type.
    pub selected_columns: Vec<(usize, String)>,
    /// Whether a space follows each separator. That space is then not part of the cell.
    pub is_padded: bool,
}

/// The first non-blank rows as tokenized with `separator`, each with its end offset.
struct RowSample {
    separator: u8,
    rows: Vec<(StringRecord, usize)>,
}

impl CsvLayout {
    pub fn detect_in_file(
        split: &FileSplit,
        options: &CsvOptions,
        type_shape: TypeShape,
        buffer: &mut Vec<u8>,
    ) -> OperatorResult<Self> {
        let (entire_file, mut start) = (FileSplit { file: split.file.clone(), range: None }, String::new());
        let mut text = TextReader::open(&entire_file, &options.text, buffer)?;
        while start.len() < MAX_SAMPLE_BYTES
            && let Some(lines) = text.read_chunk()?
        {
            start += lines;
        }
        Self::detect_in_text(&start, options, type_shape).map_err(|message| split.create_task_error(message))
    }

    fn detect_in_text(text: &str, options: &CsvOptions, type_shape: TypeShape) -> Result<Self, String> {
        // Some exports declare their separator in a first line such as `sep=;`, which Excel understands.
        let (declared_separator, start) = match text.as_bytes() {
            [b's', b'e', b'p', b'=', separator, b'\r' | b'\n', ..] => (Some(*separator), "sep=;".len()),
            _ => (None, 0),
        };
        let is_outside_quotes =
            |separator: u8| text.split('"').step_by(2).any(|part| part.contains(char::from(separator)));
        let candidates = match (options.separator.map(|separator| separator as u8).or(declared_separator), type_shape) {
            (Some(separator), _) => vec![separator],
            (None, TypeShape::Scalar) => Vec::new(),
            (None, _) => DETECTABLE_SEPARATORS.into_iter().filter(|separator| is_outside_quotes(*separator)).collect(),
        };
        let candidates = if candidates.is_empty() { vec![b','] } else { candidates };
        let samples =
            Vec::from_iter(candidates.into_iter().map(|separator| RowSample::tokenize_text(text, start, separator)));
        let has_header = options.header.unwrap_or(matches!(type_shape, TypeShape::Fields(_) | TypeShape::Map));
        // The line terminator belongs to the `sep=` line.
        let declaration_end = declared_separator.map_or(0, |_| start + 1);
        if let Some(empty) = samples.iter().find(|sample| sample.rows.is_empty()) {
            return Ok(Self { separator: empty.separator, data_start: declaration_end, header: None });
        } else if let (TypeShape::Fields(fields), true) = (type_shape, has_header) {
            return Self::detect_by_fields(&samples, fields);
        }
        let RowSample { separator, rows } = select_by_width(&samples)?;
        let (names, end) = &rows[0];
        let header = match type_shape {
            TypeShape::Map if has_header => Some(Header::for_map(names)?),
            _ => None,
        };
        Ok(Self { separator: *separator, data_start: if has_header { *end } else { declaration_end }, header })
    }

    /// Selects the separator whose header matches the most `fields`.
    fn detect_by_fields(samples: &[RowSample], fields: &[&'static str]) -> Result<Self, String> {
        let headers = samples.iter().filter_map(|sample| Some((sample, sample.find_header(fields)?)));
        let Some((sample, (_, (row, end)))) =
            headers.min_by_key(|(_, (matched_count, (row, end)))| (Reverse(*matched_count), *end, Reverse(row.len())))
        else {
            let first_row = truncate_text(
                &Vec::from_iter(&samples[0].rows[0].0).join(&char::from(samples[0].separator).to_string()),
            );
            return Err(format!(
                "no header names any of the fields {}; the first row is {first_row:?}. Rename the fields or the columns, \
                 set `separator`, or set `header: Some(false)` to match cells by position",
                fields.join(", ")
            ));
        };
        let selected_columns =
            match_columns(&Vec::from_iter(row), fields)?.into_iter().map(|(index, field)| (index, field.into()));
        Ok(Self {
            separator: sample.separator,
            data_start: *end,
            header: Some(Header::new(row, selected_columns.collect())),
        })
    }
}

/// Selects a separator when there are no field names: the one that splits the most rows into the same number of cells,
/// counting only rows of two or more cells.
fn select_by_width(samples: &[RowSample]) -> Result<&RowSample, String> {
    let count_uniform_rows = |sample: &RowSample| {
        let widths = || sample.rows.iter().map(|(row, _)| row.len()).filter(|width| *width > 1);
        widths().map(|width| widths().filter(|other| *other == width).count()).max().unwrap_or(0)
    };
    let best_count =
        samples.iter().map(count_uniform_rows).max().filter(|best_count| best_count * 2 > samples[0].rows.len());
    match Vec::from_iter(samples.iter().filter(|sample| Some(count_uniform_rows(sample)) == best_count))[..] {
        [] => Ok(&samples[0]),
        [only] => Ok(only),
        [a, b, ..] => {
            let [a, b] = [a, b].map(|sample| char::from(sample.separator));
            Err(format!("the cells may be separated by {a:?} or by {b:?}; set `separator`"))
        }
    }
}

impl RowSample {
    fn tokenize_text(text: &str, start: usize, separator: u8) -> Self {
        let mut reader = configure_tokenizer(separator).from_reader(&text.as_bytes()[start..]);
        let (mut row, mut rows) = (StringRecord::new(), Vec::new());
        while rows.len() < MAX_SAMPLE_ROWS && reader.read_record(&mut row).is_ok_and(|has_more| has_more) {
            if !is_blank_row(&row, separator) {
                rows.push((row.clone(), start + reader.position().byte() as usize));
            }
        }
        Self { separator, rows }
    }

    /// Returns the row that is the best header for `fields`, preceded by the number of fields that it names.
    ///
    /// A data row may contain a field's name by chance, but is never wider than the header. A row therefore replaces an
    /// earlier candidate only if it is wider, and a row that names a single field must be wider than all previous rows.
    fn find_header(&self, fields: &[&'static str]) -> Option<(usize, &(StringRecord, usize))> {
        let count_non_blank_cells =
            |row: &StringRecord| row.iter().filter(|cell| !cell.trim_ascii().is_empty()).count();
        let (mut best, mut max_width) = (None::<(usize, &(StringRecord, usize))>, 0);
        for candidate @ (row, _) in &self.rows {
            let matched_count =
                BTreeSet::from_iter(row.iter().filter_map(|cell| find_matching_field(cell, fields))).len();
            let is_better = match best {
                Some((best_count, (best_row, _))) => {
                    matched_count > best_count && count_non_blank_cells(row) > count_non_blank_cells(best_row)
                }
                None => matched_count > 1 || matched_count == 1 && count_non_blank_cells(row) > max_width,
            };
            best = is_better.then_some((matched_count, candidate)).or(best);
            max_width = max_width.max(count_non_blank_cells(row));
        }
        best
    }
}

impl Header {
    fn new(row: &StringRecord, selected_columns: Vec<(usize, String)>) -> Self {
        let mut names = Vec::from_iter(row.iter().map(|name| name.trim().to_string()));
        names.truncate(names.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1));
        let is_padded = names.len() > 1 && row.iter().take(names.len()).skip(1).all(|name| name.starts_with(' '));
        Self { names, selected_columns, is_padded }
    }

    fn for_map(row: &StringRecord) -> Result<Self, String> {
        let (header, mut seen) = (Self::new(row, Vec::new()), BTreeSet::new());
        if let Some(name) = header.names.iter().find(|name| !seen.insert(*name)) {
            return Err(format!("two columns are named {name:?}; rename one"));
        }
        Ok(Self { selected_columns: header.names.iter().cloned().enumerate().collect(), ..header })
    }
}
