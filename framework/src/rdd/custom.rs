//! Custom RDDs, which users define by the five properties of the RDD paper.

use super::Rdd;
use super::node::RddNode;
use super::partitions::validate_partition_index;
use crate::batch::{Emitter, Interrupt, OperatorResult, run_for_closure};
use crate::closure::Closure;
use crate::lineage::{CallSite, InputCheck, NarrowDependency, PartitionLayout, RddDescriptor, encode_splits};
use crate::partitioner::validate_partition_count;
use crate::pipeline::PartitionContext;
use crate::{Context, Data, Ship, TaskResult};
use firesteel_scheduler::allocate_id;
use serde::{Deserialize, Serialize};
use std::{cell::RefCell, collections::BTreeSet, marker::PhantomData, sync::Arc};

/// A builder for a custom RDD. An RDD is defined by five properties:
///
/// | Property | Set by |
/// |---|---|
/// | Partitions | [`Context::define_rdd`], with one value of type `P` for each partition |
/// | Dependencies | [`depend_on`](Self::depend_on). For a wide dependency, pass the result of [`partition_by`](Rdd::partition_by) |
/// | Preferred locations | [`prefer_hosts`](Self::prefer_hosts) |
/// | Compute function | [`build`](Self::build) |
/// | Partitioner | [`assume_partitioned_by`](Rdd::assume_partitioned_by), called on the result of `build` |
///
/// In this example, each partition holds one partition of the parent, followed by the first record of the next:
///
/// ```
/// # let sc = firesteel::Context::local(2);
/// let numbers = sc.parallelize_into(1..=6, 3);
/// let mut overlapping = sc.define_rdd("overlapping", 0..3_usize);
/// let own = overlapping.depend_on(&numbers, |index| [*index]);
/// let next = overlapping.depend_on(&numbers, |index| (index + 1..3).take(1));
/// let overlapping = overlapping.build(firesteel::capture!([own, next] move |_, inputs, out| {
///     inputs.each(&own, |n| out.push(*n))?;
///     out.extend(inputs.collect(&next)?.first().copied());
///     Ok(())
/// }));
/// assert_eq!(overlapping.glom().collect()?, [vec![1, 2, 3], vec![3, 4, 5], vec![5, 6]]);
/// # Ok::<(), firesteel::Error>(())
/// ```
#[must_use = "call `build` to get the RDD"]
pub struct RddBuilder<P> {
    context: Context,
    call_site: CallSite,
    id: u64,
    partitions: Vec<P>,
    parents: Vec<Arc<RddNode>>,
    /// The indices of the parent partitions to read, indexed by parent and then by partition.
    parent_indices: Vec<Arc<[Vec<usize>]>>,
    preferred_hosts: Vec<Vec<String>>,
}

/// A handle to one dependency of a custom RDD. The closure given to [`RddBuilder::build`] captures it, and passes it to
/// [`Inputs`] to read the dependency.
///
/// ```
/// # let sc = firesteel::Context::local(2);
/// let mut first_only = sc.define_rdd("first", [()]);
/// let parent: firesteel::Parent<char> = first_only.depend_on(&sc.parallelize(['a', 'b']), |()| [0]);
/// let copy = first_only.build(firesteel::capture!([parent] move |_, inputs, out| inputs.each(&parent, |c| out.push(*c))));
/// assert_eq!(copy.collect()?, ['a']);
/// # Ok::<(), firesteel::Error>(())
/// ```
#[derive(Serialize, Deserialize, Clone, Copy, Debug)]
pub struct Parent<T> {
    builder: u64,
    input: usize,
    records: PhantomData<T>,
}

/// Gives the compute function of a custom RDD access to the parent records of the current partition.
///
/// ```
/// # let sc = firesteel::Context::local(2);
/// let mut sizes = sc.define_rdd("sizes", [()]);
/// let parent = sizes.depend_on(&sc.parallelize(['a', 'b']), |()| 0..2);
/// let sizes = sizes.build(firesteel::capture!([parent] move |_, inputs, out| {
///     out.push(inputs.collect(&parent)?.len());
///     Ok(())
/// }));
/// assert_eq!(sizes.collect()?, [2]);
/// # Ok::<(), firesteel::Error>(())
/// ```
pub struct Inputs<'a> {
    builder_id: u64,
    partition: &'a PartitionContext<'a>,
    /// The first failed read. It is stored so that the scheduler learns of a lost input even if the closure discards
    /// the error.
    interrupt: RefCell<Option<Interrupt>>,
}

impl Context {
    /// Starts the definition of a custom RDD with one partition for each item of `partitions`. `name` identifies the
    /// RDD in error messages. See [`RddBuilder`].
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let days = sc.define_rdd("days", ["Mon", "Tue"].map(String::from));
    /// let hours = days.build(|day, _, out| {
    ///     out.extend((0..24).map(|hour| (day.clone(), hour)));
    ///     Ok(())
    /// });
    /// assert_eq!((hours.num_partitions()?, hours.count()?), (2, 48));
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn define_rdd<P: Data>(&self, name: &'static str, partitions: impl IntoIterator<Item = P>) -> RddBuilder<P> {
        let (context, call_site, partitions) =
            (self.clone(), CallSite::capture_caller(name), Vec::from_iter(partitions));
        RddBuilder {
            context,
            call_site,
            id: allocate_id(),
            partitions,
            parents: Vec::new(),
            parent_indices: Vec::new(),
            preferred_hosts: Vec::new(),
        }
    }
}

impl<P: Data> RddBuilder<P> {
    /// Adds a narrow dependency on `parent`. For each partition of the new RDD, `get_parent_indices` returns the
    /// indices of the partitions of `parent` that it reads, in reading order.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let mut backwards = sc.define_rdd("backwards", [1_usize, 0]);
    /// let parent = backwards.depend_on(&sc.parallelize(['a', 'b']), |index| [*index]);
    /// let backwards = backwards.build(firesteel::capture!([parent] move |_, inputs, out| {
    ///     inputs.each(&parent, |letter| out.push(*letter))
    /// }));
    /// assert_eq!(backwards.collect()?, ['b', 'a']);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    pub fn depend_on<T: Data, I: IntoIterator<Item = usize>>(
        &mut self,
        parent: &Rdd<T>,
        mut get_parent_indices: impl FnMut(&P) -> I,
    ) -> Parent<T> {
        self.parents.push(parent.node.clone());
        self.parent_indices
            .push(self.partitions.iter().map(|partition| Vec::from_iter(get_parent_indices(partition))).collect());
        Parent { builder: self.id, input: self.parents.len() - 1, records: PhantomData }
    }

    /// Sets the preferred locations. Each partition is computed on one of the hosts that `hosts` returns for it, if the
    /// app has an executor there.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let shards = sc.define_rdd("shards", [1, 2]).prefer_hosts(|shard| vec![format!("db-{shard}")]);
    /// assert_eq!(shards.build::<String>(|_, _, _| Ok(())).preferred_locations(1)?, ["db-2"]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    pub fn prefer_hosts(self, hosts: impl FnMut(&P) -> Vec<String>) -> Self {
        Self { preferred_hosts: self.partitions.iter().map(hosts).collect(), ..self }
    }

    /// Creates the RDD. `compute` receives a partition's value and its inputs, and emits the partition's records. It
    /// must emit the same records on every call for that partition.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let numbers = sc.define_rdd("parsed", ["7".to_string()]).build(|text, _, out| {
    ///     out.push(text.parse::<u8>()?);
    ///     Ok(())
    /// });
    /// assert_eq!(numbers.collect()?, [7]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    pub fn build<T: Data>(self, compute: impl Fn(&P, &Inputs, &mut Emitter<T>) -> TaskResult + Ship) -> Rdd<T> {
        let Self { context, call_site, id, partitions, parents, parent_indices, preferred_hosts } = self;
        let default_parallelism = context.default_parallelism();
        let layout = move |parents: &[Arc<RddDescriptor>]| {
            validate_partition_count(partitions.len().max(1)).map_err(|message| call_site.invalid_argument(message))?;
            for (parent, parent_indices) in parents.iter().zip(&parent_indices) {
                parent_indices.iter().flatten().try_for_each(|parent_index| {
                    validate_partition_index(call_site, *parent_index, parent.layout.partition_count).map(drop)
                })?;
            }
            let narrow_dependencies = parent_indices.iter().cloned().map(NarrowDependency::Explicit);
            let mut layout = PartitionLayout::with_narrow_dependencies(
                partitions.len(),
                parents.iter().cloned().zip(narrow_dependencies),
            );
            (layout.splits, layout.preferred_hosts) = (encode_splits(call_site, &partitions)?, preferred_hosts.clone());
            let mut parent_blocks = BTreeSet::new();
            let mut dependencies = parents.iter().zip(&parent_indices);
            if !dependencies.all(|(parent, parent_indices)| {
                parent_indices.iter().flatten().all(|parent_index| parent_blocks.insert((parent.id, *parent_index)))
            }) {
                layout.input_check = Some(InputCheck::SameRecords);
            }
            // The RDD's size in bytes is unknown, so its partition count serves as the estimate.
            let estimate = PartitionLayout::clamp_shuffle_partition_count(partitions.len()).max(default_parallelism);
            layout.shuffle_partition_count = layout.shuffle_partition_count.max(estimate);
            Ok(layout)
        };
        Rdd::new(
            (&context, call_site, parents),
            layout,
            (id, Closure::new(compute)),
            |(id, Closure(compute)), partition, sink| {
                Emitter::run_with_emitter(sink, |out| {
                    let inputs = Inputs { builder_id: *id, partition, interrupt: RefCell::default() };
                    let result = compute(&partition.decode_split()?, &inputs, out);
                    inputs.interrupt.take().map_or(Ok(()), Err)?;
                    out.take_interrupt().and(result.map_err(Interrupt::from))
                })
            },
        )
    }
}

impl Inputs<'_> {
    /// Calls `visit` for each record that the current partition reads from `parent`. If this fails, the compute
    /// function should return the error.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let mut total = sc.define_rdd("total", [()]);
    /// let all = total.depend_on(&sc.parallelize_into(1..=4, 2), |()| 0..2);
    /// let total = total.build(firesteel::capture!([all] move |(), inputs, out| {
    ///     let mut sum = 0;
    ///     inputs.each(&all, |n| sum += n)?;
    ///     out.push(sum);
    ///     Ok(())
    /// }));
    /// assert_eq!(total.collect()?, [10]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    pub fn each<T: Data>(&self, parent: &Parent<T>, visit: impl FnMut(&T)) -> TaskResult {
        self.read_parent(parent, |input| self.partition.for_each_record(input, visit))
    }

    /// Returns all records that the current partition reads from `parent`. They must fit in memory.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let mut reversed = sc.define_rdd("reversed", [()]);
    /// let all = reversed.depend_on(&sc.parallelize_into(1..=3, 2), |()| 0..2);
    /// let reversed = reversed.build(firesteel::capture!([all] move |(), inputs, out| {
    ///     out.extend(inputs.collect(&all)?.into_iter().rev());
    ///     Ok(())
    /// }));
    /// assert_eq!(reversed.collect()?, [3, 2, 1]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    pub fn collect<T: Data>(&self, parent: &Parent<T>) -> TaskResult<Vec<T>> {
        self.read_parent(parent, |input| {
            self.partition
                .materialize_input(input, "use `each`, or increase the partition count")
                .map(|mut buffer| buffer.take_records())
        })
    }

    fn read_parent<T, R>(&self, parent: &Parent<T>, read: impl FnOnce(usize) -> OperatorResult<R>) -> TaskResult<R> {
        let create_foreign_parent_error = || {
            Err(Interrupt::invalid_argument(
                "the Parent belongs to another RddBuilder; use one that this builder's depend_on returned",
            ))
        };
        let result = if parent.builder == self.builder_id {
            run_for_closure(|| read(parent.input))
        } else {
            create_foreign_parent_error()
        };
        result.map_err(|interrupt| {
            self.interrupt.borrow_mut().get_or_insert(interrupt);
            "reading the parent RDD failed".into()
        })
    }
}
