//! The agent's connection to its master, which receives messages and sends reports. When the connection breaks, the
//! agent re-registers.

use super::process_registry::ProcessRegistry;
use super::report_queue::ReportQueue;
use crate::agent::AgentState;
use crate::agent_protocol::{
    Acknowledgement, AgentRegistered, AgentSnapshot, AgentToMaster, MasterToAgent, PING_INTERVAL, RegisterAgent,
    Registration, VersionInfo,
};
use anyhow::bail;
use backon::BackoffBuilder;
use firesteel_protocol::{Client, ClientError, EventStream, RETRY_BACKOFF};
use parking_lot::Mutex;
use std::time::{Duration, Instant};
use tokio::time::{sleep, timeout};

const REGISTRATION_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a stopping agent waits for the master to acknowledge its reports.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_BATCH_SIZE: usize = 256;

pub struct MasterConnection {
    /// A client with the token that the agent was started with.
    registration_client: Client,
    messages: EventStream<MasterToAgent>,
    outbox: Outbox,
    registry: Mutex<ProcessRegistry>,
}

#[derive(Default)]
struct Outbox {
    /// The reports that were taken from the agent's queue and have not been acknowledged.
    unacknowledged: Vec<AgentToMaster>,
    /// The termination reports that the master received but could not store. They are resent with the next batch.
    uncommitted: Vec<AgentToMaster>,
}

/// Registers an agent. Returns the master's `AgentRegistered` response, and the stream of the messages that follow it.
pub async fn register_agent(
    registration_client: &Client,
    registration: &Registration,
    snapshot: AgentSnapshot,
) -> Result<(EventStream<MasterToAgent>, AgentRegistered), ClientError> {
    let request = RegisterAgent { release: VersionInfo::current(), registration: registration.clone(), snapshot };
    let mut messages = registration_client.subscribe("/api/agents", &request).await?;
    match messages.next().await? {
        Some(MasterToAgent::Registered(registered)) => Ok((messages, registered)),
        _ => Err(ClientError::ConnectionLost(
            registration_client.url().into(),
            "the master did not confirm this agent's registration".into(),
        )),
    }
}

impl MasterConnection {
    pub fn new(registration_client: Client, messages: EventStream<MasterToAgent>) -> Self {
        Self { registration_client, messages, outbox: Outbox::default(), registry: Mutex::default() }
    }

    /// Passes each message of the master to `handle_message`, and re-registers after each disconnection. Returns only
    /// if the master shuts the agent down or rejects it.
    pub async fn run(
        &mut self,
        agent: &AgentState,
        mut handle_message: impl FnMut(MasterToAgent),
    ) -> anyhow::Result<()> {
        loop {
            let Self { messages, outbox, registry, .. } = self;
            let receive = async {
                while let Ok(Some(message)) = messages.next().await {
                    if let MasterToAgent::Shutdown = message {
                        return true;
                    }
                    registry.lock().record_message(&message);
                    handle_message(message);
                }
                false
            };
            let master = agent.master.lock().clone();
            let send = async {
                let mut retry_delays = RETRY_BACKOFF.build();
                loop {
                    outbox.collect_batch(&agent.reports).await;
                    let sent_at = Instant::now();
                    let result = tokio::select! {
                        result = outbox.send_batch(&master, registry) => result,
                        never = renew_driver_lease(agent, &master) => never,
                    };
                    match result {
                        Ok(()) => {
                            agent.confirm_driver_lease(sent_at);
                            retry_delays = RETRY_BACKOFF.build();
                        }
                        Err(ClientError::Unauthorized(_)) => return,
                        // If the master is unreachable, the message stream ends too, which triggers re-registration.
                        Err(_) => sleep(retry_delays.next().unwrap_or(PING_INTERVAL)).await,
                    }
                }
            };
            let is_shutdown_requested = tokio::select! {
                biased;
                is_shutdown_requested = receive => is_shutdown_requested,
                () = send => false,
            };
            if is_shutdown_requested && self.confirm_shutdown(&master).await {
                tracing::info!("this agent has been drained");
                return Ok(());
            }
            tracing::warn!(
                master = self.registration_client.url(),
                "lost the connection to the master; apps keep running while this agent reconnects"
            );
            self.reregister(agent).await?;
            tracing::info!("re-registered with the master");
        }
    }

    /// Confirms a `Shutdown` message, and returns whether the master acknowledged that. If not, the master may have
    /// marked this agent as lost in the meantime, so the agent must re-register and receive `Shutdown` again.
    async fn confirm_shutdown(&mut self, master: &Client) -> bool {
        self.outbox.unacknowledged.push(AgentToMaster::ShuttingDown);
        let result = self.outbox.send_batch(master, &self.registry).await;
        self.outbox.unacknowledged.retain(|report| !matches!(report, AgentToMaster::ShuttingDown));
        result.is_ok()
    }

    async fn reregister(&mut self, agent: &AgentState) -> anyhow::Result<()> {
        // If the administrator's token has been rotated, the state directory has the new one.
        let mut fallback_client = agent
            .state_directory
            .read_stored_token()
            .map(|token| Client::new(self.registration_client.url(), Some(token)));
        for retry_delay in RETRY_BACKOFF.build() {
            let mut snapshot =
                AgentSnapshot { apps: agent.apps.lock().keys().cloned().collect(), ..AgentSnapshot::default() };
            self.registry.lock().fill_snapshot(&mut snapshot);
            match timeout(
                REGISTRATION_TIMEOUT,
                register_agent(&self.registration_client, &agent.registration, snapshot),
            )
            .await
            {
                Ok(Ok((messages, registered))) if registered.no_auth == agent.no_auth => {
                    *agent.master.lock() = Client::new(self.registration_client.url(), Some(registered.token));
                    self.messages = messages;
                    return Ok(());
                }
                Ok(Ok(_)) => bail!("the master restarted with a different --no-auth setting; restart this agent"),
                Ok(Err(ClientError::Unauthorized(_))) if let Some(fallback_client) = fallback_client.take() => {
                    self.registration_client = fallback_client
                }
                Ok(Err(error)) if !error.is_transient() => bail!("this agent has stopped: {error}"),
                _ => {
                    agent.extend_driver_lease_if_master_is_down().await;
                    sleep(retry_delay).await;
                }
            }
        }
        unreachable!("the backoff has no limit")
    }

    /// Sends all queued reports, and waits at most `FLUSH_TIMEOUT` for the acknowledgement.
    pub async fn flush_reports(&mut self, agent: &AgentState) {
        self.outbox.unacknowledged.extend(agent.reports.take_batch(usize::MAX));
        let master = agent.master.lock().clone();
        let _ = timeout(FLUSH_TIMEOUT, self.outbox.send_batch(&master, &self.registry)).await;
    }
}

/// Pings `master` while a slow batch of reports is in flight, so that the delay does not suspend any driver.
async fn renew_driver_lease(agent: &AgentState, master: &Client) -> ! {
    loop {
        sleep(PING_INTERVAL).await;
        let sent_at = Instant::now();
        if master.post_call("/api/agents/reports", None, &Vec::<AgentToMaster>::new()).await.is_ok() {
            agent.confirm_driver_lease(sent_at);
        }
    }
}

impl Outbox {
    /// Waits up to `PING_INTERVAL` for reports to send. An empty batch serves as a ping.
    async fn collect_batch(&mut self, queue: &ReportQueue) {
        if self.unacknowledged.is_empty() {
            let _ = timeout(PING_INTERVAL, queue.wait_for_report()).await;
            self.unacknowledged = queue.take_batch(MAX_BATCH_SIZE);
        }
    }

    async fn send_batch(&mut self, master: &Client, registry: &Mutex<ProcessRegistry>) -> Result<(), ClientError> {
        self.unacknowledged.append(&mut self.uncommitted);
        let acknowledgement: Acknowledgement = master.post("/api/agents/reports", &self.unacknowledged).await?;
        for report in self.unacknowledged.drain(..) {
            match &report {
                AgentToMaster::ProcessTerminated(id, _) if acknowledgement.uncommitted_processes.contains(id) => {
                    self.uncommitted.push(report)
                }
                _ => registry.lock().record_acknowledged_report(&report),
            }
        }
        Ok(())
    }
}
