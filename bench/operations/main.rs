//! Times each operation and reader on two threads, against a baseline: a plain loop on one thread. See bench/README.md.

mod files;
mod narrow;
mod shuffles;

use firesteel::{Context, Data, Rdd, Result};
use std::hash::{Hash, Hasher};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const SIZES: [usize; 2] = [10_000, 10_000_000];
const KEY_DISTRIBUTIONS: [KeyDistribution; 4] =
    [KeyDistribution::Uniform, KeyDistribution::Skewed, KeyDistribution::Sorted, KeyDistribution::Equal];

static RESULTS_MATCH: AtomicBool = AtomicBool::new(true);

type Pair = (u64, u64);

#[derive(Clone, Copy, Debug)]
enum KeyDistribution {
    /// Ten records for each key on average, in random order.
    Uniform,
    /// Half of all records have one key, a sixth the next, and so on.
    Skewed,
    /// Distinct keys in ascending order.
    Sorted,
    Equal,
}

/// The same records as a cached RDD and as a vector. `table` is a join input with a tenth as many, and unique keys.
struct Input {
    rdd: Rdd<Pair>,
    records: Vec<Pair>,
    table: Rdd<Pair>,
    table_records: Vec<Pair>,
}

impl Input {
    fn new(sc: &Context, size: usize, distribution: KeyDistribution) -> Result<Self> {
        let (mut rng, size) = (fastrand::Rng::with_seed(1), size as u64);
        let mut generate_key = |n| match distribution {
            KeyDistribution::Uniform => rng.u64(..size / 10),
            KeyDistribution::Skewed => size / rng.u64(1..=size),
            KeyDistribution::Sorted => n,
            KeyDistribution::Equal => 2,
        };
        let records = Vec::from_iter((0..size).map(|n| (generate_key(n), n % 1000)));
        let table_records = Vec::from_iter((0..size / 10).map(|n| (n * 2, n % 1000)));
        let [rdd, table] = [&records, &table_records].map(|pairs| sc.parallelize(pairs.iter().copied()).cache());
        rdd.union(&table).count()?;
        Ok(Self { rdd, records, table, table_records })
    }
}

/// The running time of each case in seconds, with Firesteel and with the baseline.
struct Timings {
    name_filters: Vec<String>,
    /// Whether to run each baseline only once, just to check the result.
    runs_baseline_once: bool,
    rows: Vec<(String, f64, f64)>,
}

impl Timings {
    fn new(runs_baseline_once: bool) -> Self {
        let name_filters = std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
        Self { name_filters, runs_baseline_once, rows: Vec::new() }
    }

    fn is_selected(&self, name: &str) -> bool {
        self.name_filters.is_empty() || self.name_filters.iter().any(|filter| name.contains(filter))
    }

    /// Times `operation` and `baseline`, which must return the same checksum.
    fn time_case(&mut self, name: &str, operation: &dyn Fn() -> Result<u64>, baseline: &dyn Fn() -> u64) {
        self.time_approximate_case(name, 0.0, operation, baseline);
    }

    /// Times a case whose result is random or approximate. The results may differ by the relative `tolerance`.
    fn time_approximate_case(
        &mut self,
        name: &str,
        tolerance: f64,
        operation: &dyn Fn() -> Result<u64>,
        baseline: &dyn Fn() -> u64,
    ) {
        if self.is_selected(name) {
            let (result, seconds) = time_median(3, &|| operation().unwrap_or_else(|error| panic!("{name}: {error}")));
            let (expected, baseline_seconds) = time_median(if self.runs_baseline_once { 1 } else { 3 }, baseline);
            if result.abs_diff(expected) as f64 > tolerance * expected as f64 {
                eprintln!("{name}: the result is {result}, but the baseline's is {expected}");
                RESULTS_MATCH.store(false, Ordering::Relaxed);
            }
            self.rows.push((name.into(), seconds, baseline_seconds));
        }
    }
}

fn time_median(runs: usize, work: &dyn Fn() -> u64) -> (u64, f64) {
    let run = |_| {
        let start = Instant::now();
        (std::hint::black_box(work)(), start.elapsed())
    };
    let mut runs = Vec::from_iter((0..runs).map(run));
    runs.sort_by_key(|(_, elapsed)| *elapsed);
    let (result, elapsed) = runs[runs.len() / 2];
    (result, elapsed.as_secs_f64())
}

/// A cheap checksum that sums a record's integers and text lengths, so that the optimizer cannot skip any record.
#[derive(Default)]
struct ChecksumHasher(u64);

impl Hasher for ChecksumHasher {
    #[inline]
    fn write(&mut self, bytes: &[u8]) {
        let words = bytes.as_chunks::<8>().0.iter().map(|word| u64::from_le_bytes(*word));
        self.0 = words.fold(self.0.wrapping_add(bytes.len() as u64 % 8), u64::wrapping_add);
    }

    fn finish(&self) -> u64 {
        self.0
    }
}

#[inline]
fn checksum_record(record: &impl Hash) -> u64 {
    let mut sum = ChecksumHasher::default();
    record.hash(&mut sum);
    sum.0
}

fn checksum_rdd<T: Data + Hash>(rdd: Rdd<T>) -> Result<u64> {
    rdd.aggregate(
        0_u64,
        |sum, record| *sum = sum.wrapping_add(checksum_record(record)),
        |sum, other| *sum = sum.wrapping_add(other),
    )
}

#[inline]
fn checksum_records(records: impl IntoIterator<Item: Hash>) -> u64 {
    records.into_iter().fold(0, |sum, record| sum.wrapping_add(checksum_record(&record)))
}

fn compare_with_baselines(sc: &Context) -> Result<()> {
    let mut tables = Vec::new();
    for size in SIZES {
        let (mut timings, input) = (Timings::new(false), Input::new(sc, size, KeyDistribution::Uniform)?);
        narrow::time_transformations(&mut timings, &input);
        narrow::time_actions(&mut timings, &input);
        shuffles::time_shuffles(&mut timings, &input);
        files::time_file_formats(&mut timings, &input)?;
        tables.push(timings.rows);
    }
    println!("| Operation | 10 thousand, ms | Plain | 10 million, ms | Plain | Ratio |\n|---|--:|--:|--:|--:|--:|");
    for ((name, small, baseline_small), (_, large, baseline_large)) in tables[0].iter().zip(&tables[1]) {
        let [a, b, c, d] = [small, baseline_small, large, baseline_large].map(|seconds| seconds * 1000.0);
        println!("| `{name}` | {a:.2} | {b:.2} | {c:.0} | {d:.0} | {:.2} |", large / baseline_large);
    }
    Ok(())
}

fn compare_key_distributions(sc: &Context) -> Result<()> {
    let time = |size, distribution| {
        let mut timings = Timings::new(true);
        shuffles::time_shuffles(&mut timings, &Input::new(sc, size, distribution)?);
        Result::<_>::Ok(timings.rows)
    };
    let mut lines = Vec::new();
    for distribution in KEY_DISTRIBUTIONS {
        let (small, large) = (time(SIZES[1] / 10, distribution)?, time(SIZES[1], distribution)?);
        lines.extend(large.iter().skip(lines.len()).map(|(name, ..)| format!("| `{name}` |")));
        for (line, ((_, small, _), (_, large, _))) in lines.iter_mut().zip(small.iter().zip(&large)) {
            *line += &format!(" {:.0} ({:.1}×) |", large * 1000.0, large / small);
        }
    }
    let patterns = KEY_DISTRIBUTIONS.map(|distribution| format!("{distribution:?}")).join(" | ");
    println!("| 10 million, ms (times 1 million) | {patterns} |\n|---|--:|--:|--:|--:|\n{}", lines.join("\n"));
    Ok(())
}

fn main() -> Result<()> {
    let sc = Context::local(2);
    let compares_distributions = std::env::args().any(|argument| argument == "--keys");
    if compares_distributions { compare_key_distributions(&sc) } else { compare_with_baselines(&sc) }?;
    if RESULTS_MATCH.load(Ordering::Relaxed) { Ok(()) } else { Err("some results differ from their baselines".into()) }
}
