//! What a token may do to which queues.

use std::fmt;

use keylane_core::limits;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Right {
    Push,
    Work,
    Read,
    /// Includes the others.
    Admin,
}

impl fmt::Display for Right {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Push => "push",
            Self::Work => "work",
            Self::Read => "read",
            Self::Admin => "admin",
        })
    }
}

/// One `[[token]]` of the file. Each right has its patterns: a queue's name, or a prefix and `*`.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Grant {
    pub name: String,
    /// The hash of a bearer token. An SQS key has the next two fields in its place.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub sha256: String,
    /// The hash of an access key id.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub sqs_key_sha256: String,
    /// Together with the access key id, this gives the secret access key.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub sqs_seed: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub push: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub work: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub read: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub admin: Vec<String>,
}

impl Grant {
    /// The patterns of the queues on which it has `right`.
    pub(crate) fn patterns(&self, right: Right) -> impl Iterator<Item = &str> {
        let own = match right {
            Right::Push => &self.push[..],
            Right::Work => &self.work,
            Right::Read => &self.read,
            Right::Admin => &[],
        };
        own.iter().chain(&self.admin).map(String::as_str)
    }

    pub(crate) fn allows(&self, right: Right, queue: &str) -> bool {
        self.patterns(right).any(|pattern| match pattern.strip_suffix('*') {
            Some(prefix) => queue.starts_with(prefix),
            None => queue == pattern,
        })
    }

    pub(crate) fn is_sqs_key(&self) -> bool {
        !self.sqs_key_sha256.is_empty() || !self.sqs_seed.is_empty()
    }

    pub(crate) fn check(&self) -> Result<(), String> {
        let name = &self.name;
        if name.is_empty() || name.len() > limits::NAME_BYTES || name.contains(char::is_control) {
            return Err(format!("every token needs a name of 1 to {} bytes", limits::NAME_BYTES));
        }
        let is_hex = |text: &str| text.len() == 64 && text.bytes().all(|it| it.is_ascii_hexdigit());
        if !self.is_sqs_key() {
            if !is_hex(&self.sha256) {
                return Err(format!("token {name:?}: sha256 must be 64 hexadecimal digits"));
            }
        } else if !(is_hex(&self.sqs_key_sha256)
            && is_hex(&self.sqs_seed)
            && self.sha256.is_empty())
        {
            return Err(format!(
                "token {name:?}: an SQS key has sqs_key_sha256 and sqs_seed, each of 64 hexadecimal \
                 digits, and no sha256"
            ));
        }
        let mut patterns = [&self.push, &self.work, &self.read, &self.admin].into_iter().flatten();
        let odd = |pattern: &&String| {
            let stem = pattern.strip_suffix('*').unwrap_or(pattern);
            pattern.is_empty() || stem.contains(['*', '?', '[', ',', ' '])
        };
        match patterns.find(odd) {
            Some(pattern) => Err(format!(
                "token {name:?}: {pattern:?} is neither a queue's name nor a prefix followed by *"
            )),
            None => Ok(()),
        }
    }
}
