//! Sets up the server's log on standard error, and the export of its traces.

use std::io::{self, Write};

use anyhow::Result;
use keylane::server::CALL_SPANS;
use opentelemetry::trace::TracerProvider;
use opentelemetry_otlp::{SpanExporter, WithExportConfig};
use opentelemetry_sdk::{Resource, trace::SdkTracerProvider};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::{Layer, filter::Targets, layer::SubscriberExt, util::SubscriberInitExt};

use super::flags::{Flags, LogFormat};
use crate::{cli::exit::Exit, text};

/// Returns the exporter of traces, if there is one. The caller must shut it down.
pub(super) fn start(flags: &Flags) -> Result<Option<SdkTracerProvider>> {
    // Libraries log only warnings and errors. At lower levels they would log headers and frames.
    let filter = Targets::new()
        .with_default(flags.log_level.min(LevelFilter::WARN))
        .with_target("keylane", flags.log_level)
        .with_target("openraft", LevelFilter::OFF);
    let format = flags.log_format;
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(move || EscapingWriter(format))
        .with_ansi(false)
        .log_internal_errors(false);
    let lines = match format {
        LogFormat::Text => lines.with_target(false).boxed(),
        LogFormat::Json => lines.json().flatten_event(true).boxed(),
    };

    let traces = flags.otlp_endpoint.as_deref().map(exporter).transpose()?;
    let spans = traces.as_ref().map(|traces| {
        let calls = Targets::new().with_target(CALL_SPANS, LevelFilter::DEBUG);
        tracing_opentelemetry::layer().with_tracer(traces.tracer("keylane")).with_filter(calls)
    });
    tracing_subscriber::registry().with(lines.with_filter(filter)).with(spans).init();
    Ok(traces)
}

fn exporter(endpoint: &str) -> Result<SdkTracerProvider> {
    let invalid = || Exit::Invalid.error("--otlp-endpoint must be written http://HOST:PORT");
    if !endpoint.starts_with("http://") {
        return Err(invalid());
    }
    let exporter = SpanExporter::builder()
        .with_tonic()
        .with_endpoint(endpoint)
        .build()
        .map_err(|_| invalid())?;
    let resource = Resource::builder().with_service_name("keylane").build();
    Ok(SdkTracerProvider::builder().with_batch_exporter(exporter).with_resource(resource).build())
}

/// Writes each log event as exactly one line, whatever characters its keys and reasons contain.
struct EscapingWriter(LogFormat);

impl Write for EscapingWriter {
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        let text = String::from_utf8_lossy(event.strip_suffix(b"\n").unwrap_or(event));
        let line = match self.0 {
            LogFormat::Text => text::escape(&text),
            LogFormat::Json => text::escape_json(&text),
        };
        io::stderr().write_all(format!("{line}\n").as_bytes())?;
        Ok(event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
