//! The only wide primitive. It brings all records of a key into one partition, and shuffles only the inputs that do not
//! already have the result's partitioner.

use super::node::RddNode;
use super::{OperatorState, Partitioning, Rdd, create_one_to_one_layout};
use crate::batch::{Batch, Interrupt, MAX_BATCH_SIZE, OperatorResult, Sink};
use crate::closure::StatefulFunction;
use crate::lineage::{CallSite, Dependency, NarrowDependency, PartitionLayout, RddDescriptor, Shuffle};
use crate::partitioner::{erase_partitioner, format_partition_out_of_range};
use crate::pipeline::{PartitionContext, serialize_map_output_writer};
use crate::{Config, Context, Data, HashPartitioner, Key, Partitioner, Result, Ship};
use firesteel_executor::ShuffleWriter;
use firesteel_executor::messages::{CleanupTarget, ShuffleId};
use firesteel_scheduler::{ErasedPartitioner, SerializedOperator, allocate_id};
use std::sync::Arc;

/// Selects a keyed operation's partitioner from its inputs. It is called at the first action.
pub(super) type PartitionerSelector = Box<dyn Fn(&[Arc<RddDescriptor>]) -> Result<ErasedPartitioner> + Send + Sync>;

/// Selects the `partitioner` that the user passed.
pub(super) fn use_partitioner<K: 'static>(
    call_site: CallSite,
    partitioner: impl Partitioner<K>,
) -> PartitionerSelector {
    Box::new(move |_| erase_partitioner(&partitioner).map_err(|message| call_site.invalid_argument(message)))
}

/// Selects the input partitioner with the most partitions, so that this input needs no shuffle. Selects a hash
/// partitioner if there is none, or if it has far fewer partitions than the largest input.
pub(super) fn select_default_partitioner<K: Key>(call_site: CallSite) -> PartitionerSelector {
    Box::new(move |inputs| {
        let layouts = || inputs.iter().map(|input| &input.layout);
        let max_partition_count = layouts().map(|layout| layout.partition_count).max().unwrap_or(0);
        let existing = layouts()
            .rev()
            .filter_map(|layout| layout.partitioner.as_ref())
            .max_by_key(|candidate| candidate.partition_count);
        if let Some(existing) = existing.filter(|candidate| {
            max_partition_count <= Config::DEFAULT.default_parallelism
                || candidate.partition_count * 10 > max_partition_count
        }) {
            return Ok(existing.clone());
        }
        let partitions = layouts().map(|layout| layout.shuffle_partition_count).max().filter(|count| *count > 0);
        erase_partitioner::<K, _>(&HashPartitioner::new(partitions.unwrap_or(Config::DEFAULT.default_parallelism)))
            .map_err(|message| call_site.invalid_argument(message))
    })
}

/// Selects the first input's partitioner if it has one, and otherwise the default.
pub(super) fn select_first_or_default_partitioner<K: Key>(call_site: CallSite) -> PartitionerSelector {
    let default = select_default_partitioner::<K>(call_site);
    Box::new(move |inputs| inputs[0].layout.partitioner.clone().map_or_else(|| default(inputs), Ok))
}

/// An input of a keyed operation, and the task function that writes its map output if it must be shuffled.
pub(super) struct KeyedInput(Arc<RddNode>, SerializedOperator);

impl<K: Data, V: Data> Rdd<(K, V)> {
    /// Shuffles each pair to the partition that `partitioner` assigns to its key. Within a partition, the pairs keep
    /// their input order. If this RDD already has an equal partitioner, there is no shuffle.
    ///
    /// Partition and cache an RDD that is joined repeatedly, so that the joins do not shuffle it again.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let pairs = sc.parallelize([(1, 'a'), (2, 'b')]).partition_by(firesteel::HashPartitioner::new(4));
    /// assert_eq!(pairs.num_partitions()?, 4);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn partition_by(&self, partitioner: impl Partitioner<K>) -> Self {
        let call_site = CallSite::capture_caller("partition_by");
        Rdd::create_shuffled_rdd(
            call_site,
            vec![self.to_keyed_input()],
            use_partitioner(call_site, partitioner),
            (),
            |(), partition, sink| partition.read(0, sink),
        )
    }

    /// Declares that this RDD is already partitioned by `partitioner`, as a custom RDD or one that was saved with that
    /// partitioner may be. There is no shuffle. Each key is checked when it is read, and a key in the wrong partition
    /// fails the job.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let pairs = sc.parallelize_into([(1, 'a'), (20, 'b')], 2);
    /// let placed = pairs.assume_partitioned_by(firesteel::RangePartitioner::new([10]));
    /// assert_eq!((placed.join(&placed).count()?, sc.metrics()?.shuffled_bytes), (2, 0));
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn assume_partitioned_by<P: Partitioner<K>>(&self, partitioner: P) -> Self {
        let call_site = CallSite::capture_caller("assume_partitioned_by");
        let selector = use_partitioner(call_site, partitioner.clone());
        let compute_layout = move |parent: &Arc<RddDescriptor>| match (selector(&[])?, parent.layout.partition_count) {
            (declared, actual_count) if declared.partition_count != actual_count => {
                Err(call_site.invalid_argument(format!(
                    "the partitioner has {} partitions, but the RDD has {actual_count}; use partition_by",
                    declared.partition_count
                )))
            }
            (declared, _) => Ok(PartitionLayout {
                partitioner: Some(declared),
                ..create_one_to_one_layout(parent, Partitioning::Dropped)
            }),
        };
        self.create_child(call_site, compute_layout, partitioner, |partitioner, partition, sink| {
            partition.read::<(K, V)>(0, &mut |batch| {
                let misplaced_partition = batch
                    .iter()
                    .map(|(key, _)| partitioner.partition(key))
                    .find(|target_partition| *target_partition != partition.index);
                match misplaced_partition {
                    Some(target_partition) => Err(Interrupt::invalid_argument(format!(
                        "a key in this partition belongs in partition {target_partition}; use partition_by"
                    ))),
                    None => sink(batch),
                }
            })
        })
    }

    pub(super) fn to_keyed_input(&self) -> KeyedInput {
        self.to_keyed_input_by(|(key, _)| key)
    }
}

impl<T: Data> Rdd<T> {
    /// Returns this RDD as the input of a shuffle that partitions each record by the result of `key`.
    pub(super) fn to_keyed_input_by<K: 'static>(&self, key: impl Fn(&T) -> &K + Ship + Copy) -> KeyedInput {
        self.to_shuffle_input(move |partition, output| {
            let partition_function = partition.get_partition_function::<K>()?;
            write_map_output(partition, output, |batch: &Batch<T>, targets| {
                let Some(first) = batch.iter().next() else { return };
                let mut keys = [key(first); MAX_BATCH_SIZE];
                keys.iter_mut().zip(batch.iter()).for_each(|(slot, record)| *slot = key(record));
                partition_function(&keys[..targets.len()], targets);
            })
        })
    }

    /// Returns this RDD as the input of a shuffle whose map tasks run `write`.
    pub(super) fn to_shuffle_input(
        &self,
        write: impl Fn(&PartitionContext, &mut ShuffleWriter) -> OperatorResult + Ship + Copy,
    ) -> KeyedInput {
        let write = serialize_map_output_writer(&StatefulFunction::<_, _, ()>::new((), write));
        KeyedInput(self.node.clone(), write.expect("serializing an operator with no state cannot fail"))
    }

    /// Creates an RDD in which `compute` reads, from every input, the records whose keys belong to the partition.
    pub(super) fn create_shuffled_rdd<S: OperatorState>(
        call_site: CallSite,
        inputs: Vec<KeyedInput>,
        selector: PartitionerSelector,
        state: S,
        compute: impl Fn(&S, &PartitionContext, Sink<T>) -> OperatorResult + Ship + Copy,
    ) -> Self {
        let (parents, writers): (Vec<_>, Vec<_>) =
            inputs.into_iter().map(|KeyedInput(node, write)| (node, write)).unzip();
        let context = parents[0].context.clone();
        let origin = (&context.clone(), call_site, parents);
        Rdd::new(
            origin,
            move |parents| Ok(create_shuffled_layout(&context, call_site, parents, &writers, selector(parents)?)),
            state,
            compute,
        )
    }
}

fn create_shuffled_layout(
    context: &Context,
    call_site: CallSite,
    parents: &[Arc<RddDescriptor>],
    writers: &[SerializedOperator],
    erased_partitioner: ErasedPartitioner,
) -> PartitionLayout {
    let create_dependency = |(parent, write): (&Arc<RddDescriptor>, &SerializedOperator)| {
        if parent.layout.partitioner.as_ref() == Some(&erased_partitioner) {
            return Dependency::Narrow(parent.clone(), NarrowDependency::OneToOne);
        }
        create_shuffle_dependency(context, call_site, parent, erased_partitioner.clone(), write.clone())
    };
    PartitionLayout {
        partition_count: erased_partitioner.partition_count,
        dependencies: parents.iter().zip(writers).map(create_dependency).collect(),
        shuffle_partition_count: erased_partitioner.requested_partition_count,
        partitioner: Some(erased_partitioner),
        ..PartitionLayout::default()
    }
}

/// Creates a shuffle of `parent` whose map tasks run `writer`.
pub(super) fn create_shuffle_dependency(
    context: &Context,
    call_site: CallSite,
    parent: &Arc<RddDescriptor>,
    partitioner: ErasedPartitioner,
    writer: SerializedOperator,
) -> Dependency {
    let id = ShuffleId(allocate_id());
    Dependency::Wide(Arc::new(Shuffle {
        id,
        call_site: call_site.into(),
        parent: parent.clone(),
        partitioner,
        writer,
        _cleanup_guard: context.driver().create_cleanup_guard(CleanupTarget::Shuffle(id)),
    }))
}

/// Pushes each record of the partition to the reduce partition that `assign_partitions` selects.
#[inline]
pub(super) fn write_map_output<T: Data>(
    partition: &PartitionContext,
    output: &mut ShuffleWriter,
    mut assign_partitions: impl FnMut(&Batch<T>, &mut [usize]),
) -> OperatorResult {
    let partition_count = output.get_partition_count();
    let mut targets = [0; MAX_BATCH_SIZE];
    partition.read::<T>(0, &mut |batch| {
        // Partitioning the whole batch first keeps the hashing from stalling on writes that miss the CPU cache.
        assign_partitions(&batch, &mut targets[..batch.len()]);
        for (record, &target) in batch.iter().zip(&targets) {
            if target >= partition_count {
                return Err(Interrupt::fatal(format_partition_out_of_range(target, partition_count)));
            }
            output.push(target, record)?;
        }
        Ok(())
    })
}
