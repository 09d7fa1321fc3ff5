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
use crate::cli::{
    key::explain,
    output::ListItem,
    queue,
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

    let worker_rows =
        model.workers.iter().map(|it| (it.row(), it.status() != WorkerStatus::Active));
    let title = format!("workers of {}", queue.name);
    Pane { title, heading: Worker::HEADING, empty: "none is connected", cursor: None }.draw(
        frame,
        workers,
        worker_rows,
    );

    let key_rows = model.keys.iter().map(|key| (key.row(), key.status() == KeyStatus::Held));
    let title = if model.order == KeyOrder::Age { "oldest keys" } else { "deepest keys" };
    let cursor = Some((model.key_row(), model.keys_focused));
    Pane { title: title.into(), heading: Key::HEADING, empty: "nothing is pending", cursor }
        .draw(frame, keys, key_rows);

    if let Some(key) = model.keys.get(model.key_row()) {
        let sentence = escape(&explain::sentence(queue, key)).into_owned();
        frame.render_widget(
            Paragraph::new(sentence).wrap(Wrap { trim: true }).block(titled_block("why")),
            explanation,
        );
    }
}

fn draw_queues(frame: &mut Frame, area: Rect, model: &Model) {
    let rows = model.queues.iter().map(|it| {
        let now = model.points(&it.name).next().unwrap_or_default();
        let mut cells = vec![it.name.clone(), text::rate(now.pushed), text::rate(now.acked)];
        cells.extend([number(it.pending), queue::oldest(it)]);
        cells.extend([it.ready_keys, it.leased_keys, it.held_keys, it.dead].map(number));
        cells.push(queue::status(it));
        (cells, it.paused || it.held_keys > 0)
    });
    Pane {
        title: format!("queues at {}", model.server),
        heading: &[
            "QUEUE", "PUSH/S", "ACK/S", "PENDING", "OLDEST", "READY", "LEASED", "HELD", "DEAD",
            "STATUS",
        ],
        empty: "there are none yet: a push makes one",
        cursor: Some((model.queue_row(), !model.keys_focused)),
    }
    .draw(frame, area, rows);
}

fn draw_plots(frame: &mut Frame, area: Rect, model: &Model, queue: &Queue) {
    let areas: [Rect; 3] = area.layout(&Layout::horizontal([Fill(1); 3]).spacing(1));
    let mut plot = |area: Rect, name: &str, color: Color, measure: fn(Point) -> f64| {
        let points = model.points(&queue.name).take(area.width.into());
        let values: Vec<_> = points.map(|point| measure(point).ceil() as u64).collect();
        let peak = number(values.iter().copied().max().unwrap_or(0));
        let plot = Sparkline::default().data(values).direction(RenderDirection::RightToLeft);
        frame.render_widget(
            plot.fg(color).block(titled_block(&format!("{name}, peak {peak}"))),
            area,
        );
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
struct Pane {
    title: String,
    heading: &'static [&'static str],
    empty: &'static str,
    /// The selected row, and whether this pane has the keyboard focus.
    cursor: Option<(usize, bool)>,
}

impl Pane {
    /// Each row is its cells, and whether to highlight it as needing attention.
    fn draw(self, frame: &mut Frame, area: Rect, rows: impl Iterator<Item = (Vec<String>, bool)>) {
        let mut widths: Vec<_> = self.heading.iter().map(|name| name.len()).collect();
        let last = widths.len() - 1;
        let mut shown = Vec::new();
        for (cells, needs_attention) in rows {
            let cells = cells.iter().zip(&mut widths).enumerate().map(|(column, (cell, width))| {
                let chars = if column == last { usize::MAX } else { NAME_CHARS };
                let cell = Line::from(text::truncate(&escape(cell), chars).into_owned());
                *width = cell.width().max(*width);
                cell
            });
            shown.push(Row::new(cells).fg(if needs_attention {
                Color::Yellow
            } else {
                Color::Reset
            }));
        }
        if shown.is_empty() {
            return frame
                .render_widget(Paragraph::new(self.empty).block(titled_block(&self.title)), area);
        }
        let widths = widths[..last].iter().map(|&width| Length(width as u16)).chain([Fill(1)]);
        let focused = self.cursor.is_some_and(|(_, focused)| focused);
        let table = Table::new(shown, widths)
            .header(Row::new(self.heading.iter().copied()).dim())
            .column_spacing(2)
            .row_highlight_style(if focused {
                Style::new().reversed()
            } else {
                Style::new().bold()
            })
            .block(titled_block(&self.title));
        let mut state = TableState::new().with_selected(self.cursor.map(|(row, _)| row));
        frame.render_stateful_widget(table, area, &mut state);
    }
}
