//! `firesteel shell` on a pseudo-terminal, connected to a real cluster.

use crate::harness::*;
use crate::shell::build_toolchain_command;
use crate::terminal::Terminal;
use rustix::process::Signal;
use std::fs;

const PROMPT: &str = ">> ";

fn open_shell(cluster: &Cluster) -> Terminal {
    let line = "stty cols 200 rows 50; NO_COLOR=1 exec firesteel shell";
    Terminal::open(build_toolchain_command(cluster, "script", &[]), line)
}

impl Terminal {
    /// Types `line`, and returns the output up to the next prompt.
    #[track_caller]
    fn enter_line(&mut self, line: &str) -> String {
        self.press_keys(&format!("{line}\r"));
        self.read_until("\n");
        self.read_until(PROMPT)
    }

    #[track_caller]
    fn assert_prints(&mut self, line: &str, expected: &str) {
        assert_contains_all(&self.enter_line(line), &[&format!("{expected}\r\n")]);
    }
}

#[test]
fn variables_and_cache_survive_errors_panics_ctrl_c_and_executor_loss() {
    let cluster = Cluster::with_agents(2);
    cluster.write_file("app.log", "ERROR MySQL\nINFO MySQL\nERROR HDFS\n".repeat(1000));
    let mut shell = open_shell(&cluster);
    assert_contains_all(&shell.read_until(PROMPT), &[&cluster.read_address()]);
    shell.press_keys("fn is_error(line: &String) -> bool {\r");
    shell.read_until(".. ");
    shell.enter_line("line.starts_with(\"ERROR\") }");
    shell.enter_line("let errors = sc.text_file(\"app.log\").filter(is_error).cache();");
    shell.assert_prints("let needle = String::from(\"MySQL\"); errors.count()?", "2000");
    let app = cluster.list_json("apps")[0]["id"].as_str().unwrap().to_owned();
    cluster.wait_for_cores(&[(&app, 0.0)]);

    // After this rename, the lines are available only from the cache.
    fs::rename(cluster.get_path("app.log"), cluster.get_path("away.log")).unwrap();
    assert_contains_all(&shell.enter_line("errors.cont()"), &["no method named `cont`", "1 | errors.cont()"]);
    assert_contains_all(
        &shell.enter_line("drop(needle); errors.id(); panic!(\"here\")"),
        &["panicked at entry 5:1", "here"],
    );
    assert_contains_all(
        &shell.enter_line("errors.foreach(|_| panic!(\"there\"))?"),
        &["foreach at entry 6:1", "there"],
    );
    shell.press_keys("errors.foreach(|_| std::thread::sleep(std::time::Duration::from_secs(99)))?\r");
    shell.read_until("running)");
    shell.press_keys("\x03");
    assert_contains_all(&shell.read_until(PROMPT), &["interrupted"]);
    let query = "errors.filter(capture!([needle] move |line| line.contains(needle.as_str()))).count()?";
    shell.assert_prints(query, "1000");

    // New executors must run the second entry's code, which they have not loaded yet.
    fs::rename(cluster.get_path("away.log"), cluster.get_path("app.log")).unwrap();
    for executor in cluster.list_json("executors") {
        let pid = executor["pid"].as_u64().unwrap() as u32;
        send_signal(pid, Signal::KILL);
        wait_for_exit(pid);
    }
    // Recall the previous line with the Up key, and append to it.
    shell.assert_prints("\x1b[A + 1", "1001");
    shell.press_keys("\x04");
    assert!(wait_until("the shell ends", || shell.script.try_wait().unwrap()).success());
    cluster.wait_for_idle_agents();

    let mut shell = open_shell(&cluster);
    shell.read_until(PROMPT);
    shell.press_keys("\x1b[A");
    shell.read_until("count()? + 1");
}
