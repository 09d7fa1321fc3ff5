//! The admin calls that concern tenants. All of a tenant's keys, and its settings, are in one partition.

use std::cmp::Reverse;

use keylane_core::{
    balancer::{Balancer, TenantReport},
    ledger::{self, LaneId, TenantId, TenantSetting, Time},
    limits::{QUEUES_WITH_TENANT_METRICS, TENANTS_WITH_METRICS},
    routing,
    shard::Command,
};

use super::{Scope, audit, describe, page, reachable};
use crate::{
    broker::Broker,
    cluster::LocalShard,
    history::Entry,
    proto::*,
    wire::{
        Error, Result,
        field::{self, wire_duration},
    },
};

/// In a page token, the positions of lanes follow those of the tenants' entries.
const FIRST_LANE: u64 = 1 << 32;

impl Broker {
    pub(super) async fn get_tenant(&self, request: GetTenantRequest) -> Result<GetTenantResponse> {
        let scope = Scope::Tenant(name(&request.tenant)?);
        let found = self.all_responses(&request, scope, async |shard, request| {
            Ok(GetTenantResponse {
                tenant: Some(find(&shard, request.queue, &request.tenant).await?),
            })
        });
        // While the queue grows, the second has the keys that have not moved yet.
        let parts = found.await?.into_iter().filter_map(|response| response.tenant);
        let tenant = parts.reduce(|home, parent| Tenant {
            pending: home.pending + parent.pending,
            keys: home.keys + parent.keys,
            leased_keys: home.leased_keys + parent.leased_keys,
            ..home
        });
        Ok(GetTenantResponse { tenant })
    }

    pub(super) async fn list_tenants(
        &self,
        request: ListTenantsRequest,
    ) -> Result<ListTenantsResponse> {
        let (targets, order) = (self.partitions(&request.queue).await?, request.order());
        if order == TenantOrder::Unspecified || targets.len() == 1 {
            return self.page(&request, Scope::All, tenants_on_shard).await;
        }
        let _permit = self.permit_to_list().await?;
        let pages = reachable(self.call_each(&targets, &request, tenants_on_shard).await)?;
        let mut tenants: Vec<_> = pages.into_iter().flat_map(|page| page.tenants).collect();
        tenants.sort_by_key(|it| {
            Reverse(score(order, it.pending, field::seconds(it.oldest_age), it.delivery_rate()))
        });
        tenants.truncate(page::size(request.page_size));
        Ok(ListTenantsResponse { tenants, next_page_token: String::new() })
    }

    /// The tenants with the largest backlogs in the largest of `queues`, each with the name of its queue.
    pub async fn largest_tenants(&self, queues: &[Queue]) -> Vec<(String, Tenant)> {
        let mut queues: Vec<_> = queues.iter().filter(|queue| queue.tenants > 0).collect();
        queues.sort_by_key(|queue| Reverse(queue.pending));
        let mut largest = Vec::new();
        for queue in queues.into_iter().take(QUEUES_WITH_TENANT_METRICS) {
            let request = ListTenantsRequest {
                queue: queue.name.clone(),
                order: TenantOrder::Backlog.into(),
                tracked_only: true,
                page_size: TENANTS_WITH_METRICS,
                page_token: String::new(),
            };
            let tenants = self.list_tenants(request).await.unwrap_or_default().tenants;
            largest.extend(tenants.into_iter().map(|tenant| (queue.name.clone(), tenant)));
        }
        largest
    }

    pub(super) async fn update_tenant(
        &self,
        request: UpdateTenantRequest,
    ) -> Result<UpdateTenantResponse> {
        let updated = self.first_response(
            &request,
            self.tenant_to_change(&request.tenant)?,
            async |shard, request| {
                let changes = TenantSetting::parse_all(&field::settings(&request.settings)?)?;
                change(&shard, &request.queue, &request.tenant, changes).await?;
                Ok(UpdateTenantResponse {
                    tenant: Some(find(&shard, request.queue, &request.tenant).await?),
                })
            },
        );
        let entry = audit_entry(&request.tenant, &audit::settings(&request.settings));
        updated.await.inspect(|_| self.audit(&request, entry))
    }

    pub(super) async fn pause_tenant(
        &self,
        request: PauseTenantRequest,
    ) -> Result<PauseTenantResponse> {
        let paused = self.first_response(
            &request,
            self.tenant_to_change(&request.tenant)?,
            async |shard, request| {
                change(&shard, &request.queue, &request.tenant, vec![TenantSetting::Paused(true)])
                    .await?;
                Ok(PauseTenantResponse {})
            },
        );
        paused.await.inspect(|_| self.audit(&request, audit_entry(&request.tenant, "")))
    }

    pub(super) async fn resume_tenant(
        &self,
        request: ResumeTenantRequest,
    ) -> Result<ResumeTenantResponse> {
        let resumed = self.first_response(
            &request,
            self.tenant_to_change(&request.tenant)?,
            async |shard, request| {
                change(&shard, &request.queue, &request.tenant, vec![TenantSetting::Paused(false)])
                    .await?;
                Ok(ResumeTenantResponse {})
            },
        );
        resumed.await.inspect(|_| self.audit(&request, audit_entry(&request.tenant, "")))
    }

    fn tenant_to_change<'a>(&self, tenant: &'a str) -> Result<Scope<'a>> {
        self.require_tenant_version("changing a tenant")?;
        Ok(Scope::Tenant(name(tenant)?))
    }
}

/// Checks a tenant's name. `{acme}`, or any key of that tenant, stands for `acme`.
fn name(given: &str) -> Result<&str> {
    field::key(given)?;
    match routing::tenant(given) {
        "" => {
            Err(Error::invalid("the tenant's name is empty: give the name in its keys' {braces}"))
        }
        name => Ok(name),
    }
}

fn audit_entry(tenant: &str, change: &str) -> Entry {
    audit::detail(format!("tenant {:?} {change}", routing::tenant(tenant)).trim_end().to_owned())
}

async fn change(
    shard: &LocalShard,
    queue: &str,
    tenant: &str,
    changes: Vec<TenantSetting>,
) -> Result<u64> {
    shard.command(queue.to_owned(), Command::Tenant(name(tenant)?.to_owned(), changes)).await
}

async fn find(shard: &LocalShard, queue: String, tenant: &str) -> Result<Tenant> {
    let name = name(tenant)?.to_owned();
    let found = shard.inspect_queue(queue, move |queue, balancer, now| {
        let entry = queue.lanes().tenants().find(&name);
        let entry = entry.and_then(|id| Found::entry(queue, balancer, id, now));
        let plain =
            || Found::plain(queue, balancer, queue.lanes().find(ledger::Key::Named(&name))?);
        entry
            .or_else(plain)
            .unwrap_or(Found { name: &name, ..Found::default() })
            .describe(queue, now)
    });
    found.await
}

/// One partition's next page of tenants or, if the request has an order, its top tenants.
async fn tenants_on_shard(
    shard: LocalShard,
    request: ListTenantsRequest,
) -> Result<ListTenantsResponse> {
    let (order, size, tracked_only) =
        (request.order(), page::size(request.page_size), request.tracked_only);
    let wanted = (&*request.page_token, size, order != TenantOrder::Unspecified);
    let page = page::collect(&shard, &request.queue, wanted, move |queue, balancer, now, step| {
        let (end, after) = match step.start < FIRST_LANE {
            true => (queue.lanes().tenants().bound() as u64, (!tracked_only).then_some(FIRST_LANE)),
            false => (FIRST_LANE + queue.lanes().bound() as u64, None),
        };
        let (mut found, mut next) = (Vec::new(), step.start);
        while next < end && next - step.start < page::STEP as u64 && found.len() < step.wanted {
            let tenant = match next.checked_sub(FIRST_LANE) {
                None => Found::entry(queue, balancer, TenantId(next as u32), now),
                Some(lane) => Found::plain(queue, balancer, LaneId(lane as u32)),
            };
            let scored =
                tenant.filter(|it| it.is_listed(queue)).map(|it| (it.score(order, now), it));
            found.extend(scored.filter(|(score, _)| Some(*score) > step.lowest));
            next += 1;
        }
        page::keep_top(&mut found, size);
        let tenants = found.into_iter().map(|(score, it)| (score, it.describe(queue, now)));
        (tenants.collect(), if next < end { Some(next) } else { after })
    });
    let (tenants, next_page_token) = page.await?;
    Ok(ListTenantsResponse { tenants, next_page_token })
}

/// A higher score ranks first.
fn score(order: TenantOrder, pending: u64, age_seconds: f64, rate: f64) -> u64 {
    match order {
        TenantOrder::Unspecified => 0,
        TenantOrder::Backlog => pending,
        TenantOrder::Age => (age_seconds * 1e6) as u64,
        TenantOrder::Rate => (rate * 1e6) as u64,
    }
}

/// A tenant's figures, which are cheap to get.
#[derive(Default)]
struct Found<'a> {
    name: &'a str,
    id: Option<TenantId>,
    pending: u64,
    keys: u32,
    report: TenantReport,
}

impl<'a> Found<'a> {
    fn entry(
        queue: &'a ledger::Queue,
        balancer: &Balancer,
        id: TenantId,
        now: Time,
    ) -> Option<Self> {
        let tenant = queue.lanes().tenants().get(id)?;
        let (pending, keys, report) =
            (tenant.pending(), tenant.keys(), balancer.tenant(queue, id, now));
        Some(Self { name: tenant.name(), id: Some(id), pending, keys, report })
    }

    /// The tenant of a plain key, unless it has an entry.
    fn plain(queue: &'a ledger::Queue, balancer: &Balancer, id: LaneId) -> Option<Self> {
        let lane = queue.lanes().get(id).filter(|_| queue.lanes().tenants().of(id).is_none())?;
        let ledger::Key::Named(name) = lane.key() else { return None };
        let (pending, report) = (lane.depth() as u64, balancer.plain_tenant(queue, id));
        Some(Self { name, id: None, pending, keys: (pending > 0).into(), report })
    }

    fn overrides(&self, queue: &ledger::Queue) -> Option<ledger::Overrides> {
        queue.lanes().tenants()[self.id?].overrides().copied()
    }

    fn is_listed(&self, queue: &ledger::Queue) -> bool {
        self.pending > 0 || self.report.delivery_rate > 0.0 || self.overrides(queue).is_some()
    }

    fn score(&self, order: TenantOrder, now: Time) -> u64 {
        let age = now.since(self.report.oldest.unwrap_or(now));
        score(order, self.pending, age.as_secs_f64(), self.report.delivery_rate)
    }

    fn describe(&self, queue: &ledger::Queue, now: Time) -> Tenant {
        let TenantReport { busy_keys, oldest, delivery_rate, limit } = self.report;
        let settings = queue.tenant_settings(self.id);
        Tenant {
            name: self.name.to_owned(),
            settings: settings.list().collect(),
            overridden: self.overrides(queue).unwrap_or_default().names().map(Into::into).collect(),
            paused: settings.paused,
            pending: self.pending,
            keys: self.keys.into(),
            leased_keys: busy_keys.into(),
            oldest_age: Some(wire_duration(now.since(oldest.unwrap_or(now)))),
            delivery_rate: self.id.map(|_| delivery_rate),
            limit: limit.map_or(0, |(limit, _)| describe::limit(limit).into()),
            wait: limit.and_then(|(_, until)| Some(wire_duration(until.finite()?.since(now)))),
        }
    }
}
