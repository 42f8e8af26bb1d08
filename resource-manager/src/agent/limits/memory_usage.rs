//! Measuring the memory of a set of processes without a cgroup: anonymous and shared memory, but not mapped disk files.

use crate::agent::isolation::SHM_DIRECTORY;
use procfs::process::{FDPermissions, FDTarget, MMPermissions, MMapPath, MemoryMap, Process};
use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;

/// Shared memory that is held as files, and so need not be mapped by any process.
#[derive(Default)]
pub struct SharedFiles {
    /// The used bytes of each private `/dev/shm`, by device.
    filesystems: BTreeMap<u64, u64>,
    /// The allocated bytes of each other memfd or `/dev/shm` file that is open for writing, by device and inode.
    files: BTreeMap<(u64, u64), u64>,
}

impl SharedFiles {
    /// Finds the shared memory files of the processes `pids`. This reads all of their file descriptors.
    pub fn find(pids: &[u32]) -> Self {
        let mut shared_files = Self::default();
        let host_device = fs::metadata(SHM_DIRECTORY).ok().map(|directory| directory.dev());
        for pid in pids {
            let shm_directory = format!("/proc/{pid}/root{SHM_DIRECTORY}");
            if let Ok(directory) = fs::metadata(&shm_directory)
                && Some(directory.dev()) != host_device
                && let Ok(usage) = rustix::fs::statvfs(&shm_directory)
            {
                shared_files.filesystems.insert(directory.dev(), (usage.f_blocks - usage.f_bfree) * usage.f_frsize);
            }
            let descriptors = Process::new(*pid as i32).and_then(|process| process.fd());
            for descriptor in descriptors.into_iter().flatten().flatten() {
                let is_shared_memory = match &descriptor.target {
                    FDTarget::Path(path) => path.starts_with(SHM_DIRECTORY),
                    target => matches!(target, FDTarget::MemFD(_)),
                };
                if is_shared_memory
                    && descriptor.mode().contains(FDPermissions::WRITE)
                    && let Ok(file) = fs::metadata(format!("/proc/{pid}/fd/{}", descriptor.fd))
                    && !shared_files.filesystems.contains_key(&file.dev())
                {
                    shared_files.files.insert((file.dev(), file.ino()), file.blocks() * 512);
                }
            }
        }
        shared_files
    }

    pub fn count_bytes(&self) -> u64 {
        self.filesystems.values().chain(self.files.values()).sum()
    }

    fn contains(&self, mapping: &MemoryMap) -> bool {
        let device = rustix::fs::makedev(mapping.dev.0 as u32, mapping.dev.1 as u32);
        self.filesystems.contains_key(&device) || self.files.contains_key(&(device, mapping.inode))
    }
}

/// Returns an upper bound on the memory that `pid` has mapped: a shared page counts fully for each process.
pub fn estimate_mapped_bytes(pid: u32) -> u64 {
    let Ok(process) = Process::new(pid as i32) else { return 0 };
    match process.status() {
        Ok(status) => (status.rssanon.unwrap_or(0) + status.rssshmem.unwrap_or(0)) << 10,
        // A process name that is not UTF-8 makes `status` unparsable.
        Err(_) => process.statm().map_or(0, |statm| statm.resident * procfs::page_size()),
    }
}

/// Returns the total memory usage of `pids`, with each page counted once. This walks their page tables, so it is slow.
pub fn measure_bytes(pids: &[u32]) -> u64 {
    let shared_files = SharedFiles::find(pids);
    let measure = |pid: &u32| measure_mapped_bytes(*pid, &shared_files).unwrap_or_else(|| estimate_mapped_bytes(*pid));
    shared_files.count_bytes() + pids.iter().map(measure).sum::<u64>()
}

/// Returns the proportional set size of `pid`'s anonymous memory, and of its shared memory outside `shared_files`.
fn measure_mapped_bytes(pid: u32, shared_files: &SharedFiles) -> Option<u64> {
    let process = Process::new(pid as i32).ok()?;
    let rollup = process.smaps_rollup().ok()?.memory_map_rollup;
    let totals = &rollup.iter().next()?.extension.map;
    let anonymous_bytes = *totals.get("Pss_Anon")?;
    if totals.get("Pss_Shmem") == Some(&0) {
        return Some(anonymous_bytes);
    }
    let mappings = process.smaps().ok()?;
    let shared_mappings =
        mappings.iter().filter(|mapping| is_shared_memory(mapping) && !shared_files.contains(mapping));
    Some(anonymous_bytes + shared_mappings.filter_map(|mapping| mapping.extension.map.get("Pss")).sum::<u64>())
}

/// Returns whether `mapping` is shared memory that the process allocated. `Pss_Shmem` also includes programs and input
/// files that are merely stored on a tmpfs.
fn is_shared_memory(mapping: &MemoryMap) -> bool {
    let is_allocated = match &mapping.pathname {
        MMapPath::Path(path) if path.starts_with(SHM_DIRECTORY) => mapping.perms.contains(MMPermissions::WRITE),
        // The kernel names an anonymous shared mapping after /dev/zero.
        MMapPath::Path(path) => {
            [&b"/dev/zero"[..], b"/memfd:"].iter().any(|prefix| path.as_os_str().as_encoded_bytes().starts_with(prefix))
        }
        MMapPath::Other(name) => name.starts_with("anon_shmem:"),
        name => matches!(name, MMapPath::Vsys(_)),
    };
    is_allocated && mapping.perms.contains(MMPermissions::SHARED)
}
