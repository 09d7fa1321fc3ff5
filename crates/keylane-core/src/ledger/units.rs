//! Parses and prints the values of settings, such as `250ms`, `64KiB`, `10%` and `off`.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::limits::{FAN_OUT_TARGETS, LONGEST_DURATION};
use crate::queue_name;

/// A type that a setting can have. A parse error describes the expected input.
pub trait Value: Sized {
    fn parse(text: &str) -> Result<Self, String>;
    fn show(&self) -> String;
}

impl Value for Duration {
    fn parse(text: &str) -> Result<Self, String> {
        match humantime::parse_duration(text) {
            Ok(span) if span <= LONGEST_DURATION => Ok(span),
            _ => Err("a duration such as 250ms, 30s or 5m, of at most ten years".into()),
        }
    }

    fn show(&self) -> String {
        const SECOND: u128 = 1_000_000_000;
        let units = [
            ("d", 86_400 * SECOND),
            ("h", 3600 * SECOND),
            ("m", 60 * SECOND),
            ("s", SECOND),
            ("ms", 1_000_000),
            ("us", 1000),
        ];
        match self.as_nanos() {
            0 => "0s".into(),
            nanos => in_largest_unit(nanos, &units, "ns"),
        }
    }
}

fn in_largest_unit(amount: u128, units: &[(&str, u128)], smallest: &str) -> String {
    let whole = units.iter().find(|(_, size)| amount >= *size && amount.is_multiple_of(*size));
    whole.map_or_else(
        || format!("{amount}{smallest}"),
        |(unit, size)| format!("{}{unit}", amount / size),
    )
}

impl<T: Value> Value for Option<T> {
    fn parse(text: &str) -> Result<Self, String> {
        if text == "off" {
            Ok(None)
        } else {
            T::parse(text).map(Some).map_err(|expected| expected + ", or off")
        }
    }

    fn show(&self) -> String {
        self.as_ref().map_or_else(|| "off".into(), T::show)
    }
}

macro_rules! whole_numbers {
    ($($kind:ty),*) => {$(
        impl Value for $kind {
            fn parse(text: &str) -> Result<Self, String> {
                text.replace('_', "").parse().map_err(|_| "a whole number".into())
            }

            fn show(&self) -> String {
                self.to_string()
            }
        }
    )*};
}
whole_numbers!(u32, u64);

/// A number of bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Serialize, Deserialize)]
pub struct Size(pub u64);

const BINARY: [(&str, u128); 4] =
    [("TiB", 1 << 40), ("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)];
const DECIMAL: [(&str, u128); 6] = [
    ("TB", 1_000_000_000_000),
    ("GB", 1_000_000_000),
    ("MB", 1_000_000),
    ("KB", 1000),
    ("B", 1),
    ("", 1),
];

impl Value for Size {
    fn parse(text: &str) -> Result<Self, String> {
        let (number, unit) = text
            .split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
        let unit =
            BINARY.iter().chain(&DECIMAL).find(|(name, _)| name.eq_ignore_ascii_case(unit.trim()));
        let bytes =
            unit.zip(number.parse::<f64>().ok()).map(|((_, size), number)| number * *size as f64);
        // Beyond 2^53 a float no longer holds every whole number.
        let bytes = bytes.filter(|bytes| *bytes <= 2f64.powi(53));
        bytes
            .map(|bytes| Self(bytes as u64))
            .ok_or_else(|| "a size such as 64KiB or 10GiB, of at most 8192TiB".into())
    }

    fn show(&self) -> String {
        in_largest_unit(self.0.into(), &BINARY, "B")
    }
}

/// Prints a rounded size, for messages.
impl std::fmt::Display for Size {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match BINARY.iter().find(|(_, size)| u128::from(self.0) >= *size) {
            Some((unit, size)) => {
                write!(f, "{} {unit}", (self.0 as f64 / *size as f64 * 10.0).round() / 10.0)
            }
            None => write!(f, "{} bytes", self.0),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Serialize, Deserialize)]
pub struct Percent(pub u32);

impl Value for Percent {
    fn parse(text: &str) -> Result<Self, String> {
        text.strip_suffix('%')
            .unwrap_or(text)
            .parse()
            .map(Self)
            .map_err(|_| "a share such as 10%".into())
    }

    fn show(&self) -> String {
        format!("{}%", self.0)
    }
}

/// Events per second.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Serialize, Deserialize)]
pub struct Rate(pub f64);

impl Value for Rate {
    fn parse(text: &str) -> Result<Self, String> {
        let rate = text
            .strip_suffix("/s")
            .unwrap_or(text)
            .parse()
            .ok()
            .filter(|rate| (1e-5..=1e7).contains(rate));
        rate.map(Self).ok_or_else(|| "events per second, from 0.00001 to 10000000".into())
    }

    fn show(&self) -> String {
        self.0.to_string()
    }
}

/// The value of `debounce_max`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum DebounceMax {
    /// Ten times `debounce`.
    Auto,
    Fixed(Duration),
}

impl Value for DebounceMax {
    fn parse(text: &str) -> Result<Self, String> {
        match text {
            "auto" => Ok(Self::Auto),
            _ => Value::parse(text).map(Self::Fixed).map_err(|expected| expected + ", or auto"),
        }
    }

    fn show(&self) -> String {
        match self {
            Self::Auto => "auto".into(),
            Self::Fixed(span) => span.show(),
        }
    }
}

/// Declares an enum whose variants are written as the given words. They are logged by position.
macro_rules! choice {
    ($(#[$doc:meta])* $name:ident { $($variant:ident = $word:literal),* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
        pub enum $name { $($variant),* }

        impl Value for $name {
            fn parse(text: &str) -> Result<Self, String> {
                match text {
                    $($word => Ok(Self::$variant),)*
                    _ => Err(format!("one of {}", [$($word),*].join(", "))),
                }
            }

            fn show(&self) -> String {
                match self { $(Self::$variant => $word.into()),* }
            }
        }
    };
}

choice!(Handover { OnDisconnect = "on-disconnect", AfterLease = "after-lease", AfterGrace = "after-grace" });
choice!(Keep { All = "all", Latest = "latest" });
choice!(OnExhausted { Hold = "hold", Skip = "skip" });
choice!(OnLoss { Retry = "retry", Drop = "drop" });
choice!(OnOverflow { Move = "move", Defer = "defer", Stop = "stop", Evict = "evict", Ban = "ban" });
choice!(Order { Fifo = "fifo", Priority = "priority" });

/// The names of some queues, sorted.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct QueueNames(pub Vec<String>);

impl Value for QueueNames {
    fn parse(text: &str) -> Result<Self, String> {
        let names = text.split(',').map(str::trim).filter(|name| !name.is_empty() && text != "off");
        let mut names: Vec<_> = names.map(str::to_owned).collect();
        names.sort();
        names.dedup();
        match names.len() <= FAN_OUT_TARGETS
            && names.iter().all(|name| queue_name::check(name).is_ok())
        {
            true => Ok(Self(names)),
            false => {
                Err(format!("the names of at most {FAN_OUT_TARGETS} queues, separated by commas"))
            }
        }
    }

    fn show(&self) -> String {
        if self.0.is_empty() { "off".into() } else { self.0.join(",") }
    }
}
