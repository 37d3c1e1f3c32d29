//! Samples the load of the whole cluster: its sessions, and who else uses the hosts on which they wait.

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
};

use yagpcc_model::{
    IO_WAIT_TYPE, LoadSource, Moment, Outsider, Timestamp, WAITING_FOR_CPU, sql::Analyzer, wait_type,
};
use yagpcc_proto::cluster::v1 as proto;
use yagpcc_store::LoadSampler;

use super::agent::Master;

/// A host's other processes are read while its sessions wait for a CPU or the disk for this long in a second.
const MIN_WAIT_MILLIS: u32 = 50;
const MAX_OUTSIDERS_PER_HOST: usize = 12;
const MAX_NAME_BYTES: usize = 64;

struct ClusterLoad {
    master: Weak<Master>,
    sessions: LoadSampler,
}

impl Master {
    /// Makes the source of history's samples. `analyzer` makes the shapes of statements that only a poll has seen.
    pub fn load_source(self: &Arc<Self>, analyzer: Analyzer) -> Box<dyn LoadSource> {
        let sessions = LoadSampler::new(self.tuner.store.clone(), &self.identity.host, analyzer);
        Box::new(ClusterLoad { master: Arc::downgrade(self), sessions })
    }

    /// Asks for a host's other processes to be read, and returns them if they are being read already.
    fn outsiders_of(&self, host: &str) -> Option<Vec<proto::Outsider>> {
        if host == self.identity.host {
            self.local_host.outsiders.want();
            return self.local_host.outsiders.latest();
        }
        let mut state = self.state.lock();
        let known = state.hosts.get_mut(host)?;
        known.wants_outsiders = true;
        known.outsiders.clone()
    }
}

#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "the casts saturate")]
fn outsider(host: &Arc<str>, rates: &proto::Outsider, millis: u32) -> Outsider {
    Outsider {
        host: Arc::clone(host),
        name: rates.name[..rates.name.floor_char_boundary(MAX_NAME_BYTES)].into(),
        pid: rates.pid,
        cpu_millis: (rates.cpu_seconds * f64::from(millis)) as u32,
        disk_bytes: (rates.disk_bytes * f64::from(millis) / 1000.0) as u64,
    }
}

impl LoadSource for ClusterLoad {
    fn sample(&mut self, now: Timestamp, millis: u32) -> Option<Moment> {
        let master = self.master.upgrade()?;
        let mut moment = self.sessions.sample(now, millis)?;
        let mut waits = BTreeMap::<_, u32>::new();
        for sample in &moment.samples {
            if *sample.wait == *WAITING_FOR_CPU || wait_type(&sample.wait) == IO_WAIT_TYPE {
                let waited = waits.entry(&sample.host).or_default();
                *waited = waited.saturating_add(sample.millis);
            }
        }
        for (host, _) in waits.into_iter().filter(|&(_, waited)| waited >= MIN_WAIT_MILLIS) {
            let Some(mut busiest) = master.outsiders_of(host) else { continue };
            // One that has used nothing shows that the host was read.
            busiest.resize(busiest.len().clamp(1, MAX_OUTSIDERS_PER_HOST), proto::Outsider::default());
            moment.outsiders.extend(busiest.iter().map(|rates| outsider(host, rates, millis)));
        }
        Some(moment)
    }
}
