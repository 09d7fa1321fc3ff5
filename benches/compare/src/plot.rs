//! The figures as an SVG: a panel of bars for each measure, with whiskers for the range.

use crate::figures::{Figures, Measure, Spread, number};
use crate::systems::Kind;
use crate::workloads::ThroughputLoad;

const PANELS: [(Measure, &str); 6] = [
    (Measure::Rate(ThroughputLoad::ManyKeys), "Flat out, 10,000 keys: events/s"),
    (Measure::Rate(ThroughputLoad::Large), "Flat out, 16 KiB payloads: events/s"),
    (Measure::Rate(ThroughputLoad::OneKey), "Flat out, one key: events/s"),
    (Measure::Rate(ThroughputLoad::NewKeys), "Flat out, a new key for each event: events/s"),
    (Measure::SteadyTail, "At 5,000 events/s: p99 in ms (less is better)"),
    (Measure::Skewed, "Skewed keys: % of the ideal schedule"),
];
/// In pixels: a panel's width, the parts of it for names and bars, and a row's height.
const WIDTH: f64 = 460.0;
const NAMES: f64 = 155.0;
const BARS: f64 = 225.0;
const ROW: f64 = 21.0;

pub fn draw(figures: &Figures, kinds: &[Kind]) -> String {
    let measured = |(measure, title): &(Measure, &'static str)| {
        let bars = kinds.iter().map(|kind| Some((*kind, figures.get(Some(*kind), *measure)?)));
        Some((*title, bars.collect::<Option<Vec<_>>>()?))
    };
    let panels: Vec<_> = PANELS.iter().filter_map(measured).collect();
    let each = ROW * (kinds.len() + 2) as f64;
    let (width, height) = (2.0 * WIDTH, each * panels.len().div_ceil(2) as f64 + 1.5 * ROW);
    let mut svg = vec![
        format!(
            r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" font-family="sans-serif" font-size="12" fill="#1f2328">"##
        ),
        r#"<rect width="100%" height="100%" fill="white"/>"#.into(),
    ];
    for (at, (title, bars)) in panels.iter().enumerate() {
        let (x, y) = (WIDTH * (at % 2) as f64, each * (at / 2) as f64);
        svg.push(format!(r#"<g transform="translate({x} {y})">"#));
        svg.push(format!(
            r#"<text x="12" y="28" font-size="13" font-weight="bold">{title}</text>"#
        ));
        panel(&mut svg, bars);
        svg.push("</g>".into());
    }
    svg.push(format!(
        r##"<text x="12" y="{}" fill="#59636e">Bars are medians, and lines span all rounds. A pale bar confirms events that are not yet on the disk.</text>"##,
        height - 10.0
    ));
    svg.join("\n") + "\n</svg>\n"
}

fn panel(svg: &mut Vec<String>, bars: &[(Kind, Spread)]) {
    let longest = bars.iter().map(|(_, spread)| spread.most).fold(0.0, f64::max);
    let length = |value: f64| value / longest * BARS;
    for (row, (kind, Spread { least, median, most })) in bars.iter().enumerate() {
        let colour = match kind {
            Kind::Keylane => "#2f7fe0",
            _ if kind.syncs() => "#9aa4af",
            _ => "#dde2e7",
        };
        let (top, bar) = (ROW * (row + 2) as f64 - 2.0, length(*median));
        let (middle, base) = (top + 7.5, top + 12.0);
        let (from, to) = (NAMES + length(*least), NAMES + length(*most));
        svg.extend([
            format!(
                r#"<text x="{}" y="{base}" text-anchor="end">{}</text>"#,
                NAMES - 8.0,
                kind.title()
            ),
            format!(
                r#"<rect x="{NAMES}" y="{top}" width="{bar:.1}" height="15" fill="{colour}"/>"#
            ),
            format!(r##"<path d="M{from:.1} {middle}H{to:.1}" stroke="#1f2328"/>"##),
            format!(r#"<text x="{:.1}" y="{base}">{}</text>"#, to + 6.0, number(*median)),
        ]);
    }
}
