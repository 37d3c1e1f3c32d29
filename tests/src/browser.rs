//! Headless Chromium, driven through its debugging pipe.

use std::{
    io::{BufRead, BufReader, Write},
    os::{
        fd::OwnedFd,
        unix::{net::UnixStream, process::CommandExt},
    },
    path::Path,
    process::{Child, Command},
    time::Duration,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use nix::sys::signal::{Signal, killpg};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::eventually;

const FLAGS: &str = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking \
    --disable-component-update --disable-sync --hide-scrollbars --remote-debugging-pipe";

pub struct Browser {
    child: Child,
    pipe: BufReader<UnixStream>,
    session: Option<Value>,
    sent: u64,
    /// Scripts' errors, and what the content security policy has refused.
    pub complaints: Vec<String>,
    _profile: TempDir,
}

impl Browser {
    /// `YAGPCC_TEST_CHROMIUM` names another than the `chromium` on the path.
    pub fn start() -> Self {
        let profile = tempfile::tempdir().expect("a temporary directory");
        let program = std::env::var_os("YAGPCC_TEST_CHROMIUM");
        let (ours, theirs) = UnixStream::pair().expect("there are descriptors");
        ours.set_read_timeout(Some(Duration::from_mins(1))).expect("it is above 0");
        let child = Command::new("sh")
            .args(["-c", "exec \"$@\" 3<&0 4>&0 </dev/null >/dev/null 2>&1", "sh"])
            .arg(program.unwrap_or_else(|| "chromium".into()))
            .args(FLAGS.split(' '))
            // It refuses to start as root otherwise.
            .args(nix::unistd::geteuid().is_root().then_some("--no-sandbox"))
            .arg(format!("--user-data-dir={}", profile.path().display()))
            .stdin(OwnedFd::from(theirs))
            .process_group(0)
            .spawn()
            .expect("sh runs");
        let mut browser = Self {
            child,
            pipe: BufReader::new(ours),
            session: None,
            sent: 0,
            complaints: Vec::new(),
            _profile: profile,
        };
        let target = browser.call("Target.createTarget", &json!({"url": "about:blank"}))["targetId"].take();
        browser.session = Some(
            browser.call("Target.attachToTarget", &json!({"targetId": target, "flatten": true}))["sessionId"]
                .take(),
        );
        for domain in ["Log", "Runtime", "Page"] {
            browser.call(&format!("{domain}.enable"), &json!({}));
        }
        browser.call(
            "Emulation.setDeviceMetricsOverride",
            &json!({"width": 1360, "height": 800, "deviceScaleFactor": 1, "mobile": false}),
        );
        browser
    }

    /// Null if it fails, as a call does while a page is being left.
    fn call(&mut self, method: &str, parameters: &Value) -> Value {
        self.sent += 1;
        let mut command = json!({"id": self.sent, "method": method, "params": parameters});
        self.session.iter().for_each(|session| command["sessionId"] = session.clone());
        write!(self.pipe.get_mut(), "{command}\0")
            .expect("Chromium is running; `cargo xtask test` installs it");
        loop {
            let mut bytes = Vec::new();
            self.pipe.read_until(0, &mut bytes).expect("Chromium answers within a minute");
            assert!(bytes.pop().is_some(), "Chromium has ended; `cargo xtask test` installs it");
            let mut message: Value = serde_json::from_slice(&bytes).expect("it speaks JSON");
            match message["method"].as_str() {
                None if message["id"] == self.sent => return message["result"].take(),
                Some("Page.javascriptDialogOpening") => panic!("a script has opened a dialog: {message}"),
                Some("Runtime.exceptionThrown") => self.complaints.push(message.to_string()),
                Some("Log.entryAdded") if message["params"]["entry"]["source"] == "security" => {
                    self.complaints.push(message.to_string());
                }
                _ => {}
            }
        }
    }

    pub fn evaluate(&mut self, expression: &str) -> Value {
        self.call("Runtime.evaluate", &json!({"expression": expression, "returnByValue": true}))["result"]["value"].clone()
    }

    /// Waits for a loaded page whose text has all of these, and returns that text.
    #[track_caller]
    pub fn wait_for(&mut self, wanted: &[&str]) -> String {
        eventually(&format!("a page with {wanted:?}"), || {
            let text = self
                .evaluate("document.readyState == 'complete' && !window.isLeft && document.body.innerText");
            text.as_str().filter(|text| wanted.iter().all(|part| text.contains(part))).map(Into::into)
        })
    }

    #[track_caller]
    pub fn open(&mut self, url: &str, wanted: &[&str]) -> String {
        self.evaluate("window.isLeft = true");
        self.call("Page.navigate", &json!({"url": url}));
        self.wait_for(wanted)
    }

    /// With the mouse, at the start of the first element that matches.
    #[track_caller]
    pub fn click(&mut self, selector: &str) {
        let find = format!(
            "(it => (it?.scrollIntoView({{block: 'center'}}), it?.getBoundingClientRect().toJSON()))(document.querySelector({}))",
            json!(selector)
        );
        let (x, y) = eventually(selector, || {
            let place = self.evaluate(&find);
            Some((place["x"].as_f64()? + 6.0, place["y"].as_f64()? + place["height"].as_f64()? / 2.0))
        });
        for kind in ["mousePressed", "mouseReleased"] {
            self.call(
                "Input.dispatchMouseEvent",
                &json!({"type": kind, "x": x, "y": y, "button": "left", "clickCount": 1}),
            );
        }
    }

    pub fn type_keys(&mut self, keys: &str) {
        for key in keys.chars() {
            let name = if key == '\r' { "Enter".into() } else { key.to_string() };
            self.call(
                "Input.dispatchKeyEvent",
                &json!({"type": "keyDown", "key": name, "text": key.to_string()}),
            );
            self.call("Input.dispatchKeyEvent", &json!({"type": "keyUp", "key": name}));
        }
    }

    /// Saves `NAME.png` in the directory `YAGPCC_TEST_SCREENSHOTS`, if that is set.
    pub fn photograph(&mut self, name: &str) {
        let Some(directory) = std::env::var_os("YAGPCC_TEST_SCREENSHOTS") else { return };
        let height = self.evaluate("document.documentElement.scrollHeight");
        let clip = json!({"x": 0, "y": 0, "width": 1360, "height": height, "scale": 1});
        let picture =
            self.call("Page.captureScreenshot", &json!({"captureBeyondViewport": true, "clip": clip}));
        let bytes = BASE64_STANDARD
            .decode(picture["data"].as_str().expect("there is a picture"))
            .expect("it is base64");
        std::fs::write(Path::new(&directory).join(format!("{name}.png")), bytes)
            .expect("the directory is writable");
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        // Both fail if it has ended.
        let _ = killpg(nix::unistd::Pid::from_raw(self.child.id().cast_signed()), Signal::SIGKILL);
        let _ = self.child.wait();
    }
}
