//! The master's network endpoint: its bind address, its advertised address, and its TLS certificate.

use super::write_private_file;
use crate::config::MasterConfig;
use anyhow::{Context, bail, ensure};
use firesteel_protocol::{NetworkSettings, StateDirectory, Token, get_host_name, tls};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, pem::PemObject};
use rustls::server::ParsedCertificate;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::{fs, sync::Arc};

#[derive(Clone)]
pub struct MasterEndpoint {
    pub bind: IpAddr,
    /// The advertised address. Its port is set once the master is listening.
    pub address: SocketAddr,
    /// The advertised host name, or the advertised IP address if there is no name.
    host: String,
    pub tls: Option<Arc<rustls::ServerConfig>>,
    /// The pin of the public key in `tls`.
    pub pin: Option<String>,
}

impl MasterEndpoint {
    pub fn new(home: &StateDirectory, config: &MasterConfig) -> anyhow::Result<Self> {
        let advertise = match (&config.advertise, config.bind) {
            (None, Some(bind)) if bind.is_unspecified() => Some(find_external_address(bind)?.to_string()),
            (configured, _) => configured.clone(),
        };
        let settings = NetworkSettings { bind: config.bind, advertise: advertise.clone(), ..Default::default() };
        let network = settings.resolve_addresses(None).map_err(anyhow::Error::msg)?;
        let host = advertise.unwrap_or_else(|| network.advertise.to_string()).trim_matches(['[', ']']).into();
        let mut endpoint =
            Self { bind: network.bind, address: (network.advertise, 0).into(), host, tls: None, pin: None };
        ensure!(
            !(config.no_auth && endpoint.spans_hosts()),
            "--no-auth would let anyone who reaches {} run commands; omit it, or stay on loopback",
            endpoint.host
        );
        let (certificate, key) = match (&config.tls_cert, &config.tls_key) {
            (Some(certificate), Some(key)) => (certificate.clone(), key.clone()),
            (None, None) if endpoint.spans_hosts() => {
                endpoint.ensure_self_signed_certificate(home).context("cannot create the master's certificate")?
            }
            (None, None) => return Ok(endpoint),
            _ => bail!("a certificate needs its key; give both --tls-cert and --tls-key, or neither"),
        };
        let identity = load_certified_key(&certificate, &key)?;
        if endpoint.spans_hosts() && !is_valid_for_name(&identity.cert[0], &endpoint.host) {
            tracing::warn!(
                "the certificate is not for {}, so browsers will refuse it; give its name with --advertise",
                endpoint.host
            );
        }
        endpoint.pin =
            Some(tls::compute_pin(&ParsedCertificate::try_from(&identity.cert[0])?.subject_public_key_info()));
        endpoint.tls = Some(tls::create_server_config(SingleCertAndKey::from(identity)));
        Ok(endpoint)
    }

    /// Whether other hosts can join.
    pub fn spans_hosts(&self) -> bool {
        !self.address.ip().is_loopback()
    }

    /// The advertised host, or `None` if the master advertises a loopback address.
    pub fn host(&self) -> Option<String> {
        self.spans_hosts().then(|| self.host.clone())
    }

    /// The URL at which other hosts reach the master.
    pub fn url(&self) -> String {
        let scheme = if self.tls.is_some() { "https" } else { "http" };
        let port = self.address.port();
        if self.host.contains(':') {
            format!("{scheme}://[{}]:{port}", self.host)
        } else {
            format!("{scheme}://{}:{port}", self.host)
        }
    }

    /// The address for clients on this host, which may have no route to the advertised address.
    pub fn local_address(&self) -> SocketAddr {
        (if self.bind.is_unspecified() { Ipv4Addr::LOCALHOST.into() } else { self.bind }, self.address.port()).into()
    }

    /// Returns `token` with the pin of the master's public key, by which clients authenticate the master.
    pub fn issue_token(&self, token: &Token) -> Token {
        token.with_pin(self.pin.as_deref())
    }

    /// Returns the paths of the self-signed certificate and its key, and creates them if needed. The key is never
    /// replaced, because tokens pin it. The certificate is regenerated if it lacks one of the master's names.
    fn ensure_self_signed_certificate(&self, home: &StateDirectory) -> anyhow::Result<(PathBuf, PathBuf)> {
        let certificate = home.path().join("certificate.pem");
        let key = home.path().join("key.pem");
        let mut names = vec![self.host.clone(), get_host_name(), "localhost".into()];
        names.extend([self.address, self.local_address()].map(|address| address.ip().to_string()));
        names.retain(|name| ServerName::try_from(name.as_str()).is_ok());
        if load_certified_key(&certificate, &key)
            .is_ok_and(|existing| names.iter().all(|name| is_valid_for_name(&existing.cert[0], name)))
        {
            return Ok((certificate, key));
        }
        if !key.exists() {
            write_private_file(home, &key, rcgen::KeyPair::generate()?.serialize_pem().trim_end())?;
        }
        let describe_corrupt_key =
            || format!("{} is damaged; restore it, or remove it and issue new tokens", key.display());
        let key_pair = rcgen::KeyPair::from_pem(&fs::read_to_string(&key)?).with_context(describe_corrupt_key)?;
        let mut parameters = rcgen::CertificateParams::new(names)?;
        parameters.distinguished_name.push(rcgen::DnType::CommonName, "Firesteel master");
        write_private_file(home, &certificate, parameters.self_signed(&key_pair)?.pem().trim_end())?;
        Ok((certificate, key))
    }
}

fn is_valid_for_name(certificate: &CertificateDer, name: &str) -> bool {
    let parsed = ParsedCertificate::try_from(certificate).ok().zip(ServerName::try_from(name).ok());
    parsed.is_some_and(|(certificate, name)| rustls::client::verify_server_name(&certificate, &name).is_ok())
}

fn load_certified_key(certificate: &Path, key: &Path) -> anyhow::Result<CertifiedKey> {
    let chain = CertificateDer::pem_file_iter(certificate).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let chain = chain.with_context(|| format!("cannot read {} as PEM", certificate.display()))?;
    ensure!(!chain.is_empty(), "{} holds no certificate; give one in PEM form", certificate.display());
    let private_key = PrivateKeyDer::from_pem_file(key)
        .with_context(|| format!("cannot read {} as a private key in PEM form, without a password", key.display()))?;
    CertifiedKey::from_der(chain, private_key, &tls::create_provider()).with_context(|| {
        format!("{} is not the key of the first certificate in {}", key.display(), certificate.display())
    })
}

/// Returns a non-loopback address of a running interface, preferring IPv4.
fn find_external_address(bind: IpAddr) -> anyhow::Result<IpAddr> {
    let running_interfaces =
        nix::ifaddrs::getifaddrs()?.filter(|entry| entry.flags.contains(nix::net::if_::InterfaceFlags::IFF_RUNNING));
    let addresses = running_interfaces.filter_map(|interface| {
        let address = interface.address?;
        let v6 = address
            .as_sockaddr_in6()
            .map(|entry| entry.ip())
            .filter(|ip| bind.is_ipv6() && !ip.is_unicast_link_local());
        address.as_sockaddr_in().map(|entry| IpAddr::from(entry.ip())).or(v6.map(IpAddr::from))
    });
    let first = addresses.filter(|ip| !ip.is_loopback()).min_by_key(IpAddr::is_ipv6);
    first.context("this host has no address but loopback; name the one that others call with --advertise")
}
