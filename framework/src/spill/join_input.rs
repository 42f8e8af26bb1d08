use super::run::SpillRun;
use crate::Data;
use crate::batch::{OperatorResult, Sink};
use crate::pipeline::{CachedRecords, PartitionContext};
use std::{cell::OnceCell, sync::Arc};

/// One input of a join.
pub(crate) struct JoinInput<'a, T> {
    pub(super) partition: &'a PartitionContext<'a>,
    input: usize,
    /// `Some` if the first read must store the records for a second read.
    stored_input: Option<OnceCell<StoredInput<'a, T>>>,
}

enum StoredInput<'a, T> {
    Cached(Arc<Vec<T>>),
    Spilled(SpillRun<'a, T>),
}

impl<'a, T: Data> JoinInput<'a, T> {
    pub fn for_single_read(partition: &'a PartitionContext<'a>, input: usize) -> Self {
        Self { partition, input, stored_input: None }
    }

    /// Creates an input that can be read twice. A shuffle is fetched again. Any other input is stored on the first
    /// read, because recomputing it would double the cost at each level of a chain of joins.
    pub fn for_repeated_read(partition: &'a PartitionContext<'a>, input: usize) -> Self {
        Self { partition, input, stored_input: (!partition.is_shuffled(input)).then(OnceCell::new) }
    }

    pub(super) fn read(&self, sink: Sink<T>) -> OperatorResult {
        self.borrow_or_read(sink)?.map_or(Ok(()), |records| self.partition.emit_borrowed(&records, sink))
    }

    pub(super) fn borrow_or_read(&self, sink: Sink<T>) -> OperatorResult<CachedRecords<T>> {
        let Some(stored_input) = &self.stored_input else { return self.partition.borrow_or_read(self.input, sink) };
        match stored_input.get() {
            Some(StoredInput::Cached(records)) => return Ok(Some(records.clone())),
            Some(StoredInput::Spilled(run)) => return run.read(sink).map(|()| None),
            None => {}
        }
        let mut run = SpillRun::new(self.partition.task);
        let cached_records = self.partition.borrow_or_read(self.input, &mut |batch| {
            batch.iter().try_for_each(|record| run.push(0, record))?;
            sink(batch)
        })?;
        let _ =
            stored_input.set(cached_records.clone().map_or(StoredInput::Spilled(run.finish()?), StoredInput::Cached));
        Ok(cached_records)
    }
}
