//! [`Rdd`], and the primitives that all operations use: creating an RDD, adding a narrow operator, and running a job.

mod actions;
mod aggregations;
mod approximate;
mod async_actions;
mod cogroup;
mod constructors;
mod counts;
mod custom;
mod distinct_counts;
mod folds;
mod histogram;
mod inspect;
mod joins;
mod narrow;
mod node;
mod pairs;
mod partitions;
mod persistence;
mod range_bounds;
mod repartition;
mod sample;
mod sets;
mod shuffle;
mod sort;
mod sources;
mod statistics;
mod top_k;
mod union;
mod zip;

pub(crate) use crate::pipeline::OperatorState;
pub use approximate::Estimate;
pub use constructors::{Input, Split, create_rdd, create_source, run_job, run_map_stages};
pub use custom::{Inputs, Parent, RddBuilder};
pub use inspect::Dependency;
pub use sort::SortOptions;
pub use statistics::{Number, Stats};

use crate::batch::{Interrupt, OperatorResult, Sink};
use crate::closure::StatefulFunction;
use crate::jobs::get_job_properties;
use crate::lineage::{CallSite, NarrowDependency, PartitionLayout, RddDescriptor};
use crate::pipeline::{Operator, PartitionContext, serialize_action, serialize_rdd_operator};
use crate::{Context, Result, Ship};
use bytes::Bytes;
use firesteel_executor::{Record, codec, messages::RddId};
use firesteel_scheduler::{Job, JobSeries, SerializedOperator, allocate_id};
use node::{LayoutFunction, RddNode};
use serde::{Serialize, de::DeserializeOwned};
use std::{marker::PhantomData, sync::Arc};

/// A resilient distributed dataset: a partitioned collection of records of type `T`. A lost partition is recomputed
/// from its lineage.
///
/// Transformations are lazy and return an `Rdd`. Actions run a job and return a [`Result`].
/// A closure runs again when its partition is recomputed, so it should be deterministic.
/// Cloning an `Rdd` copies no records.
///
/// ```
/// # let sc = firesteel::Context::local(2);
/// let odd_squares = sc.parallelize(1..=5).map(|n| n * n).filter(|n| n % 2 == 1);
/// assert_eq!(odd_squares.collect()?, [1, 9, 25]);
/// # Ok::<(), firesteel::Error>(())
/// ```
#[must_use = "an RDD computes nothing until an action is called on it"]
pub struct Rdd<T> {
    node: Arc<RddNode>,
    records: PhantomData<fn() -> T>,
}

impl<T> Clone for Rdd<T> {
    fn clone(&self) -> Self {
        Self { node: self.node.clone(), records: PhantomData }
    }
}

/// Returns the error message of an operation that reads its input twice and detects a difference.
fn format_input_changed_error(is_persisted: bool) -> String {
    let hint = firesteel_scheduler::get_changed_input_hint(is_persisted);
    format!("the input had different records when it was read again; {hint}")
}

/// Returns the failure of a task whose only input differs from what an earlier job read.
#[cold]
fn create_input_changed_failure(partition: &PartitionContext) -> Interrupt {
    Interrupt::invalid_argument(format_input_changed_error(partition.is_input_persisted(0)))
}

/// Whether a narrow operator preserves its parent's partitioner.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Partitioning {
    Preserved,
    Dropped,
}

/// The partitions that a job runs on, and the properties of the job that a rollback depends on.
#[derive(Default)]
struct JobOptions {
    /// `None` selects all partitions.
    partitions: Option<Vec<usize>>,
    has_side_effects: bool,
    series: Option<Arc<JobSeries>>,
}

impl JobOptions {
    fn for_foreach() -> Self {
        Self { has_side_effects: true, ..Self::default() }
    }
}

impl<T: Record> Rdd<T> {
    /// Creates an RDD whose partitions `compute` produces. `compute_layout` provides its other properties at the first
    /// action.
    fn new<S: OperatorState>(
        (context, call_site, parents): (&Context, CallSite, Vec<Arc<RddNode>>),
        compute_layout: impl Fn(&[Arc<RddDescriptor>]) -> Result<PartitionLayout> + Send + Sync + 'static,
        state: S,
        compute: impl Fn(&S, &PartitionContext, Sink<T>) -> OperatorResult + Ship + Copy,
    ) -> Self {
        let operator = StatefulFunction::<_, _, T>::new(state, compute);
        Self::from_operator(context, call_site, parents, Box::new(compute_layout), &operator)
    }

    /// Creates an RDD whose partitions `operator` computes. Every RDD is created here.
    #[inline(always)]
    fn from_operator(
        context: &Context,
        call_site: CallSite,
        parents: Vec<Arc<RddNode>>,
        compute_layout: LayoutFunction,
        operator: &impl Operator<Output = T>,
    ) -> Self {
        let node = RddNode::new(context, call_site, parents, serialize_rdd_operator(operator), compute_layout);
        Self { node, records: PhantomData }
    }

    /// Creates an RDD with no parent.
    pub(crate) fn create_source<S: OperatorState>(
        context: &Context,
        call_site: CallSite,
        compute_layout: impl Fn() -> Result<PartitionLayout> + Send + Sync + 'static,
        state: S,
        compute: impl Fn(&S, &PartitionContext, Sink<T>) -> OperatorResult + Ship + Copy,
    ) -> Self {
        Self::new((context, call_site, Vec::new()), move |_| compute_layout(), state, compute)
    }

    /// Creates an RDD with a one-to-one dependency on this one.
    fn create_narrow_child<S: OperatorState, U: Record>(
        &self,
        call_site: CallSite,
        partitioning: Partitioning,
        state: S,
        compute: impl Fn(&S, &PartitionContext, Sink<U>) -> OperatorResult + Ship + Copy,
    ) -> Rdd<U> {
        self.create_child(call_site, move |parent| Ok(create_one_to_one_layout(parent, partitioning)), state, compute)
    }

    /// Creates a child of this RDD whose layout `compute_layout` provides.
    pub(crate) fn create_child<S: OperatorState, U: Record>(
        &self,
        call_site: CallSite,
        compute_layout: impl Fn(&Arc<RddDescriptor>) -> Result<PartitionLayout> + Send + Sync + 'static,
        state: S,
        compute: impl Fn(&S, &PartitionContext, Sink<U>) -> OperatorResult + Ship + Copy,
    ) -> Rdd<U> {
        Rdd::new(
            (self.context(), call_site, vec![self.node.clone()]),
            move |parents| compute_layout(&parents[0]),
            state,
            compute,
        )
    }

    /// Creates a child that passes this RDD's records through unchanged, with the layout from `compute_layout`.
    fn with_layout(
        &self,
        call_site: CallSite,
        compute_layout: impl Fn(&Arc<RddDescriptor>) -> Result<PartitionLayout> + Send + Sync + 'static,
    ) -> Self {
        self.create_child(call_site, compute_layout, (), |(), partition, sink| partition.read(0, sink))
    }

    /// Creates an RDD on which every action fails with `message`. A transformation returns it for an invalid argument.
    pub(crate) fn create_failing_rdd(context: &Context, call_site: CallSite, message: String) -> Self {
        Self::create_source(
            context,
            call_site,
            move || Err(call_site.invalid_argument(&message)),
            (),
            |(), _, _| Ok(()),
        )
    }

    /// Runs `task_function` on each of `partitions`, or on all if that is `None`, and returns the results in that
    /// order.
    pub(crate) fn run_tasks<S: OperatorState, R: Serialize + DeserializeOwned>(
        &self,
        call_site: CallSite,
        partitions: Option<Vec<usize>>,
        state: S,
        task_function: impl Fn(&S, &PartitionContext) -> OperatorResult<R> + Ship + Copy,
    ) -> Result<Vec<R>> {
        let run_and_encode =
            move |state: &S, partition: &PartitionContext| Ok(codec::encode(&task_function(state, partition)?)?);
        let results =
            self.run_raw_tasks(call_site, JobOptions { partitions, ..JobOptions::default() }, state, run_and_encode)?;
        results.iter().map(|bytes| codec::decode(bytes).map_err(|error| call_site.invalid_argument(error))).collect()
    }

    /// Like [`run_tasks`](Self::run_tasks), for a `task_function` that encodes its own result.
    fn run_raw_tasks<S: OperatorState>(
        &self,
        call_site: CallSite,
        options: JobOptions,
        state: S,
        task_function: impl Fn(&S, &PartitionContext) -> OperatorResult<Vec<u8>> + Ship + Copy,
    ) -> Result<Vec<Bytes>> {
        submit_job(
            &self.node,
            call_site,
            options,
            serialize_action(&StatefulFunction::<_, _, ()>::new(state, task_function)),
        )
    }
}

/// Submits a job and waits for its results. This function is not generic, so that it is compiled only once.
fn submit_job(
    node: &Arc<RddNode>,
    call_site: CallSite,
    JobOptions { partitions, has_side_effects, series }: JobOptions,
    task_function: Result<SerializedOperator, codec::Error>,
) -> Result<Vec<Bytes>> {
    let task_function = task_function.map_err(|error| call_site.invalid_argument(error))?;
    let rdd = node.get_descriptor()?;
    let partitions = partitions.unwrap_or_else(|| (0..rdd.layout.partition_count).collect());
    let (operator_id, max_result_bytes) = (RddId(allocate_id()), node.context.get_max_result_bytes());
    let properties = get_job_properties();
    let description = properties.description.clone();
    let job = Job {
        call_site: call_site.into(),
        description,
        operator_id,
        rdd,
        partitions,
        task_function,
        max_result_bytes,
        has_side_effects,
        series,
    };
    Ok(node.context.driver().run_job(job, properties)?)
}

pub(crate) fn create_one_to_one_layout(parent: &Arc<RddDescriptor>, partitioning: Partitioning) -> PartitionLayout {
    let partitioner = parent.layout.partitioner.clone().filter(|_| partitioning == Partitioning::Preserved);
    PartitionLayout {
        partitioner,
        ..PartitionLayout::with_narrow_dependencies(
            parent.layout.partition_count,
            [(parent.clone(), NarrowDependency::OneToOne)],
        )
    }
}

/// Calls `build`, which composes other operations. Their errors name `operation` and the caller's source location.
#[track_caller]
pub(crate) fn with_operation_name<R>(operation: &'static str, build: impl FnOnce() -> R) -> R {
    CallSite::capture_caller(operation).with_call_site(build)
}
