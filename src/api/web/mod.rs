//! The read-only web page. It is compiled in, and fetches nothing from elsewhere.

mod views;

use axum::{
    Router,
    response::{IntoResponse, Response},
    routing::get,
};
use http::{StatusCode, header};
use tonic::Code;

use crate::wire::Error;

/// The page's routes. A layer in front of them must add the visitor's [`Broker`](crate::broker::Broker) to each
/// request.
pub fn routes<S: Clone + Send + Sync + 'static>() -> Router<S> {
    let file = |kind: &'static str, text: &'static str| get(([(header::CONTENT_TYPE, kind)], text));
    Router::new()
        .route("/", file("text/html; charset=utf-8", include_str!("page.html")))
        .route("/page/style.css", file("text/css", include_str!("style.css")))
        .route("/page/page.js", file("text/javascript", include_str!("page.js")))
        .route("/page/draw.js", file("text/javascript", include_str!("draw.js")))
        .route("/page/queues", get(views::queues))
        .route("/page/queue", get(views::queue))
        .route("/page/keys", get(views::keys))
        .route("/page/minutes", get(views::minutes))
        .route("/page/key", get(views::key))
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let message = format!("{}\n", self.message());
        let code = match self.code() {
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
