//! Single-source shortest paths. A vertex whose distance has decreased sends each neighbor the length of the path
//! through it.

use super::GraphFile;
use firesteel::pregel::Graph;
use firesteel::{Context, Result, capture};

pub fn run(sc: &Context, input: &GraphFile, source: u64) -> Result<()> {
    // With a cycle of negative weight, the vertices would never halt.
    let edges = input.read_edges(sc).try_filter(|(from, (to, weight))| match *weight >= 0.0 {
        true => Ok(true),
        false => Err(format!("the edge from {from} to {to} has weight {weight}; weights must be 0 or more").into()),
    });
    let initialize_distance =
        capture!([source] move |id: &u64| (*id, if *id == *source { 0.0 } else { f64::INFINITY }));
    let mut graph = Graph::new(&input.read_vertices(sc).map(initialize_distance), &edges);
    if graph.vertices().lookup(&source)?.is_empty() {
        return Err(format!("the graph has no vertex {source}").into());
    }
    graph.run(
        |distance, edges, out| {
            if distance.is_finite() {
                out.extend(edges.iter().map(|(target, weight)| (*target, distance + weight)));
            }
        },
        |a, b| a.min(*b),
        super::update_minimum,
    )?;
    crate::print_lines(&graph.vertices().sort_by_key().map(|(id, distance)| format!("{id}\t{distance}")))
}
