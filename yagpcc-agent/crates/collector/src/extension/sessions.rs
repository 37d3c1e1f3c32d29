//! The coordinator's events as statements, in sessions that `pg_stat_activity` describes and ends.

use std::{sync::Arc, time::Duration};

use foldhash::{HashMap, HashSet};
use yagpcc_model::{
    Activity, ActivitySnapshot, CommandRange, Distribution, Failure, Login, Metric, MetricSet, Metrics,
    Owner, Quality, Report, SessionKey, SessionUsage, Statement, StatementStatus, Timestamp, sql::SqlText,
};
use yagpcc_tracker::output::Output;

use super::event::{Event, is_cut, quality};

/// What the server's view no longer shows is taken to be over once nothing has been heard of it for this long.
const SILENCE: Duration = Duration::from_secs(5);
/// The same while there is no such view, for a session that runs nothing.
const SILENCE_UNPOLLED: Duration = Duration::from_mins(1);
const MAX_DEPTH: usize = 1000;

struct Open {
    statement: Statement,
    level: i64,
    heard: Timestamp,
    ended: Option<Timestamp>,
    /// A statement at its own level has ended meanwhile, and closed the counts that its segments work under.
    is_overtaken: bool,
}

#[derive(Default)]
struct Session {
    /// When its backend started, or 0 if that is hidden, once the server's view has had it.
    polled: Option<Timestamp>,
    postmaster: i32,
    stack: Vec<Open>,
    total: Metrics,
    quality: Option<Quality>,
    heard: Timestamp,
}

#[derive(Default)]
pub struct Sessions {
    all: HashMap<SessionKey, Box<Session>>,
    pub running: usize,
}

/// The top node of these returns no rows, whatever they change.
fn changes_rows(sql: &SqlText) -> bool {
    let first = sql.shape.template.split(' ').next().unwrap_or_default();
    ["insert", "update", "delete", "merge"].contains(&first)
}

impl Open {
    fn new(key: SessionKey, event: &Event, stack: &[Self]) -> Self {
        let level = event.level.unwrap_or(0);
        let parent = stack.iter().rfind(|outer| outer.level < level).map(|outer| &outer.statement);
        let statement = Statement {
            key: key.query(event.ccnt),
            parent: parent.map(|it| it.key.ccnt),
            depth: parent.map_or(0, |it| it.depth + 1),
            owner: Arc::default(),
            sql: SqlText::default(),
            server_query_id: 0,
            status: StatementStatus::Submitted,
            failure: None,
            submitted: event.submitted,
            started: None,
            observed: event.submitted,
            activity_start: None,
            quality: quality(MetricSet::ALL.without(Metric::Elapsed.into())),
            metrics: Metrics::default(),
            distribution: Some(Distribution::new(
                event.segment,
                CommandRange { first: event.ccnt, last: event.ccnt },
            )),
            plan: None,
        };
        Self { statement, level, heard: event.received, ended: None, is_overtaken: false }
    }

    /// `outer` is the text of the top-level statement, if this one runs inside it.
    fn take(&mut self, event: Event, outer: Option<&SqlText>, out: &mut Output) {
        let statement = &mut self.statement;
        let annotation = event.annotation(&out.analyzer);
        self.heard = event.received;
        if let Some(info) = event.info {
            if !info.query_text.is_empty() {
                let sql = out.analyzer.analyze(&info.query_text, is_cut(&info.query_text));
                statement.sql = match outer {
                    Some(outer) => sql.inside(outer),
                    None => sql,
                };
            }
            if statement.owner.user.is_empty() {
                statement.owner = Arc::new(Owner {
                    user: info.user_name,
                    database: info.database_name,
                    resource_group: info.rsgname,
                });
            }
        }
        annotation.apply(statement);
        if let Some(figures) = event.figures {
            (statement.metrics, statement.quality) = figures;
            if changes_rows(&statement.sql) && statement.metrics[Metric::Rows] == 0 {
                statement.quality.missing |= Metric::Rows;
            }
        }
        statement.submitted = statement.submitted.min(event.submitted);
        (statement.started, self.ended) = (statement.started.or(event.started), event.ended.or(self.ended));
        statement.status =
            event.status.filter(|&status| status != StatementStatus::Submitted).unwrap_or(statement.status);
        if statement.status == StatementStatus::Failed {
            let message =
                statement.sql.censor(&event.error, event.error.starts_with("syntax error")).into_owned();
            statement.failure = Some(Box::new(Failure { sqlstate: String::new(), message }));
        }
    }

    fn publish(&mut self, now: Timestamp, out: &mut Output) {
        let statement = &mut self.statement;
        statement.observed = self.ended.unwrap_or(now).max(statement.submitted);
        statement.metrics[Metric::Elapsed] = statement.observed.nanos_since(statement.submitted);
        if self.is_overtaken {
            statement.quality.partial |= MetricSet::PER_PROCESS;
        }
        statement.quality.settle(&mut statement.metrics);
        out.send(Report::Statement(Arc::new(statement.clone())));
    }

    /// Even a cursor ends with its transaction.
    fn is_over(&self, row: &Activity) -> bool {
        let is_after = |start: Option<Timestamp>| start.is_none_or(|start| start > self.statement.submitted);
        row.query_start.is_some()
            && is_after(row.transaction_start)
            && (row.state != "active" || is_after(row.query_start))
    }
}

impl Session {
    fn finish(&mut self, place: usize, now: Timestamp, out: &mut Output) {
        let mut open = self.stack.remove(place);
        if !open.statement.status.is_final() {
            (open.statement.status, open.statement.quality.outcome_missing) = (StatementStatus::Done, true);
            if open.ended.is_none() {
                open.statement.quality.sampled |= Metric::Elapsed;
            }
        }
        open.publish(now, out);
        let statement = &open.statement;
        if statement.depth == 0 {
            self.stack.iter_mut().for_each(|other| other.is_overtaken = true);
            self.total.merge(&statement.metrics);
            let quality = self.quality.get_or_insert(statement.quality);
            quality.merge(&statement.quality);
            out.send(Report::Usage(Box::new(SessionUsage {
                session: statement.key.session,
                observed: now,
                metrics: self.total.clone(),
                quality: Quality { outcome_missing: false, ..*quality },
                lost_records: 0,
                in_transaction: false,
            })));
        }
    }

    /// Innermost first. Returns how many there were.
    fn abandon(&mut self, is_over: impl Fn(&Open) -> bool, now: Timestamp, out: &mut Output) -> usize {
        let before = self.stack.len();
        while let Some(place) = self.stack.iter().rposition(&is_over) {
            self.finish(place, now, out);
        }
        before - self.stack.len()
    }
}

impl Sessions {
    pub fn len(&self) -> usize {
        self.all.len()
    }

    pub fn knows(&self, key: SessionKey, ccnt: i32) -> bool {
        self.all.get(&key).is_some_and(|session| session.stack.iter().any(|it| it.statement.key.ccnt == ccnt))
    }

    /// `postmaster` is 0 if no server here can be the sender. False if the session is nested too deeply.
    pub fn take(&mut self, key: SessionKey, postmaster: i32, event: Event, out: &mut Output) -> bool {
        let (ccnt, now) = (event.ccnt, event.received);
        let session = self.all.entry(key).or_insert_with(|| {
            let (user, database) = event
                .info
                .as_ref()
                .map(|it| (it.user_name.clone(), it.database_name.clone()))
                .unwrap_or_default();
            let owner = Arc::new(Owner { user, database, ..Owner::default() });
            out.send(Report::SessionOpened(
                key,
                Box::new(Login { postmaster, owner, backend_type: Login::CLIENT.into(), ..Login::default() }),
            ));
            Box::new(Session { postmaster, ..Session::default() })
        });
        session.heard = now;
        let place = match session.stack.iter().rposition(|it| it.statement.key.ccnt == ccnt) {
            Some(place) => place,
            None if session.stack.len() >= MAX_DEPTH => return false,
            None => {
                let open = Open::new(key, &event, &session.stack);
                let mut parent = open.statement.parent;
                for outer in session.stack.iter_mut().rev() {
                    if parent != Some(outer.statement.key.ccnt) {
                        continue;
                    }
                    parent = outer.statement.parent;
                    outer
                        .statement
                        .distribution
                        .iter_mut()
                        .for_each(|it| it.commands.last = it.commands.last.max(ccnt));
                }
                self.running += 1;
                session.stack.push(open);
                session.stack.len() - 1
            }
        };
        let (below, from_place) = session.stack.split_at_mut(place);
        let open = &mut from_place[0];
        let top = below.iter().rfind(|outer| outer.statement.depth == 0 && open.statement.depth > 0);
        open.take(event, top.map(|top| &top.statement.sql), out);
        if !open.statement.status.is_final() {
            open.publish(now, out);
            return true;
        }
        self.running -= 1 + session.abandon(|inner| inner.statement.parent == Some(ccnt), now, out);
        session.finish(place, now, out);
        true
    }

    fn end(&mut self, key: SessionKey, now: Timestamp, out: &mut Output) {
        if let Some(mut session) = self.all.remove(&key) {
            self.running -= session.abandon(|_| true, now, out);
            out.send(Report::SessionClosed(key));
        }
    }

    fn end_all(&mut self, is_over: impl Fn(&SessionKey, &Session) -> bool, now: Timestamp, out: &mut Output) {
        for key in
            self.all.iter().filter(|(key, it)| is_over(key, it)).map(|(key, _)| *key).collect::<Vec<_>>()
        {
            self.end(key, now, out);
        }
    }

    pub fn take_snapshot(&mut self, snapshot: &ActivitySnapshot, out: &mut Output) {
        let (taken, mut present) = (snapshot.taken, HashSet::default());
        for row in &snapshot.rows {
            let key = SessionKey { id: row.session, epoch: snapshot.epoch };
            let started = row.login.started.unwrap_or_default();
            present.insert(key);
            if self.all.get(&key).and_then(|it| it.polled).is_some_and(|known| known != started) {
                self.end(key, taken, out);
            }
            let is_known = self.all.contains_key(&key);
            let session = self.all.entry(key).or_default();
            if session.polled.replace(started).is_none() {
                session.postmaster = snapshot.postmaster;
                let report = if is_known { Report::SessionIdentified } else { Report::SessionOpened };
                out.send(report(key, Box::new(row.login.clone())));
            }
            self.running -=
                session.abandon(|open| taken.since(open.heard) > SILENCE && open.is_over(row), taken, out);
            for open in session
                .stack
                .iter_mut()
                .filter(|it| it.statement.activity_start.is_none() && it.statement.submitted < taken)
            {
                open.statement.activity_start = row
                    .query_start
                    .filter(|&start| row.state == "active" && start <= open.statement.submitted);
                if open.statement.activity_start.is_some() {
                    open.publish(taken, out);
                }
            }
        }
        let is_gone = |key: &SessionKey, it: &Session| {
            let is_quiet = taken.since(it.heard)
                > if it.polled.is_some() && it.stack.is_empty() { Duration::ZERO } else { SILENCE };
            it.postmaster == snapshot.postmaster && !present.contains(key) && is_quiet
        };
        self.end_all(is_gone, taken, out);
    }

    /// Keeps elapsed times moving, and ends the sessions that no snapshot will.
    pub fn review(&mut self, is_running: impl Fn(i32) -> bool, now: Timestamp, out: &mut Output) {
        let is_over = |_: &SessionKey, it: &Session| {
            (it.postmaster != 0 && !is_running(it.postmaster))
                || (it.polled.is_none() && it.stack.is_empty() && now.since(it.heard) > SILENCE_UNPOLLED)
        };
        self.end_all(is_over, now, out);
        self.all.values_mut().flat_map(|session| &mut session.stack).for_each(|open| open.publish(now, out));
    }

    pub fn close(&mut self, out: &mut Output) {
        self.end_all(|_, _| true, Timestamp::now(), out);
    }
}
