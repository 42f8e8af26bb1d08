//! The cluster overview, which is the status page's home view.

use super::components::*;
use super::request::PageRequest;
use super::{listings, shares};
use crate::master::runtime::Runtime;
use crate::master::state::MasterState;
use firesteel_protocol::api::{AgentState, AppState, Capacity};
use firesteel_protocol::{Resources, Seconds};
use maud::{Html, html};
use std::collections::BTreeMap;

/// The row limit of each table. A link leads to the full listing.
const MAX_ROWS: usize = 8;

pub fn render_overview(runtime: &Runtime, request: &PageRequest) -> Html {
    let cluster = &runtime.state;
    let capacity = cluster.compute_capacity();
    let agents = listings::sort_agents_by_priority(cluster);
    let mut apps = listings::sort_apps_by_priority(cluster);
    let count_apps = |state| apps.iter().filter(|app| app.state == state).count();
    let live_count = count_apps(AppState::Running) + count_apps(AppState::Queued);
    let failed_count = count_apps(AppState::Failed);
    let healthy_count = agents.iter().filter(|agent| agent.state == AgentState::Healthy).count();
    let unhealthy = agents.iter().filter(|agent| !matches!(agent.state, AgentState::Healthy | AgentState::Stopped));
    let mut unhealthy_counts = BTreeMap::<String, usize>::new();
    for agent in unhealthy {
        *unhealthy_counts.entry(agent.state.to_string()).or_default() += 1;
    }
    let unhealthy = Vec::from_iter(
        unhealthy_counts.iter().map(|(state, agent_count)| format!("{} {state}", to_count(*agent_count))),
    );
    let mut queue = Vec::from_iter(apps.extract_if(.., |app| listings::is_waiting(cluster, app)));
    queue.reverse();
    let waiting_rows = queue.iter().take(MAX_ROWS).map(|app| {
        let reason =
            html! { span.prose { (render_with_links(cluster, app.reason.as_deref().unwrap_or("about to start"))) } };
        (
            app.id.to_string(),
            [
                render_app_link(cluster, &app.id),
                render_text(&app.tenant),
                render_text(Seconds(app.get_elapsed_seconds())),
                reason,
            ],
        )
    });
    let render_see_all_link =
        |path: &str, row_count: usize| html! { a href=(path) { "See all " (to_count(row_count)) } };
    html! {
        h1.visually-hidden { "Cluster" }
        div.tiles #capacity {
            (render_resource_tile("CPU", capacity, |resources| resources.cpu_millis, |resources| resources.cpus().to_string(), " cores"))
            (render_resource_tile("Memory", capacity, |resources| resources.memory_millis, |resources| resources.memory().to_string(), ""))
            a.card.tile href="/apps" {
                h2 { "Apps" }
                p.figure { (to_count(live_count - queue.len())) small { " running" } }
                p.muted { (to_count(queue.len())) " waiting · " span.error-text[failed_count > 0] { (to_count(failed_count)) " failed" } }
            }
            a.card.tile href="/agents" {
                h2 { "Agents" }
                p.figure { (to_count(healthy_count)) small { " healthy" } }
                p.muted {
                    @if !unhealthy.is_empty() { @for (index, label) in unhealthy.iter().enumerate() { @if index > 0 { " · " } span.error-text.nowrap { (label) } } }
                    @else if healthy_count > 0 { "All are answering" }
                    @else if agents.is_empty() { "None has joined" }
                    @else { "All have stopped" }
                }
            }
        }
        @if cluster.apps.is_empty() {
            (render_getting_started(cluster, request))
        } @else {
            @if !queue.is_empty() {
                (render_card("queue", "Queue", render_see_all_link("/apps?state=waiting", queue.len()), render_table("", ["App", "~Tenant", "~>Age", "Why it waits"], waiting_rows)))
            }
            (shares::render_shares(cluster, request))
            (render_card("apps", "Apps", render_see_all_link("/apps", cluster.apps.len()), listings::render_app_table(runtime, request, &apps[..MAX_ROWS.min(apps.len())])))
        }
        (listings::render_pools(cluster))
        (render_card("agents", "Agents", render_see_all_link("/agents", agents.len()), listings::render_agent_table(request, &agents[..MAX_ROWS.min(agents.len())])))
    }
}

fn render_resource_tile(
    name: &str,
    capacity: Capacity,
    get_amount: fn(Resources) -> u64,
    format_amount: fn(Resources) -> String,
    unit: &str,
) -> Html {
    let Capacity { total, used, offered, free, unavailable } = capacity;
    let compute_fraction = |resources| compute_fraction(get_amount(resources), get_amount(total));
    html! {
        section.card.tile.wide {
            h2 { (name) }
            p.figure { (format_amount(used)) small { " of " (format_amount(total)) (unit) } }
            (render_bar(&[("used", compute_fraction(used)), ("offered", compute_fraction(offered)), ("unavailable", compute_fraction(unavailable))]))
            p.legend { @for (class, resources) in [("used", used), ("offered", offered), ("free", free)] {
                span { i class=(class) {} (format_amount(resources)) " " (class) }
            } @if get_amount(unavailable) > 0 {
                span title="Unused on agents that are draining or unreachable" { i.unavailable {} (format_amount(unavailable)) " unavailable" }
            } }
        }
    }
}

fn render_getting_started(cluster: &MasterState, request: &PageRequest) -> Html {
    html! {
        section.card.welcome #first-app {
            h2 { "Submit your first app" }
            p.muted { "It will show up here, with its offers, stages and tasks, as soon as it starts." }
            ol {
                @if cluster.agents.is_empty() && cluster.iter_live_pools().next().is_none() { li { "Start an agent, to offer this machine's cores" pre { "firesteel agent" } } }
                li { "Run an example" pre { "firesteel submit firesteel example sleep 200 100" } }
                li { "Or send it with curl" pre {
                    "curl -H \"Authorization: Bearer $(firesteel token)\" " (request.master_address) "/api/apps \\\n"
                    r#"  -d '{"command": ["firesteel", "example", "sleep", "200", "100"]}'"#
                } }
                li { "Then write your own" pre {
                    "firesteel new my-app && cd my-app\ncargo build --release\nfiresteel submit target/release/my-app src/main.rs"
                } }
            }
        }
    }
}
