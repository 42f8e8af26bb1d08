//! Spark's asynchronous actions. [`Context::spawn`](crate::Context::spawn) runs any other action asynchronously.

use super::Rdd;
use crate::lineage::CallSite;
use crate::{Data, JobHandle, Result, Ship};

impl<T: Data> Rdd<T> {
    /// Starts [`count`](Self::count) in the background, and returns a handle to join or cancel it.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// assert_eq!(sc.parallelize(0..9).count_async().join()?, 9);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn count_async(&self) -> JobHandle<usize> {
        self.spawn_action(CallSite::capture_caller("count_async"), Self::count)
    }

    /// Starts [`collect`](Self::collect) in the background, and returns a handle to join or cancel it.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// assert_eq!(sc.parallelize(0..2).collect_async().join()?, [0, 1]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn collect_async(&self) -> JobHandle<Vec<T>> {
        self.spawn_action(CallSite::capture_caller("collect_async"), Self::collect)
    }

    /// Starts [`take`](Self::take) in the background, and returns a handle to join or cancel it.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// assert_eq!(sc.parallelize(0..9).take_async(2).join()?, [0, 1]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn take_async(&self, n: usize) -> JobHandle<Vec<T>> {
        self.spawn_action(CallSite::capture_caller("take_async"), move |rdd| rdd.take(n))
    }

    /// Starts [`foreach`](Self::foreach) in the background, and returns a handle to join or cancel it.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// sc.parallelize(0..2).foreach_async(|n| println!("{n}")).join()?;
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn foreach_async(&self, f: impl Fn(&T) + Ship) -> JobHandle<()> {
        self.spawn_action(CallSite::capture_caller("foreach_async"), move |rdd| rdd.foreach(f))
    }

    /// Starts [`foreach_partition`](Self::foreach_partition) in the background, and returns a handle to join or cancel
    /// it.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// sc.parallelize(0..2).foreach_partition_async(|records| println!("{records:?}")).join()?;
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn foreach_partition_async(&self, f: impl Fn(&[T]) + Ship) -> JobHandle<()> {
        self.spawn_action(CallSite::capture_caller("foreach_partition_async"), move |rdd| rdd.foreach_partition(f))
    }

    fn spawn_action<R: Send + 'static>(
        &self,
        call_site: CallSite,
        action: impl FnOnce(&Self) -> Result<R> + Send + 'static,
    ) -> JobHandle<R> {
        let rdd = self.clone();
        self.context().spawn(move || call_site.with_call_site(|| action(&rdd)))
    }
}
