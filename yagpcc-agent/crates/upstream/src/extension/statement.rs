//! A statement that the extension has reported, from its first message to its last.

use std::sync::Arc;

use yagpcc_model::{
    Activity, CommandRange, Distribution, Metric, MetricSet, Metrics, Owner, SessionKey, Statement,
    StatementStatus, Timestamp, UNKNOWN_LABEL,
    sql::{SqlText, TextEnding},
};
use yagpcc_tracker::{Reporter, StatementBuilder, StatementOutcome};

use super::message::{ExtensionMessage, is_cut, quality_without};

/// An open statement of a coordinator's backend.
pub struct ExtensionStatement {
    builder: StatementBuilder,
    /// How deeply the extension says that it is nested.
    level: i64,
    /// When its latest message came.
    pub heard: Timestamp,
    ended: Option<Timestamp>,
    /// A top-level statement has ended meanwhile, and closed the counts that this one's segments work under.
    pub is_overtaken: bool,
    /// What the backend has sent and received for the statements that have ended inside this one, if any had a
    /// motion. Unlike the other figures, the extension leaves these out of this statement's own.
    nested_motion: Option<Box<Metrics>>,
}

/// Whether the statement changes rows, in which case its top node returns none.
fn changes_rows(sql: &SqlText) -> bool {
    let first_word = sql.shape.template.split(' ').next().unwrap_or_default();
    ["insert", "update", "delete", "merge"].contains(&first_word)
}

/// What is known of a statement's owner until a poll finds it running. The extension tells of no `SET`, so an earlier
/// row says nothing of the application. `client` is the address in such a row, if there has been one.
pub fn labels_before_poll(client: Option<&str>, has_queues: bool) -> Arc<Owner> {
    Arc::new(Owner {
        application: UNKNOWN_LABEL.into(),
        role: UNKNOWN_LABEL.into(),
        client_address: client.unwrap_or(UNKNOWN_LABEL).into(),
        resource_queue: if has_queues { UNKNOWN_LABEL.into() } else { String::new() },
        ..Owner::default()
    })
}

impl ExtensionStatement {
    /// The statement that a first message tells of. `stack` has the session's open statements, and `labels` what
    /// is known of its owner beside the messages.
    pub fn new(session: SessionKey, message: &ExtensionMessage, stack: &[Self], labels: Arc<Owner>) -> Self {
        let mut builder = StatementBuilder::new(
            session.query(message.ccnt),
            labels,
            SqlText::default(),
            message.submitted,
            Metrics::default(),
            quality_without(MetricSet::ALL.without(Metric::Elapsed.into())),
        );
        let level = message.level.unwrap_or(0);
        if let Some(parent) = stack.iter().rfind(|outer| outer.level < level) {
            builder.nest_in(parent.ccnt(), parent.get().depth + 1);
        }
        let commands = CommandRange { first: message.ccnt, last: message.ccnt };
        *builder.distribution_mut() = Some(Distribution::new(message.segment, commands));
        Self {
            builder,
            level,
            heard: message.received,
            ended: None,
            is_overtaken: false,
            nested_motion: None,
        }
    }

    /// The statement as its messages have described it so far.
    pub const fn get(&self) -> &Statement {
        self.builder.get()
    }

    pub const fn ccnt(&self) -> i32 {
        self.get().key.ccnt
    }

    /// Makes the segments' work under a nested statement's count a part of this one's.
    pub fn extend_commands_to(&mut self, ccnt: i32) {
        if let Some(distribution) = self.builder.distribution_mut() {
            distribution.commands.last = distribution.commands.last.max(ccnt);
        }
    }

    /// Takes on the motion figures of a statement that has ended inside this one.
    pub fn add_nested(&mut self, nested: &Statement) {
        let measured = MetricSet::MOTION.without(nested.quality.missing);
        for metric in measured.iter() {
            let sum = &mut self.nested_motion.get_or_insert_default()[metric];
            *sum = sum.saturating_add(nested.metrics[metric]);
        }
    }

    /// Applies one of its messages. `top_level` is the text of the top-level statement, if this one runs
    /// inside it.
    pub fn on_message(&mut self, message: ExtensionMessage, top_level: Option<&SqlText>, out: &mut Reporter) {
        self.ended = self.end_after(&message).or(self.ended);
        let builder = &mut self.builder;
        let annotation = message.annotation(&out.analyzer);
        if let Some(info) = message.info {
            if !info.query_text.is_empty() {
                let sql =
                    out.analyzer.analyze(&info.query_text, TextEnding::from_cut(is_cut(&info.query_text)));
                builder.set_sql(match top_level {
                    Some(top_level) => sql.inside(top_level),
                    None => sql,
                });
            }
            if builder.get().owner.user.is_empty() {
                let owner = Owner {
                    user: info.user_name,
                    database: info.database_name,
                    resource_group: info.rsgname,
                    ..Owner::clone(&builder.get().owner)
                };
                builder.set_owner(Arc::new(owner));
            }
        }
        builder.annotate(&annotation);
        if let Some(mut figures) = message.figures {
            if let Some(nested_motion) = &self.nested_motion {
                figures.metrics.merge(nested_motion);
                // A plan without a motion has no counters of its own.
                figures.quality.missing = figures.quality.missing.without(MetricSet::MOTION);
            }
            let hides_rows = changes_rows(&builder.get().sql) && figures.metrics[Metric::Rows] == 0;
            builder.set_figures(figures.metrics, figures.quality);
            if hides_rows {
                builder.mark_missing(Metric::Rows);
            }
        }
        builder.set_submitted(builder.get().submitted.min(message.submitted));
        builder.set_started(builder.get().started.or(message.started));
        // Messages can overtake each other, and a late first one must not set the status back.
        if let Some(status) = message.status
            && status != StatementStatus::Submitted
        {
            builder.set_status(status);
        }
        if builder.get().status == StatementStatus::Failed {
            builder.fail_with_message(&message.error);
        }
        self.heard = message.received;
    }

    /// The statement's end, as a message that has just come tells it.
    ///
    /// The extension takes the time before the coordinator waits for its segments, and repeats it in the last
    /// message. For a write, that wait is nearly all of the statement, and only the gap between the two shows it.
    fn end_after(&self, message: &ExtensionMessage) -> Option<Timestamp> {
        let told = message.ended?;
        let is_repeated = self.ended == Some(told) && message.status.is_some_and(StatementStatus::is_final);
        let is_query =
            self.get().sql.shape.template.get(..6).is_some_and(|word| word.eq_ignore_ascii_case("select"));
        let waited = if is_repeated && !is_query { message.received.nanos_since(self.heard) } else { 0 };
        Some(told.plus_nanos(waited))
    }

    /// Reports the statement as it stands at `now`.
    pub fn publish(&mut self, now: Timestamp, out: &mut Reporter) {
        let submitted = self.get().submitted;
        let observed = self.ended.unwrap_or(now).max(submitted);
        self.builder.observe(observed, observed.nanos_since(submitted));
        if self.is_overtaken {
            self.builder.mark_partial(MetricSet::PER_PROCESS);
        }
        self.builder.publish_copy(out);
    }

    /// Reports the statement as over, whether or not its last message has come.
    pub fn finish(&mut self, now: Timestamp, out: &mut Reporter) {
        if !self.get().status.is_final() {
            self.builder.finish(if self.ended.is_some() {
                StatementOutcome::Ended
            } else {
                StatementOutcome::FoundGone
            });
        }
        self.publish(now, out);
    }

    /// Whether its session's row shows that it is over. Even a cursor ends with its transaction.
    pub fn is_over_by(&self, row: &Activity) -> bool {
        let is_later = |start: Option<Timestamp>| start.is_none_or(|start| start > self.get().submitted);
        row.query_start.is_some()
            && is_later(row.transaction_start)
            && (row.state != "active" || is_later(row.query_start))
    }

    /// Learns its `query_start`, by which an action recognises it, and its application and client, from a row that was
    /// read at `taken`.
    pub fn learn_from_row(&mut self, row: &Activity, taken: Timestamp, out: &mut Reporter) {
        let submitted = self.get().submitted;
        if self.get().activity_start.is_none()
            && submitted < taken
            && row.state == "active"
            && row.query_start.is_some_and(|start| start <= submitted)
        {
            self.builder.set_activity_start(row.query_start);
            self.builder.set_owner(Arc::new(Owner {
                application: row.login.application.clone(),
                client_address: row.login.client_address.clone(),
                ..Owner::clone(&self.get().owner)
            }));
            self.publish(taken, out);
        }
    }
}
