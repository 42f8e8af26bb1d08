//! Lists the descendants of a process by scanning `/proc`.

use procfs::{FromRead, process::Stat};
use rustix::process::{Pid, Signal, kill_process};
use std::collections::{HashMap, HashSet};
use std::fs;
use std::os::unix::fs::DirEntryExt;

#[derive(Clone, Copy)]
pub struct ProcessStat {
    pub pid: u32,
    /// The root of the process's tree: the child of `ancestor_pid` that this process is, or descends from.
    pub root_pid: u32,
    /// The number of this process's ancestors below `ancestor_pid`.
    pub depth: usize,
    pub is_runnable: bool,
    /// The CPU time of the process and of the children that it has reaped, in clock ticks.
    pub cpu_ticks: u64,
}

impl ProcessStat {
    pub fn send_signal(&self, signal: Signal) {
        if let Some(pid) = Pid::from_raw(self.pid as i32) {
            let _ = kill_process(pid, signal);
        }
    }
}

#[derive(Default)]
pub struct ProcessScanner {
    /// The pid and `/proc` inode of each process that is not a descendant. Such a process can never become one, so its
    /// `stat` file is read only once. The inode distinguishes a reused pid.
    unrelated_processes: HashSet<(u32, u64)>,
}

impl ProcessScanner {
    /// Returns the descendants of `ancestor_pid`. `procfs::process::all_processes` is not used for the listing, because
    /// it opens the directory of every process on the host.
    pub fn list_descendants(&mut self, ancestor_pid: u32) -> Vec<ProcessStat> {
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        let processes = entries.filter_map(|entry| Some((entry.file_name().to_str()?.parse().ok()?, entry.ino())));
        let (known_unrelated, unclassified): (HashSet<_>, HashSet<_>) =
            processes.partition(|process| self.unrelated_processes.contains(process));
        let stats: HashMap<u32, _> =
            unclassified.iter().filter_map(|(pid, _)| Some((*pid, read_stat(*pid)?))).collect();
        let unrelated_pids: HashSet<u32> = known_unrelated.iter().map(|(pid, _)| *pid).chain([0]).collect();
        self.unrelated_processes = known_unrelated;

        let mut descendants = Vec::new();
        for (pid, inode) in unclassified {
            let Some(stat) = stats.get(&pid) else { continue };
            let ancestry = std::iter::successors(Some(pid), |pid| stats.get(pid).map(|stat| stat.ppid as u32));
            let ancestry = Vec::from_iter(ancestry.take(stats.len() + 1));
            if let Some(depth) = ancestry.iter().skip(1).position(|ancestor| *ancestor == ancestor_pid) {
                let cpu_ticks = (stat.utime + stat.stime).saturating_add_signed(stat.cutime + stat.cstime);
                descendants.push(ProcessStat {
                    pid,
                    root_pid: ancestry[depth],
                    depth,
                    is_runnable: stat.state == 'R',
                    cpu_ticks,
                });
            } else if ancestry.last().is_some_and(|ancestor| unrelated_pids.contains(ancestor)) {
                // If the chain ends at an unknown pid, an ancestor exited during the scan, and the next scan retries.
                self.unrelated_processes.insert((pid, inode));
            }
        }
        descendants
    }
}

fn read_stat(pid: u32) -> Option<Stat> {
    Stat::from_read(fs::File::open(format!("/proc/{pid}/stat")).ok()?).ok()
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::ffi::OsStr;
    use std::os::unix::ffi::OsStrExt;

    #[test]
    fn descendant_is_found_despite_parentheses_and_invalid_utf8_in_its_name() {
        let directory = tempfile::tempdir().unwrap();
        let program = directory.path().join(OsStr::from_bytes(b"a) R 1 (\xff"));
        std::os::unix::fs::symlink("/bin/cat", &program).unwrap();
        let mut child = std::process::Command::new(program).stdin(std::process::Stdio::piped()).spawn().unwrap();
        let descendants = ProcessScanner::default().list_descendants(std::process::id());
        child.wait().unwrap();
        let process = descendants.iter().find(|process| process.pid == child.id()).unwrap();
        assert_eq!((process.root_pid, process.depth), (child.id(), 0));
    }
}
