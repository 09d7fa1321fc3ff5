//! Runs a request, and converts between queue names and the URLs and ARNs that its client uses.
//!
//! A server has one set of queues, so the host, region and account in a URL or an ARN are ignored.

use http::request::Parts;
use percent_encoding::percent_decode_str;

use super::{Code, Error, Reply, Request, Result, Signature, change::Change, protocol::quote};
use crate::{
    broker::{Broker, sqs::queue_in_arn},
    wire::field,
};

/// The account in the URLs and ARNs that the server gives out.
pub(super) const ACCOUNT: &str = "000000000000";
/// The region in the ARNs for a client that does not sign its requests.
const DEFAULT_REGION: &str = "us-east-1";

/// The server, as the client of one request sees it.
pub struct Endpoint<'a> {
    /// Acts on behalf of the client.
    pub broker: Broker,
    pub head: &'a Parts,
    pub scheme: &'static str,
    /// The `HOST[:PORT]` that the client sent the request to.
    pub host: &'a str,
    /// The name of the client's token.
    pub sender: Option<&'a str>,
}

impl Endpoint<'_> {
    pub async fn run(&self, request: Request) -> Result<Reply> {
        match request {
            Request::SendMessage(it) => self.send_message(it).await,
            Request::SendMessageBatch(it) => self.send_message_batch(it).await,
            Request::ReceiveMessage(it) => self.receive_message(it).await,
            Request::DeleteMessage(it) => self.change_message(it, Change::Delete).await,
            Request::DeleteMessageBatch(it) => self.change_batch(it, Change::Delete).await,
            Request::ChangeMessageVisibility(it) => {
                self.change_message(it, Change::Visibility).await
            }
            Request::ChangeMessageVisibilityBatch(it) => {
                self.change_batch(it, Change::Visibility).await
            }
            Request::CreateQueue(it) => self.create_queue(it).await,
            Request::GetQueueUrl(it) => self.get_queue_url(it).await,
            Request::ListQueues(it) => self.list_queues(it).await,
            Request::GetQueueAttributes(it) => self.get_queue_attributes(it).await,
            Request::SetQueueAttributes(it) => self.set_queue_attributes(it).await,
            Request::PurgeQueue(it) => self.purge_queue(it).await,
            Request::DeleteQueue(it) => self.delete_queue(it).await,
            Request::ListQueueTags(it) => self.list_queue_tags(it).await,
            Request::TagQueue(it) => self.tag_queue(it).await,
            Request::UntagQueue(it) => self.untag_queue(it).await,
            Request::ListDeadLetterSourceQueues(it) => self.list_source_queues(it).await,
            Request::StartMessageMoveTask(it) => self.start_move_task(it).await,
            Request::ListMessageMoveTasks(it) => self.list_move_tasks(it).await,
            Request::CancelMessageMoveTask(it) => self.cancel_move_task(it).await,
        }
    }

    /// The name of the queue at `url`. Older clients leave that out, and send the request to the queue's URL.
    pub(super) fn queue_at(&self, url: &str) -> Result<String> {
        let url = if url.is_empty() { self.head.uri.path() } else { url };
        let last = url.trim_end_matches('/').rsplit('/').next().filter(|last| !last.is_empty());
        let last = last.ok_or_else(|| Error::missing("QueueUrl"))?;
        parse_queue_name(&percent_decode_str(last).decode_utf8_lossy())
    }

    pub(super) fn url(&self, queue: &str) -> String {
        format!("{}://{}/{ACCOUNT}/{queue}", self.scheme, self.host)
    }

    /// Has the region for which the request was signed.
    pub(super) fn arn(&self, queue: &str) -> String {
        let signature = Signature::read(self.head).ok();
        let region = signature.as_ref().map_or(DEFAULT_REGION, |it| &it.region);
        format!("arn:aws:sqs:{region}:{ACCOUNT}:{queue}")
    }
}

/// Whether `path` is `/ACCOUNT/QUEUE`.
pub(super) fn is_queue_path(path: &str) -> bool {
    path.trim_matches('/').split_once('/').is_some_and(|(account, queue)| {
        account.bytes().all(|byte| byte.is_ascii_digit()) && !queue.contains('/')
    })
}

/// Fails if no queue can have this name.
pub(super) fn parse_queue_name(name: &str) -> Result<String> {
    let unknown = |_| Code::QueueDoesNotExist.because(format!("there is no queue {}", quote(name)));
    field::queue(name).map_err(unknown).map(|()| name.to_owned())
}

/// The name of the queue in `arn`, which is the value of `parameter`.
pub(super) fn parse_arn<'a>(parameter: &str, arn: &'a str) -> Result<&'a str> {
    queue_in_arn(arn).ok_or_else(|| match arn {
        "" => Error::missing(parameter),
        _ => Error::invalid(format!(
            "{parameter} is {}: it must be a queue's ARN, as in arn:aws:sqs:REGION:ACCOUNT:QUEUE",
            quote(arn)
        )),
    })
}
