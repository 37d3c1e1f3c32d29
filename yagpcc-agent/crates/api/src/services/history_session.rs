//! `GetSessionLog`: one session's statements in order, from history and from memory together.

use std::ops::Range;

use tonic::Status;
use yagpcc_history::Reader;
use yagpcc_model::{LoggedStatement, Place, SessionKey, SessionRecords, Timestamp};
use yagpcc_proto::ext::v1 as ext;
use yagpcc_wire::{listed_query, session_totals, transaction};

use super::{
    history::scan,
    history_requests::{filter, invalid, limit},
};
use crate::{api::Api, requests::session_key};

/// Works out from the statements' places how many a listing leaves out between them.
pub struct LeftOutCounter {
    /// The last place, if the listing has begun at one.
    last: Option<Place>,
    /// How many statements without a place have been listed since.
    unplaced: u64,
}

impl LeftOutCounter {
    pub const fn after(last: Option<Place>) -> Self {
        Self { last, unplaced: 0 }
    }

    /// Describes the next statement of the listing.
    pub fn list(&mut self, statement: &LoggedStatement) -> ext::ListedQuery {
        let mut listed = listed_query(statement);
        self.unplaced += 1;
        if let Some(place) = statement.place {
            listed.left_out_before = self.up_to(place);
            *self = Self::after(Some(place));
        }
        listed
    }

    /// What has not been listed of the statements up to a place.
    fn up_to(&self, place: Place) -> Option<ext::LeftOut> {
        match place.since(self.last?) {
            Some(count) => (count > self.unplaced)
                .then(|| ext::LeftOut { count: count - self.unplaced, may_be_more: false }),
            None => Some(ext::LeftOut { count: 0, may_be_more: true }),
        }
    }
}

/// Where a page begins: at the statements that start in this microsecond.
struct PageStart {
    micros: i64,
    counter: LeftOutCounter,
}

impl PageStart {
    fn parse(token: &str) -> Result<Option<Self>, Status> {
        if token.is_empty() {
            return Ok(None);
        }
        match token.split(':').map(str::parse).collect::<Result<Vec<i64>, _>>().as_deref() {
            Ok(&[micros, place, unplaced]) => {
                let counter = LeftOutCounter {
                    last: place.try_into().ok().map(Place),
                    unplaced: unplaced.unsigned_abs(),
                };
                Ok(Some(Self { micros, counter }))
            }
            _ => invalid("page_token is not one that this call gave; start again without it"),
        }
    }

    fn token(&self) -> String {
        let place = self.counter.last.map_or(-1, |place| place.0.cast_signed());
        format!("{}:{place}:{}", self.micros, self.counter.unplaced)
    }
}

const fn micros(time: Timestamp) -> i64 {
    time.0.div_euclid(1000)
}

/// The session that a request means, with what history has of it in the period.
#[derive(Default)]
struct StoredSession {
    key: Option<SessionKey>,
    records: SessionRecords,
    /// The period, without the times of any other session that has had the id.
    period: Range<Timestamp>,
}

/// `live` is the session with that id now, and its start. `usual` is the key that the id has on the running server.
fn read_session(
    reader: &mut Reader,
    asked: SessionKey,
    live: Option<(SessionKey, Timestamp)>,
    usual: Option<SessionKey>,
    mut period: Range<Timestamp>,
    limit: usize,
) -> Result<StoredSession, yagpcc_history::HistoryError> {
    let totals = reader.session_totals(asked, period.end)?;
    let found = live.or(totals.as_ref().map(|totals| (totals.key, totals.started)));
    let Some(key) = found.map(|(key, _)| key).or(usual) else { return Ok(StoredSession::default()) };
    if let Some((_, started)) = found {
        period.start = period.start.max(started);
    }
    if let Some(totals) = totals.as_ref().filter(|totals| live.is_none() && totals.is_over) {
        period.end = period.end.min(totals.observed.plus_nanos(1_000_000_000));
    }
    let records = SessionRecords { totals, ..reader.session_log(key, &period, limit)? };
    Ok(StoredSession { key: Some(key), records, period })
}

pub async fn session_log(api: &Api, request: ext::GetSessionLogRequest) -> Result<ext::SessionLog, Status> {
    let Some(asked) = session_key(request.session)? else { return invalid("no session has such an id") };
    let times =
        ext::HistoryFilter { since: request.since, until: request.until, ..ext::HistoryFilter::default() };
    let whole = filter(Some(times))?.period;
    let page = PageStart::parse(&request.page_token)?;
    let limit = limit(request.limit)?;
    let mut period = whole.clone();
    if let Some(page) = &page {
        period.start = period.start.max(Timestamp(page.micros.saturating_mul(1000)));
    }

    let (live, usual) = {
        let store = api.store.read();
        let live = store
            .session(asked)
            .map(|session| (session.key, session.login.started.unwrap_or(session.first_seen)));
        (live.filter(|(_, started)| *started < whole.end), store.servers().resolve(asked).into_iter().next())
    };
    // A page goes on to the last of the statements that were sent together, and a batch has up to 32 shapes.
    let read = {
        let period = period.clone();
        move |reader: &mut Reader| read_session(reader, asked, live, usual, period, limit + 64)
    };
    let (stored, mut coverage) = scan(api, whole.clone(), read).await?;
    let StoredSession { key, mut records, .. } = stored;
    if key.is_some() {
        period = stored.period;
    }
    if let Some(key) = key.or(usual) {
        let mut newer = api.store.read().session_records(key, Timestamp::now());
        newer.totals.take_if(|totals| totals.started >= whole.end);
        records.update(newer);
    }
    let first_micros = page.as_ref().map_or(i64::MIN, |page| page.micros);
    records.statements.retain(|it| {
        let has_end = !it.status.is_final() || micros(it.ended) >= micros(period.start);
        it.depth == 0 && has_end && it.started < period.end && micros(it.started) >= first_micros
    });
    records
        .transactions
        .retain(|it| it.ended >= period.start && it.began < period.end && micros(it.began) >= first_micros);

    // At `procfs` a session is last measured while its last statement may still run.
    if let Some(totals) = &mut records.totals {
        totals.observed = records.statements.iter().map(|it| it.ended).fold(totals.observed, Timestamp::max);
        // After a restart, the totals lack some of the statements that the earlier agent has listed.
        totals.cost.raise_partial_to(records.statements.iter().map(|it| &it.cost));
    }
    let totals = records.totals.as_ref();
    let has_start = totals.is_some_and(|totals| totals.started >= whole.start);
    if has_start && let Some(coverage) = &mut coverage {
        // What came before the session's start is no part of the answer.
        coverage.kept_since = None;
    }
    let mut counter =
        page.map_or_else(|| LeftOutCounter::after(has_start.then_some(Place::START)), |page| page.counter);
    let last_micros = records.statements.get(limit - 1).map_or(i64::MAX, |last| micros(last.started));
    let (listed, rest) = records
        .statements
        .split_at(records.statements.partition_point(|it| micros(it.started) <= last_micros));
    let queries = listed.iter().map(|statement| counter.list(statement)).collect();
    let next_micros = rest.first().map(|next| micros(next.started));
    let has_end = |totals: &&yagpcc_model::SessionTotals| {
        rest.is_empty()
            && totals.observed < whole.end
            && totals.observed >= whole.start
            && Some(totals.last_place) >= counter.last
    };
    let transactions =
        records.transactions.iter().filter(|it| next_micros.is_none_or(|next| micros(it.began) < next));
    Ok(ext::SessionLog {
        totals: totals.map(session_totals),
        queries,
        left_out_after: totals.filter(has_end).and_then(|totals| counter.up_to(totals.last_place)),
        transactions: transactions.map(transaction).collect(),
        next_page_token: next_micros.map(|micros| PageStart { micros, counter }.token()).unwrap_or_default(),
        coverage,
    })
}
