//! The page's files, which are served as they are written.

use axum::response::{IntoResponse, Response};
use http::header;

macro_rules! files {
    ($($name:literal,)*) => {
        &[$((concat!("/page/", $name), include_str!(concat!("page/", $name))),)*]
    };
}

/// Each file's path and text.
const FILES: &[(&str, &str)] = files![
    "actions/dead.js",
    "actions/key.js",
    "actions/queue.js",
    "actions/schedule.js",
    "actions/tenant.js",
    "actions/worker.js",
    "api.js",
    "cache.js",
    "dialog.js",
    "dom.js",
    "explain.js",
    "format.js",
    "header.js",
    "main.js",
    "notice.js",
    "paging.js",
    "patch.js",
    "payload.js",
    "place.js",
    "plot.js",
    "poll.js",
    "session.js",
    "style.css",
    "timeline.js",
    "views/cluster.js",
    "views/dead.js",
    "views/history.js",
    "views/key.js",
    "views/keys.js",
    "views/queue.js",
    "views/queues.js",
    "views/settings.js",
    "views/sign-in.js",
    "views/tenants.js",
    "views/timers.js",
    "views/workers.js",
    "widgets.js",
];

/// The file at `path`, if there is one.
pub fn file(path: &str) -> Option<Response> {
    let (content_type, text) = if path == "/" {
        ("text/html; charset=utf-8", include_str!("page/index.html"))
    } else {
        let (_, text) = FILES.iter().find(|(known, _)| *known == path)?;
        (if path.ends_with(".css") { "text/css" } else { "text/javascript" }, *text)
    };
    Some(([(header::CONTENT_TYPE, content_type)], text).into_response())
}
