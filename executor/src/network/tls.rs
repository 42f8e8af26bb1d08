//! The byte stream of a connection: plaintext on loopback, and TLS otherwise.
//!
//! The server's key is derived from the app's secret, so only the app's own processes can present it.

use aws_lc_rs::hmac;
use firesteel_protocol::Token;
use firesteel_protocol::tls::{self, Trust};
use parking_lot::Mutex;
use rustls::pki_types::{PrivatePkcs8KeyDer, SubjectPublicKeyInfoDer};
use rustls::server::AlwaysResolvesServerRawPublicKeys;
use rustls::sign::{CertifiedKey, SigningKey};
use rustls::{ClientConnection, ServerConnection};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::sync::Arc;

/// The bytes that precede an Ed25519 seed in PKCS #8 (RFC 8410, section 7).
const ED25519_PKCS8_PREFIX: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";
const READ_BUFFER_BYTES: usize = 256 << 10;
/// The value of `TCP_USER_TIMEOUT`. An unreachable host sends no reset, and by default TCP retransmits for 15 minutes.
const TCP_USER_TIMEOUT_MILLIS: u32 = 60_000;

/// The side of a connection.
#[derive(Clone, Copy)]
pub(crate) enum Role {
    Client,
    Server,
}

/// The TLS state that the read and write halves share. Neither half blocks on the socket while it holds the lock.
type Session = Arc<Mutex<rustls::Connection>>;

pub(crate) enum ReadHalf {
    Plain(TcpStream),
    Encrypted(BufReader<TcpStream>, Session),
}

pub(crate) struct WriteHalf {
    pub socket: TcpStream,
    session: Option<Session>,
    tls_records: Vec<u8>,
}

pub(crate) fn split_plaintext(socket: TcpStream) -> io::Result<(ReadHalf, WriteHalf)> {
    Ok((ReadHalf::Plain(socket.try_clone()?), WriteHalf { socket, session: None, tls_records: Vec::new() }))
}

pub(crate) fn split_encrypted(mut socket: TcpStream, secret: &Token, role: Role) -> io::Result<(ReadHalf, WriteHalf)> {
    rustix::net::sockopt::set_tcp_user_timeout(&socket, TCP_USER_TIMEOUT_MILLIS)?;
    let (key, public_key) = derive_key_pair(secret);
    let session = match role {
        Role::Client => {
            let config = Trust::RawPublicKey(tls::compute_pin(&public_key)).into_config();
            ClientConnection::new(Arc::new(config), socket.peer_addr()?.ip().into()).map(rustls::Connection::from)
        }
        Role::Server => {
            let identity = Arc::new(CertifiedKey::new(vec![public_key.to_vec().into()], key));
            ServerConnection::new(tls::create_server_config(AlwaysResolvesServerRawPublicKeys::new(identity)))
                .map(Into::into)
        }
    };
    let mut session = session.map_err(io::Error::other)?;
    session.complete_io(&mut socket)?;
    let (reader, session) =
        (BufReader::with_capacity(READ_BUFFER_BYTES, socket.try_clone()?), Arc::new(Mutex::new(session)));
    Ok((
        ReadHalf::Encrypted(reader, session.clone()),
        WriteHalf { socket, session: Some(session), tls_records: Vec::new() },
    ))
}

fn derive_key_pair(secret: &Token) -> (Arc<dyn SigningKey>, SubjectPublicKeyInfoDer<'static>) {
    let seed = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, secret.reveal().as_bytes()), b"the listener's key");
    let document = PrivatePkcs8KeyDer::from([ED25519_PKCS8_PREFIX, seed.as_ref()].concat());
    let key = tls::create_provider()
        .key_provider
        .load_private_key(document.into())
        .expect("any 32 bytes are a valid Ed25519 seed");
    let public_key = key.public_key().expect("an Ed25519 key has a public key").into_owned();
    (key, public_key)
}

impl Read for ReadHalf {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let (socket, session) = match self {
            Self::Plain(socket) => return socket.read(buffer),
            Self::Encrypted(socket, session) => (socket, session),
        };
        loop {
            match session.lock().reader().read(buffer) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                result => return result,
            }
            let (mut tls_records, mut session) = (socket.fill_buf()?, session.lock());
            let byte_count = session.read_tls(&mut tls_records)?;
            socket.consume(byte_count);
            session.process_new_packets().map_err(io::Error::other)?;
        }
    }
}

impl Write for WriteHalf {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let Some(session) = &self.session else { return self.socket.write(bytes) };
        let mut session = session.lock();
        let byte_count = session.writer().write(bytes)?;
        self.tls_records.clear();
        while session.wants_write() {
            session.write_tls(&mut self.tls_records)?;
        }
        drop(session);
        self.socket.write_all(&self.tls_records).map(|()| byte_count)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::{net::TcpListener, thread};

    fn connect_pair(client_secret: &Token, server_secret: &Token) -> io::Result<[(ReadHalf, WriteHalf); 2]> {
        let listening_socket = TcpListener::bind("127.0.0.1:0")?;
        let (client, server) = (TcpStream::connect(listening_socket.local_addr()?)?, listening_socket.accept()?.0);
        thread::scope(|scope| {
            let server = scope.spawn(|| split_encrypted(server, server_secret, Role::Server));
            Ok([split_encrypted(client, client_secret, Role::Client)?, server.join().unwrap()?])
        })
    }

    #[test]
    fn concurrent_large_writes_in_both_directions_succeed() {
        let (secret, sent) = (Token::random(), &Vec::from_iter((0..8_000_003_u32).map(|n| (n % 251) as u8)));
        thread::scope(|scope| {
            for (mut read_half, mut write_half) in connect_pair(&secret, &secret).unwrap() {
                scope.spawn(move || write_half.write_all(sent).unwrap());
                scope.spawn(move || {
                    let mut received = vec![0; sent.len()];
                    read_half.read_exact(&mut received).unwrap();
                    assert!(received == *sent);
                });
            }
        });
    }

    #[test]
    fn server_with_wrong_secret_is_rejected() {
        let error = connect_pair(&Token::random(), &Token::random()).err().unwrap();
        assert!(error.to_string().contains("invalid peer certificate"), "{error}");
    }
}
