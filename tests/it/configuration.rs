//! The server's settings come from flags, then variables, then a file, and mistakes are named.

use std::fs;

use tempfile::NamedTempFile;
use tonic::Code;

use crate::{
    serving::refused_start,
    support::{
        Process,
        calls::{http_get, push},
        keylane,
    },
};

#[tokio::test]
async fn flag_beats_variable_beats_file() {
    let file = NamedTempFile::new().unwrap();
    let text = "max-connections = 11\ncreate_on_push = false\ninsecure = true\ncache-size = '8MiB'";
    fs::write(&file, text).unwrap();
    let mut server = Process::reserve();
    server.args = vec!["--config".into(), file.path().to_str().unwrap().into()];
    for expected in [11, 12, 13] {
        match expected {
            12 => server.envs.push(("KEYLANE_SERVE_MAX_CONNECTIONS".into(), "12".into())),
            13 => server.args.push("--max-connections=13".into()),
            _ => {}
        }
        server.restart().await;
        let metrics = http_get(server.http_address(), "/metrics", &[]).await.body;
        assert!(metrics.contains(&format!("\nkeylane_max_connections {expected}\n")), "{metrics}");
        assert_eq!(
            push(&server.channel().await, "q", &["a"]).await.unwrap_err().code(),
            Code::NotFound
        );
    }
}

#[tokio::test]
async fn mistake_is_refused_with_the_nearest_name_or_the_expected_value() {
    let (file, directory) = (NamedTempFile::new().unwrap(), tempfile::tempdir().unwrap());
    for (text, variable, expected) in [
        ("lisen = '127.0.0.1:0'", "OTHER", "no setting \"lisen\": the nearest is \"listen\""),
        ("memory = '1GiB'", "OTHER", "the nearest is \"memory-budget\""),
        ("", "KEYLANE_SERVE_KEEPALIFE", "the nearest is \"KEYLANE_SERVE_KEEPALIVE\""),
        ("keepalive = 10", "OTHER", "keepalive cannot be \"10\": expected a duration"),
        ("keepalive = '0s'", "OTHER", "--keepalive must be from"),
        ("max-streams = 0", "OTHER", "--max-streams must be from"),
        ("insecure = 'maybe'", "OTHER", "insecure cannot be \"maybe\""),
        ("tls-cert = 'cert.pem'", "OTHER", "both --tls-cert and --tls-key"),
        ("otlp-endpoint = 'collector'", "OTHER", "http://HOST:PORT"),
        ("\n[http]\nport = 1", "OTHER", "http must be a plain value"),
        ("\nhttp = off", "OTHER", "line 2"),
    ] {
        fs::write(&file, text).unwrap();
        let mut serve = keylane();
        serve.current_dir(&directory).env(variable, "1s");
        serve.args(["serve", "--listen", "127.0.0.1:0", "--config"]).arg(file.path());
        let (status, error) = refused_start(&mut serve).await;
        assert!(status == 2 && error.contains(expected), "{status}: {error}");
    }
    assert_eq!(directory.path().read_dir().unwrap().count(), 0);
}

#[tokio::test]
async fn example_settings_file_is_valid() {
    let example = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/keylane.toml");
    let server = Process::start_with(&["--config", example, "--http", "127.0.0.1:0"]).await;
    push(&server.channel().await, "q", &["a"]).await.unwrap();
}

#[tokio::test]
async fn manual_lists_every_setting() {
    let help =
        String::from_utf8(keylane().args(["serve", "-h"]).output().await.unwrap().stdout).unwrap();
    let manual = include_str!("../../docs/server.md");
    let flags = help.lines().filter_map(|line| line.trim().strip_prefix("--")?.split(' ').next());
    let (listed, missing): (Vec<_>, Vec<_>) =
        flags.partition(|flag| manual.contains(&format!("| `{flag}`")));
    assert!(listed.len() > 20 && missing.is_empty(), "docs/server.md lacks {missing:?}");
}
