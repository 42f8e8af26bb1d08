//! Turns file splits into the partitions of an RDD, and names them in the errors of tasks.

use crate::batch::Interrupt;
use crate::file_systems::convert_storage_error;
use crate::lineage::{CallSite, PartitionLayout, encode_splits};
use crate::{Error, Result, input_position};
use firesteel_executor::codec;
use firesteel_storage::{FileSplit, InputFile, SplitPlan};
use std::{fmt::Display, io};

/// The methods of a split that concern the task that reads it.
pub(super) trait FileSplitExt {
    /// Creates a failure that names the split's file, and is not retried.
    fn create_task_error(&self, message: impl Display) -> Interrupt;

    /// Sets the task's input position to this split.
    fn set_input_position(&self);
}

impl FileSplitExt for FileSplit {
    #[cold]
    fn create_task_error(&self, message: impl Display) -> Interrupt {
        Interrupt::fatal(Error::path(self.file.path(), message))
    }

    fn set_input_position(&self) {
        let split = self.clone();
        input_position::set_formatter(move || split.describe());
    }
}

/// Calls [`SplitPlan::from_files`], and converts its error.
pub(super) fn plan_splits(
    files: Vec<InputFile>,
    min_partitions: usize,
    may_split: &(dyn Fn(&InputFile) -> io::Result<bool> + Sync),
) -> Result<SplitPlan> {
    SplitPlan::from_files(files, min_partitions, may_split).map_err(convert_storage_error)
}

pub(super) fn create_layout(call_site: CallSite, plan: SplitPlan) -> Result<PartitionLayout> {
    let describe_split =
        |split: &[u8]| codec::decode::<Vec<FileSplit>>(split).iter().flatten().map(FileSplit::describe).collect();
    Ok(PartitionLayout {
        describe_split: Some(describe_split),
        ..PartitionLayout::for_source(encode_splits(call_site, plan.partitions)?, plan.estimated_bytes)
    })
}
