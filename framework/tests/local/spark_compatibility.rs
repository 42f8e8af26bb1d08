//! A line-by-line port of `bench/Semantics.scala`. The expected results are Spark's, as printed by `bench/semantics`.

use firesteel::{Context, Data, Partitioner, Rdd, Result};
use std::fmt::Debug;

/// Assigns an integer key to the same partition as Spark's hash partitioner.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
struct ModuloPartitioner(usize);

impl Partitioner<i32> for ModuloPartitioner {
    fn partitions(&self) -> usize {
        self.0
    }

    fn partition(&self, key: &i32) -> usize {
        key.rem_euclid(self.0 as i32) as usize
    }
}

fn format_result(name: &str, value: impl Debug) -> String {
    format!("{name} {value:?}")
}

fn format_unordered<T: Data + Debug>(name: &str, rdd: Rdd<T>) -> Result<String> {
    let mut records = Vec::from_iter(rdd.collect()?.iter().map(|record| format!("{record:?}")));
    records.sort();
    Ok(format!("{name} {}", records.join(" ")))
}

fn format_decimals(numbers: impl IntoIterator<Item = f64>) -> Vec<String> {
    numbers.into_iter().map(|number| format!("{number:.9}")).collect()
}

#[test]
fn ported_programs_match_spark_results() -> Result<()> {
    let sc = Context::local(2);
    let numbers = sc.parallelize_into((0..23_i32).map(|n| n * n * 7 % 19), 4);
    let others = sc.parallelize_into((0..9).map(|n| n * 5 % 12), 2);
    let left = sc.parallelize_into((0..14_i32).map(|n| (n * n % 7, n)), 3);
    let right = sc.parallelize_into((0..6_i32).map(|n| (n * 3 % 5 + 1, -n)), 2);
    let stats = numbers.map(|n| 1e6 + f64::from(*n) / 8.0).stats()?.unwrap();
    let floats = sc.parallelize([f64::NAN, 0.0, f64::INFINITY, -0.0, -1.0].into_iter().zip(0..));
    let exact = left.sample_by_key_exact(false, [(0, 0.5), (1, 0.3), (2, 1.0), (4, 0.01)], 0);
    let append = |values: &mut String, suffix: String| *values += &suffix;
    let digits = numbers.aggregate("<".to_string(), |values, n| *values += &n.to_string(), append)?;
    let (edges, counts) = numbers.histogram(4)?;
    let [min, max, first, total] =
        [numbers.min()?, numbers.max()?, numbers.first()?, numbers.tree_reduce(|a, b| a + b, 2)?].map(Option::unwrap);

    let actual = [
        format_result("parallelize", sc.parallelize_into(1..=2, 5).glom().collect()?),
        format_result("range", sc.range_into(20, -7, -4, 3).glom().collect()?),
        format_result("union", numbers.union(&others).glom().collect()?),
        format_result(
            "cartesian",
            sc.parallelize_into(1..=3, 2).cartesian(&sc.parallelize_into(4..=6, 2)).glom().collect()?,
        ),
        format_result("coalesce", sc.parallelize_into(1..=14, 7).coalesce(3).glom().collect()?),
        format_result(
            "with_index",
            numbers.map_partitions_with_index(|index, values| [(index, values.iter().sum::<i32>())]).collect()?,
        ),
        format_result("zip", numbers.zip(&numbers.map(|n| n + 1)).take(4)?),
        format_result("zip_with_index", numbers.filter(|n| *n > 5).zip_with_index().collect()?),
        format_result("zip_with_unique_id", others.zip_with_unique_id().collect()?),
        format_result("pipe", numbers.pipe(["wc", "-l"]).collect()?),
        format_unordered("distinct", numbers.distinct())?,
        format_unordered("intersection", numbers.intersection(&others))?,
        format_unordered("subtract", numbers.subtract(&others))?,
        format_unordered("group_by", numbers.group_by(|n| n % 3))?,
        format_unordered("reduce_by_key", left.reduce_by_key(|a, b| a + b))?,
        format_unordered("fold_by_key", left.fold_by_key(100, |a, b| a + b))?,
        format_unordered(
            "aggregate_by_key",
            left.aggregate_by_key("<".to_string(), |values, n| *values += &format!("{n}."), append),
        )?,
        format_unordered(
            "combine_by_key",
            left.combine_by_key(|n| format!("<{n}"), |values, n| *values += &format!(".{n}"), append),
        )?,
        format_unordered("flat_map_values", right.flat_map_values(|n| *n..-3))?,
        format_unordered("join", left.join(&right))?,
        format_unordered("left_outer_join", left.left_outer_join(&right))?,
        format_unordered("right_outer_join", left.right_outer_join(&right))?,
        format_unordered("full_outer_join", left.full_outer_join(&right))?,
        format_unordered("subtract_by_key", left.subtract_by_key(&right))?,
        format_unordered("cogroup", left.cogroup(&right))?,
        format_unordered("cogroup3", left.cogroup3(&right, &left.filter(|(_, n)| *n > 9)))?,
        format_result("sort_by", numbers.sort_by(|n| n % 4).collect()?),
        format_result("sort_descending", left.sort_by_key_descending().collect()?),
        format_result(
            "sort_within",
            left.repartition_and_sort_within_partitions(ModuloPartitioner(3)).glom().collect()?,
        ),
        format_result("filter_by_range", left.sort_by_key().filter_by_range(1..=2).collect()?),
        format_result("sort_floats", floats.sort_by_key().values().collect()?),
        format_result("exact_sample", Vec::from_iter(exact.count_by_key()?)),
        format_result("ranks", (numbers.top(3)?, numbers.take_ordered(3)?, min, max, first)),
        format_result("folds", (numbers.fold(100, |a, b| a + b)?, digits, total)),
        format_result("count_by_value", Vec::from_iter(numbers.count_by_value()?)),
        format_result("collect_as_map", Vec::from_iter(left.collect_as_map()?)),
        format_result("lookup", (left.lookup(&2)?, left.lookup(&3)?)),
        format_result(
            "stats",
            format_decimals([
                stats.sum,
                stats.min,
                stats.max,
                stats.variance,
                stats.sample_variance,
                stats.stdev,
                numbers.mean()?.unwrap(),
            ]),
        ),
        format_result("histogram", (format_decimals(edges), counts)),
        format_result("histogram_with_edges", numbers.histogram_with_edges(&[1.0, 4.0, 4.5, 16.0])?),
    ];
    let expected = Vec::from_iter(include_str!("spark-4.3.0.txt").lines());
    assert_eq!(actual.len(), expected.len());
    actual.iter().zip(expected).for_each(|(actual, expected)| assert_eq!(actual, expected));
    Ok(())
}
