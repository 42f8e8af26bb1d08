//! Scenarios of the test app for rollbacks, side effects, cancellation and task errors.

use crate::{wait_for_second_executor, wait_until};
use firesteel::{Context, Result, capture};
use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};
use std::io::Write;
use std::process::{self, Command};
use std::{env, fs, path::Path, thread, time::Duration};

/// Runs the scenario called `name`, if there is one.
pub fn run_scenario(sc: &Context, name: &str) -> Option<Result<()>> {
    Some(match name {
        "unordered-shuffle" => lose_unordered_shuffle(sc),
        "random-cache" => lose_random_cache(sc),
        "child-environment" => print_child_environment(sc),
        "large-result" => collect_large_result(sc),
        "stuck-closures" => cancel_stuck_closures(sc),
        "slow-foreach" => append_rows_slowly(sc),
        "renamed-input" => count_renamed_input(sc),
        "bad-line" => sc.text_file("lines").try_map(|line| Ok(line.parse::<u32>()?)).count().map(drop),
        _ => return None,
    })
}

/// Prints the line count of the directory `input`, which is renamed away when the executor first opens it.
fn count_renamed_input(sc: &Context) -> Result<()> {
    let lines = sc.text_file("input");
    lines.num_partitions()?;
    // This job starts the executor, so that the count fails to open its file well before the directory is back.
    sc.parallelize([0]).count()?;
    fs::rename("input", "moved")?;
    let job = lines.count_async();
    thread::sleep(Duration::from_millis(300));
    fs::rename("moved", "input")?;
    println!("{}", job.join()?);
    Ok(())
}

/// Aborts the executor of the first task that calls this function with `should_abort` set.
fn abort_once(should_abort: bool) {
    if should_abort && fs::File::create_new("aborted").is_ok() {
        process::abort();
    }
}

/// Repartitions unordered records by their index, and loses an executor. Prints whether each key arrived exactly once.
fn lose_unordered_shuffle(sc: &Context) -> Result<()> {
    let keys = sc.range_into(0, 8000, 1, 8).map_partitions(|keys| {
        wait_for_second_executor();
        HashSet::<i64>::from_iter(keys.iter().copied())
    });
    let repartitioned = keys.repartition(8).map_partitions_with_index(|index, keys| {
        abort_once(index == 6);
        keys.to_vec()
    });
    let mut keys = repartitioned.collect()?;
    keys.sort_unstable();
    println!("{}", keys == Vec::from_iter(0..8000));
    Ok(())
}

/// Joins a cached random RDD with a shuffle of itself, and prints how many of its 800 keys have the same value in both.
fn lose_random_cache(sc: &Context) -> Result<()> {
    let keys = sc.range_into(0, 800, 1, 8).map(|n| (*n, ())).partition_by(8);
    let random = keys.map_values(|()| (wait_for_second_executor(), RandomState::new().hash_one(())).1).cache();
    let shuffled = random.map(|pair| *pair).partition_by(8).cache();
    shuffled.count()?;
    let joined = random.join(&shuffled).map_partitions_with_index(|index, pairs| {
        abort_once(index == 6);
        pairs.to_vec()
    });
    println!("{}", joined.filter(|(_, (left, right))| left == right).count()?);
    Ok(())
}

/// Prints the environment of a program that `pipe` starts, and of one that a closure starts.
fn print_child_environment(sc: &Context) -> Result<()> {
    let piped = sc.parallelize([0]).pipe(["sh", "-c", "firesteel example sleep 1 1 >&2 && env"]);
    let spawned = sc.parallelize([0]).try_map(|_| Ok(String::from_utf8(Command::new("env").output()?.stdout)?));
    println!("{}", piped.union(&spawned).collect()?.join("\n"));
    Ok(())
}

/// Prints the size of a 15 MiB result, and whether the next task ran on the executor that sent the result.
fn collect_large_result(sc: &Context) -> Result<()> {
    let (executor, text) = sc.parallelize([()]).map(|()| (process::id(), "x".repeat(15 << 20))).collect()?.remove(0);
    println!("{} {}", text.len(), sc.parallelize([()]).map(|()| process::id()).collect()? == [executor]);
    Ok(())
}

/// Cancels jobs whose closures never return. Prints the maximum task thread count of an executor, and then the result
/// of one more job.
fn cancel_stuck_closures(sc: &Context) -> Result<()> {
    let mut max_thread_count = 0;
    for round in 0..12 {
        let job = sc.parallelize_into(0..4, 4).map(capture!([round] move |task| {
            let threads = fs::read_dir("/proc/self/task").unwrap().flatten();
            let is_task = |thread: &fs::DirEntry| fs::read_to_string(thread.path().join("comm")).is_ok_and(|name| name == "task\n");
            fs::write(format!("partial-{task}"), threads.filter(is_task).count().to_string()).unwrap();
            fs::rename(format!("partial-{task}"), format!("started-{}-{task}", *round)).unwrap();
            thread::sleep(Duration::MAX);
        }));
        let job = job.count_async();
        for task in 0..4 {
            let path = format!("started-{round}-{task}");
            wait_until(|| Path::new(&path).exists());
            max_thread_count = max_thread_count.max(fs::read_to_string(path)?.parse()?);
        }
        job.cancel();
        assert!(job.join().is_err());
    }
    println!("{max_thread_count}\n{}", sc.parallelize(0..9).count()?);
    Ok(())
}

/// Appends 200 rows to the file `rows`. Each of the two tasks blocks halfway until the file `continue` exists.
fn append_rows_slowly(sc: &Context) -> Result<()> {
    let path = env::current_dir()?.join("rows");
    sc.parallelize_into(0..200, 2).try_foreach(capture!([path] move |row| {
        if row % 100 == 50 {
            wait_until(|| Path::new("continue").exists());
        }
        Ok(fs::File::options().create(true).append(true).open(&*path)?.write_all(format!("{row}\n").as_bytes())?)
    }))
}
