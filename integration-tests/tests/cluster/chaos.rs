//! Kills, suspends and restarts processes at random while one app runs repeatedly.
//!
//! `CHAOS_FAULTS` sets the number of faults, and `CHAOS_SEED` seeds their selection.

use crate::harness::*;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

const AGENT_COUNT: usize = 3;

struct FaultInjector {
    cluster: Cluster,
    random: fastrand::Rng,
    /// The pidfd and resume time of each suspended process. A pidfd cannot signal a later process that reuses the pid.
    suspended: Vec<(OwnedFd, Instant)>,
}

impl FaultInjector {
    /// Injects one random fault. Returns `false` if the selected kind of fault had no target process.
    fn inject_fault(&mut self) -> bool {
        let executor_pids = Vec::from_iter(
            self.cluster.list_json("executors").iter().map(|executor| executor["pid"].as_u64().unwrap() as u32),
        );
        let (executor_pid, agent_index) = (self.random.choice(executor_pids), self.random.usize(1..=AGENT_COUNT));
        match self.random.u8(..12) {
            0..4 => self.signal_process(executor_pid, Signal::KILL),
            4 | 5 => self.signal_process(executor_pid, Signal::STOP),
            6 => self.signal_process(Some(self.cluster.daemons[agent_index].id()), Signal::STOP),
            7 | 8 => {
                self.cluster.kill_daemon(agent_index);
                self.cluster.daemons.remove(agent_index).wait().unwrap();
                self.cluster.start_agent();
                true
            }
            9 | 10 => {
                self.cluster.restart_master();
                true
            }
            _ => {
                let is_driver = |pid: &u32| !read_environment(*pid).contains("MESOS_EXECUTOR_ID=");
                self.signal_process(self.list_app_pids().into_iter().find(is_driver), Signal::KILL)
            }
        }
    }

    fn signal_process(&mut self, pid: Option<u32>, signal: Signal) -> bool {
        let Some(Ok(process)) = pid.map(|pid| pidfd_open(Pid::from_raw(pid as i32).unwrap(), PidfdFlags::empty()))
        else {
            return false;
        };
        let is_delivered = pidfd_send_signal(&process, signal).is_ok();
        if signal == Signal::STOP {
            // Some processes resume before their heartbeat timeout expires, and some after.
            self.suspended.push((process, Instant::now() + Duration::from_millis(self.random.u64(200..12_000))));
        }
        is_delivered
    }

    fn resume_due_processes(&mut self) {
        for (process, _) in self.suspended.extract_if(.., |(_, resume_time)| *resume_time <= Instant::now()) {
            let _ = pidfd_send_signal(&process, Signal::CONT);
        }
    }

    /// Returns the pids of the processes that this cluster's agents have started.
    fn list_app_pids(&self) -> Vec<u32> {
        let sandbox_prefix = format!("MESOS_SANDBOX={}/", self.cluster.get_state_directory().display());
        let pids = fs::read_dir("/proc").unwrap().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
        pids.filter(|pid| read_environment(*pid).contains(&sandbox_prefix)).collect()
    }
}

fn read_environment(pid: u32) -> String {
    String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/environ")).unwrap_or_default()).into()
}

/// Returns the name and content of each file in `directory`.
fn read_directory(cluster: &Cluster, directory: &str) -> std::collections::BTreeMap<std::ffi::OsString, Vec<u8>> {
    let entries = fs::read_dir(cluster.get_path(directory)).unwrap().map(Result::unwrap);
    entries.map(|entry| (entry.file_name(), fs::read(entry.path()).unwrap_or_default())).collect()
}

#[test]
fn random_faults_preserve_results_and_leak_nothing() {
    let get_setting = |name, default| env::var(name).map_or(default, |value| value.parse().unwrap());
    let (mut remaining_faults, random) =
        (get_setting("CHAOS_FAULTS", 10), fastrand::Rng::with_seed(get_setting("CHAOS_SEED", 1)));
    let mut injector =
        FaultInjector { cluster: Cluster::with_separate_daemons(AGENT_COUNT), random, suspended: Vec::new() };
    let expected_output =
        run_to_completion(&mut injector.cluster.build_command(TEST_APP, &["all-operations"])).expect_success();
    let expected_files = read_directory(&injector.cluster, "out");

    while remaining_faults > 0 {
        fs::remove_dir_all(injector.cluster.get_path("out")).unwrap();
        let (id, mut last_fault) =
            (injector.cluster.submit_detached(&["--retries", "100", TEST_APP, "all-operations"]), Instant::now());
        // The fault count of one run is low enough that no task can exhaust its attempts.
        let mut remaining_run_faults = remaining_faults.min(6);
        while injector.cluster.get_app(&id)["ended_at"].is_null() {
            assert!(
                last_fault.elapsed() < TIMEOUT,
                "the app did not end within {TIMEOUT:?} of the last fault: {}",
                injector.cluster.get_app(&id)
            );
            thread::sleep(Duration::from_millis(injector.random.u64(50..900)));
            injector.resume_due_processes();
            if remaining_run_faults > 0 && injector.inject_fault() {
                (remaining_faults, remaining_run_faults, last_fault) =
                    (remaining_faults - 1, remaining_run_faults - 1, Instant::now());
            }
        }
        let logs = injector.cluster.run_cli(&["logs", &id]);
        assert_eq!(injector.cluster.get_app(&id)["state"], "succeeded", "{}", logs.stderr);
        assert!(!logs.stderr.contains("stage "), "a job failed: {}", logs.stderr);
        // A driver may have been killed just after it printed the result, so the result can appear more than once.
        assert!(
            !logs.stdout.is_empty() && logs.stdout.split_inclusive('\n').all(|line| line == expected_output),
            "{}",
            logs.stdout
        );
        assert!(
            read_directory(&injector.cluster, "out") == expected_files,
            "the output directory of {id} differs from the fault-free one"
        );
        eprintln!(
            "{id} printed the expected result after {} attempts; {remaining_faults} faults remain",
            injector.cluster.get_app(&id)["attempts"]
        );
    }

    injector.suspended.iter_mut().for_each(|(_, resume_time)| *resume_time = Instant::now());
    injector.resume_due_processes();
    wait_until("every agent has reregistered", || {
        (injector.cluster.list_json("agents").len() == AGENT_COUNT).then_some(())
    });
    injector.cluster.wait_for_idle_agents();
    wait_until("no app process remains", || injector.list_app_pids().is_empty().then_some(()));
    assert_eq!(Vec::from_iter(read_directory(&injector.cluster, "").into_keys()), ["out"]);
    let find_arguments = ["sandboxes", "-name", "tmp", "-o", "-type", "f"];
    let find_temporary_files = || {
        run_to_completion(
            injector.cluster.build_command("find", &find_arguments).current_dir(injector.cluster.get_state_directory()),
        )
        .stdout
    };
    wait_until("no temporary file remains", || find_temporary_files().is_empty().then_some(()));
    assert_eq!(fs::read_dir(injector.cluster.get_state_directory().join("sandboxes")).unwrap().count(), AGENT_COUNT);
}
