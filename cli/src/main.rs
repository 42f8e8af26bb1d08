//! The `firesteel` command.

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    firesteel::release_memory_with(|| mimalloc::collect(true));
    firesteel_cli::main()
}
