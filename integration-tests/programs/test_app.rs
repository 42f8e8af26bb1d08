//! A test app that injects faults or reports its own state. The first argument selects the scenario, and results are
//! printed as JSON lines on stdout.

mod recovery;

use firesteel::{Context, HashPartitioner, Result, SaveOptions, StorageLevel, capture};
use std::path::Path;
use std::{env, fs, process, thread, time::Duration};

fn main() -> Result<()> {
    let scenario = env::args().nth(1).unwrap_or_default();
    if scenario == "fail-at-start" && env::var_os("MESOS_EXECUTOR_ID").is_some() {
        return Err("executors cannot find their settings".into());
    }
    if scenario == "allocate" {
        return allocate_and_wait();
    }
    firesteel::run(|sc| match scenario.as_str() {
        "lineage" => print_partition_pids(sc),
        "abort-mid-shuffle" => abort_between_shuffles(sc),
        "order-dependent" => run_order_dependent_job(sc),
        "pagerank-bytes" => print_pagerank_shuffle_bytes(sc),
        "environment" => print_closure_environment(sc),
        "panic" => panic_in_closure(sc),
        "long-tasks" => run_long_tasks(sc),
        "big-cache" => cache_large_rdd(sc),
        "sort-and-join" => sort_and_join(sc),
        "on-disk" => store_blocks_on_disk(sc),
        "all-operations" => run_all_operations(sc),
        "abort-mid-save" => abort_during_save(sc),
        "sample" => run_sample_jobs(sc),
        "overflow" => overflow_stack(sc),
        "undecodable" => capture_undecodable_value(sc),
        "oversized-task" => allocate_in_one_task(sc),
        "panic-in-main" => panic!("the first line\nthe second line"),
        "panic-in-task" => {
            sc.parallelize([1]).map(|_| -> u8 { panic!("a bad record\nwith details") }).count().map(drop)
        }
        "abort" => sc.parallelize([1]).map(|_| -> u8 { process::abort() }).count().map(drop),
        name => recovery::run_scenario(sc, name).unwrap_or_else(|| sc.parallelize([1]).count().map(drop)),
    })
}

fn wait_until(condition: impl Fn() -> bool) {
    assert!(
        (0..30_000).any(|_| condition() || (thread::sleep(Duration::from_millis(10)), false).1),
        "the condition did not become true within 300 s"
    );
}

/// Blocks until tasks have started in two processes, so that both executors compute some partitions.
fn wait_for_second_executor() {
    fs::create_dir_all("executors").and_then(|()| fs::write(format!("executors/{}", process::id()), "")).unwrap();
    wait_until(|| fs::read_dir("executors").unwrap().count() >= 2);
}

/// Prints the pid that computed each cached partition, before and after the test has killed an executor.
fn print_partition_pids(sc: &Context) -> Result<()> {
    let computed_by = sc.parallelize_into(0..8, 8).map(|_| (wait_for_second_executor(), process::id()).1);
    let (level, is_replicated) = (StorageLevel::MEMORY_AND_DISK, env::args().nth(2).is_some());
    let computed_by = computed_by.persist(if is_replicated { level.replicated() } else { level })?;
    println!("{:?}", computed_by.collect()?);
    wait_until(|| Path::new("killed").exists());
    println!("{:?}", computed_by.collect()?);
    Ok(())
}

/// Sums by key in two shuffles. The first task to reach key 7 after the first shuffle aborts its executor.
fn abort_between_shuffles(sc: &Context) -> Result<()> {
    let scale = sc.broadcast(3)?;
    let numbers =
        sc.parallelize_into(0..8_u64, 8).flat_map(|n| (wait_for_second_executor(), n * 1000..(n + 1) * 1000).1);
    let sums = numbers.map(move |n| (n % 100, n * *scale)).reduce_by_key(|a, b| a + b).map(|&(key, sum)| {
        if key == 7 && fs::File::create_new("aborted").is_ok() {
            process::abort();
        }
        (key % 2, sum)
    });
    let sums = sums.reduce_by_key(|a, b| a + b).sort_by_key().values().collect()?;
    println!("{sums:?}\n{}", sc.metrics()?.fetched_bytes);
    Ok(())
}

/// Numbers records by their index after two shuffles, and samples them. An executor aborts late in the job.
fn run_order_dependent_job(sc: &Context) -> Result<()> {
    let numbers = sc.range_into(0, 8000, 1, 8).filter(|n| n % 1000 > 0 || (wait_for_second_executor(), true).1);
    let numbered = numbers.map(|n| n * n % 5003).distinct().repartition(7).cache().coalesce(3).zip_with_index();
    let piped = numbers.pipe(["tail", "-n", "900"]).try_map(|line| Ok((line.parse::<i64>()?, ())));
    let joined = numbered.sample(true, 0.7, 1).full_outer_join(&piped).zip_with_unique_id().filter(|(_, id)| {
        if *id == 30 && fs::File::create_new("aborted").is_ok() {
            process::abort();
        }
        true
    });
    let weighted = joined.map(|((key, (index, _)), id)| (key + 1) as f64 / (index.unwrap_or(0) + id + 1) as f64);
    println!("{:?} {:?}", weighted.tree_reduce(|a, b| a + b, 2)?, sc.application_id().zip(sc.app_name()));
    Ok(())
}

/// Prints the bytes shuffled to load the links and in each iteration: one line with co-partitioning, and one without.
fn print_pagerank_shuffle_bytes(sc: &Context) -> Result<()> {
    const NODE_COUNT: u32 = 200;
    for keep_partitioner in [true, false] {
        let (mut bytes, mut previous_bytes) = (Vec::new(), sc.metrics()?.shuffled_bytes);
        let mut record_shuffled_bytes = || {
            sc.metrics().map(|metrics| {
                bytes.push(metrics.shuffled_bytes - std::mem::replace(&mut previous_bytes, metrics.shuffled_bytes))
            })
        };
        let edges = sc.parallelize(0..NODE_COUNT).flat_map(|&from| (0..NODE_COUNT).flat_map(move |to| [(from, to); 5]));
        let links = edges.group_by_key().cache();
        links.count()?;
        record_shuffled_bytes()?;
        let mut ranks = links.map_values(|_| 1.0);
        for _ in 0..3 {
            let joined = if keep_partitioner { links.clone() } else { links.map(Clone::clone) }.join(&ranks);
            let shares = joined.flat_map_into(|(_, (targets, rank)), out| {
                out.extend(targets.iter().map(|target| (*target, rank / targets.len() as f64)));
            });
            ranks = shares.reduce_by_key(|a, b| a + b).map_values(|sum| 0.15 + 0.85 * sum);
            ranks.count()?;
            record_shuffled_bytes()?;
        }
        println!("{bytes:?}");
    }
    Ok(())
}

/// Prints the arguments, environment variables and working directory contents that a closure observes.
fn print_closure_environment(sc: &Context) -> Result<()> {
    let driver_pid = process::id();
    let observations = sc.parallelize([()]).flat_map(capture!([driver_pid] move |()| {
        println!("printed by a closure");
        let get_variable = |name| env::var(name).unwrap_or_default();
        let file = fs::read_to_string("input.txt").unwrap_or_default();
        [(process::id() != *driver_pid).to_string(), env::args().nth(2).unwrap_or_default(), get_variable("COLOUR"), get_variable("FIRESTEEL_TOKEN"), file]
    }));
    println!("{:?}", observations.collect()?);
    Ok(())
}

/// Prints whether the executor survived a job whose closure panicked, and then fails with that job's error.
fn panic_in_closure(sc: &Context) -> Result<()> {
    let executor_pids = sc.parallelize([()]).map(|()| process::id());
    let initial_pids = executor_pids.collect()?;
    let result = sc.parallelize_into(0..4, 4).filter(|n| *n != 2 || panic!("record 2 is invalid")).count();
    println!("{}", executor_pids.collect()? == initial_pids);
    result.map(drop)
}

/// Runs two tasks that emit batches until the file `stop` exists. Prints the number of task starts, counted once per
/// task and process.
fn run_long_tasks(sc: &Context) -> Result<()> {
    let batches = sc.parallelize_into(0..2, 2).flat_map(|task| {
        fs::create_dir_all(format!("starts/{task}-{}", process::id())).unwrap();
        (0..).take_while(|n| n % 256 > 0 || (thread::sleep(Duration::from_millis(1)), !Path::new("stop").exists()).1)
    });
    batches.map(|_: &u64| ()).count()?;
    println!("{}", fs::read_dir("starts")?.count());
    Ok(())
}

/// Caches as many MiB as the second argument specifies. Prints a checksum, and prints it again once the file `continue`
/// exists.
fn cache_large_rdd(sc: &Context) -> Result<()> {
    let size_mib: u64 = env::args().nth(2).unwrap_or_default().parse()?;
    // Each block is a single string, which a debug build encodes as fast as a release build.
    let blocks = sc
        .parallelize_into(0..size_mib / 8, size_mib as usize / 8)
        .map(|n| n.to_string().repeat(8 << 20)[..8 << 20].to_string());
    let compute_checksum = |blocks: &firesteel::Rdd<String>| {
        blocks.map(|block| block.len() + usize::from(block.as_bytes()[12_345])).reduce(|a, b| a + b)
    };
    let blocks = blocks.cache();
    println!("{:?}", compute_checksum(&blocks)?);
    wait_until(|| Path::new("continue").exists());
    println!("{:?}", compute_checksum(&blocks)?);
    Ok(())
}

/// Sorts and joins as many MiB as the second argument specifies, in partitions large enough to spill. Prints the size
/// of the result in bytes.
fn sort_and_join(sc: &Context) -> Result<()> {
    let size_mib: u64 = env::args().nth(2).unwrap_or_default().parse()?;
    let rows =
        sc.parallelize_into(0..size_mib * 64, 4).map(|n| (n % 2, (*n, "x".repeat(16 << 10)))).sort_by_key().values();
    let joined = sc.parallelize(0..size_mib * 64).map(|n| (*n, ())).join_with(HashPartitioner::new(2), &rows);
    println!("{}", joined.aggregate(0, |sum, (_, ((), text))| *sum += text.len(), |a, b| *a += b)?);
    Ok(())
}

/// Stores a cached RDD and old shuffle outputs on disk. Prints their sums before and after the test corrupts the
/// blocks, and then drops the RDDs.
fn store_blocks_on_disk(sc: &Context) -> Result<()> {
    let create_shuffled_rdd =
        || sc.parallelize(0..20_000_u64).map(|n| (n % 5000, *n)).reduce_by_key(|a, b| a + b).values();
    let rdds = [
        sc.parallelize(0..20_000_u64).persist(StorageLevel::DISK_ONLY)?,
        create_shuffled_rdd(),
        create_shuffled_rdd(),
        create_shuffled_rdd(),
        create_shuffled_rdd(),
    ];
    let compute_sums = || rdds.iter().map(|rdd| rdd.reduce(|a, b| a + b)).collect::<Result<Vec<_>>>();
    println!("{:?}", compute_sums()?);
    wait_until(|| Path::new("corrupted").exists());
    println!("{:?}", compute_sums()?);
    let keep_alive_rdd = sc.parallelize([()]).cache();
    keep_alive_rdd.count()?;
    drop(rdds);
    wait_until(|| Path::new("stop").exists());
    Ok(())
}

/// Caches, shuffles, sums floats, accumulates, sorts and saves, slowly enough that a fault can occur in any stage.
/// Prints one line.
fn run_all_operations(sc: &Context) -> Result<()> {
    fn copy_after_delay<T: Clone>(records: &[T]) -> Vec<T> {
        thread::sleep(Duration::from_millis(10));
        records.into()
    }
    let rank_total = sc.accumulator::<f64>();
    let edges = sc.parallelize(0..3000_u32).flat_map(|&n| [7, 31, 101].map(|step| (n, (n * step + 1) % 3000)));
    let links = edges.map_partitions(copy_after_delay).group_by_key().persist(StorageLevel::DISK_ONLY.replicated())?;
    let mut ranks = links.map_values(|_| 1.0_f64);
    for _ in 0..7 {
        let shares = links.join(&ranks).flat_map_into(capture!([rank_total] move |(node, (targets, rank)), out| {
            rank_total.add(*rank);
            out.extend(targets.iter().map(|target| (*target, rank / f64::from(3 + node % 2))));
        }));
        ranks = shares
            .map_partitions(copy_after_delay)
            .reduce_by_key(|a, b| a + b)
            .map_values(|sum| 0.15 + 0.85 * sum)
            .cache();
    }
    let lines = ranks
        .sample(false, 0.9, 7)
        .sort_by_key()
        .map(|(node, rank)| format!("{node} {rank}"))
        .map_partitions(copy_after_delay);
    let saved_count = lines.save_as_text_file_with("out", SaveOptions { overwrite: true, ..Default::default() })?;
    println!("{saved_count} {:?} {}", ranks.values().reduce(|a, b| a + b)?, rank_total.value());
    Ok(())
}

/// Produces a cached RDD, a retried task, a straggler and a skipped stage. Then prints lines during a long job that
/// runs until the file `stop` exists, and ends with a job that fails.
fn run_sample_jobs(sc: &Context) -> Result<()> {
    let visits = sc.parallelize_into(0..24_u64, 24).try_flat_map(|n| {
        thread::sleep(Duration::from_millis(if *n == 13 { 900 } else { 30 + n % 5 * 8 }));
        match (n, firesteel::TaskInfo::current().map(|task| task.attempt)) {
            (5, Some(0)) => Err("<i>a transient fault</i>".into()),
            _ => Ok(Vec::from_iter((n * 500..(n + 1) * 500).map(|visit| (visit % 100, 1_u64)))),
        }
    });
    let counts = visits.reduce_by_key_with(8, |a, b| a + b).set_name("<i>counts</i>").cache();
    println!("{} pages", counts.count()?);
    let blocking_rdd = counts.map(|_| wait_until(|| Path::new("stop").exists()));
    let job = sc.spawn(move || blocking_rdd.count());
    for line in (0..).take_while(|_| !job.is_finished()) {
        println!("<script>line {line}</script>");
        thread::sleep(Duration::from_millis(20));
    }
    counts.try_map(|_| firesteel::TaskResult::<()>::Err("<i>a permanent fault</i>".into())).count().map(drop)
}

/// Saves a text file. The first task to reach record 90,000, inside the first part file, aborts its executor.
fn abort_during_save(sc: &Context) -> Result<()> {
    let numbers = sc.parallelize_into(0..200_000, 2);
    let numbers = numbers.filter(|n| *n != 90_000 || fs::File::create_new("aborted").is_err() || process::abort());
    numbers.save_as_text_file("out").map(drop)
}

/// Runs a valid job concurrently with a job that overflows its stack. Prints the result of the first, and fails with
/// the error of the second.
fn overflow_stack(sc: &Context) -> Result<()> {
    fn recurse(depth: u64) -> u64 {
        let frame = std::hint::black_box([depth; 8192]);
        if frame[0] == u64::MAX { 0 } else { recurse(depth + 1) + frame[1] }
    }
    let (overflowing_rdd, slow_rdd) = (
        sc.parallelize([0]).map(|n| recurse(*n)),
        sc.parallelize([()]).map(|()| thread::sleep(Duration::from_secs(1))),
    );
    let failing_job = sc.spawn(move || overflowing_rdd.count());
    println!("{}", slow_rdd.count()?);
    failing_job.join().map(drop)
}

fn capture_undecodable_value(sc: &Context) -> Result<()> {
    #[derive(Clone, serde::Serialize, serde::Deserialize)]
    struct AsymmetricSerde {
        #[serde(rename(serialize = "written"))]
        read: u8,
    }
    let value = AsymmetricSerde { read: 1 };
    sc.parallelize([1]).map(capture!([value] move |n| n + value.read)).count().map(drop)
}

/// The task of partition 1 allocates 600 MiB, and holds the memory for longer than any test waits.
fn allocate_in_one_task(sc: &Context) -> Result<()> {
    let sizes = sc.parallelize_into(0..4, 4).filter(|partition| *partition == 1).map(|_| {
        let memory = std::hint::black_box(vec![1_u8; 600 << 20]);
        thread::sleep(Duration::from_secs(600));
        memory.len()
    });
    sizes.collect().map(drop)
}

/// Allocates as many MiB as the second argument specifies, and waits until the file `stop` exists. Uses no RDD.
fn allocate_and_wait() -> Result<()> {
    let memory = vec![1_u8; env::args().nth(2).unwrap_or_default().parse::<usize>()? << 20];
    println!("{}", std::hint::black_box(&memory).len());
    wait_until(|| Path::new("stop").exists());
    Ok(())
}
