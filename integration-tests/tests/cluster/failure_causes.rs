//! The cause of a failed app, in the JSON, the CLI and the status page.

use crate::harness::*;

/// Runs `command`, which must fail, and asserts that the API, the status page and the CLI show `expected` in the cause.
/// Returns the cause from the API.
fn assert_cause(cluster: &Cluster, command: &[&str], expected: &[&str]) -> String {
    let id = cluster.submit_detached(command);
    assert_ne!(cluster.run_cli(&["wait", &id]).code, Some(0));
    let cause = cluster.get_json(&format!("/api/apps/{id}"))["cause"].as_str().unwrap().to_string();
    assert_contains_all(&cause, expected);
    let (_, page) = cluster.run_curl(&cluster.get_token(), &format!("/apps/{id}"), &[]);
    let notice = page.split_once(r#"id="cause""#).unwrap().1.split_once("</section>").unwrap().0;
    assert_contains_all(notice, expected);
    let indented = Vec::from_iter(expected.iter().map(|text| text.replace('\n', &format!("\n{:10}", ""))));
    assert_contains_all(
        &cluster.run_cli(&["app", &id]).expect_success(),
        &Vec::from_iter(indented.iter().map(String::as_str)),
    );
    cause
}

#[test]
fn panic_in_main_shows_its_message_and_location_despite_a_backtrace() {
    let mut cluster = Cluster::with_agents(1);
    for backtrace in ["1", "full"] {
        cluster.variables.push(("RUST_BACKTRACE", backtrace.into()));
        assert_cause(&cluster, &["test-app", "panic-in-main"], &["test_app.rs:", ":\nthe first line\nthe second line"]);
    }
}

#[test]
fn failed_job_with_a_backtrace_is_shown_once() {
    let mut cluster = Cluster::with_agents(1);
    cluster.variables.push(("RUST_BACKTRACE", "1".into()));
    let cause = assert_cause(&cluster, &["test-app", "panic-in-task"], &["test_app.rs:", "a bad record\nwith details"]);
    assert_eq!(cause.matches("a bad record").count(), 1, "{cause}");
}

#[test]
#[ignore = "needs python3"]
fn python_exception_shows_its_message_and_location() {
    let cluster = Cluster::with_agents(1);
    cluster.write_file("job.py", "def parse():\n    raise ValueError('bad rows:' + '\\nrow' * 500)\nparse()\n");
    assert_cause(&cluster, &["python3", "job.py"], &["line 2, in parse\n", "ValueError: bad rows:\nrow"]);
}
