//! The positions that a queue has stored of its sources.

use std::ops::Bound;

use keylane_core::ledger::Refusal;

use super::{Admin, page};
use crate::proto as pb;

impl Admin {
    /// A page token is the name that the page begins with.
    pub(super) async fn sources(
        &self,
        request: pb::ListSourcesRequest,
    ) -> Result<pb::ListSourcesResponse, Refusal> {
        let pb::ListSourcesRequest { queue, prefix, page_size, page_token } = request;
        self.look(queue, move |queue, _, _| {
            let (shard, shards) = (queue.partition().index(), queue.partition().count());
            let from = Bound::Included(page_token.as_str().max(prefix.as_str()));
            let all = queue.sources().range::<str, _>((from, Bound::Unbounded));
            let mut matching = all.take_while(|(name, _)| name.starts_with(&prefix));
            let sources = matching.by_ref().take(page::size(page_size)).map(|(name, offset)| {
                pb::Source { name: name.to_string(), offset: *offset, shard, shards }
            });
            let sources = sources.collect();
            let next_page_token =
                matching.next().map(|(name, _)| name.to_string()).unwrap_or_default();
            Ok(pb::ListSourcesResponse { sources, next_page_token })
        })
        .await
    }
}
