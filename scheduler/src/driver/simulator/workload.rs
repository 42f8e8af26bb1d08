//! Random lineages, and the answers that they should give.

use super::value::{ClosureKind, Value};
use crate::dag::fixtures;
use crate::lineage::{Dependency, NarrowDependency, PartitionLayout, RddDescriptor};
use bytes::Bytes;
use fastrand::Rng;
use firesteel_executor::StorageLevel;
use firesteel_executor::messages::{BlockId, RddId, ShuffleId};
use std::{collections::BTreeMap, sync::Arc};

pub struct Workload {
    /// Parents before children.
    pub rdds: Vec<Arc<RddDescriptor>>,
    /// By RDD id.
    pub closure_kinds: Vec<ClosureKind>,
    expected_values: BTreeMap<BlockId, Value>,
}

impl Workload {
    pub fn random(random: &mut Rng) -> Self {
        let mut rdds =
            vec![fixtures::create_rdd(0, PartitionLayout::for_source(vec![Bytes::new(); random.usize(1..7)], 0))];
        for id in 1..random.u64(2..9) {
            let recent = |random: &mut Rng| rdds[random.usize(rdds.len().saturating_sub(2)..rdds.len())].clone();
            let parents = Vec::from_iter((0..random.usize(1..=2)).map(|_| recent(random)));
            let partitions = if random.bool() { parents[0].layout.partition_count } else { random.usize(1..7) };
            let mut dependency = |(number, parent): (u64, Arc<RddDescriptor>)| {
                if parent.layout.partition_count == partitions && random.u8(..4) > 0 {
                    Dependency::Narrow(parent, NarrowDependency::OneToOne)
                } else if random.u8(..4) == 0 {
                    // Several partitions may read the same one of the parent, as in `cartesian`.
                    let lists = (0..partitions).map(|_| vec![random.usize(..parent.layout.partition_count)]).collect();
                    Dependency::Narrow(parent, NarrowDependency::Explicit(lists))
                } else {
                    fixtures::create_shuffle_dependency(ShuffleId(100 + id * 2 + number), &parent, partitions)
                }
            };
            let dependencies = (0..).zip(parents).map(&mut dependency).collect();
            rdds.push(fixtures::create_rdd(
                id,
                PartitionLayout { partition_count: partitions, dependencies, ..PartitionLayout::default() },
            ));
        }
        for rdd in &rdds {
            let levels =
                [None, None, None, Some(StorageLevel::MEMORY_ONLY), Some(StorageLevel::DISK_ONLY.replicated())];
            *rdd.persistence.level.lock() = random.choice(levels).flatten();
        }
        use ClosureKind::{Deterministic, OrderDependent, Random, Reordering};
        let mixtures = [
            [Deterministic, OrderDependent, Deterministic],
            [Deterministic, Deterministic, Reordering],
            [Deterministic, OrderDependent, Reordering],
            [Deterministic, Deterministic, Random],
        ];
        let mixture = mixtures[random.usize(..mixtures.len())];
        let closure_kinds = rdds.iter().map(|_| mixture[random.usize(..mixture.len())]).collect();
        let mut workload = Self { rdds, closure_kinds, expected_values: BTreeMap::new() };
        workload.compute_expected_values();
        workload
    }

    /// Returns whether every block has the same checksum each time that it is computed.
    pub fn is_deterministic(&self) -> bool {
        !self.has_closure(ClosureKind::Random) && !self.has_closure(ClosureKind::Reordering)
    }

    fn has_closure(&self, kind: ClosureKind) -> bool {
        self.closure_kinds.contains(&kind)
    }

    fn compute_expected_values(&mut self) {
        for (rdd, kind) in self.rdds.iter().zip(&self.closure_kinds) {
            for partition in 0..rdd.layout.partition_count {
                let mut inputs = Vec::new();
                for dependency in &rdd.layout.dependencies {
                    let partitions = match dependency {
                        Dependency::Narrow(_, mapping) => Vec::from_iter(mapping.get_parent_partitions(partition)),
                        Dependency::Wide(shuffle) => Vec::from_iter(0..shuffle.parent.layout.partition_count),
                    };
                    let parent = dependency.get_parent().id;
                    inputs.extend(
                        partitions.into_iter().map(|index| self.expected_values[&BlockId(parent, index)].clone()),
                    );
                }
                let block = BlockId(rdd.id, partition);
                self.expected_values.insert(block, Value::compute(block, *kind, &inputs, 0));
            }
        }
    }

    /// Returns the content of each partition of `rdd`, unless that can differ from one run to the next.
    pub fn get_expected_contents(&self, rdd: RddId) -> Option<Vec<u64>> {
        let depends_on_order =
            self.has_closure(ClosureKind::Reordering) && self.has_closure(ClosureKind::OrderDependent);
        let values = self.expected_values.range(BlockId(rdd, 0)..=BlockId(rdd, usize::MAX));
        (!self.has_closure(ClosureKind::Random) && !depends_on_order)
            .then(|| values.map(|(_, value)| value.content).collect())
    }
}
