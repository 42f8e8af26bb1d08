//! Partitioners, which map keys to partitions.

mod hash;
mod range;

pub use hash::HashPartitioner;
pub(crate) use hash::compute_stable_hash;
pub use range::RangePartitioner;

use crate::Data;
use crate::closure::{deserialize_operator, serialize_operator};
use firesteel_scheduler::ErasedPartitioner;
use serde::{Deserialize, Serialize};
use std::{any::Any, sync::Arc};

/// Assigns keys to partitions. Two RDDs whose partitioners have the same type and equal fields are joined without a
/// shuffle.
///
/// ```
/// # let sc = firesteel::Context::local(2);
/// #[derive(Clone, serde::Serialize, serde::Deserialize)]
/// struct Parity;
///
/// impl firesteel::Partitioner<u32> for Parity {
///     fn partitions(&self) -> usize {
///         2
///     }
///     fn partition(&self, key: &u32) -> usize {
///         *key as usize % 2
///     }
/// }
///
/// let pairs = sc.parallelize(1..=4_u32).map(|n| (*n, ())).partition_by(Parity);
/// assert_eq!(pairs.keys().collect()?, [2, 4, 1, 3]);
/// # Ok::<(), firesteel::Error>(())
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a partitioner for keys of type `{K}`",
    note = "pass a number of partitions as a `usize`, a `RangePartitioner`, or your own `Partitioner<{K}>`"
)]
pub trait Partitioner<K>: Data {
    /// Returns the number of partitions, which must be at least 1.
    fn partitions(&self) -> usize;

    /// Returns the partition index of `key`, which must be less than [`partitions`](Self::partitions). Equal keys must
    /// get the same index in every process.
    fn partition(&self, key: &K) -> usize;
}

/// A partitioner for keys that are already partition indices. The field is the partition count.
#[derive(Serialize, Deserialize, Clone)]
pub(crate) struct PartitionIdPassthrough(pub usize);

impl Partitioner<usize> for PartitionIdPassthrough {
    fn partitions(&self) -> usize {
        self.0
    }

    fn partition(&self, key: &usize) -> usize {
        *key
    }
}

/// A partitioner on an executor. It writes the partition index of each key of a batch to the output slice.
pub(crate) type PartitionFunction<K> = Box<dyn Fn(&[&K], &mut [usize]) + Send + Sync>;

/// Serializes `partitioner` for the lineage. Its partition function deserializes to a [`PartitionFunction`].
pub(crate) fn erase_partitioner<K: 'static, P: Partitioner<K>>(partitioner: &P) -> Result<ErasedPartitioner, String> {
    let partition_count = validate_partition_count(partitioner.partitions())?;
    let partition_function = serialize_operator(partitioner, |bytes| {
        let partitioner: P = firesteel_executor::codec::decode(bytes)?;
        let partition_function: PartitionFunction<K> = Box::new(move |keys, targets| {
            targets.iter_mut().zip(keys).for_each(|(target, key)| *target = partitioner.partition(key))
        });
        Ok(Box::new(partition_function))
    });
    // A `usize` must compare equal to the `HashPartitioner` that it stands for. Both have the same encoding.
    let hash_partitioner =
        (partitioner as &dyn Any).is::<usize>().then(|| Arc::new(HashPartitioner::new(partition_count)) as _);
    Ok(ErasedPartitioner {
        partition_count,
        requested_partition_count: partition_count,
        partition_function: partition_function.map_err(|error| error.to_string())?,
        partitioner: hash_partitioner.unwrap_or_else(|| Arc::new(partitioner.clone()) as _),
    })
}

/// Evaluates `partitioner` for `key` in the driver.
pub(crate) fn find_key_partition<K: 'static>(partitioner: &ErasedPartitioner, key: &K) -> Result<usize, String> {
    let ErasedPartitioner { partition_count, partition_function, .. } = partitioner;
    let partition_function =
        deserialize_operator(partition_function, &partition_function.broadcasts).map_err(|error| error.to_string())?;
    let partition_function = partition_function
        .downcast_ref::<PartitionFunction<K>>()
        .expect("the partitioner of an RDD has the RDD's key type");
    let mut partition = 0;
    partition_function(&[key], std::slice::from_mut(&mut partition));
    if partition < *partition_count {
        Ok(partition)
    } else {
        Err(format_partition_out_of_range(partition, *partition_count))
    }
}

#[cold]
pub(crate) fn format_partition_out_of_range(partition: usize, partition_count: usize) -> String {
    format!("the partitioner chose partition {partition}, but has only {partition_count} partitions, numbered from 0")
}

/// Rejects a partition count of 0, which would drop every record, and one that would exhaust the driver's memory.
pub(crate) fn validate_partition_count(partition_count: usize) -> Result<usize, String> {
    const MAX_PARTITIONS: usize = 1 << 20;
    match partition_count {
        1..=MAX_PARTITIONS => Ok(partition_count),
        _ => Err(format!("an RDD cannot have {partition_count} partitions; choose from 1 to {MAX_PARTITIONS}")),
    }
}
