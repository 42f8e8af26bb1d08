//! The options that all text-based formats share, and the splits that those options allow.

use super::splits::plan_splits;
use crate::Result;
use crate::file_systems::{FILE_SYSTEMS, list_input_files};
use crate::lineage::CallSite;
use crate::partitioner::validate_partition_count;
use encoding_rs::Encoding;
use firesteel_storage::{InputFile, SplitPlan};
use serde::{Deserialize, Serialize};
use std::io::{self, Read};
use std::path::Path;

/// Options for [`Context::text_file_with`](crate::Context::text_file_with).
///
/// ```
/// # let sc = firesteel::Context::local(2);
/// # let scratch = tempfile::tempdir()?;
/// # let path = scratch.path().join("data");
/// std::fs::write(&path, b"caf\xe9")?;
/// let options = firesteel::TextOptions { lossy: true, ..Default::default() };
/// assert_eq!(sc.text_file_with(&path, options).collect()?, ["caf\u{fffd}"]);
/// # Ok::<(), firesteel::Error>(())
/// ```
#[derive(Serialize, Deserialize, Clone, Default, Debug)]
pub struct TextOptions {
    /// The minimum partition count. The default is [`default_parallelism`](crate::Context::default_parallelism).
    /// Compressed and non-UTF-8 files are never split.
    pub min_partitions: Option<usize>,
    /// The encoding of files that have no byte order mark, as a WHATWG label: `latin1`, `shift_jis`, `utf-16le`.
    pub encoding: Option<String>,
    /// Replace invalid UTF-8 with U+FFFD, instead of failing the job.
    pub lossy: bool,
}

impl TextOptions {
    /// Returns the configured encoding, or `None` for UTF-8.
    pub(super) fn get_non_utf8_encoding(&self) -> Result<Option<&'static Encoding>, String> {
        let Some(name) = &self.encoding else { return Ok(None) };
        let encoding = Encoding::for_label_no_replacement(name.as_bytes());
        let encoding =
            encoding.ok_or_else(|| format!("unknown encoding {name:?}; try latin1, utf-16le or shift_jis"))?;
        Ok(Some(encoding).filter(|encoding| *encoding != encoding_rs::UTF_8))
    }

    /// Lists the files that `input` names, and divides them into partitions. `default_partitions` applies if
    /// `min_partitions` is not set.
    pub(super) fn plan_splits(
        &self,
        call_site: CallSite,
        input: &Path,
        default_partitions: usize,
    ) -> Result<SplitPlan> {
        let (min_partitions, is_utf8) = self.validate_options(call_site, default_partitions)?;
        plan_splits(list_input_files(input)?, min_partitions, &|file| Ok(is_utf8 && is_plain_utf8(file)?))
    }

    /// Validates the options. Returns the minimum partition count, and whether the encoding is UTF-8.
    pub(super) fn validate_options(&self, call_site: CallSite, default_partitions: usize) -> Result<(usize, bool)> {
        let to_argument_error = |message| call_site.invalid_argument(message);
        let min_partitions =
            validate_partition_count(self.min_partitions.unwrap_or(default_partitions)).map_err(to_argument_error)?;
        Ok((min_partitions, self.get_non_utf8_encoding().map_err(to_argument_error)?.is_none()))
    }
}

fn is_plain_utf8(file: &InputFile) -> io::Result<bool> {
    if file.detect_compression().is_some() {
        return Ok(false);
    }
    let mut head = Vec::new();
    FILE_SYSTEMS.open_range(file, 0..3)?.take(3).read_to_end(&mut head)?;
    Ok(Encoding::for_bom(&head).is_none_or(|(encoding, _)| encoding == encoding_rs::UTF_8))
}
