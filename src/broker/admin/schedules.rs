//! The admin calls that concern schedules. A schedule is in the partition of its key.

use std::ops::Bound;

use bytes::Bytes;
use keylane_core::{
    cron,
    ledger::{self, Refusal, Time},
    limits::{NAME_BYTES, RESPONSE_BYTES, SCHEDULE_PAYLOAD_BYTES},
    shard::Command,
};
use prost::Message;

use super::{Scope, audit, page};
use crate::{
    broker::Broker,
    cluster::LocalShard,
    proto::*,
    wire::{
        Error, Result,
        field::{self, at_most},
    },
};

impl Broker {
    pub(super) async fn create_schedule(
        &self,
        request: CreateScheduleRequest,
    ) -> Result<CreateScheduleResponse> {
        let ledger::Schedule { name, key, cron, zone, .. } = check(&request)?;
        self.require_tenant_version("a schedule")?;
        // The name must be free in the other partitions too, and stay so until this one has it.
        let mut _lock = None;
        if self.pinned.is_none() {
            _lock = Some(self.name_lock(&request.queue).lock().await);
            let pages = self
                .all_responses(&named(&request.queue, &name), Scope::All, schedules_on_shard)
                .await?;
            if pages.iter().flat_map(|page| &page.schedules).any(|other| other.key != key) {
                return Err(Refusal::schedule_exists(&request.queue, &name).into());
            }
        }
        let created = self.first_response(&request, Scope::Home(&key), async |shard, request| {
            let schedule = Box::new(check(&request)?);
            let lookup = named(&request.queue, &schedule.name);
            shard.command(request.queue, Command::CreateSchedule(schedule)).await?;
            Ok(CreateScheduleResponse {
                schedule: schedules_on_shard(shard, lookup).await?.schedules.pop(),
            })
        });
        let entry = audit::key(&key, format!("schedule {name:?} at {cron:?} in {zone}"));
        created.await.inspect(|_| self.audit(&request, entry))
    }

    /// A page token is the name of the first schedule on the page.
    pub(super) async fn list_schedules(
        &self,
        request: ListSchedulesRequest,
    ) -> Result<ListSchedulesResponse> {
        self.page(&request, Scope::All, schedules_on_shard).await
    }

    pub(super) async fn delete_schedule(
        &self,
        request: DeleteScheduleRequest,
    ) -> Result<DeleteScheduleResponse> {
        check_name(&request.name)?;
        self.require_tenant_version("a schedule")?;
        let responses = self.all_responses(&request, Scope::All, async |shard, request| {
            let deleted =
                shard.command(request.queue, Command::DeleteSchedule(request.name)).await?;
            Ok(DeleteScheduleResponse { deleted: deleted > 0 })
        });
        let deleted = responses.await?.iter().any(|response| response.deleted);
        if deleted {
            self.audit(&request, audit::detail(format!("schedule {:?}", request.name)));
        }
        Ok(DeleteScheduleResponse { deleted })
    }
}

fn check_name(name: &str) -> Result<()> {
    if name.is_empty() {
        return Err(Error::invalid("the schedule has no name: give it one"));
    }
    Ok(at_most("the schedule's name", name.len(), NAME_BYTES, "bytes", "shorten it")?)
}

fn check(request: &CreateScheduleRequest) -> Result<ledger::Schedule> {
    let Schedule { name, cron, time_zone, key, payload, r#type: kind, .. } =
        request.schedule.clone().unwrap_or_default();
    check_name(&name)?;
    field::key(&key)?;
    if key.is_empty() {
        return Err(Error::invalid("the schedule has no key: give it the key of its events"));
    }
    for (what, text) in
        [("the cron expression", &cron), ("the time zone", &time_zone), ("the type", &kind)]
    {
        at_most(what, text.len(), NAME_BYTES, "bytes", "shorten it")?;
    }
    let remedy = "store it elsewhere and push a reference";
    at_most("a schedule's payload", payload.len(), SCHEDULE_PAYLOAD_BYTES, "bytes", remedy)?;
    let zone = if time_zone.is_empty() { "UTC".to_owned() } else { time_zone };
    // It takes long to find that an expression never occurs, so that is done here and not on the shard's thread.
    cron::next_occurrence(&cron, &zone, field::now())?;
    // A copy, so that the request's buffer is not kept.
    Ok(ledger::Schedule { name, cron, zone, key, kind, payload: Bytes::copy_from_slice(&payload) })
}

fn named(queue: &str, name: &str) -> ListSchedulesRequest {
    ListSchedulesRequest { queue: queue.into(), name: name.into(), ..Default::default() }
}

async fn schedules_on_shard(
    shard: LocalShard,
    request: ListSchedulesRequest,
) -> Result<ListSchedulesResponse> {
    let ListSchedulesRequest { queue, name, page_size, page_token } = request;
    let page = shard.inspect_queue(queue, move |queue, _, _| {
        let from = Bound::Included(page_token.as_str().max(name.as_str()));
        let all = queue.schedules().by_name().range::<str, _>((from, Bound::Unbounded));
        let (mut page, mut bytes) = (ListSchedulesResponse::default(), 0);
        for (found, (schedule, next)) in all.take_while(|(it, _)| name.is_empty() || **it == name) {
            if page.schedules.len() == page::size(page_size) || bytes >= RESPONSE_BYTES {
                page.next_page_token.clone_from(found);
                break;
            }
            let schedule = describe(schedule, *next);
            bytes += schedule.encoded_len();
            page.schedules.push(schedule);
        }
        page
    });
    page.await
}

fn describe(schedule: &ledger::Schedule, next: Time) -> Schedule {
    let ledger::Schedule { name, cron, zone, key, kind, payload } = schedule.clone();
    let next_time = next.finite().map(field::timestamp);
    Schedule { name, cron, time_zone: zone, key, payload, r#type: kind, next_time }
}
