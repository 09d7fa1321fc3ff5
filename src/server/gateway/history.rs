//! `HistoryService`. Each node has noted what happened on the shards that it led, so with a pool all are asked.

use std::{cmp::Reverse, collections::BTreeMap, time::Duration};

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD as BASE64};
use futures_util::future::join_all;
use keylane_core::{ledger::Refusal, limits::RESPONSE_BYTES};
use prost::Message;
use tonic::{Request, Response, Status};

use super::{Gateway, Remote, calls::Call};
use crate::server::grpc::refused;
use crate::{
    cluster::pb::Target,
    proto::{self as pb, history_service_server::HistoryService},
    server::{access::Caller, grpc::page},
};

/// The history is an aid, so a node that takes longer is left out.
const PATIENCE: Duration = Duration::from_secs(2);

/// For each node that has more, this one being "": its own token, and how many entries after that were shown.
type Cursor = BTreeMap<String, (String, usize)>;

impl Gateway {
    async fn history_of(
        &self,
        node: &str,
        request: pb::ListHistoryRequest,
    ) -> Result<pb::ListHistoryResponse, Status> {
        if node.is_empty() {
            return request.run(self, Target::default()).await;
        }
        let remote = Remote { gateway: self.clone(), shard: 0, address: node.into() };
        let answer = tokio::time::timeout(PATIENCE, remote.call(Target::default(), request)).await;
        Ok(answer.ok().and_then(Result::ok).unwrap_or_default())
    }

    async fn merged_history(
        &self,
        mut request: pb::ListHistoryRequest,
        mut nodes: Vec<String>,
    ) -> Result<pb::ListHistoryResponse, Status> {
        nodes.push(String::new());
        let mut cursor: Cursor = match &*std::mem::take(&mut request.page_token) {
            "" => nodes.iter().map(|node| (node.clone(), Default::default())).collect(),
            token => (BASE64
                .decode(token)
                .ok()
                .and_then(|bytes| postcard::from_bytes(&bytes).ok()))
            .ok_or_else(|| Refusal::invalid("page_token is not one that this list gave out"))
            .map_err(refused)?,
        };
        // A token is a client's text, and must not choose whom this node calls.
        cursor.retain(|node, _| nodes.contains(node));
        let pages = join_all(cursor.iter().map(|(node, (token, _))| {
            self.history_of(
                node,
                pb::ListHistoryRequest { page_token: token.clone(), ..request.clone() },
            )
        }));
        let pages = pages.await.into_iter().collect::<Result<Vec<_>, _>>()?;

        let mut all = Vec::new();
        for (at, ((_, shown), page)) in cursor.values().zip(&pages).enumerate() {
            all.extend(page.entries.iter().skip(*shown).map(|entry| (at, entry)));
        }
        all.sort_by_key(|(_, entry)| Reverse(entry.time.map(|time| (time.seconds, time.nanos))));
        let (mut entries, mut bytes) = (Vec::new(), 0);
        let mut places: Vec<_> = cursor.values_mut().collect();
        for (at, entry) in all.into_iter().take(page::size(request.page_size)) {
            entries.push(entry.clone());
            places[at].1 += 1;
            bytes += entry.encoded_len();
            // That node's next page may hold something newer than the others' rest.
            let spent =
                places[at].1 == pages[at].entries.len() && !pages[at].next_page_token.is_empty();
            if spent || bytes >= RESPONSE_BYTES {
                break;
            }
        }
        let mut pages = pages.into_iter();
        cursor.retain(|_, place| match pages.next() {
            Some(page) if place.1 >= page.entries.len() => {
                *place = (page.next_page_token, 0);
                !place.0.is_empty()
            }
            _ => true,
        });
        let token = postcard::to_stdvec(&cursor).ok().filter(|_| !cursor.is_empty());
        Ok(pb::ListHistoryResponse {
            entries,
            next_page_token: BASE64.encode(token.unwrap_or_default()),
        })
    }
}

#[tonic::async_trait]
impl HistoryService for Gateway {
    async fn list_history(
        &self,
        request: Request<pb::ListHistoryRequest>,
    ) -> Result<Response<pb::ListHistoryResponse>, Status> {
        let _turn = self.replies().turn_to_list(request.extensions()).await?;
        let others = self.shards.others();
        if others.is_empty() || !self.shards.has_pool() {
            return self.common.historian.list_history(request).await;
        }
        Caller::of(&request).check(&request.get_ref().queue)?;
        self.merged_history(request.into_inner(), others).await.map(Response::new)
    }

    async fn list_minutes(
        &self,
        request: Request<pb::ListMinutesRequest>,
    ) -> Result<Response<pb::ListMinutesResponse>, Status> {
        let _turn = self.replies().turn_to_list(request.extensions()).await?;
        self.common.historian.list_minutes(request).await
    }
}
