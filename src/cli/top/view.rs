//! Draws the screen of `top`. All text from the server passes through [`escape`].

use keylane::admin::{Key, KeyOrder, KeyStatus, Queue, Worker, WorkerStatus};
use ratatui::{
    Frame,
    layout::{
        Constraint::{Fill, Length},
        Layout, Rect,
    },
    style::{Color, Style, Stylize},
    text::Line,
    widgets::{
        Block, Borders, Paragraph, RenderDirection, Row, Sparkline, Table, TableState, Wrap,
    },
};

use super::model::{Model, Point};
use crate::{
    cli::{
        key::explain,
        output::{Column, ListItem},
        queue,
    },
    text::{self, escape, number},
};

const HELP: &str = "↑↓ select   tab queues/keys   s deepest/oldest   q quit";
/// Longer names are truncated, so that the figures beside them stay on the screen.
const NAME_CHARS: usize = 24;

pub fn draw(frame: &mut Frame, model: &Model) {
    let height = frame.area().height;
    let rows = |rows: usize| (rows.max(1) + 2).min(usize::from(height / 4).max(3)) as u16;
    let [queues, plots, workers, keys, explanation, footer] =
        frame.area().layout(&Layout::vertical([
            Length(rows(model.queues.len())),
            Length(if height < 20 { 0 } else { height / 7 }),
            Length(rows(model.workers.len())),
            Fill(1),
            Length(3),
            Length(1),
        ]));
    let footer_line = match &model.error {
        Some(error) => Line::from(format!("not fresh: {}", escape(error))).red().bold(),
        None => Line::from(HELP).dim(),
    };
    frame.render_widget(footer_line, footer);
    draw_queues(frame, queues, model);
    let Some(queue) = model.queues.get(model.queue_row()) else { return };
    draw_plots(frame, plots, model, queue);

    let title = &format!("workers of {}", queue.name);
    let empty =
        if queue::fans_out(queue) { "it fans out, and needs none" } else { "none is connected" };
    let pane = Pane { title, columns: Worker::COLUMNS, empty, cursor: None };
    pane.draw(frame, workers, &model.workers, |it| it.status() != WorkerStatus::Active);

    let title = if model.order == KeyOrder::Age { "oldest keys" } else { "deepest keys" };
    let cursor = Some((model.key_row(), model.keys_focused));
    let pane = Pane { title, columns: Key::COLUMNS, empty: "nothing is pending", cursor };
    pane.draw(frame, keys, &model.keys, |it| it.status() == KeyStatus::Held);

    if let Some(key) = model.keys.get(model.key_row()) {
        let sentence = escape(&explain::sentence(queue, key, None)).into_owned();
        let paragraph = Paragraph::new(sentence).wrap(Wrap { trim: true });
        frame.render_widget(paragraph.block(titled_block("why")), explanation);
    }
}

fn draw_queues(frame: &mut Frame, area: Rect, model: &Model) {
    let columns: &[Column<(&Queue, Point)>] = &[
        ("QUEUE", |(it, _)| it.name.clone()),
        ("PUSH/S", |(_, now)| text::rate(now.pushed)),
        ("ACK/S", |(_, now)| text::rate(now.acked)),
        ("PENDING", |(it, _)| number(it.pending)),
        ("OLDEST", |(it, _)| queue::oldest(it)),
        ("READY", |(it, _)| number(it.ready_keys)),
        ("LEASED", |(it, _)| number(it.leased_keys)),
        ("HELD", |(it, _)| number(it.held_keys)),
        ("DEAD", |(it, _)| number(it.dead)),
        ("OUTBOX", |(it, _)| number(it.outbox)),
        ("STATUS", |(it, _)| queue::status(it)),
    ];
    let has_outbox =
        model.queues.iter().any(|it| it.outbox > 0 || it.counters.is_some_and(|it| it.emitted > 0));
    // A screen of 80 characters has no room for all of them.
    let hidden = match has_outbox {
        false => Some("OUTBOX"),
        true => (area.width < 100).then_some("LEASED"),
    };
    let columns = columns.iter().copied().filter(|(name, _)| Some(*name) != hidden);
    let columns = &columns.collect::<Vec<_>>();
    let rows =
        model.queues.iter().map(|it| (it, model.points(&it.name).next().unwrap_or_default()));
    let title = &format!("queues at {}", model.server);
    let cursor = Some((model.queue_row(), !model.keys_focused));
    let pane = Pane { title, columns, empty: "there are none yet: a push makes one", cursor };
    pane.draw(frame, area, &rows.collect::<Vec<_>>(), |(it, _)| {
        it.paused || it.held_keys > 0 || it.targets.iter().any(|it| !it.last_error.is_empty())
    });
}

fn draw_plots(frame: &mut Frame, area: Rect, model: &Model, queue: &Queue) {
    let areas: [Rect; 3] = area.layout(&Layout::horizontal([Fill(1); 3]).spacing(1));
    let mut plot = |area: Rect, name: &str, color: Color, measure: fn(Point) -> f64| {
        let points = model.points(&queue.name).take(area.width.into());
        let values: Vec<_> = points.map(|point| measure(point).ceil() as u64).collect();
        let peak = number(values.iter().copied().max().unwrap_or(0));
        let plot = Sparkline::default().data(values).direction(RenderDirection::RightToLeft);
        let block = titled_block(&format!("{name}, peak {peak}"));
        frame.render_widget(plot.fg(color).block(block), area);
    };
    plot(areas[0], "push/s", Color::Cyan, |point| point.pushed);
    plot(areas[1], "ack/s", Color::Green, |point| point.acked);
    plot(areas[2], "pending", Color::Magenta, |point| point.pending as f64);
}

fn titled_block(title: &str) -> Block<'static> {
    let title = Line::from(format!("{} ", escape(title))).bold().not_dim();
    Block::new().borders(Borders::TOP).border_style(Style::new().dim()).title(title)
}

/// A table with a title above it.
struct Pane<'a, T> {
    title: &'a str,
    columns: &'a [Column<T>],
    empty: &'static str,
    /// The selected row, and whether this pane has the keyboard focus.
    cursor: Option<(usize, bool)>,
}

impl<T> Pane<'_, T> {
    fn draw(self, frame: &mut Frame, area: Rect, items: &[T], needs_attention: fn(&T) -> bool) {
        let block = titled_block(self.title);
        if items.is_empty() {
            return frame.render_widget(Paragraph::new(self.empty).block(block), area);
        }
        let headings = self.columns.iter().map(|(heading, _)| *heading);
        let mut widths: Vec<_> = headings.clone().map(str::len).collect();
        let last = widths.len() - 1;
        let mut rows = Vec::new();
        for item in items {
            let cells = self.columns.iter().enumerate().map(|(column, (_, cell))| {
                let chars = if column == last { usize::MAX } else { NAME_CHARS };
                let cell = Line::from(text::truncate(&escape(&cell(item)), chars).into_owned());
                widths[column] = cell.width().max(widths[column]);
                cell
            });
            let color = if needs_attention(item) { Color::Yellow } else { Color::Reset };
            rows.push(Row::new(cells).fg(color));
        }
        let widths = widths[..last].iter().map(|&width| Length(width as u16)).chain([Fill(1)]);
        let focused = self.cursor.is_some_and(|(_, focused)| focused);
        let highlight = if focused { Style::new().reversed() } else { Style::new().bold() };
        let table = Table::new(rows, widths)
            .header(Row::new(headings).dim())
            .column_spacing(2)
            .row_highlight_style(highlight)
            .block(block);
        let mut state = TableState::new().with_selected(self.cursor.map(|(row, _)| row));
        frame.render_stateful_widget(table, area, &mut state);
    }
}
