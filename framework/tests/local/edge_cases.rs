//! Edge cases of operations: empty input, invalid arguments, special floats, and the preservation of partitioners.

use firesteel::{Context, Data, Error, Float, HashPartitioner, Rdd, Result, SortOptions, TaskInfo, capture};
use std::cmp::Reverse;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

fn get_partition_sizes<T: Data>(rdd: &Rdd<T>) -> Result<Vec<usize>> {
    rdd.map_partitions(|records| [records.len()]).collect()
}

#[test]
fn actions_handle_empty_rdds() -> Result<()> {
    let sc = Context::local(2);
    for (empty, expected_fold) in [(sc.empty_rdd::<i32>(), 1), (sc.parallelize_into([], 3), 4)] {
        let optional_results = [
            empty.min()?,
            empty.max()?,
            empty.first()?,
            empty.reduce(|a, b| a + b)?,
            empty.tree_reduce(|a, b| a + b, 2)?,
        ];
        assert_eq!((optional_results, empty.mean()?, empty.stats()?, empty.sum()?), ([None; 5], None, None, 0));
        assert_eq!((empty.fold(1, |a, b| a + b)?, empty.count_approx_distinct(0.05)?), (expected_fold, 0));
        assert_eq!((empty.take_sample(true, 3, 0)?, empty.histogram_with_edges(&[0.0, 1.0])?), (vec![], vec![0]));
        assert_eq!(empty.count_approx(Duration::MAX, 0.9)?.high, 0.0);
        let derived = empty.zip_with_index().sort_by_key().coalesce(2).repartition(2).distinct();
        assert!(empty.is_empty()? && derived.is_empty()? && empty.coalesce(2).to_local_iterator().next().is_none());
    }
    Ok(())
}

#[test]
fn zero_value_is_applied_as_often_as_in_spark() -> Result<()> {
    let sc = Context::local(2);
    let numbers = sc.parallelize_into(1..=10, 3);
    assert_eq!(numbers.fold(100, |a, b| a + b)?, 455);
    assert_eq!(numbers.tree_aggregate(100, |sum, n| *sum += n, |sum, partial_sum| *sum += partial_sum, 2)?, 455);
    let pairs = sc.parallelize_into([('a', 1), ('b', 2), ('a', 3), ('c', 4), ('a', 5)], 3);
    assert_eq!(pairs.fold_by_key(100, |a, b| a + b).lookup(&'a')?, [309]);
    // Far more keys than a map-side combiner sees before it may stop combining.
    let duplicated_keys = sc.range_into(0, 100_000, 1, 1).map(|n| (n % 50_000, 0));
    assert_eq!(duplicated_keys.fold_by_key(1, |a, b| a + b).values().sum()?, 50_000);
    Ok(())
}

#[test]
fn integer_sums_are_exact_and_variances_are_stable() -> Result<()> {
    let sc = Context::local(2);
    assert_eq!(sc.parallelize([i64::MAX, 5, -6]).sum()?, i64::MAX - 1);
    assert_eq!(sc.parallelize([u64::MAX, u64::MAX]).mean()?, Some(u64::MAX as f64));
    assert_eq!(sc.parallelize_into([4.0, 7.0, 13.0, 16.0].map(|x| 1e9 + x), 2).sample_variance()?, Some(30.0));
    let one = sc.parallelize([3]).stats()?.unwrap();
    assert!(one.variance == 0.0 && one.sample_variance.is_nan());
    let stats_with_nan = sc.parallelize([1.0, f64::NAN, 2.0]).stats()?.unwrap();
    assert!(
        [stats_with_nan.sum, stats_with_nan.mean, stats_with_nan.min, stats_with_nan.max, stats_with_nan.stdev]
            .iter()
            .all(|x| x.is_nan())
    );
    assert_eq!(sc.parallelize([5, 5]).histogram(3)?, (vec![5.0, 5.0], vec![2]));
    assert_eq!(sc.parallelize([f64::NAN, 1.0, 2.0]).histogram_with_edges(&[0.0, 1.0, 2.0])?, [0, 2]);
    assert_eq!(sc.range(i64::MIN, i64::MAX, i64::MAX).collect()?, [i64::MIN, -1, i64::MAX - 1]);
    assert_eq!(sc.range(5, 0, 1).count()?, 0);
    Ok(())
}

#[test]
fn float_order_and_equality_are_consistent_in_keys() -> Result<()> {
    let sc = Context::local(2);
    let floats = sc.parallelize([-f64::NAN, f64::INFINITY, 0.0, -0.0, f64::NAN, -1.5]).zip_with_index();
    let ascending = [5, 3, 2, 1, 0, 4];
    assert_eq!(floats.sort_by_key().values().collect()?, ascending);
    assert_eq!(floats.sort_by(|(x, _)| ('k', Some(*x as f32), 0)).values().collect()?, ascending);
    assert_eq!(floats.sort_by(|(x, _)| Float(*x)).values().collect()?, ascending);
    assert_eq!(floats.sort_by(|(x, _)| Reverse(*x)).values().collect()?, [0, 4, 1, 2, 3, 5]);
    assert!(floats.keys().max()?.unwrap().is_nan() && floats.keys().min()? == Some(-1.5));

    let keyed = floats.map(|(x, index)| (vec![(1, Float(*x))], *index));
    assert_eq!(keyed.group_by_key().lookup(&vec![(1, Float(f64::NAN))])?, [[0, 4]]);
    assert_eq!((keyed.keys().distinct().count()?, keyed.join(&keyed).count()?), (5, 8));
    assert_eq!(sc.parallelize(["\u{1f600}", "\u{ff21}"].map(String::from)).sorted().first()?.unwrap(), "\u{ff21}");
    Ok(())
}

#[test]
fn operations_preserve_or_drop_the_partitioner() -> Result<()> {
    let sc = Context::local(2);
    let unpartitioned = sc.parallelize_into((0..50).map(|n| (n, n)), 5);
    let partitioned = unpartitioned.partition_by(4);
    let preserving_rdds = [
        partitioned.filter(|_| true),
        partitioned.flat_map_values(|n| [*n]),
        partitioned.sample(true, 1.0, 0),
        partitioned.sample_by_key(false, (0..50).map(|key| (key, 0.5)), 0),
        partitioned.random_split(&[1.0], 0)?.remove(0),
        partitioned.distinct(),
        partitioned.subtract_by_key(&unpartitioned.repartition(100)),
        partitioned.union(&sc.empty_rdd()).union(&unpartitioned.partition_by(HashPartitioner::new(4))),
        partitioned.filter_by_range(1..=2),
        partitioned.full_outer_join(&unpartitioned).map_values(|_| 0),
    ];
    for (index, rdd) in preserving_rdds.iter().enumerate() {
        assert_eq!(rdd.partitioner()?, Some(HashPartitioner::new(4)), "{index}");
    }
    let dropping_rdds = [
        partitioned.map_partitions(<[_]>::to_vec),
        partitioned.coalesce(9),
        partitioned.repartition(4),
        partitioned.distinct_with(4),
        unpartitioned.distinct(),
        partitioned.subtract(&partitioned),
        partitioned.intersection(&partitioned),
        partitioned.sort_by(|pair| pair.0),
        partitioned.sorted(),
        partitioned.union(&unpartitioned),
        partitioned.sort_by_key().filter_by_range(1..=2),
    ];
    for (index, rdd) in dropping_rdds.iter().enumerate() {
        assert!(!rdd.is_partitioned()?, "{index}");
    }
    assert!(
        !partitioned
            .join(&unpartitioned.repartition(100))
            .partitioner()?
            .is_some_and(|partitioner: HashPartitioner| partitioner == HashPartitioner::new(4))
    );

    partitioned.count()?;
    let before = sc.metrics()?.shuffled_bytes;
    assert_eq!((partitioned.union(&partitioned).distinct().count()?, sc.metrics()?.shuffled_bytes), (50, before));
    Ok(())
}

#[test]
fn partitions_are_coalesced_repartitioned_and_pruned() -> Result<()> {
    let sc = Context::local(2);
    assert_eq!(get_partition_sizes(&sc.parallelize_into(0..6, 3).coalesce(9))?, [2, 2, 2]);
    assert!(
        get_partition_sizes(&sc.parallelize_into(0..800, 800).repartition(8))?
            .iter()
            .all(|size| (95..=105).contains(size))
    );
    let options = SortOptions { descending: true, partitions: Some(10) };
    let sorted = sc.parallelize(0..1000).key_by(|n| *n).sort_by_key_with(options);
    let pruned = sorted.filter_by_range(500..=502);
    assert!(pruned.num_partitions()? <= 2 && pruned.values().collect()? == [502, 501, 500]);
    assert!(sorted.filter_by_range(std::ops::RangeInclusive::new(9, 1)).is_empty()?);
    Ok(())
}

#[test]
fn exact_size_samples_are_uniform() -> Result<()> {
    let numbers = Context::local(2).parallelize_into(0..10_usize, 3).filter(|n| *n != 4).cache();
    for replace in [false, true] {
        let mut selection_counts = [0; 10];
        for seed in 0..300 {
            let sample = numbers.take_sample(replace, 3, seed)?;
            assert!(sample.len() == 3 && (replace || (sample[0] != sample[1] && sample[1] != sample[2])));
            sample.into_iter().for_each(|n| selection_counts[n] += 1);
        }
        assert!(
            selection_counts.iter().enumerate().all(|(n, count)| (70..130).contains(count) != (n == 4)),
            "{selection_counts:?}"
        );
    }
    let all = numbers.take_sample(false, 99, 1)?;
    assert!(all.len() == 9 && !all.is_sorted() && all == numbers.take_sample(false, 99, 1)?);
    assert_eq!(numbers.take_sample(true, 99, 1)?.len(), 99);
    let tripled = numbers.key_by(|n| n % 2).sample_by_key_exact(true, [(0, 3.0), (1, 0.1)], 0);
    assert_eq!(tripled.count_by_key()?, [(0, 12), (1, 1)].into());
    Ok(())
}

#[test]
fn approximate_distinct_count_is_accurate_at_every_size() -> Result<()> {
    let sc = Context::local(2);
    for count in [1, 10, 500, 5000, 100_000] {
        let numbers = sc.range(0, count * 8, 8);
        let estimate = numbers.union(&numbers).count_approx_distinct(0.02)?;
        assert!((estimate as f64 / count as f64 - 1.0).abs() < 0.05, "{estimate} for {count}");
        assert_eq!(numbers.key_by(|_| ()).count_approx_distinct_by_key(0.02).collect()?, [((), estimate)]);
    }
    Ok(())
}

#[test]
fn approximate_count_returns_despite_an_endless_partition() -> Result<()> {
    let sc = Context::local(2);
    let records =
        sc.parallelize_into(0..8, 8).flat_map(|n| std::iter::repeat_n(1, if *n == 3 { usize::MAX } else { 10 }));
    let count = (0..8)
        .map(|attempt| records.count_approx(Duration::from_millis(100 << attempt), 0.95).unwrap())
        .find(|estimate| estimate.high.is_finite());
    assert_eq!(count.map(|estimate| (estimate.low, estimate.mean, estimate.is_final)), Some((80.0, 80.0, false)));
    Ok(())
}

#[test]
fn closure_error_reaches_the_driver_after_four_attempts() {
    static ATTEMPTS: AtomicUsize = AtomicUsize::new(0);
    let texts = Context::local(2).parallelize(["1", "x"].map(String::from));
    let parse = |text: &String| {
        ATTEMPTS.fetch_max(TaskInfo::current().unwrap().attempt as usize, Ordering::SeqCst);
        Ok(text.parse::<u8>()?)
    };
    let (parsed, line) = (texts.try_map(parse), line!());
    let error = parsed.distinct().count().unwrap_err();
    let Error::Task { partition: 1, step, cause, .. } = &error else { panic!("{error}") };
    // Under `RUST_BACKTRACE` a backtrace follows the first line.
    assert_eq!(
        [step, cause.lines().next().unwrap()],
        [&format!("try_map at {}:{line}", file!()), "invalid digit found in string (tried 4 times)"]
    );
    assert_eq!(ATTEMPTS.load(Ordering::SeqCst), 3);
    let items = Vec::from_iter(parsed.to_local_iterator().map(Result::ok));
    assert_eq!(items, [Some(1), None]);
}

#[test]
fn take_computes_only_the_records_that_it_returns() -> Result<()> {
    let sc = Context::local(2);
    let computed = sc.accumulator::<usize>();
    let numbers = sc.parallelize_into(0..1000, 1).flat_map(|n| [*n]).filter(|n| *n < 3 || panic!("too far"));
    let counted = numbers.try_map(capture!([computed] move |n| Ok((computed.add(1), n.to_string()).1)));
    assert_eq!((counted.take(3)?, computed.value()), (["0", "1", "2"].map(String::from).into(), 3));
    Ok(())
}

#[test]
fn chained_full_outer_joins_compute_each_input_once() -> Result<()> {
    static CALLS: AtomicUsize = AtomicUsize::new(0);
    let sc = Context::local(2);
    let start = sc.parallelize([(0, 1)]).partition_by(2).filter(|_| CALLS.fetch_add(1, Ordering::SeqCst) == 0);
    let add = |(a, b): &(Option<i32>, Option<i32>)| a.unwrap_or(0) + b.unwrap_or(0);
    let sums = (0..12).fold(start, |sums, day| sums.full_outer_join(&sc.parallelize([(day % 3, 1)])).map_values(add));
    assert_eq!((sums.collect_as_map()?, CALLS.load(Ordering::SeqCst)), ([(0, 5), (1, 4), (2, 4)].into(), 1));
    Ok(())
}

#[test]
fn invalid_argument_error_names_operation_and_call_site() {
    let sc = Context::local(2);
    let (numbers, pairs) = (sc.parallelize_into(1..=4, 2), sc.parallelize([('a', 1), ('b', 2)]));
    let cases = [
        (sc.range(0, 1, 0).count().err(), "range", "the step is 0"),
        (numbers.coalesce(0).count().err(), "coalesce", "0 partitions"),
        (numbers.repartition(0).count().err(), "repartition", "0 partitions"),
        (numbers.distinct_with(0).count().err(), "distinct", "0 partitions"),
        (numbers.zip(&numbers.coalesce(1)).count().err(), "zip", "has 2 partitions, but `other` has 1"),
        (
            numbers.zip(&numbers.filter(|n| *n < 4)).count().err(),
            "zip",
            "has 1 records in this partition, but this RDD has more",
        ),
        (
            numbers.filter(|n| *n < 4).zip(&numbers).count().err(),
            "zip",
            "has 2 records in this partition, but this RDD has fewer",
        ),
        (numbers.random_split(&[1.0, -0.5], 0).err(), "random_split", "non-negative"),
        (numbers.random_split(&[0.0], 0).err(), "random_split", "positive sum"),
        (pairs.sample_by_key(false, [('a', 1.0)], 0).count().err(), "sample_by_key", "key \"b\" has no fraction"),
        (pairs.sample_by_key_exact(false, [('a', 1.0)], 0).count().err(), "sample_by_key_exact", "no fraction"),
        (pairs.assume_partitioned_by(3).count().err(), "assume_partitioned_by", "has 3 partitions"),
        (
            sc.parallelize([(1, 1), (1, 2)]).assume_partitioned_by(2).count().err(),
            "assume_partitioned_by",
            "belongs in",
        ),
        (numbers.tree_reduce(|a, _| *a, 0).err(), "tree_reduce", "the depth is 0"),
        (numbers.run_job([2], <[_]>::len).err(), "run_job", "there is no partition 2"),
        (numbers.histogram(0).err(), "histogram", "0 buckets"),
        (sc.parallelize([1.0, f64::INFINITY]).histogram(2).err(), "histogram", "an infinity"),
        (sc.empty_rdd::<u8>().histogram(2).err(), "histogram", "is empty"),
        (numbers.histogram_with_edges(&[0.0, 2.0, 1.0]).err(), "histogram_with_edges", "ascending"),
        (numbers.histogram_with_edges(&[0.0, f64::NAN]).err(), "histogram_with_edges", "no NaN"),
        (numbers.count_approx_distinct(0.0).err(), "count_approx_distinct", "the accuracy is 0"),
        (numbers.count_approx(Duration::ZERO, 2.0).err(), "count_approx", "the confidence is 2"),
        (sc.parallelize([u64::MAX, 1]).sum().err(), "sum", "does not fit u64"),
        (numbers.sort_by(|n| 1 / (n - 1)).count_async().join().err(), "sort_by", "divide by zero"),
    ];
    for (error, operation, expected) in cases {
        let error = error.expect(expected).to_string();
        assert!(error.contains(&format!("{operation} at {}", file!())) && error.contains(expected), "{error}");
    }
}

#[test]
fn broadcast_survives_unpersist_but_not_destroy() -> Result<()> {
    let sc = Context::local(2);
    let factor = sc.broadcast(2)?;
    let doubled = sc.parallelize_into(0..500, 500).map(capture!([factor] move |n| n * **factor));
    let job = doubled.collect_async();
    (0..200).take_while(|_| !job.is_finished()).for_each(|_| factor.unpersist());
    assert_eq!(job.join()?, Vec::from_iter((0..1000).step_by(2)));
    factor.destroy();
    assert!(doubled.count().unwrap_err().to_string().contains("a broadcast that was destroyed"));
    Ok(())
}

#[test]
fn local_checkpoint_outlives_its_handle_and_fails_once_lost() -> Result<()> {
    let sc = Context::local(2);
    let create_checkpointed_rdd = || -> Result<_> {
        let numbers = sc.parallelize(0..9).map(|n| n + 1);
        numbers.local_checkpoint().map(|()| numbers)
    };
    let child = create_checkpointed_rdd()?.map(|n| n * 2).cache();
    assert_eq!([child.sum()?, child.sum()?, child.unpersist().sum()?], [90; 3]);
    let lost = create_checkpointed_rdd()?;
    assert!(lost.is_checkpointed() && lost.unpersist().count().unwrap_err().to_string().contains("has no lineage"));
    Ok(())
}

#[test]
fn custom_rdd_reads_shuffles_and_propagates_input_errors() -> Result<()> {
    let sc = Context::local(2);
    let mut last_values = sc.define_rdd("lasts", 0..4_usize);
    let shuffled = last_values.depend_on(&sc.parallelize(0..100).key_by(|n| n % 10).partition_by(4), |index| [*index]);
    let last_values = last_values.build(capture!([shuffled] move |_, inputs, out| {
        out.extend(std::collections::BTreeMap::from_iter(inputs.collect(&shuffled)?));
        Ok(())
    }));
    assert_eq!(last_values.assume_partitioned_by(4).lookup(&7)?, [97]);

    let mut ignoring_errors = sc.define_rdd("careless", [()]);
    let failing_input =
        ignoring_errors.depend_on(&sc.parallelize([0]).try_map::<u8>(|_| Err("no disk".into())), |()| [0]);
    let ignoring_errors = ignoring_errors
        .build::<u8>(capture!([failing_input] move |(), inputs, _| inputs.each(&failing_input, |_| ()).or(Ok(()))));
    assert!(ignoring_errors.count().unwrap_err().to_string().contains("no disk"));

    let mut out_of_range = sc.define_rdd("greedy", [()]);
    let _ = out_of_range.depend_on(&last_values, |()| [4]);
    assert!(
        out_of_range
            .build::<u8>(|(), _, _| Ok(()))
            .count()
            .unwrap_err()
            .to_string()
            .contains("there is no partition 4")
    );
    Ok(())
}
