//! Operators' commands, and the records or jobs that they become.

use std::time::Duration;

use super::body::write_body;
use super::leader::ActiveLeader;
use super::proposals::RecordWaiter;
use super::{Body, NewEvent, PartitionCommand, Reply};
use crate::balancer::{ActiveBalancer, JobKind};
use crate::batch::{Bodies, BodiesBuilder};
use crate::cron::next_occurrence;
use crate::ledger::{
    Code, EventId, LaneChange, PIPELINE_VERSION, Partition, QueueChange, QueueId, REPLACE_VERSION,
    Record, Refusal, Schedule, Selection, TENANT_VERSION, TenantSetting, Time,
};

/// An operator's command for a queue. `admin.proto` describes each one with its RPC.
#[derive(Clone, Debug)]
pub enum Command {
    Create(Vec<(String, String)>),
    Configure(Vec<(String, String)>),
    Delete,
    Pause(bool),
    /// Returns the number of events.
    Purge,
    /// Returns the number of keys.
    ResumeAll,
    /// The key is not empty.
    Key(String, KeyCommand),
    /// Gives a key's first event, which has this external id, a new body. Made by [`Command::replace`].
    Replace {
        key: String,
        id: u64,
        body: Bodies,
    },
    Move {
        key: String,
        worker: String,
    },
    Drain(String),
    Evict(String),
    /// Dead letters to put back in their lanes, with a copy of each body. Returns how many of them still existed.
    Redrive(Vec<EventId>, Bodies),
    /// Returns the number of dead letters.
    PurgeDead(DeadSelection),
    /// The tenant's name is not empty.
    Tenant(String, Vec<TenantSetting>),
    /// Returns 1 if it cancelled the timer. Neither the key nor the name is empty.
    CancelTimer {
        key: String,
        name: String,
    },
    CreateSchedule(Box<Schedule>),
    /// Returns 1 if there was such a schedule.
    DeleteSchedule(String),
    /// For a key that has a new partition: returns its [`Whereabouts`](crate::balancer::Whereabouts) as a number, and makes it move as soon as it can.
    FindKey(String),
    /// Applies only to this generation of the queue, so that a delayed command cannot harm a later queue with the
    /// same name.
    Partition(u64, PartitionCommand),
}

impl Command {
    /// The command that replaces the first event of `event.key`, which has this external id. Only the payload, type,
    /// headers and dedup id of `event` are stored.
    pub fn replace(id: u64, pushed: Time, event: &NewEvent<'_>) -> Self {
        let mut body = BodiesBuilder::default();
        body.push(|body| write_body(pushed, event, body));
        Self::Replace { key: event.key.to_owned(), id, body: body.finish() }
    }
}

#[derive(Clone, Copy, Debug)]
pub enum KeyCommand {
    /// Returns 1 if the key was waiting.
    Resume,
    /// Returns the id of the skipped event, or 0.
    Skip,
    /// Skips the first event only if it has this external id. Returns 1 if it was skipped.
    SkipEvent(u64),
    /// Returns the number of events.
    Purge,
    Ban(Option<Duration>),
    Unban,
    ClearState,
}

#[derive(Clone, Debug)]
pub enum DeadSelection {
    All,
    Key(String),
    Id(EventId),
}

/// What the reply to a command must wait for.
enum Outcome {
    /// The last record of the next batch.
    Proposed,
    /// This queue's newest job.
    Started(QueueId),
    /// It need not wait, and has this value.
    Done(u64),
}

impl ActiveLeader<'_> {
    pub fn command(&mut self, queue: &str, partitions: u32, command: Command, reply: Reply<u64>) {
        let routed = self.check_command_route(queue, partitions, &command);
        match routed.and_then(|()| self.execute_command(queue, command)) {
            Ok(Outcome::Proposed) => self
                .leader
                .proposals
                .await_record(&self.leader.context.draft, RecordWaiter::Command(reply)),
            Ok(Outcome::Started(queue)) => {
                self.leader.queues.entry(queue).or_default().job_replies.push_back(reply)
            }
            Ok(Outcome::Done(number)) => _ = reply.send(Ok(number)),
            Err(refusal) => _ = reply.send(Err(refusal)),
        }
    }

    /// Refuses a command that would miss the queue's new partitions, or a key that has moved to one.
    fn check_command_route(
        &mut self,
        name: &str,
        partitions: u32,
        command: &Command,
    ) -> Result<(), Refusal> {
        let Ok(queue) = self.ledger.queue_named(name) else { return Ok(()) };
        match command {
            Command::Create(_) | Command::Partition(..) => Ok(()),
            Command::Key(key, _)
            | Command::Replace { key, .. }
            | Command::Move { key, .. }
            | Command::CancelTimer { key, .. } => {
                self.check_count(queue, partitions)?;
                self.check_key_is_here(name, key)
            }
            _ => self.check_count(queue, partitions),
        }
    }

    fn execute_command(&mut self, queue: &str, command: Command) -> Result<Outcome, Refusal> {
        match command {
            Command::Create(settings) => self.create(queue, &settings).map(|()| Outcome::Proposed),
            Command::Configure(changes) => {
                self.change_queue(queue, self.configure_change(queue, &changes)?)
            }
            Command::Delete => self.change_queue(queue, QueueChange::Delete),
            Command::Pause(paused) => self.change_queue(queue, QueueChange::Pause(paused)),
            Command::Purge => self.start_job(queue, JobKind::Purge),
            Command::ResumeAll => self.start_job(queue, JobKind::ResumeAll),
            Command::Key(key, command) => self.change_key(queue, &key, command),
            Command::Replace { key, id, body } => {
                self.check_version(REPLACE_VERSION, "replacing a payload")?;
                self.check_disk(body.framed().len())?;
                self.with_named_balancer(queue, |it| it.replace_event(&key, id, body))?;
                Ok(Outcome::Proposed)
            }
            Command::Move { key, worker } => self.run_now(queue, |it| it.move_key(&key, &worker)),
            Command::Drain(worker) => self.run_now(queue, |it| it.drain_workers(&worker)),
            Command::Evict(worker) => self.run_now(queue, |it| it.evict_workers(&worker)),
            Command::Redrive(ids, bodies) => self.redrive(queue, ids, bodies),
            Command::PurgeDead(DeadSelection::All) => {
                self.start_job(queue, JobKind::PurgeDead(None))
            }
            Command::PurgeDead(DeadSelection::Key(key)) => {
                self.start_job(queue, JobKind::PurgeDead(Some(key)))
            }
            Command::PurgeDead(DeadSelection::Id(id)) => {
                self.change_queue(queue, QueueChange::PurgeDead(Selection::Ids(vec![id])))
            }
            Command::Tenant(name, changes) => {
                self.check_version(TENANT_VERSION, "changing a tenant")?;
                let partition = self.ledger.queue_named(queue)?;
                match partition.owns(&name) || partition.is_leaving(&name) {
                    true => self.change_queue(queue, QueueChange::Tenant(&name, changes)),
                    false => Ok(Outcome::Done(0)),
                }
            }
            Command::CancelTimer { key, name } => {
                self.check_version(TENANT_VERSION, "a timer")?;
                self.change_queue(queue, QueueChange::CancelTimer { key: &key, name: &name })
            }
            Command::CreateSchedule(schedule) => {
                self.check_version(TENANT_VERSION, "a schedule")?;
                self.check_memory(schedule.payload.len() as u64)?;
                let first = next_occurrence(&schedule.cron, &schedule.zone, self.now)?;
                self.change_queue(queue, QueueChange::CreateSchedule(schedule, first))
            }
            Command::DeleteSchedule(name) => {
                self.check_version(TENANT_VERSION, "a schedule")?;
                self.change_queue(queue, QueueChange::DeleteSchedule(&name))
            }
            Command::FindKey(key) => Ok(Outcome::Done(self.find_key(queue, &key)? as u64)),
            Command::Partition(generation, command) => {
                let proposed = self.change_partition(queue, generation, &command)?;
                Ok(if proposed { Outcome::Proposed } else { Outcome::Done(1) })
            }
        }
    }

    fn change_queue(&mut self, queue: &str, change: QueueChange<'_>) -> Result<Outcome, Refusal> {
        self.with_balancer(self.ledger.find(queue)?, |balancer| balancer.change_queue(change));
        Ok(Outcome::Proposed)
    }

    /// Runs a command that changes only the balancer, and so needs no record.
    fn run_now(
        &mut self,
        queue: &str,
        act: impl FnOnce(&mut ActiveBalancer<'_>) -> Result<(), Refusal>,
    ) -> Result<Outcome, Refusal> {
        self.with_named_balancer(queue, act).map(|_| Outcome::Done(1))
    }

    fn start_job(&mut self, queue: &str, kind: JobKind) -> Result<Outcome, Refusal> {
        self.with_named_balancer(queue, |balancer| balancer.start_job(kind))
            .map(|(id, ())| Outcome::Started(id))
    }

    /// Proposes a queue with the default settings, unless it has already been proposed.
    pub fn create_for_push(&mut self, name: &str) -> Result<(), Refusal> {
        if self.leader.proposals.new_queues().any(|new| new == name) {
            Ok(())
        } else {
            self.create(name, &[])
        }
    }

    fn create(&mut self, name: &str, settings: &[(String, String)]) -> Result<(), Refusal> {
        let record = self.create_record(name, settings, Partition::UNPARTITIONED)?;
        self.check_room_for_queue(name)?;
        self.leader.context.draft.add(&record);
        self.leader.proposals.next.new_queues.push(name.to_owned());
        Ok(())
    }

    pub fn check_room_for_queue(&self, name: &str) -> Result<(), Refusal> {
        let (limit, partitioned) = (self.options.max_queues, &self.ledger.catalog().queues);
        let only_here = self.ledger.queues().filter(|it| it.partition().is_unpartitioned());
        let count = only_here.count() + partitioned.len();
        if self.ledger.find(name).is_err()
            && !partitioned.contains_key(name)
            && count + self.leader.proposals.new_queues().count() >= limit
        {
            let message = format!(
                "the server has {limit} queues, which is its limit: delete one, or raise --max-queues"
            );
            return Err(Refusal { retry_after: None, ..Refusal::new(Code::ServerFull, message) });
        }
        Ok(())
    }

    fn change_key(
        &mut self,
        queue: &str,
        key: &str,
        command: KeyCommand,
    ) -> Result<Outcome, Refusal> {
        let id = self.ledger.find(queue)?;
        let change = match command {
            KeyCommand::Resume => LaneChange::Resume,
            KeyCommand::Skip => LaneChange::Skip,
            KeyCommand::SkipEvent(event) => {
                self.with_balancer(id, |balancer| balancer.skip_event(key, event));
                return Ok(Outcome::Proposed);
            }
            KeyCommand::Purge => LaneChange::Purge,
            KeyCommand::Ban(span) => LaneChange::Ban { until: self.now.after(span) },
            KeyCommand::Unban => LaneChange::Ban { until: Time::ZERO },
            KeyCommand::ClearState => LaneChange::ClearState,
        };
        self.with_balancer(id, |balancer| balancer.change_key(key, change));
        Ok(Outcome::Proposed)
    }

    fn redrive(
        &mut self,
        queue: &str,
        ids: Vec<EventId>,
        bodies: Bodies,
    ) -> Result<Outcome, Refusal> {
        assert_eq!(ids.len(), bodies.count() as usize, "a body for each dead letter");
        self.check_disk(bodies.framed().len())?;
        let copies: Vec<_> = bodies.offsets().map(|at| bodies.body_at(at)).collect();
        let change = match self.leader.context.version {
            PIPELINE_VERSION.. => QueueChange::RedriveTyped(
                ids.into_iter().zip(copies.iter().map(|it| Body::kind_of(it))).collect(),
            ),
            _ => QueueChange::Redrive(ids),
        };
        let mut record = Vec::new();
        Record::Queue(self.ledger.find(queue)?, change).encode(&mut record);
        self.leader.context.draft.add_encoded(&record, bodies);
        Ok(Outcome::Proposed)
    }
}
