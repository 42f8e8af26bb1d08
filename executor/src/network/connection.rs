//! Authenticated, framed connections: driver to executor, and executor to executor.
//!
//! Each side proves that it knows the app's secret, without sending it, before any frame is decoded.
//! A connection is encrypted unless the listener's advertised address is a loopback address.

use super::tls::{self, ReadHalf, Role, WriteHalf};
use crate::codec;
use aws_lc_rs::hmac;
use backon::{BlockingRetryable, ExponentialBuilder};
use firesteel_protocol::{Network, Token};
use serde::{Serialize, de::DeserializeOwned};
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const BUFFER_BYTES: usize = 64 << 10;
const MAX_READ_BYTES: usize = 1 << 20;
/// The likely cause of a failed `accept` is that no file descriptor is free, so it is retried until one is closed.
const ACCEPT_BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(5))
    .with_max_delay(Duration::from_millis(50))
    .with_jitter()
    .without_max_times();

/// A connection whose peer has proved that it knows the app's secret.
pub struct Connection {
    /// The receiving half.
    pub reader: FrameReader,
    /// The sending half.
    pub writer: FrameWriter,
}

impl Connection {
    /// Connects to a [`Listener`] of the same app.
    pub fn connect(address: SocketAddr, secret: &Token) -> io::Result<Self> {
        Self::authenticate_as_client(Self::connect_tcp(address)?, address, secret)
    }

    pub(crate) fn connect_tcp(address: SocketAddr) -> io::Result<TcpStream> {
        TcpStream::connect_timeout(&address, HANDSHAKE_TIMEOUT)
    }

    pub(crate) fn authenticate_as_client(
        stream: TcpStream,
        server_address: SocketAddr,
        secret: &Token,
    ) -> io::Result<Self> {
        Self::authenticate(stream, server_address, secret, Role::Client)
    }

    fn authenticate(stream: TcpStream, server_address: SocketAddr, secret: &Token, role: Role) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(HANDSHAKE_TIMEOUT))?;
        let (mut read_half, mut write_half) = if server_address.ip().is_loopback() {
            tls::split_plaintext(stream)
        } else {
            tls::split_encrypted(stream, secret, role)
        }?;
        let (local_nonce, mut remote_nonce) = (uuid::Uuid::new_v4().into_bytes(), [0; 16]);
        write_half.write_all(&local_nonce)?;
        read_half.read_exact(&mut remote_nonce)?;

        let (other_role, nonces) = match role {
            Role::Client => (Role::Server, [local_nonce, remote_nonce]),
            Role::Server => (Role::Client, [remote_nonce, local_nonce]),
        };
        let key = hmac::Key::new(hmac::HMAC_SHA256, secret.reveal().as_bytes());
        // Each side signs its own role, so that neither can echo the other's proof.
        let create_signed_message = |signer: Role| [&[signer as u8], nonces.as_flattened()].concat();
        let mut proof = [0; 32];
        write_half.write_all(hmac::sign(&key, &create_signed_message(role)).as_ref())?;
        read_half.read_exact(&mut proof)?;
        if hmac::verify(&key, &create_signed_message(other_role), &proof).is_err() {
            return Err(io::Error::new(io::ErrorKind::PermissionDenied, "the peer does not know this app's secret"));
        }

        write_half.socket.set_read_timeout(None)?;
        let reader = FrameReader(BufReader::with_capacity(BUFFER_BYTES, read_half));
        Ok(Self { reader, writer: FrameWriter(BufWriter::with_capacity(BUFFER_BYTES, write_half)) })
    }
}

/// The receiving half of a connection.
pub struct FrameReader(BufReader<ReadHalf>);

impl FrameReader {
    /// Waits for the next message.
    pub fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        let length = self.read_frame_length()?;
        codec::decode(&self.read_unframed(length)?).map_err(io::Error::other)
    }

    fn read_frame_length(&mut self) -> io::Result<usize> {
        let mut length = [0; 8];
        self.0.read_exact(&mut length)?;
        Ok(u64::from_le_bytes(length) as usize)
    }

    /// Waits for the next message like [`receive`](Self::receive). While one takes longer than `interval` to arrive,
    /// it calls `report_progress` about that often, but only when bytes have arrived.
    pub fn receive_with_progress<T: DeserializeOwned>(
        &mut self,
        interval: Duration,
        mut report_progress: impl FnMut(),
    ) -> io::Result<T> {
        let length = self.read_frame_length()?;
        let mut frame = allocate_buffer(length)?;
        let mut filled_bytes = 0;
        let mut reported_at = Instant::now();
        while filled_bytes < length {
            // Zeroing only the part that the next read fills keeps a large frame from delaying the first report.
            frame.resize(length.min(filled_bytes + MAX_READ_BYTES), 0);
            match self.0.read(&mut frame[filled_bytes..]) {
                Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
                Ok(byte_count) => filled_bytes += byte_count,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                Err(error) => return Err(error),
            }
            if filled_bytes < length && reported_at.elapsed() >= interval {
                reported_at = Instant::now();
                report_progress();
            }
        }
        codec::decode(&frame).map_err(io::Error::other)
    }

    /// Reads `length` bytes that were sent without a frame header.
    pub(crate) fn read_unframed(&mut self, length: usize) -> io::Result<Vec<u8>> {
        let mut bytes = allocate_buffer(length)?;
        let buffered = self.0.buffer().len().min(length);
        self.0.by_ref().take(buffered as u64).read_to_end(&mut bytes)?;
        let remaining_bytes = (length - buffered) as u64;
        match self.0.get_mut() {
            // Reading from the socket directly avoids zeroing the buffer first.
            ReadHalf::Plain(socket) if remaining_bytes >= BUFFER_BYTES as u64 => {
                socket.take(remaining_bytes).read_to_end(&mut bytes)
            }
            _ => self.0.by_ref().take(remaining_bytes).read_to_end(&mut bytes),
        }?;
        if bytes.len() == length { Ok(bytes) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
    }
}

/// Returns an empty buffer with a capacity of `length`. A peer chooses `length`, so a failed allocation is an error and
/// does not abort the process.
fn allocate_buffer(length: usize) -> io::Result<Vec<u8>> {
    let mut buffer = Vec::new();
    buffer.try_reserve_exact(length)?;
    Ok(buffer)
}

/// The sending half of a connection.
pub struct FrameWriter(pub(crate) BufWriter<WriteHalf>);

impl FrameWriter {
    pub(crate) fn write_buffered<T: Serialize>(&mut self, message: &T) -> io::Result<()> {
        let frame = codec::encode(message).map_err(io::Error::other)?;
        self.0.write_all(&(frame.len() as u64).to_le_bytes())?;
        self.0.write_all(&frame)
    }

    /// Sends one message, and flushes it.
    pub fn send<T: Serialize>(&mut self, message: &T) -> io::Result<()> {
        self.write_buffered(message)?;
        self.0.flush()
    }

    /// Sends from `queue` on a thread, so that senders never wait for the peer and bursts share one write.
    /// The connection closes when the last sender is dropped.
    pub fn spawn_forwarder<T: Serialize + Send + 'static>(mut self, queue: mpsc::Receiver<T>) {
        thread::spawn(move || {
            while let Ok(first) = queue.recv() {
                let mut burst = std::iter::once(first).chain(queue.try_iter());
                if burst.try_for_each(|message| self.write_buffered(&message)).and_then(|()| self.0.flush()).is_err() {
                    break;
                }
            }
            let _ = self.0.get_ref().socket.shutdown(Shutdown::Both);
        });
    }
}

/// A listening socket, which is closed on drop.
pub struct Listener {
    socket: TcpListener,
    address: SocketAddr,
    is_closed: Arc<AtomicBool>,
}

impl Listener {
    /// Calls `serve` on a new thread for each client that proves that it knows `secret`.
    pub fn start(
        network: &Network,
        secret: Token,
        serve: impl Fn(Connection) + Clone + Send + 'static,
    ) -> io::Result<Self> {
        let (socket, address) = network.listen()?;
        let listener = Self { socket: socket.try_clone()?, address, is_closed: Arc::default() };
        let is_closed = listener.is_closed.clone();
        thread::spawn(move || {
            let is_open = || !is_closed.load(Ordering::SeqCst);
            while let Ok((stream, _)) = (|| socket.accept()).retry(ACCEPT_BACKOFF).when(|_| is_open()).call()
                && is_open()
            {
                let secret = secret.clone();
                let serve = serve.clone();
                // If no thread can be spawned, this connection is dropped and the listener continues.
                let _ = thread::Builder::new()
                    .spawn(move || Connection::authenticate(stream, address, &secret, Role::Server).map(serve));
            }
        });
        Ok(listener)
    }

    /// Returns the advertised address.
    pub fn address(&self) -> SocketAddr {
        self.address
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.is_closed.store(true, Ordering::SeqCst);
        // This wakes the accepting thread.
        let _ = rustix::net::shutdown(&self.socket, rustix::net::Shutdown::Both);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn start_echo_server(secret: &Token) -> Listener {
        let serve = |mut connection: Connection| {
            let text: String = connection.reader.receive().unwrap();
            connection.writer.send(&text).unwrap();
        };
        Listener::start(
            &firesteel_protocol::NetworkSettings::default().resolve_addresses(None).unwrap(),
            secret.clone(),
            serve,
        )
        .unwrap()
    }

    #[test]
    fn only_client_with_secret_is_served() {
        let secret = Token::random();
        let listener = start_echo_server(&secret);

        let mut connection = Connection::connect(listener.address(), &secret).unwrap();
        connection.writer.send(&"hello").unwrap();
        assert_eq!(connection.reader.receive::<String>().unwrap(), "hello");

        let error = Connection::connect(listener.address(), &Token::random()).err().unwrap();
        assert_eq!(error.kind(), io::ErrorKind::PermissionDenied);
    }

    #[test]
    fn frame_that_cannot_be_allocated_is_an_error() {
        let secret = Token::random();
        let send_headers = |mut connection: Connection| {
            connection.writer.send(&"x".repeat(3 * MAX_READ_BYTES)).unwrap();
            connection.writer.0.write_all(&(1_u64 << 62).to_le_bytes().repeat(2)).unwrap();
            connection.writer.0.flush().unwrap();
        };
        let network = firesteel_protocol::NetworkSettings::default().resolve_addresses(None).unwrap();
        let listener = Listener::start(&network, secret.clone(), send_headers).unwrap();
        let mut reader = Connection::connect(listener.address(), &secret).unwrap().reader;

        let text: String = reader.receive_with_progress(Duration::MAX, || ()).unwrap();
        assert!(text == "x".repeat(3 * MAX_READ_BYTES));
        let error = reader.receive_with_progress::<String>(Duration::MAX, || ()).unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::OutOfMemory);
        assert_eq!(reader.receive::<String>().unwrap_err().kind(), io::ErrorKind::OutOfMemory);
    }

    #[test]
    fn reflected_proof_is_rejected() {
        let listener = start_echo_server(&Token::random());
        let mut stream = TcpStream::connect(listener.address()).unwrap();
        for length in [16, 32] {
            let mut received = vec![0; length];
            stream.read_exact(&mut received).unwrap();
            stream.write_all(&received).unwrap();
        }
        stream.set_read_timeout(Some(HANDSHAKE_TIMEOUT)).unwrap();
        assert_eq!(stream.read(&mut [0]).unwrap(), 0, "the listener should close the connection");
    }
}
