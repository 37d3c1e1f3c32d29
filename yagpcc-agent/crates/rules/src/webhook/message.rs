//! The JSON that tells of a hit.

use serde::{Deserialize, Serialize};
use serde_json::json;
use yagpcc_model::{AgentIdentity, HitOutcome, RuleHit, Timestamp};
use yagpcc_present::{
    rules as words,
    text::{lines, one_line},
};

/// A chat's message shows this much of the statement.
const MAX_CHAT_SQL_BYTES: usize = 600;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Notification {
    /// The hit's time, in nanoseconds since 1970.
    pub(super) time: i64,
    /// Whether it tells that something has been done to a session. In a full queue, the others give way to those.
    pub(super) is_of_action: bool,
    pub(super) body: String,
}

/// Makes users' text safe between backticks in a chat. Slack takes `<!channel>` for a mention even there.
fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('`', "'")
}

fn code(text: &str) -> String {
    format!("`{}`", escape(&one_line(text)))
}

/// The message that Slack, Mattermost and their like show. They ignore the body's other keys.
fn chat_text(hit: &RuleHit, host: &str, link: Option<&str>) -> String {
    let shown = yagpcc_wire::rule_hit(hit);
    let owner = &hit.owner;
    let application = if owner.application.is_empty() {
        String::new()
    } else {
        format!(" from {}", code(&owner.application))
    };
    let mut parts = vec![
        format!("Rule {} on {} {}.", code(&hit.rule), code(host), escape(&one_line(&words::deed(&shown)))),
        format!(
            "{}, run by {} in {}{application}",
            code(&words::subject(&shown)),
            code(&owner.user),
            code(&owner.database)
        ),
        words::figures_with_thresholds(&shown),
    ];
    if !hit.sql.text.is_empty() {
        parts.push(format!("```\n{}\n```", escape(&lines(&hit.sql.shortened(MAX_CHAT_SQL_BYTES).text))));
    }
    parts.extend(link.map(escape));
    parts.retain(|part| !part.is_empty());
    parts.join("\n")
}

impl Notification {
    pub fn of(hit: &RuleHit, identity: &AgentIdentity, console_url: Option<&str>) -> Self {
        let key = (hit.key.ccnt != 0).then(|| hit.key.to_string());
        let path = key.as_ref().map_or_else(|| "rules".into(), |key| format!("query/{key}"));
        let link = console_url.map(|url| format!("{}/{path}", url.trim_end_matches('/')));
        let figures = hit.figures.iter().map(|figure| {
            let described = json!({
                "value": figure.value,
                "threshold": figure.threshold,
                "unit": figure.unit.name(),
                "bound": figure.bound.name(),
            });
            (figure.name.clone(), described)
        });
        let (action, group) =
            hit.action.split_once(": ").map_or((&*hit.action, None), |(verb, group)| (verb, Some(group)));
        let body = json!({
            "text": chat_text(hit, &identity.hostname, link.as_deref()),
            "id": format!("{}-{}", identity.hostname, hit.time.0 / 1000),
            "time": humantime::format_rfc3339_micros(hit.time.into()).to_string(),
            "cluster_id": identity.cluster_id,
            "host": identity.hostname,
            "rule": hit.rule,
            "action": action,
            "move_to": group,
            "outcome": hit.outcome.name(),
            "reason": hit.reason,
            "key": key,
            "session": hit.key.session.id,
            "pid": hit.pid,
            "user": hit.owner.user,
            "database": hit.owner.database,
            "application": hit.owner.application,
            "client": hit.owner.client_address,
            // It has 64 bits, of which JavaScript's numbers would lose some.
            "query_id": hit.sql.query_id.to_string(),
            "query_text": &*hit.sql.text,
            "query_text_cut": hit.sql.is_cut,
            "figures": figures.collect::<serde_json::Map<_, _>>(),
            "url": link,
        });
        let is_of_action = hit.outcome == HitOutcome::Done && action != "notify";
        Self { time: hit.time.0, is_of_action, body: body.to_string() }
    }

    pub(super) fn age(&self) -> std::time::Duration {
        Timestamp::now().since(Timestamp(self.time))
    }
}
