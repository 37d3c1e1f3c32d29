//! Lists the stored waits, and ranks their root blockers.

use std::{cmp::Reverse, collections::hash_map::Entry, ops::Range, sync::Arc};

use foldhash::{HashMap, HashSet};
use yagpcc_model::{Blocker, Precision, RecordedWait, SessionKey, Timestamp};

use super::{
    connection::Reader,
    event_filter::{and_session, overlapping},
    filter::Filter,
};
use crate::{
    backend::{Backend, collect},
    error::Result,
    events::waits::{BLOCKERS, BlockerRow, WAITS, WaitRow, parse_precision},
    sql::{Sql, comma_list},
    tables::{columns, columns_of},
};

/// [`Reader::waits_at`] returns this many at most.
const MAX_WAITS_AT_ONCE: usize = 2000;

/// Which waits a question is about, besides what its [`Filter`] says of their statements.
#[derive(Clone, Copy, Debug, Default)]
pub struct WaitSessions {
    /// The session that waited. Epoch 0 stands for any.
    pub waiter: Option<SessionKey>,
    /// A session that was a holder or a root blocker.
    pub blocker: Option<SessionKey>,
}

/// The waiting that one transaction has caused as a root blocker, within a period.
#[derive(Clone, Debug)]
pub struct RootBlocker {
    /// As it was in the longest of those waits.
    pub blocker: Arc<Blocker>,
    pub epoch: i32,
    pub nanos: u64,
    pub precision: Precision,
    pub waits: u64,
    pub sessions: u64,
    pub during: Range<Timestamp>,
    /// What the longest wait for the root itself was for. Both are empty if all of the waits were further down the chain.
    pub lock_type: String,
    pub relation: String,
}

columns! {
    /// The part of a wait that was behind one root blocker.
    struct RootPart {
        began: Timestamp,
        tmid: i32,
        ssid: i32,
        blocker_ssid: i32,
        xact_start: Option<Timestamp>,
        prepared_xid: Option<u32>,
        held_until: Option<Timestamp>,
        root_since: Timestamp,
        root_until: Timestamp,
        accuracy: String,
        is_over: bool,
    }
}

/// The sum of one root blocker's parts.
struct RootSum {
    nanos: u64,
    precision: Precision,
    /// The start of each wait, with its session's id.
    waits: Vec<(i32, Timestamp)>,
    during: Range<Timestamp>,
    longest: RootPart,
}

impl RootPart {
    /// A wait for the root itself says the most, since it is for the lock that the root's statement took.
    fn rank(&self) -> (bool, u64) {
        (self.held_until.is_some(), self.root_until.nanos_since(self.root_since))
    }
}

/// Reads the waits that some clauses choose, with their blockers.
pub fn read_waits(backend: &mut dyn Backend, clauses: Sql) -> Result<Vec<RecordedWait>> {
    let select = format!("select {} from waits {}", WAITS.table.column_list(), clauses.text);
    let mut waits =
        collect(backend, &clauses.with_text(select), |mut row| row.read::<WaitRow>().into_wait())?;
    if waits.is_empty() {
        return Ok(waits);
    }
    let select = Sql::build(|sql| {
        let starts = sql.bind_all(waits.iter().map(|wait| wait.began));
        format!(
            "select {} from blockers where began in ({starts}) order by place",
            BLOCKERS.table.column_list()
        )
    });
    let mut by_key: HashMap<_, _> =
        waits.iter_mut().map(|wait| ((wait.key.session, wait.began), wait)).collect();
    for row in collect(backend, &select, |mut row| row.read::<BlockerRow>())? {
        if let Some(wait) = by_key.get_mut(&(SessionKey { id: row.ssid, epoch: row.tmid }, row.began)) {
            wait.blockers.push(row.into_span());
        }
    }
    Ok(waits)
}

/// The conditions on `waits` other than the period, each after an `and`.
fn and_chosen(sql: &mut Sql, filter: &Filter, sessions: WaitSessions) -> String {
    let mut conditions = filter.and_listed(sql) + &and_session(sql, "ssid", sessions.waiter);
    if sessions.blocker.is_some() {
        let among = overlapping(sql, &filter.period) + &and_session(sql, "blocker_ssid", sessions.blocker);
        conditions = format!(
            "{conditions} and (ssid, tmid, began) in (select ssid, tmid, began from blockers where {among})"
        );
    }
    conditions
}

impl Reader {
    /// Lists the waits that overlap the period, the longest or else the newest first.
    pub fn waits(
        &mut self,
        filter: &Filter,
        sessions: WaitSessions,
        by_length: bool,
        limit: usize,
    ) -> Result<Vec<RecordedWait>> {
        self.cover_events(&filter.period, &[&WAITS, &BLOCKERS])?;
        let filter = self.resolve(filter)?;
        let order = if by_length { "length_ns desc, began" } else { "began desc" };
        let clauses = Sql::build(|sql| {
            let conditions = overlapping(sql, &filter.period) + &and_chosen(sql, &filter, sessions);
            format!("where {conditions} order by {order}, ssid limit {limit}")
        });
        read_waits(&mut *self.backend, clauses)
    }

    /// The waits of a second or more that were going on at a time. [`RecordedWait::holder_at`] and
    /// [`RecordedWait::root_at`] say who was in their way then.
    pub fn waits_at(&mut self, time: Timestamp) -> Result<Vec<RecordedWait>> {
        let clauses = Sql::build(|sql| {
            format!(
                "where {} order by began limit {MAX_WAITS_AT_ONCE}",
                overlapping(sql, &(time..time.plus_nanos(1000)))
            )
        });
        read_waits(&mut *self.backend, clauses)
    }

    /// Ranks the root blockers by the waiting that they have caused within the period.
    pub fn root_blockers(
        &mut self,
        filter: &Filter,
        sessions: WaitSessions,
        limit: usize,
    ) -> Result<Vec<RootBlocker>> {
        self.cover_events(&filter.period, &[&WAITS, &BLOCKERS])?;
        let filter = self.resolve(filter)?;
        let mut sums = self.sum_roots(&filter, sessions)?;
        sums.sort_by_key(|sum| (Reverse(sum.nanos), sum.during.start, sum.longest.blocker_ssid));
        sums.truncate(limit);
        if sums.is_empty() {
            return Ok(Vec::new());
        }
        let clauses = Sql::build(|sql| {
            let ids = sql.bind_all(sums.iter().map(|sum| sum.longest.ssid));
            format!(
                "where ssid in ({ids}) and began in ({})",
                sql.bind_all(sums.iter().map(|sum| sum.longest.began))
            )
        });
        let longest_waits = read_waits(&mut *self.backend, clauses)?;
        let ranked = sums.into_iter().filter_map(|mut sum| {
            let RootPart { began, tmid: epoch, ssid: id, root_since, held_until, .. } = sum.longest;
            let if_held = |name: &String| held_until.map(|_| name.clone()).unwrap_or_default();
            let wait = longest_waits
                .iter()
                .find(|wait| wait.began == began && wait.key.session == SessionKey { id, epoch })?;
            sum.waits.sort_unstable();
            sum.waits.dedup();
            Some(RootBlocker {
                blocker: Arc::new(wait.root_at(root_since)?.clone()),
                epoch,
                nanos: sum.nanos,
                precision: sum.precision,
                waits: sum.waits.len() as u64,
                sessions: sum.waits.iter().map(|(id, _)| id).collect::<HashSet<_>>().len() as u64,
                during: sum.during,
                lock_type: if_held(&wait.lock_type),
                relation: if_held(&wait.relation),
            })
        });
        Ok(ranked.collect())
    }

    fn sum_roots(&mut self, filter: &Filter, sessions: WaitSessions) -> Result<Vec<RootSum>> {
        let period = &filter.period;
        let select = Sql::build(|sql| {
            let mut conditions =
                overlapping(sql, period) + &and_session(sql, "blocker_ssid", sessions.blocker);
            let chosen = and_chosen(sql, filter, WaitSessions { blocker: None, ..sessions });
            if !chosen.is_empty() {
                let among = overlapping(sql, period) + &chosen;
                conditions = format!(
                    "{conditions} and (began, tmid, ssid) in (select began, tmid, ssid from waits where {among})"
                );
            }
            let names = columns_of::<RootPart>().into_iter().map(|column| column.name);
            format!(
                "select {} from blockers where root_since is not null and {conditions}",
                comma_list(names)
            )
        });
        let mut sums = HashMap::<_, RootSum>::default();
        self.backend.query(&select, &mut |mut row| {
            let part: RootPart = row.read();
            let nanos = part.root_until.min(period.end).nanos_since(part.root_since.max(period.start));
            if nanos == 0 {
                return;
            }
            // A wait whose end was not seen may have gone on, unless that would be past the period.
            let may_be_longer = !part.is_over && part.root_until < period.end;
            let precision = if may_be_longer { Precision::AtLeast } else { parse_precision(&part.accuracy) };
            let start = part.xact_start.filter(|_| part.prepared_xid.is_none());
            let (wait, during) = ((part.ssid, part.began), part.root_since..part.root_until);
            match sums.entry((part.tmid, part.blocker_ssid, start, part.prepared_xid)) {
                Entry::Vacant(entry) => {
                    entry.insert(RootSum { nanos, precision, waits: vec![wait], during, longest: part });
                }
                Entry::Occupied(entry) => {
                    let sum = entry.into_mut();
                    sum.nanos += nanos;
                    sum.precision = sum.precision.max(precision);
                    sum.waits.push(wait);
                    sum.during = sum.during.start.min(during.start)..sum.during.end.max(during.end);
                    if part.rank() > sum.longest.rank() {
                        sum.longest = part;
                    }
                }
            }
        })?;
        Ok(sums.into_values().collect())
    }
}
