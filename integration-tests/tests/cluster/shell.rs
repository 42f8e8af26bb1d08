//! `firesteel shell` with scripts on stdin. Entries are compiled against a REPL driver that is built once, without
//! optimization.

use crate::harness::*;
use std::process::Command;
use std::sync::Once;
use std::{env, fs};

/// Returns a command whose environment can find the Rust toolchain. The first call builds the REPL driver.
pub fn build_toolchain_command(cluster: &Cluster, program: &str, args: &[&str]) -> Command {
    let command = |program, args| {
        let mut command = cluster.build_command(program, args);
        let toolchain_variables =
            env::vars().filter(|(name, _)| ["HOME", "CARGO_HOME"].contains(&&**name) || name.starts_with("RUSTUP_"));
        command.envs(toolchain_variables).env("XDG_CACHE_HOME", env!("CARGO_TARGET_TMPDIR"));
        command.env("CARGO_NET_OFFLINE", "true").env("CARGO_PROFILE_RELEASE_OPT_LEVEL", "0");
        command
    };
    static BUILD_ONCE: Once = Once::new();
    BUILD_ONCE.call_once(|| {
        // The timeout of `run_to_completion` is too short for a build.
        let output = command("firesteel", &["shell"]).env("FIRESTEEL_HOME", cluster.get_path("none")).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    });
    command(program, args)
}

pub fn run_shell_script(cluster: &Cluster, text: impl AsRef<[u8]>) -> Output {
    cluster.write_file("script.rs", text);
    run_to_completion(
        build_toolchain_command(cluster, "firesteel", &["shell"])
            .stdin(fs::File::open(cluster.get_path("script.rs")).unwrap()),
    )
}

#[test]
fn walkthrough_output_matches_docs() {
    let page = include_str!("../../../docs/shell.md");
    let (mut input, mut expected_output) = (String::new(), String::new());
    for line in page.split("```text\n").skip(1).flat_map(|rest| rest.split_once("```").unwrap().0.lines()) {
        match line.strip_prefix(">> ").or(line.strip_prefix(".. ")) {
            Some(entry) => input.extend([entry, "\n"]),
            None => expected_output.extend([line, "\n"]),
        }
    }
    let cluster = Cluster::with_agents(2);
    let setup_script = page.split_once("```bash\n").unwrap().1.split_once("```").unwrap().0;
    run_to_completion(&mut cluster.build_command("bash", &["-ec", &setup_script.replace("firesteel shell", "")]))
        .expect_success();
    assert_eq!(run_shell_script(&cluster, input).expect_success(), expected_output);
    let apps = cluster.list_json("apps");
    assert_eq!((&apps[0]["name"], &apps[0]["state"]), (&"shell".into(), &"succeeded".into()));
    cluster.wait_for_idle_agents();
}

#[test]
fn definitions_persist_and_redefined_type_is_distinct() {
    let entries = [
        ("\u{feff}use std::collections::BTreeMap;", ""),
        ("#[derive(Clone, Debug, Serialize, Deserialize)]\nstruct P { x: u8 }", ""),
        ("let (old, mut seen) = (sc.parallelize([P { x: 7 }]).cache(), BTreeMap::from([(1, 'a')]));", ""),
        ("impl P { fn twice(&self) -> u8 { self.x * 2 } }", ""),
        ("let twice = |p: &P| p.twice(); old.count()?", "1\n"),
        ("old\n  // A comment.\n  .map(twice)\n  .collect()?", "[14]\n"),
        ("#[derive(Debug)] struct P(String); let new = P(\"x\".into());", ""),
        (
            "seen.insert(2, 'b'); println!(\"{seen:?}\"); (old.first()?, &new)",
            "{1: 'a', 2: 'b'}\n(Some(P { x: 7 }), P(\"x\"))\n",
        ),
        ("old.map(twice).sum()?", "14\n"),
        ("let moved = new; old", "<Rdd<P>>\n"),
        (":type seen.into_values().collect::<Vec<_>>()", "Vec<char>\n"),
        (":vars", "moved: P\nold: Rdd<P>\nsc: &Context\nseen: BTreeMap<i32, char>\ntwice: a closure\n"),
        ("let mixed: Option<P> = old.first()?;", ""),
        ("println!(\"never\")", ""),
    ];
    let output = run_shell_script(
        &Cluster::without_daemons(),
        String::from_iter(entries.map(|(input, _)| format!("{input}\r\n\r\n"))),
    );
    assert_eq!(
        (output.code, output.stdout),
        (Some(1), String::from_iter(entries.map(|(_, expected_output)| expected_output)))
    );
    let expected =
        ["works locally", "1 | let mixed: Option<P> = old.first()?;", "entry2::P", "entry7::P", "at line 29"];
    assert_contains_all(&output.stderr, &expected);
}

#[test]
fn script_stops_at_first_error_with_location() {
    let cluster = Cluster::without_daemons();
    let cases: [(&[u8], &[&str]); 8] = [
        (b"let n = 1;\n  \"\xc3\xa9\".lenn() + n", &["entry 2:1:7", "1 |   \"é\".lenn() + n\n  |       ^^^^\n"]),
        (b"let n = 1; sc.range(0, 9, 1)\n.map(move |m| m + n).first()", &["capture!", "2 | .map(move |m| m + n)"]),
        (b"let s = String::new();\nlet part = s.trim();\npart", &["`part` was not kept: it borrows", "at line 3"]),
        (b"fn f() {\n1", &["not closed", "1 | fn f() {"]),
        (b"\"x\".parse::<u8>()?", &["error: invalid digit"]),
        (b"1;\n\xff", &["line 2", "UTF-8"]),
        (b":nope", &[":help"]),
        (b"std::process::abort()", &["driver ended", "SIGABRT"]),
    ];
    for (text, expected) in cases {
        let output = run_shell_script(&cluster, text);
        assert_eq!((output.code, &*output.stdout), (Some(1), ""), "{}", output.stderr);
        assert_contains_all(&output.stderr, expected);
        assert!(!output.stderr.contains("__"), "{}", output.stderr);
    }
}

#[test]
fn added_crate_loads_once_and_reaches_executors() {
    let cluster = Cluster::with_agents(1);
    fs::create_dir_all(cluster.get_path("tally/src")).unwrap();
    cluster
        .write_file("tally/Cargo.toml", "[package]\nname = 'my-tally'\nedition = '2024'\n[dependencies]\nserde = '1'");
    let source = "use std::sync::atomic::*;
        pub fn next(_: impl serde::Serialize) -> u8 { static N: AtomicU8 = AtomicU8::new(0); N.fetch_add(1, Ordering::SeqCst) }";
    cluster.write_file("tally/src/lib.rs", source);
    let input = ":dep --path tally
        #[derive(Serialize)] struct Own; my_tally::next(Own)
        (my_tally::next(Own), sc.parallelize([0]).map(|_| my_tally::next(Own)).collect()?)
        :dep --path nowhere";
    let output = run_shell_script(&cluster, input);
    assert_eq!((output.code, &*output.stdout), (Some(1), "0\n(1, [0])\n"), "{}", output.stderr);
    assert_contains_all(&output.stderr, &["added my_tally", "nowhere"]);
}

#[test]
fn toolchain_and_master_errors_are_reported() {
    let cluster = Cluster::without_daemons();
    let get_shell_error = |directory: &str| {
        run_to_completion(cluster.build_command(FIRESTEEL, &["shell"]).env("PATH", cluster.get_path(directory)))
            .expect_error_line()
    };
    assert_contains_all(&get_shell_error("empty"), &["needs Rust 1.100", "rustup"]);
    let setup_script = "mkdir old; printf '#!/bin/sh\\necho release: 1.80.1' > old/rustc; chmod +x old/rustc";
    run_to_completion(&mut cluster.build_command("sh", &["-c", setup_script])).expect_success();
    assert_contains_all(&get_shell_error("old"), &["rustc is 1.80.1", "rustup update"]);

    let address = format!("127.0.0.1:{}", reserve_port());
    assert_contains_all(
        &run_to_completion(cluster.build_command("firesteel", &["shell"]).env("FIRESTEEL_MASTER", &address))
            .expect_error_line(),
        &[&address],
    );
}

#[test]
fn later_entry_preserves_earlier_types_and_values() {
    let input = r#"trait Wide { const N: usize = 1; } struct M; impl Wide for M {}
        #[derive(Debug, Clone)] struct Row([u64; M::N], String); let row = Row([7], "x".into());
        impl M { pub const N: usize = 6; }
        let (name, score) = (row.1, 1); let number = |text: &str| text.parse().unwrap(); let _: u8 = number("1");
        fn score(n: usize) -> usize { n * 100 }
        score(M::N)
            - 3
        (row.0, "a number")
        let name = name.trim();"#;
    let output = run_shell_script(&Cluster::without_daemons(), input);
    assert_eq!((output.code, &*output.stdout), (Some(1), "597\n([7], \"a number\")\n"), "{}", output.stderr);
    assert_contains_all(&output.stderr, &["`name` would be lost", "to_owned"]);
}

#[test]
fn public_member_that_changes_earlier_type_is_rejected() {
    let definitions = "trait Wide { const N: usize = 1; } struct M; impl Wide for M {} struct Row([u64; M::N]);\n";
    for addition in [
        "mod wider { impl super::M { pub const N: usize = 6; } }",
        "macro_rules! add { ($name:ident) => { impl M { pub const $name: usize = 6; } } } add!(N);",
    ] {
        let output = run_shell_script(&Cluster::without_daemons(), format!("{definitions}{addition}\n1"));
        assert_eq!((output.code, &*output.stdout), (Some(1), ""), "{}", output.stderr);
        assert_contains_all(&output.stderr, &["the public member `N` would replace", "at line 2"]);
    }
}

#[test]
fn entries_run_for_tenant_of_unprivileged_agent() {
    let mut cluster = Cluster::unprivileged_without_daemons();
    cluster.start_daemon(&["up", "--port", "0", "--cpus", "1", "--mem", "1g"]);
    let mut client = Cluster::without_daemons();
    client.variables =
        vec![("FIRESTEEL_MASTER", cluster.read_address()), ("FIRESTEEL_TOKEN", cluster.add_tenant(&["a"]))];
    let entry = r#"sc.parallelize(["/usr", "/var/log"].map(String::from)).map(|path| std::fs::metadata(path).is_ok()).collect()?"#;
    assert_eq!(run_shell_script(&client, entry).expect_success(), "[true, false]\n");
}

#[test]
fn static_with_nested_atomic_is_rejected() {
    let constants =
        "static NAMES: &[&str] = &[\"a\"]; static ONE: std::sync::LazyLock<usize> = std::sync::LazyLock::new(|| 1);";
    let entries = [
        constants,
        "NAMES.len() + *ONE",
        "struct Counter(std::sync::atomic::AtomicU64);",
        "const fn create_counter() -> Counter { Counter(std::sync::atomic::AtomicU64::new(0)) }",
        "static COUNT: Counter = create_counter();",
    ];
    let output = run_shell_script(&Cluster::without_daemons(), entries.join("\n"));
    assert_eq!((output.code, &*output.stdout), (Some(1), "2\n"), "{}", output.stderr);
    assert_contains_all(&output.stderr, &["a static that changes"]);
}
