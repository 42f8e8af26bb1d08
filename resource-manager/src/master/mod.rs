//! The master. Each request applies an event to the state machine in `state`. The `runtime` commits the resulting
//! writes to the `registry`, and then executes the effects. `http` has the API's routes, and `ui` the status page.

mod endpoint;
mod http;
mod registry;
mod runtime;
#[doc(hidden)] // Public only for the simulator.
pub mod state;
mod ui;

use crate::config::{self, MasterConfig, Tenants};
use crate::web;
use anyhow::{Context, bail};
use endpoint::MasterEndpoint;
use firesteel_protocol::{Client, StateDirectory, Token};
use registry::Registry;
use runtime::SharedState;
use state::Secrets;
use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::{net::IpAddr, sync::Arc};
use tokio::{net::TcpListener, task::JoinSet};

/// A running master. Dropping it closes its port.
pub struct Master {
    token: Token,
    shared: Arc<SharedState>,
    _tasks: JoinSet<()>,
    _lock: File,
}

impl Master {
    /// Starts serving, and writes the administrator's token to the state directory `home`.
    pub async fn start(home: &StateDirectory, config: &MasterConfig) -> anyhow::Result<Self> {
        let describe_unusable_directory =
            || format!("cannot store state in {}; set FIRESTEEL_HOME to another directory", home.path().display());
        DirBuilder::new().recursive(true).mode(0o700).create(home.path()).with_context(describe_unusable_directory)?;
        let lock = File::create(home.path().join("master.lock")).with_context(describe_unusable_directory)?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => bail!(
                "a master is already running from {}; stop it, or set FIRESTEEL_HOME to another directory",
                home.path().display()
            ),
            lock_result => lock_result.with_context(describe_unusable_directory)?,
        }
        let mut endpoint = MasterEndpoint::new(home, config)?;
        let mut registry = Registry::open(home.state_file())?;
        let token =
            load_or_create_token(home, &endpoint, &home.token_file()).with_context(describe_unusable_directory)?;
        let join_token = load_or_create_token(home, &endpoint, &get_join_token_path(home))
            .with_context(describe_unusable_directory)?;
        let listener = listen(endpoint.bind, config.port, &mut registry).await?;
        endpoint.address.set_port(listener.local_addr()?.port());

        let secrets = Secrets { administrator_token: token.clone(), join_token, seed: rand::random() };
        let shared = Arc::new(SharedState::restore(home, endpoint, registry, secrets, config.no_auth)?);
        for (name, settings) in config::load_config::<Tenants>(config.tenants.as_deref())? {
            shared
                .set_tenant(&name, settings, None)
                .map_err(|error| anyhow::anyhow!("in the tenants file: {}", error.1))?;
        }
        let router = http::build_router(shared.clone(), ui::build_router());
        let mut tasks = JoinSet::new();
        tasks.spawn(web::serve_routes(listener, shared.endpoint.tls.clone(), router, config.no_auth));
        shared.spawn_background_tasks(&mut tasks);
        Ok(Self { token, shared, _tasks: tasks, _lock: lock })
    }

    /// Writes the master's address to its state directory, where other commands read it. They assume that the cluster
    /// is ready once the file exists.
    pub fn publish_address(&self) -> io::Result<()> {
        let file = write_temporary_file(&self.shared.home, &self.shared.endpoint.local_address().to_string())?;
        file.persist(self.shared.home.address_file())?;
        Ok(())
    }

    /// Returns a client that calls this master as the administrator.
    pub fn client(&self) -> Client {
        Client::new(&self.shared.endpoint.local_address().to_string(), Some(self.token.clone()))
    }

    /// The URL at which other hosts reach this master.
    pub fn url(&self) -> String {
        self.shared.endpoint.url()
    }

    /// Whether agents on other hosts can join.
    pub fn spans_hosts(&self) -> bool {
        self.shared.endpoint.spans_hosts()
    }

    /// The administrator's token.
    pub fn token(&self) -> &Token {
        &self.token
    }
}

impl Drop for Master {
    fn drop(&mut self) {
        self.shared.begin_shutdown();
        let _ = fs::remove_file(self.shared.home.address_file());
    }
}

/// Listens on `address` and `port`. Port 0 means the previously used port if that is free, because agents and drivers
/// reconnect to it.
async fn listen(address: IpAddr, port: u16, registry: &mut Registry) -> anyhow::Result<TcpListener> {
    let previous_port = registry.get_metadata("port")?.and_then(|previous_port| u16::try_from(previous_port).ok());
    let listener = match web::bind_listener(address, previous_port.filter(|_| port == 0).unwrap_or(port)).await {
        Err(_) if port == 0 => web::bind_listener(address, 0).await,
        listener => listener,
    }?;
    let port = listener.local_addr()?.port();
    if previous_port != Some(port) {
        registry.set_metadata("port", port.into())?;
    }
    Ok(listener)
}

/// Reads the token in `file`, or creates one. The token persists across restarts, so that scripts, browsers and agents
/// keep working.
fn load_or_create_token(home: &StateDirectory, endpoint: &MasterEndpoint, file: &Path) -> io::Result<Token> {
    let stored_token = Token::from_file(file);
    let token = endpoint.issue_token(&stored_token.clone().unwrap_or_else(Token::random));
    if stored_token.as_ref() != Some(&token) {
        write_private_file(home, file, token.reveal())?;
    }
    Ok(token)
}

fn get_join_token_path(home: &StateDirectory) -> PathBuf {
    home.path().join("join-token")
}

/// Replaces a file in `home` atomically and durably, with one that only its owner can read.
fn write_private_file(home: &StateDirectory, path: &Path, line: &str) -> io::Result<()> {
    let file = write_temporary_file(home, line)?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    File::open(home.path())?.sync_all()
}

fn write_temporary_file(home: &StateDirectory, line: &str) -> io::Result<tempfile::NamedTempFile> {
    let mut file = tempfile::NamedTempFile::new_in(home.path())?;
    writeln!(file, "{line}")?;
    Ok(file)
}
