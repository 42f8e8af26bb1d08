//! The sizes of a shuffle's blocks, from which a front end can plan the stages that read the shuffle.

use bytes::Bytes;
use firesteel_executor::messages::MapStatus;
use serde::{Deserialize, Serialize};
use std::cmp::Reverse;

/// The exact sizes of a shuffle may take this much of the driver's memory, in equal shares for its map outputs.
const MAX_EXACT_BYTES_PER_SHUFFLE: usize = 8 << 20;
/// A summary keeps the exact sizes of at most this many blocks, which are all larger than twice the mean.
const MAX_LARGE_BLOCKS: usize = 32;

/// The size of each block of one map output.
#[derive(Serialize, Deserialize, Clone, Debug)]
pub(crate) enum BlockSizes {
    /// An encoded [`MapStatus`].
    Exact(Bytes),
    Summary {
        /// The reduce partition and size of the largest blocks.
        large_blocks: Box<[(usize, u64)]>,
        /// The total size of all other blocks.
        remaining_bytes: u64,
    },
}

impl BlockSizes {
    /// Keeps the sizes in `status`, or a summary if they exceed their share of the memory for `map_count` outputs.
    pub fn new(status: &MapStatus, map_count: usize, reducer_count: usize) -> Self {
        let encoded = status.clone().into_bytes();
        // Below this length, a summary could be larger than the exact sizes.
        let max_summary_bytes = MAX_LARGE_BLOCKS * size_of::<(usize, u64)>();
        if encoded.len() <= max_summary_bytes.max(MAX_EXACT_BYTES_PER_SHUFFLE / map_count) {
            return Self::Exact(encoded);
        }
        let total_bytes: u64 = status.iter_reducer_bytes().sum();
        let threshold_bytes = 2 * total_bytes / reducer_count as u64;
        let mut large_blocks =
            Vec::from_iter(status.iter_reducer_bytes().enumerate().filter(|(_, bytes)| *bytes > threshold_bytes));
        if large_blocks.len() > MAX_LARGE_BLOCKS {
            large_blocks.select_nth_unstable_by_key(MAX_LARGE_BLOCKS, |&(reducer, bytes)| (Reverse(bytes), reducer));
            large_blocks.truncate(MAX_LARGE_BLOCKS);
        }
        let large_bytes: u64 = large_blocks.iter().map(|(_, bytes)| bytes).sum();
        Self::Summary { large_blocks: large_blocks.into(), remaining_bytes: total_bytes - large_bytes }
    }
}

/// The encoded size of each block of a complete shuffle. A block is one map output's part of one reduce partition.
///
/// The sizes are exact unless the shuffle has millions of blocks. Then only the largest blocks of each map output are
/// exact, and its other blocks all have their mean size, rounded up. A size of 0 always means an empty block.
#[derive(Serialize, Deserialize, Clone, Debug)]
pub struct MapOutputStatistics {
    pub(crate) reducer_count: usize,
    pub(crate) map_outputs: Vec<BlockSizes>,
}

impl MapOutputStatistics {
    /// Yields, for each map output in order, its bytes for each reduce partition.
    pub fn iter_block_bytes(&self) -> impl ExactSizeIterator<Item = Vec<u64>> {
        self.map_outputs.iter().map(|sizes| match sizes {
            BlockSizes::Exact(encoded) => {
                let status = MapStatus::decode(encoded.clone()).expect("the bytes come from a `MapStatus`");
                let mut block_bytes = Vec::from_iter(status.iter_reducer_bytes());
                block_bytes.resize(self.reducer_count, 0);
                block_bytes
            }
            BlockSizes::Summary { large_blocks, remaining_bytes } => {
                let mean_bytes = remaining_bytes.div_ceil((self.reducer_count - large_blocks.len()) as u64);
                let mut block_bytes = vec![mean_bytes; self.reducer_count];
                for &(reducer, bytes) in large_blocks {
                    block_bytes[reducer] = bytes;
                }
                block_bytes
            }
        })
    }

    /// Returns the size of each reduce partition.
    pub fn sum_reducer_bytes(&self) -> Vec<u64> {
        let mut totals = vec![0; self.reducer_count];
        for block_bytes in self.iter_block_bytes() {
            for (total, bytes) in totals.iter_mut().zip(block_bytes) {
                *total += bytes;
            }
        }
        totals
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use firesteel_executor::codec;

    #[test]
    fn sizes_of_a_huge_shuffle_are_summarized_and_keep_the_largest_blocks() {
        const PARTITION_COUNT: usize = 10_000;
        let mut actual_bytes = vec![1000; PARTITION_COUNT];
        for (index, bytes) in actual_bytes.iter_mut().step_by(100).enumerate() {
            *bytes = 10_000 + index as u64;
        }
        let sizes = BlockSizes::new(&MapStatus::new(7, &actual_bytes), PARTITION_COUNT, PARTITION_COUNT);
        assert!(codec::encode(&sizes).unwrap().len() * PARTITION_COUNT < MAX_EXACT_BYTES_PER_SHUFFLE);

        let estimated_bytes =
            MapOutputStatistics { reducer_count: PARTITION_COUNT, map_outputs: vec![sizes] }.sum_reducer_bytes();
        let exact_reducers = (0..PARTITION_COUNT).filter(|index| estimated_bytes[*index] == actual_bytes[*index]);
        assert_eq!(Vec::from_iter(exact_reducers), Vec::from_iter((6800..PARTITION_COUNT).step_by(100)));
        let excess_bytes = estimated_bytes.iter().sum::<u64>() - actual_bytes.iter().sum::<u64>();
        assert!(excess_bytes < PARTITION_COUNT as u64, "{excess_bytes}");
    }

    #[test]
    fn sizes_of_the_largest_default_shuffle_are_exact() {
        let actual_bytes = Vec::from_iter((0..1024).map(|index| index << 20));
        let sizes = BlockSizes::new(&MapStatus::new(7, &actual_bytes), 1024, 1024);
        assert_eq!(
            MapOutputStatistics { reducer_count: 1024, map_outputs: vec![sizes] }.sum_reducer_bytes(),
            actual_bytes
        );
    }
}
