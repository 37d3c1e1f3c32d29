//! `yagpcc top` on a real terminal, read through an emulator.

use std::{
    fs::File,
    io::{Read, Write},
    process::{Child, Command},
    sync::{Arc, Mutex},
};

use nix::{
    pty::{Winsize, openpty},
    sys::signal::Signal,
};
use yagpcc_tests::{Launch, eventually};

use crate::{
    rig::{Level, Setup, burn},
    turns::together,
};

struct Top {
    child: Child,
    keys: File,
    device: std::path::PathBuf,
    screen: Arc<Mutex<vt100::Parser>>,
}

impl Top {
    fn start(launch: &Launch) -> Self {
        let pty = openpty(&Winsize { ws_row: 24, ws_col: 80, ws_xpixel: 0, ws_ypixel: 0 }, None).unwrap();
        let (end, device) = (|| pty.slave.try_clone().unwrap(), nix::unistd::ttyname(&pty.slave).unwrap());
        // In a session of its own, with this terminal, it gets the kernel's signal of a resize.
        let mut command = Command::new("setsid");
        command
            .arg("--ctty")
            .arg(&launch.binary)
            .args(["top", "--interval", "200ms", "--state-dir"])
            .arg(launch.state());
        let child = command.stdin(end()).stdout(end()).stderr(end()).spawn().unwrap();
        let (keys, screen) = (
            File::from(pty.master),
            Arc::new(Mutex::new(vt100::Parser::new(40.try_into().unwrap(), 160.try_into().unwrap(), 0))),
        );
        let (mut output, shared) = (keys.try_clone().unwrap(), Arc::clone(&screen));
        std::thread::spawn(move || {
            let mut bytes = [0; 4096];
            while let Ok(len @ 1..) = output.read(&mut bytes) {
                shared.lock().unwrap().process(&bytes[..len]);
            }
        });
        Self { child, keys, device, screen }
    }

    fn contents(&self) -> String {
        self.screen.lock().unwrap().screen().contents()
    }

    /// Types the keys, and waits for a screen that has all of these and none that start with `!`.
    #[track_caller]
    fn after(&mut self, keys: &str, wanted: &[&str]) -> String {
        self.keys.write_all(keys.as_bytes()).unwrap();
        let holds = |screen: &String| {
            wanted
                .iter()
                .all(|it| it.strip_prefix('!').map_or(screen.contains(it), |it| !screen.contains(it)))
        };
        eventually(&format!("{wanted:?}"), || Some(self.contents()).filter(holds))
    }

    fn resize(&self, rows: u16, columns: u16) {
        let size = ["rows".into(), rows.to_string(), "cols".into(), columns.to_string()];
        assert!(Command::new("stty").arg("-F").arg(&self.device).args(size).status().unwrap().success());
    }
}

impl Drop for Top {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("The screen:\n{}", self.contents());
        }
        // Both fail if it has ended.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[test]
fn top_finds_and_cancels_a_query_and_outlives_a_resize_and_its_agent() {
    let (_turn, mut rig) = (together(), Setup { major: 15, level: Level::Lean }.start(&[]));
    let (mut holder, mut waiter, mut busy) =
        (rig.server.connect(), rig.server.connect(), rig.server.connect());
    holder.run("create table orders ()");
    holder.run("begin; lock orders");
    waiter.start("select '\x1b]0;owned\x07' from orders");
    busy.start(&burn(2_000_000_000));
    let mut top = Top::start(&rig.agent.launch);
    eventually("the busy one to come first", || {
        let screen = top.after("", &["2 running, by cpu", "1 blocked", "select count", "select '\\u{1b}]0"]);
        let first = screen.lines().nth(3)?.trim_start();
        (first.starts_with(&busy.pid.to_string()) && first.contains('%') && !first.contains(" 0%"))
            .then_some(())
    });

    top.after("/ORDERS\r", &["1 running", "!select count"]);
    top.after("\x1b", &["2 running"]);
    top.after("b", &[&format!("└{}", waiter.pid), "AccessShare on orders", "idle in transaction"]);
    top.after("c", &[&format!("`yagpcc terminate {}`", holder.pid), "![y/N]"]);
    top.after("bs", &["2 running, by read/s"]);
    top.after("sssssp", &["PAUSED", "by cpu"]);
    top.after("p", &["!PAUSED"]);
    top.resize(2, 3);
    top.after("", &["!running"]);
    top.resize(40, 160);
    top.after("", &["WRITE/S", "DATABASE", "REMAINING", "2000000000"]);

    let launch = rig.agent.stop(Signal::SIGKILL);
    top.after("", &["the agent does not answer"]);
    rig.agent = launch.start();
    top.after("/generate\r", &["1 running", "!does not answer"]);
    top.after("", &[&format!("{}", busy.pid)]);
    let key = crate::rig::Described::key(&rig.running(&busy));
    eventually("its new key", || {
        let asked = top.after("c", &["[y/N] select count"]);
        top.after("n", &["nothing was done"]);
        asked.contains(&format!("-{}-{}?", key.ssid, key.ccnt)).then_some(())
    });
    top.after("\r", &["SEGMENT", "running, postgres in postgres"]);
    top.after("cy", &["has been told to stop", "canceled"]);
    assert_eq!(busy.receive().error.unwrap().0, "57014");

    top.keys.write_all(b"q").unwrap();
    assert!(eventually("it to exit", || top.child.try_wait().unwrap()).success());
    eventually("the screen to be given back", || {
        (!top.screen.lock().unwrap().screen().alternate_screen()).then_some(())
    });
}
