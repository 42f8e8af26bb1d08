//! The library's sources, which are embedded in the binary so that `new` and `shell` need no checkout.

use std::{fs, io, path::Path};

/// Each file's path relative to the repository root, and its contents.
pub const SOURCES: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/sources.rs"));

/// Returns the `Cargo.lock` with the dependency versions that Firesteel was tested with.
pub fn get_lockfile() -> &'static str {
    SOURCES.iter().find(|(path, _)| *path == "Cargo.lock").expect("build.rs should embed Cargo.lock").1
}

/// Writes the sources into `directory`, with the layout of a checkout.
pub fn unpack_sources(directory: &Path) -> anyhow::Result<()> {
    for (path, text) in SOURCES.iter().filter(|(path, _)| *path != "Cargo.lock") {
        write_file(&directory.join(path), &remove_test_targets(path, text)?)?;
    }
    Ok(())
}

/// Removes the test and bench targets if `path` is a manifest, because Cargo rejects a target whose file is missing.
fn remove_test_targets(path: &str, text: &str) -> anyhow::Result<String> {
    if !path.ends_with("/Cargo.toml") {
        return Ok(text.into());
    }
    let mut manifest: toml::Table = text.parse()?;
    manifest.retain(|key, _| !["bench", "test"].contains(&key));
    Ok(manifest.to_string())
}

pub fn write_file(path: &Path, text: &str) -> io::Result<()> {
    fs::create_dir_all(path.with_file_name("")).and_then(|()| fs::write(path, text))
}
