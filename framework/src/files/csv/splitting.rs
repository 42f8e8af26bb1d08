//! Moves a file's split boundaries from line boundaries to row boundaries.
//!
//! Whether a line starts inside a quoted cell depends on all preceding bytes. A preliminary job therefore scans the
//! quotes of each split for both cases, and the driver then combines the results in file order.

use super::CsvOptions;
use super::layout::CsvLayout;
use super::quotes::QuoteScanner;
use crate::batch::{OperatorResult, emit_owned};
use crate::files::line_reader::LineReader;
use crate::files::splits::FileSplitExt;
use crate::files::type_signature::{self, TypeShape};
use crate::lineage::{CallSite, PartitionLayout, encode_splits};
use crate::lines::skip_line_terminator;
use crate::pipeline::PartitionContext;
use crate::{Context, Data, Rdd, Result};
use firesteel_storage::{FileSplit, SplitPlan};
use serde::{Deserialize, Serialize};

const BOM: &[u8] = "\u{feff}".as_bytes();

#[derive(Serialize, Deserialize, Clone, Copy)]
struct ScanResult {
    /// The file offset of the first row that starts in the split, if there is one.
    first_row_offset: Option<u64>,
    ends_in_quoted_cell: bool,
}

pub(super) fn align_splits_to_rows<T: Data>(
    context: &Context,
    call_site: CallSite,
    split_plan: SplitPlan,
    options: &CsvOptions,
) -> Result<SplitPlan> {
    let has_range = |file_split: &&FileSplit| file_split.range.is_some();
    let ranged_splits = split_plan.partitions.iter().map(|splits| Vec::from_iter(splits.iter().filter(has_range)));
    let encoded_splits = encode_splits(call_site, ranged_splits.filter(|splits| !splits.is_empty()))?;
    let compute_layout = move || Ok(PartitionLayout::for_source(encoded_splits.clone(), 0));
    let scan_results =
        Rdd::create_source(context, call_site, compute_layout, options.clone(), |options, partition, sink| {
            let splits = partition.decode_split::<Vec<FileSplit>>()?;
            let scan_results = splits
                .iter()
                .map(|file_split| scan_split(partition, file_split, options, type_signature::infer_type_shape::<T>()));
            emit_owned(scan_results.collect::<OperatorResult<Vec<_>>>()?, sink)
        });
    let scan_results: Vec<[ScanResult; 2]> = call_site.with_call_site(|| scan_results.collect())?;

    let SplitPlan { mut partitions, estimated_bytes: bytes } = split_plan;
    let (mut is_in_quoted_cell, mut previous) = (false, None::<&mut std::ops::Range<u64>>);
    let ranges = partitions
        .iter_mut()
        .flatten()
        .filter_map(|file_split| Some((file_split.range.as_mut()?, file_split.file.length())));
    for ((range, length), scan_result) in ranges.zip(scan_results) {
        let is_first = range.start == 0;
        let ScanResult { first_row_offset, ends_in_quoted_cell } =
            scan_result[usize::from(is_in_quoted_cell && !is_first)];
        is_in_quoted_cell = ends_in_quoted_cell;
        *range = if is_first { 0 } else { first_row_offset.unwrap_or(length) }..length;
        if !range.is_empty() {
            previous.take().filter(|_| !is_first).into_iter().for_each(|previous| previous.end = range.start);
            previous = Some(range);
        }
    }
    partitions
        .iter_mut()
        .for_each(|splits| splits.retain(|file_split| file_split.range.as_ref().is_none_or(|range| !range.is_empty())));
    partitions.retain(|splits| !splits.is_empty());
    Ok(SplitPlan { partitions, estimated_bytes: bytes })
}

/// Scans `split`, and returns two results: if it starts outside a quoted cell, and if it starts inside one.
fn scan_split(
    partition: &PartitionContext,
    file_split: &FileSplit,
    options: &CsvOptions,
    type_shape: TypeShape,
) -> OperatorResult<[ScanResult; 2]> {
    let (to_task_error, mut buffer) = (|error| file_split.create_task_error(error), Vec::new());
    let CsvLayout { separator, data_start, .. } =
        CsvLayout::detect_in_file(file_split, options, type_shape, &mut buffer)?;
    // The entire header belongs to the first split.
    let min_row_offset = (data_start + BOM.len()) as u64;
    let mut cases = [false, true].map(|is_in_quoted_cell| (QuoteScanner { separator, is_in_quoted_cell }, None));
    let mut line_reader = LineReader::open(file_split, &options.text, &mut buffer).map_err(to_task_error)?;
    while let Some((offset, chunk)) = line_reader.read_chunk().map_err(to_task_error)? {
        partition.task.check_preemption()?;
        let has_converged =
            cases[0].0 == cases[1].0 && cases.iter().all(|(_, first_row_offset)| first_row_offset.is_some());
        for (quote_scanner, first_row_offset) in &mut cases[..if has_converged { 1 } else { 2 }] {
            let mut rest = chunk.strip_prefix(BOM).filter(|_| offset == 0).unwrap_or(chunk);
            while first_row_offset.is_none() && !rest.is_empty() {
                let line_offset = offset + (chunk.len() - rest.len()) as u64;
                *first_row_offset =
                    (!quote_scanner.is_in_quoted_cell && line_offset >= min_row_offset).then_some(line_offset);
                // Inside a quoted cell, only a quote can change the state.
                let search_start =
                    if quote_scanner.is_in_quoted_cell { memchr::memchr(b'"', rest).unwrap_or(rest.len()) } else { 0 };
                let end = memchr::memchr2(b'\n', b'\r', &rest[search_start..])
                    .map_or(rest.len(), |index| skip_line_terminator(rest, search_start + index));
                quote_scanner.scan_lines(rest.split_off(..end).expect("`end` should be within `rest`"), |_, _| ());
            }
            quote_scanner.scan_lines(rest, |_, _| ());
        }
        if has_converged {
            cases[1].0 = cases[0].0;
        }
    }
    Ok(cases.map(|(quote_scanner, first_row_offset)| ScanResult {
        first_row_offset,
        ends_in_quoted_cell: quote_scanner.is_in_quoted_cell,
    }))
}
