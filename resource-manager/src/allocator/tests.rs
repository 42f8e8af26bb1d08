use super::*;
use firesteel_protocol::leases::{CPU_LEASE, MEMORY_LEASE};
use proptest::{prelude::*, test_runner::RngSeed};

/// An allocator with simulated clients, each in an app of its own. It checks invariants after each allocation cycle.
#[derive(Default)]
struct Simulation {
    allocator: Allocator,
    elapsed: Duration,
    start: Option<Instant>,
    allocations: Vec<Allocation>,
    /// The total numbers of CPU leases and memory leases that each leasing client requests.
    requested_leases: BTreeMap<ClientId, (u64, u64)>,
}

impl Simulation {
    fn new(agents: &[Resources]) -> Self {
        let mut simulation = Self { start: Some(Instant::now()), ..Self::default() };
        agents
            .iter()
            .enumerate()
            .for_each(|(index, total)| simulation.allocator.add_agent(AgentId(format!("agent-{index}")), *total));
        simulation
    }

    fn now(&self) -> Instant {
        self.start.unwrap() + self.elapsed
    }

    fn set_weight(&mut self, group: &str, weight: f64) {
        self.allocator.set_policy(group, Policy { weight, ..Policy::default() });
    }

    fn add_framework(&mut self, group: &str, holds_leases: bool) -> ClientId {
        let identity = ClientIdentity { app: AppId::random("app"), framework: Some(("f".into(), "*".into())) };
        self.allocator.add_framework(group, identity, FrameworkDemand::new(holds_leases))
    }

    fn add_rdd_app(&mut self, group: &str, cores: u64, memory_leases: u64) -> ClientId {
        let id = self.add_framework(group, true);
        self.requested_leases.insert(id, (cores, memory_leases));
        id
    }

    fn add_driver(&mut self, group: &str, resources: Resources) -> ClientId {
        self.allocator.add_driver(group, AppId::random("app"), resources)
    }

    fn request_resources(&mut self, id: ClientId, resources: Resources) {
        self.allocator.get_demand_mut(id).set_requests([(None, resources)]);
    }

    fn count_allocations(&self, id: ClientId, kind: AllocationKind) -> u64 {
        self.allocations.iter().filter(|allocation| (allocation.owner.client, allocation.kind) == (id, kind)).count()
            as u64
    }

    fn get_core_counts<const N: usize>(&self, ids: [ClientId; N]) -> [u64; N] {
        ids.map(|id| self.allocator.sorter[id].allocated.cpu_millis / Resources::MILLIS_PER_CORE)
    }

    fn run_cycle(&mut self) -> Vec<Decision> {
        let mut decisions = Vec::new();
        self.allocator.allocate(self.now(), &mut decisions);
        for decision in &decisions {
            if let Decision::StartDriver(allocation) = decision {
                self.allocations.push(allocation.clone());
            }
        }
        for (agent, agent_resources) in self.allocator.agents() {
            let offers = self.allocator.offers().values().filter(|offer| offer.owner.agent == *agent);
            let allocations = self.allocations.iter().filter(|allocation| allocation.owner.agent == *agent);
            assert_eq!(agent_resources.offered, offers.map(|offer| offer.resources).sum());
            assert_eq!(agent_resources.used, allocations.map(|allocation| allocation.resources).sum());
            assert!(
                agent_resources.total.contains(agent_resources.used + agent_resources.offered),
                "the used and offered resources of {agent} exceed its total"
            );
        }
        decisions
    }

    /// Accepts the offer `id`, and launches a task for each CPU lease or memory lease in it.
    fn accept_offer(&mut self, id: &OfferId) {
        let offer = self.allocator.take_offer(id).unwrap();
        self.allocator.record_offer_used(&offer);
        let mut remaining = offer.resources;
        let unit = if remaining.cpu_millis > 0 { CPU_LEASE } else { MEMORY_LEASE };
        while unit.capped_at(remaining).cpu_millis == unit.cpu_millis && remaining != Resources::NONE {
            let allocation =
                Allocation { owner: offer.owner.clone(), resources: unit.capped_at(remaining), kind: offer.kind };
            remaining -= unit;
            self.allocator.add_allocation(&allocation);
            self.allocations.push(allocation);
        }
    }

    fn release_first(&mut self, predicate: impl Fn(&Allocation) -> bool) -> Option<Resources> {
        let allocation = self.allocations.remove(self.allocations.iter().position(predicate)?);
        match allocation.owner.get_framework_id() {
            Some(_) => self.allocator.release_allocation(&allocation),
            None => self.allocator.release_driver(&allocation),
        }
        Some(allocation.resources)
    }

    /// Runs allocation cycles, accepting every offer and fulfilling every inverse offer, until a cycle makes no
    /// decision.
    fn run_until_stable(&mut self) {
        for _ in 0..200 {
            for (id, (cores, memory_leases)) in self.requested_leases.clone() {
                let list_requests = |lease_size, requested_count: u64, kind| {
                    (0..requested_count.saturating_sub(self.count_allocations(id, kind)))
                        .map(move |_| (None, lease_size))
                };
                let demand =
                    Vec::from_iter(list_requests(CPU_LEASE, cores, AllocationKind::CpuLease).chain(list_requests(
                        MEMORY_LEASE,
                        memory_leases,
                        AllocationKind::MemoryLease,
                    )));
                self.allocator.get_demand_mut(id).set_requests(demand);
            }
            let decisions = self.run_cycle();
            if decisions.is_empty() {
                return;
            }
            for decision in decisions {
                match decision {
                    Decision::Offer(id) => self.accept_offer(&id),
                    Decision::InverseOffer(_, owner, mut outstanding, _) => {
                        let kind = if outstanding.cpu_millis > 0 {
                            AllocationKind::CpuLease
                        } else {
                            AllocationKind::MemoryLease
                        };
                        while outstanding != Resources::NONE {
                            outstanding -= self
                                .release_first(|allocation| allocation.owner == owner && allocation.kind == kind)
                                .unwrap();
                        }
                    }
                    _ => {}
                }
            }
        }
        panic!("the allocation did not converge within 200 cycles");
    }

    /// Returns the mean number of cores of each client in `ids` over one simulated minute.
    fn measure_mean_cores<const N: usize>(&mut self, ids: [ClientId; N]) -> [f64; N] {
        let mut sums = [0.0; N];
        for _ in 0..240 {
            self.run_until_stable();
            sums.iter_mut().zip(self.get_core_counts(ids)).for_each(|(sum, cores)| *sum += cores as f64 / 240.0);
            self.elapsed += Duration::from_millis(250);
        }
        sums
    }
}

#[test]
fn cores_follow_tenant_weight_regardless_of_app_count() {
    let mut simulation = Simulation::new(&[Resources::new(8, 8192); 2]);
    simulation.set_weight("heavy", 3.0);
    let apps = ["light", "light", "heavy"].map(|tenant| {
        let app = simulation.add_rdd_app(tenant, 100, 0);
        simulation.run_until_stable();
        app
    });
    assert_eq!(simulation.get_core_counts(apps), [2, 2, 12]);
}

#[test]
fn indivisible_cores_are_time_sliced_within_five_percent() {
    for (cores, weights) in [(2, [3.0, 1.0, 0.001]), (2, [1.0; 3]), (1, [2.0, 1.0, 1.0]), (8, [5.0, 1.0, 1.0])] {
        let mut simulation = Simulation::new(&[Resources::new(cores, 8192)]);
        let apps = [0, 1, 2].map(|index| {
            simulation.set_weight(&index.to_string(), weights[index]);
            simulation.add_rdd_app(&index.to_string(), 100, 0)
        });
        let means = simulation.measure_mean_cores(apps);
        let error = |index: usize| (means[index] / cores as f64 - weights[index] / weights.iter().sum::<f64>()).abs();
        assert!((0..3).all(|index| error(index) < 0.05), "{cores} cores at {weights:?} gave {means:?}");
    }
}

#[test]
fn allocation_matches_drf_paper_example() {
    let mut simulation = Simulation::new(&[Resources::new(9, 18 * 1024)]);
    let [a, b] = [(); 2].map(|()| simulation.add_framework("t", false));
    // A's tasks take 1 core and 4 GiB, and B's 3 cores and 1 GiB.
    simulation.request_resources(a, Resources::new(4, 16 * 1024));
    simulation.request_resources(b, Resources::new(9, 3 * 1024));
    simulation.run_cycle();
    assert_eq!(simulation.get_core_counts([a, b]), [3, 6]);
}

#[test]
fn memory_leases_are_shared_equally_and_do_not_reduce_cores() {
    let mut simulation = Simulation::new(&[Resources::new(4, 8192)]);
    let first = simulation.add_rdd_app("a", 100, 100);
    simulation.run_until_stable();
    assert!(simulation.count_allocations(first, AllocationKind::MemoryLease) >= 30);
    let second = simulation.add_rdd_app("b", 100, 0);
    assert_eq!(simulation.measure_mean_cores([first, second]).map(f64::round), [2.0, 2.0]);

    simulation.requested_leases.insert(second, (100, 100));
    simulation.run_until_stable();
    assert!(
        simulation
            .count_allocations(first, AllocationKind::MemoryLease)
            .abs_diff(simulation.count_allocations(second, AllocationKind::MemoryLease))
            <= 1
    );
}

#[test]
fn driver_preempts_cpu_and_memory_leases() {
    let mut simulation = Simulation::new(&[Resources::new(4, 4096)]);
    let app = simulation.add_rdd_app("a", 100, 100);
    simulation.run_until_stable();
    let command = simulation.add_driver("b", Resources::new(3, 3000));
    simulation.run_until_stable();
    assert_eq!(simulation.get_core_counts([app, command]), [1, 3]);
}

#[test]
fn inverse_offer_is_sent_once_and_expires_if_ignored() {
    let mut simulation = Simulation::new(&[Resources::new(8, 4096)]);
    simulation.add_rdd_app("t", 100, 0);
    simulation.run_until_stable();
    let second = simulation.add_framework("t", true);
    simulation.request_resources(second, CPU_LEASE);
    assert!(matches!(
        simulation.run_cycle()[..],
        [Decision::InverseOffer(_, _, Resources { cpu_millis: 1000, .. }, _)]
    ));
    assert_eq!(simulation.run_cycle(), []);

    simulation.elapsed += Duration::from_secs(3);
    assert!(matches!(simulation.run_cycle()[..], [Decision::InverseOfferExpired(_), Decision::InverseOffer(..)]));
    simulation.request_resources(second, Resources::NONE);
    assert!(matches!(simulation.run_cycle()[..], [Decision::RescindInverseOffer(..)]));
}

#[test]
fn small_drivers_do_not_starve_large_driver() {
    let mut simulation = Simulation::new(&[Resources::new(4, 4096)]);
    (0..4).for_each(|_| _ = simulation.add_driver("small", CPU_LEASE));
    simulation.run_cycle();
    let large = simulation.add_driver("large", Resources::new(4, 64));
    assert!(
        matches!(simulation.allocator.find_pending_reason(large), Some((_, PendingReason::InUse { free, .. })) if free.cpu_millis == 0)
    );
    for _ in 0..4 {
        simulation.add_driver("small", CPU_LEASE);
        simulation.release_first(|_| true);
        simulation.run_cycle();
    }
    assert_eq!(simulation.get_core_counts([large]), [4]);
}

#[test]
fn driver_blocked_by_executor_does_not_block_its_tasks() {
    let mut simulation = Simulation::new(&[Resources::new(2, 1024)]);
    let framework = simulation.add_framework("t", false);
    let [Decision::Offer(id)] = &simulation.run_cycle()[..] else { panic!("expected exactly one offer") };
    let owner = simulation.allocator.take_offer(id).unwrap().owner;
    let executor = Allocation {
        owner,
        resources: Resources { cpu_millis: 10, memory_millis: 0 },
        kind: AllocationKind::ProcessOverhead,
    };
    simulation.allocator.add_allocation(&executor);
    simulation.allocations.push(executor);

    simulation.add_driver("other", Resources::new(2, 32));
    simulation.run_cycle();
    assert_eq!(
        simulation.get_core_counts([framework]),
        [2],
        "the framework must be offered all resources that its executor does not use"
    );
}

#[test]
fn tenant_limit_is_shared_by_apps_and_enforced_when_lowered() {
    let mut simulation = Simulation::new(&[Resources::new(8, 8192); 2]);
    let limit = |simulation: &mut Simulation, cores| {
        simulation.allocator.set_policy("t", Policy { limit: Resources::new(cores, 1024), ..Policy::default() })
    };
    limit(&mut simulation, 4);
    let first = simulation.add_rdd_app("t", 100, 100);
    simulation.run_until_stable();
    let (driver, second) = (simulation.add_driver("t", DEFAULT_DRIVER_RESOURCES), simulation.add_rdd_app("t", 100, 0));
    simulation.run_until_stable();
    assert_eq!(
        (
            simulation.count_allocations(driver, AllocationKind::ProcessOverhead),
            simulation.get_core_counts([first, second])
        ),
        (1, [2, 2])
    );

    let command = simulation.add_driver("t", Resources::new(2, 32));
    simulation.run_until_stable();
    assert_eq!(simulation.get_core_counts([first, second, command]), [1, 1, 2]);
    limit(&mut simulation, 3);
    assert!(simulation.measure_mean_cores([first, second]).iter().all(|mean| (mean - 0.5).abs() < 0.05));
}

#[test]
fn only_leases_may_use_another_tenants_guarantee() {
    let mut simulation = Simulation::new(&[Resources::new(4, 4096)]);
    simulation.allocator.set_policy("vip", Policy { guarantee: Resources::new(3, 0), ..Policy::default() });
    let commands = [(); 2].map(|()| simulation.add_driver("other", CPU_LEASE));
    let borrower = simulation.add_rdd_app("third", 100, 0);
    simulation.run_until_stable();
    assert_eq!((simulation.get_core_counts(commands), simulation.get_core_counts([borrower])), ([1, 0], [3]));

    let guaranteed_app = simulation.add_rdd_app("vip", 100, 0);
    assert_eq!(simulation.measure_mean_cores([guaranteed_app, borrower]).map(f64::round), [3.0, 0.0]);
}

#[test]
fn unanswered_offer_is_rescinded_only_when_contested() {
    let mut simulation = Simulation::new(&[Resources::new(2, 1024)]);
    let unresponsive_framework = simulation.add_framework("t", false);
    simulation.run_cycle();
    simulation.elapsed += Duration::from_secs(20);
    assert_eq!(simulation.run_cycle(), []);

    let waiting_framework = simulation.add_framework("t", false);
    assert!(matches!(simulation.run_cycle()[..], [Decision::RescindOffer(..), Decision::Offer(_)]));
    assert_eq!(simulation.get_core_counts([unresponsive_framework, waiting_framework]), [0, 2]);
}

#[test]
fn decline_without_filter_backs_off_until_next_request() {
    let mut simulation = Simulation::new(&[Resources::new(1, 1024)]);
    let (framework, mut backoff) = (simulation.add_framework("t", false), Duration::ZERO);
    for _ in 0..12 {
        simulation.elapsed += backoff;
        let [Decision::Offer(id)] = &simulation.run_cycle()[..] else { panic!("expected exactly one offer") };
        let offer = simulation.allocator.take_offer(id).unwrap();
        simulation.allocator.add_offer_filter(simulation.now(), &offer, offer.resources, Duration::ZERO);
        assert_eq!(simulation.run_cycle(), []);
        backoff = simulation.allocator.next_deadline().unwrap() - simulation.now();
    }
    assert_eq!(backoff, Duration::from_secs(1));
    simulation.request_resources(framework, CPU_LEASE);
    assert_eq!(simulation.run_cycle().len(), 1);
}

#[test]
fn driver_limit_admits_first_driver_of_another_tenant() {
    let mut simulation = Simulation::new(&[Resources::new(2, 512)]);
    let drivers = [(); 10].map(|()| simulation.add_driver("flood", DEFAULT_DRIVER_RESOURCES));
    assert_eq!(simulation.run_cycle().len(), 4);
    assert_eq!(
        simulation.allocator.find_pending_reason(drivers[9]),
        Some((DEFAULT_DRIVER_RESOURCES, PendingReason::TooManyDrivers { limit: None }))
    );
    simulation.allocator.set_policy("small", Policy { limit: Resources::new(1, 128), ..Policy::default() });
    (0..2).for_each(|_| _ = simulation.add_driver("small", DEFAULT_DRIVER_RESOURCES));
    assert_eq!(simulation.run_cycle().len(), 1);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn random_actions_preserve_accounting_and_limits(steps in prop::collection::vec((0..7, 0..3_usize, 0..9_u64), 1..80)) {
        let (tenants, limit) = (["capped", "capped/role", "free"], Resources::new(3, 600));
        let mut simulation = Simulation::new(&[Resources::new(4, 1024), Resources::new(1, 512)]);
        simulation.allocator.set_policy("capped", Policy { weight: 2.0, limit, ..Policy::default() });
        let frameworks = [0, 1, 2].map(|index| simulation.add_framework(tenants[index], index != 1));
        for (action, client_index, amount) in steps {
            match (action, simulation.allocator.offers().keys().nth(client_index).cloned()) {
                (0, _) => simulation.request_resources(frameworks[client_index], Resources::new(amount % 5, amount * 100)),
                (1 | 2, Some(id)) => simulation.accept_offer(&id),
                (3, Some(id)) => _ = simulation.allocator.take_offer(&id),
                (4, _) => _ = simulation.release_first(|allocation| allocation.resources.memory_millis % 3 == client_index as u64),
                (5, _) => _ = simulation.add_driver(tenants[client_index], Resources::new(amount % 3, 32 + amount * 20)),
                _ => simulation.elapsed += Duration::from_millis(50 * amount),
            }
            simulation.run_cycle();
            let allocated: Resources = simulation.allocator.agents().values().map(|agent| agent.used + agent.offered).sum();
            prop_assert_eq!(simulation.allocator.get_group_allocation("capped") + simulation.allocator.get_group_allocation("free"), allocated);
            prop_assert!(limit.contains(simulation.allocator.get_group_allocation("capped")));
        }
    }

    #[test]
    fn core_allocation_is_fair_for_any_arrival_order(cores in 1..20_u64, apps in prop::collection::vec((1..5_u32, 0..25_u64), 2..6)) {
        let mut simulation = Simulation::new(&[Resources::new(cores, 1 << 20), Resources::new(3, 1 << 20)]);
        let ids = Vec::from_iter(apps.iter().enumerate().map(|(index, (weight, requested_cores))| {
            simulation.set_weight(&index.to_string(), f64::from(*weight));
            let id = simulation.add_rdd_app(&index.to_string(), *requested_cores, 0);
            simulation.run_until_stable();
            id
        }));
        let core_counts = Vec::from_iter(ids.iter().map(|id| simulation.count_allocations(*id, AllocationKind::CpuLease)));
        prop_assert_eq!(core_counts.iter().sum::<u64>(), apps.iter().map(|app| app.1).sum::<u64>().min(cores + 3));
        for unsatisfied in (0..apps.len()).filter(|index| core_counts[*index] < apps[*index].1) {
            for other in (0..apps.len()).filter(|index| core_counts[*index] > 0) {
                let [unsatisfied_weight, other_weight] = [unsatisfied, other].map(|index| u64::from(apps[index].0));
                prop_assert!((core_counts[other] - 1) * unsatisfied_weight <= core_counts[unsatisfied] * other_weight, "{core_counts:?}");
            }
        }
    }
}

#[test]
fn required_agent_count_ignores_unsatisfiable_demand() {
    let (mut simulation, agent_size) = (Simulation::new(&[]), Resources::new(2, 4096));
    let app = simulation.add_framework("a", true);
    simulation.request_resources(app, Resources::new(7, 700));
    assert_eq!(simulation.allocator.count_required_agents(agent_size), 4);
    let limited = |limit| Policy { limit, ..Policy::default() };
    simulation.allocator.set_policy("a", limited(Resources { cpu_millis: 2500, ..agent_size }));
    assert_eq!(simulation.allocator.count_required_agents(agent_size), 1);

    simulation.request_resources(app, Resources::NONE);
    simulation.add_driver("b", Resources::new(3, 32));
    assert_eq!(simulation.allocator.count_required_agents(agent_size), 0);
    // The tenant's limit fits 32 such drivers, but allows only 8 to run concurrently.
    simulation.allocator.set_policy("c", limited(Resources::new(1, 1024)));
    (0..32).for_each(|_| _ = simulation.add_driver("c", DEFAULT_DRIVER_RESOURCES));
    assert_eq!(simulation.allocator.count_required_agents(Resources::new(1, 1024)), 1);
}
