//! What is stored stays stored, and what is damaged is said to be.

mod backup;
#[allow(dead_code, reason = "the unit tests of the library use the rest")]
mod calls;
mod damage;
mod durability;
mod format;
mod outbox;
mod replace;

use std::fs;
use std::path::{Path, PathBuf};

use self::calls::Calls;
use crate::support::{keylane, within};

struct Ran {
    status: i32,
    /// Standard output, then standard error.
    text: String,
}

/// Runs the binary, with `--data`.
async fn offline(arguments: &[&str], data: &Path) -> Ran {
    run(&[arguments, &["--data", data.to_str().unwrap()]].concat()).await
}

async fn run(arguments: &[&str]) -> Ran {
    let mut command = keylane();
    let output =
        within("a command", command.args(arguments).stdin(std::process::Stdio::null()).output())
            .await
            .unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    Ran { status: output.status.code().unwrap(), text }
}

impl Ran {
    #[track_caller]
    fn expect(self, status: i32, parts: &[&str]) -> Self {
        assert_eq!(self.status, status, "{}", self.text);
        for part in parts {
            assert!(self.text.contains(part), "{part:?} is not in:\n{}", self.text);
        }
        self
    }
}

/// The shard's last file whose name starts like this.
fn file(data: &Path, kind: &str) -> PathBuf {
    let paths = fs::read_dir(data.join("shard-0")).unwrap().map(|entry| entry.unwrap().path());
    let named = |path: &PathBuf| path.file_name().unwrap().to_str().unwrap().starts_with(kind);
    paths.filter(|path| named(path) && path.extension().is_none()).max().expect(kind)
}

/// Flips a bit in the first place where the file has `text`, and says where that is.
fn flip(path: &Path, text: &str) -> usize {
    let mut bytes = fs::read(path).unwrap();
    let offset = bytes.windows(text.len()).position(|it| it == text.as_bytes()).expect(text);
    bytes[offset] ^= 1;
    fs::write(path, bytes).unwrap();
    offset
}
