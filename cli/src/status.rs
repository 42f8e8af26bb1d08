//! The `status` and `app` commands, which summarize the cluster or one app on one screen.

use crate::listings::{format_percent, format_table};
use firesteel::progress::format_bar;
use firesteel_protocol::activity::{Activity, Stage};
use firesteel_protocol::api::{self, Agent, AgentState, App, AppState, Capacity, Pool, Tenant, WorkState};
use firesteel_protocol::{Client, ClientError, Count, Resources, Seconds, Size, sanitize_text};
use serde_json::json;
use std::io::{self, Write};

/// These limits keep the output of `status` within 24 lines, plus one line per pool.
const MAX_TENANTS: usize = 4;
const MAX_APPS: usize = 6;
const MAX_REASONS: usize = 2;
const MAX_STAGES: usize = 12;
const MAX_RDDS: usize = 5;
const USAGE_BAR_WIDTH: u64 = 20;

pub async fn print_cluster_status(master: &Client, as_json: bool) -> anyhow::Result<()> {
    let (agents, mut tenants, mut apps): (Vec<Agent>, Vec<Tenant>, Vec<App>) =
        tokio::try_join!(master.list("/api/agents?all=true"), master.list("/api/tenants"), master.list("/api/apps"))?;
    let Capacity { total, used, offered, free, unavailable } = Capacity::from_agents(&agents);
    let pools: Vec<Pool> = master.get("/api/pools").await?;
    let mut output = io::stdout().lock();
    if as_json {
        let document = json!({
            "master": master.url(), "total": total, "used": used, "offered": offered, "free": free,
            "unavailable": unavailable, "agents": agents, "pools": pools, "tenants": tenants, "apps": apps,
        });
        return Ok(writeln!(output, "{document:#}")?);
    }

    let format_usage_bar = |get_amount: fn(Resources) -> u64| {
        format_bar((get_amount(used) * USAGE_BAR_WIDTH).div_ceil(get_amount(total).max(1)), USAGE_BAR_WIDTH)
    };
    writeln!(output, "Master  {}", master.url())?;
    let empty_text = if pools.is_empty() { "none; start one with `firesteel agent`" } else { "none now" };
    writeln!(
        output,
        "Agents  {}",
        format_state_counts(AgentState::ALL, agents.iter().map(|agent| agent.state), empty_text)
    )?;
    for Pool { name, pending_jobs, running_jobs, max_agents, status_message: error, .. } in &pools {
        let error = error.as_ref().map(|error| format!("; {error}")).unwrap_or_default();
        writeln!(output, "Pool    {name}: {running_jobs} of {max_agents} running, {pending_jobs} pending{error}")?;
    }
    let [cpus, memory] =
        [|item: Resources| item.cpus().to_string(), |item: Resources| item.memory().to_string()].map(|format_amount| {
            let suffix =
                (unavailable != Resources::NONE).then(|| format!(", {} unavailable", format_amount(unavailable)));
            format!(
                "{} of {} used, {} offered{}",
                format_amount(used),
                format_amount(total),
                format_amount(offered),
                suffix.unwrap_or_default()
            )
        });
    writeln!(output, "Cores   {}  {cpus}", format_usage_bar(|item| item.cpu_millis))?;
    writeln!(output, "Memory  {}  {memory}", format_usage_bar(|item| item.memory_millis))?;
    let empty_text = "none yet; try `firesteel submit firesteel example sleep 100 100`";
    writeln!(output, "Apps    {}", format_state_counts(AppState::ALL, apps.iter().map(|app| app.state), empty_text))?;

    tenants.retain(|tenant| tenant.fair_share > 0.0);
    tenants.sort_by(|a, b| b.share.total_cmp(&a.share));
    write_section(
        &mut output,
        &["TENANT", "WEIGHT", "SHARE", "FAIR", "HOLDS"],
        &tenants,
        (MAX_TENANTS, "firesteel tenants"),
        |item| {
            let weight = item.settings.weight.unwrap_or(1.0).to_string();
            vec![
                item.name.clone(),
                weight,
                format_percent(item.share),
                format_percent(item.fair_share),
                item.allocated.to_string(),
            ]
        },
    )?;
    apps.reverse();
    apps.sort_by_key(|app| (app.state.has_ended(), app.state == AppState::Queued));
    write_section(
        &mut output,
        &["APP", "NAME", "TENANT", "STATE", "CPUS", "TIME"],
        &apps,
        (MAX_APPS, "firesteel apps"),
        |app| {
            let (name, tenant, time) =
                (sanitize_text(&app.name, 20), sanitize_text(&app.tenant, 14), Seconds(app.get_elapsed_seconds()));
            vec![
                app.id.to_string(),
                name,
                tenant,
                app.state.to_string(),
                app.allocated.cpus().to_string(),
                time.to_string(),
            ]
        },
    )?;
    let pending_reasons =
        apps.iter().rev().filter(|app| !app.state.has_ended()).filter_map(|app| Some((&app.id, app.reason.as_ref()?)));
    for (index, (id, reason)) in pending_reasons.take(MAX_REASONS).enumerate() {
        writeln!(output, "{}{id}: {reason}", if index == 0 { "\n" } else { "" })?;
    }
    Ok(())
}

/// Formats the number of `item_states` in each of `states`, as in `2 running, 1 queued`. Returns `empty_text` if there
/// are none.
fn format_state_counts<S: PartialEq + std::fmt::Display>(
    states: &[S],
    item_states: impl Iterator<Item = S> + Clone,
    empty_text: &str,
) -> String {
    let counts =
        states.iter().map(|state| (item_states.clone().filter(|item_state| item_state == state).count() as u64, state));
    let parts = Vec::from_iter(
        counts.filter(|(count, _)| *count > 0).map(|(count, state)| format!("{} {state}", Count(count))),
    );
    if parts.is_empty() { empty_text.into() } else { parts.join(", ") }
}

/// Writes a table of the first `max_rows` of `rows`, if there are any, and a `hint` on where to find the others.
fn write_section<T>(
    output: &mut impl Write,
    header: &[&str],
    rows: &[T],
    (max_rows, hint): (usize, &str),
    format_cells: impl Fn(&T) -> Vec<String>,
) -> io::Result<()> {
    if !rows.is_empty() {
        writeln!(output, "\n{}", format_table(header, rows.iter().take(max_rows).map(format_cells)))?;
    }
    if rows.len() > max_rows {
        writeln!(output, "and {} more: {hint}", Count((rows.len() - max_rows) as u64))?;
    }
    Ok(())
}

pub async fn print_app_status(master: &Client, app: App, as_json: bool) -> anyhow::Result<()> {
    let activity = match master.get::<Activity>(&format!("/api/apps/{}/activity", app.id)).await {
        // The app belongs to another tenant.
        Err(ClientError::ErrorResponse(status, _)) if status.as_u16() == 403 => None,
        activity => activity.inspect_err(|error| crate::print_status(format_args!("{error}"))).ok(),
    };
    let mut output = io::stdout().lock();
    if as_json {
        let mut document = json!(app);
        document["activity"] = json!(activity);
        return Ok(writeln!(output, "{document:#}")?);
    }

    let preposition = if app.state.has_ended() { "after" } else { "for" };
    writeln!(
        output,
        "{} ({}) of tenant {}: {} {preposition} {}",
        app.id,
        app.name,
        app.tenant,
        app.state,
        Seconds(app.get_elapsed_seconds())
    )?;
    let activity = activity.unwrap_or_default();
    let totals = activity.totals;
    let jobs = format_state_counts(WorkState::ALL, activity.jobs.values().map(|job| job.state), "");
    let total_suffix = if totals.jobs > activity.jobs.len() as u64 {
        format!(" (of {} in all)", Count(totals.jobs))
    } else {
        String::new()
    };
    let has_jobs = totals.jobs > 0;
    let properties = [
        ("Cause", app.cause),
        ("Reason", app.reason),
        ("Command", app.command),
        ("Attempts", app.retry_reason.map(|reason| format!("{}, after one that {reason}", app.attempts))),
        ("Holds", (app.allocated != Resources::NONE).then(|| app.allocated.to_string())),
        ("Jobs", has_jobs.then(|| jobs + &total_suffix)),
        (
            "Tasks",
            has_jobs
                .then(|| format!("{} succeeded, {} failed", Count(totals.succeeded_tasks), Count(totals.failed_tasks))),
        ),
        (
            "Bytes",
            has_jobs
                .then(|| format!("{} shuffled, {} spilled", Size(totals.shuffled_bytes), Size(totals.spilled_bytes))),
        ),
        ("Page", Some(format!("{}/apps/{}", master.url(), app.id))),
    ];
    for (name, value) in properties {
        for (index, line) in value.unwrap_or_default().lines().enumerate() {
            let label = if index == 0 { name } else { "" };
            writeln!(output, "{label:9} {}", sanitize_text(line, usize::MAX))?;
        }
    }

    // Select running and failed stages first, and then the longest ones.
    let (mut stages, now) = (Vec::from_iter(&activity.stages), api::now());
    let get_priority = |stage: &Stage| {
        (matches!(stage.state, WorkState::Running | WorkState::Failed), stage.get_elapsed_seconds(now).unwrap_or(0.0))
    };
    stages.sort_by(|(_, a), (_, b)| {
        get_priority(b).partial_cmp(&get_priority(a)).expect("durations parsed from JSON should not be NaN")
    });
    let displayed_count = MAX_STAGES.min(stages.len());
    stages[..displayed_count]
        .sort_by(|(_, a), (_, b)| a.started_at.unwrap_or(f64::MAX).total_cmp(&b.started_at.unwrap_or(f64::MAX)));
    let header = ["STAGE", "JOB", "STATE", "TASKS", "TIME", "MEDIAN", "LARGEST", "SHUFFLED", "SPILLED", "ENDS WITH"];
    write_section(&mut output, &header, &stages, (MAX_STAGES, "the quickest, on its page"), |(id, stage)| {
        let times =
            [stage.get_elapsed_seconds(now).unwrap_or(0.0), stage.task_seconds.median, stage.task_seconds.largest];
        let mut cells = vec![
            id.to_string(),
            stage.job.to_string(),
            stage.state.to_string(),
            format!("{}/{}", stage.done_tasks, stage.tasks),
        ];
        cells.extend(times.map(|seconds| Seconds(seconds).to_string()));
        cells.extend([
            Size(stage.bytes.shuffled).to_string(),
            Size(stage.bytes.spilled).to_string(),
            stage.get_last_operator().to_string(),
        ]);
        cells
    })?;
    let rdds = Vec::from_iter(activity.cached_rdds.values().rev());
    Ok(write_section(
        &mut output,
        &["CACHED RDD", "STATE", "PARTITIONS", "SIZE", "EXECUTORS"],
        &rdds,
        (MAX_RDDS, "on its page"),
        |rdd| {
            let (name, state) =
                (rdd.name.clone().unwrap_or_else(|| rdd.step.to_string()), rdd.freed_at.map_or("cached", |_| "freed"));
            let partitions = format!("{}/{}", rdd.cached_partitions, rdd.partitions);
            vec![name, state.into(), partitions, Size(rdd.get_total_bytes()).to_string(), rdd.holders.len().to_string()]
        },
    )?)
}
