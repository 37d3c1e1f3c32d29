//! Puts `top`'s state on the screen. Every line goes through `one_line`, as a table's cells do.

use ratatui::{
    Frame,
    layout::{Constraint, Layout, Rect},
    style::{Style, Stylize},
    text::Line,
    widgets::{Paragraph, Wrap},
};
use yagpcc_present::{Cell, plans, text::one_line, units};
use yagpcc_proto::QueryStat;

use super::{
    calls::{MAX_ROWS, TopSnapshot, TopView},
    rows::SORT_COLUMNS,
    state::{Prompt, TopState},
};
use crate::{table, table::Screen};

/// The lines that a statement's text gets in its own view.
const TEXT_LINES: u16 = 5;

fn line(text: &str) -> Line<'static> {
    Line::raw(one_line(text))
}

/// The first line: the agent's level and cost, and how many client sessions are in each state.
fn summary(snapshot: &TopSnapshot) -> String {
    let clients = snapshot.states.iter().filter(|stat| stat.state != "Unknown");
    let states: Vec<_> = clients.map(|stat| format!("{} {}", stat.count, stat.state)).collect();
    let agent = &snapshot.agent;
    let drops =
        if agent.dropped_records == 0 { String::new() } else { format!(", {} drops", agent.dropped_records) };
    format!(
        "yagpcc at {}, {:.1}% of the CPU{drops} │ {}",
        agent.collector_level,
        agent.overhead * 100.0,
        states.join(", ")
    )
}

fn about_query(stat: &QueryStat) -> String {
    let info = stat.query_info.clone().unwrap_or_default();
    let quality = stat.data_quality.clone().unwrap_or_default();
    let mut facts = vec![
        units::key(stat.query_key),
        yagpcc_present::waits::query_status(stat).into(),
        format!("{} in {}", info.user_name, info.database_name),
    ];
    facts.extend(
        stat.progress.as_deref().map(|progress| format!("progress {}", plans::describe_progress(progress))),
    );
    facts.extend(stat.skew.map(|skew| format!("skew {:.2} on segment {}", skew.skew, skew.segindex)));
    if !quality.missing_hosts.is_empty() {
        facts.push(format!("lacks {}", quality.missing_hosts.join(" ")));
    }
    if !stat.message.is_empty() {
        facts.push(stat.message.clone());
    }
    facts.join(", ")
}

fn title(state: &TopState, stat: Option<&QueryStat>, shown: usize) -> String {
    let title = match state.view {
        TopView::Query(_) => stat.map(about_query).unwrap_or_default(),
        TopView::Blocking if shown == 0 => "Nobody waits for a lock".into(),
        TopView::Blocking => "Who blocks whom".into(),
        TopView::Queries => {
            let more = if state.table.rows.len() == MAX_ROWS { " or more" } else { "" };
            let filter =
                if state.filter.is_empty() { String::new() } else { format!(", with \"{}\"", state.filter) };
            format!("{shown}{more} running, by {}{filter}", SORT_COLUMNS[state.sorted_by()].0)
        }
    };
    if state.is_paused { format!("PAUSED │ {title}") } else { title }
}

fn last_line(state: &TopState) -> Line<'static> {
    match (&state.prompt, state.view) {
        (Prompt::Cancel(key, text), _) => {
            line(&format!("Cancel {}? [y/N] {}", units::key(Some(*key)), Cell::elastic(text).readable))
                .reversed()
        }
        (Prompt::Filter, _) => line(&format!("Filter: {}▏", state.filter)),
        _ if !state.notice.is_empty() => line(&state.notice).bold(),
        (_, TopView::Queries) => {
            line("↑↓ select  Enter open  c cancel  b blocking  s sort  / filter  p pause  q quit").dim()
        }
        (_, TopView::Blocking) => line("↑↓ select  Enter open  c cancel  Esc back  p pause  q quit").dim(),
        (_, TopView::Query(_)) => line("↑↓ scroll  c cancel  s sort  Esc back  p pause  q quit").dim(),
    }
}

fn draw_table(frame: &mut Frame, area: Rect, state: &TopState) {
    let (rows, selected) = state.rows();
    let room = usize::from(area.height.saturating_sub(1)).max(1);
    // The table scrolls a whole screen at a time.
    let first = selected / room * room;
    let cells: Vec<_> = rows.iter().skip(first).take(room).map(|row| row.cells.clone()).collect();
    let text = table::render(
        Screen::plain(area.width.into()),
        &state.table.header,
        &cells,
        SORT_COLUMNS[state.sorted_by()].0,
    );
    let style = |index| match index {
        0 => Style::new().bold(),
        _ if first + index - 1 == selected => Style::new().reversed(),
        _ => Style::new(),
    };
    for ((index, text), area) in text.lines().enumerate().zip(area.rows()) {
        frame.render_widget(Line::styled(text, style(index)), area);
    }
}

pub fn screen(frame: &mut Frame, state: &TopState) {
    let stat = state.snapshot.as_ref().and_then(|snapshot| snapshot.query.as_ref()?.query_stat.as_ref());
    let text =
        stat.and_then(|stat| stat.query_info.as_ref()).map(|info| Cell::elastic(&info.query_text).readable);
    let heights = [1, 1, if text.is_some() { TEXT_LINES } else { 0 }].map(Constraint::Length);
    let [summary_area, title_area, text_area, table_area, prompt_area] =
        Layout::vertical(heights.into_iter().chain([Constraint::Fill(1), Constraint::Length(1)]))
            .areas(frame.area());
    let first = if state.error.is_empty() {
        line(&state.snapshot.as_ref().map(summary).unwrap_or_default())
    } else {
        line(&state.error).reversed()
    };
    frame.render_widget(first, summary_area);
    if state.snapshot.is_some() {
        frame.render_widget(line(&title(state, stat, state.rows().0.len())).bold(), title_area);
    }
    frame.render_widget(Paragraph::new(line(&text.unwrap_or_default())).wrap(Wrap { trim: true }), text_area);
    draw_table(frame, table_area, state);
    frame.render_widget(last_line(state), prompt_area);
}
