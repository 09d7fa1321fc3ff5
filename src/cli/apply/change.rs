//! One step of a plan: how it is shown, and how it is made.

use std::{collections::BTreeSet, fmt};

use anyhow::Result;
use keylane::{
    Admin,
    admin::Schedule,
    proto::{CreateQueueRequest, UpdateQueueRequest, UpdateTenantRequest},
};
use serde::Serialize;

use super::config::{DEFAULTS, Fields};
use crate::{cli::output, text};

/// How many characters of a value the plan shows to people.
const VALUE_CHARS: usize = 80;

#[derive(Serialize)]
pub struct Change {
    pub action: Action,
    pub queue: String,
    #[serde(flatten)]
    pub subject: Subject,
    pub fields: Vec<FieldChange>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    Create,
    Update,
    Delete,
}

#[derive(Serialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
pub enum Subject {
    Queue,
    Tenant {
        name: String,
    },
    Schedule {
        name: String,
        #[serde(skip)]
        wanted: Option<Box<Schedule>>,
    },
}

/// A value of `None` is the default.
#[derive(Serialize)]
pub struct FieldChange {
    pub name: String,
    pub from: Option<String>,
    pub to: Option<String>,
}

pub fn differences(from: &Fields, to: &Fields) -> Vec<FieldChange> {
    let names: BTreeSet<_> = from.keys().chain(to.keys()).collect();
    let change = |name: &String| FieldChange {
        name: name.clone(),
        from: from.get(name).cloned(),
        to: to.get(name).cloned(),
    };
    names.into_iter().map(change).filter(|change| change.from != change.to).collect()
}

impl Change {
    pub async fn make(&self, admin: &Admin) -> Result<(), keylane::Error> {
        let setting =
            |it: &FieldChange| (it.name.clone(), it.to.as_deref().unwrap_or("default").into());
        let (queue, settings) = (self.queue.clone(), self.fields.iter().map(setting).collect());
        match &self.subject {
            Subject::Queue if self.action == Action::Create => {
                admin.call_once(CreateQueueRequest { queue, settings }).await?;
            }
            Subject::Queue => _ = admin.call(UpdateQueueRequest { queue, settings }).await?,
            Subject::Tenant { name } => {
                admin.call(UpdateTenantRequest { queue, tenant: name.clone(), settings }).await?;
            }
            // The server cannot change a schedule, so an update is a deletion and a creation.
            Subject::Schedule { name, wanted } => {
                if self.action != Action::Create {
                    admin.delete_schedule(&queue, name).await?;
                }
                if let Some(schedule) = wanted {
                    admin.create_schedule(&queue, Schedule::clone(schedule)).await?;
                }
            }
        }
        Ok(())
    }

    pub fn replaces_schedule(&self) -> bool {
        self.action == Action::Update && matches!(self.subject, Subject::Schedule { .. })
    }

    pub fn print(&self) -> Result<()> {
        output::line(self)?;
        for FieldChange { name, from, to } in &self.fields {
            let default = DEFAULTS.get(name).filter(|_| matches!(self.subject, Subject::Queue));
            let show = |value: &Option<String>| match (value, default) {
                (Some(value), _) => text::truncate(value, VALUE_CHARS).into_owned(),
                (None, Some(default)) => format!("{default} (default)"),
                (None, None) => "(not set)".to_owned(),
            };
            output::line(match self.action {
                Action::Create => format!("  {name}: {}", show(to)),
                Action::Update => format!("  {name}: {} -> {}", show(from), show(to)),
                Action::Delete => format!("  {name}: {}", show(from)),
            })?;
        }
        Ok(())
    }
}

/// `update tenant "acme" of queue "orders"`.
impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verb = match self.action {
            Action::Create => "create",
            Action::Update => "update",
            Action::Delete => "delete",
        };
        match &self.subject {
            Subject::Queue => write!(f, "{verb} "),
            Subject::Tenant { name } => write!(f, "{verb} tenant {name:?} of "),
            Subject::Schedule { name, .. } => write!(f, "{verb} schedule {name:?} of "),
        }?;
        write!(f, "queue {:?}", self.queue)
    }
}
