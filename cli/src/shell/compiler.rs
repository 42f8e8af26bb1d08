//! Runs rustc on entries, and Cargo on the crates that `:dep` adds.

use super::build_cache::{BuildCache, Crates, HOST_CRATE};
use super::source::{CURRENT_ENTRY_NOTE, EntrySource, ROOT_FILE, parse_slot_types};
use anyhow::{Context, bail, ensure};
use cargo_metadata::diagnostic::{Diagnostic, DiagnosticLevel};
use firesteel_shell::Slot;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::{fs, process::Command};
use tempfile::TempDir;

/// The rustc error code for a crate that was built by a different compiler version.
const INCOMPATIBLE_RUSTC_ERROR_CODE: &str = "E0514";

pub struct Compiler {
    build_cache: BuildCache,
    work_directory: TempDir,
}

pub struct CompiledEntry {
    pub library: PathBuf,
    pub types: BTreeMap<Slot, String>,
}

impl Compiler {
    pub fn new(build_cache: BuildCache) -> anyhow::Result<Self> {
        let directory =
            TempDir::with_prefix("firesteel-shell-").context("cannot create a temporary directory; set TMPDIR")?;
        Ok(Self { build_cache, work_directory: directory })
    }

    /// Compiles `source`, and returns its library or its compile errors. `earlier_items` has the number and the items
    /// of each earlier entry.
    pub fn compile(
        &self,
        source: &EntrySource,
        earlier_items: &[(u64, String)],
    ) -> anyhow::Result<Result<CompiledEntry, Vec<Diagnostic>>> {
        let directory = self.work_directory.path();
        source.write_crate(directory, &self.build_cache.crates.format_extern_declarations(), earlier_items)?;
        let mut rustc = self.create_rustc_command(&self.build_cache.crates, "cdylib", "entry");
        // Compile incrementally: most of the generated code is generic Firesteel code, instantiated for the same record
        // types as in the previous entry.
        rustc.args([ROOT_FILE, "--emit=link,mir", "-Cincremental=incremental", "-Ccodegen-units=256"]);
        let errors = run_rustc(rustc.arg("--force-warn=deprecated"))?;
        if !errors.is_empty() {
            return Ok(Err(errors));
        }
        let types = parse_slot_types(&fs::read_to_string(directory.join("entry.mir"))?);
        Ok(Ok(CompiledEntry { library: directory.join("libentry.so"), types }))
    }

    /// Runs `cargo add` with `arguments`, and builds the added crates as one shared library, so that all entries use
    /// one copy of them. They become available to entries only if `load` succeeds. Returns their names.
    pub fn add_crates(
        &mut self,
        arguments: &[String],
        load: impl FnOnce(PathBuf) -> anyhow::Result<()>,
    ) -> anyhow::Result<Vec<String>> {
        let (package, toolchain) = (self.work_directory.path().join("package"), &self.build_cache.toolchain);
        self.build_cache.write_package(&package)?;
        toolchain.add_dependency(&package, arguments)?;
        let dependency_graph =
            toolchain.read_metadata(&package)?.resolve.context("`cargo metadata` reported no dependency graph")?;
        let root = dependency_graph.root.as_ref().context("`cargo metadata` reported no root package")?;

        let (mut crates, mut names) = (self.build_cache.crates.clone(), Vec::new());
        for dependency in dependency_graph[root].deps.iter().filter(|dependency| dependency.name != HOST_CRATE) {
            let name = &dependency.name;
            ensure!(
                !crates.files.contains_key(name),
                "{name} is already available; for another version, add --rename NAME"
            );
            let artifacts =
                toolchain.build_library(&package, &dependency.pkg.repr, &self.build_cache.get_target_directory())?;
            let artifact = artifacts.iter().rfind(|artifact| artifact.package_id == dependency.pkg);
            let artifact = artifact.with_context(|| format!("the crate {name} has no library target"))?;
            crates.files.insert(name.clone(), artifact.filenames[0].clone().into());
            crates.add_search_directories(&artifacts);
            names.push(name.clone());
        }

        let name = format!("firesteel_crates_{}", crates.shared_libraries.len());
        let extern_declarations = String::from_iter(names.iter().map(|name| format!("extern crate {name};\n")));
        fs::write(
            self.work_directory.path().join("crates.rs"),
            crates.format_extern_declarations() + &extern_declarations,
        )?;
        let mut rustc = self.create_rustc_command(&crates, "dylib", &name);
        rustc.arg("crates.rs");
        if let Some(error) = run_rustc(&mut rustc)?.into_iter().next() {
            bail!("{}", error.rendered.unwrap_or(error.message));
        }
        let library = self.work_directory.path().join(format!("lib{name}.so"));
        load(library.clone())?;
        crates.files.insert(name.clone(), library);
        crates.shared_libraries.push(name);
        self.build_cache.crates = crates;
        Ok(names)
    }

    fn create_rustc_command(&self, crates: &Crates, crate_type: &str, crate_name: &str) -> Command {
        let mut rustc = self.build_cache.toolchain.create_rustc_command();
        rustc.current_dir(&self.work_directory).args([
            "--crate-type",
            crate_type,
            "--crate-name",
            crate_name,
            "--edition=2024",
        ]);
        rustc.args(["--error-format=json", "-Awarnings", "-Copt-level=3", "-Cprefer-dynamic", "-Cstrip=debuginfo"]);
        rustc.args(crates.files.iter().map(|(crate_name, file)| format!("--extern={crate_name}={}", file.display())));
        rustc.args(crates.search_directories.iter().map(|directory| format!("-Ldependency={}", directory.display())));
        rustc
    }
}

fn run_rustc(rustc: &mut Command) -> anyhow::Result<Vec<Diagnostic>> {
    let toolchain_error = "the Rust toolchain has changed since this shell started; restart the shell";
    let output = rustc.output().context(toolchain_error)?;
    let stderr_text = String::from_utf8_lossy(&output.stderr);
    let diagnostics = stderr_text.lines().filter_map(|line| serde_json::from_str::<Diagnostic>(line).ok());
    let is_error = |diagnostic: &Diagnostic| {
        diagnostic.level == DiagnosticLevel::Error && !diagnostic.message.starts_with("aborting due to")
    };
    let errors = Vec::from_iter(diagnostics.map(reject_use_by_earlier_entry).filter(is_error));
    ensure!(
        errors.iter().filter_map(|error| error.code.as_ref()).all(|code| code.code != INCOMPATIBLE_RUSTC_ERROR_CODE),
        toolchain_error
    );
    ensure!(output.status.success() || !errors.is_empty(), "rustc exited with {}\n{stderr_text}", output.status);
    Ok(errors)
}

/// Turns the deprecation warning with `CURRENT_ENTRY_NOTE` into an error. Earlier items are recompiled with each entry.
/// If they resolved a name to a member that the current entry adds, the layout of their types could change while values
/// of those types are stored.
fn reject_use_by_earlier_entry(mut diagnostic: Diagnostic) -> Diagnostic {
    if diagnostic.message.ends_with(CURRENT_ENTRY_NOTE) {
        let member = diagnostic.message.rsplit(['`', ':']).nth(2).unwrap_or_default();
        diagnostic.message = format!(
            "the public member `{member}` would replace one that an earlier entry uses; rename it, or remove `pub`"
        );
        diagnostic.level = DiagnosticLevel::Error;
        diagnostic.code = None;
        diagnostic.children.clear();
    }
    diagnostic
}
