//! The reasons that waiting apps show, and the shares that tenants are listed with.

use crate::harness::*;
use serde_json::json;

fn get_reason(cluster: &Cluster, id: &str) -> String {
    cluster.get_app(id)["reason"].as_str().unwrap().into()
}

fn start_four_cores() -> Cluster {
    let mut cluster = Cluster::without_daemons();
    cluster.start_daemon(&["up", "--port", "0", "--cpus", "4", "--mem", "2g"]);
    cluster
}

#[test]
fn oversized_app_reason_names_largest_agent_and_autoscaler_error() {
    let cluster = Cluster::with_agents(1);
    let holder = cluster.submit_detached(&["--cpus", "1", "sleep", "100"]);
    let pool = json!({
        "name": "batch", "each": {"cpus": 8, "memory_bytes": 1 << 30}, "max_agents": 1, "pending_jobs": 0, "running_jobs": 0,
        "problem": "invalid partition <i>x</i>",
    });
    assert_eq!(cluster.run_curl(&cluster.get_token(), "/api/pools", &["-d", &pool.to_string()]).0, 200);
    let reason = get_reason(&cluster, &cluster.submit_detached(&["--cpus", "8", "true"]));
    assert_contains_all(&reason, &["asks for 8 cpus", "the largest has 1 cpu", "batch: invalid partition"]);
    assert!(!reason.contains(&holder), "{reason}");
    let reason = get_reason(&cluster, &cluster.submit_detached(&["--cpus", "1", "true"]));
    assert_contains_all(&reason, &[&holder, "batch: invalid partition"]);
    assert!(!cluster.run_curl(&cluster.get_token(), "/", &[]).1.contains("<i>x</i>"));
}

#[test]
fn reason_shows_request_and_free_cores_and_links_to_holder() {
    let cluster = start_four_cores();
    let holder = cluster.submit_detached(&["--name", "nightly", "--cpus", "1", "sleep", "100"]);
    let waiting = cluster.submit_detached(&["--cpus", "4", "true"]);
    let agent = cluster.list_ids("agents")[0].as_str().unwrap().to_string();
    assert_eq!(
        get_reason(&cluster, &waiting),
        format!("waiting for 4 cpus, and {agent} has only 3 cpus free; {holder} of admin holds 1 cpu (nightly)")
    );
    let page = cluster.run_curl(&cluster.get_token(), &format!("/apps/{waiting}"), &[]).1;
    assert_contains_all(&page, &[&format!("href=\"/apps/{holder}\""), &format!("href=\"/agents?id={agent}\"")]);
}

#[test]
fn reason_names_limit_and_guarantee() {
    let cluster = start_four_cores();
    cluster.add_tenant(&["limited", "--max-cpus", "2"]);
    cluster.add_tenant(&["guaranteed", "--min-cpus", "2"]);
    cluster.submit_detached(&["--tenant", "limited", "--cpus", "2", "sleep", "100"]);
    let over_limit = cluster.submit_detached(&["--tenant", "limited", "--cpus", "1", "true"]);
    assert_eq!(
        get_reason(&cluster, &over_limit),
        "waiting for 1 cpu, but tenant limited is limited to 2 cpus and holds 2 cpus"
    );
    let over_guarantee = cluster.submit_detached(&["--cpus", "1", "true"]);
    assert_eq!(get_reason(&cluster, &over_guarantee), "waiting for 1 cpu; tenant guaranteed is guaranteed 2 cpus");
}

#[test]
fn time_sliced_tenants_are_listed_with_mean_shares() {
    let mut cluster = Cluster::without_daemons();
    cluster.start_daemon(&["up", "--port", "0", "--cpus", "2", "--mem", "2g"]);
    cluster.add_tenant(&["heavy", "--weight", "3"]);
    for tenant in ["admin", "heavy"] {
        cluster.submit_detached(&["--tenant", tenant, "firesteel", "example", "sleep", "10000", "50"]);
    }
    // The instantaneous shares are either 50% and 50%, or 100% and almost 0%.
    wait_until("the shares are near 25% and 75%", || {
        let shares =
            Vec::from_iter(cluster.list_json("tenants").iter().map(|tenant| tenant["share"].as_f64().unwrap()));
        ((0.15..0.35).contains(&shares[0]) && (0.65..0.85).contains(&shares[1])).then_some(())
    });
}
