//! The checker can fail: each of these histories breaks one promise.

use std::time::Duration;

use keylane::proto as pb;

use super::{At, History, Terms, Word};

/// Events 1 to 3 of one key are confirmed. Each step takes a second, and a lease lasts ten.
struct Play {
    history: History,
    payloads: Vec<bytes::Bytes>,
    now: At,
}

impl Play {
    fn new() -> Self {
        let (mut history, mut payloads) = (History::default(), Vec::new());
        history
            .queues
            .insert("q".into(), Terms { max_events_per_lease: Some(2), ..Terms::default() });
        for id in 1..=3 {
            let mut event = pb::Event { key: "k".into(), ..Default::default() };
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

    fn lease(mut self, token: u64, ids: &[u64]) -> Self {
        let event = |&id: &u64| {
            let payload = self.payloads[(id as usize - 1) % 3].clone();
            pb::LeasedEvent { id, payload, attempt: 1, ..Default::default() }
        };
        let (ttl, events) =
            (Duration::from_secs(10).try_into().ok(), ids.iter().map(event).collect());
        let lease = pb::Lease { key: "k".into(), token, ttl, events, ..Default::default() };
        self.history.leased("q", &lease, (self.now, self.now));
        self.wait(1)
    }

    fn say(mut self, token: u64, word: Word) -> Self {
        let settlement = self.history.settling("q", "k", token, word, self.now);
        self.history.answered(settlement, true, self.now);
        self.wait(1)
    }

    fn ack(self, token: u64, through: u64) -> Self {
        self.say(token, Word::Ack { through, state: false })
    }

    fn work(self, token: u64, ids: &[u64]) -> Self {
        self.lease(token, ids).ack(token, ids[ids.len() - 1])
    }
}

#[test]
fn the_checker_names_each_broken_promise() {
    let play = Play::new;
    assert_eq!(
        play().lease(1, &[1, 2]).wait(10).work(2, &[1, 2]).work(3, &[3]).history.check(),
        Ok(())
    );
    let mut corrupt = play();
    corrupt.payloads[0] = "0;1;".into();
    let (nack, keep) =
        (Word::Nack { id: 1, delay: Duration::ZERO }, Word::Ack { through: 1, state: true });
    for (broken, play) in [
        ("lost", play().work(1, &[1, 2])),
        ("order", play().work(1, &[1, 3]).work(2, &[2])),
        ("order", play().work(1, &[2, 1]).work(2, &[3])),
        ("undone", play().work(1, &[1, 2]).work(2, &[2, 3])),
        ("stored twice", play().work(1, &[1, 2]).work(2, &[3, 4])),
        ("corrupt", corrupt.work(1, &[1, 2]).work(2, &[3])),
        ("token", play().work(2, &[1, 2]).work(1, &[3])),
        ("token", play().work(1, &[1, 2]).work(1, &[3])),
        ("two holders", play().lease(1, &[1, 2]).work(2, &[1, 2]).work(3, &[3])),
        ("stale", play().lease(1, &[1, 2]).wait(10).ack(1, 2).work(2, &[3])),
        ("stale", play().work(1, &[1, 2]).work(2, &[3]).say(1, Word::Renew)),
        ("replay", play().lease(1, &[1, 2, 3]).wait(10).work(2, &[1, 2]).work(3, &[3])),
        ("attempt", play().lease(1, &[1]).say(1, nack).work(2, &[1, 2]).work(3, &[3])),
        ("state", play().lease(1, &[1]).say(1, keep).work(2, &[2, 3])),
    ] {
        let verdict = play.history.check();
        assert!(verdict.as_ref().is_err_and(|it| it.starts_with(broken)), "{broken}: {verdict:?}");
    }
}
