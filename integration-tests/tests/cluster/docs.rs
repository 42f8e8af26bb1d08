//! The commands in the README and under `docs/`.

use crate::harness::*;
use std::path::{Path, PathBuf};
use std::{env, fs};

/// A shell function that replaces `cargo` in the docs' commands. It builds an app without optimization in the tests'
/// target directory, to reuse the compiled dependencies.
const CARGO_SHIM: &str = r#"cargo() {
  case "$1" in
    run) shift 3; firesteel "$@" ;;
    test | install) ;;
    build)
      HOME=$REAL_HOME "$REAL_CARGO" build --offline --quiet --target-dir "$BUILDS" --config 'profile.dev.package."*".debug=false'
      mkdir -p target/release && mv "$BUILDS/debug/${PWD##*/}" target/release ;;
    *) return 1 ;;
  esac
}
"#;

fn get_repository_root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("")
}

fn read_pages() -> impl Iterator<Item = (PathBuf, String)> {
    let paths = fs::read_dir(get_repository_root().join("docs")).unwrap().map(|entry| entry.unwrap().path());
    let paths = paths
        .filter(|path| path.extension().is_some_and(|extension| extension == "md"))
        .chain([get_repository_root().join("README.md")]);
    paths.map(|path| (path.clone(), fs::read_to_string(path).unwrap()))
}

#[test]
#[ignore = "needs jq and Open MPI, and builds an app"]
fn shell_blocks_run_as_written() {
    let mut block_count = 0;
    for (path, page) in read_pages() {
        let blocks = Vec::from_iter(page.split("```sh\n").skip(1).map(|rest| rest.split_once("```").unwrap().0));
        if blocks.is_empty() {
            continue;
        }
        let mut cluster = Cluster::without_daemons();
        cluster.write_file("README.md", "flint and steel\n");
        cluster.write_file("notes.txt", "steel and flint\n");
        cluster.write_file(".curlrc", "fail-with-body\n");
        fs::create_dir_all(cluster.get_path("target/release")).unwrap();
        std::os::unix::fs::symlink(env!("CARGO_BIN_EXE_readme-app"), cluster.get_path("target/release/my-app"))
            .unwrap();
        if page.contains("./ranks") {
            // The MPI program exits once this file exists.
            cluster.write_file("stop", "");
            run_to_completion(
                cluster
                    .build_command("mpicc", &["-o", "ranks"])
                    .arg(get_repository_root().join("integration-tests/programs/ranks.c")),
            )
            .expect_success();
        }

        // The test starts the cluster on a free port. A page's own `firesteel up` would block the script, and its
        // default port could be in use by another test.
        let script = blocks.concat();
        let (up, lines): (Vec<_>, Vec<_>) = script.lines().partition(|line| line.starts_with("firesteel up"));
        let up = up.first().map_or("firesteel up --cpus 8 --mem 4g", |line| line.split('#').next().unwrap());
        cluster.start_daemon(&Vec::from_iter(up.split_whitespace().skip(1).chain(["--port", "0"])));
        let script = format!("{CARGO_SHIM}{}", lines.join("\n").replace("localhost:5050", &cluster.read_address()));
        let mut bash = cluster.build_command("timeout", &["600", "bash", "-ex", "-c", &script]);
        bash.env("CURL_HOME", cluster.get_path(""))
            .env("REAL_CARGO", env!("CARGO"))
            .env("BUILDS", Path::new(FIRESTEEL).ancestors().nth(2).unwrap());
        bash.env("REAL_HOME", env::home_dir().unwrap())
            .envs(env::vars().filter(|(name, _)| name.ends_with("_HOME") && name != "FIRESTEEL_HOME"));
        let output = bash.output().unwrap();
        assert!(output.status.success(), "{}: {}", path.display(), String::from_utf8_lossy(&output.stderr));
        block_count += blocks.len();
    }
    assert!(block_count >= 10, "expected at least 10 shell blocks in the docs, found {block_count}");
}

#[test]
fn inline_commands_and_options_exist() {
    let (cluster, mut command_count) = (Cluster::without_daemons(), 0);
    for (path, page) in read_pages() {
        let prose = String::from_iter(page.split("```").step_by(2));
        for command in prose.split('`').skip(1).step_by(2).filter_map(|code| code.strip_prefix("firesteel ")) {
            let words = Vec::from_iter(command.split([' ', '[', ']']));
            let depth = if ["tenant", "example"].contains(&words[0]) && words.get(1).is_some_and(|word| *word != "NAME")
            {
                2
            } else {
                1
            };
            let help = cluster.run_cli(&[&["help"], &words[..depth]].concat());
            let has_options =
                words.iter().filter(|word| word.starts_with('-')).all(|option| help.stdout.contains(option));
            assert!(help.code == Some(0) && has_options, "{}: firesteel {command}", path.display());
            command_count += 1;
        }
    }
    assert!(command_count >= 10, "expected at least 10 inline commands in the docs, found {command_count}");
}
