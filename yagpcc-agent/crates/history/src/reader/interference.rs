//! Estimates who slowed a statement, by who else used the CPUs or the disks of its hosts while it waited for them.
//!
//! Each second's wait is shared among the others on that host, in proportion to what they used in that second.

use std::ops::Range;

use foldhash::{HashMap, HashSet};
use yagpcc_model::{IO_WAIT_TYPE, ON_CPU, Owner, QueryKey, Timestamp, WAITING_FOR_CPU, wait_type};

use super::{
    connection::Reader,
    entries::{Stage, read_moments},
    moment::owner_of,
};
use crate::{
    error::Result,
    labels::Label,
    rollup::moments::{StoredMoment, StoredSample},
};

const SECOND_NANOS: u64 = 1_000_000_000;
/// At most this many minutes of samples are read for one statement, spread evenly over its time.
const MAX_MINUTES: u64 = 60;
/// A rival with less than this share of the wait is left out.
const MIN_SHARE: f64 = 0.01;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resource {
    Cpu,
    Disk,
}

/// The statement that is asked about.
pub struct Victim {
    pub key: QueryKey,
    pub period: Range<Timestamp>,
}

impl Victim {
    /// The share of a moment's time in which it ran.
    fn overlap(&self, moment: &StoredMoment) -> f64 {
        let half = i64::from(moment.millis.max(1)) * 500_000;
        let start = Timestamp(moment.time.0.saturating_sub(half)).max(self.period.start);
        let end = Timestamp(moment.time.0.saturating_add(half)).min(self.period.end);
        end.nanos_since(start) as f64 / (2 * half) as f64
    }
}

/// Who used a resource.
#[derive(Clone, Debug)]
pub enum Rival {
    /// The statements of one shape and owner. The key is that of the one that used the most, if any had one.
    Statements { query_id: u64, template: String, owner: Owner, key: Option<QueryKey>, sessions: usize },
    /// The processes of one name that are no client's backend.
    Processes { name: String, pid: i32 },
}

#[derive(Clone, Debug)]
pub struct Competitor {
    pub rival: Rival,
    pub host: String,
    /// The share of the slowed statement's wait that is put down to this rival, from 0 to 1.
    pub share: f64,
    /// What it used while the victim waited: seconds of CPU time, or bytes.
    pub used: f64,
}

/// Who competed for one resource, the largest share first. What the shares leave of 1 is unexplained.
#[derive(Clone, Debug)]
pub struct Contention {
    pub resource: Resource,
    pub competitors: Vec<Competitor>,
    /// Whether the processes that work for no session had been read.
    pub has_outsiders: bool,
}

struct Blame {
    competitor: Competitor,
    millis: f64,
    by_key: HashMap<QueryKey, f64>,
}

/// The blame for one resource, as it is added up.
struct Blames {
    resource: Resource,
    /// Each rival's blame, keyed by its host and either its shape and owner or its process name.
    by_rival: HashMap<String, Blame>,
    waited_millis: f64,
    has_outsiders: bool,
}

impl Resource {
    fn is_awaited_in(self, sample: &StoredSample) -> bool {
        match self {
            Self::Cpu => sample.labels[Label::Wait] == WAITING_FOR_CPU,
            Self::Disk => wait_type(sample.labels[Label::Wait]) == IO_WAIT_TYPE,
        }
    }

    fn amount(self, cpu_millis: u32, disk_bytes: u64) -> f64 {
        match self {
            Self::Cpu => f64::from(cpu_millis) / 1000.0,
            Self::Disk => disk_bytes as f64,
        }
    }

    fn used_in(self, sample: &StoredSample) -> f64 {
        self.amount(if sample.labels[Label::Wait] == ON_CPU { sample.millis } else { 0 }, sample.disk_bytes)
    }
}

impl Blames {
    fn new(resource: Resource) -> Self {
        Self { resource, by_rival: HashMap::default(), waited_millis: 0.0, has_outsiders: false }
    }

    /// Shares out a wait on one host among the others in a moment.
    fn share_out(&mut self, moment: &StoredMoment, victim: &Victim, host: &str, millis: f64) {
        let resource = self.resource;
        let overlap = victim.overlap(moment);
        self.waited_millis += millis;
        let samples = moment
            .samples
            .iter()
            .filter(|sample| sample.key.session != victim.key.session && sample.labels[Label::Host] == host);
        let samples =
            samples.map(|sample| (sample, resource.used_in(sample))).filter(|(_, used)| *used > 0.0);
        let outsiders = moment.outsiders.iter().filter(|outsider| outsider.host == host);
        self.has_outsiders |= outsiders.clone().next().is_some();
        let outsiders = outsiders
            .map(|outsider| (outsider, resource.amount(outsider.cpu_millis, outsider.disk_bytes)))
            .filter(|(_, used)| *used > 0.0);
        let total: f64 =
            samples.clone().map(|(_, used)| used).chain(outsiders.clone().map(|(_, used)| used)).sum();

        let mut charge = |name: String, rival: &dyn Fn() -> Rival, key: Option<QueryKey>, used: f64| {
            let blame = self.by_rival.entry(name).or_insert_with(|| Blame {
                competitor: Competitor { rival: rival(), host: host.into(), share: 0.0, used: 0.0 },
                millis: 0.0,
                by_key: HashMap::default(),
            });
            blame.millis += millis * used / total;
            blame.competitor.used += used * overlap;
            if let Some(key) = key {
                *blame.by_key.entry(key).or_default() += used;
            }
        };
        for (sample, used) in samples {
            let labels = &sample.labels;
            let name = format!(
                "{:?}",
                (
                    host,
                    sample.shape,
                    labels[Label::User],
                    labels[Label::Database],
                    labels[Label::Application]
                )
            );
            let rival = || Rival::Statements {
                query_id: sample.shape,
                template: String::new(),
                owner: owner_of(labels),
                key: None,
                sessions: 0,
            };
            charge(name, &rival, Some(sample.key), used);
        }
        for (outsider, used) in outsiders {
            let rival = || Rival::Processes { name: outsider.name.into(), pid: outsider.pid };
            charge(format!("{:?}", (host, outsider.name)), &rival, None, used);
        }
    }

    fn into_competitors(self, limit: usize) -> Vec<Competitor> {
        let competitors = self.by_rival.into_values().map(|Blame { mut competitor, millis, by_key }| {
            competitor.share = millis / self.waited_millis;
            if let Rival::Statements { key, sessions, .. } = &mut competitor.rival {
                *sessions = by_key.keys().map(|key| key.session).collect::<HashSet<_>>().len();
                let numbered = by_key.into_iter().filter(|(key, _)| key.ccnt != 0);
                *key = numbered.max_by(|one, other| one.1.total_cmp(&other.1)).map(|(key, _)| key);
            }
            competitor
        });
        let mut competitors: Vec<_> =
            competitors.filter(|competitor| competitor.share >= MIN_SHARE).collect();
        competitors.sort_by(|one, other| other.share.total_cmp(&one.share));
        competitors.truncate(limit);
        competitors
    }
}

/// The blame for one resource, by how good the grounds for it are. Only the best that there are count.
struct Evidence {
    /// The victim waited, and the host's other processes had been read.
    whole: Blames,
    /// The victim waited. The other processes are read only from a second or two after that has begun.
    of_statements: Blames,
    /// The victim ran, and its wait fell between two samples.
    meanwhile: Blames,
}

impl Evidence {
    fn new(resource: Resource) -> Self {
        Self {
            whole: Blames::new(resource),
            of_statements: Blames::new(resource),
            meanwhile: Blames::new(resource),
        }
    }

    fn add(&mut self, moment: &StoredMoment, victim: &Victim, own_host: &str) {
        let resource = self.whole.resource;
        let own = moment.samples.iter().filter(|sample| sample.key.session == victim.key.session);
        for sample in own.filter(|sample| resource.is_awaited_in(sample)) {
            let host = sample.labels[Label::Host];
            let has_outsiders = moment.outsiders.iter().any(|outsider| outsider.host == host);
            let blames = if has_outsiders { &mut self.whole } else { &mut self.of_statements };
            blames.share_out(moment, victim, host, sample.millis.into());
        }
        if self.whole.waited_millis + self.of_statements.waited_millis == 0.0 {
            self.meanwhile.share_out(moment, victim, own_host, moment.millis.into());
        }
    }

    fn into_contention(self, limit: usize) -> Contention {
        let seen = [self.whole, self.of_statements].into_iter().find(|blames| blames.waited_millis > 0.0);
        let blames = seen.unwrap_or(self.meanwhile);
        let has_outsiders = blames.has_outsiders;
        Contention { resource: blames.resource, has_outsiders, competitors: blames.into_competitors(limit) }
    }
}

/// The parts of a statement's time whose moments are read.
fn windows(period: &Range<Timestamp>) -> Vec<Range<Timestamp>> {
    // A moment is stored under its middle, and has the statement if that was running at its end.
    let start = Timestamp(period.start.0 - (SECOND_NANOS / 2).cast_signed());
    let end = period.end.plus_nanos(SECOND_NANOS / 2);
    let distance = end.nanos_since(start) / MAX_MINUTES;
    if distance <= 60 * SECOND_NANOS {
        return std::iter::once(start..end).collect();
    }
    let starts = (0..MAX_MINUTES).map(|number| start.plus_nanos(number * distance));
    starts.map(|start| start..start.plus_nanos(60 * SECOND_NANOS)).collect()
}

impl Reader {
    /// Names up to `limit` competitors for each resource. `own_host` is where a statement ran that no sample has.
    pub fn interference(&mut self, victim: &Victim, own_host: &str, limit: usize) -> Result<Vec<Contention>> {
        self.cover(&victim.period)?;
        self.coverage.seconds_since = self.if_reached(&victim.period, self.horizons.minutes_since);
        let mut evidence = [Resource::Cpu, Resource::Disk].map(Evidence::new);
        let mut add = |moment: &StoredMoment| {
            for evidence in &mut evidence {
                evidence.add(moment, victim, own_host);
            }
        };
        for window in windows(&victim.period) {
            for stage in [Stage::Rolled, Stage::Unrolled] {
                read_moments(&mut *self.backend, &window, stage, &mut add)?;
            }
        }

        let mut all = Vec::from(evidence.map(|evidence| evidence.into_contention(limit)));
        let shape_of = |competitor: &Competitor| match competitor.rival {
            Rival::Statements { query_id, .. } => Some(query_id),
            Rival::Processes { .. } => None,
        };
        let templates =
            self.templates(all.iter().flat_map(|contention| &contention.competitors).filter_map(shape_of))?;
        for competitor in all.iter_mut().flat_map(|contention| &mut contention.competitors) {
            if let Rival::Statements { query_id, template, .. } = &mut competitor.rival {
                *template = templates.get(query_id).cloned().unwrap_or_default();
            }
        }
        Ok(all)
    }
}
