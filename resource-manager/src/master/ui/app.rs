//! The page of one app: its status, its summary and its tabs.

use super::components::*;
use super::request::PageRequest;
use super::{dag, job_tables, layout, listings, log, timeline};
use crate::master::http::{Master, ResolvedAppId};
use crate::master::runtime::Runtime;
use crate::master::state::MasterState;
use crate::web::ApiError;
use axum::response::{IntoResponse, Redirect, Response};
use firesteel_protocol::activity::Activity;
use firesteel_protocol::api::{self, AppState, WorkState};
use firesteel_protocol::{Count, Seconds};
use maud::{Html, html};

pub async fn show_app(master: Master, request: PageRequest, resolved_id: Result<ResolvedAppId, ApiError>) -> Response {
    let view = async {
        let ResolvedAppId(id) = resolved_id?;
        let app = master.lock().describe_app_in_detail(&request.caller, &id)?;
        let log = match request.get_parameter("tab") {
            "" | "logs" => log::render_logs(&master, &request, &app),
            _ => html! {},
        };
        let mut runtime = master.lock();
        let history_result = runtime.load_app_history(&request.caller, &id);
        Ok(layout::render_page(
            &request,
            &format!("{} ({})", app.name, app.state),
            render_content(&runtime, &request, &app, history_result, log),
        ))
    };
    view.await.unwrap_or_else(|error| layout::render_error_page(&request, error))
}

pub async fn kill_app(master: Master, request: PageRequest, ResolvedAppId(id): ResolvedAppId) -> Response {
    match master.kill_app(&request.caller, &id) {
        Ok(()) => Redirect::to(&format!("/apps/{id}")).into_response(),
        Err(error) => layout::render_error_page(&request, error),
    }
}

fn render_content(
    runtime: &Runtime,
    request: &PageRequest,
    app: &api::App,
    history_result: Result<(), ApiError>,
    log: Html,
) -> Html {
    let cluster = &runtime.state;
    let is_own = cluster.get_authorized_app(&request.caller, &app.id).is_ok();
    let drivers = if history_result.is_ok() { runtime.app_histories.get_reports(&app.id) } else { &[] };
    let selected_report =
        drivers.iter().find(|report| report.driver == request.get_parameter("driver")).or(drivers.last());
    let activity = selected_report.map(|report| &report.activity);
    let totals = activity.map(|activity| activity.totals).unwrap_or_default();
    let tabs = [
        ("", "Overview", None, true),
        ("jobs", "Jobs", Some(totals.jobs), activity.is_some()),
        ("stages", "Stages", Some(totals.stages), activity.is_some()),
        ("tasks", "Tasks", Some(totals.succeeded_tasks.saturating_add(totals.failed_tasks)), activity.is_some()),
        ("leases", "Leases", None, true),
        ("logs", "Logs", None, is_own),
    ];
    let driver_options = drivers.iter().enumerate().map(|(index, report)| {
        (if index + 1 == drivers.len() { "" } else { &report.driver }, format!("Driver {}", index + 1))
    });
    html! {
        (render_heading(cluster, app, is_own))
        (render_notice(cluster, app, activity))
        (render_summary(request, app, activity))
        div.tabs #tabs {
            nav aria-label="Views of this app" {
                @for (tab, name, count, _) in tabs.into_iter().filter(|(.., is_shown)| *is_shown) {
                    a data-key=(tab) href=(request.build_tab_url(tab, &[])) aria-current=[(tab == request.get_parameter("tab")).then_some("page")] {
                        (name) @if let Some(count) = count { " " small { (Count(count)) } }
                    }
                }
            }
            @if drivers.len() > 1 { (render_choices(request, "driver", driver_options)) }
        }
        @match (request.get_parameter("tab"), activity, history_result) {
            ("leases", ..) => (listings::render_leases(cluster, request, Some(&app.id))),
            _ if !is_own => p.card.empty #private { "Its command, jobs and logs are for tenant " (app.tenant) " to see." },
            ("logs", ..) => (log),
            (.., Err(ApiError(_, reason))) => { p.card.empty #unreadable { (reason) } (log) }
            ("jobs", Some(activity), _) => (job_tables::render_jobs(request, activity)),
            ("stages", Some(activity), _) => (job_tables::render_stages(request, activity)),
            ("tasks", Some(activity), _) => (job_tables::render_tasks(request, activity)),
            (_, Some(activity), _) => { (render_overview_tab(request, activity)) (log) }
            ("", None, _) => (log),
            (_, None, _) => p.card.empty #no-jobs { "It has reported no RDD jobs." },
        }
    }
}

fn render_heading(cluster: &MasterState, app: &api::App, is_own: bool) -> Html {
    html! {
        div.heading #heading {
            div {
                h1 { (app.name) } (render_badge(app.state))
                p.muted { (render_id(&app.id)) " · tenant " b { (app.tenant) } @if let Some(reason) = &app.retry_reason { " · attempt " (app.attempts) ", after one that " (reason) } }
            }
            @if is_own && !app.state.has_ended() {
                @if cluster.apps.get(&app.id).is_some_and(|app| app.is_killed) {
                    span.muted { "Stopping…" }
                } @else {
                    details #kill {
                        summary.button { "Kill" }
                        form.card method="post" action={ "/apps/" (app.id) "/kill" } {
                            p { "This ends the app and all its executors." }
                            button.danger { "Kill this app" }
                        }
                    }
                }
            }
        }
        @if let Some(command) = &app.command { pre.command #command tabindex="0" { (command) } }
    }
}

fn render_notice(cluster: &MasterState, app: &api::App, activity: Option<&Activity>) -> Html {
    let failed_job =
        activity.and_then(|activity| activity.jobs.iter().rfind(|(_, job)| job.state == WorkState::Failed));
    let reason = app.reason.as_deref().unwrap_or_default();
    html! {
        @if app.state == AppState::Failed {
            section.notice.failed #cause role="alert" {
                h2 { "Failed: " (reason) }
                @if let Some(cause) = &app.cause { pre { (cause) } }
            }
        } @else if listings::is_waiting(cluster, app) {
            section.notice #waiting { h2 { "Waiting" } p { (render_with_links(cluster, reason)) } }
        } @else if app.state == AppState::Running && app.reason.is_some() {
            section.notice #agent-lost { h2 { "Agent lost" } p { (render_with_links(cluster, reason)) } }
        } @else if let Some((id, job)) = failed_job {
            section.notice #failed-job { h2 { "Job " (id) " failed" } pre { (job.error.as_deref().unwrap_or_default()) } }
        }
    }
}

fn render_summary(request: &PageRequest, app: &api::App, activity: Option<&Activity>) -> Html {
    let mut summary_fields = vec![
        ("Submitted", render_time_ago(request, app.submitted_at)),
        ("Time", render_text(Seconds(app.get_elapsed_seconds()))),
    ];
    match app.state.has_ended() {
        true => summary_fields.push(("Exit code", render_optional(app.exit_code))),
        false => summary_fields
            .extend([("Cores", render_text(app.allocated.cpus())), ("Memory", render_memory(app.allocated))]),
    }
    if let Some(Activity { totals, .. }) = activity {
        let failed_task_count = totals.failed_tasks;
        summary_fields.extend([
            ("Tasks done", html! { (Count(totals.succeeded_tasks)) @if failed_task_count > 0 { " " small.error-text { (Count(failed_task_count)) " failed" } } }),
            ("Shuffled", render_bytes(totals.shuffled_bytes)),
            ("Spilled", render_bytes(totals.spilled_bytes)),
        ]);
    }
    html! { dl.card.facts #facts { @for (name, value) in summary_fields { div data-key=(name) { dt { (name) } dd { (value) } } } } }
}

/// Renders the overview tab: one job's graph and stages, the timeline, and the cached RDDs. The timeline covers only
/// that job if the URL names it, and all jobs otherwise.
fn render_overview_tab(request: &PageRequest, activity: &Activity) -> Html {
    let requested_job = request.parse_parameter("job").filter(|id| activity.jobs.contains_key(id));
    let find_latest_job = |state| activity.jobs.iter().rfind(|(_, job)| job.state == state).map(|(id, _)| *id);
    let find_largest_job = || {
        activity
            .compute_job_progress()
            .into_iter()
            .filter(|(id, _)| activity.jobs.contains_key(id))
            .max_by_key(|(_, (_, tasks))| *tasks)
    };
    let job = requested_job
        .or(find_latest_job(WorkState::Running))
        .or(find_latest_job(WorkState::Failed))
        .or_else(|| Some(find_largest_job()?.0));
    let is_shown =
        |stage| requested_job.is_none() || activity.stages.get(&stage).map(|stage| stage.job) == requested_job;
    html! {
        @if requested_job.is_none() && !request.get_parameter("job").is_empty() { p.notice #no-such-job { "Job " (request.get_parameter("job")) " is not in this app's history." } }
        @if let Some(job) = job { (dag::render_job_graph(request, activity, job)) (job_tables::render_job_stages(request, activity, job)) }
        (timeline::render_timeline(request, activity, requested_job.map(|job| format!("job {job}")), is_shown))
        (job_tables::render_cached_rdds(activity))
    }
}
