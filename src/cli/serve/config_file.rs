//! Merges the server's settings. Flags win over variables, and variables over the settings file.
//!
//! The file's entries become the flags' default values, and the command line is then parsed again.
//! So each setting is declared once, and is validated in the same way wherever it comes from.

use std::{env, path::Path};

use clap::{Arg, Args, Command, FromArgMatches, error::ContextKind};
use keylane_core::limits::SETTINGS_FILE_BYTES;

use super::flags::{Flags, VARIABLE_PREFIX};
use crate::text_file;

/// Applies the settings file that `flags` names, if any, and refuses unknown variables.
pub fn apply(flags: Flags) -> Result<Flags, String> {
    let command = Flags::augment_args(Command::new("serve"));
    check_variables(&command)?;
    let Some(path) = &flags.config else { return Ok(flags) };
    parse_with_file(command, path).map_err(|cause| format!("{}: {cause}", path.display()))
}

fn parse_with_file(mut command: Command, path: &Path) -> Result<Flags, String> {
    for (name, value) in read(path)? {
        let settings = || command.get_arguments().filter(|arg| arg.get_id() != "config");
        let id = name.replace('-', "_");
        if !settings().any(|arg| arg.get_id() == id.as_str()) {
            return Err(unknown(&name, settings().filter_map(Arg::get_long)));
        }
        let value = text(&value).ok_or(format!("{name} must be a plain value, not a table"))?;
        command = command.mut_arg(id, |arg| arg.default_value(&*value.leak()));
    }
    let matches = command.try_get_matches_from(env::args_os().skip(1));
    matches.and_then(|matches| Flags::from_arg_matches(&matches)).map_err(|error| {
        let context = |kind| error.get(kind).map(ToString::to_string).unwrap_or_default();
        let (flag, value) = (context(ContextKind::InvalidArg), context(ContextKind::InvalidValue));
        let name = flag.trim_start_matches('-').split(' ').next().unwrap_or_default();
        let cause = std::error::Error::source(&error).map(ToString::to_string);
        let cause = cause.unwrap_or_else(|| "see `keylane serve --help`".into());
        format!("{name} cannot be {value:?}: {cause}")
    })
}

fn read(path: &Path) -> Result<toml::Table, String> {
    let text = text_file::read(path, SETTINGS_FILE_BYTES).map_err(|cause| cause.to_string())?;
    text.parse().map_err(|error: toml::de::Error| {
        // The error's first line gives the position. The others draw the file's text.
        let position = error.to_string().lines().next().unwrap_or_default().to_owned();
        format!("{position}: {}", error.message().trim().replace('\n', "; "))
    })
}

/// Writes a TOML value as it would be given to a flag. A list is joined with commas.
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

fn check_variables(command: &Command) -> Result<(), String> {
    let known = || command.get_arguments().filter_map(|arg| arg.get_env()?.to_str());
    let mut names = env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    match names
        .find(|name| name.starts_with(VARIABLE_PREFIX) && !known().any(|known| known == name))
    {
        Some(name) => Err(unknown(&name, known())),
        None => Ok(()),
    }
}

fn unknown<'a>(name: &str, known: impl Iterator<Item = &'a str>) -> String {
    let similarity = |other: &str| {
        strsim::sorensen_dice(name, other) + strsim::normalized_damerau_levenshtein(name, other)
    };
    let nearest = known.max_by(|a, b| similarity(a).total_cmp(&similarity(b))).unwrap_or_default();
    format!(
        "there is no setting {name:?}: the nearest is {nearest:?}, and `keylane serve --help` lists all"
    )
}
