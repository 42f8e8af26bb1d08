//! Operations that need no shuffle.

use crate::{Input, Pair, Timings, checksum_rdd, checksum_record, checksum_records};
use foldhash::{HashMap, HashSet};
use std::collections::BinaryHeap;
use std::hint::black_box;
use std::io::{BufRead, BufReader, BufWriter, Write};
use std::process::{Command, Stdio};
use std::time::Duration;

/// Distant from the input's seed, because nearby seeds give correlated output.
const SEED: u64 = 0x5eed_f11e_57ee_1000;

pub fn time_transformations(timings: &mut Timings, Input { rdd, records, .. }: &Input) {
    let (sc, pairs, count) = (rdd.context(), || records.iter().copied(), records.len());
    let is_odd = |(key, _): &Pair| key % 2 == 1;
    timings.time_case("parallelize", &|| checksum_rdd(sc.parallelize(pairs())), &|| {
        checksum_records(black_box(records.clone()))
    });
    timings.time_case("range", &|| checksum_rdd(sc.range(0, count as i64, 1)), &|| {
        checksum_records((0..count).map(black_box))
    });
    timings
        .time_case("map", &|| checksum_rdd(rdd.map(|(a, b)| a ^ b)), &|| checksum_records(pairs().map(|(a, b)| a ^ b)));
    timings.time_case("try_map", &|| checksum_rdd(rdd.try_map(|(a, _)| Ok(i64::try_from(*a)?))), &|| {
        checksum_records(pairs().map(|(a, _)| i64::try_from(a).unwrap()))
    });
    timings.time_case("filter", &|| checksum_rdd(rdd.filter(is_odd)), &|| checksum_records(pairs().filter(is_odd)));
    timings.time_case("try_filter", &|| checksum_rdd(rdd.try_filter(move |pair| Ok(is_odd(pair)))), &|| {
        checksum_records(pairs().filter(is_odd))
    });
    timings.time_case("filter_map", &|| checksum_rdd(rdd.filter_map(|(a, b)| b.checked_sub(a % 1000))), &|| {
        checksum_records(pairs().filter_map(|(a, b)| b.checked_sub(a % 1000)))
    });
    timings.time_case("flat_map", &|| checksum_rdd(rdd.flat_map(|&(a, b)| [a, b])), &|| {
        checksum_records(pairs().flat_map(|(a, b)| [a, b]))
    });
    timings.time_case("flat_map_values", &|| checksum_rdd(rdd.flat_map_values(|b| 0..b % 3)), &|| {
        checksum_records(pairs().flat_map(|(a, b)| (0..b % 3).map(move |n| (a, n))))
    });
    timings.time_case("map_values", &|| checksum_rdd(rdd.map_values(|b| b * 3)), &|| {
        checksum_records(pairs().map(|(a, b)| (a, b * 3)))
    });
    timings.time_case("key_by", &|| checksum_rdd(rdd.key_by(|(a, _)| a % 7)), &|| {
        checksum_records(pairs().map(|pair| (pair.0 % 7, pair)))
    });
    timings.time_case("keys", &|| checksum_rdd(rdd.keys()), &|| checksum_records(pairs().map(|(a, _)| a)));
    timings.time_case(
        "map_partitions",
        &|| checksum_rdd(rdd.map_partitions(|partition| [checksum_records(partition)])),
        &|| checksum_records(records),
    );
    timings.time_case("glom", &|| checksum_rdd(rdd.glom().map(|partition| checksum_records(partition))), &|| {
        checksum_records(records.chunks(count / 32).map(|part| checksum_records(black_box(part.to_vec()))))
    });
    timings.time_case("cache", &|| checksum_rdd(rdd.map(|pair| *pair).cache()), &|| {
        checksum_records(black_box(records.clone()))
    });
    timings.time_case("union", &|| checksum_rdd(rdd.union(rdd)), &|| checksum_records(pairs().chain(pairs())));
    timings.time_case("coalesce", &|| checksum_rdd(rdd.coalesce(4)), &|| checksum_records(records));
    timings.time_case("zip", &|| checksum_rdd(rdd.zip(rdd)), &|| checksum_records(pairs().zip(black_box(pairs()))));
    timings.time_case(
        "zip_partitions",
        &|| checksum_rdd(rdd.zip_partitions(rdd, |a, b| [checksum_records(a.iter().zip(b))])),
        &|| checksum_records(pairs().zip(pairs())),
    );
    timings.time_case("zip_with_index", &|| checksum_rdd(rdd.zip_with_index()), &|| {
        checksum_records(pairs().zip(0_usize..))
    });
    timings.time_approximate_case("zip_with_unique_id", 0.01, &|| checksum_rdd(rdd.zip_with_unique_id()), &|| {
        checksum_records(pairs().zip(0_usize..))
    });
    timings.time_case("filter_by_range", &|| checksum_rdd(rdd.filter_by_range(5..=500)), &|| {
        checksum_records(pairs().filter(|(a, _)| (5..=500).contains(a)))
    });
    let side = &records[..count.isqrt()];
    let square = sc.parallelize_into(side.iter().copied(), 6);
    timings.time_case("cartesian", &|| checksum_rdd(square.cartesian(&square)), &|| {
        checksum_records(side.iter().flat_map(|a| side.iter().map(move |b| (a, black_box(b)))))
    });

    let sample = |probability: f64| {
        let mut rng = fastrand::Rng::with_seed(SEED);
        checksum_records(pairs().filter(|_| rng.f64() < probability))
    };
    let poisson = || {
        let (mut rng, threshold) = (fastrand::Rng::with_seed(SEED), (-0.5_f64).exp());
        let mut copies = || {
            std::iter::successors(Some(rng.f64()), |product| Some(product * rng.f64()))
                .take_while(|product| *product > threshold)
                .count()
        };
        checksum_records(pairs().flat_map(|pair| std::iter::repeat_n(pair, copies())))
    };
    let (strata, fractions) = (rdd.map(|(a, b)| (a % 2, *b)), [(0, 0.25), (1, 0.75)]);
    let by_stratum = || {
        let (mut rng, fractions) = (fastrand::Rng::with_seed(SEED), HashMap::<u64, f64>::from_iter(fractions));
        checksum_records(pairs().map(|(a, b)| (a % 2, b)).filter(|(a, _)| rng.f64() < fractions[a]))
    };
    timings.time_approximate_case("sample", 0.1, &|| checksum_rdd(rdd.sample(false, 0.5, 1)), &|| sample(0.5));
    timings.time_approximate_case("sample, replacing", 0.1, &|| checksum_rdd(rdd.sample(true, 0.5, 1)), &poisson);
    timings.time_approximate_case(
        "random_split",
        0.1,
        &|| checksum_rdd(rdd.random_split(&[1.0, 3.0], 1)?.remove(0)),
        &|| sample(0.25),
    );
    timings.time_approximate_case(
        "sample_by_key",
        0.1,
        &|| checksum_rdd(strata.sample_by_key(false, fractions, 1)),
        &by_stratum,
    );
    timings.time_approximate_case(
        "sample_by_key_exact",
        0.1,
        &|| checksum_rdd(strata.sample_by_key_exact(false, fractions, 1)),
        &by_stratum,
    );
    timings.time_case("pipe", &|| checksum_rdd(rdd.keys().pipe(["cat"])), &|| pipe_through_cat(records));

    let custom = || {
        let mut copy = sc.define_rdd("copy", 0..32_usize);
        let parent = copy.depend_on(rdd, |index| [*index]);
        copy.build(firesteel::capture!([parent] move |_, inputs, out| inputs.each(&parent, |pair| out.push(*pair))))
    };
    timings.time_case("define_rdd", &|| checksum_rdd(custom()), &|| checksum_records(records));
}

pub fn time_actions(timings: &mut Timings, Input { rdd, records, .. }: &Input) {
    let (keys, baseline_keys) = (rdd.keys(), || records.iter().map(|(key, _)| *key));
    let (add, sum) = (|a: &u64, b: &u64| a + b, || baseline_keys().sum());
    timings.time_case("count", &|| Ok(rdd.filter(|(_, b)| *b > 9).count()? as u64), &|| {
        records.iter().filter(|(_, b)| *b > 9).count() as u64
    });
    timings.time_case("collect", &|| rdd.collect().map(checksum_records), &|| {
        checksum_records(black_box(records.clone()))
    });
    timings.time_case("to_local_iterator", &|| Ok(checksum_records(rdd.to_local_iterator().flatten())), &|| {
        checksum_records(black_box(records.clone()))
    });
    timings.time_case("take", &|| rdd.take(records.len() / 10).map(checksum_records), &|| {
        checksum_records(black_box(records[..records.len() / 10].to_vec()))
    });
    timings.time_case("foreach", &|| rdd.foreach(|pair| _ = black_box(pair)).map(|()| 0), &|| {
        records.iter().fold(0, |zero, pair| (black_box(pair), zero).1)
    });
    timings.time_case("lookup", &|| rdd.lookup(&7).map(checksum_records), &|| {
        checksum_records(records.iter().filter(|(key, _)| *key == 7).map(|(_, b)| b))
    });
    timings.time_case("reduce", &|| Ok(keys.reduce(add)?.unwrap_or(0)), &sum);
    timings.time_case("fold", &|| keys.fold(0, add), &sum);
    timings.time_case("aggregate", &|| checksum_rdd(rdd.clone()), &|| checksum_records(records));
    timings.time_case("tree_reduce", &|| Ok(keys.tree_reduce(add, 2)?.unwrap_or(0)), &sum);
    timings.time_case("sum", &|| keys.sum(), &sum);
    timings.time_approximate_case("sum_approx", 1e-9, &|| Ok(keys.sum_approx(Duration::MAX, 0.9)?.mean as u64), &sum);
    timings.time_case("max", &|| Ok(checksum_record(&rdd.max()?)), &|| checksum_record(&records.iter().max()));
    let top = || {
        let mut smallest = BinaryHeap::from_iter(&records[..100]);
        records[100..].iter().for_each(|pair| {
            smallest.peek_mut().into_iter().filter(|largest| pair < **largest).for_each(|mut largest| *largest = pair)
        });
        checksum_records(smallest)
    };
    timings.time_case("take_ordered", &|| rdd.take_ordered(100).map(checksum_records), &top);
    let variance = || {
        let step = |(count, mean, squares): (f64, f64, f64), x: f64| {
            let next = mean + (x - mean) / (count + 1.0);
            (count + 1.0, next, squares + (x - mean) * (x - next))
        };
        let (count, _, squares) = baseline_keys().map(|key| key as f64).fold((0.0, 0.0, 0.0), step);
        (squares / count) as u64
    };
    timings.time_approximate_case("stats", 1e-4, &|| Ok(keys.variance()?.unwrap_or(0.0) as u64), &variance);
    let edges = Vec::from_iter((0..=20).map(|n| (n * records.len() / 200) as f64));
    let histogram = || {
        let mut counts = [0; 20];
        baseline_keys().for_each(|key| counts[edges[1..20].partition_point(|edge| *edge <= key as f64)] += 1);
        counts[3]
    };
    timings.time_case("histogram", &|| Ok(keys.histogram_with_edges(&edges)?[3] as u64), &histogram);
    timings.time_approximate_case(
        "count_approx_distinct",
        0.1,
        &|| Ok(keys.count_approx_distinct(0.02)? as u64),
        &|| HashSet::from_iter(baseline_keys()).len() as u64,
    );
    timings.time_approximate_case(
        "take_sample",
        0.2,
        &|| rdd.take_sample(false, 1000, 1).map(checksum_records),
        &|| checksum_records(fastrand::Rng::with_seed(SEED).choose_multiple(records.iter(), 1000)),
    );
}

fn pipe_through_cat(pairs: &[Pair]) -> u64 {
    let mut cat = Command::new("cat").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let (mut stdin, stdout) = (BufWriter::new(cat.stdin.take().unwrap()), BufReader::new(cat.stdout.take().unwrap()));
    let sum = std::thread::scope(|scope| {
        scope.spawn(move || pairs.iter().for_each(|(key, _)| writeln!(stdin, "{key}").unwrap()));
        checksum_records(stdout.lines().map(Result::unwrap))
    });
    cat.wait().map(|_| sum).unwrap()
}
