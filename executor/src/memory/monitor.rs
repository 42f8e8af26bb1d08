//! Keeps the process's resident size under its limit. Size estimates omit the memory that closures hold and that the
//! allocator retains.

use super::MemoryLimits;
use crate::storage::{BlockManager, EvictionPolicy};
use std::sync::{Arc, OnceLock};
use std::time::Instant;
use tokio::task::JoinHandle;

static RELEASE_MEMORY: OnceLock<fn()> = OnceLock::new();

/// Tells executors how to make the global allocator return freed memory to the system. Call it before `run`.
///
/// An executor that is low on memory spills its blocks to disk, but an allocator may retain the freed pages, and the
/// executor may then be killed. The system allocator needs no such call. For `mimalloc`, pass `||
/// mimalloc::collect(true)`.
///
/// ```
/// # use firesteel_executor as firesteel;
/// firesteel::release_memory_with(|| mimalloc::collect(true));
/// ```
pub fn release_memory_with(release: fn()) {
    let _ = RELEASE_MEMORY.set(release);
}

#[expect(unsafe_code, reason = "a call into the C library")]
fn trim_heap() {
    // SAFETY: `malloc_trim` takes no pointer, and may be called from any thread at any time.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Evicts the blocks that exceed the memory limit, and returns their memory to the system. This call can be slow.
pub(crate) fn shrink_memory(blocks: &BlockManager) {
    if let Err(error) = blocks.evict_blocks(EvictionPolicy::Anything) {
        crate::log_message(error);
    }
    RELEASE_MEMORY.get().unwrap_or(&(trim_heap as fn()))();
}

/// Returns this process's resident memory, excluding mapped files. The agent enforces its limit on the same value.
fn read_private_memory_bytes() -> Option<u64> {
    let statm = std::fs::read_to_string("/proc/self/statm").ok()?;
    let parse_page_count = |field: usize| statm.split(' ').nth(field)?.parse::<u64>().ok();
    Some(parse_page_count(1)?.saturating_sub(parse_page_count(2)?) * rustix::param::page_size() as u64)
}

pub(crate) struct MemoryMonitor {
    blocks: Arc<BlockManager>,
    limits: MemoryLimits,
    pub resident_bytes: u64,
    /// The part of `resident_bytes` that is neither blocks nor execution memory.
    unaccounted_bytes: u64,
    shrink_task: Option<JoinHandle<()>>,
}

impl MemoryMonitor {
    pub fn new(blocks: Arc<BlockManager>, limits: MemoryLimits) -> Self {
        Self { blocks, limits, resident_bytes: 0, unaccounted_bytes: 0, shrink_task: None }
    }

    pub fn measure_memory(&mut self) {
        self.resident_bytes = read_private_memory_bytes().unwrap_or(0);
        self.unaccounted_bytes = self.resident_bytes.saturating_sub(self.blocks.get_accounted_bytes());
    }

    /// Returns the most that blocks and execution memory can use, given the last measurement.
    pub fn get_available_bytes(&self, core_count: u64) -> u64 {
        self.limits
            .high_watermark_bytes(core_count)
            .saturating_sub(self.unaccounted_bytes)
            .min(self.limits.shared_memory_bytes(core_count))
    }

    /// Starts shrinking the process if it is near its limit.
    pub fn shrink_if_needed(&mut self, core_count: u64) {
        let is_shrinking = self.shrink_task.as_ref().is_some_and(|shrink_task| !shrink_task.is_finished());
        if self.resident_bytes > self.limits.high_watermark_bytes(core_count) && !is_shrinking {
            // A huge page is resident as a whole, however little of it is used.
            let _ = rustix::thread::disable_transparent_huge_pages(true);
            let blocks = self.blocks.clone();
            self.shrink_task = Some(tokio::task::spawn_blocking(move || {
                let start = Instant::now();
                shrink_memory(&blocks);
                // Trimming a large heap is slow, so limit it to half of the time.
                std::thread::sleep(start.elapsed());
            }));
        }
    }
}
