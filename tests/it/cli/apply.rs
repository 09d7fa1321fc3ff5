//! `keylane apply` and `keylane export`.

use keylane::{Admin, Client, admin::Schedule};
use serde_json::json;

use super::{Finished, Fixture, assert_contains, column};

const NO_QUEUES: &str = "[queues]\n";

/// Written as `export` writes it.
const FILE: &str = r#"[queues.q]
lease_timeout = "90s"
max_attempts = 5
"priority.refund" = 9
shards = 2

[queues.q.tenants.acme]
rate = "0.5"
weight = 3

[queues.q.schedules.nightly]
cron = "0 3 * * *"
key = "reports"
payload = '{"kind": "daily"}'
time_zone = "Europe/Berlin"
"#;

impl Fixture {
    async fn apply(&self, file: impl AsRef<[u8]>, flags: &str) -> Finished {
        self.pipe(file, &format!("apply - {flags}")).await
    }

    async fn admin(&self) -> Admin {
        Client::connect(self.server.address()).await.unwrap().admin()
    }
}

#[tokio::test]
async fn a_file_is_applied_once_and_a_dry_run_changes_nothing() {
    let fixture = Fixture::start().await;
    let plan = fixture.apply(FILE, "--dry-run").await.ok();
    assert_contains(&plan, &["create queue \"q\"\n  lease_timeout: 90s\n", "would make 3 changes"]);
    assert_eq!(fixture.ok("export").await, NO_QUEUES);
    assert_eq!(fixture.apply(FILE, "").await.ok(), plan.replace("would make", "made"));
    assert_eq!(fixture.json("tenant show q acme").await["settings"]["weight"], "3");
    assert_eq!(fixture.ok("export").await, FILE);

    let spelled =
        FILE.replace("\"90s\"", "\"1m 30s\"\non_loss = \"retry\"").replace("\"0.5\"", "0.50");
    let spelled =
        spelled.replace("\"priority.refund\"", "priority.refund").replace("acme", "\"{acme}\"");
    let windows = format!("\u{feff}{}", FILE.replace('\n', "\r\n"));
    let utf16 = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for same in [spelled.into_bytes(), windows.into_bytes(), utf16] {
        assert_eq!(fixture.apply(same, "").await.ok(), "nothing to change\n");
    }
}

#[tokio::test]
async fn what_an_entry_leaves_out_is_reset_but_pauses_and_other_queues_stay() {
    let fixture = Fixture::start().await;
    fixture.apply(FILE, "").await.ok();
    for command in
        ["queue create other --set max_attempts=2", "queue pause q", "tenant pause q acme"]
    {
        fixture.ok(command).await;
    }
    let smaller = "[queues.q]\nshards = 2\n";
    let plan = fixture.apply(smaller, "--dry-run").await.ok();
    assert_contains(&plan, &["max_attempts: 5 -> 10 (default)", "delete schedule \"nightly\""]);
    let plan: serde_json::Value =
        serde_json::from_str(&fixture.apply(smaller, "--json").await.ok()).unwrap();
    let fields = json!([{"name": "rate", "from": "0.5", "to": null}, {"name": "weight", "from": "3", "to": null}]);
    let tenant = json!({"action": "update", "queue": "q", "kind": "tenant", "name": "acme", "fields": fields});
    assert_eq!((&plan["changes"][1], &plan["made"]), (&tenant, &json!(3)));

    assert_eq!(
        fixture.ok("export").await,
        format!("[queues.other]\nmax_attempts = 2\n\n{smaller}")
    );
    assert_eq!(fixture.ok("export q").await, smaller);
    assert_eq!(fixture.json("queue show q").await["paused"], true);
    assert_eq!(fixture.json("tenant show q acme").await["paused"], true);
    fixture.run("export nowhere").await.fails(4, &["no queue"]);
}

#[tokio::test]
async fn a_changed_schedule_takes_the_place_of_the_old_one() {
    let fixture = Fixture::start().await;
    fixture.apply(FILE, "").await.ok();
    let changed = FILE.replace("0 3", "0 4").replace("reports", "another");
    assert_contains(&fixture.apply(&changed, "").await.ok(), &["cron: 0 3 * * * -> 0 4 * * *"]);
    assert_eq!(fixture.ok("export").await, changed);
}

#[tokio::test]
async fn odd_names_and_binary_payloads_reach_another_server_unchanged() {
    let (first, second) = tokio::join!(Fixture::start(), Fixture::start());
    let (admin, queue) = (first.admin().await, "a.b:c");
    let odd = ["a.b", "it's \"x\"", "\"\\", "\x1b[2J\r\n\0\x7f\u{202e}é", "007", "{", "tenants"];
    admin
        .create_queue(queue, &[("keep", "latest"), ("max_pending", "18446744073709551615")])
        .await
        .unwrap();
    for (text, payload) in
        odd.into_iter().zip([&b"\xff\0"[..], b"a\r\nb\n", b"", b"1"].into_iter().cycle())
    {
        let (keep, tag) = (format!("keep.{text}"), format!("tag.{text}"));
        admin.update_queue(queue, &[(&*keep, "all"), (&*tag, text)]).await.unwrap();
        admin.update_tenant(queue, text, &[("weight", "1"), ("rate", "off")]).await.unwrap();
        let (name, key, r#type) = (text.into(), text.into(), text.into());
        let (cron, payload) = ("0 0 1 1 *".into(), payload.into());
        admin
            .create_schedule(queue, Schedule { name, key, r#type, cron, payload, ..<_>::default() })
            .await
            .unwrap();
    }
    let file = first.ok("export").await;
    assert_eq!(first.apply(&file, "").await.ok(), "nothing to change\n");
    let plan = second.apply(&file, "").await.ok();
    assert!(!format!("{file}{plan}").contains(['\x1b', '\r', '\u{202e}']));

    let copy = second.admin().await;
    assert_eq!(
        copy.queue(queue).await.unwrap().settings,
        admin.queue(queue).await.unwrap().settings
    );
    assert_eq!(
        copy.schedules(queue).all().await.unwrap(),
        admin.schedules(queue).all().await.unwrap()
    );
    for name in odd {
        assert_eq!(copy.tenant(queue, name).await.unwrap().overridden, ["weight", "rate"]);
    }
}

#[tokio::test]
async fn a_mistake_names_its_line_and_nothing_is_changed() {
    let fixture = Fixture::start().await;
    let schedule = "[queues.z.schedules.s]\nkey = 'k'";
    for (lines, cause) in [
        ("[queues.z]\nmax_atempts = 3", "did you mean max_attempts?"),
        ("[queues.z]\nlease_timeout = 30", "a duration"),
        ("[queues.z]\nlease_timeout = 30s", "not TOML"),
        ("[queues.z]\nmax_attempts\u{a0}= 3", "no-break space"),
        ("[queues.z]\npriority.a = 1\n'priority.a' = 2", "given twice"),
        ("[queues.z]\nfan_out = [1]", "list of names"),
        ("[queues.z]\nsqs.modified = 2030-01-01T00:00:00Z", "leave it out"),
        ("[queues.z.fifo]", "in quotes"),
        ("[queues.z.tag]", "no table of its own"),
        ("[queues.z.tenants.t]", "no table of its own"),
        ("[queue.z]", "[queues.NAME]"),
        ("[[queues.z]]", "must be a table"),
        ("[queues.'no spaces']", "cannot name a queue"),
        ("[queues.z.tenants.t]\nweight = 0", "from 1 to 1000"),
        ("[queues.z.tenants.acme.com]", "in quotes"),
        ("[queues.z.tenants.t]\n[queues.z.tenants.'{t}']", "listed twice"),
        ("[queues.z.schedules.s]", "a cron and a key"),
        (&*format!("{schedule}\ncron = '0 0 30 2 *'"), "never occurs"),
        (&*format!("{schedule}\ntime_zone = 'Mars'"), "no time zone"),
        (&*format!("{schedule}\npayload_base64 = '!'"), "not base64"),
        (&*format!("{schedule}\npayload = '{}'", "x".repeat(70_000)), "70000 bytes"),
        (&*format!("{schedule}\ndata = 'x'"), "has no \"data\""),
    ] {
        let line = format!("line {}: ", 1 + lines.lines().count());
        fixture.apply(format!("[queues.a]\n{lines}\n"), "").await.fails(8, &[&line, cause]);
    }
    fixture.apply(b"[queues.a]\ntag.x = '\xe9'", "").await.fails(8, &["line 2: ", "not UTF-8"]);
    fixture.apply("", "").await.fails(8, &["is empty"]);
    assert_eq!(fixture.apply(NO_QUEUES, "").await.ok(), "nothing to change\n");
    assert_eq!(fixture.ok("export").await, NO_QUEUES);
}

#[tokio::test]
async fn what_the_server_would_refuse_is_found_before_any_change() {
    let fixture = Fixture::start().await;
    fixture.ok("queue create q --set shards=2").await;
    fixture.ok("queue create unlisted --set fan_out=z").await;
    fixture.push("a:1").await;
    let before = fixture.ok("export").await;
    for (lines, cause) in [
        ("[queues.q]", "keep shards = 2"),
        ("[queues.q]\nshards = 2\nfan_out = 'a'", "has unfinished events"),
        ("[queues.z]\nfan_out = 'unlisted'", "z -> unlisted -> z"),
        ("[queues.z]\nsqs.dead_letter_queue = 'absent'", "does not exist"),
    ] {
        let line = format!("line {}: ", 1 + lines.lines().count());
        for flags in ["", "--dry-run", "--json"] {
            fixture.apply(format!("[queues.a]\n{lines}"), flags).await.fails(2, &[&line, cause]);
        }
    }
    assert_eq!(fixture.ok("export").await, before);
}

#[tokio::test]
async fn targets_come_before_their_sources_so_a_fan_out_can_be_turned_around() {
    let fixture = Fixture::start().await;
    let order = async |file: &str| {
        let plan: serde_json::Value =
            serde_json::from_str(&fixture.apply(file, "--json").await.ok()).unwrap();
        column(&plan["changes"], "queue")
    };
    assert_eq!(
        order("queues.a.fan_out = ['b']\n[queues.b.fan_out]\nx = 'c'\n[queues.b]\n[queues.c]")
            .await,
        ["c", "b", "a"]
    );
    assert_eq!(
        order("queues.c.fan_out = 'b'\nqueues.b.fan_out = 'a'\n[queues.a]").await,
        ["a", "b", "c"]
    );
    assert_eq!(
        order("queues.a.fan_out = 'b'\nqueues.b.fan_out = 'c'\n[queues.c]").await,
        ["c", "b", "a"]
    );
}

#[tokio::test]
async fn sqs_attributes_are_applied_but_its_own_records_stay() {
    let fixture = Fixture::start().await;
    let time = "2030-01-01T00:00:00Z";
    let records = format!("--set sqs.created={time} --set sqs.modified={time} --set sqs.delay=1s");
    fixture.ok(&format!("queue create a {records}")).await;
    let created = format!("[queues.a]\n\"sqs.created\" = \"{time}\"\n");
    assert_eq!(fixture.ok("export").await, format!("{created}\"sqs.delay\" = \"1s\"\n"));

    let file =
        "[queues.a]\nsqs.dead_letter_queue = 'arn:aws:sqs:us-east-1:000000000000:b'\n[queues.b]";
    fixture.apply(file, "").await.ok();
    let settings = fixture.admin().await.queue("a").await.unwrap().settings;
    let names: Vec<_> = settings.keys().filter(|name| name.starts_with("sqs.")).collect();
    assert_eq!(names, ["sqs.created", "sqs.dead_letter_queue", "sqs.modified"]);
}

#[tokio::test]
async fn a_refusal_on_the_way_says_how_far_it_came() {
    let fixture = Fixture::start().await;
    let file =
        "[queues.a]\nsqs.dead_letter_queue = 'b'\n[queues.b]\nsqs.dead_letter_sources = 'none'";
    let finished = fixture.apply(file, "").await;
    finished.fails(2, &["after 2 of 3 changes", "update queue \"a\"", "RedriveAllowPolicy"]);
    assert!(!finished.out.contains("update"), "{finished:?}");
}
