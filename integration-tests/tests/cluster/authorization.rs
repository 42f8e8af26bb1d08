//! What each kind of token may do: revoked tenants, uploads, and signing in to the status page.

use crate::browser::*;
use crate::harness::*;
use crate::mesos::{Framework, build_task};
use crate::proxy::Proxy;
use firesteel_protocol::ProgramHash;
use serde_json::json;

/// Starts a master with a certificate for 127.0.0.1 in `master.pem`. Returns the cluster and the master's HTTPS URL.
fn start_tls_master() -> (Cluster, String) {
    let mut cluster = Cluster::without_daemons();
    let identity = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
    cluster.write_file("master.pem", identity.cert.pem());
    cluster.write_file("master.key", identity.signing_key.serialize_pem());
    cluster.start_daemon(&["master", "--port", "0", "--tls-cert", "master.pem", "--tls-key", "master.key"]);
    let url = format!("https://{}", cluster.read_address());
    (cluster, url)
}

#[test]
fn revoked_tenant_apps_stay_queued_until_new_token() {
    let mut cluster = Cluster::with_separate_daemons(1);
    cluster.add_tenant(&["guest"]);
    let holder = cluster.submit_detached(&["--cpus", "1", "sleep", "100"]);
    cluster.wait_for_cores(&[(&holder, 1.0)]);
    let queued = cluster.submit_detached(&["--tenant", "guest", "--cpus", "1", "true"]);
    cluster.run_cli(&["tenant", "revoke", "guest"]).expect_success();
    cluster.run_cli(&["kill", &holder]).expect_success();
    for _ in 0..2 {
        cluster.run_cli(&["submit", "--cpus", "1", "true"]).expect_success();
        let app = cluster.get_app(&queued);
        assert_eq!(app["state"], "queued");
        assert_contains_all(app["reason"].as_str().unwrap(), &["guest is revoked", "tenant token guest"]);
        cluster.restart_master();
    }
    cluster.run_cli(&["tenant", "token", "guest"]).expect_success();
    cluster.run_cli(&["wait", &queued]).expect_success();
}

#[test]
fn app_token_cannot_sign_in_and_expires_on_revocation() {
    let cluster = Cluster::with_agents(1);
    cluster.add_tenant(&["guest"]);
    let script = "echo $FIRESTEEL_TOKEN; until [ -e continue ]; do sleep 0.01; done; firesteel example sleep 1 1";
    let id = cluster.submit_detached(&["--tenant", "guest", "sh", "-c", script]);
    let token = cluster.wait_for_output(&id).trim().to_string();
    let cookie = format!("firesteel-{}={token}", cluster.read_address().rsplit_once(':').unwrap().1);
    assert_eq!(cluster.run_curl("", &format!("/?token={token}"), &[]).0, 401);
    assert_eq!(cluster.run_curl(&token, "/", &[]).0, 401);
    assert_eq!(cluster.run_curl("", "/api/apps", &["--cookie", &cookie]).0, 401);
    assert_eq!(cluster.run_curl(&token, "/api/apps", &[]).0, 200);

    cluster.run_cli(&["tenant", "revoke", "guest"]).expect_success();
    for path in ["/api/apps", "/metrics", "/state"] {
        assert_eq!(cluster.run_curl(&token, path, &[]).0, 401, "{path}");
    }
    cluster.write_file("continue", "");
    cluster.run_cli(&["wait", &id]).expect_success();
}

#[test]
fn token_revocation_closes_log_stream() {
    let cluster = Cluster::with_agents(1);
    let token = cluster.add_tenant(&["guest"]);
    let script = "echo before; until [ -e continue ]; do sleep 0.01; done; echo after";
    let id = cluster.submit_detached(&["--tenant", "guest", "sh", "-c", script]);
    let url = format!("http://{}/api/apps/{id}/stdout?follow=true", cluster.read_address());
    let mut follower =
        cluster.build_command("curl", &["-sN", "-o", "followed", "--oauth2-bearer", &token, &url]).spawn().unwrap();
    let read_followed = || std::fs::read_to_string(cluster.get_path("followed")).unwrap_or_default();
    wait_until("the first line arrives", || (read_followed() == "before\n").then_some(()));
    cluster.run_cli(&["tenant", "revoke", "guest"]).expect_success();
    cluster.write_file("continue", "");
    assert!(!wait_for_child(&mut follower).success());
    assert_eq!(read_followed(), "before\n");
}

#[test]
fn agent_downloads_only_uploads_of_its_apps() {
    let master = Cluster::with_separate_daemons(0);
    let proxy = Proxy::start(master.read_address());
    let mut host = Cluster::without_daemons();
    host.variables = vec![("FIRESTEEL_MASTER", proxy.address.clone()), ("FIRESTEEL_TOKEN", master.get_token())];
    host.start_agent();
    let agent_token = wait_until("the agent reports", || proxy.find_token("/api/agents/reports"));
    master.write_file("private.txt", "flint\n");
    let path = format!("/api/programs/{}", ProgramHash::from_file(&master.get_path("private.txt")).unwrap());
    assert_eq!(master.run_curl(&master.get_token(), &path, &["-T", "private.txt"]).0, 201);
    assert_eq!(master.run_curl(&agent_token, &path, &[]).0, 403);

    let id = master.submit_detached(&["--file", "private.txt", "sh", "-c", "cat private.txt; sleep 100"]);
    assert_eq!(master.wait_for_output(&id), "flint\n");
    assert_eq!(master.run_curl(&agent_token, &path, &[]), (200, "flint\n".into()));
    master.run_cli(&["kill", &id]).expect_success();
    assert_eq!(master.run_curl(&agent_token, &path, &[]).0, 403);
}

#[tokio::test]
async fn tenant_cannot_use_other_tenants_upload_by_hash() {
    let mut cluster = Cluster::with_separate_daemons(1);
    let owner_token = cluster.add_tenant(&["owner"]);
    let other_token = cluster.add_tenant(&["other"]);
    cluster.write_file("private.txt", "flint\n");
    let hash = ProgramHash::from_file(&cluster.get_path("private.txt")).unwrap();
    let path = format!("/api/programs/{hash}");
    assert_eq!(cluster.run_curl(&owner_token, &path, &["-T", "private.txt"]).0, 201);
    cluster.restart_master();

    let submission = json!({"command": ["cat", "copy"], "files": {"copy": hash}}).to_string();
    assert_eq!([&owner_token, &other_token].map(|token| cluster.run_curl(token, &path, &["--head"]).0), [200, 404]);
    assert_eq!(
        [&owner_token, &other_token].map(|token| cluster.run_curl(token, "/api/apps", &["-d", &submission]).0),
        [201, 400]
    );
    let mut framework = Framework::subscribe_with(&cluster, &other_token, json!({})).await;
    let offer = framework.next_offer().await;
    let command = json!({"value": "private.txt", "shell": false, "program": hash});
    framework.launch_tasks(&offer, &[build_task(&offer, &json!({"command": command}))]).await;
    assert_eq!(framework.next_task_state().await, "TASK_ERROR");
}

#[test]
fn tls_sign_in_sets_secure_cookie_and_sign_out_deletes_it() {
    let (cluster, url) = start_tls_master();
    let send_request = |path: &str, args: &[&str]| {
        let common_args = ["--cacert", "master.pem", "--cookie", "jar", "--cookie-jar", "jar", "--include"];
        run_curl(cluster.build_command("curl", &[&common_args, args].concat()), "", &format!("{url}{path}"))
    };
    assert_eq!(send_request("/apps", &[]).0, 401);
    let (status, response) = send_request("/apps?token=wrong", &[]);
    assert!(status == 401 && !response.contains("set-cookie"), "{response}");

    let (status, response) = send_request(&format!("/apps?state=failed&token={}", cluster.get_token()), &[]);
    assert_eq!(status, 303);
    assert_contains_all(&response, &["location: /apps?state=failed\r", "; HttpOnly", "; SameSite=Strict", "; Secure"]);
    assert_eq!(["/apps", "/api/apps"].map(|path| send_request(path, &[]).0), [200, 200]);
    assert_eq!(
        send_request("/api/apps", &["-d", r#"{"command": ["true"]}"#]).0,
        401,
        "a cookie should grant only read access"
    );

    assert_eq!(send_request("/sign-out", &["-X", "POST", "-H", "Origin: https://other.invalid"]).0, 403);
    assert_eq!(send_request("/apps", &[]).0, 200);
    assert_eq!(send_request("/sign-out", &["-X", "POST", "-H", &format!("Origin: {url}")]).0, 303);
    assert_eq!(["/apps", "/api/apps"].map(|path| send_request(path, &[]).0), [401, 401]);
}

#[test]
#[ignore = "needs chromium-driver"]
fn tls_sign_in_form_preserves_query_and_sign_out_ends_session() {
    let (cluster, url) = start_tls_master();
    let browser = Browser::start(&cluster);
    let link = format!("{url}/apps?search=a%26b+%22c%22&state=failed");
    browser.post("/url", json!({"url": link}));
    browser.sign_in_after_wrong_token(&cluster.get_token());
    browser.wait_for_text("#apps", &["No apps here"]);
    assert_eq!(browser.evaluate("[location.href, $('[name=search]').value]"), json!([link, "a&b \"c\""]));
    let get_cookies =
        || browser.post("/goog/cdp/execute", json!({"cmd": "Network.getCookies", "params": {}}))["cookies"].take();
    let cookie = get_cookies()[0].take();
    assert_eq!([&cookie["secure"], &cookie["httpOnly"]], [true, true]);

    browser.click("#sign-out button");
    browser.wait_for_text("#sign-in", &["Sign in"]);
    assert_eq!(get_cookies(), json!([]));
    browser.post("/back", json!({}));
    browser.wait_for_text("#sign-in", &["Sign in"]);
}
