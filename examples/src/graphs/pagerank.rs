//! PageRank with ranks that sum to 1. The rank of a vertex with no outgoing edges is distributed among all vertices.

use super::GraphFile;
use firesteel::pregel::{Graph, Vote};
use firesteel::{Context, Result, capture};

const DAMPING: f64 = 0.85;

pub fn run(sc: &Context, input: &GraphFile, iterations: usize) -> Result<()> {
    let (ids, edges) = (input.read_vertices(sc), input.read_edges(sc).map_values(|(target, _)| (*target, ())));
    let count = ids.count()? as f64;
    let sources = edges.map_values(|_| ()).reduce_by_key(|(), ()| ());
    let vertices = ids.map(|id| (*id, ())).left_outer_join(&sources);
    let vertices = vertices.map_values(capture!([count] move |((), has_edges)| (1.0 / *count, has_edges.is_none())));

    let mut graph = Graph::new(&vertices, &edges);
    for _ in 0..iterations {
        let dangling_rank =
            graph.vertices().filter_map(|(_, (rank, is_dangling))| is_dangling.then_some(*rank)).sum()?;
        let base = (1.0 - DAMPING + DAMPING * dangling_rank) / count;
        graph.superstep(
            |(rank, _), edges, out| out.extend(edges.iter().map(|(target, ())| (*target, rank / edges.len() as f64))),
            |a, b| a + b,
            capture!([base] move |(rank, _): &mut (f64, bool), contributions: Option<&f64>| {
                *rank = *base + DAMPING * contributions.unwrap_or(&0.0);
                Vote::Continue
            }),
        )?;
    }
    crate::print_lines(&graph.vertices().sort_by_key().map(|(id, (rank, _))| format!("{id}\t{rank:.12e}")))
}
