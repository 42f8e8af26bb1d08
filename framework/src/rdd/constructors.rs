//! The public constructors of RDDs and jobs from operators.

use super::node::RddNode;
use super::partitions::validate_partition_index;
use super::shuffle::create_shuffle_dependency;
use super::{JobOptions, Rdd, submit_job};
use crate::batch::{Interrupt, MAX_BATCH_SIZE, OperatorResult, Sink};
use crate::jobs::get_job_properties;
use crate::lineage::{CallSite, Dependency, NarrowDependency, PartitionLayout, RddDescriptor, encode_splits};
use crate::partitioner::{PartitionIdPassthrough, erase_partitioner, validate_partition_count};
use crate::pipeline::{
    Action, MapOutputWriter, Operator, PartitionContext, serialize_action, serialize_map_output_writer,
};
use crate::{Context, Result};
use bytes::Bytes;
use firesteel_executor::{Record, codec};
use firesteel_scheduler::{MapOutputStatistics, SerializedOperator};
use serde::{Deserialize, Serialize};
use std::sync::Arc;

/// One partition of a source.
#[derive(Clone, Default, Debug)]
pub struct Split<S> {
    /// The value that [`PartitionContext::decode_split`] returns, such as a path and a byte range.
    pub input: S,
    /// The estimated size of the partition. The total selects the default partition count of later shuffles.
    pub size_bytes: u64,
    /// The hosts on which the partition should be computed, or none if any host will do.
    pub preferred_hosts: Vec<String>,
}

/// A dependency of the RDD that [`create_rdd`] creates.
pub struct Input {
    parent: Arc<RddNode>,
    shuffle: Option<ShuffleInput>,
}

struct ShuffleInput {
    partition_count: usize,
    writer: Result<SerializedOperator, codec::Error>,
}

impl Input {
    /// Creates a narrow dependency: each partition reads the partition of `parent` with the same index, in its own task.
    pub fn narrow<T: Record>(parent: &Rdd<T>) -> Self {
        Self { parent: parent.node.clone(), shuffle: None }
    }

    /// Creates a shuffle with `partition_count` reduce partitions. `writer` runs on each partition of `parent`. Each
    /// partition reads the records that were pushed to its index, in the order of the partitions of `parent`.
    pub fn shuffle<T: Record>(parent: &Rdd<T>, partition_count: usize, writer: impl MapOutputWriter) -> Self {
        let shuffle = ShuffleInput { partition_count, writer: serialize_map_output_writer(&writer) };
        Self { parent: parent.node.clone(), shuffle: Some(shuffle) }
    }
}

/// Creates an RDD with no parent, and one partition for each of `splits`. `name` identifies it in errors and reports.
#[track_caller]
pub fn create_source<S: Serialize + Send + Sync + 'static, O: Operator>(
    context: &Context,
    name: &'static str,
    splits: impl IntoIterator<Item = Split<S>>,
    operator: O,
) -> Rdd<O::Output> {
    let call_site = CallSite::capture_caller(name);
    let splits = Vec::from_iter(splits);
    let compute_layout = move |_: &[Arc<RddDescriptor>]| {
        validate_partition_count(splits.len().max(1)).map_err(|message| call_site.invalid_argument(message))?;
        let inputs = encode_splits(call_site, splits.iter().map(|split| &split.input))?;
        let size_bytes = splits.iter().map(|split| split.size_bytes).fold(0, u64::saturating_add);
        let preferred_hosts = splits.iter().map(|split| split.preferred_hosts.clone()).collect();
        Ok(PartitionLayout { preferred_hosts, ..PartitionLayout::for_source(inputs, size_bytes) })
    };
    Rdd::from_operator(context, call_site, Vec::new(), Box::new(compute_layout), &BatchSizeCheck(operator))
}

/// Creates an RDD whose `operator` reads `inputs` by their indices, with [`PartitionContext::read`]. `name` identifies
/// it in errors and reports.
///
/// There must be at least one input, and all must have the same partition count. Otherwise every action fails.
#[track_caller]
pub fn create_rdd<O: Operator>(
    context: &Context,
    name: &'static str,
    inputs: impl IntoIterator<Item = Input>,
    operator: O,
) -> Rdd<O::Output> {
    let call_site = CallSite::capture_caller(name);
    let (parents, shuffles): (Vec<_>, Vec<_>) = inputs.into_iter().map(|input| (input.parent, input.shuffle)).unzip();
    let layout_context = context.clone();
    let compute_layout =
        move |parents: &[Arc<RddDescriptor>]| create_layout(&layout_context, call_site, parents, &shuffles);
    Rdd::from_operator(context, call_site, parents, Box::new(compute_layout), &BatchSizeCheck(operator))
}

/// Runs `action` on each of `partitions` of `rdd`, and returns the results in that order. `name` identifies the job in
/// errors and reports.
///
/// `action` may run more than once for a partition, even concurrently, so it should have no side effects.
#[track_caller]
pub fn run_job<T: Record>(
    rdd: &Rdd<T>,
    name: &'static str,
    partitions: impl IntoIterator<Item = usize>,
    action: impl Action,
) -> Result<Vec<Bytes>> {
    let call_site = CallSite::capture_caller(name);
    let partition_count = rdd.num_partitions()?;
    let validate_index = |partition| validate_partition_index(call_site, partition, partition_count);
    let partitions = partitions.into_iter().map(validate_index).collect::<Result<_>>()?;
    let options = JobOptions { partitions: Some(partitions), ..JobOptions::default() };
    submit_job(&rdd.node, call_site, options, serialize_action(&action))
}

/// Runs the map stage of each shuffle that `rdd` reads directly, and returns the sizes of their outputs in input order.
/// Later jobs on `rdd` reuse those outputs.
pub fn run_map_stages<T: Record>(rdd: &Rdd<T>) -> Result<Vec<MapOutputStatistics>> {
    let mut statistics = Vec::new();
    for dependency in &rdd.node.get_descriptor()?.layout.dependencies {
        if let Dependency::Wide(shuffle) = dependency {
            statistics.push(rdd.context().driver().run_map_stage(shuffle.clone(), get_job_properties())?);
        }
    }
    Ok(statistics)
}

fn create_layout(
    context: &Context,
    call_site: CallSite,
    parents: &[Arc<RddDescriptor>],
    shuffles: &[Option<ShuffleInput>],
) -> Result<PartitionLayout> {
    let mut layout = PartitionLayout::default();
    let mut partition_counts = Vec::new();
    for (parent, shuffle) in parents.iter().zip(shuffles) {
        layout.shuffle_partition_count = layout.shuffle_partition_count.max(parent.layout.shuffle_partition_count);
        let Some(ShuffleInput { partition_count, writer }) = shuffle else {
            partition_counts.push(parent.layout.partition_count);
            layout.dependencies.push(Dependency::Narrow(parent.clone(), NarrowDependency::OneToOne));
            continue;
        };
        let writer = writer.as_ref().map_err(|error| call_site.invalid_argument(error))?.clone();
        let partitioner = erase_partitioner(&PartitionIdPassthrough(*partition_count))
            .map_err(|message| call_site.invalid_argument(message))?;
        partition_counts.push(*partition_count);
        layout.dependencies.push(create_shuffle_dependency(context, call_site, parent, partitioner, writer));
    }
    match partition_counts[..] {
        [] => Err(call_site.invalid_argument("there are no inputs; use create_source")),
        [partition_count, ref other_counts @ ..] if other_counts.iter().all(|count| *count == partition_count) => {
            Ok(PartitionLayout { partition_count, ..layout })
        }
        _ => Err(call_site.invalid_argument(format!(
            "the inputs have {partition_counts:?} partitions; expected the same count for each"
        ))),
    }
}

/// Fails the task if an operator from another crate emits an oversized batch, because consumers have fixed-size buffers.
#[derive(Serialize, Deserialize)]
#[serde(transparent)]
struct BatchSizeCheck<O>(O);

impl<O: Operator> Operator for BatchSizeCheck<O> {
    type Output = O::Output;

    fn compute(&self, partition: &PartitionContext, sink: Sink<O::Output>) -> OperatorResult {
        self.0.compute(partition, &mut |batch| match batch.len() {
            ..=MAX_BATCH_SIZE => partition.check_preemption().and_then(|()| sink(batch)),
            record_count => Err(Interrupt::invalid_argument(format!(
                "the operator emitted a batch of {record_count} records; expected at most {MAX_BATCH_SIZE}"
            ))),
        })
    }
}
