//! A model of one task: it reads, computes, stores and reports blocks as the real pipeline does.

use super::value::{ClosureKind, StoredBlock, Value};
use super::{ProcessId, Simulation};
use crate::plan::{OperatorInput, OperatorNode, StagePlan};
use firesteel_executor::messages::{
    BlockId, BlockKey, BlockReport, Checksum, ExecutorId, Failure, FromExecutor, Task, TaskMetrics,
};
use std::collections::BTreeMap;

/// Why a task has no result yet.
pub enum Interruption {
    Failed(Failure),
    /// A peer that it reads from is frozen.
    Blocked,
}

#[derive(Clone, Copy)]
struct RunningTask<'a> {
    process: ProcessId,
    task: &'a Task,
    plan: &'a StagePlan,
}

impl Simulation {
    pub(super) fn run_task(
        &mut self,
        id: ProcessId,
        task: &Task,
        plan: &StagePlan,
        usage: &mut TaskMetrics,
    ) -> Result<Checksum, Interruption> {
        let running = RunningTask { process: id, task, plan };
        let value = self.read_input(running, &plan.task_function.inputs[0], task.partition)?.remove(0);
        let checksum = value.get_checksum();
        let process = self.processes.get_mut(&id).expect("the process is handling an event");
        if std::mem::take(&mut process.panics_next) {
            let failure = Failure::UserError {
                rdd_id: None,
                message: "by chance".into(),
                input: None,
                backtrace: None,
                detail: None,
            };
            return Err(Interruption::Failed(failure));
        }
        if let Some(shuffle) = &plan.shuffle_target {
            let output = value.store_as(StoredBlock::MapOutput(shuffle.id, task.partition));
            process.blocks.insert(BlockKey::MapOutput(shuffle.id, task.partition, checksum), output);
        } else if let Some(app) = self.apps.get_mut(&id.0) {
            app.results.insert(checksum, value);
            usage.has_side_effects = app.foreach_steps.contains(&plan.task_function.id);
            let is_repeated = usage.has_side_effects
                && !app.visited_partitions.insert(BlockId(plan.task_function.id, task.partition));
            assert!(!is_repeated || self.has_failure, "a foreach visited a partition twice with no failure");
        }
        Ok(checksum)
    }

    fn read_input(
        &mut self,
        running: RunningTask,
        input: &OperatorInput,
        partition: usize,
    ) -> Result<Vec<Value>, Interruption> {
        let shuffle = match input {
            OperatorInput::Rdd(rdd, mapping) => {
                let step = &running.plan.rdds[rdd];
                return mapping
                    .get_parent_partitions(partition)
                    .map(|parent| self.produce_block(running, step, parent))
                    .collect();
            }
            OperatorInput::Shuffle(shuffle) => *shuffle,
        };
        let holders = self.processes[&running.process].map_output_locations.get(&shuffle);
        let mut values = BTreeMap::new();
        for (holder, maps) in holders.ok_or(Interruption::Failed(Failure::TaskKilled))? {
            for &(map, checksum) in maps {
                let value =
                    self.fetch_block(running.process, holder.id, BlockKey::MapOutput(shuffle, map, checksum))?;
                values
                    .insert(map, value.ok_or(Interruption::Failed(Failure::FetchFailed(holder.id, "missing".into())))?);
            }
        }
        Ok(values.into_values().collect())
    }

    fn produce_block(
        &mut self,
        running: RunningTask,
        step: &OperatorNode,
        partition: usize,
    ) -> Result<Value, Interruption> {
        let block = BlockId(step.id, partition);
        let listed = running.task.find_cached_input(block);
        let keys = match listed {
            Some(input) => input.get_key()..=input.get_key(),
            None => BlockKey::Cached(block, 0)..=BlockKey::Cached(block, Checksum::MAX),
        };
        let local = self.processes[&running.process].blocks.range(keys).next();
        let local = local.filter(|_| step.storage_level.is_some() || listed.is_some()).map(|(_, value)| value.clone());
        let is_computed = local.is_none() && listed.is_none();
        let value = match (local, listed) {
            (Some(value), Some(input)) if input.location.id == running.process.1 => return Ok(value),
            (Some(value), _) => value,
            (None, Some(input)) => {
                let gone = Interruption::Failed(Failure::BlockNotFound(input.location.id, block));
                self.fetch_block(running.process, input.location.id, input.get_key())?.ok_or(gone)?
            }
            (None, None) => self.compute_block(running, step, block)?,
        };
        let Some(level) = step.storage_level else { return Ok(value) };
        let value = value.store_as(StoredBlock::Cached(block));
        let checksum = value.get_checksum();
        let is_stored = !is_computed || level.uses_disk() || !self.is_memory_scarce;
        if is_stored {
            let process = self.processes.get_mut(&running.process).expect("the process is handling an event");
            process.blocks.insert(BlockKey::Cached(block, checksum), value.clone());
        }
        let stored = is_stored.then_some((level, 1));
        let report = BlockReport {
            task: running.task.id,
            block,
            checksum,
            is_computed,
            stored,
            accumulator_updates: Vec::new(),
        };
        self.send_from_executor(running.process, FromExecutor::Block(report));
        Ok(value)
    }

    fn compute_block(
        &mut self,
        running: RunningTask,
        step: &OperatorNode,
        block: BlockId,
    ) -> Result<Value, Interruption> {
        assert!(step.function.is_some(), "a task reached a cut with no block");
        let has_split = running.task.splits.iter().any(|(source, _)| *source == block);
        assert!(has_split || !step.inputs.is_empty(), "a task reached a source with no split");
        let mut inputs = Vec::new();
        for input in &step.inputs {
            inputs.extend(self.read_input(running, input, block.1)?);
        }
        let app = self.apps.get(&running.process.0);
        let kind = app.map_or(ClosureKind::Deterministic, |app| app.workload.closure_kinds[step.id.0 as usize]);
        Ok(Value::compute(block, kind, &inputs, self.random.u64(..)))
    }

    pub(super) fn fetch_block(
        &self,
        reader: ProcessId,
        holder: ExecutorId,
        key: BlockKey,
    ) -> Result<Option<Value>, Interruption> {
        match self.processes.get(&(reader.0, holder)).filter(|_| !self.processes[&reader].lost_peers.contains(&holder))
        {
            Some(peer) if peer.frozen.is_some() => Err(Interruption::Blocked),
            Some(peer) => Ok(peer.blocks.get(&key).cloned()),
            None => Err(Interruption::Failed(Failure::FetchFailed(holder, "connection refused".into()))),
        }
    }
}
