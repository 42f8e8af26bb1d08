//! Connected components by label propagation. Each vertex sends the smallest id that it has received to its neighbors,
//! until no label changes.

use super::GraphFile;
use firesteel::pregel::Graph;
use firesteel::{Context, Result};

pub fn run(sc: &Context, input: &GraphFile, prints_labels: bool) -> Result<()> {
    let undirected_edges =
        input.read_edges(sc).flat_map(|&(source, (target, _))| [(source, (target, ())), (target, (source, ()))]);
    let mut graph = Graph::new(&input.read_vertices(sc).key_by(|id| *id), &undirected_edges);
    graph.run(
        |label, edges, out| {
            out.extend(edges.iter().filter(|(target, ())| target > label).map(|(target, ())| (*target, *label)))
        },
        |a, b| *a.min(b),
        super::update_minimum,
    )?;

    let labels = graph.vertices();
    if prints_labels {
        return crate::print_lines(&labels.sort_by_key().map(|(id, label)| format!("{id}\t{label}")));
    }
    println!("components\t{}", labels.filter(|(id, label)| id == label).count()?);
    Ok(())
}
