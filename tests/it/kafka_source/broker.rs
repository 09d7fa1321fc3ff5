//! Apache Kafka as one KRaft node, from the jars that `tests/kafka/fetch` puts in `target/kafka`.

use std::{
    fs,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    sync::LazyLock,
    time::{Duration, Instant},
};

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use rdkafka::{
    ClientConfig, TopicPartitionList,
    config::RDKafkaLogLevel,
    consumer::{BaseConsumer, Consumer},
};
use tempfile::TempDir;
use tokio::sync::Mutex;

use crate::{
    encryption::Authority,
    support::{Port, WAIT_TIMEOUT},
};

pub const USER: &str = "keylane";
pub const PASSWORD: &str = "correct-horse";

const JARS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/target/kafka");
const JAVA_OPTIONS: [&str; 4] = [
    "-Xmx384m",
    "-XX:+UseSerialGC",
    "-XX:TieredStopAtLevel=1",
    "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
];
/// A static is never dropped. So this shell kills the broker at a line of input, and also removes
/// its directory at the end of input, which comes when the tests end in any way.
const SUPERVISOR: &str = r#"java "$@" >>log 2>&1 &
read -r _; ended=$?; kill -9 $!; wait; [ $ended = 0 ] || rm -rf "$0""#;
const PROPERTIES: &str = "
process.roles=broker,controller
node.id=1
controller.listener.names=CONTROLLER
inter.broker.listener.name=PLAINTEXT
listener.security.protocol.map=CONTROLLER:PLAINTEXT,PLAINTEXT:PLAINTEXT,SECURE:SASL_SSL
sasl.enabled.mechanisms=SCRAM-SHA-512
listener.name.secure.scram-sha-512.sasl.jaas.config=\
    org.apache.kafka.common.security.scram.ScramLoginModule required;
ssl.keystore.type=PEM
ssl.keystore.location=keystore.pem
log.dirs=data
auto.create.topics.enable=false
message.max.bytes=4000000
group.initial.rebalance.delay.ms=0
offsets.topic.num.partitions=1
offsets.topic.replication.factor=1
transaction.state.log.num.partitions=1
transaction.state.log.replication.factor=1
transaction.state.log.min.isr=1
log.cleaner.backoff.ms=200
log.cleaner.dedupe.buffer.size=4194304
broker.heartbeat.interval.ms=500
";

/// The broker of most tests.
pub static SHARED: LazyLock<Broker> = LazyLock::new(Broker::new);
/// A second cluster, which one test at a time may stop.
pub static SPARE: LazyLock<Mutex<Broker>> = LazyLock::new(|| Mutex::new(Broker::new()));

pub struct Broker {
    pub plain: Port,
    /// SASL/SCRAM over TLS.
    pub secure: Port,
    controller: Port,
    directory: TempDir,
    supervisor: Option<Child>,
}

impl Broker {
    fn new() -> Self {
        assert!(Path::new(JARS).is_dir(), "Kafka's jars are missing: run tests/kafka/fetch");
        let [plain, secure, controller] = [(); 3].map(|()| Port::reserve());
        let mut broker = Self {
            plain,
            secure,
            controller,
            directory: TempDir::new().unwrap(),
            supervisor: None,
        };
        broker.format();
        broker.start();
        broker
    }

    fn format(&self) {
        let [plain, secure, controller] =
            [&self.plain, &self.secure, &self.controller].map(|port| &port.address);
        let properties = format!(
            "{PROPERTIES}controller.quorum.voters=1@{controller}\n\
             listeners=PLAINTEXT://{plain},SECURE://{secure},CONTROLLER://{controller}\n"
        );
        let authority = Authority::new("Kafka's authority");
        let (certificate, key) = authority.issue();
        fs::write(self.path("server.properties"), properties).unwrap();
        fs::write(self.path("keystore.pem"), key + &certificate).unwrap();
        fs::write(self.path("ca.pem"), authority.0.pem()).unwrap();

        let cluster = BASE64_URL_SAFE_NO_PAD.encode(fastrand::u128(..).to_le_bytes());
        let mut java = Command::new("java");
        java.current_dir(&self.directory).args(JAVA_OPTIONS).args(["-cp", &format!("{JARS}/*")]);
        java.args(["kafka.tools.StorageTool", "format", "--config", "server.properties"]);
        java.arg(format!("--cluster-id={cluster}"));
        java.arg(format!("--add-scram=SCRAM-SHA-512=[name={USER},password={PASSWORD}]"));
        let output = java.output().expect("Java 17 or later");
        assert!(output.status.success(), "{output:?}");
    }

    /// Returns once it serves consumer groups.
    pub fn start(&mut self) {
        let mut shell = Command::new("sh");
        shell.current_dir(&self.directory).args(["-c", SUPERVISOR]).arg(self.directory.path());
        shell.args(JAVA_OPTIONS).args(["-cp", &format!("{JARS}/*")]);
        shell.args(["kafka.Kafka", "server.properties"]);
        shell.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        self.supervisor = Some(shell.spawn().unwrap());

        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", &self.plain.address).set("group.id", "ready");
        config.set("reconnect.backoff.max.ms", "500").set_log_level(RDKafkaLogLevel::Emerg);
        let (consumer, began): (BaseConsumer, _) = (config.create().unwrap(), Instant::now());
        let mut list = TopicPartitionList::new();
        list.add_partition("any", 0);
        while consumer.committed_offsets(list.clone(), Duration::from_secs(2)).is_err() {
            let log = fs::read_to_string(self.path("log")).unwrap_or_default();
            assert!(began.elapsed() < 5 * WAIT_TIMEOUT, "Kafka did not start:\n{log}");
            std::thread::sleep(Duration::from_millis(100));
        }
    }

    /// `kill -9`.
    pub fn kill(&mut self) {
        let mut supervisor = self.supervisor.take().expect("a running broker");
        std::io::Write::write_all(supervisor.stdin.as_mut().unwrap(), b"\n").unwrap();
        supervisor.wait().unwrap();
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }
}
