//! `shell`: reads entries, compiles each to a library, and has the host run it.

mod build_cache;
mod compiler;
mod diagnostic;
mod driver;
mod entry;
mod entry_paths;
mod input;
mod session;
mod source;
mod stored_type;
mod toolchain;

use crate::print_status;
use anyhow::{Context, anyhow};
use build_cache::BuildCache;
use compiler::Compiler;
use driver::Driver;
use entry::{Entry, ParseError};
use firesteel_protocol::{ClientError, MASTER_VARIABLE, StateDirectory};
use input::Input;
use session::{Failure, Session};
use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{env, process::ExitCode, thread};

const HELP: &str = "\
Type Rust. `sc` is the context, and all of `firesteel` is in scope:

  let errors = sc.text_file(\"logs/*.log\").filter(|line| line.starts_with(\"ERROR\")).cache();
  errors.count()?

:type EXPRESSION   Its type, without running it
:vars              The variables and their types
:dep CRATE         Add a crate, as `cargo add` does: `:dep regex@1`, `:dep chrono --features serde`
:help              This text
:quit              End the shell, as Ctrl-D does

Ctrl-C cancels the running job, or drops what you are typing.";

/// The parser recurses for each link of a chain such as `a + b + c`. Untouched pages cost nothing.
const STACK_BYTES: usize = 1 << 30;

/// Whether Ctrl-C has been pressed.
#[derive(Clone)]
struct Interrupt(Arc<AtomicBool>);

impl Interrupt {
    fn catch() -> io::Result<Self> {
        let flag = Arc::<AtomicBool>::default();
        signal_hook::flag::register(signal_hook::consts::SIGINT, flag.clone()).map(|_| Self(flag))
    }

    fn is_raised(&self) -> bool {
        self.0.load(Ordering::SeqCst)
    }

    fn take(&self) -> bool {
        self.0.swap(false, Ordering::SeqCst)
    }
}

/// Runs the bundle's host. The terminal sends it Ctrl-C too, but only the shell acts on it.
pub fn run_host() -> anyhow::Result<ExitCode> {
    Interrupt::catch()?;
    match firesteel_shell::bundle::run().context("cannot start the shell's host")? {}
}

pub async fn run(home: &StateDirectory) -> anyhow::Result<ExitCode> {
    let master = find_master(home).await?;
    let shell = thread::Builder::new().stack_size(STACK_BYTES).spawn(move || run_repl(master.as_deref()))?;
    shell.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// Returns the master's URL, or `None` to run locally. A master named by `FIRESTEEL_MASTER` must respond, whereas an
/// address in the state directory may be stale.
async fn find_master(home: &StateDirectory) -> anyhow::Result<Option<String>> {
    let is_named = env::var_os(MASTER_VARIABLE).is_some_and(|master| !master.is_empty());
    let master = match home.create_client() {
        Err(ClientError::NoCluster(_)) => return Ok(None),
        master => master?,
    };
    match master.get::<serde_json::Value>("/api/tenants?limit=1").await {
        Err(error) if error.is_transient() && !is_named => Ok(None),
        response => Ok(response.map(|_| Some(master.url().into()))?),
    }
}

fn run_repl(master: Option<&str>) -> anyhow::Result<ExitCode> {
    let (build_cache, interrupt) = (BuildCache::open()?, Interrupt::catch()?);
    let driver = Driver::start(&build_cache.get_program_path(), master, interrupt.clone())?;
    let mut session = Session::new(Compiler::new(build_cache)?, driver);
    let mut input = Input::open(build_cache::get_cache_root().join("history"), interrupt.clone())?;
    match (master, &input) {
        (None, _) => {
            print_status(format_args!("no cluster is running, so `sc` works locally; `firesteel up` starts one"))
        }
        (Some(master), Input::Terminal { .. }) => {
            print_status(format_args!("`sc` is on the cluster at {master}; try :help"))
        }
        (Some(_), Input::Script(_)) => {}
    }

    for number in 1.. {
        let Some(text) = input.read_entry()? else { break };
        let (command, text) = input::parse_command(&text).map_or((None, &*text), |(name, rest)| (Some(name), rest));
        if matches!(command, Some("quit" | "q" | "exit")) {
            break;
        }
        let outcome = handle_input(&mut session, number, command, text);
        let was_interrupted = interrupt.take();
        match &outcome {
            Ok(()) => {}
            Err(Failure::Other(error)) if session.driver.has_exited() => return Err(anyhow!("{error:#}")),
            Err(_) if was_interrupted => print_error("interrupted"),
            Err(Failure::Other(error)) => print_error(&format!("error: {error:#}")),
            Err(Failure::Diagnostics(diagnostics)) => {
                diagnostics
                    .iter()
                    .for_each(|diagnostic| print_error(&diagnostic.render(&source::format_entry_name(number), text)));
            }
        }
        if let Input::Script(script) = &input
            && (outcome.is_err() || was_interrupted)
        {
            print_status(format_args!("the script stopped at line {}", script.line_number));
            return Ok(if was_interrupted { ExitCode::from(130) } else { ExitCode::FAILURE });
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn handle_input(session: &mut Session, number: u64, command: Option<&str>, text: &str) -> Result<(), Failure> {
    let parse = || {
        let to_failure = |(ParseError::Incomplete(diagnostic) | ParseError::Invalid(diagnostic))| {
            Failure::Diagnostics(vec![diagnostic])
        };
        Entry::parse(text).map_err(to_failure)
    };
    let response = match command {
        None => {
            let entry = parse()?;
            return if entry.has_statements || !entry.items.is_empty() {
                session.run_entry(number, &entry)
            } else {
                Ok(())
            };
        }
        Some("type" | "t") => session.infer_expression_type(number, &parse()?)?,
        Some("vars") => Vec::from_iter(session.describe_variables()).join("\n"),
        Some("help" | "h") => HELP.into(),
        Some("dep") => {
            let names = session.add_crates(&parse_dependency_arguments(text)?)?;
            print_status(format_args!("added {}", names.join(", ")));
            return Ok(());
        }
        Some(other) => return Err(anyhow!("there is no command :{other}; :help lists them").into()),
    };
    Ok(writeln!(io::stdout(), "{response}").map_err(anyhow::Error::from)?)
}

/// The arguments of `cargo add`. It runs in another directory, so `--path` is made absolute.
fn parse_dependency_arguments(text: &str) -> anyhow::Result<Vec<String>> {
    let words = shlex::split(text).filter(|words| !words.is_empty());
    let mut words = words.context("name a crate, as in `:dep regex@1` or `:dep --path ../my-crate`")?;
    if let [name, equals, version] = &words[..]
        && equals == "="
    {
        return Ok(vec![format!("{name}@{version}")]);
    }
    anyhow::ensure!(!text.contains('{'), "write it as for `cargo add`: `:dep NAME --features A,B` or `:dep --path P`");
    if let Some(path) = words.iter_mut().skip_while(|word| *word != "--path").nth(1) {
        *path = std::path::absolute(&path)?.to_string_lossy().into();
    }
    Ok(words)
}

fn print_error(text: &str) {
    let _ = writeln!(io::stderr(), "{text}");
}
