//! Accepts connections, and serves each with TLS, timeouts and an entry in the [`ConnectionTable`].
//!
//! `axum::serve` and `axum-server` can neither close one chosen connection nor vary the idle timeout by connection, and
//! tower's limits count requests regardless of their owner. The accept loop is therefore written here.

use super::ApiError;
use super::connection_table::{ConnectionId, ConnectionOwner, ConnectionTable, ConnectionUsage};
use axum::body::Body;
use axum::extract::{ConnectInfo, Request};
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::serve::Listener;
use axum::{Extension, Router};
use http_body_util::BodyExt;
use hyper::rt::{Sleep, Timer};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use parking_lot::Mutex;
use rustix::net::sockopt;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{io, net::SocketAddr, pin::Pin, sync::Arc};
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;
use tokio_rustls::{TlsAcceptor, server::TlsStream};
use tokio_util::{either::Either, sync::CancellationToken};
use tower::ServiceBuilder;
use tower_http::timeout::{TimeoutBody, TimeoutError};

const MAX_CONNECTIONS: u64 = 16_384;
const MAX_HEADER_BYTES: usize = 64 << 10;
/// The limit for a TLS handshake, for the next request's headers, and for a pause within a request body.
const READ_TIMEOUT: Duration = Duration::from_secs(30);
/// The limit for the next request's headers after a Mesos call. pymesos loses a call if its idle connection was closed.
const MESOS_IDLE_TIMEOUT: Duration = Duration::from_secs(365 * 24 * 3600);
/// How long a peer may accept no byte of a response, or leave keepalive probes unanswered.
const WRITE_TIMEOUT: Duration = Duration::from_secs(600);
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(60);
/// The first byte that a TLS client sends, and that no HTTP method starts with.
const TLS_HANDSHAKE: u8 = 22;

type Stream = Either<TcpStream, Box<TlsStream<TcpStream>>>;

/// The client's end of a connection.
#[derive(Clone, Copy)]
pub struct Peer {
    pub address: SocketAddr,
    pub is_encrypted: bool,
}

/// A response extension that marks an event stream.
#[derive(Clone)]
pub(super) struct Subscription;

/// A request extension: the connection that carries the request.
pub struct Connection {
    id: ConnectionId,
    table: Arc<Mutex<ConnectionTable>>,
    /// Whether the connection's latest request was an accepted call to a Mesos API.
    is_mesos_client: AtomicBool,
}

impl Connection {
    /// Counts this connection against the authenticated `owner` of its request, or rejects the request with 503.
    pub fn admit_request(&self, owner: ConnectionOwner, usage: ConnectionUsage) -> Result<(), ApiError> {
        if self.table.lock().admit_request(self.id, owner, usage) { Ok(()) } else { Err(create_overload_error()) }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.table.lock().remove(self.id);
    }
}

fn create_overload_error() -> ApiError {
    let message =
        "the server has too many connections, and this token holds its share of them; close some, and try again";
    ApiError(StatusCode::SERVICE_UNAVAILABLE, message.into())
}

/// Serves `routes` until the future is dropped.
pub(super) async fn accept_connections(mut listener: TcpListener, tls: Option<TlsAcceptor>, routes: Router) {
    let routes =
        routes.layer(middleware::from_fn(limit_body_pauses)).layer(middleware::from_fn(track_connection_usage));
    let table = Arc::new(Mutex::new(ConnectionTable::new(compute_connection_limit())));
    loop {
        let (stream, address) = Listener::accept(&mut listener).await;
        let eviction = CancellationToken::new();
        let id = table.lock().insert(address.ip(), eviction.clone());
        let connection = Arc::new(Connection { id, table: table.clone(), is_mesos_client: AtomicBool::new(false) });
        let serving = serve_connection(stream, address, tls.clone(), routes.clone(), connection);
        tokio::spawn(eviction.run_until_cancelled_owned(serving));
        // Before the next accept, this connection reads its request and an evicted one closes its socket.
        tokio::task::yield_now().await;
    }
}

/// Raises the soft limit on open files, which is usually 1,024, and returns a quarter of it: a request may need several
/// file descriptors in addition to its socket.
fn compute_connection_limit() -> usize {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum.map(|hard| hard.min(4 * MAX_CONNECTIONS)), maximum });
    let file_limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    (file_limit / 4).min(MAX_CONNECTIONS) as usize
}

async fn serve_connection(
    stream: TcpStream,
    address: SocketAddr,
    tls: Option<TlsAcceptor>,
    routes: Router,
    connection: Arc<Connection>,
) -> io::Result<()> {
    // An event is one small write, which Nagle's algorithm would delay until the previous one is acknowledged.
    stream.set_nodelay(true)?;
    sockopt::set_socket_keepalive(&stream, true)?;
    // Some sandboxed kernels lack these options. The connection limit holds without them.
    let _ = sockopt::set_tcp_keepidle(&stream, KEEPALIVE_INTERVAL);
    let _ = sockopt::set_tcp_user_timeout(&stream, WRITE_TIMEOUT.as_millis() as u32);
    let stream = match tls {
        Some(tls) => timeout(READ_TIMEOUT, negotiate_tls(stream, tls)).await??,
        None => Either::Left(stream),
    };
    let peer = Peer { address, is_encrypted: matches!(stream, Either::Right(_)) };
    let mut builder = http1::Builder::new();
    builder.timer(HeaderTimer(connection.clone())).header_read_timeout(READ_TIMEOUT).max_header_size(MAX_HEADER_BYTES);
    let service =
        ServiceBuilder::new().layer(Extension(ConnectInfo(peer))).layer(Extension(connection)).service(routes);
    builder.serve_connection(TokioIo::new(stream), TowerToHyperService::new(service)).await.map_err(io::Error::other)
}

async fn negotiate_tls(mut stream: TcpStream, tls: TlsAcceptor) -> io::Result<Stream> {
    const PLAINTEXT_ERROR: &str = "HTTP/1.1 400 Bad Request\r\nconnection: close\r\ncontent-type: application/json\r\n\r\n\
                                   {\"error\":\"from another host, call this master with https://\"}";
    let mut first_byte = [0];
    stream.peek(&mut first_byte).await?;
    if first_byte == [TLS_HANDSHAKE] {
        return Ok(Either::Right(Box::new(tls.accept(stream).await?)));
    } else if stream.peer_addr()?.ip().to_canonical().is_loopback() {
        return Ok(Either::Left(stream));
    }
    stream.write_all(PLAINTEXT_ERROR.as_bytes()).await?;
    stream.shutdown().await?;
    // Closing a socket with unread bytes would reset the connection, and the client would lose the response.
    tokio::io::copy(&mut stream, &mut tokio::io::sink()).await?;
    Err(io::ErrorKind::PermissionDenied.into())
}

/// Records in the table whether `connection` carries an event stream, and marks it idle when its response is complete.
async fn track_connection_usage(
    Extension(connection): Extension<Arc<Connection>>,
    request: Request,
    next: Next,
) -> Response {
    let mut response = next.run(request).await;
    let is_subscription = response.extensions().get::<Subscription>().is_some();
    if is_subscription && !connection.table.lock().admit_subscription(connection.id) {
        response = create_overload_error().into_response();
    }
    if response.status() == StatusCode::SERVICE_UNAVAILABLE {
        response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    }
    // Only the Mesos APIs respond with 202, and only to a subscribed framework or executor.
    connection.is_mesos_client.store(response.status() == StatusCode::ACCEPTED, Ordering::Relaxed);
    let completion_guard = std::mem::DropGuard::new((), move |()| connection.table.lock().mark_idle(connection.id));
    response.map(|body| {
        Body::new(body.map_err(move |error| {
            let _dropped_with_the_body = &completion_guard;
            error
        }))
    })
}

/// Responds with 408 if no part of the request's body arrives for `READ_TIMEOUT`.
async fn limit_body_pauses(request: Request, next: Next) -> Result<Response, ApiError> {
    let has_timed_out = Arc::new(AtomicBool::new(false));
    let timeout_flag = has_timed_out.clone();
    let record_timeout = move |error: axum::BoxError| {
        timeout_flag.fetch_or(error.is::<TimeoutError>(), Ordering::Relaxed);
        error
    };
    let request = request.map(|body| Body::new(TimeoutBody::new(READ_TIMEOUT, body).map_err(record_timeout)));
    let response = next.run(request).await;
    if has_timed_out.load(Ordering::Relaxed) {
        let message = format!("no part of the request body arrived for {} s; send it again", READ_TIMEOUT.as_secs());
        return Err(ApiError(StatusCode::REQUEST_TIMEOUT, message));
    }
    Ok(response)
}

/// The timer of hyper's header timeout, which also covers the idle time between two requests.
struct HeaderTimer(Arc<Connection>);

impl Timer for HeaderTimer {
    fn sleep(&self, duration: Duration) -> Pin<Box<dyn Sleep>> {
        self.sleep_until(Instant::now() + duration)
    }

    fn sleep_until(&self, deadline: Instant) -> Pin<Box<dyn Sleep>> {
        if self.0.is_mesos_client.load(Ordering::Relaxed) {
            TokioTimer::new().sleep(MESOS_IDLE_TIMEOUT)
        } else {
            TokioTimer::new().sleep_until(deadline)
        }
    }
}
