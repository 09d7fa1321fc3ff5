//! Every test, in one binary so that they link once. A file per topic.
mod access;
mod checker;
mod cli;
#[cfg(target_os = "linux")]
mod cluster;
mod configuration;
mod encryption;
mod history;
#[cfg(feature = "kafka")]
mod kafka_source;
mod node;
mod observing;
mod overload;
mod protocol;
mod raft_log;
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
