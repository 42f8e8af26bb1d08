//! Where a host's drivers and executors listen, and the address at which other hosts reach them.

use crate::state_directory::read_variable;
use crate::{Client, api::Version};
use serde::Deserialize;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, ToSocketAddrs, UdpSocket};
use std::{fmt, io, str::FromStr};

const BIND_VARIABLE: &str = "FIRESTEEL_BIND";
const ADVERTISE_VARIABLE: &str = "FIRESTEEL_ADVERTISE";
const PORTS_VARIABLE: &str = "FIRESTEEL_PORTS";

/// Returns this machine's host name.
pub fn get_host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into()
}

/// Resolves `host`, which is a name or an IP address. It prefers non-loopback addresses, and then IPv4.
fn resolve_host(host: &str) -> Result<IpAddr, String> {
    let format_error = |reason: &dyn fmt::Display| {
        format!("cannot resolve {host:?} to an address ({reason}); give a host name or an IP address")
    };
    let resolved = (host.trim_matches(['[', ']']), 0).to_socket_addrs().map_err(|error| format_error(&error))?;
    let usable = resolved.map(|address| address.ip().to_canonical()).filter(|ip| !ip.is_unspecified());
    usable.min_by_key(|ip| (ip.is_loopback(), ip.is_ipv6())).ok_or_else(|| format_error(&"it is the wildcard address"))
}

/// A range of ports, written `7100-7199`. The default lets the system choose.
#[derive(Deserialize, Clone, Copy, Default, PartialEq, Debug)]
#[serde(try_from = "String")]
pub struct PortRange(u16, u16);

impl FromStr for PortRange {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        match (first.trim().parse(), last.trim().parse()) {
            (Ok(first), Ok(last)) if first <= last && (first > 0 || last == 0) => Ok(Self(first, last)),
            _ => Err(format!("{text:?} is not a range of ports; write the first and the last, as in 7100-7199")),
        }
    }
}

impl TryFrom<String> for PortRange {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl fmt::Display for PortRange {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}-{}", self.0, self.1)
    }
}

/// The operator's settings, from which a [`Network`] is resolved.
#[derive(Clone, Default, Debug)]
pub struct NetworkSettings {
    /// The address to listen on.
    pub bind: Option<IpAddr>,
    /// The name or address that other hosts connect to.
    pub advertise: Option<String>,
    /// The ports to choose from.
    pub ports: PortRange,
}

impl NetworkSettings {
    /// Reads this process's environment variables. An agent sets all three for the processes that it starts.
    pub fn from_env() -> Result<Self, String> {
        fn parse_variable<T: FromStr<Err: fmt::Display>>(name: &str) -> Result<Option<T>, String> {
            read_variable(name).map(|text| text.parse()).transpose().map_err(|error| format!("{name}: {error}"))
        }
        let (bind, ports) = (parse_variable(BIND_VARIABLE)?, parse_variable(PORTS_VARIABLE)?.unwrap_or_default());
        Ok(Self { bind, advertise: read_variable(ADVERTISE_VARIABLE), ports })
    }

    /// Applies defaults to the unset addresses. In a multi-host cluster, the default is this host's source address on
    /// the route to `master`.
    pub fn resolve_addresses(&self, master: Option<(&Client, &Version)>) -> Result<Network, String> {
        let multi_host_master = master.and_then(|(client, version)| Some((client, version.host.as_ref()?)));
        let advertise = match (&self.advertise, self.bind.filter(|bind| !bind.is_unspecified()), multi_host_master) {
            (Some(host), ..) => resolve_host(host)?,
            (None, Some(bind), _) => bind,
            (None, None, Some((client, master_host))) => match resolve_host(&client.get_host())? {
                // The master runs on this machine.
                master_address if master_address.is_loopback() => resolve_host(master_host)?,
                master_address => find_source_address(master_address)
                    .map_err(|error| format!("there is no route to {master_address}: {error}"))?,
            },
            (None, None, None) => Ipv4Addr::LOCALHOST.into(),
        };
        // An explicitly advertised address may belong to a gateway, so it may not be possible to bind it.
        let may_be_nonlocal = self.advertise.is_some() && !advertise.is_loopback();
        let bind = self.bind.unwrap_or(if may_be_nonlocal { get_wildcard_address(advertise) } else { advertise });
        if advertise.is_loopback() && (multi_host_master.is_some() || !bind.is_loopback()) {
            return Err(format!(
                "other hosts cannot connect to {advertise}; set this host's address with --advertise or {ADVERTISE_VARIABLE}"
            ));
        }
        if bind.is_loopback() && !advertise.is_loopback() {
            return Err(format!(
                "other hosts cannot connect to {bind}; omit --bind or {BIND_VARIABLE}, or set another address"
            ));
        }
        Ok(Network { bind, advertise, ports: self.ports })
    }
}

fn get_wildcard_address(address: IpAddr) -> IpAddr {
    if address.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() }
}

/// Returns the local address on the route to `destination`. Connecting a UDP socket selects the route, and sends
/// nothing.
fn find_source_address(destination: IpAddr) -> io::Result<IpAddr> {
    let socket = UdpSocket::bind((get_wildcard_address(destination), 0))?;
    socket.connect((destination, 1))?;
    Ok(socket.local_addr()?.ip())
}

/// The addresses on which processes listen. If `advertise` is a loopback address, so is `bind`.
#[derive(Clone, Copy, Debug)]
pub struct Network {
    /// The address to listen on.
    pub bind: IpAddr,
    /// The address that other hosts connect to.
    pub advertise: IpAddr,
    ports: PortRange,
}

impl Network {
    /// The environment variables that pass these settings to a process.
    pub const VARIABLES: [&str; 3] = [BIND_VARIABLE, ADVERTISE_VARIABLE, PORTS_VARIABLE];

    /// Returns [`VARIABLES`](Self::VARIABLES) with their values.
    pub fn to_variables(&self) -> impl Iterator<Item = (&'static str, String)> {
        Self::VARIABLES.into_iter().zip([self.bind.to_string(), self.advertise.to_string(), self.ports.to_string()])
    }

    /// Listens on the first free port. Returns the socket and the address to advertise.
    pub fn listen(&self) -> io::Result<(TcpListener, SocketAddr)> {
        let Self { bind, advertise, ports } = *self;
        let mut attempts = (ports.0..=ports.1).map(|port| TcpListener::bind((bind, port)));
        let create_error =
            |reason: String| io::Error::other(format!("cannot listen on {bind} of host {}: {reason}", get_host_name()));
        match attempts.find(|result| !result.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::AddrInUse)) {
            Some(Ok(listener)) => listener.local_addr().map(|local| (listener, (advertise, local.port()).into())),
            Some(Err(error)) => Err(create_error(format!("{error}; correct --bind or {BIND_VARIABLE}"))),
            None => Err(create_error(format!("ports {ports} are all in use; widen --ports or {PORTS_VARIABLE}"))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bind_and_advertise_are_both_loopback_or_both_not() {
        let resolve = |bind: &str, advertise: &str| {
            let advertise = Some(advertise.to_string()).filter(|host| !host.is_empty());
            let network = NetworkSettings { bind: bind.parse().ok(), advertise, ports: PortRange::default() }
                .resolve_addresses(None);
            network.ok().map(|network| format!("{} {}", network.bind, network.advertise))
        };
        assert_eq!(resolve("", "").unwrap(), "127.0.0.1 127.0.0.1");
        assert_eq!(resolve("10.0.0.2", "").unwrap(), "10.0.0.2 10.0.0.2");
        assert_eq!(resolve("", "10.0.0.9").unwrap(), "0.0.0.0 10.0.0.9");
        assert_eq!(resolve("", "[fd00::9]").unwrap(), ":: fd00::9");
        assert_eq!(
            [resolve("0.0.0.0", ""), resolve("10.0.0.2", "127.0.0.1"), resolve("", "0.0.0.0")],
            [None, None, None]
        );
        assert_eq!(resolve("127.0.0.1", "10.0.0.9"), None);
    }

    #[test]
    fn exhausted_port_range_is_named_in_the_error() {
        let (_listener, used_address) = NetworkSettings::default().resolve_addresses(None).unwrap().listen().unwrap();
        let ports = format!("{0} - {0}", used_address.port()).parse().unwrap();
        let error =
            NetworkSettings { ports, ..Default::default() }.resolve_addresses(None).unwrap().listen().unwrap_err();
        assert!(error.to_string().contains(&format!("ports {ports} are all in use")), "{error}");
        assert!(["9-8", "0-9", "7100-", "1-70000"].iter().all(|text| text.parse::<PortRange>().is_err()));
    }
}
