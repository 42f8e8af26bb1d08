//! The HTML components that views are built from. Every element that can appear or disappear between refreshes has an
//! `id` or a `data-key`, by which the script matches it.

use super::request::PageRequest;
pub use crate::allocator::compute_fraction;
use crate::master::state::MasterState;
use firesteel_protocol::activity::Step;
use firesteel_protocol::{AgentId, AppId, Count, Resources, Seconds, Size};
use maud::{Html, html};
use std::fmt::Display;

const ROWS_PER_PAGE: usize = 50;

pub fn render_card(id: &str, title: &str, aside: Html, body: Html) -> Html {
    html! { section.card id=(id) { div.head { h2 { (title) } div.aside { (aside) } } (body) } }
}

/// Renders a table of `rows`, each with its key, or `empty_message` if there are none. A title in `columns` has the
/// prefix `>` if the column is numeric, preceded by `~` if the column is hidden in narrow windows.
pub fn render_table<const N: usize>(
    empty_message: &str,
    columns: [&str; N],
    rows: impl IntoIterator<Item = (String, [Html; N])>,
) -> Html {
    let classes = columns.map(|column| match (column.contains('~'), column.contains('>')) {
        (true, true) => Some("optional number"),
        (true, false) => Some("optional"),
        (false, true) => Some("number"),
        (false, false) => None,
    });
    let mut rows = rows.into_iter().peekable();
    html! {
        @if rows.peek().is_none() {
            p.empty { (empty_message) }
        } @else {
            div.scroll { table {
                thead { tr {
                    @for (column, class) in columns.iter().zip(classes) { th class=[class] { (column.trim_start_matches(['~', '>'])) } }
                } }
                tbody { @for (key, cells) in rows {
                    tr data-key=(key) { @for (cell, class) in cells.iter().zip(classes) { td class=[class] { (cell) } } }
                } }
            } }
        }
    }
}

/// Renders the page of `rows` that the URL selects, with links to the previous and next pages.
pub fn render_paginated<T>(request: &PageRequest, rows: &[T], render_rows: impl FnOnce(&[T]) -> Html) -> Html {
    let last_page = rows.len().div_ceil(ROWS_PER_PAGE).max(1);
    let page = request.parse_parameter("page").unwrap_or(1).clamp(1, last_page);
    let start = (page - 1) * ROWS_PER_PAGE;
    let end = rows.len().min(page * ROWS_PER_PAGE);
    let build_page_url = |page: usize| request.build_url(&[("page", &page.to_string())]);
    html! {
        (render_rows(&rows[start..end]))
        @if last_page > 1 {
            nav.pager data-key="pager" aria-label="Pages" {
                span { (to_count(start + 1)) "–" (to_count(end)) " of " (to_count(rows.len())) }
                a.button href=[(page > 1).then(|| build_page_url(page - 1))] { "Previous" }
                a.button href=[(page < last_page).then(|| build_page_url(page + 1))] { "Next" }
            }
        }
    }
}

/// Retains the `rows` that match the URL's `state` parameter, and returns a filter link for each of `states` that
/// matches a row.
pub fn filter_by_state<T>(
    request: &PageRequest,
    rows: &mut Vec<T>,
    states: impl IntoIterator<Item: ToString>,
    get_weight: impl Fn(&T) -> u64,
    matches_state: impl Fn(&T, &str) -> bool,
) -> Html {
    let selected_state = request.get_parameter("state");
    let count_rows = |state: &str| {
        rows.iter()
            .filter(|row| state.is_empty() || matches_state(row, state))
            .map(&get_weight)
            .fold(0, u64::saturating_add)
    };
    let states = [String::new()].into_iter().chain(states.into_iter().map(|state| state.to_string()));
    let links = html! {
        nav.choices aria-label="Filter by state" {
            @for state in states {
                @let count = count_rows(&state);
                @if count > 0 || state == selected_state || state.is_empty() {
                    a data-key=(state) href=(request.build_url(&[("state", &state)])) aria-current=[(state == selected_state).then_some("true")] {
                        (if state.is_empty() { "all" } else { &state }) " " small { (Count(count)) }
                    }
                }
            }
        }
    };
    rows.retain(|row| selected_state.is_empty() || matches_state(row, selected_state));
    links
}

/// Renders one link for each of `options`, which sets the query parameter `name` to that value. The first option is the
/// default.
pub fn render_choices<V: AsRef<str>, L: Display>(
    request: &PageRequest,
    name: &str,
    options: impl IntoIterator<Item = (V, L)>,
) -> Html {
    html! {
        nav.choices aria-label=(name) {
            @for (value, label) in options {
                @let value = value.as_ref();
                a data-key=(value) href=(request.build_url(&[(name, value)])) aria-current=[(value == request.get_parameter(name)).then_some("true")] { (label) }
            }
        }
    }
}

pub fn render_badge(state: impl Display) -> Html {
    let state = state.to_string();
    html! { span.badge data-state=(state) { (state) } }
}

/// Renders a segmented bar. Each segment has a CSS class and a width from 0 to 1.
pub fn render_bar(segments: &[(&str, f64)]) -> Html {
    html! { span.meter aria-hidden="true" { @for (class, fraction) in segments { i class=(class) style={ "width:" (format_percent(*fraction)) } {} } } }
}

pub fn render_progress(state: impl Display, done_count: u64, total_count: u64) -> Html {
    html! { span.progress data-state=(state) { (render_bar(&[("done", compute_fraction(done_count, total_count))])) span { (Count(done_count)) "/" (Count(total_count)) } } }
}

pub fn format_percent(fraction: f64) -> String {
    format!("{:.2}%", fraction.clamp(0.0, 1.0) * 100.0)
}

pub fn render_text(value: impl Display) -> Html {
    html! { (value) }
}

pub fn to_count(number: usize) -> Count {
    Count(number as u64)
}

pub fn render_id(id: impl Display) -> Html {
    html! { span.id { (id) } }
}

pub fn render_placeholder() -> Html {
    html! { span.faint { "–" } }
}

pub fn render_optional(value: Option<impl Display>) -> Html {
    value.map_or_else(render_placeholder, render_text)
}

pub fn render_bytes(bytes: u64) -> Html {
    render_optional((bytes > 0).then_some(Size(bytes)))
}

pub fn render_cores(amount: Resources) -> Html {
    render_optional((amount.cpu_millis > 0).then(|| amount.cpus()))
}

pub fn render_memory(amount: Resources) -> Html {
    render_bytes(amount.memory().0)
}

pub fn render_time_ago(request: &PageRequest, time: f64) -> Html {
    let seconds = (request.now - time).round();
    html! { span.muted { @if seconds < 1.0 { "just now" } @else if seconds < 60.0 { (seconds) " s ago" } @else { (Seconds(seconds)) " ago" } } }
}

pub fn render_operator(operator: &Step) -> Html {
    html! { b.operation { (operator.operation) } " " (render_call_site(operator)) }
}

pub fn render_call_site(operator: &Step) -> Html {
    html! { span.id title=(operator.line) { (operator.get_short_location()) } }
}

/// Renders `text`, with each known app id and agent id in it as a link.
pub fn render_with_links(cluster: &MasterState, text: &str) -> Html {
    let is_separator = |character: char| !character.is_ascii_alphanumeric() && character != '-';
    html! {
        @for fragment in text.split_inclusive(is_separator) {
            @let word = fragment.trim_end_matches(is_separator);
            @if cluster.apps.contains_key(&AppId(word.into())) {
                a href={ "/apps/" (word) } { (word) }
            } @else if cluster.agent_records.contains_key(&AgentId(word.into())) {
                a href={ "/agents?id=" (word) } { (word) }
            } @else {
                (word)
            }
            (&fragment[word.len()..])
        }
    }
}

/// Renders a link with the app's name, followed by its id. If the master no longer has the app, only the id is shown.
pub fn render_app_link(cluster: &MasterState, app: &AppId) -> Html {
    html! {
        @if let Some(app_record) = cluster.apps.get(app) { a.name href={ "/apps/" (app) } { (app_record.name) } " " }
        span.optional { (render_id(app)) }
    }
}
