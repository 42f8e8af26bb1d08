//! The cluster mode of the driver: its leases, and the listener that its executors connect to.

use super::leases::{LeaseEffect, LeaseManager};
use super::subscription::{OutgoingMessage, run_subscription};
use super::{DriverLoop, Message};
use crate::dag::Event;
use crate::{Error, Result};
use firesteel_executor::backend::ExecutorProgram;
use firesteel_executor::connection::{Connection, Listener};
use firesteel_executor::leases::HEARTBEAT_INTERVAL;
use firesteel_executor::messages::{FromExecutor, RegisterExecutor};
use firesteel_protocol::mesos::scheduler::{self, Call};
use firesteel_protocol::{StateDirectory, Token, list_non_utf8_variables};
use std::sync::mpsc::{self, Sender};
use std::{env, io, thread, time::Instant};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

pub(super) struct ClusterBackend {
    pub lease_manager: LeaseManager,
    /// The hash of the binary that executors must run.
    pub program_hash: String,
    pub outbox: UnboundedSender<OutgoingMessage>,
    /// The thread that communicates with the master, and the listener for executors. `None` in the simulator.
    pub sockets: Option<(thread::JoinHandle<io::Result<()>>, Listener)>,
}

impl ClusterBackend {
    /// Uploads this binary if the master lacks it, and subscribes as a framework.
    pub fn connect(inbox: &Sender<Message>) -> Result<Self> {
        let client = StateDirectory::from_env().create_client().map_err(|error| Error::Cluster(error.to_string()))?;
        let (outbox, outgoing) = unbounded_channel();
        let (subscription_sender, subscription_receiver) = mpsc::channel();
        let events = inbox.clone();
        // A dedicated thread and runtime, so that the app may use any async runtime, or none.
        let master_thread = thread::Builder::new().name("master".into()).spawn(move || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            runtime.block_on(run_subscription(&client, &subscription_sender, outgoing, &events));
            Ok(())
        })?;
        let (executable_hash, network) =
            subscription_receiver.recv().map_err(io::Error::other)?.map_err(Error::Cluster)?;

        let (secret, inbox) = (Token::random(), inbox.clone());
        let listener = Listener::start(&network, secret.clone(), move |executor| {
            drop(forward_executor_messages(executor, &inbox))
        })?;
        warn_about_non_utf8_context();
        let program = ExecutorProgram::for_current_process(executable_hash, listener.address(), &secret)?;
        Ok(Self {
            lease_manager: LeaseManager::new(program.command),
            program_hash: program.hash.into(),
            outbox,
            sockets: Some((master_thread, listener)),
        })
    }

    /// Ends the framework. If `succeeded` is false, disconnects without TEARDOWN, which the master treats as a failure.
    pub fn disconnect(self, succeeded: bool) {
        if succeeded {
            let _ = self.outbox.send(OutgoingMessage::Call(Call::Teardown));
        }
        drop(self.outbox);
        let _ = self.sockets.map(|(master_thread, _listener)| master_thread.join());
    }
}

/// Warns about variables, arguments and a working directory that are not UTF-8, which the Mesos API cannot carry.
fn warn_about_non_utf8_context() {
    for name in list_non_utf8_variables() {
        eprintln!("firesteel: the variable {name} is not UTF-8, so executors do not get it");
    }
    for (index, _) in env::args_os().enumerate().filter(|(_, argument)| argument.to_str().is_none()) {
        eprintln!("firesteel: argument {index} is not UTF-8, so executors get U+FFFD in place of its invalid bytes");
    }
    if let Some(directory) = env::current_dir().ok().filter(|directory| directory.to_str().is_none()) {
        eprintln!("firesteel: the working directory {directory:?} is not UTF-8, so executors run in their sandboxes");
    }
}

impl DriverLoop {
    pub(super) fn handle_cluster_message(&mut self, now: Instant, message: Message) {
        let Some(ClusterBackend { lease_manager, program_hash, .. }) = &mut self.cluster else { return };
        match message {
            Message::FromMaster(scheduler::Event::Error { error }) => {
                let reason = self.fatal_error.get_or_insert(error.message).clone();
                self.scheduler.handle_event(now, Event::AbortAllJobs(reason));
            }
            Message::FromMaster(event) => lease_manager.handle_event(now, event, &self.scheduler.compute_demand(now)),
            Message::MasterDisconnected => lease_manager.handle_master_disconnect(),
            Message::MasterReconnected => lease_manager.handle_master_reconnect(),
            Message::ExecutorDisconnected(id) => lease_manager.mark_executor_lost(id),
            Message::ExecutorConnected(registration, _) if registration.program_hash != *program_hash => {
                lease_manager.mark_executor_lost(registration.block_manager.id);
                self.scheduler.handle_event(
                    now,
                    Event::AbortAllJobs(format!(
                        "executor {} runs a different binary than its driver; run the app again",
                        registration.block_manager.id
                    )),
                );
            }
            Message::ExecutorConnected(RegisterExecutor { block_manager: peer, .. }, sender) => {
                if let Some(host) = lease_manager.register_executor(peer.id) {
                    self.register_executor(now, peer, host, Box::new(move |message| drop(sender.send(message))));
                }
            }
            _ => unreachable!("`handle_message` handles the messages that local mode also uses"),
        }
        self.apply_lease_effects(now);
    }

    /// Adjusts the leases to the scheduler's demand. Returns when the next update is due.
    pub(super) fn update_leases(&mut self, now: Instant) -> Option<Instant> {
        let lease_manager = &mut self.cluster.as_mut()?.lease_manager;
        self.scheduler.find_decommissioned_executor().into_iter().for_each(|id| lease_manager.shut_down_executor(id));
        let deadline = lease_manager
            .update_leases(now, &self.scheduler.compute_demand(now), |executor| self.scheduler.holds_blocks(executor));
        self.apply_lease_effects(now);
        deadline
    }

    fn apply_lease_effects(&mut self, now: Instant) {
        while let Some(cluster) = &mut self.cluster
            && let Some(effect) = cluster.lease_manager.effects.pop_front()
        {
            match effect {
                LeaseEffect::Call(call) => drop(cluster.outbox.send(OutgoingMessage::Call(call))),
                LeaseEffect::ExecutorStartFailed(reason) => {
                    self.scheduler.handle_event(now, Event::AbortAllJobs(reason))
                }
                LeaseEffect::ExecutorDecommissioning(id) => {
                    self.scheduler.handle_event(now, Event::ExecutorDecommissioning(id))
                }
                LeaseEffect::ExecutorLost { id, cause } => {
                    self.executor_senders.remove(&id);
                    self.scheduler.handle_event(now, Event::ExecutorLost { id, cause });
                }
            }
        }
    }
}

/// Forwards the messages of one executor to the driver's thread until the connection closes.
fn forward_executor_messages(Connection { mut reader, writer }: Connection, inbox: &Sender<Message>) -> io::Result<()> {
    let registration: RegisterExecutor = reader.receive()?;
    let (id, (sender, queue)) = (registration.block_manager.id, mpsc::channel());
    writer.spawn_forwarder(queue);
    // Heartbeats are delayed behind a large message, so progress in receiving it counts as a heartbeat.
    let report_progress = || drop(inbox.send(Message::FromExecutor(id, FromExecutor::Heartbeat)));
    let executor_messages =
        std::iter::from_fn(|| reader.receive_with_progress(HEARTBEAT_INTERVAL, report_progress).ok());
    let executor_messages = executor_messages.map(|message| Message::FromExecutor(id, message));
    let mut messages = [Message::ExecutorConnected(registration, sender)]
        .into_iter()
        .chain(executor_messages)
        .chain([Message::ExecutorDisconnected(id)]);
    messages.try_for_each(|message| inbox.send(message).map_err(|_| io::ErrorKind::BrokenPipe.into()))
}
