//! How a connection is set up on each kind of server.

use yagpcc_target::product::{EpochSource, Product, SessionSettings};

use crate::connection::Purpose;

/// The settings of a connection to PostgreSQL. The search path keeps a user's objects from standing in for
/// the catalog's.
const POSTGRES_SETTINGS: &str = "set search_path = pg_catalog; set statement_timeout = '5s'; ";

/// The same for Greenplum, as login options. A full resource group must not hold up a poll or a cancel.
/// GPORCA cannot plan a query on the catalog, and would only try to.
const GREENPLUM_OPTIONS: &str =
    "-c search_path=pg_catalog -c statement_timeout=5s -c gp_resource_group_bypass=on -c optimizer=off";

const UTILITY_MODE_OPTION: &str = " -c gp_session_role=utility";

/// Ends the set-up on every server. Its last row has the postmaster's start in seconds, the limit of
/// statement texts, whether the role sees all sessions, and whether it is a superuser.
///
/// `SQL_ASCII` stops the server from converting other databases' texts as if they were in ours.
const COMMON_SET_UP: &str = "\
    set client_encoding = 'SQL_ASCII'; \
    select set_config(name, '0', false) from pg_settings where name = 'idle_session_timeout'; \
    select floor(extract(epoch from pg_postmaster_start_time()))::int8, \
        (select setting from pg_settings where name = 'track_activity_query_size'), \
        exists (select 1 from pg_roles where (rolname = 'pg_read_all_stats' and pg_has_role(oid, 'usage')) \
            or (rolname = current_user and rolsuper)), \
        current_setting('is_superuser')";

/// The timestamp shows only in the id of a transaction, which this one never takes to a segment.
const DISTRIBUTED_TIMESTAMP: &str = "\
    begin; select split_part(distributed_id, '-', 1) from gp_distributed_xacts \
    where gp_session_id = current_setting('gp_session_id')::int4; rollback";

/// The settings that log a poll, each with the value that stops it.
const QUIET: [(&str, &str); 4] = [
    ("log_statement", "none"),
    ("log_duration", "off"),
    ("log_min_duration_statement", "-1"),
    ("auto_explain.log_min_duration", "-1"),
];
/// The same for settings that Greenplum 6 lacks.
const QUIET_IN_LATER_VERSIONS: [(&str, &str); 2] =
    [("log_min_duration_sample", "-1"), ("log_transaction_sample_rate", "0")];

/// Lists every setting that can log a poll, with the value that stops it.
pub fn quiet_settings() -> impl Iterator<Item = (&'static str, &'static str)> {
    QUIET.into_iter().chain(QUIET_IN_LATER_VERSIONS)
}

/// Returns the `options` of a login: those that the user has `given`, and the agent's after them.
///
/// The server refuses the login if they turn logging off and the role may not do that.
pub fn login_options(product: &Product, given: Option<&str>, purpose: Purpose) -> Option<String> {
    if product.session_settings != SessionSettings::LoginOptions {
        return given.map(Into::into);
    }
    let mut options = format!("{} {GREENPLUM_OPTIONS}", given.unwrap_or_default());
    if purpose.coordinator_only {
        options.push_str(UTILITY_MODE_OPTION);
    }
    if !purpose.is_logged {
        options.extend(QUIET.map(|(name, value)| format!(" -c {name}={value}")));
    }
    Some(options)
}

/// Returns the statements that a new connection runs, the last of which describes the server.
pub fn set_up(product: &Product, purpose: Purpose) -> String {
    let may_set = match product.session_settings {
        SessionSettings::LoginOptions => return COMMON_SET_UP.into(),
        SessionSettings::SetBySuperuser => "current_setting('is_superuser')::bool",
        SessionSettings::SetIfGranted => "has_parameter_privilege(name, 'set')",
    };
    let quiet = if purpose.is_logged { String::new() } else { quiet_statement(may_set) };
    format!("{POSTGRES_SETTINGS}{quiet}{COMMON_SET_UP}")
}

/// Returns the statements that find the cluster's epoch, where that is not the postmaster's start.
pub const fn epoch_query(product: &Product, purpose: Purpose) -> Option<&'static str> {
    match product.epoch {
        // In utility mode there are no distributed transactions.
        EpochSource::DistributedTimestamp if !purpose.coordinator_only => Some(DISTRIBUTED_TIMESTAMP),
        _ => None,
    }
}

/// Makes the statement that turns off those logging settings for which the condition `may_set` holds.
fn quiet_statement(may_set: &str) -> String {
    let values: Vec<_> = quiet_settings().map(|(name, value)| format!("('{name}', '{value}')")).collect();
    format!(
        "select set_config(name, quiet, false) from pg_settings join (values {}) v (name, quiet) using (name) \
         where {may_set}; ",
        values.join(", ")
    )
}
