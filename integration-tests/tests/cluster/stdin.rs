//! What `submit` and `POST /api/apps` pass on to a program: stdin, the umask and variables.

use crate::harness::*;
use serde_json::json;
use std::ffi::OsStr;
use std::io::{BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::{ffi::OsStrExt, fs::PermissionsExt, net::UnixStream};
use std::{fs, process::Stdio};

fn run_script(cluster: &Cluster, script: &str) -> Output {
    run_to_completion(&mut cluster.build_command("bash", &["-c", script]))
}

/// Submits an app with `curl_args`, and returns the app's stdout.
fn submit_with_curl(cluster: &Cluster, curl_args: &[&str]) -> String {
    let (status, body) = cluster.run_curl(&cluster.get_token(), "/api/apps", curl_args);
    assert_eq!(status, 201, "{body}");
    cluster.run_cli(&["logs", "-f", parse_json_lines(&body)[0]["id"].as_str().unwrap()]).expect_success()
}

#[test]
fn piped_redirected_and_socket_input_is_forwarded() {
    let cluster = Cluster::with_agents(1);
    cluster.write_file("data", Vec::from_iter(std::iter::repeat_with(|| fastrand::u8(..)).take(5 << 20)));
    run_script(&cluster, "cat data | firesteel submit cat | cmp data -").expect_success();
    run_script(&cluster, "firesteel submit cmp data /dev/stdin < data").expect_success();
    assert_eq!(
        run_script(&cluster, "printf 'a\\nb\\nc\\n' > f; { read; firesteel submit cat; cat; } < f").expect_success(),
        "b\nc\n"
    );
    assert_eq!(run_script(&cluster, "{ sleep 0.3; echo late; } | firesteel submit wc -l").expect_success(), "1\n");
    assert_eq!(run_script(&cluster, "sleep 0.3 | firesteel submit wc -l").expect_success(), "0\n");

    let (mut sender, receiver) = UnixStream::pair().unwrap();
    sender.write_all(b"from a socket").unwrap();
    drop(sender);
    let mut submit = cluster.build_command("firesteel", &["submit", "cat"]);
    assert_eq!(run_to_completion(submit.stdin(OwnedFd::from(receiver))).expect_success(), "from a socket");
}

#[test]
fn unread_input_remains_for_while_read_loop() {
    let cluster = Cluster::with_agents(1);
    cluster.write_file("list", "a\nb\nc\n");
    let read_loop = "while read line; do firesteel submit sh -c \"sleep 0.1; echo $line\"; done";
    assert_eq!(run_script(&cluster, &format!("{read_loop} < list")).expect_success(), "a\nb\nc\n");
    assert_eq!(run_script(&cluster, &format!("cat list | {read_loop}")).expect_success(), "a\nb\nc\n");
}

#[test]
fn submit_exits_with_app_despite_open_input() {
    let cluster = Cluster::with_agents(1);
    assert_eq!(run_script(&cluster, "yes | firesteel submit head -n 2").expect_success(), "y\ny\n");
    let (reader, _open_writer) = std::io::pipe().unwrap();
    let mut submit = cluster.build_command("firesteel", &["submit", "echo", "done"]);
    assert_eq!(run_to_completion(submit.stdin(reader)).expect_success(), "done\n");
}

#[test]
fn lines_stream_across_master_restart() {
    let mut cluster = Cluster::with_separate_daemons(1);
    let mut submit = cluster.build_command("firesteel", &["submit", "cat"]);
    let mut submit = submit.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut input = submit.stdin.take().unwrap();
    let mut lines = BufReader::new(submit.stdout.take().unwrap()).lines().map(Result::unwrap);
    for line in ["first", "second"] {
        writeln!(input, "{line}").unwrap();
        assert_eq!(lines.next().as_deref(), Some(line));
    }
    cluster.kill_daemon(0);
    writeln!(input, "third").unwrap();
    drop(input);
    cluster.restart_master();
    assert_eq!(Vec::from_iter(lines), ["third"]);
    assert!(wait_for_child(&mut submit).success());
}

#[test]
fn each_attempt_gets_entire_input() {
    let cluster = Cluster::with_agents(1);
    let submit = "firesteel submit --retries 2 sh -c 'wc -l; exit 3'";
    for script in [format!("seq 400000 | {submit}"), format!("seq 400000 > f; {submit} < f")] {
        let output = run_script(&cluster, &script);
        assert_eq!((output.code, output.stdout), (Some(3), "400000\n".repeat(3)), "{}", output.stderr);
    }
}

#[test]
fn failure_to_buffer_input_for_retry_is_an_error() {
    let cluster = Cluster::with_agents(1);
    let output = run_script(&cluster, "seq 400000 | TMPDIR=/absent firesteel submit --retries 1 sh -c 'wc -l; exit 3'");
    assert_eq!((output.code, &*output.stdout), (Some(1), "400000\n"));
    assert_contains_all(&output.stderr, &["cannot forward stdin", "started again", "temporary file"]);
    assert_eq!(cluster.list_json("apps")[0]["state"], "killed");
}

#[test]
fn unforwardable_input_and_environment_are_reported() {
    let cluster = Cluster::with_agents(1);
    cluster.write_file("list", "a\n");
    assert_contains_all(
        &run_script(&cluster, "firesteel submit --detach cat < list").stderr,
        &["stdin is not forwarded"],
    );
    assert_eq!(cluster.run_cli(&["submit", "--detach", "cat"]).stderr, "");
    assert_contains_all(&run_script(&cluster, "firesteel submit cat < .").expect_error_line(), &["stdin", "directory"]);

    let latin1 = OsStr::from_bytes(b"caf\xe9");
    let output = run_to_completion(cluster.build_command("firesteel", &["submit", "true"]).env("DRINK", latin1));
    assert_contains_all(&output.stderr, &["DRINK", "not UTF-8"]);
    let output = run_to_completion(cluster.build_command("firesteel", &["submit", "echo"]).arg(latin1));
    assert_contains_all(&output.expect_error_line(), &["caf\\xE9", "not UTF-8"]);
    let directory = cluster.get_path("").join(latin1);
    fs::create_dir(&directory).unwrap();
    let output = run_to_completion(cluster.build_command("firesteel", &["submit", "true"]).current_dir(&directory));
    assert_contains_all(&output.expect_error_line(), &["caf", "not UTF-8"]);

    let mut driver = cluster.build_command(TEST_APP, &["count"]);
    driver.arg(latin1).env("DRINK", latin1).env("FIRESTEEL_MASTER", cluster.read_address()).current_dir(&directory);
    assert_contains_all(&run_to_completion(&mut driver).stderr, &["DRINK", "argument 2", "working directory"]);
}

#[test]
fn outputs_use_umask_of_submitter_or_driver() {
    let cluster = Cluster::with_agents(1);
    cluster.write_file("input", "b\na\n");
    let direct_launcher = format!("FIRESTEEL_MASTER={}", cluster.read_address());
    for (name, launcher, umask) in [
        ("private", "firesteel submit", 0o077),
        ("shared", "firesteel submit", 0o002),
        ("by-hand", &direct_launcher, 0o027),
    ] {
        run_script(&cluster, &format!("umask {umask:03o}; {launcher} firesteel example sort input {name}"))
            .expect_success();
        let directory = cluster.get_path(name);
        assert_eq!(directory.metadata().unwrap().permissions().mode() & 0o777, 0o777 & !umask, "{name}");
        let files = Vec::from_iter(fs::read_dir(directory).unwrap().map(Result::unwrap));
        assert!(files.len() >= 2);
        for file in files {
            assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o666 & !umask, "{:?}", file.path());
        }
    }
}

#[test]
fn http_submissions_accept_stdin_and_umask() {
    let cluster = Cluster::with_agents(1);
    let script = "umask; cat";
    let body = json!({"command": ["sh", "-c", script], "stdin": "text\n", "umask": "027"});
    assert_eq!(submit_with_curl(&cluster, &["-d", &body.to_string()]), "0027\ntext\n");
    cluster.write_file("data", "from a file\n");
    let form =
        ["-F", "program=sh", "-F", "arg=-c", "--form-string", "arg=umask; cat", "-F", "stdin=@data", "-F", "umask=077"];
    assert_eq!(submit_with_curl(&cluster, &form), "0077\nfrom a file\n");
    let hash = firesteel_protocol::ProgramHash::from_file(&cluster.get_path("data")).unwrap();
    let body = json!({"command": ["cat"], "stdin_upload": hash});
    assert_eq!(submit_with_curl(&cluster, &["-d", &body.to_string()]), "from a file\n");

    for (fields, expected) in [(r#""umask": "999""#, "octal"), (r#""stdin": "", "stream_stdin": true"#, "only one")] {
        let body = format!(r#"{{"command": ["cat"], {fields}}}"#);
        assert_contains_all(&cluster.run_curl(&cluster.get_token(), "/api/apps", &["-d", &body]).1, &[expected]);
    }
}

#[test]
fn http_stdin_stream_requires_owner_and_contiguous_offsets() {
    let cluster = Cluster::with_agents(1);
    let token = cluster.get_token();
    let (_, body) = cluster.run_curl(&token, "/api/apps", &["-d", r#"{"command": ["cat"], "stream_stdin": true}"#]);
    let id = parse_json_lines(&body)[0]["id"].as_str().unwrap().to_string();
    let put_chunk = |token: &str, query: &str, text: &str| {
        cluster.run_curl(token, &format!("/api/apps/{id}/stdin?{query}"), &["-X", "PUT", "--data-binary", text])
    };
    assert_eq!(put_chunk(&cluster.add_tenant(&["guest"]), "offset=0", "injected").0, 403);
    // A repeated chunk is written once.
    for _ in 0..2 {
        assert_eq!(put_chunk(&token, "offset=0", "one "), (200, r#"{"attempt":1,"offset":4}"#.into()));
    }
    assert_eq!(put_chunk(&token, "offset=9&end=true", "gap").0, 409);
    assert_eq!(put_chunk(&token, "offset=4&end=true", "two").0, 200);
    assert_eq!(cluster.run_cli(&["logs", "-f", &id]).expect_success(), "one two");
    assert_eq!(put_chunk(&token, "offset=7", "late").0, 410);
}
