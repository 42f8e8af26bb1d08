//! The bundled examples print correct results, and identical bytes in local mode and on two agents.

use crate::harness::*;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::io::Read;

pub fn run_example(cluster: &Cluster, args: &[&str]) -> String {
    let local_output = cluster.run_cli(&[&["example"], args].concat()).expect_success();
    assert_eq!(cluster.run_cli(&[&["submit", "firesteel", "example"], args].concat()).expect_success(), local_output);
    local_output
}

/// Returns the expected output of `wordcount`, computed without Firesteel.
fn count_words_sequentially(text: &str) -> String {
    let mut counts = BTreeMap::<&str, u64>::new();
    text.split([' ', '\t', '\n', '\r', '\x0c'])
        .filter(|word| !word.is_empty())
        .for_each(|word| *counts.entry(word).or_default() += 1);
    let mut sorted_counts = Vec::from_iter(&counts);
    sorted_counts.sort_by_key(|(_, count)| std::cmp::Reverse(**count));
    let top: String = sorted_counts.iter().take(20).map(|(word, count)| format!("{word}\t{count}\n")).collect();
    format!("{top}distinct\t{}\n", counts.len())
}

#[test]
fn apps_submitted_by_cli_and_curl_run_on_two_agents() {
    let cluster = Cluster::with_agents(2);
    let text = (0..200_000_u64)
        .fold(String::new(), |mut text, n| (write!(text, "w{} x{}\r\n", n * n % 1009, n % 30_011), text).1);
    cluster.write_file("text", &text);
    cluster.write_file("edges", "# a cycle, and a spur into it\n1\t2\n2\t1\n3\t1\n");

    let cli_app_id = cluster.submit_detached(&["firesteel", "example", "wordcount", "text"]);
    let (program, edges) = (format!("program=@{FIRESTEEL}"), format!("arg={}", cluster.get_path("edges").display()));
    let form = ["-F", &program, "-F", "arg=example", "-F", "arg=pagerank", "-F", &edges, "-F", "arg=2"];
    let (status, body) = cluster.run_curl(&cluster.get_token(), "/api/apps", &form);
    assert_eq!(status, 201, "{body}");
    let curl_app_id = parse_json_lines(&body)[0]["id"].as_str().unwrap().to_string();

    let ranks = cluster.run_curl(&cluster.get_token(), &format!("/api/apps/{curl_app_id}/stdout?follow=true"), &[]).1;
    assert_eq!(ranks, "2\t1.722500\n1\t1.000000\n");
    assert_eq!(cluster.run_cli(&["logs", "-f", &cli_app_id]).expect_success(), count_words_sequentially(&text));
    assert!(cluster.list_json("apps").iter().all(|app| app["state"] == "succeeded"));

    let offers = cluster.list_json("offers --all");
    let get_accepted_values = |field: &str| {
        BTreeSet::from_iter(
            offers.iter().filter(|offer| offer["state"] == "accepted").map(|offer| offer[field].to_string()),
        )
    };
    assert_eq!([get_accepted_values("app").len(), get_accepted_values("agent").len()], [2, 2]);
    cluster.wait_for_idle_agents();
}

#[test]
#[ignore = "needs Debian's dict-gcide"]
fn dictionary_word_count_matches_sequential_count() {
    let (cluster, mut bytes) = (Cluster::with_agents(2), Vec::new());
    let compressed_file = std::fs::File::open("/usr/share/dictd/gcide.dict.dz").unwrap();
    flate2::read::MultiGzDecoder::new(compressed_file).read_to_end(&mut bytes).unwrap();
    cluster.write_file("gcide.txt", &bytes);

    assert_eq!(
        run_example(&cluster, &["wordcount", "gcide.txt", "--lossy"]),
        count_words_sequentially(&String::from_utf8_lossy(&bytes))
    );
    assert_contains_all(
        &cluster.run_cli(&["example", "wordcount", "gcide.txt"]).expect_error_line(),
        &["gcide.txt: line", "--lossy"],
    );
}

#[test]
fn log_mining_join_and_lines_print_expected_results() {
    let cluster = Cluster::with_agents(2);
    cluster.write_file(
        "log",
        "ERROR\th\tc\t09\tHDFS down\nINFO\th\tc\t01\tHDFS MySQL\nERROR\th\tc\t03\tMySQL HDFS\nERROR\th\tc\t04\tx\n",
    );
    assert_eq!(run_example(&cluster, &["log-mining", "log"]), "errors\t3\nmysql\t1\nhdfs\t2\t03\t09\n");

    cluster.write_file("orders", "1\t7\t100\n2\t8\t20\n\n3\t7\t3\n4\t9\t5000\n");
    cluster.write_file("customers", "8\twest\r\n7\teast\r\n6\tnorth\r\n");
    assert_eq!(run_example(&cluster, &["join", "orders", "customers"]), "east\t103\nwest\t20\n");

    cluster.write_file("menu", b"caf\xe9\r\n\r\ntea");
    assert_eq!(run_example(&cluster, &["lines", "menu", "3", "--encoding", "latin1"]), "café\n\ntea\n");
    assert_eq!(run_example(&cluster, &["lines", "menu", "--lossy"]), "caf\u{fffd}\n\ntea\n");
}

#[test]
fn iterative_examples_print_expected_results() {
    let cluster = Cluster::with_agents(2);
    let pad_point = |first: &str| format!("{first}{}\n", " 0.000000".repeat(9));
    cluster.write_file("points", ["1 2", "-1 -2", "1 4", "-1 -8"].map(pad_point).concat());
    assert_eq!(
        run_example(&cluster, &["kmeans", "points", "2", "3"]),
        [pad_point("3.000000"), pad_point("-5.000000")].concat()
    );
    // From w = 0, each point adds x * y / 2, and there are four.
    assert_eq!(
        run_example(&cluster, &["logistic-regression", "points", "1"]),
        pad_point("2.000000").replace(' ', "\n")
    );
}

#[test]
fn sort_output_reads_back_in_order() {
    let cluster = Cluster::with_agents(2);
    let mut lines = Vec::from_iter((0..5000_u64).map(|n| format!("{}\n", n * 7919 % 3001)));
    cluster.write_file("in", lines.concat());
    assert_eq!(
        cluster.run_cli(&["submit", "firesteel", "example", "sort", "in", "out"]).expect_success(),
        "lines\t5000\n"
    );
    lines.sort();
    assert!(run_example(&cluster, &["lines", "out"]) == lines.concat());
}

#[test]
fn sleep_repeat_and_tiny_tasks_run_every_task() {
    let cluster = Cluster::with_agents(2);
    assert_eq!(run_example(&cluster, &["sleep", "5", "10"]), "tasks\t5\n");
    assert_eq!(
        cluster.run_cli(&["submit", "firesteel", "example", "repeat", "5", "sh", "-c", "echo >>ran"]).expect_success(),
        "tasks\t5\n"
    );
    assert_eq!(std::fs::read(cluster.get_path("ran")).unwrap().len(), 5);
    assert_eq!(run_example(&cluster, &["tiny-tasks"]), "tasks\t10000\njobs\t500\n");
}

#[test]
fn co_partitioned_pagerank_does_not_shuffle_links() {
    let output = Cluster::with_agents(2).run_cli(&["submit", TEST_APP, "pagerank-bytes"]).expect_success();
    let [co_partitioned_bytes, repartitioned_bytes] =
        [0, 1].map(|run| serde_json::from_value::<[u64; 4]>(parse_json_lines(&output)[run].take()).unwrap());
    // 200,000 edges of 12 bytes each; then each of 32 partitions sends each of 200 nodes one share of 16 bytes.
    assert_eq!(co_partitioned_bytes[0], 2_400_000);
    assert!(
        co_partitioned_bytes[1..].iter().all(|bytes| (1..=32 * 200 * 16).contains(bytes)),
        "{co_partitioned_bytes:?}"
    );
    assert!(
        repartitioned_bytes[1..].iter().all(|bytes| *bytes > co_partitioned_bytes[1] + 200_000 * 5),
        "the shuffle byte count should include repartitioned links: {repartitioned_bytes:?}"
    );
}
