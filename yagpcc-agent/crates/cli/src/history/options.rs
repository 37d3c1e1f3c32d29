//! The options of `yagpcc history`, and the filter that they make.

use std::time::Duration;

use clap::{Args, Subcommand, ValueEnum};
use prost_types::Timestamp;
use yagpcc_model::duration;
use yagpcc_present::local_time;
use yagpcc_proto::{QueryStatus, ext::v1 as ext};

use crate::{client::ClientArgs, query_id::parse_query_id};

const EXAMPLES: &str = "\
Examples:
  yagpcc history --since 'yesterday 20:00' --until 'today 07:00' --sort read   What read the most last night?
  yagpcc history top --since 2h --by user --sort cpu
  yagpcc history compare --since 7d                                            What is slower than the week before?
  yagpcc history series QUERY_ID --since 14d --step 1d                         Since when?
  yagpcc history plans QUERY_ID --since 14d                                    Did its plan change?
  yagpcc history --status error --text orders --format csv";

#[derive(Clone, Copy, ValueEnum)]
enum StatusFilter {
    Done,
    Error,
    #[value(alias = "cancelled")]
    Canceled,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum GroupBy {
    Shape,
    User,
    Database,
}

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct HistoryArgs {
    #[command(subcommand)]
    pub(super) command: Option<HistoryCommand>,
    /// From this time: 2h, yesterday, 'today 08:30', 2026-03-01 or '2026-03-01 22:00' [default: a day before --until]
    #[arg(long, global = true, value_name = "TIME", value_parser = local_time::parse)]
    since: Option<Timestamp>,
    /// Up to this time [default: now]
    #[arg(long, global = true, value_name = "TIME", value_parser = local_time::parse)]
    until: Option<Timestamp>,
    /// Repeatable, as the next three are
    #[arg(long, global = true, value_name = "NAME")]
    user: Vec<String>,
    #[arg(long, global = true, value_name = "NAME")]
    database: Vec<String>,
    #[arg(long, global = true, value_delimiter = ',', ignore_case = true)]
    status: Vec<StatusFilter>,
    /// A shape, as `history top` prints it
    #[arg(long, global = true, value_delimiter = ',', allow_negative_numbers = true, value_name = "ID", value_parser = parse_query_id)]
    query_id: Vec<u64>,
    /// Only statements whose text has this in it
    #[arg(long, global = true, allow_hyphen_values = true)]
    text: Option<String>,
    /// Also statements inside functions, whose cost their parents already include
    #[arg(long, global = true)]
    nested: bool,
    /// The highest of this first: time, cpu, read, written, spill, rows or any metric's name; for `top` also calls or failures
    #[arg(long, global = true, value_name = "METRIC")]
    pub(super) sort: Option<String>,
    /// How many rows
    #[arg(long, global = true, default_value_t = 20, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pub(super) limit: u32,
    #[command(flatten)]
    pub(super) client: ClientArgs,
}

#[derive(Subcommand)]
pub enum HistoryCommand {
    /// Totals by query shape, user or database
    Top {
        #[arg(long, default_value = "shape", ignore_case = true)]
        by: GroupBy,
    },
    /// Calls, costs and latency percentiles over time
    Series {
        /// Of this shape [default: of all]
        #[arg(value_name = "QUERY_ID", allow_negative_numbers = true, value_parser = parse_query_id)]
        shape: Option<u64>,
        /// A minute at least [default: a round one that gives up to 100 rows]
        #[arg(long, value_name = "TIME", value_parser = duration::parse)]
        step: Option<Duration>,
    },
    /// What costs more per call than in another period
    Compare {
        #[arg(long, default_value = "shape", ignore_case = true)]
        by: GroupBy,
        /// The other period's start [default: so that it is as long as this one]
        #[arg(long, value_name = "TIME", value_parser = local_time::parse)]
        before_since: Option<Timestamp>,
        /// Its end [default: --since]
        #[arg(long, value_name = "TIME", value_parser = local_time::parse)]
        before_until: Option<Timestamp>,
    },
    /// When plans changed: those of the shapes that had several, or all of one shape's
    Plans {
        #[arg(value_name = "QUERY_ID", allow_negative_numbers = true, value_parser = parse_query_id)]
        shape: Option<u64>,
    },
    /// What sessions were doing
    Sessions,
    /// Where history is kept, its size, and whether it is being written
    Status,
}

impl From<GroupBy> for ext::Grouping {
    fn from(by: GroupBy) -> Self {
        match by {
            GroupBy::Shape => Self::Shape,
            GroupBy::User => Self::User,
            GroupBy::Database => Self::Database,
        }
    }
}

impl From<StatusFilter> for QueryStatus {
    fn from(status: StatusFilter) -> Self {
        match status {
            StatusFilter::Done => Self::Done,
            StatusFilter::Error => Self::Error,
            StatusFilter::Canceled => Self::Canceled,
        }
    }
}

impl HistoryArgs {
    pub(super) fn filter(&self) -> ext::HistoryFilter {
        let end = self.until.unwrap_or_else(|| std::time::SystemTime::now().into());
        let statuses = self.status.iter().map(|&status| QueryStatus::from(status).into());
        ext::HistoryFilter {
            since: Some(self.since.unwrap_or(Timestamp { seconds: end.seconds - 86_400, ..end })),
            until: self.until,
            users: self.user.clone(),
            databases: self.database.clone(),
            statuses: statuses.collect(),
            query_ids: self.query_id.clone(),
            text: self.text.clone().unwrap_or_default(),
            nested: self.nested,
        }
    }

    /// The first second that the answer depends on.
    pub(super) fn earliest_second(&self) -> i64 {
        let filter = self.filter();
        let since = filter.since.unwrap_or_default().seconds;
        let Some(HistoryCommand::Compare { before_since, before_until, .. }) = self.command else {
            return since;
        };
        let until = filter.until.unwrap_or_else(|| std::time::SystemTime::now().into()).seconds;
        let before_until = before_until.map_or(since, |time| time.seconds);
        before_since.map_or(before_until - (until - since), |time| time.seconds).min(since)
    }
}
