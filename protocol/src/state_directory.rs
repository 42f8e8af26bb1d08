//! The state directory, through which commands find the cluster on this machine.

use crate::{Client, ClientError, Token};
use std::path::{Path, PathBuf};
use std::{env, fs};

/// The variable that names the master, as `host:port` or a URL.
pub const MASTER_VARIABLE: &str = "FIRESTEEL_MASTER";
/// The variable that holds the caller's token.
pub const TOKEN_VARIABLE: &str = "FIRESTEEL_TOKEN";
/// The variable that gives a submitted program its app's id.
pub const APP_ID_VARIABLE: &str = "FIRESTEEL_APP_ID";
/// The variable that gives a submitted program its app's name.
pub const APP_NAME_VARIABLE: &str = "FIRESTEEL_APP_NAME";
/// The variable with the directory that contains an app's distributed files.
pub const FILES_VARIABLE: &str = "FIRESTEEL_FILES";
/// The variable with a process's requested working directory, which may not exist on its host.
pub const WORKING_DIRECTORY_VARIABLE: &str = "FIRESTEEL_FOLDER";

/// The directory with the master's state, the sandboxes and the administrator's token.
#[derive(Clone, Debug)]
pub struct StateDirectory(PathBuf);

pub(crate) fn read_variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

impl StateDirectory {
    /// Uses `directory` as the state directory.
    pub fn new(directory: impl AsRef<Path>) -> Self {
        // The path must be absolute, because processes in other working directories use it to find their programs and
        // sandboxes.
        Self(std::path::absolute(&directory).unwrap_or_else(|_| directory.as_ref().into()))
    }

    /// Uses `FIRESTEEL_HOME`, or `~/.firesteel` if that is unset.
    pub fn from_env() -> Self {
        let configured = env::var_os("FIRESTEEL_HOME").filter(|directory| !directory.is_empty());
        Self::new(configured.map_or_else(|| env::home_dir().unwrap_or_default().join(".firesteel"), PathBuf::from))
    }

    /// The directory's path.
    pub fn path(&self) -> &Path {
        &self.0
    }

    /// The file to which a running master writes its address.
    pub fn address_file(&self) -> PathBuf {
        self.0.join("address")
    }

    /// The database in which a master stores its tenants and apps.
    pub fn state_file(&self) -> PathBuf {
        self.0.join("state.redb")
    }

    /// The file with the administrator's token.
    pub fn token_file(&self) -> PathBuf {
        self.0.join("token")
    }

    /// Returns the token in `FIRESTEEL_TOKEN`, or the administrator's token if that is unset.
    pub fn get_token(&self) -> Option<Token> {
        read_variable(TOKEN_VARIABLE).map(Token::from).or_else(|| self.read_stored_token())
    }

    /// Reads the administrator's token, if a master has written one to this directory.
    pub fn read_stored_token(&self) -> Option<Token> {
        Token::from_file(&self.token_file())
    }

    /// Creates a client for the master in `FIRESTEEL_MASTER`, or for the master that uses this directory if that is
    /// unset.
    pub fn create_client(&self) -> Result<Client, ClientError> {
        let address = read_variable(MASTER_VARIABLE).or_else(|| fs::read_to_string(self.address_file()).ok());
        Ok(Client::new(&address.ok_or_else(|| ClientError::NoCluster(self.0.clone()))?, self.get_token()))
    }
}
