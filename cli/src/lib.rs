//! The `firesteel` command. It is a library so that the integration tests can build it too.

mod apps;
mod arguments;
mod autoscale;
mod daemon_setup;
mod daemons;
mod demo;
mod hosts;
mod listings;
mod new_app;
mod output;
mod shell;
mod signals;
mod sources;
mod status;
mod stdin;
mod tenants;

use anyhow::Context;
use arguments::Command;
use clap::{CommandFactory, Parser};
use firesteel_protocol::StateDirectory;
use firesteel_resource_manager::agent::supervisor;
use std::io::{self, Write};
use std::process::ExitCode;

/// Runs the command that this process's arguments name.
pub fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Example(example) => {
            // Restore the default SIGPIPE action, so that `println!` into a closed pipe exits silently. Socket writes
            // never raise this signal.
            sigpipe::reset();
            example.run().map(|()| ExitCode::SUCCESS).map_err(anyhow::Error::from)
        }
        Command::ShellHost => shell::run_host(),
        command => {
            // One thread is enough for an I/O-bound daemon, and leaves the other cores to apps.
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            runtime
                .map_err(anyhow::Error::from)
                .and_then(|runtime| runtime.block_on(command.run(&StateDirectory::from_env())))
        }
    };
    outcome.unwrap_or_else(|error| {
        if is_closed_pipe(&error) {
            return ExitCode::SUCCESS;
        }
        print_status(format_args!("{error:#}"));
        ExitCode::FAILURE
    })
}

/// Returns whether `error` is a broken pipe, as when `head` has closed its input.
fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

/// Prints `message` to stderr, and ignores write errors.
fn print_status(message: std::fmt::Arguments) {
    let _ = writeln!(io::stderr(), "firesteel: {message}");
}

impl Command {
    async fn run(self, home: &StateDirectory) -> anyhow::Result<ExitCode> {
        use firesteel_protocol::api::{Agent, App, Executor, Offer, Task, Tenant};
        match self {
            Self::Submit(submit) => return submit.run(&home.create_client()?).await,
            Self::Wait(selector) => {
                let (master, app) = selector.find_app(home).await?;
                return apps::wait_for_app(&master, &app.id).await;
            }
            Self::Shell => return shell::run(home).await,
            Self::Demo { text } => demo::run_demo(text).await?,
            Self::Up { master, agents, agent_flags, log } => {
                daemons::run_local_cluster(home, &master, agents, &agent_flags, &log).await?
            }
            Self::Master { flags, log, config } => daemons::run_master(home, &flags, &log, config.as_deref()).await?,
            Self::Agent(agent) => agent.run(home).await?,
            Self::JoinToken { command, replace } => {
                hosts::print_join_token(&home.create_client()?, replace, command).await?
            }
            Self::Drain { agent, deadline } => {
                hosts::drain_agents(&home.create_client()?, &agent, deadline.map(Into::into)).await?
            }
            Self::Autoscale(autoscale) => autoscale.run(home).await?,
            Self::Apps(format) => listings::print_listing::<App>(&home.create_client()?, false, format.json).await?,
            Self::Agents(history) => {
                listings::print_listing::<Agent>(&home.create_client()?, history.all, history.format.json).await?
            }
            Self::Executors(format) => {
                listings::print_listing::<Executor>(&home.create_client()?, false, format.json).await?
            }
            Self::Offers(history) => {
                listings::print_listing::<Offer>(&home.create_client()?, history.all, history.format.json).await?
            }
            Self::Tasks(history) => {
                listings::print_listing::<Task>(&home.create_client()?, history.all, history.format.json).await?
            }
            Self::Logs { follow, executor, app } => {
                let (master, app) = app.find_app(home).await?;
                output::print_logs(&master, &app.id, follow, executor, &output::Console::default()).await?
            }
            Self::Kill(selector) => {
                let (master, app) = selector.find_app(home).await?;
                apps::kill_app(&master, &app.id).await?;
            }
            Self::Status(format) => status::print_cluster_status(&home.create_client()?, format.json).await?,
            Self::App { app, format } => {
                let (master, app) = app.find_app(home).await?;
                status::print_app_status(&master, app, format.json).await?;
            }
            Self::Ui { app } => {
                let master = home.create_client()?;
                // Both requests also verify the master's address and the token.
                let path = match app {
                    Some(app) => format!("apps/{}", master.get_app(&app).await?.id),
                    None => master.get::<Vec<Tenant>>("/api/tenants?limit=1").await.map(|_| String::new())?,
                };
                let query = home.get_token().map(|token| format!("?token={}", token.reveal())).unwrap_or_default();
                writeln!(io::stdout(), "{}/{path}{query}", master.url())?;
            }
            Self::New { name, library } => new_app::create_app(&name, library)?,
            Self::Completions { shell } => {
                // The generator panics if its writer fails.
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Self::command(), "firesteel", &mut script);
                io::stdout().write_all(&script)?;
            }
            Self::Token => {
                let describe_error =
                    || format!("there is no token in {}; start a cluster with `firesteel up`", home.path().display());
                writeln!(io::stdout(), "{}", home.get_token().with_context(describe_error)?.reveal())?;
            }
            Self::Tenant(command) => command.run(&home.create_client()?).await?,
            Self::Tenants(format) => {
                listings::print_listing::<Tenant>(&home.create_client()?, false, format.json).await?
            }
            Self::Supervisor => supervisor::serve().await?,
            Self::Example(_) | Self::ShellHost => unreachable!("`main` runs these commands without an async runtime"),
        }
        Ok(ExitCode::SUCCESS)
    }
}
