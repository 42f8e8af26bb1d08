//! Sorting, aggregating and joining one partition within the task's memory limit.
//!
//! Each operator emits the same records in the same order, regardless of whether and when it spills.

mod aggregate;
mod join;
mod join_input;
mod merge;
mod run;
mod sort;

pub(crate) use aggregate::aggregate;
pub(crate) use join::{JoinType, hash_join};
pub(crate) use join_input::JoinInput;
pub(crate) use sort::sort;
