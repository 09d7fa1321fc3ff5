//! The `keylane` binary: the server and its command line client.
//!
//! These modules use only the public API of the `keylane` library and of its workspace crates.

mod cli;
mod connectors;
mod offline;
mod text;
mod text_file;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    cli::main()
}
