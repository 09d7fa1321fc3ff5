//! A queue's settings: their names, defaults and ranges. `docs/settings.md` describes each one.
//!
//! The leader parses the user's text into [`Setting`]s and logs those, so that replicas do not parse anything.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::units::{
    DebounceMax, Handover, Keep, OnExhausted, OnLoss, OnOverflow, Order, Percent, QueueNames, Rate,
    Size, Value,
};
use super::{CLAIM_VERSION, HANDOVER_VERSION, PIPELINE_VERSION, Refusal, TENANT_VERSION, labels};
use crate::limits::{LABEL_BYTES, LABELS, NAME_BYTES, TOP_PRIORITY, TYPE_SETTINGS};

/// The value that resets a setting to its default.
pub(super) const DEFAULT: &str = "default";

macro_rules! settings {
    ($($name:ident as $variant:ident: $kind:ty = $default:literal $(, from $least:literal $(to $limit:literal)?)?; $(-> $entry:ident($value:ty);)?)*) => {
        #[derive(Clone, Debug, PartialEq)]
        pub struct Settings {
            $(pub $name: $kind,)*
            pub priorities: BTreeMap<String, u8>,
            pub type_ttls: BTreeMap<String, Option<Duration>>,
            pub type_keeps: BTreeMap<String, Keep>,
            pub type_fan_outs: BTreeMap<String, QueueNames>,
            /// The `tag.NAME` and `sqs.NAME` settings, by their whole names.
            pub labels: BTreeMap<String, String>,
        }

        /// One setting with its value. In a label or a setting for an event type, `None` removes the value.
        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
        pub enum Setting {
            Priority(String, Option<u8>),
            TypeTtl(String, Option<Option<Duration>>),
            $($variant($kind), $($entry(String, Option<$value>),)?)*
        }

        impl Default for Settings {
            fn default() -> Self {
                Self {
                    $($name: Value::parse($default).expect("a valid default"),)*
                    priorities: BTreeMap::new(),
                    type_ttls: BTreeMap::new(),
                    type_keeps: BTreeMap::new(),
                    type_fan_outs: BTreeMap::new(),
                    labels: BTreeMap::new(),
                }
            }
        }

        impl Settings {
            fn set(&mut self, setting: Setting) {
                match setting {
                    Setting::Priority(kind, value) => set_entry(&mut self.priorities, kind, value),
                    Setting::TypeTtl(kind, value) => set_entry(&mut self.type_ttls, kind, value),
                    Setting::TypeKeep(kind, value) => set_entry(&mut self.type_keeps, kind, value),
                    Setting::TypeFanOut(kind, value) => set_entry(&mut self.type_fan_outs, kind, value),
                    Setting::Label(name, value) => set_entry(&mut self.labels, name, value),
                    $(Setting::$variant(value) => self.$name = value,)*
                }
            }

            /// Every setting with its value.
            pub fn all(&self) -> Vec<Setting> {
                let priorities = self.priorities.iter().map(|(kind, it)| Setting::Priority(kind.clone(), Some(*it)));
                let ttls = self.type_ttls.iter().map(|(kind, it)| Setting::TypeTtl(kind.clone(), Some(*it)));
                let keeps = self.type_keeps.iter().map(|(kind, it)| Setting::TypeKeep(kind.clone(), Some(*it)));
                let fan_outs = self.type_fan_outs.iter().map(|(kind, it)| Setting::TypeFanOut(kind.clone(), Some(it.clone())));
                let labels = self.labels.iter().map(|(name, it)| Setting::Label(name.clone(), Some(it.clone())));
                let plain = [$(Setting::$variant(Clone::clone(&self.$name))),*].into_iter();
                plain.chain(priorities).chain(ttls).chain(keeps).chain(fan_outs).chain(labels).collect()
            }
        }

        impl Setting {
            const NAMES: &[&str] = &[$(stringify!($name),)* "priority.TYPE", "event_ttl.TYPE", "keep.TYPE", "fan_out.TYPE", "tag.NAME"];

            /// Returns `None` if there is no such setting. An error says what kind of value was expected.
            fn parse_plain(name: &str, text: &str) -> Option<Result<Self, String>> {
                match name {
                    $(stringify!($name) => Some((|| {
                        let text = if text == DEFAULT { $default } else { text };
                        let value: $kind = Value::parse(text)?;
                        $(
                            if text != "off" && value < Value::parse($least)? {
                                return Err(concat!("at least ", $least).to_owned());
                            }
                            $(if value > Value::parse($limit)? {
                                return Err(concat!("at most ", $limit).to_owned());
                            })?
                        )?
                        Ok(Self::$variant(value))
                    })()),)*
                    _ => None,
                }
            }

            /// Its name and value as users write them.
            pub fn show(&self) -> (String, String) {
                let or_default = |text: Option<String>| text.unwrap_or_else(|| DEFAULT.to_owned());
                match self {
                    Self::Priority(kind, it) => (format!("priority.{kind}"), or_default(it.map(|it| it.to_string()))),
                    Self::TypeTtl(kind, it) => (format!("event_ttl.{kind}"), or_default(it.map(|it| it.show()))),
                    Self::TypeKeep(kind, it) => (format!("keep.{kind}"), or_default(it.map(|it| it.show()))),
                    Self::TypeFanOut(kind, it) => (format!("fan_out.{kind}"), or_default(it.as_ref().map(Value::show))),
                    Self::Label(name, it) => (name.clone(), or_default(it.clone())),
                    $(Self::$variant(value) => (stringify!($name).to_owned(), value.show()),)*
                }
            }
        }
    };
}

// Settings are logged by position, so add new ones at the end. Records of version 1 omit default values. If a
// default changes, `Queue::configure` must keep the old one for version 1, as it does for `handover`.
// An arrow marks the position of a variant that sets one entry of a map.
settings! {
    lease_timeout as LeaseTimeout: Duration = "30s", from "10ms" to "1d";
    handler_timeout as HandlerTimeout: Option<Duration> = "15m", from "10ms";
    max_events_per_lease as MaxEventsPerLease: u32 = "4096", from "1" to "100000";
    inbox_target as InboxTarget: Duration = "100ms", from "1ms" to "1h";
    affinity_idle as AffinityIdle: Duration = "60s";
    handover as Handover: Handover = "after-grace";
    max_attempts as MaxAttempts: u32 = "10", from "1";
    retry_min as RetryMin: Duration = "100ms";
    retry_max as RetryMax: Duration = "1m";
    on_exhausted as OnExhausted: OnExhausted = "hold";
    hold_retry as HoldRetry: Option<Duration> = "5m", from "10ms";
    on_loss as OnLoss: OnLoss = "retry";
    order as Order: Order = "fifo";
    low_priority_share as LowPriorityShare: Percent = "10%", from "0%" to "50%";
    on_overflow as OnOverflow: OnOverflow = "move";
    overflow_after as OverflowAfter: Duration = "30s", from "10ms";
    ban_duration as BanDuration: Duration = "5m", from "10ms";
    max_pending_per_key as MaxPendingPerKey: u64 = "10000000", from "1" to "1000000000";
    max_bytes_per_key as MaxBytesPerKey: Size = "2GiB", from "1B";
    max_pending as MaxPending: u64 = "200000000", from "1";
    max_bytes as MaxBytes: Size = "20GiB", from "1B";
    rate_per_key as RatePerKey: Option<Rate> = "off";
    dedup_window as DedupWindow: Duration = "10m";
    max_dedup_ids as MaxDedupIds: u64 = "10000000", from "1";
    event_ttl as EventTtl: Option<Duration> = "off", from "1ms";
    state_ttl as StateTtl: Option<Duration> = "off", from "1ms";
    dead_ttl as DeadTtl: Option<Duration> = "off", from "1ms";
    shards as Shards: u32 = "1", from "1" to "64";
    handover_grace as HandoverGrace: Duration = "5s", from "100ms" to "1h";
    -> Label(String);
    retention as Retention: Option<Duration> = "off", from "1ms";
    rate_per_queue as RatePerQueue: Option<Rate> = "off";
    rate_per_tenant as RatePerTenant: Option<Rate> = "off";
    concurrency_per_queue as ConcurrencyPerQueue: Option<u32> = "off", from "1";
    concurrency_per_tenant as ConcurrencyPerTenant: Option<u32> = "off", from "1";
    max_pending_per_tenant as MaxPendingPerTenant: Option<u64> = "50000000", from "1";
    keep as Keep: Keep = "all";
    -> TypeKeep(Keep);
    debounce as Debounce: Option<Duration> = "off", from "1ms";
    debounce_max as DebounceMax: DebounceMax = "auto";
    fan_out as FanOut: QueueNames = "off";
    -> TypeFanOut(QueueNames);
    max_outbox as MaxOutbox: u64 = "100000", from "1";
}

impl Settings {
    /// Returns a copy with these changes parsed and applied. If one change is invalid, none is applied.
    pub fn with(&self, changes: &[(String, String)]) -> Result<Self, Refusal> {
        self.changed(Setting::parse_all(changes)?)
    }

    /// Like [`Self::with`], for changes that are already parsed.
    pub fn changed(&self, changes: Vec<Setting>) -> Result<Self, Refusal> {
        let mut settings = self.clone();
        changes.into_iter().for_each(|change| settings.set(change));
        let types = [
            settings.priorities.len(),
            settings.type_ttls.len(),
            settings.type_keeps.len(),
            settings.type_fan_outs.len(),
        ];
        if types.into_iter().any(|count| count > TYPE_SETTINGS) {
            return Err(Refusal::invalid(format!(
                "at most {TYPE_SETTINGS} types can have a priority, and as many an event_ttl, a keep or a fan_out: set some to {DEFAULT}"
            )));
        }
        let bytes: usize = settings.labels.iter().map(|(name, it)| name.len() + it.len()).sum();
        if settings.labels.len() > LABELS || bytes > LABEL_BYTES {
            return Err(Refusal::invalid(format!(
                "a queue can have {LABELS} tags and SQS attributes, of {LABEL_BYTES} bytes in all: set some to {DEFAULT}"
            )));
        }
        Ok(settings)
    }

    /// Every setting with its value, such that [`Self::with`] reads them back.
    pub fn list(&self) -> Vec<(String, String)> {
        self.all().iter().map(Setting::show).collect()
    }

    /// Whether any event can expire.
    pub fn has_expiry(&self) -> bool {
        self.has_event_ttl() || self.retention.is_some()
    }

    /// Whether any event can expire for not having been sent.
    pub fn has_event_ttl(&self) -> bool {
        self.event_ttl.is_some() || !self.type_ttls.is_empty()
    }

    /// Whether an event of this type supersedes its key's earlier ones.
    #[inline]
    pub fn keeps_latest(&self, kind: &str) -> bool {
        self.type_keeps.get(kind).copied().unwrap_or(self.keep) == Keep::Latest
    }

    /// Whether every event goes to other queues, so that there is nothing for workers to do.
    #[inline]
    pub fn fans_out(&self) -> bool {
        !self.fan_out.0.is_empty()
    }

    /// Whether any event goes to other queues.
    #[inline]
    pub fn has_fan_out(&self) -> bool {
        self.fans_out() || !self.type_fan_outs.is_empty()
    }

    /// The queues that an event of this type goes to.
    #[inline]
    pub fn fan_out_of(&self, kind: &str) -> &[String] {
        &self.type_fan_outs.get(kind).unwrap_or(&self.fan_out).0
    }

    /// The most queues that one event goes to.
    pub fn widest_fan_out(&self) -> usize {
        self.type_fan_outs
            .values()
            .map(|names| names.0.len())
            .fold(self.fan_out.0.len(), usize::max)
    }

    /// The queues that any event goes to. One may be named several times.
    pub fn fan_out_targets(&self) -> impl Iterator<Item = &String> {
        self.type_fan_outs.values().chain([&self.fan_out]).flat_map(|names| &names.0)
    }

    /// The values of `debounce` and `debounce_max`, if keys are debounced.
    pub fn debounce_times(&self) -> Option<(Duration, Duration)> {
        self.debounce.map(|quiet| match self.debounce_max {
            DebounceMax::Auto => (quiet, 10 * quiet),
            DebounceMax::Fixed(longest) => (quiet, longest),
        })
    }

    /// Whether a rate or a concurrency is limited over all partitions together.
    pub fn has_queue_limit(&self) -> bool {
        self.rate_per_queue.is_some() || self.concurrency_per_queue.is_some()
    }

    /// Whether a rate or a concurrency is limited for the whole queue, or for all of its tenants.
    pub fn limits_every_key(&self) -> bool {
        self.has_queue_limit()
            || self.rate_per_tenant.is_some()
            || self.concurrency_per_tenant.is_some()
    }

    /// How long a streaming worker may keep running its leases after it last heard from the server.
    pub fn grace(&self) -> Duration {
        match self.handover {
            Handover::OnDisconnect => Duration::ZERO,
            Handover::AfterLease => self.lease_timeout,
            Handover::AfterGrace => self.handover_grace,
        }
    }
}

impl Setting {
    pub fn parse_all(changes: &[(String, String)]) -> Result<Vec<Self>, Refusal> {
        changes.iter().map(|(name, text)| Self::parse(name, text.trim())).collect()
    }

    /// The first ledger version that supports this setting and value.
    pub fn version(&self) -> u32 {
        match self {
            Self::Handover(Handover::AfterGrace) | Self::HandoverGrace(_) => HANDOVER_VERSION,
            Self::Label(..) | Self::Retention(_) => CLAIM_VERSION,
            Self::RatePerQueue(_)
            | Self::RatePerTenant(_)
            | Self::ConcurrencyPerQueue(_)
            | Self::ConcurrencyPerTenant(_)
            | Self::MaxPendingPerTenant(_)
            | Self::Keep(_)
            | Self::TypeKeep(..)
            | Self::Debounce(_)
            | Self::DebounceMax(_) => TENANT_VERSION,
            Self::FanOut(_) | Self::TypeFanOut(..) | Self::MaxOutbox(_) => PIPELINE_VERSION,
            _ => 1,
        }
    }

    fn parse(name: &str, text: &str) -> Result<Self, Refusal> {
        let parsed = Self::parse_plain(name, text).or_else(|| Self::parse_for_type(name, text));
        let parsed =
            parsed.or_else(|| labels::is_label(name).then(|| Self::parse_label(name, text)));
        let parsed = parsed.ok_or_else(|| unknown(name, Self::NAMES))?;
        parsed.map_err(|expected| invalid_value(name, text, &expected))
    }

    fn parse_label(name: &str, text: &str) -> Result<Self, String> {
        let value = Some(text).filter(|text| *text != DEFAULT);
        value.map_or(Ok(()), |text| labels::check(name, text))?;
        Ok(Self::Label(name.to_owned(), value.map(str::to_owned)))
    }

    fn parse_for_type(name: &str, text: &str) -> Option<Result<Self, String>> {
        let (family, kind) =
            name.split_once('.').filter(|(_, kind)| (1..=NAME_BYTES).contains(&kind.len()))?;
        let kind = kind.to_owned();
        Some(match (family, text) {
            ("priority", DEFAULT) => Ok(Self::Priority(kind, None)),
            ("priority", _) => match text.parse() {
                Ok(priority @ ..=TOP_PRIORITY) => Ok(Self::Priority(kind, Some(priority))),
                _ => Err(format!("from 0 to {TOP_PRIORITY}")),
            },
            ("event_ttl", DEFAULT) => Ok(Self::TypeTtl(kind, None)),
            ("event_ttl", _) => Self::parse_plain(family, text)
                .transpose()
                .and_then(|_in_range| Value::parse(text))
                .map(|ttl| Self::TypeTtl(kind, Some(ttl))),
            ("keep", DEFAULT) => Ok(Self::TypeKeep(kind, None)),
            ("keep", _) => Value::parse(text).map(|keep| Self::TypeKeep(kind, Some(keep))),
            ("fan_out", DEFAULT) => Ok(Self::TypeFanOut(kind, None)),
            ("fan_out", _) => QueueNames::parse(text).and_then(|names| match names.0.is_empty() {
                true => Err(format!("at least one queue, or {DEFAULT}")),
                false => Ok(Self::TypeFanOut(kind, Some(names))),
            }),
            _ => return None,
        })
    }
}

fn set_entry<T>(entries: &mut BTreeMap<String, T>, kind: String, value: Option<T>) {
    match value {
        Some(value) => entries.insert(kind, value),
        None => entries.remove(&kind),
    };
}

pub(super) fn invalid_value(name: &str, text: &str, expected: &str) -> Refusal {
    let (name, text) = (abbreviate(name), abbreviate(text));
    Refusal::invalid(format!("setting {name:?} cannot be {text:?}: it must be {expected}"))
}

pub(super) fn unknown(name: &str, names: &[&str]) -> Refusal {
    let name = abbreviate(name);
    let similarity = |known: &&&str| (strsim::jaro_winkler(known, &name) * 1000.0) as u32;
    let hint = match names.iter().max_by_key(similarity).filter(|known| similarity(known) > 800) {
        Some(known) => format!("did you mean {known}?"),
        None => format!("the settings are {}", names.join(", ")),
    };
    Refusal::invalid(format!("there is no setting {name:?}: {hint}"))
}

/// Shortens a user's text for an error message.
fn abbreviate(text: &str) -> String {
    text.chars().take(64).collect()
}
