//! The server and client that transfer blocks between executors, one bounded window for each request.

use super::connection::Connection;
use crate::cancellation::unwind_if_cancelled;
use crate::messages::{BlockManagerId, ExecutorId};
use crate::storage::{BlockEntry, BlockManager, Chunk, Key};
use backon::{BlockingRetryable, ExponentialBuilder};
use bytes::Bytes;
use firesteel_protocol::Token;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use std::io::{self, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

/// The driver reports an unresponsive executor within seconds. This timeout is for a peer that the driver can reach and
/// this executor cannot.
const FETCH_TIMEOUT: Duration = Duration::from_secs(30);

/// How long a fetch is retried after its first failure. The first delay is short, because most failures are a dead
/// peer, which the driver reports at once, or a pooled connection that was reset.
const RETRY_TIMEOUT: Duration = Duration::from_secs(5);
const RETRY_BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(5))
    .with_max_delay(Duration::from_millis(500))
    .with_jitter()
    .without_max_times();

/// The size of the connection pool. Evicting the least recently used connection also closes those to dead peers.
const MAX_IDLE_CONNECTIONS: usize = 128;

/// Requests `bucket` of each chunk of the blocks `keys`, in order. The reply has at least one chunk, and more while
/// they fit `max_bytes`.
#[derive(Serialize, Deserialize)]
pub(crate) struct FetchRequest {
    pub keys: Vec<Key>,
    pub bucket: usize,
    /// The position in the first block, if part of it has been read.
    pub cursor: Option<ReadCursor>,
    pub max_bytes: usize,
}

#[derive(Serialize, Deserialize, Clone, Copy)]
pub(crate) struct ReadCursor {
    version: u64,
    chunk_index: usize,
}

/// A chunk, and the position of its block's next chunk if there is one.
pub(crate) type FetchedChunk = (Chunk, Option<ReadCursor>);

/// A block that is missing or corrupt, and the error message.
#[derive(Serialize, Deserialize)]
pub(crate) struct BlockUnavailable(pub Key, pub String);

/// The length, checksum and next position of each chunk. The chunks follow the reply without framing.
type FetchReply = Result<Vec<(usize, u32, Option<ReadCursor>)>, BlockUnavailable>;

impl FetchRequest {
    pub fn read_chunks(&self, blocks: &BlockManager) -> Result<Vec<FetchedChunk>, BlockUnavailable> {
        let read = |(key, BlockEntry { data, version, .. }, chunk_index)| {
            let chunk =
                if data.count_chunks() == 0 { Ok(Chunk::default()) } else { data.read_chunk(chunk_index, self.bucket) };
            let chunk = chunk.map_err(|error| {
                blocks.remove_block(key, version);
                BlockUnavailable(
                    key,
                    format!("block {key:?} in {} is corrupt: {error}", blocks.disk.directory.display()),
                )
            })?;
            Ok((
                chunk,
                (chunk_index + 1 < data.count_chunks()).then_some(ReadCursor { version, chunk_index: chunk_index + 1 }),
            ))
        };
        self.select_chunks(blocks)?.into_iter().map(read).collect()
    }

    /// Selects the chunks that fit `max_bytes`. All are prefetched before any is read, so that disk reads are
    /// concurrent.
    fn select_chunks(&self, blocks: &BlockManager) -> Result<Vec<(Key, BlockEntry, usize)>, BlockUnavailable> {
        let (mut selected, mut bytes, mut cursor) = (Vec::new(), 0, self.cursor);
        for &key in &self.keys {
            let entry = blocks.get(key).filter(|entry| cursor.is_none_or(|cursor| cursor.version == entry.version));
            let entry =
                entry.ok_or_else(|| BlockUnavailable(key, format!("the executor no longer holds block {key:?}")))?;
            if entry.data.count_chunks() == 0 {
                // An empty block is sent as one empty chunk, which marks its end.
                selected.push((key, entry, 0));
                continue;
            }
            for chunk_index in cursor.take().map_or(0, |cursor| cursor.chunk_index)..entry.data.count_chunks() {
                bytes += entry.data.prefetch_chunk(chunk_index, self.bucket);
                if bytes > self.max_bytes && !selected.is_empty() {
                    return Ok(selected);
                }
                selected.push((key, entry.clone(), chunk_index));
            }
        }
        Ok(selected)
    }
}

/// Serves one peer's requests until it closes the connection.
pub(crate) fn serve_blocks(blocks: &BlockManager, Connection { mut reader, mut writer }: Connection) -> io::Result<()> {
    loop {
        match reader.receive::<FetchRequest>()?.read_chunks(blocks) {
            Ok(chunks) => {
                let headers = chunks.iter().map(|(chunk, cursor)| (chunk.bytes.len(), chunk.checksum, *cursor));
                writer.write_buffered::<FetchReply>(&Ok(headers.collect()))?;
                chunks.iter().try_for_each(|(chunk, _)| writer.0.write_all(&chunk.bytes))?;
                writer.0.flush()?;
            }
            Err(error) => writer.send::<FetchReply>(&Err(error))?,
        }
    }
}

/// Fetches blocks from peers over pooled connections.
pub(crate) struct BlockClient {
    secret: Token,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    idle_connections: Vec<PeerConnection>,
    /// Every open socket, so that a blocked read from a lost peer can be interrupted.
    sockets: Vec<(ExecutorId, Weak<TcpStream>)>,
    lost_peers: BTreeSet<ExecutorId>,
}

struct PeerConnection {
    peer: BlockManagerId,
    connection: Connection,
    _socket: Arc<TcpStream>,
}

impl BlockClient {
    pub fn new(secret: Token) -> Self {
        Self { secret, state: Mutex::default() }
    }

    /// Sends `request` to `peer`. Retries on a new connection after an I/O error, unless the peer is lost or timed out.
    pub fn fetch(
        &self,
        peer: BlockManagerId,
        request: &FetchRequest,
    ) -> io::Result<Result<Vec<FetchedChunk>, BlockUnavailable>> {
        let mut first_failed_at = None;
        let should_retry = |error: &io::Error| {
            unwind_if_cancelled();
            let mut state = self.state.lock();
            // Whatever broke this connection has probably broken the peer's pooled ones too.
            state.idle_connections.retain(|pooled| pooled.peer.id != peer.id);
            let is_timeout = matches!(error.kind(), io::ErrorKind::TimedOut | io::ErrorKind::WouldBlock);
            let failing_for = first_failed_at.get_or_insert_with(Instant::now).elapsed();
            !is_timeout && failing_for < RETRY_TIMEOUT && !state.lost_peers.contains(&peer.id)
        };
        let log_retry =
            |error: &io::Error, delay| tracing::warn!(peer_id = peer.id.0, %error, ?delay, "retrying fetch");
        (|| self.fetch_once(peer, request)).retry(RETRY_BACKOFF).when(should_retry).notify(log_retry).call()
    }

    fn fetch_once(
        &self,
        peer: BlockManagerId,
        request: &FetchRequest,
    ) -> io::Result<Result<Vec<FetchedChunk>, BlockUnavailable>> {
        let mut pooled = self.acquire_connection(peer)?;
        pooled.connection.writer.send(request)?;
        let reply = match pooled.connection.reader.receive::<FetchReply>()? {
            Ok(headers) => {
                let mut payload =
                    Bytes::from(pooled.connection.reader.read_unframed(headers.iter().map(|header| header.0).sum())?);
                let split_chunk = |(length, checksum, cursor)| {
                    Ok((Chunk { bytes: payload.split_to(length), checksum }.verify_checksum()?, cursor))
                };
                Ok(headers.into_iter().map(split_chunk).collect::<io::Result<_>>()?)
            }
            Err(error) => Err(error),
        };
        let idle = &mut self.state.lock().idle_connections;
        idle.push(pooled);
        if idle.len() > MAX_IDLE_CONNECTIONS {
            idle.remove(0);
        }
        Ok(reply)
    }

    /// Fails all current and future fetches from `peer`.
    pub fn mark_peer_lost(&self, peer: ExecutorId) {
        let mut state = self.state.lock();
        state.lost_peers.insert(peer);
        state.idle_connections.retain(|pooled| pooled.peer.id != peer);
        let peer_sockets = state
            .sockets
            .iter()
            .filter(|(executor_id, _)| *executor_id == peer)
            .filter_map(|(_, socket)| socket.upgrade());
        peer_sockets.for_each(|socket| drop(socket.shutdown(Shutdown::Both)));
    }

    fn acquire_connection(&self, peer: BlockManagerId) -> io::Result<PeerConnection> {
        if let Some(idle_connection) =
            { self.state.lock().idle_connections.extract_if(.., |pooled| pooled.peer == peer).next() }
        {
            return Ok(idle_connection);
        }
        let stream = Connection::connect_tcp(peer.address)?;
        let (socket, mut state) = (Arc::new(stream.try_clone()?), self.state.lock());
        if state.lost_peers.contains(&peer.id) {
            return Err(io::Error::other(format!("executor {} was marked lost", peer.id)));
        }
        state.sockets.retain(|(_, socket)| socket.strong_count() > 0);
        state.sockets.push((peer.id, Arc::downgrade(&socket)));
        drop(state);
        let connection = Connection::authenticate_as_client(stream, peer.address, &self.secret)?;
        socket.set_read_timeout(Some(FETCH_TIMEOUT))?;
        Ok(PeerConnection { peer, connection, _socket: socket })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::messages::{BlockId, RddId};
    use crate::network::connection::Listener;
    use std::sync::atomic::{AtomicU32, Ordering};

    /// Starts a peer that closes its first `failure_count` connections, and every later one after one reply.
    fn start_unreliable_peer(secret: &Token, failure_count: u32) -> (Listener, BlockManagerId) {
        let connection_count = Arc::new(AtomicU32::new(0));
        let serve_once = move |mut connection: Connection| {
            if connection_count.fetch_add(1, Ordering::SeqCst) >= failure_count {
                connection.reader.receive::<FetchRequest>().unwrap();
                connection.writer.send::<FetchReply>(&Ok(vec![(0, 0, None)])).unwrap();
            }
        };
        let network = firesteel_protocol::NetworkSettings::default().resolve_addresses(None).unwrap();
        let listener = Listener::start(&network, secret.clone(), serve_once).unwrap();
        let peer = BlockManagerId { id: ExecutorId(1), address: listener.address() };
        (listener, peer)
    }

    fn create_request() -> FetchRequest {
        FetchRequest { keys: vec![Key::Cached(BlockId(RddId(0), 0), 0)], bucket: 0, cursor: None, max_bytes: 1 }
    }

    #[test]
    fn fetch_is_retried_after_failed_and_reset_connections() {
        let secret = Token::random();
        let (_listener, peer) = start_unreliable_peer(&secret, 2);
        let client = BlockClient::new(secret);
        // The second and third fetches start on a pooled connection that the peer has closed.
        for _ in 0..3 {
            assert_eq!(client.fetch(peer, &create_request()).unwrap().ok().map(|chunks| chunks.len()), Some(1));
        }
    }

    #[test]
    fn fetch_is_retried_when_a_slow_transfer_is_reset() {
        let secret = Token::random();
        let connection_count = Arc::new(AtomicU32::new(0));
        let serve_once = move |mut connection: Connection| {
            connection.reader.receive::<FetchRequest>().unwrap();
            if connection_count.fetch_add(1, Ordering::SeqCst) == 0 {
                std::thread::sleep(RETRY_TIMEOUT);
            } else {
                connection.writer.send::<FetchReply>(&Ok(vec![(0, 0, None)])).unwrap();
            }
        };
        let network = firesteel_protocol::NetworkSettings::default().resolve_addresses(None).unwrap();
        let listener = Listener::start(&network, secret.clone(), serve_once).unwrap();
        let peer = BlockManagerId { id: ExecutorId(1), address: listener.address() };
        let reply = BlockClient::new(secret).fetch(peer, &create_request()).unwrap();
        assert_eq!(reply.ok().map(|chunks| chunks.len()), Some(1));
    }

    #[test]
    fn fetch_from_lost_peer_fails() {
        let secret = Token::random();
        let (_listener, peer) = start_unreliable_peer(&secret, 0);
        let client = BlockClient::new(secret);
        client.mark_peer_lost(peer.id);
        assert_eq!(client.fetch(peer, &create_request()).err().unwrap().to_string(), "executor 1 was marked lost");
    }
}
