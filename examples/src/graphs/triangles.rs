//! Triangle counting. Each edge is directed away from its endpoint of lower degree, which keeps every adjacency list
//! short even in a skewed graph. A triangle is then one edge plus a common target of both of its endpoints.

use super::GraphFile;
use firesteel::{Context, Result};

pub fn run(sc: &Context, input: &GraphFile) -> Result<()> {
    let edges =
        input.read_edges(sc).filter_map(|&(a, (b, _))| (a != b).then_some((a.min(b), a.max(b)))).distinct().cache();
    let degrees = edges.flat_map(|&(a, b)| [(a, 1_u64), (b, 1)]).reduce_by_key(|a, b| a + b).cache();
    let oriented_edges = edges
        .join(&degrees)
        .map(|&(a, (b, degree))| (b, (degree, a)))
        .join(&degrees)
        .map(|&(b, ((degree_of_a, a), degree))| if (degree_of_a, a) < (degree, b) { (a, b) } else { (b, a) });
    let targets = oriented_edges.group_by_key().map_values(|targets| sort_ids(targets.clone())).cache();

    let source_lists = targets.flat_map_into(|(_, targets), out| {
        out.extend(targets.iter().filter(|_| targets.len() > 1).map(|target| (*target, targets.clone())));
    });
    let common_counts = source_lists.join(&targets).map(|(_, (source_targets, own_targets))| {
        source_targets.iter().filter(|vertex| own_targets.binary_search(vertex).is_ok()).count()
    });
    println!("triangles\t{}", common_counts.sum()?);
    Ok(())
}

fn sort_ids(mut ids: Vec<u64>) -> Vec<u64> {
    ids.sort_unstable();
    ids
}
