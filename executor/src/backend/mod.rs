//! The executor process: an agent starts it, and it connects to its driver.

mod launch_variables;
pub mod leases;
mod program;

use crate::memory::MemoryLimits;
use crate::messages::{BlockManagerId, ExecutorId, RegisterExecutor};
use crate::network::connection::{Connection, Listener};
use crate::network::serve_blocks;
use crate::task::{Executor, StageLoader};
use firesteel_protocol::{NetworkSettings, Token, get_host_name};
use launch_variables::{LaunchVariables, SECRET_VARIABLE, read_launch_variables};
use std::sync::{Arc, mpsc};
use std::{error::Error, thread};

pub use program::ExecutorProgram;

/// If this process was started as an executor, serves its driver and exits. Otherwise returns.
pub fn serve_if_executor(load_stage: StageLoader) {
    let Some(variables) = read_launch_variables() else { return };
    match run_executor(&variables, load_stage) {
        Ok(()) => std::process::exit(0),
        Err(error) => {
            crate::log_message(error);
            std::process::exit(1);
        }
    }
}

fn run_executor(variables: &LaunchVariables, load_stage: StageLoader) -> Result<(), Box<dyn Error>> {
    let driver_address = &variables.driver_address;
    let environment = variables.mesos_environment.as_ref().map_err(String::as_str)?;
    let id = ExecutorId(environment.executor_id.0.parse()?);
    let secret = Token::from(variables.secret.clone().ok_or_else(|| format!("{SECRET_VARIABLE} is not set"))?);

    let Connection { mut reader, mut writer } = Connection::connect(driver_address.parse()?, &secret).map_err(|error| {
        format!("host {} cannot connect to the driver at {driver_address} ({error}); check the firewall, and the --advertise of the agent that `firesteel agents` lists with that address", get_host_name())
    })?;
    let (sender, receiver) = mpsc::channel();
    let report = sender.clone();
    let report = move |message| drop(report.send(message));
    let executor = Arc::new(Executor::new(id, secret.clone(), MemoryLimits::for_current_process(), load_stage, report));
    let (serving_executor, network) = (executor.clone(), NetworkSettings::from_env()?.resolve_addresses(None)?);
    let block_server =
        Listener::start(&network, secret, move |connection| drop(serve_blocks(serving_executor.blocks(), connection)))?;

    writer.send(&RegisterExecutor {
        block_manager: BlockManagerId { id, address: block_server.address() },
        program_hash: program::compute_program_hash(&variables.known_program)?,
    })?;
    tracing::info!(executor_id = id.0, %driver_address, "executor registered");
    writer.spawn_forwarder(receiver);
    let receiving_executor = executor.clone();
    thread::spawn(move || {
        while let Ok(message) = reader.receive() {
            receiving_executor.handle_message(message);
        }
        // The driver has disconnected, so no task or block in this process can be used again.
        std::process::exit(0);
    });

    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(leases::run_lease_loop(executor, environment, |message| drop(sender.send(message))));
    // Do not wait for a spill in progress, because nothing will read it.
    runtime.shutdown_background();
    Ok(result?)
}
