//! The `yagpcc.ext.v1.Rules` service.
//!
//! Memory has all the hits from some time on, and history is asked only for those before that. So a hit is listed at once,
//! and is never counted twice.

use std::{collections::HashMap, sync::Arc};

use tokio::time::timeout;
use tonic::{Request, Response, Status};
use yagpcc_history::{Effort, HitCount, Reader};
use yagpcc_model::{HitOutcome, QueryKey, RuleHit, Timestamp};
use yagpcc_present::rules::POSSIBLE;
use yagpcc_proto::ext::v1::{self as ext, rules_server::Rules};
use yagpcc_rules::{HitCounts, Replay, ReplayedHit, Rule, WebhookCounts, replay, warnings};
use yagpcc_wire::{fit_in_reply, rule_hit, time};

use super::{
    history::scan,
    history_related::HISTORY_TIMEOUT,
    history_requests::{invalid, limit, timestamp},
};
use crate::{api::Api, requests::Reply};

const DAY_NANOS: i64 = 86_400_000_000_000;
const MAX_HITS_ON_STATEMENT: usize = 100;

fn day_before(time: Timestamp) -> Timestamp {
    Timestamp((time.0 - DAY_NANOS).max(0))
}

fn check_names(names: &[String]) -> Result<(), Status> {
    if names.len() > Rule::MAX_RULES {
        return invalid(format!("there are {} rules at most", Rule::MAX_RULES));
    }
    names.iter().try_for_each(|name| {
        Rule::check_name(name).or_else(|why| invalid(format!("{name:.80?} is no rule's name: {why}")))
    })
}

fn is_chosen(names: &[String], name: &String) -> bool {
    names.is_empty() || names.contains(name)
}

/// The hits that memory has, and the time before which history must be asked.
fn recent_hits(api: &Api) -> (Vec<RuleHit>, Timestamp) {
    let now = Timestamp::now();
    let recent = api.rules.recent_hits();
    let oldest = recent.first().map_or(now, |oldest| oldest.time);
    (recent, oldest)
}

/// The hits on one statement, in order. If history does not answer, they are those in memory.
pub async fn hits_on(api: &Api, key: QueryKey) -> Vec<ext::RuleHit> {
    let (recent, stored_until) = recent_hits(api);
    let read =
        api.history.read(Effort::LookUp, move |reader| reader.rule_hits_on(key, MAX_HITS_ON_STATEMENT));
    let stored = timeout(HISTORY_TIMEOUT, read).await.ok().and_then(Result::ok).unwrap_or_default();
    let stored = stored.iter().filter(|hit| hit.time < stored_until);
    stored
        .chain(recent.iter().filter(|hit| hit.key == key))
        .take(MAX_HITS_ON_STATEMENT)
        .map(rule_hit)
        .collect()
}

fn rule_status(rule: &Rule, counts: &[HitCount]) -> ext::RuleStatus {
    let own = || counts.iter().filter(|count| count.rule == rule.name);
    let mut hits = HashMap::new();
    for count in own() {
        *hits.entry(count.outcome.name().to_owned()).or_default() += count.count;
    }
    ext::RuleStatus {
        rule: Some(rule.into()),
        hits,
        last_hit_time: own().map(|count| count.last).max().map(time),
    }
}

fn webhook_status(
    WebhookCounts { sent, failed, dropped, waiting, error }: WebhookCounts,
) -> ext::WebhookStatus {
    ext::WebhookStatus { sent, failed, dropped, waiting, error }
}

async fn list(api: &Api, request: ext::ListRulesRequest) -> Result<ext::ListRulesResponse, Status> {
    check_names(&request.names)?;
    let limit = limit(request.limit)?;
    let since = timestamp(request.since).unwrap_or_else(|| day_before(Timestamp::now()));
    let (mut recent, stored_until) = recent_hits(api);
    recent.retain(|hit| hit.time >= since && is_chosen(&request.names, &hit.rule));

    let names = request.names.clone();
    let period = since..stored_until;
    // The extra row tells whether there are more.
    let ask = move |reader: &mut Reader| {
        Ok((reader.rule_hits(&period, &names, limit + 1)?, reader.rule_hit_counts(&period)?))
    };
    let stored =
        timeout(HISTORY_TIMEOUT, api.history.read(Effort::LookUp, ask)).await.ok().and_then(Result::ok);
    let lacks_history = stored.is_none();
    let (stored_hits, mut counts) = stored.unwrap_or_default();
    counts.extend(recent.iter().map(|hit| HitCount {
        rule: hit.rule.clone(),
        outcome: hit.outcome,
        count: 1,
        last: hit.time,
    }));

    let status = api.rules.status();
    let chosen = status.rules.iter().filter(|(rule, _)| is_chosen(&request.names, &rule.name));
    let hits = fit_in_reply(recent.iter().rev().chain(&stored_hits).take(limit).map(rule_hit)).messages;
    Ok(ext::ListRulesResponse {
        warnings: warnings(chosen.clone().map(|(rule, _)| &**rule), &api.store.read()),
        rules: chosen.map(|(rule, _)| rule_status(rule, &counts)).collect(),
        has_more: hits.len() < recent.len() + stored_hits.len(),
        hits,
        since: Some(time(since)),
        loaded_time: Some(time(status.loaded_at)),
        reload_errors: status.reload_errors,
        max_actions_per_minute: status.max_actions_per_minute,
        is_limited: status.is_limited,
        webhook: status.webhook.map(webhook_status),
        lacks_history,
    })
}

fn by_outcome(counts: HitCounts) -> HashMap<String, u64> {
    let counted = HitOutcome::ALL.into_iter().zip(counts).filter(|(_, count)| *count > 0);
    counted.map(|(outcome, count)| (outcome.name().into(), count)).collect()
}

/// Chooses the hits to list. The rules take turns, so that one with many hits does not hide another's few.
fn listed_hits(replayed: &Replay, limit: usize) -> Vec<ext::RuleHit> {
    let mut seen_of_rule = vec![0_usize; replayed.rules.len()];
    let mut ranked = Vec::new();
    for (index, found) in replayed.hits.iter().enumerate() {
        ranked.push((seen_of_rule[found.rule], index));
        seen_of_rule[found.rule] += 1;
    }
    ranked.sort_unstable();
    ranked.truncate(limit);
    ranked.sort_unstable_by_key(|&(_, index)| index);
    let describe = |found: &ReplayedHit| {
        let hit = rule_hit(&found.hit);
        if found.is_certain { hit } else { ext::RuleHit { outcome: POSSIBLE.into(), ..hit } }
    };
    fit_in_reply(ranked.into_iter().map(|(_, index)| describe(&replayed.hits[index]))).messages
}

async fn test(api: &Api, request: ext::TestRulesRequest) -> Result<ext::TestRulesResponse, Status> {
    check_names(&request.names)?;
    let limit = limit(request.limit)?;
    let until = timestamp(request.until).unwrap_or_else(Timestamp::now);
    let period = timestamp(request.since).unwrap_or_else(|| day_before(until))..until;
    if period.is_empty() {
        return invalid("a period's since must be before its until");
    }
    let in_force = api.rules.status();
    let mut rules: Vec<Rule> = match request.rules.len() {
        0 => in_force.rules.into_iter().map(|(rule, _)| Arc::unwrap_or_clone(rule)).collect(),
        1..=Rule::MAX_RULES => {
            request.rules.into_iter().map(Rule::try_from).collect::<Result<_, _>>().or_else(invalid)?
        }
        _ => return invalid(format!("there are {} rules at most", Rule::MAX_RULES)),
    };
    if let Some(unknown) = request.names.iter().find(|name| rules.iter().all(|rule| rule.name != **name)) {
        return Err(Status::not_found(format!("there is no rule named {unknown}")));
    }
    rules.retain(|rule| is_chosen(&request.names, &rule.name));
    let max_actions = Some(request.max_actions_per_minute)
        .filter(|&max| max != 0)
        .unwrap_or(in_force.max_actions_per_minute);

    api.rules.adapt(&mut rules);
    let warnings = warnings(&rules, &api.store.read());
    let mut tests: Vec<_> = rules
        .iter()
        .map(|rule| ext::RuleTest { rule: Some(rule.into()), ..ext::RuleTest::default() })
        .collect();
    let (replayed, coverage) =
        scan(api, period.clone(), move |reader| replay(reader, rules, max_actions, &period)).await?;
    for (test, found) in tests.iter_mut().zip(&replayed.rules) {
        test.hits = by_outcome(found.hits);
        test.possible = found.possible;
        test.is_cut = found.is_cut;
    }
    let hits = listed_hits(&replayed, limit);
    Ok(ext::TestRulesResponse {
        rules: tests,
        has_more: hits.len() < replayed.hits.len(),
        hits,
        coverage,
        warnings,
    })
}

#[tonic::async_trait]
impl Rules for Api {
    async fn list_rules(&self, request: Request<ext::ListRulesRequest>) -> Reply<ext::ListRulesResponse> {
        self.master()?;
        list(self, request.into_inner()).await.map(Response::new)
    }

    async fn test_rules(&self, request: Request<ext::TestRulesRequest>) -> Reply<ext::TestRulesResponse> {
        self.master()?;
        test(self, request.into_inner()).await.map(Response::new)
    }
}
