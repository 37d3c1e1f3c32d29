//! Keeps the agent's polls out of the server's log, and says what they cost where it cannot.

use yagpcc_target::Postmaster;

use crate::{Connection, activity};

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

/// The settings that still log every poll on this connection.
const STILL_LOGGING: &str = "\
    select name from pg_settings \
    where (name, setting) in (('log_statement', 'all'), ('log_duration', 'on'), ('log_min_duration_statement', '0'), \
        ('log_min_duration_sample', '0'), ('auto_explain.log_min_duration', '0')) \
    or (name = 'log_transaction_sample_rate' and setting <> '0') order by 1";

/// What a line has beside the statement: its time, its process and its labels.
const LINE_OVERHEAD_BYTES: u64 = 100;
const CSV_LINE_OVERHEAD_BYTES: u64 = 300;
const SECONDS_IN_A_DAY: f64 = 86_400.0;

/// Options for a login on Greenplum, where `SET` would start a process on every segment. A role that
/// may not set them is refused.
pub fn quiet_options() -> String {
    QUIET.map(|(name, value)| format!(" -c {name}={value}")).concat()
}

/// A statement for PostgreSQL, whose poolers refuse options. It changes only what the role may change.
pub fn quiet_statement(postmaster: &Postmaster) -> String {
    let values: Vec<_> = QUIET
        .iter()
        .chain(&QUIET_IN_LATER_VERSIONS)
        .map(|(name, value)| format!("('{name}', '{value}')"))
        .collect();
    let can_grant_settings = postmaster.major.parse::<u32>().is_ok_and(|major| major >= 15);
    let is_allowed = if can_grant_settings {
        "has_parameter_privilege(name, 'set')"
    } else {
        "current_setting('is_superuser')::bool"
    };
    format!(
        "select set_config(name, quiet, false) from pg_settings join (values {}) v (name, quiet) using (name) \
         where {is_allowed}; ",
        values.join(", ")
    )
}

/// What a server logs of the polls of a role that may not turn logging off.
#[derive(Clone, Debug)]
pub struct LoggedPolls {
    /// The settings that cause it, each with the value that stops it.
    pub settings: Vec<(&'static str, &'static str)>,
    pub bytes_a_day: u64,
}

impl LoggedPolls {
    /// `None` if no poll on this connection is logged.
    pub async fn on(
        connection: &Connection,
        postmaster: &Postmaster,
        probed: bool,
    ) -> Result<Option<Self>, tokio_postgres::Error> {
        let rows = connection.client.query_typed(STILL_LOGGING, &[]).await?;
        let names = rows.iter().map(|row| row.try_get(0)).collect::<Result<Vec<&str>, _>>()?;
        let every_setting = QUIET.into_iter().chain(QUIET_IN_LATER_VERSIONS);
        let settings: Vec<_> = every_setting.filter(|(name, _)| names.contains(name)).collect();
        if settings.is_empty() {
            return Ok(None);
        }
        let logs_text = names != ["log_duration"];
        let text_bytes =
            if logs_text { activity::statement(connection, probed).await?.len() as u64 } else { 0 };
        // Greenplum's CSV has the text twice: in the message, and in a column of its own.
        let bytes_a_poll = match postmaster.segment {
            Some(_) => 2 * text_bytes + CSV_LINE_OVERHEAD_BYTES,
            None => text_bytes + LINE_OVERHEAD_BYTES,
        };
        let polls_a_day = SECONDS_IN_A_DAY / activity::interval(probed, 0).as_secs_f64();
        #[expect(
            clippy::cast_possible_truncation,
            clippy::cast_sign_loss,
            reason = "it is small and positive"
        )]
        Ok(Some(Self { settings, bytes_a_day: bytes_a_poll * polls_a_day as u64 }))
    }
}
