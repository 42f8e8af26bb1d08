//! The Mesos executor API, through which executors receive tasks and send status updates.

mod routes;
mod session;
mod socket_owner;

pub use routes::build_router;
pub use session::ExecutorSession;
pub use socket_owner::SocketOwnerCache;
