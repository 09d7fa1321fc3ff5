//! Ways to wait, and to copy a folder. The library's unit tests include this file too.

use std::{
    fs,
    path::Path,
    time::{Duration, Instant},
};

/// Long enough for a loaded machine. A test that passes never waits this long.
pub const WAIT_TIMEOUT: Duration = Duration::from_secs(60);

pub fn copy_folder(from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
        let to = to.join(entry.file_name());
        if entry.path().is_dir() {
            copy_folder(&entry.path(), &to)
        } else {
            _ = fs::copy(entry.path(), to).unwrap()
        }
    }
}

/// Polls `probe` until it gives a value.
pub async fn eventually<T>(what: &str, mut probe: impl AsyncFnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = within(what, probe()).await {
            return value;
        }
        assert!(start.elapsed() < WAIT_TIMEOUT, "gave up waiting for: {what}");
        let pause =
            (start.elapsed() / 10).clamp(Duration::from_millis(5), Duration::from_millis(200));
        tokio::time::sleep(pause).await;
    }
}

/// What a probe saw last, which is printed if the test fails while it waits.
#[derive(Default)]
pub struct LastSeen(String);

impl LastSeen {
    pub fn note<T: std::fmt::Debug>(&mut self, seen: T) -> T {
        self.0 = format!("{seen:?}");
        seen
    }
}

impl Drop for LastSeen {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("last seen: {}", self.0);
        }
    }
}

/// The output of `future`, which must not hang.
pub async fn within<T>(what: &str, future: impl IntoFuture<Output = T>) -> T {
    let output = tokio::time::timeout(WAIT_TIMEOUT, future).await;
    output.unwrap_or_else(|_| panic!("gave up waiting for: {what}"))
}
