//! The pieces that several pages have.

use maud::{Markup, html};
use yagpcc_api::Right;
use yagpcc_model::{Metric, sql::split_cut_ending};
use yagpcc_present::{Cell, Mark, Tone, units};
use yagpcc_proto::{QueryKey, SessionState};

use crate::page_request::PageRequest;

const MAX_SHOWN_CHARACTERS: usize = 200;

/// Shows a figure. Missing, sampled and partial ones each look their own way, and none like a zero.
pub fn figure(cell: &Cell) -> Markup {
    let text = &cell.readable;
    html! {
        @if text == "?" { span.missing title="Not measured; `yagpcc doctor` says why" { "n/a" } }
        @else if cell.marks.contains(&Mark::Uncertain) { span.partial title="Uncertain: one of the periods lacks some of the work" { (text) } }
        @else if text.ends_with('+') { span.partial title="Partial: some of the work is not in it" { (text) } }
        @else if text.starts_with('~') { span.sampled title="Sampled" { (text) } }
        @else if cell.marks.contains(&Mark::Batch) { span title="Includes statements that were sent together" { (text) } }
        @else if text == "0" { span.zero { "0" } }
        @else { (text) }
    }
}

/// Shows a sum or a mean of a metric, with times given in seconds.
pub fn amount(metric: Metric, value: f64) -> Markup {
    figure(&units::amount(metric, value, procfs::page_size()))
}

/// Shows a state in the colour of its tone.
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
    let key = units::key(key);
    let path = if key.is_empty() { String::new() } else { format!("/query/{key}") };
    link_to(&path, text)
}

/// The start of a statement on one line, as a link unless `path` is empty.
///
/// The ending of a cut text's template goes in front, since the column seldom has room for the whole line.
pub fn link_to(path: &str, sql: &str) -> Markup {
    let (sql, ending) = split_cut_ending(sql);
    let line: String = sql
        .split_whitespace()
        .flat_map(|word| word.chars().chain([' ']))
        .take(MAX_SHOWN_CHARACTERS)
        .collect();
    let line = if line.is_empty() && !path.is_empty() { "(no text)" } else { line.trim_end() };
    html! {
        @if !ending.is_empty() { span.partial title="Only the start of the text was read, so this may stand for several shapes" { (ending.trim_start()) } " " }
        @if path.is_empty() { (line) } @else { a href=(path) { (line) } }
    }
}

pub fn session_sql(session: &SessionState) -> Markup {
    sql_link(session.running_query, session.running_query_info.as_ref().map_or("", |info| &info.query_text))
}

/// An administrator's button for a client session: Cancel if it runs something, and otherwise End.
pub fn action(request: &PageRequest, session: &SessionState) -> Markup {
    let key = session.session_key.unwrap_or_default();
    let running = session.running_queries_stack.first();
    let is_client = session
        .session_info
        .as_ref()
        .is_some_and(|info| info.backend_type == yagpcc_model::Login::CLIENT && info.pid != 0);
    html! {
        @if request.right == Right::Admin && is_client {
            @if let Some(running) = running { a.act href={ "/query/" (units::key(running.query_key)) "/cancel" } { "Cancel" } }
            @else { a.act href={ "/session/" (key.tm_id) "-" (key.sess_id) "/terminate" } { "End" } }
        }
    }
}

/// A box with one large value.
pub fn tile(label: &str, value: &Markup, link: Option<&str>) -> Markup {
    let inside = html! { span.label { (label) } strong { (value) } };
    html! { @if let Some(link) = link { a.tile href=(link) { (inside) } } @else { div.tile { (inside) } } }
}

/// A table in a card, or the text `if_empty`. A heading that starts with `#` marks a column of figures.
pub fn table(
    title: &str,
    headings: &[&str],
    rows: impl IntoIterator<Item = Markup>,
    if_empty: &str,
) -> Markup {
    let heading = |text: &&str| html! { @if let Some(text) = text.strip_prefix('#') { th.n { (text) } } @else { th { (text) } } };
    table_with(title, &html! { @for text in headings { (heading(text)) } }, rows, if_empty)
}

/// Like [`table`], with headings that are markup.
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_template_shows_whether_its_text_was_cut() {
        let whole = "select a, ".repeat(100);
        let shows_cut = |template: &str| link_to("/history", template).into_string().contains("/* cut */");
        assert!(shows_cut(&format!("{whole}b /* cut */")) && !shows_cut(&whole));
    }
}
