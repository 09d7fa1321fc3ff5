//! The admin calls that read the history.
//!
//! Each node records what happens on the shards that it leads. So once there is a pool, the entries of all nodes are
//! merged.

use std::{cmp::Reverse, collections::BTreeMap, time::Duration};

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD as BASE64};
use futures_util::future::join_all;
use keylane_core::{ledger::Time, limits::RESPONSE_BYTES};
use prost::Message;
use prost_types::Timestamp;

use super::page;
use crate::{
    broker::Broker,
    cluster::RemoteShard,
    history::{Content, Query, Record, Subject},
    proto::*,
    wire::{Error, Result, field},
};

/// The history is only an aid, so a node that takes longer than this is left out.
const NODE_TIMEOUT: Duration = Duration::from_secs(2);

/// The content of a merged list's page token. For each node that has more entries, it holds that node's own token
/// and how many entries after it have been shown. This node's address is empty.
type Cursor = BTreeMap<String, (String, usize)>;

impl Broker {
    pub(super) async fn list_minutes(
        &self,
        request: ListMinutesRequest,
    ) -> Result<ListMinutesResponse> {
        let _permit = self.permit_to_list().await?;
        let ListMinutesRequest { queue, since, until, page_size, page_token } = request;
        let page = self.query(queue, Subject::Minutes, (since, until), page_size, &page_token);
        let (records, next_page_token) = page.await?;
        let minutes = records.into_iter().filter_map(minute).collect();
        Ok(ListMinutesResponse { minutes, next_page_token })
    }

    pub(super) async fn list_history(
        &self,
        mut request: ListHistoryRequest,
    ) -> Result<ListHistoryResponse> {
        let _permit = self.permit_to_list().await?;
        let mut nodes = self.shards().other_nodes();
        if self.pinned.is_some() || nodes.is_empty() || !self.shards().has_pool() {
            return self.history_of("", request).await;
        }
        nodes.push(String::new());
        let mut cursor: Cursor = match &*std::mem::take(&mut request.page_token) {
            "" => nodes.iter().map(|node| (node.clone(), Default::default())).collect(),
            token => (BASE64.decode(token).ok())
                .and_then(|bytes| postcard::from_bytes(&bytes).ok())
                .ok_or_else(page::unknown_token)?,
        };
        // The token comes from the client, which must not be able to choose whom this node calls.
        cursor.retain(|node, _| nodes.contains(node));
        let pages = join_all(cursor.iter().map(|(node, (token, _))| {
            self.history_of(
                node,
                ListHistoryRequest { page_token: token.clone(), ..request.clone() },
            )
        }));
        let pages = pages.await.into_iter().collect::<Result<_>>()?;
        Ok(merge(cursor, pages, page::size(request.page_size)))
    }

    /// One node's entries. The empty address is this node.
    async fn history_of(
        &self,
        node: &str,
        request: ListHistoryRequest,
    ) -> Result<ListHistoryResponse> {
        if !node.is_empty() {
            let node = RemoteShard::node(self.shards().clone(), node.into());
            let response = tokio::time::timeout(NODE_TIMEOUT, node.call(request)).await;
            return Ok(response.ok().and_then(Result::ok).unwrap_or_default());
        }
        let ListHistoryRequest { queue, key, worker, since, until, page_size, page_token } =
            request;
        let subject = Subject::Entries { key, worker: Some(worker).filter(|it| !it.is_empty()) };
        let page = self.query(queue, subject, (since, until), page_size, &page_token);
        let (records, next_page_token) = page.await?;
        let entries = records.into_iter().filter_map(entry).collect();
        Ok(ListHistoryResponse { entries, next_page_token })
    }

    /// A page of this node's records, and the next page's token.
    async fn query(
        &self,
        queue: String,
        subject: Subject,
        (since, until): (Option<Timestamp>, Option<Timestamp>),
        page_size: u32,
        page_token: &str,
    ) -> Result<(Vec<Record>, String)> {
        if queue.is_empty() {
            return Err(Error::invalid("the request names no queue"));
        }
        let before = (!page_token.is_empty()).then(|| page_token.parse()).transpose();
        let before = before.map_err(|_| page::unknown_token())?;
        let during = since.map_or(0, micros)..until.map_or(u64::MAX, micros);
        let query = Query { queue, subject, during, before, limit: page::size(page_size) };
        let Some(history) = &self.shared.options.history else { return Ok(Default::default()) };
        let failed =
            |cause: &dyn ToString| Error::new(ErrorCode::Unavailable, cause.to_string(), None);
        let page = history.query(query).await.map_err(|cause| failed(&cause))?;
        Ok((page.records, page.next.map(|next| next.to_string()).unwrap_or_default()))
    }
}

/// Merges one page from each node of `cursor` into a page of `size` entries, newest first.
fn merge(mut cursor: Cursor, pages: Vec<ListHistoryResponse>, size: usize) -> ListHistoryResponse {
    let mut all = Vec::new();
    for (node, ((_, shown), page)) in cursor.values().zip(&pages).enumerate() {
        all.extend(page.entries.iter().skip(*shown).map(|entry| (node, entry)));
    }
    all.sort_by_key(|(_, entry)| Reverse(entry.time.map(micros)));
    let (mut entries, mut bytes) = (Vec::new(), 0);
    let mut shown: Vec<_> = cursor.values_mut().map(|(_, shown)| shown).collect();
    for (node, entry) in all.into_iter().take(size) {
        entries.push(entry.clone());
        *shown[node] += 1;
        bytes += entry.encoded_len();
        // That node's next page may hold entries that are newer than the rest of the others.
        let page = &pages[node];
        let used_up = *shown[node] == page.entries.len() && !page.next_page_token.is_empty();
        if used_up || bytes >= RESPONSE_BYTES {
            break;
        }
    }
    let mut pages = pages.into_iter();
    cursor.retain(|_, (token, shown)| match pages.next() {
        Some(page) if *shown >= page.entries.len() => {
            (*token, *shown) = (page.next_page_token, 0);
            !token.is_empty()
        }
        _ => true,
    });
    let token = postcard::to_stdvec(&cursor).ok().filter(|_| !cursor.is_empty());
    ListHistoryResponse { entries, next_page_token: BASE64.encode(token.unwrap_or_default()) }
}

fn entry(record: Record) -> Option<HistoryEntry> {
    let Content::Entry(entry) = record.content else { return None };
    Some(HistoryEntry {
        time: Some(field::timestamp(Time::from_micros(record.at))),
        kind: entry.kind,
        key: entry.key,
        worker: entry.worker.unwrap_or_default(),
        detail: entry.detail,
        actor: entry.actor.unwrap_or_default(),
    })
}

fn minute(record: Record) -> Option<Minute> {
    let Content::Minute(minute) = record.content else { return None };
    Some(Minute {
        time: Some(field::timestamp(Time::from_micros(record.at))),
        pushed: minute.pushed,
        acked: minute.acked,
        nacked: minute.nacked,
        lost: minute.lost,
        dead_lettered: minute.dead_lettered,
        pending: minute.pending,
        oldest_age: minute.oldest_age.try_into().ok(),
        workers: minute.workers,
    })
}

fn micros(time: Timestamp) -> u64 {
    let micros = i128::from(time.seconds) * 1_000_000 + i128::from(time.nanos / 1000);
    micros.clamp(0, u64::MAX.into()) as u64
}
