//! One client cannot take the server down: not by what it sends, by what it leaves unread, or by staying connected.

mod connections;
mod replies;
mod requests;

use crate::support::calls::http_get;

/// The value of one series.
pub async fn metric(http: &str, series: &str) -> usize {
    let metrics = http_get(http, "/metrics", &[]).await.body;
    let value = metrics.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' '));
    value.unwrap_or_else(|| panic!("{series} is not in\n{metrics}")).parse().unwrap()
}
