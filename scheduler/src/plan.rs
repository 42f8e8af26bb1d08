//! The plan of a stage's operators, which the driver builds and sends to executors.

use crate::lineage::{Dependency, InputCheck, NarrowDependency, RddDescriptor, Shuffle};
use crate::{BroadcastBlock, SerializedOperator};
use bytes::Bytes;
use firesteel_executor::messages::{BroadcastId, RddId, ShuffleId};
use firesteel_executor::{StorageLevel, codec};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Weak};

/// The operators that each task of a stage runs as one pipeline.
#[derive(Serialize, Deserialize)]
pub struct StagePlan {
    /// The stage's last RDD, and its ancestors through narrow dependencies.
    pub rdds: BTreeMap<RddId, OperatorNode>,
    /// The last operator, which consumes a partition and returns the task's result.
    pub task_function: OperatorNode,
    /// The shuffle that the stage writes, if it is a map stage.
    pub shuffle_target: Option<ShuffleTarget>,
    /// The broadcasts that the operators refer to.
    pub broadcasts: Vec<BroadcastId>,
}

/// One operator of a [`StagePlan`], and its inputs.
#[derive(Serialize, Deserialize)]
pub struct OperatorNode {
    /// The id of the RDD that the operator computes, or the operator id of a task function.
    pub id: RddId,
    /// `None` if every partition is cached.
    pub function: Option<SerializedOperator>,
    /// The level at which the operator's output is cached.
    pub storage_level: Option<StorageLevel>,
    /// One input for each dependency of the RDD.
    pub inputs: Vec<OperatorInput>,
    /// Set if the task reports the checksum of each parent partition that this operator reads.
    pub input_check: Option<RecordOrder>,
}

impl OperatorNode {
    fn new(
        id: RddId,
        function: Option<SerializedOperator>,
        storage_level: Option<StorageLevel>,
        inputs: Vec<OperatorInput>,
    ) -> Self {
        Self { id, function, storage_level, inputs, input_check: None }
    }
}

/// Whether a checksum depends on the order of the records.
#[derive(Serialize, Deserialize, Clone, Copy, PartialEq)]
pub enum RecordOrder {
    /// The same records in another order have another checksum.
    Checked,
    /// The same records have the same checksum in any order.
    Ignored,
}

/// The source of an operator's input records.
#[derive(Serialize, Deserialize)]
pub enum OperatorInput {
    /// Partitions of another operator of the same plan.
    Rdd(RddId, NarrowDependency),
    /// One reduce partition of a shuffle.
    Shuffle(ShuffleId),
}

/// The shuffle that a map stage writes.
#[derive(Serialize, Deserialize)]
pub struct ShuffleTarget {
    /// The id of the shuffle.
    pub id: ShuffleId,
    /// The number of reduce partitions.
    pub partition_count: usize,
    /// The function that assigns keys to reduce partitions.
    pub partition_function: SerializedOperator,
}

/// A serialized stage plan, and the data that the scheduler needs about it.
pub(crate) struct Plan {
    pub bytes: Bytes,
    pub broadcasts: BTreeMap<BroadcastId, Arc<BroadcastBlock>>,
    /// The descriptor of each RDD at planning time. A later checkpoint does not change it.
    pub rdds: BTreeMap<RddId, Arc<RddDescriptor>>,
    /// The descriptors in `rdds`, for attempts that may outlive the plan.
    pub weak_rdds: WeakRdds,
    /// The RDDs that were fully cached at planning time. Their ancestors are omitted, so a plan does not grow with its
    /// lineage.
    pub fully_cached_rdds: BTreeSet<RddId>,
    /// The shuffles that the stage reads or writes.
    pub shuffles: BTreeSet<ShuffleId>,
    /// The RDDs that had a storage level at planning time.
    pub persisted_rdds: BTreeSet<RddId>,
    /// Whether the stage computes an RDD that starts an external program.
    pub has_side_effects: bool,
}

/// The descriptors of a plan's RDDs. They are weak, because the cleaner counts strong references.
#[derive(Clone)]
pub(crate) struct WeakRdds(Arc<[Weak<RddDescriptor>]>);

impl WeakRdds {
    /// Returns whether one of the RDDs has been checkpointed since the plan was built.
    pub fn predates_checkpoint(&self) -> bool {
        self.0.iter().filter_map(Weak::upgrade).any(|rdd| rdd.replacement.get().is_some())
    }
}

impl Plan {
    /// Pipelines `last_rdd`, its ancestors through narrow dependencies, and `task_function`.
    pub fn new(
        last_rdd: &Arc<RddDescriptor>,
        (task_function_id, task_function): (RddId, &SerializedOperator),
        output_shuffle: Option<&Shuffle>,
        is_cached: impl Fn(&RddDescriptor) -> bool,
    ) -> Self {
        let (mut operators, mut rdds, mut broadcasts) = (BTreeMap::new(), BTreeMap::new(), BTreeMap::new());
        let (mut fully_cached_rdds, mut shuffles) =
            (BTreeSet::new(), BTreeSet::from_iter(output_shuffle.map(|shuffle| shuffle.id)));
        let mut include_operator = |serialized_operator: &SerializedOperator| {
            broadcasts.extend(serialized_operator.broadcasts.iter().map(|block| (block.id, block.clone())));
            serialized_operator.clone()
        };
        let mut has_side_effects = false;
        let mut unvisited = vec![last_rdd];
        while let Some(rdd) = unvisited.pop().map(RddDescriptor::resolve_replacement) {
            if rdds.contains_key(&rdd.id) {
                continue;
            }
            rdds.insert(rdd.id, rdd.clone());
            let mut operator = OperatorNode::new(rdd.id, None, rdd.persistence.get_effective_level(), Vec::new());
            if is_cached(rdd) {
                fully_cached_rdds.insert(rdd.id);
            } else {
                has_side_effects |= rdd.layout.has_side_effects;
                operator.function = Some(include_operator(&rdd.compute));
                operator.input_check = rdd.layout.input_check.as_ref().map(|check| match check {
                    InputCheck::SameRecords => RecordOrder::Ignored,
                    InputCheck::SameSequence(_) => RecordOrder::Checked,
                });
                operator.inputs.extend(rdd.layout.dependencies.iter().map(|dependency| match dependency {
                    Dependency::Narrow(parent, narrow_dependency) => {
                        unvisited.push(parent);
                        OperatorInput::Rdd(parent.id, narrow_dependency.clone())
                    }
                    Dependency::Wide(shuffle) => {
                        shuffles.insert(shuffle.id);
                        OperatorInput::Shuffle(shuffle.id)
                    }
                }));
            }
            operators.insert(rdd.id, operator);
        }
        let inputs = vec![OperatorInput::Rdd(last_rdd.id, NarrowDependency::OneToOne)];
        let task_function = OperatorNode::new(task_function_id, Some(include_operator(task_function)), None, inputs);
        let output_shuffle = output_shuffle.map(|Shuffle { id, partitioner, .. }| ShuffleTarget {
            id: *id,
            partition_count: partitioner.partition_count,
            partition_function: include_operator(&partitioner.partition_function),
        });
        let persisted_rdds = operators
            .values()
            .filter(|operator| operator.storage_level.is_some())
            .map(|operator| operator.id)
            .collect();
        let operators = StagePlan {
            rdds: operators,
            task_function,
            shuffle_target: output_shuffle,
            broadcasts: broadcasts.keys().copied().collect(),
        };
        let bytes = codec::encode(&operators).expect("a plan holds only ids and bytes").into();
        let weak_rdds = WeakRdds(rdds.values().map(Arc::downgrade).collect());
        Self { bytes, broadcasts, rdds, weak_rdds, fully_cached_rdds, shuffles, persisted_rdds, has_side_effects }
    }
}
