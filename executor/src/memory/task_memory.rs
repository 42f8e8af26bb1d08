//! The memory that the operators of a task hold. It comes first from the task's own memory, and then from execution
//! memory, which is shared with blocks.

use super::MemoryLimits;
use crate::messages::Failure;
use crate::storage::{BlockManager, EvictionPolicy, ExecutionMemory};
use firesteel_protocol::Size;
use parking_lot::Mutex;
use std::sync::Arc;

/// Creates the memory reservations of one task. A clone shares the task's memory, and may be sent to another thread.
#[derive(Clone)]
pub struct TaskMemoryManager(Arc<TaskMemoryPool>);

struct TaskMemoryPool {
    blocks: Arc<BlockManager>,
    limits: MemoryLimits,
    /// The unreserved part of the task's own memory.
    free_task_bytes: Mutex<u64>,
}

/// The reason why a [`MemoryReservation`] was not resized.
#[derive(Clone, Copy, PartialEq, Eq, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum MemoryError {
    /// The memory is not available. The operator should spill, and then shrink its reservation.
    #[error("cannot grow a memory reservation to {requested_bytes} bytes")]
    Exhausted {
        /// The size that the reservation would have had.
        requested_bytes: u64,
    },
    /// The operator released more than it had reserved.
    #[error("cannot release {released_bytes} bytes from a memory reservation of {size_bytes} bytes")]
    Underflow {
        /// The argument of `shrink`.
        released_bytes: u64,
        /// The size of the reservation.
        size_bytes: u64,
    },
}

/// The memory of one operator, which is released on drop. A request is granted or denied at once, and never waits.
pub struct MemoryReservation {
    pool: Arc<TaskMemoryPool>,
    /// What the operator has asked for. The next three fields add up to the capacity, which is at least as large.
    size_bytes: u64,
    /// The capacity that every operator has, so that none spills after each record.
    minimum_bytes: u64,
    task_bytes: u64,
    execution_memory: ExecutionMemory,
}

impl TaskMemoryManager {
    pub(crate) fn new(blocks: Arc<BlockManager>, limits: MemoryLimits) -> Self {
        Self(Arc::new(TaskMemoryPool { blocks, limits, free_task_bytes: Mutex::new(limits.task_memory_bytes()) }))
    }

    /// Creates an empty reservation for one operator.
    pub fn create_reservation(&self) -> MemoryReservation {
        MemoryReservation {
            pool: self.0.clone(),
            size_bytes: 0,
            minimum_bytes: self.0.limits.task_memory_bytes() / 8,
            task_bytes: 0,
            execution_memory: ExecutionMemory::new(self.0.blocks.clone()),
        }
    }
}

impl MemoryReservation {
    /// Returns the reserved size.
    pub fn get_size_bytes(&self) -> u64 {
        self.size_bytes
    }

    /// Reserves `additional_bytes`, and evicts blocks that no running stage reads if that is necessary.
    #[inline]
    pub fn try_grow(&mut self, additional_bytes: u64) -> Result<(), MemoryError> {
        let requested_bytes = self.size_bytes.saturating_add(additional_bytes);
        let allocate = |memory: &mut ExecutionMemory, bytes| memory.try_grow(bytes, EvictionPolicy::Idle);
        if requested_bytes > self.get_capacity_bytes() && !self.grow_capacity(requested_bytes, allocate) {
            return Err(MemoryError::Exhausted { requested_bytes });
        }
        self.size_bytes = requested_bytes;
        Ok(())
    }

    /// Grows the reservation to `total_bytes`, unless it is already that large.
    #[inline]
    pub fn try_grow_to(&mut self, total_bytes: u64) -> Result<(), MemoryError> {
        self.try_grow(total_bytes.saturating_sub(self.size_bytes))
    }

    /// Releases `released_bytes` for other operators, other tasks and blocks.
    pub fn shrink(&mut self, released_bytes: u64) -> Result<(), MemoryError> {
        let underflow = MemoryError::Underflow { released_bytes, size_bytes: self.size_bytes };
        self.shrink_to(self.size_bytes.checked_sub(released_bytes).ok_or(underflow)?);
        Ok(())
    }

    /// Releases all reserved memory.
    pub fn free(&mut self) {
        self.shrink_to(0);
    }

    /// Grows the reservation to `total_bytes` for data that cannot spill. Returns `Fatal` if `total_bytes` exceeds the
    /// size limit of such data, and `InsufficientMemory` if other tasks hold too much. `describe` returns the data's name
    /// and a hint for the error.
    pub fn reserve_unspillable(
        &mut self,
        total_bytes: u64,
        describe: impl FnOnce() -> (String, &'static str),
    ) -> Result<(), Failure> {
        self.check_unspillable_size(total_bytes, describe)?;
        let max_total_bytes = self.pool.limits.max_total_unspillable_bytes();
        let allocate = |memory: &mut ExecutionMemory, bytes| memory.try_grow_unspillable(bytes, max_total_bytes);
        if total_bytes > self.get_capacity_bytes() && !self.grow_capacity(total_bytes, allocate) {
            return Err(Failure::InsufficientMemory);
        }
        self.size_bytes = self.size_bytes.max(total_bytes);
        Ok(())
    }

    /// Returns how much unspillable data of size `bytes` may still grow, or `Fatal` if it already exceeds the limit.
    pub fn check_unspillable_size(
        &self,
        bytes: u64,
        describe: impl FnOnce() -> (String, &'static str),
    ) -> Result<u64, Failure> {
        let max_bytes = self.pool.limits.max_unspillable_bytes();
        max_bytes.checked_sub(bytes).ok_or_else(|| {
            let ((description, hint), max_bytes) = (describe(), Size(max_bytes));
            Failure::Fatal(format!(
                "{description} is too large to hold: over {max_bytes}, a quarter of the app's memory on this machine; {hint}"
            ))
        })
    }

    #[inline]
    fn get_capacity_bytes(&self) -> u64 {
        self.minimum_bytes + self.task_bytes + self.execution_memory.bytes()
    }

    /// Returns whether the capacity has reached `bytes`. `allocate` is called for what the task's own memory lacks.
    #[cold]
    fn grow_capacity(&mut self, bytes: u64, allocate: impl FnOnce(&mut ExecutionMemory, u64) -> bool) -> bool {
        if bytes > self.pool.limits.0 {
            return false;
        }
        // Reserve a sixteenth extra, so that the block manager's lock is rarely taken.
        let deficit_bytes = bytes + bytes / 16 - self.get_capacity_bytes();
        let mut free_task_bytes = self.pool.free_task_bytes.lock();
        let from_task_bytes = deficit_bytes.min(*free_task_bytes);
        *free_task_bytes -= from_task_bytes;
        drop(free_task_bytes);
        self.task_bytes += from_task_bytes;
        bytes <= self.get_capacity_bytes() || allocate(&mut self.execution_memory, deficit_bytes - from_task_bytes)
    }

    /// Releases the capacity above `size_bytes`. Execution memory is released first, because other tasks can use it.
    fn shrink_to(&mut self, size_bytes: u64) {
        self.size_bytes = size_bytes;
        let surplus_bytes = self.get_capacity_bytes() - size_bytes;
        let released_task_bytes = self.task_bytes.min(surplus_bytes - self.execution_memory.shrink(surplus_bytes));
        self.task_bytes -= released_task_bytes;
        *self.pool.free_task_bytes.lock() += released_task_bytes;
    }
}

impl Drop for MemoryReservation {
    fn drop(&mut self) {
        self.free();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    /// Returns a task with 16 MiB of its own and a minimum of 2 MiB for each operator, and 32 MiB of execution memory.
    fn create_manager() -> (TaskMemoryManager, Arc<BlockManager>) {
        let blocks = Arc::new(BlockManager::new(std::env::temp_dir()));
        blocks.set_memory_limit(32 * MIB);
        (TaskMemoryManager::new(blocks.clone(), MemoryLimits(256 * MIB)), blocks)
    }

    #[test]
    fn memory_that_one_reservation_releases_is_granted_to_another() {
        let (manager, blocks) = create_manager();
        let mut first = manager.create_reservation();
        let mut second = manager.create_reservation();
        first.try_grow(40 * MIB).unwrap();
        assert_eq!(second.try_grow(32 * MIB), Err(MemoryError::Exhausted { requested_bytes: 32 * MIB }));
        assert_eq!(second.get_size_bytes(), 0);

        first.shrink(30 * MIB).unwrap();
        assert_eq!((first.get_size_bytes(), blocks.get_accounted_bytes()), (10 * MIB, 0));
        std::thread::spawn(move || second.try_grow(32 * MIB)).join().unwrap().unwrap();
        drop(first);
        assert_eq!((*manager.0.free_task_bytes.lock(), blocks.get_accounted_bytes()), (16 * MIB, 0));
    }

    #[test]
    fn invalid_resize_fails_and_keeps_the_size() {
        let mut reservation = create_manager().0.create_reservation();
        reservation.try_grow_to(5).unwrap();
        assert_eq!(reservation.shrink(6), Err(MemoryError::Underflow { released_bytes: 6, size_bytes: 5 }));
        assert_eq!(reservation.try_grow(u64::MAX), Err(MemoryError::Exhausted { requested_bytes: u64::MAX }));
        assert_eq!(reservation.get_size_bytes(), 5);
    }

    #[test]
    fn unspillable_memory_is_limited_across_reservations() {
        let (manager, _) = create_manager();
        let describe = || (String::new(), "");
        let mut first = manager.create_reservation();
        let mut second = manager.create_reservation();
        first.reserve_unspillable(60 * MIB, describe).unwrap();
        assert_eq!(second.reserve_unspillable(60 * MIB, describe), Err(Failure::InsufficientMemory));
        first.shrink(30 * MIB).unwrap();
        assert_eq!(second.reserve_unspillable(60 * MIB, describe), Ok(()));
    }
}
