//! Code that the readers of typed records share: handling invalid records, and matching columns to fields.

use super::TextOptions;
use super::splits::FileSplitExt;
use super::text_reader::find_line_number;
use crate::Accumulator;
use crate::batch::OperatorResult;
use firesteel_storage::FileSplit;

/// Handles the invalid record at `offset` in the text of `split`. Counts it in `skipped` if that is set, and otherwise
/// returns an error that names its line.
#[cold]
pub(super) fn handle_bad_record(
    (split, options, offset): (&FileSplit, &TextOptions, usize),
    skipped: Option<&Accumulator<u64>>,
    describe_error: impl FnOnce() -> String,
) -> OperatorResult {
    let Some(skipped) = skipped else {
        let line = find_line_number(split, options, offset)?;
        return Err(
            split.create_task_error(format!("line {line}{}; correct it, or set `skip_bad_records`", describe_error()))
        );
    };
    skipped.add(1);
    Ok(())
}

/// Returns the field that `column` matches: exactly if possible, and otherwise ignoring case, spaces, quotes and `_-.`.
pub(super) fn find_matching_field(column: &str, fields: &[&'static str]) -> Option<&'static str> {
    fn normalize_name(name: &str) -> impl Iterator<Item = char> {
        name.trim()
            .chars()
            .filter(|character| !matches!(character, ' ' | '_' | '-' | '.' | '"'))
            .flat_map(char::to_lowercase)
    }
    let exact = fields.iter().find(|field| **field == column);
    exact.or_else(|| fields.iter().find(|field| normalize_name(field).eq(normalize_name(column)))).copied()
}

/// Returns the index of each of `columns` that matches one of `fields`, with that field.
pub(super) fn match_columns(columns: &[&str], fields: &[&'static str]) -> Result<Vec<(usize, &'static str)>, String> {
    let mut matches = Vec::<(usize, &str)>::new();
    for (index, column) in columns.iter().enumerate() {
        let is_best = |field: &&str| field == column || !columns.contains(field);
        let Some(field) = find_matching_field(column, fields).filter(is_best) else { continue };
        if let Some((other_index, _)) = matches.iter().find(|(_, matched_field)| *matched_field == field) {
            return Err(format!(
                "columns {:?} and {column:?} both match field `{field}`; rename one",
                columns[*other_index]
            ));
        }
        matches.push((index, field));
    }
    Ok(matches)
}

/// Truncates `text` to a length that is suitable for an error message.
pub(super) fn truncate_text(text: &str) -> String {
    const MAX_CHARS: usize = 120;
    text.char_indices().nth(MAX_CHARS).map_or_else(|| text.into(), |(end, _)| format!("{}…", &text[..end]))
}
