//! The build cache, which holds the shell's driver program and the libraries that entries link to. The first start
//! builds it, once for each combination of Firesteel and Rust versions.

use super::toolchain::Toolchain;
use crate::sources::{self, SOURCES, write_file};
use anyhow::Context;
use cargo_metadata::Artifact;
use firesteel_protocol::ProgramHasher;
use firesteel_shell::bundle;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

pub const HOST_CRATE: &str = "firesteel_host";
const SESSION_PACKAGE: &str = "firesteel_session";
/// The crates that are available to entries without `:dep`.
const DEFAULT_CRATES: [&str; 5] = [HOST_CRATE, "firesteel", "firesteel_shell", "serde", "serde_json"];

pub struct BuildCache {
    pub directory: PathBuf,
    pub toolchain: Toolchain,
    pub crates: Crates,
    /// A shared lock on this file prevents other versions of the shell from removing `directory`.
    _usage_lock: File,
}

/// The crates that entries may use, as they are passed to rustc.
#[derive(Serialize, Deserialize, Clone, Default)]
pub struct Crates {
    pub files: BTreeMap<String, PathBuf>,
    /// The directories that contain their transitive dependencies.
    pub search_directories: BTreeSet<PathBuf>,
    /// The names of the shared libraries that contain their code. Every later library links to these.
    pub shared_libraries: Vec<String>,
}

impl Crates {
    /// Adds the directory of every file in `artifacts`, because the layout of Cargo's target directory is not stable.
    pub fn add_search_directories(&mut self, artifacts: &[Artifact]) {
        let files = artifacts.iter().flat_map(|artifact| &artifact.filenames);
        self.search_directories.extend(files.filter_map(|file| file.parent()).map(PathBuf::from));
    }

    pub fn format_extern_declarations(&self) -> String {
        self.shared_libraries.iter().map(|name| format!("extern crate {name};\n")).collect()
    }
}

pub fn get_cache_root() -> PathBuf {
    let xdg_cache_home =
        std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|directory| directory.is_absolute());
    xdg_cache_home.unwrap_or_else(|| std::env::home_dir().unwrap_or_default().join(".cache")).join("firesteel/shell")
}

impl BuildCache {
    pub fn open() -> anyhow::Result<Self> {
        let (toolchain, mut hasher) = (Toolchain::find()?, ProgramHasher::default());
        let texts = SOURCES.iter().flat_map(|(path, text)| [*path, *text]);
        texts.chain([&*toolchain.identity]).try_for_each(|text| hasher.write_all(text.as_bytes()))?;
        let directory = get_cache_root().join(format!("rust-{}-{:.12}", toolchain.release, hasher.finish()));

        let describe_write_error =
            || format!("cannot write to {}; set XDG_CACHE_HOME to another directory", directory.display());
        let usage_lock = fs::create_dir_all(&directory).and_then(|()| File::create(directory.join("in-use")));
        let usage_lock = usage_lock.with_context(describe_write_error)?;
        usage_lock.lock_shared()?;
        let build_lock = File::create(directory.join("building"))?;
        if build_lock.try_lock().is_err() {
            crate::print_status(format_args!("waiting for another shell to finish building the shared libraries"));
            build_lock.lock()?;
        }

        let mut build_cache = Self { directory, toolchain, crates: Crates::default(), _usage_lock: usage_lock };
        let crates_path = build_cache.directory.join("crates.json");
        match fs::read(&crates_path).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok()) {
            Some(crates) => build_cache.crates = crates,
            None => {
                build_cache.build().context("cannot build the shell")?;
                fs::write(crates_path, serde_json::to_vec(&build_cache.crates)?)?;
            }
        }
        Ok(build_cache)
    }

    pub fn get_program_path(&self) -> PathBuf {
        self.directory.join("shell")
    }

    pub fn get_target_directory(&self) -> PathBuf {
        self.directory.join("target")
    }

    /// Writes a package into `directory` that depends on the host crate, with the dependency versions that Firesteel
    /// was tested with.
    pub fn write_package(&self, directory: &Path) -> io::Result<()> {
        let host = toml::Value::from(&*self.directory.join("host").to_string_lossy());
        let dependencies = format!("[dependencies]\n{HOST_CRATE} = {{ path = {host} }}\n[workspace]");
        write_crate(directory, SESSION_PACKAGE, &dependencies, "")?;
        fs::write(directory.join("Cargo.lock"), sources::get_lockfile())
    }

    fn build(&mut self) -> anyhow::Result<()> {
        let (release, directory) = (&self.toolchain.release, self.directory.display());
        crate::print_status(format_args!(
            "building the shell with Rust {release}, in {directory}; this takes a few minutes, once"
        ));
        remove_unused_caches()?;
        sources::unpack_sources(&self.directory.join("firesteel"))?;
        let manifest_suffix =
            "crate-type = [\"dylib\"]\n[dependencies]\nfiresteel-shell = { path = \"../firesteel/shell\" }";
        write_crate(&self.directory.join("host"), HOST_CRATE, manifest_suffix, bundle::HOST_SOURCE)?;
        // Cargo links a dylib to the shared std only when it is a dependency, so the host crate is built as one.
        let package = self.directory.join("package");
        self.write_package(&package)?;

        let artifacts = self.toolchain.build_library(&package, SESSION_PACKAGE, &self.get_target_directory())?;
        self.crates.add_search_directories(&artifacts);
        for name in DEFAULT_CRATES {
            let artifact = artifacts.iter().rfind(|artifact| artifact.target.name == name);
            self.crates.files.insert(name.into(), artifact.context(name)?.filenames[0].clone().into());
        }
        self.crates.shared_libraries.push(HOST_CRATE.into());
        Ok(bundle::write(&self.get_program_path(), &self.toolchain.find_shared_std()?, &self.crates.files[HOST_CRATE])?)
    }
}

fn write_crate(directory: &Path, name: &str, manifest_suffix: &str, source: &str) -> io::Result<()> {
    let package =
        format!("[package]\nname = \"{name}\"\nedition = \"2024\"\n[lib]\npath = \"lib.rs\"\n{manifest_suffix}\n");
    write_file(&directory.join("Cargo.toml"), &package).and_then(|()| write_file(&directory.join("lib.rs"), source))
}

/// Removes the caches that no running shell has locked. Each takes hundreds of megabytes, and every upgrade obsoletes
/// one.
fn remove_unused_caches() -> io::Result<()> {
    for cache_directory in fs::read_dir(get_cache_root())?.flatten().map(|entry| entry.path()) {
        if let Ok(usage_lock) = File::open(cache_directory.join("in-use"))
            && usage_lock.try_lock().is_ok()
        {
            fs::remove_dir_all(cache_directory)?;
        }
    }
    Ok(())
}
