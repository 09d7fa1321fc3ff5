//! The flags of `keylane source kafka` that say what to copy, and how.

use super::selector::Selector;

#[derive(clap::Args)]
pub struct Options {
    /// The queue to push to
    pub queue: String,
    /// Kafka's bootstrap servers, separated by commas
    #[arg(long, env = "KEYLANE_KAFKA_BROKERS", value_name = "HOST:PORT")]
    pub brokers: String,
    /// A topic to read. Repeat it for several
    #[arg(long = "topic", required = true, value_name = "TOPIC")]
    pub topics: Vec<String>,
    /// The consumer group. A new one reads everything again [default: keylane-QUEUE]
    #[arg(long)]
    group: Option<String>,
    /// Where an event's key is: key, key-hex, topic, header:NAME or field:NAME
    #[arg(long, default_value = "key", value_name = "ORIGIN")]
    pub key_from: Selector,
    /// Where an event's type is, as for --key-from
    #[arg(long, value_name = "ORIGIN")]
    pub type_from: Option<Selector>,
    /// What to do when a key is full or banned
    #[arg(long, value_enum, default_value_t = OnRefused::Pause)]
    pub on_refused: OnRefused,
    /// What to do with a record that is too large for an event
    #[arg(long, value_enum, default_value_t = OnOversize::Pause)]
    pub on_oversize: OnOversize,
    /// A setting of librdkafka's. Repeat it for several
    #[arg(short = 'X', long = "set", value_name = "NAME=VALUE", value_parser = crate::text::pair)]
    pub settings: Vec<(String, String)>,
}

impl Options {
    pub fn group(&self) -> String {
        self.group.clone().unwrap_or_else(|| format!("keylane-{}", self.queue))
    }
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum OnRefused {
    /// Stop its partition until the key takes events again
    Pause,
    /// Send the refused records to the dead letters, and go on
    DeadLetter,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum OnOversize {
    /// Stop its partition at that record
    Pause,
    /// Store a dead letter without the record's content, and go on
    Skip,
}
