//! Memory-intensive jobs for `bench/resilience`: `memory-app JOB DIRECTORY [NUMBER]`.
//!
//! Each job prints an order-dependent digest of its result on stdout, and its timings on stderr.

use firesteel::{Context, Data, HashPartitioner, Rdd, Result, StorageLevel, capture};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::{env, time::Instant};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> Result<()> {
    firesteel::release_memory_with(|| mimalloc::collect(true));
    firesteel::run(|sc| {
        let [job, directory, number] = [1, 2, 3].map(|n| env::args().nth(n).unwrap_or_default());
        let (start, number) = (Instant::now(), number.parse::<usize>().ok());
        // By default the engine chooses partitions that fit in memory. A few large partitions force each task to spill.
        let partitioner = number.map(HashPartitioner::new);
        let read_pairs = |key_length: usize| {
            let pairs = sc
                .text_file(&directory)
                .map(capture!([key_length] move |line| (line[..*key_length].to_string(), line[16..].to_string())));
            partitioner.clone().map_or(pairs.clone(), |partitioner| pairs.partition_by(partitioner))
        };
        match job.as_str() {
            "generate" => generate_input(sc, &directory, number.ok_or("generate requires NUMBER, the size in MiB")?),
            "sort" if partitioner.is_some() => {
                print_digest(&sc.text_file(&directory).map(|line| (line.len(), line.clone())).sort_by_key())
            }
            "sort" => print_digest(&read_pairs(16).sort_by_key()),
            "aggregate" => print_digest(&read_pairs(7).reduce_by_key(|a, b| a.max(b).clone())),
            "group" => print_digest(&read_pairs(5).group_by_key()),
            "join" => print_digest(&read_pairs(16).map_values(String::len).join(&read_pairs(16))),
            "hot-join" => print_digest(&sc.parallelize([(String::new(), 1), (String::new(), 2)]).join(&read_pairs(0))),
            "cache" => scan_cached_rdd(sc, &directory),
            "iterate" => run_iterations(sc, number.ok_or("iterate requires NUMBER, the iteration count")?),
            _ => Err(format!("unknown job {job:?}").into()),
        }?;
        eprintln!("timing {{\"total_s\":{}}}", start.elapsed().as_secs_f64());
        Ok(())
    })
}

fn compute_hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// Writes `size_mib` MiB of 100-byte lines. The first 16 bytes of each line are pseudorandom.
fn generate_input(sc: &Context, directory: &str, size_mib: usize) -> Result<()> {
    const LINES_PER_MIB: usize = (1 << 20) / 100;
    let numbers = sc.parallelize(0..size_mib).flat_map(|n| n * LINES_PER_MIB..(n + 1) * LINES_PER_MIB);
    numbers.map(|n| format!("{:016x}{:>83}", compute_hash(n), n)).save_as_text_file(directory).map(drop)
}

fn print_digest<T: Data + Hash>(rdd: &Rdd<T>) -> Result<()> {
    let add_record =
        |(count, sum): &mut (u64, u64), record: &T| (*count, *sum) = (*count + 1, compute_hash((*sum, record)));
    println!(
        "{:?}",
        rdd.aggregate((0, 0), add_record, |total, partial| *total =
            (total.0 + partial.0, compute_hash((total.1, partial.1))))?
    );
    Ok(())
}

/// Scans an expensive RDD three times, with as much of it cached as memory allows.
fn scan_cached_rdd(sc: &Context, directory: &str) -> Result<()> {
    let expensive_rdd =
        sc.text_file(directory).map(|line| ((0..20).fold(0, |sum, _| compute_hash((sum, line))), line.clone()));
    let sums = expensive_rdd.persist(StorageLevel::MEMORY_ONLY)?.keys();
    let mut seconds = Vec::new();
    for _ in 0..3 {
        let start = Instant::now();
        println!("{:?}", sums.reduce(|a, b| a ^ b)?);
        seconds.push(start.elapsed().as_secs_f64());
    }
    eprintln!("timing {{\"first_s\":{},\"steady_s\":{}}}", seconds[0], seconds[2]);
    Ok(())
}

/// Runs iterations that each join, shuffle and cache, with no checkpoint and no unpersist.
fn run_iterations(sc: &Context, iteration_count: usize) -> Result<()> {
    const NODE_COUNT: u64 = 50_000;
    let links = sc
        .parallelize(0..NODE_COUNT)
        .flat_map(|&n| [1, 2, 3].map(|edge| (n, compute_hash((n, edge)) % NODE_COUNT)))
        .group_by_key()
        .cache();
    let (mut labels, mut start) = (links.map_values(|targets| compute_hash(targets)), Instant::now());
    for iteration in 1..=iteration_count {
        let messages = links.join(&labels).flat_map_into(|(node, (targets, label)), out| {
            out.extend(targets.iter().chain([node]).map(|target| (*target, compute_hash((label, target)))));
        });
        labels = messages.reduce_by_key(|a, b| a ^ b).cache();
        labels.count()?;
        if iteration % 100 == 0 {
            let seconds = std::mem::replace(&mut start, Instant::now()).elapsed().as_secs_f64();
            eprintln!("round {iteration} {}", seconds / 100.0);
        }
    }
    print_digest(&labels)
}
