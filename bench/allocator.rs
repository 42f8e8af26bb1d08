//! Times the allocator alone: `cargo bench -p firesteel-resource-manager`.
//!
//! As in Mesos's own benchmark, every framework requests all resources, and one allocation cycle offers every agent.

use firesteel_protocol::{AgentId, AppId, FrameworkId, Resources};
use firesteel_resource_manager::allocator::{Allocator, ClientIdentity, FrameworkDemand};
use std::time::Instant;

const FRAMEWORK_COUNT: usize = 1000;
const RUN_COUNT: usize = 5;

fn time_allocation_cycle(agent_count: usize) -> f64 {
    let mut allocator = Allocator::default();
    for n in 0..FRAMEWORK_COUNT {
        let owner = ClientIdentity {
            app: AppId::random("app"),
            framework: Some((FrameworkId::random("framework"), "*".into())),
        };
        allocator.add_framework(&format!("tenant-{}", n % 50), owner, FrameworkDemand::new(false));
    }
    (0..agent_count).for_each(|_| allocator.add_agent(AgentId::random("agent"), Resources::new(24, 4096)));

    let (mut decisions, start) = (Vec::new(), Instant::now());
    allocator.allocate(start, &mut decisions);
    let seconds = start.elapsed().as_secs_f64();
    assert_eq!(decisions.len(), allocator.agents().len());
    seconds
}

fn main() {
    for agent_count in [10_000, 50_000] {
        let mut times = [(); RUN_COUNT].map(|()| time_allocation_cycle(agent_count));
        times.sort_by(f64::total_cmp);
        println!("{agent_count} agents among {FRAMEWORK_COUNT} frameworks: {:.3} s", times[RUN_COUNT / 2]);
    }
}
