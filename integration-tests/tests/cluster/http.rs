//! The master's native HTTP API and its status page, through curl.

use crate::harness::*;

#[test]
fn all_routes_except_health_and_version_require_token() {
    let cluster = Cluster::with_agents(1);
    assert_eq!([cluster.run_curl("", "/health", &[]).0, cluster.run_curl("", "/version", &[]).0], [200, 200]);
    let (document, mut operations) = (cluster.get_json("/api/openapi.json"), Vec::new());
    for (path, item) in document["paths"].as_object().unwrap() {
        let path = path.replace("{hash}", &"0".repeat(64)).replace("{stream}", "stdout").replace(['{', '}'], "");
        let authenticated_operations =
            item.as_object().unwrap().iter().filter(|(_, operation)| operation["security"].is_null());
        operations.extend(authenticated_operations.map(|(method, _)| (method.to_uppercase(), path.clone())));
    }
    assert_eq!(operations.len(), 40);
    let views = ["/", "/apps", "/apps/a", "/offers", "/tasks", "/agents"].map(|path| ("GET", path));
    let others = views.into_iter().chain([("POST", "/apps/a/kill"), ("POST", "/master/api/v1/scheduler")]);
    for (method, path) in operations.iter().map(|(method, path)| (&**method, &**path)).chain(others) {
        for token in ["", "wrong"] {
            let args: &[&str] = if method == "HEAD" { &["-I"] } else { &["-X", method] };
            assert_eq!(cluster.run_curl(token, path, args).0, 401, "{method} {path}");
        }
    }

    let agent = cluster.list_json("agents")[0]["address"].as_str().unwrap().to_string();
    assert!(agent.starts_with("127.0.0.1:") && cluster.read_address().starts_with("127.0.0.1:"));
    assert_eq!(
        run_curl(cluster.build_command("curl", &["-X", "POST"]), "", &format!("http://{agent}/api/v1/executor")).0,
        401
    );
}

#[test]
fn curl_submits_follows_and_kills_app() {
    let cluster = Cluster::with_agents(1);
    let token = cluster.get_token();
    let submit = |body: &str| {
        let (status, body) = cluster.run_curl(&token, "/api/apps", &["-d", body]);
        assert_eq!(status, 201, "{body}");
        format!("/api/apps/{}", parse_json_lines(&body)[0]["id"].as_str().unwrap())
    };
    let app = submit(r#"{"name": "n", "command": ["sh", "-c", "echo out; sleep 0.2; echo err >&2"]}"#);
    assert_eq!(cluster.run_curl(&token, &format!("{app}/stderr?follow=true"), &[]).1, "err\n");
    assert_eq!(cluster.run_curl(&token, &format!("{app}/stdout"), &[]).1, "out\n");
    assert_contains_all(
        &cluster.run_curl(&token, &app, &[]).1,
        &[r#""name":"n","tenant":"admin","state":"succeeded","exit_code":0"#],
    );

    let app = submit(r#"{"command": ["sleep", "100"], "cpus": 0.5, "mem": "64MiB"}"#);
    assert_contains_all(&cluster.run_curl(&token, &app, &["-X", "DELETE"]).1, &[r#""state":"killed""#]);
}

#[test]
fn invalid_submission_is_rejected_with_cause() {
    let cluster = Cluster::with_agents(1);
    let cases = [
        (["-d", "{"], "line 1 column 1"),
        (["-d", r#"{"command": []}"#], "the command is empty"),
        (["-d", r#"{"command": ["true"], "memory": 1}"#], "unknown field `memory`"),
        (["-d", r#"{"command": ["true"], "mem": "lots"}"#], "is not a size"),
        (["-F", "args=x"], "the fields are program, arg"),
    ];
    for (args, cause) in cases {
        let (status, body) = cluster.run_curl(&cluster.get_token(), "/api/apps", &args);
        assert!(status == 400 && body.contains(cause), "{status} {body}");
    }
    assert!(cluster.list_json("apps").is_empty());
}

#[test]
fn tenant_lists_all_apps_but_reads_and_kills_only_its_own() {
    let cluster = Cluster::with_agents(1);
    let token = cluster.add_tenant(&["guest"]);
    let run_as_guest =
        |args: &[&str]| run_to_completion(cluster.build_command("firesteel", args).env("FIRESTEEL_TOKEN", &token));
    let admin_app_id = cluster.submit_detached(&["sh", "-c", "sleep 100 # private-argument"]);

    assert_eq!(run_as_guest(&["submit", "echo", "mine"]).expect_success(), "mine\n");
    let listing = run_as_guest(&["apps", "--json"]).expect_success();
    assert!(listing.contains(&admin_app_id) && listing.contains("guest") && !listing.contains("private-argument"));
    for args in [["logs", &admin_app_id], ["kill", &admin_app_id]] {
        assert_contains_all(&run_as_guest(&args).expect_error_line(), &["belongs to tenant admin"]);
    }
    for args in [&["submit", "--tenant", "admin", "true"][..], &["tenant", "add", "more"], &["agent"]] {
        assert_contains_all(&run_as_guest(args).expect_error_line(), &["only the administrator"]);
    }
}

#[test]
fn cookie_authorizes_writes_only_from_status_page() {
    let cluster = Cluster::with_agents(1);
    let (cookie_args, id) = (["-b", "jar", "-c", "jar"], cluster.submit_detached(&["sleep", "100"]));
    assert_eq!(cluster.run_curl("", "/?token=wrong", &cookie_args).0, 401);
    assert_eq!(cluster.run_curl("", &format!("/?token={}", cluster.get_token()), &cookie_args).0, 303);
    let (status, page) = cluster.run_curl("", "/", &cookie_args);
    assert!(status == 200 && page.contains(&id) && !page.contains(&cluster.get_token()));

    let post = |path: &str, header: &str| {
        cluster.run_curl("", path, &[&cookie_args[..], &["-H", header, "-d", r#"{"command": ["true"]}"#]].concat()).0
    };
    let (kill_path, own_origin) = (format!("/apps/{id}/kill"), format!("Origin: http://{}", cluster.read_address()));
    assert_eq!(
        [
            post("/api/apps", &own_origin),
            post(&kill_path, "Accept: */*"),
            post(&kill_path, "Origin: http://127.0.0.1:1")
        ],
        [401, 401, 403]
    );
    assert_eq!(post(&kill_path, &own_origin), 303);
}

#[test]
fn openapi_document_resolves_references_and_lists_all_fields() {
    let cluster = Cluster::with_agents(1);
    let (document, id) = (cluster.get_json("/api/openapi.json"), cluster.start_sample_app("n"));
    let (text, schemas) = (document.to_string(), &document["components"]["schemas"]);
    for name in text.split("#/components/schemas/").skip(1).map(|rest| rest.split_once('"').unwrap().0) {
        assert!(schemas[name].is_object(), "{name}");
    }
    let schema_paths = [
        ("App", "apps"),
        ("Agent", "agents"),
        ("Executor", "executors"),
        ("Offer", "offers"),
        ("Task", "tasks"),
        ("Tenant", "tenants"),
    ];
    let responses =
        schema_paths.map(|(name, path)| (name, cluster.get_json(&format!("/api/{path}?all=true"))[0].clone()));
    for (name, response) in
        responses.into_iter().chain([("Activity", cluster.get_json(&format!("/api/apps/{id}/activity")))])
    {
        let schema_text = format!("{}{}", schemas[name], schemas["Resources"]);
        response
            .as_object()
            .unwrap()
            .keys()
            .for_each(|field| assert_contains_all(&schema_text, &[&format!("\"{field}\":")]));
    }
}

#[test]
fn client_follows_paginated_listing() {
    let cluster = Cluster::with_agents(1);
    let ids = Vec::from_iter((0..5).map(|_| cluster.submit_detached(&["true"])));
    let (_, first_page) = cluster.run_curl(&cluster.get_token(), "/api/apps?limit=2", &["-i"]);
    assert_contains_all(&first_page, &["x-total-count: 5", "link: </api/apps?all=false&limit=2&after=", &ids[1]]);
    assert!(!first_page.contains(&ids[2]) && cluster.run_curl(&cluster.get_token(), "/api/apps?limit=0", &[]).0 == 400);

    let client = firesteel_protocol::Client::new(&cluster.read_address(), Some(cluster.get_token().into()));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let apps: Vec<firesteel_protocol::api::App> = runtime.block_on(client.list("/api/apps?limit=2")).unwrap();
    assert_eq!(Vec::from_iter(apps.into_iter().map(|app| app.id.0)), ids);
}

#[test]
fn no_auth_mode_rejects_cross_site_submission() {
    let mut cluster = Cluster::without_daemons();
    cluster.start_daemon(&["up", "--port", "0", "--no-auth"]);
    let submit = |header: &str| cluster.run_curl("", "/api/apps", &["-d", r#"{"command": ["true"]}"#, "-H", header]).0;
    assert_eq!(
        [submit("Origin: http://evil.example"), submit("Host: rebound.example"), submit("Accept: */*")],
        [403, 403, 201]
    );
    assert_eq!(cluster.run_curl("made-up", "/api/apps", &["-H", "Host: rebound.example"]).0, 403);
}

#[test]
fn oversized_and_deeply_nested_bodies_are_rejected() {
    let cluster = Cluster::with_agents(1);
    cluster.write_file("deep", format!(r#"{{"type": "REVIVE", "revive": {}"#, "[".repeat(100_000)));
    cluster.write_file("large", " ".repeat(5 << 20));
    let post = |path, file| {
        cluster.run_curl(&cluster.get_token(), path, &["-H", "Content-Type: application/json", "--data-binary", file])
    };
    assert_contains_all(&post("/api/v1/scheduler", "@deep").1, &["recursion limit"]);
    assert_eq!(post("/api/apps", "@large").0, 413);
    assert_contains_all(
        &cluster.run_curl(&cluster.get_token(), "/api/apps/x?wait=yes", &[]).1,
        &[r#"{"error":"GET /api/apps/x: "#],
    );
}
