//! SQS's errors.

use keylane_core::limits::REASON_BYTES;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    pub code: Code,
    pub message: String,
}

macro_rules! codes {
    ($($Code:ident $status:literal $query:literal $shape:literal;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Code { $($Code,)* }

        impl Code {
            /// The HTTP status.
            pub fn status(self) -> u16 {
                match self { $(Self::$Code => $status,)* }
            }

            /// The code in the Query protocol, in the `x-amzn-query-error` header, and in a batch's results.
            pub fn name(self) -> &'static str {
                match self { $(Self::$Code => $query,)* }
            }

            /// The name in the JSON protocol, from which an SDK picks the class of its exception.
            pub fn shape(self) -> &'static str {
                match self { $(Self::$Code => $shape,)* }
            }
        }
    };
}

// The SDKs decide whether to retry by the status as well as by the code, so both are those of SQS.
codes! {
    AccessDenied 403 "AccessDenied" "AccessDeniedException";
    BatchEntryIdsNotDistinct 400 "AWS.SimpleQueueService.BatchEntryIdsNotDistinct" "BatchEntryIdsNotDistinct";
    BatchRequestTooLong 400 "AWS.SimpleQueueService.BatchRequestTooLong" "BatchRequestTooLong";
    EmptyBatchRequest 400 "AWS.SimpleQueueService.EmptyBatchRequest" "EmptyBatchRequest";
    IncompleteSignature 400 "IncompleteSignature" "IncompleteSignatureException";
    InternalFailure 500 "InternalFailure" "InternalFailure";
    InvalidAction 400 "InvalidAction" "InvalidAction";
    InvalidAttributeName 400 "InvalidAttributeName" "InvalidAttributeName";
    InvalidAttributeValue 400 "InvalidAttributeValue" "InvalidAttributeValue";
    InvalidBatchEntryId 400 "AWS.SimpleQueueService.InvalidBatchEntryId" "InvalidBatchEntryId";
    InvalidClientTokenId 403 "InvalidClientTokenId" "UnrecognizedClientException";
    InvalidMessageContents 400 "InvalidMessageContents" "InvalidMessageContents";
    InvalidParameterValue 400 "InvalidParameterValue" "InvalidParameterValueException";
    MalformedInput 400 "MalformedInput" "SerializationException";
    MessageNotInflight 400 "AWS.SimpleQueueService.MessageNotInflight" "MessageNotInflight";
    MissingAction 400 "MissingAction" "MissingAction";
    MissingAuthenticationToken 403 "MissingAuthenticationToken" "MissingAuthenticationTokenException";
    MissingParameter 400 "MissingParameter" "MissingRequiredParameterException";
    QueueDoesNotExist 400 "AWS.SimpleQueueService.NonExistentQueue" "QueueDoesNotExist";
    QueueNameExists 400 "QueueAlreadyExists" "QueueNameExists";
    ReceiptHandleIsInvalid 404 "ReceiptHandleIsInvalid" "ReceiptHandleIsInvalid";
    RequestThrottled 403 "RequestThrottled" "RequestThrottled";
    ResourceNotFound 404 "ResourceNotFoundException" "ResourceNotFoundException";
    ServiceUnavailable 503 "ServiceUnavailable" "ServiceUnavailable";
    SignatureDoesNotMatch 403 "SignatureDoesNotMatch" "InvalidSignatureException";
    TooManyEntriesInBatchRequest 400 "AWS.SimpleQueueService.TooManyEntriesInBatchRequest" "TooManyEntriesInBatchRequest";
    UnsupportedOperation 400 "AWS.SimpleQueueService.UnsupportedOperation" "UnsupportedOperation";
}

impl Code {
    /// False if the same request may succeed later. Clients repeat only those entries of a batch.
    pub fn is_senders_fault(self) -> bool {
        self.status() < 500 && self != Self::RequestThrottled
    }

    /// The `Type` of an error that fails a whole request.
    pub fn fault(self) -> &'static str {
        if self.status() < 500 { "Sender" } else { "Receiver" }
    }

    pub fn because(self, message: impl Into<String>) -> Error {
        let mut message = message.into();
        // A parser's message may quote any amount of the request.
        message.truncate(message.floor_char_boundary(REASON_BYTES));
        Error { code: self, message }
    }
}

impl Error {
    pub fn invalid(message: impl Into<String>) -> Self {
        Code::InvalidParameterValue.because(message)
    }

    pub fn missing(parameter: &str) -> Self {
        Code::MissingParameter
            .because(format!("the request must contain the parameter {parameter}"))
    }
}

/// The start of a user's text, in quotes, for an error message.
pub fn quote(text: &str) -> String {
    format!("{:?}", &text[..text.floor_char_boundary(160)])
}
