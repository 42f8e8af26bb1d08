use super::executor_leases::CORE_IDLE_TIMEOUT;
use super::*;
use firesteel_protocol::mesos::scheduler::Failure;
use serde_json::json;

const FIRST_EXECUTOR: ExecutorId = ExecutorId(1);

fn create_lease_manager() -> LeaseManager {
    LeaseManager::new(CommandInfo::without_shell("app".into(), Vec::new(), []))
}

fn create_offer(resources: Resources) -> Event {
    let id = json!({"value": "x"});
    let url = json!({"scheme": "http", "address": {"ip": "", "hostname": "", "port": 1}});
    let offer = json!({"id": id, "framework_id": id, "agent_id": id, "hostname": "h", "url": url, "resources": resources.to_mesos()});
    serde_json::from_value(json!({"type": "OFFERS", "offers": {"offers": [offer]}})).unwrap()
}

fn create_demand(task_count: usize) -> Demand {
    Demand { by_executor: [(FIRST_EXECUTOR, task_count)].into(), ..Demand::default() }
}

/// Removes the pending effects, and returns a short description of each.
fn take_effects(lease_manager: &mut LeaseManager) -> Vec<String> {
    let describe = |effect: &LeaseEffect| match effect {
        LeaseEffect::Call(Call::Accept { accept }) => {
            let tasks = &accept.operations[0].launch.as_ref().unwrap().task_infos;
            format!("lease {}", Vec::from_iter(tasks.iter().map(|task| task.name.as_str())).join("+"))
        }
        LeaseEffect::Call(Call::Request { request }) => {
            format!(
                "request {}",
                request
                    .requests
                    .iter()
                    .map(|agent_request| Resources::from_mesos(&agent_request.resources).unwrap())
                    .sum::<Resources>()
            )
        }
        LeaseEffect::Call(call) => json!(call)["type"].as_str().unwrap().into(),
        LeaseEffect::ExecutorLost { id, .. } => format!("lost {id}"),
        LeaseEffect::ExecutorDecommissioning(id) => format!("decommission {id}"),
        LeaseEffect::ExecutorStartFailed(reason) => reason.clone(),
    };
    std::mem::take(&mut lease_manager.effects).iter().map(describe).collect()
}

/// Returns a lease manager with a connected executor that holds two cores.
fn create_with_two_cores(now: Instant) -> LeaseManager {
    let mut lease_manager = create_lease_manager();
    lease_manager.handle_event(
        now,
        create_offer(Resources::new(8, 8192)),
        &Demand { any_executor: 2, ..Demand::default() },
    );
    assert_eq!(lease_manager.register_executor(FIRST_EXECUTOR).as_deref(), Some("h"));
    lease_manager.update_leases(now, &create_demand(2), |_| true);
    assert_eq!(take_effects(&mut lease_manager), ["lease core+core", "request 0 cpus, 0 B"]);
    lease_manager
}

#[test]
fn cores_are_released_only_after_idle_timeout() {
    let start = Instant::now();
    let mut lease_manager = create_with_two_cores(start);
    assert_eq!(lease_manager.update_leases(start, &create_demand(0), |_| true), Some(start + CORE_IDLE_TIMEOUT));
    lease_manager.update_leases(start + CORE_IDLE_TIMEOUT / 2, &create_demand(1), |_| true);
    assert!(take_effects(&mut lease_manager).is_empty());

    lease_manager.update_leases(start + CORE_IDLE_TIMEOUT, &create_demand(0), |_| true);
    assert_eq!(take_effects(&mut lease_manager), ["KILL"], "the other core was used in between");
}

#[test]
fn idle_executor_is_shut_down_only_without_blocks() {
    let start = Instant::now();
    let mut lease_manager = create_with_two_cores(start);
    for seconds in [0, 1, 20, 40] {
        lease_manager.update_leases(start + Duration::from_secs(seconds), &create_demand(0), |_| true);
    }
    assert_eq!(take_effects(&mut lease_manager), ["KILL", "KILL"]);
    lease_manager.update_leases(start + Duration::from_secs(60), &create_demand(0), |_| false);
    assert_eq!(take_effects(&mut lease_manager), ["SHUTDOWN", "lost 1"]);
}

#[test]
fn heartbeat_timeout_removes_executor_and_shutdown_is_resent_after_outage() {
    let start = Instant::now();
    let (mut lease_manager, after_pause) = (create_with_two_cores(start), start + Duration::from_secs(3600));
    lease_manager.update_leases(after_pause, &create_demand(2), |_| true);
    assert!(take_effects(&mut lease_manager).is_empty(), "a driver pause must not time out the executor");

    lease_manager.handle_master_disconnect();
    (1..=7).for_each(|seconds| {
        _ = lease_manager.update_leases(after_pause + Duration::from_secs(seconds), &create_demand(2), |_| true)
    });
    assert_eq!(take_effects(&mut lease_manager), ["SHUTDOWN", "lost 1"]);
    lease_manager.handle_master_reconnect();
    assert_eq!(take_effects(&mut lease_manager), ["RECONCILE", "RECONCILE", "SHUTDOWN"]);
}

#[test]
fn cores_are_requested_again_if_executor_does_not_connect() {
    let (mut lease_manager, start, demand) =
        (create_lease_manager(), Instant::now(), Demand { any_executor: 1, ..Demand::default() });
    lease_manager.handle_event(start, create_offer(Resources::new(1, 128)), &demand);
    (0..8)
        .for_each(|seconds| _ = lease_manager.update_leases(start + Duration::from_secs(seconds), &demand, |_| false));
    assert_eq!(take_effects(&mut lease_manager), ["lease core", "request 0 cpus, 0 B", "request 1 cpu, 96 MiB"]);
}

#[test]
fn memory_leases_follow_executor_demand() {
    let now = Instant::now();
    let mut lease_manager = create_with_two_cores(now);
    lease_manager.handle_executor_message(FIRST_EXECUTOR, &FromExecutor::MemoryDemand(500 << 20));
    lease_manager.update_leases(now, &create_demand(2), |_| true);
    lease_manager.handle_event(now, create_offer(Resources::new(0, 512)), &create_demand(2));
    lease_manager.handle_executor_message(FIRST_EXECUTOR, &FromExecutor::MemoryDemand(20 << 20));
    lease_manager.update_leases(now, &create_demand(2), |_| true);
    assert_eq!(
        take_effects(&mut lease_manager),
        ["request 0 cpus, 512 MiB", "lease memory+memory", "KILL", "KILL", "request 0 cpus, 0 B"]
    );
}

#[test]
fn three_failed_executor_starts_fail_jobs_with_exit_reason() {
    let (mut lease_manager, now, demand) =
        (create_lease_manager(), Instant::now(), Demand { any_executor: 1, ..Demand::default() });
    for id in 1..=3 {
        lease_manager.handle_event(now, create_offer(Resources::new(1, 128)), &demand);
        if id == 2 {
            lease_manager.register_executor(ExecutorId(id));
            lease_manager.mark_executor_lost(ExecutorId(id));
        }
        let (executor_id, message) = (Some(to_mesos_id(ExecutorId(id))), Some("no config file".into()));
        lease_manager.handle_event(
            now,
            Event::Failure { failure: Failure { agent_id: "x".into(), executor_id, status: None, message } },
            &demand,
        );
    }
    assert!(take_effects(&mut lease_manager).last().unwrap().ends_with("before they could run a task; no config file"));
}

#[test]
fn decommissioning_executor_keeps_cores_until_another_registers() {
    let start = Instant::now();
    let (mut lease_manager, mut demand) = (
        create_with_two_cores(start),
        Demand { any_executor: 1, decommissioning: [FIRST_EXECUTOR].into(), ..create_demand(0) },
    );
    for now in [start, start + 2 * CORE_IDLE_TIMEOUT] {
        lease_manager.update_leases(now, &demand, |_| true);
    }
    assert_eq!(take_effects(&mut lease_manager), ["request 1 cpu, 96 MiB"]);
    demand.by_executor.insert(ExecutorId(2), 1);
    lease_manager.update_leases(start + 2 * CORE_IDLE_TIMEOUT, &demand, |_| true);
    assert_eq!(take_effects(&mut lease_manager), ["KILL", "KILL"]);
}

#[test]
fn memory_per_core_is_leased_while_the_cores_are_held() {
    let start = Instant::now();
    let mut lease_manager = create_with_two_cores(start);
    lease_manager.config.memory_per_core = 320 << 20;
    lease_manager.update_leases(start, &create_demand(2), |_| true);
    lease_manager.handle_event(start, create_offer(Resources::new(0, 512)), &create_demand(2));
    lease_manager.update_leases(start, &create_demand(1), |_| true);
    assert_eq!(
        take_effects(&mut lease_manager),
        ["request 0 cpus, 512 MiB", "lease memory+memory", "request 0 cpus, 0 B"]
    );
    lease_manager.update_leases(start + CORE_IDLE_TIMEOUT, &create_demand(1), |_| true);
    assert_eq!(take_effects(&mut lease_manager), ["KILL", "KILL"], "one core and its memory are released");
}

#[test]
fn executor_is_removed_after_the_configured_timeout() {
    for (key, core_demand) in [("executor_heartbeat_timeout", 2), ("executor_idle_timeout", 0)] {
        let start = Instant::now();
        let mut lease_manager = create_with_two_cores(start);
        lease_manager.config.set(key, "4s").unwrap();
        let removal_second = (0..8).find(|second| {
            lease_manager.update_leases(start + Duration::from_secs(*second), &create_demand(core_demand), |_| false);
            take_effects(&mut lease_manager).contains(&"lost 1".into())
        });
        // The first heartbeat check is at second 0, and the idle cores are released at second 1.
        assert_eq!(removal_second, Some(if core_demand > 0 { 3 } else { 5 }), "{key}");
    }
}
