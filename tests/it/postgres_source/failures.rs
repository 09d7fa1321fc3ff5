//! Each row arrives once and in order, whatever is killed, paused or cut off.

use rustix::process::Signal;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, copy},
    net::{TcpListener, TcpStream},
    sync::watch,
};

use super::fixture::{Fixture, insert};
use crate::{cluster::harness::TestCluster, support::within};

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_kill_between_push_and_delete_repeats_nothing_after_the_dedup_window() {
    let fixture = Fixture::new(&[("shards", "3"), ("dedup_window", "1ms")]).await;
    fixture.source(&[]).await.stop().await;
    // The batch is stored only in part.
    fixture.admin.ban_key("q", "3", None).await.unwrap();
    fixture.insert(0..50, 10).await;
    fixture.kill_between_push_and_delete().await;
    fixture.until_rows_left(50).await;
    fixture.until_pending(45).await;
    fixture.admin.unban_key("q", "3").await.unwrap();

    let source = fixture.source(&[]).await;
    fixture.assert_copied(50, 10).await;
    assert_eq!(source.reports("stored", 5).await["recovered"], 45);
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn two_sources_keep_order_through_kills_pauses_and_restarts_of_both_servers() {
    const STEP: i32 = 1500;
    const QUICK: &[&str] = &["--takeover-after", "2s"];
    let mut fixture = Fixture::new(&[("shards", "3")]).await;
    let mut sources = [fixture.source(QUICK).await, fixture.spawn(QUICK)];
    sources[1].reports("state", "standby").await;
    let mut inserted = 0;
    for round in 0..8 {
        fixture.insert(inserted..inserted + STEP, 40).await;
        fixture.until_pending(inserted as u64 + 1).await;
        inserted += STEP;
        match round {
            0 => {
                sources[0].signal(Signal::STOP);
                sources[1].reports("state", "copying").await;
                fixture.until_rows_left(0).await;
                sources[0].signal(Signal::CONT);
                sources[0].reports("state", "standby").await;
            }
            3 => fixture.server.restart().await,
            5 => {
                fixture.postgres.restart().await;
                fixture.database = fixture.postgres.connect().await;
            }
            _ => {
                let victim = &mut sources[round % 2];
                victim.child.kill().await.unwrap();
                *victim = fixture.spawn(QUICK);
            }
        }
    }
    fixture.assert_copied(inserted, 40).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_push_that_arrives_after_another_source_took_over_is_not_stored() {
    let mut fixture = Fixture::new(&[]).await;
    let (relay, open, mut held) = relay_to(fixture.address.clone()).await;
    let direct = std::mem::replace(&mut fixture.address, relay);
    let cut_off = fixture.source(&["--takeover-after", "2s"]).await;
    fixture.address = direct;
    fixture.insert(0..1, 1).await;
    cut_off.reports("stored", 1).await;

    // The successor stores nothing, so the queue's positions alone would let the late push in.
    fixture.admin.ban_key("q", "0", None).await.unwrap();
    open.send_replace(false);
    fixture.insert(1..20, 1).await;
    within("the push to be held", held.wait_for(|bytes| *bytes > 200)).await.unwrap();
    let successor = fixture.source(&[]).await;
    successor.reports("blocked", 1).await;
    successor.stop().await;
    fixture.admin.unban_key("q", "0").await.unwrap();
    open.send_replace(true);
    fixture.assert_copied(20, 1).await;
}

/// Relays connections. While the flag is false it holds what clients send, and counts those bytes.
async fn relay_to(server: String) -> (String, watch::Sender<bool>, watch::Receiver<usize>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let ((open, is_open), (count, held)) = (watch::channel(true), watch::channel(0));
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            let (mut from_client, mut to_client) = client.into_split();
            let (mut from_server, mut to_server) =
                TcpStream::connect(&server).await.unwrap().into_split();
            tokio::spawn(async move { copy(&mut from_server, &mut to_client).await });
            let (mut is_open, count, mut buffer) = (is_open.clone(), count.clone(), Vec::new());
            tokio::spawn(async move {
                loop {
                    tokio::select! {
                        Ok(()) = is_open.changed() => {}
                        read = from_client.read_buf(&mut buffer) => if !matches!(read, Ok(1..)) { return },
                    }
                    if !*is_open.borrow() {
                        count.send_replace(buffer.len());
                    } else if to_server.write_all(&std::mem::take(&mut buffer)).await.is_err() {
                        return;
                    }
                }
            });
        }
    });
    (address, open, held)
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn rows_arrive_once_through_a_failover_of_a_queue_with_several_shards() {
    let (mut fixture, mut cluster) = (Fixture::new(&[]).await, TestCluster::start(&[]).await);
    (fixture.address, fixture.admin) = (cluster.addresses.join(","), cluster.client().admin());
    fixture.admin.create_queue("q", &[("shards", "3")]).await.unwrap();
    cluster.placed().await;
    let _source = fixture.source(&[]).await;
    for (node, first) in [(0, 0), (1, 4000)] {
        fixture.insert(first..first + 4000, 40).await;
        fixture.until_pending(first as u64 + 1).await;
        cluster.nodes[node].kill().await;
        fixture.until_rows_left(0).await;
        cluster.restart(node).await;
        cluster.settled(3).await;
    }
    fixture.assert_copied(8000, 40).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_row_without_a_notification_is_found_by_polling() {
    let fixture = Fixture::new(&[]).await;
    let source = fixture.source(&[]).await;
    fixture
        .sql(&format!("DROP TRIGGER keylane_notify ON keylane_outbox; {}", insert(0..1, 1)))
        .await;
    source.reports("stored", 1).await;
    fixture.insert(1..2, 1).await;
    fixture.assert_copied(2, 1).await;
}
