//! Which workloads there are, which systems run them, and what each measures.

use clap::ValueEnum;

use crate::crowd::Crowd;
use crate::figures::Measure::{self, *};
use crate::systems::Kind;
use crate::workloads::ThroughputLoad;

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

    pub fn measures(self) -> &'static [Measure] {
        match self {
            Self::Idle => &[IdleMemory, IdleCpu],
            Self::IdleShards => &[IdleShardsCpu],
            Self::Steady => &[SteadyMedian, SteadyTail],
            Self::SteadyFast => &[FastMedian, FastTail],
            Self::Skewed => &[Skewed],
            Self::Killed => &[Killed],
            Self::Connections => &[CrowdRate(Crowd::Plain), CrowdCpu(Crowd::Plain)],
            Self::EightShards => &[CrowdRate(Crowd::EightShards), CrowdCpu(Crowd::EightShards)],
            Self::ManyWorkers => &[CrowdRate(Crowd::ManyWorkers), CrowdCpu(Crowd::ManyWorkers)],
            Self::Python => &[PythonPush, PythonHandle],
            Self::ManyKeys => &[Rate(ThroughputLoad::ManyKeys)],
            Self::ThreeNodes => &[Rate(ThroughputLoad::ThreeNodes)],
            Self::Headers => &[Rate(ThroughputLoad::Headers)],
            Self::OneKey => &[Rate(ThroughputLoad::OneKey)],
            Self::NewKeys => &[Rate(ThroughputLoad::NewKeys)],
            Self::Large => &[Rate(ThroughputLoad::Large)],
        }
    }
}
