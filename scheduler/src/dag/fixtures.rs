//! RDD descriptors without user code, for tests of the scheduler alone.

use super::Job;
use crate::lineage::{CleanupGuard, Dependency, NarrowDependency, PartitionLayout, RddDescriptor, Shuffle};
use crate::{CallSite, ErasedPartitioner, SerializedOperator};
use bytes::Bytes;
use firesteel_executor::messages::{RddId, ShuffleId};
use std::sync::Arc;

fn create_call_site(operation: &'static str) -> CallSite {
    CallSite { operation: operation.into(), file: file!().into(), line: line!() }
}

pub fn create_rdd(id: u64, layout: PartitionLayout) -> Arc<RddDescriptor> {
    let (compute, (persistence, replacement)) = (SerializedOperator::default(), Default::default());
    Arc::new(RddDescriptor {
        id: RddId(id),
        call_site: create_call_site("step"),
        compute,
        layout,
        persistence,
        replacement,
    })
}

pub fn create_source_rdd(partition_count: usize) -> Arc<RddDescriptor> {
    create_rdd(0, PartitionLayout::for_source(vec![Bytes::new(); partition_count], 0))
}

pub fn create_mapped_rdd(parent: &Arc<RddDescriptor>) -> Arc<RddDescriptor> {
    create_rdd(
        parent.id.0 + 1,
        PartitionLayout::with_narrow_dependencies(
            parent.layout.partition_count,
            [(parent.clone(), NarrowDependency::OneToOne)],
        ),
    )
}

pub fn create_shuffled_rdd(parent: &Arc<RddDescriptor>, partition_count: usize) -> Arc<RddDescriptor> {
    let dependencies = vec![create_shuffle_dependency(ShuffleId(parent.id.0), parent, partition_count)];
    create_rdd(parent.id.0 + 1, PartitionLayout { partition_count, dependencies, ..PartitionLayout::default() })
}

pub fn create_shuffle_dependency(id: ShuffleId, parent: &Arc<RddDescriptor>, partition_count: usize) -> Dependency {
    Dependency::Wide(Arc::new(Shuffle {
        id,
        call_site: create_call_site("shuffle"),
        parent: parent.clone(),
        partitioner: ErasedPartitioner {
            partition_count,
            requested_partition_count: partition_count,
            partition_function: SerializedOperator::default(),
            partitioner: Arc::new(()),
        },
        writer: parent.compute.clone(),
        _cleanup_guard: CleanupGuard::default(),
    }))
}

/// Returns a job on every partition of `rdd`.
pub fn create_job(operator_id: u64, rdd: &Arc<RddDescriptor>) -> Job {
    let (partitions, task_function) = ((0..rdd.layout.partition_count).collect(), rdd.compute.clone());
    Job {
        call_site: create_call_site("action"),
        description: None,
        operator_id: RddId(operator_id),
        rdd: rdd.clone(),
        partitions,
        task_function,
        max_result_bytes: 1000,
        has_side_effects: false,
        series: None,
    }
}
