//! `ReceiveMessage`.

use std::{collections::BTreeMap, time::SystemTime};

use super::{
    Endpoint, Reply, Result,
    checks::{self, BATCH_ENTRIES, VISIBILITY_SECONDS, WAIT_SECONDS},
    digest::{attributes_md5, md5},
    endpoint::ACCOUNT,
    message::{self, Attribute, ENCODING_ATTRIBUTE, GROUP_HEADER, SENDER_HEADER, TRACE_HEADER},
    protocol::request::ReceiveMessage,
    receipt::Receipt,
    reply::{Message, sequence_number},
};
use crate::broker::{
    Receive, Received,
    sqs::{Kind, SqsQueue, Trail, unix_millis},
};

impl Endpoint<'_> {
    pub(super) async fn receive_message(&self, mut request: ReceiveMessage) -> Result<Reply> {
        let queue = self.broker.sqs_queue(&self.queue_at(&request.queue_url)?).await?;
        let most = BATCH_ENTRIES as u32;
        let count =
            checks::number("MaxNumberOfMessages", request.max_number_of_messages, 1..=most)?;
        let wait = checks::seconds("WaitTimeSeconds", request.wait_time_seconds, WAIT_SECONDS)?;
        let visibility =
            checks::seconds("VisibilityTimeout", request.visibility_timeout, VISIBILITY_SECONDS)?;
        let attempt_id = request.receive_request_attempt_id.take();
        let attempt_id = attempt_id.filter(|id| !id.is_empty() && queue.kind != Kind::Standard);
        let attempt_id = checks::id("ReceiveRequestAttemptId", attempt_id)?;
        let may_be_repeated = attempt_id.is_some();
        let receive = Receive {
            queue: queue.name.clone(),
            max_events: count.unwrap_or(1),
            wait: wait.unwrap_or(queue.wait),
            visibility: visibility.unwrap_or(queue.visibility_timeout),
            attempt_id: attempt_id.unwrap_or_default(),
        };
        let received = self.broker.receive_with_redrive(&queue, receive).await?;

        request.message_system_attribute_names.append(&mut request.attribute_names);
        let now = (!may_be_repeated).then(|| unix_millis(SystemTime::now()));
        let messages = received.into_iter().map(|it| self.message(&queue, &request, it, now));
        Ok(Reply::Messages(messages.collect()))
    }

    fn message(
        &self,
        queue: &SqsQueue,
        request: &ReceiveMessage,
        received: Received,
        now: Option<u64>,
    ) -> Message {
        let (trail, names) = (queue.trail(&received), &request.message_system_attribute_names);
        let mut system_attributes = Vec::new();
        if !names.is_empty() {
            system_attributes = self.system_attributes(queue, &received, &trail);
            system_attributes.retain(|(name, _)| names.iter().any(|it| it == name || it == "All"));
        }

        let Received { key, token, event, .. } = received;
        let (mut attributes, patterns) = (BTreeMap::new(), &request.message_attribute_names);
        if !patterns.is_empty() {
            attributes = message::from_headers(&event.headers, &event.r#type);
            attributes.retain(|name, _| patterns.iter().any(|pattern| selects(pattern, name)));
        }
        let (body, is_encoded) = message::to_body(&event.payload);
        if is_encoded {
            // Whether asked for or not, or the consumer would take the base64 for the payload.
            attributes.insert(ENCODING_ATTRIBUTE.into(), Attribute::string("base64".into()));
        }
        let attributes = Vec::from_iter(attributes);
        let receipt = Receipt { key, id: event.id, token, received: now };
        Message {
            id: trail.message_id,
            receipt_handle: receipt.to_handle(&queue.name),
            body_md5: md5(body.as_bytes()),
            body,
            system_attributes,
            attributes_md5: attributes_md5(&attributes),
            attributes,
        }
    }

    fn system_attributes(
        &self,
        queue: &SqsQueue,
        received: &Received,
        trail: &Trail,
    ) -> Vec<(&'static str, String)> {
        let Received { key, event, .. } = received;
        let header = |name| event.headers.get(name).cloned();
        let unless_empty = |text: &String| (!text.is_empty()).then(|| text.clone());
        // Consumers of a FIFO queue rely on a group, and an event without a key is in one of its own.
        let own_group = || (queue.kind == Kind::Fifo).then(|| trail.message_id.clone());
        let is_ordered = queue.kind != Kind::Standard;
        let attributes = [
            ("SenderId", header(SENDER_HEADER).or_else(|| Some(ACCOUNT.into()))),
            ("SentTimestamp", Some(trail.sent.to_string())),
            ("ApproximateReceiveCount", Some(trail.receives.to_string())),
            ("ApproximateFirstReceiveTimestamp", Some(trail.first_receive.to_string())),
            (
                "MessageGroupId",
                header(GROUP_HEADER).or_else(|| unless_empty(key)).or_else(own_group),
            ),
            ("MessageDeduplicationId", unless_empty(&event.dedup_id).filter(|_| is_ordered)),
            ("SequenceNumber", is_ordered.then(|| sequence_number(event.id))),
            ("AWSTraceHeader", header(TRACE_HEADER)),
            ("DeadLetterQueueSourceArn", trail.source.as_ref().map(|queue| self.arn(queue))),
        ];
        let present = attributes.into_iter().filter_map(|(name, text)| Some((name, text?)));
        present.map(|(name, text)| (name, message::to_valid_text(text))).collect()
    }
}

/// Whether an entry of `MessageAttributeNames` asks for the attribute `name`.
fn selects(pattern: &str, name: &str) -> bool {
    match pattern.strip_suffix(".*").or_else(|| pattern.strip_suffix('*')) {
        Some(prefix) => name.starts_with(prefix),
        None => pattern == name || pattern == "All",
    }
}
