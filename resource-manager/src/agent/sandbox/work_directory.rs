//! An agent's directories. Each app has one, which contains its scratch directory and a sandbox for each process.
//!
//! A process can write only inside its sandbox and its app's scratch directory. The agent opens no file in either, so
//! it never follows a symbolic link that a tenant has created there.

use crate::agent::isolation::{UnixUser, is_world_executable};
use crate::agent::limits::cgroups::AppCgroups;
use crate::agent_protocol::{ProcessId, Registration, TenantInfo};
use firesteel_protocol::{AppId, Size, StateDirectory};
use std::collections::VecDeque;
use std::fs::{self, DirBuilder, File, Permissions};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt, chown, symlink};
use std::path::{Path, PathBuf};
use std::{env, io};

pub struct WorkDirectory {
    /// A subdirectory of the state directory, which only the agent's user can enter.
    pub private_directory: PathBuf,
    /// The directory for apps that run as other users. It is created on first use, and removed when the agent exits.
    pub shared_directory: PathBuf,
    _lock_file: File,
}

pub fn create_directory(path: &Path, mode: u32) -> io::Result<()> {
    DirBuilder::new().mode(0o700).create(path)?;
    // The mode is set separately, so that the umask does not affect it.
    if mode == 0o700 { Ok(()) } else { fs::set_permissions(path, Permissions::from_mode(mode)) }
}

/// Returns the missing parent directories of `root/name`, outermost first.
pub fn list_missing_parents(root: &Path, name: &str) -> impl Iterator<Item = PathBuf> {
    name.match_indices('/').map(|(index, _)| root.join(&name[..index])).filter(|directory| !directory.exists())
}

/// Removes `directory` and its content on a background thread.
pub fn remove_in_background(directory: PathBuf) {
    tokio::task::spawn_blocking(|| fs::remove_dir_all(directory));
}

impl WorkDirectory {
    /// Creates this agent's work directory, and removes those of agents that have exited.
    pub fn create(state_directory: &StateDirectory, agent: &Registration, is_remote: bool) -> io::Result<Self> {
        // Hosts may share a state directory over NFS, where a directory lock is effective only on its own host.
        let parent_directory = state_directory.path().join("sandboxes").join(if is_remote {
            format!("on-{}", agent.hostname)
        } else {
            String::new()
        });
        let agent = &agent.id;
        DirBuilder::new().recursive(true).mode(0o700).create(&parent_directory)?;
        for other_entry in fs::read_dir(&parent_directory)?
            .flatten()
            .filter(|entry| entry.file_name().as_encoded_bytes().starts_with(b"agent-"))
        {
            if File::open(other_entry.path()).is_ok_and(|directory| directory.try_lock().is_ok()) {
                remove_in_background(other_entry.path());
            }
        }
        // The directory is locked before it gets the `agent-` prefix, so that no other agent removes it as unused.
        let (temporary_path, private_directory) =
            (parent_directory.join(format!("new-{agent}")), parent_directory.join(&agent.0));
        create_directory(&temporary_path, 0o700)?;
        let lock = File::open(&temporary_path)?;
        lock.lock()?;
        fs::rename(temporary_path, &private_directory)?;

        // `/var/tmp` is preferred, because blocks spill to this directory and `/tmp` may be a tmpfs.
        let temporary_directory = [PathBuf::from("/var/tmp")]
            .into_iter()
            .find(|directory| is_world_executable(directory))
            .unwrap_or_else(env::temp_dir);
        Ok(Self {
            private_directory,
            shared_directory: temporary_directory.join(format!("firesteel-{}", uuid::Uuid::new_v4().simple())),
            _lock_file: lock,
        })
    }

    /// Returns the shared directory. On first use, creates it with a copy of `firesteel` that other users can run.
    fn get_or_create_shared_directory(&self) -> io::Result<&Path> {
        if !self.private_directory.join("shared").is_symlink() {
            create_directory(&self.shared_directory, 0o711)?;
            symlink(&self.shared_directory, self.private_directory.join("shared"))?;
            create_directory(&self.shared_directory.join("bin"), 0o755)?;
            copy_program(
                Path::new(firesteel_protocol::ProgramHash::SELF_PATH),
                &self.shared_directory.join("bin/firesteel"),
            )?;
        }
        Ok(&self.shared_directory)
    }

    pub fn add_app(
        &self,
        id: &AppId,
        tenant: TenantInfo,
        user: Option<UnixUser>,
        memory_limit: Option<Size>,
        cgroups: AppCgroups,
    ) -> io::Result<AppDirectory> {
        let path =
            if user.is_some() { self.get_or_create_shared_directory()? } else { &self.private_directory }.join(&id.0);
        create_directory(&path, 0o700)?;
        if let Some(user) = &user {
            // Only the tenant may read the directory, and only the agent may add or replace entries.
            chown(&path, None, Some(user.tenant_gid))?;
            fs::set_permissions(&path, Permissions::from_mode(0o750))?;
        }
        let app = AppDirectory {
            path,
            tenant,
            user,
            memory_limit,
            cgroups,
            process_count: 0,
            has_ended: false,
            ended_processes: EndedProcesses::default(),
        };
        create_directory(&app.get_programs_directory(), 0o755)?;
        app.create_tenant_directory(&app.get_scratch_directory())?;
        Ok(app)
    }
}

pub fn copy_program(source: &Path, target: &Path) -> io::Result<()> {
    fs::copy(source, target)?;
    fs::set_permissions(target, Permissions::from_mode(0o555))
}

/// An app's ended processes that still have their sandboxes, oldest first.
#[derive(Default)]
pub struct EndedProcesses {
    pub tasks: VecDeque<ProcessId>,
    pub executors: VecDeque<ProcessId>,
}

/// The directory, cgroups and process count of one app on this agent.
pub struct AppDirectory {
    pub path: PathBuf,
    pub tenant: TenantInfo,
    pub user: Option<UnixUser>,
    pub memory_limit: Option<Size>,
    pub cgroups: AppCgroups,
    /// The number of the app's running processes.
    pub process_count: usize,
    pub has_ended: bool,
    pub ended_processes: EndedProcesses,
}

impl AppDirectory {
    /// Returns the app's `TMPDIR`.
    pub fn get_scratch_directory(&self) -> PathBuf {
        self.path.join("tmp")
    }

    /// Returns the directory for copies of programs whose original paths the tenant cannot access.
    pub fn get_programs_directory(&self) -> PathBuf {
        self.path.join("programs")
    }

    /// Returns the directory for the files of `submit --file`.
    pub fn get_files_directory(&self) -> PathBuf {
        self.path.join("files")
    }

    fn create_tenant_directory(&self, path: &Path) -> io::Result<()> {
        create_directory(path, 0o700)?;
        self.chown_to_tenant(path)
    }

    fn chown_to_tenant(&self, path: &Path) -> io::Result<()> {
        self.user.as_ref().map_or(Ok(()), |user| chown(path, Some(user.uid), Some(user.gid)))
    }

    /// Creates the sandbox of `process`. Its `stdout` and `stderr` link to `log_paths`, as Mesos executors expect, and
    /// it has a link to each of the app's files in `file_names`.
    pub fn create_sandbox(
        &self,
        process: ProcessId,
        log_paths: &[PathBuf; 2],
        file_names: &[&String],
    ) -> io::Result<PathBuf> {
        let sandbox = self.get_sandbox_path(process);
        create_directory(&sandbox, 0o700)?;
        for name in file_names {
            for directory in list_missing_parents(&sandbox, name) {
                self.create_tenant_directory(&directory)?;
            }
            symlink(self.get_files_directory().join(name), sandbox.join(name))?;
        }
        for (log, name) in log_paths.iter().zip(["stdout", "stderr"]) {
            if self.user.is_none() {
                symlink(log, sandbox.join(name))?;
                continue;
            }
            // Only the owner may read the log, because a named user's group may have other members.
            File::create(log)?.set_permissions(Permissions::from_mode(0o400))?;
            self.chown_to_tenant(log)?;
            // Another user cannot follow a symbolic link into the state directory, so this is a hard link. It is
            // omitted if the two paths are on different file systems.
            let _ = fs::hard_link(log, sandbox.join(name));
        }
        self.chown_to_tenant(&sandbox).map(|()| sandbox)
    }

    pub fn get_sandbox_path(&self, process: ProcessId) -> PathBuf {
        self.path.join(process.0.to_string())
    }

    /// Removes the app's cgroups and all its files except the sandboxes, once the app and its last process have ended.
    pub fn clean_up_if_finished(&mut self) {
        if self.has_ended && self.process_count == 0 {
            self.cgroups = AppCgroups::default();
            [self.get_scratch_directory(), self.get_programs_directory(), self.get_files_directory()]
                .into_iter()
                .for_each(remove_in_background);
        }
    }
}
