//! Reads the other processes on a thread, and only while someone wants to know of them.

use std::{
    io,
    sync::{Arc, mpsc},
    thread,
    time::{Duration, Instant},
};

use nix::time::ClockId;
use parking_lot::Mutex;
use tokio::sync::watch;
use yagpcc_model::ServerInfo;
use yagpcc_proto::cluster::v1::Outsider;

use crate::outsiders::OutsiderMeter;

/// Readings go on for this long after the last time that they were wanted.
const WANTED_FOR: Duration = Duration::from_secs(10);
/// The second reading, which gives the first rates, comes this soon.
const FIRST_INTERVAL: Duration = Duration::from_millis(400);
const MIN_INTERVAL: Duration = Duration::from_secs(1);
/// The pause after a reading is this many times the CPU time that it took, which holds them to 0.2% of a core.
const PAUSE_FACTOR: u32 = 500;

struct Reading {
    outsiders: Vec<Outsider>,
    good_until: Instant,
}

pub struct OutsiderWatch {
    wishes: mpsc::SyncSender<()>,
    latest: Arc<Mutex<Option<Reading>>>,
}

impl OutsiderWatch {
    /// Starts the thread, which ends once the result has been dropped.
    pub(crate) fn start(servers: watch::Receiver<Vec<ServerInfo>>) -> io::Result<Self> {
        let (wishes, wished) = mpsc::sync_channel(1);
        let latest = Arc::default();
        let published = Arc::clone(&latest);
        thread::Builder::new()
            .name("outsiders".into())
            .spawn(move || keep_reading(&wished, &servers, &published))?;
        Ok(Self { wishes, latest })
    }

    /// Has the processes read for the next few seconds.
    pub fn want(&self) {
        // It fails if a wish is waiting already.
        let _ = self.wishes.try_send(());
    }

    /// What the busiest use in a second, or `None` if they are not being read.
    pub fn latest(&self) -> Option<Vec<Outsider>> {
        let latest = self.latest.lock();
        Some(latest.as_ref().filter(|reading| Instant::now() < reading.good_until)?.outsiders.clone())
    }
}

fn thread_cpu_time() -> Duration {
    ClockId::CLOCK_THREAD_CPUTIME_ID.now().map(Duration::from).unwrap_or_default()
}

fn keep_reading(
    wished: &mpsc::Receiver<()>,
    servers: &watch::Receiver<Vec<ServerInfo>>,
    latest: &Mutex<Option<Reading>>,
) {
    while wished.recv().is_ok() {
        let mut meter = OutsiderMeter::default();
        let mut wanted_at = Instant::now();
        while wanted_at.elapsed() < WANTED_FOR {
            let postmasters: Vec<_> = servers.borrow().iter().map(|server| server.pid).collect();
            let began = thread_cpu_time();
            let outsiders = meter.read(&postmasters);
            let mut pause = FIRST_INTERVAL;
            if let Some(outsiders) = outsiders {
                pause = MIN_INTERVAL.max(thread_cpu_time().saturating_sub(began) * PAUSE_FACTOR);
                *latest.lock() =
                    Some(Reading { outsiders, good_until: Instant::now() + pause + MIN_INTERVAL });
            }
            thread::sleep(pause);
            if wished.try_recv().is_ok() {
                wanted_at = Instant::now();
            }
        }
    }
}
