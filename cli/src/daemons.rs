//! The `up`, `master` and `agent` commands.

use crate::autoscale::{AllocationArgs, ClusterManagerKind};
use crate::daemon_setup::{LogFlags, initialize_daemon};
use anyhow::{Context, ensure};
use firesteel_protocol::{Cpus, PortRange, Size, StateDirectory};
use firesteel_resource_manager::agent::{Agent, compute_agent_resources};
use firesteel_resource_manager::config::{self, AgentConfig, LogFormat, MasterConfig};
use firesteel_resource_manager::master::Master;
use futures_util::FutureExt;
use futures_util::future::join_all;
use std::io::{self, IsTerminal, Write};
use std::net::IpAddr;
use std::path::{Path, PathBuf};

#[derive(clap::Args)]
pub struct MasterFlags {
    /// The master's port; 0 picks a free one [default: 5050]
    #[arg(long)]
    port: Option<u16>,
    /// The address to listen on; 0.0.0.0 lets other hosts join, over TLS [default: loopback]
    #[arg(long, value_name = "IP")]
    bind: Option<IpAddr>,
    /// The host name or address that other hosts connect to [default: the bind address]
    #[arg(long, value_name = "HOST")]
    advertise: Option<String>,
    /// A PEM file with the master's certificate chain [default: a generated certificate]
    #[arg(long, value_name = "FILE")]
    tls_cert: Option<PathBuf>,
    /// A PEM file with that certificate's key
    #[arg(long, value_name = "FILE")]
    tls_key: Option<PathBuf>,
    /// Disable authentication: every user on this machine is the administrator
    #[arg(long)]
    no_auth: bool,
    /// A TOML file of tenants to add or replace
    #[arg(long, value_name = "FILE")]
    tenants: Option<PathBuf>,
}

#[derive(clap::Args)]
pub struct AgentFlags {
    /// Cores for an agent to offer [default: its share of the machine]
    #[arg(long)]
    cpus: Option<Cpus>,
    /// Memory for an agent to offer, such as 4GiB [default: its share of the machine]
    #[arg(long, value_name = "SIZE")]
    mem: Option<Size>,
    /// The port range for drivers and executors, which use one port each, such as 7100-7199 [default: any]
    #[arg(long, value_name = "RANGE")]
    ports: Option<PortRange>,
}

/// The arguments of an agent that runs in its own process.
#[derive(clap::Args)]
pub struct AgentArgs {
    #[command(flatten)]
    flags: AgentFlags,
    /// The agent's port on loopback [default: a free one]
    #[arg(long)]
    port: Option<u16>,
    /// The address that its drivers and executors listen on [default: the advertised one]
    #[arg(long, value_name = "IP")]
    bind: Option<IpAddr>,
    /// The host name or address that other hosts connect to [default: the local address of the master connection]
    #[arg(long, value_name = "HOST")]
    advertise: Option<String>,
    /// Offer the resources of the enclosing batch job, and exit when idle or near its time limit
    #[arg(long, value_name = "ENGINE", conflicts_with_all = ["cpus", "mem"])]
    allocation: Option<ClusterManagerKind>,
    #[command(flatten)]
    allocation_args: AllocationArgs,
    #[command(flatten)]
    log: LogFlags,
    /// A TOML configuration file; flags override its settings
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

impl MasterFlags {
    fn apply_to_config(&self, config: MasterConfig) -> MasterConfig {
        MasterConfig {
            port: self.port.unwrap_or(config.port),
            bind: self.bind.or(config.bind),
            advertise: self.advertise.clone().or(config.advertise),
            tls_cert: self.tls_cert.clone().or(config.tls_cert),
            tls_key: self.tls_key.clone().or(config.tls_key),
            no_auth: self.no_auth || config.no_auth,
            tenants: self.tenants.clone().or(config.tenants),
            ..config
        }
    }
}

impl AgentFlags {
    fn apply_to_config(&self, config: AgentConfig) -> AgentConfig {
        AgentConfig {
            cpus: self.cpus.or(config.cpus),
            mem: self.mem.or(config.mem),
            ports: self.ports.unwrap_or(config.ports),
            ..config
        }
    }
}

/// Starts a master and `agent_count` agents that share this machine's resources.
pub async fn start_cluster(
    home: &StateDirectory,
    config: &MasterConfig,
    agent_count: u64,
    agent_config: &AgentConfig,
) -> anyhow::Result<(Master, Vec<Agent>)> {
    let (master, resources) = (Master::start(home, config).await?, compute_agent_resources(agent_config, agent_count)?);
    let agent_config = AgentConfig { bind: config.bind, ..agent_config.clone() };
    let agents =
        join_all((0..agent_count).map(|_| Agent::register(home, master.client(), resources, &agent_config, None)))
            .await;
    let agents = agents.into_iter().collect::<anyhow::Result<_>>()?;
    master.publish_address()?;
    Ok((master, agents))
}

pub async fn run_agents(agents: Vec<Agent>, shutdown: impl Future<Output = ()>) -> anyhow::Result<()> {
    let shutdown = shutdown.shared();
    join_all(agents.into_iter().map(|agent| agent.run(shutdown.clone()))).await.into_iter().collect()
}

pub async fn run_local_cluster(
    home: &StateDirectory,
    flags: &MasterFlags,
    agent_count: u64,
    agent_flags: &AgentFlags,
    log: &LogFlags,
) -> anyhow::Result<()> {
    let (shutdown, config) =
        (initialize_daemon(log, LogFormat::default())?, flags.apply_to_config(MasterConfig::default()));
    let (master, agents) =
        start_cluster(home, &config, agent_count, &agent_flags.apply_to_config(AgentConfig::default())).await?;
    print_startup_message(&master, &config);
    // The master keeps running until shutdown, even if all agents have been drained.
    let shutdown = shutdown.shared();
    run_agents(agents, shutdown.clone()).await?;
    shutdown.await;
    Ok(())
}

pub async fn run_master(
    home: &StateDirectory,
    flags: &MasterFlags,
    log: &LogFlags,
    config_path: Option<&Path>,
) -> anyhow::Result<()> {
    let mut config: MasterConfig = config::load_config(config_path)?;
    for path in [&mut config.tenants, &mut config.tls_cert, &mut config.tls_key] {
        *path = path.take().zip(config_path).map(|(path, config_path)| config_path.with_file_name("").join(path));
    }
    let (shutdown, config) = (initialize_daemon(log, config.log_format)?, flags.apply_to_config(config));
    let master = Master::start(home, &config).await?;
    master.publish_address()?;
    print_startup_message(&master, &config);
    shutdown.await;
    Ok(())
}

impl AgentArgs {
    pub async fn run(self, home: &StateDirectory) -> anyhow::Result<()> {
        let Self { flags, port, bind, advertise, allocation, allocation_args, log, config } = self;
        ensure!(
            allocation.is_some() || !allocation_args.has_any_limit(),
            "--idle-timeout and --time-limit require --allocation"
        );
        let base_config = flags.apply_to_config(config::load_config(config.as_deref())?);
        let (port, bind, advertise) =
            (port.unwrap_or(base_config.port), bind.or(base_config.bind), advertise.or(base_config.advertise));
        let config = AgentConfig { port, bind, advertise, ..base_config };
        let (shutdown, master) = (initialize_daemon(&log, config.log_format)?, home.create_client()?);
        // On a batch job's host, the user may have no home directory, and the agent must leave no files behind.
        let temp_directory =
            allocation.map(|_| tempfile::Builder::new().prefix("firesteel-agent-").tempdir()).transpose();
        let temp_directory =
            temp_directory.context("cannot create the agent's state directory; set TMPDIR to a writable directory")?;
        let (resources, allocation) = match allocation {
            Some(cluster_manager) => cluster_manager
                .read_job_allocation(&allocation_args)
                .await
                .map(|(resources, allocation)| (resources, Some(allocation)))?,
            None => (compute_agent_resources(&config, 1)?, None),
        };
        let home = temp_directory.as_ref().map_or_else(|| home.clone(), StateDirectory::new);
        let agent = Agent::register(&home, master.clone(), resources, &config, allocation).await?;
        let _ = writeln!(io::stdout(), "This agent has joined the master at {}", master.url());
        agent.run(shutdown).await
    }
}

fn print_startup_message(master: &Master, config: &MasterConfig) {
    let url = master.url();
    let page_url = if config.no_auth { format!("{url}/") } else { format_status_page_url(master) };
    // Write errors are ignored, because a daemon must keep running when its stdout is closed.
    let _ = writeln!(io::stdout(), "Firesteel is up at {url}\nStatus page: {page_url}");
    if master.spans_hosts() {
        let _ = writeln!(
            io::stdout(),
            "To add a host, run `firesteel join-token --command` here, and run its output on that host"
        );
    }
}

/// Returns the status page's URL. It includes the token only if stdout is a terminal, and so cannot be a log file.
pub fn format_status_page_url(master: &Master) -> String {
    let token = if io::stdout().is_terminal() { master.token().reveal() } else { "$(firesteel token)" };
    format!("{}/?token={token}", master.url())
}
