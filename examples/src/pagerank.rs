//! The RDD paper's PageRank. Links and ranks share a partitioner, so each iteration shuffles only the contributions.

use crate::Stopwatch;
use firesteel::{Context, Result};
use std::{cmp::Reverse, path::Path};

pub fn run(sc: &Context, input: &Path, iterations: usize, stopwatch: &mut Stopwatch) -> Result<()> {
    let lines = sc.text_file(input).filter(|line| !line.starts_with('#') && !line.trim_ascii().is_empty());
    let edges =
        lines.map(|line| parse_edge(line).unwrap_or_else(|| panic!("expected two node numbers, found {line:?}")));
    let links = edges.group_by_key().cache();
    links.count()?;
    stopwatch.record_load_time();

    let mut ranks = links.map_values(|_| 1.0);
    for _ in 0..iterations {
        let contributions = links.join(&ranks).flat_map_into(|(_, (targets, rank)), out| {
            let contribution = rank / targets.len() as f64;
            out.extend(targets.iter().map(|target| (*target, contribution)));
        });
        ranks = contributions.reduce_by_key(|a, b| a + b).map_values(|sum| 0.15 + 0.85 * sum);
    }
    let top_ranks = ranks.top_by(20, |(node, rank)| (*rank, Reverse(*node)))?;
    // All iterations run as one job, so only their mean duration is known.
    let seconds = stopwatch.finish_lap();
    stopwatch.record_metric("steady_s", seconds / iterations.max(1) as f64);
    for (node, rank) in top_ranks {
        println!("{node}\t{rank:.6}");
    }
    Ok(())
}

fn parse_edge(line: &str) -> Option<(u32, u32)> {
    let mut nodes = line.split_ascii_whitespace().map(str::parse);
    nodes.next()?.ok().zip(nodes.next()?.ok())
}
