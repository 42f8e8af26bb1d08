//! Fences a driver that the master has replaced, or whose app the master has ended, while the driver's agent was
//! unreachable.

use crate::{Error, Result};
use firesteel_protocol::{APP_ID_VARIABLE, Client, ClientError, MASTER_VARIABLE, StateDirectory};
use std::io::{self, Write};
use std::{env, process, thread, time::Duration};
use tokio::time::{sleep, timeout};

/// Without a master, jobs continue on their current cores. After this timeout they fail, so that none waits forever.
pub(super) const MASTER_RECONNECT_TIMEOUT: Duration = Duration::from_secs(600);
pub(super) const RETRY_INTERVAL: Duration = Duration::from_millis(200);
const DRIVER_REPLACED_MESSAGE: &str = "the master has replaced this driver, or has ended its app";

/// Returns the id of this process's app, if an agent started the process.
fn get_app_id() -> Option<String> {
    env::var(APP_ID_VARIABLE).ok().filter(|_| env::var_os(MASTER_VARIABLE).is_some_and(|master| !master.is_empty()))
}

/// Returns whether the master has revoked this driver's token, which it does when it replaces the driver or ends the
/// app. Fails if the master is unavailable.
async fn is_replaced(master: &Client, app_id: &str) -> std::result::Result<bool, ClientError> {
    match master.post_call(&format!("/api/apps/{app_id}/heartbeat"), None, &()).await {
        Err(error) if error.is_transient() => Err(error),
        result => Ok(matches!(result, Err(ClientError::Unauthorized(_)))),
    }
}

/// Exits this process if it is a replaced driver, because its unreachable agent cannot kill it.
pub(super) async fn exit_if_replaced(master: &Client) -> std::result::Result<(), ClientError> {
    if let Some(app_id) = get_app_id()
        && is_replaced(master, &app_id).await?
    {
        let _ = writeln!(io::stderr(), "firesteel: {DRIVER_REPLACED_MESSAGE}");
        process::exit(1);
    }
    Ok(())
}

/// Waits for the master to confirm that this driver is its app's current one. Call it just before a commit.
pub fn confirm_current_driver() -> Result<()> {
    let Some(app_id) = get_app_id() else { return Ok(()) };
    let master = StateDirectory::from_env().create_client().map_err(|error| Error::Cluster(error.to_string()))?;
    let poll_master = async {
        loop {
            match is_replaced(&master, &app_id).await {
                Ok(is_replaced) => return is_replaced,
                Err(_) => sleep(RETRY_INTERVAL).await,
            }
        }
    };
    let run_request = || -> io::Result<_> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        Ok(runtime.block_on(async { timeout(MASTER_RECONNECT_TIMEOUT, poll_master).await }))
    };
    // A separate thread is required, because the caller may be inside another async runtime.
    let cause = match thread::scope(|scope| scope.spawn(run_request).join()).expect("the request does not panic")? {
        Ok(false) => return Ok(()),
        Ok(true) => DRIVER_REPLACED_MESSAGE.into(),
        Err(_) => format!("the master at {} has been unreachable for 10 minutes", master.url()),
    };
    Err(Error::Cluster(format!("the save was not committed: {cause}")))
}
