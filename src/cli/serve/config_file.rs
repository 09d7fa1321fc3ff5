//! Where the server's settings come from: flags, then variables, then the file, then defaults.
//!
//! The file's entries are turned into flags and parsed with the others, so that a setting is
//! declared once and means the same in every place.

use std::{
    env,
    ffi::OsString,
    fs,
    io::Read,
    path::{Path, PathBuf},
};

use anyhow::Result;
use clap::{Arg, ArgMatches, Command, FromArgMatches, error::ContextKind, parser::ValueSource};
use keylane_core::limits;

use super::flags::Flags;
use crate::cli::exit::Exit;

const PREFIX: &str = "KEYLANE_SERVE_";

/// The flags as they were given, which still tells a choice from a default.
pub struct Args(ArgMatches);

impl clap::Args for Args {
    fn augment_args(command: Command) -> Command {
        Flags::augment_args(command)
    }

    fn augment_args_for_update(command: Command) -> Command {
        Flags::augment_args_for_update(command)
    }
}

impl FromArgMatches for Args {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        Ok(Self(matches.clone()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        self.0 = matches.clone();
        Ok(())
    }
}

impl Args {
    pub(super) fn resolve(self) -> Result<Flags> {
        let command =
            <Flags as clap::Args>::augment_args(Command::new("serve").no_binary_name(true));
        check_variables(&command).map_err(|cause| Exit::Invalid.because(cause))?;
        let Some(path) = self.0.get_one::<PathBuf>("config") else {
            return Ok(Flags::from_arg_matches(&self.0)?);
        };
        let matches = self.with_file(command, path);
        let matches = matches
            .map_err(|cause| Exit::Invalid.because(format!("{}: {cause}", path.display())))?;
        Ok(Flags::from_arg_matches(&matches)?)
    }

    fn with_file(&self, command: Command, path: &Path) -> Result<ArgMatches, String> {
        let source = |arg: &Arg| self.0.value_source(arg.get_id().as_str());
        let settings = || command.get_arguments().filter(|arg| arg.get_id() != "config");
        let mut words = Vec::new();
        for (name, value) in read(path)? {
            let spelled = name.replace('_', "-");
            let Some(arg) = settings().find(|arg| arg.get_long() == Some(&spelled)) else {
                return Err(unknown(&name, settings().filter_map(Arg::get_long)));
            };
            let value =
                text(&value).ok_or_else(|| format!("{name} must be a plain value, not a table"))?;
            if matches!(source(arg), None | Some(ValueSource::DefaultValue)) {
                words.extend(flag(arg, value.into()));
            }
        }
        for arg in settings().filter(|arg| source(arg) == Some(ValueSource::CommandLine)) {
            let values = self.0.get_raw(arg.get_id().as_str()).into_iter().flatten();
            words.extend(values.filter_map(|value| flag(arg, value.into())));
        }
        command.clone().try_get_matches_from(words).map_err(|error| {
            let context = |kind| error.get(kind).map(ToString::to_string).unwrap_or_default();
            let (flag, value) =
                (context(ContextKind::InvalidArg), context(ContextKind::InvalidValue));
            let name = flag.trim_start_matches('-').split(' ').next().unwrap_or_default();
            let cause = std::error::Error::source(&error).map(ToString::to_string);
            let cause = cause.unwrap_or_else(|| "see `keylane serve --help`".into());
            format!("{name} cannot be {value:?}: {cause}")
        })
    }
}

fn read(path: &Path) -> Result<toml::Table, String> {
    let (mut text, limit) = (String::new(), limits::SETTINGS_FILE_BYTES);
    let read =
        fs::File::open(path).and_then(|file| file.take(limit as u64 + 1).read_to_string(&mut text));
    if read.map_err(|cause| cause.to_string())? > limit {
        return Err(format!("it is larger than {} MiB", limit / limits::MIB));
    }
    text.parse().map_err(|error: toml::de::Error| {
        // The error's first line gives the position. The others draw the file's text.
        let position = error.to_string().lines().next().unwrap_or_default().to_owned();
        format!("{position}: {}", error.message().trim().replace('\n', "; "))
    })
}

/// A value as a flag would have it. A list is joined with commas.
fn text(value: &toml::Value) -> Option<String> {
    match value {
        toml::Value::String(text) => Some(text.clone()),
        toml::Value::Array(items) => {
            Some(items.iter().map(text).collect::<Option<Vec<_>>>()?.join(","))
        }
        toml::Value::Table(_) => None,
        other => Some(other.to_string()),
    }
}

/// The word that gives `arg` this value, or `None` for a switch that stays off.
fn flag(arg: &Arg, value: OsString) -> Option<OsString> {
    let mut word = OsString::from(format!("--{}", arg.get_long()?));
    match (arg.get_action().takes_values(), value.to_str()) {
        (false, Some("false")) => return None,
        (false, Some("true")) => {}
        _ => word.extend(["=".into(), value]),
    }
    Some(word)
}

fn check_variables(command: &Command) -> Result<(), String> {
    let known = || command.get_arguments().filter_map(|arg| arg.get_env()?.to_str());
    let mut names = env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    match names.find(|name| name.starts_with(PREFIX) && !known().any(|known| known == name)) {
        Some(name) => Err(unknown(&name, known())),
        None => Ok(()),
    }
}

fn unknown<'a>(name: &str, known: impl Iterator<Item = &'a str>) -> String {
    let likeness = |other: &str| {
        strsim::sorensen_dice(name, other) + strsim::normalized_damerau_levenshtein(name, other)
    };
    let nearest = known.max_by(|a, b| likeness(a).total_cmp(&likeness(b))).unwrap_or_default();
    format!(
        "there is no setting {name:?}: the nearest is {nearest:?}, and `keylane serve --help` lists all"
    )
}
