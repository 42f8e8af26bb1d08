use super::{read_rows, split_fields};
use firesteel::{Context, Result};
use std::path::Path;

pub fn run(sc: &Context, clicks: &Path, pages: &Path) -> Result<()> {
    let clicks = read_rows(sc, clicks).try_map(|line| {
        let [url, cents] = split_fields(line)?;
        Ok((url.to_string(), cents.parse::<i64>()?))
    });
    let pages = read_rows(sc, pages).try_map(|line| Ok(split_fields::<2>(line)?.map(String::from).into()));

    let by_section = clicks.join::<String>(&pages).map(|(_, (cents, section))| (section.clone(), *cents));
    for (section, cents) in by_section.reduce_by_key(|a, b| a + b).sort_by_key().collect()? {
        println!("{section}\t{cents}");
    }
    Ok(())
}
