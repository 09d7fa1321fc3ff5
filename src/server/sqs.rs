//! Serves the SQS API on the `--listen` port: checks a request's signature, and admits it as its action requires.

use std::time::SystemTime;

use axum::response::Response;
use keylane_core::limits::SQS_REQUEST_BYTES;

use super::{
    exchange::Exchange,
    layers::method::{Load, Method, Need},
    slots::Purpose,
    tokens::SqsKey,
};
use crate::{
    api::sqs::{self, Code, Endpoint, Reply, Request, Result, Signature},
    broker::Right::{self, Admin, Push, Read, Work},
};

/// The name in metrics of a request that is refused before its action is known.
const UNKNOWN_ACTION: &str = "sqs.Unknown";

pub(super) async fn answer(exchange: &mut Exchange) -> Response {
    let outcome = run(exchange).await;
    sqs::encode(&exchange.head, outcome)
}

/// Returns the action's name and its reply.
async fn run(exchange: &mut Exchange) -> Result<(&'static str, Reply)> {
    let (request, key) = read(exchange).await.inspect_err(|_| exchange.name(UNKNOWN_ACTION))?;
    exchange.name(request.metric_name());
    let (rights, load, purpose) = admission(&request);
    let token = key.as_ref().map(|key| key.token.clone());
    let mut caller =
        exchange.admit(token, Method { need: Need::OnQueue(rights), load }, purpose)?;
    if rights == [Admin] {
        // The call may be forwarded to the controller, which checks the rights again.
        caller.authorization = key.as_ref().and_then(|key| key.authorization().parse().ok());
    }
    let endpoint = Endpoint {
        broker: exchange.shared.broker.on_behalf_of(caller),
        head: &exchange.head,
        scheme: exchange.scheme(),
        host: exchange.host().unwrap_or("localhost"),
        sender: key.as_ref().map(|key| key.token.grant.name.as_str()),
    };
    Ok((request.action(), endpoint.run(request).await?))
}

/// Reads and decodes the request. On a server with tokens, also returns the key that has signed it.
async fn read(exchange: &mut Exchange) -> Result<(Request, Option<SqsKey>)> {
    // Before the body is read, so that a stranger cannot occupy memory.
    let signer = signer(exchange)?;
    let body = exchange.read_body(SQS_REQUEST_BYTES).await?;
    if let Some((signature, key)) = &signer {
        let request = (&exchange.head, exchange.host().unwrap_or_default(), &body[..]);
        signature.verify(&key.secret, request, SystemTime::now())?;
    }
    let (size, decode) = (body.len(), sqs::decoder(&exchange.head, body));
    let request = exchange.reservation.memory.convert(size, move || Ok(decode())).await??;
    Ok((request, signer.map(|(_, key)| key)))
}

/// The request's signature, and the key that it names. A server without tokens accepts any signature, or none.
fn signer(exchange: &Exchange) -> Result<Option<(Signature, SqsKey)>> {
    let Some(tokens) = &exchange.shared.access.tokens else { return Ok(None) };
    let signature = Signature::read(&exchange.head)?;
    let key = tokens.get().find_sqs_key(&signature.key_id).ok_or_else(|| {
        Code::InvalidClientTokenId.because(
            "this server does not know that AWS_ACCESS_KEY_ID: create a key with `keylane token \
             create NAME --sqs`",
        )
    })?;
    Ok(Some((signature, key)))
}

/// The rights of which an action needs one, and how it is treated under load.
fn admission(request: &Request) -> (&'static [Right], Load, Purpose) {
    use Request::*;
    let control = |rights: &'static [Right]| (rights, Load::Unary, Purpose::Control);
    match request {
        SendMessage(_) | SendMessageBatch(_) => (&[Push], Load::Unary, Purpose::Events),
        ReceiveMessage(_) => (&[Work], Load::Unary, Purpose::Events),
        DeleteMessage(_)
        | DeleteMessageBatch(_)
        | ChangeMessageVisibility(_)
        | ChangeMessageVisibilityBatch(_) => (&[Work], Load::Settles, Purpose::Control),
        // Every client must be able to find its queues.
        GetQueueUrl(_) | ListQueues(_) => control(&[Read, Push, Work]),
        GetQueueAttributes(_) | ListQueueTags(_) => control(&[Read, Work]),
        ListDeadLetterSourceQueues(_) | ListMessageMoveTasks(_) => control(&[Read]),
        CreateQueue(_)
        | SetQueueAttributes(_)
        | PurgeQueue(_)
        | DeleteQueue(_)
        | TagQueue(_)
        | UntagQueue(_)
        | StartMessageMoveTask(_)
        | CancelMessageMoveTask(_) => control(&[Admin]),
    }
}
