//! The three kinds of operator that a stage consists of, and their serialization with the record types erased.

use super::PartitionContext;
use crate::batch::{OperatorResult, Sink};
use crate::closure::{Ship, StatefulFunction, serialize_operator};
use firesteel_executor::{Record, ShuffleWriter, codec};
use firesteel_scheduler::SerializedOperator;
use serde::{Serialize, de::DeserializeOwned};

/// Computes the partitions of an RDD.
///
/// The value is serialized when the RDD is created, and deserialized once for each stage on each executor, whose tasks
/// share it. It may contain [`Broadcast`](crate::Broadcast)s and [`Accumulator`](crate::Accumulator)s.
pub trait Operator: Serialize + DeserializeOwned + Send + Sync + 'static {
    /// The record type of the RDD.
    type Output: Record;

    /// Pushes the records of `partition` to `sink`. It may be called again for the same partition, and should then push
    /// the same records.
    fn compute(&self, partition: &PartitionContext, sink: Sink<Self::Output>) -> OperatorResult;
}

/// The last operator of a map stage, which divides a partition among the reduce partitions of a shuffle.
pub trait MapOutputWriter: Serialize + DeserializeOwned + Send + Sync + 'static {
    /// Reads input 0 of `partition`, and pushes records to `output`. They must all have one type, which may differ from
    /// that of the input.
    fn write(&self, partition: &PartitionContext, output: &mut ShuffleWriter) -> OperatorResult;
}

/// The last operator of a job, which converts a partition into a result for the driver.
pub trait Action: Serialize + DeserializeOwned + Send + Sync + 'static {
    /// Reads input 0 of `partition`, and returns the task's encoded result. If its sink stops the input with
    /// [`LimitReached`](crate::operator::Interrupt::LimitReached), it must not return that interrupt.
    fn run(&self, partition: &PartitionContext) -> OperatorResult<Vec<u8>>;
}

/// The data that is serialized with the function of a built-in operator: its parameters and the user's closures.
pub(crate) trait OperatorState: Serialize + DeserializeOwned + Send + Sync + 'static {}

impl<S: Serialize + DeserializeOwned + Send + Sync + 'static> OperatorState for S {}

impl<S: OperatorState, F, T: Record> Operator for StatefulFunction<S, F, T>
where
    F: Fn(&S, &PartitionContext, Sink<T>) -> OperatorResult + Ship + Copy,
{
    type Output = T;

    #[inline(always)]
    fn compute(&self, partition: &PartitionContext, sink: Sink<T>) -> OperatorResult {
        (self.function)(&self.state, partition, sink)
    }
}

impl<F> MapOutputWriter for StatefulFunction<(), F, ()>
where
    F: Fn(&PartitionContext, &mut ShuffleWriter) -> OperatorResult + Ship + Copy,
{
    #[inline(always)]
    fn write(&self, partition: &PartitionContext, output: &mut ShuffleWriter) -> OperatorResult {
        (self.function)(partition, output)
    }
}

impl<S: OperatorState, F> Action for StatefulFunction<S, F, ()>
where
    F: Fn(&S, &PartitionContext) -> OperatorResult<Vec<u8>> + Ship + Copy,
{
    #[inline(always)]
    fn run(&self, partition: &PartitionContext) -> OperatorResult<Vec<u8>> {
        (self.function)(&self.state, partition)
    }
}

/// A deserialized [`Operator`].
pub(super) type ComputeFunction<T> = Box<dyn Fn(&PartitionContext, Sink<T>) -> OperatorResult + Send + Sync>;

/// A deserialized [`Action`] or [`MapOutputWriter`], which returns the task's encoded result.
pub(super) type TaskFunction = Box<dyn Fn(&PartitionContext) -> OperatorResult<Vec<u8>> + Send + Sync>;

pub(crate) fn serialize_rdd_operator<O: Operator>(operator: &O) -> Result<SerializedOperator, codec::Error> {
    serialize_operator(operator, |bytes| {
        let operator: O = codec::decode(bytes)?;
        let compute: ComputeFunction<O::Output> = Box::new(move |partition, sink| operator.compute(partition, sink));
        Ok(Box::new(compute))
    })
}

pub(crate) fn serialize_action<A: Action>(action: &A) -> Result<SerializedOperator, codec::Error> {
    serialize_operator(action, |bytes| {
        let action: A = codec::decode(bytes)?;
        let run: TaskFunction = Box::new(move |partition| action.run(partition));
        Ok(Box::new(run))
    })
}

pub(crate) fn serialize_map_output_writer<W: MapOutputWriter>(writer: &W) -> Result<SerializedOperator, codec::Error> {
    serialize_operator(writer, |bytes| {
        let writer: W = codec::decode(bytes)?;
        let run: TaskFunction =
            Box::new(move |partition| run_map_task(partition, &|output| writer.write(partition, output)));
        Ok(Box::new(run))
    })
}

/// Stores the map output that `write` produces, and returns its encoded status.
fn run_map_task(
    partition: &PartitionContext,
    write: &dyn Fn(&mut ShuffleWriter) -> OperatorResult,
) -> OperatorResult<Vec<u8>> {
    let target = partition.get_shuffle_target();
    let mut output = partition.task.write_shuffle(target.id, target.partition_count);
    write(&mut output)?;
    Ok(output.finish()?.into_bytes().into())
}
