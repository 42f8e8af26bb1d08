use super::{Number, Rdd, Stats, format_input_changed_error};
use crate::lineage::CallSite;
use crate::{Data, Result, capture};

/// Up to this many buckets, a linear scan of the edges is faster than a binary search.
const MAX_LINEAR_SCAN_BUCKETS: usize = 64;
const MAX_BUCKETS: usize = 1 << 20;

impl<T: Data> Rdd<T> {
    /// Divides the range from the minimum to the maximum record into `buckets` buckets of equal width. Returns the
    /// bucket edges and the record count of each bucket. If all records are equal, there is one bucket. The RDD is read
    /// twice.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let (edges, counts) = sc.parallelize([0, 1, 2, 3, 4, 5, 10]).histogram(2)?;
    /// assert_eq!((edges, counts), (vec![0.0, 5.0, 10.0], vec![5, 2]));
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn histogram(&self, buckets: usize) -> Result<(Vec<f64>, Vec<usize>)>
    where
        T: Number,
    {
        let call_site = CallSite::capture_caller("histogram");
        if !(1..=MAX_BUCKETS).contains(&buckets) {
            return Err(call_site
                .invalid_argument(format!("there cannot be {buckets} buckets; choose from 1 to {MAX_BUCKETS}")));
        }
        let stats = call_site.with_call_site(|| self.stats())?;
        let Some(Stats { min, max, count, .. }) = stats.filter(|stats| (stats.max - stats.min).is_finite()) else {
            return Err(call_site
                .invalid_argument("the RDD is empty, or contains NaN or an infinity; use histogram_with_edges"));
        };
        let buckets = if min == max { 1 } else { buckets };
        let get_edge = |index| (min + (max - min) * index as f64 / buckets as f64).min(max);
        let edges = Vec::from_iter((0..buckets).map(get_edge).chain([max]));
        let (counts, outside_count) = self.count_buckets(call_site, &edges)?;
        if outside_count > 0 || counts.iter().sum::<usize>() != count {
            return Err(call_site.invalid_argument(format_input_changed_error(self.storage_level().is_some())));
        }
        Ok((edges, counts))
    }

    /// Returns the record count of each bucket between consecutive `edges`. A bucket includes its lower edge, and only
    /// the last also includes its upper edge. NaN and records outside all buckets are not counted.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// assert_eq!(sc.parallelize([-1, 0, 1, 10, 11]).histogram_with_edges(&[0.0, 1.0, 10.0])?, [1, 2]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn histogram_with_edges(&self, edges: &[f64]) -> Result<Vec<usize>>
    where
        T: Number,
    {
        let call_site = CallSite::capture_caller("histogram_with_edges");
        if edges.len() < 2 || !edges.is_sorted() {
            return Err(call_site.invalid_argument("expected at least two edges, in ascending order and with no NaN"));
        }
        self.count_buckets(call_site, edges).map(|(counts, _)| counts)
    }

    /// Returns the count of each bucket between `edges`, and the count of the records that are in none.
    fn count_buckets(&self, call_site: CallSite, edges: &[f64]) -> Result<(Vec<usize>, usize)>
    where
        T: Number,
    {
        let add = capture!([edges] move |counts: &mut Vec<usize>, x: &T| {
            let (x, last) = (x.to_f64(), edges.len() - 1);
            if edges[0] <= x && x <= edges[last] {
                let (inner_edges, is_at_or_below) = (&edges[1..last], |edge: &f64| *edge <= x);
                let uses_linear_scan = last <= MAX_LINEAR_SCAN_BUCKETS;
                counts[if uses_linear_scan { inner_edges.iter().filter(|edge| is_at_or_below(edge)).count() } else { inner_edges.partition_point(is_at_or_below) }] += 1;
            } else {
                counts[last] += 1;
            }
        });
        let merge = |counts: &mut Vec<usize>, other_counts: Vec<usize>| {
            counts.iter_mut().zip(other_counts).for_each(|(a, b)| *a += b)
        };
        let mut counts = call_site.with_call_site(|| self.aggregate(vec![0; edges.len()], add, merge))?;
        let outside_count = counts.pop().expect("there are at least two edges");
        Ok((counts, outside_count))
    }
}
