//! Looks up host names.
//!
//! The system's resolver blocks a thread, and cannot be cancelled. All requests for a name therefore
//! share one lookup, so that a name whose servers are slow holds one thread however often it is tried.

use std::{
    collections::HashMap,
    io,
    net::{IpAddr, ToSocketAddrs},
    sync::Arc,
};

use anyhow::{Result, anyhow, ensure};
use keylane_core::limits::WEBHOOK_LOOKUPS;
use parking_lot::Mutex;
use tokio::sync::broadcast;

type Answer = Result<Vec<IpAddr>, String>;
type Lookup = dyn Fn(&str) -> io::Result<Vec<IpAddr>> + Send + Sync;

pub struct Resolver {
    lookup: Arc<Lookup>,
    running: Arc<Mutex<HashMap<String, broadcast::Sender<Answer>>>>,
}

impl Resolver {
    pub fn system() -> Self {
        Self::new(|name| Ok((name, 0).to_socket_addrs()?.map(|it| it.ip()).collect()))
    }

    fn new(lookup: impl Fn(&str) -> io::Result<Vec<IpAddr>> + Send + Sync + 'static) -> Self {
        Self { lookup: Arc::new(lookup), running: Arc::default() }
    }

    pub async fn resolve(&self, name: &str) -> Result<Vec<IpAddr>> {
        self.subscribe(name)?.recv().await?.map_err(|error| anyhow!(error))
    }

    fn subscribe(&self, name: &str) -> Result<broadcast::Receiver<Answer>> {
        let mut running = self.running.lock();
        if let Some(sender) = running.get(name) {
            return Ok(sender.subscribe());
        }
        ensure!(running.len() < WEBHOOK_LOOKUPS, "{WEBHOOK_LOOKUPS} other lookups are unanswered");
        let (sender, receiver) = broadcast::channel(1);
        running.insert(name.into(), sender);
        let (lookup, running, name) = (self.lookup.clone(), self.running.clone(), name.to_owned());
        tokio::task::spawn_blocking(move || {
            let answer = lookup(&name).map_err(|error| error.to_string());
            if let Some(sender) = running.lock().remove(&name) {
                // Every request may have timed out.
                let _ = sender.send(answer);
            }
        });
        Ok(receiver)
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use futures_util::FutureExt;

    use super::*;

    /// Answers for names that start with `slow` only once the returned sender is dropped.
    fn stalling_resolver() -> (Resolver, crossbeam_channel::Sender<()>) {
        let (release, released) = crossbeam_channel::bounded(0);
        let resolver = Resolver::new(move |name| {
            if name.starts_with("slow") {
                let _ = released.recv();
            }
            Ok(vec![Ipv4Addr::LOCALHOST.into()])
        });
        (resolver, release)
    }

    #[tokio::test]
    async fn a_slow_name_delays_no_other_however_often_it_is_tried() {
        let (resolver, release) = stalling_resolver();
        for _ in 0..2 * WEBHOOK_LOOKUPS {
            assert!(resolver.resolve("slow").now_or_never().is_none());
        }
        assert_eq!(resolver.resolve("fast").await.unwrap(), [Ipv4Addr::LOCALHOST]);
        drop(release);
        assert_eq!(resolver.resolve("slow").await.unwrap(), [Ipv4Addr::LOCALHOST]);
        assert!(resolver.running.lock().is_empty());
    }

    #[tokio::test]
    async fn unanswered_lookups_are_bounded() {
        let (resolver, _release) = stalling_resolver();
        for n in 0..WEBHOOK_LOOKUPS {
            assert!(resolver.resolve(&format!("slow{n}")).now_or_never().is_none());
        }
        assert!(resolver.resolve("slow").now_or_never().unwrap().is_err());
    }
}
