//! Every test, in one binary so that they link once. A file per topic.
mod access;
mod checker;
mod cli;
#[cfg(target_os = "linux")]
mod cluster;
mod encryption;
#[cfg(feature = "kafka")]
mod kafka_source;
mod observing;
mod overload;
mod protocol;
mod reply;
mod sdk;
mod serving;
mod shards;
mod shedding;
mod sim;
mod storage;
mod story;
mod support;
mod warnings;

// The generated code in `support::internal` expects it here.
use keylane::proto;
