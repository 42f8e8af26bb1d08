use firesteel::{Context, Error, HashPartitioner, Partitioner, Result};
use std::sync::atomic::{AtomicU32, Ordering};

#[test]
fn panic_error_names_message_stage_partition_and_operator() {
    let numbers = Context::local(2).parallelize_into(["1", "x"].map(String::from), 2);
    let (parsed, line) = (numbers.map(|text| text.parse::<u32>().expect("a number")), line!());
    let error = parsed.filter(|n| *n > 0).count().unwrap_err();

    let Error::Task { stage: 0, partition: 1, step, cause } = &error else { panic!("{error}") };
    assert_eq!(*step, format!("map at {}:{line}", file!()));
    assert!(cause.starts_with(&format!("panicked at {}:{line}:", file!())) && cause.contains("a number"), "{cause}");
    assert_eq!(numbers.count().unwrap(), 2, "the context should still work");
}

#[test]
fn task_succeeds_after_three_panics() -> Result<()> {
    static CALLS: AtomicU32 = AtomicU32::new(0);
    let flaky =
        Context::local(1).parallelize([7]).filter(|_| CALLS.fetch_add(1, Ordering::Relaxed) >= 3 || panic!("not yet"));
    assert_eq!(flaky.collect()?, [7]);
    Ok(())
}

#[test]
fn invalid_argument_fails_the_first_action_with_its_call_site() {
    #[derive(Clone, serde::Serialize, serde::Deserialize)]
    struct OutOfRangePartitioner;

    impl Partitioner<u8> for OutOfRangePartitioner {
        fn partitions(&self) -> usize {
            2
        }
        fn partition(&self, _: &u8) -> usize {
            2
        }
    }

    let sc = Context::local(1);
    let pairs = sc.parallelize([(1_u8, 1_u8)]);
    let cases = [
        (sc.parallelize_into([(1, 1)], 0), "cannot have 0 partitions"),
        (sc.parallelize_into([(1, 1)], usize::MAX), "choose from 1 to"),
        (pairs.partition_by(HashPartitioner::new(0)), "cannot have 0 partitions"),
        (pairs.partition_by(OutOfRangePartitioner), "chose partition 2, but has only 2"),
        (pairs.sample(false, 1.5, 0), "the fraction is 1.5"),
        (pairs.sample(true, f64::NAN, 0), "the fraction is NaN"),
        (pairs.union(&Context::local(1).parallelize([(1, 1)])), "different contexts"),
    ];
    for (rdd, expected) in cases {
        let error = rdd.count().unwrap_err().to_string();
        assert!(error.contains(expected) && error.contains(file!()), "{error}");
    }
}

#[test]
fn payload_of_a_map_task_error_reaches_the_action() {
    let reject = |n: &u8| -> firesteel::TaskResult<u8> {
        Err(firesteel::TaskError::from("unknown user").with_payload("user", [*n, 255]))
    };
    let error = Context::local(2).parallelize([7]).try_map(reject).repartition(2).count().unwrap_err();
    let Error::TaskWithPayload { partition: 0, step, kind, payload, .. } = &error else { panic!("{error}") };
    assert_eq!((kind.as_str(), &payload[..]), ("user", &[7, 255][..]));
    assert!(step.starts_with("try_map") && error.to_string().contains("unknown user (tried 4 times"), "{error}");
}
