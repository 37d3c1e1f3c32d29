//! The commands that are clients of the API: all but `serve` and `doctor`.
//!
//! Each command has a module with its options and a function that runs it. `client` reaches the agent, and
//! `output` prints. Doc comments on clap's items are the text of `--help`.

mod actions;
mod client;
mod cluster;
mod console;
pub mod exit;
mod history;
mod hosts;
mod listed;
pub mod manual;
mod output;
mod plan;
mod profile;
mod query;
mod query_id;
mod related;
mod rules;
mod sessions;
mod table;
mod top;

use clap::Subcommand;
pub use rules::ReadRules;

/// The client commands, in the order in which `--help` lists them.
#[derive(Subcommand)]
pub enum Command {
    /// List sessions, each with its running or last statement
    Sessions(sessions::SessionsArgs),
    /// List running statements, or the costliest recent ones
    Queries(sessions::QueriesArgs),
    /// Show one statement's text, status and figures
    Query(query::QueryArgs),
    /// Show a statement's plan: how far each node is, what it costs, and what to fix
    Plan(plan::PlanArgs),
    /// Show each host's CPU, load, memory and disks, and the statements that use them
    Hosts(hosts::HostsArgs),
    /// Sample a running statement's stacks on every host, and write a flame graph
    Profile(profile::ProfileArgs),
    /// Watch running statements live, with their rates, their segments and who blocks whom
    Top(top::TopArgs),
    /// Print a link that signs a browser in to the web console
    Console(console::ConsoleArgs),
    /// Cancel a running statement, and leave its session open
    Cancel(actions::CancelArgs),
    /// End a session or all that match, and roll back their transactions
    Terminate(actions::TerminateArgs),
    /// Move a running statement to another resource group, on Greenplum
    Move(actions::MoveArgs),
    /// List the rules and their hits, or try rules on history
    Rules(rules::RulesArgs),
    /// Search, rank and compare the statements that have been stored
    History(Box<history::HistoryArgs>),
    /// Show the agents of a cluster, set one up, change its settings or stop an agent
    Cluster(cluster::ClusterArgs),
}

impl Command {
    /// `read_rules` reads a configuration file, which only the program knows how to do.
    pub async fn run(self, read_rules: ReadRules) -> anyhow::Result<()> {
        match self {
            Self::Sessions(options) => sessions::sessions(options).await,
            Self::Queries(options) => sessions::queries(options).await,
            Self::Query(options) => query::run(options).await,
            Self::Plan(options) => plan::run(options).await,
            Self::Hosts(options) => hosts::run(options).await,
            Self::Profile(options) => profile::run(options).await,
            Self::Top(options) => top::run(options).await,
            Self::Console(options) => console::run(options).await,
            Self::Cancel(options) => actions::cancel(options).await,
            Self::Terminate(options) => actions::terminate(options).await,
            Self::Move(options) => actions::move_query(options).await,
            Self::Rules(options) => rules::run(options, read_rules).await,
            Self::History(options) => history::run(*options).await,
            Self::Cluster(options) => cluster::run(options).await,
        }
    }
}
