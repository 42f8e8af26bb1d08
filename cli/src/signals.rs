//! Futures that complete when this process receives a signal.

use futures_util::future::select_all;
use std::io::{self, IsTerminal};
use tokio::signal::unix::{SignalKind, signal};

/// Returns a future that resolves on any signal in `kinds`. After this call, those signals no longer terminate the
/// process.
pub fn listen_for_signals(kinds: &[SignalKind]) -> io::Result<impl Future<Output = ()> + use<>> {
    let mut signals = kinds.iter().map(|kind| signal(*kind)).collect::<io::Result<Vec<_>>>()?;
    Ok(async move { drop(select_all(signals.iter_mut().map(|signal| Box::pin(signal.recv()))).await) })
}

/// Returns a future that resolves on SIGINT, SIGTERM or, if stdout is a terminal, SIGHUP.
pub fn listen_for_shutdown() -> io::Result<impl Future<Output = ()>> {
    let kinds = [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()];
    // `nohup` redirects stdout and ignores SIGHUP. Installing a handler would override that.
    listen_for_signals(if io::stdout().is_terminal() { &kinds } else { &kinds[..2] })
}
