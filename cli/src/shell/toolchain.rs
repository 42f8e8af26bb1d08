//! The user's Rust compiler and Cargo.

use anyhow::{Context, bail, ensure};
use cargo_metadata::{Artifact, Message, semver::Version};
use indicatif::{ProgressBar, ProgressStyle};
use std::collections::BTreeSet;
use std::io::{self, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{fs, time::Duration};

const MIN_RUST_VERSION: &str = env!("CARGO_PKG_RUST_VERSION");

pub struct Toolchain {
    /// The full output of `rustc -vV`. Libraries are compatible only if they were built with the same identity.
    pub identity: String,
    pub release: Version,
    /// The path inside the sysroot, so that a change of rustup's default toolchain does not affect a running shell.
    rustc: PathBuf,
    library_directory: PathBuf,
}

impl Toolchain {
    pub fn find() -> anyhow::Result<Self> {
        let describe_error = |step| {
            format!(
                "the shell compiles what you type, and needs Rust {MIN_RUST_VERSION} or later (see https://rustup.rs); {step} failed"
            )
        };
        let run_program = |program, arguments: &[&str]| {
            // Run in a directory without a toolchain file, so that one build of the shell serves all projects.
            capture_stdout(Command::new(program).args(arguments).current_dir("/"))
                .with_context(|| describe_error(program))
        };
        let identity = run_program("rustc", &["-vV"])?;
        let release = identity.lines().find_map(|line| line.strip_prefix("release: ")?.parse::<Version>().ok());
        let release = release.with_context(|| describe_error("reading the version of rustc"))?;
        ensure!(
            Version::new(release.major, release.minor, 0) >= format!("{MIN_RUST_VERSION}.0").parse()?,
            "the shell needs Rust {MIN_RUST_VERSION} or later, and rustc is {release}; run `rustup update`, or set RUSTUP_TOOLCHAIN"
        );
        let directories = run_program("rustc", &["--print=sysroot", "--print=target-libdir"])?;
        let (sysroot, library_directory) =
            directories.trim_end().split_once('\n').with_context(|| describe_error("rustc --print"))?;
        Ok(Self {
            identity,
            release,
            rustc: Path::new(sysroot).join("bin/rustc"),
            library_directory: library_directory.into(),
        })
    }

    pub fn find_shared_std(&self) -> anyhow::Result<PathBuf> {
        let is_std = |name: &str| name.starts_with("libstd-") && name.ends_with(".so");
        let std_library =
            fs::read_dir(&self.library_directory)?.flatten().find(|file| is_std(&file.file_name().to_string_lossy()));
        let describe_error =
            || format!("{} has no shared std; install Rust with rustup", self.library_directory.display());
        Ok(std_library.with_context(describe_error)?.path())
    }

    pub fn create_rustc_command(&self) -> Command {
        let mut rustc = Command::new(&self.rustc);
        rustc.stdin(Stdio::null());
        rustc
    }

    fn create_cargo_command(&self, package: &Path, arguments: &[&str]) -> Command {
        let mut cargo = Command::new("cargo");
        cargo.args(arguments).arg("--quiet").current_dir(package).stdin(Stdio::null());
        // With different flags, a crate that is added later would not share its dependencies with the host crate.
        cargo.env("RUSTC", &self.rustc).env("CARGO_ENCODED_RUSTFLAGS", "");
        cargo
    }

    /// Runs `cargo add` with `arguments` in `package`.
    pub fn add_dependency(&self, package: &Path, arguments: &[String]) -> anyhow::Result<()> {
        capture_stdout(self.create_cargo_command(package, &["add"]).args(arguments)).map(drop)
    }

    pub fn read_metadata(&self, package: &Path) -> anyhow::Result<cargo_metadata::Metadata> {
        let host = self
            .identity
            .lines()
            .find_map(|line| line.strip_prefix("host: "))
            .context("`rustc -vV` printed no host triple")?;
        let arguments = ["metadata", "--format-version=1", "--filter-platform", host];
        Ok(serde_json::from_str(&capture_stdout(&mut self.create_cargo_command(package, &arguments))?)?)
    }

    /// Builds `library`, which is `package` or one of its dependencies, and shows a progress bar. Returns the artifacts
    /// of `library` and of its dependencies.
    pub fn build_library(
        &self,
        package: &Path,
        library: &str,
        target_directory: &Path,
    ) -> anyhow::Result<Vec<Artifact>> {
        let style = ProgressStyle::with_template("{bar:32} {pos}/{len} crates, {elapsed}")?;
        let bar = ProgressBar::no_length().with_style(style).with_finish(indicatif::ProgressFinish::AndClear);
        bar.enable_steady_tick(Duration::from_millis(250));
        let tree_arguments = ["tree", "--edges=normal,build", "--prefix=none", "--package", library];
        let crates = capture_stdout(&mut self.create_cargo_command(package, &tree_arguments))?.replace(" (*)", "");
        bar.set_length(BTreeSet::from_iter(crates.lines()).len() as u64);

        let stderr_file = tempfile::NamedTempFile::new()?;
        let build_arguments = ["build", "--release", "--message-format=json-render-diagnostics", "--package", library];
        let mut cargo = self.create_cargo_command(package, &build_arguments);
        let mut cargo = cargo
            .arg("--target-dir")
            .arg(target_directory)
            .stdout(Stdio::piped())
            .stderr(stderr_file.reopen()?)
            .spawn()?;
        let mut artifacts = Vec::new();
        for message in Message::parse_stream(BufReader::new(cargo.stdout.take().expect("stdout should be piped"))) {
            if let Message::CompilerArtifact(artifact) = message?
                && !artifact.target.is_custom_build()
            {
                artifacts.push(artifact);
                bar.set_position(
                    BTreeSet::from_iter(artifacts.iter().map(|artifact| &artifact.package_id)).len() as u64
                );
            }
        }
        ensure!(cargo.wait()?.success(), "cargo failed:\n{}", io::read_to_string(stderr_file)?.trim_end());
        Ok(artifacts)
    }
}

fn capture_stdout(command: &mut Command) -> anyhow::Result<String> {
    let output = command.output().with_context(|| format!("cannot run {}", command.get_program().display()))?;
    if !output.status.success() {
        bail!("{}", String::from_utf8_lossy(&output.stderr).trim().trim_start_matches("error: "));
    }
    Ok(String::from_utf8(output.stdout)?)
}
