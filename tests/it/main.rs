//! Every test, in one binary so that they link once. A file per topic.
mod access;
#[allow(dead_code, reason = "the simulator of keylane-core uses the rest")]
#[path = "../../crates/keylane-core/tests/it/checker/mod.rs"]
mod checker;
mod cli;
#[cfg(target_os = "linux")]
mod cluster;
mod configuration;
mod encryption;
mod history;
mod http_api;
#[cfg(feature = "kafka")]
mod kafka_source;
mod observing;
mod overload;
#[cfg(target_os = "linux")]
mod postgres_source;
mod protocol;
mod sdk;
mod serving;
mod shards;
mod shedding;
mod storage;
mod support;
mod warnings;

// The generated code in `support::internal` expects it here.
use keylane::proto;
