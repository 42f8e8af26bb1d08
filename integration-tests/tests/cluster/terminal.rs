//! A command on a pseudo-terminal, which util-linux's `script` provides.

use crate::harness::wait_until;
use std::io::{BufReader, Read, Write};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};

pub struct Terminal {
    pub script: Child,
    output: Arc<Mutex<Vec<u8>>>,
}

impl Terminal {
    /// Runs `shell_line` on a new terminal. `script` is a command for the program `script`, without arguments.
    pub fn open(mut script: Command, shell_line: &str) -> Self {
        script.args(["-qefc", shell_line, "/dev/null"]).env("TERM", "xterm");
        let mut script = script.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let (output, stdout) = (Arc::<Mutex<Vec<u8>>>::default(), script.stdout.take().unwrap());
        let shared_output = output.clone();
        std::thread::spawn(move || {
            BufReader::new(stdout).bytes().flatten().for_each(|byte| shared_output.lock().unwrap().push(byte))
        });
        Self { script, output }
    }

    pub fn press_keys(&mut self, keys: &str) {
        self.script.stdin.as_mut().unwrap().write_all(keys.as_bytes()).unwrap();
    }

    /// Waits until the terminal's unconsumed output contains `text`, and returns all of that output.
    #[track_caller]
    pub fn wait_for_text(&self, text: &str) -> String {
        wait_until(text, || {
            Some(String::from_utf8_lossy(&self.output.lock().unwrap()).into())
                .filter(|output: &String| output.contains(text))
        })
    }

    /// Waits for `text`, and removes and returns the output up to its end, so that the next call searches only later
    /// output.
    #[track_caller]
    pub fn read_until(&self, text: &str) -> String {
        wait_until(&format!("the terminal shows {text:?}"), || {
            let mut output = self.output.lock().unwrap();
            let offset = output.windows(text.len()).position(|window| window == text.as_bytes())?;
            Some(String::from_utf8_lossy(output.drain(..offset + text.len()).as_slice()).into())
        })
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        let _ = self.script.kill().and_then(|()| self.script.wait());
    }
}
