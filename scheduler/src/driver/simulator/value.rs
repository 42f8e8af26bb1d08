//! The model of a partition's records, with the versions of the stored blocks that they were computed from.

use firesteel_executor::messages::{BlockId, Checksum, RddId, ShuffleId};
use std::collections::{BTreeMap, BTreeSet};

/// What a step's closure does besides computing a function of its input.
#[derive(Clone, Copy, PartialEq)]
pub enum ClosureKind {
    Deterministic,
    /// It emits the same records in a new order each time, like an iteration over a `HashSet`.
    Reordering,
    /// Its records depend on the order of its input, like `zip_with_unique_id`.
    OrderDependent,
    /// It emits other records each time.
    Random,
}

/// A block that executors store.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Debug)]
pub enum StoredBlock {
    Cached(BlockId),
    MapOutput(ShuffleId, usize),
}

#[derive(Clone, Default)]
pub struct Value {
    /// Stands for the records in any order.
    pub content: u64,
    order: u64,
    versions: BTreeSet<(StoredBlock, Checksum)>,
}

fn hash_words(words: impl IntoIterator<Item = u64>) -> u64 {
    xxhash_rust::xxh3::xxh3_64(&Vec::from_iter(words.into_iter().flat_map(u64::to_le_bytes)))
}

impl Value {
    /// Computes `block` from `inputs`. Only a closure that is not deterministic uses `random_word`.
    pub fn compute(block: BlockId, kind: ClosureKind, inputs: &[Self], random_word: u64) -> Self {
        let input_order = hash_words(inputs.iter().map(|input| input.order));
        let content_seed = match kind {
            ClosureKind::Random => random_word,
            ClosureKind::OrderDependent => input_order,
            ClosureKind::Deterministic | ClosureKind::Reordering => 0,
        };
        let contents = inputs.iter().map(|input| input.content);
        Self {
            content: hash_words([block.0.0, block.1 as u64, content_seed].into_iter().chain(contents)),
            order: if kind == ClosureKind::Reordering { random_word } else { input_order },
            versions: inputs.iter().flat_map(|input| &input.versions).copied().collect(),
        }
    }

    pub fn get_checksum(&self) -> Checksum {
        hash_words([self.content, self.order])
    }

    /// Returns this value as a version of `block`.
    pub fn store_as(mut self, block: StoredBlock) -> Self {
        self.versions.insert((block, self.get_checksum()));
        self
    }
}

/// Returns a block of which `values` together have read two versions. Blocks of `unpersisted` RDDs do not count.
pub fn find_mixed_block(values: &[&Value], unpersisted: &BTreeSet<RddId>) -> Option<StoredBlock> {
    let is_tracked = |block| !matches!(block, StoredBlock::Cached(BlockId(rdd, _)) if unpersisted.contains(&rdd));
    let mut checksums = BTreeMap::new();
    let mut versions = values.iter().flat_map(|value| &value.versions).filter(|(block, _)| is_tracked(*block));
    versions
        .find(|(block, checksum)| *checksums.entry(*block).or_insert(*checksum) != *checksum)
        .map(|(block, _)| *block)
}
