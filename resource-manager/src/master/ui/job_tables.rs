//! The tables of an RDD app's jobs, stages, tasks and cached RDDs.

use super::components::*;
use super::request::PageRequest;
use super::timeline::{self, LabeledAttempt};
use firesteel_protocol::activity::{Activity, CachedRdd, Job, Skew, Stage};
use firesteel_protocol::api::WorkState;
use firesteel_protocol::{Count, Seconds, Size};
use maud::{Html, html};

/// The row limit of a table on the overview tab.
const MAX_OVERVIEW_ROWS: usize = 15;
const MAX_BLOCK_LOCATIONS: usize = 8;

/// Renders a footnote if the history retains only `listed_count` of `total_count` items.
fn render_omission_note(listed_count: usize, total_count: u64, item_name: &str) -> Html {
    html! { @if (listed_count as u64) < total_count { p.footnote data-key="omitted" { "History keeps " (to_count(listed_count)) " of " (Count(total_count)) " " (item_name) "." } } }
}

pub fn render_jobs(request: &PageRequest, activity: &Activity) -> Html {
    let mut jobs = Vec::from_iter(activity.jobs.iter().rev());
    let done = activity.compute_job_progress();
    let filter =
        filter_by_state(request, &mut jobs, WorkState::ALL, |_| 1, |(_, job), state| job.state.to_string() == state);
    let render_row = |(id, job): &(&u64, &Job)| {
        let (done, task_count) = done.get(id).copied().unwrap_or_default();
        let cells = [
            html! { a href=(request.build_tab_url("", &[("job", &id.to_string())])) { "Job " (id) } },
            html! {
                (render_operator(&job.action))
                @if let Some(description) = &job.description { span.prose.muted { (description) } }
                @if let Some(error) = &job.error { span.prose.error-text { (error) } }
            },
            render_badge(job.state),
            render_progress(job.state, done, task_count),
            render_text(Seconds(job.ended_at.unwrap_or(request.now) - job.started_at)),
            render_time_ago(request, job.started_at),
        ];
        (id.to_string(), cells)
    };
    let columns = ["Job", "Action", "State", "~Tasks", ">Time", "~>Started"];
    let list =
        render_paginated(request, &jobs, |page| render_table("No jobs here.", columns, page.iter().map(render_row)));
    render_card(
        "jobs",
        "Jobs",
        filter,
        html! { (list) (render_omission_note(activity.jobs.len(), activity.totals.jobs, "jobs")) },
    )
}

pub fn render_stages(request: &PageRequest, activity: &Activity) -> Html {
    let mut stages = sort_newest_first(activity.stages.iter());
    let filter = filter_by_state(
        request,
        &mut stages,
        WorkState::ALL,
        |_| 1,
        |(_, stage), state| stage.state.to_string() == state,
    );
    let list = render_paginated(request, &stages, |page| render_stage_table(request, page));
    render_card(
        "stages",
        "Stages",
        filter,
        html! { (list) (render_omission_note(activity.stages.len(), activity.totals.stages, "stages")) },
    )
}

pub fn render_job_stages(request: &PageRequest, activity: &Activity, job: u64) -> Html {
    let mut stages = sort_newest_first(activity.stages.iter().filter(|(_, stage)| stage.job == job));
    stages.reverse();
    // For a job with many stages, show the window around the first stage that has not succeeded.
    let current_index =
        stages.iter().position(|(_, stage)| stage.state != WorkState::Succeeded).unwrap_or(stages.len());
    let start = current_index.saturating_sub(MAX_OVERVIEW_ROWS / 2).min(stages.len().saturating_sub(MAX_OVERVIEW_ROWS));
    let see_all_link =
        html! { a href=(request.build_tab_url("stages", &[])) { "See all " (Count(activity.totals.stages)) } };
    render_card(
        "job-stages",
        &format!("Stages of job {job}"),
        see_all_link,
        render_stage_table(request, &stages[start..stages.len().min(start + MAX_OVERVIEW_ROWS)]),
    )
}

/// Sorts `stages` by job and then by start time, newest first. Stage ids would give the wrong order, because a stage
/// gets its id before its parents do.
fn sort_newest_first<'a>(stages: impl Iterator<Item = (&'a u64, &'a Stage)>) -> Vec<(&'a u64, &'a Stage)> {
    let mut stages = Vec::from_iter(stages);
    let get_start_time = |stage: &Stage| stage.started_at.unwrap_or(f64::MAX);
    stages.sort_by(|(_, a), (_, b)| b.job.cmp(&a.job).then(get_start_time(b).total_cmp(&get_start_time(a))));
    stages
}

fn render_stage_table(request: &PageRequest, stages: &[(&u64, &Stage)]) -> Html {
    let render_row = |(id, stage): &(&u64, &Stage)| {
        let cells = [
            html! { a href=(request.build_tab_url("tasks", &[("stage", &id.to_string())])) { "Stage " (id) } },
            render_operator(stage.get_last_operator()),
            render_badge(stage.state),
            html! {
                (render_progress(stage.state, stage.done_tasks, stage.tasks))
                @if stage.failed_tasks > 0 { " " small.error-text { (Count(stage.failed_tasks)) " failed" } }
            },
            render_optional(stage.get_elapsed_seconds(request.now).map(Seconds)),
            render_skew(stage.task_seconds, 0.1, |seconds| Seconds(seconds).to_string()),
            render_skew(stage.task_read_bytes, 1e6, |bytes| Size(bytes as u64).to_string()),
            render_bytes(stage.bytes.shuffled),
            render_bytes(stage.bytes.spilled),
        ];
        (id.to_string(), cells)
    };
    let columns = [
        "Stage",
        "~Ends with",
        "State",
        "Tasks",
        ">Time",
        ">Median · largest task",
        "~>Median · largest read",
        "~>Shuffled",
        "~>Spilled",
    ];
    render_table("No stages here.", columns, stages.iter().map(render_row))
}

/// Renders the median and the maximum. The maximum is highlighted if it exceeds three times the median, and exceeds the
/// median by more than `min_difference`.
fn render_skew(Skew { median, largest }: Skew, min_difference: f64, format_value: fn(f64) -> String) -> Html {
    let is_skewed = largest > (3.0 * median).max(median + min_difference);
    html! {
        @if largest > 0.0 { (format_value(median)) span.faint { " · " } span.skewed[is_skewed] { (format_value(largest)) } } @else { (render_placeholder()) }
    }
}

pub fn render_tasks(request: &PageRequest, activity: &Activity) -> Html {
    let stage = request.parse_parameter::<u64>("stage");
    let is_shown = |id| stage.is_none_or(|stage| stage == id);
    let mut tasks = timeline::label_attempts(activity, request.now, is_shown);
    tasks.reverse();
    if request.get_parameter("order") == "slowest" {
        let get_duration = |attempt: &LabeledAttempt| if attempt.task.count == 1 { attempt.task.seconds } else { 0.0 };
        tasks.sort_by(|a, b| get_duration(b).total_cmp(&get_duration(a)));
    }
    let states = WorkState::ALL.iter().map(ToString::to_string).chain(["retry".into(), "straggler".into()]);
    let aside = html! {
        (filter_by_state(request, &mut tasks, states, |attempt| attempt.task.count, |attempt, state| attempt.iter_labels().any(|label| label == state)))
        (render_choices(request, "order", [("", "latest"), ("slowest", "slowest")]))
    };
    let render_row = |labeled_attempt @ LabeledAttempt { id, task, .. }: &LabeledAttempt| {
        let cells = [
            html! { a href=(request.build_url(&[("stage", &task.stage.to_string())])) { "Stage " (task.stage) } },
            if task.count == 1 {
                render_text(task.partition)
            } else {
                html! { span.muted { (Count(task.count)) " more" } }
            },
            html! {
                @for label in labeled_attempt.iter_labels() { (render_badge(label)) " " }
                @if let Some(error) = &task.error { span.prose.error-text { (error) } }
            },
            html! { a href=(request.build_tab_url("logs", &[("executor", &task.executor.to_string())])) { "Executor " (task.executor) } },
            html! { (Seconds(task.seconds)) @if task.was_parked() { " " small.muted { (Seconds(task.parked_seconds)) " parked" } } },
            render_bytes(task.bytes.read),
            render_bytes(task.bytes.shuffled),
            render_bytes(task.bytes.spilled),
            render_time_ago(request, task.started_at),
        ];
        (id.to_string(), cells)
    };
    let columns =
        ["Stage", ">Partition", "State", "~Ran on", ">Time", "~>Read", "~>Shuffled", "~>Spilled", "~>Started"];
    let list =
        render_paginated(request, &tasks, |page| render_table("No tasks here.", columns, page.iter().map(render_row)));
    let listed_count = activity.tasks.values().fold(0_u64, |sum, task| sum.saturating_add(task.count)) as usize;
    html! {
        @if let Some(stage) = stage.and_then(|id| activity.stages.get_key_value(&id)) {
            (render_card("stage", &format!("Stage {} of job {}", stage.0, stage.1.job),
                html! { a href=(request.build_url(&[("stage", "")])) { "All stages' tasks" } }, render_stage_table(request, &[stage])))
        }
        (timeline::render_timeline(request, activity, stage.map(|stage| format!("stage {stage}")), is_shown))
        (render_card("tasks", "Tasks", aside, html! { (list) (render_omission_note(listed_count, activity.totals.succeeded_tasks, "tasks")) }))
    }
}

pub fn render_cached_rdds(activity: &Activity) -> Html {
    let mut rdds = Vec::from_iter(activity.cached_rdds.iter().rev());
    rdds.sort_by_key(|(_, rdd)| rdd.freed_at.is_some());
    let render_row = |(id, rdd): &(&u64, &CachedRdd)| {
        let state = if rdd.freed_at.is_some() { "freed" } else { "cached" };
        let cells = [
            html! { @if let Some(name) = &rdd.name { span.name { (name) } " " } (render_operator(&rdd.step)) },
            render_badge(state),
            super::components::render_id(&rdd.level),
            render_progress(state, rdd.cached_partitions, rdd.partitions),
            render_bytes(rdd.get_total_bytes()),
            html! {
                @for (executor, blocks) in rdd.holders.iter().take(MAX_BLOCK_LOCATIONS) {
                    div {
                        "Executor " (executor) " "
                        span.muted {
                            @if let Some(executor_info) = activity.executors.get(executor) { "on " (executor_info.host) " · " }
                            (Count(blocks.count)) " blocks · " (Size(blocks.bytes))
                        }
                    }
                }
                @if rdd.holders.len() > MAX_BLOCK_LOCATIONS { div.muted { "and " (to_count(rdd.holders.len() - MAX_BLOCK_LOCATIONS)) " more" } }
            },
        ];
        (id.to_string(), cells)
    };
    let list = render_table(
        "",
        ["RDD", "State", "~Level", "Partitions", ">Size", "Where its blocks are"],
        rdds.iter().take(MAX_OVERVIEW_ROWS).map(render_row),
    );
    html! {
        @if !rdds.is_empty() { (render_card("cache", "Cached RDDs", html! { @if rdds.len() > MAX_OVERVIEW_ROWS { (MAX_OVERVIEW_ROWS) " of " (rdds.len()) } }, list)) }
    }
}
