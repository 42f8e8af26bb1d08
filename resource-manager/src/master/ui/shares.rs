//! Charts of each tenant's share and fair share over time, with their current values.

use super::components::{self, render_choices, to_count};
use super::request::PageRequest;
use crate::master::state::MasterState;
use crate::master::state::{RETENTION_SECONDS, SharePoint};
use maud::{Html, html};
use std::collections::VecDeque;
use std::fmt::Write;

const MAX_TENANTS: usize = 12;
/// The number of time buckets in a chart.
const BUCKET_COUNT: u64 = 120;
const TIME_RANGES: [(&str, &str, u64); 3] =
    [("", "2 min", 120), ("20m", "20 min", 1200), ("1h", "1 h", RETENTION_SECONDS)];

pub fn render_shares(cluster: &MasterState, request: &PageRequest) -> Html {
    let (_, range_name, seconds) =
        TIME_RANGES.into_iter().find(|(value, ..)| *value == request.get_parameter("span")).unwrap_or(TIME_RANGES[0]);
    let tenant_shares = cluster.allocator.compute_tenant_shares();
    let bucket_seconds = seconds / BUCKET_COUNT;
    // Buckets are aligned to multiples of their duration, so that a bucket's mean does not change as it moves left.
    let start_second = (request.now as u64 / bucket_seconds + 1 - BUCKET_COUNT) * bucket_seconds;
    let recent = cluster
        .share_history
        .by_tenant
        .iter()
        .filter(|(_, points)| points.back().is_some_and(|last_point| last_point.second >= start_second));
    let mut tenants = Vec::from_iter(recent);
    tenants.sort_by_key(|(name, _)| !tenant_shares.contains_key(name.as_str()));
    let omitted_tenants = tenants.split_off(MAX_TENANTS.min(tenants.len()));
    tenants.sort_by_key(|(name, _)| *name);

    let body = html! {
        @if tenants.is_empty() { p.empty { "No tenant has had an app in the last " (range_name) "." } }
        @for (name, points) in &tenants {
            @let (current, weight) = (tenant_shares.get(name.as_str()), cluster.get_group(name).settings.weight.unwrap_or(1.0));
            div.share data-key=(name) {
                div { b.name { (name) } small.muted { "weight " (weight) } }
                (render_chart(name, points, start_second, bucket_seconds))
                div.number { @match current {
                    Some(current) => { b { (format_whole_percent(cluster.share_history.get_mean_share(name, current.share))) } small.muted { "fair " (format_whole_percent(current.fair_share)) } }
                    None => span.faint { "idle" },
                } }
            }
        }
        @if !tenants.is_empty() {
            div.share.axis data-key="axis" { div {} p.legend {
                span { (range_name) " ago" }
                span { i.used {} "share" } span { i.fair {} "fair share" }
                @if !omitted_tenants.is_empty() { span { (to_count(omitted_tenants.len())) " more in " code { "firesteel tenants" } } }
                span { "now" }
            } div {} }
        }
    };
    components::render_card(
        "shares",
        "Tenants' shares",
        render_choices(request, "span", TIME_RANGES.map(|(value, name, _)| (value, name))),
        body,
    )
}

fn format_whole_percent(fraction: f64) -> String {
    format!("{:.0}%", fraction * 100.0)
}

fn render_chart(tenant: &str, points: &VecDeque<SharePoint>, start_second: u64, bucket_seconds: u64) -> Html {
    let mut sums = [[0.0_f32; 2]; BUCKET_COUNT as usize];
    let mut latest_second = start_second;
    for point in points.iter().filter(|point| point.second >= start_second) {
        if let Some([share, fair_share]) = sums.get_mut(((point.second - start_second) / bucket_seconds) as usize) {
            *share += point.share;
            *fair_share += point.fair_share;
            latest_second = point.second;
        }
    }
    let mut area = String::from("M0 100");
    let mut line = String::new();
    for (bucket_index, sums) in (0..).zip(sums) {
        // The last bucket is incomplete, so its mean covers only the seconds sampled so far.
        let seconds = if bucket_index + 1 == BUCKET_COUNT {
            (latest_second - start_second) % bucket_seconds + 1
        } else {
            bucket_seconds
        };
        let [share, fair_share] = sums.map(|sum| 100.0 - 100.0 * (sum / seconds as f32).min(1.0));
        let _ = write!(area, "V{share:.1}h1");
        if sums[1] > 0.0 {
            let continues = line.ends_with(&format!("H{bucket_index}"));
            let start = if continues { "V".into() } else { format!("M{bucket_index} ") };
            let _ = write!(line, "{start}{fair_share:.1}H{}", bucket_index + 1);
        }
    }
    html! {
        svg.chart viewBox={ "0 0 " (BUCKET_COUNT) " 100" } preserveAspectRatio="none" role="img" aria-label={ "The share of " (tenant) " over time" } {
            path.grid d={ "M0 50H" (BUCKET_COUNT) } {}
            path.area d={ (area) "V100z" } {}
            path.fair d=(line) {}
        }
    }
}
