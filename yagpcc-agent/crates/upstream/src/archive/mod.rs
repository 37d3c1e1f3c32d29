//! Upstream's `queries.json`, `segments.json` and `sessions.json`, for the log shippers that read them.

mod file;
mod json;
mod lines;

use std::{
    io,
    sync::{Arc, mpsc},
    thread,
    time::{Duration, Instant},
};

pub use file::Rotating;
use jiff::tz::TimeZone;
use serde_json::Value;
use tokio::sync::oneshot;
use yagpcc_api::Api;
use yagpcc_model::Timestamp;

const WRITE_EVERY: Duration = Duration::from_secs(1);
const CLOSE_WITHIN: Duration = Duration::from_secs(10);

/// Each is written only if it is there.
pub struct Files {
    pub queries: Option<Rotating>,
    pub segments: Option<Rotating>,
    pub sessions: Option<Rotating>,
    pub sessions_every: Duration,
}

fn add(file: &mut Option<Rotating>, object: impl FnOnce() -> Value) {
    if let Some(file) = file {
        file.add(&json::line(object()));
    }
}

impl Files {
    /// With no `now`, nothing waits any longer. Returns how many lines have been dropped.
    fn write_statements(&mut self, api: &Api, now: Option<Timestamp>, zone: &TimeZone) -> u64 {
        let (all, dropped) = api.take_archived(now);
        for data in all {
            let stat = data.query_stat.unwrap_or_default();
            add(&mut self.queries, || lines::query(&stat, zone));
            for segment in data.segment_query_metrics {
                add(&mut self.segments, || lines::segment(&stat, segment, zone));
            }
        }
        let mut dropped = dropped;
        for file in [&mut self.queries, &mut self.segments, &mut self.sessions].into_iter().flatten() {
            file.flush();
            dropped += file.dropped + if now.is_none() { file.unwritten() } else { 0 };
        }
        dropped
    }

    fn run(mut self, api: &Api, stop: &mpsc::Receiver<()>) {
        let (zone, mut sessions_at, mut dropped) = (TimeZone::system(), Instant::now(), 0);
        loop {
            let is_last = stop.recv_timeout(WRITE_EVERY) != Err(mpsc::RecvTimeoutError::Timeout);
            if self.sessions.is_some() && sessions_at.elapsed() >= self.sessions_every {
                sessions_at = Instant::now();
                for (state, oids) in api.sessions_to_archive() {
                    add(&mut self.sessions, || lines::session(state, oids, &zone));
                }
            }
            let before = std::mem::replace(
                &mut dropped,
                self.write_statements(api, (!is_last).then(Timestamp::now), &zone),
            );
            if dropped != before {
                tracing::warn!("the archive files lack {dropped} records that could not be written in time");
            }
            if is_last {
                return;
            }
        }
    }

    /// Writes on a thread of its own. The future makes it write what is left, and waits for that.
    pub fn start(self, api: Arc<Api>) -> io::Result<impl Future<Output = ()>> {
        let ((stop, stopped), (done, writing)) = (mpsc::channel(), oneshot::channel::<()>());
        thread::Builder::new().name("archive".into()).spawn(move || {
            self.run(&api, &stopped);
            drop(done);
        })?;
        Ok(async move {
            drop(stop);
            if tokio::time::timeout(CLOSE_WITHIN, writing).await.is_err() {
                tracing::warn!("the archive files lack their last records, which took too long to write");
            }
        })
    }
}
