//! A timeline of each executor's task attempts, in which failed, slow and retried attempts have their own colors.

use super::components::{self, format_percent, to_count};
use super::request::PageRequest;
use firesteel_protocol::activity::{Activity, Attempt};
use firesteel_protocol::api::WorkState;
use firesteel_protocol::{Count, Seconds};
use maud::{Html, html};
use std::collections::{BTreeMap, BTreeSet};

const MAX_EXECUTORS: usize = 24;
const MAX_LANES: usize = 64;
/// Adjacent attempts of one kind are merged into one bar while that is narrower than this fraction of the width.
const MIN_BAR_FRACTION: f64 = 1.0 / 300.0;
/// The labels that have their own color, in order of precedence.
const HIGHLIGHTED_KINDS: [&str; 7] = ["failed", "lost", "parked", "straggler", "retry", "cancelled", "running"];

pub struct LabeledAttempt {
    pub id: u64,
    pub task: Attempt,
    is_straggler: bool,
}

impl LabeledAttempt {
    /// Returns the attempt's state, followed by whichever of `parked`, `straggler` and `retry` apply.
    pub fn iter_labels(&self) -> impl Iterator<Item = &'static str> + use<> {
        let state = match self.task.state {
            WorkState::Waiting => "waiting",
            WorkState::Running => "running",
            WorkState::Parked => "parked",
            WorkState::Succeeded => "succeeded",
            WorkState::Failed => "failed",
            WorkState::Lost => "lost",
            WorkState::Cancelled => "cancelled",
        };
        let was_parked = self.task.was_parked() && self.task.state != WorkState::Parked;
        let extra_labels = [(was_parked, "parked"), (self.is_straggler, "straggler"), (self.task.is_retry, "retry")];
        [state].into_iter().chain(extra_labels.into_iter().filter_map(|(applies, label)| applies.then_some(label)))
    }

    fn get_kind(&self) -> &'static str {
        let default_kind = if self.task.stage.is_multiple_of(2) { "even" } else { "odd" };
        HIGHLIGHTED_KINDS
            .into_iter()
            .find(|kind| self.iter_labels().any(|label| label == *kind))
            .unwrap_or(default_kind)
    }

    fn get_end_time(&self) -> f64 {
        self.task.started_at + self.task.seconds
    }
}

/// Returns the attempts of the stages for which `is_shown` is true, ordered by start time.
pub fn label_attempts(activity: &Activity, now: f64, is_shown: impl Fn(u64) -> bool) -> Vec<LabeledAttempt> {
    let label_attempt = |(id, task): (&u64, &Attempt)| {
        // A running attempt may have ended since its driver's last report, so the last half second does not count.
        let is_straggler = task
            .extend_to(now - 0.5)
            .is_straggler(activity.stages.get(&task.stage).map(|stage| stage.task_seconds.median));
        LabeledAttempt { id: *id, task: task.extend_to(now), is_straggler }
    };
    let mut tasks = Vec::from_iter(
        activity.tasks.iter().chain(&activity.live_tasks).filter(|(_, task)| is_shown(task.stage)).map(label_attempt),
    );
    tasks.sort_by(|a, b| a.task.started_at.total_cmp(&b.task.started_at));
    tasks
}

struct Bar<'a> {
    first: &'a LabeledAttempt,
    kind: &'static str,
    end: f64,
    count: u64,
}

/// One executor's bars. Each concurrent task has its own lane, and a bar that aggregates several attempts spans all
/// lanes.
#[derive(Default)]
struct Track<'a> {
    lanes: Vec<Vec<Bar<'a>>>,
    aggregate_bars: Vec<Bar<'a>>,
}

impl<'a> Track<'a> {
    fn add_attempt(&mut self, attempt: &'a LabeledAttempt, min_bar_seconds: f64) {
        let start = attempt.task.started_at;
        let kind = attempt.get_kind();
        // The start time of a running attempt is approximate.
        let tolerance_seconds = if attempt.task.state.has_ended() { 1e-5 } else { 0.02 };
        let free_lane_index =
            self.lanes.iter().position(|lane| lane.last().is_none_or(|bar| bar.end <= start + tolerance_seconds));
        let lane = match free_lane_index {
            _ if attempt.task.count > 1 => &mut self.aggregate_bars,
            Some(free_lane_index) => &mut self.lanes[free_lane_index],
            None if self.lanes.len() == MAX_LANES => &mut self.lanes[MAX_LANES - 1],
            None => self.lanes.push_mut(Vec::new()),
        };
        let can_merge = |bar: &Bar| {
            bar.kind == kind || !HIGHLIGHTED_KINDS.contains(&kind) && !HIGHLIGHTED_KINDS.contains(&bar.kind)
        };
        match lane.last_mut() {
            Some(bar) if can_merge(bar) && attempt.get_end_time() - bar.first.task.started_at < min_bar_seconds => {
                bar.end = bar.end.max(attempt.get_end_time());
                bar.count = bar.count.saturating_add(attempt.task.count);
            }
            _ => lane.push(Bar { first: attempt, kind, end: attempt.get_end_time(), count: attempt.task.count }),
        }
    }
}

pub fn render_timeline(
    request: &PageRequest,
    activity: &Activity,
    scope: Option<String>,
    is_shown: impl Fn(u64) -> bool,
) -> Html {
    let tasks = label_attempts(activity, request.now, is_shown);
    let title = scope.map_or("Timeline".into(), |scope| format!("Timeline of {scope}"));
    let Some(start) = tasks.first().map(|first| first.task.started_at) else {
        return components::render_card("timeline", &title, html! {}, html! { p.empty { "No tasks here." } });
    };
    let span_seconds = (tasks.iter().map(LabeledAttempt::get_end_time).fold(start, f64::max) - start).max(1e-6);
    let (mut tracks, mut counts) = (BTreeMap::<u64, Track>::new(), BTreeMap::<&str, u64>::new());
    for attempt in &tasks {
        tracks.entry(attempt.task.executor).or_default().add_attempt(attempt, span_seconds * MIN_BAR_FRACTION);
        attempt.iter_labels().for_each(|label| {
            _ = counts
                .entry(label)
                .and_modify(|total| *total = total.saturating_add(attempt.task.count))
                .or_insert(attempt.task.count)
        });
    }
    let executor_count = tracks.len();
    let mut recent_executors = Vec::from_iter(
        tasks
            .iter()
            .rev()
            .filter(|candidate| candidate.task.state.has_ended())
            .map(|candidate| candidate.task.executor),
    );
    recent_executors.splice(..0, activity.live_tasks.values().map(|task| task.executor));
    let mut shown_executors = BTreeSet::new();
    recent_executors
        .into_iter()
        .for_each(|executor| _ = shown_executors.len() < MAX_EXECUTORS && shown_executors.insert(executor));
    tracks.retain(|executor, _| shown_executors.contains(executor));
    let legend = html! {
        p.legend { @for kind in ["succeeded"].into_iter().chain(HIGHLIGHTED_KINDS) { @if let Some(count) = counts.get(kind) {
            a data-key=(kind) href=(request.build_tab_url("tasks", &[("state", kind), ("stage", request.get_parameter("stage"))])) { i class=(kind) {} (Count(*count)) " " (kind) }
        } } }
    };
    let tick_interval = choose_tick_seconds(span_seconds);
    let ticks = Vec::from_iter(
        (0..10)
            .map(|tick| f64::from(tick) * tick_interval)
            .take_while(|offset_seconds| *offset_seconds < span_seconds * 0.95),
    );
    let body = html! {
        div.timeline style={ "--tick:" (format_percent(tick_interval / span_seconds)) } {
            @for (id, track) in &tracks {
                @let executor_info = activity.executors.get(id);
                div.track data-key=(id) {
                    div {
                        b { "Executor " (id) }
                        @match executor_info.map(|executor_info| (&executor_info.host, &executor_info.loss_reason)) {
                            Some((_, Some(loss))) => small.error-text title=(loss) { "lost" },
                            Some((host, None)) => small.muted { (host) },
                            None => {}
                        }
                    }
                    (render_track(track, start, span_seconds))
                }
            }
            div.track data-key="axis" { div {} div.ticks { @for offset_seconds in ticks { span style={ "left:" (format_percent(offset_seconds / span_seconds)) } { (Seconds(offset_seconds)) } } } }
        }
        @if executor_count > tracks.len() { p.footnote { "These are the latest " (tracks.len()) " of " (to_count(executor_count)) " executors." } }
    };
    components::render_card("timeline", &title, legend, body)
}

fn render_track(track: &Track, start: f64, span_seconds: f64) -> Html {
    let lane_count = track.lanes.len().max(1);
    let lane_height = (160 / lane_count).clamp(3, 20);
    let bar = |bar: &Bar, top: usize, height: usize| {
        let task = &bar.first.task;
        let seconds = bar.end - bar.first.task.started_at;
        html! {
            rect class=(bar.kind) x=(format_percent(((task.started_at - start) / span_seconds).min(1.0 - MIN_BAR_FRACTION))) y=(top) height=(height) width=(format_percent((seconds / span_seconds).max(MIN_BAR_FRACTION))) {
                title {
                    "Stage " (task.stage) ", "
                    @if bar.count == 1 { "partition " (task.partition) } @else { (Count(bar.count)) " tasks" }
                    ": " (Seconds(seconds)) @for label in bar.first.iter_labels() { ", " (label) }
                }
            }
        }
    };
    let mut bars =
        Vec::from_iter(track.lanes.iter().enumerate().flat_map(|(lane, bars)| bars.iter().map(move |bar| (lane, bar))));
    // Highlighted bars are drawn last, which puts them on top.
    bars.sort_by_key(|(_, bar)| HIGHLIGHTED_KINDS.contains(&bar.kind));
    html! {
        svg height=(lane_count * lane_height) role="img" aria-label="Tasks over time" {
            @for aggregate_bar in &track.aggregate_bars { (bar(aggregate_bar, 0, lane_count * lane_height)) }
            @for (lane, lane_bar) in bars { (bar(lane_bar, lane * lane_height, lane_height)) }
        }
    }
}

/// Returns a round interval, in seconds, that divides `span_seconds` into three to seven ticks.
fn choose_tick_seconds(span_seconds: f64) -> f64 {
    let unit = [3600.0, 60.0].into_iter().find(|unit| span_seconds > 4.0 * unit).unwrap_or(1.0);
    let power = unit * 10_f64.powf((span_seconds / unit / 7.0).log10().floor());
    [1.0, 2.0, 5.0]
        .into_iter()
        .map(|factor| factor * power)
        .find(|step| span_seconds / step <= 7.0)
        .unwrap_or(10.0 * power)
}
