//! The `autoscale` command, and the flags of the agents that it starts.

use crate::daemon_setup::{LogFlags, initialize_daemon};
use anyhow::{Context, ensure};
use firesteel_protocol::{Client, Cpus, PortRange, Resources, Size, StateDirectory};
use firesteel_resource_manager::agent::BatchJob;
use firesteel_resource_manager::autoscale::{Autoscaler, ClusterManager, JobAllocation, Nomad, PoolSettings, Slurm};
use firesteel_resource_manager::config::LogFormat;
use humantime::Duration;
use std::io::{self, Write};

const DEFAULT_IDLE_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(60);

#[derive(clap::ValueEnum, Clone, Copy)]
pub enum ClusterManagerKind {
    Slurm,
    Nomad,
}

#[derive(clap::Args)]
pub struct AllocationArgs {
    /// An agent in a job exits after it has been idle for this time [default: 1min]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    idle_timeout: Option<Duration>,
    /// An agent in a job is drained before it has run this long, such as 4h [default: the job's time limit]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    time_limit: Option<Duration>,
}

impl AllocationArgs {
    pub fn has_any_limit(&self) -> bool {
        self.idle_timeout.or(self.time_limit).is_some()
    }
}

impl ClusterManagerKind {
    /// Returns the resources and time limits of the batch job that this process runs in.
    pub async fn read_job_allocation(self, allocation_args: &AllocationArgs) -> anyhow::Result<(Resources, BatchJob)> {
        let (name, JobAllocation { job_id: job, resources, remaining_time }) = match self {
            Self::Slurm => (Slurm::NAME, Slurm::get_allocation().await?),
            Self::Nomad => (Nomad::NAME, Nomad::get_allocation().await?),
        };
        let remaining_time = remaining_time.into_iter().chain(allocation_args.time_limit.map(Into::into)).min();
        let idle_timeout = allocation_args.idle_timeout.map_or(DEFAULT_IDLE_TIMEOUT, Into::into);
        Ok((resources, BatchJob { job: format!("{name} {job}"), remaining_time, idle_timeout }))
    }
}

#[derive(clap::Args)]
pub struct AutoscaleArgs {
    /// The cluster manager that runs the agents; its commands must be on the PATH
    engine: ClusterManagerKind,
    /// The maximum number of agents, including pending ones
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    max_agents: u16,
    /// Cores per agent
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
    cpus: u16,
    /// Memory per agent [default: 2GiB per core]
    #[arg(long, value_name = "SIZE")]
    mem: Option<Size>,
    /// The port range for drivers and executors, such as 7100-7199 [default: any]
    #[arg(long, value_name = "RANGE")]
    ports: Option<PortRange>,
    #[command(flatten)]
    allocation_args: AllocationArgs,
    /// The pool's name, unique within the cluster [default: the cluster manager's name]
    #[arg(long, value_parser = parse_pool_name)]
    name: Option<String>,
    /// The path of `firesteel` on the agents' hosts [default: its local path, or else their PATH]
    #[arg(long, value_name = "PATH")]
    program: Option<String>,
    /// Nomad's node pool
    #[arg(long, value_name = "POOL")]
    node_pool: Option<String>,
    #[command(flatten)]
    log: LogFlags,
    /// Additional options for Slurm's sbatch
    #[arg(last = true, value_name = "SBATCH_OPTIONS")]
    sbatch_options: Vec<String>,
}

pub fn parse_duration(text: &str) -> Result<Duration, &'static str> {
    text.parse().map_err(|_| "write a time with its unit, as in 90s, 10min or 4h")
}

fn parse_pool_name(text: &str) -> Result<String, &'static str> {
    let is_valid = text.chars().all(|character| character.is_ascii_alphanumeric() || character == '-')
        && (1..=40).contains(&text.len());
    if is_valid { Ok(text.into()) } else { Err("use up to 40 letters, digits and -") }
}

impl AutoscaleArgs {
    pub async fn run(self, home: &StateDirectory) -> anyhow::Result<()> {
        match self.engine {
            ClusterManagerKind::Slurm => {
                ensure!(self.node_pool.is_none(), "--node-pool is for Nomad; for Slurm, end with -- --partition=NAME");
                self.run_autoscaler(Slurm(self.sbatch_options.clone()), home.create_client()?).await
            }
            ClusterManagerKind::Nomad => {
                ensure!(self.sbatch_options.is_empty(), "options after -- are only for Slurm's sbatch; remove them");
                self.run_autoscaler(Nomad(self.node_pool.clone()), home.create_client()?).await
            }
        }
    }

    async fn run_autoscaler<E: ClusterManager>(&self, cluster_manager: E, master: Client) -> anyhow::Result<()> {
        let (shutdown, cores) = (initialize_daemon(&self.log, LogFormat::default())?, u64::from(self.cpus));
        let settings = PoolSettings {
            name: self.name.clone().unwrap_or(E::NAME.into()),
            max_agents: self.max_agents.into(),
            agent_resources: Resources::from_amounts(
                Cpus(cores * Resources::MILLIS_PER_CORE),
                self.mem.unwrap_or(Size((2 * cores) << 30)),
            ),
            time_limit: self.allocation_args.time_limit.map(Into::into),
            command: self.build_agent_command(E::NAME)?,
        };
        let (max_agents, agent_resources) = (settings.max_agents, settings.agent_resources);
        let autoscaler = Autoscaler::start(cluster_manager, master, settings).await?;
        let label = autoscaler.label();
        let _ = writeln!(
            io::stdout(),
            "Keeping up to {max_agents} agents of {agent_resources} on {}, as jobs called {label}",
            E::NAME
        );
        autoscaler.run(shutdown).await
    }

    fn build_agent_command(&self, cluster_manager_name: &str) -> anyhow::Result<String> {
        let AllocationArgs { idle_timeout, time_limit } = self.allocation_args;
        let mut options = vec![format!("--allocation={cluster_manager_name}")];
        options.extend(idle_timeout.map(|timeout| format!("--idle-timeout={timeout}")));
        options.extend(time_limit.map(|limit| format!("--time-limit={limit}")));
        options.extend(self.ports.map(|ports| format!("--ports={ports}")));
        let current_executable =
            std::env::current_exe()?.to_str().context("this program's path is not UTF-8; set --program")?.into();
        let program = shlex::try_quote(self.program.as_ref().unwrap_or(&current_executable))?;
        let fallback = if self.program.is_none() { r#"[ -x "$program" ] || program=firesteel; "# } else { "" };
        let options = shlex::try_join(options.iter().map(String::as_str))?;
        Ok(format!(r#"program={program}; {fallback}exec "$program" agent {options}"#))
    }
}
