//! The `demo` command: two agents, and two tenants' apps that cache and shuffle across them.

mod word_graph;

use crate::daemons::{format_status_page_url, run_agents, start_cluster};
use crate::listings;
use crate::signals::listen_for_shutdown;
use anyhow::{Context, ensure};
use firesteel::progress::format_bar;
use firesteel_protocol::api::{self, AppState, LogStream, OfferState, Submission, TenantSettings, TenantToken};
use firesteel_protocol::{Client, StateDirectory};
use firesteel_resource_manager::agent::can_isolate_tenants;
use firesteel_resource_manager::config::{AgentConfig, MasterConfig};
use firesteel_resource_manager::master::Master;
use std::collections::BTreeSet;
use std::fs::{self, Permissions};
use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::{os::unix::fs::PermissionsExt, pin::pin};
use word_graph::WordGraph;

const README: &str = include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/", env!("CARGO_PKG_README")));
const MAX_DISPLAYED_ROWS: usize = 8;
const BAR_WIDTH: u64 = 24;

pub async fn run_demo(text_file: Option<PathBuf>) -> anyhow::Result<()> {
    let mut interrupted = pin!(listen_for_shutdown()?);
    let (title, text) = match text_file {
        None => ("Firesteel's README".into(), README.into()),
        Some(file) => {
            let text =
                fs::read_to_string(&file).with_context(|| format!("cannot read {} as UTF-8 text", file.display()))?;
            (file.display().to_string(), text)
        }
    };
    let graph = WordGraph::from_text(&text);
    ensure!(graph.vocabulary.len() > 1, "{title} has fewer than two different words; give a file with some prose");
    // A separate state directory and port avoid conflicts with a cluster that is already running.
    let temp_directory = tempfile::Builder::new().prefix("firesteel-demo-").tempdir()?;
    let home = StateDirectory::new(temp_directory.path().join("home"));
    let (master, agents) = start_cluster(
        &home,
        &MasterConfig { port: 0, no_auth: !can_isolate_tenants(), ..MasterConfig::default() },
        2,
        &AgentConfig::default(),
    )
    .await?;

    let mut outcome = Ok(());
    let demo = async {
        tokio::select! {
            result = run_sample_apps(&master, &home, temp_directory.path(), &title, &graph) => outcome = result,
            () = &mut interrupted => {}
        }
    };
    run_agents(agents, demo).await?;
    outcome
}

async fn run_sample_apps(
    master: &Master,
    home: &StateDirectory,
    directory: &Path,
    title: &str,
    graph: &WordGraph,
) -> anyhow::Result<()> {
    let administrator = master.client();
    let mut stdout = io::stdout();
    let agents: Vec<api::Agent> = administrator.list("/api/agents").await?;
    writeln!(stdout, "Started a master and two agents.\n\n{}", listings::format_listing(&agents))?;
    // Tenants may run as other users, so the input is world-readable. Its parent directory cannot be listed, and its
    // own name cannot be guessed.
    fs::set_permissions(directory, Permissions::from_mode(0o711))?;
    let input_directory = tempfile::Builder::new().rand_bytes(24).tempdir_in(directory)?;
    let directory = input_directory.path();
    fs::set_permissions(directory, Permissions::from_mode(0o711))?;
    for (name, content) in [("text", graph.format_words()), ("edges", graph.format_edges())] {
        fs::write(directory.join(name), content)?;
        fs::set_permissions(directory.join(name), Permissions::from_mode(0o644))?;
    }

    let (counts, ranks) = tokio::try_join!(
        run_example(&administrator, "analytics", directory, &["wordcount", "text"]),
        run_example(&administrator, "search", directory, &["pagerank", "edges", "20"]),
    )?;
    let mut count_rows = Vec::from_iter(parse_rows(&counts));
    // The last row has the number of distinct words.
    count_rows.pop();
    writeln!(stdout, "\nTenant analytics counted the words of {title}, apart from common English ones:")?;
    write!(stdout, "{}", format_chart(&count_rows)?)?;
    let mut rank_rows = Vec::new();
    for (node, rank) in parse_rows(&ranks) {
        rank_rows.push((graph.vocabulary[node.parse::<usize>()?].as_str(), rank));
    }
    writeln!(stdout, "\nMeanwhile tenant search found its keywords, with PageRank on a graph of adjacent words:")?;
    write!(stdout, "{}", format_chart(&rank_rows)?)?;

    let mut offers: Vec<api::Offer> = administrator.list("/api/offers?all=true").await?;
    offers.retain(|offer| offer.state == OfferState::Accepted);
    let agents = BTreeSet::from_iter(offers.iter().map(|offer| &offer.agent));
    writeln!(stdout, "\nThey accepted {} offers on {} agents.", offers.len(), agents.len())?;
    if !stdout.is_terminal() {
        writeln!(stdout, "Status page: {}/ (on a terminal, the demo stays up to show it)", administrator.url())?;
    } else {
        writeln!(stdout, "Status page: {}", format_status_page_url(master))?;
        let home = home.path().display();
        writeln!(
            stdout,
            "\nTo submit your own, run `export FIRESTEEL_HOME={home}` in another terminal. Ctrl-C stops the cluster."
        )?;
        std::future::pending::<()>().await;
    }
    Ok(())
}

fn parse_rows(output: &str) -> impl Iterator<Item = (&str, &str)> {
    output.lines().filter_map(|line| line.split_once('\t'))
}

/// Formats the first of `rows` as a bar chart. Each row is a label and a number, and the numbers are descending.
fn format_chart(rows: &[(&str, &str)]) -> anyhow::Result<String> {
    let mut chart = String::new();
    let mut max_value = 0.0_f64;
    for (label, number) in rows.iter().take(MAX_DISPLAYED_ROWS) {
        let value: f64 = number.parse()?;
        max_value = max_value.max(value);
        let bar = format_bar((value / max_value * BAR_WIDTH as f64).ceil() as u64, BAR_WIDTH);
        let precision = if number.contains('.') { 2 } else { 0 };
        chart += &format!("  {bar} {value:>7.precision$}  {label}\n");
    }
    Ok(chart)
}

/// Adds `tenant`, submits `example` with that tenant's token, and returns the app's stdout.
async fn run_example(
    administrator: &Client,
    tenant: &str,
    working_directory: &Path,
    example: &[&str],
) -> anyhow::Result<String> {
    let read_only = vec![working_directory.canonicalize()?.to_string_lossy().into()];
    let settings = TenantSettings { read_only, ..TenantSettings::default() };
    let tenant_token: TenantToken = administrator.post(&format!("/api/tenants/{tenant}"), &settings).await?;
    let master = Client::new(administrator.url(), Some(tenant_token.token));

    let current_executable = std::env::current_exe()?.to_string_lossy().into_owned();
    let program = Some(master.upload(Path::new(&current_executable)).await?);
    let command = [&current_executable, "example"].iter().chain(example).map(ToString::to_string).collect();
    let (name, working_directory) = (Some(example[0].into()), settings.read_only.first().cloned());
    let app =
        master.submit_app(&Submission { name, command, program, working_directory, ..Submission::default() }).await?;
    let app = master.wait_for_app(&app.id).await?;
    let succeeded = app.state == AppState::Succeeded;
    let log = master
        .open_log(&app.id, if succeeded { LogStream::Stdout } else { LogStream::Stderr }, &Default::default())
        .await?
        .text()
        .await?;
    ensure!(succeeded, "{} {}: {log}", app.name, app.state);
    Ok(log)
}
