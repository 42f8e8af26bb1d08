//! Approximate distinct counts with HyperLogLog. The high bits of a record's hash select a register, which stores the
//! maximum rank: one more than the number of leading zeros in the remaining bits.

use super::Partitioning::Dropped;
use super::folds::fold_partition;
use super::{Rdd, with_operation_name};
use crate::batch::emit_owned;
use crate::lineage::CallSite;
use crate::partitioner::compute_stable_hash;
use crate::{Data, Key, Result, capture};
use std::hash::Hash;

impl<T: Data> Rdd<T> {
    /// Estimates the number of distinct records, in one pass and with little memory. `accuracy` is the relative
    /// standard error, from 0.001 to 1; Spark's default is 0.05. The same records always give the same estimate.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let estimate = sc.parallelize(0..30_000).map(|n| n % 10_000).count_approx_distinct(0.01)?;
    /// assert!((9_700..10_300).contains(&estimate));
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn count_approx_distinct(&self, accuracy: f64) -> Result<usize>
    where
        T: Key,
    {
        let call_site = CallSite::capture_caller("count_approx_distinct");
        let bits = get_register_bits(accuracy).map_err(|message| call_site.invalid_argument(message))?;
        let ranks = self.create_narrow_child(call_site, Dropped, bits, |&bits, partition, sink| {
            let registers = fold_partition(partition, &vec![0; 1 << bits], &|registers: &mut Vec<u8>, record: &T| {
                let (register, rank) = get_register_and_rank(record, bits);
                registers[register as usize] = rank.max(registers[register as usize]);
            })?;
            emit_owned((0_u32..).zip(registers).filter(|(_, rank)| *rank > 0), sink)
        });
        let merge_registers = || {
            ranks
                .reduce_by_key(|a, b| *a.max(b))
                .map(|(_, rank)| summarize_register(*rank))
                .fold((0, 0.0), merge_summaries)
        };
        Ok(estimate_cardinality(call_site.with_call_site(merge_registers)?, bits))
    }
}

impl<K: Data, V: Data> Rdd<(K, V)> {
    /// Estimates the number of distinct values of each key, as [`count_approx_distinct`](Self::count_approx_distinct)
    /// does for records.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let visits = sc.parallelize([('a', 1), ('a', 1), ('a', 2), ('b', 1)]);
    /// assert_eq!(visits.count_approx_distinct_by_key(0.01).sort_by_key().collect()?, [('a', 2), ('b', 1)]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn count_approx_distinct_by_key(&self, accuracy: f64) -> Rdd<(K, usize)>
    where
        K: Key,
        V: Key,
    {
        const OPERATION_NAME: &str = "count_approx_distinct_by_key";
        let bits = match get_register_bits(accuracy) {
            Ok(bits) => bits,
            Err(message) => {
                return Rdd::create_failing_rdd(self.context(), CallSite::capture_caller(OPERATION_NAME), message);
            }
        };
        // Each nonzero register is a separate record, so that a key with few values needs little memory.
        with_operation_name(OPERATION_NAME, || {
            let ranks = self.map(capture!([bits] move |(key, value)| {
                let (register, rank) = get_register_and_rank(value, *bits);
                ((key.clone(), register), rank)
            }));
            let max_ranks =
                ranks.reduce_by_key(|a, b| *a.max(b)).map(|((key, _), rank)| (key.clone(), summarize_register(*rank)));
            max_ranks
                .reduce_by_key(merge_summaries)
                .map_values(capture!([bits] move |summary| estimate_cardinality(*summary, *bits)))
        })
    }
}

/// The number of nonzero registers, and the sum of 2^-rank over them.
type RegisterSummary = (u32, f64);

fn summarize_register(rank: u8) -> RegisterSummary {
    (1, 0.5_f64.powi(rank.into()))
}

fn merge_summaries(a: &RegisterSummary, b: &RegisterSummary) -> RegisterSummary {
    (a.0 + b.0, a.1 + b.1)
}

/// Returns log2 of the register count for `accuracy`. The standard error with m registers is 1.04 / √m.
fn get_register_bits(accuracy: f64) -> Result<u32, String> {
    let bits = (0.001..=1.0).contains(&accuracy).then(|| (2.0 * (1.04 / accuracy).log2()).ceil().max(6.0) as u32);
    bits.ok_or_else(|| format!("the accuracy is {accuracy}; expected a value from 0.001 to 1"))
}

#[inline]
fn get_register_and_rank(value: &impl Hash, bits: u32) -> (u32, u8) {
    // The partitioner's hash spreads integers more evenly than a random function, which would bias the estimate.
    let hash = xxhash_rust::xxh3::xxh3_64(&compute_stable_hash(value).to_le_bytes());
    ((hash >> (64 - bits)) as u32, (hash << bits).leading_zeros() as u8 + 1)
}

/// Ertl's estimator. Its correction series for the empty registers keeps it unbiased at small counts too.
fn estimate_cardinality((nonzero_count, sum): RegisterSummary, bits: u32) -> usize {
    if nonzero_count == 0 {
        return 0;
    }
    let register_count = f64::from(1 << bits);
    let empty_fraction = 1.0 - f64::from(nonzero_count) / register_count;
    let terms = std::iter::successors(Some((empty_fraction * empty_fraction, 1.0)), |(power, weight)| {
        Some((power * power, weight * 2.0))
    });
    let series: f64 = terms.take_while(|(power, _)| *power > 0.0).map(|(power, weight)| power * weight).sum();
    (register_count * register_count
        / (2.0 * std::f64::consts::LN_2)
        / (register_count * (empty_fraction + series) + sum))
        .round() as usize
}
