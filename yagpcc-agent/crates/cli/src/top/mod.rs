//! `yagpcc top`: a live screen of running statements.
//!
//! The loop here fetches snapshots with `calls`, and hands them and the keys to `state`. That makes `rows` of
//! them, which `draw` puts on the screen.

mod calls;
mod draw;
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
use state::{KeyEffect, TopState};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::mpsc,
    task::JoinSet,
    time::Instant,
};

use crate::client::{AgentChannel, ClientArgs};

const MIN_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Args)]
#[command(after_help = "Example:\n  yagpcc top --interval 2s\n\nThe keys are on the screen's last line.")]
pub struct TopArgs {
    /// How often the screen is brought up to date
    #[arg(long, default_value = "1s", value_name = "TIME", value_parser = yagpcc_model::duration::parse)]
    interval: Duration,
    #[command(flatten)]
    client: ClientArgs,
}

/// Reads the terminal's events on a thread. The channel closes when the terminal does.
fn spawn_event_reader() -> io::Result<mpsc::Receiver<Event>> {
    let (sender, events) = mpsc::channel(64);
    let read = move || while event::read().is_ok_and(|event| sender.blocking_send(event).is_ok()) {};
    std::thread::Builder::new().name("keys".into()).spawn(read).map(|_| events)
}

/// Runs until the user quits. Calls to the agent are tasks, so that one that hangs does not freeze the
/// screen.
async fn event_loop(
    terminal: &mut DefaultTerminal,
    connection: &AgentChannel,
    interval: Duration,
) -> Result<()> {
    let mut state = TopState::default();
    let mut events = spawn_event_reader()?;
    let mut next_fetch = Instant::now();
    let mut terminate = signal(SignalKind::terminate())?;
    let mut hang_up = signal(SignalKind::hangup())?;
    let mut fetching = JoinSet::new();
    let mut cancelling = JoinSet::new();
    loop {
        terminal.draw(|frame| draw::screen(frame, &state))?;
        tokio::select! {
            () = tokio::time::sleep_until(next_fetch), if fetching.is_empty() && state.needs_snapshot() => {
                next_fetch = Instant::now() + interval;
                fetching.spawn(calls::snapshot(connection.clone(), state.view));
            }
            Some(snapshot) = fetching.join_next() => state.apply(snapshot?),
            Some(notice) = cancelling.join_next() => state.notice = notice?,
            event = events.recv() => match event {
                Some(Event::Key(key)) if key.kind == KeyEventKind::Press => match state.on_key(key) {
                    Some(KeyEffect::Quit) => return Ok(()),
                    Some(KeyEffect::Refresh) => {
                        // Dropping the set aborts the fetch for the previous view.
                        fetching = JoinSet::new();
                        next_fetch = Instant::now();
                    }
                    Some(KeyEffect::Cancel(key)) => _ = cancelling.spawn(calls::cancel(connection.clone(), key)),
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

pub async fn run(options: TopArgs) -> Result<()> {
    ensure!(io::stdout().is_terminal(), "top needs a terminal; `yagpcc queries` prints the same once");
    ensure!(options.interval >= MIN_INTERVAL, "--interval is 200ms at least");
    let connection = options.client.connect().await?;
    let shown =
        event_loop(&mut ratatui::try_init()?, &connection, options.interval.min(Duration::from_hours(24)))
            .await;
    ratatui::restore();
    shown
}
