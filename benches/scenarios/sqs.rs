//! The SQS API: sends, receives and deletes in batches of ten, all at the same time.
//!
//! The client shares its cores with the server, so it is one thread that writes HTTP/1.1 by hand. These
//! variables change the run:
//!
//! - `KEYLANE_SQS_BINARY`: start this binary, instead of the one that cargo built.
//! - `KEYLANE_SQS_ADDRESS`: use the running server at this `HOST:PORT`. It must have no TLS or tokens.
//! - `KEYLANE_SQS_MESSAGES`: how many messages go through each queue.
//! - `KEYLANE_SQS_SENDERS`, `KEYLANE_SQS_RECEIVERS`: how many connections do each.

use std::cell::{Cell, RefCell};
use std::env;
use std::fmt::Write as _;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

use crate::support::Process;

const BATCH: usize = 10;
/// Message `n` is in group `n % GROUPS`, so each send has ten different groups.
const GROUPS: usize = 10_000;
/// A body is the message's number, and then these 118 bytes, which makes 128.
const FILLER: &str = concat!(
    "-abcdefghijklmnopqrstuvwxyz-abcdefghijklmnopqrstuvwxyz-abcdefghijklmnopqrstuvwxyz",
    "-abcdefghijklmnopqrstuvwxyz-012345678"
);
const DIGITS: usize = 10;
/// A run fails if no message arrives for this long.
const STALL: Duration = Duration::from_secs(60);

pub async fn sqs() {
    let mut server = Process::reserve();
    let address = match env::var("KEYLANE_SQS_ADDRESS") {
        Ok(address) => address,
        Err(_) => {
            if let Ok(binary) = env::var("KEYLANE_SQS_BINARY") {
                let instead = ["sh", "-c", r#"shift; exec "$0" "$@""#, &binary];
                server.launcher.extend(instead.map(String::from));
            }
            server.args.extend(["--log-level", "warn"].map(String::from));
            server.restart().await;
            server.address().to_owned()
        }
    };
    let client = move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        for fifo in [true, false] {
            runtime.block_on(measure(&address, fifo));
        }
    };
    tokio::task::spawn_blocking(client).await.unwrap();
}

fn setting(name: &str, default: usize) -> usize {
    env::var(name).map_or(default, |value| match value.parse() {
        Ok(number @ 1..) => number,
        _ => panic!("{name} must be a positive number, not {value:?}"),
    })
}

async fn measure(address: &str, fifo: bool) {
    let messages = setting("KEYLANE_SQS_MESSAGES", 500_000).next_multiple_of(BATCH);
    let senders = setting("KEYLANE_SQS_SENDERS", 32);
    let receivers = setting("KEYLANE_SQS_RECEIVERS", 64);
    let mut name = format!("bench-{:x}", fastrand::u64(..));
    let mut attributes = json!({"VisibilityTimeout": "600"});
    if fifo {
        name += ".fifo";
        attributes["FifoQueue"] = "true".into();
    }
    let create = json!({"QueueName": name, "Attributes": attributes});
    let created = call_once(address, "CreateQueue", create).await;
    let url = created["QueueUrl"].as_str().unwrap();

    let start = Instant::now();
    let run = Run {
        address,
        url,
        fifo,
        messages,
        arrived: RefCell::new(vec![false; messages]),
        receives: Cell::new(0),
        deleted: Cell::new(0),
        last_delete: Cell::new(start),
    };
    let sending: FuturesUnordered<_> = (0..senders).map(|index| run.send(index, senders)).collect();
    let receiving: FuturesUnordered<_> = (0..receivers).map(|_| run.receive()).collect();
    tokio::join!(sending.count(), receiving.count());
    let took = run.last_delete.get() - start;

    let names = ["ApproximateNumberOfMessages", "ApproximateNumberOfMessagesNotVisible"];
    let request = json!({"QueueUrl": url, "AttributeNames": names});
    let left = call_once(address, "GetQueueAttributes", request).await;
    assert!(names.iter().all(|name| left["Attributes"][name] == "0"), "messages are left: {left}");
    call_once(address, "DeleteQueue", json!({"QueueUrl": url})).await;
    println!(
        "  {}: {:.0} messages/s ({messages} in {took:.2?}; {senders} senders, {receivers} receivers; {:.1} in a receive)",
        if fifo { format!("FIFO, {GROUPS} groups") } else { "standard".into() },
        messages as f64 / took.as_secs_f64(),
        messages as f64 / run.receives.get() as f64,
    );
}

/// One queue's load. Each message must arrive once, and on a FIFO queue after its group's earlier ones.
struct Run<'a> {
    address: &'a str,
    url: &'a str,
    fifo: bool,
    messages: usize,
    arrived: RefCell<Vec<bool>>,
    /// Those that returned a message.
    receives: Cell<usize>,
    deleted: Cell<usize>,
    last_delete: Cell<Instant>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Received<'a> {
    #[serde(borrow, default)]
    messages: Vec<Message<'a>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Message<'a> {
    body: &'a str,
    receipt_handle: &'a str,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct BatchResult {
    #[serde(default)]
    successful: Vec<IgnoredAny>,
}

impl Run<'_> {
    /// Sends the messages of the groups that belong to this sender.
    async fn send(&self, index: usize, senders: usize) {
        let (mut connection, mut entries) = (Connection::open(self.address).await, String::new());
        let is_own = |first: &usize| first % GROUPS / BATCH % senders == index;
        for first in (0..self.messages).step_by(BATCH).filter(is_own) {
            for n in first..first + BATCH {
                write!(entries, r#"{{"Id":"{n}","MessageBody":"{n:0DIGITS$}{FILLER}""#).unwrap();
                if self.fifo {
                    let group = n % GROUPS;
                    write!(
                        entries,
                        r#","MessageGroupId":"{group}","MessageDeduplicationId":"{n}""#
                    )
                    .unwrap();
                }
                entries += "},";
            }
            self.call_batch(&mut connection, "SendMessageBatch", &mut entries, BATCH).await;
        }
    }

    async fn receive(&self) {
        let (mut connection, mut entries) = (Connection::open(self.address).await, String::new());
        let request =
            json!({"QueueUrl": self.url, "MaxNumberOfMessages": BATCH, "WaitTimeSeconds": 1})
                .to_string();
        while self.deleted.get() < self.messages {
            let reply = connection.call("ReceiveMessage", &[&request]).await;
            let Received { messages } = serde_json::from_str(reply).unwrap();
            let count = messages.len();
            if count == 0 {
                let missing = self.messages - self.deleted.get();
                assert!(self.last_delete.get().elapsed() < STALL, "{missing} messages never came");
                continue;
            }
            for (id, Message { body, receipt_handle }) in messages.into_iter().enumerate() {
                self.check(body);
                write!(entries, r#"{{"Id":"{id}","ReceiptHandle":"{receipt_handle}"}},"#).unwrap();
            }
            self.call_batch(&mut connection, "DeleteMessageBatch", &mut entries, count).await;
            self.receives.update(|receives| receives + 1);
            self.deleted.update(|deleted| deleted + count);
            self.last_delete.set(Instant::now());
        }
    }

    fn check(&self, body: &str) {
        let n: usize =
            body.strip_suffix(FILLER).and_then(|n| n.parse().ok()).expect("a whole body");
        let mut arrived = self.arrived.borrow_mut();
        assert!(!std::mem::replace(&mut arrived[n], true), "message {n} came twice");
        assert!(!self.fifo || n < GROUPS || arrived[n - GROUPS], "message {n} came too early");
    }

    /// Sends `count` entries, each followed by a comma, and clears them. Every one must succeed.
    async fn call_batch(
        &self,
        connection: &mut Connection,
        action: &str,
        entries: &mut String,
        count: usize,
    ) {
        let body =
            [r#"{"QueueUrl":""#, self.url, r#"","Entries":["#, entries.trim_end_matches(','), "]}"];
        let reply = connection.call(action, &body).await;
        let BatchResult { successful } = serde_json::from_str(reply).unwrap();
        assert_eq!(successful.len(), count, "{action}: {reply}");
        entries.clear();
    }
}

async fn call_once(address: &str, action: &str, request: Value) -> Value {
    let mut connection = Connection::open(address).await;
    serde_json::from_str(connection.call(action, &[&request.to_string()]).await).unwrap()
}

/// A keep-alive connection that speaks the JSON protocol.
struct Connection {
    stream: BufReader<TcpStream>,
    /// The part of a request's head that never changes.
    head: String,
    text: String,
    reply: Vec<u8>,
}

impl Connection {
    async fn open(address: &str) -> Self {
        let stream = TcpStream::connect(address).await.unwrap();
        stream.set_nodelay(true).unwrap();
        Self {
            stream: BufReader::with_capacity(16 << 10, stream),
            head: format!(
                "POST / HTTP/1.1\r\nhost: {address}\r\ncontent-type: application/x-amz-json-1.0"
            ),
            text: String::new(),
            reply: Vec::new(),
        }
    }

    /// Sends a body that is given in parts, and returns the body of a successful reply.
    async fn call(&mut self, action: &str, body: &[&str]) -> &str {
        let Self { stream, head, text, reply } = self;
        let length: usize = body.iter().map(|part| part.len()).sum();
        text.clear();
        write!(
            text,
            "{head}\r\nx-amz-target: AmazonSQS.{action}\r\ncontent-length: {length}\r\n\r\n"
        )
        .unwrap();
        text.extend(body.iter().copied());
        stream.write_all(text.as_bytes()).await.unwrap();

        text.clear();
        while !text.ends_with("\r\n\r\n") {
            assert!(stream.read_line(text).await.unwrap() > 0, "the server closed the connection");
        }
        let mut headers = text.lines().filter_map(|line| line.split_once(": "));
        let (_, length) = headers
            .find(|(name, _)| name.eq_ignore_ascii_case("content-length"))
            .expect("a content-length header");
        reply.resize(length.parse().unwrap(), 0);
        stream.read_exact(reply).await.unwrap();
        let reply = str::from_utf8(reply).unwrap();
        assert!(text.starts_with("HTTP/1.1 200"), "{action}: {text}{reply}");
        reply
    }
}
