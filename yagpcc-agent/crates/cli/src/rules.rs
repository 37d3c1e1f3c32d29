//! `yagpcc rules`: the rules with their hits, and `yagpcc rules test`.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::Result;
use clap::{Args, Subcommand};
use prost_types::Timestamp;
use yagpcc_present::{Cell, Mark, coverage, local_time, rules as words, text::one_line};
use yagpcc_proto::ext::v1::{self as ext, rules_client::RulesClient};

use crate::{
    client::{ClientArgs, rpc_error},
    output::{Format, print_json, print_line, print_rows},
};

/// Reads the rules of a configuration file into a request to test them.
pub type ReadRules = fn(&Path) -> Result<ext::TestRulesRequest>;

/// A test can read much of history.
const CALL_TIMEOUT: Duration = Duration::from_mins(2);

const NO_RULES: &str =
    "There are no rules. Put them under `rules:` in the agent's configuration file, and send it SIGHUP.";

const EXAMPLES: &str = "\
Examples:
  yagpcc rules                                       What have the rules done since yesterday?
  yagpcc rules --hits --since 7d --limit 1000 --format csv
  yagpcc rules test --since 7d                       What would they have done last week?
  yagpcc rules test --since 7d --file new.yaml       And what would these?";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct RulesArgs {
    #[command(subcommand)]
    command: Option<RulesCommand>,
    /// From this time: 2h, 7d, yesterday, 'today 08:30' or 2026-03-01 [default: a day ago]
    #[arg(long, global = true, value_name = "TIME", value_parser = local_time::parse)]
    since: Option<Timestamp>,
    /// Only the rule with this name; repeatable
    #[arg(long, global = true, value_name = "NAME")]
    rule: Vec<String>,
    /// Print only the hits; in CSV, print them in place of the rules
    #[arg(long, global = true)]
    hits: bool,
    /// How many hits to list [default: 20]
    #[arg(long, global = true, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    limit: Option<u32>,
    #[command(flatten)]
    client: ClientArgs,
}

#[derive(Subcommand)]
enum RulesCommand {
    /// Say what each rule would have done, by history; nothing is done or sent
    Test {
        /// Up to this time [default: now]
        #[arg(long, value_name = "TIME", value_parser = local_time::PeriodEnd::parse)]
        until: Option<local_time::PeriodEnd>,
        /// Try the rules in this configuration file, and not those in force
        #[arg(long, visible_alias = "config", value_name = "FILE")]
        file: Option<PathBuf>,
    },
}

fn note(text: &str) {
    eprintln!("yagpcc: {}", one_line(text));
}

/// A row of what is counted for a rule, between its name and action and the rest of its definition.
fn rule_row(rule: Option<&ext::Rule>, counted: impl IntoIterator<Item = Cell>) -> Vec<Cell> {
    let rule = rule.cloned().unwrap_or_default();
    let first = [Cell::text(&rule.name), Cell::text(words::action(&rule))];
    let last = [Cell::text(words::conditions(&rule)), Cell::elastic(&words::applies_to(&rule))];
    first.into_iter().chain(counted).chain(last).collect()
}

fn hit_row(hit: &ext::RuleHit, format: Format) -> Vec<Cell> {
    let mut row = vec![
        local_time::cell(hit.time),
        Cell::text(&hit.rule),
        Cell::text(&hit.action),
        Cell::text(&hit.outcome),
        Cell::text(words::subject(hit)),
        Cell::text(&hit.user),
        Cell::text(&hit.database),
        Cell::text(&hit.application_name),
        Cell::text(words::figures(hit)),
        Cell::elastic(words::text(hit)),
    ];
    row.extend((format == Format::Csv).then(|| Cell::text(&hit.reason)));
    row
}

impl RulesArgs {
    /// Prints the rules' table and then the hits, or as the options say only one of the two.
    fn print(
        &self,
        header: &[&str],
        rules: &[Vec<Cell>],
        hits: &[ext::RuleHit],
        has_more: bool,
    ) -> Result<()> {
        let format = self.client.format;
        if !self.hits {
            if rules.is_empty() && format == Format::Table {
                print_line(if self.rule.is_empty() {
                    NO_RULES
                } else {
                    "No rule of that name is in force."
                })?;
            } else {
                print_rows(format, header, rules)?;
            }
            if format == Format::Csv || hits.is_empty() {
                return Ok(());
            }
            print_line("")?;
        }
        self.print_hits(hits)?;
        if has_more {
            note("there are more hits; raise --limit, or narrow the period");
        }
        Ok(())
    }

    fn print_hits(&self, hits: &[ext::RuleHit]) -> Result<()> {
        let format = self.client.format;
        let mut header = vec![
            "at",
            "rule",
            "action",
            "outcome",
            "key",
            "user",
            "database",
            "application",
            "figures",
            "query",
        ];
        header.extend((format == Format::Csv).then_some("reason"));
        print_rows(format, &header, &hits.iter().map(|hit| hit_row(hit, format)).collect::<Vec<_>>())?;
        if format == Format::Csv {
            return Ok(());
        }
        let explained = hits.iter().filter(|hit| !hit.reason.is_empty());
        let reasons: std::collections::BTreeSet<_> =
            explained.map(|hit| (&hit.rule, &hit.outcome, &hit.reason)).collect();
        reasons.into_iter().try_for_each(|(rule, outcome, reason)| {
            print_line(&one_line(&format!("{rule}, {outcome}: {reason}")))
        })
    }

    async fn list(&self) -> Result<()> {
        let request = ext::ListRulesRequest {
            since: self.since,
            names: self.rule.clone(),
            limit: self.limit.unwrap_or(0),
        };
        let mut client = RulesClient::new(self.client.connect().await?);
        let reply = client.list_rules(request).await.map_err(rpc_error)?.into_inner();
        if self.client.format == Format::Json {
            return print_json("yagpcc.ext.v1.ListRulesResponse", &reply);
        }
        let row = |status: &ext::RuleStatus| {
            let hits =
                Cell::count(status.hits.values().sum::<u64>()).marked_if(reply.lacks_history, Mark::Partial);
            rule_row(
                status.rule.as_ref(),
                [hits, Cell::text(words::outcomes(&status.hits)), local_time::cell(status.last_hit_time)],
            )
        };
        let header = ["rule", "action", "hits", "outcomes", "last_hit", "when", "applies_to"];
        self.print(&header, &reply.rules.iter().map(row).collect::<Vec<_>>(), &reply.hits, reply.has_more)?;
        if self.client.format == Format::Table && !(self.hits || reply.rules.is_empty()) {
            let since = local_time::cell(reply.since).readable;
            print_line(&format!("\nHits count from {since}. {}", words::describe_webhook(&reply)))?;
        }
        if reply.lacks_history {
            note("history is off or did not answer, so the hits are only those since the agent started");
        }
        for problem in words::problems(&reply) {
            note(&problem);
        }
        Ok(())
    }

    async fn test(&self, request: ext::TestRulesRequest) -> Result<()> {
        let mut client = RulesClient::new(self.client.connect_with_timeout(CALL_TIMEOUT).await?);
        let reply = client.test_rules(request).await.map_err(rpc_error)?.into_inner();
        if self.client.format == Format::Json {
            return print_json("yagpcc.ext.v1.TestRulesResponse", &reply);
        }
        let row = |test: &ext::RuleTest| {
            let hits = Cell::count(test.hits.values().sum::<u64>()).marked_if(test.is_cut, Mark::Partial);
            rule_row(
                test.rule.as_ref(),
                [hits, Cell::text(words::outcomes(&test.hits)), Cell::count(test.possible)],
            )
        };
        let header = ["rule", "action", "would_hit", "outcomes", "possible", "when", "applies_to"];
        self.print(&header, &reply.rules.iter().map(row).collect::<Vec<_>>(), &reply.hits, reply.has_more)?;
        if reply.rules.iter().any(|test| test.is_cut) {
            note("a count with + is of only the costliest cases; narrow the period, or test one --rule");
        }
        for lack in reply.warnings.iter().chain(&coverage::notes(reply.coverage.as_ref())) {
            note(lack);
        }
        Ok(())
    }
}

pub async fn run(options: RulesArgs, read_rules: ReadRules) -> Result<()> {
    let Some(RulesCommand::Test { until, file }) = &options.command else { return options.list().await };
    let request = ext::TestRulesRequest {
        since: options.since,
        until: until.as_ref().map(|until| until.after(options.since)),
        names: options.rule.clone(),
        limit: options.limit.unwrap_or(0),
        ..file.as_deref().map(read_rules).transpose()?.unwrap_or_default()
    };
    options.test(request).await
}
