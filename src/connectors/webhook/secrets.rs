//! The file of signing secrets, and the signatures that are made with them.
//!
//! No error quotes the file's text.

use std::{
    collections::HashMap,
    fs, mem,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use arc_swap::ArcSwap;
use base64::{
    Engine,
    prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD},
};
use keylane_core::limits::{WEBHOOK_SECRET_FILE_BYTES, WEBHOOK_SECRETS};
use ring::hmac;
use tokio::task::block_in_place;
use tokio_util::task::AbortOnDropHandle;

use crate::text_file;

/// The sizes of a secret that Standard Webhooks allows.
const MIN_SECRET_BYTES: usize = 24;
const MAX_SECRET_BYTES: usize = 64;
const POLL_INTERVAL: Duration = Duration::from_millis(400);

/// The secrets that sign one webhook. There are several while a secret is being replaced.
#[derive(Default)]
pub struct Signer(Vec<hmac::Key>);

/// Signers by tenant. The one under the empty name is for all other tenants.
type Signers = HashMap<String, Arc<Signer>>;

pub struct SecretFile {
    signers: Arc<ArcSwap<Signers>>,
    _reloader: AbortOnDropHandle<()>,
}

impl Signer {
    /// The value of the `webhook-signature` header.
    pub fn sign(&self, id: &str, timestamp: u64, payload: &[u8]) -> String {
        let prefix = format!("{id}.{timestamp}.");
        let signature = |key| {
            let mut context = hmac::Context::with_key(key);
            context.update(prefix.as_bytes());
            context.update(payload);
            format!("v1,{}", BASE64_STANDARD.encode(context.sign()))
        };
        self.0.iter().map(signature).collect::<Vec<_>>().join(" ")
    }
}

impl SecretFile {
    /// Reads the file now, and again whenever it changes.
    pub fn watch(path: &Path) -> Result<Self> {
        let version = file_version(path);
        let signers = Arc::new(ArcSwap::from_pointee(read(path)?));
        let reloader = tokio::spawn(reload(path.into(), version, signers.clone()));
        Ok(Self { signers, _reloader: AbortOnDropHandle::new(reloader) })
    }

    /// Whether the file has a secret that names no tenant.
    pub fn has_shared(&self) -> bool {
        self.signers.load().contains_key("")
    }

    pub fn signer(&self, tenant: &str) -> Result<Arc<Signer>> {
        let signers = self.signers.load();
        let signer = signers.get(tenant).or_else(|| signers.get("")).cloned();
        signer.with_context(|| format!("--secret-file has no secret for the tenant {tenant:?}"))
    }
}

async fn reload(path: PathBuf, mut loaded: Option<FileVersion>, signers: Arc<ArcSwap<Signers>>) {
    let mut previous = loaded;
    loop {
        tokio::time::sleep(POLL_INTERVAL).await;
        block_in_place(|| {
            let current = file_version(&path);
            // A file that has changed since the last look may be half written.
            let is_settled = mem::replace(&mut previous, current) == current;
            if current.is_none() || current == loaded || !is_settled {
                return;
            }
            loaded = current;
            match read(&path) {
                Ok(new) => signers.store(new.into()),
                Err(error) => tracing::warn!("{error:#}; the previous secrets stay in use"),
            }
        });
    }
}

/// The inode, the size and the time of the last change. It is not the modification time, which
/// `cp -p` and build tools can keep the same.
type FileVersion = (u64, u64, i64, i64);

/// `None` for a pipe, which can be read only once.
fn file_version(path: &Path) -> Option<FileVersion> {
    let file = fs::metadata(path).ok().filter(fs::Metadata::is_file)?;
    Some((file.ino(), file.len(), file.ctime(), file.ctime_nsec()))
}

fn read(path: &Path) -> Result<Signers> {
    // An easy mistake, after which the path must not be shown.
    let is_secret = path.to_string_lossy().starts_with("whsec_") && !path.exists();
    ensure!(!is_secret, "--secret-file takes the name of a file, and not the secret itself");
    let read = || parse(&text_file::read(path, WEBHOOK_SECRET_FILE_BYTES)?);
    read().with_context(|| format!("cannot use --secret-file {}", path.display()))
}

fn parse(text: &str) -> Result<Signers> {
    let mut signers = HashMap::<String, Signer>::new();
    for (line, number) in text.lines().map(str::trim).zip(1..) {
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        let (secret, tenant) = line.split_once([' ', '\t']).unwrap_or((line, ""));
        let key = parse_secret(secret).with_context(|| {
            format!(
                "line {number} must start with whsec_ and {MIN_SECRET_BYTES} to \
                 {MAX_SECRET_BYTES} bytes in base64: make a secret with `echo whsec_$(openssl \
                 rand -base64 32)`"
            )
        })?;
        ensure!(
            !tenant.contains("whsec_"),
            "line {number} has two secrets: give each its own line"
        );
        let Signer(keys) = signers.entry(tenant.trim_start().into()).or_default();
        ensure!(
            keys.len() < WEBHOOK_SECRETS,
            "line {number} is over the limit of {WEBHOOK_SECRETS} secrets for one webhook"
        );
        keys.push(key);
    }
    ensure!(!signers.is_empty(), "it has no secret");
    Ok(signers.into_iter().map(|(tenant, signer)| (tenant, signer.into())).collect())
}

fn parse_secret(secret: &str) -> Option<hmac::Key> {
    let encoded = secret.strip_prefix("whsec_")?.trim_end_matches('=');
    let bytes = BASE64_STANDARD_NO_PAD.decode(encoded).ok()?;
    let has_valid_size = (MIN_SECRET_BYTES..=MAX_SECRET_BYTES).contains(&bytes.len());
    has_valid_size.then(|| hmac::Key::new(hmac::HMAC_SHA256, &bytes))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn secret(size: usize) -> String {
        format!("whsec_{}", BASE64_STANDARD.encode(vec![0; size]))
    }

    #[test]
    fn secrets_are_grouped_by_tenant() {
        let (short, long) = (secret(24), secret(64));
        let text = format!("# note\r\n{short}\r\n\n{short}  two words \n{long}\ttwo words");
        let signers = parse(&text).unwrap();
        assert_eq!((signers.len(), signers[""].0.len(), signers["two words"].0.len()), (2, 1, 2));
    }

    #[test]
    fn a_bad_file_is_refused_without_being_quoted() {
        let good = secret(32);
        for (text, expected) in [
            ("# note\n".into(), "no secret"),
            (format!("{good}\n{}", secret(23)), "line 2"),
            (secret(65), "line 1"),
            (good.replace("whsec_", ""), "line 1"),
            (format!("{good}!"), "line 1"),
            (format!("{good} {good}"), "two secrets"),
            (format!("{good}\n").repeat(WEBHOOK_SECRETS + 1), "over the limit"),
        ] {
            let error = format!("{:#}", parse(&text).err().unwrap());
            assert!(error.contains(expected) && !error.contains("AAAA"), "{error}");
        }
    }
}
