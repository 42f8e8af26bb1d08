//! Renders a job's stages as a directed acyclic graph, from left to right.

use super::components::{self, render_badge, render_progress};
use super::request::PageRequest;
use firesteel_protocol::activity::{Activity, CacheUse, SkippedStage, Stage, Step};
use firesteel_protocol::api::WorkState;
use firesteel_protocol::{Count, Seconds};
use maud::{Html, html};
use std::collections::BTreeMap;

/// If a job has more stages, only those nearest to its final stage are drawn.
const MAX_NODES: usize = 100;

// Dimensions in pixels. They must match the style sheet.
const NODE_WIDTH: usize = 284;
const COLUMN_GAP: usize = 36;
const ROW_GAP: usize = 14;
const NODE_BASE_HEIGHT: usize = 74;
const OPERATOR_HEIGHT: usize = 22;
/// The distance from a node's top to the point where its edges attach.
const EDGE_ANCHOR_OFFSET: usize = 19;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum NodeKey {
    Stage(u64),
    Skipped(u64),
}

#[derive(Clone, Copy)]
enum NodeContent<'a> {
    Stage(u64, &'a Stage),
    Skipped(u64, &'a SkippedStage),
}

struct Node<'a> {
    content: NodeContent<'a>,
    /// The number of columns between this node and the job's final stage.
    depth: usize,
    left: usize,
    top: usize,
}

#[derive(Default)]
struct Graph<'a> {
    nodes: Vec<Node<'a>>,
    /// Pairs of indexes into `nodes`: a parent, and the stage that reads its output.
    edges: Vec<(usize, usize)>,
    is_truncated: bool,
    width: usize,
    height: usize,
}

impl Node<'_> {
    fn height(&self) -> usize {
        NODE_BASE_HEIGHT
            + OPERATOR_HEIGHT * if let NodeContent::Stage(_, stage) = self.content { stage.steps.len() } else { 1 }
    }
}

impl<'a> Graph<'a> {
    fn from_final_stage(activity: &'a Activity, final_stage_id: Option<u64>) -> Self {
        let find_stage = |id: &u64| Some((NodeKey::Stage(*id), NodeContent::Stage(*id, activity.stages.get(id)?)));
        let node = |content| Node { content, depth: 0, left: 0, top: 0 };
        let mut graph = Self::default();
        let mut indexes_by_key = BTreeMap::new();
        let mut next_index = 0;
        graph.nodes.extend(final_stage_id.as_ref().and_then(find_stage).map(|(_, content)| node(content)));
        while let Some(content) = graph.nodes.get(next_index).map(|node| node.content) {
            if let NodeContent::Stage(_, child) = content {
                let skipped = child
                    .skipped
                    .iter()
                    .map(|(id, skipped_stage)| (NodeKey::Skipped(*id), NodeContent::Skipped(*id, skipped_stage)));
                for (key, content) in child.parents.iter().filter_map(find_stage).chain(skipped).take(MAX_NODES) {
                    if !indexes_by_key.contains_key(&key) && graph.nodes.len() < MAX_NODES {
                        indexes_by_key.insert(key, graph.nodes.len());
                        graph.nodes.push(node(content));
                    }
                    graph.is_truncated |= !indexes_by_key.contains_key(&key);
                    graph.edges.extend(indexes_by_key.get(&key).map(|parent| (*parent, next_index)));
                }
            }
            next_index += 1;
        }
        graph.compute_layout();
        graph
    }

    /// Computes the layout. Each node is placed one column to the left of its leftmost child.
    fn compute_layout(&mut self) {
        for _ in 0..self.nodes.len() {
            for &(parent, child) in &self.edges {
                self.nodes[parent].depth = self.nodes[parent].depth.max(self.nodes[child].depth + 1).min(MAX_NODES);
            }
        }
        let max_depth = self.nodes.iter().map(|node| node.depth).max().unwrap_or(0);
        let mut column_heights = vec![0; max_depth + 1];
        for node in &mut self.nodes {
            node.left = (max_depth - node.depth) * (NODE_WIDTH + COLUMN_GAP);
            node.top = column_heights[node.depth];
            column_heights[node.depth] += node.height() + ROW_GAP;
        }
        self.width = max_depth * (NODE_WIDTH + COLUMN_GAP) + NODE_WIDTH;
        self.height = column_heights.into_iter().max().unwrap_or(0);
    }

    /// Returns the SVG path of an edge. An edge that spans several columns is routed below all nodes.
    fn format_edge_path(&self, (parent, child): (usize, usize)) -> String {
        let from = &self.nodes[parent];
        let to = &self.nodes[child];
        let (x1, y1) = (from.left + NODE_WIDTH, from.top + EDGE_ANCHOR_OFFSET);
        let (x2, y2) = (to.left, to.top + EDGE_ANCHOR_OFFSET);
        let first_bend_x = x1 + COLUMN_GAP / 2;
        let second_bend_x = x2.saturating_sub(COLUMN_GAP / 2);
        let bottom_y = self.height.saturating_sub(2);
        let route = match first_bend_x == second_bend_x {
            true => format!("C{first_bend_x} {y1} {first_bend_x} {y2} {x2} {y2}"),
            false => format!(
                "H{}q6 0 6 6V{}q0 6 6 6H{}q6 0 6-6V{}q0-6 6-6H{x2}",
                first_bend_x - 12,
                bottom_y - 6,
                second_bend_x.saturating_sub(4),
                y2 + 6
            ),
        };
        format!("M{x1} {y1}{route}m-6-4l6 4l-6 4")
    }
}

pub fn render_job_graph(request: &PageRequest, activity: &Activity, id: u64) -> Html {
    let job = &activity.jobs[&id];
    let graph = Graph::from_final_stage(activity, job.stage);
    let (done_task_count, task_count) = activity.compute_job_progress().remove(&id).unwrap_or_default();
    let build_job_url = |job: Option<(&u64, _)>| job.map(|(id, _)| request.build_url(&[("job", &id.to_string())]));
    let aside = html! {
        span.optional { (components::render_operator(&job.action)) } (render_badge(job.state)) (render_progress(job.state, done_task_count, task_count))
        @if activity.jobs.len() > 1 {
            a.button href=[build_job_url(activity.jobs.range(..id).next_back())] aria-label="Previous job" { "←" }
            a.button href=[build_job_url(activity.jobs.range(id..).nth(1))] aria-label="Next job" { "→" }
        }
    };
    let body = html! {
        div.scroll.canvas #graph tabindex="0" role="group" aria-label="The job's stages" {
            div.graph style={ "width:" (graph.width) "px;height:" (graph.height) "px" } {
                svg width=(graph.width) height=(graph.height) aria-hidden="true" {
                    @for edge in &graph.edges { path d=(graph.format_edge_path(*edge)) {} }
                }
                @for node in graph.nodes.iter().rev() { (render_node(request, node)) }
            }
        }
        @if graph.is_truncated { p.footnote { "These are its last " (MAX_NODES) " stages." } }
    };
    components::render_card("job", &format!("Job {id} of {}", Count(activity.totals.jobs)), aside, body)
}

fn render_node(request: &PageRequest, node: &Node) -> Html {
    let position_style =
        format!("left:{}px;top:{}px;width:{NODE_WIDTH}px;height:{}px", node.left, node.top, node.height());
    match node.content {
        NodeContent::Stage(id, stage) => html! {
            a.node data-key={ "stage-" (id) } data-state=(stage.state) style=(position_style) href=(request.build_tab_url("tasks", &[("stage", &id.to_string())])) {
                div.top { b { "Stage " (id) } (render_badge(stage.state)) }
                @for operator in &stage.steps { (render_operator_row(operator)) }
                div.bottom {
                    (render_progress(stage.state, stage.done_tasks, stage.tasks))
                    @if let Some(seconds) = stage.get_elapsed_seconds(request.now).filter(|_| stage.state != WorkState::Waiting) { span { (Seconds(seconds)) } }
                }
            }
        },
        NodeContent::Skipped(id, skipped) => html! {
            div.node data-key={ "skipped-" (id) } data-state="skipped" style=(position_style) {
                div.top { b { "Earlier stage" } (render_badge("skipped")) }
                (render_operator_row(&skipped.step))
                div.bottom { (Count(skipped.tasks)) " tasks not run again" }
            }
        },
    }
}

fn render_operator_row(operator: &Step) -> Html {
    html! {
        div.step title=(operator) {
            b.operation { (operator.operation) }
            @match operator.cache {
                Some(CacheUse::Reads) => span.mark.reads title="Read from the cache" { "cached" },
                Some(CacheUse::Fills) => span.mark title="Kept in the cache once computed" { "caches" },
                None => {}
            }
            (components::render_call_site(operator))
        }
    }
}
