//! Explains in one sentence why a key waits, and lists the commands that would unblock it.

use keylane::admin::{Key, KeyStatus, OutboxTarget, Queue, Tenant};

use super::{limit, remedy::Remedy};
use crate::{
    cli::{connection::Connection, queue::fans_out, render},
    text,
};

/// Without `tenant`, the sentence names a tenant's limit but not its value.
pub fn sentence(queue: &Queue, key: &Key, tenant: Option<&Tenant>) -> String {
    let Key { worker, first_id: id, .. } = key;
    let wait = render::duration(key.wait);
    let setting = |name: &str| queue.settings.get(name).map_or("", String::as_str);
    let times = text::count(key.failures.into(), "time");
    let why = match key.status() {
        KeyStatus::Empty => "is empty: it has no unfinished events".into(),
        KeyStatus::Ready | KeyStatus::NoWorker if fans_out(queue) => {
            "is ready, and waits for its turn to be passed on to the queues in fan_out".into()
        }
        KeyStatus::Ready => format!(
            "is ready, and waits for its turn: the queue has {} for {}",
            text::count(queue.ready_keys, "ready key"),
            text::count(queue.workers.into(), "worker")
        ),
        KeyStatus::Leased => {
            let lease = key.lease.unwrap_or_default();
            let holder = match worker.as_str() {
                "" => "a worker with no name".into(),
                _ => format!("worker {worker:?}"),
            };
            format!(
                "has been leased by {holder} for {}, and waits for it to finish event {id}",
                render::duration(lease.age)
            )
        }
        KeyStatus::Backoff => {
            format!("is backing off: event {id} has failed {times}, and is tried again in {wait}")
        }
        KeyStatus::Delayed => format!("is delayed: event {id} is due in {wait}"),
        KeyStatus::Held => {
            let cause = match key.failures {
                0 => "cannot be delivered".into(),
                _ => format!("has failed {times}"),
            };
            let end = match key.wait {
                Some(_) => format!("is tried again in {wait}"),
                None => "is not tried again until an operator acts".into(),
            };
            format!("is held: event {id} {cause}, and {end}")
        }
        KeyStatus::RateLimited => format!(
            "is rate-limited: rate_per_key is {}, which lets it go on in {wait}",
            setting("rate_per_key")
        ),
        KeyStatus::Paused => "is ready, but the queue is paused".into(),
        KeyStatus::NoWorker if queue.workers == 0 => "is ready, but no worker is connected".into(),
        KeyStatus::NoWorker => format!(
            "is ready, but no worker that is connected takes new work of priority {}",
            key.priority
        ),
        KeyStatus::Deferred => match setting("on_overflow") {
            "stop" => "is deferred: a worker's inbox is full, and on_overflow is stop".into(),
            _ => format!(
                "is deferred: the inbox of its worker {worker:?} is full, and on_overflow is defer"
            ),
        },
        KeyStatus::Handover => format!(
            "waits for a handover: an earlier worker may still be running it, for up to {wait} more"
        ),
        KeyStatus::Suspect => format!(
            "is a suspect: event {id} was lost with its worker {times}, and waits for a nearly \
             empty inbox, where it can harm few others"
        ),
        KeyStatus::InFlight => format!(
            "is in flight: an SQS consumer has received its first events, and has {wait} to delete them"
        ),
        KeyStatus::Debounced => format!(
            "is debounced: debounce is {} and debounce_max is {}, so it is due in {wait} unless \
             another event arrives",
            setting("debounce"),
            setting("debounce_max")
        ),
        KeyStatus::Limited => format!("is ready, but {}", limit::clause(queue, key, tenant)),
        KeyStatus::Moving => "is moving to another shard, because its queue is getting more".into(),
        KeyStatus::OutboxFull => {
            let target = slowest_target(queue).map(|target| {
                let (name, events) = (&target.queue, text::count(target.events, "event"));
                match target.last_error.as_str() {
                    "" => format!(". The outbox holds {events} for queue {name:?}"),
                    error => format!(". The outbox holds {events} for queue {name:?}: {error}"),
                }
            });
            format!(
                "waits for the outbox: it has emitted to a queue that is far behind{}",
                target.unwrap_or_default()
            )
        }
        _ => "has a status that this version does not know".into(),
    };
    let ban = match (key.banned, key.ban_left) {
        (false, _) => String::new(),
        (true, None) => " It is banned: its pushes are refused.".into(),
        (true, left) => {
            format!(" It is banned: its pushes are refused for {} more.", render::duration(left))
        }
    };
    format!("Key {:?} {why}.{ban}", key.key)
}

/// The target with the most events in the outbox. The server does not say which one a key waits for.
fn slowest_target(queue: &Queue) -> Option<&OutboxTarget> {
    queue.targets.iter().max_by_key(|target| target.events)
}

pub fn remedies(
    connection: &Connection,
    queue: &Queue,
    key: &Key,
    tenant: Option<&Tenant>,
) -> Vec<Remedy> {
    let name = queue.name.as_str();
    let remedy = |purpose, verb: &str, arguments: &[&str]| Remedy {
        purpose,
        command: connection.shell_command(verb, arguments),
    };
    let on_key = |purpose, verb: &str| remedy(purpose, verb, &[name, &key.key]);
    let on_queue = |purpose, verb| remedy(purpose, verb, &[name]);
    let skip_verb = format!("key skip --id {}", key.first_id);
    let skip = || on_key("send the event to the dead letters", &skip_verb);
    let add_worker = || {
        // Without a command, `work` would print the events and ack them.
        let mut remedy = on_queue("start a worker", "work");
        remedy.command.push_str(" -- COMMAND");
        remedy
    };
    let mut remedies = match key.status() {
        KeyStatus::Ready | KeyStatus::NoWorker if fans_out(queue) => vec![],
        KeyStatus::Suspect if fans_out(queue) => vec![skip()],
        KeyStatus::Ready | KeyStatus::NoWorker => vec![add_worker()],
        KeyStatus::Leased if key.worker.is_empty() => vec![skip()],
        KeyStatus::Leased => {
            vec![
                remedy("take that worker's keys away", "worker evict", &[name, &key.worker]),
                skip(),
            ]
        }
        KeyStatus::Backoff | KeyStatus::Held => {
            let verb = format!("key replace --id {} --data-file FILE", key.first_id);
            vec![
                on_key("try again now", "key resume"),
                skip(),
                on_key("replace its payload, which `key show --raw` prints", &verb),
            ]
        }
        KeyStatus::Delayed | KeyStatus::InFlight => vec![skip()],
        KeyStatus::RateLimited => {
            vec![on_queue("lift the limit", "queue update --set rate_per_key=off")]
        }
        KeyStatus::Debounced => {
            vec![on_queue("deliver without waiting", "queue update --set debounce=off")]
        }
        KeyStatus::Limited => Vec::from_iter(limit::remedy(connection, queue, key, tenant)),
        KeyStatus::Paused => vec![on_queue("let deliveries go on", "queue resume")],
        KeyStatus::Deferred => {
            vec![on_queue("let keys go to other workers", "queue update --set on_overflow=move")]
        }
        KeyStatus::Handover => match queue.settings.get("handover").map(String::as_str) {
            Some("after-lease") => {
                vec![on_queue("wait less in future", "queue update --set handover=after-grace")]
            }
            _ => vec![],
        },
        KeyStatus::Suspect => vec![add_worker(), skip()],
        KeyStatus::Moving => vec![on_queue("see how far the move has come", "queue show")],
        KeyStatus::OutboxFull => {
            let target = slowest_target(queue).map(|target| {
                let purpose = "see whether that queue needs more workers or a higher limit";
                remedy(purpose, "queue show", &[&target.queue])
            });
            let all = on_queue("see every queue that the outbox waits for", "queue show");
            target.into_iter().chain([all]).collect()
        }
        _ => vec![],
    };
    if key.banned {
        remedies.push(on_key("accept its pushes again", "key unban"));
    }
    remedies
}

#[cfg(test)]
mod tests {
    use clap::Parser;
    use keylane::{Client, server::TestServer};

    use super::*;

    #[derive(Parser)]
    struct Flags {
        #[command(flatten)]
        connection: Connection,
    }

    #[tokio::test]
    async fn worker_is_advised_only_for_a_queue_that_can_have_one() {
        let server = TestServer::start().await.unwrap();
        let admin = Client::connect(server.address()).await.unwrap().admin();
        let connection = Flags::parse_from(["keylane"]).connection;
        for (name, setting, has_workers) in
            [("all", "fan_out", false), ("some", "fan_out.paid", true)]
        {
            admin.create_queue(name, &[(setting, "next")]).await.unwrap();
            let queue = admin.queue(name).await.unwrap();
            for status in [KeyStatus::Ready, KeyStatus::NoWorker] {
                let mut key = Key::default();
                key.set_status(status);
                assert_eq!(sentence(&queue, &key, None).contains("worker"), has_workers);
                assert_eq!(
                    remedies(&connection, &queue, &key, None).len(),
                    usize::from(has_workers)
                );
            }
        }
    }
}
