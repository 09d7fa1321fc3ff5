//! The checker can fail: each of these histories breaks one promise.

use std::time::Duration;

use crate::checker::{At, Event, Guarantees, History, LeasedEvent, Run, Verb};

/// Events 1 to 3 of one key are confirmed. Each step takes a second, and a lease lasts ten.
struct Script {
    history: History,
    payloads: Vec<bytes::Bytes>,
    now: At,
}

impl Script {
    fn new() -> Self {
        let (mut history, mut payloads) = (History::default(), Vec::new());
        history.queues.insert(
            "q".into(),
            Guarantees { max_events_per_lease: Some(2), ..Guarantees::default() },
        );
        for id in 1..=3 {
            let mut event = Event { key: "k".into(), ..Default::default() };
            let tag = history.offer("q", 0, &mut event, 4, At::ZERO);
            history.sending(tag);
            history.confirmed(tag, id, At::ZERO);
            payloads.push(event.payload);
        }
        Self { history, payloads, now: At::ZERO }
    }

    fn wait(mut self, seconds: u64) -> Self {
        self.now += Duration::from_secs(seconds);
        self
    }

    fn run(&self, token: u64, ids: &[u64], attempt: u32) -> Run {
        let event = |&id: &u64| {
            let payload = self.payloads[(id as usize - 1) % 3].clone();
            LeasedEvent { id, payload, attempt }
        };
        let (ttl, events) = (Duration::from_secs(10), ids.iter().map(event).collect());
        Run { key: "k".into(), token, ttl, events, ..Default::default() }
    }

    fn lease(mut self, token: u64, ids: &[u64]) -> Self {
        self.history.leased("q", &self.run(token, ids, 1), (self.now, self.now));
        self.wait(1)
    }

    fn receive(mut self, token: u64, ids: &[u64], count: u32) -> Self {
        self.history.received("q", &self.run(token, ids, count), (self.now, self.now));
        self.wait(1)
    }

    fn delete(mut self, token: u64, id: u64) -> Self {
        let change = self.history.changing_claim(("q", "k"), (id, token), None, self.now);
        self.history.claim_changed(change, true, self.now);
        self.wait(1)
    }

    fn say(mut self, token: u64, verb: Verb) -> Self {
        let settlement = self.history.settling("q", "k", token, verb, self.now);
        self.history.answered(settlement, true, self.now);
        self.wait(1)
    }

    fn ack(self, token: u64, through: u64) -> Self {
        self.say(token, Verb::Ack { through, state: false })
    }

    fn work(self, token: u64, ids: &[u64]) -> Self {
        self.lease(token, ids).ack(token, ids[ids.len() - 1])
    }
}

#[test]
fn the_checker_names_each_broken_promise() {
    let script = Script::new;
    assert_eq!(
        script().lease(1, &[1, 2]).wait(10).work(2, &[1, 2]).work(3, &[3]).history.check(),
        Ok(())
    );
    let expired = || script().receive(1, &[1, 2], 1).wait(10);
    assert_eq!(expired().delete(1, 2).work(2, &[1, 3]).history.check(), Ok(()));
    let mut corrupt = script();
    corrupt.payloads[0] = "0;1;".into();
    let (nack, keep) =
        (Verb::Nack { id: 1, delay: Duration::ZERO }, Verb::Ack { through: 1, state: true });
    for (broken, script) in [
        ("lost", script().work(1, &[1, 2])),
        ("order", script().work(1, &[1, 3]).work(2, &[2])),
        ("order", script().work(1, &[2, 1]).work(2, &[3])),
        ("undone", script().work(1, &[1, 2]).work(2, &[2, 3])),
        ("stored twice", script().work(1, &[1, 2]).work(2, &[3, 4])),
        ("corrupt", corrupt.work(1, &[1, 2]).work(2, &[3])),
        ("token", script().work(2, &[1, 2]).work(1, &[3])),
        ("token", script().work(1, &[1, 2]).work(1, &[3])),
        ("two holders", script().lease(1, &[1, 2]).work(2, &[1, 2]).work(3, &[3])),
        ("stale", script().lease(1, &[1, 2]).wait(10).ack(1, 2).work(2, &[3])),
        ("stale", script().work(1, &[1, 2]).work(2, &[3]).say(1, Verb::Renew)),
        ("replay", script().lease(1, &[1, 2, 3]).wait(10).work(2, &[1, 2]).work(3, &[3])),
        ("attempt", script().lease(1, &[1]).say(1, nack).work(2, &[1, 2]).work(3, &[3])),
        ("two holders", script().receive(1, &[1, 2], 1).delete(1, 2).work(2, &[1, 3])),
        ("two holders", script().lease(1, &[1]).receive(2, &[1], 1)),
        ("undone", expired().delete(1, 2).work(2, &[1, 2]).work(3, &[3])),
        ("order", expired().receive(2, &[2], 2).delete(2, 2).work(3, &[1, 3])),
        ("attempt", expired().receive(2, &[1], 1)),
        ("stale", expired().receive(2, &[1], 2).delete(1, 1)),
        ("state", script().lease(1, &[1]).say(1, keep).work(2, &[2, 3])),
    ] {
        let verdict = script.history.check();
        assert!(verdict.as_ref().is_err_and(|it| it.starts_with(broken)), "{broken}: {verdict:?}");
    }
}
