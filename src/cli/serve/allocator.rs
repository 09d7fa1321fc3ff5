//! Makes the allocator give free memory back to the system.

use std::{pin::pin, time::Duration};

use futures_util::{Stream, StreamExt};
use mimalloc::{
    option_get, option_set,
    sys::{mi_option_arena_purge_mult, mi_option_page_max_reclaim, mi_option_purge_delay},
};

/// Call this before any shard starts.
pub(super) fn configure() {
    // When a queue grows, one shard's thread frees what another's needs. So a thread must give up the pages that it
    // has partly freed.
    option_set(mi_option_page_max_reclaim, 32);
    option_set(mi_option_purge_delay, 100);
}

/// mimalloc returns free memory to the system only while it is allocating. Without this task, a
/// server that goes idle after a large backlog would keep all of that memory.
pub(super) async fn return_free_memory() {
    loop {
        tokio::time::sleep(Duration::from_secs(1)).await;
        mimalloc::collect(false);
    }
}

/// Returns freed buffers at once while a queue grows. Otherwise each new shard's threads keep several megabytes of
/// them. It is off at other times, because it adds a third to the processor time of an event.
pub(super) async fn be_frugal_while(growing: impl Stream<Item = bool>) {
    let (usual, mut growing) = (option_get(mi_option_arena_purge_mult), pin!(growing));
    while let Some(is_growing) = growing.next().await {
        option_set(mi_option_arena_purge_mult, if is_growing { 0 } else { usual });
    }
}
