//! The user's librdkafka settings, checked, and what the source's Kafka clients have in common.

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

/// For a question to the brokers.
pub(super) const ANSWER_WAIT: Duration = Duration::from_secs(10);
/// Those that a user may change.
const DEFAULTS: [(&str, &str); 5] = [
    ("client.id", "keylane"),
    ("auto.offset.reset", "earliest"),
    ("auto.commit.interval.ms", "1000"),
    // After its prefetch buffer has been full, librdkafka would otherwise idle for a second.
    ("fetch.queue.backoff.ms", "10"),
    // The group would otherwise take five minutes to notice a new partition, or a topic made again.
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
    /// With none, offsets are committed only at a rebalance and at the end.
    pub commit_every: Option<Duration>,
    pub log: Arc<Log>,
}

impl Settings {
    pub fn new(options: &Options) -> Result<Self, Error> {
        let fixed = [
            ("bootstrap.servers", options.brokers.as_str()),
            ("group.id", options.group.as_str()),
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
            // librdkafka knows this one by two names, and the source's own value must win.
            config.set(name.replace("topic.auto.offset.reset", "auto.offset.reset"), value);
        }
        let debugs = config.get("debug").is_some();
        config.set_log_level(if debugs {
            RDKafkaLogLevel::Debug
        } else {
            RDKafkaLogLevel::Warning
        });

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
        Ok(Self {
            config,
            reset,
            commit_every,
            log: Arc::new(Log { debugs, last: Mutex::default() }),
        })
    }

    /// A consumer with the user's settings, and these on top.
    pub fn consumer<C: ConsumerContext>(
        &self,
        own: &[(&str, &str)],
        level: RDKafkaLogLevel,
        context: C,
    ) -> Result<BaseConsumer<C>, Error> {
        let mut config = self.config.clone();
        for (name, value) in own {
            config.set(*name, *value);
        }
        config.set_log_level(level).create_with_context(context).map_err(|error| match error {
            // Without the value, which may be a password.
            KafkaError::ClientConfig(_, why, name, _) => {
                Error::Setting(format!("librdkafka refuses the setting {name:?}: {why}"))
            }
            other => Error::Setting(format!("librdkafka refuses its settings: {other}")),
        })
    }
}

/// Passes on what librdkafka says.
pub(super) struct Log {
    debugs: bool,
    /// What it last complained of, so that it is not said again and again.
    last: Mutex<String>,
}

impl Log {
    pub fn line(&self, level: RDKafkaLogLevel, facility: &str, message: &str) {
        let is_wanted = self.debugs || level as i32 <= RDKafkaLogLevel::Warning as i32;
        // A failed connection comes as an error as well.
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

/// librdkafka gets over most errors of a poll by itself. After these it would stand still or,
/// worse, go on behind records that it could not decode.
pub(super) fn is_final(error: &KafkaError) -> bool {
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
