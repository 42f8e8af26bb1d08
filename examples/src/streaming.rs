//! Hadoop Streaming. A line's key is the text before its first tab, or the whole line if it has no tab. Each reducer
//! receives its lines sorted by key.

use firesteel::{Context, Result};
use std::path::Path;

pub fn run(sc: &Context, input: &Path, output: &Path, mapper: &str, reducer: &str) -> Result<()> {
    let mapped = sc.text_file(input).pipe(["sh", "-c", mapper]);
    let keyed = mapped.key_by(|line| line.split('\t').next().unwrap_or_default().to_string());
    let reduced =
        keyed.repartition_and_sort_within_partitions(sc.default_parallelism()).values().pipe(["sh", "-c", reducer]);
    println!("lines\t{}", reduced.save_as_text_file(output)?);
    Ok(())
}
