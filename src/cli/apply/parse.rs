//! Reads the file of `keylane apply`, and makes every check that needs no server.

use std::{collections::BTreeMap, io::ErrorKind, path::Path, time::SystemTime};

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use keylane::admin::Schedule;
use keylane_core::{
    cron,
    ledger::{Overrides, Settings, TenantSetting, Time},
    limits::{APPLY_FILE_BYTES, KEY_BYTES, NAME_BYTES, SCHEDULE_PAYLOAD_BYTES},
    queue_name, routing,
};
use toml::{
    Spanned,
    de::{DeTable, DeValue},
};

use super::config::{DEFAULT_ZONE, Fields, QueueConfig, SQS_RECORDS};
use crate::{
    cli::{exit::Exit, file::InputFile},
    text_file,
};

/// The settings whose names have a second part, which a file may write as a table.
const FAMILIES: [&str; 6] = ["priority", "event_ttl", "keep", "fan_out", "tag", "sqs"];

pub struct ConfigFile {
    /// What messages call it.
    pub name: String,
    pub queues: BTreeMap<String, QueueEntry>,
    text: String,
}

#[derive(Default)]
pub struct QueueEntry {
    pub config: QueueConfig,
    /// Where the entry starts in the file's text, and where each of its settings does.
    offset: usize,
    setting_offsets: BTreeMap<String, usize>,
}

/// A mistake at this offset of the file's text.
struct Mistake(usize, String);

/// A name in a table, and its value.
struct Item<'a> {
    name: &'a str,
    offset: usize,
    value: &'a DeValue<'a>,
    value_offset: usize,
}

impl ConfigFile {
    pub fn read(path: &Path) -> Result<Self> {
        let InputFile { name, reader, .. } = InputFile::open(path)?;
        let bad = |cause: String| Exit::BadInput.error(format!("{name}: {cause}"));
        let text = text_file::read_from(reader, APPLY_FILE_BYTES).map_err(|error| {
            bad(match error.kind() {
                ErrorKind::FileTooLarge => {
                    format!("{error}: divide its queues among several files")
                }
                _ => error.to_string(),
            })
        })?;
        match queues(&text) {
            Ok(queues) => Ok(Self { name, queues, text }),
            Err(Mistake(offset, cause)) => {
                Err(bad(format!("line {}: {cause}", line(&text, offset))))
            }
        }
    }

    /// The line of a queue's setting, or of the queue's entry if that does not have the setting.
    pub fn line_of(&self, queue: &str, setting: &str) -> usize {
        let entry = &self.queues[queue];
        line(&self.text, entry.setting_offsets.get(setting).copied().unwrap_or(entry.offset))
    }
}

fn line(text: &str, offset: usize) -> usize {
    1 + text.bytes().take(offset).filter(|byte| *byte == b'\n').count()
}

fn queues(text: &str) -> Result<BTreeMap<String, QueueEntry>, Mistake> {
    let document = DeTable::parse(text).map_err(|error| {
        let offset = error.span().unwrap_or_default().start;
        let mut cause = error.message().trim().replace('\n', "; ");
        if text.lines().nth(line(text, offset) - 1).is_some_and(|it| it.contains('\u{a0}')) {
            cause += ". The line has a no-break space, as from a web page: type it again";
        }
        Mistake(offset, format!("this is not TOML: {cause}"))
    })?;
    // An export that has failed leaves an empty file.
    if document.get_ref().is_empty() {
        return Err(Mistake(0, "the file is empty: start each queue with [queues.NAME]".into()));
    }
    let mut queues = BTreeMap::new();
    for section in items(document.get_ref()) {
        if section.name != "queues" {
            return Err(section.mistake(format!(
                "{:?} is not in a queue's table: start each queue with [queues.NAME]",
                section.name
            )));
        }
        for item in section.table("[queues.NAME]")? {
            queues.insert(item.name.to_owned(), queue(&item)?);
            check_is_declared(&item, text)?;
        }
    }
    Ok(queues)
}

/// Refuses a queue that occurs only in the headers of other tables. Whoever wrote those may not mean to reset the rest
/// of the queue.
fn check_is_declared(queue: &Item<'_>, text: &str) -> Result<(), Mistake> {
    let has_own_table = text[queue.value_offset..].starts_with(['[', '{']);
    if has_own_table || queue.table("[queues.NAME]")?.iter().any(|item| !item.value.is_table()) {
        return Ok(());
    }
    Err(queue.mistake(format!(
        "queue {0:?} has no table of its own, and all that the file leaves out would be reset: add [queues.{0:?}] with \
         all of its settings, as `keylane export` prints them",
        queue.name
    )))
}

fn queue(queue: &Item<'_>) -> Result<QueueEntry, Mistake> {
    queue_name::check(queue.name).map_err(|cause| queue.mistake(cause))?;
    let mut entry = QueueEntry { offset: queue.offset, ..QueueEntry::default() };
    let mut tenants = BTreeMap::new();
    for item in queue.table("[queues.NAME]")? {
        match item.name {
            "tenants" => {
                for item in item.table("[queues.QUEUE.tenants.NAME]")? {
                    let name = routing::tenant(item.name);
                    if tenants.insert(name.to_owned(), tenant(&item)?).is_some() {
                        return Err(
                            item.mistake(format!("tenant {name:?} is listed twice: merge the two"))
                        );
                    }
                }
            }
            "schedules" => {
                for item in item.table("[queues.QUEUE.schedules.NAME]")? {
                    entry.config.schedules.insert(item.name.to_owned(), schedule(&item)?);
                }
            }
            name if item.value.is_table() && !FAMILIES.contains(&name) => {
                return Err(item.mistake(format!(
                    "a queue has no table {name:?}: use tenants or schedules, or put the queue's name in quotes if \
                     it has a dot"
                )));
            }
            name => entry.add_setting(name, &item)?,
        }
    }
    tenants.retain(|_, settings| !settings.is_empty());
    entry.config.tenants = tenants;
    Ok(entry)
}

impl QueueEntry {
    /// `priority.refund = 9` is a table in TOML, and means the same as `"priority.refund" = 9`.
    fn add_setting(&mut self, name: &str, item: &Item<'_>) -> Result<(), Mistake> {
        if let DeValue::Table(table) = item.value {
            return items(table)
                .iter()
                .try_for_each(|it| self.add_setting(&format!("{name}.{}", it.name), it));
        }
        if SQS_RECORDS.contains(&name) {
            return Err(item.mistake(format!("the server maintains {name}: leave it out")));
        }
        if self.setting_offsets.insert(name.to_owned(), item.offset).is_some() {
            return Err(item.mistake(format!("setting {name:?} is given twice: remove one")));
        }
        let changed = self.config.settings.with(&[(name.to_owned(), item.setting_value()?)]);
        self.config.settings = changed.map_err(|refusal| item.mistake(refusal.message))?;
        Ok(())
    }
}

fn tenant(tenant: &Item<'_>) -> Result<Fields, Mistake> {
    tenant.check_size("a tenant's name", tenant.name.len(), 1, KEY_BYTES)?;
    let mut overrides = Overrides::default();
    for item in tenant.table("[queues.QUEUE.tenants.NAME]")? {
        let parsed = TenantSetting::parse_all(&[(item.name.to_owned(), item.setting_value()?)]);
        overrides.set(parsed.map_err(|refusal| item.mistake(refusal.message))?[0]);
    }
    let all = overrides.over(&Settings::default()).list();
    Ok(all.filter(|(name, _)| overrides.names().any(|own| own == name)).collect())
}

fn schedule(entry: &Item<'_>) -> Result<Schedule, Mistake> {
    entry.check_size("a schedule's name", entry.name.len(), 1, NAME_BYTES)?;
    let mut schedule =
        Schedule { name: entry.name.into(), time_zone: DEFAULT_ZONE.into(), ..Schedule::default() };
    let (mut cron_offset, mut has_payload) = (entry.offset, false);
    let now = Time::ZERO + SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let check_cron = |cron: &str, zone: &str, offset| {
        cron::next_occurrence(cron, zone, now).map_err(|refusal| Mistake(offset, refusal.message))
    };
    for item in entry.table("[queues.QUEUE.schedules.NAME]")? {
        let text = item.string()?;
        let within = |least, most| {
            item.check_size(item.name, text.len(), least, most).map(|()| text.to_owned())
        };
        match item.name {
            "cron" => (schedule.cron, cron_offset) = (within(1, NAME_BYTES)?, item.offset),
            "time_zone" => {
                schedule.time_zone = within(1, NAME_BYTES)?;
                check_cron("* * * * *", text, item.offset)?;
            }
            "key" => schedule.key = within(1, KEY_BYTES)?,
            "type" => schedule.r#type = within(0, NAME_BYTES)?,
            "payload" | "payload_base64" => {
                if std::mem::replace(&mut has_payload, true) {
                    return Err(item.mistake("give payload or payload_base64, and not both"));
                }
                let bytes = if item.name == "payload" {
                    Ok(text.into())
                } else {
                    BASE64_STANDARD.decode(text)
                };
                schedule.payload = bytes
                    .map_err(|cause| item.mistake(format!("this is not base64: {cause}")))?
                    .into();
                item.check_size("the payload", schedule.payload.len(), 0, SCHEDULE_PAYLOAD_BYTES)?;
            }
            name => {
                return Err(item.mistake(format!(
                    "a schedule has no {name:?}: use cron, time_zone, key, type, payload or payload_base64"
                )));
            }
        }
    }
    if schedule.cron.is_empty() || schedule.key.is_empty() {
        return Err(entry.mistake(format!("schedule {:?} needs both a cron and a key", entry.name)));
    }
    check_cron(&schedule.cron, &schedule.time_zone, cron_offset)?;
    Ok(schedule)
}

/// A table's items in the order of the file, so that its first mistake is the one that is reported.
fn items<'a>(table: &'a DeTable<'a>) -> Vec<Item<'a>> {
    let items = table.iter().map(|(name, value)| Item {
        name: name.get_ref(),
        offset: name.span().start,
        value: value.get_ref(),
        value_offset: value.span().start,
    });
    let mut items: Vec<_> = items.collect();
    items.sort_by_key(|item| item.offset);
    items
}

impl<'a> Item<'a> {
    fn mistake(&self, cause: impl Into<String>) -> Mistake {
        Mistake(self.offset, cause.into())
    }

    fn check_size(
        &self,
        what: &str,
        bytes: usize,
        least: usize,
        most: usize,
    ) -> Result<(), Mistake> {
        match (least..=most).contains(&bytes) {
            true => Ok(()),
            false => {
                Err(self
                    .mistake(format!("{what} has {bytes} bytes: it must have {least} to {most}")))
            }
        }
    }

    /// `header` shows how such a table is written.
    fn table(&self, header: &str) -> Result<Vec<Item<'a>>, Mistake> {
        let table = self.value.as_table().map(items);
        table
            .ok_or_else(|| self.mistake(format!("{:?} must be a table: write {header}", self.name)))
    }

    fn string(&self) -> Result<&'a str, Mistake> {
        self.value.as_str().ok_or_else(|| self.wrong_type("text in quotes"))
    }

    /// The value as it would be given to `--set`. A list is joined with commas.
    fn setting_value(&self) -> Result<String, Mistake> {
        let text = match self.value {
            DeValue::String(text) => Some(text.to_string()),
            DeValue::Integer(number) => {
                i128::from_str_radix(number.as_str(), number.radix()).ok().map(|it| it.to_string())
            }
            DeValue::Float(number) => Some(number.as_str().to_owned()),
            DeValue::Boolean(value) => Some(value.to_string()),
            DeValue::Datetime(time) => Some(time.to_string()),
            DeValue::Array(list) => {
                let words: Option<Vec<_>> =
                    list.iter().map(Spanned::get_ref).map(DeValue::as_str).collect();
                words.map(|words| words.join(","))
            }
            DeValue::Table(_) => None,
        };
        text.ok_or_else(|| self.wrong_type("text, a number or a list of names"))
    }

    fn wrong_type(&self, expected: &str) -> Mistake {
        let hint = match self.value.is_table() {
            true => ". If it is part of a name with a dot, put that name in quotes",
            false => "",
        };
        self.mistake(format!("{:?} must be {expected}{hint}", self.name))
    }
}
