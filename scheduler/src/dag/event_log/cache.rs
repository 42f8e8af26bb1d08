//! Records cached RDDs and the locations of their blocks.

use super::{EventLog, truncate_text};
use crate::CallSite;
use crate::dag::Scheduler;
use crate::dag::block_tracker::BlockTracker;
use firesteel_executor::messages::{BlockId, BlockReport, CleanupTarget, RddId};
use firesteel_protocol::activity::{Blocks, CachedRdd};
use std::collections::BTreeMap;

/// A cached RDD. It does not refer to the RDD's descriptor, because that would prevent the RDD's release.
pub(super) struct LiveRdd {
    call_site: CallSite,
    name: Option<String>,
    level: String,
    partition_count: usize,
    block_bytes: BTreeMap<usize, u64>,
    is_changed: bool,
}

impl LiveRdd {
    fn describe(&self, id: RddId, block_tracker: &BlockTracker, freed_at: Option<f64>) -> CachedRdd {
        let (mut blocks_by_executor, mut cached_partitions) = (BTreeMap::<u64, Blocks>::new(), 0);
        for (partition, executors) in block_tracker.list_rdd_blocks(id) {
            cached_partitions += 1;
            for executor in executors {
                let blocks = blocks_by_executor.entry(executor.0).or_default();
                blocks.count += 1;
                blocks.bytes += self.block_bytes.get(partition).unwrap_or(&0);
            }
        }
        let (step, name, level) = (self.call_site.to_operator_info(), self.name.clone(), self.level.clone());
        CachedRdd {
            step,
            name,
            level,
            partitions: self.partition_count as u64,
            cached_partitions,
            holders: blocks_by_executor,
            freed_at,
        }
    }
}

impl EventLog {
    pub(super) fn mark_rdds_changed(&mut self) {
        self.rdds.values_mut().for_each(|rdd| rdd.is_changed = true);
    }

    pub(super) fn report_rdds(&mut self, block_tracker: &BlockTracker) {
        for (id, rdd) in self.rdds.iter_mut().filter(|(_, rdd)| rdd.is_changed) {
            rdd.is_changed = false;
            self.pending_report.cached_rdds.insert(id.0, rdd.describe(*id, block_tracker, None));
        }
    }
}

impl Scheduler {
    pub(in crate::dag) fn record_stored_block(&mut self, report: &BlockReport) {
        let (Some(event_log), Some((level, bytes))) = (&mut self.event_log, report.stored) else { return };
        let BlockId(id, partition) = report.block;
        let stage = self.attempts.get(&report.task).and_then(|attempt| self.stages.get(&attempt.stage));
        if let Some(rdd) = stage.and_then(|stage| stage.plan.rdds.get(&id)) {
            event_log.rdds.entry(id).or_insert_with(|| LiveRdd {
                call_site: rdd.call_site.clone(),
                name: rdd.persistence.name.lock().as_deref().map(truncate_text),
                level: level.to_string(),
                partition_count: rdd.layout.partition_count,
                block_bytes: BTreeMap::new(),
                is_changed: true,
            });
        }
        if let Some(rdd) = event_log.rdds.get_mut(&id) {
            rdd.block_bytes.insert(partition, bytes);
            rdd.is_changed = true;
        }
    }

    pub(in crate::dag) fn record_removed_blocks(&mut self) {
        if let Some(event_log) = &mut self.event_log {
            event_log.mark_rdds_changed();
        }
    }

    /// Records the release of an RDD. Must be called before its blocks are unregistered.
    pub(in crate::dag) fn record_release(&mut self, target: CleanupTarget) {
        if let (Some(event_log), CleanupTarget::Rdd(id)) = (&mut self.event_log, target)
            && let Some(rdd) = event_log.rdds.remove(&id)
        {
            event_log
                .pending_report
                .cached_rdds
                .insert(id.0, rdd.describe(id, &self.block_tracker, Some(event_log.now)));
        }
    }
}
