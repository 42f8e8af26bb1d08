//! Finds the process at the other end of a loopback connection. This authenticates executors whose Mesos client library
//! sends no token.

use crate::agent::os::process_tree::ProcessScanner;
use parking_lot::Mutex;
use procfs::process::{FDInfo, FDTarget, Process};
use std::collections::BTreeMap;
use std::net::SocketAddr;

/// A process's file descriptor for a socket.
struct SocketOwner {
    pid: i32,
    descriptor: i32,
    socket_inode: u64,
    root_pid: u32,
}

impl SocketOwner {
    fn is_socket_open(&self) -> bool {
        let descriptor = Process::new(self.pid).and_then(|process| process.fd_from_fd(self.descriptor));
        descriptor.is_ok_and(|descriptor| refers_to_socket(&descriptor, self.socket_inode))
    }
}

fn refers_to_socket(descriptor: &FDInfo, socket_inode: u64) -> bool {
    matches!(descriptor.target, FDTarget::Socket(inode) if inode == socket_inode)
}

#[derive(Default)]
pub struct SocketOwnerCache(Mutex<BTreeMap<SocketAddr, SocketOwner>>);

impl SocketOwnerCache {
    /// Returns the child of `supervisor_pid` whose process tree has the socket from `peer_address` to `agent_address`.
    pub fn find_root_pid(
        &self,
        supervisor_pid: u32,
        peer_address: SocketAddr,
        agent_address: SocketAddr,
    ) -> Option<u32> {
        let mut cache = self.0.lock();
        // A cache entry is valid while its socket is open, because no other socket can have the same two endpoints.
        cache.retain(|_, owner| owner.is_socket_open());
        if let Some(owner) = cache.get(&peer_address) {
            return Some(owner.root_pid);
        }
        let socket_inode = find_socket_inode(peer_address, agent_address)?;
        let owner = ProcessScanner::default().list_descendants(supervisor_pid).into_iter().find_map(|process| {
            let pid = process.pid as i32;
            let mut descriptors = Process::new(pid).ok()?.fd().ok()?.flatten();
            let descriptor = descriptors.find(|descriptor| refers_to_socket(descriptor, socket_inode))?.fd;
            Some(SocketOwner { pid, descriptor, socket_inode, root_pid: process.root_pid })
        })?;
        Some(cache.entry(peer_address).or_insert(owner).root_pid)
    }
}

fn find_socket_inode(local: SocketAddr, remote: SocketAddr) -> Option<u64> {
    let sockets = procfs::net::tcp().ok()?.into_iter();
    // A closed socket stays listed for a while, with inode 0.
    let mut open_sockets = sockets.filter(|socket| socket.inode != 0);
    open_sockets
        .find(|socket| socket.local_address == local && socket.remote_address == remote)
        .map(|socket| socket.inode)
}
