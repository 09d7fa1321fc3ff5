//! The SDK's warnings. They go to `tracing`, or to standard error if the program has no subscriber.

use std::{
    fmt::Arguments,
    io::{self, Write},
};

use tracing::{dispatcher::get_default, subscriber::NoSubscriber};

/// Warns of trouble with the server or the network.
pub(super) fn warn(queue: &str, message: Arguments<'_>) {
    tracing::warn!(target: "keylane::client", queue, "{message}");
    print_unless_subscribed(queue, message);
}

/// Warns of what the program itself has done. A program that reports this in its own way can turn the target off.
pub(super) fn warn_program(queue: &str, message: Arguments<'_>) {
    tracing::warn!(target: "keylane::program", queue, "{message}");
    print_unless_subscribed(queue, message);
}

fn print_unless_subscribed(queue: &str, message: Arguments<'_>) {
    if get_default(|it| it.is::<NoSubscriber>()) {
        // The text may come from a server or a handler.
        let text = message.to_string().replace(char::is_control, " ");
        _ = writeln!(io::stderr(), "keylane: queue {queue:?}: {text}");
    }
}
