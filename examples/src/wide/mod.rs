//! Workloads that differ from those of the RDD paper, to check that the engine's performance generalizes.

pub mod als;
pub mod carts;
pub mod hot_join;
pub mod inverted_index;
pub mod sessions;

use firesteel::{Context, Rdd};
use std::path::Path;

/// Reads the lines of `input` that are not blank.
fn read_rows(sc: &Context, input: &Path) -> Rdd<String> {
    sc.text_file(input).filter(|line| !line.trim_ascii().is_empty())
}

/// Splits `line` into exactly `N` tab-separated fields.
fn split_fields<const N: usize>(line: &str) -> Result<[&str; N], String> {
    let mut fields = line.split('\t');
    let found = [(); N].map(|()| fields.next());
    match found.contains(&None) || fields.next().is_some() {
        true => Err(format!("expected {N} fields between tabs, found {line:?}")),
        false => Ok(found.map(Option::unwrap_or_default)),
    }
}
