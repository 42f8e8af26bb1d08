//! The interface for a library that adds its own record types and operators, such as a query engine.
//!
//! The methods of [`Rdd`](crate::Rdd) implement the same traits. An app rarely needs this module, because
//! [`Context::define_rdd`](crate::Context::define_rdd) is simpler.
//!
//! | To define | Implement | And pass it to |
//! |---|---|---|
//! | A record type without serde | [`Record`] | |
//! | A source | [`Operator`] | [`create_source`] |
//! | An RDD with parents | [`Operator`] | [`create_rdd`], with an [`Input`] for each parent |
//! | The map side of a shuffle | [`MapOutputWriter`] | [`Input::shuffle`] |
//! | The tasks of a job | [`Action`] | [`run_job`] |
//!
//! ```
//! use firesteel::operator::{Input, Operator, OperatorResult, PartitionContext, Sink, create_rdd, emit_owned};
//!
//! #[derive(serde::Serialize, serde::Deserialize)]
//! struct Scale(i64);
//!
//! impl Operator for Scale {
//!     type Output = i64;
//!
//!     fn compute(&self, partition: &PartitionContext, sink: Sink<i64>) -> OperatorResult {
//!         partition.read::<i64>(0, &mut |batch| emit_owned(batch.iter().map(|n| n * self.0), sink))
//!     }
//! }
//!
//! # let sc = firesteel::Context::local(2);
//! let scaled = create_rdd(&sc, "scale", [Input::narrow(&sc.range(1, 4, 1))], Scale(10));
//! assert_eq!(scaled.collect()?, [10, 20, 30]);
//! # Ok::<(), firesteel::Error>(())
//! ```
//!
//! An RDD of a type that implements only [`Record`] supports `cache`, `persist`, `count`, `collect`, `take`, `foreach`,
//! `filter`, and the `map` and `flat_map` operations to serde types.

pub use crate::batch::{Batch, Interrupt, MAX_BATCH_SIZE, OperatorResult, Sink, emit_owned};
pub use crate::pipeline::{Action, MapOutputWriter, Operator, PartitionContext};
pub use crate::rdd::{Input, Split, create_rdd, create_source, run_job, run_map_stages};
pub use firesteel_executor::codec::{Decoder, Encoder, Error as CodecError};
pub use firesteel_executor::{
    MemoryError, MemoryReservation, Record, ShuffleWriter, TaskEvent, TaskHookGuard, TaskMemoryManager,
};
pub use firesteel_scheduler::MapOutputStatistics;
