//! Translates the master's `LaunchSpec` into the supervisor's `SpawnSpec`: program path, environment and isolation.

use super::downloads::copy_atomically;
use crate::agent::AgentState;
use crate::agent::isolation::{FilesystemView, TENANT_BIN_DIRECTORY, UnixUser, is_world_executable};
use crate::agent::sandbox::AppDirectory;
use crate::agent::supervisor::SpawnSpec;
use crate::agent_protocol::{LaunchSpec, ProcessKind};
use anyhow::{Context, bail};
use firesteel_protocol::api::LogStream;
use firesteel_protocol::enforcement::IsolationMode;
use firesteel_protocol::mesos::CommandInfo;
use firesteel_protocol::{FILES_VARIABLE, MEMORY_LIMIT_VARIABLE, ProgramHash, Size, WORKING_DIRECTORY_VARIABLE};
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::{env, fs, io};

impl AgentState {
    /// Increments the process count of the app of `launch`. For its first process, creates its directory and cgroups.
    pub fn add_app_process(&self, launch: &LaunchSpec) -> anyhow::Result<()> {
        let mut apps = self.apps.lock();
        if !apps.contains_key(&launch.app) {
            let LaunchSpec { app, tenant, memory_limit, .. } = launch;
            let isolation = self.registration.enforcement.isolation;
            let user = match (&tenant.account, isolation) {
                (None, _) | (_, IsolationMode::Namespaces) => None,
                (Some(_), IsolationMode::None) => bail!("this agent cannot isolate tenants"),
                (Some(account), _) => Some(UnixUser::from_account(account, isolation == IsolationMode::Users)?),
            };
            let supervisor = self.get_or_start_supervisor().context("cannot start the agent's supervisor process")?;
            if user.is_some() {
                supervisor.remove_directory_on_exit(self.work_directory.shared_directory.clone());
            }
            let cgroups = supervisor.cgroups.add_app(&tenant.name, tenant.weight, app, *memory_limit);
            let cgroups = cgroups.context("cannot create the app's cgroup")?;
            let log_directory_result =
                fs::DirBuilder::new().recursive(true).mode(0o700).create(self.logs.get_app_directory(app));
            log_directory_result.context("cannot create the app's log directory")?;
            let app_directory = self.work_directory.add_app(app, tenant.clone(), user, *memory_limit, cgroups);
            apps.insert(app.clone(), app_directory.context("cannot create the app's directory")?);
        }
        apps.get_mut(&launch.app).expect("the app was found or inserted above").process_count += 1;
        Ok(())
    }

    /// Creates the sandbox, and downloads the program and files if necessary. `variables` holds the environment
    /// variables of the executor API.
    pub async fn prepare_spawn(
        &self,
        launch: &LaunchSpec,
        variables: Vec<(String, String)>,
    ) -> anyhow::Result<SpawnSpec> {
        let command = &launch.command;
        let (program, mut arguments) = match command.shell.unwrap_or(true) {
            true => ("/bin/sh".into(), vec!["sh".into(), "-c".into(), command.value.clone()]),
            false => (self.find_program(command).await?, command.arguments.clone()),
        };
        if arguments.is_empty() {
            arguments.push(command.value.clone());
        }
        let files_directory = self.apps.lock().get(&launch.app).context("the app has ended")?.get_files_directory();
        let working_directory = self.stage_files(command, files_directory).await?;
        let spawn = self.create_spawn(launch, program, arguments, working_directory, variables)?;
        if let Some(hash) = command.program.as_ref().filter(|_| !spawn.program.exists()) {
            // The copy is made from the upload, never from a path that the tenant supplied.
            let upload_path = self.programs.find(hash).with_context(|| format!("upload {hash} has been removed"))?;
            let copy_path = spawn.program.clone();
            // The copy runs on another thread, so that a large program does not delay heartbeats.
            tokio::task::spawn_blocking(move || copy_atomically(&upload_path, &copy_path))
                .await?
                .context("cannot copy the program")?;
        }
        Ok(spawn)
    }

    /// Creates the process's sandbox and cgroup. If the tenant cannot run `program` at its current path, the result
    /// names a copy, which may not exist yet.
    fn create_spawn(
        &self,
        launch: &LaunchSpec,
        mut program: PathBuf,
        arguments: Vec<String>,
        mut working_directory: Option<String>,
        variables: Vec<(String, String)>,
    ) -> anyhow::Result<SpawnSpec> {
        let command = &launch.command;
        let apps = self.apps.lock();
        let app = apps.get(&launch.app).context("the app has ended")?;
        let account = launch.tenant.account.as_ref().filter(|_| app.user.is_none());
        let mut view = account
            .map(|account| FilesystemView::new(account, &self.hidden_directories, &self.executable))
            .transpose()?;
        let can_run_in_place = match &view {
            Some(view) => view.can_execute(&program),
            None => app.user.is_none() || is_world_executable(&program),
        };
        if let Some(hash) = command.program.as_ref().filter(|_| !can_run_in_place) {
            program = app.get_programs_directory().join(hash.to_string());
        }

        let log_paths = [LogStream::Stdout, LogStream::Stderr]
            .map(|stream| self.logs.get_log_path(&launch.app, launch.process, stream));
        let sandbox = app
            .create_sandbox(launch.process, &log_paths, &Vec::from_iter(command.files.keys()))
            .context("cannot create the process's sandbox")?;
        let mut notice = None;
        if let Some(view) = &mut view {
            view.add_read_only(&app.path);
            view.add_read_only(&self.logs.get_app_directory(&launch.app));
            view.add_own_directory(&sandbox)?;
            view.add_own_directory(&app.get_scratch_directory())?;
            let closed_directory = working_directory.take_if(|directory| !view.contains(Path::new(directory)));
            notice = closed_directory
                .filter(|directory| {
                    matches!(launch.process_info.kind, ProcessKind::Driver) && Path::new(directory).is_dir()
                })
                .map(|directory| {
                    let directory = firesteel_protocol::sanitize_text(&directory, 500);
                    let tenant = &app.tenant.name;
                    format!(
                        "{directory} is not opened to tenant {tenant}, so the app runs in its sandbox, {}",
                        sandbox.display()
                    )
                });
        }
        Ok(SpawnSpec {
            program,
            arguments,
            variables: self
                .build_environment(app, command, &sandbox, view.as_ref())
                .into_iter()
                .chain(variables)
                .collect(),
            working_directory,
            sandbox,
            umask: command.umask,
            cgroups: app.cgroups.add_process(launch.process).context("cannot create the process's cgroup")?,
            user: app.user.clone(),
            view,
            memory_limit: self.get_memory_limit(app),
            notice,
        })
    }

    fn get_memory_limit(&self, app: &AppDirectory) -> Size {
        app.memory_limit.unwrap_or(self.registration.resources.memory())
    }

    /// Returns the path of the program to run. If the submitted path holds the same content on this host, that path is
    /// preferred to the upload, so that the program finds the files in its own directory.
    async fn find_program(&self, command: &CommandInfo) -> anyhow::Result<PathBuf> {
        let submitted_path = PathBuf::from(&command.value);
        let Some(hash) = &command.program else { return Ok(submitted_path) };
        let upload_path = self.fetch_upload(hash, command).await?;
        let is_executable =
            submitted_path.is_absolute() && fs::metadata(&submitted_path).is_ok_and(|file| file.mode() & 0o111 != 0);
        Ok(
            if is_executable
                && self.file_hashes.get_hash(&submitted_path).await.is_ok_and(|actual_hash| actual_hash == *hash)
            {
                submitted_path
            } else {
                upload_path
            },
        )
    }

    /// Builds a process's environment from the variables inherited from the agent, those of `command`, and those that
    /// the agent sets. Each group overrides the previous one.
    fn build_environment(
        &self,
        app: &AppDirectory,
        command: &CommandInfo,
        sandbox: &Path,
        view: Option<&FilesystemView>,
    ) -> Vec<(String, String)> {
        let path_to_string = |path: &Path| path.to_string_lossy().into_owned();
        let inherited_variables =
            ["HOME", "USER", "LANG", "TZ", "PATH"].map(|name| Some((name.to_string(), env::var(name).ok()?)));
        let command_variables = command.environment.iter().flat_map(|environment| &environment.variables);
        let mut variables = BTreeMap::from_iter(
            inherited_variables
                .into_iter()
                .flatten()
                .chain(command_variables.map(|variable| (variable.name.clone(), variable.value.clone()))),
        );

        // The directory of `firesteel` is appended to `PATH`, so that the command is always found.
        let bin_directory = match app.user {
            Some(_) => self.work_directory.shared_directory.join("bin"),
            None if view.is_some() => TENANT_BIN_DIRECTORY.into(),
            None => self.executable.parent().unwrap_or(Path::new("/bin")).into(),
        };
        let path = format!(
            "{}:{}",
            variables.get("PATH").map_or("/usr/local/bin:/usr/bin:/bin", String::as_str),
            path_to_string(&bin_directory)
        );
        let mut agent_variables = vec![
            ("PATH", path),
            ("TMPDIR", path_to_string(&app.get_scratch_directory())),
            ("MESOS_SANDBOX", path_to_string(sandbox)),
            ("MESOS_DIRECTORY", path_to_string(sandbox)),
            ("MESOS_SLAVE_ID", self.registration.id.to_string()),
            ("MESOS_SLAVE_PID", format!("slave(1)@{}", self.registration.endpoint)),
            (MEMORY_LIMIT_VARIABLE, format!("{}B", self.get_memory_limit(app).0)),
        ];
        agent_variables.extend(self.network.to_variables());
        agent_variables.extend(
            command.working_directory.clone().map(|working_directory| (WORKING_DIRECTORY_VARIABLE, working_directory)),
        );
        agent_variables
            .extend((!command.files.is_empty()).then(|| (FILES_VARIABLE, path_to_string(&app.get_files_directory()))));
        if let Some(user) = &app.user {
            let (name, home) = user.login.clone().unwrap_or_else(|| (app.tenant.name.clone(), sandbox.into()));
            agent_variables.extend([("USER", name), ("HOME", path_to_string(&home))]);
        }
        if view.is_some_and(|view| !variables.get("HOME").is_some_and(|home| view.contains(Path::new(home)))) {
            agent_variables.push(("HOME", path_to_string(sandbox)));
        }
        variables.extend(agent_variables.into_iter().map(|(name, value)| (name.into(), value)));
        variables.into_iter().collect()
    }
}

/// Caches the hashes of local programs and files by path. An entry is valid until its file is modified.
#[derive(Default)]
pub struct FileHashCache(Mutex<BTreeMap<PathBuf, (String, ProgramHash)>>);

impl FileHashCache {
    const MAX_ENTRY_COUNT: usize = 1000;

    pub async fn get_hash(&self, path: &Path) -> io::Result<ProgramHash> {
        if !fs::metadata(path)?.is_file() {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        let file_identity = ProgramHash::get_file_identity(path)?;
        if let Some((_, hash)) = self.0.lock().get(path).filter(|(cached, _)| *cached == file_identity) {
            return Ok(hash.clone());
        }
        let owned_path = path.to_owned();
        let hash = tokio::task::spawn_blocking(move || ProgramHash::from_file(&owned_path)).await??;
        let mut cached = self.0.lock();
        if cached.len() == Self::MAX_ENTRY_COUNT {
            cached.clear();
        }
        cached.insert(path.into(), (file_identity, hash.clone()));
        Ok(hash)
    }
}
