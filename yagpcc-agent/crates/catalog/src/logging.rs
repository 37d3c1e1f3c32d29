//! Estimates what the agent's polls add to the server's log, where its role may not turn logging off.

use yagpcc_target::{Postmaster, product::LogFormat};

use crate::{
    activity,
    connection::Connection,
    sql::{self, PollRole},
};

/// Lists the settings that still log every poll on this connection.
const STILL_LOGGING: &str = "\
    select name from pg_settings \
    where (name, setting) in (('log_statement', 'all'), ('log_duration', 'on'), ('log_min_duration_statement', '0'), \
        ('log_min_duration_sample', '0'), ('auto_explain.log_min_duration', '0')) \
    or (name = 'log_transaction_sample_rate' and setting <> '0') order by 1";

/// What a log line has beside the statement: its time, its process and its labels.
const LINE_OVERHEAD_BYTES: u64 = 100;
const CSV_LINE_OVERHEAD_BYTES: u64 = 300;
const SECONDS_IN_A_DAY: f64 = 86_400.0;

/// What a server logs of the polls of a role that may not turn logging off.
#[derive(Clone, Debug)]
pub struct LoggedPolls {
    /// The settings that cause it, each with the value that stops it.
    pub settings: Vec<(&'static str, &'static str)>,
    pub bytes_a_day: u64,
}

impl LoggedPolls {
    /// Finds what is logged of the polls on this connection, or returns `None` if nothing is.
    pub async fn on(
        connection: &Connection,
        postmaster: &Postmaster,
        probed: bool,
    ) -> Result<Option<Self>, tokio_postgres::Error> {
        let rows = connection.client.query_typed(STILL_LOGGING, &[]).await?;
        let names = rows.iter().map(|row| row.try_get(0)).collect::<Result<Vec<&str>, _>>()?;
        let settings: Vec<_> = sql::quiet_settings().filter(|(name, _)| names.contains(name)).collect();
        if settings.is_empty() {
            return Ok(None);
        }
        let role = PollRole::new(probed);
        let logs_text = names != ["log_duration"];
        let text_bytes =
            if logs_text { sql::activity_query(&connection.client, role).await?.len() as u64 } else { 0 };
        let bytes_a_poll = match postmaster.product.log_format {
            LogFormat::CsvWithTextTwice => 2 * text_bytes + CSV_LINE_OVERHEAD_BYTES,
            LogFormat::Csv => text_bytes + CSV_LINE_OVERHEAD_BYTES,
            LogFormat::Plain => text_bytes + LINE_OVERHEAD_BYTES,
        };
        let polls_a_day = SECONDS_IN_A_DAY / activity::interval(role, 0).as_secs_f64();
        #[expect(
            clippy::cast_possible_truncation,
            clippy::cast_sign_loss,
            reason = "it is small and positive"
        )]
        Ok(Some(Self { settings, bytes_a_day: bytes_a_poll * polls_a_day as u64 }))
    }
}
