//! The actions and their parameters, as AWS's service model names them.
//!
//! A required parameter that is absent is decoded as empty, and the action reports it. Unknown parameters are
//! ignored, as SQS does.

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer};

use super::{Code, Error, Result, quote};

macro_rules! actions {
    ($($Action:ident($Parameters:ty),)*) => {
        #[derive(Debug, PartialEq)]
        pub enum Request { $($Action($Parameters),)* }

        impl Request {
            pub(super) fn read<'de>(action: &str, parameters: impl Deserializer<'de>) -> Result<Self> {
                let request = match action {
                    $(stringify!($Action) => Deserialize::deserialize(parameters).map(Self::$Action),)*
                    _ => return Err(unknown_action(action)),
                };
                request.map_err(|cause| {
                    Code::MalformedInput.because(format!("the parameters of {action} cannot be read: {cause}"))
                })
            }

            pub fn action(&self) -> &'static str {
                match self { $(Self::$Action(_) => stringify!($Action),)* }
            }

            /// The call's name in metrics and traces.
            pub fn metric_name(&self) -> &'static str {
                match self { $(Self::$Action(_) => concat!("sqs.", stringify!($Action)),)* }
            }
        }
    };
}

actions! {
    SendMessage(SendMessage),
    SendMessageBatch(Batch<SendMessage>),
    ReceiveMessage(ReceiveMessage),
    DeleteMessage(ChangeMessage),
    DeleteMessageBatch(Batch<ChangeMessage>),
    ChangeMessageVisibility(ChangeMessage),
    ChangeMessageVisibilityBatch(Batch<ChangeMessage>),
    CreateQueue(CreateQueue),
    GetQueueUrl(GetQueueUrl),
    ListQueues(ListQueues),
    GetQueueAttributes(GetQueueAttributes),
    SetQueueAttributes(SetQueueAttributes),
    PurgeQueue(OnQueue),
    DeleteQueue(OnQueue),
    ListQueueTags(OnQueue),
    TagQueue(TagQueue),
    UntagQueue(UntagQueue),
    ListDeadLetterSourceQueues(ListQueues),
    StartMessageMoveTask(StartMessageMoveTask),
    ListMessageMoveTasks(ListMessageMoveTasks),
    CancelMessageMoveTask(CancelMessageMoveTask),
}

fn unknown_action(action: &str) -> Error {
    match action {
        "AddPermission" | "RemovePermission" => Code::UnsupportedOperation.because(format!(
            "{action} is not supported, because Keylane has no IAM policies: give each client a \
             token with `keylane token create --sqs`"
        )),
        _ => Code::InvalidAction.because(format!("SQS has no action {}", quote(action))),
    }
}

macro_rules! parameters {
    ($($(#[$meta:meta])* struct $Name:ident $(<$T:ident>)? {
        $($(#[$field_meta:meta])* $field:ident: $Type:ty,)*
    })*) => {$(
        #[derive(Debug, Default, PartialEq, Deserialize)]
        $(#[$meta])*
        #[serde(default, rename_all = "PascalCase", expecting = "an object")]
        pub struct $Name $(<$T: Default>)? {
            $($(#[$field_meta])* #[serde(deserialize_with = "null_as_absent")] pub $field: $Type,)*
        }
    )*};
}

/// Some SDKs write `null` for a parameter that is not set.
fn null_as_absent<'de, D: Deserializer<'de>, T: Default + Deserialize<'de>>(
    value: D,
) -> Result<T, D::Error> {
    Option::deserialize(value).map(Option::unwrap_or_default)
}

parameters! {
    #[serde(bound = "T: Deserialize<'de>")]
    struct Batch<T> {
        queue_url: String,
        entries: Vec<T>,
    }

    /// A whole request, which has a `queue_url`, or an entry of a batch, which has an `id`.
    struct SendMessage {
        queue_url: String,
        id: String,
        message_body: String,
        delay_seconds: Option<i64>,
        message_attributes: BTreeMap<String, AttributeValue>,
        message_system_attributes: BTreeMap<String, AttributeValue>,
        message_deduplication_id: Option<String>,
        message_group_id: Option<String>,
    }

    struct AttributeValue {
        data_type: String,
        string_value: String,
        /// In base64.
        binary_value: String,
        string_list_values: Vec<String>,
        binary_list_values: Vec<String>,
    }

    struct ReceiveMessage {
        queue_url: String,
        /// The older name of `message_system_attribute_names`.
        attribute_names: Vec<String>,
        message_system_attribute_names: Vec<String>,
        message_attribute_names: Vec<String>,
        max_number_of_messages: Option<i64>,
        visibility_timeout: Option<i64>,
        wait_time_seconds: Option<i64>,
        receive_request_attempt_id: Option<String>,
    }

    /// A delete or a change of visibility. Like [`SendMessage`], it is a whole request or an entry of a batch.
    struct ChangeMessage {
        queue_url: String,
        id: String,
        receipt_handle: String,
        visibility_timeout: Option<i64>,
    }

    struct CreateQueue {
        queue_name: String,
        attributes: BTreeMap<String, String>,
        #[serde(alias = "tags")]
        tags: BTreeMap<String, String>,
    }

    struct GetQueueUrl {
        queue_name: String,
    }

    /// All queues, or those whose dead letters go to `queue_url`.
    struct ListQueues {
        queue_url: String,
        queue_name_prefix: String,
        next_token: String,
        max_results: Option<i64>,
    }

    struct GetQueueAttributes {
        queue_url: String,
        attribute_names: Vec<String>,
    }

    struct SetQueueAttributes {
        queue_url: String,
        attributes: BTreeMap<String, String>,
    }

    struct OnQueue {
        queue_url: String,
    }

    struct TagQueue {
        queue_url: String,
        tags: BTreeMap<String, String>,
    }

    struct UntagQueue {
        queue_url: String,
        tag_keys: Vec<String>,
    }

    struct StartMessageMoveTask {
        source_arn: String,
        destination_arn: String,
        max_number_of_messages_per_second: Option<i64>,
    }

    struct ListMessageMoveTasks {
        source_arn: String,
        max_results: Option<i64>,
    }

    struct CancelMessageMoveTask {
        task_handle: String,
    }
}
