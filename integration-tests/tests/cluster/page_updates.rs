//! How the status page updates while it is in use: states stay current, and elements keep their positions.

use crate::browser::*;
use crate::harness::*;
use rustix::process::Signal;
use serde_json::json;

#[test]
#[ignore = "needs chromium-driver"]
fn selected_or_focused_row_shows_current_state() {
    let cluster = Cluster::with_separate_daemons(1);
    let id =
        cluster.submit_detached(&["--name", "focused", "sh", "-c", "echo; until [ -e continue ]; do sleep 0.01; done"]);
    cluster.wait_for_output(&id);
    let browser = Browser::start_signed_in(&cluster);
    browser.open_path("/apps?state=running");
    browser.evaluate("$('#apps a.name').focus()");
    cluster.write_file("continue", "");
    browser.wait_until("!$('#apps .badge[data-state=running]')");

    browser.open_path("/agents");
    browser.evaluate("getSelection().selectAllChildren($('#agents tbody tr'))");
    send_signal(cluster.daemons[1].id(), Signal::TERM);
    browser.wait_for_text("#agents tbody tr", &["stopped", "it was shut down"]);
    assert_eq!(browser.evaluate("$('#agents .badge').textContent"), "stopped");
    assert_contains_all(browser.evaluate("getSelection().toString()").as_str().unwrap(), &["agent-"]);
    browser.assert_no_errors();
}

#[test]
#[ignore = "needs chromium-driver"]
fn removed_row_is_marked_stale_until_deselected() {
    let mut cluster = Cluster::with_separate_daemons(2);
    let browser = Browser::start_signed_in(&cluster);
    browser.open_path("/agents?state=healthy");
    browser.evaluate("getSelection().selectAllChildren($('#agents tbody'))");
    cluster.kill_daemon(1);
    browser.wait_for_text("#agents tr[data-stale] .badge", &["not listed"]);
    browser.evaluate("getSelection().removeAllRanges()");
    browser.wait_until("$('#agents tbody').rows.length == 1");
}

#[test]
#[ignore = "needs chromium-driver"]
fn link_stays_under_pointer_during_updates() {
    let cluster = Cluster::with_agents(1);
    let submit_rdd_app = |name| {
        let id = cluster.submit_detached(&["--name", name, "firesteel", "example", "sleep", "1", "1"]);
        cluster.run_cli(&["wait", &id]).expect_success();
        id
    };
    let first = submit_rdd_app("first");
    let browser = Browser::start_signed_in(&cluster);
    browser.open_path("/offers");
    browser.point_at("#recent a.name");
    submit_rdd_app("a much longer name than the first");
    browser.wait_for_text("#recent", &["a much longer name"]);
    browser.click_at_pointer();
    browser.wait_until(&format!("location.pathname == '/apps/{first}'"));

    // The queue's card appears above the table of apps, and then disappears.
    let holder = cluster.submit_detached(&["--name", "holder", "--cpus", "1", "sleep", "100"]);
    cluster.wait_for_cores(&[(&holder, 1.0)]);
    browser.move_pointer(1, 1);
    browser.open_path("/");
    let (x, y) = browser.point_at("#apps a.name");
    let get_target = || browser.evaluate(&format!("document.elementFromPoint({x}, {y}).textContent"));
    let queued = cluster.submit_detached(&["--name", "queued", "--cpus", "1", "true"]);
    browser.wait_for_text("#queue", &["queued"]);
    assert_eq!(get_target(), "holder");
    assert_eq!(browser.evaluate("$('#queue .prose a').pathname"), json!(format!("/apps/{holder}")));
    cluster.run_cli(&["kill", &queued]).expect_success();
    browser.wait_until("!$('#queue')");
    assert_eq!(get_target(), "holder");
    cluster.run_cli(&["kill", &holder]).expect_success();
    browser.wait_for_text("#apps tbody tr", &["holder", "killed"]);

    browser.move_pointer(1, 1);
    browser.wait_until("$('#apps a.name').textContent == 'queued'");
    browser.assert_no_errors();
}

#[test]
#[ignore = "needs chromium-driver"]
fn log_keeps_scroll_position_and_follows_at_end() {
    let cluster = Cluster::with_agents(1);
    let script = "seq 100; until [ -e continue ]; do sleep 0.01; done; seq 101 400; sleep 100";
    let id = cluster.submit_detached(&["sh", "-c", script]);
    let browser = Browser::start_signed_in(&cluster);
    browser.open_path(&format!("/apps/{id}"));
    browser.wait_for_text("#stdout", &["100"]);
    browser.evaluate("$('#stdout').scrollTop = 400");
    let top_line = "document.elementFromPoint($('#stdout').getBoundingClientRect().x + 20, $('#stdout').getBoundingClientRect().y + 20).textContent";
    let line_before = browser.evaluate(top_line);
    cluster.write_file("continue", "");
    browser.wait_for_text("#stdout", &["400"]);
    assert_eq!(browser.evaluate(top_line), line_before);
    assert_eq!(browser.evaluate("$('#stdout').textContent.includes('\\n200\\n') || $('#stdout .gap') != null"), true);

    browser.evaluate("$('#stdout').scrollTop = $('#stdout').scrollHeight");
    browser.wait_until("$('#stdout').firstChild.textContent == '301\\n'");
    browser.assert_no_errors();
}
