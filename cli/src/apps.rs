//! The `submit`, `logs`, `wait` and `kill` commands.

use crate::output::{Console, print_logs, retry_while_unavailable};
use crate::signals::listen_for_signals;
use crate::stdin::StdinForwarder;
use anyhow::{Context, bail, ensure};
use firesteel_protocol::api::{App, AppState, LogStream, Submission};
use firesteel_protocol::config::parse_config_entry;
use firesteel_protocol::{AppId, Client, Cpus, ProgramHash, Size, StateDirectory, Umask};
use firesteel_protocol::{list_inherited_variables, list_non_utf8_variables};
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::{self, Write};
use std::path::{Component, Path, PathBuf};
use std::{process::ExitCode, time::Duration};
use tokio::signal::unix::SignalKind;

const SIGPIPE_EXIT_CODE: u8 = 141;
/// The polling interval of the progress bars. An app that finishes within one interval shows none.
const PROGRESS_INTERVAL: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub struct AppSelector {
    /// The app's id, or a unique prefix of it: app-3f9a1c07be, or 3f9
    #[arg(value_name = "APP", value_parser = parse_app_id)]
    id_prefix: AppId,
}

impl AppSelector {
    /// Connects to the master and looks up the app. Unlike later requests, this one is not retried during an outage.
    pub async fn find_app(&self, home: &StateDirectory) -> anyhow::Result<(Client, App)> {
        let master = home.create_client()?;
        let app = master.get_app(&self.id_prefix).await?;
        Ok((master, app))
    }
}

pub fn parse_app_id(text: &str) -> Result<AppId, &'static str> {
    let is_valid =
        !text.is_empty() && text.chars().all(|character| character.is_ascii_alphanumeric() || character == '-');
    if is_valid { Ok(text.into()) } else { Err("an app's id looks like app-3f9a1c07be; `firesteel apps` lists them") }
}

#[derive(clap::Args)]
pub struct SubmitArgs {
    /// A name for listings [default: the program's]
    #[arg(long)]
    name: Option<String>,
    /// The tenant to run the app as; only the administrator may set this
    #[arg(long)]
    tenant: Option<String>,
    /// Cores to allocate until the app ends; an RDD app releases them, and leases at most this many
    #[arg(long)]
    cpus: Option<Cpus>,
    /// The app's memory limit, such as 4GiB [default: the free memory of its agent]
    #[arg(long, value_name = "SIZE")]
    mem: Option<Size>,
    /// Restart the app, up to N times, if it fails or its agent is lost
    #[arg(long, value_name = "N", default_value_t = 0)]
    retries: u32,
    /// A setting of an RDD app, such as max_task_failures=1 or log_level=info; may be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_config_entry)]
    conf: Vec<(String, String)>,
    /// A file to distribute, which each of the app's processes finds under the same name; may be repeated
    #[arg(long = "file", value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Print the app's id, and do not wait; stdin is not forwarded
    #[arg(long)]
    detach: bool,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_names = ["PROGRAM", "ARGS"])]
    command: Vec<OsString>,
}

impl SubmitArgs {
    pub async fn run(self, master: &Client) -> anyhow::Result<ExitCode> {
        let Self { name, tenant, cpus, mem, retries, conf, files, detach, command } = self;
        let mut command = command.into_iter().map(convert_argument).collect::<anyhow::Result<Vec<_>>>()?;
        let mut stdin = StdinForwarder::open(retries > 0).context("cannot read stdin")?;
        if stdin.take_if(|_| detach).is_some() {
            crate::print_status(format_args!(
                "stdin is not forwarded with --detach; send input with --file, or add </dev/null"
            ));
        }
        for name in list_non_utf8_variables() {
            crate::print_status(format_args!("the variable {name} is not UTF-8, so it is not passed to the app"));
        }
        let name = name.or(match &command[..] {
            [program, subcommand, example, ..] if program.ends_with("firesteel") && subcommand == "example" => {
                Some(example.clone())
            }
            _ => None,
        });
        let mut program = None;
        if let Some(path) = find_program(&command[0])? {
            program = Some(master.upload(&path).await?);
            if path.to_str().is_none() {
                crate::print_status(format_args!(
                    "the path {path:?} is not UTF-8, so the app runs from a copy of the program"
                ));
            }
            command[0] = path.to_string_lossy().into();
        }
        let working_directory =
            std::env::current_dir().context("cannot access the working directory; change to another one")?;
        let working_directory = working_directory.to_str().with_context(|| {
            format!("the path {} is not UTF-8; submit from another directory", working_directory.display())
        })?;
        let (working_directory, environment) = (Some(working_directory.into()), list_inherited_variables().collect());

        let files = upload_files(master, &files).await?;

        let interrupted = listen_for_signals(&[SignalKind::interrupt(), SignalKind::terminate()])?;
        let submission = Submission {
            name,
            command,
            program,
            files,
            tenant,
            cpus,
            mem,
            working_directory,
            environment,
            conf: conf.into_iter().collect(),
            retries,
            umask: Umask::read_current(),
            stream_stdin: stdin.is_some(),
            ..Submission::default()
        };
        let app = master.submit_app(&submission).await?;
        if detach {
            writeln!(io::stdout(), "{}", app.id)?;
            return Ok(ExitCode::SUCCESS);
        }
        let console = Console::default();
        let forward_stdin = async {
            match stdin {
                Some(stdin) => stdin.forward(app.id.clone()).await,
                None => std::future::pending().await,
            }
        };
        let outcome = tokio::select! {
            log_result = print_logs(master, &app.id, true, None, &console) => SubmitOutcome::OutputEnded(log_result),
            never = show_progress(master, &app.id, &console) => never,
            error = forward_stdin => SubmitOutcome::StdinFailed(error),
            () = interrupted => SubmitOutcome::Interrupted,
        };
        console.remove_progress_bars();
        match outcome {
            SubmitOutcome::OutputEnded(log_result) => finish_submit(master, &app.id, log_result, &console).await,
            SubmitOutcome::StdinFailed(error) => {
                crate::print_status(format_args!("{error:#}"));
                kill_app(master, &app.id).await.map(|()| ExitCode::FAILURE)
            }
            SubmitOutcome::Interrupted => kill_app(master, &app.id).await.map(|()| ExitCode::from(130)),
        }
    }
}

/// Why a foreground `submit` has stopped following its app.
enum SubmitOutcome {
    OutputEnded(anyhow::Result<()>),
    StdinFailed(anyhow::Error),
    Interrupted,
}

fn convert_argument(argument: OsString) -> anyhow::Result<String> {
    let hint = "rename the file, or pass the bytes on stdin";
    argument.into_string().map_err(|argument| anyhow::anyhow!("the argument {argument:?} is not UTF-8; {hint}"))
}

/// Uploads `paths`, and returns each file's hash by its name in the app. A relative path below the working directory is
/// used as the name unchanged. Any other path is reduced to its last component.
async fn upload_files(master: &Client, paths: &[PathBuf]) -> anyhow::Result<BTreeMap<String, ProgramHash>> {
    // This limit plus the maximum program size equals the master's quota for uploads that no app references yet.
    const MAX_BYTES: Size = Size(2 << 30);
    let total_size = Size(paths.iter().filter_map(|path| path.metadata().ok()).map(|file| file.len()).sum());
    ensure!(
        total_size.0 <= MAX_BYTES.0,
        "the files total {total_size}, above the limit of {MAX_BYTES}; put them on s3:// or a shared disk"
    );
    let mut files = BTreeMap::new();
    for path in paths {
        ensure!(!path.is_dir(), "{} is a directory; pass an archive of it, or each file, with --file", path.display());
        let normalized_path = PathBuf::from_iter(path.components().filter(|component| *component != Component::CurDir));
        let is_below_working_directory =
            normalized_path.components().all(|component| matches!(component, Component::Normal(_)));
        let name = if is_below_working_directory {
            normalized_path.as_os_str()
        } else {
            normalized_path.file_name().unwrap_or_default()
        };
        let name = name.to_str().with_context(|| format!("the name of {} is not UTF-8; rename it", path.display()))?;
        let hash = master.upload(path).await?;
        let previous_hash = files.insert(name.to_string(), hash.clone());
        ensure!(
            previous_hash.is_none_or(|previous_hash| previous_hash == hash),
            "two files are named {name:?}; rename one"
        );
    }
    Ok(files)
}

/// Resolves `name` as a shell would. Returns `None` for a bare name that is not found locally, which the agent resolves
/// instead.
fn find_program(name: &str) -> anyhow::Result<Option<PathBuf>> {
    match which::which(name) {
        Ok(path) => Ok(Some(std::path::absolute(path)?)),
        Err(_) if Path::new(name).is_file() && !name.contains('/') => {
            bail!("{name} is not on the PATH; to run the file in the working directory, write ./{name}")
        }
        Err(_) if Path::new(name).is_file() => {
            bail!("{name} is not executable; `chmod +x` it, or name its interpreter first")
        }
        Err(_) if name.contains('/') => bail!("there is no program at {name}; check the path, or build it first"),
        Err(_) if name == "example" => {
            bail!("to run a bundled example, write `firesteel submit firesteel example NAME`")
        }
        Err(_) => Ok(None),
    }
}

/// On a terminal, periodically displays why the app is pending and the progress of its stages. Never completes.
async fn show_progress<T>(master: &Client, id: &AppId, console: &Console) -> T {
    let path = format!("/api/apps/{id}/activity?unfinished=true");
    while console.is_terminal() {
        tokio::time::sleep(PROGRESS_INTERVAL).await;
        let (app, activity) = tokio::join!(master.get_app(id), master.get(&path));
        let active_app = app.ok().filter(|app| !app.state.has_ended());
        let notice = active_app.and_then(|app| Some(format!("{id} is {}: {}", app.state, app.reason?)));
        console.draw_progress_bars(notice.as_deref(), &activity.unwrap_or_default());
    }
    std::future::pending().await
}

/// Returns the exit code of `submit` after the app's output has ended. `log_result` is the result of `print_logs`.
async fn finish_submit(
    master: &Client,
    id: &AppId,
    log_result: anyhow::Result<()>,
    console: &Console,
) -> anyhow::Result<ExitCode> {
    match log_result {
        Ok(()) => {
            let code = wait_and_report_failure(master, id, console.has_shown_start_error()).await?;
            for log in LogStream::ALL {
                let dropped_bytes = console.get_dropped_bytes(*log);
                if dropped_bytes > 0 {
                    let hint = "have the program write large results to a file";
                    crate::print_status(format_args!("{id}: {dropped_bytes} bytes of its {log} were dropped; {hint}"));
                }
            }
            // Exit with a failure, so that a pipeline does not treat truncated stdout as a complete result.
            let is_incomplete = console.get_dropped_bytes(LogStream::Stdout) > 0;
            Ok(if is_incomplete && code == ExitCode::SUCCESS { ExitCode::FAILURE } else { code })
        }
        // The output can no longer be written, which would also terminate a local program.
        Err(error) if error.is::<io::Error>() => match master.kill_app(id).await? {
            _ if !crate::is_closed_pipe(&error) => Err(error),
            App { state: AppState::Killed, .. } => Ok(ExitCode::from(SIGPIPE_EXIT_CODE)),
            finished_app => Ok(get_exit_code(&finished_app)),
        },
        // If the log was lost with its agent, the app's final state explains the failure better than `error`.
        Err(error) => match master.get_app(id).await {
            Ok(app) if matches!(app.state, AppState::Failed | AppState::Killed) => wait_for_app(master, id).await,
            _ => Err(error),
        },
    }
}

pub async fn wait_for_app(master: &Client, id: &AppId) -> anyhow::Result<ExitCode> {
    wait_and_report_failure(master, id, false).await
}

async fn wait_and_report_failure(master: &Client, id: &AppId, has_shown_start_error: bool) -> anyhow::Result<ExitCode> {
    let app = retry_while_unavailable(master, id, async || Ok(master.wait_for_app(id).await?)).await?;
    let has_failed_to_start = app.reason.as_ref().is_some_and(|reason| reason.starts_with("could not start"));
    // A program that exited with its own code is expected to have printed its own error.
    if app.state != AppState::Succeeded
        && (app.state == AppState::Killed
            || app.exit_code.is_none_or(|code| code > 128)
            || (has_failed_to_start && !has_shown_start_error))
    {
        crate::print_status(format_args!("{id} {}: {}", app.state, app.reason.as_deref().unwrap_or_default()));
    }
    Ok(get_exit_code(&app))
}

fn get_exit_code(app: &App) -> ExitCode {
    app.exit_code.map_or(ExitCode::FAILURE, |code| ExitCode::from(code as u8))
}

pub async fn kill_app(master: &Client, id: &AppId) -> anyhow::Result<()> {
    let app = match master.kill_app(id).await {
        Err(error) if error.is_transient() => {
            bail!("{id} may still be running; try `firesteel kill {id}` later: {error}")
        }
        app => app?,
    };
    match app.state {
        AppState::Killed => crate::print_status(format_args!("{id} is killed")),
        state => crate::print_status(format_args!("{id} had already {state}")),
    }
    Ok(())
}
