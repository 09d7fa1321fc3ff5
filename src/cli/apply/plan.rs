//! Compares a file with the server, and lists the changes in an order in which the server accepts them.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use keylane::{Admin, ErrorKind};
use keylane_core::ledger::{Refusal, Settings};
use serde::Serialize;

use super::{
    change::{Action, Change, FieldChange, Subject, differences},
    config::{Fields, QueueConfig, SQS_CREATED, find_queue, schedule_fields, settings_of},
    parse::ConfigFile,
};

const DEAD_LETTER_QUEUE: &str = "sqs.dead_letter_queue";

#[derive(Default)]
pub struct Plan {
    pub changes: Vec<Change>,
    /// What the server would refuse. If there is any, no change may be made.
    pub problems: Vec<Problem>,
}

#[derive(Serialize)]
pub struct Problem {
    pub line: usize,
    pub message: String,
}

struct Planner<'a> {
    admin: &'a Admin,
    file: &'a ConfigFile,
    plan: Plan,
    /// The changes that name a dead-letter queue. They come last, because that queue must exist by then.
    last: Vec<Change>,
}

impl Plan {
    pub async fn new(admin: &Admin, file: &ConfigFile) -> Result<Self> {
        let mut planner = Planner { admin, file, plan: Self::default(), last: Vec::new() };
        for name in planner.targets_first().await? {
            planner.add_queue(&name).await?;
        }
        planner.plan.changes.append(&mut planner.last);
        Ok(planner.plan)
    }
}

impl Planner<'_> {
    fn refuse(&mut self, queue: &str, setting: &str, message: String) {
        self.plan.problems.push(Problem { line: self.file.line_of(queue, setting), message });
    }

    /// The file's queues, each after all those that its `fan_out` will lead to.
    ///
    /// In this order no event is passed to a queue that lacks its settings, and turning a `fan_out` around never forms
    /// a cycle on the way.
    async fn targets_first(&mut self) -> Result<Vec<String>> {
        let (mut order, mut visited) = (Vec::new(), BTreeSet::new());
        // A depth-first search. `unvisited` has one more list than `path` has queues: the first is that of the file.
        let mut path = Vec::<String>::new();
        let mut unvisited = vec![self.file.queues.keys().cloned().collect::<BTreeSet<_>>()];
        while let Some(candidates) = unvisited.last_mut() {
            let Some(queue) = candidates.pop_first() else {
                unvisited.pop();
                order.extend(path.pop().filter(|queue| self.file.queues.contains_key(queue)));
                continue;
            };
            if let Some(start) = path.iter().position(|earlier| *earlier == queue) {
                let message = format!(
                    "events would go round for ever ({} -> {queue}): take one of these queues out of its fan_out",
                    path[start..].join(" -> ")
                );
                let listed = path.iter().rfind(|queue| self.file.queues.contains_key(*queue));
                self.refuse(listed.expect("a path starts in the file"), "fan_out", message);
            } else if visited.insert(queue.clone()) {
                unvisited
                    .push(self.future_settings(&queue).await?.fan_out_targets().cloned().collect());
                path.push(queue);
            }
        }
        Ok(order)
    }

    /// The settings that a queue will have. They are the defaults if it is missing, or the token may not read it.
    async fn future_settings(&self, queue: &str) -> Result<Settings> {
        if let Some(entry) = self.file.queues.get(queue) {
            return Ok(entry.config.settings.clone());
        }
        match find_queue(self.admin, queue).await {
            Err(error) if error.kind() == ErrorKind::Forbidden => Ok(Settings::default()),
            found => settings_of(&found?.unwrap_or_default()),
        }
    }

    async fn add_queue(&mut self, name: &str) -> Result<()> {
        let wanted = &self.file.queues[name].config;
        let (action, current) = match find_queue(self.admin, name).await? {
            None => (Action::Create, QueueConfig::default()),
            Some(queue) => {
                let current = QueueConfig::fetch(self.admin, &queue).await?;
                self.check_update(name, &current.settings, &wanted.settings, queue.pending);
                (Action::Update, current)
            }
        };
        let mut fields = differences(&current.setting_fields(), &wanted.setting_fields());
        fields.retain(|field| field.name != SQS_CREATED || field.from.is_none());
        let names_queue = |it: &mut FieldChange| it.name == DEAD_LETTER_QUEUE && it.to.is_some();
        let late: Vec<_> = fields.extract_if(.., names_queue).collect();
        let change =
            |action, fields| Change { action, queue: name.into(), subject: Subject::Queue, fields };
        if action == Action::Create || !fields.is_empty() {
            self.plan.changes.push(change(action, fields));
        }
        if !late.is_empty() {
            self.check_dead_letter_queue(name, &wanted.settings.labels[DEAD_LETTER_QUEUE]).await?;
            self.last.push(change(Action::Update, late));
        }
        self.plan.changes.extend(tenant_changes(name, &current, wanted));
        self.plan.changes.extend(schedule_changes(name, &current, wanted));
        Ok(())
    }

    fn check_update(&mut self, queue: &str, current: &Settings, wanted: &Settings, pending: u64) {
        if let Err(refusal) = Refusal::check_shards(queue, current.shards, wanted.shards) {
            self.refuse(queue, "shards", refusal.message);
        }
        if wanted.fans_out() && pending > 0 {
            self.refuse(queue, "fan_out", Refusal::has_backlog(queue).message);
        }
    }

    /// `reference` is a queue's name or its ARN.
    async fn check_dead_letter_queue(&mut self, queue: &str, reference: &str) -> Result<()> {
        let in_arn = reference.strip_prefix("arn:").and_then(|arn| arn.splitn(5, ':').nth(4));
        let target = in_arn.unwrap_or(reference);
        let is_missing = async || {
            let found = self.admin.partial_queue(target).await;
            found
                .is_err_and(|it| matches!(it.kind(), ErrorKind::QueueNotFound | ErrorKind::Invalid))
        };
        let fault = if target == queue {
            "it is the same queue: choose another"
        } else if target.ends_with(".fifo") != queue.ends_with(".fifo") {
            "both or neither must be FIFO queues"
        } else if !self.file.queues.contains_key(target) && is_missing().await {
            "it does not exist: add it to the file"
        } else {
            return Ok(());
        };
        let message =
            format!("the dead letters of queue {queue:?} cannot go to {target:?}: {fault}");
        self.refuse(queue, DEAD_LETTER_QUEUE, message);
        Ok(())
    }
}

fn tenant_changes(queue: &str, current: &QueueConfig, wanted: &QueueConfig) -> Vec<Change> {
    let none = Fields::new();
    let changes = pairs(&current.tenants, &wanted.tenants).map(|(name, from, to)| Change {
        action: Action::Update,
        queue: queue.into(),
        subject: Subject::Tenant { name: name.clone() },
        fields: differences(from.unwrap_or(&none), to.unwrap_or(&none)),
    });
    changes.filter(|change| !change.fields.is_empty()).collect()
}

fn schedule_changes(queue: &str, current: &QueueConfig, wanted: &QueueConfig) -> Vec<Change> {
    let fields = |schedule: Option<_>| schedule.map(schedule_fields).unwrap_or_default();
    let changes = pairs(&current.schedules, &wanted.schedules).map(|(name, from, to)| Change {
        action: match (from, to) {
            (None, _) => Action::Create,
            (_, None) => Action::Delete,
            _ => Action::Update,
        },
        queue: queue.into(),
        subject: Subject::Schedule { name: name.clone(), wanted: to.cloned().map(Box::new) },
        fields: differences(&fields(from), &fields(to)),
    });
    changes.filter(|change| !change.fields.is_empty()).collect()
}

/// Each name with its current and its wanted value. The names that are no longer wanted come first, which makes room
/// for the others under the server's limits.
fn pairs<'a, T>(
    current: &'a BTreeMap<String, T>,
    wanted: &'a BTreeMap<String, T>,
) -> impl Iterator<Item = (&'a String, Option<&'a T>, Option<&'a T>)> {
    let removed = current.keys().filter(|name| !wanted.contains_key(*name));
    removed.chain(wanted.keys()).map(|name| (name, current.get(name), wanted.get(name)))
}
