//! Connections between an app's processes, and the transfer of blocks over them.

mod block_transfer;
pub mod connection;
mod tls;

pub(crate) use block_transfer::{BlockClient, BlockUnavailable, FetchRequest, FetchedChunk, ReadCursor, serve_blocks};
