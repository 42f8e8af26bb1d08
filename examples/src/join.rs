use firesteel::{CompactString, Context, Result};
use std::path::Path;

pub fn run(sc: &Context, orders: &Path, customers: &Path) -> Result<()> {
    let read_rows = |path| sc.text_file(path).filter(|line| !line.trim_ascii().is_empty());
    let orders = read_rows(orders).map(|line| {
        parse_order(line).unwrap_or_else(|| panic!("expected order, customer and cents between tabs, found {line:?}"))
    });
    let customers = read_rows(customers).map(|line| {
        parse_customer(line).unwrap_or_else(|| panic!("expected customer, a tab and region, found {line:?}"))
    });

    let by_region = orders.join(&customers).map(|(_, (cents, region))| (region.clone(), *cents));
    let mut sums = by_region.reduce_by_key(|a, b| a + b).collect()?;
    sums.sort();
    sums.iter().for_each(|(region, cents)| println!("{region}\t{cents}"));
    Ok(())
}

fn parse_order(line: &str) -> Option<(u32, i64)> {
    let mut fields = line.split('\t').skip(1).map(str::trim_ascii);
    fields.next()?.parse().ok().zip(fields.next()?.parse().ok())
}

fn parse_customer(line: &str) -> Option<(u32, CompactString)> {
    let (id, region) = line.split_once('\t')?;
    Some((id.trim_ascii().parse().ok()?, region.trim_ascii().into()))
}
