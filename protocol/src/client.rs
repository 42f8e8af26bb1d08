//! The HTTP client for masters and agents.

use crate::api::{App, ErrorBody, LOG_START_HEADER, LogOptions, LogStream, StdinChunk, StdinPosition, Submission};
use crate::mesos::scheduler::STREAM_ID_HEADER;
use crate::tls::Trust;
use crate::{AppId, ProgramHash, Size, Token, recordio};
use backon::ExponentialBuilder;
use bytes::{Bytes, BytesMut};
use futures_util::Stream;
use reqwest::{Body, Method, RequestBuilder, Response, StatusCode};
use serde::{Serialize, de::DeserializeOwned};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::{fs::File, marker::PhantomData, time::Duration};

/// The master's default port.
pub const MASTER_PORT: u16 = 5050;
/// The size limit of an uploaded program or file.
pub const MAX_UPLOAD_BYTES: usize = 2 << 30;
/// The unlimited delays between the retries of a request. The jitter spreads out the clients of a restarted master. It
/// at most doubles a delay, so every client is back within half a second.
pub const RETRY_BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(50))
    .with_max_delay(Duration::from_millis(250))
    .with_jitter()
    .without_max_times();
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a server may take to start a response, except to a long poll, and to send each further chunk of it.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(30);
/// The timeout of a request grows with its body, at this rate. TCP's own timeout detects a dead peer sooner.
const MIN_BYTES_PER_SECOND: u64 = 1 << 10;
/// Shorter than the 30 s after which a server closes an idle connection, so that no request races with that.
const POOL_IDLE_TIMEOUT: Duration = Duration::from_secs(20);
const UPLOAD_CHUNK_BYTES: u64 = 256 << 10;

/// Why a request failed. Each message is one line, and most include a hint.
#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    /// No master is known.
    #[error("no cluster is running from {}; start one with `firesteel up`, or set FIRESTEEL_MASTER", .0.display())]
    NoCluster(PathBuf),
    /// The connection could not be established.
    #[error("no cluster is reachable at {0} ({1}); start one with `firesteel up`, or correct FIRESTEEL_MASTER")]
    Unreachable(String, String),
    /// The address is not a valid URL or `host:port`.
    #[error("{0} is not a master's address; set FIRESTEEL_MASTER to host:port, or unset it to work on this machine")]
    InvalidAddress(String),
    /// The token would be sent unencrypted to another host.
    #[error("{0} is neither encrypted nor on this machine; set FIRESTEEL_MASTER to host:port, or to an https:// URL")]
    Unencrypted(String),
    /// The server's certificate was not accepted.
    #[error(
        "cannot verify that {0} is your cluster ({1}); FIRESTEEL_TOKEN is missing, truncated or issued for another key. \
         Set it to a complete token of this cluster, or set SSL_CERT_FILE to the cluster's certificate"
    )]
    Untrusted(String, String),
    /// The token is missing or wrong.
    #[error(
        "the cluster at {0} does not accept this token; set FIRESTEEL_TOKEN to what `firesteel token` prints there"
    )]
    Unauthorized(String),
    /// The server returned this error status and message.
    #[error("{1}")]
    ErrorResponse(StatusCode, String),
    /// The connection failed or timed out, or the response was malformed.
    #[error("lost the connection to {0} ({1}); check that the cluster is still running")]
    ConnectionLost(String, String),
    /// A file could not be read for upload.
    #[error("cannot read {}: {}", .0.display(), .1)]
    UnreadableFile(PathBuf, io::Error),
    /// A file exceeds [`MAX_UPLOAD_BYTES`].
    #[error(
        "cannot upload {}: it has {} bytes, and the limit is {}; strip it, or put it on s3:// or a shared disk",
        .0.display(), .1, Size(MAX_UPLOAD_BYTES as u64)
    )]
    TooLarge(PathBuf, u64),
}

impl ClientError {
    /// Whether a retry of the request may succeed, for example because the server is restarting.
    pub fn is_transient(&self) -> bool {
        matches!(
            self,
            Self::Unreachable(..)
                | Self::ConnectionLost(..)
                | Self::ErrorResponse(StatusCode::SERVICE_UNAVAILABLE | StatusCode::REQUEST_TIMEOUT, _)
        )
    }
}

type Result<T> = std::result::Result<T, ClientError>;

/// A connection pool for one server, with the caller's token.
#[derive(Clone, Debug)]
pub struct Client {
    http: reqwest::Client,
    url: String,
    is_remote_plaintext: bool,
    token: Option<Token>,
}

/// Whether requests to `url` would leave this machine unencrypted.
fn is_remote_plaintext(url: &str) -> bool {
    let is_local = |host: &str| {
        host == "localhost" || host.trim_matches(['[', ']']).parse().is_ok_and(|ip: std::net::IpAddr| ip.is_loopback())
    };
    reqwest::Url::parse(url).is_ok_and(|url| url.scheme() == "http" && !url.host_str().is_some_and(is_local))
}

/// Whether `error` was caused by an invalid certificate. An `io::Error` is unwrapped explicitly, because its `source`
/// skips the error that it wraps.
fn is_certificate_error(error: &(dyn std::error::Error + 'static)) -> bool {
    let wrapped = error.downcast_ref::<io::Error>().and_then(io::Error::get_ref).map(|inner| inner as _);
    matches!(error.downcast_ref(), Some(rustls::Error::InvalidCertificate(_)))
        || wrapped.or(error.source()).is_some_and(is_certificate_error)
}

impl Client {
    /// Creates a client for `address`: a URL, or `host:port`, which uses HTTPS unless the host is a loopback address.
    /// The port defaults to [`MASTER_PORT`].
    pub fn new(address: &str, token: Option<Token>) -> Self {
        let address = address.trim().trim_end_matches('/');
        let has_port = address.rsplit(']').next().is_some_and(|rest| rest.contains(':'));
        let address =
            &if has_port || address.contains('/') { address.into() } else { format!("{address}:{MASTER_PORT}") };
        let url = match format!("http://{address}") {
            _ if address.contains("://") => address.into(),
            http_url if is_remote_plaintext(&http_url) => format!("https://{address}"),
            http_url => http_url,
        };
        if url.starts_with("https:") {
            crate::tls::seed_rng_in_background();
        }
        let trust = Trust::Certificate(token.as_ref().and_then(Token::get_pin).map(String::from));
        let builder =
            reqwest::Client::builder().no_proxy().connect_timeout(CONNECT_TIMEOUT).pool_idle_timeout(POOL_IDLE_TIMEOUT);
        let http = builder
            .tls_backend_preconfigured(trust.into_config())
            .build()
            .expect("a client with preconfigured TLS always builds");
        Self { http, is_remote_plaintext: is_remote_plaintext(&url), url, token }
    }

    /// The server's URL, without a trailing slash.
    pub fn url(&self) -> &str {
        &self.url
    }

    pub(crate) fn get_host(&self) -> String {
        reqwest::Url::parse(&self.url).ok().and_then(|url| url.host_str().map(String::from)).unwrap_or_default()
    }

    /// Builds a request with the bearer token.
    fn build_request(&self, method: Method, path: &str) -> RequestBuilder {
        let request = self.http.request(method, format!("{}{path}", self.url));
        match &self.token {
            Some(token) => request.bearer_auth(token.reveal()),
            None => request,
        }
    }

    /// Sends a request. Any status outside 2xx is an error.
    async fn send(&self, request: RequestBuilder) -> Result<Response> {
        if self.is_remote_plaintext {
            return Err(ClientError::Unencrypted(self.url.clone()));
        }
        let response = request.send().await.map_err(|error| self.convert_error(&error))?;
        match response.status() {
            status if status.is_success() => Ok(response),
            StatusCode::UNAUTHORIZED => Err(ClientError::Unauthorized(self.url.clone())),
            status => {
                let format_fallback_message =
                    |_| format!("{} answered {status}; is that a Firesteel master?", self.url);
                Err(ClientError::ErrorResponse(
                    status,
                    response.json::<ErrorBody>().await.map_or_else(format_fallback_message, |body| body.error),
                ))
            }
        }
    }

    /// Converts a transport error into a [`ClientError`].
    pub fn convert_error(&self, error: &reqwest::Error) -> ClientError {
        if error.is_builder() {
            return ClientError::InvalidAddress(self.url.clone());
        }
        let causes = std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source());
        let cause = causes.last().map(ToString::to_string).unwrap_or_default();
        let create_error = match error.is_connect() {
            true if is_certificate_error(error) => ClientError::Untrusted,
            true => ClientError::Unreachable,
            false => ClientError::ConnectionLost,
        };
        create_error(self.url.clone(), cause)
    }

    /// Sends a request that the server responds to as soon as it has received the body.
    async fn send_with_timeout(&self, request: RequestBuilder) -> Result<Response> {
        let (http, request) = request.build_split();
        let request = request.map_err(|error| self.convert_error(&error))?;
        let body_bytes = request.body().and_then(Body::as_bytes).map_or(0, <[u8]>::len) as u64;
        let timeout = RESPONSE_TIMEOUT + Duration::from_secs(body_bytes / MIN_BYTES_PER_SECOND);
        let response = tokio::time::timeout(timeout, self.send(RequestBuilder::from_parts(http, request))).await;
        response.map_err(|_| self.create_timeout_error(timeout))?
    }

    fn create_timeout_error(&self, timeout: Duration) -> ClientError {
        ClientError::ConnectionLost(self.url.clone(), format!("timed out after {} s without data", timeout.as_secs()))
    }

    /// Reads the next chunk of a body that the server sends without pauses. Returns `None` at the end of the body.
    pub async fn read_chunk(&self, response: &mut Response) -> Result<Option<Bytes>> {
        let chunk = tokio::time::timeout(RESPONSE_TIMEOUT, response.chunk()).await;
        chunk.map_err(|_| self.create_timeout_error(RESPONSE_TIMEOUT))?.map_err(|error| self.convert_error(&error))
    }

    async fn read_json<T: DeserializeOwned>(&self, mut response: Response) -> Result<T> {
        let mut body = Vec::new();
        while let Some(chunk) = self.read_chunk(&mut response).await? {
            body.extend_from_slice(&chunk);
        }
        serde_json::from_slice(&body).map_err(|error| ClientError::ConnectionLost(self.url.clone(), error.to_string()))
    }

    async fn request_json<T: DeserializeOwned>(&self, request: RequestBuilder) -> Result<T> {
        self.read_json(self.send_with_timeout(request).await?).await
    }

    /// Reads a JSON resource.
    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        self.request_json(self.build_request(Method::GET, path)).await
    }

    /// Reads every page of a listing.
    pub async fn list<T: DeserializeOwned>(&self, path: &str) -> Result<Vec<T>> {
        let (mut rows, mut next_path) = (Vec::new(), Some(path.to_string()));
        while let Some(path) = next_path {
            let page = self.send_with_timeout(self.build_request(Method::GET, &path)).await?;
            let link = page.headers().get(reqwest::header::LINK).and_then(|link| link.to_str().ok());
            next_path = link.and_then(|link| Some(link.strip_prefix('<')?.split_once('>')?.0.into()));
            rows.extend(self.read_json::<Vec<T>>(page).await?);
        }
        Ok(rows)
    }

    /// Posts JSON, and reads the JSON response.
    pub async fn post<T: DeserializeOwned>(&self, path: &str, body: &impl Serialize) -> Result<T> {
        self.request_json(self.build_request(Method::POST, path).json(body)).await
    }

    /// Replaces a resource.
    pub async fn put(&self, path: &str, body: &impl Serialize) -> Result<()> {
        self.send_with_timeout(self.build_request(Method::PUT, path).json(body)).await.map(drop)
    }

    /// Posts a raw body.
    pub async fn post_bytes(&self, path: &str, bytes: impl Into<Body>) -> Result<()> {
        self.send_with_timeout(self.build_request(Method::POST, path).body(bytes)).await.map(drop)
    }

    /// Posts a body that is sent as `chunks` yields it, with no timeout.
    pub async fn post_stream(
        &self,
        path: &str,
        chunks: impl Stream<Item = io::Result<Bytes>> + Send + 'static,
    ) -> Result<()> {
        self.send(self.build_request(Method::POST, path).body(Body::wrap_stream(chunks))).await.map(drop)
    }

    /// Deletes a resource.
    pub async fn delete(&self, path: &str) -> Result<()> {
        self.send_with_timeout(self.build_request(Method::DELETE, path)).await.map(drop)
    }

    /// Requests `path`, and returns the response so that its body can be streamed.
    pub async fn download(&self, path: &str) -> Result<Response> {
        self.send(self.build_request(Method::GET, path)).await
    }

    /// Posts a Mesos call whose result arrives on an event stream.
    pub async fn post_call(&self, path: &str, stream_id: Option<&str>, call: &impl Serialize) -> Result<()> {
        let mut request = self.build_request(Method::POST, path).json(call);
        if let Some(stream_id) = stream_id {
            request = request.header(STREAM_ID_HEADER, stream_id);
        }
        self.send_with_timeout(request).await.map(drop)
    }

    /// Posts a Mesos call whose response is an event stream.
    pub async fn subscribe<E>(&self, path: &str, call: &impl Serialize) -> Result<EventStream<E>> {
        let response = self.send(self.build_request(Method::POST, path).json(call)).await?;
        Ok(EventStream { client: self.clone(), response, buffer: BytesMut::new(), event: PhantomData })
    }

    /// Starts an app.
    pub async fn submit_app(&self, submission: &Submission) -> Result<App> {
        self.post("/api/apps", submission).await
    }

    /// Sends a chunk of an app's stdin, and waits until it has been written to the driver. Returns the next position to
    /// send.
    pub async fn send_stdin(&self, app: &AppId, chunk: &StdinChunk, bytes: Vec<u8>) -> Result<StdinPosition> {
        let request = self.build_request(Method::PUT, &format!("/api/apps/{app}/stdin")).query(chunk).body(bytes);
        self.read_json(self.send(request).await?).await
    }

    /// Returns an app's status.
    pub async fn get_app(&self, app: &AppId) -> Result<App> {
        self.get(&format!("/api/apps/{app}")).await
    }

    /// Waits for an app to end.
    pub async fn wait_for_app(&self, app: &AppId) -> Result<App> {
        self.read_json(self.send(self.build_request(Method::GET, &format!("/api/apps/{app}?wait=true"))).await?).await
    }

    /// Opens a log of an app's driver, or of one of its executors.
    pub async fn open_log(&self, app: &AppId, log: LogStream, options: &LogOptions) -> Result<Response> {
        self.send(self.build_request(Method::GET, &format!("/api/apps/{app}/{log}")).query(options)).await
    }

    /// Returns the log offset at which the body of `response` starts.
    pub fn get_log_start(response: &Response) -> Option<u64> {
        response.headers().get(LOG_START_HEADER)?.to_str().ok()?.parse().ok()
    }

    /// Kills an app, and waits for it to end.
    pub async fn kill_app(&self, app: &AppId) -> Result<App> {
        self.request_json(self.build_request(Method::DELETE, &format!("/api/apps/{app}"))).await
    }

    /// Makes the program or file at `path` available to agents. It is sent only if the master does not have it yet.
    pub async fn upload(&self, path: &Path) -> Result<ProgramHash> {
        let create_read_error = |error| ClientError::UnreadableFile(path.into(), error);
        let file = File::open(path).map_err(create_read_error)?;
        let length = file.metadata().map_err(create_read_error)?.len();
        if length > MAX_UPLOAD_BYTES as u64 {
            return Err(ClientError::TooLarge(path.into(), length));
        }
        let hash = ProgramHash::from_file(path).map_err(create_read_error)?;
        let resource = format!("/api/programs/{hash}");
        match self.send_with_timeout(self.build_request(Method::HEAD, &resource)).await {
            Err(ClientError::ErrorResponse(StatusCode::NOT_FOUND, _)) => {
                self.send(self.build_request(Method::PUT, &resource).body(stream_file(file))).await?
            }
            response => response?,
        };
        Ok(hash)
    }
}

/// Returns a request body that reads `file` one chunk at a time.
fn stream_file(file: File) -> Body {
    let chunks = std::iter::from_fn(move || {
        let mut chunk = Vec::with_capacity(UPLOAD_CHUNK_BYTES as usize);
        let length = (&file).take(UPLOAD_CHUNK_BYTES).read_to_end(&mut chunk);
        length.map(|length| (length > 0).then_some(chunk)).transpose()
    });
    Body::wrap_stream(futures_util::stream::iter(chunks))
}

/// A stream of events from a master or an agent.
pub struct EventStream<E> {
    client: Client,
    response: Response,
    buffer: BytesMut,
    event: PhantomData<fn() -> E>,
}

impl<E: DeserializeOwned> EventStream<E> {
    /// Returns the stream id that later calls must include, if the server assigned one.
    pub fn get_stream_id(&self) -> Option<String> {
        Some(self.response.headers().get(STREAM_ID_HEADER)?.to_str().ok()?.into())
    }

    /// Returns the next event, or `None` when the server has closed the stream. This method is cancel-safe.
    pub async fn next(&mut self) -> Result<Option<E>> {
        let create_malformed_error =
            |reason: &dyn ToString| ClientError::ConnectionLost(self.client.url.clone(), reason.to_string());
        loop {
            if let Some(json) =
                recordio::split_record(&mut self.buffer).map_err(|reason| create_malformed_error(&reason))?
            {
                return serde_json::from_slice(&json).map_err(|reason| create_malformed_error(&reason));
            }
            match self.response.chunk().await.map_err(|error| self.client.convert_error(&error))? {
                Some(chunk) => self.buffer.extend_from_slice(&chunk),
                None => return Ok(None),
            }
        }
    }
}
