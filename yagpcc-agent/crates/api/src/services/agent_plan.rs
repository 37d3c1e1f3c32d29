//! `GetQueryPlan`: a statement's plan, or the reason that it has none.

use std::time::Duration;

use tonic::Status;
use yagpcc_model::{Level, Metric, QueryContext, QueryDetails, QueryKey, StatementStatus};
use yagpcc_proto::ext::v1 as ext;
use yagpcc_wire::{plan_json, query_plan};

use crate::{api::Api, requests::query_key};

/// A plan is read within this long after `--plan-after`, unless the budget is short.
const READING_DELAY: Duration = Duration::from_millis(500);

/// The innermost statement that is running inside this one, and has had its plan read.
fn running_step(api: &Api, key: QueryKey) -> Option<QueryKey> {
    let store = api.store.read();
    let inside = store.session(key.session)?.stack.iter().skip_while(|running| running.key != key).skip(1);
    let planned = inside.filter(|step| step.plan.as_ref().is_some_and(|plan| plan.reading.is_some()));
    planned.last().map(|step| step.key)
}

/// Says why a statement has no nodes. `plans_after` is the setting of `--plan-after`.
fn why_missing(query: &QueryDetails, context: &QueryContext, plans_after: Option<Duration>) -> String {
    let Some(execution) = query.execution() else {
        return "It was short, and only the sum of a minute's statements of its shape is kept.".into();
    };
    let own_text =
        execution.plan.as_ref().map(|plan| &plan.text[..plan.text.len() - plan.nested_text().len()]);
    let is_running = !query.status.is_final();
    let elapsed = Duration::from_nanos(query.total[Metric::Elapsed]);
    let reason = match (own_text, plans_after) {
        (Some(text), _) if text.starts_with("...") => "Its plan is too large to read.",
        (Some(text), _) if !text.is_empty() => {
            "Its plan is known only as text, which an extension has sent or an earlier version has stored."
        }
        (Some(_), _) => "It has no plan of its own. The statements that it runs have theirs.",
        (None, None) => "Plans are not read, because --plan-after is off.",
        (None, _) if query.quality.level <= Level::Extension => {
            "Plans are read only with eBPF, which this server does not have. `yagpcc doctor` says why."
        }
        (None, Some(after)) if elapsed < after + READING_DELAY => {
            let verb = if is_running { "has run" } else { "ran" };
            let seconds = elapsed.as_secs_f64();
            return format!(
                "It {verb} for {seconds:.2} s, and a plan is read soon after {after:?} (--plan-after)."
            );
        }
        (None, _) if is_running && context.lock.is_some() => {
            "It waits for a lock or in a queue, and has not begun to execute."
        }
        (None, _) if query.sql.is_utility_work() => {
            "It is a utility command, and no plan was found running in it."
        }
        (None, _) if query.status == StatementStatus::Submitted => "It is still being planned.",
        (None, _)
            if execution.started.is_some_and(|started| query.observed.since(started) < READING_DELAY) =>
        {
            "Nearly all of its time went before execution, in planning or in waiting for a lock."
        }
        (None, _) if is_running => {
            "No plan has been found running in it. It may be planning, waiting or committing, or the overhead budget \
             may not have allowed a reading yet."
        }
        (None, _) => {
            "No plan was found running in it. Its time may have gone in planning, waiting or committing, or the agent \
             was not reading plans then, or the overhead budget did not allow it."
        }
    };
    reason.into()
}

pub async fn plan(api: &Api, request: ext::GetQueryPlanRequest) -> Result<ext::QueryPlan, Status> {
    let (query, context) = api.find_query(query_key(request.query_key)?).await?;
    let mut reply = query_plan(&query, context.lock.as_ref(), request.with_explain_json);
    reply.step_key = running_step(api, query.key).map(yagpcc_wire::key);
    if reply.nodes.is_empty() {
        reply.why_missing = why_missing(&query, &context, api.plans_after);
        if request.with_explain_json {
            reply.explain_json = plan_json(&reply.other_plans_text);
        }
    }
    Ok(reply)
}
