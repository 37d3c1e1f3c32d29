//! The pieces that several pages have.

use maud::{Markup, html};
use yagpcc_api::Right;
use yagpcc_model::Metric;
use yagpcc_present::{Cell, Tone, units};
use yagpcc_proto::{QueryKey, SessionState};

use crate::visit::Visit;

const SHOWN_CHARACTERS: usize = 200;

/// Missing, sampled and partial figures each look their own way, and none like a zero.
pub fn figure(cell: &Cell) -> Markup {
    let text = &cell.readable;
    html! {
        @if text == "?" { span.missing title="Not measured; `yagpcc doctor` says why" { "n/a" } }
        @else if text.ends_with('+') { span.partial title="Partial: some of the work is not in it" { (text) } }
        @else if text.starts_with('~') { span.sampled title="Sampled" { (text) } }
        @else if text == "0" { span.zero { "0" } }
        @else { (text) }
    }
}

pub fn real(metric: Metric, value: f64) -> Markup {
    figure(&units::real(metric, value, procfs::page_size()))
}

pub fn badge(state: &str) -> Markup {
    let tone = match Tone::of(state) {
        Tone::Bad => "bad",
        Tone::Warning => "warn",
        Tone::Good => "good",
        Tone::Quiet => "quiet",
    };
    html! { @if !state.is_empty() { span class={ "badge " (tone) } { (state) } } }
}

/// One line of a statement, which leads to its page if it has a key.
pub fn sql_link(key: Option<QueryKey>, text: &str) -> Markup {
    link_to(
        &Some(units::key(key))
            .filter(|key| !key.is_empty())
            .map(|key| format!("/query/{key}"))
            .unwrap_or_default(),
        text,
    )
}

pub fn link_to(path: &str, sql: &str) -> Markup {
    let line: String =
        sql.split_whitespace().flat_map(|word| word.chars().chain([' '])).take(SHOWN_CHARACTERS).collect();
    let line = if line.is_empty() && !path.is_empty() { "(no text)" } else { line.trim_end() };
    html! { @if path.is_empty() { (line) } @else { a href=(path) { (line) } } }
}

pub fn session_sql(session: &SessionState) -> Markup {
    sql_link(session.running_query, session.running_query_info.as_ref().map_or("", |info| &info.query_text))
}

/// Cancel for a session that runs something, and otherwise End.
pub fn action(visit: &Visit, session: &SessionState) -> Markup {
    let (key, running) = (session.session_key.unwrap_or_default(), session.running_queries_stack.first());
    let is_client = session
        .session_info
        .as_ref()
        .is_some_and(|info| info.backend_type == yagpcc_model::Login::CLIENT && info.pid != 0);
    html! {
        @if visit.right == Right::Admin && is_client {
            @if let Some(running) = running { a.act href={ "/query/" (units::key(running.query_key)) "/cancel" } { "Cancel" } }
            @else { a.act href={ "/session/" (key.tm_id) "-" (key.sess_id) "/terminate" } { "End" } }
        }
    }
}

pub fn tile(label: &str, value: &Markup, link: Option<&str>) -> Markup {
    let inside = html! { span.label { (label) } strong { (value) } };
    html! { @if let Some(link) = link { a.tile href=(link) { (inside) } } @else { div.tile { (inside) } } }
}

/// A heading that starts with `#` is that of figures.
pub fn table(
    title: &str,
    headings: &[&str],
    rows: impl IntoIterator<Item = Markup>,
    if_empty: &str,
) -> Markup {
    let heading = |text: &&str| html! { @if let Some(text) = text.strip_prefix('#') { th.n { (text) } } @else { th { (text) } } };
    table_with(title, &html! { @for text in headings { (heading(text)) } }, rows, if_empty)
}

pub fn table_with(
    title: &str,
    headings: &Markup,
    rows: impl IntoIterator<Item = Markup>,
    if_empty: &str,
) -> Markup {
    let mut rows = rows.into_iter().peekable();
    html! {
        section.card {
            @if !title.is_empty() { h2 { (title) } }
            @if rows.peek().is_none() { p.empty { (if_empty) } }
            @else { div.scroll { table { thead { tr { (headings) } } tbody { @for row in rows { (row) } } } } }
        }
    }
}
