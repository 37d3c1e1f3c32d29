//! This host, as the API and the cluster ask about it.

use std::{
    io,
    sync::{Arc, Weak},
    thread,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::{
    sync::{Semaphore, watch},
    task::spawn_blocking,
    time::timeout,
};
use yagpcc_model::ServerInfo;
use yagpcc_proto::{GpPidProcInfo, HostResources, SegmentProcess};

use crate::{
    outsider_watch::OutsiderWatch,
    processes::{self, ProcessScope},
    resources::ResourceMeter,
};

const READING_INTERVAL: Duration = Duration::from_secs(5);
/// The second reading, which gives the first rates, comes this soon.
const FIRST_READING_INTERVAL: Duration = Duration::from_secs(1);
/// An older reading is not served. A file system that hangs holds up the next one.
const MAX_READING_AGE: Duration = Duration::from_secs(15);

/// How long reading processes may take, with the wait for earlier requests.
const PROCESSES_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error("the processes were not read within 3 s; a disk may hang, or the requests are too many")]
    TooSlow,
    #[error("cannot read the processes: {0}")]
    Failed(#[from] io::Error),
}

struct Reading {
    taken: Instant,
    resources: HostResources,
}

pub struct LocalHost {
    servers: watch::Receiver<Vec<ServerInfo>>,
    latest: Mutex<Option<Reading>>,
    /// Lets one thread at a time read processes, so that a disk that hangs holds up only one.
    reader: Arc<Semaphore>,
    pub outsiders: OutsiderWatch,
}

impl LocalHost {
    /// Starts the thread that reads the resources. It ends once the result has been dropped.
    pub fn start(servers: watch::Receiver<Vec<ServerInfo>>) -> io::Result<Arc<Self>> {
        let outsiders = OutsiderWatch::start(servers.clone())?;
        let host = Arc::new(Self {
            outsiders,
            servers,
            latest: Mutex::default(),
            reader: Arc::new(Semaphore::new(1)),
        });
        let weak = Arc::downgrade(&host);
        thread::Builder::new().name("resources".into()).spawn(move || keep_reading(&weak))?;
        Ok(host)
    }

    /// The latest reading of the host's resources, unless that is stale.
    pub fn resources(&self) -> Option<HostResources> {
        let latest = self.latest.lock();
        let fresh = latest.as_ref().filter(|reading| reading.taken.elapsed() < MAX_READING_AGE)?;
        Some(fresh.resources)
    }

    fn postmasters(&self) -> Vec<i32> {
        self.servers.borrow().iter().map(|server| server.pid).collect()
    }

    /// Describes those of the `wanted` processes that are live children of a watched postmaster.
    pub async fn read_processes(
        &self,
        wanted: Vec<SegmentProcess>,
        scope: ProcessScope,
    ) -> Result<Vec<GpPidProcInfo>, ReadError> {
        let read = async {
            let permit = Arc::clone(&self.reader).acquire_owned().await.map_err(io::Error::other)?;
            let postmasters = self.postmasters();
            let task = spawn_blocking(move || {
                let _permit = permit;
                processes::read(&postmasters, &wanted, scope)
            });
            task.await.map_err(io::Error::other)?
        };
        Ok(timeout(PROCESSES_TIMEOUT, read).await.map_err(|_| ReadError::TooSlow)??)
    }
}

fn keep_reading(host: &Weak<LocalHost>) {
    let mut meter = ResourceMeter::default();
    let mut pause = FIRST_READING_INTERVAL;
    while let Some(host) = host.upgrade() {
        let taken = Instant::now();
        let resources = meter.read(&host.postmasters());
        *host.latest.lock() = Some(Reading { taken, resources });
        drop(host);
        thread::sleep(pause);
        pause = READING_INTERVAL;
    }
}
