//! A secondary sort: partitioned by user, and sorted by user and time.

use super::{read_rows, split_fields};
use firesteel::{Context, HashPartitioner, Partitioner, Result};
use serde::{Deserialize, Serialize};
use std::path::Path;

const GAP_SECONDS: u64 = 1800;

#[derive(Serialize, Deserialize, Clone)]
struct UserPartitioner(usize);

impl Partitioner<(u32, u64)> for UserPartitioner {
    fn partitions(&self) -> usize {
        self.0
    }

    fn partition(&self, (user, _): &(u32, u64)) -> usize {
        HashPartitioner::new(self.0).partition(user)
    }
}

pub fn run(sc: &Context, input: &Path) -> Result<()> {
    let events = read_rows(sc, input).try_map(|line| {
        let [user, time, page] = split_fields(line)?;
        Ok(((user.parse::<u32>()?, time.parse::<u64>()?), page.to_string()))
    });
    let sorted_events =
        events.repartition_and_sort_within_partitions(UserPartitioner(4 * events.num_partitions()?.max(1)));
    let sessions = sorted_events.map_partitions(|events| {
        let sessions = events.chunk_by(|((a, earlier_time), _), ((b, later_time), _)| {
            a == b && later_time - earlier_time <= GAP_SECONDS
        });
        let has_checkout = |session: &[(_, String)]| session.iter().any(|(_, page)| page == "/checkout");
        Vec::from_iter(
            sessions
                .map(|session| [1, session[session.len() - 1].0.1 - session[0].0.1, u64::from(has_checkout(session))]),
        )
    });
    let [count, seconds, checkout_count] =
        sessions.reduce(|a, b| [0, 1, 2].map(|index| a[index] + b[index]))?.unwrap_or_default();
    println!("sessions\t{count}\nseconds\t{seconds}\nbuying\t{checkout_count}");
    Ok(())
}
