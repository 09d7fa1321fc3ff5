//! The Python SDK's rates, from its own benchmark, which also checks the deliveries.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tokio::process::Command;

const PACKAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../clients/python");
/// About how many events a step handles in a second.
const RATE: f64 = 200_000.0;

/// Events a second of a producer and of a worker.
pub async fn rates(port: u16, span: Duration) -> Result<[f64; 2]> {
    let mut command = Command::new("python3");
    command.arg(format!("{PACKAGE}/benches/throughput.py"));
    command.env("PYTHONPATH", format!("{PACKAGE}/src")).kill_on_drop(true);
    command.args(["--json", "--modes", "threads", "--server", &format!("127.0.0.1:{port}")]);
    command.args(["--events", &format!("{:.0}", RATE * span.as_secs_f64())]);
    let output = command.output().await.context("cannot run python3")?;
    let errors = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "throughput.py failed: {}", errors.trim());

    let steps = serde_json::Deserializer::from_slice(&output.stdout).into_iter();
    let steps: Vec<Value> = steps.collect::<Result<_, _>>()?;
    let rate = |name: &str| {
        let step = steps.iter().find(|step| step["step"] == name);
        let rate = step.and_then(|step| step["events_per_second"].as_f64());
        rate.with_context(|| format!("throughput.py printed no rate for `{name}`"))
    };
    Ok([rate("push")?, rate("handle")?])
}
