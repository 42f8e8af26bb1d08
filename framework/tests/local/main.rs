//! Tests the library in local mode, through its public API.

mod accumulators;
mod chains;
mod checkpoints;
mod compile_errors;
mod configuration;
mod csv_files;
mod edge_cases;
mod failures;
mod files;
mod formats;
mod input_errors;
mod jobs;
mod operations;
mod operators;
mod pipes;
mod recomputation;
mod side_effects;
mod spark_compatibility;
mod spilling;
mod storage;

use proptest::test_runner::{Config, RngSeed};
use std::{thread, time::Duration};

fn wait_until(condition: impl Fn() -> bool) {
    for _ in 0..60_000 {
        if condition() {
            return;
        }
        thread::sleep(Duration::from_millis(1));
    }
    panic!("the condition did not hold within a minute");
}

fn create_seeded_config(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
