//! The `keylane` binary. All of it is in [`keylane::cli`].

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    keylane::cli::main()
}
