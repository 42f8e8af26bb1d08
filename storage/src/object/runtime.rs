//! The async runtime on which the clients of object stores perform network I/O.

use std::sync::LazyLock;
use tokio::runtime::{Builder, Runtime};

const MAX_THREADS: usize = 8;

pub(super) static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    let thread_count = std::thread::available_parallelism().map_or(1, |cores| cores.get().min(MAX_THREADS));
    let runtime =
        Builder::new_multi_thread().worker_threads(thread_count).thread_name("object-store").enable_all().build();
    runtime.expect("the threads of the object store runtime should start")
});

/// Blocks on `future`. Unlike Tokio's `block_on`, this may be called from within the app's own runtime.
pub(super) fn block_on<T>(future: impl Future<Output = T>) -> T {
    let _runtime_guard = RUNTIME.enter();
    futures_executor::block_on(tokio::task::unconstrained(future))
}
