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
        self as ext, Profile, ProfileFormat, RuleHit, profiles_server::Profiles,
        start_profile_request::Target,
    },
};

use crate::{
    page_request::{PageRequest, parse_query_key},
    widgets::table_with,
};

/// The content policy of a profile's file. A flame graph has its own script for zooming, which the sandbox
/// keeps from the console's cookie and pages.
const GRAPH_POLICY: &str =
    "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'; sandbox allow-scripts";

/// The latest profile of a statement, if it has one. History keeps those that rules have taken.
async fn latest(request: &PageRequest<'_>, stat: &QueryStat, hits: &[RuleHit]) -> Option<Profile> {
    let profiles =
        request.api.list_profiles(request.rpc(ext::ListProfilesRequest {})).await.ok()?.into_inner().profiles;
    let is_of_statement = |profile: &Profile| {
        profile.request.as_ref().and_then(|started| started.target) == stat.query_key.map(Target::QueryKey)
    };
    let in_memory = profiles.into_iter().find(is_of_statement).map(|profile| profile.id);
    let id = in_memory.or_else(|| hits.iter().map(|hit| hit.profile_id).rfind(|&id| id != 0))?;
    let message = request.rpc(ext::ProfileRequest { id });
    request.api.get_profile(message).await.ok().map(tonic::Response::into_inner)
}

fn flame_graph(request: &PageRequest, profile: &Profile, stat: &QueryStat) -> Markup {
    let is_distributed = stat.slices > 1;
    let view = if request.parameters.get("flames") == "segments" { "segments" } else { "whole" };
    let file = |ending| format!("/profile/{}{ending}?flames={view}", profile.id);
    html! {
        div.heading {
            p { (profile::summary(profile)) }
            @if is_distributed {
                nav.choices { @for name in ["whole", "segments"] { a href={ (request.parameters.link_with("flames", name)) "#profile" } aria-current=[(name == view).then_some("true")] { (name) } } }
            }
            nav.choices aria-label="Download" { @for (ending, _) in profile::FORMATS { a href=(file(ending)) download { (ending) } } }
        }
        a href=(file(".svg")) title="Open it, to zoom and to search" { img.flames src=(file(".svg")) alt="Flame graph"; }
    }
}

fn render_table(found: &profile::ProfileTable) -> Markup {
    let headings = html! {
        @for (name, cell) in found.header.iter().zip(&found.rows[0]) {
            @if cell.is_figure { th.n { (name) } } @else { th { (name) } }
        }
    };
    let rows = found.rows.iter().map(|row| {
        html! { tr { @for cell in row { td.n[cell.is_figure].sql[cell.is_elastic] { (cell.readable) } } } }
    });
    table_with(found.title, &headings, rows, "")
}

/// The part of a statement's page that is about its profile.
pub struct ProfileSection {
    pub markup: Markup,
    /// Whether a profile is being taken, so that the page must keep refreshing.
    pub is_running: bool,
}

pub async fn render(request: &PageRequest<'_>, stat: &QueryStat, hits: &[RuleHit]) -> ProfileSection {
    let latest = if request.right == Right::Admin { latest(request, stat, hits).await } else { None };
    let is_running = latest.as_ref().is_some_and(|profile| !profile::is_over(profile));
    let may_start = request.right == Right::Admin && !stat.completed && stat.query_level == 0 && !is_running;
    let markup = html! {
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
                @if let Some(profile) = &latest {
                    @for problem in profile::problems(profile) { p.alert { (problem) } }
                    @if is_running { p role="status" { "Sampling: " (profile::progress(profile)) } }
                    @else if profile.on_cpu_samples + profile.off_cpu_samples == 0 { p.empty { "It has no samples." } }
                    @else { (flame_graph(request, profile, stat)) }
                }
            }
            div #profile-tables { @for table in latest.iter().flat_map(profile::tables) { (render_table(&table)) } }
        }
    };
    ProfileSection { markup, is_running }
}

/// Starts a profile of a statement, and returns the path to go on to.
pub async fn start_profile(request: &PageRequest<'_>, key: &str) -> Result<String, Status> {
    let key = parse_query_key(key)?;
    let parameters = &request.parameters;
    let seconds = parameters.optional("seconds").map_or(Ok(0), str::parse);
    let message = ext::StartProfileRequest {
        target: Some(Target::QueryKey(key)),
        seconds: seconds.map_err(|_| Status::invalid_argument("seconds is a number"))?,
        syscalls: parameters.has("syscalls"),
        ..ext::StartProfileRequest::default()
    };
    request.api.start_profile(request.rpc(message)).await?;
    Ok(format!("/query/{}#profile", units::key(Some(key))))
}

pub async fn download_profile(request: &PageRequest<'_>, name: &str) -> Result<Response, Status> {
    let named = profile::FORMATS
        .into_iter()
        .find_map(|(ending, format)| Some((name.strip_suffix(ending)?.parse().ok()?, format)));
    let (id, format) =
        named.ok_or_else(|| Status::not_found("a profile's file is its id, and .svg, .folded or .pb.gz"))?;
    let message = ext::ExportProfileRequest {
        id,
        format: format.into(),
        per_segment: request.parameters.get("flames") == "segments",
    };
    let content_type = match format {
        ProfileFormat::Svg => "image/svg+xml",
        ProfileFormat::Folded => "text/plain; charset=utf-8",
        ProfileFormat::Pprof => "application/gzip",
    };
    let file = request.api.profile_file(message).await?;
    let headers = [(header::CONTENT_TYPE, content_type), (header::CONTENT_SECURITY_POLICY, GRAPH_POLICY)];
    Ok((headers, file).into_response())
}
