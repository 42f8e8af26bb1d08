//! The driver's side of a session. Entries run one at a time on the main thread, so variables need not be `Send`.

use crate::{CONTEXT_SLOT, Outcome, Reply, Request, Variables};
use firesteel::{Context, Library};
use firesteel_executor::panics;
use std::io::{self, BufReader, Write};
use std::os::{fd::AsFd, unix::net::UnixStream};
use std::sync::mpsc::{self, Sender};
use std::{fs, path::Path, process, thread};

/// Serves the shell that started this process until the connection closes. An executor serves its driver instead.
pub fn serve() -> ! {
    if let Err(error) = firesteel::run(|sc| Ok(serve_requests(sc)?)) {
        let _ = writeln!(io::stderr(), "firesteel: {error}");
    }
    process::exit(1)
}

fn serve_requests(sc: &Context) -> io::Result<()> {
    let mut shell = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    // Otherwise an entry that reads stdin would consume the requests.
    rustix::stdio::dup2_stdin(fs::File::open("/dev/null")?)?;
    let (sc, mut variables): (&'static Context, _) = (Box::leak(Box::new(sc.clone())), Variables::default());
    variables.put(CONTEXT_SLOT, sc);

    let ((queue, requests), incoming) = (mpsc::channel(), shell.try_clone()?);
    thread::spawn(move || read_requests(incoming, sc, &queue));
    let mut outcome = Ok(());
    loop {
        let _ = io::stdout().flush();
        let reply = serde_json::to_string(&Reply { outcome, slots: variables.slots() })?;
        writeln!(shell, "{reply}")?;
        let (tag, request) = requests.recv().map_err(io::Error::other)?;
        sc.add_job_tag(&tag);
        outcome =
            handle_request(request, &mut variables).unwrap_or_else(|error| Err(format!("cannot load it: {error}")));
        sc.remove_job_tag(&tag);
    }
}

/// Gives each request a tag for its jobs, so that cancellation does not affect the jobs of earlier entries.
fn read_requests(shell: UnixStream, sc: &Context, queue: &Sender<(String, Request)>) -> ! {
    let (requests, mut tag) = (serde_json::Deserializer::from_reader(BufReader::new(shell)).into_iter(), String::new());
    for (number, request) in requests.map_while(Result::ok).enumerate() {
        if let Request::Cancel = request {
            sc.cancel_jobs_with_tag(&tag);
        } else {
            tag = format!("shell-request-{number}");
            let _ = queue.send((tag.clone(), request));
        }
    }
    sc.stop();
    process::exit(0)
}

#[expect(unsafe_code, reason = "it loads what the shell has compiled")]
fn handle_request(request: Request, variables: &mut Variables) -> io::Result<Outcome> {
    // SAFETY: the shell builds each library with the compiler that built this one, and links it to this one.
    let load_library =
        |path: &Path, is_dependency| unsafe { Library::load_and_broadcast(fs::read(path)?, is_dependency) };
    Ok(match request {
        Request::Depend(path) => load_library(&path, true).map(|_| Ok(()))?,
        Request::Run(path) => {
            // SAFETY: the shell writes the function with this type.
            let entry = unsafe {
                load_library(&path, false)?.get_function::<fn(&mut Variables) -> Outcome>(c"firesteel_entry")?
            };
            // A variable's own `Clone` or `Drop` can panic outside the entry's statements.
            panics::catch_panic(|| entry(variables)).flatten()
        }
        Request::Retain(slots) => panics::catch_panic(|| variables.retain(&slots)),
        Request::Cancel => unreachable!("the reader thread handles `Cancel`"),
    })
}
