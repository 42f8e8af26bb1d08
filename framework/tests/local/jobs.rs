use crate::wait_until;
use firesteel::{Context, Error, Result, SaveOptions, capture};
use std::sync::atomic::{AtomicBool, Ordering};
use std::{fs, thread, time::Duration};

#[test]
fn cancelling_a_group_frees_its_core_for_other_jobs() -> Result<()> {
    static STARTED: AtomicBool = AtomicBool::new(false);
    let sc = Context::local(1);
    let blocked_rdd =
        sc.parallelize([()]).map(|()| (STARTED.store(true, Ordering::SeqCst), thread::sleep(Duration::MAX)).1);
    sc.set_job_group(Some("slow"));
    let slow = sc.spawn(move || blocked_rdd.count());
    sc.set_job_group(None);
    wait_until(|| STARTED.load(Ordering::SeqCst));
    let numbers = sc.parallelize(0..9);
    let other = sc.spawn(move || numbers.count());

    sc.cancel_job_group("slow");
    assert!(matches!(slow.join(), Err(Error::Cancelled)));
    assert_eq!(other.join()?, 9);
    Ok(())
}

#[test]
fn threads_share_one_context_and_one_shuffle() -> Result<()> {
    let sc = Context::local(2);
    let sums = sc.parallelize(0..1000_u64).map(|n| (n % 10, *n)).reduce_by_key(|a, b| a + b);
    let look_up_sum = |key| sums.lookup(&key).unwrap();
    let results = thread::scope(|scope| {
        Vec::from_iter((0..10).map(|key| scope.spawn(move || look_up_sum(key))))
            .into_iter()
            .flat_map(|job| job.join().unwrap())
            .collect::<Vec<_>>()
    });
    assert_eq!(results, Vec::from_iter((0..10).map(|key| 49_500 + 100 * key)));
    assert_eq!(sc.metrics()?.stages, 11);
    Ok(())
}

#[test]
fn speculative_save_commits_one_attempt() -> Result<()> {
    static HAS_STRAGGLED: AtomicBool = AtomicBool::new(false);
    let (sc, temp_directory) = (Context::local(2), tempfile::tempdir()?);
    let (record_count, directory) = (sc.accumulator::<u32>(), temp_directory.path().join("out"));
    let numbers = sc.parallelize(0..4).map(capture!([record_count] move |n| {
        record_count.add(1);
        if *n == 2 && !HAS_STRAGGLED.swap(true, Ordering::SeqCst) {
            thread::sleep(Duration::MAX);
        }
        *n
    }));
    assert_eq!((numbers.save_as_text_file(&directory)?, record_count.value()), (4, 4));
    assert_eq!(sc.text_file(&directory).collect()?, ["0", "1", "2", "3"]);
    assert_eq!(fs::read_dir(&temp_directory)?.count(), 1);
    Ok(())
}

#[test]
fn overwrite_replaces_only_earlier_output() -> Result<()> {
    let (sc, temp_directory) = (Context::local(2), tempfile::tempdir()?);
    let directory = temp_directory.path().join("out");
    let racing = sc.parallelize([directory.clone()]).map(|directory| fs::create_dir(directory).is_ok());
    assert!(racing.save_as_text_file(&directory).unwrap_err().to_string().contains("exists already"));
    let overwrite = SaveOptions { overwrite: true, ..Default::default() };
    assert!(
        racing.save_as_text_file_with(&directory, overwrite).unwrap_err().to_string().contains("not an earlier save")
    );

    fs::remove_dir(&directory)?;
    sc.parallelize([1, 2]).save_as_text_file(&directory)?;
    let failing = sc.text_file(&directory).map(|_| -> u8 { panic!("no") });
    assert!(failing.save_as_text_file_with(&directory, overwrite).is_err());
    sc.text_file(&directory).map(|line| format!("{line}!")).save_as_text_file_with(&directory, overwrite)?;
    assert_eq!(sc.text_file(&directory).collect()?, ["1!", "2!"]);
    fs::write(directory.join("notes.txt"), "mine")?;
    assert!(
        sc.parallelize([3]).save_as_text_file_with(&directory, overwrite).is_err()
            && directory.join("notes.txt").exists()
    );
    assert_eq!(fs::read_dir(&temp_directory)?.count(), 1);
    Ok(())
}
