//! `top` shows the server's state at any screen size, and escapes users' text.

use keylane::{
    Client, Event,
    proto::{Lease, Nack, NackRequest, PullRequest, worker_service_client::WorkerServiceClient},
    server::TestServer,
};
use ratatui::{Terminal, backend::TestBackend};

use super::{model::Model, view};
use crate::cli::tests::assert_contains;

fn screen(model: &Model, width: u16, height: u16) -> String {
    let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
    terminal.draw(|frame| view::draw(frame, model)).unwrap();
    terminal.backend().to_string()
}

/// Pushes `count` events of `key` to the queue `q`, and leases that key to `worker`.
async fn push_and_lease(server: &TestServer, key: &str, count: usize, worker: &str) -> Lease {
    let producer = Client::connect(server.address()).await.unwrap().producer("q").build();
    producer.send_batch((0..count).map(|_| Event::new(key, "x"))).await.unwrap();
    producer.close().await.unwrap();
    let wait = Some(prost_types::Duration { seconds: 60, nanos: 0 });
    let pull = PullRequest { queue: "q".into(), worker: worker.into(), wait, ..Default::default() };
    worker_client(server).await.pull(pull).await.unwrap().into_inner().leases.remove(0)
}

async fn worker_client(server: &TestServer) -> WorkerServiceClient<tonic::transport::Channel> {
    WorkerServiceClient::connect(format!("http://{}", server.address())).await.unwrap()
}

#[tokio::test]
async fn queues_workers_and_why_the_selected_key_waits_are_on_the_screen() {
    let server = TestServer::start().await.unwrap();
    let admin = Client::connect(server.address()).await.unwrap().admin();
    let mut model = Model::new(server.address(), None);
    let refresh = async |model: &mut Model| {
        model.update(model.query().fetch(&admin).await);
        screen(model, 100, 30)
    };
    assert_contains(&refresh(&mut model).await, &["there are none yet"]);

    admin.create_queue("q", &[("max_attempts", "1")]).await.unwrap();
    admin.create_queue("second", &[]).await.unwrap();
    let Lease { key, token, events, .. } = push_and_lease(&server, "stuck\u{1b}[2J", 1, "").await;
    let nack = Nack { key, token, id: events[0].id, reason: "boom".into(), ..Default::default() };
    let nacks = NackRequest { queue: "q".into(), nacks: vec![nack] };
    worker_client(&server).await.nack(nacks).await.unwrap();
    push_and_lease(&server, "deep", 2, "night-shift").await;
    let deepest =
        ["second", "night-shift", r"stuck\u{1b}[2J", "boom", "Key \"deep\" has been leased"];
    assert_contains(&refresh(&mut model).await, &deepest);
    for (width, height) in [(1, 0), (1, 1), (20, 5), (300, 100)] {
        assert!(!screen(&model, width, height).contains('\u{1b}'));
    }

    model.toggle_order();
    assert_contains(&refresh(&mut model).await, &["oldest keys", "is held"]);
    model.move_selection(1);
    assert_contains(&refresh(&mut model).await, &["workers of second", "nothing is pending"]);
    server.stop().await.unwrap();
    assert_contains(&refresh(&mut model).await, &["not fresh", "second"]);
}

#[tokio::test]
async fn outbox_has_a_column_only_once_a_queue_uses_it_and_a_fan_out_needs_no_worker() {
    let server = TestServer::start().await.unwrap();
    let client = Client::connect(server.address()).await.unwrap();
    let (admin, mut model) = (client.admin(), Model::new(server.address(), Some("q".into())));
    admin.create_queue("q", &[("fan_out", "next")]).await.unwrap();
    model.update(model.query().fetch(&admin).await);
    assert!(!screen(&model, 80, 30).contains("OUTBOX"));

    model.queues[0].outbox = 1234;
    assert_contains(&screen(&model, 80, 30), &["OUTBOX", "1,234", "running", "it fans out"]);
}
