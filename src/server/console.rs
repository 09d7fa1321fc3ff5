//! Serves the [console](crate::api::web) on the `--listen` port.

use axum::response::{IntoResponse, Response};

use super::{exchange::Exchange, layers::method::Need};
use crate::{
    api::{http::Failure, web},
    broker::Right,
    wire::Result,
};

/// Returns `None` if the request is not for the console.
pub(super) fn answer(exchange: &Exchange) -> Option<Response> {
    if !exchange.head.method.is_safe() {
        return None;
    }
    let outcome = match exchange.head.uri.path() {
        web::SESSION_PATH => session(exchange),
        // The files hold no data. So they need no token, and a link on another site may lead to them.
        path => {
            let file = web::file(path)?;
            exchange.check_host().map(|()| file)
        }
    };
    let mut response = outcome.map_err(Failure::from).into_response();
    web::protect(response.headers_mut());
    Some(response)
}

fn session(exchange: &Exchange) -> Result<Response> {
    exchange.check_site()?;
    let Exchange { shared, peer, head, .. } = exchange;
    let caller = shared.access.admit_bearer(peer, &head.headers, Need::OnQueue(&[Right::Read]))?;
    Ok(web::session(&caller))
}
