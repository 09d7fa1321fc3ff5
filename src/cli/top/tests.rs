//! `top` shows what the server knows, at any size, and users' text stays text.

use keylane::{
    Client,
    cli::top::{model::Model, view},
};
use ratatui::{Terminal, backend::TestBackend};

use super::{Site, has};

fn screen(model: &Model, width: u16, height: u16) -> String {
    let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
    terminal.draw(|frame| view::draw(frame, model)).unwrap();
    terminal.backend().to_string()
}

#[tokio::test]
async fn queues_workers_and_the_selected_key_s_story_are_on_the_screen() {
    let mut site = Site::start().await;
    let admin = Client::connect(site.server.address()).await.unwrap().admin();
    let mut model = Model::new(site.server.address(), None);
    let look = async |model: &mut Model| {
        model.take(model.question().ask(&admin).await);
        screen(model, 100, 30)
    };
    has(&look(&mut model).await, &["there are none yet"]);

    site.ok("queue create q --set max_attempts=1").await;
    site.ok("queue create second").await;
    site.push("stuck\u{1b}[2J:1").await;
    site.fail_one("boom").await;
    site.push("deep:1 deep:2").await;
    site.lease("night-shift").await;
    let deepest =
        ["second", "night-shift", r"stuck\u{1b}[2J", "boom", "Key \"deep\" has been leased"];
    has(&look(&mut model).await, &deepest);
    for (width, height) in [(1, 0), (1, 1), (20, 5), (300, 100)] {
        assert!(!screen(&model, width, height).contains('\u{1b}'));
    }

    model.flip_order();
    has(&look(&mut model).await, &["oldest keys", "is held"]);
    model.step(1);
    has(&look(&mut model).await, &["workers of second", "nothing is pending"]);
    site.server.kill().await;
    has(&look(&mut model).await, &["not fresh", "second"]);
}
