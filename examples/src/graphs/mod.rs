//! Graph algorithms, and the parser of their input files.

pub mod components;
pub mod pagerank;
pub mod shortest_paths;
pub mod triangles;

use firesteel::pregel::Vote;
use firesteel::{Context, Rdd};
use std::path::PathBuf;

/// The target vertex and the weight of an edge.
type Edge = (u64, f64);

/// The path and format of a graph file.
#[derive(clap::Args)]
pub struct GraphFile {
    /// Lines of `source target`, `source target weight` or a single vertex; `#` and `%` start comments
    edges: PathBuf,
    /// Read adjacency lists: each line is a vertex followed by all of its targets
    #[arg(long)]
    adjacency: bool,
}

impl GraphFile {
    /// Returns the edges, keyed by source vertex.
    pub fn read_edges(&self, sc: &Context) -> Rdd<(u64, Edge)> {
        self.read_rows(sc).flat_map_values(|edge| *edge)
    }

    /// Returns the distinct vertex ids.
    pub fn read_vertices(&self, sc: &Context) -> Rdd<u64> {
        self.read_rows(sc)
            .flat_map(|(source, edge)| [Some(*source), edge.map(|(target, _)| target)].into_iter().flatten())
            .distinct()
    }

    fn read_rows(&self, sc: &Context) -> Rdd<(u64, Option<Edge>)> {
        let is_adjacency = self.adjacency;
        sc.text_file(&self.edges).try_flat_map_into(firesteel::capture!([is_adjacency] move |line, out| {
            let format_parse_error = || format!("expected vertex numbers, found {line:?}; start a title or a header with #");
            let data = line.split(['#', '%']).next().unwrap_or_default();
            let mut fields = data.split([' ', '\t', ',', ';', '|', '"']).filter(|field| !field.is_empty());
            let parse_vertex = |field: &str| field.parse::<u64>().map_err(|_| format_parse_error());
            let Some(source) = fields.next().map(parse_vertex).transpose()? else { return Ok(()) };
            let target = fields.next().map(parse_vertex).transpose()?;
            let weight = if *is_adjacency { None } else { fields.next() };
            let weight = weight.map_or(Ok(1.0), str::parse).map_err(|_| format_parse_error())?;
            out.push((source, target.map(|target| (target, weight))));
            for field in fields {
                if !*is_adjacency {
                    return Err(format!("{line:?} is not a single edge; for adjacency lists, pass --adjacency").into());
                }
                out.push((source, Some((parse_vertex(field)?, 1.0))));
            }
            Ok(())
        }))
    }
}

/// Replaces `value` with `min_message` if that is smaller. The vertex then stays active, to send its new value.
fn update_minimum<T: PartialOrd + Copy>(value: &mut T, min_message: Option<&T>) -> Vote {
    match min_message {
        Some(message) if message < value => {
            *value = *message;
            Vote::Continue
        }
        _ => Vote::Halt,
    }
}
