use crate::batch::{Batch, OperatorResult};
use firesteel_executor::{MemoryError, MemoryReservation, Record, TaskContext};

/// A vector of records with a memory reservation for them.
pub(crate) struct RecordBuffer<T> {
    pub records: Vec<T>,
    heap_bytes: u64,
    /// The additional bytes that the operator will need for each record, such as an index entry.
    overhead_bytes: usize,
    reservation: MemoryReservation,
}

impl<T: Record> RecordBuffer<T> {
    pub fn new(task: &TaskContext, overhead_bytes: usize) -> Self {
        Self {
            records: Vec::new(),
            heap_bytes: 0,
            overhead_bytes,
            reservation: task.get_memory_manager().create_reservation(),
        }
    }

    pub fn push(&mut self, batch: Batch<T>) {
        let previous_length = self.records.len();
        batch.append_to(&mut self.records);
        self.heap_bytes += self.records[previous_length..].iter().map(T::estimate_heap_size).sum::<u64>();
    }

    /// Appends `batch` to a partition that cannot spill. If the partition is too large, the error ends with `hint`.
    pub fn push_unspillable(&mut self, batch: Batch<T>, hint: &'static str) -> OperatorResult {
        self.push(batch);
        self.reserve_unspillable(|| ("the partition".into(), hint))
    }

    pub fn push_record(&mut self, record: T) {
        self.heap_bytes += record.estimate_heap_size();
        self.records.push(record);
    }

    /// Tries to reserve memory for the current records. If this fails, the buffer must spill.
    pub fn try_reserve(&mut self) -> Result<(), MemoryError> {
        // While a vector grows, its old and new allocations both exist.
        self.reservation
            .try_grow_to(self.get_size_bytes() + (self.records.len() * (size_of::<T>() + self.overhead_bytes)) as u64)
    }

    pub fn reserve_unspillable(&mut self, describe: impl FnOnce() -> (String, &'static str)) -> OperatorResult {
        Ok(self.reservation.reserve_unspillable(self.get_size_bytes(), describe)?)
    }

    pub fn get_size_bytes(&self) -> u64 {
        size_of_val(&self.records[..]) as u64 + self.heap_bytes
    }

    /// Removes and returns the records. Their memory stays reserved for the records that are added next.
    pub fn take_records(&mut self) -> Vec<T> {
        self.heap_bytes = 0;
        std::mem::take(&mut self.records)
    }

    /// Drops the records, and releases their reservation.
    pub fn clear(&mut self) {
        self.take_records();
        self.reservation.free();
    }

    pub fn into_records(self) -> Vec<T> {
        self.records
    }
}
