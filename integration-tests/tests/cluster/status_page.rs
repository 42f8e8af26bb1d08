//! The status page, in Chromium.

use crate::browser::*;
use crate::harness::*;
use serde_json::json;

#[test]
#[ignore = "needs chromium-driver"]
fn new_user_signs_in_submits_and_kills_app_by_keyboard() {
    let cluster = Cluster::with_agents(1);
    let browser = Browser::start(&cluster);
    browser.open_path("/");
    browser.sign_in_after_wrong_token(&cluster.get_token());
    browser.wait_for_text("#first-app", &["Submit your first app"]);
    assert_eq!(browser.evaluate("location.search + document.cookie"), "");

    let commands = browser.evaluate("[...document.querySelectorAll('#first-app pre')].map((it) => it.textContent)");
    for command in &commands.as_array().unwrap()[..2] {
        let short_command = command.as_str().unwrap().replace(" 200 ", " 2 ").replace("\"200\"", "\"2\"");
        run_to_completion(&mut cluster.build_command("sh", &["-c", &short_command])).expect_success();
    }
    browser.wait_until("document.querySelectorAll('#apps .badge[data-state=succeeded]').length == 2");
    let holder = cluster.submit_detached(&["--name", "holder", "--cpus", "1", "sleep", "100"]);
    cluster.wait_for_cores(&[(&holder, 1.0)]);
    cluster.submit_detached(&["--name", "next", "--cpus", "1", "true"]);
    browser.wait_for_text("#queue", &["next", "waiting for 1 cpu", &holder]);
    browser.wait_for_text("#shares", &["admin", "100%", "fair 100%"]);

    browser.open_path(&format!("/apps/{}", &holder[4..9]));
    let focus_by_tab = |text: &str| {
        (0..30).any(|_| (browser.press_keys(TAB), browser.evaluate("document.activeElement.textContent") == text).1)
    };
    for control in ["Kill", "Kill this app"] {
        assert!(focus_by_tab(control), "{control}");
        browser.press_keys(ENTER);
    }
    browser.wait_for_text("#heading", &["holder", "killed"]);
}

#[test]
#[ignore = "needs chromium-driver"]
fn app_page_updates_survives_restart_and_escapes_text() {
    let mut cluster = Cluster::with_separate_daemons(2);
    let (id, browser) = (cluster.start_sample_app("<i>name</i>"), Browser::start_signed_in(&cluster));
    let assert_text_is_escaped = || {
        assert_eq!(browser.evaluate("[...document.querySelectorAll('main i, main script')].filter((it) => it.textContent && !it.className).length"), 0)
    };
    browser.click("#apps a.name");
    browser.wait_for_text("main", &["<i>name</i>", "'<i>an argument</i>'", "<i>counts</i>", "<script>line "]);
    browser.wait_for_text(".node[data-state=running]", &["Stage 2", "cached", "test_app.rs:"]);
    browser.wait_for_text(".node[data-state=skipped]", &["reduce_by_key", "24 tasks"]);
    browser.wait_for_text("#cache", &["8/8", "Executor ", "blocks"]);
    for (kind, partition) in [("failed", 5), ("retry", 5)] {
        browser.wait_for_text(&format!("#timeline rect.{kind}"), &[&format!("partition {partition}:")]);
    }
    browser.wait_until(
        "[...document.querySelectorAll('rect.straggler')].some((it) => it.textContent.includes('partition 13:'))",
    );
    assert_text_is_escaped();

    // Select a line and scroll. The view must not change while more than 100 further lines arrive.
    browser.wait_until("$('#stdout').scrollHeight > 500");
    browser.evaluate(
        "getSelection().selectAllChildren(window.line = $('#stdout').firstChild), $('#stdout').scrollTop = 0",
    );
    browser.evaluate("$('#job a.button[href]').focus({preventScroll: true}), scrollTo(0, 300), window.focused = document.activeElement");
    let view_state = "[getSelection().toString(), document.activeElement == focused, scrollY, $('#stdout').scrollTop]";
    let before = browser.evaluate(view_state);
    browser.evaluate("window.last = $('#stdout').lastChild");
    browser.wait_until("[...$('#stdout').children].reverse().indexOf(last) > 100");
    assert_eq!((browser.evaluate(view_state), &before[1], &before[2]), (before.clone(), &json!(true), &json!(300)));
    assert_eq!(before[0].as_str().unwrap().trim(), browser.evaluate("line.textContent.trim()"));

    browser.click("#timeline a[data-key=failed]");
    browser.wait_for_text("#tasks tbody", &["<i>a transient fault</i>"]);
    assert_eq!(browser.evaluate("$('#tasks tbody').rows.length"), 1);
    assert_text_is_escaped();
    browser.assert_no_errors();

    browser.open_path(&format!("/apps/{id}"));
    cluster.write_file("stop", "");
    browser.wait_for_text("#cause", &["try_map at", "<i>a permanent fault</i>"]);
    let text_expression = "['#cause', '#job', '#timeline', '#cache'].map((part) => $(part).textContent)";
    let before = browser.evaluate(text_expression);
    cluster.kill_daemon(0);
    browser.wait_until("!$('#offline').hidden");
    cluster.restart_master();
    browser.wait_until("$('#offline').hidden");
    browser.open_path(&format!("/apps/{id}"));
    assert_eq!(browser.evaluate(text_expression), before);
    assert_text_is_escaped();
}

#[test]
#[ignore = "needs chromium-driver"]
fn views_fit_phone_follow_theme_and_load_no_external_resources() {
    let mut cluster = Cluster::with_separate_daemons(2);
    let (id, browser) = (cluster.start_sample_app(&"long".repeat(40)), Browser::start_signed_in(&cluster));
    cluster.start_agent();
    cluster.kill_daemon(3);
    browser.send_emulation_command(
        "setDeviceMetricsOverride",
        json!({"width": 360, "height": 700, "deviceScaleFactor": 1, "mobile": false}),
    );
    let tabs = [
        ("", "Timeline"),
        ("jobs", "Job 2"),
        ("stages", "Stage 1"),
        ("tasks", "straggler"),
        ("leases", "lease-1"),
        ("logs", "line"),
    ];
    let other_pages = [
        ("/", "fair share"),
        ("/apps", "longlong"),
        ("/offers", "accepted"),
        ("/tasks", "Stage 2"),
        ("/agents?state=lost", "agent-"),
    ];
    for (path, text) in tabs
        .map(|(tab, text)| (format!("/apps/{id}?tab={tab}"), text))
        .into_iter()
        .chain(other_pages.map(|(path, text)| (path.into(), text)))
    {
        browser.open_path(&path);
        browser.wait_for_text("main", &[text]);
        assert_eq!(browser.evaluate("document.documentElement.scrollWidth <= innerWidth"), true, "{path}");
        assert_eq!(
            browser.evaluate("performance.getEntriesByType('resource').every((it) => it.name == location.href)"),
            true
        );
    }

    let is_dark = || browser.evaluate("parseInt(getComputedStyle(document.body).backgroundColor.slice(4)) < 128");
    browser.send_emulation_command(
        "setEmulatedMedia",
        json!({"features": [{"name": "prefers-color-scheme", "value": "dark"}]}),
    );
    assert_eq!(is_dark(), true);
    browser.click("#theme");
    browser.open_path("/");
    assert_eq!(is_dark(), false);
    browser.assert_no_errors();
}
