import java.util.{Arrays, StringTokenizer}

import com.fasterxml.jackson.databind.ObjectMapper
import com.fasterxml.jackson.module.scala.DefaultScalaModule
import org.apache.spark.{HashPartitioner, Partitioner, SparkContext}
import org.apache.spark.rdd.RDD

import Peers.{int, partitions, six, text}

case class Customer(name: String, country: String)
case class Item(category: String, quantity: Int, cents: Long)
case class Cart(id: Long, customer: Customer, items: Array[Item])

class ByUser(val numPartitions: Int) extends Partitioner {
  def getPartition(key: Any): Int = key.asInstanceOf[(Int, Long)]._1 % numPartitions
}

/** The programs of `examples/src/wide`, step for step. */
object Wide {
  def long(line: String, from: Int, end: Int): Long = java.lang.Long.parseLong(line, from, end, 10)

  def invertedIndex(sc: SparkContext, input: String): Unit = {
    val mentions = text(sc, input).flatMap { line =>
      val tab = line.indexOf('\t')
      val (document, tokens) = (int(line, 0, tab), new StringTokenizer(line.substring(tab + 1)))
      new Iterator[(String, Int)] {
        def hasNext = tokens.hasMoreTokens
        def next() = (tokens.nextToken, document)
      }
    }
    val index = mentions.groupByKey(partitions(16)).mapValues { documents =>
      val postings = documents.toArray
      Arrays.sort(postings)
      var kept = 1
      for (i <- 1 until postings.length if postings(i) != postings(kept - 1)) { postings(kept) = postings(i); kept += 1 }
      Arrays.copyOf(postings, kept)
    }.cache()
    for ((word, postings) <- index.takeOrdered(10)(Ordering.by(entry => (-entry._2.length, entry._1))))
      println(s"$word\t${postings.length}\t${postings(postings.length / 2)}")
    println(s"postings\t${index.map(_._2.length.toLong).reduce(_ + _)}")
  }

  def sessions(sc: SparkContext, input: String): Unit = {
    val events = text(sc, input).map { line =>
      val (a, b) = (line.indexOf('\t'), line.lastIndexOf('\t'))
      ((int(line, 0, a), long(line, a + 1, b)), line.substring(b + 1))
    }
    val sums = events.repartitionAndSortWithinPartitions(new ByUser(partitions(64))).mapPartitions { part =>
      val sums = new Array[Long](3)
      var (user, time, buys) = (-1, 0L, false)
      for ((key, page) <- part) {
        if (key._1 == user && key._2 - time <= 1800) sums(1) += key._2 - time else { sums(0) += 1; buys = false }
        if (!buys && page == "/checkout") { sums(2) += 1; buys = true }
        user = key._1
        time = key._2
      }
      Iterator(sums)
    }.reduce(_.lazyZip(_).map(_ + _))
    println(s"sessions\t${sums(0)}\nseconds\t${sums(1)}\nbuying\t${sums(2)}")
  }

  def hotJoin(sc: SparkContext, clicksPath: String, pagesPath: String): Unit = {
    val clicks = text(sc, clicksPath).map { line =>
      val tab = line.indexOf('\t')
      (line.substring(0, tab), long(line, tab + 1, line.length))
    }
    val pages = text(sc, pagesPath).map { line =>
      val tab = line.indexOf('\t')
      (line.substring(0, tab), line.substring(tab + 1))
    }
    val sums = clicks.join(pages, partitions(64)).map(_._2.swap).reduceByKey(_ + _, 2)
    for ((section, cents) <- sums.collect().sorted) println(s"$section\t$cents")
  }

  def carts(sc: SparkContext, input: String): Unit = {
    val sales = text(sc, input).mapPartitions { lines =>
      val reader = new ObjectMapper().registerModule(DefaultScalaModule).readerFor(classOf[Cart])
      lines.flatMap { line =>
        val cart = reader.readValue[Cart](line)
        cart.items.iterator.map(item => ((cart.customer.country, item.category), item.cents * item.quantity))
      }
    }
    for (((country, category), cents) <- sales.reduceByKey(_ + _, 2).collect().sorted)
      println(s"$country\t$category\t$cents")
  }

  final val Rank = 8
  type Ratings = RDD[(Int, (Array[Int], Array[Double]))]
  type Seen = Iterable[(Array[Double], Double)]

  def solve(seen: Seen): Array[Double] = {
    val matrix = Array.ofDim[Double](Rank, Rank + 1)
    def addTo(row: Array[Double], other: Array[Double], factor: Double): Unit = {
      var d = 0
      while (d < other.length) { row(d) += factor * other(d); d += 1 }
    }
    for ((factors, rating) <- seen) {
      var row = 0
      while (row < Rank) {
        addTo(matrix(row), factors, factors(row))
        matrix(row)(Rank) += factors(row) * rating
        row += 1
      }
    }
    val ridge = 0.1 * seen.size
    for (d <- 0 until Rank) matrix(d)(d) += ridge
    for (pivot <- 0 until Rank; row <- 0 until Rank if row != pivot)
      addTo(matrix(row), matrix(pivot), -matrix(row)(pivot) / matrix(pivot)(pivot))
    Array.tabulate(Rank)(d => matrix(d)(Rank) / matrix(d)(d))
  }

  def als(sc: SparkContext, input: String, iterations: Int): Unit = {
    val partitioner = new HashPartitioner(partitions(16))
    val ratings = text(sc, input).map { line =>
      val (a, b) = (line.indexOf('\t'), line.lastIndexOf('\t'))
      (int(line, 0, a), (int(line, a + 1, b), line.substring(b + 1).toDouble))
    }
    def grouped(pairs: RDD[(Int, (Int, Double))]): Ratings =
      pairs.groupByKey(partitioner).mapValues(rated => (rated.map(_._1).toArray, rated.map(_._2).toArray)).cache()
    val byUser = grouped(ratings)
    val byItem = grouped(ratings.map { case (user, (item, rating)) => (item, (user, rating)) })
    def gather(ratings: Ratings, factors: RDD[(Int, Array[Double])]): RDD[(Int, Seen)] =
      ratings.join(factors).values.flatMap { case ((others, values), factors) =>
        Iterator.tabulate(others.length)(i => (others(i), (factors, values(i))))
      }.groupByKey(partitioner)
    def fit(ratings: Ratings, factors: RDD[(Int, Array[Double])]) = gather(ratings, factors).mapValues(solve)

    val start = byItem.keys.map(item => (item, Array.tabulate(Rank)(d => ((item % 97 + 1) * (d + 3) % 11 + 1) / 11.0)))
    var users = fit(byItem, start)
    for (_ <- 1 until iterations) users = fit(byItem, fit(byUser, users))
    val errors = gather(byUser, users).values.flatMap { seen =>
      val item = solve(seen)
      seen.iterator.map { case (user, rating) =>
        var (error, d) = (-rating, 0)
        while (d < Rank) { error += user(d) * item(d); d += 1 }
        error * error
      }
    }
    println(s"rmse\t${six(Math.sqrt(errors.mean()))}")
  }
}
