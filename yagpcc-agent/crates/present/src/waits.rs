//! Waits and their blockers in words.

use yagpcc_model::LockWait;
use yagpcc_proto::{
    QueryStat, QueryStatus, SessionState,
    ext::v1::{Blocker, Wait, WaitPrecision},
};

use crate::{Cell, Mark, units};

/// The seconds from one time to another, if both are known.
pub fn seconds_between(
    start: Option<prost_types::Timestamp>,
    end: Option<prost_types::Timestamp>,
) -> Option<f64> {
    let (start, end) = start.zip(end)?;
    Some(((end.seconds - start.seconds) as f64 + f64::from(end.nanos - start.nanos) / 1e9).max(0.0))
}

/// A time of waiting, with the mark of its precision.
pub fn waited(seconds: f64, precision: WaitPrecision) -> Cell {
    units::seconds(seconds)
        .marked_if(precision == WaitPrecision::Estimated, Mark::Sampled)
        .marked_if(precision == WaitPrecision::AtLeast, Mark::Partial)
}

/// The length of a recorded wait. One whose end was not seen is at least that long.
pub fn length(wait: &Wait) -> Cell {
    waited(wait.seconds, wait.precision()).marked_if(!wait.is_over, Mark::Partial)
}

/// Whether a lock type is that of a resource queue or a resource group.
fn is_queue(lock_type: &str) -> bool {
    [LockWait::RESOURCE_QUEUE, LockWait::RESOURCE_GROUP].contains(&lock_type)
}

/// Names what a lock is on, as in "orders", "a row of orders" or "resource queue etl".
pub fn target(lock_type: &str, relation: &str) -> String {
    match lock_type {
        _ if is_queue(lock_type) => format!("{lock_type} {relation}"),
        _ if relation.is_empty() => lock_type.into(),
        _ if LockWait::is_for_row(lock_type) => format!("a row of {relation}"),
        "relation" => relation.into(),
        _ => format!("{lock_type} of {relation}"),
    }
}

/// Says what a wait is for, as in "Share on orders".
pub fn wanted(wait: &Wait) -> String {
    let mut text = target(&wait.lock_type, &wait.relation);
    let is_row = LockWait::is_for_row(&wait.lock_type) && !wait.relation.is_empty();
    if !wait.mode.is_empty() && !is_row {
        text = format!("{} on {text}", wait.mode.trim_end_matches("Lock"));
    }
    if wait.is_relation_guessed {
        text += " (likeliest)";
    }
    match wait.segindex {
        Some(index) => format!("{text} on segment {index}"),
        None => text,
    }
}

/// Names a blocker in a word or two: its session's id, or a prepared transaction's gid.
pub fn blocker_name(blocker: &Blocker) -> String {
    match &blocker.prepared {
        None => blocker.sess_id.to_string(),
        Some(prepared) if prepared.gid.is_empty() => format!("prepared xid {}", prepared.xid),
        Some(prepared) => format!("prepared '{}'", prepared.gid),
    }
}

/// The age that a blocker's transaction had at a time. That of a prepared one whose start was not seen counts from
/// when it was prepared.
pub fn transaction_age(blocker: &Blocker, at: Option<prost_types::Timestamp>) -> Cell {
    let prepared = blocker.prepared.as_ref().and_then(|prepared| prepared.prepared_time);
    let age = seconds_between(blocker.xact_start.or(prepared), at);
    age.map_or_else(Cell::missing, units::seconds).marked_if(blocker.xact_start.is_none(), Mark::Partial)
}

/// The statement that took a blocker's lock, with a word in front if it is a guess.
pub fn locking_statement(blocker: &Blocker) -> String {
    match &blocker.statement {
        Some(statement) if blocker.is_statement_guessed => format!("likeliest: {}", statement.query_text),
        Some(statement) => statement.query_text.clone(),
        None => String::new(),
    }
}

/// Says who a blocker is, and how it stood at a time.
pub fn describe_blocker(blocker: &Blocker, at: Option<prost_types::Timestamp>) -> String {
    let name = match &blocker.prepared {
        None => format!("session {}", blocker.sess_id),
        Some(_) => blocker_name(blocker).replacen("prepared", "prepared transaction", 1),
    };
    let mut facts = vec![blocker.user.clone(), blocker.application_name.clone()];
    if blocker.prepared.is_none() {
        facts.push(blocker.state.clone());
    }
    let age = transaction_age(blocker, at);
    if !age.is_missing() {
        facts.push(format!("transaction {} old", age.readable));
    }
    facts.retain(|fact| !fact.is_empty());
    if facts.is_empty() { name } else { format!("{name} ({})", facts.join(", ")) }
}

/// One line about a wait's blocker.
pub struct BlockerLine<'a> {
    /// "holder", "ahead", "root", or empty for a line that goes on from the one before.
    pub role: &'static str,
    pub text: String,
    pub blocker: Option<&'a Blocker>,
}

/// Describes each holder of a wait, and each root blocker that is not its only holder.
pub fn blocker_lines(wait: &Wait) -> Vec<BlockerLine<'_>> {
    let mut lines = Vec::new();
    for holder in &wait.holders {
        let mut text = describe_blocker(holder, wait.end_time);
        if !is_queue(&wait.lock_type) && !LockWait::is_for_row(&wait.lock_type) {
            text =
                format!("{text} {} {}", if holder.is_ahead_in_queue { "wants" } else { "has" }, holder.mode);
        }
        let role = if holder.is_ahead_in_queue { "ahead" } else { "holder" };
        lines.push(BlockerLine { role, text, blocker: Some(holder) });
    }
    let unlisted = (wait.holder_count as usize).saturating_sub(wait.holders.len());
    if unlisted > 0 {
        lines.push(BlockerLine { role: "", text: format!("and {unlisted} more"), blocker: None });
    }
    for span in &wait.root_spans {
        let Some(root) = &span.blocker else { continue };
        let text = format!(
            "{} for {}",
            describe_blocker(root, wait.end_time),
            units::seconds(span.seconds).readable
        );
        lines.push(BlockerLine { role: "root", text, blocker: Some(root) });
    }
    if let Some(root) =
        wait.root.as_ref().filter(|root| wait.root_spans.is_empty() && wait.holders != [(*root).clone()])
    {
        lines.push(BlockerLine {
            role: "root",
            text: describe_blocker(root, wait.end_time),
            blocker: Some(root),
        });
    }
    lines
}

pub fn wait_of(session: &SessionState) -> Option<&Wait> {
    session.session_info.as_ref()?.lock_wait.as_deref()
}

fn is_queued(wait: Option<&Wait>, status: QueryStatus) -> bool {
    matches!(status, QueryStatus::Submit | QueryStatus::Start)
        && wait.is_some_and(|wait| is_queue(&wait.lock_type))
}

/// Names a statement's status. One that waits in a resource queue or group is "queued".
pub fn query_status(stat: &QueryStat) -> &'static str {
    if is_queued(stat.lock_wait.as_deref(), stat.query_status()) {
        return "queued";
    }
    units::status(stat.query_status(), stat.data_quality.as_ref())
}

/// Like [`query_status`], for a session's running or last statement.
pub fn session_query_status(session: &SessionState) -> &'static str {
    if is_queued(wait_of(session), session.running_query_status()) {
        return "queued";
    }
    units::status(session.running_query_status(), session.data_quality.as_ref())
}

/// A session's state, with whom or what it waits for.
pub fn session_state(session: &SessionState) -> String {
    let Some(info) = &session.session_info else { return String::new() };
    match wait_of(session) {
        Some(wait) if is_queue(&wait.lock_type) => format!("waiting for {}", wanted(wait)),
        Some(Wait { holders, .. }) if holders.first().is_some_and(|first| first.prepared.is_some()) => {
            format!("blocked by {}", blocker_name(&holders[0]))
        }
        _ if info.blocked_by_sess_id != 0 => format!("blocked by {}", info.blocked_by_sess_id),
        _ if info.state.is_empty() => info.backend_type.clone(),
        _ => info.state.clone(),
    }
}

/// Says in one line what a running statement waits for; empty if it does not wait.
pub fn describe_live_wait(stat: &QueryStat) -> String {
    let wait = stat.lock_wait.as_deref();
    if let Some(wait) = wait.filter(|wait| is_queue(&wait.lock_type)) {
        return format!("waits for a place in {}", wanted(wait));
    }
    if stat.wait_mode.is_empty() {
        return String::new();
    }
    let holder = match wait.and_then(|wait| wait.holders.first()) {
        Some(prepared @ Blocker { prepared: Some(_), .. }) => {
            describe_blocker(prepared, wait.and_then(|it| it.end_time))
        }
        _ => format!("session {}", stat.blocked_by_sess_id),
    };
    let row = wait.filter(|wait| LockWait::is_for_row(&wait.lock_type) && !wait.relation.is_empty());
    let row = row.map(|wait| format!(", for {}", wanted(wait))).unwrap_or_default();
    format!("{holder} holds {} on {}; wanted {}{row}", stat.locked_mode, stat.locked_item, stat.wait_mode)
}
