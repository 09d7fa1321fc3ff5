//! The `keylane` binary: the server and its command line client.
//!
//! These modules use only the public API of the `keylane` library and of its workspace crates.

mod cli;
mod connectors;
mod offline;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    // When a queue grows, one shard's thread frees what another's needs. So a thread must give up the pages that it
    // has partly freed, and buffers must not outlast their use by seconds.
    mimalloc::option_set(mimalloc::sys::mi_option_page_max_reclaim, 32);
    mimalloc::option_set(mimalloc::sys::mi_option_purge_delay, 100);
    cli::main()
}
