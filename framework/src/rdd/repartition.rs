//! Transformations that change the number of partitions, for any record type.

use super::shuffle::{use_partitioner, write_map_output};
use super::sources::get_slice_range;
use super::{Partitioning, Rdd, create_one_to_one_layout};
use crate::Data;
use crate::batch::Batch;
use crate::lineage::{CallSite, NarrowDependency, PartitionLayout};
use crate::partitioner::{PartitionIdPassthrough, validate_partition_count};

impl<T: Data> Rdd<T> {
    /// Merges adjacent partitions, in order and without a shuffle, so that there are at most `partitions`. All
    /// preceding operators since the last shuffle then also run in that many tasks.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// assert_eq!(sc.parallelize_into(1..=4, 4).coalesce(2).glom().collect()?, [[1, 2], [3, 4]]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn coalesce(&self, partitions: usize) -> Self {
        let call_site = CallSite::capture_caller("coalesce");
        self.with_layout(call_site, move |parent| {
            let parent_count = parent.layout.partition_count;
            let child_count = validate_partition_count(partitions.min(parent_count.max(1)))
                .map_err(|message| call_site.invalid_argument(message))?
                .min(parent_count);
            let parent_indices =
                (0..child_count).map(|index| get_slice_range(parent_count, index, child_count).collect());
            Ok(PartitionLayout::with_narrow_dependencies(
                child_count,
                [(parent.clone(), NarrowDependency::Explicit(parent_indices.collect()))],
            ))
        })
    }

    /// Shuffles the records into `partitions` partitions of about equal size.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let sizes = sc.parallelize_into(0..100, 1).repartition(4).map_partitions(|records| [records.len()]);
    /// assert_eq!(sizes.collect()?, [25; 4]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn repartition(&self, partitions: usize) -> Self {
        let call_site = CallSite::capture_caller("repartition");
        let round_robin = self.to_shuffle_input(|partition, output| {
            // Multiples of the golden ratio spread the tasks' first target partitions evenly, for any task count.
            let partition_count = output.get_partition_count();
            let fraction = (partition.index as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            let mut targets =
                (0..partition_count).cycle().skip(((u128::from(fraction) * partition_count as u128) >> 64) as usize);
            write_map_output(partition, output, |_: &Batch<T>, round_robin| {
                round_robin.fill_with(|| targets.next().expect("a cycle over a nonempty range is infinite"))
            })
        });
        let shuffled = Self::create_shuffled_rdd(
            call_site,
            vec![round_robin],
            use_partitioner(call_site, PartitionIdPassthrough(partitions)),
            (),
            |(), partition, sink| partition.read(0, sink),
        );
        shuffled.with_layout(call_site, |parent| Ok(create_one_to_one_layout(parent, Partitioning::Dropped)))
    }
}
