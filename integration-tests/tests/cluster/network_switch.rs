//! A network between simulated hosts. Every packet passes through the test process, which can delay, drop and inspect
//! it.

use crate::harness::*;
use std::collections::{BTreeMap, BTreeSet};
use std::os::{fd::OwnedFd, unix::net::UnixDatagram};
use std::sync::{Arc, Mutex, MutexGuard, mpsc};
use std::thread;
use std::time::{Duration, Instant};

/// A large MTU keeps the throughput acceptable in a debug build.
const MTU: usize = 60_000;

#[derive(Default)]
pub struct Switch(Arc<Mutex<SwitchState>>);

/// The switch's settings and observations. A host is identified by the last byte of its IP address.
#[derive(Default)]
pub struct SwitchState {
    pub delay: Duration,
    blocked_links: BTreeSet<[u8; 2]>,
    /// Each text to search packets for, and whether a packet has contained it.
    pub watched_texts: BTreeMap<String, bool>,
    /// The destination host and port of each TCP SYN packet.
    pub syn_destinations: BTreeSet<(u8, u16)>,
    ports: BTreeMap<u8, mpsc::Sender<(Instant, Vec<u8>)>>,
}

impl Switch {
    pub fn lock_state(&self) -> MutexGuard<'_, SwitchState> {
        self.0.lock().unwrap()
    }

    pub fn set_link_blocked(&self, first_host: u8, second_host: u8, is_blocked: bool) {
        let blocked_links = &mut self.lock_state().blocked_links;
        [[first_host, second_host], [second_host, first_host]]
            .into_iter()
            .for_each(|link| _ = if is_blocked { blocked_links.insert(link) } else { blocked_links.remove(&link) });
    }

    /// Creates a host with the hostname `host{number}` and the address `10.9.0.{number}`.
    pub fn add_host(&self, number: u8) -> Cluster {
        let (mut host, (switch_socket, host_socket)) =
            (Cluster::without_daemons().on_host(&format!("host{number}")), UnixDatagram::pair().unwrap());
        let device = format!("TUN:10.9.0.{number}/24,tun-name=wire,iff-up,iff-no-pi");
        let mut socat = host.build_command("socat", &["-b", "65536", &device, "FD:0"]);
        host.daemons.push(socat.stdin(OwnedFd::from(host_socket)).spawn().unwrap());
        let set_mtu_args = ["link", "set", "wire", "mtu", &MTU.to_string()];
        wait_until("the host's TUN device exists", || {
            (run_to_completion(&mut host.build_command("ip", &set_mtu_args)).code == Some(0)).then_some(())
        });

        let (port, packets) = mpsc::channel::<(Instant, Vec<u8>)>();
        self.lock_state().ports.insert(number, port);
        let (send_socket, state) = (switch_socket.try_clone().unwrap(), Arc::downgrade(&self.0));
        thread::spawn(move || {
            for (delivery_time, packet) in packets {
                thread::sleep(delivery_time.saturating_duration_since(Instant::now()));
                let _ = send_socket.send(&packet);
            }
        });
        thread::spawn(move || {
            switch_socket.set_read_timeout(Some(Duration::from_secs(1))).unwrap();
            let mut packet = vec![0; MTU];
            while let (length, Some(state)) = (switch_socket.recv(&mut packet).unwrap_or(0), state.upgrade()) {
                state.lock().unwrap().forward_packet(number, &packet[..length]);
            }
        });
        host
    }
}

impl SwitchState {
    fn forward_packet(&mut self, source: u8, packet: &[u8]) {
        const IPV4_WITHOUT_OPTIONS: u8 = 0x45;
        const SYN: u8 = 2;
        let Some(&destination) = packet.get(19).filter(|destination| {
            packet[0] == IPV4_WITHOUT_OPTIONS && !self.blocked_links.contains(&[source, **destination])
        }) else {
            return;
        };
        if packet.get(33) == Some(&SYN) {
            self.syn_destinations.insert((destination, u16::from_be_bytes([packet[22], packet[23]])));
        }
        for (text, is_seen) in &mut self.watched_texts {
            *is_seen |= memchr::memmem::find(packet, text.as_bytes()).is_some();
        }
        let _ = self.ports.get(&destination).map(|port| port.send((Instant::now() + self.delay, packet.into())));
    }
}
