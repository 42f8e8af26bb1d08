//! The driver's side of the engine. It knows no record type, and treats operators as opaque bytes.
//!
//! A front end describes its RDDs as a [`lineage`] graph, and submits a [`Job`] to a [`Driver`](driver::Driver). The
//! DAG scheduler splits the job into stages, and sends the [`plan`] of each stage to the executors.

#![forbid(unsafe_code)]

pub mod accumulators;
mod broadcast;
mod call_site;
mod dag;
pub mod driver;
mod error;
mod ids;
pub mod jobs;
pub mod lineage;
mod logging;
mod map_statistics;
mod operator;
pub mod plan;
pub mod progress;

pub use broadcast::BroadcastBlock;
pub use call_site::CallSite;
pub use dag::{
    Job, JobSeries, LARGE_RESULT_HINT, MAX_ROLLBACKS, Metrics, ROLLBACK_HINT, RddStorage, format_result_too_large,
    get_changed_input_hint,
};
pub use error::{Error, Result, format_task_error};
pub use ids::allocate_id;
pub use logging::initialize_logging;
pub use map_statistics::MapOutputStatistics;
pub use operator::{ErasedPartitioner, SerializedOperator};
