//! The child process that runs the entries, and is the driver of the shell's app.

use super::Interrupt;
use anyhow::{Context, anyhow};
use firesteel_shell::{Reply, Request, bundle};
use std::io::{self, BufRead, BufReader, Write};
use std::os::{fd::OwnedFd, unix::net::UnixStream, unix::process::CommandExt};
use std::process::{Child, Command};
use std::time::Duration;
use std::{net::Shutdown, path::Path};

/// The interval at which Ctrl-C is checked, and after Ctrl-C at which cancellation is requested again.
const INTERRUPT_POLL_INTERVAL: Duration = Duration::from_millis(20);
/// After this many cancellation requests without a reply, the entry is assumed not to be waiting for a job.
const CANCEL_COUNT_BEFORE_HINT: u32 = 100;

pub struct Driver {
    process: Child,
    socket: BufReader<UnixStream>,
    interrupt: Interrupt,
}

impl Driver {
    /// Starts `program`, connected to the cluster at `master` or else in local mode, and waits until `sc` is ready.
    pub fn start(program: &Path, master: Option<&str>, interrupt: Interrupt) -> anyhow::Result<Self> {
        let (local_socket, driver_socket) = UnixStream::pair()?;
        local_socket.set_read_timeout(Some(INTERRUPT_POLL_INTERVAL))?;
        // `argv[0]` becomes the app's name.
        let process = Command::new(program)
            .arg0("shell")
            .arg(bundle::COMMAND)
            .env(firesteel_protocol::MASTER_VARIABLE, master.unwrap_or_default())
            .stdin(OwnedFd::from(driver_socket))
            .spawn()
            .with_context(|| {
                format!("cannot run {}; remove its directory, and restart the shell", program.display())
            })?;
        let mut driver = Self { process, socket: BufReader::new(local_socket), interrupt };
        driver.receive_reply().map(|_| driver)
    }

    pub fn execute_request(&mut self, request: &Request) -> anyhow::Result<Reply> {
        self.send_request(request);
        self.receive_reply()
    }

    pub fn has_exited(&mut self) -> bool {
        !matches!(self.process.try_wait(), Ok(None))
    }

    /// Ignores write errors, because the next read reports the driver's exit status.
    fn send_request(&mut self, request: &Request) {
        let _ = serde_json::to_vec(request).map(|line| self.socket.get_mut().write_all(&line));
    }

    fn receive_reply(&mut self) -> anyhow::Result<Reply> {
        let (mut line, mut cancel_count) = (Vec::new(), 0);
        while self.socket.read_until(b'\n', &mut line).is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock) {
            if self.interrupt.is_raised() {
                self.send_request(&Request::Cancel);
                cancel_count += 1;
                if cancel_count == CANCEL_COUNT_BEFORE_HINT {
                    crate::print_status(format_args!(
                        "Ctrl-C cancels only jobs, and this entry is not running one; Ctrl-\\ exits the shell"
                    ));
                }
            }
        }
        serde_json::from_slice(&line).map_err(|_| match self.shut_down() {
            Ok(status) => anyhow!("the shell's driver ended with {status}, and its variables are lost"),
            Err(error) => error.into(),
        })
    }

    fn shut_down(&mut self) -> io::Result<std::process::ExitStatus> {
        let _ = self.socket.get_ref().shutdown(Shutdown::Write);
        self.process.wait()
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        let _ = self.shut_down();
    }
}
