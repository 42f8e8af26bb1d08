//! The `join-token` and `drain` commands, which add and remove hosts.

use anyhow::{Context, ensure};
use firesteel_protocol::api::{Agent, AgentState, Drain, Invitation};
use firesteel_protocol::{Client, MASTER_VARIABLE, TOKEN_VARIABLE};
use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};
use std::time::{Duration, Instant};

const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// A drain that takes longer than this prints what it is waiting for.
const DRAIN_NOTICE_DELAY: Duration = Duration::from_secs(3);
/// An agent reconnects within this time after a broken connection, so a drain does not fail before it has passed.
const AGENT_RECONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const ALL_AGENTS_PATH: &str = "/api/agents?all=true";

pub async fn print_join_token(master: &Client, replace: bool, as_command: bool) -> anyhow::Result<()> {
    let Invitation { master, token, .. } =
        if replace { master.post("/api/join-token", &()).await? } else { master.get("/api/join-token").await? };
    let command =
        format!("{MASTER_VARIABLE}={} {TOKEN_VARIABLE}={} firesteel agent", shlex::try_quote(&master)?, token.reveal());
    Ok(writeln!(io::stdout(), "{}", if as_command { &command } else { token.reveal() })?)
}

/// Drains the agent whose id starts with `name`, or every agent on the host `name`. Succeeds once each connected agent
/// has confirmed that it is exiting. Lost agents must confirm only if no selected agent is connected.
pub async fn drain_agents(master: &Client, name: &str, deadline: Option<Duration>) -> anyhow::Result<()> {
    let selected_agents = select_agents(master.list(ALL_AGENTS_PATH).await?, name)?;
    let has_connected_agent = selected_agents.iter().any(|agent| !agent.state.has_left());
    let request = Drain { deadline_seconds: deadline.map(|deadline| deadline.as_secs_f64()) };
    let mut pending_ids = BTreeSet::new();
    for Agent { id, state, .. } in selected_agents {
        master.post::<Agent>(&format!("/api/agents/{id}/drain"), &request).await?;
        if has_connected_agent && state.has_left() {
            crate::print_status(format_args!("{id} was already lost, and receives no work if it reconnects"));
        } else {
            pending_ids.insert(id);
        }
    }
    let start = Instant::now();
    let mut has_printed_notice = false;
    let mut lost_since = BTreeMap::new();
    loop {
        let agents: Vec<Agent> =
            master.list(ALL_AGENTS_PATH).await.context("the drain continues, but its result is unknown")?;
        for agent in agents.iter().filter(|agent| agent.state == AgentState::Stopped) {
            if pending_ids.remove(&agent.id) {
                crate::print_status(format_args!("{} is drained, and has left", agent.id));
            }
        }
        if pending_ids.is_empty() {
            return Ok(());
        }
        let is_connected = |id: &String| agents.iter().any(|agent| agent.id == *id && !agent.state.has_left());
        lost_since.retain(|id, _| !is_connected(id));
        for id in pending_ids.iter().filter(|id| !is_connected(id)) {
            lost_since.entry(id.clone()).or_insert_with(Instant::now);
        }
        ensure!(
            !pending_ids
                .iter()
                .all(|id| lost_since.get(id).is_some_and(|since| since.elapsed() > AGENT_RECONNECT_TIMEOUT)),
            "the drain is not confirmed by {}: the master has lost the agent, whose processes may still be running; \
             it stays draining, and receives no work if it reconnects",
            Vec::from_iter(pending_ids).join(", ")
        );
        if start.elapsed() > DRAIN_NOTICE_DELAY && !std::mem::replace(&mut has_printed_notice, true) {
            crate::print_status(format_args!(
                "waiting for the agent's drivers and commands to finish, for its blocks to migrate, and for its confirmation; \
                 use --deadline to kill what still runs"
            ));
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

/// Returns the connected and lost `agents` that `name` selects.
fn select_agents(mut agents: Vec<Agent>, name: &str) -> anyhow::Result<Vec<Agent>> {
    agents.retain(|agent| agent.state != AgentState::Stopped);
    if agents.iter().any(|agent| agent.hostname == name) {
        agents.retain(|agent| agent.hostname == name);
    } else {
        let prefix = name.trim_start_matches("agent-");
        agents.retain(|agent| !prefix.is_empty() && agent.id.trim_start_matches("agent-").starts_with(prefix));
        ensure!(!agents.is_empty(), "no agent or host is named {name:?}; `firesteel agents` lists them");
        ensure!(agents.len() == 1, "{} agent ids start with {name:?}; use a longer prefix", agents.len());
    }
    Ok(agents)
}
