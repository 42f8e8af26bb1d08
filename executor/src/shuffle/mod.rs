//! The shuffle: a map task writes one block, and each reduce task reads its part of every such block.

mod reader;
mod writer;

pub use reader::BlockFetchIterator;
pub(crate) use reader::ReadMetrics;
pub(crate) use writer::MapTask;
pub use writer::ShuffleWriter;
