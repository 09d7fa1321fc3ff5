//! `keylane top`: the event loop that reads the keyboard, polls the server and redraws the screen.

mod model;
#[cfg(test)]
mod tests;
mod view;

use std::{
    io::{self, IsTerminal},
    pin::pin,
    thread,
    time::Duration,
};

use anyhow::Result;
use keylane::{Admin, Stop};
use ratatui::{
    DefaultTerminal,
    crossterm::event::{self, Event, KeyCode, KeyEvent, KeyModifiers},
};
use tokio::sync::mpsc;

use self::model::{Model, Query};
use super::{connection::Connection, exit::Exit};

/// The server scans all of a queue's keys for each refresh.
const SHORTEST_INTERVAL: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub struct Args {
    /// The queue to start on [default: the first]
    queue: Option<String>,
    /// The time between two looks at the server
    #[arg(long, value_name = "DURATION", default_value = "1s", value_parser = humantime::parse_duration)]
    interval: Duration,
    #[command(flatten)]
    connection: Connection,
}

impl Args {
    pub async fn run(self) -> Result<()> {
        if !io::stdout().is_terminal() {
            return Err(
                Exit::Invalid.error("top needs a terminal: scripts can use `queue list --json`")
            );
        }
        let admin = self.connection.admin().await?;
        if let Some(queue) = &self.queue {
            admin.partial_queue(queue).await?;
        }
        let mut model = Model::new(self.connection.server(), self.queue);
        model.update(Ok(model.query().fetch(&admin).await?));
        let stop = Stop::on_signals()?;
        let mut terminal = ratatui::try_init()?;
        let result = tokio::select! {
            result = watch(&mut terminal, &admin, model, self.interval.max(SHORTEST_INTERVAL)) => result,
            () = stop.draining() => Ok(()),
        };
        drop(terminal);
        ratatui::try_restore()?;
        result
    }
}

async fn watch(
    terminal: &mut DefaultTerminal,
    admin: &Admin,
    mut model: Model,
    interval: Duration,
) -> Result<()> {
    let (pressed, mut events) = mpsc::channel(64);
    thread::spawn(
        move || while event::read().is_ok_and(|event| pressed.blocking_send(event).is_ok()) {},
    );
    let refresh = async |query: Query, after| {
        tokio::time::sleep(after).await;
        query.fetch(admin).await
    };
    let mut response = pin!(refresh(model.query(), interval));
    loop {
        terminal.draw(|frame| view::draw(frame, &model))?;
        tokio::select! {
            snapshot = &mut response => {
                model.update(snapshot);
                response.set(refresh(model.query(), interval));
            }
            event = events.recv() => {
                let before = model.query();
                match event {
                    None => return Ok(()),
                    Some(Event::Key(key)) if is_quit(key) => return Ok(()),
                    Some(Event::Key(key)) => handle_key(&mut model, key.code),
                    Some(_) => {}
                }
                if model.query() != before {
                    response.set(refresh(model.query(), Duration::ZERO));
                }
            }
        }
    }
}

fn is_quit(key: KeyEvent) -> bool {
    matches!(key.code, KeyCode::Char('q') | KeyCode::Esc)
        || key.code == KeyCode::Char('c') && key.modifiers.contains(KeyModifiers::CONTROL)
}

fn handle_key(model: &mut Model, key: KeyCode) {
    match key {
        KeyCode::Up | KeyCode::Char('k') => model.move_selection(-1),
        KeyCode::Down | KeyCode::Char('j') => model.move_selection(1),
        KeyCode::Tab | KeyCode::BackTab => model.keys_focused = !model.keys_focused,
        KeyCode::Char('s') => model.toggle_order(),
        _ => {}
    }
}
