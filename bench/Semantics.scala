import org.apache.spark.{HashPartitioner, SparkContext}
import org.apache.spark.rdd.RDD

/** Prints Spark's answers to the programs of framework/tests/local/spark_compatibility.rs, as Rust's Debug would write them. */
object Semantics {
  def show(value: Any): String = value match {
    case text: String      => "\"" + text + "\""
    case number: Double    => "\"" + "%.9f".formatLocal(java.util.Locale.ROOT, number) + "\""
    case Some(inner)       => s"Some(${show(inner)})"
    case None              => "None"
    case all: Array[_]     => show(all.toSeq)
    case all: Iterable[_]  => all.toSeq.map(show).mkString("[", ", ", "]")
    case tuple: Product    => tuple.productIterator.map(show).mkString("(", ", ", ")")
    case other             => other.toString
  }

  def say(name: String, value: Any): Unit = println(s"$name ${show(value)}")

  /** For results that have no order. */
  def sayAll[T](name: String, rdd: RDD[T]): Unit = println(s"$name ${rdd.collect().toSeq.map(show).sorted.mkString(" ")}")

  def main(args: Array[String]): Unit = {
    val sc = new SparkContext("local[1]", "semantics")
    val numbers = sc.parallelize((0 until 23).map(n => n * n * 7 % 19), 4)
    val others = sc.parallelize((0 until 9).map(n => n * 5 % 12), 2)
    val left = sc.parallelize((0 until 14).map(n => (n * n % 7, n)), 3)
    val right = sc.parallelize((0 until 6).map(n => (n * 3 % 5 + 1, -n)), 2)
    val floats = numbers.map(n => 1e6 + n / 8.0)

    say("parallelize", sc.parallelize(1 to 2, 5).glom().collect())
    say("range", sc.range(20, -7, -4, 3).glom().collect())
    say("union", numbers.union(others).glom().collect())
    say("cartesian", sc.parallelize(1 to 3, 2).cartesian(sc.parallelize(4 to 6, 2)).glom().collect())
    say("coalesce", sc.parallelize(1 to 14, 7).coalesce(3).glom().collect())
    say("with_index", numbers.mapPartitionsWithIndex((index, all) => Iterator((index, all.sum))).collect())
    say("zip", numbers.zip(numbers.map(_ + 1)).take(4))
    say("zip_with_index", numbers.filter(_ > 5).zipWithIndex().collect())
    say("zip_with_unique_id", others.zipWithUniqueId().collect())
    say("pipe", numbers.pipe(Seq("wc", "-l")).collect())
    sayAll("distinct", numbers.distinct())
    sayAll("intersection", numbers.intersection(others))
    sayAll("subtract", numbers.subtract(others))
    sayAll("group_by", numbers.groupBy(_ % 3))
    sayAll("reduce_by_key", left.reduceByKey(_ + _))
    sayAll("fold_by_key", left.foldByKey(100)(_ + _))
    sayAll("aggregate_by_key", left.aggregateByKey("<")(_ + _ + ".", _ + _))
    sayAll("combine_by_key", left.combineByKey[String]((n: Int) => s"<$n", (all: String, n: Int) => s"$all.$n", (a: String, b: String) => a + b))
    sayAll("flat_map_values", right.flatMapValues(n => n until -3))
    sayAll("join", left.join(right))
    sayAll("left_outer_join", left.leftOuterJoin(right))
    sayAll("right_outer_join", left.rightOuterJoin(right))
    sayAll("full_outer_join", left.fullOuterJoin(right))
    sayAll("subtract_by_key", left.subtractByKey(right))
    sayAll("cogroup", left.cogroup(right))
    sayAll("cogroup3", left.cogroup(right, left.filter(_._2 > 9)))
    say("sort_by", numbers.sortBy(_ % 4).collect())
    say("sort_descending", left.sortByKey(ascending = false).collect())
    say("sort_within", left.repartitionAndSortWithinPartitions(new HashPartitioner(3)).glom().collect())
    say("filter_by_range", left.sortByKey().filterByRange(1, 2).collect())
    say("sort_floats", sc.parallelize(Seq(Double.NaN, 0.0, Double.PositiveInfinity, -0.0, -1.0).zipWithIndex).sortByKey().values.collect())
    say("exact_sample", left.sampleByKeyExact(false, Map(0 -> 0.5, 1 -> 0.3, 2 -> 1.0, 4 -> 0.01)).countByKey().toSeq.sorted)
    say("ranks", (numbers.top(3), numbers.takeOrdered(3), numbers.min(), numbers.max(), numbers.first()))
    say("folds", (numbers.fold(100)(_ + _), numbers.aggregate("<")(_ + _, _ + _), numbers.treeReduce(_ + _)))
    say("count_by_value", numbers.countByValue().toSeq.sorted)
    say("collect_as_map", left.collectAsMap().toSeq.sorted)
    say("lookup", (left.lookup(2), left.lookup(3)))
    val stats = floats.stats()
    say("stats", Seq(stats.sum, stats.min, stats.max, stats.variance, stats.sampleVariance, stats.stdev, numbers.mean()))
    say("histogram", numbers.histogram(4))
    say("histogram_with_edges", numbers.histogram(Array(1.0, 4.0, 4.5, 16.0)))
    sc.stop()
  }
}
