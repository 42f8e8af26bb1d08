//! The examples `inverted-index`, `sessions`, `hot-join`, `carts` and `als`, on inputs small enough to verify by hand.

use crate::harness::*;

fn run_local_example(name: &str, inputs: &[&str], extra_args: &[&str]) -> Output {
    let (cluster, files) = (Cluster::without_daemons(), &["first", "second"][..inputs.len()]);
    files.iter().zip(inputs).for_each(|(file, text)| cluster.write_file(file, text));
    cluster.run_cli(&[&["example", name], files, extra_args].concat())
}

#[test]
fn inverted_index_lists_document_once_per_word() {
    assert_eq!(
        run_local_example("inverted-index", &["7\tb a b\r\n\r\n3\tb\r\n"], &[]).expect_success(),
        "b\t2\t7\na\t1\t7\npostings\t3\n"
    );
    assert_contains_all(
        &run_local_example("inverted-index", &["7 b a\n"], &[]).expect_error_line(),
        &["2 fields between tabs", "7 b a"],
    );
}

#[test]
fn session_ends_after_30_minute_gap_or_user_change() {
    let events = "1\t3601\t/\n2\t5\t/\n1\t1800\t/checkout\n1\t0\t/checkout\n";
    assert_eq!(
        run_local_example("sessions", &[events], &[]).expect_success(),
        "sessions\t3\nseconds\t1800\nbuying\t1\n"
    );
}

#[test]
fn hot_join_sums_clicks_by_section() {
    assert_eq!(
        run_local_example("hot-join", &["a\t1\nb\t20\na\t2\nc\t9\n", "a\tx\nb\ty\n"], &[]).expect_success(),
        "x\t3\ny\t20\n"
    );
}

#[test]
fn carts_sums_items_by_country_and_category() {
    let item = r#"{"category": "toys", "quantity": 2, "cents": 50}"#;
    let cart = format!(r#"{{"id": 1, "customer": {{"name": "n", "country": "KE"}}, "items": [{item}, {item}]}}"#);
    assert_eq!(run_local_example("carts", &[&cart], &[]).expect_success(), "KE\ttoys\t200\n");
}

#[test]
fn als_iteration_on_one_rating_matches_two_ridge_fits() {
    // Item 0 starts as (4, 5, .., 11) / 11.
    let item: f64 = (4..=11).map(|n| f64::from(n * n) / 121.0).sum();
    let user = item * (4.0 / (item + 0.1)).powi(2);
    assert_eq!(
        run_local_example("als", &["0\t0\t4\n"], &["1"]).expect_success(),
        format!("rmse\t{:.6}\n", 4.0 * 0.1 / (user + 0.1))
    );
}
