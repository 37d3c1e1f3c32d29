//! A statement's profile: the form that starts one, its progress, and its result.

use axum::{
    http::header,
    response::{IntoResponse, Response},
};
use maud::{Markup, html};
use tonic::Status;
use yagpcc_api::Right;
use yagpcc_present::{profile, units};
use yagpcc_proto::{
    QueryStat,
    ext::v1::{
        self as ext, Profile, ProfileFormat, profiles_server::Profiles, start_profile_request::Target,
    },
};

use super::query::parse_key;
use crate::{parts::table, visit::Visit};

/// A flame graph has its own script for zooming, which the sandbox keeps from the console's cookie and pages.
const GRAPH_POLICY: &str =
    "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'; sandbox allow-scripts";

async fn latest(visit: &Visit<'_>, stat: &QueryStat) -> Option<Profile> {
    let all =
        visit.api.list_profiles(visit.request(ext::ListProfilesRequest {})).await.ok()?.into_inner().profiles;
    let is_its = |it: &Profile| {
        it.request.as_ref().and_then(|request| request.target) == stat.query_key.map(Target::QueryKey)
    };
    let request = visit.request(ext::ProfileRequest { id: all.into_iter().find(is_its)?.id });
    visit.api.get_profile(request).await.ok().map(tonic::Response::into_inner)
}

fn result(visit: &Visit, it: &Profile, is_distributed: bool) -> Markup {
    let view = if visit.parameters.get("flames") == "segments" { "segments" } else { "whole" };
    let file = |ending| format!("/profile/{}{ending}?flames={view}", it.id);
    html! {
        div.heading {
            p { (profile::summary(it)) }
            @if is_distributed {
                nav.choices { @for name in ["whole", "segments"] { a href={ (visit.parameters.with("flames", name)) "#profile" } aria-current=[(name == view).then_some("true")] { (name) } } }
            }
            nav.choices aria-label="Download" { @for (ending, _) in profile::FORMATS { a href=(file(ending)) download { (ending) } } }
        }
        a href=(file(".svg")) title="Open it, to zoom and to search" { img.flames src=(file(".svg")) alt="Flame graph"; }
    }
}

fn tables(it: &Profile) -> impl Iterator<Item = Markup> {
    profile::tables(it).map(|it| {
        let heading = |(name, cell): (&&str, &yagpcc_present::Cell)| format!("{}{name}", if cell.is_figure { "#" } else { "" });
        let headings: Vec<_> = it.header.iter().zip(&it.rows[0]).map(heading).collect();
        let rows = it.rows.iter().map(|row| html! { tr { @for cell in row { td.n[cell.is_figure].sql[cell.is_elastic] { (cell.readable) } } } });
        table(it.title, &headings.iter().map(String::as_str).collect::<Vec<_>>(), rows, "")
    })
}

/// With whether one is being taken.
pub async fn render(visit: &Visit<'_>, stat: &QueryStat) -> (Markup, bool) {
    let latest = if visit.right == Right::Admin { latest(visit, stat).await } else { None };
    let is_running = latest.as_ref().is_some_and(|it| !profile::is_over(it));
    let may_start = visit.right == Right::Admin && !stat.completed && stat.query_level == 0 && !is_running;
    let shown = html! {
        @if may_start || latest.is_some() {
            section.card #profile {
                h2 { "Profile" }
                @if may_start {
                    form.filters method="post" action={ "/query/" (units::key(stat.query_key)) "/profile" } {
                        label { "Seconds" input name="seconds" type="number" min="1" max="300" value="10"; }
                        label { "System calls" input name="syscalls" type="checkbox"; }
                        button #start-profile { "Take a profile" }
                    }
                }
                @if let Some(it) = &latest {
                    @for problem in profile::problems(it) { p.alert { (problem) } }
                    @if is_running { p role="status" { "Sampling: " (profile::progress(it)) } }
                    @else if it.on_cpu_samples + it.off_cpu_samples == 0 { p.empty { "It has no samples." } }
                    @else { (result(visit, it, stat.slices > 1)) }
                }
            }
            div #profile-tables { @for table in latest.iter().flat_map(tables) { (table) } }
        }
    };
    (shown, is_running)
}

/// Returns the path to go on to.
pub async fn start_profile(visit: &Visit<'_>, key: &str) -> Result<String, Status> {
    let (key, given) = (parse_key(key)?, &visit.parameters);
    let seconds = Some(given.get("seconds")).filter(|text| !text.is_empty()).map_or(Ok(0), str::parse);
    let request = ext::StartProfileRequest {
        target: Some(Target::QueryKey(key)),
        seconds: seconds.map_err(|_| Status::invalid_argument("seconds is a number"))?,
        syscalls: !given.get("syscalls").is_empty(),
        ..ext::StartProfileRequest::default()
    };
    visit.api.start_profile(visit.request(request)).await?;
    Ok(format!("/query/{}#profile", units::key(Some(key))))
}

pub async fn download_profile(visit: &Visit<'_>, name: &str) -> Result<Response, Status> {
    let named = profile::FORMATS
        .into_iter()
        .find_map(|(ending, format)| Some((name.strip_suffix(ending)?.parse().ok()?, format)));
    let (id, format) =
        named.ok_or_else(|| Status::not_found("a profile's file is its id, and .svg, .folded or .pb.gz"))?;
    let request = ext::ExportProfileRequest {
        id,
        format: format.into(),
        per_segment: visit.parameters.get("flames") == "segments",
    };
    let kind = match format {
        ProfileFormat::Svg => "image/svg+xml",
        ProfileFormat::Folded => "text/plain; charset=utf-8",
        ProfileFormat::Pprof => "application/gzip",
    };
    Ok((
        [(header::CONTENT_TYPE, kind), (header::CONTENT_SECURITY_POLICY, GRAPH_POLICY)],
        visit.api.profile_file(request).await?,
    )
        .into_response())
}
