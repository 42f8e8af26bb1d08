use firesteel::{Accumulator, Context, Rdd, Result, capture};
use std::sync::atomic::{AtomicBool, Ordering};

fn create_counted_pairs(sc: &Context) -> (Rdd<(u32, u32)>, Accumulator<u64>) {
    let record_count = sc.accumulator();
    (
        sc.parallelize_into(0..2000, 4).map(capture!([record_count] move |n| (record_count.add(1), (n % 7, *n)).1)),
        record_count,
    )
}

#[test]
fn recomputed_partition_is_counted_once() -> Result<()> {
    let sc = Context::local(2);
    let (pairs, record_count) = create_counted_pairs(&sc);
    pairs.take(1)?;
    assert!((1..500).contains(&record_count.value()), "take should stop early");
    pairs.sort_by_key().count()?;
    assert_eq!(record_count.value(), 2000);
    pairs.cartesian(&pairs.filter(|(_, n)| *n < 2)).count()?;
    pairs.take(1)?;
    assert_eq!(record_count.value(), 2000);
    Ok(())
}

#[test]
fn failed_attempt_neither_duplicates_nor_loses_updates() -> Result<()> {
    static HAS_FAILED: AtomicBool = AtomicBool::new(false);
    for cache in [false, true] {
        let (pairs, record_count) = create_counted_pairs(&Context::local(2));
        HAS_FAILED.store(false, Ordering::SeqCst);
        let pairs = if cache { pairs.cache() } else { pairs };
        pairs.filter(|(_, n)| *n != 400 || HAS_FAILED.swap(true, Ordering::SeqCst) || panic!("once")).count()?;
        assert_eq!(record_count.value(), 2000);
    }
    Ok(())
}

#[test]
fn each_action_adds_updates_in_partition_order() -> Result<()> {
    let sc = Context::local(2);
    let (list, letters) = (sc.accumulator::<Vec<char>>(), sc.parallelize('a'..='c'));
    list.push('-');
    for _ in 0..2 {
        letters.foreach(capture!([list] move |letter| {
            std::thread::sleep(std::time::Duration::from_millis(if *letter == 'a' { 30 } else { 0 }));
            list.push(*letter);
        }))?;
    }
    assert_eq!(String::from_iter(list.value()), "-abcabc");
    let error = letters.map(capture!([list] move |_| list.value())).count().unwrap_err();
    assert!(error.to_string().contains("read an accumulator in the driver"), "{error}");
    Ok(())
}
