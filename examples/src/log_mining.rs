//! The RDD paper's first example: it caches the error lines of a log once, then runs repeated queries on them.

use crate::Stopwatch;
use firesteel::{Context, Result};
use std::path::Path;

pub fn run(sc: &Context, input: &Path, stopwatch: &mut Stopwatch) -> Result<()> {
    let errors = sc.text_file(input).filter(|line| line.starts_with("ERROR")).cache();
    println!("errors\t{}", errors.count()?);
    stopwatch.record_load_time();

    let (mut mysql_count, mut times) = (0, Vec::new());
    for _ in 0..10 {
        mysql_count = errors.filter(|line| line.contains("MySQL")).count()?;
        let hdfs_errors = errors.filter(|line| line.contains("HDFS"));
        times = hdfs_errors
            .map(|line| line.split('\t').nth(3).expect("a time in the fourth tab-separated field").to_string())
            .collect()?;
        stopwatch.record_iteration();
    }
    let [first, last] = [times.iter().min(), times.iter().max()].map(|time| time.map_or_default(String::as_str));
    println!("mysql\t{mysql_count}\nhdfs\t{}\t{first}\t{last}", times.len());
    Ok(())
}
