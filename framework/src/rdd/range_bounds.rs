//! Chooses the bounds of a range partitioner from a sample of an RDD's keys.

use super::Rdd;
use crate::lineage::CallSite;
use crate::partitioner::validate_partition_count;
use crate::{Data, RangePartitioner, Result, Ship, Sortable};

impl<K: Sortable<By>, By: Ship> RangePartitioner<K, By> {
    /// Runs a job that samples the keys of `rdd`, and chooses bounds that split it into `partitions` ranges of about
    /// equal size. The result has fewer partitions if there are few distinct keys.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let pairs = sc.parallelize(0..1000).key_by(|n| *n);
    /// let ranges = firesteel::RangePartitioner::sampled(4, &pairs)?;
    /// assert_eq!(pairs.partition_by(ranges).num_partitions()?, 4);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn sampled<V: Data>(partitions: usize, rdd: &Rdd<(K, V)>) -> Result<Self> {
        Self::from_sample(CallSite::capture_caller("RangePartitioner::sampled"), partitions, rdd, |(key, _)| key)
    }

    pub(crate) fn from_sample<T: Data>(
        call_site: CallSite,
        partitions: usize,
        rdd: &Rdd<T>,
        get_key: impl Fn(&T) -> &K + Ship + Copy,
    ) -> Result<Self> {
        const SAMPLES_PER_RANGE: usize = 60;
        validate_partition_count(partitions).map_err(|message| call_site.invalid_argument(message))?;
        let reservoir_size = (SAMPLES_PER_RANGE * partitions).div_ceil(rdd.num_partitions()?.max(1));
        let reservoirs = rdd.run_tasks(call_site, None, reservoir_size, move |&capacity, partition| {
            let mut rng = fastrand::Rng::with_seed(partition.index as u64);
            let (mut keys, mut record_count) = (Vec::<K>::new(), 0);
            partition.for_each_record(0, |record: &T| {
                let key = get_key(record);
                record_count += 1;
                if keys.len() < capacity {
                    keys.push(key.clone());
                } else if let Some(replaced) = keys.get_mut(rng.usize(..record_count)) {
                    replaced.clone_from(key);
                }
            })?;
            Ok((keys, record_count))
        })?;

        let records_per_range =
            reservoirs.iter().map(|(_, record_count)| *record_count as f64).sum::<f64>() / partitions as f64;
        let mut weighted_keys = Vec::new();
        for (keys, record_count) in reservoirs {
            let weight = record_count as f64 / keys.len() as f64;
            weighted_keys.extend(keys.into_iter().map(|key| (key, weight)));
        }
        weighted_keys.sort_by(|a, b| a.0.compare(&b.0));
        let (mut bounds, mut cumulative_weight) = (Vec::new(), 0.0);
        for (key, weight) in weighted_keys {
            cumulative_weight += weight;
            if bounds.len() + 1 < partitions && cumulative_weight >= records_per_range * (bounds.len() + 1) as f64 {
                bounds.push(key);
            }
        }
        Ok(Self::new(bounds))
    }
}
