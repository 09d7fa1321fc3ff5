//! The tokens file: who may do what to which queues.
//!
//! Nothing in it is a credential. Of a token it holds the hash. Tokens are 256 random bits, so a fast
//! hash is enough, and looking one up by its hash tells nothing about any token through its timing.
//!
//! An SQS client signs its requests, so the server needs the client's secret. It computes that from two
//! halves: a seed, which only the file has, and the random access key id, which comes with each request
//! and of which the file has only the hash.

use std::{
    collections::{HashMap, HashSet},
    io::{Read, Write},
    path::Path,
    sync::Arc,
};

use keylane_storage::permissions;
use ring::hmac;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use tokio_util::sync::CancellationToken;

use super::{
    Error,
    watched::{FromFiles, Loaded},
};
use crate::broker::Grant;

#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct File {
    pub token: Vec<Grant>,
}

impl File {
    /// An error names a line and does not quote it, since a token may have been pasted there.
    pub fn parse(text: &str) -> Result<Self, String> {
        let file: Self = toml::from_str(text).map_err(|error| toml_fault(text, &error))?;
        let (mut names, mut hashes) = (HashSet::new(), HashMap::new());
        for grant in &file.token {
            grant.check()?;
            if !names.insert(&grant.name) {
                return Err(format!("two tokens are named {:?}", grant.name));
            }
            if let Some(twin) = hashes.insert(lookup_key(grant), &grant.name) {
                return Err(format!("tokens {twin:?} and {:?} have the same hash", grant.name));
            }
        }
        Ok(file)
    }
}

/// What is wrong with the TOML in `text`, in one line.
fn toml_fault(text: &str, error: &toml::de::Error) -> String {
    let before = text.bytes().take(error.span().map_or(0, |span| span.start));
    let line = 1 + before.filter(|&byte| byte == b'\n').count();
    format!("line {line}: {}", error.message().trim().replace('\n', "; "))
}

/// A token's `sha256`.
pub(crate) fn hash(token: &[u8]) -> String {
    hex::encode(Sha256::digest(token))
}

/// Generates a token with the name and rights of `grant`, adds its hash to the tokens file at
/// `path`, and returns the token. The file is created if it is missing.
pub fn create_token(path: &Path, grant: Grant) -> Result<String, Error> {
    let token = format!("kl_{}", random_hex::<32>()?);
    append(path, Grant { sha256: hash(token.as_bytes()), ..grant })?;
    Ok(token)
}

/// What a client of the SQS API signs its requests with.
pub struct SqsCredentials {
    pub access_key_id: String,
    pub secret_access_key: String,
}

/// Like [`create_token`], for a client of the SQS API.
pub fn create_sqs_credentials(path: &Path, grant: Grant) -> Result<SqsCredentials, Error> {
    let access_key_id = format!("KL{}", random_hex::<16>()?.to_ascii_uppercase());
    let (sqs_key_sha256, sqs_seed) = (hash(access_key_id.as_bytes()), random_hex::<32>()?);
    let secret_access_key = sqs_secret(&sqs_seed, &access_key_id);
    append(path, Grant { sqs_key_sha256, sqs_seed, ..grant })?;
    Ok(SqsCredentials { access_key_id, secret_access_key })
}

fn sqs_secret(seed: &str, key_id: &str) -> String {
    let key = hmac::Key::new(hmac::HMAC_SHA256, seed.as_bytes());
    hex::encode(hmac::sign(&key, key_id.as_bytes()))
}

fn random_hex<const BYTES: usize>() -> Result<String, Error> {
    let mut bytes = [0; BYTES];
    getrandom::fill(&mut bytes)
        .map_err(|_| Error::Data("the system gave no random numbers".into()))?;
    Ok(hex::encode(bytes))
}

fn append(path: &Path, grant: Grant) -> Result<(), Error> {
    grant.check().map_err(Error::Config)?;
    let mut entry = toml::to_string(&File { token: vec![grant] }).expect("TOML holds any string");

    let cannot_add = format!("cannot add to {}", path.display());
    let failed = |cause| Error::Data(format!("{cannot_add}: {cause}"));
    let file = permissions::file_options().read(true).append(true).create(true).open(path);
    let (mut file, mut text) = (file.map_err(failed)?, String::new());
    file.lock().and_then(|()| file.read_to_string(&mut text)).map_err(failed)?;
    if !text.is_empty() {
        entry.insert(0, '\n');
    }
    File::parse(&(text + &entry))
        .map_err(|cause| Error::Config(format!("{cannot_add}: {cause}")))?;
    file.write_all(entry.as_bytes()).and_then(|()| file.sync_all()).map_err(failed)
}

pub(crate) struct Token {
    pub grant: Arc<Grant>,
    /// Cancelled when the token is removed or its rights change.
    pub revoked: CancellationToken,
}

/// An SQS key that a request has named. The request has not yet been shown to come from its owner.
pub(super) struct SqsKey {
    pub token: Arc<Token>,
    pub secret: String,
    id: String,
}

impl SqsKey {
    /// The `authorization` header with which the other APIs accept this key.
    pub fn authorization(&self) -> String {
        format!("Bearer {}:{}", self.id, self.secret)
    }
}

/// Keeps the hashes of access key ids apart from those of tokens, so that an id is never taken for a token.
const SQS_PREFIX: &str = "sqs:";

fn lookup_key(grant: &Grant) -> String {
    match grant.is_sqs_key() {
        true => format!("{SQS_PREFIX}{}", grant.sqs_key_sha256.to_ascii_lowercase()),
        false => grant.sha256.to_ascii_lowercase(),
    }
}

/// The tokens in force, by [`lookup_key`].
pub(super) struct Tokens(HashMap<String, Arc<Token>>);

impl Tokens {
    /// An SQS key is also a token, when it is written as `ID:SECRET`.
    pub fn find(&self, token: &[u8]) -> Option<Arc<Token>> {
        self.0.get(&hash(token)).cloned().or_else(|| {
            let (id, secret) = str::from_utf8(token).ok()?.split_once(':')?;
            let key = self.find_sqs_key(id)?;
            // By their hashes, so that the time taken tells nothing about the secret.
            (hash(key.secret.as_bytes()) == hash(secret.as_bytes())).then_some(key.token)
        })
    }

    pub fn find_sqs_key(&self, id: &str) -> Option<SqsKey> {
        let token = self.0.get(&format!("{SQS_PREFIX}{}", hash(id.as_bytes())))?.clone();
        Some(SqsKey { secret: sqs_secret(&token.grant.sqs_seed, id), id: id.to_owned(), token })
    }
}

impl FromFiles for Tokens {
    const WHAT: &str = "the tokens";

    fn from_files(files: &[Loaded], old: Option<&Self>) -> Result<Self, String> {
        let file = File::parse(&String::from_utf8_lossy(&files[0].bytes))
            .map_err(|cause| format!("{}: {cause}", files[0].path.display()))?;
        let mut old = old.map(|old| old.0.clone()).unwrap_or_default();
        let mut tokens = HashMap::new();
        for grant in file.token {
            let hash = lookup_key(&grant);
            let unchanged = old.get(&hash).is_some_and(|token| *token.grant == grant);
            let kept = if unchanged { old.remove(&hash) } else { None };
            let new =
                || Arc::new(Token { grant: Arc::new(grant), revoked: CancellationToken::new() });
            tokens.insert(hash, kept.unwrap_or_else(new));
        }
        old.values().for_each(|token| token.revoked.cancel());
        Ok(Self(tokens))
    }
}

#[cfg(test)]
mod tests;
