//! The programming models of the RDD paper, each compared with a sequential program or the official answer.

use crate::examples::run_example;
use crate::harness::*;
use std::collections::{BTreeMap, BTreeSet};

const VERTEX_COUNT: usize = 60;

/// Writes the file `edges` and returns its edges. The graph is skewed and has several components, duplicate edges,
/// self-loops, and vertices without outgoing edges.
fn write_graph(cluster: &Cluster) -> Vec<(usize, usize, f64)> {
    let mut random = fastrand::Rng::with_seed(5);
    let mut generate_edge = |component: usize| {
        let source_limit = random.usize(1..14);
        (
            component * 20 + random.usize(..source_limit),
            component * 20 + random.usize(..19),
            f64::from(random.u8(..9)) / 4.0,
        )
    };
    let edges = Vec::from_iter((0..150).map(|n| generate_edge(n % 3)));
    let lines = edges.iter().map(|(from, to, weight)| format!("{from}\t{to} {weight}\r\n"));
    cluster.write_file(
        "edges",
        String::from_iter(lines.chain((0..VERTEX_COUNT).map(|id| format!("{id} # a vertex\n\n")))),
    );
    edges
}

/// Relaxes every edge repeatedly, as in Bellman-Ford, and returns the final value of each vertex.
fn relax_edges(mut values: Vec<f64>, edges: &[(usize, usize, f64)]) -> Vec<f64> {
    for (from, to, weight) in std::iter::repeat_n(edges, VERTEX_COUNT).flatten() {
        values[*to] = values[*to].min(values[*from] + weight);
    }
    values
}

fn format_table(values: &[f64]) -> String {
    values.iter().enumerate().map(|(id, value)| format!("{id}\t{value}\n")).collect()
}

#[test]
fn components_paths_and_descendants_match_sequential_relaxation() {
    let cluster = Cluster::with_agents(2);
    let edges = write_graph(&cluster);
    let undirected_edges = Vec::from_iter(edges.iter().flat_map(|&(a, b, _)| [(a, b, 0.0), (b, a, 0.0)]));
    let labels = relax_edges((0..VERTEX_COUNT).map(|id| id as f64).collect(), &undirected_edges);
    assert_eq!(run_example(&cluster, &["components", "edges", "--labels"]), format_table(&labels));
    let count = labels.iter().enumerate().filter(|(id, label)| *id as f64 == **label).count();
    assert_eq!(run_example(&cluster, &["components", "edges"]), format!("components\t{count}\n"));

    let distances =
        relax_edges((0..VERTEX_COUNT).map(|id| if id == 21 { 0.0 } else { f64::INFINITY }).collect(), &edges);
    assert_eq!(run_example(&cluster, &["shortest-paths", "edges", "21"]), format_table(&distances));
    let reached = BTreeSet::from_iter(edges.iter().filter(|edge| distances[edge.0].is_finite()).map(|edge| edge.1));
    assert_eq!(
        run_example(&cluster, &["haloop", "edges", "21"]),
        String::from_iter(reached.iter().map(|id| format!("{id}\n")))
    );
}

#[test]
fn pagerank_and_triangles_match_sequential_loops() {
    let cluster = Cluster::with_agents(2);
    let edges = write_graph(&cluster);
    let (count, degree) = (VERTEX_COUNT as f64, |id| edges.iter().filter(|edge| edge.0 == id).count() as f64);
    let mut ranks = vec![1.0 / count; VERTEX_COUNT];
    for _ in 0..5 {
        let dangling: f64 = (0..VERTEX_COUNT).filter(|id| degree(*id) == 0.0).map(|id| ranks[id]).sum();
        let mut next_ranks = vec![(0.15 + 0.85 * dangling) / count; VERTEX_COUNT];
        edges.iter().for_each(|&(from, to, _)| next_ranks[to] += 0.85 * ranks[from] / degree(from));
        ranks = next_ranks;
    }
    let output = run_example(&cluster, &["pregel-pagerank", "edges", "5"]);
    let actual_ranks =
        Vec::from_iter(output.lines().map(|line| line.split_once('\t').unwrap().1.parse::<f64>().unwrap()));
    assert!(
        actual_ranks.len() == VERTEX_COUNT && actual_ranks.iter().zip(ranks).all(|(a, b)| (a / b - 1.0).abs() < 1e-10),
        "{output}"
    );

    let undirected_edges =
        BTreeSet::from_iter(edges.iter().map(|&(a, b, _)| (a.min(b), a.max(b))).filter(|(a, b)| a < b));
    let count_triangles = |&(a, b): &(usize, usize)| {
        (0..VERTEX_COUNT).filter(|c| undirected_edges.contains(&(a, *c)) && undirected_edges.contains(&(b, *c))).count()
    };
    assert_eq!(
        run_example(&cluster, &["triangles", "edges"]),
        format!("triangles\t{}\n", undirected_edges.iter().map(count_triangles).sum::<usize>())
    );

    cluster.write_file("lists", "1 2 3 4\n2 3\n5\n");
    assert_eq!(run_example(&cluster, &["triangles", "lists", "--adjacency"]), "triangles\t1\n");
    assert_contains_all(
        &cluster.run_cli(&["example", "triangles", "lists"]).expect_error_line(),
        &["\"1 2 3 4\"", "--adjacency"],
    );
}

#[test]
fn columnar_example_shuffles_records_without_serde() {
    let cluster = Cluster::with_agents(2);
    assert_eq!(run_example(&cluster, &["columnar", "10", "3"]), "0\t12\n1\t8\n2\t5\n");
}

#[test]
fn mapreduce_and_awk_streaming_match_sequential_counts() {
    let cluster = Cluster::with_agents(2);
    cluster.write_file("notes", "Flint and fire,\r\na flash\n");
    assert_eq!(run_example(&cluster, &["mapreduce", "notes"]), "a\t2.00\nf\t4.67\n");

    let words = Vec::from_iter((0..9000).map(|n| format!("w{}", n * n % 101)));
    cluster.write_file("text", String::from_iter(words.chunks(3).map(|line| line.join(" ") + "\n")));
    let mapper = r#"awk '{ for (i = 1; i <= NF; i++) print $i "\t1" }'"#;
    // The reducer requires the lines of each key to be adjacent.
    let reducer = r#"awk '$1 != key && n { print key, n; n = 0 } { key = $1; n += $2 } END { if (n) print key, n }'"#;
    cluster
        .run_cli(&[
            "submit",
            "firesteel",
            "example",
            "streaming",
            "text",
            "out",
            "--mapper",
            mapper,
            "--reducer",
            reducer,
        ])
        .expect_success();
    let mut counts = BTreeMap::<_, u32>::new();
    words.iter().for_each(|word| *counts.entry(word).or_default() += 1);
    let mut lines = Vec::from_iter(run_example(&cluster, &["lines", "out"]).lines().map(String::from));
    lines.sort();
    assert_eq!(lines, Vec::from_iter(counts.iter().map(|(word, count)| format!("{word} {count}"))));
}

#[test]
fn tpch_matches_official_answers_at_scale_1() {
    use tpchgen::q_and_a::answers_sf1::{Q1_ANSWER, Q3_ANSWER, Q6_ANSWER};

    let cluster = Cluster::with_agents(2);
    for (query, expected_table) in [("q1", Q1_ANSWER), ("q3", Q3_ANSWER), ("q6", Q6_ANSWER)] {
        let rows = expected_table
            .trim()
            .lines()
            .skip(1)
            .map(|row| Vec::from_iter(row.split('|').map(str::trim)).join("\t") + "\n");
        assert_eq!(
            cluster.run_cli(&["submit", "firesteel", "example", "tpch", query]).expect_success(),
            String::from_iter(rows)
        );
    }
}

#[test]
fn order_dependent_operations_survive_executor_loss() {
    let cluster = Cluster::with_agents(2);
    let cluster_output =
        cluster.run_cli(&["submit", "--name", "ordered", TEST_APP, "order-dependent"]).expect_success();
    assert!(cluster.get_path("aborted").exists());
    let local_output = run_to_completion(&mut cluster.build_command(TEST_APP, &["order-dependent"])).expect_success();
    let id = cluster.list_json("apps")[0]["id"].as_str().unwrap().to_string();
    assert_eq!(cluster_output, local_output.replace("None", &format!("Some((\"{id}\", \"ordered\"))")));
}
