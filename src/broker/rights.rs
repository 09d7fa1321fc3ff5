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
    pub sha256: String,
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

    pub(crate) fn check(&self) -> Result<(), String> {
        let name = &self.name;
        if name.is_empty() || name.len() > limits::NAME_BYTES || name.contains(char::is_control) {
            return Err(format!("every token needs a name of 1 to {} bytes", limits::NAME_BYTES));
        }
        if self.sha256.len() != 64 || !self.sha256.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return Err(format!("token {name:?}: sha256 must be 64 hexadecimal digits"));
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
