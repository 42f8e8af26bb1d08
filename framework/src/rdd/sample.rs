//! Random sampling. A sample is reproducible for the same seed and the same partitioning.

use super::Partitioning::Preserved;
use super::narrow::{filter_partition, flat_map_partition, try_filter_partition};
use super::{OperatorState, Rdd, create_input_changed_failure, create_one_to_one_layout};
use crate::batch::{Interrupt, OperatorResult};
use crate::error::format_key;
use crate::hash_table::OrderedHashTable;
use crate::lineage::{CallSite, InputCheck, PartitionLayout, RddDescriptor, encode_splits};
use crate::pipeline::PartitionContext;
use crate::{Data, Key, Result, Ship};
use fastrand::Rng;
use std::iter::repeat_n;
use std::sync::Arc;

/// Ids of the driver's random number streams. A task uses its partition index as its stream id.
const ALLOCATION_STREAM: usize = usize::MAX;
const SHUFFLE_STREAM: usize = usize::MAX - 1;

type FastHashMap<K, V> = std::collections::HashMap<K, V, foldhash::fast::RandomState>;

impl<T: Data> Rdd<T> {
    /// Returns a random sample, which is reproducible for the same `seed` and partitioning. The partitioner is
    /// preserved.
    ///
    /// Without replacement, `fraction` is the probability that a record is selected. With replacement, it is the
    /// expected number of copies of each record.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let tenth = sc.parallelize(0..10_000).sample(false, 0.1, 42);
    /// assert!((900..1100).contains(&tenth.count()?));
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn sample(&self, with_replacement: bool, fraction: f64, seed: u64) -> Self {
        let call_site = CallSite::capture_caller("sample");
        if let Err(message) = validate_fraction(with_replacement, fraction) {
            return Self::create_failing_rdd(self.context(), call_site, message);
        } else if !with_replacement {
            return self.sample_interval(call_site, (0.0, fraction), seed, None);
        }
        self.sample_independently(call_site, (true, seed), fraction, |fraction, _| Ok(*fraction))
    }

    /// Splits the records at random into one RDD for each of `weights`, with sizes proportional to the weights. Every
    /// record is in exactly one of the RDDs.
    ///
    /// Each returned RDD recomputes the input, and its job fails if the records or their order differ from what another
    /// of them has read. Cache an input that is not deterministic.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let splits = sc.parallelize(0..1000).random_split(&[0.8, 0.2], 42)?;
    /// assert_eq!(splits[0].count()? + splits[1].count()?, 1000);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn random_split(&self, weights: &[f64], seed: u64) -> Result<Vec<Self>> {
        let (call_site, total) = (CallSite::capture_caller("random_split"), weights.iter().sum::<f64>());
        if !(total > 0.0 && total.is_finite()) || weights.iter().any(|weight| *weight < 0.0) {
            return Err(call_site.invalid_argument(format!(
                "the weights are {weights:?}; expected non-negative weights with a finite, positive sum"
            )));
        }
        let input_check = InputCheck::SameSequence(Arc::default());
        let mut cumulative_weight = 0.0;
        let create_split = |weight: &f64| {
            let start = cumulative_weight / total;
            cumulative_weight += weight;
            self.sample_interval(call_site, (start, cumulative_weight / total), seed, Some(input_check.clone()))
        };
        Ok(weights.iter().map(create_split).collect())
    }

    /// Returns exactly `n` random records, in random order. Without replacement, it returns all records if there are
    /// fewer than `n`. The RDD is read twice.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// assert_eq!(sc.parallelize(0..1000).take_sample(false, 5, 42)?.len(), 5);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn take_sample(&self, with_replacement: bool, n: usize, seed: u64) -> Result<Vec<T>> {
        let call_site = CallSite::capture_caller("take_sample");
        let get_sample_size = move |(): &(), count: usize| Ok(if with_replacement { n } else { n.min(count) });
        let sample = self.sample_exactly(call_site, (with_replacement, seed), |_| &(), get_sample_size);
        let mut records = call_site.with_call_site(|| sample.collect())?;
        create_rng(SHUFFLE_STREAM, seed).shuffle(&mut records);
        Ok(records)
    }

    /// Draws a uniform random number in `0..1` for each record, and selects the record if the number is in
    /// `start..end`.
    fn sample_interval(
        &self,
        call_site: CallSite,
        (start, end): (f64, f64),
        seed: u64,
        input_check: Option<InputCheck>,
    ) -> Self {
        let compute_layout = move |parent: &Arc<RddDescriptor>| {
            Ok(PartitionLayout { input_check: input_check.clone(), ..create_one_to_one_layout(parent, Preserved) })
        };
        self.create_child(call_site, compute_layout, (start..end, seed), |(range, seed), partition, sink| {
            let mut rng = create_rng(partition.index, *seed);
            filter_partition(partition, sink, |_| range.contains(&rng.f64()))
        })
    }

    fn sample_independently<S: OperatorState>(
        &self,
        call_site: CallSite,
        parameters: (bool, u64),
        fractions: S,
        get_fraction: impl Fn(&S, &T) -> OperatorResult<f64> + Ship + Copy,
    ) -> Self {
        self.create_narrow_child(
            call_site,
            Preserved,
            (parameters, fractions),
            move |&((with_replacement, seed), ref fractions), partition, sink| {
                let mut rng = create_rng(partition.index, seed);
                if !with_replacement {
                    return try_filter_partition(partition, sink, |record| {
                        Ok(rng.f64() < get_fraction(fractions, record)?)
                    });
                }
                // In a process with exponential gaps, the event count in an interval of length `fraction` is Poisson.
                let mut distance_to_next = sample_exponential(&mut rng);
                flat_map_partition(partition, sink, |record: &T, out| {
                    distance_to_next -= get_fraction(fractions, record)?;
                    let arrivals =
                        || (distance_to_next < 0.0).then(|| distance_to_next += sample_exponential(&mut rng));
                    out.extend(std::iter::from_fn(arrivals).map(|()| record.clone()));
                    Ok(())
                })
            },
        )
    }

    /// Counts the records of each stratum in each partition, divides the stratum's `sample_size` among the
    /// partitions at random, and has each task select its share.
    fn sample_exactly<K: Key>(
        &self,
        call_site: CallSite,
        (with_replacement, seed): (bool, u64),
        get_stratum: impl Fn(&T) -> &K + Ship + Copy,
        sample_size: impl Fn(&K, usize) -> Result<usize, String> + Send + Sync + 'static,
    ) -> Self {
        let input = self.clone();
        let compute_layout = move |parent: &Arc<RddDescriptor>| {
            let sizes =
                input.run_tasks(call_site, None, (), move |(), partition| count_strata(partition, get_stratum))?;
            let mut samplers = FastHashMap::<&K, ExactSampler>::default();
            for (key, size) in sizes.iter().flatten() {
                samplers
                    .entry(key)
                    .or_insert(ExactSampler { remaining_selections: 0, remaining_records: 0, with_replacement })
                    .remaining_records += size;
            }
            for (key, sampler) in &mut samplers {
                sampler.remaining_selections = sample_size(key, sampler.remaining_records)
                    .map_err(|message| call_site.invalid_argument(message))?;
            }
            let mut rng = create_rng(ALLOCATION_STREAM, seed);
            let mut allocate_share = |key, record_count| {
                let sample_size = samplers
                    .get_mut(key)
                    .expect("every stratum has been counted")
                    .sample_next_records(record_count, &mut rng);
                (
                    key,
                    ExactSampler {
                        remaining_selections: sample_size,
                        remaining_records: record_count,
                        with_replacement,
                    },
                )
            };
            let shares =
                sizes.iter().map(|sizes| Vec::from_iter(sizes.iter().map(|(key, size)| allocate_share(key, *size))));
            Ok(PartitionLayout {
                splits: encode_splits(call_site, shares)?,
                ..create_one_to_one_layout(parent, Preserved)
            })
        };
        self.create_child(
            call_site,
            compute_layout,
            (with_replacement, seed),
            move |&(with_replacement, seed), partition, sink| {
                let mut samplers = FastHashMap::from_iter(partition.decode_split::<Vec<(K, ExactSampler)>>()?);
                let mut rng = create_rng(partition.index, seed);
                let mut get_copy_count = |record: &T| match samplers.get_mut(get_stratum(record)) {
                    Some(sampler) if sampler.remaining_records > 0 => Ok(sampler.sample_next_record(&mut rng)),
                    _ => Err(create_input_changed_failure(partition)),
                };
                if with_replacement {
                    flat_map_partition(partition, sink, |record, out| {
                        get_copy_count(record).map(|count| out.extend(repeat_n(record, count).cloned()))
                    })?;
                } else {
                    try_filter_partition(partition, sink, |record| Ok(get_copy_count(record)? > 0))?;
                }
                if samplers.values().any(|sampler| sampler.remaining_records > 0) {
                    Err(create_input_changed_failure(partition))
                } else {
                    Ok(())
                }
            },
        )
    }
}

impl<K: Data, V: Data> Rdd<(K, V)> {
    /// Like [`sample`](Self::sample), but with a separate fraction for each key. A key that is missing from `fractions`
    /// fails the job.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let pairs = sc.parallelize([('a', 1), ('b', 2), ('a', 3)]);
    /// assert_eq!(pairs.sample_by_key(false, [('a', 1.0), ('b', 0.0)], 42).collect()?, [('a', 1), ('a', 3)]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn sample_by_key(
        &self,
        with_replacement: bool,
        fractions: impl IntoIterator<Item = (K, f64)>,
        seed: u64,
    ) -> Self
    where
        K: Key,
    {
        let call_site = CallSite::capture_caller("sample_by_key");
        match validate_fractions(with_replacement, fractions) {
            Ok(fractions) => {
                self.sample_independently(call_site, (with_replacement, seed), fractions, |fractions, (key, _)| {
                    get_key_fraction(fractions, key).map_err(Interrupt::invalid_argument)
                })
            }
            Err(message) => Self::create_failing_rdd(self.context(), call_site, message),
        }
    }

    /// Like [`sample_by_key`](Self::sample_by_key), but returns exactly ⌈fraction × count⌉ pairs for each key. The
    /// first action reads the input one extra time, to count the keys.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let pairs = sc.parallelize(0..100).key_by(|n| n % 2);
    /// let sample = pairs.sample_by_key_exact(false, [(0, 0.1), (1, 0.5)], 42);
    /// assert_eq!(Vec::from_iter(sample.count_by_key()?), [(0, 5), (1, 25)]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn sample_by_key_exact(
        &self,
        with_replacement: bool,
        fractions: impl IntoIterator<Item = (K, f64)>,
        seed: u64,
    ) -> Self
    where
        K: Key,
    {
        let call_site = CallSite::capture_caller("sample_by_key_exact");
        match validate_fractions(with_replacement, fractions) {
            Ok(fractions) => self.sample_exactly(
                call_site,
                (with_replacement, seed),
                |(key, _)| key,
                move |key, count| Ok((get_key_fraction(&fractions, key)? * count as f64).ceil() as usize),
            ),
            Err(message) => Self::create_failing_rdd(self.context(), call_site, message),
        }
    }
}

/// The state of an exact-size sample: how many selections remain, and among how many remaining records.
#[derive(serde::Serialize, serde::Deserialize)]
struct ExactSampler {
    remaining_selections: usize,
    remaining_records: usize,
    with_replacement: bool,
}

impl ExactSampler {
    /// Returns how many times the next record is selected.
    #[inline]
    fn sample_next_record(&mut self, rng: &mut Rng) -> usize {
        if self.with_replacement {
            return self.sample_next_records(1, rng);
        }
        let selection_count = usize::from(rng.usize(..self.remaining_records) < self.remaining_selections);
        (self.remaining_selections, self.remaining_records) =
            (self.remaining_selections - selection_count, self.remaining_records - 1);
        selection_count
    }

    /// Returns how many of the remaining selections fall on the next `size` records.
    fn sample_next_records(&mut self, size: usize, rng: &mut Rng) -> usize {
        let selection_count = if size == self.remaining_records || self.remaining_selections == 0 {
            self.remaining_selections
        } else if self.with_replacement {
            // Samples a binomial distribution by skipping from one success to the next.
            let (rate, mut trials) = (-(-(size as f64) / self.remaining_records as f64).ln_1p(), 0.0);
            let success = || {
                trials += (sample_exponential(rng) / rate).floor() + 1.0;
                (trials <= self.remaining_selections as f64).then_some(())
            };
            std::iter::from_fn(success).count()
        } else {
            // Samples a hypergeometric distribution. It is symmetric in the two counts, so the loop uses the smaller.
            let (draws, success_count) = (size.min(self.remaining_selections), size.max(self.remaining_selections));
            (0..draws).fold(0, |hits, drawn| {
                hits + usize::from(rng.usize(..self.remaining_records - drawn) < success_count - hits)
            })
        };
        (self.remaining_selections, self.remaining_records) =
            (self.remaining_selections - selection_count, self.remaining_records - size);
        selection_count
    }
}

/// Returns the record count of each stratum, in order of first occurrence.
fn count_strata<T: Data, K: Key>(
    partition: &PartitionContext,
    get_stratum: impl Fn(&T) -> &K,
) -> OperatorResult<Vec<(K, usize)>> {
    let mut sizes = OrderedHashTable::<K, usize>::new();
    partition.for_each_record(0, |record| {
        match sizes.find(sizes.hash_key(get_stratum(record)), get_stratum(record)) {
            Ok(size) => *size += 1,
            Err(vacant_entry) => sizes.insert(vacant_entry, get_stratum(record).clone(), 1),
        }
    })?;
    Ok(sizes.into_entries())
}

/// Creates the generator for stream `stream` of `seed`. Both are hashed, because nearby seeds give correlated output.
fn create_rng(stream: usize, seed: u64) -> Rng {
    Rng::with_seed(xxhash_rust::xxh3::xxh3_64_with_seed(&(stream as u64).to_le_bytes(), seed))
}

fn sample_exponential(rng: &mut Rng) -> f64 {
    -(1.0 - rng.f64()).ln()
}

fn validate_fraction(with_replacement: bool, fraction: f64) -> Result<f64, String> {
    let is_valid = (0.0..=if with_replacement { 1e9 } else { 1.0 }).contains(&fraction);
    is_valid.then_some(fraction).ok_or_else(|| {
        format!("the fraction is {fraction}; expected a value from 0 to 1, or up to 1e9 with replacement")
    })
}

fn validate_fractions<K: Key>(
    with_replacement: bool,
    fractions: impl IntoIterator<Item = (K, f64)>,
) -> Result<FastHashMap<K, f64>, String> {
    fractions.into_iter().map(|(key, fraction)| Ok((key, validate_fraction(with_replacement, fraction)?))).collect()
}

#[inline]
fn get_key_fraction<K: Key>(fractions: &FastHashMap<K, f64>, key: &K) -> Result<f64, String> {
    #[cold]
    fn format_missing_fraction(key: &impl serde::Serialize) -> String {
        format!("key {} has no fraction; `fractions` must contain every key", format_key(key))
    }
    fractions.get(key).copied().ok_or_else(|| format_missing_fraction(key))
}
