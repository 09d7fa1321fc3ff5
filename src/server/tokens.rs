//! The tokens file: who may do what to which queues.
//!
//! It holds only hashes. Tokens are 256 random bits, so a fast hash is enough, and looking one up
//! by its hash tells nothing about any token through its timing.

use std::{
    collections::{HashMap, HashSet},
    io::{Read, Write},
    path::Path,
    sync::Arc,
};

use keylane_storage::permissions;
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
            if let Some(twin) = hashes.insert(grant.sha256.to_ascii_lowercase(), &grant.name) {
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
    hex(&Sha256::digest(token))
}

/// Generates a token with the name and rights of `grant`, adds its hash to the tokens file at
/// `path`, and returns the token. The file is created if it is missing.
pub fn create_token(path: &Path, grant: Grant) -> Result<String, Error> {
    let mut secret = [0; 32];
    getrandom::fill(&mut secret)
        .map_err(|_| Error::Data("the system gave no random numbers".into()))?;
    let token = format!("kl_{}", hex(&secret));
    let grant = Grant { sha256: hash(token.as_bytes()), ..grant };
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
    file.write_all(entry.as_bytes()).and_then(|()| file.sync_all()).map_err(failed)?;
    Ok(token)
}

fn hex(bytes: &[u8]) -> String {
    let digits = bytes.iter().flat_map(|byte| [byte >> 4, byte & 15]);
    digits.filter_map(|digit| char::from_digit(digit.into(), 16)).collect()
}

pub(crate) struct Token {
    pub grant: Arc<Grant>,
    /// Cancelled when the token is removed or its rights change.
    pub revoked: CancellationToken,
}

/// The tokens in force, by hash.
pub(super) struct Tokens(HashMap<String, Arc<Token>>);

impl Tokens {
    pub fn find(&self, token: &[u8]) -> Option<Arc<Token>> {
        self.0.get(&hash(token)).cloned()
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
            let hash = grant.sha256.to_ascii_lowercase();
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
