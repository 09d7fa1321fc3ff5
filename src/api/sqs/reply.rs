//! The results of the actions, and the names of their fields.

use base64::{Engine, prelude::BASE64_STANDARD};

use super::{
    Result,
    change::Change,
    message::{Attribute, AttributeData},
    protocol::Writer,
};
use crate::broker::sqs::MoveTask;

pub enum Reply {
    /// The action has no result.
    Done,
    Sent(Sent),
    /// The entries' ids, and a result for each.
    SentBatch(Vec<String>, Vec<Result<Sent>>),
    ChangedBatch(Change, Vec<String>, Vec<Result<()>>),
    Messages(Vec<Message>),
    QueueUrl(String),
    Queues(QueuePage),
    SourceQueues(QueuePage),
    Attributes(Vec<(&'static str, String)>),
    Tags(Vec<(String, String)>),
    TaskStarted {
        handle: String,
    },
    TaskCancelled {
        moved: u64,
    },
    /// Each task comes with its handle, if it is running.
    Tasks {
        source_arn: String,
        tasks: Vec<(MoveTask, Option<String>)>,
    },
}

#[derive(Default)]
pub struct Sent {
    pub message_id: String,
    pub body_md5: String,
    pub attributes_md5: Option<String>,
    pub system_attributes_md5: Option<String>,
    pub sequence_number: Option<String>,
}

pub struct Message {
    pub id: String,
    pub receipt_handle: String,
    pub body: String,
    pub body_md5: String,
    pub system_attributes: Vec<(&'static str, String)>,
    pub attributes: Vec<(String, Attribute)>,
    pub attributes_md5: Option<String>,
}

pub struct QueuePage {
    pub urls: Vec<String>,
    pub next_token: Option<String>,
}

/// An event's id, padded to the length that SQS gives so that it also sorts as text.
pub fn sequence_number(id: u64) -> String {
    format!("{id:020}")
}

impl Reply {
    pub(super) fn write(&self, out: &mut Writer) {
        match self {
            Self::Done => {}
            Self::Sent(sent) => sent.write(out),
            Self::SentBatch(ids, results) => {
                write_batch(out, "SendMessageBatchResultEntry", ids, results, Sent::write);
            }
            Self::ChangedBatch(change, ids, results) => {
                let entry_name = match change {
                    Change::Delete => "DeleteMessageBatchResultEntry",
                    Change::Visibility => "ChangeMessageVisibilityBatchResultEntry",
                };
                write_batch(out, entry_name, ids, results, |(), _| {});
            }
            // SQS leaves these two lists out when they are empty, and programs test for that.
            Self::Messages(messages) if messages.is_empty() => {}
            Self::Queues(page) if page.urls.is_empty() => {}
            Self::Messages(messages) => {
                out.objects(("Messages", "Message"), messages, |out, message| message.write(out));
            }
            Self::Queues(page) => page.write(out, "QueueUrls"),
            Self::SourceQueues(page) => page.write(out, "queueUrls"),
            Self::QueueUrl(url) => out.text("QueueUrl", url),
            Self::Attributes(attributes) => write_attributes(out, attributes),
            Self::Tags(tags) => {
                out.map(("Tags", "Tag", "Key"), tags, |out, name, text| out.text(name, text));
            }
            Self::TaskStarted { handle } => out.text("TaskHandle", handle),
            Self::TaskCancelled { moved } => out.literal("ApproximateNumberOfMessagesMoved", moved),
            Self::Tasks { source_arn, tasks } => {
                let names = ("Results", "ListMessageMoveTasksResultEntry");
                out.objects(names, tasks, |out, (task, handle)| {
                    out.optional_text("TaskHandle", handle.as_deref());
                    out.text("SourceArn", source_arn);
                    write_task(out, task);
                });
            }
        }
    }
}

impl Sent {
    fn write(&self, out: &mut Writer) {
        out.text("MessageId", &self.message_id);
        out.text("MD5OfMessageBody", &self.body_md5);
        out.optional_text("MD5OfMessageAttributes", self.attributes_md5.as_deref());
        out.optional_text("MD5OfMessageSystemAttributes", self.system_attributes_md5.as_deref());
        out.optional_text("SequenceNumber", self.sequence_number.as_deref());
    }
}

impl Message {
    fn write(&self, out: &mut Writer) {
        out.text("MessageId", &self.id);
        out.text("ReceiptHandle", &self.receipt_handle);
        out.text("MD5OfBody", &self.body_md5);
        out.text("Body", &self.body);
        write_attributes(out, &self.system_attributes);
        out.optional_text("MD5OfMessageAttributes", self.attributes_md5.as_deref());
        let names = ("MessageAttributes", "MessageAttribute", "Name");
        out.map(names, &self.attributes, |out, name, Attribute { data_type, data }| {
            out.object(name, |out| {
                match data {
                    AttributeData::Text(text) => out.text("StringValue", text),
                    AttributeData::Binary(it) => {
                        out.text("BinaryValue", &BASE64_STANDARD.encode(it))
                    }
                }
                out.text("DataType", data_type);
            });
        });
    }
}

impl QueuePage {
    fn write(&self, out: &mut Writer, name: &str) {
        out.texts((name, "QueueUrl"), &self.urls);
        out.optional_text("NextToken", self.next_token.as_deref());
    }
}

fn write_attributes(out: &mut Writer, attributes: &[(&str, String)]) {
    out.map(("Attributes", "Attribute", "Name"), attributes, |out, name, it| out.text(name, it));
}

fn write_batch<T>(
    out: &mut Writer,
    entry_name: &str,
    ids: &[String],
    results: &[Result<T>],
    write: impl Fn(&T, &mut Writer),
) {
    let entries = || ids.iter().zip(results);
    let successful = entries().filter_map(|(id, result)| Some((id, result.as_ref().ok()?)));
    out.objects(("Successful", entry_name), successful, |out, (id, result)| {
        out.text("Id", id);
        write(result, out);
    });
    let failed = entries().filter_map(|(id, result)| Some((id, result.as_ref().err()?)));
    out.objects(("Failed", "BatchResultErrorEntry"), failed, |out, (id, error)| {
        out.text("Id", id);
        out.literal("SenderFault", error.code.is_senders_fault());
        out.text("Code", error.code.name());
        out.text("Message", &error.message);
    });
}

fn write_task(out: &mut Writer, task: &MoveTask) {
    out.text("Status", task.status.name());
    out.optional_text("DestinationArn", task.destination.as_deref());
    if let Some(rate) = task.rate {
        out.literal("MaxNumberOfMessagesPerSecond", rate);
    }
    out.literal("ApproximateNumberOfMessagesMoved", task.moved);
    out.literal("ApproximateNumberOfMessagesToMove", task.to_move);
    out.optional_text("FailureReason", task.failure.as_deref());
    out.literal("StartedTimestamp", task.started);
}
