//! The HTTP port: health routes, metrics, and a read-only page for people.
//!
//! Everything but the two health routes needs the read right, and shows only the queues that the
//! caller may read. The page is compiled in, and fetches nothing from elsewhere.

mod hosts;
mod views;

use std::{sync::Arc, time::Duration};

use axum::{
    Extension, Router,
    extract::{ConnectInfo, Request, State, connect_info::Connected},
    middleware::{Next, from_fn_with_state},
    response::{IntoResponse, Response},
    routing::{MethodRouter, get},
    serve::IncomingStream,
};
use base64::{Engine, prelude::BASE64_STANDARD};
use http::{HeaderMap, HeaderValue, StatusCode, header};
use tonic::{Code, Status};

pub(super) use self::hosts::{Hosts, host_of};
use super::{
    Parts,
    access::{Caller, credentials},
    connection::Peer,
    listener::Listener,
    method::Need,
    slots::{Purpose, Slots},
    tokens::Right,
};

/// Less than Prometheus waits, so that a stalled shard still leaves the server's own metrics.
const SCRAPE_PATIENCE: Duration = Duration::from_secs(5);

const HEADERS: [(&str, &str); 5] = [
    (
        "content-security-policy",
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; \
         base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    ),
    ("x-content-type-options", "nosniff"),
    ("referrer-policy", "no-referrer"),
    ("cache-control", "no-store"),
    // An idle connection would hold one of the port's few slots.
    ("connection", "close"),
];

fn routes() -> Vec<(&'static str, MethodRouter<Parts>)> {
    let file = |kind: &'static str, text: &'static str| get(([(header::CONTENT_TYPE, kind)], text));
    vec![
        ("/livez", get("alive\n")),
        ("/readyz", get(readiness)),
        ("/metrics", get(metrics)),
        ("/", file("text/html; charset=utf-8", include_str!("page.html"))),
        ("/page/style.css", file("text/css", include_str!("style.css"))),
        ("/page/page.js", file("text/javascript", include_str!("page.js"))),
        ("/page/draw.js", file("text/javascript", include_str!("draw.js"))),
        ("/page/queues", get(views::queues)),
        ("/page/queue", get(views::queue)),
        ("/page/keys", get(views::keys)),
        ("/page/minutes", get(views::minutes)),
        ("/page/key", get(views::key)),
    ]
}

/// Every route, for the test that none is left unguarded.
pub fn paths() -> Vec<&'static str> {
    routes().into_iter().map(|(path, _)| path).collect()
}

/// With `hosts`, the port answers only to those names.
pub(super) async fn serve(
    parts: Parts,
    listener: Listener,
    slots: Arc<Slots>,
    hosts: Option<Hosts>,
) {
    let router = routes().into_iter().fold(Router::new(), |all, (path, one)| all.route(path, one));
    let router = router.layer(from_fn_with_state((parts.clone(), slots, Arc::new(hosts)), guard));
    let service = router.with_state(parts.clone()).into_make_service_with_connect_info::<Visitor>();
    let serving =
        axum::serve(listener, service).with_graceful_shutdown(parts.draining.cancelled_owned());
    if let Err(error) = serving.await {
        tracing::error!("the HTTP port failed: {error}");
    }
}

#[derive(Clone)]
struct Visitor(Arc<Peer>);

impl Connected<IncomingStream<'_, Listener>> for Visitor {
    fn connect_info(stream: IncomingStream<'_, Listener>) -> Self {
        Self(tonic::transport::server::Connected::connect_info(stream.io()))
    }
}

async fn guard(
    State((parts, slots, hosts)): State<(Parts, Arc<Slots>, Arc<Option<Hosts>>)>,
    ConnectInfo(Visitor(peer)): ConnectInfo<Visitor>,
    mut request: Request,
    next: Next,
) -> Response {
    let admitted = match request.uri().path() {
        "/livez" | "/readyz" => parts.access.admit(&peer, None, Need::Nothing),
        _ => (hosts.iter().try_for_each(|hosts| hosts.check(request.headers())))
            .and_then(|()| {
                let secret = secret(request.headers());
                parts.access.admit(&peer, secret.as_deref(), Need::OnQueue(&[Right::Read]))
            })
            .and_then(|caller| parts.admission.check_rate(&caller).map(|()| caller)),
    };
    let mut response = match admitted {
        Ok(caller) => {
            let _open = slots.begin_call(&peer.activity, Purpose::Control);
            request.extensions_mut().insert(caller);
            next.run(request).await
        }
        Err(status) => Failure(status).into_response(),
    };
    for (name, value) in HEADERS {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}

/// A bearer token or, from a browser, the password of a login with any name.
fn secret(headers: &HeaderMap) -> Option<Vec<u8>> {
    if let Some(token) = credentials(headers, "bearer") {
        return Some(token.into());
    }
    let login = BASE64_STANDARD.decode(credentials(headers, "basic")?).ok()?;
    Some(login.splitn(2, |&byte| byte == b':').nth(1)?.into())
}

async fn readiness(State(parts): State<Parts>) -> (StatusCode, &'static str) {
    match parts.is_ready() {
        true if parts.slots.is_full() => (
            StatusCode::SERVICE_UNAVAILABLE,
            "not ready: as many connections push or work as --max-connections allows\n",
        ),
        true => (StatusCode::OK, "ready\n"),
        // Where names are published only for nodes that are ready, it could otherwise never become so.
        false if parts.shards.awaits_names() => {
            (StatusCode::OK, "waiting for the cluster's names\n")
        }
        false => (StatusCode::SERVICE_UNAVAILABLE, "not ready\n"),
    }
}

async fn metrics(State(parts): State<Parts>, Extension(caller): Extension<Caller>) -> Response {
    let mut queues = Vec::new();
    if parts.is_ready() && parts.leads() {
        // A server that does not lead has no queues to report.
        let answer = tokio::time::timeout(SCRAPE_PATIENCE, parts.queues(Some(&caller))).await;
        queues = answer.ok().and_then(Result::ok).unwrap_or_default();
    }
    // With thousands of queues, this takes too long for a thread that carries events.
    let render = move || parts.metrics.render(&parts.vitals(), &queues);
    match tokio::task::spawn_blocking(render).await {
        Ok(text) => ([(header::CONTENT_TYPE, "text/plain; version=0.0.4")], text).into_response(),
        Err(_) => StatusCode::SERVICE_UNAVAILABLE.into_response(),
    }
}

/// A gRPC status, as HTTP.
struct Failure(Status);

impl From<Status> for Failure {
    fn from(status: Status) -> Self {
        Self(status)
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let message = format!("{}\n", self.0.message());
        let code = match self.0.code() {
            Code::Unauthenticated => {
                let challenge = [(header::WWW_AUTHENTICATE, "Basic realm=\"keylane\"")];
                return (StatusCode::UNAUTHORIZED, challenge, message).into_response();
            }
            Code::InvalidArgument => StatusCode::BAD_REQUEST,
            Code::PermissionDenied => StatusCode::FORBIDDEN,
            Code::NotFound => StatusCode::NOT_FOUND,
            Code::ResourceExhausted => StatusCode::TOO_MANY_REQUESTS,
            _ => StatusCode::SERVICE_UNAVAILABLE,
        };
        (code, message).into_response()
    }
}
