//! The producer's background task: it joins the accumulator, the outbox and the line.

use std::sync::Arc;

use tokio::time::Instant;

use super::{
    accumulator::Accumulator,
    line::Line,
    outbox::{LONGEST_FILL, Outbox},
};
use crate::client::sleep_until;

pub(super) async fn run(accumulator: Arc<Accumulator>, mut outbox: Outbox, mut line: Line) {
    let options = &accumulator.options;
    let mut warned = false;
    loop {
        let now = Instant::now();
        if outbox.sweep(now) {
            line.hang_up();
        }
        while let Some(push) = outbox.next(line.credit(), now) {
            line.send(push);
        }

        let outlook = accumulator.outlook();
        if outlook.is_closed && outlook.is_empty {
            return;
        }
        let lingered = outlook.open_since.map(|since| since + options.linger);
        let lingered = lingered.map(|at| if at > now { at } else { at + LONGEST_FILL });
        let wake = lingered.into_iter().chain(outbox.next_wake(now)).min();

        let heard = tokio::select! {
            biased;
            heard = line.next(!outlook.is_empty) => heard,
            () = accumulator.work.notified() => continue,
            () = sleep_until(wake) => continue,
        };
        let outcome = heard.and_then(|answer| {
            let Some(answer) = answer else { return Ok(()) };
            warned = false;
            outbox.answer(answer, Instant::now()).inspect_err(|_| line.hang_up())
        });
        if let Err(error) = outcome {
            outbox.broke(&error);
            if error.is_outage() && !outlook.is_empty && !std::mem::replace(&mut warned, true) {
                tracing::warn!(queue = options.queue, "cannot push, and will try again: {error}");
            }
        }
    }
}
