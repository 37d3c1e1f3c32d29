//! `yagpcc top`.

mod draw;
mod fetch;
mod rows;
mod state;

use std::{
    io::{self, IsTerminal},
    time::Duration,
};

use anyhow::{Result, ensure};
use clap::Args;
use ratatui::{
    DefaultTerminal,
    crossterm::event::{self, Event, KeyEventKind},
};
use state::{Request, State};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::mpsc,
    task::JoinSet,
    time::Instant,
};

use crate::client::{ClientOptions, Connection};

const SHORTEST_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Args)]
#[command(after_help = "Example:\n  yagpcc top --interval 2s\n\nThe keys are on the screen's last line.")]
pub struct Options {
    /// How often the screen is brought up to date
    #[arg(long, default_value = "1s", value_name = "TIME", value_parser = yagpcc_model::duration::parse)]
    interval: Duration,
    #[command(flatten)]
    client: ClientOptions,
}

/// The channel closes when the terminal does.
fn events() -> io::Result<mpsc::Receiver<Event>> {
    let (sender, events) = mpsc::channel(64);
    let read = move || while event::read().is_ok_and(|event| sender.blocking_send(event).is_ok()) {};
    std::thread::Builder::new().name("keys".into()).spawn(read).map(|_| events)
}

/// Calls to the agent run beside the keys, so that one that hangs does not freeze the screen.
async fn show(terminal: &mut DefaultTerminal, connection: &Connection, interval: Duration) -> Result<()> {
    let (mut state, mut events, mut next) = (State::default(), events()?, Instant::now());
    let (mut terminate, mut hang_up) = (signal(SignalKind::terminate())?, signal(SignalKind::hangup())?);
    let (mut fetching, mut cancelling) = (JoinSet::new(), JoinSet::new());
    loop {
        terminal.draw(|frame| draw::screen(frame, &state))?;
        tokio::select! {
            () = tokio::time::sleep_until(next), if fetching.is_empty() && state.wants_news() => {
                next = Instant::now() + interval;
                fetching.spawn(fetch::picture(connection.clone(), state.view));
            }
            Some(picture) = fetching.join_next() => state.take(picture?),
            Some(said) = cancelling.join_next() => state.notice = said?,
            event = events.recv() => match event {
                Some(Event::Key(key)) if key.kind == KeyEventKind::Press => match state.press(key) {
                    Some(Request::Quit) => return Ok(()),
                    Some(Request::Refresh) => (fetching, next) = (JoinSet::new(), Instant::now()),
                    Some(Request::Cancel(key)) => _ = cancelling.spawn(fetch::cancel(connection.clone(), key)),
                    None => {}
                },
                Some(_) => {}
                None => return Ok(()),
            },
            _ = terminate.recv() => return Ok(()),
            _ = hang_up.recv() => return Ok(()),
        }
    }
}

pub async fn run(options: Options) -> Result<()> {
    ensure!(io::stdout().is_terminal(), "top needs a terminal; `yagpcc queries` prints the same once");
    ensure!(options.interval >= SHORTEST_INTERVAL, "--interval is 200ms at least");
    let connection = options.client.connect().await?;
    let shown =
        show(&mut ratatui::try_init()?, &connection, options.interval.min(Duration::from_hours(24))).await;
    ratatui::restore();
    shown
}
