//! The HTTP protocol between Firesteel's processes: ids, resources, the APIs' messages, and the client.

pub mod activity;
pub mod api;
mod client;
mod clock;
pub mod config;
pub mod enforcement;
mod ids;
mod inherited_variables;
pub mod leases;
mod memory;
pub mod mesos;
mod network;
mod program;
pub mod recordio;
mod resources;
mod scheduler_client;
mod state_directory;
mod text;
pub mod tls;
mod token;
mod umask;

pub use client::{Client, ClientError, EventStream, MASTER_PORT, MAX_UPLOAD_BYTES, RETRY_BACKOFF};
pub use ids::{AgentId, AppId, ExecutorId, FrameworkId, OfferId, TaskId};
pub use inherited_variables::{list_inherited_variables, list_non_utf8_variables};
pub use memory::{MEMORY_LIMIT_VARIABLE, get_machine_memory};
pub use network::{Network, NetworkSettings, PortRange, get_host_name};
pub use program::{ProgramHash, ProgramHasher};
pub use resources::{Cpus, Resources, Size};
pub use scheduler_client::SchedulerClient;
pub use state_directory::{
    APP_ID_VARIABLE, APP_NAME_VARIABLE, FILES_VARIABLE, MASTER_VARIABLE, StateDirectory, TOKEN_VARIABLE,
    WORKING_DIRECTORY_VARIABLE,
};
pub use text::{Count, Seconds, sanitize_text};
pub use token::Token;
pub use umask::Umask;
