//! The views that list apps, offers, tasks and agents.

use super::components::*;
use super::request::PageRequest;
use crate::master::runtime::Runtime;
use crate::master::state::DriverState;
use crate::master::state::MasterState;
use firesteel_protocol::api::{self, AgentState, AppState, OfferState, WorkState};
use firesteel_protocol::{AppId, Count, Seconds};
use maud::{Html, html};
use std::collections::BTreeSet;

/// The row limit of a table that is not paginated.
const MAX_UNPAGED_ROWS: usize = 20;

/// Lists running apps, then queued apps, then ended apps. Within each group the newest is first.
pub fn sort_apps_by_priority(cluster: &MasterState) -> Vec<api::App> {
    let mut apps = cluster.list_apps();
    apps.reverse();
    apps.sort_by_key(|app| (app.state.has_ended(), app.state == AppState::Queued));
    apps
}

/// Whether `app` is queued, or is running without a core. An app whose driver's agent is lost does not count, because
/// it may still be running.
pub fn is_waiting(cluster: &MasterState, app: &api::App) -> bool {
    let is_driver_unreachable =
        cluster.apps.get(&app.id).is_some_and(|app| matches!(app.driver, DriverState::Unreachable { .. }));
    app.state == AppState::Queued || app.state == AppState::Running && app.reason.is_some() && !is_driver_unreachable
}

pub fn render_apps_view(runtime: &Runtime, request: &PageRequest) -> Html {
    let cluster = &runtime.state;
    let mut apps = sort_apps_by_priority(cluster);
    let search_text = request.get_parameter("search").trim().to_lowercase();
    apps.retain(|app| {
        [&app.name, &app.tenant, &app.id.0].iter().any(|text| text.to_lowercase().contains(&search_text))
    });
    let states = AppState::ALL.iter().map(ToString::to_string).chain(["waiting".into()]);
    let matches_state =
        |app: &api::App, state: &str| app.state.to_string() == state || state == "waiting" && is_waiting(cluster, app);
    let aside = html! {
        (filter_by_state(request, &mut apps, states, |_| 1, matches_state))
        form role="search" {
            input type="hidden" name="state" value=(request.get_parameter("state"));
            input type="search" name="search" value=(request.get_parameter("search")) placeholder="Name, tenant or id" aria-label="Search apps";
        }
    };
    html! { h1.visually-hidden { "Apps" } (render_card("apps", "Apps", aside, render_paginated(request, &apps, |page| render_app_table(runtime, request, page)))) }
}

pub fn render_app_table(runtime: &Runtime, request: &PageRequest, apps: &[api::App]) -> Html {
    let cluster = &runtime.state;
    let render_row = |app: &api::App| {
        let cells = [
            render_app_link(cluster, &app.id),
            render_text(&app.tenant),
            render_badge(app.state),
            render_app_status(runtime, request, app),
            render_cores(app.allocated),
            render_memory(app.allocated),
            render_text(Seconds(app.get_elapsed_seconds())),
            render_time_ago(request, app.submitted_at),
        ];
        (app.id.to_string(), cells)
    };
    render_table(
        "No apps here.",
        ["App", "~Tenant", "State", "~Status", ">Cores", "~>Memory", ">Time", "~>Submitted"],
        apps.iter().map(render_row),
    )
}

/// Renders why `app` is waiting or has failed, or else the progress of its latest running job.
fn render_app_status(runtime: &Runtime, request: &PageRequest, app: &api::App) -> Html {
    let cluster = &runtime.state;
    let is_activity_visible =
        app.state == AppState::Running && cluster.get_authorized_app(&request.caller, &app.id).is_ok();
    let running_job =
        runtime.app_histories.get_latest_activity(&app.id).filter(|_| is_activity_visible).and_then(|activity| {
            let progress = activity.compute_job_progress();
            let (id, job) = activity.jobs.iter().rfind(|(_, job)| job.state == WorkState::Running)?;
            Some((&job.action.operation, *progress.get(id)?))
        });
    match (&app.reason, running_job) {
        (Some(reason), _) => html! { span.muted.clipped title=(reason) { (render_with_links(cluster, reason)) } },
        (None, Some((action, (done_task_count, task_count)))) => {
            html! { (render_progress("running", done_task_count, task_count)) " " span.muted { (action) } }
        }
        (None, None) => render_placeholder(),
    }
}

/// Returns the label that the page shows for an offer's `state`.
fn format_offer_state(state: OfferState) -> String {
    if state == OfferState::Rescinded { "taken back".into() } else { state.to_string() }
}

pub fn render_offers_view(runtime: &Runtime, request: &PageRequest) -> Html {
    let cluster = &runtime.state;
    let outstanding = cluster.list_offers(false);
    let mut ended = Vec::from_iter(cluster.ended_offers.0.iter().rev());
    let render_row = |offer: &api::Offer| {
        let cells = [
            render_id(&offer.id),
            render_app_link(cluster, &offer.app),
            render_id(&offer.agent),
            render_badge(format_offer_state(offer.state)),
            render_cores(offer.resources),
            render_memory(offer.resources),
            render_text(Seconds(offer.held_seconds)),
            render_time_ago(request, offer.made_at),
        ];
        (offer.id.clone(), cells)
    };
    let columns = ["~Offer", "Made to", "~Agent", "Outcome", ">Cores", ">Memory", ">Held for", "~>Made"];
    let outcomes = OfferState::ALL.iter().map(|state| format_offer_state(*state));
    let filter =
        filter_by_state(request, &mut ended, outcomes, |_| 1, |offer, state| format_offer_state(offer.state) == state);
    let mut longest_held = Vec::from_iter(&outstanding);
    longest_held.sort_by(|a, b| b.held_seconds.total_cmp(&a.held_seconds));
    let inverse_offer_rows = cluster.inverse_offers.0.iter().rev().take(MAX_UNPAGED_ROWS).map(|inverse_offer| {
        let cells = [
            render_app_link(cluster, &inverse_offer.app),
            render_id(&inverse_offer.agent),
            render_cores(inverse_offer.resources),
            render_memory(inverse_offer.resources),
            render_time_ago(request, inverse_offer.sent_at),
        ];
        (inverse_offer.sequence_number.to_string(), cells)
    });
    let empty_message = "None is out now. An RDD app answers within milliseconds, so its offers are below.";
    let history = render_paginated(request, &ended, |page| {
        render_table("No offers here.", columns, page.iter().copied().map(render_row))
    });
    html! {
        h1.visually-hidden { "Offers" }
        (render_card("outstanding", "Outstanding offers", render_truncation_note(longest_held.len()), render_table(empty_message, columns, longest_held.into_iter().take(MAX_UNPAGED_ROWS).map(render_row))))
        (render_card("recent", "Recent offers", filter, history))
        @if !cluster.inverse_offers.0.is_empty() {
            (render_card("recalls", "Leases asked back for others", render_truncation_note(cluster.inverse_offers.0.len()), render_table("", ["From", "~Agent", ">Cores", ">Memory", ">Asked"], inverse_offer_rows)))
        }
    }
}

fn render_truncation_note(row_count: usize) -> Html {
    html! { @if row_count > MAX_UNPAGED_ROWS { (MAX_UNPAGED_ROWS) " of " (to_count(row_count)) } }
}

pub fn render_tasks_view(runtime: &Runtime, request: &PageRequest) -> Html {
    let cluster = &runtime.state;
    let own_apps = cluster
        .apps
        .iter()
        .filter(|(id, app)| app.state == AppState::Running && cluster.get_authorized_app(&request.caller, id).is_ok());
    let stages = own_apps.filter_map(|(app, _)| Some((app, runtime.app_histories.get_latest_activity(app)?))).flat_map(
        |(app, activity)| {
            activity
                .stages
                .iter()
                .filter(|(_, stage)| stage.state == WorkState::Running)
                .map(move |(id, stage)| (app, id, stage))
        },
    );
    let stages = Vec::from_iter(stages);
    let rows = stages.iter().take(MAX_UNPAGED_ROWS).map(|(app, id, stage)| {
        let cells = [
            render_app_link(cluster, app),
            html! { a href={ "/apps/" (app) "?job=" (stage.job) } { "Job " (stage.job) } },
            html! { a href={ "/apps/" (app) "?tab=tasks&stage=" (id) } { "Stage " (id) } " " span.optional { (render_operator(stage.get_last_operator())) } },
            render_progress(stage.state, stage.done_tasks, stage.tasks),
            render_text(Count(stage.running_tasks)),
        ];
        (format!("{app}-{id}"), cells)
    });
    let empty_message = "None of your RDD apps is running a stage. An app's page has all its jobs, stages and tasks.";
    html! {
        h1.visually-hidden { "Tasks" }
        (render_card("stages", "RDD stages running now", render_truncation_note(stages.len()), render_table(empty_message, ["App", "~Job", "Stage", "Tasks", "~>Running"], rows)))
        (render_leases(cluster, request, None))
    }
}

/// Renders the leases and command tasks of `app`, or of all apps if `app` is `None`.
pub fn render_leases(cluster: &MasterState, request: &PageRequest, app: Option<&AppId>) -> Html {
    let mut tasks = cluster.list_tasks(true);
    tasks.retain(|task| app.is_none_or(|app| task.app == *app));
    tasks.sort_by(|a, b| a.ended_at.is_some().cmp(&b.ended_at.is_some()).then(b.launched_at.total_cmp(&a.launched_at)));
    let states = BTreeSet::from_iter(tasks.iter().map(|task| task.state.to_string()).chain(["running".into()]));
    let filter = filter_by_state(request, &mut tasks, states, |_| 1, |task, state| task.state.to_string() == state);
    let render_row = |task: &api::Task| {
        let cells = [
            html! { span.name { (task.name) } " " span.optional { (render_id(&task.id)) } },
            render_app_link(cluster, &task.app),
            render_id(&task.agent),
            render_badge(task.state),
            render_cores(task.resources),
            render_memory(task.resources),
            render_text(Seconds(task.ended_at.unwrap_or(request.now) - task.launched_at)),
            render_time_ago(request, task.launched_at),
        ];
        (format!("{}-{}-{}", task.app, task.id, task.launched_at), cells)
    };
    let columns = ["Task", "App", "~Agent", "State", ">Cores", "~>Memory", ">Time", "~>Launched"];
    render_card(
        "leases",
        "Leases and command tasks",
        filter,
        render_paginated(request, &tasks, |page| render_table("No tasks here.", columns, page.iter().map(render_row))),
    )
}

/// Lists connected but unhealthy agents first, then healthy, lost and stopped agents.
pub fn sort_agents_by_priority(cluster: &MasterState) -> Vec<api::Agent> {
    let mut agents = cluster.list_all_agents();
    agents.sort_by_key(|agent| {
        (agent.state == AgentState::Stopped, agent.state == AgentState::Lost, agent.state == AgentState::Healthy)
    });
    agents
}

pub fn render_agents_view(runtime: &Runtime, request: &PageRequest) -> Html {
    let cluster = &runtime.state;
    let mut agents = sort_agents_by_priority(cluster);
    agents.retain(|agent| agent.id.starts_with(request.get_parameter("id")));
    let filter =
        filter_by_state(request, &mut agents, AgentState::ALL, |_| 1, |agent, state| agent.state.to_string() == state);
    html! { h1.visually-hidden { "Agents" } (render_pools(cluster)) (render_card("agents", "Agents", filter, render_paginated(request, &agents, |page| render_agent_table(request, page)))) }
}

/// Renders the autoscaler's pools, or nothing if there are none.
pub fn render_pools(cluster: &MasterState) -> Html {
    let render_row = |pool: &api::Pool| {
        let problem = html! { span.prose {
            @if let Some(problem) = &pool.status_message { span.error-text { (problem) } } @else { (render_placeholder()) }
            @if let Some(seconds) = pool.retry_seconds { " · next try in " (Seconds(seconds.ceil())) }
        } };
        let counts =
            [pool.pending_jobs, pool.running_jobs, pool.max_agents].map(|number| render_text(to_count(number)));
        let [pending, running, max_agents] = counts;
        (
            pool.name.clone(),
            [render_text(&pool.name), render_text(pool.job_resources), pending, running, max_agents, problem],
        )
    };
    let rows = Vec::from_iter(cluster.iter_live_pools().map(render_row));
    let columns = ["Pool", "~Each agent", ">Pending", ">Running", "~>Most", "Problem"];
    html! { @if !rows.is_empty() { (render_card("pools", "Autoscaling", html! {}, render_table("", columns, rows))) } }
}

/// Renders the agent's state, with the time and reason of its departure if it has left.
fn render_agent_health(request: &PageRequest, agent: &api::Agent) -> Html {
    html! {
        (render_badge(agent.state))
        @if agent.draining && agent.state != AgentState::Draining { " " (render_badge(AgentState::Draining)) }
        @if let Some(left_at) = agent.left_at { " " (render_time_ago(request, left_at)) }
        @if let Some(reason) = &agent.reason { span.prose.muted { (reason) } }
    }
}

pub fn render_agent_table(request: &PageRequest, agents: &[api::Agent]) -> Html {
    let render_row = |agent_info: &api::Agent| {
        let api::Agent { id: agent, hostname, address, state, job, total, used, offered, .. } = agent_info;
        let render_usage = |[used, offered, total]: [u64; 3], label: String| {
            if state.has_left() {
                return render_placeholder();
            }
            html! { span.progress { (render_bar(&[("used", compute_fraction(used, total)), ("offered", compute_fraction(offered, total))])) span { (label) } } }
        };
        let cells = [
            html! { span.name { (hostname) } " " (render_id(agent)) @if let Some(job) = job { " " span.optional.muted { (job) } } },
            render_id(address),
            render_agent_health(request, agent_info),
            agent_info.enforcement.map_or_else(render_placeholder, |modes| render_text(modes.describe_limits())),
            agent_info.enforcement.map_or_else(render_placeholder, |modes| render_text(modes.isolation)),
            render_usage(
                [used, offered, total].map(|resources| resources.cpu_millis),
                format!("{} of {}", used.cpus(), total.cpus()),
            ),
            render_usage(
                [used, offered, total].map(|resources| resources.memory_millis),
                format!("{} of {}", used.memory(), total.memory()),
            ),
        ];
        (agent.clone(), cells)
    };
    render_table(
        "No agents here. Start one with: firesteel agent",
        ["Agent", "~Address", "Health", "~Limits", "~Isolation", "Cores", "~Memory"],
        agents.iter().map(render_row),
    )
}
