#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// By default freed memory stays resident for seconds, in which a flood of large bodies frees a great deal.
const PURGE_AFTER_MS: std::ffi::c_long = 10;

fn main() -> std::process::ExitCode {
    mimalloc::option_set(mimalloc::sys::mi_option_purge_delay, PURGE_AFTER_MS);
    ackgate::run()
}
