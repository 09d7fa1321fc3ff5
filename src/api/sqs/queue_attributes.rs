//! Converts between a queue's SQS attributes and its settings.

use std::{collections::BTreeMap, ops::RangeInclusive, time::Duration};

use keylane_core::limits::{KIB, LABEL_VALUE_BYTES};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    Code, Error, Result,
    checks::{DELAY_SECONDS, MESSAGE_BYTES, VISIBILITY_SECONDS, WAIT_SECONDS},
    endpoint::parse_arn,
    protocol::quote,
};
use crate::{
    broker::{
        DedupScope,
        sqs::{Kind, Settings, Sources, SqsQueue, is_fifo, queue_in_arn, setting},
    },
    proto as pb,
};

const RETENTION_SECONDS: RangeInclusive<u32> = 60..=1_209_600;
const MESSAGE_SIZES: RangeInclusive<u32> = KIB as u32..=MESSAGE_BYTES as u32;
const RECEIVE_COUNTS: RangeInclusive<u32> = 1..=1000;
/// The queues in a `RedriveAllowPolicy`.
const ALLOWED_SOURCES: usize = 10;

pub const FIFO_ONLY: [&str; 4] =
    ["FifoQueue", "ContentBasedDeduplication", "DeduplicationScope", "FifoThroughputLimit"];

/// Whether any queue can be asked for this attribute.
pub fn is_known(name: &str) -> bool {
    matches!(
        name,
        "ApproximateNumberOfMessages"
            | "ApproximateNumberOfMessagesDelayed"
            | "ApproximateNumberOfMessagesNotVisible"
            | "CreatedTimestamp"
            | "DelaySeconds"
            | "KmsDataKeyReusePeriodSeconds"
            | "KmsMasterKeyId"
            | "LastModifiedTimestamp"
            | "MaximumMessageSize"
            | "MessageRetentionPeriod"
            | "Policy"
            | "QueueArn"
            | "ReceiveMessageWaitTimeSeconds"
            | "RedriveAllowPolicy"
            | "RedrivePolicy"
            | "SqsManagedSseEnabled"
            | "VisibilityTimeout"
    )
}

pub fn unknown(name: &str) -> Error {
    Code::InvalidAttributeName.because(match name {
        _ if FIFO_ONLY.contains(&name) => format!("only a FIFO queue has the attribute {name}"),
        _ if is_known(name) => format!("the attribute {name} cannot be set"),
        _ => format!("a queue has no attribute {}", quote(name)),
    })
}

/// The attributes that follow from a queue's settings. `arn` gives the ARN for a queue's name.
pub fn from_settings(
    queue: &SqsQueue,
    arn: impl Fn(&str) -> String,
) -> Vec<(&'static str, String)> {
    let seconds = |span: Duration| span.as_secs().to_string();
    let longest_retention = Duration::from_secs((*RETENTION_SECONDS.end()).into());
    let created = queue.created.unwrap_or_default();
    let mut attributes = vec![
        ("QueueArn", arn(&queue.name)),
        ("CreatedTimestamp", (created / 1000).to_string()),
        ("LastModifiedTimestamp", (queue.modified.unwrap_or(created) / 1000).to_string()),
        ("VisibilityTimeout", seconds(queue.visibility_timeout)),
        ("MaximumMessageSize", queue.max_message_bytes.to_string()),
        ("MessageRetentionPeriod", seconds(queue.retention.unwrap_or(longest_retention))),
        ("DelaySeconds", seconds(queue.delay)),
        ("ReceiveMessageWaitTimeSeconds", seconds(queue.wait)),
        ("SqsManagedSseEnabled", false.to_string()),
    ];
    // An operator may have given a plain name.
    let as_arn = |it: &String| if queue_in_arn(it).is_some() { it.clone() } else { arn(it) };
    if let Some(target) = &queue.dead_letter_queue {
        let policy =
            json!({"deadLetterTargetArn": as_arn(target), "maxReceiveCount": queue.max_receives});
        attributes.push(("RedrivePolicy", policy.to_string()));
    }
    if let Some(sources) = &queue.dead_letter_sources {
        let policy = match sources {
            Sources::All => json!({"redrivePermission": "allowAll"}),
            Sources::None => json!({"redrivePermission": "denyAll"}),
            Sources::Only(queues) => {
                let arns = Vec::from_iter(queues.iter().map(as_arn));
                json!({"redrivePermission": "byQueue", "sourceQueueArns": arns})
            }
        };
        attributes.push(("RedriveAllowPolicy", policy.to_string()));
    }
    if queue.kind == Kind::Fifo {
        let scope = if queue.dedup_scope == DedupScope::Key { "messageGroup" } else { "queue" };
        let limit = if queue.throughput_per_key { "perMessageGroupId" } else { "perQueue" };
        attributes.extend([
            ("FifoQueue", true.to_string()),
            ("ContentBasedDeduplication", queue.content_dedup.to_string()),
            ("DeduplicationScope", scope.into()),
            ("FifoThroughputLimit", limit.into()),
        ]);
    }
    attributes
}

pub fn counts(queue: &pb::Queue) -> [(&'static str, String); 3] {
    let visible = queue.pending.saturating_sub(queue.in_flight + queue.delayed);
    [
        ("ApproximateNumberOfMessages", visible.to_string()),
        ("ApproximateNumberOfMessagesNotVisible", queue.in_flight.to_string()),
        ("ApproximateNumberOfMessagesDelayed", queue.delayed.to_string()),
    ]
}

/// The changes of settings that give `queue` these attributes.
pub fn to_settings(queue: &str, attributes: &BTreeMap<String, String>) -> Result<Settings> {
    let (mut settings, is_fifo) = (Settings::new(), is_fifo(queue));
    let mut set = |name: &str, value: String| drop(settings.insert(name.into(), value));
    for (name, text) in attributes {
        let seconds = |range| number(name, text, range).map(|number| format!("{number}s"));
        let queue_or_key = |queue, key| match text.as_str() {
            text if text == queue => Ok("queue".to_owned()),
            text if text == key => Ok("key".to_owned()),
            _ => Err(invalid_value(name, text, &format!("{queue} or {key}"))),
        };
        match name.as_str() {
            "DelaySeconds" => set(setting::DELAY, seconds(DELAY_SECONDS)?),
            "MessageRetentionPeriod" => set(setting::RETENTION, seconds(RETENTION_SECONDS)?),
            "ReceiveMessageWaitTimeSeconds" => set(setting::WAIT, seconds(WAIT_SECONDS)?),
            "VisibilityTimeout" => set(setting::VISIBILITY_TIMEOUT, seconds(VISIBILITY_SECONDS)?),
            "MaximumMessageSize" => {
                set(setting::MAX_MESSAGE_SIZE, format!("{}B", number(name, text, MESSAGE_SIZES)?));
            }
            "RedrivePolicy" => {
                let (target, max_receives) = redrive_policy(text)?;
                set(setting::DEAD_LETTER_QUEUE, target);
                set(setting::MAX_RECEIVES, max_receives);
            }
            "RedriveAllowPolicy" => set(setting::DEAD_LETTER_SOURCES, allowed_sources(text)?),
            "FifoQueue" if boolean(name, text)? == is_fifo => {}
            "FifoQueue" if is_fifo => {
                return Err(invalid_value(name, text, "true in a FIFO queue"));
            }
            "ContentBasedDeduplication" if is_fifo => {
                set(setting::CONTENT_DEDUP, boolean(name, text)?.to_string());
            }
            "DeduplicationScope" if is_fifo => {
                set(setting::DEDUP_SCOPE, queue_or_key("queue", "messageGroup")?);
            }
            "FifoThroughputLimit" if is_fifo => {
                set(setting::THROUGHPUT_LIMIT, queue_or_key("perQueue", "perMessageGroupId")?);
            }
            // These values turn off what Keylane does not have.
            "Policy" | "KmsMasterKeyId" if text.is_empty() => {}
            "SqsManagedSseEnabled" if !boolean(name, text)? => {}
            "Policy" => {
                return Err(Code::UnsupportedOperation.because(
                    "the attribute Policy is not supported, because Keylane has no IAM policies: \
                     leave it out, and give each client a token with `keylane token create --sqs`",
                ));
            }
            "KmsMasterKeyId" | "KmsDataKeyReusePeriodSeconds" | "SqsManagedSseEnabled" => {
                return Err(Code::UnsupportedOperation.because(format!(
                    "the attribute {name} is not supported, because Keylane has no KMS and does not \
                     encrypt what it stores: leave it out, and encrypt the server's disk"
                )));
            }
            _ => return Err(unknown(name)),
        }
    }
    Ok(settings)
}

/// Checks the attributes that depend on each other.
pub fn check(queue: &SqsQueue) -> Result<()> {
    let fault = match queue.dedup_scope {
        DedupScope::Key => return Ok(()),
        _ if queue.throughput_per_key => "FifoThroughputLimit is perMessageGroupId",
        _ if queue.shards > 1 => "the queue has several shards",
        _ => return Ok(()),
    };
    let message = format!("DeduplicationScope must be messageGroup, because {fault}");
    Err(Code::InvalidAttributeValue.because(message))
}

/// Returns the values of two settings: the dead-letter queue, and the number of receives.
fn redrive_policy(text: &str) -> Result<(String, String)> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase", deny_unknown_fields)]
    struct Policy {
        dead_letter_target_arn: String,
        /// A number, or a string with a number in it.
        max_receive_count: Option<Value>,
    }

    let Some(policy) = read_policy::<Policy>("RedrivePolicy", text)? else {
        return Ok((setting::DEFAULT.into(), setting::DEFAULT.into()));
    };
    parse_arn("RedrivePolicy's deadLetterTargetArn", &policy.dead_letter_target_arn)?;
    let count = policy.max_receive_count.map(|count| {
        let count = count.as_str().map_or_else(|| count.to_string(), str::to_owned);
        let count = number("RedrivePolicy's maxReceiveCount", &count, RECEIVE_COUNTS);
        count.map_err(|it| Error::invalid(it.message))
    });
    let count = count.transpose()?.map_or(setting::DEFAULT.into(), |count| count.to_string());
    Ok((policy.dead_letter_target_arn, count))
}

fn allowed_sources(text: &str) -> Result<String> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase", deny_unknown_fields)]
    struct Policy {
        redrive_permission: String,
        source_queue_arns: Option<Vec<String>>,
    }

    let Some(policy) = read_policy::<Policy>("RedriveAllowPolicy", text)? else {
        return Ok(setting::DEFAULT.into());
    };
    let arns = policy.source_queue_arns.unwrap_or_default();
    arns.iter().try_for_each(|arn| parse_arn("an entry of sourceQueueArns", arn).map(drop))?;
    match (policy.redrive_permission.as_str(), arns.len()) {
        ("allowAll", 0) => Ok("all".into()),
        ("denyAll", 0) => Ok("none".into()),
        ("byQueue", 1..=ALLOWED_SOURCES) => Ok(arns.join(",")),
        _ => Err(Error::invalid(format!(
            "RedriveAllowPolicy needs the redrivePermission allowAll, denyAll, or byQueue with 1 to \
             {ALLOWED_SOURCES} sourceQueueArns"
        ))),
    }
}

/// Returns `None` for the empty text, which removes a policy.
fn read_policy<'a, T: Deserialize<'a>>(name: &str, text: &'a str) -> Result<Option<T>> {
    if text.len() > LABEL_VALUE_BYTES {
        return Err(Error::invalid(format!("{name} is too long to be a policy")));
    }
    let invalid = |cause| Error::invalid(format!("{name} is not a valid policy: {cause}"));
    (!text.is_empty()).then(|| serde_json::from_str(text).map_err(invalid)).transpose()
}

fn number(name: &str, text: &str, range: RangeInclusive<u32>) -> Result<u32> {
    let valid = text.parse().ok().filter(|number| range.contains(number));
    valid.ok_or_else(|| {
        invalid_value(name, text, &format!("from {} to {}", range.start(), range.end()))
    })
}

pub fn boolean(name: &str, text: &str) -> Result<bool> {
    text.to_ascii_lowercase().parse().map_err(|_| invalid_value(name, text, "true or false"))
}

fn invalid_value(name: &str, text: &str, expected: &str) -> Error {
    Code::InvalidAttributeValue.because(format!("{name} is {}: it must be {expected}", quote(text)))
}
