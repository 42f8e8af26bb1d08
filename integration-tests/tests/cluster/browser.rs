//! Chromium, driven over WebDriver.

use crate::harness::*;
use serde_json::{Value, json};
use std::process::{Child, Command, Stdio};

pub const TAB: &str = "\u{e004}";
pub const ENTER: &str = "\u{e007}";

pub struct Browser {
    driver: Child,
    session_url: String,
    master_url: String,
    _profile: tempfile::TempDir,
}

impl Browser {
    /// Starts a browser for the status page of `cluster`, without signing in.
    pub fn start(cluster: &Cluster) -> Self {
        let (port, profile) = (reserve_port(), tempfile::tempdir().unwrap());
        let mut driver = Command::new("chromedriver");
        let driver = driver.arg(format!("--port={port}")).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        let mut flags = Vec::from_iter(
            "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking \
             --disable-component-update --disable-sync --no-proxy-server --window-size=1280,700"
                .split(' ')
                .map(String::from),
        );
        // Every host except 127.0.0.1 fails to resolve, so the browser can reach only loopback.
        flags.push("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1".into());
        flags.push(format!("--user-data-dir={}", profile.path().display()));
        flags.extend(rustix::process::geteuid().is_root().then(|| "--no-sandbox".into()));
        let (session, master) =
            (format!("http://127.0.0.1:{port}/session"), format!("http://{}", cluster.read_address()));
        let mut browser = Self { driver, session_url: session, master_url: master, _profile: profile };
        wait_until("chromedriver listens", || std::net::TcpStream::connect(("127.0.0.1", port)).ok());
        // The certificates of test masters are self-signed.
        let capabilities = json!({"acceptInsecureCerts": true, "goog:chromeOptions": {"args": flags}, "goog:loggingPrefs": {"browser": "SEVERE"}});
        let new_session = browser.post("", json!({"capabilities": {"alwaysMatch": capabilities}}));
        browser.session_url += &format!("/{}", new_session["sessionId"].as_str().unwrap());
        browser
    }

    pub fn start_signed_in(cluster: &Cluster) -> Self {
        let browser = Self::start(cluster);
        browser.post("/url", json!({"url": cluster.run_cli(&["ui"]).expect_success().trim()}));
        browser
    }

    /// Submits a wrong token in the open sign-in form, waits for the error, and then submits `token`.
    pub fn sign_in_after_wrong_token(&self, token: &str) {
        self.wait_until("document.activeElement.name == 'token'");
        self.press_keys(&format!("wrong{ENTER}"));
        self.wait_for_text("[role=alert]", &["does not know that token"]);
        self.wait_until("document.activeElement.name == 'token'");
        self.press_keys(&format!("{token}{ENTER}"));
    }

    fn try_post(&self, path: &str, body: Value) -> Result<Value, String> {
        let mut command = Command::new("curl");
        command.args(["--noproxy", "*", "-H", "Content-Type: application/json", "-d", &body.to_string()]);
        match run_curl(command, "", &format!("{}{path}", self.session_url)) {
            (200, response) => Ok(serde_json::from_str::<Value>(&response).unwrap()["value"].take()),
            (_, response) => Err(response),
        }
    }

    #[track_caller]
    pub fn post(&self, path: &str, body: Value) -> Value {
        self.try_post(path, body).unwrap()
    }

    pub fn open_path(&self, path: &str) {
        self.post("/url", json!({"url": format!("{}{path}", self.master_url)}));
    }

    fn try_evaluate(&self, expression: &str) -> Result<Value, String> {
        let script = format!("const $ = (selector) => document.querySelector(selector); return ({expression})");
        self.try_post("/execute/sync", json!({"script": script, "args": []}))
    }

    /// Returns the value of a JavaScript expression, in which `$` is `document.querySelector`.
    #[track_caller]
    pub fn evaluate(&self, expression: &str) -> Value {
        self.try_evaluate(expression).unwrap()
    }

    /// Waits until the JavaScript expression `condition` is true. An exception counts as false.
    #[track_caller]
    pub fn wait_until(&self, condition: &str) {
        wait_until(condition, || self.try_evaluate(condition).ok().filter(|value| *value == true));
    }

    #[track_caller]
    pub fn wait_for_text(&self, selector: &str, fragments: &[&str]) {
        self.wait_until(&format!(
            "{}.every((part) => $({}).textContent.includes(part))",
            json!(fragments),
            json!(selector)
        ));
    }

    pub fn click(&self, selector: &str) {
        let element_reference = self.post("/element", json!({"using": "css selector", "value": selector}));
        let element = element_reference.as_object().unwrap().values().next().unwrap().as_str().unwrap();
        self.post(&format!("/element/{element}/click"), json!({}));
    }

    /// Moves the pointer to a position in the viewport.
    pub fn move_pointer(&self, x: i64, y: i64) {
        self.perform_pointer_actions(json!([{"type": "pointerMove", "x": x, "y": y}]));
    }

    /// Moves the pointer to the center of the first element that matches `selector`, and returns that position.
    pub fn point_at(&self, selector: &str) -> (i64, i64) {
        let rectangle = self.evaluate(&format!("$({}).getBoundingClientRect()", json!(selector)));
        let get_center = |start: &str, size: &str| {
            (rectangle[start].as_f64().unwrap() + rectangle[size].as_f64().unwrap() / 2.0) as i64
        };
        let position = (get_center("x", "width"), get_center("y", "height"));
        self.move_pointer(position.0, position.1);
        position
    }

    /// Clicks at the pointer's current position.
    pub fn click_at_pointer(&self) {
        self.perform_pointer_actions(json!([{"type": "pointerDown", "button": 0}, {"type": "pointerUp", "button": 0}]));
    }

    fn perform_pointer_actions(&self, actions: Value) {
        self.post("/actions", json!({"actions": [{"type": "pointer", "id": "mouse", "actions": actions}]}));
    }

    pub fn press_keys(&self, keys: &str) {
        let key_actions =
            keys.chars().flat_map(|key| ["keyDown", "keyUp"].map(|kind| json!({"type": kind, "value": key})));
        self.post(
            "/actions",
            json!({"actions": [{"type": "key", "id": "keys", "actions": Vec::from_iter(key_actions)}]}),
        );
    }

    /// Sends `command` of the `Emulation` domain of the Chrome DevTools Protocol.
    pub fn send_emulation_command(&self, command: &str, parameters: Value) {
        self.post("/goog/cdp/execute", json!({"cmd": format!("Emulation.{command}"), "params": parameters}));
    }

    /// Asserts that the browser has logged no script error and no Content Security Policy violation.
    #[track_caller]
    pub fn assert_no_errors(&self) {
        assert_eq!(self.post("/se/log", json!({"type": "browser"})), json!([]));
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        let _ = Command::new("curl").args(["--noproxy", "*", "-m", "20", "-X", "DELETE", &self.session_url]).output();
        let _ = self.driver.kill().and_then(|()| self.driver.wait());
    }
}
