//! The lifecycle of one process, from the master's launch message to the report of its termination.

use super::stdin_writer::StdinWriter;
use crate::agent::AgentState;
use crate::agent::executor_api::ExecutorSession;
use crate::agent::isolation;
use crate::agent::output::LogForwarder;
use crate::agent::supervisor::{ProcessEvent, SpawnSpec, StdioDescriptors};
use crate::agent_protocol::{AgentToMaster, LaunchSpec, ProcessKind, TerminationReason};
use anyhow::bail;
use firesteel_protocol::AppId;
use firesteel_protocol::api::LogStream;
use firesteel_protocol::enforcement::IsolationMode;
use firesteel_protocol::mesos::executor::Event;
use rustix::process::Signal;
use std::os::{fd::OwnedFd, unix::fs::fchown};
use std::sync::{Arc, atomic::Ordering};
use std::{fs::File, time::Duration};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::time::{Instant, sleep_until, timeout};
use tokio_util::sync::CancellationToken;

/// Mesos's defaults for the grace period after SIGTERM, and for the time within which an executor must subscribe.
const KILL_GRACE_PERIOD: Duration = Duration::from_secs(3);
const SUBSCRIBE_TIMEOUT: Duration = Duration::from_secs(60);
/// How long the termination report waits for the process's output to be written. For a driver that has exited, the
/// timeout starts only when a stop is requested.
const LOG_FLUSH_TIMEOUT: Duration = Duration::from_secs(5);
/// A stopping agent abandons output that has made no progress for this long.
const SHUTDOWN_OUTPUT_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Process {
    pub app: AppId,
    pub tenant: String,
    pub pid: Option<u32>,
    pub executor: Option<ExecutorSession>,
    /// Whether the agent has killed the process because its app exceeded its memory limit.
    pub is_out_of_memory: bool,
    stop_sender: UnboundedSender<Option<Duration>>,
    stop_token: CancellationToken,
}

impl Process {
    /// Requests that the process exit, and kills it after `grace_period`, or after the default period if that is
    /// `None`.
    pub fn request_stop(&self, grace_period: Option<Duration>) {
        let _ = self.stop_sender.send(grace_period);
        self.stop_token.cancel();
    }
}

/// Registers the process immediately, so that later messages find it, and returns the future that runs it.
pub fn launch_process(agent: Arc<AgentState>, launch: LaunchSpec) -> impl Future<Output = ()> {
    let executor = ExecutorSession::for_process(&agent.registration, &launch.process_info);
    let variables = executor.as_ref().map_or(Vec::new(), ExecutorSession::build_environment);
    let (stop_sender, stop_requests) = unbounded_channel();
    let add_result = agent.add_app_process(&launch);
    let stop_token = CancellationToken::new();
    let process = Process {
        app: launch.app.clone(),
        tenant: launch.tenant.name.clone(),
        pid: None,
        executor,
        is_out_of_memory: false,
        stop_sender,
        stop_token: stop_token.clone(),
    };
    agent.processes.lock().insert(launch.process, process);
    agent.state_changed.notify_one();

    async move {
        let mut output = LogForwarder::start(&agent, &launch);
        let is_added = add_result.is_ok();
        let result = match add_result {
            Ok(()) => run_process(&agent, &launch, variables, &mut output, stop_requests, &stop_token).await,
            Err(error) => Err(error),
        };
        if let Err(error) = &result {
            output.append_error(&format!("firesteel: cannot start {}: {error:#}\n", launch.command.value));
        }
        let stderr_summary = output.finish_reading().await;
        if is_added {
            remove_app_process(&agent, &launch, output.get_stream_lengths().iter().sum());
        }
        let mut reason = match result {
            Ok(TerminationReason::Exited { wait_status, .. }) if wait_status != 0 => {
                TerminationReason::Exited { wait_status, stderr_excerpt: stderr_summary }
            }
            Ok(reason) => reason,
            Err(error) => TerminationReason::LaunchFailed(format!("{error:#}")),
        };
        if let TerminationReason::Exited { stderr_excerpt: error_text, .. }
        | TerminationReason::LaunchFailed(error_text) = &mut reason
            && launch.tenant.account.is_some()
            && agent.registration.enforcement.isolation == IsolationMode::Namespaces
            && let Some(hint) = isolation::explain_denied_path(&launch.tenant.name, error_text)
        {
            output.append_error(&format!("firesteel: {hint}\n"));
            *error_text = format!("{error_text}; {hint}");
        }
        output.close();
        report_termination(&agent, &launch, reason, output, &stop_token).await;
    }
}

/// Reports `reason` once `output` is in the logs, so that a client that follows a log to its end gets all of it.
async fn report_termination(
    agent: &AgentState,
    launch: &LaunchSpec,
    reason: TerminationReason,
    mut output: LogForwarder,
    stop_token: &CancellationToken,
) {
    if matches!((&launch.process_info.kind, &reason), (ProcessKind::Driver, TerminationReason::Exited { .. })) {
        stop_token.run_until_cancelled(output.wait_until_written()).await;
    }
    let _ = timeout(LOG_FLUSH_TIMEOUT, output.wait_until_written()).await;
    if output.get_stored_lengths() != output.get_stream_lengths() {
        agent.send_report(AgentToMaster::LogLengths(launch.app.clone(), launch.process, output.get_stream_lengths()));
    }
    agent.processes.lock().remove(&launch.process);
    output.mark_termination_reported();
    agent.send_report(AgentToMaster::ProcessTerminated(launch.process, reason));

    // Any remaining output is delivered after the report, if possible.
    loop {
        let stored_lengths = output.get_stored_lengths();
        let is_written = timeout(SHUTDOWN_OUTPUT_TIMEOUT, output.wait_until_written()).await.is_ok();
        if is_written || (agent.is_stopping.load(Ordering::Relaxed) && output.get_stored_lengths() == stored_lengths) {
            return;
        }
    }
}

/// Downloads the process's program and files, and runs it to completion. An error means that it could not start.
async fn run_process(
    agent: &AgentState,
    launch: &LaunchSpec,
    variables: Vec<(String, String)>,
    output: &mut LogForwarder,
    stop_requests: UnboundedReceiver<Option<Duration>>,
    stop_token: &CancellationToken,
) -> anyhow::Result<TerminationReason> {
    let prepare = async {
        let input = match &launch.stdin {
            Some(source) => Some(StdinWriter::open(agent, launch, source).await?),
            None => None,
        };
        anyhow::Ok((agent.prepare_spawn(launch, variables).await?, input))
    };
    // Only a driver's download is cancelled by a stop. If an executor's were too, an agent on a slow network would
    // never finish downloading the program of a short app.
    let (spawn, input) = tokio::select! {
        prepared = prepare => prepared?,
        () = stop_token.cancelled(), if matches!(launch.process_info.kind, ProcessKind::Driver) => return Ok(create_exit_reason(Signal::TERM.as_raw())),
    };
    let (input, stdin) = input.unzip();
    let descriptors = open_descriptors(&spawn, stdin.map(OwnedFd::from), output)?;
    let write_stdin = async {
        if let Some(mut input) = input
            && let Err(error) = input.write_input(agent, launch).await
        {
            // The pipe stays open, so that the process does not mistake the failure for the end of its input.
            return (error, input);
        }
        std::future::pending().await
    };
    let mut supervision = std::pin::pin!(supervise_process(agent, launch, spawn, descriptors, stop_requests));
    let (error, _open_input) = tokio::select! {
        biased;
        reason = &mut supervision => return reason,
        failure = write_stdin => failure,
    };
    if let Some(process) = agent.processes.lock().get(&launch.process) {
        process.request_stop(None);
    }
    supervision.await.map(|_| TerminationReason::StdinLost(error.to_string()))
}

fn create_exit_reason(wait_status: i32) -> TerminationReason {
    TerminationReason::Exited { wait_status, stderr_excerpt: String::new() }
}

fn open_descriptors(
    spawn: &SpawnSpec,
    stdin: Option<OwnedFd>,
    output: &mut LogForwarder,
) -> std::io::Result<StdioDescriptors> {
    let stdout = OwnedFd::from(output.open_pipe(LogStream::Stdout)?);
    let stderr = OwnedFd::from(output.open_pipe(LogStream::Stderr)?);
    for pipe in stdin.iter().chain([&stdout, &stderr]) {
        // A process that does not own the pipe cannot open it as `/dev/stdout`.
        fchown(pipe, spawn.user.as_ref().map(|user| user.uid), None)?;
    }
    let stdin = stdin.map_or_else(|| File::open("/dev/null").map(OwnedFd::from), Ok)?;
    Ok([stdin, stdout, stderr])
}

/// Starts the process through the supervisor, and applies `stop_requests` until the process exits.
async fn supervise_process(
    agent: &AgentState,
    launch: &LaunchSpec,
    spawn: SpawnSpec,
    descriptors: StdioDescriptors,
    mut stop_requests: UnboundedReceiver<Option<Duration>>,
) -> anyhow::Result<TerminationReason> {
    let id = launch.process;
    let supervisor = agent.get_or_start_supervisor()?;
    let mut events = supervisor.spawn_process(id, spawn, descriptors).await?;
    let executor_grace_period = agent
        .processes
        .lock()
        .get(&id)
        .and_then(|process| Some(process.executor.as_ref()?.get_shutdown_grace_period()));
    let with_executor = |action: &dyn Fn(&mut ExecutorSession) -> bool| {
        agent.processes.lock().get_mut(&id)?.executor.as_mut().map(action)
    };
    let mut subscribe_deadline = Some(Instant::now() + SUBSCRIBE_TIMEOUT);
    let mut kill_deadline = None;
    let mut has_subscribe_timed_out = false;
    loop {
        tokio::select! {
            events = events.recv() => match events {
                Some(ProcessEvent::Started { root_pid, program_pid }) => {
                    agent.processes.lock().entry(id).and_modify(|process| process.pid = Some(root_pid));
                    agent.send_report(AgentToMaster::ProcessStarted(id, program_pid));
                }
                Some(ProcessEvent::Exited(_)) if has_subscribe_timed_out => return Ok(TerminationReason::SubscribeTimedOut),
                Some(ProcessEvent::Exited(wait_status)) => return Ok(create_exit_reason(wait_status)),
                Some(ProcessEvent::LaunchFailed(reason)) => bail!(reason),
                // The supervisor was killed, and so were all of its processes.
                None => return Ok(create_exit_reason(Signal::KILL.as_raw())),
            },
            Some(grace_period) = stop_requests.recv() => {
                let is_notified = grace_period != Some(Duration::ZERO) && with_executor(&|session| {
                    session.deliver_event(Event::Shutdown);
                    session.is_subscribed()
                }) == Some(true);
                let grace_period = grace_period.or(executor_grace_period.filter(|grace_period| is_notified || *grace_period < KILL_GRACE_PERIOD)).unwrap_or(KILL_GRACE_PERIOD);
                if !is_notified && !grace_period.is_zero() && kill_deadline.is_none() {
                    supervisor.terminate_process(id);
                }
                kill_deadline = kill_deadline.into_iter().chain([Instant::now() + grace_period]).min();
            }
            () = sleep_until_deadline(kill_deadline) => {
                kill_deadline = None;
                supervisor.kill_process(id);
            }
            () = sleep_until_deadline(subscribe_deadline) => {
                subscribe_deadline = None;
                has_subscribe_timed_out = with_executor(&|session| session.is_subscribed()) == Some(false);
                if has_subscribe_timed_out {
                    supervisor.kill_process(id);
                }
            }
        }
    }
}

async fn sleep_until_deadline(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => sleep_until(deadline).await,
        None => std::future::pending().await,
    }
}

/// Undoes [`AgentState::add_app_process`] for a process that has exited after writing `output_bytes` of output.
fn remove_app_process(agent: &AgentState, launch: &LaunchSpec, output_bytes: u64) {
    agent.enforce_retention(launch, output_bytes);
    let mut apps = agent.apps.lock();
    let Some(app) = apps.get_mut(&launch.app) else { return };
    // This report must precede the termination report, which shows only a SIGKILL.
    if let Some(limit) = app.memory_limit
        && let Some(peak) = app.cgroups.poll_out_of_memory_peak(Instant::now().into_std(), launch.process, limit)
    {
        agent.send_report(AgentToMaster::MemoryLimitExceeded(launch.process, peak));
    }
    app.cgroups.remove_process(launch.process);
    app.process_count -= 1;
    app.clean_up_if_finished();
}
