//! The timestamps that records carry and that the caller passes to the shard.

use std::ops::Add;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Microseconds since the Unix epoch, on a clock that never jumps while the server runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Time(u64);

impl Time {
    pub const ZERO: Self = Self(0);
    /// Never.
    pub const MAX: Self = Self(u64::MAX);

    pub const fn from_micros(micros: u64) -> Self {
        Self(micros)
    }

    pub const fn as_micros(self) -> u64 {
        self.0
    }

    /// The time since `earlier`, or zero if `earlier` is later.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_micros(self.0.saturating_sub(earlier.0))
    }

    /// This time plus `span`. A span of `None`, which users write as `off`, gives [`Self::MAX`].
    pub fn after(self, span: Option<Duration>) -> Self {
        span.map_or(Self::MAX, |span| self + span)
    }

    /// Makes it earlier by `span`, unless it is [`Self::MAX`].
    pub fn set_back(&mut self, span: Duration) {
        if *self != Self::MAX {
            self.0 = self.0.saturating_sub((Self::ZERO + span).0);
        }
    }

    /// Returns `None` for [`Self::MAX`].
    pub fn finite(self) -> Option<Self> {
        (self != Self::MAX).then_some(self)
    }
}

impl Add<Duration> for Time {
    type Output = Self;

    fn add(self, span: Duration) -> Self {
        Self(self.0.saturating_add(u64::try_from(span.as_micros()).unwrap_or(u64::MAX)))
    }
}
