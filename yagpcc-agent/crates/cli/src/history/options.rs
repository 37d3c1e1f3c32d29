//! The options of `yagpcc history`, and the filter that they make.

use std::time::Duration;

use clap::{Args, Subcommand, ValueEnum};
use prost_types::Timestamp;
use yagpcc_model::{QueryKey, duration};
use yagpcc_present::local_time;
use yagpcc_proto::{QueryStatus, ext::v1 as ext};

use crate::{client::ClientArgs, query_id::parse_query_id};

const EXAMPLES: &str = "\
Examples:
  yagpcc history --since 'yesterday 20:00' --until 'today 07:00' --sort read   What read the most last night?
  yagpcc history load --since 02:50 --until 03:10 --step 10s                   What were sessions waiting for?
  yagpcc history at 03:00:05                                                   What was running, and who blocked it?
  yagpcc history top --since 2h --by application,tag:route --sort cpu
  yagpcc history compare --since 7d                                            What is slower than the week before?
  yagpcc history series QUERY_ID --since 14d --step 1d                         Since when?
  yagpcc history plans QUERY_ID --since 14d                                    Did its plan change?
  yagpcc history tables --since 7d                                             Which table is read most, and by whom?
  yagpcc history locks --since 'today 03:00' --until 'today 03:05'             Who blocked whom?
  yagpcc history --session 4242                                                What did that job do?
  yagpcc history --status error --text orders --format csv";

#[derive(Clone, Copy, ValueEnum)]
enum StatusFilter {
    Done,
    Error,
    #[value(alias = "cancelled")]
    Canceled,
}

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct HistoryArgs {
    #[command(subcommand)]
    pub(super) command: Option<HistoryCommand>,
    /// From this time: 2h, 03:00, yesterday, 'today 08:30', 2026-03-01 or '2026-03-01 22:00' [default: a day before --until]
    #[arg(long, global = true, value_name = "TIME", value_parser = local_time::parse)]
    pub(super) since: Option<Timestamp>,
    /// Up to this time; 03:10 is the first such time after --since [default: now]
    #[arg(long, global = true, value_name = "TIME", value_parser = local_time::PeriodEnd::parse)]
    until: Option<local_time::PeriodEnd>,
    /// Repeatable, as all of the filters below but --text are
    #[arg(long, global = true, value_name = "NAME")]
    user: Vec<String>,
    #[arg(long, global = true, value_name = "NAME")]
    database: Vec<String>,
    #[arg(long, global = true, value_name = "NAME")]
    application: Vec<String>,
    /// A client's address, or '' for a Unix socket
    #[arg(long = "client", global = true, value_name = "ADDRESS")]
    client_address: Vec<String>,
    /// The role in effect
    #[arg(long, global = true, value_name = "NAME")]
    role: Vec<String>,
    /// A resource group or queue
    #[arg(long, global = true, visible_alias = "queue", value_name = "NAME")]
    group: Vec<String>,
    /// A tag in the statement's comments
    #[arg(long, global = true, value_name = "KEY=VALUE")]
    tag: Vec<String>,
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
    /// One session's statements in order, with its total; with `locks` or `transactions`, only its own
    #[arg(long, global = true, value_name = "[TMID-]ID", value_parser = super::session::parse_session)]
    pub(super) session: Option<yagpcc_proto::SessionKey>,
    /// The highest of this first: time, cpu, read, written, spill, rows or any metric's name; for `top` also calls or failures
    #[arg(long, global = true, value_name = "METRIC")]
    pub(super) sort: Option<String>,
    /// How many rows, or for `load` how many groups [default: 20; for `load` 10; for `at` 1000]
    #[arg(long, global = true, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pub(super) limit: Option<u32>,
    #[command(flatten)]
    pub(super) client: ClientArgs,
}

/// The filters that only the samples of the load have.
#[derive(Args)]
pub struct SampleFilter {
    /// Only what ran on this host
    #[arg(long, value_name = "NAME")]
    host: Vec<String>,
    /// Only this wait, or the waits of this type: CPU, 'CPU wait', Lock, IO:DataFileRead
    #[arg(long, value_name = "NAME")]
    wait: Vec<String>,
}

impl SampleFilter {
    pub(super) fn add_to(&self, filter: ext::HistoryFilter) -> ext::HistoryFilter {
        ext::HistoryFilter { hosts: self.host.clone(), waits: self.wait.clone(), ..filter }
    }

    /// For an empty answer, says which of a host's names counts.
    pub(super) fn hint_at_hosts(&self) {
        if !self.host.is_empty() {
            eprintln!("yagpcc: --host takes the name of a host's agent, as `yagpcc hosts` prints it");
        }
    }
}

#[derive(Subcommand)]
pub enum HistoryCommand {
    /// Average active sessions over time, by what they waited for or by whom they were for
    Load {
        /// One or two of wait, wait-type, shape, user, database, application, client, role, group, host and tag:KEY
        #[arg(long, default_value = "wait", value_delimiter = ',', value_name = "WHAT")]
        by: Vec<String>,
        /// A second at least [default: a round one that gives up to 100 rows]
        #[arg(long, value_name = "TIME", value_parser = duration::parse)]
        step: Option<Duration>,
        #[command(flatten)]
        samples: SampleFilter,
    },
    /// What was running at one moment, what it waited for, and who blocked it
    At {
        /// Written as for --since
        #[arg(value_name = "TIME", value_parser = local_time::parse)]
        time: Timestamp,
        #[command(flatten)]
        samples: SampleFilter,
    },
    /// Who used the CPUs and the disks while a statement waited for them: an estimate
    Slowed {
        /// TMID-SSID-CCNT
        key: QueryKey,
    },
    /// Totals by query shape, or by whom they were for
    Top {
        /// One or two of shape, user, database, application, client, role, group and tag:KEY
        #[arg(long, default_value = "shape", value_delimiter = ',', value_name = "WHAT")]
        by: Vec<String>,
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
        /// As for `top`
        #[arg(long, default_value = "shape", value_delimiter = ',', value_name = "WHAT")]
        by: Vec<String>,
        /// The other period's start [default: so that it is as long as this one]
        #[arg(long, value_name = "TIME", value_parser = local_time::parse)]
        before_since: Option<Timestamp>,
        /// Its end [default: --since]
        #[arg(long, value_name = "TIME", value_parser = local_time::PeriodEnd::parse)]
        before_until: Option<local_time::PeriodEnd>,
    },
    /// When plans changed: those of the shapes that had several, or all of one shape's
    Plans {
        #[arg(value_name = "QUERY_ID", allow_negative_numbers = true, value_parser = parse_query_id)]
        shape: Option<u64>,
    },
    /// Which tables and indexes were read most, and by whom; --sort takes read, rows and calls
    Tables(super::table_reads::TablesArgs),
    /// Who blocked whom: the root blockers by the waiting that they caused, or the waits
    Locks(super::locks::LocksArgs),
    /// Transactions of 100 ms or more, with their cost and idle time; --sort also takes length and idle
    Transactions,
    /// What sessions were doing
    Sessions,
    /// Where history is kept, its size, and whether it is being written
    Status,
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
        let until = self.until.as_ref().map(|until| until.after(self.since));
        let end = until.unwrap_or_else(|| std::time::SystemTime::now().into());
        let statuses = self.status.iter().map(|&status| QueryStatus::from(status).into());
        ext::HistoryFilter {
            since: Some(self.since.unwrap_or(Timestamp { seconds: end.seconds - 86_400, ..end })),
            until,
            users: self.user.clone(),
            databases: self.database.clone(),
            statuses: statuses.collect(),
            query_ids: self.query_id.clone(),
            text: self.text.clone().unwrap_or_default(),
            nested: self.nested,
            applications: self.application.clone(),
            clients: self.client_address.clone(),
            roles: self.role.clone(),
            groups: self.group.clone(),
            tags: self.tag.clone(),
            ..ext::HistoryFilter::default()
        }
    }

    pub(super) fn has_period(&self) -> bool {
        self.since.is_some() || self.until.is_some()
    }
}
