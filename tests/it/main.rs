//! Every test, in one binary so that they link once. A file per topic.
mod raft_log;
mod store;
