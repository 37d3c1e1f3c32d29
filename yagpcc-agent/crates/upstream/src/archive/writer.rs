//! The thread that writes the archive's files.

use std::{
    io,
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use jiff::tz::TimeZone;
use serde_json::Value;
use tokio::sync::oneshot;
use yagpcc_model::Timestamp;

use super::{file::Rotating, json, lines, pending::Due, source::ArchiveSource};

const WRITE_EVERY: Duration = Duration::from_secs(1);
const CLOSE_WITHIN: Duration = Duration::from_secs(10);

/// The three files, any of which may be left out.
pub struct ArchiveFiles {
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

impl ArchiveFiles {
    fn add_statements(&mut self, source: &ArchiveSource, due: Due, zone: &TimeZone) {
        for data in source.take_due(due) {
            let stat = data.query_stat.unwrap_or_default();
            add(&mut self.queries, || lines::query(&stat, zone));
            for segment in data.segment_query_metrics {
                add(&mut self.segments, || lines::segment(&stat, segment, zone));
            }
        }
    }

    /// Writes what has been added, and returns how many lines the files have lost so far.
    fn flush(&mut self, due: Due) -> u64 {
        let mut lost = 0;
        for file in [&mut self.queries, &mut self.segments, &mut self.sessions].into_iter().flatten() {
            file.flush();
            lost += file.dropped;
            // After the last round, what could not be written never will be.
            if due == Due::Everything {
                lost += file.unwritten();
            }
        }
        lost
    }

    fn run(mut self, source: &ArchiveSource, stop: &mpsc::Receiver<()>) {
        let zone = TimeZone::system();
        let mut sessions_at = Instant::now();
        let mut logged_losses = 0;
        loop {
            let is_last = stop.recv_timeout(WRITE_EVERY) != Err(mpsc::RecvTimeoutError::Timeout);
            if self.sessions.is_some() && sessions_at.elapsed() >= self.sessions_every {
                sessions_at = Instant::now();
                for session in source.sessions() {
                    add(&mut self.sessions, || lines::session(session, &zone));
                }
            }
            let due = if is_last { Due::Everything } else { Due::By(Timestamp::now()) };
            self.add_statements(source, due, &zone);
            let lost = source.dropped() + self.flush(due);
            if lost != logged_losses {
                tracing::warn!("the archive files lack {lost} records that could not be written in time");
                logged_losses = lost;
            }
            if is_last {
                return;
            }
        }
    }

    /// Writes on a thread of its own. The future makes it write what is left, and waits for that.
    pub fn start(self, source: ArchiveSource) -> io::Result<impl Future<Output = ()>> {
        let (stop, stopped) = mpsc::channel();
        let (done, writing) = oneshot::channel::<()>();
        thread::Builder::new().name("archive".into()).spawn(move || {
            self.run(&source, &stopped);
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
