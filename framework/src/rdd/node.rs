//! The driver's state of one RDD. Its layout is computed at the first action, because that may list files or run a job.

use crate::lineage::{CallSite, PartitionLayout, Persistence, RddDescriptor, drop_without_recursion};
use crate::{Context, Result, StorageLevel};
use firesteel_executor::codec;
use firesteel_executor::messages::{CleanupTarget, RddId};
use firesteel_scheduler::{SerializedOperator, allocate_id};
use parking_lot::Mutex;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

pub(super) type LayoutFunction = Box<dyn Fn(&[Arc<RddDescriptor>]) -> Result<PartitionLayout> + Send + Sync>;

pub(super) struct RddNode {
    pub context: Context,
    pub id: RddId,
    call_site: CallSite,
    compute: Result<SerializedOperator, codec::Error>,
    pub persistence: Arc<Persistence>,
    /// `None` if the RDD is not checkpointed, `Some(None)` after a local checkpoint, and otherwise the checkpoint's
    /// directory. The lock is held while a checkpoint is written.
    pub checkpoint: Mutex<Option<Option<PathBuf>>>,
    state: Mutex<NodeState>,
}

enum NodeState {
    Pending {
        parents: Vec<Arc<RddNode>>,
        compute_layout: LayoutFunction,
    },
    /// The layout is now fixed, so that every job sees the same partitions.
    Defined(Arc<RddDescriptor>),
    Dropped,
}

impl RddNode {
    pub fn new(
        context: &Context,
        call_site: CallSite,
        parents: Vec<Arc<RddNode>>,
        compute: Result<SerializedOperator, codec::Error>,
        compute_layout: LayoutFunction,
    ) -> Arc<Self> {
        let (id, state) = (RddId(allocate_id()), Mutex::new(NodeState::Pending { parents, compute_layout }));
        Arc::new(Self {
            context: context.clone(),
            id,
            call_site,
            compute,
            persistence: Arc::default(),
            checkpoint: Mutex::default(),
            state,
        })
    }

    /// Sets the storage level to `level` unless the RDD already has one. Returns the resulting level.
    pub fn persist(&self, level: StorageLevel) -> StorageLevel {
        self.persistence
            .cleanup_guard
            .get_or_init(|| self.context.driver().create_cleanup_guard(CleanupTarget::Rdd(self.id)));
        *self.persistence.level.lock().get_or_insert(level)
    }

    pub fn unpersist(&self) {
        if self.persistence.level.lock().take().is_some() {
            self.context.driver().release_data(CleanupTarget::Rdd(self.id));
        }
    }

    /// Replaces this RDD's lineage with `source`, which has no parent and yields the same partitions.
    pub fn truncate_lineage(self: &Arc<Self>, source: &RddDescriptor) -> Result<()> {
        let old_descriptor = self.get_descriptor()?;
        let layout = PartitionLayout {
            partition_count: old_descriptor.layout.partition_count,
            partitioner: old_descriptor.layout.partitioner.clone(),
            shuffle_partition_count: old_descriptor.layout.shuffle_partition_count,
            describe_split: source.layout.describe_split,
            ..PartitionLayout::for_source(source.layout.splits.clone(), 0)
        };
        let (id, call_site, compute, persistence) =
            (self.id, source.call_site.clone(), source.compute.clone(), self.persistence.clone());
        let new_descriptor =
            Arc::new(RddDescriptor { id, call_site, compute, layout, persistence, replacement: OnceLock::new() });
        *self.state.lock() = NodeState::Defined(old_descriptor.replacement.get_or_init(|| new_descriptor).clone());
        Ok(())
    }

    /// Returns this RDD's descriptor, after defining the RDD and any pending ancestors. An RDD whose definition fails
    /// stays pending.
    pub fn get_descriptor(self: &Arc<Self>) -> Result<Arc<RddDescriptor>> {
        // An explicit stack avoids recursion, because a lineage can be thousands of RDDs deep.
        let mut pending = vec![self.clone()];
        loop {
            let node = pending.last().expect("the function returns when the stack becomes empty").clone();
            let mut state = node.state.lock();
            if let NodeState::Pending { parents, compute_layout } = &*state {
                let undefined = parents.iter().filter(|parent| parent.try_get_descriptor().is_none());
                let previous_length = pending.len();
                pending.extend(undefined.rev().cloned());
                if pending.len() > previous_length {
                    continue;
                }
                *state = NodeState::Defined(node.create_descriptor(parents, compute_layout)?);
            }
            pending.pop();
            if let (NodeState::Defined(descriptor), []) = (&*state, &pending[..]) {
                return Ok(descriptor.clone());
            }
        }
    }

    fn try_get_descriptor(&self) -> Option<Arc<RddDescriptor>> {
        if let NodeState::Defined(descriptor) = &*self.state.lock() { Some(descriptor.clone()) } else { None }
    }

    fn create_descriptor(&self, parents: &[Arc<RddNode>], layout: &LayoutFunction) -> Result<Arc<RddDescriptor>> {
        let Self { id, call_site, .. } = *self;
        if !parents.iter().all(|parent| parent.context.is_same_context(&self.context)) {
            return Err(call_site
                .invalid_argument("the input RDDs belong to different contexts; create them all from one Context"));
        }
        let compute = self.compute.as_ref().map_err(|error| call_site.invalid_argument(error))?.clone();
        let mut layout = layout(&parents.iter().filter_map(|parent| parent.try_get_descriptor()).collect::<Vec<_>>())?;
        if parents.is_empty() && layout.shuffle_partition_count > 0 {
            layout.shuffle_partition_count = layout.shuffle_partition_count.max(self.context.default_parallelism());
        }
        Ok(Arc::new(RddDescriptor {
            id,
            call_site: call_site.into(),
            compute,
            layout,
            persistence: self.persistence.clone(),
            replacement: OnceLock::new(),
        }))
    }
}

impl Drop for RddNode {
    fn drop(&mut self) {
        drop_without_recursion(Box::new(std::mem::replace(self.state.get_mut(), NodeState::Dropped)));
    }
}
