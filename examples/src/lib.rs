//! The applications behind `firesteel example`. Each is one short file on the public API.
//!
//! Results go to stdout. The benchmark's workloads also print one `timing` line on stderr.

mod columnar;
mod frameworks;
mod graphs;
mod haloop;
mod join;
mod kmeans;
mod lines;
mod log_mining;
mod logistic_regression;
mod mapreduce;
mod pagerank;
mod points;
mod sleep;
mod sort;
mod stopwatch;
mod streaming;
mod tiny_tasks;
mod tpch;
mod wide;
mod wordcount;

use firesteel::{Rdd, Result, TextOptions};
use graphs::GraphFile;
use std::io::{self, BufWriter, Write};
use std::path::PathBuf;
use stopwatch::Stopwatch;

/// Builds the example section of a command's help. Each argument is a command line without the leading `firesteel`.
#[macro_export]
macro_rules! example {
    ($($line:literal),*) => {
        concat!("Example:", $("\n  firesteel ", $line),*)
    };
}

/// An example, with its arguments.
#[derive(clap::Subcommand)]
#[expect(missing_docs, reason = "each variant's line explains its arguments")]
pub enum Example {
    /// Prints the 20 most frequent words of INPUT, and the number of distinct words
    #[command(after_help = example!("example wordcount README.md"))]
    Wordcount {
        input: PathBuf,
        #[command(flatten)]
        text: TextFlags,
    },
    /// Caches the ERROR lines of a tab-separated log, then queries them
    #[command(after_help = example!("example log-mining server.log"))]
    LogMining { input: PathBuf },
    /// Fits weights to lines of `y x1 .. x10`, where y is 1 or -1
    #[command(after_help = example!("example logistic-regression points.txt 20"))]
    LogisticRegression { input: PathBuf, iterations: usize },
    /// Finds K cluster centers among lines of `y x1 .. x10`
    #[command(after_help = example!("example kmeans points.txt 10 10"))]
    Kmeans { input: PathBuf, k: std::num::NonZeroUsize, iterations: usize },
    /// Prints the 20 nodes with the highest PageRank in a list of `source target` edges
    #[command(after_help = example!("example pagerank edges.txt 10"))]
    Pagerank { input: PathBuf, iterations: usize },
    /// Sorts the lines of INPUT into the new directory OUTPUT
    #[command(after_help = example!("example sort lines.txt sorted"))]
    Sort { input: PathBuf, output: PathBuf },
    /// Joins `order customer cents` with `customer region`, tab-separated, and sums by region
    #[command(after_help = example!("example join orders.tsv customers.tsv"))]
    Join { orders: PathBuf, customers: PathBuf },
    /// Prints the 10 words that occur in the most documents, from tab-separated lines of `number text`
    #[command(after_help = example!("example inverted-index documents.tsv"))]
    InvertedIndex { input: PathBuf },
    /// Splits tab-separated `user time page` events into sessions, at gaps of over 30 minutes
    #[command(after_help = example!("example sessions events.tsv"))]
    Sessions { input: PathBuf },
    /// Joins `url cents` with `url section`, tab-separated, and sums by section
    #[command(after_help = example!("example hot-join clicks.tsv pages.tsv"))]
    HotJoin { clicks: PathBuf, pages: PathBuf },
    /// Sums sales by country and category, from shopping carts in JSON Lines
    #[command(after_help = example!("example carts carts.jsonl"))]
    Carts { input: PathBuf },
    /// Factorizes tab-separated `user item rating` lines by alternating least squares
    #[command(after_help = example!("example als ratings.tsv 3"))]
    Als { input: PathBuf, iterations: std::num::NonZeroUsize },
    /// Times empty tasks and two-task jobs
    #[command(after_help = example!("example tiny-tasks"))]
    TinyTasks,
    /// Prints every line of INPUT, in order
    #[command(after_help = example!("example lines 'logs/*.gz'"))]
    Lines {
        input: PathBuf,
        min_partitions: Option<usize>,
        #[command(flatten)]
        text: TextFlags,
    },
    /// Runs one job of TASKS tasks that each sleep for MILLIS milliseconds
    #[command(after_help = example!("example sleep 100 50"))]
    Sleep { tasks: usize, millis: u64 },
    /// Counts the connected components of a graph, taken as undirected (Pregel)
    #[command(after_help = example!("example components edges.txt --labels"))]
    Components {
        #[command(flatten)]
        graph: GraphFile,
        /// Print each vertex with the smallest vertex id of its component
        #[arg(long)]
        labels: bool,
    },
    /// Prints the distance from SOURCE to each vertex; the default edge weight is 1 (Pregel)
    #[command(after_help = example!("example shortest-paths edges.txt 1"))]
    ShortestPaths {
        #[command(flatten)]
        graph: GraphFile,
        source: u64,
    },
    /// Prints each vertex's PageRank; the rank of dangling vertices is distributed evenly (Pregel)
    #[command(after_help = example!("example pregel-pagerank edges.txt 20"))]
    PregelPagerank {
        #[command(flatten)]
        graph: GraphFile,
        iterations: usize,
    },
    /// Counts the triangles of a graph, taken as undirected
    #[command(after_help = example!("example triangles edges.txt"))]
    Triangles {
        #[command(flatten)]
        graph: GraphFile,
    },
    /// Prints each vertex that is reachable from START, by iteration to a fixed point (HaLoop)
    #[command(after_help = example!("example haloop edges.txt 1"))]
    Haloop {
        #[command(flatten)]
        graph: GraphFile,
        start: u64,
    },
    /// Prints the mean word length for each initial letter (MapReduce with a combiner)
    #[command(after_help = example!("example mapreduce README.md"))]
    Mapreduce { input: PathBuf },
    /// Runs two shell commands as Hadoop Streaming's mapper and reducer, into the new directory OUTPUT
    #[command(after_help = example!("example streaming notes.txt counts --mapper 'cut -f1' --reducer 'uniq -c'"))]
    Streaming {
        input: PathBuf,
        output: PathBuf,
        /// The command that converts input lines into `key<TAB>value` lines
        #[arg(long, value_name = "COMMAND")]
        mapper: String,
        /// The command that reads the mapper's output, sorted by key
        #[arg(long, value_name = "COMMAND")]
        reducer: String,
    },
    /// Runs a TPC-H query on generated tables; at SCALE 1 there are 6 million line items
    #[command(after_help = example!("example tpch q6 0.1"))]
    Tpch {
        query: tpch::Query,
        #[arg(default_value_t = 1.0)]
        scale: f64,
    },
    /// Sums the odd numbers below ROWS by their remainder modulo KEYS, in batches of columns (custom operators)
    #[command(after_help = example!("example columnar 1000000 10"))]
    Columnar { rows: u32, keys: std::num::NonZeroU64 },
    #[command(flatten)]
    Framework(frameworks::Framework),
}

/// How to read text that is not UTF-8.
#[derive(clap::Args)]
pub struct TextFlags {
    /// The input's encoding, such as latin1 or shift_jis
    #[arg(long, value_name = "NAME")]
    encoding: Option<String>,
    /// Read bytes that are not UTF-8 as U+FFFD, rather than fail
    #[arg(long)]
    lossy: bool,
}

impl TextFlags {
    fn into_options(self, min_partitions: Option<usize>) -> TextOptions {
        TextOptions { min_partitions, encoding: self.encoding, lossy: self.lossy }
    }
}

/// Prints an RDD's records in order, a partition at a time.
fn print_lines(lines: &Rdd<String>) -> Result<()> {
    let mut stdout = BufWriter::new(io::stdout().lock());
    for line in lines.to_local_iterator() {
        writeln!(stdout, "{}", line?)?;
    }
    Ok(stdout.flush()?)
}

impl Example {
    /// Runs this example as an app. The process of an RDD example also serves as its executor program.
    pub fn run(self) -> Result<()> {
        if let Self::Framework(framework) = self {
            return framework.run().map_err(|error| format!("{error:#}").into());
        }
        firesteel::run(|sc| {
            let stopwatch = &mut Stopwatch::start();
            match self {
                Self::Lines { input, min_partitions, text } => {
                    return lines::run(sc, &input, text.into_options(min_partitions));
                }
                Self::Sleep { tasks, millis } => return sleep::run(sc, tasks, millis),
                Self::Components { graph, labels } => return graphs::components::run(sc, &graph, labels),
                Self::ShortestPaths { graph, source } => return graphs::shortest_paths::run(sc, &graph, source),
                Self::PregelPagerank { graph, iterations } => return graphs::pagerank::run(sc, &graph, iterations),
                Self::Triangles { graph } => return graphs::triangles::run(sc, &graph),
                Self::Haloop { graph, start } => return haloop::run(sc, &graph, start),
                Self::Mapreduce { input } => return mapreduce::run(sc, &input),
                Self::Streaming { input, output, mapper, reducer } => {
                    return streaming::run(sc, &input, &output, &mapper, &reducer);
                }
                Self::Tpch { query, scale } => return tpch::run(sc, query, scale),
                Self::Columnar { rows, keys } => return columnar::run(sc, rows, keys),
                Self::Wordcount { input, text } => wordcount::run(sc, &input, text.into_options(None)),
                Self::LogMining { input } => log_mining::run(sc, &input, stopwatch),
                Self::LogisticRegression { input, iterations } => {
                    logistic_regression::run(sc, &input, iterations, stopwatch)
                }
                Self::Kmeans { input, k, iterations } => kmeans::run(sc, &input, k.get(), iterations, stopwatch),
                Self::Pagerank { input, iterations } => pagerank::run(sc, &input, iterations, stopwatch),
                Self::Sort { input, output } => sort::run(sc, &input, &output),
                Self::Join { orders, customers } => join::run(sc, &orders, &customers),
                Self::InvertedIndex { input } => wide::inverted_index::run(sc, &input),
                Self::Sessions { input } => wide::sessions::run(sc, &input),
                Self::HotJoin { clicks, pages } => wide::hot_join::run(sc, &clicks, &pages),
                Self::Carts { input } => wide::carts::run(sc, &input),
                Self::Als { input, iterations } => wide::als::run(sc, &input, iterations),
                Self::Framework(_) => unreachable!("a framework example returns before the context is created"),
                Self::TinyTasks => tiny_tasks::run(sc, stopwatch),
            }?;
            stopwatch.print_report();
            Ok(())
        })
    }
}
