//! Determines which of the host's paths are visible to a tenant under a non-root agent.

use super::permissions::is_world_executable;
use crate::agent_protocol::TenantAccount;
use anyhow::{Context, bail, ensure};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::{env, fs};

/// The paths that every tenant can read. `/etc/resolv.conf` is often a symbolic link into `/run`.
const SYSTEM_PATHS: &[&str] =
    &["/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc", "/etc/resolv.conf", "/sys", "/nix/store"];
/// The directory with a tenant's link to `firesteel`. The executable's real directory may be outside the view.
pub const TENANT_BIN_DIRECTORY: &str = "/run/firesteel/bin";
/// The kernel's limit on the symbolic links in one path.
const MAX_SYMLINK_COUNT: usize = 40;

/// The content of a tenant's mount namespace, apart from `/dev` and `/proc`. No path in it has a symbolic link.
#[derive(Serialize, Deserialize, Default)]
pub struct FilesystemView {
    /// The paths that are mounted from the host, and whether each is mounted writable.
    pub(super) bind_mounts: BTreeMap<PathBuf, bool>,
    /// The symbolic links that lead to those paths, each with its target.
    pub(super) symlinks: BTreeMap<PathBuf, PathBuf>,
    /// Directories that appear empty even inside a bind mount.
    pub(super) hidden_directories: Vec<PathBuf>,
    /// The process's sandbox and its app's `TMPDIR`.
    pub(super) own_directories: Vec<PathBuf>,
    /// The bind mounts that the administrator has added.
    pub(super) opened_paths: Vec<PathBuf>,
}

struct ResolvedPath {
    canonical_path: PathBuf,
    /// The symbolic links that were followed, each with its target.
    symlinks: Vec<(PathBuf, PathBuf)>,
}

/// Resolves an absolute `path` as `realpath` does. Returns `None` if it does not exist.
fn resolve_path(path: &Path) -> Option<ResolvedPath> {
    let mut resolved = ResolvedPath { canonical_path: "/".into(), symlinks: Vec::new() };
    let mut remaining = path.is_absolute().then(|| path.to_owned())?;
    loop {
        let mut components = remaining.components();
        let Some(component) = components.next() else { return Some(resolved) };
        let mut rest = components.as_path().to_owned();
        match component {
            Component::CurDir => {}
            Component::ParentDir => _ = resolved.canonical_path.pop(),
            _ => resolved.canonical_path.push(component),
        }
        if resolved.canonical_path.symlink_metadata().ok()?.is_symlink() {
            let target = fs::read_link(&resolved.canonical_path).ok()?;
            rest = target.join(rest);
            resolved.symlinks.push((resolved.canonical_path.clone(), target));
            resolved.canonical_path.pop();
        }
        if resolved.symlinks.len() > MAX_SYMLINK_COUNT {
            return None;
        }
        remaining = rest;
    }
}

/// Fails if opening `path` to a tenant would expose other agents, or the processes and terminals of the agent's user.
pub fn check_opened_path(path: &Path) -> anyhow::Result<()> {
    let is_normalized = path.is_absolute() && path.components().all(|component| component != Component::ParentDir);
    ensure!(
        is_normalized && !path.as_os_str().as_encoded_bytes().contains(&0),
        "cannot open {path:?} to a tenant; give an absolute path without `..`"
    );
    ensure!(
        !path.starts_with("/proc") && !path.starts_with("/sys") && !path.starts_with("/dev/pts"),
        "cannot open {path:?} to a tenant, because it controls the processes of the agent's user"
    );
    // An agent in a Slurm or Nomad job has its state directory in the temporary directory.
    let temporary_directory = env::temp_dir().canonicalize().unwrap_or_default();
    for shared_directory in [Path::new("/tmp"), Path::new("/dev/shm"), Path::new("/run"), &temporary_directory] {
        ensure!(
            !shared_directory.starts_with(path),
            "cannot open {path:?} to a tenant, because other agents and programs keep files in {}; open a subdirectory",
            shared_directory.display()
        );
    }
    Ok(())
}

impl FilesystemView {
    /// Returns a view of the system paths, the agent's `executable` and the paths opened to `account`, in which
    /// `state_directories` are hidden. Paths that do not exist on this host are skipped.
    pub fn new(account: &TenantAccount, state_directories: &[PathBuf], executable: &Path) -> anyhow::Result<Self> {
        let mut view = Self::default();
        let default_home = env::home_dir().map(|home| home.join(".firesteel"));
        let hidden = state_directories.iter().cloned().chain(default_home).chain(["/etc/firesteel".into()]);
        view.hidden_directories.extend(hidden.filter_map(|directory| directory.canonicalize().ok()));
        for path in SYSTEM_PATHS {
            view.add_read_only(Path::new(path));
        }
        view.add_read_only(executable);
        view.symlinks.insert(Path::new(TENANT_BIN_DIRECTORY).join("firesteel"), executable.into());
        for path in &account.read_only {
            view.add_opened_path(path, false)?;
        }
        for path in &account.read_write {
            view.add_opened_path(path, true)?;
        }
        Ok(view)
    }

    fn add_opened_path(&mut self, path: &Path, is_writable: bool) -> anyhow::Result<()> {
        let Some(resolved) = resolve_path(path) else { return Ok(()) };
        let canonical_path = resolved.canonical_path.clone();
        for (link, _) in &resolved.symlinks {
            // A tenant that can write the link's directory could otherwise redirect it to any file of the agent's user.
            if link.symlink_metadata()?.uid() == rustix::process::geteuid().as_raw() {
                bail!(
                    "{} is opened to the tenant, but a tenant could have made the symbolic link {}; open its target instead",
                    path.display(),
                    link.display()
                );
            }
        }
        check_opened_path(&canonical_path)?;
        ensure!(
            !self.is_hidden(&canonical_path),
            "{} is opened to the tenant, but is inside a daemon's own directory; move it, and open the new path",
            path.display()
        );
        self.add_resolved_path(resolved, is_writable);
        self.opened_paths.push(canonical_path);
        Ok(())
    }

    fn add_resolved_path(&mut self, resolved: ResolvedPath, is_writable: bool) {
        self.symlinks.extend(resolved.symlinks);
        self.bind_mounts.insert(resolved.canonical_path, is_writable);
    }

    /// Adds a path that no tenant can redirect, unless it is missing or already visible.
    pub fn add_read_only(&mut self, path: &Path) {
        if let Some(resolved) = resolve_path(path).filter(|_| !self.contains(path)) {
            let is_mounted = self.is_mounted(&resolved.canonical_path);
            self.symlinks.extend(resolved.symlinks);
            self.bind_mounts.extend((!is_mounted).then_some((resolved.canonical_path, false)));
        }
    }

    /// Adds a writable directory that belongs to the app alone.
    pub fn add_own_directory(&mut self, directory: &Path) -> anyhow::Result<()> {
        let resolved = resolve_path(directory).with_context(|| format!("{} has been removed", directory.display()))?;
        self.own_directories.push(resolved.canonical_path.clone());
        self.add_resolved_path(resolved, true);
        Ok(())
    }

    /// Whether `path` names the same file in this view as on the host.
    pub fn contains(&self, path: &Path) -> bool {
        resolve_path(path).is_some_and(|resolved| {
            let is_link_visible = |(link, _): &(PathBuf, _)| self.symlinks.contains_key(link) || self.is_mounted(link);
            self.is_mounted(&resolved.canonical_path) && resolved.symlinks.iter().all(is_link_visible)
        })
    }

    /// Returns whether the tenant can run `program` at its current path. A program in a system directory may be masked
    /// unless every user can execute it.
    pub fn can_execute(&self, program: &Path) -> bool {
        let is_in_system_directory = |path: PathBuf| SYSTEM_PATHS.iter().any(|directory| path.starts_with(directory));
        self.contains(program)
            && (is_world_executable(program) || !program.canonicalize().is_ok_and(is_in_system_directory))
    }

    /// Returns the innermost bind mount that shows `canonical_path`, and whether it is writable.
    pub(super) fn find_mount<'a>(&self, canonical_path: &'a Path) -> Option<(&'a Path, bool)> {
        let is_shown = |path: &&Path| !self.hidden_directories.iter().any(|hidden| hidden == path);
        canonical_path.ancestors().take_while(is_shown).find_map(|path| Some((path, *self.bind_mounts.get(path)?)))
    }

    fn is_mounted(&self, canonical_path: &Path) -> bool {
        self.find_mount(canonical_path).is_some()
    }

    fn is_hidden(&self, canonical_path: &Path) -> bool {
        self.hidden_directories.iter().any(|hidden| canonical_path.starts_with(hidden))
    }
}
