//! Adds the plans in JSON to a reply about one statement. A listing has none, since they would double its size.

use yagpcc_model::JsonPlans;
use yagpcc_proto::{DataQuality, QueryInfo};

use crate::{limits::MAX_REPLY_BYTES, plan_json::plan_json};

/// Leaves room for the two fields' tags and lengths, their marks, and the message around them.
const SLACK_BYTES: usize = 256;

/// Fills `plan_json` and `analyze_json` with what an extension has `sent`, or else from the texts in `info`.
///
/// The reply has `reply_bytes` so far. JSON that would take it past the limit is marked missing.
pub fn add_json_plans(
    info: &mut QueryInfo,
    quality: &mut DataQuality,
    sent: Option<&JsonPlans>,
    reply_bytes: usize,
) {
    let mut room = MAX_REPLY_BYTES.saturating_sub(reply_bytes + SLACK_BYTES);
    let mut fitted = |name: &str, sent: Option<&String>, text: &str| {
        let json = sent.filter(|json| !json.is_empty()).cloned().unwrap_or_else(|| plan_json(text));
        if json.len() > room {
            quality.missing.push(name.into());
            return String::new();
        }
        room -= json.len();
        json
    };
    info.plan_json = fitted("plan_json", sent.map(|sent| &sent.plan), &info.plan_text);
    info.analyze_json = fitted("analyze_json", sent.map(|sent| &sent.analysis), &info.analyze_text);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn json_that_does_not_fit_is_marked() {
        let mut info = QueryInfo { analyze_text: "Result".into(), ..QueryInfo::default() };
        let mut quality = DataQuality::default();
        let sent = JsonPlans { plan: " ".repeat(2000), analysis: String::new() };
        add_json_plans(&mut info, &mut quality, Some(&sent), MAX_REPLY_BYTES - 2000);
        assert_eq!((&*info.plan_json, quality.missing), ("", vec!["plan_json".to_owned()]));
        assert!(info.analyze_json.contains("\"Result\""));
    }
}
