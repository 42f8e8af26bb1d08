//! Accessors for an RDD's properties. Those that return a `Result` may list input files or sample the keys of a sort,
//! as the first action would.

use super::Rdd;
use super::partitions::validate_partition_index;
use crate::lineage::{self, CallSite, RddDescriptor};
use crate::{Context, Data, Partitioner, Result};
use firesteel_executor::Record;
use std::collections::BTreeSet;
use std::sync::Arc;

/// The dependency of an RDD on one of its parents, as returned by [`Rdd::dependencies`].
///
/// ```
/// # let sc = firesteel::Context::local(2);
/// let numbers = sc.parallelize(1..=3);
/// let edges = numbers.map(|n| n + 1).dependencies()?;
/// assert_eq!((edges[0].parent, edges[0].is_shuffle), (numbers.id(), false));
/// # Ok::<(), firesteel::Error>(())
/// ```
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
#[non_exhaustive]
pub struct Dependency {
    /// The parent's [`id`](Rdd::id). Some operations create several RDDs, so the parent may be an intermediate one.
    pub parent: u64,
    /// `true` for a shuffle dependency, and `false` for a narrow dependency.
    pub is_shuffle: bool,
}

impl<T: Record> Rdd<T> {
    /// Returns the context that this RDD belongs to.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let numbers = sc.parallelize([1]);
    /// assert_eq!(numbers.union(&numbers.context().parallelize([2])).collect()?, [1, 2]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    pub fn context(&self) -> &Context {
        &self.node.context
    }

    /// Returns this RDD's id, which is unique within the app.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let numbers = sc.parallelize([1]);
    /// assert_eq!(numbers.id(), numbers.cache().id());
    /// ```
    pub fn id(&self) -> u64 {
        self.node.id.0
    }

    /// Sets this RDD's name, which [`to_debug_string`](Self::to_debug_string) shows.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// assert!(sc.parallelize([1]).set_name("ones").to_debug_string()?.contains("ones"));
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    pub fn set_name(&self, name: &str) -> Self {
        *self.node.persistence.name.lock() = Some(name.into());
        self.clone()
    }

    /// Returns the name that [`set_name`](Self::set_name) has set.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// assert_eq!(sc.parallelize([1]).set_name("ones").name().as_deref(), Some("ones"));
    /// ```
    pub fn name(&self) -> Option<String> {
        self.node.persistence.name.lock().clone()
    }

    /// Returns the number of partitions. This may list input files or sample the keys of a sort, as the first action
    /// would.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// assert_eq!(sc.parallelize_into(0..9, 3).num_partitions()?, 3);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    pub fn num_partitions(&self) -> Result<usize> {
        Ok(self.node.get_descriptor()?.layout.partition_count)
    }

    /// Returns whether this RDD has a partitioner of any type.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let placed = sc.parallelize([(1, 'a')]).partition_by(4);
    /// assert!(placed.is_partitioned()? && !placed.map(|pair| *pair).is_partitioned()?);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    pub fn is_partitioned(&self) -> Result<bool> {
        Ok(self.node.get_descriptor()?.layout.partitioner.is_some())
    }

    /// Returns this RDD's dependencies on its direct parents.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let pairs = sc.parallelize([(1, 'a')]);
    /// let dependency = pairs.partition_by(4).dependencies()?[0];
    /// assert_eq!((dependency.parent, dependency.is_shuffle), (pairs.id(), true));
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    pub fn dependencies(&self) -> Result<Vec<Dependency>> {
        let describe =
            |(parent, is_shuffle): (&Arc<RddDescriptor>, bool)| Dependency { parent: parent.id.0, is_shuffle };
        Ok(get_parents(&*self.node.get_descriptor()?).map(describe).collect())
    }

    /// Returns the preferred hosts of `partition`. The list is empty unless this RDD itself was defined with preferred
    /// locations.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// assert_eq!(sc.make_rdd([(1, vec!["db-1".to_string()])]).preferred_locations(0)?, ["db-1"]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn preferred_locations(&self, partition: usize) -> Result<Vec<String>> {
        let (call_site, descriptor) = (CallSite::capture_caller("preferred_locations"), self.node.get_descriptor()?);
        let hosts = descriptor.layout.preferred_hosts.get(validate_partition_index(
            call_site,
            partition,
            descriptor.layout.partition_count,
        )?);
        Ok(hosts.cloned().unwrap_or_default())
    }

    /// Describes this RDD's lineage, with one line for each RDD: its id, operation, source location and partition
    /// count, whether it is persisted, and which parents it reads or shuffles.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let text = sc.parallelize([(1, 'a')]).group_by_key().to_debug_string()?;
    /// assert!(text.starts_with('#') && text.contains("group_by_key at") && text.contains("parallelize at"));
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    pub fn to_debug_string(&self) -> Result<String> {
        let (root, mut visited, mut text) = (self.node.get_descriptor()?, BTreeSet::new(), String::new());
        let mut unvisited = vec![&root];
        while let Some(rdd) = unvisited.pop() {
            if !visited.insert(rdd.id) {
                continue;
            }
            let name = rdd.persistence.name.lock().as_ref().map_or_default(|name| format!(" {name:?}"));
            text += &format!("#{}{name} {}: {} partitions", rdd.id, rdd.call_site, rdd.layout.partition_count);
            text.extend(rdd.persistence.level().map(|_| ", persisted"));
            for (parent, is_shuffle) in get_parents(rdd) {
                text += &format!(", {} #{}", if is_shuffle { "shuffles" } else { "reads" }, parent.id);
            }
            text.push('\n');
            unvisited.extend(get_parents(rdd).rev().map(|(parent, _)| parent));
        }
        Ok(text)
    }
}

impl<K: Data, V: Data> Rdd<(K, V)> {
    /// Returns this RDD's partitioner, if it has one of type `P`.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// use firesteel::HashPartitioner;
    ///
    /// let sums = sc.parallelize([('a', 1)]).reduce_by_key(|a, b| a + b);
    /// assert_eq!(sums.partitioner::<HashPartitioner>()?, Some(HashPartitioner::new(32)));
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    pub fn partitioner<P: Partitioner<K>>(&self) -> Result<Option<P>> {
        Ok(self
            .node
            .get_descriptor()?
            .layout
            .partitioner
            .as_ref()
            .and_then(|erased_partitioner| erased_partitioner.downcast_partitioner().cloned()))
    }
}

fn get_parents(rdd: &RddDescriptor) -> impl DoubleEndedIterator<Item = (&Arc<RddDescriptor>, bool)> {
    rdd.layout.dependencies.iter().map(|dependency| match dependency {
        lineage::Dependency::Narrow(parent, _) => (parent.resolve_replacement(), false),
        lineage::Dependency::Wide(shuffle) => (shuffle.parent.resolve_replacement(), true),
    })
}
