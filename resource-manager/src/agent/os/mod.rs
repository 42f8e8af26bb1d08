//! The operating system facilities that the agent and its supervisor share.

pub mod descriptors;
pub mod process_tree;
