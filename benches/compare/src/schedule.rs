//! Which workloads there are, and which systems run them.

use clap::ValueEnum;

use crate::systems::Kind;

/// Events a second in the two steady workloads.
pub const STEADY_RATE: u32 = 5000;
pub const FAST_RATE: u32 = 100_000;

/// The light ones are first, so that they do not pay for tidying up after the heavy ones.
#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Workload {
    Idle,
    IdleShards,
    Steady,
    SteadyFast,
    Skewed,
    Killed,
    Connections,
    EightShards,
    ManyWorkers,
    Python,
    ManyKeys,
    ThreeNodes,
    Headers,
    OneKey,
    NewKeys,
    Large,
}

impl Workload {
    pub fn name(self) -> String {
        self.to_possible_value().expect("none is hidden").get_name().into()
    }

    pub fn is_idle(self) -> bool {
        matches!(self, Self::Idle | Self::IdleShards)
    }

    pub fn runs_on(self, kind: Kind) -> bool {
        match self {
            Self::IdleShards
            | Self::EightShards
            | Self::ManyWorkers
            | Self::Python
            | Self::ThreeNodes
            | Self::Headers => kind == Kind::Keylane,
            // The others cannot sustain the rate, or only just.
            Self::SteadyFast => matches!(kind, Kind::Keylane | Kind::KafkaSync | Kind::Kafka),
            // With key locks, every claim of 100 workers would search the same oldest rows.
            Self::Connections => kind != Kind::PostgresLocks,
            _ => true,
        }
    }

    /// To save time, peers run these only in the last round. No target depends on those figures.
    pub fn runs_once_on(self, kind: Kind) -> bool {
        let is_minor = matches!(
            self,
            Self::SteadyFast | Self::Skewed | Self::Killed | Self::OneKey | Self::NewKeys
        );
        is_minor && kind != Kind::Keylane
    }
}
