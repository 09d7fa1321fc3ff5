//! The figures as an SVG: a panel of bars for each measure, with whiskers for the range.

use crate::crowd::Crowd::*;
use crate::figures::{Figures, Measure, Measure::*, Spread, number};
use crate::systems::Kind;
use crate::workloads::ThroughputLoad::*;

/// Panels with a bar for each system.
const COMPARISONS: [(&str, Measure); 6] = [
    ("Full speed, 10,000 keys: events/s", Rate(ManyKeys)),
    ("1,000 connections, one event at a time: events/s", CrowdRate(Plain)),
    ("Full speed, 16 KiB payloads: events/s", Rate(Large)),
    ("1,000 connections: CPU µs per event (less is better)", CrowdCpu(Plain)),
    ("At 5,000 events/s: p99 in ms (less is better)", SteadyTail),
    ("Skewed keys: % of the ideal schedule", Skewed),
];
/// Panels with a bar for each variant of one of Keylane's workloads.
const VARIANTS: [(&str, &[(&str, Measure)]); 2] = [
    (
        "Keylane at full speed: events/s",
        &[
            ("10,000 keys", Rate(ManyKeys)),
            ("headers and dedup ids", Rate(Headers)),
            ("three nodes", Rate(ThreeNodes)),
            ("one key", Rate(OneKey)),
            ("a new key each", Rate(NewKeys)),
        ],
    ),
    (
        "Keylane with 1,000 connections: events/s",
        &[
            ("one shard, 100 workers", CrowdRate(Plain)),
            ("eight shards", CrowdRate(EightShards)),
            ("2,000 workers", CrowdRate(ManyWorkers)),
        ],
    ),
];
/// In pixels: a panel's width, the parts of it for names and bars, and a row's height.
const WIDTH: f64 = 460.0;
const NAMES: f64 = 155.0;
const BARS: f64 = 225.0;
const ROW: f64 = 21.0;

struct Bar {
    name: &'static str,
    kind: Kind,
    spread: Spread,
}

pub fn draw(figures: &Figures, kinds: &[Kind]) -> String {
    let bar =
        |name, kind, measure| Some(Bar { name, kind, spread: figures.get(Some(kind), measure)? });
    let comparisons = COMPARISONS.map(|(title, measure)| {
        (title, kinds.iter().filter_map(|it| bar(it.title(), *it, measure)).collect())
    });
    let variants = VARIANTS.map(|(title, variants)| {
        (title, variants.iter().filter_map(|(name, it)| bar(name, Kind::Keylane, *it)).collect())
    });
    let mut panels: Vec<(_, Vec<_>)> = comparisons.into_iter().chain(variants).collect();
    panels.retain(|(_, bars)| !bars.is_empty());

    let (mut body, mut y) = (Vec::new(), 0.0);
    for pair in panels.chunks(2) {
        for (x, (title, bars)) in [0.0, WIDTH].into_iter().zip(pair) {
            body.push(format!(r#"<g transform="translate({x} {y})">"#));
            body.push(format!(
                r#"<text x="12" y="28" font-size="13" font-weight="bold">{title}</text>"#
            ));
            panel(&mut body, bars);
            body.push("</g>".into());
        }
        y += ROW * (pair.iter().map(|(_, bars)| bars.len()).max().unwrap_or(0) + 2) as f64;
    }
    let (width, height) = (2.0 * WIDTH, y + 1.5 * ROW);
    let mut svg = vec![
        format!(
            r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" font-family="sans-serif" font-size="12" fill="#1f2328">"##
        ),
        r#"<rect width="100%" height="100%" fill="white"/>"#.into(),
    ];
    svg.append(&mut body);
    svg.push(format!(
        r##"<text x="12" y="{}" fill="#59636e">Bars are medians, and lines span all rounds. A pale bar confirms events that are not yet on the disk.</text>"##,
        height - 10.0
    ));
    svg.join("\n") + "\n</svg>\n"
}

fn panel(svg: &mut Vec<String>, bars: &[Bar]) {
    let longest = bars.iter().map(|bar| bar.spread.most).fold(0.0, f64::max);
    let length = |value: f64| value / longest * BARS;
    for (row, Bar { name, kind, spread: Spread { least, median, most } }) in bars.iter().enumerate()
    {
        let colour = match kind {
            Kind::Keylane => "#2f7fe0",
            _ if kind.syncs() => "#9aa4af",
            _ => "#dde2e7",
        };
        let (top, bar) = (ROW * (row + 2) as f64 - 2.0, length(*median));
        let (middle, base) = (top + 7.5, top + 12.0);
        let (from, to) = (NAMES + length(*least), NAMES + length(*most));
        svg.extend([
            format!(r#"<text x="{}" y="{base}" text-anchor="end">{name}</text>"#, NAMES - 8.0),
            format!(
                r#"<rect x="{NAMES}" y="{top}" width="{bar:.1}" height="15" fill="{colour}"/>"#
            ),
            format!(r##"<path d="M{from:.1} {middle}H{to:.1}" stroke="#1f2328"/>"##),
            format!(r#"<text x="{:.1}" y="{base}">{}</text>"#, to + 6.0, number(*median)),
        ]);
    }
}
