//! `SendMessage` and `SendMessageBatch`.

use std::mem::take;

use keylane_core::limits::SQS_TRACE_BYTES;

use super::{
    Code, Endpoint, Error, Reply, Result, batch,
    checks::{self, DELAY_SECONDS, MESSAGE_BYTES},
    digest::{attributes_md5, md5, sha256},
    message::{self, Attribute, GROUP_HEADER, SENDER_HEADER, TRACE_HEADER},
    protocol::{
        is_valid_text, quote,
        request::{Batch, SendMessage},
    },
    reply::{Sent, sequence_number},
};
use crate::{
    broker::sqs::{Kind, SqsQueue},
    proto as pb,
    wire::field,
};

impl Endpoint<'_> {
    pub(super) async fn send_message(&self, request: SendMessage) -> Result<Reply> {
        let queue = self.broker.sqs_queue(&self.queue_at(&request.queue_url)?).await?;
        check_fifo_ids(&queue, &request)?;
        self.send(&queue, vec![request]).await?.swap_remove(0).map(Reply::Sent)
    }

    pub(super) async fn send_message_batch(&self, request: Batch<SendMessage>) -> Result<Reply> {
        let Batch { queue_url, mut entries } = request;
        let queue = self.broker.sqs_queue(&self.queue_at(&queue_url)?).await?;
        let ids: Vec<_> = entries.iter_mut().map(|entry| take(&mut entry.id)).collect();
        batch::check_ids(&ids)?;
        let bytes: usize = entries.iter().map(size).sum();
        if bytes > MESSAGE_BYTES {
            return Err(Code::BatchRequestTooLong.because(format!(
                "the batch has {bytes} bytes, and the limit is {MESSAGE_BYTES}: send fewer messages \
                 at once"
            )));
        }
        // As in SQS, these faults fail the whole batch, and have one code.
        let checked = entries.iter().try_for_each(|entry| check_fifo_ids(&queue, entry));
        checked.map_err(|error| Error::invalid(error.message))?;
        Ok(Reply::SentBatch(ids, self.send(&queue, entries).await?))
    }

    /// Returns a result for each message.
    async fn send(
        &self,
        queue: &SqsQueue,
        messages: Vec<SendMessage>,
    ) -> Result<Vec<Result<Sent>>> {
        let (events, entries) = batch::split(messages.into_iter().map(|it| self.event(queue, it)));
        let results = match events.is_empty() {
            true => Vec::new(),
            false => self.broker.send(&queue.name, events, queue.dedup_scope).await?,
        };
        Ok(batch::merge(entries, results, |sent, result| match result.error {
            Some(error) => Err(error.into()),
            None => Ok(Sent {
                message_id: queue.message_id(result.id),
                sequence_number: (queue.kind != Kind::Standard).then(|| sequence_number(result.id)),
                ..sent
            }),
        }))
    }

    /// Checks a message, and returns its event and its digests.
    fn event(&self, queue: &SqsQueue, mut message: SendMessage) -> Result<(pb::Event, Sent)> {
        check_body(queue, &message)?;
        let delay = checks::seconds("DelaySeconds", message.delay_seconds, DELAY_SECONDS)?;
        let delay = match delay {
            Some(delay) if queue.kind != Kind::Fifo => delay,
            Some(delay) if !delay.is_zero() => {
                return Err(Error::invalid(
                    "a message in a FIFO queue cannot have DelaySeconds: set it on the queue",
                ));
            }
            _ => queue.delay,
        };
        let mut group = checks::id("MessageGroupId", message.message_group_id.take())?;
        let dedup_id = dedup_id(queue, &mut message)?;
        let trace = trace_attribute(&mut message)?;
        let attributes = message::check_attributes(message.message_attributes)?;
        let sent = Sent {
            body_md5: md5(message.message_body.as_bytes()),
            attributes_md5: attributes_md5(&attributes),
            system_attributes_md5: attributes_md5(trace.as_slice()),
            ..Sent::default()
        };

        let mut headers = message::to_headers(attributes);
        let trace = match &trace {
            Some((_, attribute)) => str::from_utf8(attribute.data.as_bytes()).ok(),
            None => self.trace_of_request(),
        };
        let unordered_group = group.take_if(|_| queue.kind == Kind::Standard);
        let extra = [
            (TRACE_HEADER, trace),
            (SENDER_HEADER, self.sender),
            (GROUP_HEADER, unordered_group.as_deref()),
        ];
        headers.extend(extra.iter().filter_map(|&(name, text)| Some((name.into(), text?.into()))));
        let event = pb::Event {
            key: group.or(unordered_group.as_deref().map(key_in_tenant)).unwrap_or_default(),
            payload: message.message_body.into(),
            headers,
            dedup_id,
            delay: (!delay.is_zero()).then(|| field::wire_duration(delay)),
            ..pb::Event::default()
        };
        Ok((event, sent))
    }

    /// The X-Ray trace that a message gets if it names none of its own.
    fn trace_of_request(&self) -> Option<&str> {
        let trace = self.head.headers.get("x-amzn-trace-id")?.to_str().ok()?;
        (1..=SQS_TRACE_BYTES).contains(&trace.len()).then_some(trace)
    }
}

/// A key of its own for a message of a standard queue, in the tenant that its group names. A tenant's name ends at the
/// first `}`, so that is escaped.
fn key_in_tenant(group: &str) -> String {
    format!("{{{}}}{:016x}", group.replace('%', "%25").replace('}', "%7D"), fastrand::u64(..))
}

/// The size that SQS's limits apply to.
fn size(message: &SendMessage) -> usize {
    let attributes = message.message_attributes.iter().map(|(name, value)| {
        let binary = value.binary_value.trim_end_matches('=').len() * 3 / 4;
        name.len() + value.data_type.len() + value.string_value.len() + binary
    });
    message.message_body.len() + attributes.sum::<usize>()
}

fn check_body(queue: &SqsQueue, message: &SendMessage) -> Result<()> {
    let (size, limit) = (size(message), queue.max_message_bytes);
    if message.message_body.is_empty() {
        Err(Error::missing("MessageBody"))
    } else if size as u64 > limit {
        Err(Error::invalid(format!(
            "the message has {size} bytes, and the queue's MaximumMessageSize is {limit}: store the \
             body elsewhere and send a reference"
        )))
    } else if !is_valid_text(&message.message_body) {
        Err(Code::InvalidMessageContents.because(
            "the body has a control character, U+FFFE or U+FFFF, which SQS does not allow: send it \
             in base64",
        ))
    } else {
        Ok(())
    }
}

fn check_fifo_ids(queue: &SqsQueue, message: &SendMessage) -> Result<()> {
    if queue.kind != Kind::Fifo {
        Ok(())
    } else if message.message_group_id.is_none() {
        Err(Error::missing("MessageGroupId"))
    } else if message.message_deduplication_id.is_none() && !queue.content_dedup {
        Err(Error::invalid(
            "a message in a FIFO queue needs a MessageDeduplicationId: give it one, or turn on the \
             queue's ContentBasedDeduplication",
        ))
    } else {
        Ok(())
    }
}

/// Empty if the message can have no duplicate.
fn dedup_id(queue: &SqsQueue, message: &mut SendMessage) -> Result<String> {
    match checks::id("MessageDeduplicationId", message.message_deduplication_id.take())? {
        Some(_) if queue.kind == Kind::Standard => Err(Error::invalid(
            "a message in a standard queue cannot have a MessageDeduplicationId: use a FIFO queue",
        )),
        Some(id) => Ok(id),
        None if queue.content_dedup => Ok(sha256(message.message_body.as_bytes())),
        None => Ok(String::new()),
    }
}

/// `AWSTraceHeader` is the only system attribute that can be sent.
fn trace_attribute(message: &mut SendMessage) -> Result<Option<(String, Attribute)>> {
    let mut trace = None;
    for (name, value) in take(&mut message.message_system_attributes) {
        let fits = value.data_type == "String" && value.string_value.len() <= SQS_TRACE_BYTES;
        if name != "AWSTraceHeader" || !fits {
            return Err(Error::invalid(format!(
                "the system attribute {} cannot be sent: send only AWSTraceHeader, as a String of \
                 up to {SQS_TRACE_BYTES} bytes",
                quote(&name)
            )));
        }
        let attribute = Attribute::from_request(&name, value)?;
        trace = Some((name, attribute));
    }
    Ok(trace)
}
