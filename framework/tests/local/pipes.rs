use crate::wait_until;
use firesteel::{Context, Error, Result};
use std::fs;
use std::path::Path;
use std::sync::RwLock;

#[test]
fn program_receives_each_partition_and_literal_arguments() -> Result<()> {
    let sc = Context::local(2);
    assert_eq!(sc.parallelize_into([1, 2], 3).pipe(["wc", "-l"]).collect()?, ["0", "1", "1"]);
    assert_eq!(
        sc.parallelize([0]).pipe(["printf", "%s\\r\\n\\nlast", "a 'b' $HOME; c"]).collect()?,
        ["a 'b' $HOME; c", "", "last"]
    );
    Ok(())
}

#[test]
fn pipe_does_not_deadlock_in_any_io_order() -> Result<()> {
    let numbers = Context::local(2).range_into(0, 100_000, 1, 1);
    let scripts = [
        ("cat", 100_000),
        ("tac", 100_000),
        ("seq 100000; cat", 200_000),
        ("head -n 2", 2),
        ("(while kill -0 $PPID; do sleep 1; done) >/dev/null & cat", 100_000),
        ("exec >&- 2>&-; cat >/dev/null", 0),
        ("exec <&-; seq 70000", 70_000),
    ];
    for (script, expected_line_count) in scripts {
        assert_eq!(numbers.pipe(["sh", "-c", script]).count()?, expected_line_count, "{script}");
    }
    Ok(())
}

#[test]
fn take_or_cancel_stops_an_endless_pipe() -> Result<()> {
    let one = Context::local(1).parallelize([5_u64]);
    let endless = one.flat_map(|start| *start..);
    assert_eq!([endless.pipe(["cat"]).take(1)?, endless.pipe(["head", "-n", "1"]).collect()?], [["5"]; 2]);
    assert_eq!(one.pipe(["yes"]).take(2)?, ["y", "y"]);
    let job = one.pipe(["sleep", "600"]).count_async();
    while one.context().active_jobs()?.is_empty() {}
    job.cancel();
    assert!(matches!(job.join(), Err(Error::Cancelled)));
    assert_eq!(one.count()?, 1, "the only core should be free again");
    Ok(())
}

/// Returns a command that runs the shell script `script`, in which `start` runs a process that appends its pid to
/// `pid_path` and sleeps.
fn create_sleeping_command(script: &str, pid_path: &Path) -> [String; 4] {
    // As under an agent, this process adopts orphans, so a killed process that is not reaped stays in /proc.
    rustix::process::set_child_subreaper(Some(rustix::process::getpid())).unwrap();
    let script = format!(r#"start() {{ sh -c 'echo $$ >>"$0"; exec sleep 100' "$0"; }}; {script}"#);
    ["sh", "-c", &script, pid_path.to_str().unwrap()].map(String::from)
}

fn read_pids(pid_path: &Path) -> Vec<String> {
    fs::read_to_string(pid_path).unwrap_or_default().lines().map(String::from).collect()
}

fn has_remaining_process(pid_path: &Path) -> bool {
    read_pids(pid_path).iter().any(|pid| Path::new("/proc").join(pid).exists())
}

#[test]
fn cancel_or_take_kills_and_reaps_the_descendants_of_a_pipe() -> Result<()> {
    let one = Context::local(1).parallelize([1]);
    let directory = tempfile::tempdir()?;
    // In the second script one process has neither output pipe, and in the third the shell exits first.
    for (index, script) in ["start | start", "start >/dev/null 2>&1 & start", "start | start &"].iter().enumerate() {
        let pid_path = directory.path().join(index.to_string());
        let job = one.pipe(create_sleeping_command(script, &pid_path)).count_async();
        wait_until(|| read_pids(&pid_path).len() == 2);
        job.cancel();
        assert!(matches!(job.join(), Err(Error::Cancelled)));
        assert!(!has_remaining_process(&pid_path), "{script}");
    }

    let pid_path = directory.path().join("take");
    let command = create_sleeping_command(r#"start & until [ -s "$0" ]; do sleep 0.01; done; yes"#, &pid_path);
    assert_eq!(one.pipe(command).take(1)?, ["y"]);
    assert!(!has_remaining_process(&pid_path));
    Ok(())
}

#[test]
fn cancel_kills_a_pipe_while_a_closure_of_its_task_blocks() -> Result<()> {
    static BARRIER: RwLock<()> = RwLock::new(());
    let barrier_guard = BARRIER.write().unwrap();
    let directory = tempfile::tempdir()?;
    let pid_path = directory.path().join("pids");
    let blocked = Context::local(1).parallelize([1]).filter(|_| BARRIER.read().is_ok());
    let job = blocked.pipe(create_sleeping_command("start | start", &pid_path)).count_async();
    wait_until(|| read_pids(&pid_path).len() == 2);
    job.cancel();
    wait_until(|| !has_remaining_process(&pid_path));
    drop(barrier_guard);
    assert!(matches!(job.join(), Err(Error::Cancelled)));
    Ok(())
}

#[test]
fn pipe_error_names_program_status_and_stderr() {
    let numbers = Context::local(2).parallelize([1]);
    let cases: [(&[&str], _); 5] = [
        (&["sh", "-c", "echo partial; echo no input >&2; exit 3"], "\"sh\" failed: exit status: 3; stderr: no input"),
        (&["grep", "x"], "\"grep\" failed: exit status: 1 (tried"),
        (&["tr a b"], "cannot start \"tr a b\": No such file"),
        (&["printf", "\\377\\n"], "not UTF-8"),
        (&[], "the command is empty"),
    ];
    for (command, expected) in cases {
        let error = numbers.pipe(command).count().unwrap_err().to_string();
        assert!(error.contains(expected) && error.contains(&format!("pipe at {}", file!())), "{error}");
    }
}
