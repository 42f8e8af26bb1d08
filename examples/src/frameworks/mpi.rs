//! A gang scheduler for MPI, as in the Mesos paper. All ranks must start together, so placeholder tasks first reserve
//! the cores. Then `mpirun` starts. Where it would call `ssh` to start its daemon on a host, the framework launches a
//! task on that agent.

use super::{acknowledge_update, create_task, get_offered_resources, receive_event};
use anyhow::{Context, bail, ensure};
use firesteel_protocol::mesos::scheduler::{Call, Event};
use firesteel_protocol::{AgentId, Client, EventStream, Resources, SchedulerClient, TaskId, api};
use std::collections::BTreeMap;
use std::process::Stdio;
use std::time::Duration;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::time::{Instant, sleep, timeout_at};

const CORE_RESOURCES: Resources = Resources::new(1, 0);
const DAEMON_RESOURCES: Resources = Resources::new(0, 32);
/// A script that replaces `ssh`. It writes its arguments, a host and a command, as one line to the framework's FIFO.
const REMOTE_SHELL: &str = "echo \"$@\" >>\"$0.calls\"\n";

pub async fn run(
    client: &Client,
    master: &SchedulerClient,
    events: &mut EventStream<Event>,
    cores: u64,
    command: &[String],
) -> anyhow::Result<()> {
    let agents: Vec<api::Agent> = client.get("/api/agents").await?;
    let total_cores: u64 = agents.iter().map(|agent| agent.total.cpu_millis / Resources::MILLIS_PER_CORE).sum();
    ensure!(cores <= total_cores, "the MPI job needs {cores} cores, but the cluster has {total_cores}; request fewer");
    let mut slots = BTreeMap::<AgentId, usize>::new();
    reserve_cores(master, events, cores).await?.into_values().for_each(|agent| *slots.entry(agent).or_default() += 1);

    let temporary_directory = tempfile::tempdir()?;
    let (shell, calls) = (temporary_directory.path().join("shell"), temporary_directory.path().join("shell.calls"));
    std::fs::write(&shell, REMOTE_SHELL)?;
    ensure!(
        std::process::Command::new("mkfifo").arg(&calls).status()?.success(),
        "cannot create the FIFO {}",
        calls.display()
    );
    let mut calls =
        BufReader::new(tokio::net::unix::pipe::OpenOptions::new().read_write(true).open_receiver(calls)?).lines();
    let hosts = Vec::from_iter(slots.iter().map(|(agent, slots)| format!("{agent}:{slots}"))).join(",");
    let mut mpirun = tokio::process::Command::new("mpirun");
    mpirun.args([
        "--allow-run-as-root",
        "--leave-session-attached",
        "--bind-to",
        "none",
        "-np",
        &cores.to_string(),
        "--host",
        &hosts,
    ]);
    let agent = format!("sh {}", shell.display());
    // The host names are agent ids, which DNS cannot resolve, and the ranks communicate over loopback.
    for (name, value) in [
        ("plm_rsh_agent", agent.as_str()),
        ("plm_rsh_no_tree_spawn", "1"),
        ("opal_if_do_not_resolve", "1"),
        ("oob_tcp_if_include", "lo"),
        ("btl_tcp_if_include", "lo"),
        ("btl", "self,tcp"),
        ("pml", "ob1"),
    ] {
        mpirun.args(["--mca", name, value]);
    }
    let mut mpirun = mpirun
        .args(command)
        .stdin(Stdio::null())
        .kill_on_drop(true)
        .spawn()
        .context("cannot start mpirun; install Open MPI")?;

    let mut pending_daemons = BTreeMap::<AgentId, String>::new();
    loop {
        tokio::select! {
            status = mpirun.wait() => {
                let status = status?;
                ensure!(status.success(), "mpirun exited with {status}");
                return Ok(());
            }
            line = calls.next_line() => {
                let line = line?.unwrap_or_default();
                let (agent, daemon) = line.split_once(' ').context("mpirun called the remote shell without a command")?;
                pending_daemons.insert(agent.into(), daemon.into());
                master.send_call(Call::request(pending_daemons.keys().map(|agent| (Some(agent.clone()), DAEMON_RESOURCES)))).await?;
            }
            event = receive_event(events) => match event? {
                Event::Offers { offers } => for offer in offers.offers {
                    let daemon = get_offered_resources(&offer).contains(DAEMON_RESOURCES).then(|| pending_daemons.remove(&offer.agent_id)).flatten();
                    // Daemons on the same machine need separate temporary directories.
                    let command = daemon.map(|daemon| ["sh", "-c", &format!("export TMPDIR=$MESOS_SANDBOX; {daemon}")].map(String::from));
                    let tasks = command.map(|command| create_task(&offer, TaskId::random("daemon"), DAEMON_RESOURCES, &command));
                    master.send_call(Call::launch(offer.id, tasks.into_iter().collect())).await?;
                },
                Event::Update { update } => {
                    acknowledge_update(master, &update.status);
                    if update.status.state == firesteel_protocol::mesos::TaskState::Lost {
                        bail!("a task of the MPI job was lost: {}", update.status.message.unwrap_or_default());
                    }
                }
                _ => {}
            },
        }
    }
}

/// Reserves `cores` cores with placeholder tasks. Two frameworks with partial reservations could deadlock, so after a
/// random timeout this releases all of its cores and retries.
async fn reserve_cores(
    master: &SchedulerClient,
    events: &mut EventStream<Event>,
    cores: u64,
) -> anyhow::Result<BTreeMap<TaskId, AgentId>> {
    let (mut placeholders, idle_command) = (BTreeMap::new(), ["sleep", "infinity"].map(String::from));
    let create_deadline = || Instant::now() + Duration::from_millis(fastrand::u64(5_000..15_000));
    let mut deadline = create_deadline();
    loop {
        let missing_cores = cores - placeholders.len() as u64;
        master.send_call(Call::request([(None, Resources::new(missing_cores, 0))])).await?;
        if missing_cores == 0 {
            return Ok(placeholders);
        }
        match timeout_at(deadline, receive_event(events)).await.ok().transpose()? {
            Some(Event::Offers { offers }) => {
                for offer in offers.offers {
                    let task_count = (get_offered_resources(&offer).cpu_millis / Resources::MILLIS_PER_CORE)
                        .min(cores - placeholders.len() as u64);
                    let tasks = Vec::from_iter(
                        (0..task_count)
                            .map(|_| create_task(&offer, TaskId::random("core"), CORE_RESOURCES, &idle_command)),
                    );
                    placeholders.extend(tasks.iter().map(|task| (task.task_id.clone(), task.agent_id.clone())));
                    master.send_call(Call::launch(offer.id, tasks)).await?;
                }
            }
            Some(Event::Update { update }) => {
                if update.status.state.is_terminal() {
                    placeholders.remove(&update.status.task_id);
                }
                acknowledge_update(master, &update.status);
            }
            Some(_) => {}
            None => {
                master.send_call(Call::request([])).await?;
                for task in std::mem::take(&mut placeholders).into_keys() {
                    master.send_call(Call::kill(task)).await?;
                }
                sleep(Duration::from_millis(500)).await;
                deadline = create_deadline();
            }
        }
    }
}
