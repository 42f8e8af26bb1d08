//! HaLoop's descendant query. The edges are loop-invariant, so they are partitioned and cached once and never shuffled
//! again.

use crate::GraphFile;
use firesteel::{Context, Result};

pub fn run(sc: &Context, input: &GraphFile, start: u64) -> Result<()> {
    let edges = input.read_edges(sc).map_values(|(target, _)| *target).group_by_key().cache();
    let mut frontier = sc.parallelize([(start, ())]);
    let mut visited = sc.empty_rdd();
    // The loop reaches its fixed point when an iteration finds no new vertex.
    loop {
        let reached = edges
            .join(&frontier)
            .flat_map_into(|(_, (targets, ())), out| out.extend(targets.iter().map(|id| (*id, ()))));
        frontier = reached.reduce_by_key(|(), ()| ()).subtract_by_key(&visited).cache();
        if frontier.count()? == 0 {
            return crate::print_lines(&visited.keys().sorted().map(u64::to_string));
        }
        visited = visited.union(&frontier).cache();
    }
}
