//! The admin calls that concern keys.

use std::cmp::Reverse;

use keylane_core::{
    ledger::{self, Lane, Time},
    routing,
    shard::{Command, KeyCommand},
};

use super::{Scope, audit, describe, merge, page, reachable};
use crate::{
    broker::Broker,
    cluster::LocalShard,
    history::Entry,
    proto::*,
    wire::{Error, Result, field},
};

impl Broker {
    pub(super) async fn get_key(&self, request: GetKeyRequest) -> Result<GetKeyResponse> {
        let _permit = self.permit_to_list().await?;
        let found =
            self.all_responses(&request, Scope::WholeKey(&request.key), async |shard, request| {
                let key = named_key(request.key)?;
                let key = shard.inspect_queue(request.queue, move |queue, balancer, now| {
                    let Some(id) = queue.lanes().find(ledger::Key::Named(&key)) else {
                        let tenant = routing::tenant(&key).to_owned();
                        return Key {
                            key,
                            tenant,
                            status: KeyStatus::Empty.into(),
                            ..Key::default()
                        };
                    };
                    let lane = &queue.lanes()[id];
                    let report = balancer.key(queue, id, balancer.lowest_priority_taken(), now);
                    let state = lane.state(queue.settings().state_ttl, now).cloned();
                    Key {
                        state: state.unwrap_or_default(),
                        ..describe::key(queue, lane, &report, now)
                    }
                });
                Ok(GetKeyResponse { key: Some(key.await?) })
            });
        Ok(GetKeyResponse {
            key: found.await?.into_iter().filter_map(|it| it.key).reduce(merge::key),
        })
    }

    pub(super) async fn list_keys(&self, request: ListKeysRequest) -> Result<ListKeysResponse> {
        let targets = self.partitions(&request.queue).await?;
        if request.order() == KeyOrder::Unspecified || targets.len() == 1 {
            return self.page(&request, Scope::All, keys_on_shard).await;
        }
        let _permit = self.permit_to_list().await?;
        let pages = reachable(self.call_each(&targets, &request, keys_on_shard).await)?;
        let mut keys: Vec<_> = pages.into_iter().flat_map(|page| page.keys).collect();
        match request.order() {
            KeyOrder::Age => keys.sort_by_key(|key| Reverse(merge::comparable(key.age))),
            _ => keys.sort_by_key(|key| Reverse(key.pending)),
        }
        keys.truncate(page::size(request.page_size));
        Ok(ListKeysResponse { keys, next_page_token: String::new() })
    }

    pub(super) async fn resume_key(&self, request: ResumeKeyRequest) -> Result<ResumeKeyResponse> {
        let resume = async |shard: LocalShard, request: ResumeKeyRequest| {
            let resumed = match request.all {
                true => shard.command(request.queue, Command::ResumeAll).await?,
                false => change(shard, request.queue, request.key, KeyCommand::Resume).await?,
            };
            Ok(ResumeKeyResponse { resumed })
        };
        let responses = match request.all {
            true => self.change_all_keys(&request, resume).await?,
            false => self.all_responses(&request, Scope::Key(&request.key), resume).await?,
        };
        let resumed = responses.iter().map(|response| response.resumed).sum();
        let key = (!request.all).then(|| request.key.clone());
        self.audit(&request, Entry { key, ..audit::detail(audit::count(resumed, "key")) });
        Ok(ResumeKeyResponse { resumed })
    }

    pub(super) async fn skip_key(&self, request: SkipKeyRequest) -> Result<SkipKeyResponse> {
        let skipped =
            self.first_response(&request, Scope::Key(&request.key), async |shard, request| {
                let command = request.id.map_or(KeyCommand::Skip, KeyCommand::SkipEvent);
                let outcome = change(shard, request.queue, request.key, command).await?;
                Ok(SkipKeyResponse { id: request.id.filter(|_| outcome > 0).unwrap_or(outcome) })
            });
        let id = skipped.await?.id;
        let detail = if id == 0 { "no event".into() } else { format!("event {id}") };
        self.audit(&request, audit::key(&request.key, detail));
        Ok(SkipKeyResponse { id })
    }

    pub(super) async fn purge_key(&self, request: PurgeKeyRequest) -> Result<PurgeKeyResponse> {
        let purged =
            self.all_responses(&request, Scope::WholeKey(&request.key), async |shard, request| {
                let purged = change(shard, request.queue, request.key, KeyCommand::Purge).await?;
                Ok(PurgeKeyResponse { purged })
            });
        let purged = purged.await?.iter().map(|response| response.purged).sum();
        self.audit(&request, audit::key(&request.key, audit::count(purged, "event")));
        Ok(PurgeKeyResponse { purged })
    }

    pub(super) async fn ban_key(&self, request: BanKeyRequest) -> Result<BanKeyResponse> {
        let banned =
            self.first_response(&request, Scope::Home(&request.key), async |shard, request| {
                let ban = KeyCommand::Ban(field::duration("the ban's duration", request.duration)?);
                change(shard, request.queue, request.key, ban).await.map(|_| BanKeyResponse {})
            });
        let detail =
            request.duration.map_or("until it is unbanned".into(), |it| format!("for {it}"));
        banned.await.inspect(|_| self.audit(&request, audit::key(&request.key, detail)))
    }

    pub(super) async fn unban_key(&self, request: UnbanKeyRequest) -> Result<UnbanKeyResponse> {
        let unbanned =
            self.first_response(&request, Scope::Home(&request.key), async |shard, request| {
                change(shard, request.queue, request.key, KeyCommand::Unban).await?;
                Ok(UnbanKeyResponse {})
            });
        unbanned.await.inspect(|_| self.audit(&request, audit::key(&request.key, String::new())))
    }

    pub(super) async fn clear_key_state(
        &self,
        request: ClearKeyStateRequest,
    ) -> Result<ClearKeyStateResponse> {
        let cleared =
            self.first_response(&request, Scope::Key(&request.key), async |shard, request| {
                change(shard, request.queue, request.key, KeyCommand::ClearState).await?;
                Ok(ClearKeyStateResponse {})
            });
        cleared.await.inspect(|_| self.audit(&request, audit::key(&request.key, String::new())))
    }

    pub(super) async fn move_key(&self, request: MoveKeyRequest) -> Result<MoveKeyResponse> {
        let moved =
            self.first_response(&request, Scope::Key(&request.key), async |shard, request| {
                let (key, worker) = (named_key(request.key)?, request.worker);
                field::worker_name(&worker)?;
                shard.command(request.queue, Command::Move { key, worker }).await?;
                Ok(MoveKeyResponse {})
            });
        let entry = Entry { key: Some(request.key.clone()), ..audit::worker(&request.worker) };
        moved.await.inspect(|_| self.audit(&request, entry))
    }
}

async fn change(shard: LocalShard, queue: String, key: String, command: KeyCommand) -> Result<u64> {
    shard.command(queue, Command::Key(named_key(key)?, command)).await
}

pub(super) fn named_key(key: String) -> Result<String> {
    if key.is_empty() {
        let message = "the key is empty, and events without a key have no lane in common: name one";
        return Err(Error::invalid(message));
    }
    field::key(&key)?;
    Ok(key)
}

/// One partition's next page of keys or, if the request has an order, its top keys.
async fn keys_on_shard(shard: LocalShard, request: ListKeysRequest) -> Result<ListKeysResponse> {
    let (status, order, size) = (request.status(), request.order(), page::size(request.page_size));
    let wanted = (&*request.page_token, size, order != KeyOrder::Unspecified);
    let page = page::collect(&shard, &request.queue, wanted, move |queue, balancer, now, step| {
        let lowest_taken = balancer.lowest_priority_taken();
        let report = |id| balancer.key(queue, id, lowest_taken, now);
        let matches = |id| {
            status == KeyStatus::Unspecified || describe::key_status(report(id).status) == status
        };
        let (mut found, next) = page::scan_lanes(queue, step.start, step.wanted, |id, lane| {
            let score = score(order, lane);
            (!lane.is_vacant() && Some(score) > step.lowest && matches(id)).then_some((score, id))
        });
        page::keep_top(&mut found, size);
        let describe = |id| describe::key(queue, &queue.lanes()[id], &report(id), now);
        (found.into_iter().map(|(score, id)| (score, describe(id))).collect(), next)
    });
    let (keys, next_page_token) = page.await?;
    Ok(ListKeysResponse { keys, next_page_token })
}

/// A higher score ranks first.
fn score(order: KeyOrder, lane: &Lane) -> u64 {
    match order {
        KeyOrder::Unspecified => 0,
        KeyOrder::Depth => lane.depth() as u64,
        KeyOrder::Age => u64::MAX - lane.oldest().unwrap_or(Time::MAX).as_micros(),
    }
}
