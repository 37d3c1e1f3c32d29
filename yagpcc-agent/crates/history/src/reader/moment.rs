//! What was running at one moment.

use std::collections::BTreeMap;

use yagpcc_model::{Blocker, LockWait, Owner, QueryDetails, QueryKey, Tags, Timestamp};

use super::{
    connection::Reader,
    entries::{Stage, read_moments},
    filter::Filter,
};
use crate::{
    error::Result,
    labels::{Label, Labels, tags_from_json},
    rollup::moments::StoredMoment,
};

/// A sample stands for a moment that is this near to it.
const MAX_DISTANCE_NANOS: i64 = 1_500_000_000;
const MAX_STORED_STATEMENTS: usize = 1000;

/// What a statement's processes on one host were doing.
#[derive(Clone, Debug)]
pub struct HostWait {
    /// It is empty for a stored wait that no sample has.
    pub host: String,
    pub wait: String,
    /// How many of them did that, on average over the second.
    pub processes: f64,
}

/// A statement that was running, as the sample of that second and its own row tell of it.
#[derive(Clone, Debug)]
pub struct ActiveStatement {
    /// The key's `ccnt` is 0 if the statement was so short that only a poll saw it.
    pub key: QueryKey,
    pub owner: Owner,
    pub tags: Tags,
    pub query_id: u64,
    pub template: String,
    pub started: Option<Timestamp>,
    /// The largest first. It is empty if no sample and no stored wait has the statement.
    pub waits: Vec<HostWait>,
    /// The id of the session in its way, and that one's application.
    pub blocker: Option<(i32, String)>,
    /// Who was at the head of the chain, if the wait is stored.
    pub root_blocker: Option<Blocker>,
    /// The statement's row in `statements`, if it has ended and is not in a bucket.
    pub stored: Option<QueryDetails>,
}

#[derive(Clone, Debug, Default)]
pub struct Activity {
    /// The time of the nearest sample, if there is one.
    pub sampled: Option<Timestamp>,
    pub is_partial: bool,
    /// The oldest first.
    pub statements: Vec<ActiveStatement>,
}

pub(super) fn owner_of(labels: &Labels) -> Owner {
    let role = if labels[Label::Role] == labels[Label::User] { "" } else { labels[Label::Role] };
    Owner {
        user: labels[Label::User].into(),
        database: labels[Label::Database].into(),
        resource_group: labels[Label::Group].into(),
        resource_queue: String::new(),
        role: role.into(),
        application: labels[Label::Application].into(),
        client_address: labels[Label::Client].into(),
    }
}

impl ActiveStatement {
    fn of_row(stored: QueryDetails) -> Self {
        Self {
            key: stored.key,
            owner: Owner::clone(&stored.owner),
            tags: stored.sql.tags.clone(),
            query_id: stored.sql.shape.id,
            template: stored.sql.shape.template.to_string(),
            started: Some(stored.submitted),
            waits: Vec::new(),
            blocker: None,
            root_blocker: None,
            stored: Some(stored),
        }
    }
}

impl Reader {
    /// Lists what was running at the start of the filter's period.
    pub fn at(&mut self, filter: &Filter) -> Result<Activity> {
        let time = filter.period.start;
        let selection = self.select(filter, &[])?;
        let mut activity = Activity::default();
        let mut statements = BTreeMap::<QueryKey, ActiveStatement>::new();
        let mut take_if_nearer = |moment: &StoredMoment| {
            // A sample is taken at the end of the time that it stands for.
            let taken = moment.time.plus_nanos(u64::from(moment.millis) * 500_000);
            if activity.sampled.is_some_and(|other| other.0.abs_diff(time.0) <= taken.0.abs_diff(time.0)) {
                return;
            }
            activity.sampled = Some(taken);
            activity.is_partial = moment.is_partial;
            statements.clear();
            for sample in
                moment.samples.iter().filter(|sample| selection.matches(sample.shape, &sample.labels))
            {
                let statement = statements.entry(sample.key).or_insert_with(|| ActiveStatement {
                    key: sample.key,
                    owner: owner_of(&sample.labels),
                    tags: tags_from_json(sample.labels[Label::Tags]),
                    query_id: sample.shape,
                    template: String::new(),
                    started: sample.started,
                    waits: Vec::new(),
                    blocker: None,
                    root_blocker: None,
                    stored: None,
                });
                statement.waits.push(HostWait {
                    host: sample.labels[Label::Host].into(),
                    wait: sample.labels[Label::Wait].into(),
                    processes: f64::from(sample.millis) / f64::from(moment.millis.max(1)),
                });
                if let Some((session, application)) = sample.blocker {
                    statement.blocker = Some((session, application.into()));
                }
            }
        };
        let near =
            Timestamp(time.0 - MAX_DISTANCE_NANOS)..Timestamp(time.0.saturating_add(MAX_DISTANCE_NANOS));
        for stage in [Stage::Rolled, Stage::Unrolled] {
            read_moments(&mut *self.backend, &near, stage, &mut take_if_nearer)?;
        }

        // The rows say exactly what ran then, and those of the sampled statements say how they ended.
        let sampled = activity.sampled.unwrap_or(time);
        let period = time.min(sampled)..time.max(sampled).plus_nanos(1000);
        let asks_of_samples =
            [Label::Host, Label::Wait].iter().any(|&label| !filter.values(label).is_empty());
        let rows = self.list(
            &Filter { period, without_buckets: true, ..filter.clone() },
            None,
            None,
            MAX_STORED_STATEMENTS,
        )?;
        for stored in rows {
            let was_running = stored.submitted <= time && time <= stored.observed;
            // A statement that is only just running has no count in a sample.
            let unnumbered = stored.key.session.query(0);
            let is_unnumbered =
                statements.get(&unnumbered).is_some_and(|sampled| sampled.query_id == stored.sql.shape.id);
            let sampled = statements.remove(if is_unnumbered { &unnumbered } else { &stored.key });
            if was_running && (sampled.is_some() || !asks_of_samples) {
                let (waits, blocker) =
                    sampled.map(|sampled| (sampled.waits, sampled.blocker)).unwrap_or_default();
                statements.insert(
                    stored.key,
                    ActiveStatement { waits, blocker, ..ActiveStatement::of_row(stored) },
                );
            }
        }
        for wait in self.waits_at(time)? {
            let Some(statement) = statements.get_mut(&wait.key) else { continue };
            if let Some(holder) = wait.holder_at(time) {
                statement.blocker = Some((holder.session, holder.application.clone()));
            }
            if statement.waits.is_empty() {
                let name = LockWait::wait_name(&wait.lock_type, &wait.relation);
                statement.waits.push(HostWait { host: String::new(), wait: name, processes: 1.0 });
            }
            statement.root_blocker = wait.root_at(time).cloned();
        }
        self.coverage.detail_since = None;
        self.coverage.seconds_since = self.if_reached(&filter.period, self.horizons.minutes_since);
        if self.coverage.seconds_since.is_none() {
            self.coverage.slow_since = None;
        }

        let templates = self.templates(statements.values().map(|statement| statement.query_id))?;
        for mut statement in statements.into_values() {
            statement.template = templates.get(&statement.query_id).cloned().unwrap_or(statement.template);
            statement.waits.sort_by(|one, other| other.processes.total_cmp(&one.processes));
            activity.statements.push(statement);
        }
        activity.statements.sort_by_key(|statement| (statement.started.is_none(), statement.started));
        Ok(activity)
    }
}
