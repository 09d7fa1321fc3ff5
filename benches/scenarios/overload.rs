//! The memory that one client can make a server take.
//!
//! `KEYLANE_CLIENTS=100` sets the number of workers in `unread_replies`, which also opens 32 pulls for each.

use std::time::Duration;

use futures_util::{StreamExt, future::join_all, stream};
use keylane::proto as pb;
use keylane_core::limits::{BATCH_EVENTS, REQUEST_BYTES};
use prost::Message;

use crate::site::{Site, ms, sized};
use crate::support::raw::{call, field, framed, narrow_channel, open};

/// Requests that are as large in memory as their size allows, each to a new server.
pub async fn dense_requests() {
    let filled = |entry: Vec<u8>| entry.repeat((REQUEST_BYTES - 100) / entry.len());
    let headers: Vec<_> = (b'A'..b'A' + 32).flat_map(|name| field(4, field(1, [name]))).collect();
    let headed = field(2, [field(1, "k"), headers].concat()).repeat(BATCH_EVENTS);
    for (what, method, entries) in [
        ("8 million empty events", "v1.ProducerService/Push", filled(field(2, []))),
        ("8 million empty acks", "v1.WorkerService/Ack", filled(field(2, []))),
        ("100,000 empty acks", "v1.WorkerService/Ack", field(2, []).repeat(BATCH_EVENTS)),
        ("100,000 events with 32 headers", "v1.ProducerService/Push", headed),
    ] {
        let site = Site::start().await;
        site.push("q", [sized("k", 1)]).await;
        let (request, before) = ([field(1, "q"), entries].concat(), site.memory("VmHWM"));
        let status = call(&site.server.channel().await, method, &request).await;
        let (size, grown) = (request.len() as f64 / 1048576.0, site.memory("VmHWM") - before);
        println!("  {what}, {size:.1} MiB: {:?}, and {grown} MiB more at the peak", status.code());
    }
}

/// Workers that heartbeat and never read, and then pulls that are never read, beside a client that reads.
pub async fn unread_replies() {
    let clients: usize = std::env::var("KEYLANE_CLIENTS").map_or(100, |it| it.parse().unwrap());
    for pulls in [false, true] {
        let site = Site::start_with(&["--memory-budget", "256MiB", "--cache-size", "16MiB"]).await;
        site.create("q", &[("lease_timeout", "1s"), ("max_attempts", "1000000")]).await;
        site.push("q", (0..clients * 1024).map(|n| sized(n, 16 << 10))).await;
        let before = site.memory("VmHWM");
        let unread = (0..clients).map(async |_| {
            let channel = narrow_channel(site.server.url()).await;
            let mut replies = Vec::new();
            if pulls {
                let wait = Duration::from_secs(5).try_into().ok();
                let pull =
                    pb::PullRequest { queue: "q".into(), max_keys: 32, wait, ..<_>::default() };
                let request = || stream::iter([framed(pull.encode_to_vec())]);
                let calls = (0..32).map(|_| open(&channel, "v1.WorkerService/Pull", request()));
                replies = join_all(calls).await;
            } else {
                let hello = pb::Hello { queue: "q".into(), concurrency: 1024, ..<_>::default() };
                let hello = pb::WorkRequest { hello: Some(hello), ..<_>::default() };
                let beats = stream::repeat(()).then(async |()| tokio::time::sleep(ms(100)).await);
                let requests = stream::iter([framed(hello.encode_to_vec())]);
                let requests = requests.chain(beats.map(|()| framed([])));
                replies.push(open(&channel, "v1.WorkerService/Work", requests).await);
            }
            (channel, replies)
        });
        let _unread = join_all(unread).await;
        tokio::time::sleep(Duration::from_secs(10)).await;
        let grown = site.memory("VmHWM") - before;
        site.push("other", (0..1000).map(|n| sized(n, 100))).await;
        let rate = site.drain("other").await;
        let what =
            if pulls { format!("{} pulls", 32 * clients) } else { format!("{clients} workers") };
        println!("  {what}: {grown} MiB more at the peak; a reader then gets {rate:.0} events/s");
    }
}
