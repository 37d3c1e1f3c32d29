//! Puts `top`'s state on the screen. Every line goes through `one_line`, as a table's cells do.

use ratatui::{
    Frame,
    layout::{Constraint, Layout, Rect},
    style::{Style, Stylize},
    text::Line,
    widgets::{Paragraph, Wrap},
};
use yagpcc_present::units;
use yagpcc_proto::QueryStat;

use super::{
    fetch::{MAX_ROWS, Picture},
    rows::FIGURES,
    state::{Prompt, State, View},
};
use crate::{
    output::{Cell, one_line},
    table,
    table::Screen,
};

const TEXT_LINES: u16 = 5;

fn line(text: &str) -> Line<'static> {
    Line::raw(one_line(text))
}

fn summary(picture: &Picture) -> String {
    let clients = picture.states.iter().filter(|it| it.state != "Unknown");
    let states: Vec<_> = clients.map(|it| format!("{} {}", it.count, it.state)).collect();
    let agent = &picture.agent;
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
    let (info, quality) =
        (stat.query_info.clone().unwrap_or_default(), stat.data_quality.clone().unwrap_or_default());
    let mut facts = vec![
        units::key(stat.query_key),
        units::status(stat.query_status(), Some(&quality)).into(),
        format!("{} in {}", info.user_name, info.database_name),
    ];
    facts.extend(stat.skew.map(|it| format!("skew {:.2} on segment {}", it.skew, it.segindex)));
    facts.extend(
        (!quality.missing_hosts.is_empty()).then(|| format!("lacks {}", quality.missing_hosts.join(" "))),
    );
    facts.extend((!stat.message.is_empty()).then(|| stat.message.clone()));
    facts.join(", ")
}

fn title(state: &State, stat: Option<&QueryStat>, shown: usize) -> String {
    let title = match state.view {
        View::Query(_) => stat.map(about_query).unwrap_or_default(),
        View::Blocking if shown == 0 => "Nobody waits for a lock".into(),
        View::Blocking => "Who blocks whom".into(),
        View::Queries => {
            let more = if state.table.rows.len() == MAX_ROWS { " or more" } else { "" };
            let filter =
                if state.filter.is_empty() { String::new() } else { format!(", with \"{}\"", state.filter) };
            format!("{shown}{more} running, by {}{filter}", FIGURES[state.sorted_by()].0)
        }
    };
    if state.is_paused { format!("PAUSED │ {title}") } else { title }
}

fn last_line(state: &State) -> Line<'static> {
    match (&state.prompt, state.view) {
        (Prompt::Cancel(key, text), _) => {
            line(&format!("Cancel {}? [y/N] {}", units::key(Some(*key)), Cell::elastic(text).readable))
                .reversed()
        }
        (Prompt::Filter, _) => line(&format!("Filter: {}▏", state.filter)),
        _ if !state.notice.is_empty() => line(&state.notice).bold(),
        (_, View::Queries) => {
            line("↑↓ select  Enter open  c cancel  b blocking  s sort  / filter  p pause  q quit").dim()
        }
        (_, View::Blocking) => line("↑↓ select  Enter open  c cancel  Esc back  p pause  q quit").dim(),
        (_, View::Query(_)) => line("↑↓ scroll  c cancel  s sort  Esc back  p pause  q quit").dim(),
    }
}

fn draw_table(frame: &mut Frame, area: Rect, state: &State) {
    let ((rows, selected), room) = (state.rows(), usize::from(area.height.saturating_sub(1)).max(1));
    let first = selected / room * room;
    let cells: Vec<_> = rows.iter().skip(first).take(room).map(|row| row.cells.clone()).collect();
    let text = table::render(
        Screen::plain(area.width.into()),
        &state.table.header,
        &cells,
        FIGURES[state.sorted_by()].0,
    );
    let style = |place| match place {
        0 => Style::new().bold(),
        _ if first + place - 1 == selected => Style::new().reversed(),
        _ => Style::new(),
    };
    for ((place, text), area) in text.lines().enumerate().zip(area.rows()) {
        frame.render_widget(Line::styled(text, style(place)), area);
    }
}

pub fn screen(frame: &mut Frame, state: &State) {
    let stat = state.picture.as_ref().and_then(|picture| picture.query.as_ref()?.query_stat.as_ref());
    let text =
        stat.and_then(|stat| stat.query_info.as_ref()).map(|info| Cell::elastic(&info.query_text).readable);
    let heights = [1, 1, if text.is_some() { TEXT_LINES } else { 0 }].map(Constraint::Length);
    let [top, second, text_area, table_area, bottom] =
        Layout::vertical(heights.into_iter().chain([Constraint::Fill(1), Constraint::Length(1)]))
            .areas(frame.area());
    let first = if state.error.is_empty() {
        line(&state.picture.as_ref().map(summary).unwrap_or_default())
    } else {
        line(&state.error).reversed()
    };
    frame.render_widget(first, top);
    if state.picture.is_some() {
        frame.render_widget(line(&title(state, stat, state.rows().0.len())).bold(), second);
    }
    frame.render_widget(Paragraph::new(line(&text.unwrap_or_default())).wrap(Wrap { trim: true }), text_area);
    draw_table(frame, table_area, state);
    frame.render_widget(last_line(state), bottom);
}
