//! Adding and changing tenants, and their tokens.

use crate::harness::*;
use rustix::process::Signal;
use serde_json::json;

fn is_token_accepted(cluster: &Cluster, token: &str) -> bool {
    cluster.run_curl(token, "/api/apps", &[]).0 == 200
}

#[test]
fn tenants_from_file_and_cli_survive_master_kill() {
    let mut cluster = Cluster::without_daemons();
    cluster.start_daemon(&["master", "--port", "0"]);
    let token = cluster.add_tenant(&["typed", "--weight", "2", "--max-mem", "1g"]);
    cluster.run_cli(&["tenant", "set", "typed", "--min-cpus", "1", "--max-mem", "none"]).expect_success();
    cluster.write_file("tenants.toml", "[filed]\nweight = 5\n");
    cluster.run_cli(&["tenant", "apply", "tenants.toml"]).expect_success();

    send_signal(cluster.daemons[0].id(), Signal::KILL);
    wait_for_child(&mut cluster.daemons[0]);
    cluster.write_file("tenants.toml", "[at-start]\nmax_cpus = 4\n");
    cluster.start_daemon(&["up", "--port", "0", "--tenants", "tenants.toml"]);
    let summarize = |tenant: &serde_json::Value| {
        json!([
            tenant["name"],
            tenant["settings"]["weight"],
            tenant["settings"]["min_cpus"],
            tenant["settings"]["max_mem"]
        ])
    };
    let expected = [
        json!(["admin", null, null, null]),
        json!(["at-start", null, null, null]),
        json!(["filed", 5.0, null, null]),
        json!(["typed", 2.0, 1.0, null]),
    ];
    assert_eq!(Vec::from_iter(cluster.list_json("tenants").iter().map(summarize)), expected);
    assert!(is_token_accepted(&cluster, &token));
    let state = std::fs::read(cluster.get_state_directory().join("state.redb")).unwrap();
    let is_stored = |text: &str| memchr::memmem::find(&state, text.as_bytes()).is_some();
    let secret = token.split('.').next().unwrap();
    assert!(is_stored("typed") && !is_stored(secret), "state.redb should contain the tenant but not its token");
}

#[test]
fn replaced_or_revoked_token_is_rejected_and_agents_continue() {
    let cluster = Cluster::with_agents(1);
    let first_token = cluster.add_tenant(&["guest"]);
    let app = cluster.submit_detached(&["--tenant", "guest", "sh", "-c", "echo $FIRESTEEL_TOKEN; sleep 100"]);
    let submit = |token: &str| cluster.run_curl(token.trim(), "/api/apps", &["-d", r#"{"command": ["true"]}"#]).0;
    assert_eq!(submit(&cluster.wait_for_output(&app)), 201);
    let second_token = cluster.run_cli(&["tenant", "token", "guest"]).expect_success();
    assert_eq!(submit(&cluster.wait_for_output(&app)), 401, "an app's token should expire with its tenant's token");
    assert_eq!(
        [is_token_accepted(&cluster, &first_token), is_token_accepted(&cluster, second_token.trim())],
        [false, true]
    );
    cluster.run_cli(&["tenant", "revoke", "guest"]).expect_success();
    assert!(!is_token_accepted(&cluster, second_token.trim()));

    let old_admin_token = cluster.get_token();
    assert_eq!(cluster.run_cli(&["tenant", "token", "admin"]).expect_success().trim(), cluster.get_token());
    assert!(!is_token_accepted(&cluster, &old_admin_token));
    assert_eq!(cluster.run_cli(&["submit", "echo", "still"]).expect_success(), "still\n");
}

#[test]
fn unusable_limits_are_rejected_and_minimum_limit_works() {
    let cluster = Cluster::with_agents(1);
    for limit in [["--max-cpus", "0.5"], ["--max-mem", "48m"]] {
        assert_contains_all(
            &cluster.run_cli(&["tenant", "add", "tiny", limit[0], limit[1]]).expect_error_line(),
            &["could run no app"],
        );
    }
    cluster.add_tenant(&["small", "--max-mem", "128m"]);
    assert_contains_all(
        &cluster.run_cli(&["submit", "--tenant", "small", "--mem", "1g", "true"]).expect_error_line(),
        &["limited to 128 MiB"],
    );
    let apps =
        [(); 3].map(|()| cluster.submit_detached(&["--tenant", "small", "firesteel", "example", "sleep", "1", "1"]));
    apps.iter().for_each(|id| drop(cluster.run_cli(&["wait", id]).expect_success()));
}
