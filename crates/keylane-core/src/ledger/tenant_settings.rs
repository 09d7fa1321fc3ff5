//! The settings of one tenant, which override its queue's defaults.

use serde::{Deserialize, Serialize};

use super::settings::{DEFAULT, invalid_value, unknown};
use super::{Rate, Refusal, Settings, Value};
use crate::limits::TOP_WEIGHT;

/// A change to one of a tenant's settings. An outer `None` returns it to the queue's default, and an inner one
/// stands for `off`. They are logged by position.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum TenantSetting {
    Weight(Option<u32>),
    Rate(Option<Option<Rate>>),
    Concurrency(Option<Option<u32>>),
    MaxPending(Option<Option<u64>>),
    Paused(bool),
}

/// What a tenant has set for itself.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Overrides {
    weight: Option<u32>,
    rate: Option<Option<Rate>>,
    concurrency: Option<Option<u32>>,
    max_pending: Option<Option<u64>>,
    paused: bool,
}

/// The settings that apply to a tenant.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TenantSettings {
    pub weight: u32,
    pub rate: Option<Rate>,
    pub concurrency: Option<u32>,
    pub max_pending: Option<u64>,
    pub paused: bool,
}

const NAMES: [&str; 4] = ["weight", "rate", "concurrency", "max_pending"];

impl TenantSetting {
    pub fn parse_all(changes: &[(String, String)]) -> Result<Vec<Self>, Refusal> {
        changes.iter().map(|(name, text)| Self::parse(name, text.trim())).collect()
    }

    fn parse(name: &str, text: &str) -> Result<Self, Refusal> {
        fn own<T: Value>(text: &str) -> Result<Option<T>, String> {
            (text != DEFAULT).then(|| T::parse(text)).transpose()
        }
        let parsed = match name {
            "weight" => own(text).map(Self::Weight),
            "rate" => own(text).map(Self::Rate),
            "concurrency" => own(text).map(Self::Concurrency),
            "max_pending" => own(text).map(Self::MaxPending),
            _ => return Err(unknown(name, &NAMES)),
        };
        let checked = parsed.and_then(|setting| match setting {
            Self::Weight(Some(weight)) if !(1..=TOP_WEIGHT).contains(&weight) => {
                Err(format!("from 1 to {TOP_WEIGHT}"))
            }
            Self::Concurrency(Some(Some(0))) | Self::MaxPending(Some(Some(0))) => {
                Err("at least 1".into())
            }
            valid => Ok(valid),
        });
        checked.map_err(|expected| invalid_value(name, text, &expected))
    }
}

impl Overrides {
    pub fn set(&mut self, setting: TenantSetting) {
        match setting {
            TenantSetting::Weight(weight) => self.weight = weight,
            TenantSetting::Rate(rate) => self.rate = rate,
            TenantSetting::Concurrency(concurrency) => self.concurrency = concurrency,
            TenantSetting::MaxPending(max_pending) => self.max_pending = max_pending,
            TenantSetting::Paused(paused) => self.paused = paused,
        }
    }

    /// The changes that rebuild it.
    pub fn all(&self) -> Vec<TenantSetting> {
        vec![
            TenantSetting::Weight(self.weight),
            TenantSetting::Rate(self.rate),
            TenantSetting::Concurrency(self.concurrency),
            TenantSetting::MaxPending(self.max_pending),
            TenantSetting::Paused(self.paused),
        ]
    }

    /// The names of the settings that it overrides.
    pub fn names(&self) -> impl Iterator<Item = &'static str> {
        let Self { weight, rate, concurrency, max_pending, .. } = self;
        let set = [weight.is_some(), rate.is_some(), concurrency.is_some(), max_pending.is_some()];
        NAMES.into_iter().zip(set).filter_map(|(name, is_set)| is_set.then_some(name))
    }

    #[inline]
    pub fn over(&self, defaults: &Settings) -> TenantSettings {
        TenantSettings {
            weight: self.weight.unwrap_or(1).max(1),
            rate: self.rate.unwrap_or(defaults.rate_per_tenant),
            concurrency: self.concurrency.unwrap_or(defaults.concurrency_per_tenant),
            max_pending: self.max_pending.unwrap_or(defaults.max_pending_per_tenant),
            paused: self.paused,
        }
    }
}

impl TenantSettings {
    /// Every setting with its value, as users write them.
    pub fn list(&self) -> impl Iterator<Item = (String, String)> + use<> {
        let Self { weight, rate, concurrency, max_pending, .. } = self;
        let values = [weight.show(), rate.show(), concurrency.show(), max_pending.show()];
        NAMES.map(str::to_owned).into_iter().zip(values)
    }
}
