//! The tests of the core, in one binary so that they link once.

#![allow(clippy::disallowed_methods, reason = "the seeds to run come from the environment")]

mod checker;
mod checker_tests;
mod fuzzed;
mod reply;
mod sim;
mod story;
