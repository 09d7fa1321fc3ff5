//! Validates the user's librdkafka settings, and holds what the source's Kafka clients share.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use rdkafka::{
    ClientConfig,
    config::RDKafkaLogLevel,
    consumer::{BaseConsumer, ConsumerContext},
    error::{KafkaError, RDKafkaErrorCode as Code},
};
use tracing::warn;

use super::{Error, Options};

/// The timeout for a request to the brokers.
pub(super) const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
/// Default settings, which the user may override.
const DEFAULTS: [(&str, &str); 6] = [
    ("client.id", "keylane"),
    ("auto.offset.reset", "earliest"),
    ("auto.commit.interval.ms", "1000"),
    // Unlike Java's consumer, librdkafka would pass on a record that the broker's disk has damaged.
    ("check.crcs", "true"),
    // After its prefetch buffer has been full, librdkafka would otherwise idle for a second.
    ("fetch.queue.backoff.ms", "10"),
    // The group would otherwise take five minutes to notice a new partition or a recreated topic.
    ("topic.metadata.refresh.interval.ms", "10000"),
];

/// Where a new group starts.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Reset {
    Earliest,
    Latest,
    Error,
}

pub(super) struct Settings {
    pub config: ClientConfig,
    pub reset: Reset,
    /// If `None`, offsets are committed only at a rebalance and when the source stops.
    pub commit_every: Option<Duration>,
    pub log: Arc<ClientLog>,
}

impl Settings {
    pub fn new(options: &Options) -> Result<Self, Error> {
        let group = options.group();
        let fixed = [
            ("bootstrap.servers", options.brokers.as_str()),
            ("group.id", group.as_str()),
            ("enable.auto.commit", "false"),
            ("enable.auto.offset.store", "false"),
        ];
        let mut config = ClientConfig::new();
        for (name, value) in DEFAULTS.into_iter().chain(fixed) {
            config.set(name, value);
        }
        for (name, value) in &options.settings {
            if name == "metadata.broker.list" || fixed.iter().any(|(fixed, _)| fixed == name) {
                return Err(Error::Setting(format!("the source sets {name} itself: leave it out")));
            }
            // This setting has two names. Use one, so that the source can override it.
            config.set(name.replace("topic.auto.offset.reset", "auto.offset.reset"), value);
        }
        let is_debug = config.get("debug").is_some();
        let level = if is_debug { RDKafkaLogLevel::Debug } else { RDKafkaLogLevel::Warning };
        config.set_log_level(level);

        let invalid = |message: &str| Error::Setting(message.into());
        let reset = config.get("auto.offset.reset").unwrap_or_default().to_lowercase();
        let reset = match reset.as_str() {
            "earliest" | "smallest" | "beginning" => Reset::Earliest,
            "latest" | "largest" | "end" => Reset::Latest,
            "error" => Reset::Error,
            _ => return Err(invalid("auto.offset.reset must be earliest, latest or error")),
        };
        let millis = config.get("auto.commit.interval.ms").and_then(|it| it.parse().ok());
        let millis = millis.ok_or_else(|| invalid("auto.commit.interval.ms must be a number"))?;
        let commit_every = (millis > 0).then(|| Duration::from_millis(millis));
        let log = Arc::new(ClientLog { is_debug, last: Mutex::default() });
        Ok(Self { config, reset, commit_every, log })
    }

    /// Creates a consumer with the user's settings and then `overrides`.
    pub fn consumer<C: ConsumerContext>(
        &self,
        overrides: &[(&str, &str)],
        level: RDKafkaLogLevel,
        context: C,
    ) -> Result<BaseConsumer<C>, Error> {
        let mut config = self.config.clone();
        for (name, value) in overrides {
            config.set(*name, *value);
        }
        config.set_log_level(level).create_with_context(context).map_err(|error| match error {
            // Leave out the value, which may be a password.
            KafkaError::ClientConfig(_, why, name, _) => {
                Error::Setting(format!("librdkafka refuses the setting {name:?}: {why}"))
            }
            other => Error::Setting(format!("librdkafka refuses its settings: {other}")),
        })
    }
}

/// Forwards librdkafka's log lines and errors to `tracing`.
pub(super) struct ClientLog {
    is_debug: bool,
    /// The last error, so that repeats of it are not logged.
    last: Mutex<String>,
}

impl ClientLog {
    pub fn line(&self, level: RDKafkaLogLevel, facility: &str, message: &str) {
        let is_wanted = self.is_debug || level as i32 <= RDKafkaLogLevel::Warning as i32;
        // A failed connection is also reported as an error, so skip its log line.
        if is_wanted && facility != "FAIL" {
            warn!("Kafka: {message:?}");
        }
    }

    pub fn error(&self, error: &KafkaError, reason: &str) {
        let error = error.to_string();
        if std::mem::replace(&mut *self.last.lock(), error.clone()) != error {
            warn!("Kafka: {reason:?}");
        }
    }
}

/// Whether the source must stop after this error. librdkafka recovers from most errors by itself.
/// After these it would stall, or skip records that it could not decode.
pub(super) fn is_fatal(error: &KafkaError) -> bool {
    match error {
        KafkaError::PartitionEOF(_) => false,
        KafkaError::MessageConsumption(code) => matches!(
            code,
            Code::BadMessage
                | Code::BadCompression
                | Code::NotImplemented
                | Code::GroupAuthorizationFailed
                | Code::TopicAuthorizationFailed
                | Code::Fatal
        ),
        _ => true,
    }
}
