//! The HTTP server. Each port has limits for all of its callers together, so no flood takes the replica's memory or
//! keeps another caller out.

mod rate_limit;
mod room;

use std::convert::Infallible;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::Context;
use bytes::Bytes;
use common::callers::Limits;
use http_body_util::{BodyExt, Full};
use hyper::StatusCode;
use hyper::body::{Body, Incoming};
use hyper::header::{CONNECTION, CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpSocket, lookup_host};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;

pub use self::rate_limit::RateLimiter;
use self::room::Room;
pub use self::room::Seat;
use crate::flags::Listen;

pub type Request = hyper::Request<Incoming>;
pub type Response = hyper::Response<Full<Bytes>>;

/// Each of a connection's buffers in hyper and rustls, and so the longest head of a request.
const BUFFER: usize = 16 << 10;
/// The kernel doubles these. Left alone it grows them to megabytes, which count against the pod's memory limit.
const SOCKET_RECEIVE_BUFFER: u32 = 32 << 10;
const SOCKET_SEND_BUFFER: u32 = 16 << 10;
const BACKLOG: u32 = 1024;
const TIMEOUT: Duration = Duration::from_secs(5);
/// Longer than the 90 s for which the API server keeps an idle connection, so that it is the one to close.
const IDLE: Duration = Duration::from_secs(100);

/// What a server does with a port.
pub trait Handler: Send + Sync + 'static {
    /// Whether a connection may carry more than one request.
    const KEEP_ALIVE: bool = true;
    /// Beside its bytes, a connection can fill about 170 KiB of buffers. All ports together must fit the chart's 512Mi.
    const LIMITS: Limits = Limits {
        connections: 512,
        bytes: 16 << 20,
    };

    fn admits(&self, _peer: IpAddr) -> bool {
        true
    }

    fn handle(&self, request: Request) -> impl Future<Output = Response> + Send;
}

#[derive(Clone)]
pub struct Server {
    listener: Arc<TcpListener>,
    retiring: Arc<AtomicBool>,
    /// Each connection holds a receiver.
    closing: watch::Sender<bool>,
}

impl Server {
    pub async fn bind(Listen { host, port }: &Listen) -> anyhow::Result<Self> {
        let cannot = || format!("cannot listen on port {port}");
        let addresses: Vec<SocketAddr> = match host {
            Some(host) => lookup_host((host.as_str(), *port))
                .await
                .with_context(cannot)?
                .collect(),
            None => vec![
                (Ipv6Addr::UNSPECIFIED, *port).into(),
                (Ipv4Addr::UNSPECIFIED, *port).into(),
            ],
        };
        let unknown = Err(std::io::Error::other("the host has no address"));
        let listener = addresses
            .into_iter()
            .fold(unknown, |bound, address| bound.or_else(|_| listen(address)))
            .with_context(cannot)?;
        Ok(Self {
            listener: Arc::new(listener),
            retiring: Arc::default(),
            closing: watch::Sender::new(false),
        })
    }

    /// Never returns.
    pub async fn serve<H: Handler>(self, tls: Option<TlsAcceptor>, handler: H) {
        let port = self.listener.local_addr().map_or(0, |address| address.port());
        let (handler, room) = (Arc::new(handler), Room::new(port, H::LIMITS));
        loop {
            let Ok((stream, peer)) = self.listener.accept().await else {
                // Most likely out of file descriptors.
                sleep(Duration::from_millis(100)).await;
                continue;
            };
            if !handler.admits(peer.ip()) {
                continue;
            }
            let (handler, tls, closing) = (handler.clone(), tls.clone(), self.closing.subscribe());
            let (retiring, seat) = (self.retiring.clone(), room.admit(peer.ip()));
            tokio::spawn(async move {
                stream.set_nodelay(true).ok();
                let served = async {
                    let Some(tls) = tls else {
                        return serve_connection(stream, &*handler, &seat, &retiring, closing).await;
                    };
                    if let Ok(Ok(mut stream)) = timeout(TIMEOUT, tls.accept(stream)).await {
                        stream.get_mut().1.set_buffer_limit(Some(BUFFER));
                        serve_connection(stream, &*handler, &seat, &retiring, closing).await;
                    }
                };
                tokio::select! {
                    biased;
                    () = seat.evicted() => {}
                    () = served => {}
                }
            });
        }
    }

    /// Has each answer end its connection from now on. The API server goes on using a connection to a terminating pod,
    /// and if we closed that unannounced, a review that was just being sent would fail.
    pub fn retire(&self) {
        self.retiring.store(true, Ordering::Relaxed);
    }

    /// Lets the requests in flight finish.
    pub async fn drain(&self) {
        self.closing.send_replace(true);
        timeout(TIMEOUT, self.closing.closed()).await.ok();
    }
}

fn listen(address: SocketAddr) -> std::io::Result<TcpListener> {
    let socket = match address {
        SocketAddr::V4(_) => TcpSocket::new_v4(),
        SocketAddr::V6(_) => TcpSocket::new_v6(),
    }?;
    socket.set_reuseaddr(true)?;
    socket.set_recv_buffer_size(SOCKET_RECEIVE_BUFFER)?;
    socket.set_send_buffer_size(SOCKET_SEND_BUFFER)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

async fn serve_connection<H: Handler>(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    handler: &H,
    seat: &Arc<Seat>,
    retiring: &AtomicBool,
    mut closing: watch::Receiver<bool>,
) {
    let service = service_fn(|mut request: Request| async move {
        seat.begin_request();
        request.extensions_mut().insert(seat.clone());
        let (head, body) = handler.handle(request).await.into_parts();
        let Ok(body) = body.collect().await.map(|body| body.to_bytes());
        // A caller that does not read its answer keeps it in our memory.
        let mut response = Response::from_parts(head, Full::new(seat.charge(body.len()).attach(body)));
        if retiring.load(Ordering::Relaxed) {
            response
                .headers_mut()
                .insert(CONNECTION, HeaderValue::from_static("close"));
        }
        Ok::<_, Infallible>(response)
    });
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new())
        .keep_alive(H::KEEP_ALIVE)
        // Otherwise hyper may copy an answer, and drop the one that is counted.
        .writev(true)
        .max_buf_size(BUFFER);
    http.header_read_timeout(if H::KEEP_ALIVE { IDLE } else { TIMEOUT });
    let mut connection = std::pin::pin!(http.serve_connection(TokioIo::new(stream), service));
    tokio::select! {
        _ = &mut connection => return,
        _ = closing.changed() => connection.as_mut().graceful_shutdown(),
    }
    connection.await.ok();
}

/// A request that is turned away.
#[derive(Debug)]
pub struct Rejection(pub StatusCode, pub String);

impl From<Rejection> for Response {
    fn from(Rejection(status, why): Rejection) -> Self {
        respond(status, "text/plain; charset=utf-8", why + "\n")
    }
}

impl Rejection {
    pub fn not_found() -> Self {
        Self(StatusCode::NOT_FOUND, "no such path".into())
    }
}

pub fn respond(status: StatusCode, content_type: &'static str, body: impl Into<Bytes>) -> Response {
    let mut response = Response::new(Full::new(body.into()));
    *response.status_mut() = status;
    response
        .headers_mut()
        .insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

pub fn respond_json(body: &impl serde::Serialize) -> Response {
    match serde_json::to_vec(body) {
        Ok(json) => respond(StatusCode::OK, "application/json", json),
        Err(error) => Rejection(StatusCode::INTERNAL_SERVER_ERROR, error.to_string()).into(),
    }
}

/// Counts the body against the port's limit as it arrives. A length that is only announced takes no room from others.
pub async fn read_body(request: Request, limit: usize) -> Result<Bytes, Rejection> {
    let too_large = || {
        Rejection(
            StatusCode::PAYLOAD_TOO_LARGE,
            format!("the body is larger than {} KiB", limit >> 10),
        )
    };
    let mut charge = request.extensions().get::<Arc<Seat>>().map(|seat| seat.charge(0));
    let mut body = request.into_body();
    let longest = match body.size_hint().exact().map(usize::try_from) {
        None => limit,
        Some(Ok(length)) if length <= limit => length,
        Some(_) => return Err(too_large()),
    };
    let read = async {
        let mut whole = Vec::new();
        while let Some(frame) = body.frame().await {
            let frame =
                frame.map_err(|error| Rejection(StatusCode::BAD_REQUEST, format!("cannot read the body: {error}")))?;
            let Some(data) = frame.data_ref() else { continue };
            let length = whole.len() + data.len();
            if length > longest {
                return Err(too_large());
            }
            if length > whole.capacity() {
                let capacity = length.next_power_of_two().min(longest);
                charge.iter_mut().for_each(|charge| charge.raise_to(capacity));
                whole.reserve_exact(capacity - whole.len());
            }
            whole.extend_from_slice(data);
        }
        Ok(Bytes::from(whole))
    };
    let whole = timeout(TIMEOUT, read).await.map_err(|_| {
        Rejection(
            StatusCode::REQUEST_TIMEOUT,
            format!("no whole body in {} s", TIMEOUT.as_secs()),
        )
    })??;
    Ok(match charge {
        Some(charge) => charge.attach(whole),
        None => whole,
    })
}

#[cfg(test)]
mod tests {
    use futures::StreamExt;
    use futures::stream::FuturesUnordered;
    use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
    use tokio::net::TcpStream;

    use super::*;

    const LARGEST: usize = 256 << 10;
    const BODIES_THAT_FIT: usize = 4;

    /// Reads the body. Its answer is empty, but for the path `/large`.
    struct Small;

    impl Handler for Small {
        const LIMITS: Limits = Limits {
            connections: 32,
            bytes: BODIES_THAT_FIT * LARGEST,
        };

        async fn handle(&self, request: Request) -> Response {
            let length = if request.uri().path() == "/large" {
                LARGEST * 3
            } else {
                0
            };
            let answer = |_| respond(StatusCode::OK, "text/plain", vec![b'x'; length]);
            read_body(request, LARGEST).await.map_or_else(Response::from, answer)
        }
    }

    async fn start() -> Server {
        let host = Some("127.0.0.1".into());
        let server = Server::bind(&Listen { host, port: 0 }).await.unwrap();
        tokio::spawn(server.clone().serve(None, Small));
        server
    }

    /// Connects and sends. The server may close the connection meanwhile.
    async fn send(server: &Server, text: &str) -> BufReader<TcpStream> {
        let mut stream = TcpStream::connect(server.listener.local_addr().unwrap()).await.unwrap();
        stream.write_all(text.as_bytes()).await.ok();
        BufReader::new(stream)
    }

    async fn head_of_answer(connection: &mut BufReader<TcpStream>) -> String {
        let mut head = String::new();
        while connection.read_line(&mut head).await.unwrap() > 2 {}
        head
    }

    async fn ask(connection: &mut BufReader<TcpStream>, body: &str) -> String {
        let request = format!("POST / HTTP/1.1\r\nContent-Length: {}\r\n\r\n{body}", body.len());
        connection.write_all(request.as_bytes()).await.unwrap();
        let head = head_of_answer(connection).await;
        assert!(head.starts_with("HTTP/1.1 200"), "{head}");
        head
    }

    /// Waits until so many are closed. None may have had an answer, as it would at its deadline.
    async fn await_closed(connections: &mut [BufReader<TcpStream>], count: usize) {
        let reads: FuturesUnordered<_> = connections.iter_mut().map(|it| it.read_u8()).collect();
        assert!(reads.take(count).all(async |read| read.is_err()).await);
    }

    #[tokio::test]
    async fn a_retiring_server_answers_on_an_old_connection_and_announces_its_end() {
        let server = start().await;
        let mut connection = send(&server, "").await;
        assert!(!ask(&mut connection, "").await.contains("connection: close"));
        server.retire();
        assert!(ask(&mut connection, "").await.contains("connection: close"));
    }

    #[tokio::test]
    async fn idle_connections_from_the_callers_own_address_do_not_lock_it_out() {
        let server = start().await;
        let (mut pooled, mut idle) = (send(&server, "").await, Vec::new());
        ask(&mut pooled, "").await;
        for _ in 0..100 {
            idle.push(send(&server, "").await);
        }
        ask(&mut send(&server, "").await, "").await;
        ask(&mut pooled, "").await;
        await_closed(&mut idle, 100 - Small::LIMITS.connections).await;
    }

    #[tokio::test]
    async fn unfinished_bodies_are_held_to_the_total_and_make_way_for_a_whole_one() {
        let most = "x".repeat(LARGEST - 1);
        for start_of_body in [
            format!("Content-Length: {LARGEST}\r\n\r\n"),
            format!("Transfer-Encoding: chunked\r\n\r\n{LARGEST:x}\r\n"),
        ] {
            let (server, mut slow) = (start().await, Vec::new());
            for _ in 0..12 {
                slow.push(send(&server, &format!("POST / HTTP/1.1\r\n{start_of_body}{most}")).await);
            }
            await_closed(&mut slow, 12 - BODIES_THAT_FIT).await;
            ask(&mut send(&server, "").await, &most).await;
        }
    }

    #[tokio::test]
    async fn a_chunked_body_ends_at_the_limit() {
        let chunk = format!("{:x}\r\n{}", LARGEST + 1, "x".repeat(LARGEST + 1));
        let request = format!("POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n{chunk}");
        let head = head_of_answer(&mut send(&start().await, &request).await).await;
        assert!(head.starts_with("HTTP/1.1 413"), "{head}");
    }

    #[tokio::test]
    async fn an_answer_counts_until_it_has_been_read() {
        let (server, request) = (start().await, "GET /large HTTP/1.0\r\n\r\n");
        let mut unread = send(&server, request).await;
        head_of_answer(&mut unread).await;
        let mut read = send(&server, request).await;
        head_of_answer(&mut read).await;
        let rest = async |mut connection: BufReader<TcpStream>| connection.read_to_end(&mut Vec::new()).await.ok();
        assert_eq!(rest(read).await, Some(LARGEST * 3));
        assert_ne!(rest(unread).await, Some(LARGEST * 3));
    }
}
