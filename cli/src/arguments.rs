//! The commands, their options and their help.

use crate::daemon_setup::LogFlags;
use crate::{apps, autoscale, daemons, tenants};
use clap::{Args, Parser};
use firesteel_examples::{Example, example};
use firesteel_protocol::AppId;
use firesteel_resource_manager::agent::supervisor;
use std::path::PathBuf;

/// A shared cluster, with Spark's resilient distributed datasets on top
#[derive(Parser)]
#[command(
    name = "firesteel",
    version = concat!(env!("CARGO_PKG_VERSION"), " (", env!("FIRESTEEL_COMMIT"), ")"),
    after_help = "\
Commands find the cluster through FIRESTEEL_HOME (default ~/.firesteel), or through FIRESTEEL_MASTER and FIRESTEEL_TOKEN.

Example:
  firesteel up &
  firesteel submit firesteel example wordcount README.md
  firesteel ui"
)]
pub enum Command {
    /// Start a temporary cluster, and run two tenants' apps on it concurrently
    #[command(after_help = example!("demo README.md"))]
    Demo {
        /// The input text [default: Firesteel's README]
        text: Option<PathBuf>,
    },
    /// Run a master and agents on this machine, until Ctrl-C
    #[command(after_help = example!("up", "up --agents 2 --cpus 4 --mem 8GiB"))]
    Up {
        #[command(flatten)]
        master: daemons::MasterFlags,
        /// How many agents to split the machine among
        #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u64).range(1..=256))]
        agents: u64,
        #[command(flatten)]
        agent_flags: daemons::AgentFlags,
        #[command(flatten)]
        log: LogFlags,
    },
    /// Run a master
    #[command(after_help = example!("master --config config/master.toml"))]
    Master {
        #[command(flatten)]
        flags: daemons::MasterFlags,
        #[command(flatten)]
        log: LogFlags,
        /// A TOML configuration file; flags override its settings
        #[arg(long, value_name = "FILE")]
        config: Option<PathBuf>,
    },
    /// Run an agent, and join it to the master
    #[command(after_help = example!("agent --cpus 4 --mem 8GiB"))]
    Agent(daemons::AgentArgs),
    /// Print the token with which an agent on another host joins
    #[command(after_help = example!("join-token --command"))]
    JoinToken {
        /// Print the complete command to run on that host
        #[arg(long)]
        command: bool,
        /// Revoke the token, and print a new one
        #[arg(long)]
        replace: bool,
    },
    /// Move an agent's work to other agents, and wait until it has exited
    #[command(after_help = example!("drain 7c1", "drain node7 --deadline 10min"))]
    Drain {
        /// The agent's id, a unique prefix of it, or a host name
        agent: String,
        /// Kill whatever still runs on the agent after this time [default: no deadline]
        #[arg(long, value_name = "TIME", value_parser = autoscale::parse_duration)]
        deadline: Option<humantime::Duration>,
    },
    /// Start agents on Slurm or Nomad while apps wait for resources, until Ctrl-C
    #[command(after_help = example!("autoscale nomad --max-agents 8", "autoscale slurm --max-agents 8 --cpus 16 --time-limit 4h -- --partition=batch"))]
    Autoscale(autoscale::AutoscaleArgs),
    /// Run a program as an app, show its output, and exit with its code
    #[command(after_help = example!("submit target/release/my-app notes.txt", "submit --detach --name nap --cpus 1 sleep 60"))]
    Submit(apps::SubmitArgs),
    /// Run Rust code from a prompt or from stdin, with the context available as `sc`
    #[command(after_help = example!("shell"))]
    Shell,
    /// Show a one-screen summary of the cluster
    #[command(after_help = example!("status"))]
    Status(FormatArgs),
    /// Show one app: why it is pending or failed, its stages and its cached RDDs
    #[command(after_help = example!("app 3f9"))]
    App {
        #[command(flatten)]
        app: apps::AppSelector,
        #[command(flatten)]
        format: FormatArgs,
    },
    /// Print a link that signs you in to the status page
    #[command(after_help = example!("ui", "ui 3f9"))]
    Ui {
        /// Link to this app's page
        #[arg(value_parser = apps::parse_app_id)]
        app: Option<AppId>,
    },
    /// Create a new app, ready to build and submit
    #[command(after_help = example!("new my-app"))]
    New {
        /// The app's name, which is also the directory to create
        name: PathBuf,
        /// Firesteel's git URL, or a checkout's `framework` directory [default: a copy inside the app]
        #[arg(long, value_name = "URL|DIR")]
        library: Option<String>,
    },
    /// List apps
    #[command(after_help = example!("apps --json"))]
    Apps(FormatArgs),
    /// List agents
    #[command(after_help = example!("agents --all"))]
    Agents(HistoryArgs),
    /// List running executors
    #[command(after_help = example!("executors"))]
    Executors(FormatArgs),
    /// List outstanding offers
    #[command(after_help = example!("offers --all"))]
    Offers(HistoryArgs),
    /// List live tasks: for an RDD app, its leases
    #[command(after_help = example!("tasks --all"))]
    Tasks(HistoryArgs),
    /// Print an app's stdout and stderr
    #[command(after_help = example!("logs -f 3f9", "logs --executor 1 3f9"))]
    Logs {
        /// Keep printing until the app ends
        #[arg(short, long)]
        follow: bool,
        /// Print this executor's output, which includes what closures print
        #[arg(long, value_name = "ID")]
        executor: Option<String>,
        #[command(flatten)]
        app: apps::AppSelector,
    },
    /// Wait for an app to end, and exit with its code
    #[command(after_help = example!("wait 3f9"))]
    Wait(apps::AppSelector),
    /// Kill an app
    #[command(after_help = example!("kill 3f9"))]
    Kill(apps::AppSelector),
    /// Print your token, for curl and the status page
    #[command(after_help = example!("token"))]
    Token,
    /// Manage tenants
    #[command(after_help = example!("tenant add research --weight 3"))]
    #[command(subcommand)]
    Tenant(tenants::Command),
    /// List tenants, with their settings and allocated resources
    #[command(after_help = example!("tenants"))]
    Tenants(FormatArgs),
    /// Run a bundled application: locally, or on the cluster through `submit`
    #[command(after_help = example!("example wordcount README.md"))]
    #[command(subcommand)]
    Example(Example),
    /// Print a script that completes commands and options in your shell
    #[command(after_help = example!("completions bash > ~/.local/share/bash-completion/completions/firesteel"))]
    Completions { shell: clap_complete::Shell },
    #[command(name = supervisor::COMMAND, hide = true)]
    Supervisor,
    #[command(name = firesteel_shell::bundle::COMMAND, hide = true)]
    ShellHost,
}

#[derive(Args)]
pub struct FormatArgs {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct HistoryArgs {
    /// Include entries that recently ended or were lost
    #[arg(short, long)]
    pub all: bool,
    #[command(flatten)]
    pub format: FormatArgs,
}

#[cfg(test)]
mod tests {
    use super::*;
    use clap::CommandFactory;

    #[test]
    fn every_command_has_a_valid_help_example() {
        let mut pending_commands = vec![("firesteel".to_string(), Command::command())];
        while let Some((path, command)) = pending_commands.pop() {
            let help = command.get_after_help().map_or_default(ToString::to_string);
            let examples = help.split_once("Example:\n").unwrap_or_else(|| panic!("{path} has no example")).1;
            for line in examples.lines().map(str::trim) {
                let words = shlex::split(line).unwrap().into_iter().take_while(|word| word != ">" && word != "&");
                assert!(line.starts_with(&path) && Command::try_parse_from(words).is_ok(), "{line}");
            }
            let subcommands = command.get_subcommands().filter(|subcommand| !subcommand.is_hide_set());
            pending_commands.extend(
                subcommands.map(|subcommand| (format!("{path} {}", subcommand.get_name()), subcommand.clone())),
            );
        }
    }
}
