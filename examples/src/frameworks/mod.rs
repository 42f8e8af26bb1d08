//! Frameworks that use the Mesos scheduler API directly, with no RDDs.

mod mpi;
mod repeat;

use crate::example;
use anyhow::bail;
use firesteel_protocol::mesos::scheduler::{Call, Event, Offer};
use firesteel_protocol::mesos::{CommandInfo, FrameworkInfo, TaskInfo, TaskStatus};
use firesteel_protocol::{EventStream, Resources, SchedulerClient, StateDirectory, TaskId};

/// An example framework, with its arguments.
#[derive(clap::Subcommand)]
pub enum Framework {
    /// Reserves CORES cores, then runs an Open MPI program with one rank on each
    #[command(after_help = example!("example mpi 4 ./ranks"))]
    Mpi {
        cores: std::num::NonZeroU64,
        #[arg(required = true, trailing_var_arg = true)]
        command: Vec<String>,
    },
    /// Runs a command COUNT times, each as a task with one core
    #[command(after_help = example!("example repeat 100 hostname"))]
    Repeat {
        count: u64,
        #[arg(required = true, trailing_var_arg = true)]
        command: Vec<String>,
    },
}

impl Framework {
    pub(crate) fn run(self) -> anyhow::Result<()> {
        tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
            let client = StateDirectory::from_env().create_client()?;
            let name = if matches!(self, Self::Mpi { .. }) { "mpi" } else { "repeat" }.into();
            let (master, mut events) =
                SchedulerClient::subscribe(&client, FrameworkInfo { name, ..FrameworkInfo::default() }).await?;
            match self {
                Self::Mpi { cores, command } => mpi::run(&client, &master, &mut events, cores.get(), &command).await,
                Self::Repeat { count, command } => repeat::run(&master, &mut events, count, &command).await,
            }?;
            Ok(master.send_call(Call::Teardown).await?)
        })
    }
}

/// Acknowledges a status update without waiting for the response, so that the next offer is not delayed.
fn acknowledge_update(master: &SchedulerClient, status: &TaskStatus) {
    if let Some(call) = Call::acknowledge(status) {
        let master = master.clone();
        // If the call fails, the master resends the update.
        tokio::spawn(async move { master.send_call(call).await });
    }
}

async fn receive_event(events: &mut EventStream<Event>) -> anyhow::Result<Event> {
    match events.next().await? {
        Some(Event::Error { error }) => bail!(error.message),
        Some(event) => Ok(event),
        None => bail!("the master ended the subscription"),
    }
}

/// Creates a task that runs `command` in this process's working directory.
fn create_task(offer: &Offer, id: TaskId, resources: Resources, command: &[String]) -> TaskInfo {
    let working_directory =
        std::env::current_dir().ok().map(|working_directory| working_directory.to_string_lossy().into());
    let info = CommandInfo { working_directory, ..CommandInfo::without_shell(command[0].clone(), command.into(), []) };
    TaskInfo { command: Some(info), ..TaskInfo::new(&command[0], id, offer.agent_id.clone(), resources) }
}

fn get_offered_resources(offer: &Offer) -> Resources {
    Resources::from_mesos(&offer.resources).unwrap_or_default()
}
