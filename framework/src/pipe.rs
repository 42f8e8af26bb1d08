//! Piping each partition through an external program.
//!
//! The task's thread both writes the program's input and reads its output, so it polls for whichever pipe is ready.

use crate::batch::{Interrupt, OperatorResult, ReusingEmitter, Sink};
use crate::lineage::{CallSite, PartitionLayout, RddDescriptor};
use crate::lines::{MAX_LINE_BYTES, push_lines};
use crate::pipeline::PartitionContext;
use crate::process_tree::ProcessTree;
use crate::rdd::{Partitioning, Rdd, create_one_to_one_layout};
use crate::{Data, TaskError};
use firesteel_executor::{TaskEvent, TaskHookGuard};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::{Deserialize, Serialize};
use std::ffi::{OsStr, OsString};
use std::fmt::Display;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::path::PathBuf;
use std::process::{Command, ExitStatus};
use std::sync::Arc;
use std::thread;

/// The default capacity of a pipe.
const CHUNK_BYTES: usize = 64 << 10;
/// The number of bytes at the end of stderr that an error message quotes.
const STDERR_TAIL_BYTES: usize = 1000;

/// Options for the program that [`Rdd::pipe_with`] starts.
///
/// ```
/// # let sc = firesteel::Context::local(2);
/// let options = firesteel::PipeOptions { folder: Some("/".into()), ..Default::default() };
/// assert_eq!(sc.parallelize([1]).pipe_with(["pwd"], options).collect()?, ["/"]);
/// # Ok::<(), firesteel::Error>(())
/// ```
#[derive(Serialize, Deserialize, Clone, Default, Debug)]
pub struct PipeOptions {
    /// Environment variables to set, in addition to those inherited from the executor.
    pub env: Vec<(String, String)>,
    /// The program's working directory. The default is the executor's working directory.
    pub folder: Option<PathBuf>,
}

impl<T: Data + Display> Rdd<T> {
    /// Starts a program for each partition, including empty partitions, and writes each record to its stdin as one
    /// line. The lines of its stdout are the records of the result. `command` is the program followed by its arguments;
    /// no shell splits or expands them.
    ///
    /// A nonzero exit status fails the task. Note that `grep` exits with status 1 when nothing matches. If the task
    /// ends before the program does, the program and the processes that it has started are killed.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let shouted = sc.parallelize(["flint", "steel"].map(String::from)).pipe(["tr", "a-z", "A-Z"]);
    /// assert_eq!(shouted.collect()?, ["FLINT", "STEEL"]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn pipe(&self, command: impl IntoIterator<Item: AsRef<OsStr>>) -> Rdd<String> {
        self.pipe_with(command, PipeOptions::default())
    }

    /// Like [`pipe`](Self::pipe), but with the environment variables and working directory in `options`.
    ///
    /// ```
    /// # let sc = firesteel::Context::local(2);
    /// let options = firesteel::PipeOptions { env: vec![("UNIT".into(), "kg".into())], ..Default::default() };
    /// let weights = sc.parallelize([5]).pipe_with(["sh", "-c", "read n; echo $n $UNIT"], options);
    /// assert_eq!(weights.collect()?, ["5 kg"]);
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn pipe_with(&self, command: impl IntoIterator<Item: AsRef<OsStr>>, options: PipeOptions) -> Rdd<String> {
        let call_site = CallSite::capture_caller("pipe");
        let command = Vec::from_iter(command.into_iter().map(|argument| argument.as_ref().to_owned()));
        if command.is_empty() {
            return Rdd::create_failing_rdd(
                self.context(),
                call_site,
                "the command is empty; expected a program and its arguments".into(),
            );
        }
        let compute_layout = |parent: &Arc<RddDescriptor>| {
            Ok(PartitionLayout { has_side_effects: true, ..create_one_to_one_layout(parent, Partitioning::Dropped) })
        };
        self.create_child(call_site, compute_layout, (command, options), |(command, options), partition, sink| {
            let mut program = PipedProcess::start(command, options, partition, sink)?;
            let mut lines = Vec::new();
            let write_result = partition.try_for_each_record(0, |record: &T| {
                writeln!(lines, "{record}").map_err(Interrupt::invalid_argument)?;
                if lines.len() < CHUNK_BYTES { Ok(()) } else { program.write_input(&mut lines) }
            });
            // A program may exit without reading all of its input, as `head` does.
            match write_result.and_then(|()| program.write_input(&mut lines)) {
                Err(Interrupt::LimitReached) if program.status.is_some() => program.finish(),
                other => other.and_then(|()| program.finish()),
            }
        })
    }
}

struct PipedProcess<'a> {
    name: &'a OsStr,
    partition: &'a PartitionContext<'a>,
    processes: Arc<ProcessTree>,
    _cancellation_hook: TaskHookGuard<'a>,
    /// Set once the process has exited and all of its output has been read.
    status: Option<ExitStatus>,
    /// The read end also stays open in this process, so that a write never raises SIGPIPE.
    stdin: Option<(PipeWriter, PipeReader)>,
    stdout: Option<PipeReader>,
    stderr: Option<PipeReader>,
    stdout_buffer: Vec<u8>,
    stderr_tail: Vec<u8>,
    out: ReusingEmitter<'a, String>,
}

impl<'a> PipedProcess<'a> {
    fn start(
        command: &'a [OsString],
        options: &PipeOptions,
        partition: &'a PartitionContext,
        sink: Sink<'a, String>,
    ) -> OperatorResult<Self> {
        let name = &*command[0];
        let spawn = || -> io::Result<_> {
            let ((child_stdin, stdin), (stdout, child_stdout), (stderr, child_stderr)) =
                (io::pipe()?, io::pipe()?, io::pipe()?);
            rustix::io::ioctl_fionbio(&stdin, true)?;
            let mut process = Command::new(name);
            process.args(&command[1..]).envs(options.env.iter().cloned());
            options.folder.iter().for_each(|directory| _ = process.current_dir(directory));
            process.stdin(child_stdin.try_clone()?).stdout(child_stdout).stderr(child_stderr);
            let processes = Arc::new(ProcessTree::start(&stdout, &stderr, || process.spawn())?);
            Ok((processes, Some((stdin, child_stdin)), Some(stdout), Some(stderr)))
        };
        let (processes, stdin, stdout, stderr) = spawn().map_err(|error| {
            Interrupt::invalid_argument(format!(
                "cannot start {name:?}: {error}; pass the program and each argument as separate items"
            ))
        })?;
        // The task's thread may be blocked in a closure of another operator, and then does not notice a cancellation.
        let hook_processes = processes.clone();
        let cancellation_hook = partition.add_hook(move |event| {
            if event == TaskEvent::Cancelled {
                let processes = hook_processes.clone();
                let _ = thread::Builder::new().spawn(move || processes.kill());
            }
        });
        Ok(Self {
            name,
            partition,
            processes,
            _cancellation_hook: cancellation_hook,
            status: None,
            stdin,
            stdout,
            stderr,
            stdout_buffer: Vec::new(),
            stderr_tail: Vec::new(),
            out: ReusingEmitter::new(sink),
        })
    }

    /// Writes all of `lines` to stdin, and clears the buffer. Returns `LimitReached` if the process has exited.
    fn write_input(&mut self, lines: &mut Vec<u8>) -> OperatorResult {
        let mut unwritten = &lines[..];
        while !unwritten.is_empty() {
            let (stdin, _) = self.stdin.as_mut().expect("stdin is open until all input is written");
            match stdin.write(unwritten) {
                Ok(written) => unwritten = &unwritten[written..],
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => self.poll_pipes()?,
                Err(error) => return Err(self.create_failure(error)),
            }
            if self.status.is_some() {
                return Err(Interrupt::LimitReached);
            }
        }
        lines.clear();
        Ok(())
    }

    fn finish(&mut self) -> OperatorResult {
        self.stdin = None;
        while self.status.is_none() {
            self.poll_pipes()?;
        }
        match self.status.filter(|status| !status.success()) {
            Some(status) => {
                let stderr_text = String::from_utf8_lossy(self.stderr_tail.trim_ascii());
                Err(self.create_failure(format!(
                    "{status}{}{stderr_text}",
                    if stderr_text.is_empty() { "" } else { "; stderr: " }
                )))
            }
            None => self.emit_lines(self.stdout_buffer.len()),
        }
    }

    /// Waits until a pipe is ready or a short timeout expires, and reads the available stdout and stderr.
    fn poll_pipes(&mut self) -> OperatorResult {
        self.partition.check_preemption()?;
        // Only stdout must be closed first, because a descendant may hold stderr open after the process has exited.
        let status = if self.stdout.is_none() { self.processes.try_wait() } else { Ok(None) };
        let status = status.map_err(|error| self.create_failure(error))?;
        let outputs = [&self.stdout, &self.stderr].into_iter().flatten().map(|pipe| PollFd::new(pipe, PollFlags::IN));
        let mut pipes =
            Vec::from_iter(outputs.chain(self.stdin.iter().map(|(pipe, _)| PollFd::new(pipe, PollFlags::OUT))));
        // A process that has closed its stdout is usually about to exit, so the timeout is shorter.
        let is_stdout_closed = self.stdout.is_none();
        let timeout = Timespec { tv_sec: 0, tv_nsec: if is_stdout_closed { 200_000 } else { 50_000_000 } };
        rustix::io::retry_on_intr(|| poll(&mut pipes, Some(&timeout))).map_err(|error| self.create_failure(error))?;
        let mut ready = pipes.iter().map(|pipe| !pipe.revents().is_empty());
        let [is_stdout_ready, is_stderr_ready] =
            [&self.stdout, &self.stderr].map(|pipe| pipe.is_some() && ready.next() == Some(true));

        if is_stderr_ready {
            let start_offset =
                read_available(&mut self.stderr, &mut self.stderr_tail).map_err(|error| self.create_failure(error))?;
            let _ = io::stderr().write_all(&self.stderr_tail[start_offset..]);
            self.stderr_tail.drain(..self.stderr_tail.len().saturating_sub(STDERR_TAIL_BYTES));
        }
        if is_stdout_ready {
            let start_offset = read_available(&mut self.stdout, &mut self.stdout_buffer)
                .map_err(|error| self.create_failure(error))?;
            match memchr::memrchr(b'\n', &self.stdout_buffer[start_offset..]) {
                Some(newline_index) => self.emit_lines(start_offset + newline_index + 1)?,
                None if start_offset > MAX_LINE_BYTES => {
                    return Err(self.create_failure("a line of its stdout is longer than 1 GiB"));
                }
                None => {}
            }
        }
        self.status = status.filter(|_| !is_stderr_ready);
        Ok(())
    }

    fn emit_lines(&mut self, byte_count: usize) -> OperatorResult {
        let create_utf8_error =
            |_| Interrupt::invalid_argument(format!("{:?} printed bytes that are not UTF-8", self.name));
        push_lines(
            simdutf8::basic::from_utf8(&self.stdout_buffer[..byte_count]).map_err(create_utf8_error)?,
            &mut self.out,
        )?;
        self.stdout_buffer.drain(..byte_count);
        Ok(())
    }

    fn create_failure(&self, cause: impl Display) -> Interrupt {
        TaskError::from(format!("{:?} failed: {cause}", self.name)).into()
    }
}

impl Drop for PipedProcess<'_> {
    fn drop(&mut self) {
        self.processes.kill();
    }
}

/// Appends the available bytes of a ready `pipe` to `bytes`, and returns the offset of the first new byte. Closes the
/// pipe at end of file.
fn read_available(pipe: &mut Option<PipeReader>, bytes: &mut Vec<u8>) -> io::Result<usize> {
    let mut chunk = [0; CHUNK_BYTES];
    let read_count = pipe.as_mut().map_or(Ok(0), |pipe| pipe.read(&mut chunk))?;
    pipe.take_if(|_| read_count == 0);
    bytes.extend_from_slice(&chunk[..read_count]);
    Ok(bytes.len() - read_count)
}
