//! The rules and their hits.

use maud::{Markup, html};
use tonic::Status;
use yagpcc_model::HitOutcome;
use yagpcc_present::{local_time, rules as words};
use yagpcc_proto::ext::v1::{ListRulesRequest, RuleHit, RuleStatus, rules_server::Rules};

use crate::{
    layout::Page,
    page_request::PageRequest,
    widgets::{badge, sql_link, table},
};

const MAX_HITS: u32 = 200;
const PERIODS: [&str; 4] = ["1h", "1d", "7d", "30d"];
const USUAL_PERIOD: &str = "1d";

fn rule_row(request: &PageRequest, status: &RuleStatus) -> Markup {
    let rule = status.rule.clone().unwrap_or_default();
    html! {
        tr {
            td { a href=(request.parameters.link_with("rule", &rule.name)) title="Only this rule's hits" { (rule.name) } }
            td { (words::action(&rule)) }
            td { (words::conditions(&rule)) }
            td.sql { (words::applies_to(&rule)) }
            td.n { (status.hits.values().sum::<u64>()) }
            td { (words::outcomes(&status.hits)) }
            td { (local_time::cell(status.last_hit_time).readable) }
        }
    }
}

fn hit_row(hit: &RuleHit) -> Markup {
    html! {
        tr {
            td { (local_time::cell(hit.time).readable) }
            td { (hit.rule) }
            td { (hit.action) }
            td title=(words::deed(hit)) { (badge(&hit.outcome)) }
            td.name { (hit.user) } td.name { (hit.database) } td.name { (hit.application_name) }
            td title=(words::figures_with_thresholds(hit)) { (words::figures(hit)) }
            td.sql {
                (sql_link(hit.statement.as_ref().and_then(|statement| statement.query_key), words::text(hit)))
                @if !hit.reason.is_empty() { br; span.quiet { (hit.reason) } }
            }
        }
    }
}

pub async fn rules(request: &PageRequest<'_>) -> Result<Page, Status> {
    let parameters = &request.parameters;
    let period = parameters.optional("since").unwrap_or(USUAL_PERIOD);
    let message = ListRulesRequest {
        since: Some(local_time::parse(period).map_err(Status::invalid_argument)?),
        names: parameters.optional("rule").map(String::from).into_iter().collect(),
        limit: MAX_HITS,
    };
    let reply = request.api.list_rules(request.rpc(message)).await?.into_inner();
    let no_rules = if parameters.has("rule") {
        "No rule of that name is in force."
    } else {
        "There are no rules. Put them under rules: in the agent's configuration file, and send it SIGHUP."
    };
    let rule_headings = ["Rule", "Action", "When", "Applies to", "#Hits", "Outcomes", "Last hit"];
    let hit_headings =
        ["At", "Rule", "Action", "Outcome", "User", "Database", "Application", "Figures", "Statement"];
    let body = html! {
        div.heading {
            h1 { "Rules" }
            @if parameters.has("rule") { a href=(parameters.link_with("rule", "")) { "All rules" } }
            nav.choices aria-label="Period" {
                @for choice in PERIODS { a href=(parameters.link_with("since", choice)) aria-current=[(choice == period).then_some("true")] { (choice) } }
            }
        }
        div #problems {
            @for problem in words::problems(&reply) { p.alert { (problem) } }
            @if reply.lacks_history { p.quiet { "History is off or did not answer, so the hits are only those since the agent started." } }
        }
        div #rules { (table("", &rule_headings, reply.rules.iter().map(|status| rule_row(request, status)), no_rules)) }
        div #hits {
            (table("Hits", &hit_headings, reply.hits.iter().map(hit_row), "No rule has had a hit in this period."))
            @if reply.has_more { p.quiet { "Only the newest " (reply.hits.len()) " are shown." } }
        }
        p.quiet #webhook { (words::describe_webhook(&reply)) }
    };
    Ok(Page { title: "Rules".into(), tab: "/rules", refresh_seconds: 5, body })
}

/// The part of a statement's page that says what rules have done to it.
pub fn hits_on_statement(hits: &[RuleHit]) -> Markup {
    html! {
        @for hit in hits {
            @let query = form_urlencoded::Serializer::new(String::new()).append_pair("rule", &hit.rule).finish();
            p.alert[hit.outcome != HitOutcome::DryRun.name()] { (words::describe_hit(hit)) " " a href={ "/rules?" (query) } { "This rule" } }
        }
    }
}
