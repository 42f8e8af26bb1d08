//! The compiler's errors for common mistakes. Each program is compiled against the library that this test links.

use serde_json::Value;
use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;
use std::{env, fs};

/// The arguments with which `rustc` finds the library. The paths come from Cargo's messages, since its layout is
/// unstable.
static LIBRARY_ARGUMENTS: LazyLock<BTreeSet<String>> = LazyLock::new(|| {
    let mut cargo = Command::new(env!("CARGO"));
    // `--workspace` selects the features that `cargo test --workspace` has built, so nothing is compiled again.
    cargo.args(["test", "--workspace", "--test=local", "--no-run", "--offline", "--message-format=json"]);
    let output = cargo.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));

    let mut arguments = BTreeSet::new();
    for message in serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Value>().map(Result::unwrap) {
        for file in message["filenames"].as_array().into_iter().flatten().filter_map(Value::as_str) {
            arguments.insert(format!("-Ldependency={}", Path::new(file).parent().unwrap().display()));
            if message["target"]["name"] == "firesteel" && message["target"]["kind"][0] == "lib" {
                arguments.insert(format!("--extern=firesteel={file}"));
            }
        }
    }
    arguments
});

fn get_compiler_errors(body: &str) -> String {
    let temp_directory = tempfile::tempdir().unwrap();
    let program = format!(
        "fn main() {{ let sc = firesteel::Context::local(1); let numbers = sc.parallelize([1_u32]);\n\
         let lines = sc.text_file(\"notes\");\n{body}\n}}"
    );
    fs::write(temp_directory.path().join("main.rs"), program).unwrap();
    let output = Command::new(env::var_os("RUSTC").unwrap_or("rustc".into()))
        .args(["--edition=2024", "--emit=obj", "--allow=unused", "--out-dir"])
        .args([temp_directory.path(), &temp_directory.path().join("main.rs")])
        .args(&*LIBRARY_ARGUMENTS)
        .output()
        .unwrap();
    String::from_utf8(output.stderr).unwrap()
}

fn assert_error_mentions(body: &str, expected_fragments: &[&str]) {
    let stderr_text = get_compiler_errors(body);
    assert!(
        stderr_text.contains("main.rs:3") && expected_fragments.iter().all(|fragment| stderr_text.contains(fragment)),
        "{body}\n{stderr_text}"
    );
}

#[test]
fn implicit_capture_error_suggests_the_macro() {
    assert_error_mentions(
        "let limit = std::env::args().count() as u32; numbers.filter(move |n| *n < limit);",
        &["capture!([a, b]"],
    );
    assert_error_mentions("let limit = 3; numbers.group_by(|n| *n < limit);", &["use the `move` keyword"]);
}

#[test]
fn captured_rdd_error_suggests_join() {
    let expected_fragments = ["cannot be a record, or travel with a closure", "`join` with the RDD"];
    assert_error_mentions(
        "numbers.map(firesteel::capture!([lines] move |_| lines.count().is_ok()));",
        &expected_fragments,
    );
}

#[test]
fn closure_cannot_mutate_a_capture_or_a_record() {
    assert_error_mentions(
        "let mut sum = 0; numbers.foreach(move |n| sum += n);",
        &["captured variable in a `Fn` closure"],
    );
    assert_error_mentions("lines.cache().foreach(|line| line.clear());", &["cannot borrow `*line` as mutable"]);
}

#[test]
fn invalid_record_error_suggests_derive_or_clone() {
    assert_error_mentions(
        "struct Point; numbers.map(|_| Point);",
        &["`Point` cannot be a record", "derive(Clone, serde::Serialize"],
    );
    assert_error_mentions("numbers.map(|n| n);", &["`&u32` cannot be a record", "any other reference its `clone`"]);
}

/// These errors come from the borrow checker, whose messages a library cannot customize.
#[test]
fn guide_quotes_the_errors_for_borrowed_text() {
    let cases = [
        ("sc.parallelize([\"a\"]);", "is not general enough"),
        ("lines.flat_map(|line| line.split(' ').map(String::from));", "lifetime may not live long enough"),
    ];
    for (body, fragment) in cases {
        assert_error_mentions(body, &[fragment]);
        assert!(include_str!("../../../docs/guide.md").contains(fragment), "{fragment}");
    }
}

#[test]
fn invalid_key_error_suggests_an_alternative() {
    assert_error_mentions(
        "numbers.map(|n| (*n as f64, 1)).reduce_by_key(|a, b| a + b);",
        &["cannot be a key", "firesteel::Float"],
    );
    assert_error_mentions("numbers.group_by(|n| *n as f64);", &["`f64` cannot be a key", "firesteel::Float"]);
    assert_error_mentions("numbers.map(|n| vec![*n as f64]).sorted();", &["has no order", "sort_by"]);
}

#[test]
fn sum_and_partitioner_errors_name_the_expected_type() {
    assert_error_mentions("lines.sum();", &["is not a number", "`map` each record"]);
    assert_error_mentions("numbers.key_by(|n| *n).partition_by(4_i32);", &["is not a partitioner", "as a `usize`"]);
}

#[test]
fn correct_program_compiles_without_diagnostics() {
    assert_eq!(get_compiler_errors("let _ = numbers.map(|n| (*n, *n as f64)).top_by(1, |pair| pair.1);"), "");
}
