//! Who slowed a statement, for `yagpcc history slowed` and `yagpcc query`.

use anyhow::Result;
use yagpcc_model::Metric;
use yagpcc_present::{Cell, Mark, coverage, units};
use yagpcc_proto::{
    QueryStat,
    ext::v1::{Competitor, Contention, GetInterferenceRequest, Interference, history_client::HistoryClient},
};

use crate::{
    client::AgentChannel,
    output::{Format, print_line, print_rows},
};

const HEADER: [&str; 8] = ["share", "used", "host", "sessions", "key", "user", "application", "who"];
/// `yagpcc query` names this many competitors for a resource, if the statement waited for it for this share of its time.
const BRIEF_LIMIT: u32 = 5;
const BRIEF_MIN_SHARE: f64 = 0.05;

fn cells(contention: &Contention, competitor: &Competitor) -> Vec<Cell> {
    let info = competitor.query_info.clone().unwrap_or_default();
    let metric = if contention.resource == "CPU" { Metric::Cpu } else { Metric::ReadBytes };
    let who = match &competitor.query_info {
        Some(info) => info.query_text.clone(),
        None => format!("processes named {}, such as pid {}", competitor.process, competitor.pid),
    };
    let mut row = vec![
        Cell::figure(format!("{:.0}%", 100.0 * competitor.share), competitor.share).marked(Mark::Sampled),
        units::amount(metric, competitor.used, 0).marked(Mark::Sampled),
    ];
    row.push(Cell::text(&competitor.host));
    row.push(if competitor.sessions == 0 { Cell::default() } else { Cell::count(competitor.sessions) });
    row.extend([units::key(competitor.query_key), info.user_name, info.application_name].map(Cell::text));
    row.push(Cell::elastic(&who));
    row
}

fn print_contention(contention: &Contention) -> Result<()> {
    let waited = units::amount(Metric::Elapsed, contention.waited_seconds, 0).readable;
    let resource = if contention.resource == "CPU" { "a CPU" } else { "the disk" };
    let unread = if contention.lacks_processes {
        " The host's other processes were not read in that time."
    } else {
        ""
    };
    if contention.competitors.is_empty() {
        return print_line(&format!(
            "Its processes waited {waited} for {resource}. Nothing else was seen to use that meanwhile.{unread}"
        ));
    }
    print_line(&format!(
        "Its processes waited {waited} for {resource}.{unread} These used that meanwhile, and their shares are an estimate:"
    ))?;
    let rows: Vec<_> =
        contention.competitors.iter().map(|competitor| cells(contention, competitor)).collect();
    print_rows(Format::Table, &HEADER, &rows)
}

pub(super) fn print(format: Format, interference: &Interference) -> Result<()> {
    if format == Format::Csv {
        let mut rows = Vec::new();
        for contention in &interference.contentions {
            let first = [Cell::text(&contention.resource), Cell::count(contention.waited_seconds)];
            rows.extend(
                contention
                    .competitors
                    .iter()
                    .map(|competitor| [first.to_vec(), cells(contention, competitor)].concat()),
            );
        }
        return print_rows(
            format,
            &[&["resource", "waited", "estimated_share"], &HEADER[1..]].concat(),
            &rows,
        );
    }
    if interference.contentions.is_empty() {
        return print_line("It was not seen to wait for a CPU or for the disk.");
    }
    for (index, contention) in interference.contentions.iter().enumerate() {
        if index > 0 {
            print_line("")?;
        }
        print_contention(contention)?;
    }
    Ok(())
}

/// Prints who slowed a statement, if it waited long enough for that to matter and history can tell.
pub async fn print_briefly(connection: AgentChannel, stat: &QueryStat) -> Result<()> {
    let metrics = yagpcc_wire::from_wire(stat.total_query_metrics.as_ref());
    let least_seconds = BRIEF_MIN_SHARE * metrics[Metric::Elapsed] as f64 / 1e9;
    let has_waited = [Metric::CpuWait, Metric::DiskWait]
        .iter()
        .any(|&metric| metrics[metric] as f64 / 1e9 > least_seconds);
    if !has_waited || stat.aggregated_metrics.is_some() {
        return Ok(());
    }
    let request = GetInterferenceRequest { query_key: stat.query_key, limit: BRIEF_LIMIT };
    let interference = match HistoryClient::new(connection).get_interference(request).await {
        Ok(reply) => reply.into_inner(),
        Err(status) => {
            return print_line(&format!(
                "\nWho slowed it is not known: {}",
                yagpcc_present::text::one_line(status.message())
            ));
        }
    };
    for contention in
        interference.contentions.iter().filter(|contention| contention.waited_seconds > least_seconds)
    {
        print_line("")?;
        print_contention(contention)?;
    }
    for note in coverage::notes(interference.coverage.as_ref()) {
        print_line(&note)?;
    }
    Ok(())
}
