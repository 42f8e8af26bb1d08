//! The `new` command, which creates a Cargo package that can be built and submitted without changes.

use crate::sources;
use anyhow::{Context, ensure};
use std::fs;
use std::io::{self, Write};
use std::path::Path;

const PROGRAM_TEMPLATE: &str = include_str!("new_app/main.rs");
const MANIFEST_TEMPLATE: &str = include_str!("new_app/manifest.toml");
/// The directory for the copy of the library. The manifest excludes it from the app's workspace.
const LIBRARY_DIRECTORY: &str = "firesteel";
/// Cargo rejects these as binary names, except the last two, which are the app's dependencies.
const RESERVED_NAMES: [&str; 7] = ["build", "deps", "examples", "incremental", "test", "firesteel", "serde"];

pub fn create_app(directory: &Path, library: Option<String>) -> anyhow::Result<()> {
    let name = directory.file_name().unwrap_or_default().to_string_lossy();
    let has_valid_characters =
        name.chars().all(|character| character.is_ascii_alphanumeric() || "-_".contains(character));
    ensure!(
        has_valid_characters && name.starts_with(|first: char| first.is_ascii_alphabetic()),
        "{name:?} cannot name an app; use letters, digits, - and _, and start with a letter"
    );
    ensure!(
        !RESERVED_NAMES.contains(&&*name),
        "the name {name:?} is reserved by Cargo or a dependency; choose another"
    );
    let (dependency_kind, dependency_location) = match &library {
        None => ("path", format!("{LIBRARY_DIRECTORY}/framework")),
        Some(url) if url.contains("://") => ("git", url.clone()),
        Some(path) => {
            let library_path = fs::canonicalize(path).ok().filter(|library| library.join("src/lib.rs").is_file());
            let describe_error = || {
                format!("the library is not at {path}; set --library to a checkout's `framework` directory, or a URL")
            };
            ("path", library_path.with_context(describe_error)?.to_string_lossy().into())
        }
    };

    fs::create_dir(directory).with_context(|| format!("cannot create the directory {}", directory.display()))?;
    let source = format!("{dependency_kind} = {}", toml::Value::from(dependency_location));
    fs::write(
        directory.join("Cargo.toml"),
        MANIFEST_TEMPLATE.replace("my-app", &name).replace("path = \"LIBRARY\"", &source),
    )?;
    sources::write_file(&directory.join("src/main.rs"), &PROGRAM_TEMPLATE.replace("my-app", &name))?;
    fs::write(directory.join(".gitignore"), "/target\n")?;
    fs::write(directory.join("Cargo.lock"), sources::get_lockfile())?;
    if library.is_none() {
        sources::unpack_sources(&directory.join(LIBRARY_DIRECTORY))?;
    }
    let next_commands = format!(
        "cd {}\n  cargo build --release\n  firesteel submit target/release/{name} src/main.rs",
        shlex::try_quote(&directory.to_string_lossy())?
    );
    Ok(writeln!(io::stdout(), "Wrote an app that counts words. To run it:\n\n  {next_commands}")?)
}
