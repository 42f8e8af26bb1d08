//! The `apps`, `agents`, `executors`, `offers`, `tasks` and `tenants` commands, which print tables or JSON.

use comfy_table::{Table, presets};
use firesteel_protocol::api::{self, Agent, AgentState, App, Executor, Offer, Task, Tenant};
use firesteel_protocol::{Client, Seconds, sanitize_text};
use serde::{Serialize, de::DeserializeOwned};
use std::io::{self, Write};

pub trait TableRow: Serialize + DeserializeOwned {
    /// The path of the collection, relative to `/api`.
    const API_PATH: &str;
    const COLUMNS: &[&str];

    fn format_cells(&self) -> Vec<String>;
}

macro_rules! impl_table_row {
    ($($type:ident $name:literal |$row:ident| { $($column:literal: $cell:expr),* $(,)? })*) => {$(
        impl TableRow for $type {
            const API_PATH: &str = $name;
            const COLUMNS: &[&str] = &[$($column),*];

            fn format_cells(&self) -> Vec<String> {
                let $row = self;
                vec![$($cell.to_string()),*]
            }
        }
    )*};
}

fn format_optional(value: &Option<impl ToString>) -> String {
    value.as_ref().map(ToString::to_string).unwrap_or_default()
}

/// Describes why and since when `agent` is unreachable, lost or stopped.
fn describe_agent_state(agent: &Agent) -> String {
    let age = agent.left_at.map(|left_at| format!("{} ago", Seconds((api::now() - left_at).round())));
    let draining = (agent.draining && agent.state != AgentState::Draining).then(|| "draining".to_string());
    Vec::from_iter([agent.reason.clone(), age, draining].into_iter().flatten()).join(", ")
}

pub fn format_percent(fraction: f64) -> String {
    format!("{:.0}%", fraction * 100.0)
}

impl_table_row! {
    Tenant "tenants" |tenant| {
        "NAME": tenant.name, "WEIGHT": tenant.settings.weight.unwrap_or(1.0), "HOLDS": tenant.allocated,
        "SHARE": format_percent(tenant.share), "FAIR": format_percent(tenant.fair_share),
        "MIN CPUS": format_optional(&tenant.settings.min_cpus), "MIN MEMORY": format_optional(&tenant.settings.min_mem),
        "MAX CPUS": format_optional(&tenant.settings.max_cpus), "MAX MEMORY": format_optional(&tenant.settings.max_mem),
        "USER": format_optional(&tenant.settings.user), "TOKEN": if tenant.has_token { "yes" } else { "no" },
        "READ-ONLY": tenant.settings.read_only.join(" "), "READ-WRITE": tenant.settings.read_write.join(" "),
    }
    App "apps" |app| {
        "ID": app.id, "NAME": app.name, "TENANT": app.tenant, "STATE": app.state, "CPUS": app.allocated.cpus(),
        "MEMORY": app.allocated.memory(), "EXIT": format_optional(&app.exit_code), "REASON": format_optional(&app.reason),
    }
    Agent "agents" |agent| {
        "ID": agent.id, "HOST": agent.hostname, "ADDRESS": agent.address.rsplit_once(':').unwrap_or_default().0,
        "STATE": agent.state, "TOTAL": agent.total, "USED": agent.used, "OFFERED": agent.offered,
        "LIMITS": format_optional(&agent.enforcement.map(|modes| modes.describe_limits())),
        "ISOLATION": format_optional(&agent.enforcement.map(|modes| modes.isolation)),
        "REASON": describe_agent_state(agent),
    }
    Executor "executors" |executor| {
        "ID": executor.id, "APP": executor.app, "AGENT": executor.agent, "PID": executor.pid,
        "CPUS": executor.allocated.cpus(), "MEMORY": executor.allocated.memory(),
    }
    Offer "offers" |offer| {
        "ID": offer.id, "APP": offer.app, "AGENT": offer.agent, "STATE": offer.state,
        "CPUS": offer.resources.cpus(), "MEMORY": offer.resources.memory(), "HELD": Seconds(offer.held_seconds),
    }
    Task "tasks" |task| {
        "ID": task.id, "NAME": task.name, "APP": task.app, "AGENT": task.agent, "EXECUTOR": format_optional(&task.executor),
        "STATE": task.state, "CPUS": task.resources.cpus(), "MEMORY": task.resources.memory(),
    }
}

pub async fn print_listing<T: TableRow>(master: &Client, all: bool, json: bool) -> anyhow::Result<()> {
    let rows: Vec<T> = master.list(&format!("/api/{}?all={all}", T::API_PATH)).await?;
    let text = if json { serde_json::to_string_pretty(&rows)? } else { format_listing(&rows) };
    Ok(writeln!(io::stdout(), "{text}")?)
}

pub fn format_listing<T: TableRow>(rows: &[T]) -> String {
    format_table(T::COLUMNS, rows.iter().map(T::format_cells))
}

pub fn format_table(header: &[&str], rows: impl IntoIterator<Item: IntoIterator<Item = String>>) -> String {
    let (mut table, rows) = (Table::new(), rows.into_iter());
    let rows = rows.map(|cells| Vec::from_iter(cells.into_iter().map(|cell| sanitize_text(&cell, usize::MAX))));
    table.load_style(presets::NOTHING).set_header(header).add_rows(rows);
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt()
}
