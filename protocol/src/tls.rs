//! TLS 1.3 configuration. A client authenticates the server by a pinned key, or by a certificate authority that the
//! system trusts.

use aws_lc_rs::digest::{SHA256, digest};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{CryptoProvider, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{CertificateDer, ServerName, SubjectPublicKeyInfoDer, UnixTime};
use rustls::server::{ParsedCertificate, ResolvesServerCert};
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, Error, ServerConfig, SignatureScheme};
use std::sync::Arc;

pub(crate) const PIN_DIGITS: usize = 32;

/// Returns the cryptography provider. It is always passed explicitly, because an app's other crates may leave rustls
/// without a default provider.
pub fn create_provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::aws_lc_rs::default_provider())
}

/// Returns the pin of the public key `key`: the first half of its SHA-256, in hex.
pub fn compute_pin(key: &SubjectPublicKeyInfoDer) -> String {
    crate::program::encode_hex(&digest(&SHA256, key).as_ref()[..PIN_DIGITS / 2])
}

/// Which servers a client accepts.
#[derive(Debug)]
pub enum Trust {
    /// A server whose certificate has the pinned key, under any name, or is signed by an authority that the system
    /// trusts.
    Certificate(Option<String>),
    /// A server that presents the pinned raw public key, with no certificate (RFC 7250).
    RawPublicKey(String),
}

impl Trust {
    /// Returns the client configuration.
    pub fn into_config(self) -> ClientConfig {
        let builder = ClientConfig::builder_with_provider(create_provider()).with_safe_default_protocol_versions();
        builder
            .expect("the provider supports TLS 1.3")
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(self))
            .with_no_client_auth()
    }

    fn extract_public_key<'a>(&self, certificate: &'a CertificateDer) -> Result<SubjectPublicKeyInfoDer<'a>, Error> {
        match self {
            Self::Certificate(_) => Ok(ParsedCertificate::try_from(certificate)?.subject_public_key_info()),
            Self::RawPublicKey(_) => Ok(certificate.as_ref().into()),
        }
    }
}

/// Creates a server configuration without client certificates. Clients authenticate at the application layer.
pub fn create_server_config(identity: impl ResolvesServerCert + 'static) -> Arc<ServerConfig> {
    let builder =
        ServerConfig::builder_with_provider(create_provider()).with_protocol_versions(&[&rustls::version::TLS13]);
    let mut config =
        builder.expect("the provider supports TLS 1.3").with_no_client_auth().with_cert_resolver(Arc::new(identity));
    config.send_tls13_tickets = 0;
    Arc::new(config)
}

impl ServerCertVerifier for Trust {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer,
        chain: &[CertificateDer],
        name: &ServerName,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let unknown_issuer = Error::from(CertificateError::UnknownIssuer);
        match (self, compute_pin(&self.extract_public_key(certificate)?)) {
            (Self::RawPublicKey(pinned) | Self::Certificate(Some(pinned)), actual) if *pinned == actual => {
                Ok(ServerCertVerified::assertion())
            }
            (Self::RawPublicKey(_), _) => Err(unknown_issuer),
            (Self::Certificate(_), _) => {
                let system_verifier =
                    rustls_platform_verifier::Verifier::new(create_provider()).map_err(|_| unknown_issuer)?;
                system_verifier.verify_server_cert(certificate, chain, name, ocsp, now)
            }
        }
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Err(rustls::PeerIncompatible::Tls12NotOfferedOrEnabled.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let algorithms = &create_provider().signature_verification_algorithms;
        verify_tls13_signature_with_raw_key(message, &self.extract_public_key(certificate)?, signature, algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        create_provider().signature_verification_algorithms.supported_schemes()
    }

    fn requires_raw_public_keys(&self) -> bool {
        matches!(self, Self::RawPublicKey(_))
    }
}

/// Seeds the random number generator on a background thread. Seeding takes about 40 ms, which then overlaps with
/// hashing the program.
pub(crate) fn seed_rng_in_background() {
    static STARTED: std::sync::Once = std::sync::Once::new();
    STARTED.call_once(|| drop(std::thread::Builder::new().spawn(|| aws_lc_rs::rand::fill(&mut [0]))));
}
