//! A test app for clusters whose hosts share no file system. The first argument selects the scenario.

use firesteel::{Compression, Context, Rdd, Result, SaveOptions};
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use std::{env, fs, path::Path, process, thread, time::Duration};

fn main() -> Result<()> {
    let [scenario, first_argument, second_argument] = [1, 2, 3].map(|index| env::args().nth(index).unwrap_or_default());
    if scenario == "late-local-save" {
        println!("{}", process::id());
        wait_for_file("continue");
        return Context::local(1).parallelize([1]).save_as_text_file(&first_argument).map(drop);
    }
    firesteel::run(|sc| match scenario.as_str() {
        "spread" => spread_and_shuffle(sc, first_argument.parse()?, second_argument == "local-checkpoint"),
        "read-everywhere" => {
            let lines = sc.text_file(&first_argument).map(|line| line.len() as u64);
            let (lengths, executor_count) = cache_on_executors(second_argument.parse()?, || {
                lines.map(|length| (sleep_and_get_executor(), *length))
            })?;
            println!("{} bytes on {executor_count} executors", lengths.values().sum()?);
            Ok(())
        }
        "save-everywhere" => {
            let (cached_numbers, _) = cache_on_executors(second_argument.parse()?, || create_numbers(sc))?;
            cached_numbers
                .values()
                .filter(|_| !sleep_and_get_executor().is_empty())
                .save_as_text_file(&first_argument)
                .map(drop)
        }
        "checkpoint-everywhere" => {
            sc.set_checkpoint_dir(&first_argument)?;
            cache_on_executors(second_argument.parse()?, || create_numbers(sc))?
                .0
                .filter(|_| !sleep_and_get_executor().is_empty())
                .checkpoint()
                .map(drop)
        }
        "lines" => sc
            .text_file(&first_argument)
            .map(|line| (1, line.len()))
            .reduce(|a, b| (a.0 + b.0, a.1 + b.1))
            .map(|totals| println!("{:?}", totals.unwrap_or_default())),
        "formats" => check_formats(sc, &first_argument),
        "many-parts" => sc
            .parallelize_into(0..second_argument.parse()?, second_argument.parse()?)
            .map(|n: &u32| *n)
            .save_as_text_file_with(&first_argument, OVERWRITE)
            .map(drop),
        "print" => sc.parallelize_into([first_argument], 1).foreach(|label| println!("closure {label}")),
        "late-save" => {
            println!("{}", process::id());
            wait_for_file("continue");
            sc.parallelize([process::id()]).save_as_text_file(&first_argument).map(drop)
        }
        "copy" => copy_lines(sc, &first_argument, &second_argument),
        _ => Err(format!("unknown scenario {scenario:?}").into()),
    })
}

const OVERWRITE: SaveOptions = SaveOptions { overwrite: true, compression: None };

fn wait_for_file(file: &str) {
    assert!(
        (0..30_000).any(|_| Path::new(file).exists() || (thread::sleep(Duration::from_millis(10)), false).1),
        "the file {file:?} did not appear within 300 s"
    );
}

/// Sleeps for 20 ms, so that tasks spread over the executors. Returns the hostname and the pid of this process.
fn sleep_and_get_executor() -> String {
    thread::sleep(Duration::from_millis(20));
    format!("{} {}", fs::read_to_string("/proc/sys/kernel/hostname").unwrap().trim(), process::id())
}

fn create_numbers(sc: &Context) -> Rdd<(String, u64)> {
    sc.parallelize_into(0..48, 48).map(|n| (sleep_and_get_executor(), *n))
}

/// Caches new RDDs from `create_rdd` until at least `min_executor_count` executors have computed parts of one. Returns
/// that RDD and its executor count.
fn cache_on_executors(
    min_executor_count: usize,
    create_rdd: impl Fn() -> Rdd<(String, u64)>,
) -> Result<(Rdd<(String, u64)>, usize)> {
    for _ in 0..100 {
        let rdd = create_rdd().cache();
        let executor_count = BTreeSet::from_iter(rdd.keys().collect()?).len();
        if executor_count >= min_executor_count {
            return Ok((rdd, executor_count));
        }
    }
    Err(format!("fewer than {min_executor_count} executors ran tasks in each of 100 jobs").into())
}

/// Prints which executors computed a cached RDD. Once the file `continue` exists, shuffles that RDD, and prints the
/// executors again and then the sum of the records.
fn spread_and_shuffle(sc: &Context, executor_count: usize, is_locally_checkpointed: bool) -> Result<()> {
    let (cached, _) = cache_on_executors(executor_count, || create_numbers(sc))?;
    if is_locally_checkpointed {
        cached.local_checkpoint()?;
    }
    println!("{:?}", BTreeSet::from_iter(cached.keys().collect()?));
    wait_for_file("continue");
    let keyed = cached.map(|(_, n)| {
        (println!("a closure on {}", sleep_and_get_executor()), (format!("a private record {}", n % 16), *n)).1
    });
    let sum = keyed.reduce_by_key_with(16, |a, b| a + b).map(|(_, sum)| (sleep_and_get_executor(), *sum).1).sum()?;
    println!("{:?}\n{sum}", BTreeSet::from_iter(cached.keys().collect()?));
    Ok(())
}

#[derive(Serialize, Deserialize, Clone, PartialEq, Debug)]
struct Row {
    number: u32,
    note: String,
}

/// Saves records in each format below `root`, and checks what each reader returns for them.
fn check_formats(sc: &Context, root: &str) -> Result<()> {
    let get_path = |name: &str| format!("{root}/{name}");
    let rows =
        sc.parallelize_into(0..3000, 3).map(|&number| Row { number, note: format!("a \"line\",\nand {number:04}") });
    let (lines, expected) = (rows.map(|row| format!("{:07}", row.number)), rows.collect()?);

    lines.save_as_text_file(get_path("text"))?;
    assert_eq!(sc.text_file(get_path("text")).collect()?, lines.collect()?);
    assert_eq!(sc.text_file(format!("{0}/text/part-0000[12]*,{0}/te?t/", root)).count()?, 5000);
    assert_eq!(sc.binary_records(get_path("text"), 8).count()?, 3000);
    assert_eq!(sc.binary_files(get_path("text")).map(|(_, bytes)| bytes.len()).collect()?, [8000; 3]);
    assert!(sc.whole_text_files(get_path("text")).keys().first()?.unwrap().starts_with(&get_path("text/part-00000")));
    assert!(lines.save_as_text_file(get_path("text")).unwrap_err().to_string().contains("exists already"));
    let gzip = SaveOptions { overwrite: true, compression: Some(Compression::Gzip) };
    sc.text_file(get_path("text"))
        .filter(|line| line.ends_with('7'))
        .coalesce(2)
        .save_as_text_file_with(get_path("text"), gzip)?;
    assert_eq!(sc.text_file(get_path("text")).count()?, 300);
    assert!(lines.save_as_text_file_with(root, OVERWRITE).unwrap_err().to_string().contains("not an earlier save"));

    rows.save_as_csv_file(get_path("csv"))?;
    assert_eq!(sc.csv_file::<Row>(get_path("csv")).collect()?, expected);
    rows.save_as_json_lines_file(get_path("json"))?;
    assert_eq!(sc.json_lines_file::<Row>(get_path("json")).collect()?, expected);
    rows.save_as_object_file(get_path("objects"))?;
    assert_eq!(sc.object_file::<Row>(get_path("objects")).collect()?, expected);
    sc.empty_rdd::<Row>().save_as_object_file(get_path("none"))?;
    assert_eq!(sc.object_file::<Row>(get_path("none")).count()?, 0);
    #[cfg(feature = "parquet")]
    assert_eq!(
        rows.save_as_parquet_file(get_path("parquet"))
            .and_then(|_| sc.parquet_file::<Row>(get_path("parquet")).collect())?,
        expected
    );

    sc.set_checkpoint_dir(get_path("checkpoints"))?;
    assert!(rows.checkpoint()?.starts_with(root) && rows.collect()? == expected);
    let failing_rdd = lines.filter(|line| line != "0002999" || panic!("injected task failure"));
    assert!(failing_rdd.save_as_text_file(get_path("failed")).is_err());
    assert!(sc.text_file(get_path("failed")).count().is_err());
    Ok(())
}

/// Copies lines into as many part files as the fourth argument specifies. At a line `wait`, the task creates the file
/// `waiting` and blocks until the file `continue` exists.
fn copy_lines(sc: &Context, input_path: &str, output_directory: &str) -> Result<()> {
    let lines = sc.text_file(input_path).filter(|line| {
        if line == "wait" {
            fs::write("waiting", "").unwrap();
            wait_for_file("continue");
        }
        true
    });
    lines
        .coalesce(env::args().nth(4).map_or(Ok(1), |part_count| part_count.parse())?)
        .save_as_text_file(output_directory)
        .map(drop)
}
