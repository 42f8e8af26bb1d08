//! Embeds the library's sources in the binary, for `new` and `shell`, and records the commit that it is built from.
//!
//! `library/` has symbolic links to those sources, so that `cargo package` copies them. Its manifests have other names,
//! because Cargo omits any directory that contains a `Cargo.toml`.

use std::path::{Path, PathBuf};
use std::{env, fs, io, process::Command};

const CRATES: [&str; 6] = ["executor", "framework", "protocol", "scheduler", "shell", "storage"];

fn main() -> io::Result<()> {
    println!("cargo::rustc-env=FIRESTEEL_COMMIT={:.10}", find_commit_hash().as_deref().unwrap_or("no commit"));
    println!("cargo::rerun-if-changed=library");

    // Each item is a file's path relative to `library/`, and its path relative to the repository root.
    let mut pending_paths = Vec::<(PathBuf, PathBuf)>::new();
    for extension in ["toml", "lock"] {
        pending_paths.push((format!("workspace.{extension}").into(), format!("Cargo.{extension}").into()));
    }
    pending_paths.extend(["LICENSE-APACHE", "LICENSE-MIT"].map(|name| (name.into(), name.into())));
    for name in CRATES {
        pending_paths.push((name.into(), format!("{name}/src").into()));
        pending_paths.push((format!("{name}.toml").into(), format!("{name}/Cargo.toml").into()));
    }
    let mut files = Vec::new();
    while let Some((library_path, repository_path)) = pending_paths.pop() {
        let absolute_path = std::path::absolute(Path::new("library").join(&library_path))?;
        if absolute_path.is_dir() {
            for name in fs::read_dir(absolute_path)?.map(|entry| entry.map(|entry| entry.file_name())) {
                let name = name?;
                pending_paths.push((library_path.join(&name), repository_path.join(name)));
            }
        } else if library_path.iter().count() == 1
            || library_path.extension().is_some_and(|file_extension| file_extension == "rs")
        {
            files.push(format!("({repository_path:?}, include_str!({absolute_path:?})),"));
        }
    }
    files.sort();
    let output_directory = PathBuf::from(env::var_os("OUT_DIR").expect("Cargo should set OUT_DIR"));
    fs::write(output_directory.join("sources.rs"), format!("&[{}]", files.join("\n")))
}

fn find_commit_hash() -> Option<String> {
    if let Ok(vcs_info) = fs::read_to_string(".cargo_vcs_info.json") {
        return vcs_info.split('"').skip_while(|word| *word != "sha1").nth(2).map(String::from);
    }
    let run_git = |arguments: &[&str]| {
        let output = Command::new("git").args(arguments).output().ok().filter(|output| output.status.success())?;
        Some(String::from_utf8(output.stdout).ok()?.trim().to_string())
    };
    // A copy of the sources may be inside an unrelated repository, which does not track this file.
    run_git(&["ls-files", "--error-unmatch", "build.rs"])?;
    if let Some(reflog_path) =
        run_git(&["rev-parse", "--git-path", "logs/HEAD"]).filter(|reflog_path| Path::new(reflog_path).exists())
    {
        println!("cargo::rerun-if-changed={reflog_path}");
    }
    run_git(&["rev-parse", "HEAD"])
}
